//! What the library needs of libc, and of descriptors that it does not own.

#![allow(unsafe_code, reason = "libc's signal, thread and descriptor calls")]

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    fn pthread_testcancel();
}

const CANCEL_DISABLE: c_int = 1;

/// One of the program's descriptors, for a system call or two.
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: only the kernel sees the number, and refuses it if the program has closed it.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

#[inline]
pub fn errno() -> c_int {
    // SAFETY: libc gives each thread a valid location.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno }
}

/// Fails as a libc function does.
pub fn fail(errno: c_int) -> isize {
    set_errno(errno);
    -1
}

/// Ends the thread if it has been cancelled, as libc's reads and writes do.
#[inline]
pub fn cancellation_point() {
    // SAFETY: callers hold nothing that needs dropping.
    unsafe { pthread_testcancel() }
}

/// Makes `number` another name for the description of `file`, closing what it named.
pub fn replace(number: RawFd, file: BorrowedFd<'_>, closes_on_exec: bool) -> bool {
    let flags = if closes_on_exec { libc::O_CLOEXEC } else { 0 };
    // SAFETY: the caller has the number's slot to itself.
    unsafe { libc::dup3(file.as_raw_fd(), number, flags) >= 0 }
}

/// Closes descriptors that no Rust value will.
pub fn close_range(first: u32, last: u32) -> bool {
    // SAFETY: the program asked for this, or their owners have been forgotten.
    unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) == 0 }
}

/// Reads the environment without std's lock.
pub fn variable(name: &CStr) -> Option<Vec<u8>> {
    // SAFETY: this runs while the program is being loaded, and copies the text at once.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes().into())
    }
}

pub fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) -> bool {
    // SAFETY: the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) == 0 }
}

/// While this lives the thread is neither signalled nor cancelled. It gives `errno` back too.
pub struct Undisturbed {
    signals: libc::sigset_t,
    cancel_state: c_int,
    errno: c_int,
}

impl Undisturbed {
    pub fn new() -> Self {
        let (mut all, mut signals) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        let (errno, mut cancel_state) = (errno(), 0);
        // SAFETY: each pointer is to a local of the right type, and zero is a valid set.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), signals.as_mut_ptr());
            pthread_setcancelstate(CANCEL_DISABLE, &raw mut cancel_state);
            Self { signals: signals.assume_init(), cancel_state, errno }
        }
    }
}

impl Drop for Undisturbed {
    fn drop(&mut self) {
        // SAFETY: both values came from the same calls.
        unsafe {
            pthread_setcancelstate(self.cancel_state, std::ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.signals, std::ptr::null_mut());
        }
        set_errno(self.errno);
    }
}

/// The read-only segments of the program's own executable, and whether each is code.
pub fn executable_segments() -> Vec<(&'static [u8], bool)> {
    // SAFETY: the kernel says where it mapped the headers, and they say where it mapped the rest.
    unsafe {
        let start = libc::getauxval(libc::AT_PHDR);
        let count = libc::getauxval(libc::AT_PHNUM) as usize;
        let headers = std::slice::from_raw_parts(start as *const libc::Elf64_Phdr, count);
        let Some(own) = headers.iter().find(|header| header.p_type == libc::PT_PHDR) else {
            return Vec::new();
        };
        let is_read_only = |header: &&libc::Elf64_Phdr| {
            header.p_type == libc::PT_LOAD && header.p_flags & !libc::PF_X == libc::PF_R
        };
        let segment = |header: &libc::Elf64_Phdr| {
            let address = (start - own.p_vaddr + header.p_vaddr) as *const u8;
            let bytes = std::slice::from_raw_parts(address, header.p_filesz as usize);
            (bytes, header.p_flags & libc::PF_X != 0)
        };
        headers.iter().filter(is_read_only).map(segment).collect()
    }
}
