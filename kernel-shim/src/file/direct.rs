//! A leased file's table, and the rule that keeps it coherent with the page cache: a byte that is
//! served by address is never dirty there, and from the device's first write is not there at all.
//!
//! The shim's own writes either use `O_DIRECT` and then map what they wrote, or first withhold
//! their range from the device. A withheld range is relayed until it is restored: written back and
//! mapped. So a run of small writes costs one writeback, and the rest of the file stays direct.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_fmap::Ranges;
use byway_iommu_model::{Retired, Table};
use byway_nvme::control::{Cause, Reason, Step};
use byway_nvme_emu::Hold;
use rustix::fs::{Mode, fstat};
use rustix::io::Errno;

use super::{CONTENDED, OwnedFile};
use crate::page_cache;
use crate::sys::lease;

/// Every byte that a file has or may get.
pub const WHOLE: Range<u64> = 0..u64::MAX;
/// A folio reaches no further than the next multiple of this.
const LARGEST_FOLIO: u64 = 2 << 20;
/// How long after the last change the withheld ranges are restored.
pub const RESTORE_AFTER: Duration = Duration::from_millis(100);
/// Restoring a dirty range costs about as much as relaying this many commands.
const RESTORE_MISSES: usize = 8;
/// How long to wait for someone's readahead to land, so that its stale pages can be dropped.
const EVICT_TIMEOUT: Duration = Duration::from_secs(2);

/// What the page cache holds of the bytes that are not withheld.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cache {
    /// Clean pages that match their blocks, since the device has not written.
    Clean,
    /// The same, but a pipe or readahead kept some from being dropped. Writes are buffered until
    /// their range is restored.
    InUse,
    /// Nothing, so the device may write. Only a descriptor of access mode 3 can read pages in.
    Dropped,
}

/// The state of a file on the direct route.
#[derive(Debug)]
pub struct Direct {
    /// As last published.
    pub table: Table,
    /// The file's size, withheld part included.
    pub size: u64,
    /// The alignment that `O_DIRECT` needs of memory.
    pub memory_align: usize,
    cache: Cache,
    /// The mtime that we last set, unless the file system has set another since.
    stamped: Option<(i64, u64)>,
    changed_at: Instant,
    misses: usize,
    /// Earlier tables that commands may still be using.
    retired: Vec<Retired>,
    _hold: Hold,
}

impl Direct {
    /// Publishes the table of a file whose lease has just been taken.
    pub fn attach(file: &OwnedFile, fd: BorrowedFd<'_>) -> Result<Self, Reason> {
        let monitor = &file.files.monitor;
        monitor.report_changes(fd).map_err(|errno| Step::Mark.failed(errno))?;
        let mut direct = Self {
            table: Table::withdrawn(),
            size: 0,
            // Asked under the lease and the mark, so that a later `chmod` or `chown` is reported.
            memory_align: file.volume.check_file(fd)? as usize,
            cache: Cache::Clean,
            stamped: None,
            changed_at: Instant::now(),
            misses: 0,
            retired: Vec::new(),
            _hold: file
                .files
                .device
                .hold(file.volume.id, fd)
                .map_err(|error| Step::Hold.failed(error))?,
        };
        // Whatever others did to the file may not be durable yet.
        file.shared.note_change();
        direct.map(file, fd, &WHOLE.into())?;
        // A truncation that slipped in before the lease is a writer by now, or has ended.
        if !monitor.is_alone(fd) || fstat(fd).map(|status| status.st_size as u64) != Ok(direct.size)
        {
            return Err(CONTENDED);
        }
        direct.table.withheld = Ranges::NONE;
        file.revalidate_cache(fd, &direct.table);
        direct.publish(file);
        Ok(direct)
    }

    /// Takes the table back, and leaves the file as if the kernel had done all its writes.
    pub fn withdraw(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) {
        if let Some(cache) = file.cache() {
            cache.withdraw();
        }
        file.mapping.publish(Table::withdrawn());
        self.await_commands();
        self.drop_stale(fd, self.table.withheld.gaps(WHOLE));
        self.stamp(file, fd);
    }

    /// Whether [`withdraw`](Self::withdraw) waits for neither a disk nor the journal.
    pub fn withdraws_at_once(&self, file: &OwnedFile) -> bool {
        self.cache != Cache::Dropped && file.volume.is_in_memory()
    }

    /// New commands see the table from now on; those in flight may still use an earlier one.
    fn publish(&mut self, file: &OwnedFile) {
        self.retired.push(file.mapping.replace(self.table.clone()));
        self.retired.retain(Retired::is_pinned);
        if let Some(cache) = file.cache() {
            let size = self.table.size;
            cache.set_size(size, !self.table.withholds(&(size..u64::MAX)));
        }
    }

    /// Publishes the table again, and waits for the commands that began before.
    pub fn republish(&mut self, file: &OwnedFile) {
        self.publish(file);
        self.await_commands();
    }

    /// Waits for the commands that are using an earlier table.
    fn await_commands(&mut self) {
        self.retired.clear();
    }

    /// Drops pages that a descriptor which does not stop the lease has read into the cache, from
    /// ranges that the device has been serving.
    fn drop_stale(&self, fd: BorrowedFd<'_>, ranges: impl Iterator<Item = Range<u64>>) {
        for range in ranges.filter(|_| self.cache == Cache::Dropped) {
            // A page that is still there at the timeout was read after the device's last write.
            let _ = page_cache::evict(fd, &range, EVICT_TIMEOUT);
        }
    }

    pub fn withholds_nothing(&self) -> bool {
        self.table.withheld.is_empty()
    }

    /// How long to leave the withheld ranges alone, if they are still changing.
    pub fn time_to_restore(&self) -> Option<Duration> {
        RESTORE_AFTER.checked_sub(self.changed_at.elapsed()).filter(|_| !self.withholds_nothing())
    }

    /// Counts a command that the device could serve if nothing were withheld. Returns whether to
    /// restore for it.
    pub fn miss(&mut self, file: &OwnedFile) -> bool {
        self.misses += 1;
        self.misses >= RESTORE_MISSES * self.table.withheld.count()
            || !file.shared.has_unsynced_changes()
    }

    /// Takes from the device whatever the kernel may cache, move or free while it works on `range`.
    pub fn withhold(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>, range: &Range<u64>) {
        let range = self.reach(file, fd, range);
        if self.table.withheld.covers(&range) {
            return;
        }
        let old = self.table.withheld.clone();
        self.table.withheld = old.with(range.clone());
        self.publish(file);
        if let Some(cache) = file.cache() {
            cache.invalidate(&range);
        }
        // A command in flight touches no block for a hole, and can have left no page of one stale.
        if !old.gaps(range.clone()).all(|gap| self.table.extents.is_hole(&gap)) {
            self.await_commands();
            self.drop_stale(fd, old.gaps(range));
        }
    }

    /// `range`, and the rest of the folios that the kernel may use for it.
    fn reach(&self, file: &OwnedFile, fd: BorrowedFd<'_>, range: &Range<u64>) -> Range<u64> {
        // Going past the end of a file zeroes the rest of its last block, in the cache.
        let (start, unit) = (range.start.min(self.size), file.volume.unit);
        // A folio that is cached already may be of any size, and XFS may move all its blocks.
        let moves_folio = |offset: u64| {
            file.volume.reflink
                && self.cache != Cache::Dropped
                && page_cache::holds(fd, &(offset..offset + 1))
        };
        let (before, after) = if moves_folio(start) || moves_folio(range.end.saturating_sub(1)) {
            (LARGEST_FOLIO, LARGEST_FOLIO)
        } else {
            // A new one starts where it is needed, and is no larger than the call (`fgf_set_order`).
            (unit, (range.end - range.start).clamp(unit, LARGEST_FOLIO).next_power_of_two())
        };
        let end = range.end.checked_next_multiple_of(after).filter(|end| *end < self.size);
        start / before * before..end.unwrap_or(u64::MAX)
    }

    /// Records a change made through the file system, which has set mtime itself.
    pub fn note_change(&mut self) {
        (self.changed_at, self.stamped) = (Instant::now(), None);
    }

    /// Gives the withheld ranges back to the device.
    pub fn restore(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) -> Result<(), Reason> {
        self.map(file, fd, &self.table.withheld.clone())?;
        (self.table.withheld, self.misses) = (Ranges::NONE, 0);
        if self.cache == Cache::InUse {
            self.cache = Cache::Clean;
        }
        self.publish(file);
        Ok(())
    }

    /// Publishes the blocks that an `O_DIRECT` write has just filled.
    pub fn publish_written(
        &mut self,
        file: &OwnedFile,
        fd: BorrowedFd<'_>,
        range: Range<u64>,
    ) -> Result<(), Reason> {
        self.map(file, fd, &range.into())?;
        self.publish(file);
        Ok(())
    }

    /// Writes `ranges` back, and reads their extents into the unpublished table. It gives up as soon
    /// as an outsider waits for the lease.
    fn map(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>, ranges: &Ranges) -> Result<(), Reason> {
        let failed = |errno: Errno| Step::WriteBack.failed(errno);
        // No page between the ranges is dirty, so these calls cost nothing for the gaps.
        let Some(hull) = ranges.hull() else { return Ok(()) };
        page_cache::write_back(fd, &hull)
            .inspect_err(|errno| file.shared.note_failure(*errno))
            .map_err(failed)?;
        if self.cache == Cache::Dropped
            && !page_cache::evict(fd, &hull, Duration::ZERO).map_err(failed)?
        {
            return Err(Reason::Cached);
        }
        self.size = fstat(fd).map_err(failed)?.st_size as u64;
        for range in ranges.iter() {
            let inside = range.start..range.end.min(self.size.next_multiple_of(file.volume.unit));
            let extents = byway_fmap::read_extents_while(fd, inside, || lease::is_intact(fd))?;
            let extents = extents.ok_or(CONTENDED)?;
            if !extents.iter().all(|extent| file.volume.reaches(extent.address + extent.len)) {
                return Err(Cause::VolumeGrown.into());
            }
            self.table.extents = self.table.extents.replace(range, &extents);
        }
        self.table.size = self.size;
        Ok(())
    }

    /// Whether [`allow_writes`](Self::allow_writes) is all that keeps the device from writing `range`.
    pub fn awaits_permission(&self, range: Range<u64>) -> bool {
        let writable = || Table { writable: true, ..self.table.clone() };
        !self.table.writable
            && !self.has_pages_in_use()
            && writable().translate(range, true, |_| {}).is_some()
    }

    pub fn has_pages_in_use(&self) -> bool {
        self.cache == Cache::InUse
    }

    pub fn has_dropped_cache(&self) -> bool {
        self.cache == Cache::Dropped
    }

    /// Lets the device write, unless the file is privileged or some of its pages cannot be dropped.
    /// The caller has just set mtime.
    pub fn allow_writes(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        if is_privileged(fd)? {
            return Ok(());
        }
        if self.cache != Cache::Dropped {
            for gap in self.table.withheld.clone().gaps(WHOLE) {
                if !page_cache::evict(fd, &gap, Duration::ZERO)? {
                    self.cache = Cache::InUse;
                    return Ok(());
                }
            }
        }
        self.note_stamp(file, fd);
        (self.table.writable, self.cache) = (true, Cache::Dropped);
        self.publish(file);
        Ok(())
    }

    /// Sends the next write to the shim, to be checked and dated afresh.
    pub fn forbid_writes(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) {
        if std::mem::take(&mut self.table.writable) {
            self.republish(file);
            self.stamp(file, fd);
        }
    }

    /// Sets mtime if the device has written, unless someone has since set it to a time of their own.
    pub fn stamp(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) {
        if file.shared.take_written() && self.stamped.is_none_or(|stamped| mtime(fd) == Ok(stamped))
        {
            if file.services.gate.set_mtime(fd).is_ok() {
                self.note_stamp(file, fd);
            } else {
                // The volume has stalled or stopped, so the next sync must be the file system's.
                self.stamped = None;
                file.shared.note_change();
            }
        }
    }

    fn note_stamp(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) {
        file.shared.note_stamp();
        self.stamped = mtime(fd).ok();
    }
}

/// Whether a write may make the kernel strip a setuid bit or capabilities from the file.
pub fn is_privileged(fd: BorrowedFd<'_>) -> Result<bool, Errno> {
    Ok(Mode::from_raw_mode(fstat(fd)?.st_mode).intersects(Mode::SUID | Mode::SGID)
        || rustix::fs::fgetxattr(fd, "security.capability", &mut [0u8; 0][..]).is_ok())
}

fn mtime(fd: BorrowedFd<'_>) -> Result<(i64, u64), Errno> {
    fstat(fd).map(|status| (status.st_mtime, status.st_mtime_nsec))
}
