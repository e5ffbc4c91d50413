//! What the device cannot do by address, done through the file system.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::control::Step;
use byway_nvme::memory::{SharedMemory, View};
use byway_nvme::vendor::NO_LEASE;
use byway_nvme_emu::{FileOp, KernelFile, Served};
use parking_lot::{MappedRwLockWriteGuard, RwLockWriteGuard};
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::direct::{Direct, SETTLE_AFTER};
use super::{Life, OWN_FLAGS, OwnedFile, State};
use crate::credentials::Credentials;
use crate::page_cache;

/// From this size, a file in RAM grows quickest with `O_DIRECT`. One on a disk does through the
/// cache, with writeback started at once so that the disk works while the next write is prepared.
const LARGE_WRITE: usize = 128 << 10;
/// Preallocation lets go of the lock after each piece of this size.
const ZEROS_ON_DISK: u64 = 4 << 20;
const ZEROS_IN_MEMORY: u64 = 32 << 20;

/// One client's open of an [`OwnedFile`].
#[derive(Debug)]
pub struct ClientFile {
    pub file: Arc<OwnedFile>,
    pub client: Arc<Credentials>,
    /// Whether the client makes its own changes while there is no lease.
    pub needs_lease: Arc<AtomicBool>,
}

impl KernelFile for ClientFile {
    fn read_cached(&self, offset: u64, buffer: View<'_>) -> bool {
        let life = self.file.state.try_read();
        let state = life.as_ref().and_then(|life| life.open()).filter(|state| state.route.is_err());
        // Even a read that must not wait starts the I/O for what is missing, which can.
        state.is_some_and(|state| {
            page_cache::holds(state.fd.as_fd(), &(offset..offset + buffer.len() as u64))
                && buffer.read_without_waiting(&state.fd, offset) == Ok(buffer.len())
        })
    }

    fn execute(&self, op: FileOp<'_>) -> Result<Served> {
        match op {
            FileOp::Read { offset, buffer } => self.read(offset, buffer),
            FileOp::Write { offset, data } => self.write(offset, data),
            FileOp::Append { data } => self.append(&mut *self.lock_to_change()?, data),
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
                let state = &mut *self.lock()?;
                if let Ok(direct) = &mut state.route {
                    if recheck {
                        direct.forbid_writes(&self.file, state.fd.as_fd());
                    }
                    direct.stamp(&self.file, state.fd.as_fd());
                }
                Ok(Served::Done(0))
            }
        }
    }
}

impl ClientFile {
    fn lock(&self) -> Result<MappedRwLockWriteGuard<'_, State>> {
        RwLockWriteGuard::try_map(self.file.state.write(), Life::open_mut).map_err(|_| Errno::BADF)
    }

    fn lock_to_change(&self) -> Result<MappedRwLockWriteGuard<'_, State>> {
        let state = self.lock()?;
        if state.route.is_err() && self.needs_lease.load(Relaxed) {
            Err(NO_LEASE)
        } else {
            Ok(state)
        }
    }

    /// Runs `action` if the file is on the kernel route, side by side with others.
    fn on_kernel_route(
        &self,
        action: impl FnOnce(BorrowedFd<'_>) -> Result<usize>,
    ) -> Option<Result<Served>> {
        let life = self.file.state.read();
        life.open()
            .filter(|state| state.route.is_err())
            .map(|state| action(state.fd.as_fd()).map(Served::Done))
    }

    /// Changes the file as the client.
    fn change<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.client.assume(action);
        self.file.shared.note_change();
        if result.as_ref().is_err_and(|errno| *errno == Errno::IO) {
            self.file.shared.note_failure(Errno::IO);
        }
        result
    }

    fn withhold(&self, direct: &mut Direct, fd: BorrowedFd<'_>, range: &Range<u64>) {
        if direct.is_settled() {
            self.file.files.chores.schedule(&self.file, SETTLE_AFTER);
        }
        direct.withhold(&self.file, fd, range);
    }

    /// Settles the file, for a command that the device can then serve.
    fn settle(&self, state: MappedRwLockWriteGuard<'_, State>) -> Result<Served> {
        drop(state);
        self.file.refresh();
        Ok(Served::Direct)
    }

    fn read(&self, offset: u64, buffer: View<'_>) -> Result<Served> {
        if let Some(result) = self.on_kernel_route(|fd| buffer.read_from_file(fd, offset)) {
            return result;
        }
        let (mut guard, range) = (self.lock()?, offset..offset + buffer.len() as u64);
        let state = &mut *guard;
        if let Ok(direct) = &mut state.route {
            if !direct.table.withholds(&range) {
                return Ok(Served::Direct);
            } else if direct.miss(&self.file) {
                return self.settle(guard);
            }
            self.withhold(direct, state.fd.as_fd(), &range);
        }
        buffer.read_from_file(&state.fd, offset).map(Served::Done)
    }

    fn write(&self, offset: u64, data: View<'_>) -> Result<Served> {
        if data.is_empty() {
            return Ok(Served::Done(0));
        }
        if !self.needs_lease.load(Relaxed)
            && let Some(result) = self.on_kernel_route(|fd| {
                self.change(|| data.write_to_file(fd, offset, ReadWriteFlags::empty()))
            })
        {
            return result;
        }
        let (mut guard, range) = (self.lock_to_change()?, offset..offset + data.len() as u64);
        let state = &mut *guard;
        let overwrites = state.route.as_ref().is_ok_and(|direct| range.end <= direct.size);
        // Only a watched file may be written by address: we must hear if it becomes setuid.
        if let (true, Ok(direct)) = (overwrites && self.file.watch(state), &mut state.route) {
            if direct.table.withholds(&range) {
                if direct.miss(&self.file) {
                    return self.settle(guard);
                }
            } else {
                if !direct.table.writable {
                    direct.allow_writes(&self.file, state.fd.as_fd())?;
                }
                if direct.table.translate(range, true, |_| {}).is_some() {
                    return Ok(Served::Direct);
                }
            }
        }
        self.write_locked(state, offset, data).map(Served::Done)
    }

    fn append(&self, state: &mut State, data: View<'_>) -> Result<Served> {
        let (len, end) = match &state.route {
            Ok(Direct { size, .. }) => {
                let size = *size;
                self.write_locked(state, size, data).map(|len| (len, size + len as u64))?
            }
            Err(_) => {
                let len = self
                    .change(|| data.write_to_file(&state.fd, u64::MAX, ReadWriteFlags::APPEND))?;
                (len, rustix::fs::tell(&state.fd)?)
            }
        };
        Ok(Served::Appended { len, end })
    }

    fn write_locked(&self, state: &mut State, offset: u64, data: View<'_>) -> Result<usize> {
        let range = offset..offset + data.len() as u64;
        let write = |fd: BorrowedFd<'_>| {
            self.change(|| data.write_to_file(fd, offset, ReadWriteFlags::empty()))
        };
        if let Ok(direct) = &mut state.route
            && self.bypasses_cache(direct, &range, data)
        {
            let fd = state.fd.as_fd();
            direct.note_change();
            rustix::fs::fcntl_setfl(fd, OWN_FLAGS | OFlags::DIRECT)?;
            let written = write(fd);
            rustix::fs::fcntl_setfl(fd, OWN_FLAGS).expect("O_DIRECT can always be cleared");
            if let Err(reason) = direct.publish_written(&self.file, fd, range.clone()) {
                self.file.revoke(state, reason);
            }
            // `O_DIRECT` gives up whole, where a buffered write stores what fits.
            if !matches!(written, Err(Errno::NOSPC | Errno::DQUOT)) {
                return written;
            }
        }
        let fd = state.fd.as_fd();
        let Ok(direct) = &mut state.route else { return write(fd) };
        self.withhold(direct, fd, &range);
        direct.note_change();
        let written = write(fd)?;
        if written > 0 {
            direct.size = direct.size.max(offset + written as u64);
        }
        if written >= LARGE_WRITE {
            // An error comes again when the range is settled or synced.
            let _ = crate::sys::fs::start_write_back(fd, offset, written as u64);
        }
        Ok(written)
    }

    /// Whether a write can use `O_DIRECT`, and neither frees a block nor has the kernel zero one.
    fn bypasses_cache(&self, direct: &Direct, range: &Range<u64>, data: View<'_>) -> bool {
        let unit = self.file.volume.unit;
        let fits = range.end <= direct.size
            || (range.start <= direct.size
                && data.len() >= LARGE_WRITE
                && self.file.volume.is_in_memory());
        let runs = std::iter::successors(
            Some((range.start, direct.table.extents.at(range.start))),
            |(at, run)| {
                at.checked_add(run.len)
                    .filter(|next| *next < range.end)
                    .map(|next| (next, direct.table.extents.at(next)))
            },
        );
        fits && !range.is_empty()
            && (range.start | range.end).is_multiple_of(unit)
            && (range.end <= direct.size || direct.size.is_multiple_of(unit))
            && data.as_ptr().addr().is_multiple_of(direct.memory_align)
            && !direct.table.withholds(range)
            // With reflink, XFS may move even an unshared block that lies near a shared one.
            && runs.into_iter().all(|(_, run)| run.address.is_none() || !self.file.volume.reflink)
    }

    /// Runs a call that allocates, frees or moves the blocks of `range`.
    fn reshape(
        &self,
        range: Range<u64>,
        call: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<Served> {
        let mut guard = self.lock_to_change()?;
        let state = &mut *guard;
        let fd = state.fd.as_fd();
        let Ok(direct) = &mut state.route else {
            return self.change(|| call(fd)).map(|()| Served::Done(0));
        };
        self.withhold(direct, fd, &range);
        direct.note_change();
        let result = self.change(|| call(fd));
        match rustix::fs::fstat(fd) {
            Ok(status) => direct.size = status.st_size as u64,
            Err(errno) => self.file.revoke(state, Step::Map.failed(errno).into()),
        }
        self.settle(guard)?;
        result.map(|()| Served::Done(0))
    }

    /// Grows the file by appending zeros, which cannot overwrite what anyone else has appended.
    fn preallocate_written(&self, size: u64) -> Result<Served> {
        let piece = if self.file.volume.is_in_memory() { ZEROS_IN_MEMORY } else { ZEROS_ON_DISK };
        let zeros = SharedMemory::private(piece as usize).map_err(|_| Errno::NOMEM)?;
        zeros.prefer_huge_pages();
        loop {
            let mut state = self.lock_to_change()?;
            let now = rustix::fs::fstat(&state.fd)?.st_size as u64;
            if now >= size {
                self.settle(state)?;
                return self.sync(true);
            }
            let len = (size - now).min(piece - now % self.file.volume.unit);
            self.append(&mut state, zeros.view().slice(0, len as usize))?;
            MappedRwLockWriteGuard::unlock_fair(state);
        }
    }

    fn sync(&self, all: bool) -> Result<Served> {
        let shared = &self.file.shared;
        let _turn = self.file.sync_turn.lock();
        let fd = {
            let state = &mut *self.lock()?;
            if let Ok(direct) = &mut state.route {
                direct.stamp(&self.file, state.fd.as_fd());
                shared.note_stamp();
                if !all && direct.is_settled() && !shared.has_unsynced_changes() {
                    return Ok(Served::Direct);
                }
            }
            Arc::clone(&state.fd)
        };
        // Both file systems flush the device's cache here, whether or not they have anything to write.
        shared.sync_changes(|| {
            if all { rustix::fs::fsync(&fd) } else { rustix::fs::fdatasync(&fd) }
        })?;
        // Writeback under the lock may have taken an error that was ours; wait until it is recorded.
        drop(self.file.state.read());
        Ok(Served::Done(0))
    }
}
