//! What the device cannot do by address, done through the file system.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use byway_nvme::control::Step;
use byway_nvme::memory::{SharedMemory, View};
use byway_nvme::vendor::NO_LEASE;
use byway_nvme_emu::{FileOp, KernelFile, Process, Served};
use rustix::fs::FallocateFlags;
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::changes::Exclusive;
use super::direct::{Direct, RESTORE_AFTER, WHOLE, is_privileged};
use super::{Locked, MTIME_NOW, OwnedFile};
use crate::credentials::Credentials;
use crate::page_cache;

/// From this size, a file in RAM grows quickest with `O_DIRECT`. One on a disk does through the
/// cache, with writeback started at once so that the disk works while the next write is prepared.
/// Smaller writes all go through the cache, where they wait for no medium.
const LARGE_WRITE: usize = 128 << 10;
/// Preallocation lets go of the lock after each piece of this size.
const ZEROS_ON_DISK: u64 = 4 << 20;
const ZEROS_IN_MEMORY: u64 = 32 << 20;

/// One client's open of an [`OwnedFile`].
#[derive(Clone, Debug)]
pub struct ClientFile {
    pub file: Arc<OwnedFile>,
    pub client: Arc<Credentials>,
    /// The client, and the host if this is a disk. No change starts once one of them has exited.
    pub processes: Vec<Arc<Process>>,
    /// Whether the client makes its own changes while there is no lease.
    pub needs_lease: Arc<AtomicBool>,
}

impl KernelFile for ClientFile {
    fn read_cached(&self, offset: u64, buffer: View<'_>) -> bool {
        // After a sync, restoring is cheap and a worker does that instead.
        self.read_page_cache(offset, buffer, |direct, range| {
            direct.is_none_or(|direct| {
                direct.table.withheld.covers(range) && self.file.shared.has_unsynced_changes()
            })
        })
    }

    fn read_clean(&self, offset: u64, buffer: View<'_>) -> bool {
        self.read_page_cache(offset, buffer, |direct, _| {
            direct.is_some_and(|it| !it.has_dropped_cache())
        })
    }

    fn is_running(&self) -> bool {
        let (file, phase) = (&self.file, self.file.phase.try_read());
        let open = phase.as_ref().and_then(|phase| phase.open());
        open.is_some_and(|open| file.services.is_running(open.fd.as_fd()))
    }

    fn processes(&self) -> &[Arc<Process>] {
        &self.processes
    }

    fn execute_for(&self, guest: &Arc<Process>, op: FileOp<'_>) -> Result<Served> {
        let mut with_guest = self.clone();
        with_guest.processes.push(Arc::clone(guest));
        with_guest.execute(op)
    }

    fn execute(&self, op: FileOp<'_>) -> Result<Served> {
        match op {
            FileOp::Read { offset, buffer } => self.read(offset, buffer),
            FileOp::Write { offset, data } => self.write(offset, data),
            FileOp::Append { data } => {
                let _exclusive = self.file.changes.exclusive();
                self.append(&mut self.lock()?, data)
            }
            FileOp::Sync { all } => self.sync(all),
            FileOp::Resize { size } => {
                self.reshape(size..u64::MAX, |fd| rustix::fs::ftruncate(fd, size))
            }
            FileOp::Allocate { mode, offset, len } => {
                let mode = FallocateFlags::from_bits_retain(mode);
                let shifts =
                    mode.intersects(FallocateFlags::COLLAPSE_RANGE | FallocateFlags::INSERT_RANGE);
                self.reshape(offset..if shifts { u64::MAX } else { offset + len }, |fd| {
                    rustix::fs::fallocate(fd, mode, offset, len)
                })
            }
            FileOp::PreallocateWritten { size } => self.preallocate_written(size),
            FileOp::Stamp { recheck } => {
                let open = &mut *self.lock()?;
                if let Ok(direct) = &mut open.route {
                    if recheck {
                        direct.forbid_writes(&self.file, open.fd.as_fd());
                    }
                    direct.stamp(&self.file, open.fd.as_fd());
                }
                Ok(Served::Done(0))
            }
        }
    }
}

impl ClientFile {
    fn lock(&self) -> Result<Locked<'_>> {
        self.file.lock().ok_or(Errno::BADF)
    }

    /// Fills all of `buffer` without waiting, if the page cache `is_current`. That gets `None` for a
    /// file with no lease.
    fn read_page_cache(
        &self,
        offset: u64,
        buffer: View<'_>,
        is_current: impl Fn(Option<&Direct>, &Range<u64>) -> bool,
    ) -> bool {
        let (phase, range) = (self.file.phase.try_read(), offset..offset + buffer.len() as u64);
        let open = phase.as_ref().and_then(|phase| phase.open()).filter(|open| !open.o_direct);
        // Even a read that must not wait starts the I/O for what is missing, which can.
        open.is_some_and(|open| {
            is_current(open.route.as_ref().ok(), &range)
                && page_cache::holds(open.fd.as_fd(), &range)
                && buffer.read_without_waiting(&open.fd, offset) == Ok(buffer.len())
        })
    }

    /// Makes a system call that changes the file, unless the process that asked for it has exited.
    fn while_alive<T>(&self, fd: BorrowedFd<'_>, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.file.changes.call(|| {
            // An empty write changes nothing, but waits for a thaw (`file_start_write` in `vfs_write`).
            // So a process that exits during a freeze is seen to have.
            let _ = rustix::io::pwrite(fd, &[], 0);
            let exited = self.processes.iter().any(|process| process.has_exited());
            if exited { Err(Errno::CANCELED) } else { call() }
        })
    }

    /// Changes the file as the client. The caller holds `changes`, and not `phase`.
    fn as_client<T>(&self, fd: BorrowedFd<'_>, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.client.assume(|| self.while_alive(fd, call));
        self.file.shared.note_change();
        if result.as_ref().is_err_and(|errno| *errno == Errno::IO) {
            self.file.shared.note_failure(Errno::IO);
        }
        result
    }

    /// As [`as_client`](Self::as_client), for a caller that holds both locks.
    fn change<T>(
        &self,
        open: &mut Locked<'_>,
        call: impl FnOnce(BorrowedFd<'_>) -> Result<T>,
    ) -> Result<T> {
        if open.route.is_err() && self.needs_lease.load(Relaxed) {
            return Err(NO_LEASE);
        }
        let result = open.unlocked(|fd| self.as_client(fd, || call(fd)));
        if let Ok(direct) = &mut open.route {
            direct.note_change();
        }
        result
    }

    /// Withholds `range` from the device, if the file is leased.
    fn withhold(&self, open: &mut Locked<'_>, range: &Range<u64>) {
        let open = &mut **open;
        let Ok(direct) = &mut open.route else { return };
        if direct.withholds_nothing() {
            self.file.services.pool.set_timer(&self.file, RESTORE_AFTER);
        }
        direct.withhold(&self.file, open.fd.as_fd(), range);
    }

    /// Releases `locks` and restores the withheld ranges, for a command that the device can then serve.
    fn restore<L>(&self, locks: L) -> Served {
        drop(locks);
        self.file.refresh();
        Served::Direct
    }

    fn read(&self, offset: u64, buffer: View<'_>) -> Result<Served> {
        if let Some(open) = self.file.phase.read().open().filter(|open| open.route.is_err()) {
            return buffer.read_from_file(&open.fd, offset).map(Served::Done);
        }
        let (mut open, range) = (self.lock()?, offset..offset + buffer.len() as u64);
        if let Ok(direct) = &mut open.route {
            if !direct.table.withholds(&range) {
                return Ok(Served::Direct);
            } else if direct.miss(&self.file) && self.file.changes.try_exclusive().is_some() {
                return Ok(self.restore(open));
            }
        }
        self.withhold(&mut open, &range);
        open.clear_o_direct();
        buffer.read_from_file(&open.fd, offset).map(Served::Done)
    }

    fn write(&self, offset: u64, data: View<'_>) -> Result<Served> {
        if data.is_empty() {
            return Ok(Served::Done(0));
        }
        let call = |fd: BorrowedFd<'_>| data.write_to_file(fd, offset, ReadWriteFlags::empty());
        if !self.needs_lease.load(Relaxed) {
            let (_shared, phase) = (self.file.changes.shared(), self.file.phase.read());
            let fd = phase.open().filter(|open| open.route.is_err()).map(|it| Arc::clone(&it.fd));
            drop(phase);
            if let Some(fd) = fd {
                return self.as_client(fd.as_fd(), || call(fd.as_fd())).map(Served::Done);
            }
        }
        let (exclusive, mut open) = (self.file.changes.exclusive(), self.lock()?);
        let range = offset..offset + data.len() as u64;
        if let Ok(direct) = &mut open.route
            && range.end <= direct.size
        {
            if direct.table.withholds(&range) {
                if direct.miss(&self.file) {
                    return Ok(self.restore((open, exclusive)));
                }
            } else {
                if direct.awaits_permission(range.clone()) && self.file.volume.takes_writes() {
                    self.allow_writes(&mut open)?;
                }
                let table = open.route.as_ref().map(|direct| &direct.table);
                if table.is_ok_and(|table| table.translate(range, true, |_| {}).is_some()) {
                    return Ok(Served::Direct);
                }
            }
        }
        self.write_locked(&mut open, offset, data, call).map(Served::Done)
    }

    /// As with a shared mapping, the first write sets mtime, so that it moves even if we then die.
    fn allow_writes(&self, open: &mut Locked<'_>) -> Result<()> {
        if is_privileged(open.fd.as_fd())? {
            return Ok(());
        }
        let is_cached = open.route.as_ref().is_ok_and(|direct| !direct.has_dropped_cache());
        open.unlocked(|fd| {
            self.while_alive(fd, || {
                // Dropping many pages takes long, so only the check is left for under the lock.
                if is_cached {
                    page_cache::evict(fd, &WHOLE, Duration::ZERO)?;
                }
                rustix::fs::futimens(fd, &MTIME_NOW)
            })
        })?;
        let open = &mut **open;
        open.route.as_mut().map_or(Ok(()), |it| it.allow_writes(&self.file, open.fd.as_fd()))
    }

    fn append(&self, open: &mut Locked<'_>, data: View<'_>) -> Result<Served> {
        // Under the lease too, since a call that stalls may find that an outsider has appended.
        let call = |fd: BorrowedFd<'_>| data.write_to_file(fd, u64::MAX, ReadWriteFlags::APPEND);
        let size = open.route.as_ref().map_or(0, |direct| direct.size);
        let len = self.write_locked(open, size, data, call)?;
        let end = if open.route.is_ok() { size + len as u64 } else { rustix::fs::tell(&open.fd)? };
        Ok(Served::Appended { len, end })
    }

    /// Makes `call`, which writes `data`, and does so at `offset` if the file is leased.
    fn write_locked(
        &self,
        open: &mut Locked<'_>,
        offset: u64,
        data: View<'_>,
        call: impl Fn(BorrowedFd<'_>) -> Result<usize>,
    ) -> Result<usize> {
        let range = offset..offset + data.len() as u64;
        if open.route.as_ref().is_ok_and(|direct| self.bypasses_cache(direct, &range, data)) {
            open.set_o_direct()?;
            let cache = self.file.cache().inspect(|cache| _ = cache.start_write(&range));
            let written = self.change(open, &call);
            let open = &mut **open;
            open.clear_o_direct();
            if let Ok(direct) = &mut open.route
                && let Err(reason) =
                    direct.publish_written(&self.file, open.fd.as_fd(), range.clone())
            {
                self.file.revoke(open, reason);
            }
            if let Some(cache) = cache {
                cache.end_write(&range);
            }
            // `O_DIRECT` gives up whole, where a buffered write stores what fits.
            if !matches!(written, Err(Errno::NOSPC | Errno::DQUOT)) {
                return written;
            }
        }
        self.withhold(open, &range);
        let written = self.change(open, call)?;
        if let (Ok(direct), 1..) = (&mut open.route, written) {
            direct.size = direct.size.max(offset + written as u64);
            if written >= LARGE_WRITE {
                // An error comes again when the range is restored or synced.
                let _ = crate::sys::fs::start_write_back(open.fd.as_fd(), offset, written as u64);
            }
        }
        Ok(written)
    }

    /// Whether a write can use `O_DIRECT`, and neither frees a block nor has the kernel zero one.
    fn bypasses_cache(&self, direct: &Direct, range: &Range<u64>, data: View<'_>) -> bool {
        let unit = self.file.volume.unit;
        let fits = range.end <= direct.size
            || (range.start <= direct.size && self.file.volume.is_in_memory());
        let mut runs = std::iter::successors(
            Some((range.start, direct.table.extents.at(range.start))),
            |(at, run)| {
                at.checked_add(run.len)
                    .filter(|next| *next < range.end)
                    .map(|next| (next, direct.table.extents.at(next)))
            },
        );
        fits && data.len() >= LARGE_WRITE
            && !direct.has_pages_in_use()
            && (range.start | range.end).is_multiple_of(unit)
            && (range.end <= direct.size || direct.size.is_multiple_of(unit))
            && data.as_ptr().addr().is_multiple_of(direct.memory_align)
            && !direct.table.withholds(range)
            // With reflink, XFS may move even an unshared block that lies near a shared one.
            && runs.all(|(_, run)| run.address.is_none() || !self.file.volume.reflink)
    }

    /// Runs a call that allocates, frees or moves the blocks of `range`.
    fn reshape(
        &self,
        range: Range<u64>,
        call: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<Served> {
        let (exclusive, mut locked) = (self.file.changes.exclusive(), self.lock()?);
        self.withhold(&mut locked, &range);
        let result = self.change(&mut locked, call);
        let open = &mut *locked;
        if let Ok(direct) = &mut open.route {
            match rustix::fs::fstat(&open.fd) {
                Ok(status) => direct.size = status.st_size as u64,
                Err(errno) => self.file.revoke(open, Step::Map.failed(errno).into()),
            }
            self.restore((locked, exclusive));
        }
        result.map(|()| Served::Done(0))
    }

    /// Grows the file by appending zeros, which cannot overwrite what anyone else has appended.
    fn preallocate_written(&self, size: u64) -> Result<Served> {
        let piece = if self.file.volume.is_in_memory() { ZEROS_IN_MEMORY } else { ZEROS_ON_DISK };
        let zeros = SharedMemory::private(piece as usize).map_err(|_| Errno::NOMEM)?;
        zeros.prefer_huge_pages();
        loop {
            let (exclusive, mut open) = (self.file.changes.exclusive(), self.lock()?);
            let now = rustix::fs::fstat(&open.fd)?.st_size as u64;
            if now >= size {
                self.restore((open, exclusive));
                return self.sync(true);
            }
            let len = (size - now).min(piece - now % self.file.volume.unit);
            self.append(&mut open, zeros.view().slice(0, len as usize))?;
            drop(open);
            Exclusive::unlock_fair(exclusive);
        }
    }

    fn sync(&self, all: bool) -> Result<Served> {
        let shared = &self.file.shared;
        let _writeback = self.file.writeback.lock();
        let fd = {
            let open = &mut *self.lock()?;
            if open.route.is_ok()
                && let Err(cause) = self.file.check_running(open.fd.as_fd())
            {
                self.file.revoke(open, cause.into());
            }
            if let Ok(direct) = &mut open.route {
                direct.stamp(&self.file, open.fd.as_fd());
                shared.note_stamp();
                if !all && direct.withholds_nothing() && !shared.has_unsynced_changes() {
                    return Ok(Served::Direct);
                }
            }
            Arc::clone(&open.fd)
        };
        // Both file systems flush the device's cache here, whether or not they have anything to write.
        shared.sync_changes(|| {
            if all { rustix::fs::fsync(&fd) } else { rustix::fs::fdatasync(&fd) }
        })?;
        // Writeback under the lock may have taken an error that was ours; wait until it is recorded.
        drop(self.file.phase.read());
        Ok(Served::Done(0))
    }
}
