//! A poller's io_uring, which carries its I/O and the eventfds that wake it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};

/// The `user_data` of a timeout, which is no [`Event`]'s.
const ALARM: u64 = 3;

/// What a completion is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An I/O, for [`Transfers::on_completion`](crate::Transfers::on_completion).
    Io(u32),
    /// The [watch](Ring::watch) with this token.
    Readable(u64),
    /// Nothing that needs handling.
    Wake,
}

impl Event {
    fn encode(self) -> u64 {
        match self {
            Self::Io(id) => u64::from(id) << 2,
            Self::Readable(token) => token << 2 | 1,
            Self::Wake => 2,
        }
    }

    /// Decodes a completion's `user_data`.
    #[inline]
    pub fn of(completion: &cqueue::Entry) -> Self {
        let value = completion.user_data() >> 2;
        match completion.user_data() & 3 {
            0 => Self::Io(value as u32),
            1 => Self::Readable(value),
            _ => Self::Wake,
        }
    }
}

/// The one handle through which a ring's queues are used.
pub struct Ring {
    pub(super) ring: Arc<IoUring>,
    unsubmitted: bool,
    /// When the latest timeout ends, and its length, which the kernel reads when it is submitted.
    alarm: (Instant, Box<Timespec>),
}

impl Ring {
    /// Makes a ring.
    pub(crate) fn new() -> io::Result<Self> {
        // Completions raise a flag that the poller checks, instead of interrupting it.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(4096)
            .build(256)?;
        Ok(Self {
            ring: Arc::new(ring),
            unsubmitted: false,
            alarm: (Instant::now(), Box::default()),
        })
    }

    /// Queues a request.
    ///
    /// # Safety
    /// The memory that it names must stay mapped until its completion is reaped.
    pub(super) unsafe fn push(&mut self, entry: squeue::Entry, event: Event) {
        // SAFETY: the caller's promise.
        unsafe { self.push_entry(entry.user_data(event.encode())) }
    }

    /// # Safety
    /// As for [`push`](Self::push).
    unsafe fn push_entry(&mut self, entry: squeue::Entry) {
        // SAFETY: `&mut self` makes this the only use of the queue; the caller vouches for the entry.
        while unsafe { self.ring.submission_shared().push(&entry) }.is_err() {
            let _ = self.ring.submit();
        }
        self.unsubmitted = true;
    }

    /// Completes with `token`, of at most 62 bits, each time that `eventfd` is signalled.
    pub fn watch(&mut self, eventfd: BorrowedFd<'_>, token: impl Into<u64>) {
        let entry =
            opcode::PollAdd::new(Fd(eventfd.as_raw_fd()), libc::POLLIN as u32).multi(true).build();
        // SAFETY: it names no memory, and the kernel takes its own reference in the `submit` below.
        unsafe { self.push(entry, Event::Readable(token.into())) };
        self.submit();
    }

    /// Ends the next [`wait`](Self::wait) once another ring of this poller's has a completion.
    pub(crate) fn wake_on(&mut self, ring: RawFd) {
        // SAFETY: it names no memory, and the poller keeps the other ring for as long as this one.
        unsafe {
            self.push(opcode::PollAdd::new(Fd(ring), libc::POLLIN as u32).build(), Event::Wake)
        };
    }

    /// Ends a [`watch`](Self::watch).
    pub fn unwatch(&mut self, token: impl Into<u64>) {
        let watch = Event::Readable(token.into()).encode();
        // SAFETY: it names neither memory nor a descriptor.
        unsafe { self.push(opcode::PollRemove::new(watch).build(), Event::Wake) };
    }

    /// Enters the kernel if there are requests to submit or completions to flush.
    #[inline]
    pub fn submit(&mut self) {
        // SAFETY: `&mut self` makes this the only use of the queue.
        let queue = unsafe { self.ring.submission_shared() };
        if self.unsubmitted || queue.taskrun() || queue.cq_overflow() {
            let queued = queue.len();
            drop(queue);
            // What the kernel is too short of memory to take now, it takes on the next round.
            self.unsubmitted = !self.ring.submit().is_ok_and(|taken| taken >= queued);
        }
    }

    /// Takes the next completion; see [`Event::of`].
    #[inline]
    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        // SAFETY: `&mut self` makes this the only use of the queue.
        unsafe { self.ring.completion_shared() }.find(|entry| entry.user_data() != ALARM)
    }

    /// Sleeps until there is a completion, or for `timeout`. It may return early.
    ///
    /// A timer that is still running serves the next sleeps too. Starting and cancelling one for each
    /// would reprogram the CPU's timer twice, which in a virtual machine costs more than the sleep.
    pub(crate) fn wait(&mut self, timeout: Option<Duration>) {
        let now = Instant::now();
        if let Some(timeout) = timeout
            && !(now < self.alarm.0 && self.alarm.0 <= now + timeout)
        {
            (self.alarm.0, *self.alarm.1) = (now + timeout, timeout.into());
            let entry = opcode::Timeout::new(&raw const *self.alarm.1).build().user_data(ALARM);
            // SAFETY: the kernel copies the length when it takes the request, which only `self` submits.
            unsafe { self.push_entry(entry) };
        }
        // SAFETY: `&mut self` makes this the only use of the queue.
        let queued = unsafe { self.ring.submission_shared() }.len();
        self.unsubmitted = !self.ring.submit_and_wait(1).is_ok_and(|taken| taken >= queued);
    }
}
