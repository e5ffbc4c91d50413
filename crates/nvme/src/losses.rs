//! Counts of lost writes, which the daemon keeps and clients can read even after it has died.
//!
//! The daemon fails the syncs of a file that has lost a write. A client that takes the file back
//! has to go on failing them, so it compares the file's count with what it was at the open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};

use crate::memory::{SharedMemory, Span};

/// Files whose inode numbers differ by a multiple of this share a count. That can only fail a sync
/// which would have succeeded, and only on a failing medium.
const SLOTS: u64 = 65_521;
const SLOT_LEN: usize = size_of::<u32>();

fn offset(inode: u64) -> usize {
    (inode % SLOTS) as usize * SLOT_LEN
}

/// The daemon's side. Its descriptor is for clients, who cannot write through it.
#[derive(Debug)]
pub struct Losses {
    counts: Span,
    fd: OwnedFd,
}

impl Losses {
    /// All counts start at zero.
    pub fn new() -> io::Result<Self> {
        let len = SLOTS as usize * SLOT_LEN;
        let fd = rustix::fs::memfd_create(
            "byway-losses",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&fd, len as u64)?;
        let counts = SharedMemory::map(&fd, 0, len)?.into();
        let seals = SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&fd, seals)?;
        Ok(Self { counts, fd })
    }

    /// The word to add to when the file loses a write.
    pub fn counter(&self, inode: u64) -> Span {
        self.counts.slice(offset(inode), SLOT_LEN)
    }
}

impl AsFd for Losses {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A client's side: the file's count, from the descriptor of a [`Losses`].
pub fn count(losses: BorrowedFd<'_>, inode: u64) -> io::Result<u32> {
    let mut count = [0; SLOT_LEN];
    rustix::io::pread(losses, &mut count, offset(inode) as u64)?;
    Ok(u32::from_ne_bytes(count))
}
