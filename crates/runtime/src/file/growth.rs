//! Runs of small writes that grow a file. The device can only hand those to the daemon's threads,
//! which take ten times as long as a system call, so the file goes local while a run lasts.
//!
//! A local file keeps other clients off the direct route. So it goes only if there are none, and a
//! thread brings it back once there is one, or the writes slow down. Any other use does so at once.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::binding::Binding;
use crate::sys::{self, Owner};

/// From this size the daemon's threads are as fast.
const LARGE_WRITE: usize = 128 << 10;
/// The writes that make a run, unless earlier runs have ended too soon to pay for their moves.
const LEAST_RUN: u32 = 256;
const MOST_DOUBLINGS: u32 = 12;
/// Writes that come less often than this lose little.
const PACE: Duration = Duration::from_micros(250);
/// How often the thread looks.
const TICK: Duration = Duration::from_millis(25);

/// A file's present run.
#[derive(Debug, Default)]
pub struct Growth {
    is_forbidden: AtomicBool,
    may_be_local: AtomicBool,
    /// Where the last write of the run ended.
    end: AtomicU64,
    run: Mutex<Run>,
    progress: Arc<Progress>,
}

#[derive(Debug, Default)]
struct Run {
    /// When its first write through the daemon ended, and how many have followed.
    began: Option<(Instant, u32)>,
    doublings: u32,
    watcher: Option<Watcher>,
}

#[derive(Debug, Default)]
struct Progress {
    local_writes: AtomicU32,
    is_watched: AtomicBool,
}

/// The thread that ends a run. Dropping it waits for that thread, so that it never outlives the file.
#[derive(Debug)]
struct Watcher {
    thread: Option<JoinHandle<()>>,
    progress: Arc<Progress>,
    owner: Owner,
}

impl Growth {
    /// For a file that must stay with the daemon.
    pub fn forbid(&self) {
        self.is_forbidden.store(true, Relaxed);
    }

    /// The descriptor to use during a run, for a write at `offset`, or else an append or a sync.
    #[inline]
    pub fn descriptor(&self, binding: &Binding, offset: Option<u64>) -> Option<Arc<fs::File>> {
        if !self.may_be_local.load(Relaxed) || offset.is_some_and(|at| at != self.end.load(Relaxed))
        {
            return None;
        }
        binding.growing_descriptor().or_else(|| {
            self.may_be_local.store(false, Relaxed);
            None
        })
    }

    /// Counts a write on that descriptor.
    pub fn note_local(&self, end: u64) {
        self.end.store(end, Relaxed);
        self.progress.local_writes.fetch_add(1, Relaxed);
    }

    /// Counts a write that the daemon's threads have served, and starts a run if it is time.
    #[cold]
    pub fn note_remote(&self, binding: &Arc<Binding>, end: u64, len: usize) {
        let Some(mut run) = self.run.try_lock() else { return };
        let follows = self.end.swap(end, Relaxed) == end - len as u64 && len < LARGE_WRITE;
        let (began, writes) = run.began.take().filter(|_| follows).unwrap_or((Instant::now(), 0));
        if writes < LEAST_RUN << run.doublings {
            run.began = Some((began, writes + 1));
            return;
        }
        if run.watcher.take().is_some() {
            let has_paid = self.progress.local_writes.swap(0, Relaxed) >= LEAST_RUN;
            run.doublings = if has_paid { 0 } else { (run.doublings + 1).min(MOST_DOUBLINGS) };
        }
        if began.elapsed() < PACE * writes
            && !self.is_forbidden.load(Relaxed)
            && binding.start_growing()
        {
            run.watcher = Watcher::start(binding, &self.progress);
            self.may_be_local.store(run.watcher.is_some(), Relaxed);
        }
    }
}

impl Watcher {
    fn start(binding: &Arc<Binding>, progress: &Arc<Progress>) -> Option<Self> {
        progress.is_watched.store(true, Relaxed);
        let (binding, shared) = (Arc::downgrade(binding), Arc::clone(progress));
        let thread = thread::Builder::new().name("byway-growth".into());
        let thread = thread.spawn(move || watch(&binding, &shared)).ok()?;
        Some(Self {
            thread: Some(thread),
            progress: Arc::clone(progress),
            owner: Owner::this_process(),
        })
    }
}

fn watch(binding: &Weak<Binding>, progress: &Progress) {
    let mut seen = 0;
    loop {
        thread::park_timeout(TICK);
        if !progress.is_watched.load(Relaxed) {
            return;
        }
        let writes = progress.local_writes.load(Relaxed);
        let is_brisk = PACE * writes.wrapping_sub(std::mem::replace(&mut seen, writes)) >= TICK;
        // The program may think that it has one thread, and its child would inherit our locks.
        if !sys::without_forks(|| binding.upgrade().is_some_and(|it| it.keep_growing(is_brisk))) {
            return;
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.progress.is_watched.store(false, Relaxed);
        match self.thread.take() {
            Some(thread) if self.owner.is_this_process() => {
                thread.thread().unpark();
                let _ = thread.join();
            }
            parents => std::mem::forget(parents),
        }
    }
}
