//! The process's link to the daemon, which outlives any one connection.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_nvme::control::{self, Reply, Request, Status};
use parking_lot::Mutex;

use crate::blocking::Spares;
use crate::session::{Session, unexpected};
use crate::{File, OpenOptions, Queue};

/// How long to do without a daemon before looking for it again.
pub const RETRY: Duration = Duration::from_millis(100);

/// Where [`Runtime::new`] looks for the daemon: `$BYWAY_SOCKET`, or else `/run/byway/byway.sock`.
pub fn socket_path() -> PathBuf {
    std::env::var_os("BYWAY_SOCKET")
        .filter(|path| !path.is_empty())
        .map_or_else(|| control::DEFAULT_SOCKET.into(), PathBuf::from)
}

/// Opens files and makes queues. Clones share one connection, which lasts while any clone, file or
/// queue does.
///
/// If the daemon stops, files carry on through the kernel, and return to it when it is back. A
/// forked child makes a connection of its own.
#[derive(Clone, Debug)]
pub struct Runtime(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    /// `None` for a runtime that never connects.
    socket: Option<PathBuf>,
    link: Mutex<Link>,
    spares: Arc<Spares>,
}

#[derive(Debug, Default)]
struct Link {
    session: Option<Arc<Session>>,
    not_before: Option<Instant>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Threads that are still running keep their queues, and with them the socket.
        self.link.get_mut().session.iter().for_each(|session| session.end());
    }
}

impl Runtime {
    /// Uses the daemon at [`socket_path`] whenever there is one, and the local route otherwise.
    pub fn new() -> io::Result<Self> {
        let runtime = Self::at(Some(std::path::absolute(socket_path())?));
        runtime.session(true);
        Ok(runtime)
    }

    /// Uses the daemon at `socket`, and fails if it is not there now.
    pub fn connect(socket: impl AsRef<Path>) -> io::Result<Self> {
        let runtime = Self::at(Some(std::path::absolute(socket)?));
        runtime.reach(&mut runtime.0.link.lock())?;
        Ok(runtime)
    }

    /// Makes every system call itself, and never looks for a daemon.
    pub fn local() -> Self {
        Self::at(None)
    }

    fn at(socket: Option<PathBuf>) -> Self {
        Self(Arc::new(Inner { socket, link: Mutex::default(), spares: Arc::default() }))
    }

    /// Whether a daemon is connected, or can be now.
    pub fn is_connected(&self) -> bool {
        self.session(true).is_some()
    }

    /// Options with which to open a file, as [`std::fs::File::options`].
    pub fn options(&self) -> OpenOptions {
        OpenOptions::new(self.clone())
    }

    /// Opens a file for reading, as [`std::fs::File::open`].
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.options().read(true).open(path)
    }

    /// Creates or truncates a file and opens it for writing, as [`std::fs::File::create`].
    pub fn create(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.options().write(true).create(true).truncate(true).open(path)
    }

    /// Takes over an open file, at its present position. It can be direct only once every
    /// duplicate of it is closed.
    pub fn adopt(&self, file: std::fs::File) -> io::Result<File> {
        File::adopt(self, file)
    }

    /// Makes a queue of `depth` slots, each with a buffer of `buffer_len` bytes.
    pub fn queue(&self, depth: usize, buffer_len: usize) -> io::Result<Queue> {
        Queue::new(self, depth, buffer_len)
    }

    /// The daemon's counters, volumes, clients and files.
    pub fn status(&self) -> io::Result<Status> {
        match self.ask(&Request::Status)? {
            Reply::Status(status) => Ok(status),
            other => Err(unexpected(&other)),
        }
    }

    /// Puts every file of the volume that holds `dir` on the kernel route, and returns when no
    /// direct write is in flight. Do this before freezing the volume. For root only.
    pub fn pause(&self, dir: impl AsRef<Path>) -> io::Result<()> {
        self.ask(&Request::Pause { dir: dir.as_ref().canonicalize()?.into(), paused: true })
            .map(drop)
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self, dir: impl AsRef<Path>) -> io::Result<()> {
        self.ask(&Request::Pause { dir: dir.as_ref().canonicalize()?.into(), paused: false })
            .map(drop)
    }

    fn ask(&self, request: &Request) -> io::Result<Reply> {
        let session = self.reach(&mut self.0.link.lock())?;
        Ok(session.call(request, &[])?.0)
    }

    pub(crate) fn can_connect(&self) -> bool {
        self.0.socket.is_some()
    }

    pub(crate) fn spares(&self) -> &Arc<Spares> {
        &self.0.spares
    }

    /// The live session. Unless `insist`, a daemon that was absent a moment ago is taken to be so still.
    pub(crate) fn session(&self, insist: bool) -> Option<Arc<Session>> {
        let mut link = self.0.link.lock();
        let due = insist || link.not_before.is_none_or(|time| Instant::now() >= time);
        due.then(|| self.reach(&mut link).ok())?
    }

    fn reach(&self, link: &mut Link) -> io::Result<Arc<Session>> {
        link.session.take_if(|session| !session.is_alive() || session.has_closed());
        if let Some(session) = &link.session {
            return Ok(Arc::clone(session));
        }
        let (socket, start) =
            (self.0.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?, Instant::now());
        let session = Session::connect(socket);
        // A daemon that is slow to fail is asked less often.
        link.not_before = session.is_err().then(|| Instant::now() + RETRY + 10 * start.elapsed());
        Ok(Arc::clone(link.session.insert(Arc::new(session?))))
    }
}
