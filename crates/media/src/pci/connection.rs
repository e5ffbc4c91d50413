//! The daemon's connection to a drive's holder, and the memory that it maps through it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak, mpsc};

use byway_nvme::control;
use byway_nvme::memory::{SharedMemory, Span, pages_around};
use parking_lot::Mutex;
use rustix::fs::Dev;
use rustix::process::Pid;
use serde::de::DeserializeOwned;

use super::protocol::{Limits, MAX_MESSAGE, Request, VERSION, socket_path};
use super::status_page::StatusPage;

/// The process that holds the drive behind a block device, if there is one.
pub fn holder_of(device: Dev) -> io::Result<Option<Pid>> {
    let Some(socket) = connect(device)? else { return Ok(None) };
    Ok(Some(rustix::net::sockopt::socket_peercred(socket)?.pid))
}

fn connect(device: Dev) -> io::Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match UnixStream::connect(socket_path(device)) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
        socket => socket.map(Some),
    }
}

/// A connection to a drive's holder, which accepts one at a time.
#[derive(Debug)]
pub struct Connection {
    socket: Mutex<UnixStream>,
    pub(super) limits: Limits,
    pub(super) bar: Span,
    pub(super) status: StatusPage,
    /// Dropping it ends the thread that holds the liveness lock.
    _liveness: mpsc::SyncSender<()>,
}

impl Connection {
    /// Connects to the holder of the drive behind a block device, if there is one.
    pub fn open(device: Dev) -> io::Result<Option<Arc<Self>>> {
        let Some(socket) = connect(device)? else { return Ok(None) };
        // A holder that refuses us has already replied, and may have hung up.
        let _ = control::send(&socket, &Request::Hello { version: VERSION }, &[]);
        let (limits, fds): (Limits, _) = receive_reply(&socket)?;
        let [vfio, status] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| rustix::io::Errno::MFILE)?;
        let bar = SharedMemory::map(vfio, limits.bar_offset, limits.bar_bytes)?;
        bar.exclude_from_dumps()?;
        let status = StatusPage::open(&status)?;

        let (liveness, end) = mpsc::sync_channel(0);
        let page = status.clone();
        let hold = move || page.hold_liveness(|| end.iter().for_each(drop));
        std::thread::Builder::new().name("byway-alive".into()).spawn(hold)?;
        // The channel holds nothing, so this returns once the thread has the lock.
        liveness.send(()).map_err(|_| io::Error::other("cannot lock the drive's status page"))?;
        Ok(Some(Arc::new(Self {
            socket: socket.into(),
            limits,
            bar: bar.into(),
            status,
            _liveness: liveness,
        })))
    }

    /// Pins part of a shared memory file, and lets the drive read and write it.
    pub(crate) fn map(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<IommuMapping> {
        // An IOMMU maps whole pages of the host's, which may be larger than the client's.
        let pages = pages_around(offset, len, rustix::param::page_size());
        let (skip, len) = (offset - pages.start, (pages.end - pages.start) as usize);
        let first_page = self.call(&Request::Map { offset: pages.start, len }, &[fd])?;
        Ok(IommuMapping { holder: Arc::downgrade(self), first_page, skip })
    }

    pub(super) fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<T> {
        let socket = self.socket.lock();
        control::send(&socket, request, fds)?;
        Ok(receive_reply(&socket)?.0)
    }
}

fn receive_reply<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (reply, fds): (Result<T, String>, _) = control::receive(socket, MAX_MESSAGE)?;
    Ok((reply.map_err(|why| io::Error::other(format!("the drive's holder says: {why}")))?, fds))
}

/// Memory that the drive can use, until this or the connection is dropped.
#[derive(Debug)]
pub struct IommuMapping {
    /// Weak, so that no client keeps a drive that is no longer served.
    holder: Weak<Connection>,
    /// The IOVA of its first page, and where in that page it starts.
    first_page: u64,
    skip: u64,
}

impl IommuMapping {
    pub(crate) fn is_on(&self, holder: &Arc<Connection>) -> bool {
        self.holder.as_ptr() == Arc::as_ptr(holder)
    }

    /// The address by which the drive knows its first byte.
    pub fn iova(&self) -> u64 {
        self.first_page + self.skip
    }
}

impl Drop for IommuMapping {
    fn drop(&mut self) {
        if let Some(holder) = self.holder.upgrade()
            && let Err(error) = holder.call::<()>(&Request::Unmap { iova: self.first_page }, &[])
        {
            tracing::debug!(%error, "cannot unmap memory from the drive");
        }
    }
}
