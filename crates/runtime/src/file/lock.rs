//! A file's locks.

use std::fs::TryLockError;
use std::io;
use std::ops::{Range, RangeBounds};

use byway_os::lock::{Lock, LockKind, LockOp, Target};

use super::File;

/// Another's lock on some bytes; see [`File::conflicting_lock`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RangeLock {
    /// Its bytes. A lock that has no end ends at 2^63.
    pub range: Range<u64>,
    /// Whether it is shared.
    pub kind: LockKind,
}

/// Locks are the kernel's in all that others can see, and do not keep a file from being direct.
impl File {
    /// As [`std::fs::File::lock`], which is `flock(2)`.
    #[inline]
    pub fn lock(&self) -> io::Result<()> {
        self.take_lock(Target::File, LockKind::Exclusive, true)
    }

    /// As [`std::fs::File::lock_shared`].
    #[inline]
    pub fn lock_shared(&self) -> io::Result<()> {
        self.take_lock(Target::File, LockKind::Shared, true)
    }

    /// As [`std::fs::File::try_lock`].
    #[inline]
    pub fn try_lock(&self) -> Result<(), TryLockError> {
        tried(self.take_lock(Target::File, LockKind::Exclusive, false))
    }

    /// As [`std::fs::File::try_lock_shared`].
    #[inline]
    pub fn try_lock_shared(&self) -> Result<(), TryLockError> {
        tried(self.take_lock(Target::File, LockKind::Shared, false))
    }

    /// As [`std::fs::File::unlock`]. It leaves byte-range locks alone.
    #[inline]
    pub fn unlock(&self) -> io::Result<()> {
        self.binding().lock(&LockOp::Unlock(Target::File), false).map(drop)
    }

    /// Waits for a lock on some bytes, as `F_OFD_SETLKW`. It replaces whatever this file holds on
    /// them, and conflicts with other opens' byte-range and POSIX locks, but not with [`lock`](Self::lock).
    ///
    /// A shared lock needs a file that is open for reading, and an exclusive one for writing. The range
    /// may lie past the file's end, but must have a byte below 2^63.
    pub fn lock_range(&self, range: impl RangeBounds<u64>, kind: LockKind) -> io::Result<()> {
        self.take_lock(Target::bytes(range)?, kind, true)
    }

    /// As [`lock_range`](Self::lock_range), without waiting: `F_OFD_SETLK`.
    pub fn try_lock_range(
        &self,
        range: impl RangeBounds<u64>,
        kind: LockKind,
    ) -> Result<(), TryLockError> {
        let target = Target::bytes(range).map_err(io::Error::from);
        tried(target.and_then(|target| self.take_lock(target, kind, false)))
    }

    /// Releases whatever this file holds on some bytes, which may be part of a lock.
    pub fn unlock_range(&self, range: impl RangeBounds<u64>) -> io::Result<()> {
        self.binding().lock(&LockOp::Unlock(Target::bytes(range)?), false).map(drop)
    }

    /// One of the locks that [`lock_range`](Self::lock_range) would wait for, as `F_OFD_GETLK`.
    pub fn conflicting_lock(
        &self,
        range: impl RangeBounds<u64>,
        kind: LockKind,
    ) -> io::Result<Option<RangeLock>> {
        let query = LockOp::Query(Lock { target: Target::bytes(range)?, kind });
        Ok(match self.binding().lock(&query, false)? {
            Some(Lock { target: Target::Bytes(range), kind }) => Some(RangeLock { range, kind }),
            _ => None,
        })
    }

    #[inline]
    fn take_lock(&self, target: Target, kind: LockKind, wait: bool) -> io::Result<()> {
        self.binding().lock(&LockOp::Lock(Lock { target, kind }), wait).map(drop)
    }
}

fn tried(result: io::Result<()>) -> Result<(), TryLockError> {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => TryLockError::WouldBlock,
        _ => TryLockError::Error(error),
    })
}
