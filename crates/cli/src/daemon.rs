//! Reaching the daemon.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use byway::Runtime;

/// The option of every command that talks to the daemon.
#[derive(clap::Args)]
pub struct Socket {
    /// The daemon's socket [default: $BYWAY_SOCKET, or /run/byway/byway.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Socket {
    /// Its path.
    pub fn path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(byway::socket_path)
    }

    /// Connects, or says what to do about it.
    pub fn connect(&self) -> Result<Runtime> {
        let path = self.path();
        Runtime::connect(&path).map_err(|error| explain(&path, &error))
    }
}

/// Says what to do about a failure to connect to `path`.
pub fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no daemon listens at {path:?}; start `byway serve DIR`, or set BYWAY_SOCKET")
        }
        ErrorKind::PermissionDenied => {
            anyhow!("you may not connect to {path:?}; join the socket's group, or use sudo")
        }
        _ => anyhow!("cannot connect to {path:?}: {error}"),
    }
}
