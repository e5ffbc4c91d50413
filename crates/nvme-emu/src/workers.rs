//! The relayed route: threads that run commands through the file system, off the pollers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use byway_iommu_model::DeviceId;
use byway_nvme::memory::{SharedMemory, View};
use byway_nvme::spec::{Command, Completion};
use byway_nvme::spin::Courtesy;
use byway_nvme::vendor::APPEND_STARTED;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::io::Errno;

use crate::dma::{PinnedSegment, copy_segments};
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::meter::Kind;
use crate::poller::{Mailbox, Message, Ticket};
use crate::request::{Op, Request};
use crate::{Client, FileOp, Namespaces, Served, spawn_vital};

/// Threads that the jobs of one [`Class`] may occupy.
const THREADS_PER_CLASS: usize = 256;
/// How many of them one client's may, so that its slow syncs delay no one else.
const THREADS_PER_CLIENT: usize = 16;
/// A change that waits for a dead writer gives up its thread this often, since that writer's last
/// jobs may be waiting for one.
const DEAD_WRITER_WAIT: Duration = Duration::from_millis(10);
/// How long a thread looks out for the next job, which is about what waking it would cost.
const LINGER: Duration = Duration::from_micros(30);
const IDLE_LIFE: Duration = Duration::from_secs(10);
/// The longest read that a poller makes from the page cache itself.
const QUICK_READ: u64 = 128 << 10;

/// Jobs that block together: a stalled disk stops all of a volume's, and a freeze those that modify.
#[derive(Clone, Copy, Debug)]
pub struct Class {
    pub device: DeviceId,
    pub modifies: bool,
}

/// Something that may block, done for a client.
pub trait Work: Send + std::fmt::Debug {
    fn client(&self) -> &Arc<Client>;
    fn class(&self) -> Class;
    fn run(self: Box<Self>);
}

/// A command on its way to the file system.
#[derive(Debug)]
pub struct Job {
    pub ticket: Ticket,
    pub poller: Arc<Mailbox>,
    pub client: Arc<Client>,
    pub command: Command,
    pub request: Request,
    pub window: Arc<Window>,
    pub buffer: Vec<PinnedSegment>,
    /// An append's 8-byte receipt.
    pub receipt: Option<PinnedSegment>,
}

impl Work for Job {
    fn client(&self) -> &Arc<Client> {
        &self.client
    }

    fn class(&self) -> Class {
        Class { device: self.request.device, modifies: self.request.modifies() }
    }

    fn run(self: Box<Self>) {
        let outcome = self.execute().transpose();
        self.report(outcome);
    }
}

impl Job {
    /// Gives it to the workers, unless it is a short read that the page cache answers at once. Waking a
    /// worker would take ten times as long. Returns whether they have it.
    pub fn start(self, workers: &Workers) -> bool {
        let (Request { op, offset, len, .. }, open) = (self.request, &self.window.file);
        match &self.buffer[..] {
            [whole]
                if op == Op::Read
                    && len <= QUICK_READ
                    && open.kernel.read_cached(offset, whole.view())
                    && !whole.region.memory.mapping.is_lost() =>
            {
                open.meter.count_kernel(Kind::of(op), len);
                let outcome = self.request.moved(len as usize);
                self.report(Some(outcome));
                false
            }
            _ => {
                workers.submit(self);
                true
            }
        }
    }

    /// With no outcome, the poller tries the command again.
    fn report(self, outcome: Option<Outcome>) {
        let message = match outcome {
            Some(outcome) if matches!(self.client.namespaces, Namespaces::Files) => {
                Message::Done(Ticket { marks: Completion::KERNEL_ROUTE, ..self.ticket }, outcome)
            }
            Some(outcome) => Message::Done(self.ticket, outcome),
            None => Message::Retry(self.ticket, self.command),
        };
        let poller = Arc::clone(&self.poller);
        // Let go of the window first: the client may close it as soon as it hears.
        drop(self);
        poller.send(message);
    }

    /// `None` if the command is the device's to serve after all.
    fn execute(&self) -> Result<Option<u64>, Failure> {
        let (request, open) = (&self.request, &self.window.file);
        if request.modifies() && open.state.has_dead_writers() {
            if open.is_dead_writer() {
                return Err(Errno::CANCELED.into());
            }
            open.state.await_dead_writers(DEAD_WRITER_WAIT);
            return Ok(None);
        }
        let served = match request.op {
            Op::Deallocate => {
                request.deallocate(&self.client.namespaces, &self.buffer, &*open.kernel)?
            }
            _ => self.with_flat_buffer(|buffer| self.call(buffer))?,
        };
        let bytes = match served {
            // The device takes such a write only once the file's earlier changes are durable.
            Served::Direct if request.fua => {
                return Ok(open.kernel.execute(FileOp::Sync { all: false }).map(|_| None)?);
            }
            Served::Direct => return Ok(None),
            Served::Done(len) => len,
            Served::Appended { len, end } => {
                self.set_receipt(end);
                len
            }
        };
        open.meter.count_kernel(Kind::of(request.op), bytes as u64);
        if request.fua {
            open.kernel.execute(FileOp::Sync { all: true })?;
        }
        if request.fua || matches!(request.op, Op::Sync { .. }) {
            open.check_durable()?;
        }
        request.moved(bytes).map(Some)
    }

    fn call(&self, buffer: View<'_>) -> Result<Served, Errno> {
        let Request { offset, len, .. } = self.request;
        self.window.file.kernel.execute(match self.request.op {
            Op::Read => FileOp::Read { offset, buffer },
            Op::Write => FileOp::Write { offset, data: buffer },
            Op::Append => {
                self.set_receipt(APPEND_STARTED);
                FileOp::Append { data: buffer }
            }
            Op::WriteZeroes => FileOp::Allocate { mode: Request::ZERO_MODE, offset, len },
            Op::Sync { all } => FileOp::Sync { all },
            Op::Resize => FileOp::Resize { size: offset },
            Op::Allocate { mode } => FileOp::Allocate { mode, offset, len },
            Op::PreallocateWritten => FileOp::PreallocateWritten { size: offset },
            Op::Deallocate => return Err(Errno::INVAL),
            Op::Stamp { recheck } => FileOp::Stamp { recheck },
        })
    }

    fn set_receipt(&self, value: u64) {
        if let Some(receipt) = &self.receipt {
            receipt.view().double_word(0).store(value, SeqCst);
        }
    }

    /// Runs `call` on the command's buffer in one piece, which for a scattered buffer is a copy.
    fn with_flat_buffer(
        &self,
        call: impl FnOnce(View<'_>) -> Result<Served, Errno>,
    ) -> Result<Served, Errno> {
        let scattered = match &self.buffer[..] {
            [] => return call(View::EMPTY),
            [whole] if whole.region.memory.mapping.is_lost() => return Err(Errno::FAULT),
            [whole] => return call(whole.view()),
            scattered => scattered,
        };
        let flat = SharedMemory::private(self.request.len as usize).map_err(|_| Errno::NOMEM)?;
        let reading = self.request.op == Op::Read;
        if !reading && !copy_segments(scattered, flat.view(), false) {
            return Err(Errno::FAULT);
        }
        match call(flat.view())? {
            Served::Done(len)
                if reading && !copy_segments(scattered, flat.view().slice(0, len), true) =>
            {
                Err(Errno::FAULT)
            }
            served => Ok(served),
        }
    }
}

/// For each class, the jobs that wait for another to finish.
#[derive(Debug, Default)]
pub struct Backlogs(Vec<Backlog>);

#[derive(Debug, Default)]
struct Backlog {
    admitted: usize,
    waiting: VecDeque<Box<dyn Work>>,
}

impl Backlogs {
    fn of(&mut self, class: Class) -> &mut Backlog {
        let index = 2 * class.device.0 as usize + usize::from(class.modifies);
        if index >= self.0.len() {
            self.0.resize_with(index + 1, Backlog::default);
        }
        &mut self.0[index]
    }

    /// Returns the job, or keeps it if `limit` of its class are admitted.
    fn admit(&mut self, job: Box<dyn Work>, limit: usize) -> Option<Box<dyn Work>> {
        let backlog = self.of(job.class());
        if backlog.admitted == limit {
            backlog.waiting.push_back(job);
            return None;
        }
        backlog.admitted += 1;
        Some(job)
    }

    /// Returns the job that is admitted in place of one that has finished.
    fn finish(&mut self, class: Class) -> Option<Box<dyn Work>> {
        let backlog = self.of(class);
        let next = backlog.waiting.pop_front();
        backlog.admitted -= usize::from(next.is_none());
        next
    }
}

/// A pool that grows so as to keep one thread spare.
#[derive(Debug, Default)]
pub struct Workers {
    state: Mutex<Pool>,
    work: Condvar,
    /// Counts jobs, for the thread that lingers to watch without the lock.
    submitted: AtomicUsize,
    /// Where the last job ran.
    cpu: AtomicUsize,
}

#[derive(Debug, Default)]
struct Pool {
    jobs: VecDeque<Box<dyn Work>>,
    backlogs: Backlogs,
    threads: usize,
    busy: usize,
    /// Whether a thread is looking out for the next job, and so needs no waking.
    lingering: bool,
    stopping: bool,
}

impl Workers {
    pub fn start() -> std::io::Result<Arc<Self>> {
        let workers = Arc::<Self>::default();
        workers.add_thread(&mut workers.state.lock())?;
        Ok(workers)
    }

    /// Whether the next job is likely to run on `cpu`.
    pub fn are_on(&self, cpu: u32) -> bool {
        self.cpu.load(Relaxed) == cpu as usize
    }

    pub fn stop(&self) {
        self.state.lock().stopping = true;
        self.work.notify_all();
    }

    pub fn submit(&self, job: impl Work + 'static) {
        let (client, job) = (Arc::clone(job.client()), Box::new(job));
        let Some(job) = client.backlogs.lock().admit(job, THREADS_PER_CLIENT) else { return };
        let mut pool = self.state.lock();
        let Some(job) = pool.backlogs.admit(job, THREADS_PER_CLASS) else { return };
        pool.jobs.push_back(job);
        let is_expected = pool.lingering && pool.jobs.len() == 1;
        drop(pool);
        self.submitted.fetch_add(1, SeqCst);
        if !is_expected {
            self.work.notify_one();
        }
    }

    fn add_thread(self: &Arc<Self>, pool: &mut MutexGuard<'_, Pool>) -> std::io::Result<()> {
        let workers = Arc::clone(self);
        pool.threads += 1;
        let spawned =
            MutexGuard::unlocked(pool, || spawn_vital("byway-worker", move || workers.serve()));
        spawned.map(drop).inspect_err(|_| pool.threads -= 1)
    }

    /// Stays awake for a moment, unless another thread does. The caller then looks for a job.
    fn linger(&self, pool: &mut MutexGuard<'_, Pool>, courtesy: &mut Courtesy) {
        if pool.lingering || !pool.jobs.is_empty() {
            return;
        }
        pool.lingering = true;
        let (seen, start) = (self.submitted.load(SeqCst), Instant::now());
        MutexGuard::unlocked(pool, || {
            while self.submitted.load(SeqCst) == seen
                && start.elapsed() < LINGER
                && courtesy.give_way(Instant::now())
            {}
        });
        pool.lingering = false;
    }

    fn serve(self: Arc<Self>) {
        let (mut pool, mut courtesy) = (self.state.lock(), Courtesy::default());
        while !pool.stopping {
            let Some(job) = pool.jobs.pop_front() else {
                if pool.threads - pool.busy <= 2 {
                    self.work.wait(&mut pool);
                } else if self.work.wait_for(&mut pool, IDLE_LIFE).timed_out()
                    && pool.threads - pool.busy > 2
                {
                    break;
                }
                continue;
            };
            pool.busy += 1;
            if pool.busy == pool.threads {
                // Without a spare thread the next job only waits longer.
                let _ = self.add_thread(&mut pool);
            }
            let class = job.class();
            let clients_next = MutexGuard::unlocked(&mut pool, || {
                let client = Arc::clone(job.client());
                job.run();
                self.cpu.store(rustix::thread::sched_getcpu(), Relaxed);
                client.backlogs.lock().finish(class)
            });
            // At most one of the two is a job: the first takes the place that the second needs.
            let next = pool.backlogs.finish(class);
            let clients_next =
                clients_next.and_then(|job| pool.backlogs.admit(job, THREADS_PER_CLASS));
            pool.jobs.extend(next.or(clients_next));
            pool.busy -= 1;
            self.linger(&mut pool, &mut courtesy);
        }
        pool.threads -= 1;
    }
}
