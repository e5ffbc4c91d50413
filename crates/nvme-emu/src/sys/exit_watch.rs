//! How a poller learns, without a system call, that a process has exited.
//!
//! `do_notify_parent` wakes a pidfd's waiters under `tasklist_lock`, so before the parent can reap.
//! The wake-up goes through the epoll set to a poll request in this ring, and sets
//! `IORING_SQ_TASKRUN`. With `IORING_SETUP_DEFER_TASKRUN` the ring has a work list of its own, and
//! the flag stays set until we enter it. Without, the list is the thread's, and work that is pending
//! for the poller's other ring would leave the flag clear.

#![allow(unsafe_code, reason = "submits a poll request")]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use io_uring::types::Fd;
use io_uring::{EnterFlags, IoUring, opcode};

use crate::process::Processes;

/// A ring with one request in it.
pub struct ExitWatch {
    ring: IoUring,
    processes: Arc<Processes>,
    armed: bool,
}

impl ExitWatch {
    pub fn new(processes: &Arc<Processes>) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_r_disabled()
            .build(2)?;
        Ok(Self { ring, processes: Arc::clone(processes), armed: false })
    }

    /// Binds the ring to the calling thread.
    pub fn start(&mut self) {
        self.ring.submitter().register_enable_rings().expect("the ring is still disabled");
        self.rearm();
    }

    /// Notes every exit so far. Call it after reading a doorbell, whose writer may have reaped a
    /// process, and inside the guard, which a revocation that follows a later exit waits for.
    #[inline]
    pub fn check(&mut self) {
        if !self.armed || self.ring.submission().taskrun() {
            self.rearm();
        }
    }

    /// Leaves it unarmed if the request has completed, or the kernel could not take it. The next
    /// check then comes here again.
    #[cold]
    fn rearm(&mut self) {
        let mut queue = self.ring.submission();
        if !self.armed && queue.is_empty() {
            let set = Fd(self.processes.as_fd().as_raw_fd());
            // SAFETY: the request names no memory, and `processes` keeps the descriptor open.
            let _ = unsafe { queue.push(&opcode::PollAdd::new(set, libc::POLLIN as u32).build()) };
        }
        let (queued, flags) = (queue.len() as u32, EnterFlags::GETEVENTS.bits());
        drop(queue);
        // SAFETY: there is no extended argument.
        let _ = unsafe { self.ring.submitter().enter::<()>(queued, 0, flags, None) };
        self.armed = self.ring.completion().count() == 0 && self.ring.submission().is_empty();
        self.processes.note_exits();
    }
}
