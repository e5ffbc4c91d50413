//! Write leases, and the signals that announce their breaks (fcntl(2), "Leases").

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Result;
use rustix::thread::Pid;

use super::{check, owned};

const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

fn fcntl(file: BorrowedFd<'_>, command: libc::c_int, argument: libc::c_int) -> Result<libc::c_int> {
    // SAFETY: every command passed here takes an integer.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
}

/// Takes a write lease, whose break is signalled to the thread `monitor` alone. Fails with `EAGAIN`
/// while the file has another description.
pub fn take(file: BorrowedFd<'_>, monitor: Pid) -> Result<()> {
    // Releasing a lease resets both settings, so they are made each time.
    let owner = [F_OWNER_TID, monitor.as_raw_nonzero().get()];
    // SAFETY: the argument has the layout of `struct f_owner_ex`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), F_SETOWN_EX, owner.as_ptr()) })?;
    fcntl(file, F_SETSIG, libc::SIGRTMIN())?;
    fcntl(file, libc::F_SETLEASE, libc::F_WRLCK).map(drop)
}

/// Releases a lease. Closing would not, while a ring still holds the file.
pub fn release(file: BorrowedFd<'_>) {
    let _ = fcntl(file, libc::F_SETLEASE, libc::F_UNLCK);
}

/// Whether the file has no other description at this instant. For a process that blocks `SIGIO`.
pub fn is_only_description(file: BorrowedFd<'_>) -> bool {
    fcntl(file, libc::F_SETLEASE, libc::F_WRLCK).inspect(|_| release(file)).is_ok()
}

/// Whether the write lease is held, and no one is waiting for it to end.
pub fn is_intact(file: BorrowedFd<'_>) -> bool {
    fcntl(file, libc::F_GETLEASE, 0) == Ok(libc::F_WRLCK)
}

/// What a signal says.
#[derive(Clone, Copy, Debug)]
pub enum Break {
    /// The lease on this descriptor is breaking.
    Of(RawFd),
    /// The signal queue overflowed, so any lease may be.
    Unknown,
}

/// The calling thread's lease signals, which no longer interrupt it.
#[derive(Debug)]
pub struct Breaks(OwnedFd);

impl Breaks {
    pub fn for_this_thread() -> Result<Self> {
        // SAFETY: the set is initialised before use, and `signalfd` makes a new descriptor.
        unsafe {
            let mut set: libc::sigset_t = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGRTMIN());
            libc::sigaddset(&mut set, libc::SIGIO);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            owned(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)).map(Self)
        }
    }

    /// The next signal, if one is waiting.
    pub fn next(&self) -> Option<Break> {
        // SAFETY: zero is a valid `signalfd_siginfo`, and the kernel writes at most one.
        let info = unsafe {
            let mut info: libc::signalfd_siginfo = std::mem::zeroed();
            check(libc::read(self.0.as_raw_fd(), (&raw mut info).cast(), size_of_val(&info)) as i64).ok()?;
            info
        };
        Some(if info.ssi_signo == libc::SIGIO as u32 {
            Break::Unknown
        } else {
            Break::Of(info.ssi_fd)
        })
    }
}

impl AsFd for Breaks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
