//! The threads that make the system calls of relayed commands, which may block, off the pollers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use byway_iommu_model::DeviceId;
use byway_wait::{Action, Peer, Policy, Wait, cpus};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::thread::spawn_vital;

/// Threads that the jobs of one [`Class`] may occupy.
const THREADS_PER_CLASS: usize = 256;
/// How many of them one client's may, so that its slow syncs delay no one else.
const THREADS_PER_CLIENT: usize = 16;
/// The longest that a thread polls for the next job, which is about what waking it would cost.
const MAX_SPIN: Duration = Duration::from_micros(30);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Jobs that block together: a stalled disk stops all of a volume's, and a freeze those that modify.
#[derive(Clone, Copy, Debug)]
pub struct Class {
    pub device: DeviceId,
    pub modifies: bool,
}

/// Something that may block, done for a client.
struct Job {
    class: Class,
    clients_backlogs: Arc<Mutex<Backlogs>>,
    run: Box<dyn FnOnce() + Send>,
}

impl std::fmt::Debug for Job {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Job").field("class", &self.class).finish_non_exhaustive()
    }
}

/// For each class, the jobs that wait for another to finish.
#[derive(Debug, Default)]
pub struct Backlogs(Vec<Backlog>);

#[derive(Debug, Default)]
struct Backlog {
    admitted: usize,
    waiting: VecDeque<Job>,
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
    fn admit(&mut self, job: Job, limit: usize) -> Option<Job> {
        let backlog = self.of(job.class);
        if backlog.admitted == limit {
            backlog.waiting.push_back(job);
            return None;
        }
        backlog.admitted += 1;
        Some(job)
    }

    /// Returns the job that is admitted in place of one that has finished.
    fn finish(&mut self, class: Class) -> Option<Job> {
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
    /// Counts jobs, for a thread to poll without the lock.
    submitted: AtomicUsize,
    /// Where the last job ran.
    cpu: AtomicU32,
}

#[derive(Debug, Default)]
struct Pool {
    jobs: VecDeque<Job>,
    backlogs: Backlogs,
    threads: usize,
    busy: usize,
    /// Whether a thread is polling for the next job, and so needs no waking.
    is_polled: bool,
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
        self.cpu.load(Relaxed) == cpu
    }

    pub fn stop(&self) {
        self.state.lock().stopping = true;
        self.work.notify_all();
    }

    /// Has a thread call `run`, for the client that has these `backlogs`.
    pub fn submit(
        &self,
        backlogs: &Arc<Mutex<Backlogs>>,
        class: Class,
        run: impl FnOnce() + Send + 'static,
    ) {
        let job = Job { class, clients_backlogs: Arc::clone(backlogs), run: Box::new(run) };
        let Some(job) = backlogs.lock().admit(job, THREADS_PER_CLIENT) else { return };
        let mut pool = self.state.lock();
        let Some(job) = pool.backlogs.admit(job, THREADS_PER_CLASS) else { return };
        pool.jobs.push_back(job);
        let is_expected = pool.is_polled && pool.jobs.len() == 1;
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
    fn poll_for_job(&self, pool: &mut MutexGuard<'_, Pool>, policy: &mut Policy) {
        if pool.is_polled || !pool.jobs.is_empty() {
            return;
        }
        pool.is_polled = true;
        let (seen, mut wait) = (self.submitted.load(SeqCst), Wait::new(Instant::now()));
        MutexGuard::unlocked(pool, || {
            while self.submitted.load(SeqCst) == seen
                && policy.next(&mut wait, Peer::Anywhere, Instant::now()) == Action::Yield
            {
                std::thread::yield_now();
            }
        });
        // After a sleep the next job may go to another thread, so there is nothing to learn.
        if !wait.has_slept() {
            policy.end(wait, Instant::now());
        }
        pool.is_polled = false;
    }

    fn serve(self: Arc<Self>) {
        let policy = Policy::for_this_process().at_most(MAX_SPIN);
        let (mut pool, mut policy) = (self.state.lock(), policy);
        while !pool.stopping {
            let Some(job) = pool.jobs.pop_front() else {
                if pool.threads - pool.busy <= 2 {
                    self.work.wait(&mut pool);
                } else if self.work.wait_for(&mut pool, IDLE_TIMEOUT).timed_out()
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
            let class = job.class;
            let clients_next = MutexGuard::unlocked(&mut pool, || {
                (job.run)();
                self.cpu.store(cpus::current(), Relaxed);
                job.clients_backlogs.lock().finish(class)
            });
            // At most one of the two is a job: the first takes the place that the second needs.
            let next = pool.backlogs.finish(class);
            let clients_next =
                clients_next.and_then(|job| pool.backlogs.admit(job, THREADS_PER_CLASS));
            pool.jobs.extend(next.or(clients_next));
            pool.busy -= 1;
            self.poll_for_job(&mut pool, &mut policy);
        }
        pool.threads -= 1;
    }
}
