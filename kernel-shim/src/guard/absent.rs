//! The guard's place in a build without the `guard` feature.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// The guard, which this build cannot load.
#[derive(Debug)]
pub enum Guard {}

impl Guard {
    /// Fails, naming the missing feature.
    pub fn load() -> io::Result<Self> {
        Err(io::Error::other("this build lacks the `guard` feature"))
    }

    pub(crate) fn protect(&self, _: BorrowedFd<'_>, _: bool) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn release(&self, _: BorrowedFd<'_>) {
        match *self {}
    }
}

impl AsFd for Guard {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}
