//! A page that a drive's holder shares with the daemon: a count of resets, and a sign of life.
//!
//! The sign of life is a robust mutex that one of the daemon's threads holds. The kernel marks it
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

#[derive(Clone, Debug)]
pub(super) struct Board(Span);

impl Board {
    /// Maps a board that the holder made.
    pub fn open(fd: &OwnedFd) -> io::Result<Self> {
        Ok(Self(SharedMemory::map(fd, 0, PAGE)?.into()))
    }

    /// How many resets the holder has begun.
    #[inline]
    pub fn resets(&self) -> u32 {
        self.0.load(RESETS, Relaxed)
    }

    /// Shows the daemon as alive while this thread is inside `wait`.
    pub fn show_life(&self, wait: impl FnOnce()) -> io::Result<()> {
        // SAFETY: the holder initialised the mutex, and `self` keeps it mapped.
        check(unsafe { libc::pthread_mutex_lock(self.mutex()) })?;
        wait();
        // SAFETY: this thread has locked it.
        check(unsafe { libc::pthread_mutex_unlock(self.mutex()) })
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.0.view().slice(MUTEX, size_of::<libc::pthread_mutex_t>()).as_ptr().cast()
    }
}

#[cfg(any(feature = "pci", test))]
impl Board {
    /// Makes a board, and the descriptor that shares it.
    pub fn create(resets: u32) -> io::Result<(Self, OwnedFd)> {
        let (memory, fd) = SharedMemory::create("byway-board", PAGE)?;
        let board = Self(memory.into());
        board.set_resets(resets);
        let mut kind = std::mem::MaybeUninit::uninit();
        let kind = kind.as_mut_ptr();
        // SAFETY: `kind` is initialised first, and nobody else has the mutex yet.
        unsafe {
            check(libc::pthread_mutexattr_init(kind))?;
            check(libc::pthread_mutexattr_setpshared(kind, libc::PTHREAD_PROCESS_SHARED))?;
            check(libc::pthread_mutexattr_setrobust(kind, libc::PTHREAD_MUTEX_ROBUST))?;
            check(libc::pthread_mutex_init(board.mutex(), kind))?;
        }
        Ok((board, fd))
    }

    pub fn set_resets(&self, resets: u32) {
        self.0.store(RESETS, resets, Relaxed);
    }

    /// Whether a thread is inside [`Self::show_life`].
    pub fn shows_life(&self) -> bool {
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
    fn a_thread_that_dies_with_the_mutex_shows_no_life() {
        let (holder, fd) = Board::create(0).unwrap();
        let daemon = Board::open(&fd).unwrap();
        let keeper = daemon.clone();
        let look = holder.clone();
        let died = std::thread::spawn(move || {
            keeper.show_life(|| std::panic::resume_unwind(Box::new(look.shows_life())))
        });
        assert_eq!(died.join().unwrap_err().downcast_ref(), Some(&true));
        assert!(!holder.shows_life());
    }
}
