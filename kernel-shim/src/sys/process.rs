//! File system identities, a socket's peer, signals, and a timer that kills.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid};

use super::{check, owned};

/// Sets the ids by which file systems judge the calling thread.
pub fn set_fs_ids(uid: Uid, gid: Gid) -> Result<()> {
    // SAFETY: they take only integers. Neither reports failure, but each returns the id in force
    // before it, so a second call, with an id that is none, tells whether the first took.
    let took = unsafe {
        libc::setfsgid(gid.as_raw());
        libc::setfsuid(uid.as_raw());
        libc::setfsgid(u32::MAX) as u32 == gid.as_raw()
            && libc::setfsuid(u32::MAX) as u32 == uid.as_raw()
    };
    took.then_some(()).ok_or(Errno::PERM)
}

/// The supplementary groups that a socket's peer had when it connected.
pub fn peer_groups(socket: BorrowedFd<'_>) -> Result<Vec<Gid>> {
    let mut groups = vec![0u32; 32];
    loop {
        let mut len = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the buffer has the `len` bytes that we state.
        let result = check(unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &raw mut len,
            )
        });
        groups.resize(len as usize / size_of::<u32>(), 0);
        if result != Err(Errno::RANGE) {
            return result.map(|_| groups.into_iter().map(Gid::from_raw).collect());
        }
    }
}

/// The process id, user and group that a socket's peer had when it connected. The id is zero for a
/// process outside our PID namespace.
pub fn peer_ids(socket: BorrowedFd<'_>) -> Result<(i32, Uid, Gid)> {
    let (mut peer, mut len) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the buffer has the `len` bytes that we state.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut len,
        )
    })?;
    Ok((peer.pid, Uid::from_raw(peer.uid), Gid::from_raw(peer.gid)))
}

/// A pidfd for the process that connected a socket's other end, in whichever PID namespace.
pub fn peer_pidfd(socket: BorrowedFd<'_>) -> Result<OwnedFd> {
    let (mut pidfd, mut len) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the buffer has the `len` bytes that we state, and gets a new descriptor.
    unsafe {
        check(libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERPIDFD,
            (&raw mut pidfd).cast(),
            &raw mut len,
        ))?;
        owned(pidfd)
    }
}

/// Blocks every signal that can be, in this thread and those that it starts.
pub fn block_signals() {
    // SAFETY: the set is initialised before use.
    unsafe {
        let mut all: libc::sigset_t = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
    }
}

/// A POSIX timer whose signal is SIGKILL, which even a stopped process obeys.
#[derive(Debug)]
pub struct KillTimer(libc::timer_t);

// SAFETY: the id names a kernel object of the whole process.
unsafe impl Send for KillTimer {}

impl KillTimer {
    pub fn new() -> Result<Self> {
        let mut timer: libc::timer_t = std::ptr::null_mut();
        // SAFETY: zero is a valid `sigevent`, and the call writes one id.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer))?;
        }
        Ok(Self(timer))
    }

    /// Kills the process after `delay`, unless it is zero, which disarms the timer.
    pub fn set(&mut self, delay: Duration) {
        let it_value =
            libc::timespec { tv_sec: delay.as_secs() as _, tv_nsec: delay.subsec_nanos().into() };
        let time =
            libc::itimerspec { it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        // SAFETY: the timer is ours, and the time is valid.
        unsafe { libc::timer_settime(self.0, 0, &time, std::ptr::null_mut()) };
    }
}

impl Drop for KillTimer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
