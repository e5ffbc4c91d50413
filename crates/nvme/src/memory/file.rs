//! System calls between a file and a view. They take its address, since the wrappers in `std` and
//! `rustix` take slices, and there can be no slice of memory that a peer may change.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_long;
use rustix::io::{Errno, ReadWriteFlags};

use super::View;

impl View<'_> {
    /// Fills the bytes from a file, as `pread` does.
    pub fn read_from_file(self, fd: impl AsFd, offset: u64) -> rustix::io::Result<usize> {
        let fd = c_long::from(fd.as_fd().as_raw_fd());
        // SAFETY: the kernel writes only inside the range, which is mapped.
        counted(unsafe { libc::syscall(libc::SYS_pread64, fd, self.as_ptr(), self.len(), offset) })
    }

    /// As [`read_from_file`](Self::read_from_file), but fails or stops short where that would wait.
    pub fn read_without_waiting(self, fd: impl AsFd, offset: u64) -> rustix::io::Result<usize> {
        self.vectored(libc::SYS_preadv2, fd, offset, ReadWriteFlags::NOWAIT)
    }

    /// Writes the bytes to a file, as `pwritev2` does: `u64::MAX` means the file's own position.
    pub fn write_to_file(
        self,
        fd: impl AsFd,
        offset: u64,
        flags: ReadWriteFlags,
    ) -> rustix::io::Result<usize> {
        self.vectored(libc::SYS_pwritev2, fd, offset, flags)
    }

    /// Calls `preadv2` or `pwritev2`.
    fn vectored(
        self,
        call: c_long,
        fd: impl AsFd,
        offset: u64,
        flags: ReadWriteFlags,
    ) -> rustix::io::Result<usize> {
        let vector = libc::iovec { iov_base: self.as_ptr().cast(), iov_len: self.len() };
        let (fd, flags) = (c_long::from(fd.as_fd().as_raw_fd()), c_long::from(flags.bits()));
        // SAFETY: the kernel touches only the range, which is mapped. On a 64-bit machine the offset's
        // low word holds all of it.
        counted(unsafe {
            libc::syscall(call, fd, &raw const vector, 1_usize, offset, 0_usize, flags)
        })
    }
}

const _: () = assert!(usize::BITS == 64, "a file offset is passed in one register");

fn counted(result: c_long) -> rustix::io::Result<usize> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
