//! A file that the shim has open on its clients' behalf.
//!
//! The shim keeps one description of it, since a second would stop the lease.

mod direct;
mod io;
mod route;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use byway_iommu_model::Mapping;
use byway_nvme::control::{FileStatus, Reason};
use byway_nvme::descriptor::{proc_path, reopen};
use byway_nvme::losses::Counter;
use byway_nvme_emu::FileState;
use parking_lot::{Mutex, RwLock};
use rustix::fs::{Advice, OFlags};

use self::direct::Direct;
pub use self::io::ClientFile;
use crate::files::Files;
use crate::served::Volume;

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
    pub mapping: Arc<Mapping>,
    pub shared: Arc<FileState>,
    pub lost_writes: Counter,
    files: Arc<Files>,
    /// Shared for reads and writes on the kernel route; exclusive for all else.
    state: RwLock<Life>,
    /// Held by whatever waits for writeback outside `state`. The kernel reports a writeback error
    /// once, so the next in turn must find it recorded.
    sync_turn: Mutex<()>,
    /// Failed tries for the direct route since the last reason to hope.
    failures: AtomicU32,
}

#[derive(Debug)]
enum Life {
    New,
    Open(Box<State>),
    Closed,
}

#[derive(Debug)]
struct State {
    fd: Arc<OwnedFd>,
    opens: u64,
    /// The description is writable only while a client's is: otherwise the file could not be
    /// executed, nor its volume be made read-only.
    writers: u64,
    marked: bool,
    watch: Option<i32>,
    /// The leased file, or why there is no lease.
    route: Result<Direct, Reason>,
}

impl Life {
    fn open(&self) -> Option<&State> {
        if let Self::Open(state) = self { Some(state) } else { None }
    }

    fn open_mut(&mut self) -> Option<&mut State> {
        if let Self::Open(state) = self { Some(state) } else { None }
    }
}

const CONTENDED: Reason = Reason::OpenElsewhere { process: None };

/// Setting atime can wait for the journal, which a poller's read must not.
const OWN_FLAGS: OFlags = OFlags::NOATIME;

fn own_description(fd: BorrowedFd<'_>, writable: bool) -> rustix::io::Result<Arc<OwnedFd>> {
    let fd = reopen(fd, OWN_FLAGS | if writable { OFlags::RDWR } else { OFlags::RDONLY })?;
    // Readahead would put pages in the cache that the device is serving by address.
    rustix::fs::fadvise(&fd, 0, None, Advice::Random)?;
    Ok(Arc::new(fd))
}

impl OwnedFile {
    pub fn new(files: &Arc<Files>, volume: &Arc<Volume>, inode: Inode) -> Option<Arc<Self>> {
        let lost_writes = files.losses.counter()?;
        Some(Arc::new(Self {
            inode,
            volume: Arc::clone(volume),
            mapping: Arc::new(Mapping::new(volume.id)),
            shared: Arc::new(FileState::reporting_to(lost_writes.word.clone())),
            lost_writes,
            files: Arc::clone(files),
            state: RwLock::new(Life::New),
            sync_turn: Mutex::default(),
            failures: AtomicU32::new(0),
        }))
    }

    /// Counts an open; see [`Files::join`]. Returns false if the file has closed for good.
    pub fn join(self: &Arc<Self>, path: BorrowedFd<'_>, writer: bool) -> std::io::Result<bool> {
        let mut life = self.state.write();
        match &mut *life {
            Life::Closed => return Ok(false),
            Life::New => {
                let fd = own_description(path, writer).inspect_err(|_| self.close(&mut life))?;
                let state = State {
                    fd,
                    opens: 1,
                    writers: writer.into(),
                    marked: false,
                    watch: None,
                    route: Err(CONTENDED),
                };
                *life = Life::Open(Box::new(state));
            }
            Life::Open(state) => {
                if writer && state.writers == 0 {
                    self.replace_description(state, true)?;
                }
                state.opens += 1;
                state.writers += u64::from(writer);
            }
        }
        Ok(true)
    }

    /// Ends an open, whose window is already closed.
    pub fn leave(self: &Arc<Self>, writer: bool) {
        let mut life = self.state.write();
        let Some(state) = life.open_mut() else { return };
        self.collect_errors(state);
        state.opens -= 1;
        state.writers -= u64::from(writer);
        if state.opens == 0 {
            self.release(state, CONTENDED);
            self.close(&mut life);
        } else if writer && state.writers == 0 {
            // The writable description serves the readers just as well, if this fails.
            let _ = self.replace_description(state, false);
        } else if let (true, Ok(direct)) = (writer, &mut state.route) {
            direct.stamp(self, state.fd.as_fd());
        }
    }

    fn replace_description(
        self: &Arc<Self>,
        state: &mut State,
        writable: bool,
    ) -> rustix::io::Result<()> {
        self.collect_errors(state);
        // Our own open would wait for our own lease.
        self.revoke(state, CONTENDED);
        state.fd = own_description(state.fd.as_fd(), writable)?;
        Ok(())
    }

    /// Records any failed writeback, which a description opened later might never hear of.
    fn collect_errors(&self, state: &State) {
        let _ = crate::page_cache::take_error(state.fd.as_fd())
            .inspect_err(|errno| self.shared.note_failure(*errno));
    }

    fn close(&self, life: &mut Life) {
        if let Life::Open(state) = std::mem::replace(life, Life::Closed) {
            if state.marked {
                let _ = self.files.gate.set_mark(state.fd.as_fd(), false);
            }
            state.watch.into_iter().for_each(|watch| self.files.keeper.unwatch(watch));
        }
        self.files.forget(self.inode);
    }

    /// Whether it has a second open, or anything keeps it off the direct route.
    pub fn is_shared(&self) -> bool {
        self.state.read().open().is_some_and(|state| state.opens > 1 || state.route.is_err())
    }

    pub fn status(&self) -> Option<FileStatus> {
        let life = self.state.read();
        let state = life.open()?;
        let extents =
            state.route.as_ref().map(|direct| direct.table.extents.clone()).unwrap_or_default();
        Some(FileStatus {
            path: std::fs::read_link(proc_path(state.fd.as_fd()))
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            route: state.route(),
            opens: state.opens,
            extents: extents.count() as u64,
            table_bytes: extents.memory_bytes() as u64,
            device: self.inode.device,
            inode: self.inode.number,
            traffic: Default::default(),
        })
    }
}
