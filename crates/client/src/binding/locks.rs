//! A [`Binding`]'s locks, on whichever route it is.
//!
//! A local file's are in its own description. When it is attached it offers that to the gate, which
//! keeps them for as long as nobody else has the file open, and then returns them by a [`Mailbox`].
//! They are offered again when the file is next recalled, written or locked.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_nvme::control::{LockRequest, Reply, Verdict};
use byway_os::lock::{self, Lock, LockOp};
use byway_route::{Kind, Operation, Reason, Route};
use parking_lot::RwLockWriteGuard;
use rustix::io::Errno;

use super::Binding;
use super::moves::{CONTENDED, FIRST_BACKOFF, LONGEST_BACKOFF, Placement, Retry};
use crate::mailbox::{Mail, Mailbox};
use crate::{Window, fork};

/// What has a file's locks.
#[derive(Debug)]
enum Keeper {
    /// The file's descriptor, and so nothing while that is `O_PATH`.
    Descriptor,
    Gate(Mailbox),
    /// A description that is kept beside the window, and stops the lease.
    Description(Arc<OwnedFd>),
}

/// A file's locks.
#[derive(Debug)]
pub struct Locks {
    keeper: Keeper,
    may_hold: bool,
    /// Threads that are in a system call on them.
    callers: u32,
    /// [`fork::count`] when their description or mailbox was new.
    forks: u32,
    /// Whether the program may have a duplicate of their description.
    has_duplicate: AtomicBool,
    /// When an offer last failed, and how long to leave until the next.
    refused: Option<(Instant, Duration)>,
}

impl Locks {
    /// For a description that has just been opened, or that the program has had if `is_adopted`.
    #[inline]
    pub fn new(is_adopted: bool) -> Self {
        Self {
            keeper: Keeper::Descriptor,
            may_hold: is_adopted,
            callers: 0,
            forks: fork::count(),
            has_duplicate: is_adopted.into(),
            refused: None,
        }
    }

    pub fn note_duplicate(&self) {
        self.has_duplicate.store(true, Relaxed);
    }

    /// Locks that a duplicate or a fork shares must stay in the description that it has.
    fn are_shared(&self) -> bool {
        self.has_duplicate.load(Relaxed) || self.forks != fork::count()
    }

    fn are_in(&self, file: BorrowedFd<'_>) -> bool {
        self.may_hold && !lock::held_by(file).is_ok_and(|locks| locks.is_empty())
    }

    /// Whether they keep a local file local.
    pub fn keep_local(&self, file: BorrowedFd<'_>) -> bool {
        self.callers > 0
            || lock::may_have_posix_lock(file)
            || (self.are_shared() && self.are_in(file))
    }

    /// Runs `replace`, which makes `file` an `O_PATH` descriptor, and keeps any locks.
    pub fn leave(
        &mut self,
        file: BorrowedFd<'_>,
        replace: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let kept = self.are_in(file).then(|| file.try_clone_to_owned()).transpose()?;
        replace()?;
        match kept {
            Some(kept) => self.keeper = Keeper::Description(kept.into()),
            None => *self = Self::new(false),
        }
        Ok(())
    }

    /// The description with an attached file's locks, if it has any. Once they are lost this fails
    /// for good, and so does every operation, since the file can never go local.
    pub fn description(&self) -> io::Result<Option<Arc<OwnedFd>>> {
        Ok(match &self.keeper {
            Keeper::Descriptor => None,
            Keeper::Description(file) => Some(Arc::clone(file)),
            Keeper::Gate(mailbox) => match mailbox.read()? {
                Mail::Description(file) => Some(file.into()),
                Mail::Lost if self.may_hold => {
                    return Err(io::Error::other(
                        "the file's lock was lost with the daemon; open the file again",
                    ));
                }
                Mail::Lost | Mail::NoLocks => None,
            },
        })
    }

    /// The file's descriptor now has that description, or with `is_new` one without locks.
    pub fn note_local(&mut self, is_new: bool) {
        self.keeper = Keeper::Descriptor;
        if is_new {
            *self = Self::new(false);
        }
    }

    /// Releases an attached file's locks, unless a fork shares them.
    #[inline]
    pub fn close(&mut self) {
        self.keeper = Keeper::Descriptor;
    }

    /// Takes the locks from the gate. Returns whether there are any.
    fn take_back(&mut self) -> io::Result<bool> {
        match self.description()?.filter(|file| self.callers > 0 || self.are_in(file.as_fd())) {
            Some(file) => self.keeper = Keeper::Description(file),
            None => *self = Self::new(false),
        }
        Ok(!matches!(self.keeper, Keeper::Descriptor))
    }

    /// Lets an attached file be leased, if only its locks are in the way. After a failure this does
    /// nothing for a while, unless it `is_needed`. Returns false if they can never be offered.
    pub fn offer(&mut self, window: &Window, is_needed: bool) -> bool {
        let is_early = self.refused.is_some_and(|(at, pause)| at.elapsed() < pause);
        if matches!(self.keeper, Keeper::Descriptor) || self.callers > 0 || (is_early && !is_needed)
        {
            return true;
        }
        if !matches!(&self.keeper, Keeper::Gate(mailbox) if !mailbox.has_mail()) {
            match self.take_back() {
                Ok(true) if !self.are_shared() => {}
                result => return result.is_ok_and(|has_locks| !has_locks),
            }
        }
        if let Keeper::Description(file) = &self.keeper
            && !lock::may_have_posix_lock(file.as_fd())
            && let Ok(mailbox) = Mailbox::new(window, file.as_fd())
        {
            self.keeper = Keeper::Gate(mailbox);
        }
        let is_direct = matches!(self.keeper, Keeper::Gate(_))
            && matches!(
                window.ask_about_locks(LockRequest::List, &[]),
                Ok((Reply::Route(Route::Direct), _))
            );
        let pause = self.refused.map_or(FIRST_BACKOFF, |(_, last)| LONGEST_BACKOFF.min(2 * last));
        self.refused = (!is_direct).then(|| (Instant::now(), pause));
        true
    }

    /// The gate's verdict on `op`, if it has one. `path` is the file's descriptor.
    fn ask_gate(&mut self, window: &Window, path: BorrowedFd<'_>, op: &LockOp) -> Option<Verdict> {
        if matches!(self.keeper, Keeper::Descriptor) {
            *self = Self::new(false);
            if let LockOp::Unlock(_) = op {
                return Some(Verdict { conflict: None, has_locks: false });
            }
            self.keeper = Keeper::Gate(Mailbox::new(window, path).ok()?);
        }
        let Keeper::Gate(_) = self.keeper else { return None };
        let request = LockRequest::Apply(op.clone());
        let Ok((Reply::Verdict(verdict), _)) = window.ask_about_locks(request, &[]) else {
            return None;
        };
        verdict.inspect(|verdict| self.may_hold = verdict.has_locks)
    }
}

impl Binding {
    /// Carries out an operation on the file's locks, as [`LockOp::apply`] does.
    pub fn lock(&self, op: &LockOp, wait: bool) -> io::Result<Option<Lock>> {
        if !self.is_movable() {
            return Ok(op.apply(self.file.as_fd(), wait)?);
        }
        let timer = self.timer(Operation::new(Kind::Lock, 0, 0));
        let mut placement = self.placement.write();
        let verdict = self.judge(&mut placement, op);
        let result = match (verdict, op) {
            (Some(Verdict { conflict: Some(_), .. }), LockOp::Lock(_)) if !wait => {
                Err(Errno::AGAIN.into())
            }
            (None, _) | (Some(Verdict { conflict: Some(_), .. }), LockOp::Lock(_)) => {
                self.lock_in_kernel(&mut placement, op, wait)
            }
            (Some(verdict), _) => Ok(verdict.conflict),
        };
        let was_remote = placement.window.is_some();
        drop(placement);
        if let Some(timer) = timer {
            self.record(timer.stop(1, was_remote), was_remote);
        }
        result
    }

    /// The gate's verdict, for which the file must be leased.
    fn judge(&self, placement: &mut Placement, op: &LockOp) -> Option<Verdict> {
        let Placement { window: Some(window), locks, .. } = placement else { return None };
        locks.ask_gate(window, self.file.as_fd(), op).or_else(|| {
            let may_be_leased = window.session.is_alive()
                && locks.offer(window, false)
                && (self.is_lent.load(Relaxed) || window.await_lease(true).is_direct());
            may_be_leased.then(|| locks.ask_gate(window, self.file.as_fd(), op))?
        })
    }

    /// The file goes local for this, unless a disk needs its window.
    #[inline(always)]
    fn lock_in_kernel(
        &self,
        placement: &mut RwLockWriteGuard<'_, Placement>,
        op: &LockOp,
        wait: bool,
    ) -> io::Result<Option<Lock>> {
        match placement.window.clone() {
            Some(window) if !window.session.is_alive() => {
                self.detach(placement, Reason::NoDaemon, Retry::AtOnce)?;
            }
            Some(_) if !self.is_lent.load(Relaxed) => {
                self.detach(placement, CONTENDED, Retry::BackOff)?;
            }
            Some(window) if !placement.locks.take_back()? => {
                let file = window.reopen(self.file.as_fd(), self.flags)?;
                placement.locks.keeper = Keeper::Description(file.into());
            }
            _ => {}
        }
        let beside = placement.locks.description()?;
        let file = beside.as_ref().map_or(self.file.as_fd(), AsFd::as_fd);
        placement.locks.may_hold |= matches!(op, LockOp::Lock(_));
        if !wait {
            return Ok(op.apply(file, false)?);
        }
        placement.locks.callers += 1;
        let result = RwLockWriteGuard::unlocked(placement, || op.apply(file, true));
        placement.locks.callers -= 1;
        Ok(result?)
    }

    /// As [`Locks::offer`]. A file whose locks cannot be offered is better local than relayed.
    pub(super) fn offer_locks(&self, placement: &mut Placement, is_needed: bool) {
        if let Some(window) = &placement.window
            && !placement.locks.offer(window, is_needed)
            && !self.is_lent.load(Relaxed)
        {
            let _ = self.detach(placement, Reason::Locked, Retry::Soon);
        }
    }
}
