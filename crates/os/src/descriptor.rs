//! Reaching an open file again through its descriptor.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

/// The name by which a descriptor's file can be opened again, or its present name be read.
pub fn proc_path(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd()).into()
}

/// A new description of the file that `fd` names.
pub fn reopen(fd: BorrowedFd<'_>, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::io::retry_on_intr(|| {
        rustix::fs::open(proc_path(fd), flags | OFlags::CLOEXEC, Mode::empty())
    })
}
