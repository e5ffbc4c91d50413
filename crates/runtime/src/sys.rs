//! The few things that the library needs of libc.

#![allow(unsafe_code, reason = "calls that rustix does not wrap")]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that something belongs to. A forked child inherits its parent's sockets and shared
/// memory, and must leave them alone.
#[derive(Clone, Copy, Debug)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only adds to an atomic, which is safe in a forked child.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// Runs `action`, and makes any `fork` wait until it has ended.
pub fn without_forks<T>(action: impl FnOnce() -> T) -> T {
    /// Not a mutex, whose waiters a child would inherit.
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    static REGISTER: Once = Once::new();
    extern "C" fn hold() {
        while IS_HELD.swap(true, Acquire) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
    extern "C" fn release() {
        IS_HELD.store(false, Release);
    }
    REGISTER.call_once(|| {
        // SAFETY: the child's handler only stores to an atomic.
        _ = unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(release)) }
    });
    hold();
    let result = action();
    release();
    result
}

/// Whether the file has a record lock through another description, or this process has one at all.
/// Closing any descriptor of the file would drop the latter.
pub fn has_record_locks(file: BorrowedFd<'_>) -> bool {
    // SAFETY: zero is a valid `flock`, for the whole file, and the command takes one.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        lock.l_type = libc::F_WRLCK as _;
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) == 0
            && lock.l_type != libc::F_UNLCK as _
    }
}

/// Whether writeback of the file has failed since this description last reported that it had.
pub fn has_writeback_error(file: BorrowedFd<'_>) -> bool {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
    // SAFETY: it takes only integers. No page lies at that offset, so it does not wait.
    let failed = unsafe { libc::sync_file_range(file.as_raw_fd(), i64::MAX - 1, 1, wait) } != 0;
    failed
        && matches!(
            std::io::Error::last_os_error().raw_os_error(),
            Some(libc::EIO | libc::ENOSPC | libc::EDQUOT)
        )
}
