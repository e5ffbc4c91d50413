//! What the device and the shim both know of a file, besides its table.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use byway_cache::FileCache;
use byway_nvme::memory::Span;
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

/// How far a file's mtime may lag behind the writes that a sync covers. The kernel's own file
/// times are as coarse as its tick.
const STAMP_SLACK_NS: u64 = 10_000_000;

/// The facts about a file that the device and the shim share.
#[derive(Debug, Default)]
pub struct FileState {
    /// Its read cache, once a reader has asked. A command that is under way may not have seen it.
    pub cache: OnceLock<Arc<FileCache>>,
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

    /// How many failures have been noted.
    pub(crate) fn failures(&self) -> u64 {
        self.failures.load(SeqCst)
    }

    /// Fails with the last failure's `errno` if there have been more than `failures`.
    pub(crate) fn check_since(&self, failures: u64) -> Result<(), Errno> {
        if self.failures() == failures {
            Ok(())
        } else {
            Err(Errno::from_raw_os_error(self.last_errno.load(SeqCst)))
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
