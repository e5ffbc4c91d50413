//! System calls that rustix does not wrap.

#![allow(unsafe_code, reason = "raw system calls, each behind a safe function")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use byway_os::lock::{END, Lock, LockKind, LockOp, Target};
use byway_os::page_cache::take_writeback_error;
use rustix::fs::OFlags;
use rustix::io::{Errno, FdFlags};

/// Whether the file has a record lock through another description, or this process has one at all.
/// Closing any descriptor of the file would drop the latter.
pub fn has_record_locks(file: BorrowedFd<'_>) -> bool {
    let all = Lock { target: Target::Bytes(0..END), kind: LockKind::Exclusive };
    matches!(LockOp::Query(all).apply(file, false), Ok(Some(_)))
}

/// Sets a description's status flags. A process that has lost the right to `O_NOATIME` does without.
pub fn set_flags(file: BorrowedFd<'_>, flags: OFlags) -> Result<(), Errno> {
    rustix::fs::fcntl_setfl(file, flags)
        .or_else(|_| rustix::fs::fcntl_setfl(file, flags - OFlags::NOATIME))
}

/// Whether writeback of the file has failed since this description last reported that it had.
pub fn has_writeback_error(file: BorrowedFd<'_>) -> bool {
    matches!(take_writeback_error(file), Err(Errno::IO | Errno::NOSPC | Errno::DQUOT))
}

/// Puts the description of `new` under the number of `old`, in one step.
pub fn replace_description(old: BorrowedFd<'_>, new: BorrowedFd<'_>) -> io::Result<()> {
    let closes_on_exec = rustix::io::fcntl_getfd(old)?.contains(FdFlags::CLOEXEC);
    let flags = if closes_on_exec { libc::O_CLOEXEC } else { 0 };
    // SAFETY: the number stays open throughout, and keeps its owner.
    match unsafe { libc::dup3(new.as_raw_fd(), old.as_raw_fd(), flags) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: zero is a valid set, and this thread gets its own mask back.
    unsafe {
        let [mut all, mut old] = std::mem::zeroed::<[libc::sigset_t; 2]>();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut old);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const old, std::ptr::null_mut());
        spawned.map(drop)
    }
}
