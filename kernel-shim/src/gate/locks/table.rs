//! One file's lock holders, and the moves of their locks between the kernel and the gate.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use byway_nvme::control::Verdict;
use byway_os::descriptor::reopen;
use byway_os::lock::{self, Lock, LockKind, LockOp, Target};
use byway_os::socket;
use parking_lot::{Condvar, Mutex};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use slab::Slab;

use super::set::LockSet;
use crate::gate::Message;
use crate::gate::child::Daemon;
use crate::pool::STALL;
use crate::sys::{has_event, lease};

/// A holder with more ranges than this keeps them in the kernel, which charges it for the memory.
const MAX_LOCKS: usize = 1024;

/// Where a holder's locks are.
enum Place {
    /// Only in its `LockSet`.
    Listed,
    /// In a description that the client has too, and relies on until it has the mailbox.
    Offered(Arc<OwnedFd>),
    /// In a description that only the gate has.
    Parked(Arc<OwnedFd>),
    /// The gate has done with them.
    Returned,
}

/// One open file of a client's.
pub struct Holder {
    client: u64,
    mailbox: Arc<UnixStream>,
    /// On the client's mount.
    path: OwnedFd,
    flags: OFlags,
    locks: LockSet,
    place: Place,
}

impl Holder {
    /// `file` is an offered description, or else an `O_PATH` descriptor.
    pub fn new(
        client: u64,
        mailbox: &Arc<UnixStream>,
        file: OwnedFd,
        flags: OFlags,
    ) -> io::Result<Self> {
        let (path, locks, place) = if rustix::fs::fcntl_getfl(&file)?.contains(OFlags::PATH) {
            (file, Vec::new(), Place::Listed)
        } else {
            let path = reopen(file.as_fd(), OFlags::PATH)?;
            (path, lock::held_by(file.as_fd())?, Place::Offered(file.into()))
        };
        if locks.len() > MAX_LOCKS {
            return Err(Errno::NOLCK.into());
        }
        Ok(Self { client, mailbox: Arc::clone(mailbox), path, flags, locks: LockSet(locks), place })
    }

    /// Whether every process that had the mailbox has closed it.
    fn has_closed(&self) -> bool {
        has_event(&self.mailbox, PollFlags::empty())
    }

    fn is_listed(&self) -> bool {
        matches!(self.place, Place::Listed)
    }

    fn needs_description(&self) -> bool {
        !self.locks.is_empty() && !self.has_closed()
    }

    fn may_take(&self, lock: &Lock) -> bool {
        let refused = if lock.kind == LockKind::Shared { OFlags::WRONLY } else { OFlags::RDONLY };
        self.locks.0.len() < MAX_LOCKS
            && (lock.target == Target::File || self.flags & OFlags::ACCMODE != refused)
    }

    fn lock_on(&self, file: BorrowedFd<'_>) -> Result<(), Errno> {
        let mut locks = self.locks.0.iter().cloned();
        locks.try_for_each(|lock| LockOp::Lock(lock).apply(file, false).map(drop))
    }

    /// A new description with its locks.
    fn open(&self) -> Result<Arc<OwnedFd>, Errno> {
        let file = reopen(self.path.as_fd(), self.flags)?;
        self.lock_on(file.as_fd()).map(|()| file.into())
    }

    /// Sends the mailbox its one message: a byte that counts the descriptions that come with it.
    /// Returns false if that has lost a lock.
    fn send(&mut self) -> bool {
        let sent = match std::mem::replace(&mut self.place, Place::Returned) {
            Place::Returned => true,
            Place::Listed => {
                self.locks.is_empty() && socket::send(&self.mailbox, &[0], &[]).is_ok()
            }
            Place::Offered(file) | Place::Parked(file) => {
                socket::send(&self.mailbox, &[1], &[file.as_fd()]).is_ok()
            }
        };
        let is_safe = sent || !self.needs_description();
        let _ = self.mailbox.shutdown(Shutdown::Both);
        is_safe
    }
}

/// One file's holders.
pub struct Table {
    holders: Mutex<Slab<Holder>>,
    holder_left: Condvar,
    daemon: Arc<Daemon>,
}

impl Table {
    pub fn new(daemon: Arc<Daemon>) -> Arc<Self> {
        Arc::new(Self { holders: Mutex::default(), holder_left: Condvar::new(), daemon })
    }

    pub fn add(&self, holder: Holder) -> usize {
        self.holders.lock().insert(holder)
    }

    /// For a holder whose window has closed.
    pub fn remove(&self, id: usize) {
        let mut holders = self.holders.lock();
        self.return_one(&mut holders, id);
        holders.remove(id);
        self.holder_left.notify_all();
    }

    /// The client has shut its mailbox down to ask for its locks, or has closed it.
    pub fn on_hang_up(&self, id: usize) {
        let mut holders = self.holders.lock();
        // A dead client's listed locks stay until its commands have ended.
        if !(holders[id].is_listed() && holders[id].has_closed()) {
            self.return_one(&mut holders, id);
        }
    }

    /// Someone is about to get a description, with which it could take locks.
    pub fn on_open(&self) {
        self.return_all(&mut self.holders.lock());
    }

    fn return_one(&self, holders: &mut Slab<Holder>, id: usize) {
        if holders[id].needs_description() {
            self.return_all(holders);
        } else {
            holders[id].send();
        }
    }

    /// Every lock is the kernel's before any holder has a description.
    fn return_all(&self, holders: &mut Slab<Holder>) {
        for (_, holder) in holders.iter_mut() {
            if holder.is_listed()
                && holder.needs_description()
                && let Ok(file) = holder.open()
            {
                holder.place = Place::Parked(file);
            }
        }
        for (_, holder) in holders {
            if !holder.send() {
                let _ = self.daemon.send(&Message::LostLock(holder.client), &[]);
            }
        }
    }

    /// Judges an operation as the kernel would, or with `None` leaves it to the kernel.
    pub fn apply(&self, id: usize, op: LockOp) -> Option<Verdict> {
        let mut holders = self.holders.lock();
        let conflict = loop {
            let allowed =
                if let LockOp::Lock(lock) = &op { holders[id].may_take(lock) } else { true };
            let has_room = holders[id].locks.0.len() <= MAX_LOCKS;
            if !(holders[id].is_listed() && op.target().is_valid() && allowed && has_room) {
                return None;
            }
            let (LockOp::Lock(wanted) | LockOp::Query(wanted)) = &op else { break None };
            let mut others = holders.iter().filter(|(other, it)| *other != id && it.is_listed());
            let found = others.find_map(|(other, it)| Some((other, it.locks.conflict(wanted)?)));
            let Some((other, lock)) = found else { break None };
            if !holders[other].has_closed() {
                break Some(lock.clone());
            }
            // Its writes in flight end first, unless it is this client's, which closes it next.
            if holders[other].client == holders[id].client {
                holders[other].send();
            } else if self.holder_left.wait_for(&mut holders, STALL).timed_out() {
                return None;
            }
        };
        let locks = &mut holders[id].locks;
        match (op, &conflict) {
            (LockOp::Lock(lock), None) => locks.insert(lock),
            // `flock` releases the old lock before it looks for conflicts.
            (LockOp::Lock(Lock { target: target @ Target::File, .. }), Some(_))
            | (LockOp::Unlock(target), _) => locks.remove(&target),
            _ => {}
        }
        Some(Verdict { conflict, has_locks: !locks.is_empty() })
    }

    /// Lists the parked locks, the holder `id`'s now among them, if the file has no other description.
    ///
    /// The lease that shows this is of one description. Shared locks can be moved to one with no gap
    /// between, but an exclusive lock cannot. So that must be its file's only holder.
    pub fn list(&self, id: usize) {
        let mut holders = self.holders.lock();
        if let Place::Offered(file) = &holders[id].place {
            holders[id].place = Place::Parked(Arc::clone(file));
        }
        let is_parked = |holder: &Holder| matches!(holder.place, Place::Parked(_));
        let has_others = holders.iter().any(|(_, it)| !is_parked(it) && !it.locks.is_empty());
        let mut parked: Vec<_> =
            holders.iter_mut().map(|(_, it)| it).filter(|it| is_parked(it)).collect();
        let is_shared = parked.iter().all(|holder| holder.locks.is_shared());
        let is_listed = match &mut parked[..] {
            [] => true,
            [holder] => list_alone(holder),
            parked => is_shared && list_shared(parked),
        };
        // Shared locks wait here for the other holders to offer theirs.
        if !(is_listed || (is_shared && has_others)) {
            self.return_all(&mut holders);
        }
    }
}

fn list_alone(holder: &mut Holder) -> bool {
    let Place::Parked(file) = &holder.place else { return false };
    let is_alone = lease::is_only_description(file.as_fd());
    if is_alone {
        // A child on its way to `execve` may keep the description for a moment.
        for target in [Target::File, Target::Bytes(0..lock::END)] {
            let _ = LockOp::Unlock(target).apply(file.as_fd(), false);
        }
        holder.place = Place::Listed;
    }
    is_alone
}

fn list_shared(holders: &mut [&mut Holder]) -> bool {
    let Ok(union) = reopen(holders[0].path.as_fd(), OFlags::RDONLY).map(Arc::new) else {
        return false;
    };
    if holders.iter().any(|holder| holder.lock_on(union.as_fd()).is_err()) {
        return false;
    }
    holders.iter_mut().for_each(|holder| holder.place = Place::Listed);
    let is_alone = lease::is_only_description(union.as_fd());
    for holder in holders.iter_mut().filter(|_| !is_alone) {
        // Too many locks, on a description that cannot write, are safer than none.
        holder.place = Place::Parked(holder.open().unwrap_or_else(|_| Arc::clone(&union)));
    }
    is_alone
}
