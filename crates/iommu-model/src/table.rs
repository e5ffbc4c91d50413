//! One file's translation, shared by every client that has the file open.

use std::ops::Range;

use byway_fmap::{Extents, Ranges};

use crate::DeviceId;
use crate::epoch::{self, Guard, Seen, Slot};
use crate::sync::Arc;

/// Where a file's bytes are, at one moment.
#[derive(Clone, Debug)]
pub struct Table {
    /// The written blocks.
    pub extents: Extents,
    /// The file's size, as far as it is not withheld.
    pub size: u64,
    /// Bytes that only the kernel may serve. If they reach `u64::MAX`, the size is withheld too.
    pub withheld: Ranges,
    /// Whether written blocks may be overwritten by address.
    pub writable: bool,
}

/// Consecutive bytes of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockRange {
    /// Where they are on the device, or `None` if they read as zeros.
    pub address: Option<u64>,
    /// How many there are.
    pub len: usize,
}

impl Table {
    /// The table of a file that is wholly relayed.
    pub fn withdrawn() -> Self {
        let withheld = (0..u64::MAX).into();
        Self { extents: Extents::default(), size: 0, withheld, writable: false }
    }

    /// Whether any of `range` is withheld.
    #[inline]
    pub fn withholds(&self, range: &Range<u64>) -> bool {
        self.withheld.overlaps(range)
    }

    /// Whether the device may serve `range` at all, wherever its blocks are.
    #[inline]
    fn admits(&self, range: &Range<u64>, write: bool) -> bool {
        !self.withholds(range) && (!write || (self.writable && range.end <= self.size))
    }

    /// The address of `range`, if [`translate`](Self::translate) would give all of it in one piece.
    #[inline(always)]
    pub fn contiguous(&self, range: Range<u64>, write: bool) -> Option<u64> {
        let run = self.extents.at(range.start);
        let whole = range.end <= self.size && range.end - range.start <= run.len;
        run.address.filter(|_| whole && self.admits(&range, write) && !(write && run.shared))
    }

    /// Visits the block ranges that a read or write of `range` touches, in order, and returns how
    /// many bytes they hold: fewer than asked at the end of the file. Returns `None` if the kernel
    /// must serve the transfer, in which case the ranges visited mean nothing.
    #[inline]
    pub fn translate(
        &self,
        range: Range<u64>,
        write: bool,
        mut visit: impl FnMut(BlockRange),
    ) -> Option<usize> {
        if !self.admits(&range, write) {
            return None;
        }
        let (mut offset, end) = (range.start, range.end.min(self.size));
        while offset < end {
            let run = self.extents.at(offset);
            if write && (run.address.is_none() || run.shared) {
                return None;
            }
            let len = run.len.min(end - offset);
            visit(BlockRange { address: run.address, len: len as usize });
            offset += len;
        }
        Some((offset - range.start) as usize)
    }
}

/// The place where a file's current [`Table`] is published.
#[derive(Debug)]
pub struct Mapping {
    device: DeviceId,
    table: Slot<Table>,
}

impl Mapping {
    /// A file on `device`, relayed at first.
    pub fn new(device: DeviceId) -> Self {
        let mapping = Self { device, table: Slot::default() };
        mapping.table.replace(Some(Arc::new(Table::withdrawn())));
        mapping
    }

    /// The device that the table's addresses are on.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The current table.
    #[inline]
    pub fn table<'g>(&'g self, guard: &'g Guard<'_>) -> Seen<'g, Table> {
        self.table.load(guard).expect("a mapping always has a table")
    }

    /// Replaces the table, and returns when no command is using the old one. Callers take turns,
    /// or one could return while the other still waits for an older table.
    pub fn publish(&self, table: Table) {
        drop(self.replace(table));
    }

    /// Replaces the table, and leaves the wait for the commands that have pinned the old one to the
    /// caller. It may put that off until it takes away a block that the old table reaches.
    #[must_use]
    pub fn replace(&self, table: Table) -> Retired {
        Retired(self.table.replace(Some(Arc::new(table))).expect("a mapping always has a table"))
    }
}

/// A table that no new command can see. Dropping it waits for those that have pinned it.
#[derive(Debug)]
pub struct Retired(Arc<Table>);

impl Retired {
    /// Whether dropping it may wait.
    pub fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        epoch::wait_for_pins(&self.0);
    }
}
