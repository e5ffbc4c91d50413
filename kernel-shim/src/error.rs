//! Why the daemon could not start or take new settings, and why it turns a request down.

use std::io;
use std::path::PathBuf;

use byway_nvme::control::Reply;
use rustix::io::Errno;

/// Why [`Daemon::start`](crate::Daemon::start) or [`Daemon::reload`](crate::Daemon::reload) failed. Each message names a remedy.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The process is not privileged.
    #[error("the daemon needs root, to take leases and reach the device; run it with sudo")]
    NotRoot,
    /// Another daemon answers on the socket.
    #[error("a daemon is already listening on {0:?}; stop it, or choose another socket")]
    SocketInUse(PathBuf),
    /// The socket cannot be made.
    #[error("cannot listen on {0:?}: {1}; choose another socket")]
    Socket(PathBuf, io::Error),
    /// Two tenants cannot be told apart.
    #[error("tenant {0:?} has another's name, user or socket; give each its own")]
    TenantClash(String),
    /// The pollers cannot be pinned.
    #[error("cannot pin the pollers to CPUs {0:?}: {1}; name CPUs that this process may use")]
    Pin(Vec<usize>, io::Error),
    /// The kernel lacks or refuses something.
    #[error("cannot set up {0}: {1}; `byway doctor` says what this host lacks")]
    Kernel(&'static str, io::Error),
}

/// A request that is turned down.
#[derive(Debug)]
pub struct Refusal {
    errno: Errno,
    message: String,
}

impl Refusal {
    pub fn new(errno: Errno, message: impl Into<String>) -> Self {
        Self { errno, message: message.into() }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::new(
            Errno::from_io_error(&error).unwrap_or(Errno::IO),
            format!("in the daemon: {error}"),
        )
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::Error { errno: refusal.errno.raw_os_error(), message: refusal.message }
    }
}
