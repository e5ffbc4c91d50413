//! Reaching the daemon.

use std::io::ErrorKind;
use std::path::PathBuf;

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
        Runtime::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no daemon listens at {path:?}; start `byway serve DIR`, or set BYWAY_SOCKET"
            ),
            ErrorKind::PermissionDenied => {
                anyhow!("you may not connect to {path:?}; join the socket's group, or use sudo")
            }
            _ => anyhow!("cannot connect to {path:?}: {error}"),
        })
    }
}
