//! The conversation between a client and the kernel shim.
//!
//! A message is a 32-bit little-endian length and that many bytes of postcard. Each request gets
//! one reply. The first request is [`Request::Hello`], whose encoding never changes.

use std::ffi::OsString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use byway_os::lock::{Lock, LockOp};
use byway_os::socket;
pub use byway_route::{Cause, Process, Reason, Route, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{Shape, Source};
use crate::losses::CounterId;
use crate::traffic::Traffic;
use crate::vendor::{Handle, WindowId};

/// The version of this protocol and of the vendor commands.
pub const VERSION: u32 = 2;
/// Where the daemon listens unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/byway/byway.sock";
/// The longest request that the daemon reads.
pub const MAX_REQUEST: usize = 8 << 10;

/// What a client asks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Opens the conversation with the client's [`VERSION`]. Answered by [`Reply::Welcome`]. It is sent
    /// again when [`CounterId::VOLUMES`] has changed.
    Hello(u32),
    /// Asks for the client's controller. [`Reply::Done`] carries its vfio-user socket and the
    /// eventfd that wakes its pollers.
    Controller,
    /// Carries a descriptor as proof of access. Answered by [`Reply::Opened`], or by
    /// [`Reply::Route`] if the client should keep the file to itself.
    Open,
    /// Says that the client has closed its proof, so the lease can be had. Answered by
    /// [`Reply::Route`].
    Attach {
        /// The file.
        window: WindowId,
        /// Whether a change is to fail with [`NO_LEASE`](crate::vendor::NO_LEASE) while there is no
        /// lease. A client that then makes it itself cannot have it take effect after its own death.
        needs_lease: bool,
    },
    /// [`Reply::Done`] carries a socket, on which the daemon sends a [`recall_key`] for each recall.
    Subscribe,
    /// Asks all subscribers to give up any descriptor of the file that they can spare.
    Recall(WindowId),
    /// Tries for the direct route, and asks how that went. Answered by [`Reply::Route`].
    Route(WindowId),
    /// Carries any descriptor of the file, and asks for a new description on the same mount, with
    /// the access that was proved. [`Reply::Done`] carries that.
    Reopen(WindowId),
    /// Asks for the read cache of a file that is open to read. Answered by [`Reply::Cache`].
    Cache {
        /// The file.
        window: WindowId,
        /// Whether to fill it from the page cache now, and not as reads miss.
        load: bool,
    },
    /// Has that cache given memory, for a file that is about to be attached. Answered by
    /// [`Reply::Reserved`].
    Reserve(WindowId),
    /// Withdraws a window.
    Close(WindowId),
    /// Answered by [`Reply::Status`].
    Status,
    /// Pauses or resumes the volume that holds a folder. For root only.
    Pause {
        /// A folder on the volume.
        dir: OsString,
        /// Whether to pause it, or else resume it.
        paused: bool,
    },
    /// Carries a vfio-user connection, on which the daemon is to be a disk's controller. Answered
    /// by [`Reply::Done`].
    Disk {
        /// What holds the disk.
        source: Source,
        /// What its host is told.
        shape: Shape,
    },
    /// Something about a routed disk.
    Routing(crate::notify::Routing),
    /// Something about a window's locks.
    Lock(WindowId, LockRequest),
    /// Has the daemon read its settings again. For root only. Answered by [`Reply::Done`] once they
    /// are all in force.
    Reload,
}

/// What a client asks of the gate, which keeps the locks of a leased file.
#[derive(Debug, Serialize, Deserialize)]
pub enum LockRequest {
    /// Carries a description with the window's locks, or an `O_PATH` descriptor if it has none.
    /// [`Reply::Done`] carries the mailbox: a socket whose one message returns them.
    Hold,
    /// Says that the client has closed that description, so its locks can leave the kernel. Answered by
    /// [`Reply::Route`].
    List,
    /// Answered by [`Reply::Verdict`]. It never waits for a lock.
    Apply(LockOp),
}

/// The result of an operation on locks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// Another's lock that is in the way.
    pub conflict: Option<Lock>,
    /// Whether the window now has any.
    pub has_locks: bool,
}

/// What the shim answers.
#[derive(Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a reply is never stored")]
pub enum Reply {
    /// The request failed.
    Error {
        /// The `errno` that best describes it.
        errno: i32,
        /// The cause, for people.
        message: String,
    },
    /// The client is admitted. Carries the descriptor of the [`Losses`](crate::losses::Losses).
    Welcome {
        /// The volumes that are served.
        volumes: Vec<ServedVolume>,
    },
    /// The request succeeded.
    Done,
    /// The file has a window, and this counter of lost writes.
    Opened(Handle, CounterId),
    /// Carries the file's cache, the word that shows the daemon's death, and the client's count of hits.
    Cache {
        /// How many of the file's bytes it has addresses for.
        capacity: u64,
        /// Whether it is being loaded.
        is_loading: bool,
    },
    /// Whether the cache has all the memory that it is going to get.
    Reserved(bool),
    /// The file's route.
    Route(Route),
    /// The daemon's state.
    Status(Status),
    /// The gate's verdict, or `None` if the client must ask the kernel.
    Verdict(Option<Verdict>),
}

/// What a client needs to know of a volume before it offers a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServedVolume {
    /// Its `st_dev`.
    pub device: u64,
    /// Whether its medium is RAM.
    pub is_in_memory: bool,
    /// The read cache's budget; zero if there is none.
    pub cache_size: u64,
}

/// The daemon's state. Only root, on the main socket, sees other tenants' clients and files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Commands that the device has served from the medium since the daemon started.
    pub direct_ops: u64,
    /// Commands that have gone through the file system since the daemon started.
    pub kernel_ops: u64,
    /// The daemon's process id.
    pub pid: u32,
    /// The read cache.
    pub cache: CacheStatus,
    /// The served folders.
    pub volumes: Vec<VolumeStatus>,
    /// The tenants that are configured or have connected.
    pub tenants: Vec<TenantStatus>,
    /// The connected clients.
    pub clients: Vec<ClientStatus>,
    /// The files that they have open.
    pub files: Vec<FileStatus>,
    /// The threads that serve queues.
    pub pollers: Vec<PollerStatus>,
    /// The mirrors of the disks that are being served.
    pub mirrors: Vec<MirrorStatus>,
    /// How often an open file has been taken off the direct route.
    pub revocations: Revocations,
    /// Why the settings file, as it was last read, is not wholly in force.
    pub reload_error: Option<String>,
}

/// A thread that serves queues.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PollerStatus {
    /// Its queue pairs.
    pub queues: u64,
    /// The time for which it has had work.
    pub busy_ns: u64,
    /// The processor time that it has taken, which includes spinning with no work.
    pub cpu_ns: u64,
}

/// A served disk's mirror, as the disk's function last reported it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MirrorStatus {
    /// The [`ClientStatus::id`] of the function.
    pub client: u64,
    /// The function's tenant.
    pub tenant: String,
    /// The disk's file. Empty for an asker who sees no files.
    pub disk: String,
    /// Its health.
    pub health: MirrorHealth,
}

/// Whether a mirror's two legs agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MirrorHealth {
    /// Whether a leg has missed writes.
    pub degraded: bool,
    /// Whether that leg is out of use, and so is not catching up.
    pub failed: bool,
    /// How much is left to compare and copy.
    pub resync_bytes: u64,
}

/// Revocations since the daemon started, by their cause.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Revocations {
    /// Another open, or a truncation.
    pub opened: u64,
    /// The volume was paused.
    pub paused: u64,
    /// The file's attributes changed, its volume stopped, or a step failed.
    pub other: u64,
}

/// What has failed for a tenant since the daemon started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Errors {
    /// Commands that the medium or the file system failed with `EIO`.
    pub io: u64,
    /// Commands that found the volume or a quota full.
    pub no_space: u64,
    /// Commands that failed otherwise, mostly by their client's mistake.
    pub other: u64,
    /// Connections and opens that were refused at its limits.
    pub limit: u64,
}

/// The read cache, which all tenants share. All zeros if there is none.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStatus {
    /// The memory that it holds.
    pub bytes: u64,
    /// The most that it may hold: its budget, or less while memory is short.
    pub limit_bytes: u64,
    /// Reads that it has served since the daemon started. Clients count them, some hundreds at a time.
    pub hits: u64,
    /// Reads that looked in it, and went to the device.
    pub misses: u64,
}

impl CacheStatus {
    /// The share of hits among the reads since `earlier`, if there were any.
    pub fn hit_rate_since(&self, earlier: &Self) -> Option<f64> {
        let hits = self.hits.saturating_sub(earlier.hits) as f64;
        let reads = hits + self.misses.saturating_sub(earlier.misses) as f64;
        (reads > 0.0).then(|| hits / reads)
    }
}

/// A served folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeStatus {
    /// The folder.
    pub dir: String,
    /// Its file system's type.
    pub file_system: String,
    /// How the device reaches its blocks: `memory`, `block`, `nvme`, `nvme-polled`, `pci`, or `none`.
    pub medium: String,
    /// Whether the in-kernel guard is active for it.
    pub guarded: bool,
    /// Whether the operator has paused it.
    pub paused: bool,
    /// Why none of its files can be direct, if so.
    pub unsupported: Option<String>,
    /// Why the folder is not served yet, if so. The fields above are then empty, but for `dir`.
    pub missing: Option<String>,
    /// Whether its file system has been found shut down, or with an error on record.
    pub stopped: bool,
    /// Whether overwrites can be direct, and not only reads.
    pub direct_writes: bool,
    /// If present, a file is direct only if none but these users may write it.
    pub trusted_users: Option<Vec<u32>>,
}

/// A user, or the clients of a socket of their own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantStatus {
    /// Its configured name, or else `uid:N` or its socket's path.
    pub name: String,
    /// Its part of a busy poller's time, relative to other tenants'.
    pub weight: u16,
    /// Its commands since the daemon started.
    pub traffic: Traffic,
    /// Its failures.
    pub errors: Errors,
}

/// A connected client.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientStatus {
    /// A number that no other connection to this daemon has had.
    pub id: u64,
    /// Its tenant's name.
    pub tenant: String,
    /// Its process id.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
    /// Its I/O queue pairs.
    pub queues: u64,
    /// The memory that it has mapped for DMA.
    pub dma_bytes: u64,
    /// Its open files.
    pub files: u64,
    /// Its commands served from the medium.
    pub direct_ops: u64,
    /// Its commands that went through the file system.
    pub kernel_ops: u64,
    /// Its commands in more detail.
    pub traffic: Traffic,
}

/// A file that some client has open.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileStatus {
    /// Its present name.
    pub path: String,
    /// Its route.
    pub route: Route,
    /// How many times it is open.
    pub opens: u64,
    /// The extents in its table.
    pub extents: u64,
    /// The memory that its table takes.
    pub table_bytes: u64,
    /// Its `st_dev`.
    pub device: u64,
    /// Its inode number.
    pub inode: u64,
    /// The commands of the tenants that the asker may see, for as long as each has had it open.
    pub traffic: Traffic,
}

/// Names a file in a recall. Every subscriber hears it, so it is too short to identify the file.
pub fn recall_key(device: u64, inode: u64) -> [u8; 2] {
    let mixed = (inode ^ device.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed >> 48) as u16).to_le_bytes()
}

/// Sends a request or a reply.
pub fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    socket::send(socket, &bytes, fds)
}

/// Receives a request or a reply of at most `limit` bytes, and its descriptors.
pub fn receive<T: DeserializeOwned>(
    socket: &UnixStream,
    limit: usize,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut len, mut fds) = ([0; 4], Vec::new());
    socket::receive(socket, &mut len, &mut fds)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > limit {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a control message of {len} bytes"),
        ));
    }
    let mut bytes = vec![0; len];
    socket::receive(socket, &mut bytes, &mut fds)?;
    let message = postcard::from_bytes(&bytes)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    Ok((message, fds))
}
