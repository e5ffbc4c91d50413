//! A buffered connection that carries big-endian fields.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use zerocopy::{FromBytes, IntoBytes};

use super::TIMEOUT;

/// A stream socket of any family, which raises no SIGPIPE.
struct Stream(OwnedFd);

fn describe(error: rustix::io::Errno) -> io::Error {
    match error {
        rustix::io::Errno::AGAIN => io::Error::new(
            io::ErrorKind::TimedOut,
            format!("the NBD server was silent for {TIMEOUT:?}; it may have another client"),
        ),
        error => error.into(),
    }
}

impl Read for Stream {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        match rustix::io::read(&self.0, buf).map_err(describe)? {
            0 => Err(closed()),
            len => Ok(len),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        rustix::net::send(&self.0, data, rustix::net::SendFlags::NOSIGNAL).map_err(describe)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the NBD server closed the connection")
}

pub(super) fn protocol_error() -> io::Error {
    io::Error::other("the server does not keep to the NBD protocol")
}

pub(super) struct Socket {
    input: BufReader<Stream>,
    output: BufWriter<Stream>,
}

impl Socket {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        set_socket_timeout(&fd, Timeout::Recv, Some(TIMEOUT))?;
        set_socket_timeout(&fd, Timeout::Send, Some(TIMEOUT))?;
        Ok(Self {
            input: BufReader::new(Stream(fd.try_clone()?)),
            output: BufWriter::new(Stream(fd)),
        })
    }

    /// The bytes leave at the next [`flush`](Self::flush) or receive, at the latest.
    pub fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        parts.iter().try_for_each(|part| self.output.write_all(part))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    pub fn receive_into(&mut self, buf: &mut [u8]) -> io::Result<()> {
        self.flush()?;
        self.input.read_exact(buf)
    }

    pub fn receive<T: FromBytes + IntoBytes>(&mut self) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.receive_into(value.as_mut_bytes()).map(|()| value)
    }

    /// Receives a payload that is not the disk's data.
    pub fn receive_vec(&mut self, len: u32) -> io::Result<Vec<u8>> {
        if len > 1 << 20 {
            return Err(protocol_error());
        }
        let mut bytes = vec![0; len as usize];
        self.receive_into(&mut bytes).map(|()| bytes)
    }

    /// With no request in flight, a socket is readable only if the server has closed it.
    pub fn check_idle(&self) -> io::Result<()> {
        let mut fds = [PollFd::new(&self.input.get_ref().0, PollFlags::IN)];
        match poll(&mut fds, Some(&Timespec::default())) {
            Ok(1) => Err(closed()),
            _ => Ok(()),
        }
    }

    /// Fails all later I/O at once.
    pub fn shut_down(&self) {
        _ = rustix::net::shutdown(&self.input.get_ref().0, rustix::net::Shutdown::Both);
    }
}
