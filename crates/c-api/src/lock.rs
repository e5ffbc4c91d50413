//! Locks.

use std::ffi::c_int;
use std::fs::TryLockError;
use std::io;
use std::ops::Range;

use byway::{File, LockKind};

use crate::{given, status};

/// Where a range without an end ends.
const END: u64 = 1 << 63;

/// `struct byway_range_lock`.
#[repr(C)]
pub struct RangeLock {
    kind: c_int,
    start: u64,
    len: u64,
}

impl RangeLock {
    /// `None` is `F_UNLCK`.
    fn kind(&self) -> io::Result<Option<LockKind>> {
        match self.kind {
            libc::F_RDLCK => Ok(Some(LockKind::Shared)),
            libc::F_WRLCK => Ok(Some(LockKind::Exclusive)),
            libc::F_UNLCK => Ok(None),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn range(&self) -> io::Result<Range<u64>> {
        let end = if self.len == 0 { END } else { self.start.saturating_add(self.len) };
        (end <= END).then_some(self.start..end).ok_or(io::Error::from_raw_os_error(libc::EOVERFLOW))
    }
}

fn tried(result: Result<(), TryLockError>) -> io::Result<()> {
    result.map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::from_raw_os_error(libc::EAGAIN),
        TryLockError::Error(error) => error,
    })
}

/// `flock(2)`.
#[unsafe(no_mangle)]
pub extern "C" fn byway_flock(file: Option<&File>, operation: c_int) -> c_int {
    status(|| match (operation & !libc::LOCK_NB, operation & libc::LOCK_NB == 0) {
        (libc::LOCK_SH, true) => given(file)?.lock_shared(),
        (libc::LOCK_SH, false) => tried(given(file)?.try_lock_shared()),
        (libc::LOCK_EX, true) => given(file)?.lock(),
        (libc::LOCK_EX, false) => tried(given(file)?.try_lock()),
        (libc::LOCK_UN, _) => given(file)?.unlock(),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    })
}

fn set(file: Option<&File>, lock: Option<&RangeLock>, wait: bool) -> c_int {
    status(|| {
        let (file, lock) = given(file.zip(lock))?;
        match lock.kind()? {
            Some(kind) if wait => file.lock_range(lock.range()?, kind),
            Some(kind) => tried(file.try_lock_range(lock.range()?, kind)),
            None => file.unlock_range(lock.range()?),
        }
    })
}

/// `F_OFD_SETLK`.
#[unsafe(no_mangle)]
pub extern "C" fn byway_setlk(file: Option<&File>, lock: Option<&RangeLock>) -> c_int {
    set(file, lock, false)
}

/// `F_OFD_SETLKW`.
#[unsafe(no_mangle)]
pub extern "C" fn byway_setlkw(file: Option<&File>, lock: Option<&RangeLock>) -> c_int {
    set(file, lock, true)
}

/// `F_OFD_GETLK`.
#[unsafe(no_mangle)]
pub extern "C" fn byway_getlk(file: Option<&File>, lock: Option<&mut RangeLock>) -> c_int {
    status(|| {
        let (file, lock) = given(file.zip(lock))?;
        match file.conflicting_lock(lock.range()?, given(lock.kind()?)?)? {
            Some(byway::RangeLock { range: Range { start, end }, kind, .. }) => {
                let kind = if kind == LockKind::Shared { libc::F_RDLCK } else { libc::F_WRLCK };
                *lock = RangeLock { kind, start, len: if end == END { 0 } else { end - start } };
            }
            None => lock.kind = libc::F_UNLCK,
        }
        Ok(())
    })
}
