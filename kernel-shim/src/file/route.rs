//! Moving a file between the relayed route and the direct route.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use byway_fmap::Ranges;
use byway_nvme::control::{Cause, Reason, Route, Step};
use byway_nvme_emu::spawn_vital;
use rustix::io::Errno;

use super::direct::{Direct, WHOLE};
use super::{CONTENDED, Description, OwnedFile};
use crate::page_cache;
use crate::pool::STALL;
use crate::sys::lease;

const FIRST_RETRY: Duration = Duration::from_micros(100);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// After this many retries, which take 50 ms, whoever has the file open is not just visiting.
const RETRIES_BEFORE_RECALL: u32 = 9;
/// More dirty data than this is written back outside the lock, where it delays no outsider.
const QUICK_WRITEBACK: u64 = 1 << 20;

/// Why a try for the direct route stopped.
enum AttachError {
    Refused(Reason),
    /// There is more than [`QUICK_WRITEBACK`] to write back first.
    Dirty,
}

impl<R: Into<Reason>> From<R> for AttachError {
    fn from(reason: R) -> Self {
        Self::Refused(reason.into())
    }
}

impl OwnedFile {
    /// As [`refresh`](Self::refresh), for a client whose next request may be for another volume.
    pub fn refresh_unless_stalled(self: &Arc<Self>) -> Route {
        if self.volume.is_in_memory() {
            return self.refresh();
        }
        let file = Arc::clone(self);
        self.services.pool.run(move || file.refresh()).unwrap_or(Route::Kernel(Reason::Busy))
    }

    /// Puts as much of the file on the direct route as can be, now.
    pub fn refresh(self: &Arc<Self>) -> Route {
        let mut written_back = false;
        loop {
            let exclusive = self.changes.exclusive_unless_stalled();
            let Some(mut open) = self.lock() else { return Route::Kernel(CONTENDED) };
            match self.advance(&mut open, exclusive.is_none(), written_back) {
                Ok(()) => self.retries.store(0, Relaxed),
                Err(AttachError::Refused(reason)) => self.revoke(&mut open, reason),
                Err(AttachError::Dirty) => {
                    let fd = Arc::clone(&open.fd);
                    drop((open, exclusive));
                    let _writeback = self.writeback.lock();
                    let _ = page_cache::write_back(fd.as_fd(), &WHOLE)
                        .inspect_err(|errno| self.shared.note_failure(*errno));
                    written_back = true;
                    continue;
                }
            }
            return open.route();
        }
    }

    /// With `stalled`, a change is in progress, so no extents can be read.
    fn advance(
        self: &Arc<Self>,
        open: &mut Description,
        stalled: bool,
        written_back: bool,
    ) -> Result<(), AttachError> {
        self.check_running(open.fd.as_fd())?;
        self.mark(open).map_err(|errno| Step::Mark.failed(errno))?;
        let fd = open.fd.as_fd();
        let too_dirty = |ranges: &Ranges| {
            let bytes = |range| page_cache::unwritten_bytes(fd, &range).unwrap_or(0);
            !written_back && ranges.iter().map(bytes).sum::<u64>() > QUICK_WRITEBACK
        };
        if self.volume.is_paused() {
            return Err(Reason::Paused.into());
        }
        if let Ok(direct) = &mut open.route {
            return if direct.withholds_nothing() {
                Ok(())
            } else if stalled {
                self.services.pool.set_timer(self, STALL);
                Ok(())
            } else if too_dirty(&direct.table.withheld) {
                Err(AttachError::Dirty)
            } else {
                Ok(direct.restore(self, fd)?)
            };
        } else if stalled {
            return Err(Reason::Busy.into());
        }
        self.volume.check_file(fd)?;
        self.files.monitor.take_lease(self, fd).map_err(|errno| match errno {
            Errno::AGAIN => CONTENDED,
            errno => Step::Lease.failed(errno).into(),
        })?;
        let direct = if too_dirty(&WHOLE.into()) {
            Err(AttachError::Dirty)
        } else {
            self.protect(fd).and_then(|()| Direct::attach(self, fd)).map_err(AttachError::from)
        };
        open.route = Ok(direct.inspect_err(|_| self.release_lease(fd))?);
        Ok(())
    }

    /// Even a relayed file has the mark, by which the gate hears of an `execve`.
    pub(super) fn mark(&self, open: &mut Description) -> Result<(), Errno> {
        if !open.marked {
            self.services.gate.set_mark(open.fd.as_fd(), true)?;
            open.marked = true;
        }
        Ok(())
    }

    pub(super) fn check_running(&self, fd: BorrowedFd<'_>) -> Result<(), Cause> {
        if self.services.is_running(fd) {
            return Ok(());
        }
        self.services.note_stopped(&self.files);
        Err(Cause::VolumeStopped)
    }

    /// Has the guard, if there is one, pin the blocks of the leased file.
    fn protect(&self, fd: BorrowedFd<'_>) -> Result<(), Reason> {
        let Some(guard) = &self.volume.guard else { return Ok(()) };
        guard.protect(fd, self.volume.reflink).map_err(|error| match error.kind() {
            std::io::ErrorKind::ResourceBusy => Cause::Deduplication.into(),
            _ => Step::Guard.failed(error).into(),
        })
    }

    /// Gives up the guard's protection and the lease.
    fn release_lease(&self, fd: BorrowedFd<'_>) {
        if let Some(guard) = &self.volume.guard {
            guard.release(fd);
        }
        self.files.monitor.release_lease(fd);
    }

    /// Withdraws the table and gives up the lease, if there is one.
    pub(super) fn release(&self, open: &mut Description, reason: Reason) {
        open.clear_o_direct();
        // It is dropped last, so that no outsider waits while a large table is freed.
        if let Ok(mut direct) = std::mem::replace(&mut open.route, Err(reason)) {
            direct.withdraw(self, open.fd.as_fd());
            self.release_lease(open.fd.as_fd());
        }
    }

    /// Puts the file on the relayed route, and arranges to try the direct route again.
    pub(super) fn revoke(self: &Arc<Self>, open: &mut Description, reason: Reason) {
        // Without a watch the timer alone brings the file back.
        open.watch = open.watch.or_else(|| self.files.monitor.watch(self, open.fd.as_fd()).ok());
        self.release(open, reason);
        let delay = FIRST_RETRY * (1 << self.retries.fetch_add(1, Relaxed).min(16));
        self.services.pool.set_timer(self, delay.min(LAST_RETRY));
    }

    pub fn on_timer(self: &Arc<Self>) {
        let rest =
            self.phase.read().open().and_then(|open| open.route.as_ref().ok()?.time_to_restore());
        if let Some(delay) = rest {
            self.services.pool.set_timer(self, delay);
        } else if self.refresh() == Route::Kernel(CONTENDED)
            && self.retries.load(Relaxed) > RETRIES_BEFORE_RECALL
        {
            // The recall that a client sent may have come while the other descriptor was in use.
            self.files.recalls.broadcast(self.inode);
        }
    }

    /// Someone has closed the file, so the lease may be free.
    pub fn on_close(self: &Arc<Self>) {
        self.retries.store(0, Relaxed);
        self.services.pool.set_timer(self, Duration::ZERO);
    }

    /// Someone may be waiting to open or truncate the file.
    pub fn on_lease_break(self: &Arc<Self>) {
        self.handle_event(|file, open| {
            if !lease::is_intact(open.fd.as_fd()) {
                // A close event usually brings the file back; the timer is for `truncate`, which has none.
                file.retries.store(3, Relaxed);
                file.revoke(open, CONTENDED);
            }
        });
    }

    /// Another process has changed the file behind the lease, and may have freed its blocks.
    pub fn on_foreign_change(self: &Arc<Self>) {
        self.handle_event(|file, open| file.revoke(open, CONTENDED));
    }

    /// The file may have become setuid, had its times set, or got writers who are not trusted.
    pub fn on_attribute_change(self: &Arc<Self>) {
        self.handle_event(|file, open| match file.volume.check_file(open.fd.as_fd()) {
            Err(cause) => file.revoke(open, cause.into()),
            Ok(_) => {
                if let Ok(direct) = &mut open.route {
                    direct.forbid_writes(file, open.fd.as_fd());
                }
            }
        });
    }

    /// Runs `action` under the lock, if the file is leased: on this thread if nothing can make it
    /// wait, and else on its own.
    ///
    /// It comes after the change in progress, which has checked that its client is alive. So no
    /// change by a reaped process can start after an outsider's open, unless it has stalled.
    fn handle_event(self: &Arc<Self>, action: fn(&Arc<Self>, &mut Description)) {
        if let Some(mut open) = self.try_lock() {
            let Ok(direct) = &open.route else { return };
            if direct.withdraws_at_once(self)
                && let Some(_exclusive) = self.changes.try_exclusive()
            {
                return action(self, &mut open);
            }
        }
        let job = || {
            let (file, deadline) = (Arc::clone(self), self.files.watchdog.deadline());
            move || {
                let _exclusive = file.changes.exclusive_unless_stalled();
                if let Some(mut open) = file.lock().filter(|open| open.route.is_ok()) {
                    action(&file, &mut open);
                }
                drop(deadline);
            }
        };
        if spawn_vital("byway-revoke", job()).is_err() {
            self.services.pool.spawn(job());
        }
    }
}
