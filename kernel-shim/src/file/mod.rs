//! A file that the shim has open on its clients' behalf.
//!
//! The shim keeps one description of it, since a second would stop the lease.

mod changes;
mod direct;
mod io;
mod locks;
mod read_cache;
mod route;

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use byway_iommu_model::{Mapping, Reader};
use byway_nvme::control::{FileStatus, Reason, Route};
use byway_nvme::losses::Counter;
use byway_nvme_emu::FileState;
use byway_os::descriptor::{proc_path, reopen};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rustix::fs::{Advice, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use self::changes::Changes;
use self::direct::Direct;
pub use self::io::ClientFile;
use self::read_cache::Fingerprint;
use crate::files::Files;
use crate::pool::STALL;
use crate::served::Volume;
use crate::services::Services;

/// The times that a write sets.
pub const MTIME_NOW: Timestamps = Timestamps {
    last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
    last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
};

const CONTENDED: Reason = Reason::OpenElsewhere { process: None };

/// Setting atime can wait for the journal, which a poller's read must not.
const OWN_FLAGS: OFlags = OFlags::NOATIME;

/// A file's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

/// The shim's side of one inode.
#[derive(Debug)]
pub struct OwnedFile {
    pub inode: Inode,
    pub volume: Arc<Volume>,
    pub services: Arc<Services>,
    pub mapping: Arc<Mapping>,
    pub shared: Arc<FileState>,
    pub lost_writes: Counter,
    files: Arc<Files>,
    changes: Changes,
    /// Shared for relayed reads, and exclusive for all else. Its holder may wait for the disk, but
    /// not for a thaw.
    phase: RwLock<Phase>,
    /// What `phase` held when it was last unlocked, for those who must not wait.
    summary: Mutex<Option<Summary>>,
    /// Held by whatever waits for writeback outside `phase`. The kernel reports a writeback error
    /// once, so the next holder must find it recorded.
    writeback: Mutex<()>,
    /// Failed tries for the direct route since the last success or close event.
    retries: AtomicU32,
    /// The file as it was when its read cache was last known to be right.
    fingerprint: Mutex<Option<Fingerprint>>,
}

#[derive(Debug)]
enum Phase {
    New,
    Open(Box<Description>),
    Closed,
}

impl Phase {
    fn open(&self) -> Option<&Description> {
        if let Self::Open(description) = self { Some(description) } else { None }
    }
}

/// The shim's open file description, and what goes with it.
#[derive(Debug)]
struct Description {
    fd: Arc<OwnedFd>,
    opens: u64,
    /// The description is writable only while a client's is: otherwise the file could not be
    /// executed, nor its volume be made read-only.
    writers: u64,
    /// Whether `O_DIRECT` is set, for a write in progress.
    o_direct: bool,
    marked: bool,
    watch: Option<i32>,
    /// The leased file, or why there is no lease.
    route: Result<Direct, Reason>,
}

impl Description {
    fn route(&self) -> Route {
        self.route.as_ref().map_or_else(|reason| Route::Kernel(reason.clone()), |_| Route::Direct)
    }

    fn set_o_direct(&mut self) -> rustix::io::Result<()> {
        rustix::fs::fcntl_setfl(&self.fd, OWN_FLAGS | OFlags::DIRECT)?;
        self.o_direct = true;
        Ok(())
    }

    /// A write that has yet to reach the file system then goes through the page cache.
    fn clear_o_direct(&mut self) {
        if std::mem::take(&mut self.o_direct) {
            rustix::fs::fcntl_setfl(&self.fd, OWN_FLAGS).expect("O_DIRECT can always be cleared");
        }
    }
}

#[derive(Debug)]
struct Summary {
    fd: Arc<OwnedFd>,
    opens: u64,
    route: Route,
}

/// The exclusive lock on a file's phase. It derefs to the description, for a file that is open.
struct Locked<'f> {
    file: &'f OwnedFile,
    phase: RwLockWriteGuard<'f, Phase>,
}

impl Locked<'_> {
    fn if_open(self) -> Option<Self> {
        self.phase.open().is_some().then_some(self)
    }

    /// Runs `call` without the lock. The caller's window keeps the file open and the description
    /// the same, but the lease may be gone afterwards.
    fn unlocked<T>(&mut self, call: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        let fd = Arc::clone(&self.fd);
        RwLockWriteGuard::unlocked(&mut self.phase, || call(fd.as_fd()))
    }
}

impl Deref for Locked<'_> {
    type Target = Description;

    fn deref(&self) -> &Description {
        self.phase.open().expect("the file is open")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Description {
        let Phase::Open(description) = &mut *self.phase else { panic!("the file is open") };
        description
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let mut summary = self.file.summary.lock();
        if let Some(Description { route: Err(reason), .. }) = self.phase.open()
            && summary.as_ref().is_some_and(|before| before.route.is_direct())
        {
            self.file.files.count_revocation(reason);
        }
        *summary = self.phase.open().map(|open| Summary {
            fd: Arc::clone(&open.fd),
            opens: open.opens,
            route: open.route(),
        });
    }
}

fn own_description(fd: BorrowedFd<'_>, writable: bool) -> rustix::io::Result<Arc<OwnedFd>> {
    let fd = reopen(fd, OWN_FLAGS | if writable { OFlags::RDWR } else { OFlags::RDONLY })?;
    // Readahead would put pages in the cache that the device is serving by address.
    rustix::fs::fadvise(&fd, 0, None, Advice::Random)?;
    Ok(Arc::new(fd))
}

impl OwnedFile {
    pub fn new(files: &Arc<Files>, services: &Arc<Services>, inode: Inode) -> Option<Arc<Self>> {
        let lost_writes = files.losses.counter()?;
        Some(Arc::new(Self {
            inode,
            volume: Arc::clone(&services.volume),
            services: Arc::clone(services),
            mapping: Arc::new(Mapping::new(services.volume.id)),
            shared: Arc::new(FileState::reporting_to(lost_writes.word.clone())),
            lost_writes,
            files: Arc::clone(files),
            changes: Changes::default(),
            phase: RwLock::new(Phase::New),
            summary: Mutex::default(),
            writeback: Mutex::default(),
            retries: AtomicU32::new(0),
            fingerprint: Mutex::default(),
        }))
    }

    /// Locks the file, if it is open.
    fn lock(&self) -> Option<Locked<'_>> {
        Locked { file: self, phase: self.phase.write() }.if_open()
    }

    fn try_lock(&self) -> Option<Locked<'_>> {
        Locked { file: self, phase: self.phase.try_write()? }.if_open()
    }

    /// Counts an open; see [`Files::join`]. Returns false if the file has closed for good.
    pub fn join(self: &Arc<Self>, path: BorrowedFd<'_>, writer: bool) -> std::io::Result<bool> {
        let phase = self.phase.try_write_for(STALL).ok_or(Errno::TIMEDOUT)?;
        let mut locked = Locked { file: self, phase };
        match &mut *locked.phase {
            Phase::Closed => return Ok(false),
            Phase::New => {
                let fd = own_description(path, writer).inspect_err(|_| self.close(&mut locked))?;
                *locked.phase = Phase::Open(Box::new(Description {
                    fd,
                    opens: 1,
                    writers: writer.into(),
                    o_direct: false,
                    marked: false,
                    watch: None,
                    route: Err(CONTENDED),
                }));
            }
            Phase::Open(open) => {
                if writer && open.writers == 0 {
                    self.replace_description(open, true)?;
                }
                open.opens += 1;
                open.writers += u64::from(writer);
            }
        }
        Ok(true)
    }

    /// Ends an open, whose window is already closed. XFS may wait for a thaw when a writable
    /// description closes.
    pub fn leave(self: &Arc<Self>, writer: bool) {
        // Declared first, so that it is closed after the lock is released.
        let _replaced;
        let Some(mut locked) = self.lock() else { return };
        let open = &mut *locked;
        self.collect_errors(open);
        open.opens -= 1;
        open.writers -= u64::from(writer);
        if open.opens == 0 {
            self.release(open, CONTENDED);
            // Until the description has closed, an `execve` must still stop at the gate.
            let path = (writer && open.marked).then(|| reopen(open.fd.as_fd(), OFlags::PATH));
            if let Some(Ok(path)) = path {
                *self.summary.lock() = None;
                open.fd = Arc::new(path);
            }
            self.close(&mut locked);
        } else if writer && open.writers == 0 {
            // The writable description serves the readers just as well, if this fails.
            _replaced = self.replace_description(open, false);
        } else if let (true, Ok(direct)) = (writer, &mut open.route) {
            direct.stamp(self, open.fd.as_fd());
        }
    }

    /// Returns the old one.
    fn replace_description(
        self: &Arc<Self>,
        open: &mut Description,
        writable: bool,
    ) -> rustix::io::Result<Arc<OwnedFd>> {
        self.collect_errors(open);
        // Our own open would wait for our own lease.
        self.revoke(open, CONTENDED);
        let new = own_description(open.fd.as_fd(), writable)?;
        Ok(std::mem::replace(&mut open.fd, new))
    }

    /// Records any failed writeback, which a description opened later might never hear of.
    fn collect_errors(&self, open: &Description) {
        let _ = byway_os::page_cache::take_writeback_error(open.fd.as_fd())
            .inspect_err(|errno| self.shared.note_failure(*errno));
    }

    fn close(&self, locked: &mut Locked<'_>) {
        *self.summary.lock() = None;
        if let Phase::Open(open) = std::mem::replace(&mut *locked.phase, Phase::Closed) {
            if open.marked {
                let _ = self.services.gate.set_mark(open.fd.as_fd(), false);
            }
            if let Some(watch) = open.watch {
                self.files.monitor.unwatch(watch);
            }
        }
        self.close_cache();
        self.files.forget(self.inode);
    }

    /// Whether a change to it has stalled.
    pub fn is_stalled(&self) -> bool {
        self.changes.are_stalled()
    }

    pub fn status(&self, reader: &mut Reader) -> Option<FileStatus> {
        let extents = self.mapping.table(&reader.enter()).extents.clone();
        let (count, bytes) = (extents.count(), extents.memory_bytes());
        let summary = self.summary.lock();
        let Summary { fd, opens, route } = summary.as_ref()?;
        let path = std::fs::read_link(proc_path(fd.as_fd())).unwrap_or_default();
        let mut status = FileStatus::default();
        status.path = path.to_string_lossy().into();
        (status.route, status.opens) = (route.clone(), *opens);
        (status.extents, status.table_bytes) = (count as u64, bytes as u64);
        (status.device, status.inode) = (self.inode.device, self.inode.number);
        Some(status)
    }
}
