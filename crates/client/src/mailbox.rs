//! The socket in which the gate leaves a description with a file's locks, once it can keep them no
//! longer. A fork shares the socket, and so the locks.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use byway_nvme::control::LockRequest;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::Window;
use crate::session::keep;

/// What became of the locks.
pub enum Mail {
    Description(OwnedFd),
    NoLocks,
    /// The gate was killed, or could not open the file.
    Lost,
}

#[derive(Debug)]
pub struct Mailbox(UnixStream);

impl Mailbox {
    /// Has the gate keep the window's locks. `file` is a description with those that there are so far,
    /// or else an `O_PATH` descriptor.
    pub fn new(window: &Window, file: BorrowedFd<'_>) -> io::Result<Self> {
        let (_, mut fds) = window.ask_about_locks(LockRequest::Hold, &[file])?;
        Ok(Self(keep(fds.pop().ok_or(Errno::MFILE)?)?.into()))
    }

    /// Whether the gate has done with the locks.
    pub fn has_mail(&self) -> bool {
        rustix::net::recv(&self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
    }

    /// Asks for the locks, and waits for them. The message stays, for any fork of this process.
    pub fn read(&self) -> io::Result<Mail> {
        let _ = self.0.shutdown(Shutdown::Write);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut count) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut count)], &mut control, flags)
        })?;
        let description = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
            _ => None,
        });
        match (received.bytes, count) {
            (0, _) => Ok(Mail::Lost),
            (_, [0]) => Ok(Mail::NoLocks),
            _ => Ok(Mail::Description(description.ok_or(Errno::MFILE)?)),
        }
    }
}
