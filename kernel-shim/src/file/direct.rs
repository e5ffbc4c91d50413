//! A leased file's table, and the rule that keeps it coherent with the page cache: a byte that is
//! served by address is never dirty there, and from the device's first write is not there at all.
//!
//! The shim's own writes either use `O_DIRECT` and then map what they wrote, or first withhold
//! their range from the device. A withheld range is relayed until it is restored: written back and
//! mapped. So a run of small appends costs no more than the kernel's own, and the rest of the file
//! stays direct.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_fmap::Extents;
use byway_iommu_model::Table;
use byway_nvme::control::{Cause, Reason, Step};
use byway_nvme_emu::Hold;
use rustix::fs::{Mode, fstat};
use rustix::io::Errno;

use super::OwnedFile;
use crate::page_cache;

/// Every byte that a file has or may get.
pub const WHOLE: Range<u64> = 0..u64::MAX;
/// A folio reaches no further than the next multiple of this.
const LARGEST_FOLIO: u64 = 2 << 20;
/// How long after its last change a withheld range is restored.
pub const RESTORE_AFTER: Duration = Duration::from_millis(100);
/// How many commands may miss the device before a dirty withheld range is restored for them.
const RESTORE_MISSES: u32 = 8;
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
    misses: u32,
    _hold: Hold,
}

impl Direct {
    /// Publishes the table of a file whose lease has just been taken.
    pub fn attach(file: &OwnedFile, fd: BorrowedFd<'_>) -> Result<Self, Reason> {
        let monitor = &file.files.monitor;
        monitor.report_changes(fd).map_err(|errno| Step::Mark.failed(errno))?;
        let mut direct = Self {
            table: Table { extents: Extents::default(), size: 0, withheld: WHOLE, writable: false },
            size: 0,
            // Asked under the lease and the mark, so that a later `chmod` or `chown` is reported.
            memory_align: file.volume.check_file(fd)? as usize,
            cache: Cache::Clean,
            stamped: None,
            changed_at: Instant::now(),
            misses: 0,
            _hold: file
                .files
                .device
                .hold(file.volume.id, fd)
                .map_err(|error| Step::Hold.failed(error))?,
        };
        // Whatever others did to the file may not be durable yet.
        file.shared.note_change();
        direct.map(file, fd, WHOLE)?;
        // A truncation that slipped in before the lease is a writer by now, or has ended.
        if !monitor.is_alone(fd) || fstat(fd).map(|status| status.st_size as u64) != Ok(direct.size)
        {
            return Err(super::CONTENDED);
        }
        direct.table.withheld = 0..0;
        direct.publish(file);
        Ok(direct)
    }

    /// Takes the table back, and leaves the file as if the kernel had done all its writes.
    pub fn withdraw(mut self, file: &OwnedFile, fd: BorrowedFd<'_>) {
        file.mapping.publish(Table::withdrawn());
        self.drop_stale(fd, WHOLE);
        self.stamp(file, fd);
    }

    /// Whether [`withdraw`](Self::withdraw) waits for neither a disk nor the journal.
    pub fn withdraws_at_once(&self, file: &OwnedFile) -> bool {
        self.cache != Cache::Dropped && file.volume.is_in_memory()
    }

    fn publish(&self, file: &OwnedFile) {
        file.mapping.publish(self.table.clone());
    }

    /// Drops pages that a descriptor which does not stop the lease has read into the cache, from
    /// the part of `range` that the device has been serving.
    fn drop_stale(&self, fd: BorrowedFd<'_>, range: Range<u64>) {
        if self.cache == Cache::Dropped {
            for part in self.served(range) {
                // A page that is still there at the timeout was read after the device's last write.
                let _ = page_cache::evict(fd, &part, EVICT_TIMEOUT);
            }
        }
    }

    /// The parts of `range` that are not withheld.
    fn served(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let Range { start, end } = self.table.withheld;
        let parts = if start < end {
            [range.start..start.min(range.end), end.max(range.start)..range.end]
        } else {
            [range, 0..0]
        };
        parts.into_iter().filter(|part| !part.is_empty())
    }

    pub fn withholds_nothing(&self) -> bool {
        self.table.withheld.is_empty()
    }

    /// How long to leave the withheld range alone, if it is still changing.
    pub fn time_to_restore(&self) -> Option<Duration> {
        RESTORE_AFTER.checked_sub(self.changed_at.elapsed()).filter(|_| !self.withholds_nothing())
    }

    /// Counts a command that the device could serve if nothing were withheld. Returns whether to
    /// restore for it.
    pub fn miss(&mut self, file: &OwnedFile) -> bool {
        self.misses += 1;
        self.misses >= RESTORE_MISSES || !file.shared.has_unsynced_changes()
    }

    /// Takes from the device whatever the kernel may cache, move or free while it works on `range`.
    pub fn withhold(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>, range: &Range<u64>) {
        // A cached folio may start before the range, and XFS may move all its blocks at writeback.
        let moves_folios = file.volume.reflink && self.cache != Cache::Dropped;
        let unit = if moves_folios { LARGEST_FOLIO } else { file.volume.unit };
        // Going past the end of a file zeroes the rest of its last block, in the cache.
        let start = range.start.min(self.size) / unit * unit;
        let end = range
            .end
            .checked_next_multiple_of(LARGEST_FOLIO)
            .filter(|end| *end < self.size)
            .unwrap_or(u64::MAX);
        let old = &self.table.withheld;
        let withheld =
            if old.is_empty() { start..end } else { start.min(old.start)..end.max(old.end) };
        if withheld != *old {
            let table = Table { withheld: withheld.clone(), ..self.table.clone() };
            file.mapping.publish(table.clone());
            self.drop_stale(fd, withheld);
            self.table = table;
        }
    }

    /// Records a change made through the file system, which has set mtime itself.
    pub fn note_change(&mut self) {
        (self.changed_at, self.stamped) = (Instant::now(), None);
    }

    /// Gives the withheld range back to the device.
    pub fn restore(&mut self, file: &OwnedFile, fd: BorrowedFd<'_>) -> Result<(), Reason> {
        self.map(file, fd, self.table.withheld.clone())?;
        (self.table.withheld, self.misses) = (0..0, 0);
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
        self.map(file, fd, range)?;
        self.publish(file);
        Ok(())
    }

    /// Writes `range` back, and reads its extents into the unpublished table.
    fn map(
        &mut self,
        file: &OwnedFile,
        fd: BorrowedFd<'_>,
        range: Range<u64>,
    ) -> Result<(), Reason> {
        let failed = |errno: Errno| Step::WriteBack.failed(errno);
        page_cache::write_back(fd, &range)
            .inspect_err(|errno| file.shared.note_failure(*errno))
            .map_err(failed)?;
        if self.cache == Cache::Dropped
            && !page_cache::evict(fd, &range, Duration::ZERO).map_err(failed)?
        {
            return Err(Reason::Cached);
        }
        self.size = fstat(fd).map_err(failed)?.st_size as u64;
        let inside = range.start..range.end.min(self.size.next_multiple_of(file.volume.unit));
        let extents = byway_fmap::read_extents(fd, inside)?;
        if !extents.iter().all(|extent| file.volume.reaches(extent.address + extent.len)) {
            return Err(Cause::VolumeGrown.into());
        }
        (self.table.extents, self.table.size) =
            (self.table.extents.replace(range, &extents), self.size);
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
            for part in self.served(WHOLE) {
                if !page_cache::evict(fd, &part, Duration::ZERO)? {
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
            self.publish(file);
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
