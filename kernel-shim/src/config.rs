//! The daemon's settings.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use byway_nvme_emu::Timing;

use crate::{SocketAccess, TenantConfig};

/// What a [`Daemon`](crate::Daemon) serves, and how.
#[derive(Clone, Debug)]
pub struct Config {
    /// The folders whose files may take the direct route.
    pub dirs: Vec<PathBuf>,
    /// Takes an empty folder on the root file system for a mount point whose volume is yet to come.
    pub expects_mounts: bool,
    /// Opens every block device only to read, so that writes to its files are relayed.
    pub read_only_devices: bool,
    /// Lets a file be direct where the guard cannot load, whoever may write it. Each such user could
    /// then reach other files of the volume.
    pub trust_users: bool,
    /// Where to listen.
    pub socket: PathBuf,
    /// Who may connect. Any user may by default, since a client can reach only the
    /// files that the kernel lets it open.
    pub socket_access: SocketAccess,
    /// How many threads serve queues.
    pub pollers: NonZeroUsize,
    /// The CPUs to pin them to, one each and round again. They are not pinned by default.
    pub poller_cpus: Vec<usize>,
    /// Their nice value, -20 by default: every client waits while a poller is off its core.
    pub poller_nice: i32,
    /// The most memory for the read cache; zero for none. By default an eighth of what there is.
    pub cache_size: u64,
    /// What a user that is not among the tenants may hold.
    pub limits: Limits,
    /// Users and sockets with settings of their own.
    pub tenants: Vec<TenantConfig>,
    /// Slows RAM-backed volumes down to a modelled device, with no read cache. Off by default.
    pub timing: Option<Timing>,
}

impl Config {
    /// Serves `dirs` on `socket`, with one poller and the default limits.
    pub fn new(dirs: Vec<PathBuf>, socket: PathBuf) -> Self {
        Self {
            dirs,
            expects_mounts: false,
            read_only_devices: false,
            trust_users: false,
            socket,
            socket_access: SocketAccess { mode: 0o666, group: None },
            pollers: NonZeroUsize::MIN,
            poller_cpus: Vec::new(),
            poller_nice: -20,
            cache_size: byway_cache::default_size(),
            limits: Limits::default(),
            tenants: Vec::new(),
            timing: None,
        }
    }
}

/// What one tenant's clients may hold between them.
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
