//! A queue pair on a session's controller, and the wait for its completions.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::Span;
use byway_nvme::spec::{Command, Completion};
use byway_wait::{Action, Peer, Policy, Wait, cpus};
use rustix::event::{EventfdFlags, eventfd};

use crate::host::IoQueue;
use crate::session::{Session, keep};

/// Polls of the ring between readings of the clock.
const CLOCK_POLLS: u32 = 64;

/// A queue pair, used by one thread at a time.
#[derive(Debug)]
pub struct Channel {
    /// The session that it is on.
    pub session: Arc<Session>,
    queue: IoQueue,
    /// The eventfd that the device signals.
    pub interrupt: OwnedFd,
    policy: Policy,
    /// The memory to unmap afterwards: the pair's own, and any that was shared through it.
    mapped: Vec<Span>,
}

impl Channel {
    /// Makes a pair with room for `depth` commands, and `extra` bytes of DMA memory that last as
    /// long as it does.
    pub fn new(session: &Arc<Session>, depth: usize, extra: usize) -> io::Result<(Self, Span)> {
        // Twice the depth, so that the device seldom needs to look at the completion doorbell.
        let layout = QueueLayout::new((2 * depth).max(64) as u32);
        let interrupt = keep(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        let (queue, memory) = session.with_driver(|driver| {
            let memory = driver.link.allocate(layout.bytes() + extra)?;
            let queue = driver
                .create_queue(layout, &memory, interrupt.as_fd())
                .inspect_err(|_| drop(driver.link.unmap(&memory)))?;
            Ok((queue, memory))
        })?;
        let extra = memory.slice(layout.bytes(), extra);
        Ok((
            Self {
                session: Arc::clone(session),
                queue,
                interrupt,
                policy: Policy::for_this_process(),
                mapped: vec![memory],
            },
            extra,
        ))
    }

    /// Lets the device use `memory`, all of `fd`, for as long as this channel lasts.
    pub fn share(&mut self, memory: &Span, fd: &OwnedFd) -> io::Result<()> {
        self.session.with_driver(|driver| driver.link.map(memory, fd.as_fd()))?;
        self.mapped.push(memory.clone());
        Ok(())
    }

    /// Queues a command, which the device sees after the next [`submit`](Self::submit).
    #[inline(always)]
    pub fn push(&mut self, command: &Command) {
        self.queue.rings.push(command);
    }

    /// Shows the device the commands that have been pushed.
    #[inline]
    pub fn submit(&mut self) {
        if self.queue.rings.ring() && self.queue.flags.device_needs_kick() {
            self.queue.flags.set_host_cpu(cpus::current());
            self.session.kick();
        }
    }

    /// Takes a completion, if one is ready.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        self.queue.rings.pop()
    }

    /// Submits, and waits for a completion. `None` means that the session has closed, and that no
    /// command without a completion will get one.
    #[inline]
    pub fn wait(&mut self) -> Option<Completion> {
        self.submit();
        let is_ready = self.is_ready() || (!self.shares_cpu() && self.spin_briefly());
        if is_ready { self.pop() } else { self.wait_longer() }
    }

    /// Whether a completion is ready.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.queue.rings.is_ready()
    }

    /// Whether the poller last ran on this CPU, where spinning only keeps it waiting.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        self.queue.flags.device_cpu() == cpus::current()
    }

    /// Returns whether a completion is ready, after a microsecond or two if none is.
    #[inline]
    pub fn spin_briefly(&self) -> bool {
        (0..CLOCK_POLLS).any(|_| {
            self.queue.rings.is_ready() || {
                std::hint::spin_loop();
                false
            }
        })
    }

    /// What to do next in `wait`. After [`Action::Sleep`], call [`may_sleep`](Self::may_sleep).
    pub fn next_action(&mut self, wait: &mut Wait) -> Action {
        let peer = match (self.shares_cpu(), self.queue.flags.is_delegated()) {
            (true, _) => Peer::Here,
            (false, true) => Peer::Anywhere,
            (false, false) => Peer::Elsewhere,
        };
        self.policy.next(wait, peer, Instant::now())
    }

    /// Asks for an interrupt, and returns whether there is still no completion.
    pub fn may_sleep(&mut self) -> bool {
        self.queue.flags.set_host_cpu(cpus::current());
        self.queue.flags.host_sleeps();
        !self.is_ready()
    }

    /// Ends a wait, and learns from it.
    pub fn end_wait(&mut self, wait: Wait) {
        if wait.has_slept() {
            self.queue.flags.host_wakes();
        }
        self.policy.end(wait, Instant::now());
    }

    #[inline(never)]
    fn wait_longer(&mut self) -> Option<Completion> {
        let mut wait = Wait::new(Instant::now());
        loop {
            match self.next_action(&mut wait) {
                Action::Spin => {}
                Action::Yield => std::thread::yield_now(),
                Action::Sleep => break,
            }
            if self.spin_briefly() {
                break;
            }
        }
        while !self.is_ready() && self.may_sleep() {
            if self.session.wait(Some(self.interrupt.as_fd()), None) {
                break;
            }
            let _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
        }
        self.end_wait(wait);
        self.pop()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // A session that has ended has freed it all already.
        let _ = self.session.with_driver(|driver| {
            driver.delete_queue(self.queue.id)?;
            self.mapped.iter().try_for_each(|memory| driver.link.unmap(memory))
        });
    }
}
