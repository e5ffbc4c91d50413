//! A process's link to the daemon, which outlives any one session.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_nvme::control::{Reply, Request};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::recall::Registry;
use crate::session::{Session, Urgency, keep};
use crate::{QueuePool, fork};

/// How long to do without a daemon before looking for it again.
pub const RECONNECT_AFTER: Duration = Duration::from_millis(100);

/// Connects to the daemon whenever there is one. A forked child makes a connection of its own.
#[derive(Debug)]
pub struct Client {
    /// `None` for a client that never connects.
    socket: Option<PathBuf>,
    connection: Mutex<Connection>,
    has_connected: AtomicBool,
    pub(crate) queues: QueuePool,
    pub(crate) registry: Registry,
    /// A descriptor to close, when a file must be opened again and the table is full.
    reserve: Mutex<Option<OwnedFd>>,
}

#[derive(Debug, Default)]
struct Connection {
    session: Option<Arc<Session>>,
    not_before: Option<Instant>,
}

impl Drop for Client {
    fn drop(&mut self) {
        // Queues that are still in use keep the socket open.
        if let Some(session) = &self.connection.get_mut().session {
            session.end();
        }
    }
}

impl Client {
    /// A client of the daemon at `socket`, or of none. It does not connect yet.
    pub fn new(socket: Option<PathBuf>) -> Arc<Self> {
        let client = Arc::new(Self {
            socket,
            connection: Mutex::default(),
            has_connected: false.into(),
            queues: QueuePool::new(),
            registry: Registry::default(),
            reserve: Mutex::default(),
        });
        fork::watch(&client);
        client
    }

    pub(crate) fn can_connect(&self) -> bool {
        self.socket.is_some()
    }

    #[inline]
    pub(crate) fn has_connected(&self) -> bool {
        self.has_connected.load(Relaxed)
    }

    /// The live session. Unless it is needed, a daemon that was absent a moment ago is taken to be
    /// so still.
    pub fn session(&self, urgency: Urgency) -> io::Result<Arc<Session>> {
        let mut connection = self.connection.lock();
        connection.session.take_if(|session| !session.is_alive() || session.has_closed());
        if let Some(session) = &connection.session {
            return Ok(Arc::clone(session));
        }
        let start = Instant::now();
        let is_due =
            urgency == Urgency::Needed || connection.not_before.is_none_or(|at| start >= at);
        let socket = self.socket.as_ref().filter(|_| is_due).ok_or(io::ErrorKind::NotConnected)?;
        self.queues.drop_dead();
        let session = Session::connect(socket, urgency);
        // A daemon that is slow to fail is asked less often.
        connection.not_before =
            session.is_err().then(|| Instant::now() + RECONNECT_AFTER + 10 * start.elapsed());
        let session = Arc::new(session?);
        self.has_connected.store(true, Relaxed);
        Ok(Arc::clone(connection.session.insert(session)))
    }

    /// Sends a request on the live session.
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.session(Urgency::Needed)?.call(request, fds)
    }

    /// Makes sure of the descriptor that [`with_room`](Self::with_room) may need.
    pub(crate) fn keep_reserve(&self) -> io::Result<()> {
        let mut reserve = self.reserve.lock();
        if reserve.is_none() {
            *reserve = Some(keep(eventfd(0, EventfdFlags::CLOEXEC)?)?);
        }
        Ok(())
    }

    /// Runs `action`, which needs one descriptor for as long as it runs, even if the table is full.
    pub(crate) fn with_room<T>(&self, action: impl Fn() -> io::Result<T>) -> io::Result<T> {
        action().or_else(|error| {
            if Errno::from_io_error(&error) != Some(Errno::MFILE) {
                return Err(error);
            }
            let mut reserve = self.reserve.lock();
            *reserve = None;
            self.queues.drop_dead();
            let result = action();
            *reserve = eventfd(0, EventfdFlags::CLOEXEC).ok();
            result
        })
    }
}
