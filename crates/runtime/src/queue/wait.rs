//! Waiting with a time-out, or in somebody else's event loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_wait::{Action, Wait};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

use super::{Completion, Queue};

/// What [`Queue::descriptor`] gives.
#[derive(Debug)]
pub struct Notifier {
    /// Over `finished` and the queue's [`sources`](Queue::sources).
    epoll: OwnedFd,
    /// Signalled for completions that the queue itself has.
    finished: OwnedFd,
}

impl Notifier {
    fn watch(&self, source: BorrowedFd<'_>, events: PollFlags) -> io::Result<()> {
        let events = EventFlags::from_bits_retain(events.bits().into());
        match epoll::add(&self.epoll, source, EventData::new_u64(0), events) {
            Err(Errno::EXIST) => Ok(()),
            result => Ok(result?),
        }
    }
}

impl Queue {
    /// Waits for a completion for at most `timeout`; `None` if none came or nothing is in flight.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Completion> {
        self.local.caller_blocks = false;
        self.take_ready().or_else(|| self.wait_until(Instant::now().checked_add(timeout)))
    }

    /// A descriptor for `poll` or `epoll`, which is readable when [`poll`](Self::poll) should be called.
    /// It lasts as long as the queue, except that a forked child must ask for its own.
    ///
    /// Before each wait on it, call `poll` until that returns `None`, and [`submit`](Self::submit)
    /// whatever is started after that. From now on, a poll that finds nothing makes system calls.
    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        self.check_fork();
        if self.notifier.is_none() {
            let notifier = Notifier {
                epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                // Readable at first, so that the caller's first poll asks for an interrupt.
                finished: eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            };
            notifier.watch(notifier.finished.as_fd(), PollFlags::IN)?;
            self.notifier = Some(notifier);
            self.watch_sources().inspect_err(|_| self.notifier = None)?;
        }
        Ok(self.notifier.as_ref().expect("it has been made").epoll.as_fd())
    }

    /// What tells of the daemon's end, of the device's completions, and of the kernel's.
    fn sources(&self) -> [Option<(BorrowedFd<'_>, PollFlags)>; 3] {
        let channel = self.channel.as_ref();
        [
            channel.map(|channel| (channel.session.as_fd(), PollFlags::RDHUP)),
            channel.map(|channel| (channel.interrupt.as_fd(), PollFlags::IN)),
            self.local.descriptor().map(|ring| (ring, PollFlags::IN)),
        ]
    }

    /// For when there is a new source.
    pub(super) fn watch_sources(&self) -> io::Result<()> {
        let Some(notifier) = &self.notifier else { return Ok(()) };
        self.sources().into_iter().flatten().try_for_each(|(fd, events)| notifier.watch(fd, events))
    }

    /// For a channel that is about to go, whose descriptors have duplicates.
    pub(super) fn unwatch_channel(&self) {
        if let (Some(notifier), Some(channel)) = (&self.notifier, &self.channel) {
            let _ = epoll::delete(&notifier.epoll, channel.session.as_fd());
            let _ = epoll::delete(&notifier.epoll, &channel.interrupt);
        }
    }

    /// Makes sure that the descriptor is readable, now or at the next completion.
    #[inline(never)]
    pub(super) fn arm_notifier(&mut self) {
        let has_commands = self.has_commands();
        let may_sleep = !has_commands || self.channel.as_mut().is_none_or(|it| it.may_sleep());
        let is_ready = !(may_sleep && self.finished.is_empty() && self.hits.count() == 0);
        if let (Some(notifier), true) = (&self.notifier, is_ready) {
            let _ = rustix::io::write(&notifier.finished, &1u64.to_ne_bytes());
        }
    }

    /// A poll that has found nothing, of a queue that has a descriptor.
    #[inline(never)]
    pub(super) fn poll_sources(&mut self) -> Option<Completion> {
        if let Some(notifier) = &self.notifier {
            let _ = rustix::io::read(&notifier.finished, &mut [0; 8]);
        }
        self.sleep(Some(Duration::ZERO));
        self.submit();
        self.take_ready()
    }

    /// Whether the device has any of the operations.
    fn has_commands(&self) -> bool {
        self.in_flight
            > self.finished.len() + self.hits.count() + self.held.count + self.local.in_flight
    }

    #[inline(never)]
    pub(super) fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Completion> {
        let mut wait = Wait::new(Instant::now());
        let completion = loop {
            self.ring_doorbells();
            let completion = self.take_ready();
            if completion.is_some() || self.in_flight == 0 {
                break completion;
            }
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            if timeout == Some(Duration::ZERO) {
                break None;
            }
            let has_commands = self.has_commands();
            if let Some(channel) = self.channel.as_mut().filter(|_| has_commands) {
                match channel.next_action(&mut wait) {
                    Action::Spin => _ = channel.spin_briefly(),
                    Action::Yield => std::thread::yield_now(),
                    Action::Sleep if channel.may_sleep() => self.sleep(timeout),
                    Action::Sleep => {}
                }
            } else {
                self.sleep(timeout);
            }
        };
        if let Some(channel) = &mut self.channel {
            channel.end_wait(wait);
        }
        completion.or_else(|| self.poll())
    }

    /// Waits for one of the sources, and takes its event.
    fn sleep(&mut self, timeout: Option<Duration>) {
        let sources = self.sources();
        let Some(any) = sources.into_iter().flatten().next() else { return };
        let mut fds = sources.map(|source| {
            let (fd, events) = source.unwrap_or(any);
            PollFd::from_borrowed_fd(fd, events)
        });
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = rustix::event::poll(&mut fds, timeout.as_ref());
        let [has_closed, was_interrupted, _] = fds.map(|fd| !fd.revents().is_empty());
        match &self.channel {
            Some(_) if has_closed => self.leave_session(),
            Some(channel) if was_interrupted => {
                _ = rustix::io::read(&channel.interrupt, &mut [0; 8])
            }
            _ => {}
        }
    }
}
