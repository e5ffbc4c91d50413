//! Counts of lost writes, which the daemon keeps and clients can read even after it has died.
//!
//! The daemon fails the syncs of a file that has lost a write. A client that takes the file back
//! has to go on failing them, so it compares the file's count with what it was at the open.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::fs::{MemfdFlags, SealFlags};
use serde::{Deserialize, Serialize};

use crate::memory::{SharedMemory, Span};

/// The most files that the daemon can have open. Only counts that have changed take memory.
const COUNTERS: u32 = 1 << 22;
const COUNTER_LEN: usize = size_of::<u32>();

/// Which of the counters is a file's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CounterId(u32);

impl CounterId {
    /// No file's. It counts changes to what [`Welcome`](crate::control::Reply::Welcome) says.
    pub const VOLUMES: Self = Self(COUNTERS);

    fn offset(self) -> usize {
        self.0 as usize * COUNTER_LEN
    }

    /// For a client: the count, from the descriptor of a [`Losses`].
    pub fn read(self, losses: BorrowedFd<'_>) -> io::Result<u32> {
        let mut count = [0; COUNTER_LEN];
        rustix::io::pread(losses, &mut count, self.offset() as u64)?;
        Ok(u32::from_ne_bytes(count))
    }
}

/// The daemon's side. Its descriptor is for clients, who cannot write through it.
#[derive(Debug)]
pub struct Losses {
    counts: Span,
    fd: OwnedFd,
    allocator: Arc<Mutex<Allocator>>,
}

#[derive(Debug, Default)]
struct Allocator {
    last: CounterId,
    in_use: HashSet<CounterId>,
}

impl Losses {
    /// All counts start at zero.
    pub fn new() -> io::Result<Self> {
        let len = CounterId::VOLUMES.offset() + COUNTER_LEN;
        let fd = rustix::fs::memfd_create(
            "byway-losses",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&fd, len as u64)?;
        let counts = SharedMemory::map(&fd, 0, len)?.into();
        let seals = SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&fd, seals)?;
        Ok(Self { counts, fd, allocator: Arc::default() })
    }

    /// Has clients ask again which volumes are served.
    pub fn note_new_volumes(&self) {
        self.counts.view().word(CounterId::VOLUMES.offset()).fetch_add(1, SeqCst);
    }

    /// A counter that no other open file has. They are handed out in rotation, because a client
    /// reads its file's count just after closing the file.
    pub fn counter(&self) -> Option<Counter> {
        let allocator = &mut *self.allocator.lock().unwrap_or_else(PoisonError::into_inner);
        let id = (1..=COUNTERS)
            .map(|step| CounterId((allocator.last.0 + step) % COUNTERS))
            .find(|id| allocator.in_use.insert(*id))?;
        allocator.last = id;
        let word = self.counts.slice(id.offset(), COUNTER_LEN);
        Some(Counter { id, word, allocator: Arc::clone(&self.allocator) })
    }
}

impl AsFd for Losses {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// One file's counter, which is free again once this is dropped.
#[derive(Debug)]
pub struct Counter {
    /// Its name among clients.
    pub id: CounterId,
    /// The word to add to when the file loses a write.
    pub word: Span,
    allocator: Arc<Mutex<Allocator>>,
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.allocator.lock().unwrap_or_else(PoisonError::into_inner).in_use.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_file_inherits_anothers_loss() {
        let losses = Losses::new().unwrap();
        let failing = losses.counter().unwrap();
        let closed = losses.counter().unwrap().id;
        let healthy: Vec<_> = (0..70_000).map(|_| losses.counter().unwrap()).collect();
        failing.word.view().word(0).fetch_add(1, SeqCst);

        assert_eq!(failing.id.read(losses.as_fd()).unwrap(), 1);
        assert!(healthy.iter().all(|file| file.id.read(losses.as_fd()).unwrap() == 0));
        assert!(healthy.iter().all(|file| file.id != closed));
    }
}
