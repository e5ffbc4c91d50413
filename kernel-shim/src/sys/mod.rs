//! System calls that rustix does not wrap.

#![allow(unsafe_code, reason = "raw system calls, each behind a safe function")]

pub mod fanotify;
pub mod fs;
pub mod lease;
pub mod process;

use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};

/// Whether `poll` reports one of `events`, a hang-up or an error now.
pub fn has_event(fd: impl AsFd, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&fd, events)], Some(&Timespec::default())) == Ok(1)
}

/// A C function's result, where a negative one means that `errno` is set.
fn check<T: Into<i64> + Copy>(result: T) -> Result<T> {
    if result.into() < 0 {
        Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
    } else {
        Ok(result)
    }
}

/// # Safety
/// `result` is what a call that makes a new descriptor has just returned.
unsafe fn owned(result: libc::c_int) -> Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    check(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}
