//! Makes outsiders wait at `open` until the lease is released, even those that pass `O_NONBLOCK`
//! and would otherwise fail on it. Every open is allowed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};

use crate::sys::fanotify::{self, Listener};

const MAX_THREADS: usize = 256;
/// How long an extra thread waits for an event before it ends.
const EXTRA_LIFE_MS: i32 = 5000;

/// A fanotify group and the threads that answer it.
#[derive(Debug)]
pub struct Gate {
    group: OwnedFd,
    stop: OwnedFd,
    /// How many threads are not inside an event. Each thread holds one reference.
    free: Arc<AtomicUsize>,
}

impl Gate {
    pub fn start() -> io::Result<Self> {
        let gate = Self {
            group: fanotify::new_group()?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            free: Arc::default(),
        };
        gate.add_thread(-1)?;
        Ok(gate)
    }

    pub fn set_mark(&self, file: BorrowedFd<'_>, marked: bool) -> rustix::io::Result<()> {
        fanotify::set_mark(self.group.as_fd(), file, marked)
    }

    /// Adds a thread if all are waiting for leases, so that other files' openers need not.
    pub fn unblock(&self) {
        if self.free.load(SeqCst) == 0 && Arc::strong_count(&self.free) <= MAX_THREADS {
            let _ = self.add_thread(EXTRA_LIFE_MS);
        }
    }

    fn add_thread(&self, life_ms: i32) -> io::Result<()> {
        Listener::spawn(
            self.group.as_fd(),
            self.stop.as_fd(),
            (Arc::clone(&self.free), life_ms),
            |listener, (free, life_ms)| {
                loop {
                    free.fetch_add(1, SeqCst);
                    let go_on = listener.wait(life_ms);
                    free.fetch_sub(1, SeqCst);
                    if !go_on {
                        return;
                    }
                    listener.allow_next();
                }
            },
        )
    }
}

impl Drop for Gate {
    /// When the last thread has gone the group closes, and the kernel allows whatever still waits.
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}
