//! Where files and queues come from.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use byway_client::{Client, Preference, Urgency, unexpected};
use byway_nvme::control::{self, Reply, Request, Status};

use crate::{File, OpenOptions, Queue};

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
pub struct Runtime {
    pub(crate) client: Arc<Client>,
    /// The defaults for files, from the environment.
    pub(crate) prefer_direct: bool,
    pub(crate) require_direct: bool,
}

/// For Byway's own crates.
#[doc(hidden)]
impl AsRef<Client> for Runtime {
    fn as_ref(&self) -> &Client {
        &self.client
    }
}

impl Runtime {
    /// Uses the daemon at [`socket_path`] whenever there is one, and the local route otherwise.
    pub fn new() -> io::Result<Self> {
        let runtime = Self::at(Some(std::path::absolute(socket_path())?));
        let _ = runtime.client.session(Urgency::Optional);
        Ok(runtime)
    }

    /// Uses the daemon at `socket`, and fails if it is not there now.
    pub fn connect(socket: impl AsRef<Path>) -> io::Result<Self> {
        let runtime = Self::at(Some(std::path::absolute(socket)?));
        runtime.client.session(Urgency::Needed)?;
        Ok(runtime)
    }

    /// Makes every system call itself, and never looks for a daemon.
    pub fn local() -> Self {
        Self::at(None)
    }

    fn at(socket: Option<PathBuf>) -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|it| !it.is_empty() && it != "0");
        Self {
            client: Client::new(socket),
            prefer_direct: is_set("BYWAY_PREFER_DIRECT"),
            require_direct: is_set("BYWAY_REQUIRE_DIRECT"),
        }
    }

    /// For a file that is adopted, which cannot be refused.
    pub(crate) fn preference(&self) -> Preference {
        if self.prefer_direct || self.require_direct {
            Preference::Direct
        } else {
            Preference::Faster
        }
    }

    /// Whether a daemon is connected, or can be now.
    pub fn is_connected(&self) -> bool {
        self.client.session(Urgency::Needed).is_ok()
    }

    /// Options with which to open a file, as [`std::fs::File::options`].
    #[inline]
    pub fn options(&self) -> OpenOptions {
        OpenOptions::new(self.clone())
    }

    /// Opens a file for reading, as [`std::fs::File::open`].
    #[inline]
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.options().read(true).open(path)
    }

    /// Creates or truncates a file and opens it for writing, as [`std::fs::File::create`].
    #[inline]
    pub fn create(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.options().write(true).create(true).truncate(true).open(path)
    }

    /// Takes over an open file, at its present position. It can be direct only once every
    /// duplicate of it is closed. It shares its position with them until it first tries for that
    /// route, which reads and writes at the position never cause.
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
        Ok(self.client.call(request, &[])?.0)
    }
}
