//! The word by which readers know that the daemon lives: a robust futex.
//!
//! The kernel marks one as its thread exits, and before that thread lets go of the process's files.
//! So every reader misses before a dead daemon's lease can go. A pthread mutex would do the same,
//! but keeps addresses of ours in the memory that clients see.

#![allow(unsafe_code, reason = "set_robust_list")]

use std::io;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

/// The kernel's `robust_list_head`, and the one entry of its list.
#[repr(C)]
struct RobustList {
    first: *const RobustList,
    futex_offset: isize,
    pending: usize,
    entry: *const RobustList,
}

const HEAD_BYTES: usize = std::mem::offset_of!(RobustList, entry);

/// Holds `word` while `run` runs. The calling thread must use no other robust mutex, then or later.
pub fn hold(word: &AtomicU32, run: impl FnOnce()) -> io::Result<()> {
    // It is never freed, since the kernel walks it whenever this thread exits.
    let list = Box::into_raw(Box::<RobustList>::new_uninit()).cast::<RobustList>();
    // SAFETY: `list` is ours and lives for ever. The kernel follows it to `word` only while `run` runs,
    // since the list is empty afterwards.
    unsafe {
        let entry = (&raw const (*list).entry).cast::<RobustList>();
        let futex_offset = word.as_ptr().addr().wrapping_sub(entry.addr()) as isize;
        list.write(RobustList { first: entry, futex_offset, pending: 0, entry: list });
        if libc::syscall(libc::SYS_set_robust_list, list, HEAD_BYTES) != 0 {
            return Err(io::Error::last_os_error());
        }
        word.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
        run();
        word.store(0, SeqCst);
        ptr::write_volatile(&raw mut (*list).first, list);
    }
    Ok(())
}
