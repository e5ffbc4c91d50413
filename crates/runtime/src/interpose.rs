//! For code that stands between an unmodified program and the kernel, as `byway run` does.
//!
//! Such code runs inside the program's signal handlers, and shares its descriptor table. So it
//! gets the parts of a [`File`](crate::File) and makes every decision itself: a [`Link`] opens and
//! closes [`Window`]s, and a [`Lane`] runs commands on them with no lock and no allocation. Nothing
//! here closes the program's descriptors, reconnects, or falls back to the kernel.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use byway_nvme::control::{Reason, Reply, Request, Route, Step};
use byway_nvme::spec::Command;
use byway_nvme::vendor::{self, Handle, WindowId};

use crate::blocking::Blocking;
use crate::channel::Failure;
use crate::file::binding::{self, pack, unpack};
use crate::session::{Session, unexpected};

static PLACE: OnceLock<fn(OwnedFd) -> io::Result<OwnedFd>> = OnceLock::new();

/// Has `place` see each descriptor that a link or a lane is going to keep, and give it another
/// number. The first call in a process counts.
pub fn place_descriptors(place: fn(OwnedFd) -> io::Result<OwnedFd>) {
    PLACE.get_or_init(|| place);
}

pub(crate) fn keep<T: Into<OwnedFd> + From<OwnedFd>>(fd: T) -> io::Result<T> {
    match PLACE.get() {
        Some(place) => place(fd.into()).map(T::from),
        None => Ok(fd),
    }
}

/// A file that is open on one link, as a word that is never zero. Using one that has been closed
/// is harmless, so it can be shared between threads with no more than an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window(pub u64);

impl Window {
    fn handle(self) -> Handle {
        unpack(self.0).1
    }
}

/// One connection to the daemon.
#[derive(Debug)]
pub struct Link(Arc<Session>);

impl Link {
    /// Connects to the daemon at `socket`.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        Session::connect(socket).map(|session| Self(Arc::new(session)))
    }

    /// Whether the daemon is still there.
    pub fn is_alive(&self) -> bool {
        self.0.is_alive() && !self.0.has_closed()
    }

    /// Gets a window with the access of `file`, or the reason to keep to the descriptor.
    pub fn open(&self, file: BorrowedFd<'_>) -> Result<Window, Reason> {
        let failed = |error: io::Error| Reason::from(Step::Attach.failed(error));
        let flags = rustix::fs::fcntl_getfl(file).map_err(|errno| failed(errno.into()))?;
        binding::objection(file, flags).map_or(Ok(()), Err)?;
        match self.0.call(&Request::Open, &[file]).map_err(failed)?.0 {
            Reply::Opened(handle, _) => pack(self.0.serial, handle).map(Window).ok_or_else(|| {
                let _ = self.0.call(&Request::Close(handle.window), &[]);
                Step::Attach.failed("the daemon has too many volumes").into()
            }),
            Reply::Route(Route::Kernel(reason)) => Err(reason),
            other => Err(failed(unexpected(&other))),
        }
    }

    /// Tries for the direct route, which needs every description of the file to be closed.
    pub fn attach(&self, window: Window) -> Route {
        self.ask_route(&Request::Attach { window: window.handle().window, needs_lease: false })
    }

    /// As [`attach`](Self::attach), and names the process that is in the way, which takes longer.
    pub fn route(&self, window: Window) -> Route {
        self.ask_route(&Request::Route(window.handle().window))
    }

    fn ask_route(&self, request: &Request) -> Route {
        match self.0.call(request, &[]) {
            Ok((Reply::Route(route), _)) => route,
            _ => Route::Kernel(Reason::NoDaemon),
        }
    }

    /// A new description of a window's file, of which `path` is an `O_PATH` descriptor. One that
    /// had to come from the daemon lacks those `flags` that `F_SETFL` can set.
    pub fn reopen(&self, window: Window, path: BorrowedFd<'_>, flags: i32) -> io::Result<OwnedFd> {
        let flags = rustix::fs::OFlags::from_bits_retain(flags as u32);
        Ok(binding::reopen_remote(&self.0, window.handle(), path, flags)?)
    }

    /// Closes a window, and returns once none of its commands can still take effect.
    pub fn close(&self, window: Window) {
        binding::close_remote(&self.0, window.handle());
    }

    /// Makes a lane.
    pub fn lane(&self) -> io::Result<Lane> {
        Ok(Lane { serial: self.0.serial, queue: Blocking::new(&self.0)? })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// What a lane can do to a file besides moving bytes.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    /// `fdatasync`.
    SyncData,
    /// `fsync`.
    SyncAll,
    /// `ftruncate`.
    Resize(u64),
    /// `fallocate`, with its mode, offset and length. If it ends in `None` it may have run.
    Allocate(i32, u64, u64),
    /// Brings mtime up to date with the direct writes.
    Stamp,
}

/// A queue for one operation at a time. Each gives `None` if its window or its link has closed.
#[derive(Debug)]
pub struct Lane {
    serial: u32,
    queue: Blocking,
}

impl Lane {
    /// Whether its link is still open, as far as is known.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.queue.is_alive()
    }

    /// Whether the last command went through the file system, not straight to the medium.
    #[inline]
    pub fn took_kernel_route(&self) -> bool {
        self.queue.took_kernel_route()
    }

    /// The usual time that a command takes to reach the device and come back, with nothing to do. It
    /// depends on how far apart the two processors are.
    pub fn round_trip(&mut self) -> Option<Duration> {
        // Zero is never a window.
        let nothing = Handle { nsid: 1, window: WindowId(0) }.command(vendor::SYNC, 0, 0);
        let mut times = [(); 31].map(|()| {
            let start = Instant::now();
            let _ = self.queue.call(&nothing);
            start.elapsed()
        });
        times.sort_unstable();
        self.is_alive().then_some(times[times.len() / 2])
    }

    /// Reads into `bufs`, which hold `len` bytes between them.
    #[inline]
    pub fn read(
        &mut self,
        window: Window,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Option<io::Result<usize>> {
        self.run(window, |queue, handle| queue.read(handle, offset, bufs, len))
    }

    /// Writes `bufs`, which hold `len` bytes between them.
    #[inline]
    pub fn write(
        &mut self,
        window: Window,
        offset: u64,
        bufs: &[IoSlice<'_>],
        len: usize,
    ) -> Option<io::Result<usize>> {
        self.run(window, |queue, handle| queue.write(handle, offset, bufs, len))
    }

    /// Runs a command that moves no bytes.
    pub fn control(&mut self, window: Window, control: Control) -> Option<io::Result<usize>> {
        let (opcode, offset, len, mode) = match control {
            Control::SyncData => (vendor::SYNC, 0, 0, 0),
            Control::SyncAll => (vendor::SYNC, 0, 0, vendor::SYNC_ALL),
            Control::Resize(size) => (vendor::RESIZE, size, 0, 0),
            Control::Allocate(mode, offset, len) => (vendor::ALLOCATE, offset, len, mode as u32),
            Control::Stamp => (vendor::STAMP, 0, 0, 0),
        };
        self.run(window, |queue, handle| {
            queue.call(&Command { cdw14: mode, ..handle.command(opcode, offset, len) })
        })
    }

    #[inline]
    fn run(
        &mut self,
        window: Window,
        action: impl FnOnce(&mut Blocking, Handle) -> Result<usize, Failure>,
    ) -> Option<io::Result<usize>> {
        let (serial, handle) = unpack(window.0);
        if serial != self.serial || !self.is_alive() {
            return None;
        }
        match action(&mut self.queue, handle) {
            Ok(len) => Some(Ok(len)),
            Err(Failure::Io(error)) => Some(Err(error)),
            Err(Failure::Gone) => None,
        }
    }
}
