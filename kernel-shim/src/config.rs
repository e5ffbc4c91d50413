//! The daemon's settings.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use byway_nvme_emu::Timing;

/// What a [`Daemon`](crate::Daemon) serves, and how.
#[derive(Clone, Debug)]
pub struct Config {
    /// The folders whose files may take the direct route.
    pub dirs: Vec<PathBuf>,
    /// Where to listen.
    pub socket: PathBuf,
    /// The socket's permissions. Any user may connect by default, since a client can reach only the
    /// files that the kernel lets it open.
    pub socket_mode: u32,
    /// How many threads serve queues.
    pub pollers: NonZeroUsize,
    /// What each user may hold.
    pub limits: Limits,
    /// Slows RAM-backed volumes down to a modelled device. Off by default.
    pub timing: Option<Timing>,
}

impl Config {
    /// Serves `dirs` on `socket`, with one poller and the default limits.
    pub fn new(dirs: Vec<PathBuf>, socket: PathBuf) -> Self {
        Self {
            dirs,
            socket,
            socket_mode: 0o666,
            pollers: NonZeroUsize::MIN,
            limits: Limits::default(),
            timing: None,
        }
    }
}

/// What one user's clients may hold between them.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Connections.
    pub connections: u64,
    /// Open files.
    pub files: u64,
    /// Queue pairs: one for each thread that does I/O, and one for each `Queue`.
    pub queues: u64,
    /// Bytes of memory mapped for DMA.
    pub dma_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 1024, files: 250_000, queues: 8192, dma_bytes: 64 << 30 }
    }
}
