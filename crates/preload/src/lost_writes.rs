//! Failing the syncs of an open file that has lost a write.
//!
//! The kernel reports a failed writeback only to descriptions that were open at the time, and a file
//! that returns gets a new one. That is then marked, with a signal number for `F_SETSIG` that no
//! program can use. The mark is the description's, so duplicates, children and other programs under
//! `byway run` see it too. A marked description never moves again.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use byway_client::Control;

use crate::sys::{self, borrow};
use crate::{process, table};

pub const REASON: &str = "it has lost a write";
/// glibc keeps this signal for itself.
const MARK: i32 = 32;

/// Whether this process has marked a description, or seen a mark.
static IS_KNOWN: AtomicBool = AtomicBool::new(false);

pub fn mark(fd: RawFd) {
    IS_KNOWN.store(true, SeqCst);
    sys::set_signal(fd, MARK);
}

fn is_marked(fd: RawFd) -> bool {
    let is_marked = sys::signal(fd) == Some(MARK);
    if is_marked {
        IS_KNOWN.store(true, SeqCst);
    }
    is_marked
}

/// Whether a sync that the kernel has passed must fail.
#[inline]
pub fn fails_sync(fd: RawFd) -> bool {
    // A descriptor that is not watched may have come from another process. A sandbox may forbid asking.
    let may_be_inherited = || {
        process::has_started()
            && !process::is_sandboxed()
            && table::find(fd).is_none_or(|entry| entry.tracking() == table::Tracking::Counted)
    };
    (IS_KNOWN.load(Relaxed) || may_be_inherited()) && is_marked(fd)
}

/// Whether a local write must fail, because it is synchronous by `is_sync` or by its description.
#[inline(always)]
pub fn fails_write(fd: RawFd, is_sync: bool) -> bool {
    #[cold]
    fn ask(fd: RawFd, is_sync: bool) -> bool {
        let syncs = |flags: rustix::fs::OFlags| Control::after_write(flags.bits() as i32).is_some();
        is_marked(fd) && (is_sync || rustix::fs::fcntl_getfl(borrow(fd)).is_ok_and(syncs))
    }
    IS_KNOWN.load(Relaxed) && ask(fd, is_sync)
}
