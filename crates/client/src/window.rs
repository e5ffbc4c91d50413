//! A file that is open on a session: handing it to the daemon, and taking it back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_nvme::control::{LockRequest, Reply, Request};
use byway_nvme::losses::CounterId;
use byway_nvme::vendor::{Handle, WindowId};
use byway_os::descriptor::{proc_path, reopen};
use byway_route::{Cause, Reason, Route};
use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::session::{Session, Urgency, unexpected};
use crate::sys;

/// How long a change waits for the lease, which another client's open takes away for a moment.
const LEASE_WAIT: Duration = Duration::from_millis(2);
const WINDOW_BITS: u32 = 29;
const NSID_BITS: u32 = 11;

/// A session's serial and a handle in one word, which is never zero. The daemon refuses a command
/// for a window that has closed, so threads can share one with no more than an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowKey(pub u64);

impl WindowKey {
    fn new(serial: u32, Handle { nsid, window }: Handle) -> Option<Self> {
        let high = u64::from(serial) << NSID_BITS | u64::from(nsid);
        (nsid < 1 << NSID_BITS).then_some(Self(high << WINDOW_BITS | u64::from(window.0)))
    }

    /// The session's serial.
    #[inline]
    pub fn serial(self) -> u32 {
        (self.0 >> (WINDOW_BITS + NSID_BITS)) as u32
    }

    /// The file's handle there.
    #[inline]
    pub fn handle(self) -> Handle {
        let field = |shift: u32, bits: u32| (self.0 >> shift & ((1 << bits) - 1)) as u32;
        Handle { nsid: field(WINDOW_BITS, NSID_BITS), window: WindowId(field(0, WINDOW_BITS)) }
    }
}

/// A file that the daemon has open for this process. [`close`](Self::close) it.
#[derive(Clone, Debug)]
pub struct Window {
    /// The session that it is on.
    pub session: Arc<Session>,
    /// What its commands name it by.
    pub key: WindowKey,
    counter: CounterId,
    /// The file's count of lost writes, when the daemon took it.
    lost_writes: Option<u32>,
}

impl Window {
    /// How often an operation [waits](Self::await_lease) for a lease that others keep breaking.
    pub const MAX_LEASE_WAITS: u32 = 3;

    /// Offers the daemon an open file, unless this process would lose something by giving up its
    /// description, whose flags are `flags`.
    ///
    /// Before closing that description, ask [`has_unreported_loss`](Self::has_unreported_loss).
    pub fn open(
        session: &Arc<Session>,
        file: BorrowedFd<'_>,
        flags: OFlags,
        urgency: Urgency,
    ) -> io::Result<Result<Self, Reason>> {
        if sys::has_record_locks(file) {
            return Ok(Err(Reason::Locked));
        }
        Self::open_despite_locks(session, file, flags, urgency)
    }

    /// As [`open`](Self::open), for a caller that looks after the file's locks.
    pub(crate) fn open_despite_locks(
        session: &Arc<Session>,
        file: BorrowedFd<'_>,
        flags: OFlags,
        urgency: Urgency,
    ) -> io::Result<Result<Self, Reason>> {
        let writes = flags & OFlags::ACCMODE != OFlags::RDONLY;
        if writes && getrlimit(Resource::Fsize).current.is_some() {
            return Ok(Err(Cause::FileSizeLimit.into()));
        } else if !Self::may_reopen(file, flags) {
            return Ok(Err(Cause::CannotReopen.into()));
        }
        let (handle, counter) = match session.call_with(&Request::Open, &[file], urgency)?.0 {
            Reply::Opened(handle, counter) => (handle, counter),
            Reply::Route(Route::Kernel(reason)) => return Ok(Err(reason)),
            other => return Err(unexpected(&other)),
        };
        let Some(key) = WindowKey::new(session.serial, handle) else {
            session.call(&Request::Close(handle.window), &[])?;
            return Err(io::Error::other("the daemon has too many volumes"));
        };
        session.holdings.fetch_add(1, Relaxed);
        let lost_writes = session.lost_writes(counter);
        Ok(Ok(Self { session: Arc::clone(session), key, counter, lost_writes }))
    }

    /// Whether this process could open the file again by itself, as it must if the daemon dies.
    pub fn may_reopen(file: BorrowedFd<'_>, flags: OFlags) -> bool {
        let access = match flags & OFlags::ACCMODE {
            OFlags::RDONLY => Access::READ_OK,
            OFlags::WRONLY => Access::WRITE_OK,
            _ => Access::READ_OK | Access::WRITE_OK,
        };
        rustix::fs::accessat(rustix::fs::CWD, proc_path(file), access, AtFlags::EACCESS).is_ok()
    }

    /// Whether a description that is about to be closed knows of a lost write. The daemon's hears
    /// only of later ones. The answer is given once, so the caller must fail every later sync.
    pub fn has_unreported_loss(file: BorrowedFd<'_>) -> bool {
        sys::has_writeback_error(file)
    }

    fn id(&self) -> WindowId {
        self.key.handle().window
    }

    pub(crate) fn ask_about_locks(
        &self,
        request: LockRequest,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.session.call(&Request::Lock(self.id(), request), fds)
    }

    fn ask_route(&self, request: &Request) -> Route {
        match self.session.call(request, &[]) {
            Ok((Reply::Route(route), _)) => route,
            _ => Route::Kernel(Reason::NoDaemon),
        }
    }

    /// Tries for the lease, which needs every description of the file to be closed. With
    /// `needs_lease`, a change fails with [`NoLease`](crate::Failure::NoLease) whenever there is none.
    pub fn attach(&self, needs_lease: bool) -> Route {
        self.ask_route(&Request::Attach { window: self.id(), needs_lease })
    }

    /// Tries for the lease too, and names the process that is in the way, which takes longer.
    pub fn route(&self) -> Route {
        self.ask_route(&Request::Route(self.id()))
    }

    /// Has the file's read cache given memory. Returns whether that is over, or not to be.
    pub fn reserve_cache(&self) -> bool {
        let reply = self.session.call(&Request::Reserve(self.id()), &[]);
        !matches!(reply, Ok((Reply::Reserved(false), _)))
    }

    /// Asks other clients to give up their descriptors, if `route` says that one is in the way.
    pub fn recall(&self, route: &Route) {
        if matches!(route, Route::Kernel(Reason::OpenElsewhere { .. })) {
            let _ = self.session.call(&Request::Recall(self.id()), &[]);
        }
    }

    /// Waits a moment for the lease, after a change was refused for want of it.
    pub fn await_lease(&self, recall: bool) -> Route {
        let (start, mut route) = (Instant::now(), self.attach(true));
        if recall {
            self.recall(&route);
        }
        while matches!(route, Route::Kernel(Reason::OpenElsewhere { .. } | Reason::Cached))
            && start.elapsed() < LEASE_WAIT
        {
            std::thread::sleep(start.elapsed() / 2);
            route = self.attach(true);
        }
        route
    }

    /// A new description of the file, of which `path` is an `O_PATH` descriptor. It comes from the
    /// daemon if this process may no longer open the file.
    pub fn reopen(&self, path: BorrowedFd<'_>, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        // The open must wait for the lease to be released.
        let file = reopen(path, flags - OFlags::NONBLOCK).or_else(|errno| {
            let reply = (errno != Errno::MFILE)
                .then(|| self.session.call(&Request::Reopen(self.id()), &[path]).ok());
            reply.flatten().and_then(|(_, mut fds)| fds.pop()).ok_or(errno)
        })?;
        sys::set_flags(file.as_fd(), flags).map(|()| file)
    }

    /// Closes the window. Whether or not the daemon answers, none of its commands can land after a
    /// write that this process now makes itself.
    ///
    /// Returns whether the file lost a write while the daemon had it. A new description does not
    /// report that, so the caller must fail every later sync.
    #[must_use]
    pub fn close(self) -> bool {
        let session = &self.session;
        if session.call(&Request::Close(self.id()), &[]).is_err() && session.owner.is_this_process()
        {
            session.end();
            session.wait(None, None);
        }
        session.holdings.fetch_sub(1, Relaxed);
        session.lost_writes(self.counter) != self.lost_writes
    }
}
