//! Moving a file between the kernel route and the direct route.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use byway_nvme::control::{Cause, Reason, Route, Step};
use byway_nvme_emu::spawn_vital;
use rustix::io::Errno;

use super::direct::{Direct, WHOLE};
use super::{CONTENDED, OwnedFile, State};
use crate::page_cache;
use crate::sys::lease;

const FIRST_RETRY: Duration = Duration::from_micros(100);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// More dirty data than this is written back outside the lock, where it delays no outsider.
const QUICK_WRITEBACK: u64 = 1 << 20;

/// Why a try for the direct route stopped.
enum Setback {
    Refused(Reason),
    /// There is much to write back first.
    Dirty,
}

impl<R: Into<Reason>> From<R> for Setback {
    fn from(reason: R) -> Self {
        Self::Refused(reason.into())
    }
}

impl State {
    pub(super) fn route(&self) -> Route {
        self.route.as_ref().map_or_else(|reason| Route::Kernel(reason.clone()), |_| Route::Direct)
    }
}

impl OwnedFile {
    /// Puts as much of the file on the direct route as can be, now.
    pub fn refresh(self: &Arc<Self>) -> Route {
        let mut written_back = false;
        loop {
            let mut life = self.state.write();
            let Some(state) = life.open_mut() else { return Route::Kernel(CONTENDED) };
            match self.advance(state, written_back) {
                Ok(()) => self.failures.store(0, Relaxed),
                Err(Setback::Refused(reason)) => self.revoke(state, reason),
                Err(Setback::Dirty) => {
                    let fd = Arc::clone(&state.fd);
                    drop(life);
                    let _turn = self.sync_turn.lock();
                    let _ = page_cache::write_back(fd.as_fd(), &WHOLE)
                        .inspect_err(|errno| self.shared.note_failure(*errno));
                    written_back = true;
                    continue;
                }
            }
            return state.route();
        }
    }

    fn advance(self: &Arc<Self>, state: &mut State, written_back: bool) -> Result<(), Setback> {
        let fd = state.fd.as_fd();
        let too_dirty = || {
            !written_back
                && page_cache::unwritten_bytes(fd, &WHOLE)
                    .is_ok_and(|bytes| bytes > QUICK_WRITEBACK)
        };
        if self.volume.is_paused() {
            return Err(Reason::Paused.into());
        }
        if let Ok(direct) = &mut state.route {
            return if direct.is_settled() {
                Ok(())
            } else if too_dirty() {
                Err(Setback::Dirty)
            } else {
                Ok(direct.settle(self, fd)?)
            };
        }
        self.volume.check_file(fd)?;
        if !state.marked {
            self.files.gate.set_mark(fd, true).map_err(|errno| Step::Mark.failed(errno))?;
            state.marked = true;
        }
        self.files.keeper.take_lease(self, fd).map_err(|errno| match errno {
            Errno::AGAIN => CONTENDED,
            errno => Step::Lease.failed(errno).into(),
        })?;
        let direct = if too_dirty() {
            Err(Setback::Dirty)
        } else {
            self.protect(fd).and_then(|()| Direct::attach(self, fd)).map_err(Setback::from)
        };
        state.route = Ok(direct.inspect_err(|_| self.let_go(fd))?);
        Ok(())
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
    fn let_go(&self, fd: BorrowedFd<'_>) {
        self.volume.guard.iter().for_each(|guard| guard.release(fd));
        self.files.keeper.release_lease(fd);
    }

    /// Withdraws the table and gives up the lease, if there is one.
    pub(super) fn release(&self, state: &mut State, reason: Reason) {
        if let Ok(direct) = std::mem::replace(&mut state.route, Err(reason)) {
            direct.withdraw(self, state.fd.as_fd());
            self.let_go(state.fd.as_fd());
        }
    }

    /// Puts the file on the kernel route, and arranges to try the direct route again.
    pub(super) fn revoke(self: &Arc<Self>, state: &mut State, reason: Reason) {
        // Without a watch the timer alone brings the file back.
        self.watch(state);
        self.release(state, reason);
        let delay = FIRST_RETRY * (1 << self.failures.fetch_add(1, Relaxed).min(16));
        self.files.chores.schedule(self, delay.min(LAST_RETRY));
    }

    /// Returns whether the file is watched.
    pub(super) fn watch(self: &Arc<Self>, state: &mut State) -> bool {
        state.watch = state.watch.or_else(|| self.files.keeper.watch(self, state.fd.as_fd()).ok());
        state.watch.is_some()
    }

    /// The file's timer has run out.
    pub fn tend(self: &Arc<Self>) {
        let rest =
            self.state.read().open().and_then(|state| state.route.as_ref().ok()?.time_to_settle());
        match rest {
            Some(delay) => self.files.chores.schedule(self, delay),
            None => drop(self.refresh()),
        }
    }

    /// Someone has closed the file, so the lease may be free.
    pub fn on_close(self: &Arc<Self>) {
        self.failures.store(0, Relaxed);
        self.files.chores.schedule(self, Duration::ZERO);
    }

    /// Someone may be waiting to open or truncate the file.
    pub fn on_lease_break(self: &Arc<Self>) {
        self.urgently(|file, state| {
            if state.route.is_ok() && !lease::is_intact(state.fd.as_fd()) {
                // The close event is the likely cue; the timer is for `truncate`, which has none.
                file.failures.store(3, Relaxed);
                file.revoke(state, CONTENDED);
            }
        });
    }

    /// Another process has changed the file behind the lease, and may have freed its blocks.
    pub fn on_foreign_change(self: &Arc<Self>) {
        self.urgently(|file, state| {
            if state.route.is_ok() {
                file.revoke(state, CONTENDED);
            }
        });
    }

    /// The file may have become setuid, had its times set, or got writers who are not trusted.
    pub fn on_attribute_change(self: &Arc<Self>) {
        self.urgently(|file, state| {
            let Ok(direct) = &mut state.route else { return };
            match file.volume.check_file(state.fd.as_fd()) {
                Ok(_) => direct.forbid_writes(file, state.fd.as_fd()),
                Err(cause) => file.revoke(state, cause.into()),
            }
        });
    }

    /// Runs `action` under the lock: on this thread if nothing can make it wait, else on its own.
    fn urgently(self: &Arc<Self>, action: fn(&Arc<Self>, &mut State)) {
        if let Some(mut life) = self.state.try_write() {
            let Some(state) = life.open_mut() else { return };
            if state.route.as_ref().is_err()
                || state.route.as_ref().is_ok_and(|direct| direct.withdraws_at_once(self))
            {
                return action(self, state);
            }
        }
        let run = |file: Arc<Self>| {
            let deadline = file.files.watchdog.deadline();
            move || {
                file.state.write().open_mut().into_iter().for_each(|state| action(&file, state));
                drop(deadline);
            }
        };
        if spawn_vital("byway-revoke", run(Arc::clone(self))).is_err() {
            run(Arc::clone(self))();
        }
    }
}
