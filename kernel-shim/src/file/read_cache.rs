//! A file's read cache: making it, filling it, and what it may keep while there is no lease.
//!
//! [`Direct`](super::direct::Direct) keeps it in step with the table: a byte that is not served by
//! address is not in the cache either.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use byway_cache::{Cache, FileCache, Fill, Setup};
use byway_fmap::Extents;
use byway_iommu_model::Table;
use byway_nvme::memory::View;
use rustix::fs::fstat;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::direct::{Direct, WHOLE};
use super::{Description, OwnedFile};
use crate::page_cache;

/// What shows that a file has not changed between two leases. Every other opener has closed it by
/// the second, so whatever they changed has set its ctime.
#[derive(Debug)]
pub struct Fingerprint {
    ctime: Duration,
    /// Moving extents between files sets no time.
    extents: Extents,
}

impl Fingerprint {
    /// `None` if the file has changed so lately that another change could get the same time.
    fn new(fd: BorrowedFd<'_>, table: &Table) -> Option<Self> {
        let (now, status) = (clock_gettime(ClockId::RealtimeCoarse), fstat(fd).ok()?);
        let ctime = Duration::new(status.st_ctime.try_into().ok()?, status.st_ctime_nsec as u32);
        // ext4's small inodes have only seconds.
        let now = Duration::try_from(now).ok()?;
        let now = if ctime.subsec_nanos() == 0 { Duration::from_secs(now.as_secs()) } else { now };
        (ctime < now).then(|| Self { ctime, extents: table.extents.clone() })
    }

    fn matches(&self, other: &Self) -> bool {
        let mut starts = std::iter::successors(Some(0_u64), |at| {
            at.checked_add(self.extents.at(*at).len).filter(|next| *next < u64::MAX)
        });
        self.ctime == other.ctime && starts.all(|at| self.extents.at(at) == other.extents.at(at))
    }
}

impl OwnedFile {
    /// Its read cache, if a reader has asked for one.
    pub(super) fn cache(&self) -> Option<&Arc<FileCache>> {
        self.shared.cache.get()
    }

    /// Its read cache, which is charged to `tenant` if it is new.
    pub fn open_cache(
        self: &Arc<Self>,
        cache: &Arc<Cache>,
        tenant: (String, u16),
    ) -> io::Result<Arc<FileCache>> {
        let open = &mut *self.lock().ok_or(Errno::BADF)?;
        if let Some(cache) = self.cache() {
            return Ok(Arc::clone(cache));
        }
        let file = Arc::downgrade(self);
        let schedule = Box::new(move || {
            if let Some(file) = file.upgrade() {
                let pool = Arc::clone(&file.services.pool);
                pool.spawn(move || file.files.device.with_poller_priority(|| file.run_fills()));
            }
        });
        let (size, is_in_memory) = (fstat(&open.fd)?.st_size as u64, self.volume.is_in_memory());
        let new = FileCache::new(cache, Setup { size, is_in_memory, tenant, schedule })?;
        self.shared.cache.get_or_init(|| Arc::clone(&new));
        if let Ok(direct) = &mut open.route {
            self.revalidate_cache(open.fd.as_fd(), &direct.table);
            direct.republish(self);
        }
        Ok(new)
    }

    /// Empties the withdrawn cache of a leased file, unless the file is as it was when this last ran.
    pub(super) fn revalidate_cache(&self, fd: BorrowedFd<'_>, table: &Table) {
        let Some(cache) = self.cache() else { return };
        let (mut last, now) = (self.fingerprint.lock(), Fingerprint::new(fd, table));
        if !last.as_ref().zip(now.as_ref()).is_some_and(|(last, now)| last.matches(now)) {
            cache.invalidate(&WHOLE);
        }
        *last = now;
    }

    /// Frees the cache of a file that has closed.
    pub(super) fn close_cache(&self) {
        if let Some(cache) = self.cache().cloned() {
            self.services.pool.spawn(move || cache.close());
        }
    }

    fn run_fills(&self) {
        let Some(cache) = self.cache() else { return };
        let is_in_page_cache = |fill: &Fill| {
            let phase = self.phase.read();
            phase.open().is_some_and(|open| page_cache::holds(open.fd.as_fd(), &fill.bytes))
        };
        while let Some(fill) = cache.next_fill() {
            if (!fill.needs_page_cache || is_in_page_cache(&fill)) && cache.allocate(&fill) {
                self.fill(cache, &fill);
            }
        }
    }

    /// It gives way to a change through the file system, and none can start meanwhile.
    fn fill(&self, cache: &FileCache, Fill { bytes, .. }: &Fill) {
        let Some(_exclusive) = self.changes.try_exclusive() else { return };
        let phase = self.phase.read();
        let Some(open @ Description { route: Ok(direct), .. }) = phase.open() else { return };
        // No page may enter the page cache, and only the exclusive lock can set `O_DIRECT`.
        if self.volume.is_in_memory()
            || (!direct.has_dropped_cache() && page_cache::holds(open.fd.as_fd(), bytes))
        {
            return self.read_into(cache, open, bytes);
        }
        drop(phase);
        if let Some(mut open) = self.lock()
            && open.set_o_direct().is_ok()
        {
            self.read_into(cache, &open, bytes);
            open.clear_o_direct();
        }
    }

    fn read_into(&self, cache: &FileCache, open: &Description, bytes: &Range<u64>) {
        let Ok(Direct { table, .. }) = &open.route else { return };
        let read = |offset: u64, to: View<'_>| {
            self.files.device.read_memory(self.volume.id, table, offset, to).unwrap_or_else(|| {
                let len = to.len().min(table.size.saturating_sub(offset) as usize);
                to.read_from_file(&open.fd, offset) == Ok(len)
            })
        };
        table.withheld.gaps(bytes.clone()).for_each(|gap| cache.fill(&gap, read));
    }
}
