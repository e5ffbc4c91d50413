//! The daemon's connection to a drive's holder, and the memory that it maps through it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use byway_nvme::control;
use byway_nvme::memory::{SharedMemory, Span};
use parking_lot::Mutex;
use rustix::fs::Dev;
use rustix::process::Pid;
use serde::de::DeserializeOwned;

use super::board::Board;
use super::protocol::{LIMIT, Limits, Request, VERSION, socket_path};

/// The process that holds the drive behind a block device, if there is one.
pub fn holder_of(device: Dev) -> io::Result<Option<Pid>> {
    let Some(socket) = dial(device)? else { return Ok(None) };
    Ok(Some(rustix::net::sockopt::socket_peercred(socket)?.pid))
}

fn dial(device: Dev) -> io::Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match UnixStream::connect(socket_path(device)) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
        socket => socket.map(Some),
    }
}

/// The right to use a held drive directly. One daemon has it at a time.
#[derive(Debug)]
pub struct Link {
    socket: Mutex<UnixStream>,
    pub(super) limits: Limits,
    pub(super) bar: Span,
    pub(super) board: Board,
    /// Dropping it ends the thread that shows this process as alive.
    _life: mpsc::SyncSender<()>,
}

impl Link {
    /// Connects to the holder of the drive behind a block device, if there is one.
    pub fn connect(device: Dev) -> io::Result<Option<Arc<Self>>> {
        let Some(socket) = dial(device)? else { return Ok(None) };
        // A holder that turns us away has already answered, and may have hung up.
        let _ = control::send(&socket, &Request::Hello { version: VERSION }, &[]);
        let (limits, fds): (Limits, _) = answer(&socket)?;
        let [vfio, board] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| rustix::io::Errno::MFILE)?;
        let bar = SharedMemory::map(vfio, limits.bar_offset, limits.bar_bytes)?;
        bar.exclude_from_dumps()?;
        let board = Board::open(&board)?;

        let (life, end) = mpsc::sync_channel(0);
        let shown = board.clone();
        let show = move || shown.show_life(|| end.iter().for_each(drop));
        std::thread::Builder::new().name("byway-alive".into()).spawn(show)?;
        // The channel holds nothing, so this returns once the thread shows life.
        life.send(()).map_err(|_| io::Error::other("cannot lock the drive's board"))?;
        Ok(Some(Arc::new(Self {
            socket: socket.into(),
            limits,
            bar: bar.into(),
            board,
            _life: life,
        })))
    }

    /// Pins part of a shared memory file, and lets the drive read and write it.
    pub fn map(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<Mapping> {
        let iova = self.call(&Request::Map { offset, len }, &[fd])?;
        Ok(Mapping { link: Arc::clone(self), iova })
    }

    pub(super) fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<T> {
        let socket = self.socket.lock();
        control::send(&socket, request, fds)?;
        Ok(answer(&socket)?.0)
    }
}

fn answer<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (reply, fds): (Result<T, String>, _) = control::receive(socket, LIMIT)?;
    Ok((reply.map_err(|why| io::Error::other(format!("the drive's holder says: {why}")))?, fds))
}

/// Memory that the drive can use, until this is dropped.
#[derive(Debug)]
pub struct Mapping {
    link: Arc<Link>,
    /// The address by which the drive knows it.
    pub iova: u64,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Err(error) = self.link.call::<()>(&Request::Unmap { iova: self.iova }, &[]) {
            tracing::debug!(%error, "cannot unmap memory from the drive");
        }
    }
}
