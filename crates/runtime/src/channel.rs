//! A queue pair on a session's controller, and the wait for its completions.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_nvme::host::{IoQueue, QueueLayout};
use byway_nvme::memory::Span;
use byway_nvme::spec::{Command, Completion, Status};
use byway_nvme::spin::SpinBudget;
use rustix::event::{EventfdFlags, eventfd};

use crate::interpose::keep;
use crate::session::Session;

const MAX_SPIN: Duration = Duration::from_micros(200);
/// Looks at the ring between looks at the clock.
const CLOCK_ROUNDS: u32 = 64;

/// Why a command gave no result.
#[derive(Debug)]
pub enum Failure {
    /// It failed as the system call would have.
    Io(io::Error),
    /// Its window or its session is gone. It may be sent again by another route.
    Gone,
}

/// A command's result.
#[inline]
pub fn outcome(completion: &Completion) -> Result<usize, Failure> {
    match completion.status() {
        Status::SUCCESS => Ok(completion.result as usize),
        Status::LBA_OUT_OF_RANGE => Err(Failure::Gone),
        _ => Err(Failure::Io(io::Error::from_raw_os_error(completion.result as i32))),
    }
}

/// A queue pair, used by one thread at a time.
#[derive(Debug)]
pub struct Channel {
    pub session: Arc<Session>,
    queue: IoQueue,
    interrupt: OwnedFd,
    spin: SpinBudget,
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
                spin: SpinBudget::new(MAX_SPIN),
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

    #[inline]
    pub fn push(&mut self, command: &Command) {
        self.queue.rings.push(command);
    }

    /// Shows the device the commands that have been pushed.
    #[inline]
    pub fn submit(&mut self) {
        if self.queue.rings.ring() && self.queue.flags.device_needs_kick() {
            self.session.kick();
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        self.queue.rings.pop()
    }

    /// Submits, and waits for a completion. `None` means that the session has closed, and that no
    /// command without a completion will get one.
    #[inline]
    pub fn wait(&mut self) -> Option<Completion> {
        self.submit();
        if self.spin_briefly() { self.pop() } else { self.wait_longer() }
    }

    #[inline]
    fn spin_briefly(&self) -> bool {
        (0..CLOCK_ROUNDS).any(|_| {
            self.queue.rings.is_ready() || {
                std::hint::spin_loop();
                false
            }
        })
    }

    #[inline(never)]
    fn wait_longer(&mut self) -> Option<Completion> {
        let (start, flags) = (Instant::now(), &self.queue.flags);
        while start.elapsed() < self.spin.get()
            && flags.device_cpu() != rustix::thread::sched_getcpu() as u32
        {
            if self.spin_briefly() {
                return self.pop();
            }
        }
        loop {
            flags.host_sleeps();
            let closed = !self.queue.rings.is_ready()
                && self.session.wait(Some(self.interrupt.as_fd()), None);
            let _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
            if closed || self.queue.rings.is_ready() {
                flags.host_wakes();
                self.spin.slept(start.elapsed());
                return self.pop();
            }
        }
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
