//! What is known of each descriptor, by number.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use byway_client::{ReadCache, WindowKey};
use byway_preload_setup::{RecordId, Route};

use crate::process;
use crate::usage::Usage;

/// Descriptors with higher numbers stay local.
const ENTRIES: usize = 1 << 16;
/// The position of a descriptor whose position is the kernel's.
pub const NO_POSITION: u64 = u64::MAX;

static TABLE: [FdEntry; ENTRIES] = [const { FdEntry::new() }; ENTRIES];
/// One more than the highest number that has been tracked.
static END: AtomicUsize = AtomicUsize::new(0);

/// Who serves a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// The kernel, and the library leaves its calls alone.
    Untracked,
    /// The kernel, for good, but the report counts its calls.
    Counted,
    /// The kernel so far. No other number or process shares its description.
    Watched,
    /// It is being attached or detached, under the process's lock.
    Moving,
    /// The daemon.
    Moved,
    /// It is Byway's own, and to the program it is not open.
    Internal,
}

/// One descriptor. What a moved one's calls read comes first, in one cache line.
#[repr(C, align(128))]
pub struct FdEntry {
    tracking: AtomicU8,
    /// The [`RecordId`] of its file in the report, and of the reason why it is local.
    record: AtomicU32,
    reason: AtomicU32,
    window: AtomicU64,
    pub position: AtomicU64,
    /// What `F_GETFL` said before the move.
    pub flags: AtomicI32,
    /// The bits that `O_DIRECT` wants clear in offsets, lengths and addresses.
    pub unaligned: AtomicU32,
    /// Calls on the watched descriptor that a move must wait for.
    pub callers: AtomicU32,
    pub cache: ReadCache,
    pub usage: Usage,
    device: AtomicU64,
    inode: AtomicU64,
}

/// A file's device and inode numbers.
pub type Identity = (u64, u64);

impl FdEntry {
    const fn new() -> Self {
        Self {
            tracking: AtomicU8::new(0),
            record: AtomicU32::new(0),
            reason: AtomicU32::new(0),
            window: AtomicU64::new(0),
            position: AtomicU64::new(0),
            flags: AtomicI32::new(0),
            unaligned: AtomicU32::new(0),
            callers: AtomicU32::new(0),
            device: AtomicU64::new(0),
            inode: AtomicU64::new(0),
            cache: ReadCache::new(),
            usage: Usage::new(),
        }
    }

    #[inline]
    pub fn tracking(&self) -> Tracking {
        match self.tracking.load(SeqCst) {
            0 => Tracking::Untracked,
            1 => Tracking::Counted,
            2 => Tracking::Watched,
            3 => Tracking::Moving,
            4 => Tracking::Moved,
            _ => Tracking::Internal,
        }
    }

    pub fn set_tracking(&self, tracking: Tracking) {
        self.tracking.store(tracking as u8, SeqCst);
    }

    /// Returns whether the tracking was `from`.
    #[inline]
    pub fn change(&self, from: Tracking, to: Tracking) -> bool {
        self.tracking.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok()
    }

    /// The tracking of a descriptor that is still open, and will never move.
    pub fn when_local(&self) -> Tracking {
        if self.record() == RecordId::default() { Tracking::Untracked } else { Tracking::Counted }
    }

    #[inline]
    pub fn window(&self) -> WindowKey {
        WindowKey(self.window.load(Relaxed))
    }

    pub fn set_window(&self, window: WindowKey) {
        self.window.store(window.0, Relaxed);
    }

    pub fn identity(&self) -> Option<Identity> {
        let inode = self.inode.load(Relaxed);
        (inode != 0).then(|| (self.device.load(Relaxed), inode))
    }

    pub fn set_identity(&self, (device, inode): Identity) {
        self.device.store(device, Relaxed);
        self.inode.store(inode, Relaxed);
    }

    #[inline]
    pub fn record(&self) -> RecordId {
        RecordId(self.record.load(Relaxed))
    }

    pub fn set_record(&self, record: RecordId) {
        self.record.store(record.0, Relaxed);
        self.reason.store(record.0, Relaxed);
    }

    /// Counts a read or a write for the report.
    #[inline(always)]
    pub fn count(&self, route: Route, bytes: usize) {
        if let Some(statistics) = process::statistics() {
            let record = if matches!(route, Route::Local) { &self.reason } else { &self.record };
            statistics.count(RecordId(record.load(Relaxed)), route, bytes);
        }
    }

    /// Tells the report why the descriptor's calls are local from now on, unless `reason` is empty.
    pub fn explain(&self, reason: &str) {
        if let Some(statistics) = process::statistics().filter(|_| !reason.is_empty()) {
            self.reason.store(statistics.reason(self.record(), reason).0, Relaxed);
        }
    }
}

/// The entry of a descriptor that is tracked.
#[inline(always)]
pub fn find(fd: RawFd) -> Option<&'static FdEntry> {
    TABLE.get(fd as usize).filter(|entry| entry.tracking.load(Acquire) != Tracking::Untracked as u8)
}

/// Gives a new descriptor a blank entry, unless its number is too high for one.
#[inline]
pub fn enter(fd: RawFd, tracking: Tracking) -> Option<&'static FdEntry> {
    let entry = TABLE.get(fd as usize)?;
    if END.load(Relaxed) <= fd as usize {
        END.fetch_max(fd as usize + 1, SeqCst);
    }
    entry.set_record(RecordId::default());
    entry.inode.store(0, Relaxed);
    entry.usage.reset();
    entry.set_tracking(tracking);
    Some(entry)
}

/// Every descriptor that is tracked, lowest first.
pub fn all() -> impl Iterator<Item = (RawFd, &'static FdEntry)> {
    (0..END.load(SeqCst) as RawFd).filter_map(|fd| Some((fd, find(fd)?)))
}
