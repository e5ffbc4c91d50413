//! What the page cache holds of a file, and whether writing it back has failed.

#![allow(unsafe_code, reason = "two system calls that rustix does not wrap")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};

const SYS_CACHESTAT: libc::c_long = 451;

/// Counts of a file's pages.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are those of `struct cachestat`")]
pub struct CacheStat {
    pub cached: u64,
    pub dirty: u64,
    pub under_writeback: u64,
    pub evicted: u64,
    recently_evicted: u64,
}

/// cachestat(2). A `len` of zero means the rest of the file.
pub fn cachestat(file: BorrowedFd<'_>, offset: u64, len: u64) -> Result<CacheStat> {
    let (range, mut stat) = ([offset, len], CacheStat::default());
    // SAFETY: the arguments have the layouts of `cachestat_range` and `cachestat`.
    check(unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), &raw mut stat, 0u32)
    })?;
    Ok(stat)
}

/// How many bytes of a file are in the page cache.
pub fn cached_bytes(file: BorrowedFd<'_>) -> Result<u64> {
    cachestat(file, 0, 0).map(|pages| pages.cached * rustix::param::page_size() as u64)
}

/// The error of any failed writeback of the file that this description has yet to report. The
/// kernel reports it once, so the description's next `fsync` will not.
pub fn take_writeback_error(file: BorrowedFd<'_>) -> Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
    // SAFETY: it takes only integers. No page lies at that offset, so it does not wait.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), i64::MAX - 1, 1, wait) }.into())
}

fn check(result: libc::c_long) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
