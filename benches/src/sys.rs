//! Two system calls that rustix does not offer.
#![allow(unsafe_code, reason = "calls into libc")]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_nvme::memory::MADV_COLLAPSE;

/// The CPU time of all threads of process `pid`.
pub(crate) fn cpu_time(pid: u32) -> Result<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the variable that it is given.
    let found = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(found, "process {pid} has ended");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Moves a range of another process's memory into huge pages.
pub(crate) fn collapse(process: BorrowedFd<'_>, range: Range<usize>) -> io::Result<()> {
    let base = std::ptr::without_provenance_mut(range.start);
    let range = libc::iovec { iov_base: base, iov_len: range.len() };
    let process = process.as_raw_fd();
    // SAFETY: the call only reads `range`, and this advice changes no memory's contents.
    let result = unsafe {
        libc::syscall(
            libc::SYS_process_madvise,
            process,
            &raw const range,
            1usize,
            MADV_COLLAPSE,
            0,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
