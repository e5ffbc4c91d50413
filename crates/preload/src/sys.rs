//! What the library needs of libc, and of descriptors that it does not own.

#![allow(unsafe_code, reason = "libc's signal, thread and descriptor calls")]

use std::ffi::{CStr, c_int, c_long};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    fn pthread_testcancel();
}

const CANCEL_DISABLE: c_int = 1;
const F_SETSIG: usize = 10;
const F_GETSIG: usize = 11;

/// Makes a system call that this library does not see, and that leaves `errno` alone. An error comes
/// back negated.
///
/// # Safety
/// The arguments are valid for that call.
pub unsafe fn system_call(number: c_long, args: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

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
    // SAFETY: the caller has the number's entry to itself.
    unsafe { libc::dup3(file.as_raw_fd(), number, flags) >= 0 }
}

/// `F_SETSIG`.
pub fn set_signal(fd: RawFd, signal: c_int) {
    // SAFETY: it takes only integers.
    unsafe { system_call(libc::SYS_fcntl, [fd as usize, F_SETSIG, signal as usize, 0, 0, 0]) };
}

/// `F_GETSIG`.
pub fn signal(fd: RawFd) -> Option<c_int> {
    // SAFETY: it takes only integers.
    let result = unsafe { system_call(libc::SYS_fcntl, [fd as usize, F_GETSIG, 0, 0, 0, 0]) };
    (result >= 0).then_some(result as c_int)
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
pub struct SignalsBlocked {
    signals: libc::sigset_t,
    cancel_state: c_int,
    errno: c_int,
}

impl SignalsBlocked {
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

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: both values came from the same calls.
        unsafe {
            pthread_setcancelstate(self.cancel_state, std::ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.signals, std::ptr::null_mut());
        }
        set_errno(self.errno);
    }
}

/// Copies this process's memory, which another thread may be unmapping.
pub fn read_memory(address: usize, buffer: &mut [u8]) -> std::io::Result<()> {
    let vector = |base: usize| libc::iovec { iov_base: base as _, iov_len: buffer.len() };
    let (from, mut to) = (vector(address), vector(0));
    to.iov_base = buffer.as_mut_ptr().cast();
    // SAFETY: the kernel checks the source, and writes no more than the buffer holds.
    match unsafe { libc::process_vm_readv(libc::getpid(), &raw const to, 1, &raw const from, 1, 0) }
    {
        ..0 => Err(std::io::Error::last_os_error()),
        len if len as usize == buffer.len() => Ok(()),
        _ => Err(rustix::io::Errno::FAULT.into()),
    }
}

/// Whether a thread belongs to a process. After a `fork`, its parent's threads do not.
pub fn has_thread(process: rustix::process::Pid, thread: rustix::process::Pid) -> bool {
    let [process, thread] = [process, thread].map(|id| id.as_raw_pid() as usize);
    // SAFETY: it takes only integers, and signal zero is not sent.
    unsafe { system_call(libc::SYS_tgkill, [process, thread, 0, 0, 0, 0]) == 0 }
}
