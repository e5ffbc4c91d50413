//! A page that a drive's holder shares with the daemon: a count of resets, and a liveness lock.
//!
//! The liveness lock is a robust mutex that one of the daemon's threads holds. The kernel marks it
//! when that thread exits, before the thread lets go of the process's descriptors, and so before
//! any lease ends. A closed socket would not do: descriptors close in no promised order.

#![allow(unsafe_code, reason = "std has no mutex that outlives its owner")]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{LINE, SharedMemory, Span};
use byway_nvme::spec::PAGE;

const RESETS: usize = 0;
const MUTEX: usize = 2 * LINE;

/// A mapping of the page.
#[derive(Clone, Debug)]
pub struct StatusPage(Span);

impl StatusPage {
    /// Maps a page that the holder made.
    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        Ok(Self(SharedMemory::map(fd, 0, PAGE)?.into()))
    }

    /// How many resets the holder has begun.
    #[inline]
    pub fn resets(&self) -> u32 {
        self.0.load(RESETS, Relaxed)
    }

    /// Holds the liveness lock while this thread is inside `wait`.
    pub fn hold_liveness(&self, wait: impl FnOnce()) -> io::Result<()> {
        // SAFETY: the holder initialised the mutex, and `self` keeps it mapped.
        check(unsafe { libc::pthread_mutex_lock(self.mutex()) })?;
        wait();
        // SAFETY: this thread has locked it.
        check(unsafe { libc::pthread_mutex_unlock(self.mutex()) })
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.0.view().slice(MUTEX, size_of::<libc::pthread_mutex_t>()).as_ptr().cast()
    }

    /// Makes a page, and the descriptor that shares it.
    pub fn create(resets: u32) -> io::Result<(Self, OwnedFd)> {
        let (memory, fd) = SharedMemory::create("byway-drive-status", PAGE)?;
        let page = Self(memory.into());
        page.set_resets(resets);
        let mut attributes = std::mem::MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: `attributes` is initialised first, and nobody else has the mutex yet.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))?;
            check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST))?;
            check(libc::pthread_mutex_init(page.mutex(), attributes))?;
        }
        Ok((page, fd))
    }

    /// Publishes the count of resets.
    pub fn set_resets(&self, resets: u32) {
        self.0.store(RESETS, resets, Relaxed);
    }

    /// Whether a thread is inside [`Self::hold_liveness`].
    pub fn daemon_is_alive(&self) -> bool {
        // SAFETY: `create` initialised the mutex, and it is unlocked only if this thread got it.
        unsafe {
            let outcome = libc::pthread_mutex_trylock(self.mutex());
            if matches!(outcome, 0 | libc::EOWNERDEAD) {
                libc::pthread_mutex_unlock(self.mutex());
            }
            outcome == libc::EBUSY
        }
    }
}

fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_dies_with_the_mutex_counts_as_dead() {
        let (holder, fd) = StatusPage::create(0).unwrap();
        let daemon = StatusPage::open(&fd).unwrap();
        let held = daemon.clone();
        let observer = holder.clone();
        let died = std::thread::spawn(move || {
            held.hold_liveness(|| std::panic::resume_unwind(Box::new(observer.daemon_is_alive())))
        });
        assert_eq!(died.join().unwrap_err().downcast_ref(), Some(&true));
        assert!(!holder.daemon_is_alive());
    }
}
