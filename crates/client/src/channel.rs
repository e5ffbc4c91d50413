//! A queue pair on a session's controller, and the wait for its completions.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::Span;
use byway_nvme::spec::{Command, Completion};
use byway_nvme::spin::Courtesy;
use rustix::event::{EventfdFlags, eventfd};

use crate::host::IoQueue;
use crate::patience::{Patience, Wait};
use crate::session::{Session, keep};

/// Looks at the ring between looks at the clock.
const CLOCK_ROUNDS: u32 = 64;

#[inline]
fn this_cpu() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

/// A queue pair, used by one thread at a time.
#[derive(Debug)]
pub struct Channel {
    /// The session that it is on.
    pub session: Arc<Session>,
    queue: IoQueue,
    /// The eventfd that the device signals.
    pub interrupt: OwnedFd,
    patience: Patience,
    courtesy: Courtesy,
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
                patience: Patience::default(),
                courtesy: Courtesy::default(),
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
            self.queue.flags.set_host_cpu(this_cpu());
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
        let is_ready = self.is_ready() || (!self.shares_core() && self.spin_briefly());
        if is_ready { self.pop() } else { self.wait_longer() }
    }

    /// Whether a completion is ready.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.queue.rings.is_ready()
    }

    /// Whether the poller last ran on this CPU, where spinning only keeps it waiting.
    #[inline]
    pub fn shares_core(&self) -> bool {
        self.queue.flags.device_cpu() == this_cpu()
    }

    /// Returns whether a completion is ready, after a microsecond or two if none is.
    #[inline]
    pub fn spin_briefly(&self) -> bool {
        (0..CLOCK_ROUNDS).any(|_| {
            self.queue.rings.is_ready() || {
                std::hint::spin_loop();
                false
            }
        })
    }

    /// Whether `wait` is worth more spinning.
    pub fn should_spin(&mut self, wait: &mut Wait) -> bool {
        !self.shares_core() && self.patience.lasts(wait)
    }

    /// Asks for an interrupt, and returns whether there is still no completion.
    pub fn may_sleep(&mut self, wait: &mut Wait) -> bool {
        wait.has_slept = true;
        self.queue.flags.set_host_cpu(this_cpu());
        self.queue.flags.host_sleeps();
        !self.is_ready()
    }

    /// Ends a wait, and learns from it.
    pub fn end_wait(&mut self, wait: Wait) {
        if wait.has_slept {
            self.queue.flags.host_wakes();
        }
        self.patience.learn(wait);
    }

    #[inline(never)]
    fn wait_longer(&mut self) -> Option<Completion> {
        let mut wait = Wait::start();
        while self.should_spin(&mut wait) && !self.spin_briefly() {
            if self.queue.flags.is_delegated() && !self.courtesy.give_way(Instant::now()) {
                break;
            }
        }
        while !self.is_ready() && self.may_sleep(&mut wait) {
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
