//! What a controller's log pages and asynchronous events tell of its queues.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::spec::{Command, Status, nvm};

/// One entry of the Error Information log.
#[derive(Clone, Copy, Debug)]
pub struct LoggedError {
    /// Counts the controller's errors from one.
    pub number: u64,
    pub sq: u16,
    pub cid: u16,
    pub status: Status,
}

/// The errors that a controller has met.
#[derive(Debug, Default)]
pub struct Health {
    /// The newest first.
    pub errors: VecDeque<LoggedError>,
    /// Reads and writes that the medium or the file system failed.
    pub media_errors: u64,
    /// Whether a queue has been stopped for its doorbell since the host was last told.
    pub bad_doorbell: bool,
}

impl Health {
    /// How many errors are kept.
    pub const ENTRIES: usize = 16;

    pub fn error_count(&self) -> u64 {
        self.errors.front().map_or(0, |newest| newest.number)
    }

    #[cold]
    pub fn note_error(&mut self, sq: u16, cid: u16, status: Status) {
        let number = self.error_count() + 1;
        self.errors.truncate(Self::ENTRIES - 1);
        self.errors.push_front(LoggedError { number, sq, cid, status });
        self.media_errors += u64::from(status == Status::INTERNAL_ERROR);
    }

    #[cold]
    pub fn note_bad_doorbell(&mut self) {
        // All ones mark an error that belongs to no command.
        self.note_error(u16::MAX, u16::MAX, Status::INVALID_FIELD);
        self.bad_doorbell = true;
    }
}

/// The standard reads and writes that one completion queue has taken. Only its poller writes them.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Usage([AtomicU64; 4]);

impl Usage {
    #[inline]
    pub fn note(&self, command: &Command) {
        if matches!(command.opcode, nvm::READ | nvm::WRITE) {
            let direction = usize::from(command.opcode == nvm::WRITE);
            for (count, more) in
                [(&self.0[direction], command.block_count()), (&self.0[2 + direction], 1)]
            {
                count.store(count.load(Relaxed) + more, Relaxed);
            }
        }
    }

    /// Adds the blocks read, blocks written, reads and writes to `totals`.
    pub fn add_to(&self, totals: &mut [u64; 4]) {
        totals.iter_mut().zip(&self.0).for_each(|(total, count)| *total += count.load(Relaxed));
    }
}
