//! Signals a client's eventfd without ever blocking.
//!
//! A `write` would block if the client filled the counter and cleared `O_NONBLOCK`, which it shares
//! with us. The kernel's own signalling cannot, so we have it done for us: an empty AIO read
//! completes at once, and signals the eventfd that it names.

#![allow(unsafe_code, reason = "the AIO system calls have no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Completions that may wait to be collected.
const BACKLOG: usize = 64;
const IOCB_FLAG_RESFD: u32 = 1;

/// An AIO context.
#[derive(Debug)]
pub struct Interrupter {
    context: libc::c_ulong,
    null: File,
}

impl Interrupter {
    pub fn new() -> io::Result<Self> {
        let (null, mut context): (File, libc::c_ulong) = (File::open("/dev/null")?, 0);
        // SAFETY: the call writes one context id.
        match unsafe { libc::syscall(libc::SYS_io_setup, BACKLOG, &raw mut context) } {
            0 => Ok(Self { context, null }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn signal(&self, eventfd: BorrowedFd<'_>) {
        // SAFETY: zero is a valid `iocb`: a read of no bytes.
        let mut request: libc::iocb = unsafe { std::mem::zeroed() };
        request.aio_fildes = self.null.as_raw_fd() as u32;
        request.aio_flags = IOCB_FLAG_RESFD;
        request.aio_resfd = eventfd.as_raw_fd() as u32;
        let requests = [&raw mut request];
        // SAFETY: the request has no buffer, and completes before the call returns.
        while unsafe { libc::syscall(libc::SYS_io_submit, self.context, 1usize, requests.as_ptr()) }
            < 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
        {
            let (mut events, no_wait) =
                ([[0u64; 4]; BACKLOG], libc::timespec { tv_sec: 0, tv_nsec: 0 });
            // SAFETY: there is room for `BACKLOG` events of 32 bytes.
            unsafe {
                libc::syscall(
                    libc::SYS_io_getevents,
                    self.context,
                    0usize,
                    BACKLOG,
                    events.as_mut_ptr(),
                    &no_wait,
                )
            };
        }
    }
}

impl Drop for Interrupter {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and has nothing in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn signals_count_up_and_a_full_blocking_eventfd_does_not_block() {
        let (interrupter, event) =
            (Interrupter::new().unwrap(), eventfd(0, EventfdFlags::empty()).unwrap());
        (0..5000).for_each(|_| interrupter.signal(event.as_fd()));
        let mut count = [0; 8];
        rustix::io::read(&event, &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 5000);
        rustix::io::write(&event, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        (0..3).for_each(|_| interrupter.signal(event.as_fd()));
    }
}
