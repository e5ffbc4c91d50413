//! Threads for work that may block on one volume, and the timers of that volume's files.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, io};

use byway_nvme_emu::spawn_vital;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::file::{Inode, OwnedFile};

/// A system call that takes this long is *stalled*, by a freeze or a disk. Whoever was waiting for
/// it goes on without it.
pub const STALL: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 64;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Work {
    jobs: VecDeque<Job>,
    /// At most one for each file.
    timers: BTreeMap<(Instant, Inode), Weak<OwnedFile>>,
    expiries: HashMap<Inode, Instant>,
    threads: usize,
    busy: usize,
    stopping: bool,
}

impl Work {
    fn next_expiry(&self) -> Option<Instant> {
        self.timers.keys().next().map(|(expiry, _)| *expiry)
    }

    fn take(&mut self) -> Option<Job> {
        self.jobs.pop_front().or_else(|| {
            self.next_expiry().filter(|expiry| *expiry <= Instant::now())?;
            let ((_, inode), file) = self.timers.pop_first()?;
            self.expiries.remove(&inode);
            Some(Box::new(move || {
                if let Some(file) = file.upgrade() {
                    file.on_timer();
                }
            }))
        })
    }
}

/// It grows so as to keep one thread spare, so that one file's wait delays no other file.
pub struct Pool {
    work: Mutex<Work>,
    changed: Condvar,
}

impl fmt::Debug for Pool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Pool").finish_non_exhaustive()
    }
}

impl Pool {
    pub fn start() -> io::Result<Arc<Self>> {
        let pool = Arc::new(Self { work: Mutex::default(), changed: Condvar::new() });
        pool.add_thread(&mut pool.work.lock())?;
        Ok(pool)
    }

    /// The jobs that are queued still run, and no timer does.
    pub fn stop(&self) {
        self.work.lock().stopping = true;
        self.changed.notify_all();
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.work.lock().jobs.push_back(Box::new(job));
        self.changed.notify_one();
    }

    /// Returns the job's result, or `None` if it stalls. It then runs to its end all the same.
    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (sender, result) = mpsc::sync_channel(1);
        self.spawn(move || drop(sender.send(job())));
        result.recv_timeout(STALL).ok()
    }

    /// Has [`OwnedFile::on_timer`] called after `delay` at the latest.
    pub fn set_timer(&self, file: &Arc<OwnedFile>, delay: Duration) {
        let (mut work, mut expiry) = (self.work.lock(), Instant::now() + delay);
        if let Some(&earlier) = work.expiries.get(&file.inode) {
            work.timers.remove(&(earlier, file.inode));
            expiry = expiry.min(earlier);
        }
        work.expiries.insert(file.inode, expiry);
        work.timers.insert((expiry, file.inode), Arc::downgrade(file));
        if work.next_expiry() == Some(expiry) {
            self.changed.notify_one();
        }
    }

    fn add_thread(self: &Arc<Self>, work: &mut MutexGuard<'_, Work>) -> io::Result<()> {
        let pool = Arc::clone(self);
        work.threads += 1;
        let spawned =
            MutexGuard::unlocked(work, || spawn_vital("byway-pool", move || pool.serve()));
        spawned.map(drop).inspect_err(|_| work.threads -= 1)
    }

    fn serve(self: Arc<Self>) {
        let mut work = self.work.lock();
        while !(work.stopping && work.jobs.is_empty()) {
            let Some(job) = work.take() else {
                match work.next_expiry() {
                    Some(expiry) => drop(self.changed.wait_until(&mut work, expiry)),
                    None => self.changed.wait(&mut work),
                }
                continue;
            };
            work.busy += 1;
            if work.busy == work.threads && work.threads < MAX_THREADS {
                // Without a spare thread the next job only waits longer.
                let _ = self.add_thread(&mut work);
            } else if !work.timers.is_empty() {
                // Another thread must take over the wait for the next timer.
                self.changed.notify_one();
            }
            MutexGuard::unlocked(&mut work, job);
            work.busy -= 1;
        }
    }
}
