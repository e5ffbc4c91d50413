//! What the device knows of a file besides its table, and how it reaches the file system.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use byway_iommu_model::Access;
use byway_nvme::memory::{Span, View};
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::process::Writer;
use crate::{Meter, Process};

/// How far a file's mtime may lag behind the writes that a sync covers. The kernel's own file
/// times are as coarse as its tick.
const STAMP_SLACK_NS: u64 = 10_000_000;

/// Something that only the file system can do.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are those of the system calls")]
pub enum FileOp<'a> {
    /// `pread`.
    Read { offset: u64, buffer: View<'a> },
    /// `pwrite`.
    Write { offset: u64, data: View<'a> },
    /// A write at the end of the file.
    Append { data: View<'a> },
    /// `fsync`, or else `fdatasync`.
    Sync { all: bool },
    /// `ftruncate`.
    Resize { size: u64 },
    /// `fallocate`.
    Allocate { mode: u32, offset: u64, len: u64 },
    /// Grows the file to `size` with written zeros.
    PreallocateWritten { size: u64 },
    /// Brings mtime up to date with direct writes. With `recheck`, the file's mode or times are
    /// about to change, and the next write must be checked and dated afresh.
    Stamp { recheck: bool },
}

/// How the shim dealt with a [`FileOp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    /// It is done, and moved this many bytes.
    Done(usize),
    /// An append of `len` bytes is done, and ended at offset `end`.
    #[allow(missing_docs, reason = "described above")]
    Appended { len: usize, end: u64 },
    /// Nothing was done, because the device can now do it: translate the command again.
    Direct,
}

/// One client's open of a file, as the shim offers it to the device.
pub trait KernelFile: Send + Sync + std::fmt::Debug {
    /// Runs an operation whose access the IOMMU has checked. Called off the poller; may block.
    fn execute(&self, op: FileOp<'_>) -> Result<Served, Errno>;

    /// Fills all of `buffer` from the page cache if the file is on the kernel route and that needs no
    /// waiting. Returns whether it has. Called on the poller.
    fn read_cached(&self, _offset: u64, _buffer: View<'_>) -> bool {
        false
    }

    /// Whether the file system is known to be running, so that its own sync would not fail at once.
    /// Called on the poller, for each sync that the device could serve.
    fn is_running(&self) -> bool {
        true
    }

    /// The processes whose exit ends the right to change the file.
    fn processes(&self) -> &[Arc<Process>] {
        &[]
    }
}

/// The facts about a file that the device and the shim share.
#[derive(Debug, Default)]
pub struct FileState {
    written: AtomicBool,
    /// Writable windows that are still open, of processes that have exited.
    dead_writers: AtomicU32,
    dead_writer_left: (Mutex<()>, Condvar),
    stamped_at_ns: AtomicU64,
    changes: AtomicU64,
    synced_changes: AtomicU64,
    failures: AtomicU64,
    last_errno: AtomicI32,
    /// Where clients can count the failures too.
    losses: Option<Span>,
    /// The sectors under block writes in flight, and whether each write rewrites part of one.
    writes: Mutex<Vec<(Range<u64>, bool)>>,
}

impl FileState {
    /// The state of a file whose failures are also added to a word of `losses`.
    pub fn reporting_to(losses: Span) -> Self {
        Self { losses: Some(losses), ..Self::default() }
    }

    #[inline]
    pub(crate) fn has_dead_writers(&self) -> bool {
        self.dead_writers.load(SeqCst) != 0
    }

    pub(crate) fn add_dead_writer(&self) {
        self.dead_writers.fetch_add(1, SeqCst);
    }

    pub(crate) fn remove_dead_writer(&self) {
        let _lock = self.dead_writer_left.0.lock();
        self.dead_writers.fetch_sub(1, SeqCst);
        self.dead_writer_left.1.notify_all();
    }

    /// Waits until there are none, or for `timeout`.
    pub(crate) fn await_dead_writers(&self, timeout: Duration) {
        let (lock, left) = &self.dead_writer_left;
        left.wait_while_for(&mut lock.lock(), |()| self.has_dead_writers(), timeout);
    }

    #[inline]
    pub(crate) fn note_direct_write(&self) {
        if !self.written.load(Relaxed) {
            self.written.store(true, Relaxed);
        }
    }

    /// Whether there have been direct writes since the last call. The caller then sets mtime, and
    /// calls [`note_stamp`](Self::note_stamp).
    pub fn take_written(&self) -> bool {
        self.written.swap(false, SeqCst)
    }

    /// Records that mtime has just been set.
    pub fn note_stamp(&self) {
        self.stamped_at_ns.store(now_ns(), SeqCst);
    }

    /// Whether a sync must set mtime first.
    pub(crate) fn stamp_is_due(&self) -> bool {
        self.written.load(SeqCst) && now_ns() >= self.stamped_at_ns.load(SeqCst) + STAMP_SLACK_NS
    }

    /// Records a change that only the file system can make durable. Call it after the change, and
    /// before anything is acknowledged or published.
    pub fn note_change(&self) {
        self.changes.fetch_add(1, SeqCst);
    }

    /// Whether flushing the medium would not be enough to sync the file.
    pub fn has_unsynced_changes(&self) -> bool {
        self.synced_changes.load(SeqCst) < self.changes.load(SeqCst)
    }

    /// Runs `sync`, which covers every change noted so far, and records how it went.
    pub fn sync_changes(&self, sync: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
        let covered = self.changes.load(SeqCst);
        sync().inspect_err(|errno| self.note_failure(*errno))?;
        self.synced_changes.fetch_max(covered, SeqCst);
        Ok(())
    }

    /// Records that written data may be lost. Every sync of every present open fails from now on.
    pub fn note_failure(&self, errno: Errno) {
        self.last_errno.store(errno.raw_os_error(), SeqCst);
        self.failures.fetch_add(1, SeqCst);
        if let Some(losses) = &self.losses {
            losses.view().word(0).fetch_add(1, SeqCst);
        }
    }

    /// Registers a block write, unless it overlaps one in flight and either of them reads sectors
    /// in order to rewrite part of them.
    pub(crate) fn try_start_write(&self, sectors: &Range<u64>, partial: bool) -> bool {
        let mut writes = self.writes.lock();
        let clashes = |(other, other_partial): &(Range<u64>, bool)| {
            (partial || *other_partial) && other.start < sectors.end && sectors.start < other.end
        };
        let free = !writes.iter().any(clashes);
        if free {
            writes.push((sectors.clone(), partial));
        }
        free
    }

    pub(crate) fn end_write(&self, sectors: &Range<u64>) {
        let mut writes = self.writes.lock();
        if let Some(at) = writes.iter().position(|(other, _)| other == sectors) {
            writes.swap_remove(at);
        }
    }
}

fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// What a window holds for the device.
#[derive(Debug)]
pub struct Open {
    pub state: Arc<FileState>,
    pub kernel: Box<dyn KernelFile>,
    pub meter: Meter,
    failures_at_open: u64,
    writers: Vec<Writer>,
}

/// A window onto an open file.
pub type Window = byway_iommu_model::Window<Open>;

impl Open {
    pub fn new(
        state: Arc<FileState>,
        kernel: Box<dyn KernelFile>,
        access: Access,
        meter: Meter,
    ) -> Self {
        let writers = kernel.processes().iter().filter(|_| access.allows(Access::APPEND));
        let writers = writers.map(|process| process.writes(&state)).collect();
        Self { failures_at_open: state.failures.load(SeqCst), state, kernel, meter, writers }
    }

    /// Whether this window is one of the file's dead writers.
    pub fn is_dead_writer(&self) -> bool {
        self.writers.iter().any(|writer| writer.process.is_known_dead())
    }

    /// Fails if a write or a sync of the file has failed since this open.
    pub fn check_durable(&self) -> Result<(), Errno> {
        if self.state.failures.load(SeqCst) == self.failures_at_open {
            Ok(())
        } else {
            Err(Errno::from_raw_os_error(self.state.last_errno.load(SeqCst)))
        }
    }
}
