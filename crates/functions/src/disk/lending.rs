//! A server lends its disk to a command, such as a snapshot, for as long as that stays connected.
//!
//! They meet at an abstract socket address that is derived from the disk's folder and name. The server
//! keeps the disk's locks meanwhile.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use aws_lc_rs::digest;
use rustix::event::{PollFd, PollFlags, poll};

use super::claim::in_use;
use super::paths::{file_name, folder, real_path};

/// What a borrower may do. It is the one byte that the server sends.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Terms {
    /// Make the file longer, while the guest's I/O goes on.
    Grow = 0,
    /// Anything, while the guest waits.
    Change = 1,
}

fn address(path: &Path) -> io::Result<SocketAddr> {
    let folder = folder(path).metadata()?;
    let identity =
        [&folder.dev().to_le_bytes(), &folder.ino().to_le_bytes(), file_name(path).as_bytes()]
            .concat();
    let hash = digest::digest(&digest::SHA256, &identity);
    let hash: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    SocketAddr::from_abstract_name(format!("byway-disk-{hash}"))
}

/// Anyone can take an abstract address, so only root, this user and the disk's owner count as its server.
fn connect(disk: &Path) -> io::Result<Option<UnixStream>> {
    let Ok(server) = UnixStream::connect_addr(&address(disk)?) else { return Ok(None) };
    let user = rustix::net::sockopt::socket_peercred(&server)?.uid.as_raw();
    let trusted = [0, rustix::process::geteuid().as_raw(), disk.metadata()?.uid()];
    Ok(trusted.contains(&user).then_some(server))
}

/// Where a disk's server hears from borrowers. It is readable when one is waiting.
pub struct Lender(UnixListener);

impl AsFd for Lender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Lender {
    /// For the holder of the disk's [`Claim`](crate::Claim).
    pub fn new(disk: &Path) -> io::Result<Self> {
        UnixListener::bind_addr(&address(&real_path(disk)?)?).map(Self).map_err(|_| in_use(disk))
    }

    /// Whether the disk at this real path has one.
    pub(super) fn exists(disk: &Path) -> io::Result<bool> {
        Ok(connect(disk)?.is_some())
    }

    /// The next borrower, if it is this user or root and has asked for the disk.
    pub(crate) fn accept(&self) -> Option<Borrower> {
        let mut peer = self.0.accept().ok()?.0;
        let user = rustix::net::sockopt::socket_peercred(&peer).ok()?.uid;
        let is_trusted = user.is_root() || user == rustix::process::geteuid();
        (is_trusted && peer.read_exact(&mut [0]).is_ok()).then_some(Borrower(peer))
    }

    /// Lets `byway disk resize` grow a file that has no function, and calls `grown` after each time,
    /// until `stop` is readable.
    pub fn lend_to_grow(&self, stop: BorrowedFd<'_>, grown: impl Fn()) -> io::Result<()> {
        loop {
            let mut fds =
                [stop, self.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                return Ok(());
            } else if let Some(mut borrower) = self.accept() {
                borrower.lend(Terms::Grow);
                grown();
            }
        }
    }
}

/// A command that wants the disk. It does not end until this is dropped.
pub(crate) struct Borrower(UnixStream);

impl Borrower {
    /// Hands the disk over, and returns when the borrower is done with it or dead.
    pub fn lend(&mut self, terms: Terms) {
        if self.0.write_all(&[terms as u8]).is_ok() {
            _ = io::copy(&mut self.0, &mut io::sink());
        }
    }
}

/// A borrowed disk. Dropping it waits until the server has locked the files that the disk now has.
pub(super) struct Loan {
    server: UnixStream,
    pub terms: Terms,
}

impl Loan {
    /// `None` if the disk at this real path has no server in this network namespace.
    pub fn ask(disk: &Path) -> io::Result<Option<Self>> {
        let Some(mut server) = connect(disk)? else { return Ok(None) };
        let mut answer = [0];
        server
            .write_all(&answer)
            .and_then(|()| server.read_exact(&mut answer))
            .map_err(|_| in_use(disk))?;
        let terms = if answer == [Terms::Change as u8] { Terms::Change } else { Terms::Grow };
        Ok(Some(Self { server, terms }))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        _ = self.server.shutdown(Shutdown::Write);
        _ = io::copy(&mut self.server, &mut io::sink());
    }
}
