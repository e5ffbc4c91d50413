//! One writer for each disk.
//!
//! A file lock needs a descriptor of the file, which would keep it off the direct route. So a claim is an
//! abstract socket address that is derived from the file's folder and name. It ends with its process.
//! A server listens there, and lends its disk to a command that connects for as long as it stays.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::paths::{about, file_name, folder, real_path};

const LENT: u8 = 1;

/// The sole right to change a disk's files. A writable [`Disk`](crate::Disk) takes it by itself.
pub struct Claim(OwnedFd);

fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    let folder = folder(path).metadata()?;
    let identity =
        [&folder.dev().to_le_bytes(), &folder.ino().to_le_bytes(), file_name(path).as_bytes()]
            .concat();
    let hash: String = digest::digest(&digest::SHA256, &identity)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    Ok(SocketAddrUnix::new_abstract_name(format!("byway-disk-{hash}").as_bytes())?)
}

fn socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

fn in_use(path: &Path) -> io::Error {
    about(
        path,
        io::Error::new(
            io::ErrorKind::ResourceBusy,
            "the disk is in use; stop what serves or writes it first",
        ),
    )
}

impl Claim {
    /// Claims a disk that nobody is using.
    pub fn take(path: &Path) -> io::Result<Self> {
        let path = &real_path(path)?;
        let (socket, address) = (socket()?, address(path)?);
        // A reader holds the claim for a moment, and so does a child between fork and exec.
        for _ in 0..20 {
            match rustix::net::bind(&socket, &address) {
                Err(Errno::ADDRINUSE) => std::thread::sleep(Duration::from_millis(10)),
                result => return Ok(result.map(|()| Self(socket))?),
            }
        }
        Err(in_use(path))
    }

    /// Whether the disk at this real path has a writer just now.
    pub(crate) fn is_taken(path: &Path) -> io::Result<bool> {
        Ok(rustix::net::bind(socket()?, &address(path)?) == Err(Errno::ADDRINUSE))
    }

    /// Claims a disk, or borrows it from its server, whose guest waits meanwhile.
    pub(crate) fn borrow(path: &Path) -> io::Result<Self> {
        let mut server = UnixStream::from(socket()?);
        if rustix::net::connect(&server, &address(path)?).is_err() {
            return Self::take(path);
        }
        let mut answer = [0];
        match server.read_exact(&mut answer) {
            Ok(()) if answer == [LENT] => Ok(Self(server.into())),
            _ => Err(in_use(path)),
        }
    }

    /// Whether the disk goes back to a server when this is dropped.
    pub(crate) fn is_borrowed(&self) -> bool {
        rustix::net::getpeername(&self.0).is_ok()
    }

    /// Starts taking borrowers.
    pub(crate) fn listen(&self) -> io::Result<()> {
        Ok(rustix::net::listen(&self.0, 16)?)
    }

    /// It is readable when a borrower is waiting.
    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// The next borrower, if it is this user or root.
    pub(crate) fn accept(&self) -> io::Result<Option<Borrower>> {
        let peer = rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC)?;
        let user = rustix::net::sockopt::socket_peercred(&peer)?.uid;
        Ok((user.is_root() || user == rustix::process::geteuid()).then(|| Borrower(peer.into())))
    }
}

pub(crate) struct Borrower(UnixStream);

impl Borrower {
    /// Hands the disk over, and returns when the borrower is done with it or dead.
    pub fn lend(mut self) {
        if self.0.write_all(&[LENT]).is_ok() {
            _ = io::copy(&mut self.0, &mut io::sink());
        }
    }
}
