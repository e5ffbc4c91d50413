//! Locks on leased files.
//!
//! A lock lives in an open file description, and the lease allows only the daemon's. So while nobody
//! else has a file open, the gate *lists* its clients' locks and judges between them. Before it
//! allows anyone's open, and when the daemon goes, it *returns* them: it takes each holder's locks on
//! a new description, and sends that to the holder's *mailbox*, a socket. The description stays in
//! the mailbox, so its locks last exactly as long as the holder, or a fork of it, keeps that socket.
//! Neither the holder, the daemon nor the gate need run for that.
//!
//! A holder *offers* a description to have its locks listed. The gate releases the real ones only
//! once a lease of its own has shown that the file has no other description.
//!
//! A lock is lost if the gate is killed while it is listed. Its mailbox then ends empty.

mod keeper;
mod set;
mod table;

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use byway_nvme::control::{self, Verdict};
use byway_os::lock::LockOp;
use byway_os::socket;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) use self::keeper::Keeper;
use super::Gate;

/// The first message on a link. It carries the gate's end of the mailbox, and the offered
/// description or else an `O_PATH` descriptor. The answer is `()`.
#[derive(Debug, Serialize, Deserialize)]
struct Greeting {
    client: u64,
    flags: u32,
}

/// Any later message.
#[derive(Debug, Serialize, Deserialize)]
enum Order {
    /// Answered by an `Option<Verdict>`.
    Apply(LockOp),
    /// Carries an `O_PATH` descriptor. The answer, `()`, carries a description with these flags.
    List(u32),
}

/// The daemon's link to one holder's thread in the gate. Its end returns the holder's locks, be that
/// by [`end`](Self::end) or by the daemon's death.
#[derive(Debug)]
pub struct Link(Mutex<UnixStream>);

impl Link {
    /// Makes a holder for the client with PASID `client`, whose descriptions get `flags`. Returns its
    /// mailbox too.
    pub fn new(
        gate: &Gate,
        client: u64,
        file: BorrowedFd<'_>,
        flags: OFlags,
    ) -> io::Result<(Self, OwnedFd)> {
        let ((ours, theirs), (mailbox, sender)) = (UnixStream::pair()?, UnixStream::pair()?);
        socket::send(&gate.socket, &[0], &[theirs.as_fd()])?;
        drop(theirs);
        let link = Self(ours.into());
        link.call::<()>(&Greeting { client, flags: flags.bits() }, &[sender.as_fd(), file])?;
        Ok((link, mailbox.into()))
    }

    /// For a file that is leased. `None` leaves the operation to the kernel.
    pub fn apply(&self, op: LockOp) -> io::Result<Option<Verdict>> {
        Ok(self.call(&Order::Apply(op), &[])?.0)
    }

    /// Lists the file's offered locks if it can; the daemon must have no description meanwhile.
    /// Returns a new one, since an open of the daemon's would have them returned.
    pub fn list(&self, path: BorrowedFd<'_>, flags: OFlags) -> io::Result<OwnedFd> {
        let ((), mut fds) = self.call(&Order::List(flags.bits()), &[path])?;
        Ok(fds.pop().ok_or(Errno::MFILE)?)
    }

    /// Waits until the locks are free or in the mailbox, for which the lease may have to be broken.
    pub fn end(&self) {
        let mut socket = self.0.lock();
        let _ = socket.shutdown(Shutdown::Write);
        let _ = socket.read_to_end(&mut Vec::new());
    }

    fn call<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let socket = self.0.lock();
        control::send(&socket, message, fds)?;
        control::receive(&socket, control::MAX_REQUEST)
    }
}
