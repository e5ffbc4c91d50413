//! The process's session with the daemon, and its queues.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use byway_client::{QueuePool, Session, Urgency};
use byway_nvme::control::{self, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::process;

pub static QUEUES: QueuePool = QueuePool::new();

/// How long a process waits for a daemon that may be stopped, before it goes on locally.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(10);
const EAGER_ANSWER_TIMEOUT: Duration = Duration::from_millis(400);

/// Whether the process has a daemon.
pub enum Connection {
    Closed,
    /// A greeting is unanswered. Until the answer comes, each try for a session fails at once.
    Probing(UnixStream),
    Open(Arc<Session>),
}

impl Connection {
    pub fn session(&self) -> Option<&Arc<Session>> {
        match self {
            Self::Open(session) => Some(session),
            _ => None,
        }
    }

    /// The session, which is made if the daemon answers promptly.
    pub fn open(&mut self, socket: &Path) -> io::Result<Arc<Session>> {
        let timeout = match self {
            Self::Open(session) => return Ok(Arc::clone(session)),
            Self::Probing(_) => Duration::ZERO,
            Self::Closed => {
                *self = Self::Probing(greet(socket)?);
                if process::is_eager() { EAGER_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT }
            }
        };
        if let Self::Probing(probe) = self {
            let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
            if poll(&mut [PollFd::new(probe, PollFlags::IN)], Some(&timeout))? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        *self = Self::Closed;
        // The first call looks for the vDSO, and may allocate.
        rustix::thread::sched_getcpu();
        byway_client::place_descriptors(process::place);
        let session = Arc::new(Session::connect(socket, Urgency::Optional)?);
        *self = Self::Open(Arc::clone(&session));
        Ok(session)
    }

    /// Ends the session, and closes what of it no other thread is using.
    pub fn close(&mut self) {
        if let Self::Open(session) = std::mem::replace(self, Self::Closed) {
            session.end();
        }
        QUEUES.drop_dead();
    }

    /// For a forked child, which closes its copies of the descriptors by number.
    pub fn forget(&mut self) {
        std::mem::forget(std::mem::replace(self, Self::Closed));
        QUEUES.forget_all();
    }
}

fn greet(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket: OwnedFd =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let socket = UnixStream::from(process::place(socket)?);
    control::send(&socket, &Request::Hello(control::VERSION), &[])?;
    Ok(socket)
}
