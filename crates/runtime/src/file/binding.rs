//! Who serves an open file, the daemon or this process itself, and the moves between the two.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use byway_nvme::control::{Cause, Reason, Reply, Request, Route, Step};
use byway_nvme::descriptor::{proc_path, reopen};
use byway_nvme::vendor::{Handle, WindowId};
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::Runtime;
use crate::blocking::{self, Blocking};
use crate::channel::Failure;
use crate::runtime::RETRY;
use crate::session::{Session, unexpected};
use crate::sys;

/// How long a file that the daemon has turned down stays local before it is offered again.
const REFUSED_RETRY: Duration = Duration::from_secs(2);
/// Marks a file that is local for a run of small writes. No caller sees it, since asking ends the run.
const GROWING: Reason = Reason::AppendOnly;
const WINDOW_BITS: u32 = 29;
const NSID_BITS: u32 = 11;

/// A session's serial and a handle in one word, which is not zero, if they fit.
pub fn pack(serial: u32, Handle { nsid, window }: Handle) -> Option<u64> {
    let high = u64::from(serial) << NSID_BITS | u64::from(nsid);
    (nsid < 1 << NSID_BITS).then_some(high << WINDOW_BITS | u64::from(window.0))
}

#[inline]
pub fn unpack(packed: u64) -> (u32, Handle) {
    let field = |shift: u32, bits: u32| (packed >> shift & ((1 << bits) - 1)) as u32;
    let handle =
        Handle { nsid: field(WINDOW_BITS, NSID_BITS), window: WindowId(field(0, WINDOW_BITS)) };
    ((packed >> (WINDOW_BITS + NSID_BITS)) as u32, handle)
}

fn may_reopen(fd: BorrowedFd<'_>, flags: OFlags) -> bool {
    let access = match flags & OFlags::ACCMODE {
        OFlags::RDONLY => Access::READ_OK,
        OFlags::WRONLY => Access::WRITE_OK,
        _ => Access::READ_OK | Access::WRITE_OK,
    };
    rustix::fs::accessat(rustix::fs::CWD, proc_path(fd), access, AtFlags::EACCESS).is_ok()
}

/// What this process would lose by giving up its description of a file, if anything.
pub fn objection(fd: BorrowedFd<'_>, flags: OFlags) -> Option<Reason> {
    let cause = if sys::has_record_locks(fd) {
        return Some(Reason::Locked);
    } else if flags & OFlags::ACCMODE != OFlags::RDONLY
        && getrlimit(Resource::Fsize).current.is_some()
    {
        Cause::FileSizeLimit
    } else if !may_reopen(fd, flags) {
        Cause::CannotReopen
    } else {
        return None;
    };
    Some(cause.into())
}

/// A new description of a window's file, from the daemon if this process may no longer open it.
pub fn reopen_remote(
    session: &Session,
    handle: Handle,
    path: BorrowedFd<'_>,
    flags: OFlags,
) -> rustix::io::Result<OwnedFd> {
    reopen(path, flags).or_else(|denied| {
        let reply = session.call(&Request::Reopen(handle.window), &[path]);
        reply.ok().and_then(|(_, mut fds)| fds.pop()).ok_or(denied)
    })
}

/// Closes a window. Whether or not the daemon answers, none of the window's commands can land
/// after a write that this process now makes itself.
pub fn close_remote(session: &Session, handle: Handle) {
    if session.call(&Request::Close(handle.window), &[]).is_err() && session.owner.is_this_process()
    {
        session.end();
        session.wait(None, None);
    }
}

fn is_alone(session: &Session, file: &fs::File, has_window: bool) -> bool {
    let reply = session.call(&Request::IsShared { has_window }, &[file.as_fd()]);
    matches!(reply, Ok((Reply::Shared(false), _)))
}

/// A file that the daemon serves. The process keeps only an `O_PATH` descriptor, which does not
/// stop the daemon's lease.
#[derive(Debug)]
struct Remote {
    session: Arc<Session>,
    handle: Handle,
    path: Arc<fs::File>,
    /// The session's count of the file's lost writes, when it took the file.
    losses: Option<u32>,
    counter: byway_nvme::losses::CounterId,
}

#[derive(Debug)]
enum State {
    Local { file: Arc<fs::File>, reason: Reason, retry_at: Instant },
    Remote(Remote),
}

/// Where to send the next operation.
pub enum Server {
    Local(Arc<fs::File>),
    Remote(Arc<Session>, Handle),
}

/// An open file that can move between the daemon and the local route.
#[derive(Debug)]
pub struct Binding {
    /// The session's serial, NSID and window in one word, for use without the lock; zero if local.
    packed: AtomicU64,
    state: RwLock<State>,
    runtime: Runtime,
    /// The flags for a new description like the first.
    flags: OFlags,
    device: u64,
    /// Whether a write was lost on a route that the file has since left, and that cannot report it.
    lost_write: AtomicBool,
    /// Whether the local description may hold a lock, and so must be kept.
    locked: AtomicBool,
    /// Threads that are waiting for a lock on the local description.
    lockers: AtomicU32,
}

impl Binding {
    /// Offers `file` to the daemon. Fails only if that puts the user over a limit.
    pub fn new(
        runtime: &Runtime,
        file: fs::File,
        flags: OFlags,
        metadata: &fs::Metadata,
        locked: bool,
    ) -> io::Result<Self> {
        let kept = OFlags::ACCMODE
            | OFlags::APPEND
            | OFlags::SYNC
            | OFlags::DSYNC
            | OFlags::DIRECT
            | OFlags::NOATIME;
        let state = RwLock::new(State::Local {
            file: Arc::new(file),
            reason: Reason::NoDaemon,
            retry_at: Instant::now(),
        });
        let binding = Self {
            packed: 0.into(),
            state,
            runtime: runtime.clone(),
            flags: flags & kept,
            device: metadata.dev(),
            lost_write: false.into(),
            locked: locked.into(),
            lockers: 0.into(),
        };
        binding.attach(&mut binding.state.write(), false)?;
        Ok(binding)
    }

    /// The serial of the file's session, which is zero on the local route, and its handle there.
    #[inline]
    pub fn peek(&self) -> (u32, Handle) {
        unpack(self.packed.load(Acquire))
    }

    /// Runs an operation by whichever route the file is on, and again by another if that one goes.
    #[inline]
    pub fn run<A, T>(
        &self,
        argument: &mut A,
        remote: impl Fn(&mut A, &mut Blocking, Handle) -> Result<T, Failure>,
        local: impl FnOnce(&mut A, &fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let (serial, handle) = self.peek();
        match blocking::with_own(serial, |queue| remote(argument, queue, handle)) {
            Some(Ok(value)) => Ok(value),
            Some(Err(Failure::Io(error))) => Err(error),
            Some(Err(Failure::Gone)) | None => self.run_slowly(argument, remote, local),
        }
    }

    #[inline(never)]
    fn run_slowly<A, T>(
        &self,
        argument: &mut A,
        remote: impl Fn(&mut A, &mut Blocking, Handle) -> Result<T, Failure>,
        local: impl FnOnce(&mut A, &fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut refused = None;
        loop {
            let (session, handle) = match self.server()? {
                Server::Local(file) => return local(argument, &file),
                Server::Remote(session, handle) => (session, handle),
            };
            if refused.replace((session.serial, handle)) == Some((session.serial, handle)) {
                return Err(Errno::BADF.into());
            }
            match blocking::with_any(&session, self.runtime.spares(), |queue| {
                remote(argument, queue, handle)
            }) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(Failure::Io(error))) => return Err(error),
                Ok(Err(Failure::Gone)) => {}
                Err(_) if !session.is_alive() => {}
                Err(error) => {
                    let reason = Step::Queue.failed(error).into();
                    return local(argument, &*self.go_local(reason, REFUSED_RETRY)?);
                }
            }
        }
    }

    /// Who serves the file now, after any move that is due.
    pub fn server(&self) -> io::Result<Server> {
        match &*self.state.read() {
            State::Local { file, retry_at, .. } if Instant::now() < *retry_at => {
                return Ok(Server::Local(Arc::clone(file)));
            }
            State::Remote(remote) if remote.session.is_alive() => {
                return Ok(Server::Remote(Arc::clone(&remote.session), remote.handle));
            }
            _ => {}
        }
        self.revisit(false)
    }

    /// Leaves a session that has ended, and joins one if there is one.
    fn revisit(&self, insist: bool) -> io::Result<Server> {
        let mut state = self.state.write();
        if matches!(&*state, State::Remote(remote) if !remote.session.is_alive()) {
            self.detach(&mut state, Reason::NoDaemon, Duration::ZERO)?;
        }
        // A file that was already open goes on locally even at the user's limit.
        let _ = self.attach(&mut state, insist);
        Ok(match &*state {
            State::Local { file, .. } => Server::Local(Arc::clone(file)),
            State::Remote(remote) => Server::Remote(Arc::clone(&remote.session), remote.handle),
        })
    }

    pub fn route(&self) -> Route {
        // The first round may only find out that the daemon has been restarted.
        for _ in 0..2 {
            if let Ok(Server::Remote(session, handle)) = self.revisit(true)
                && let Ok((Reply::Route(route), _)) =
                    session.call(&Request::Route(handle.window), &[])
            {
                return route;
            } else if let State::Local { reason, .. } = &*self.state.read() {
                return Route::Kernel(reason.clone());
            }
        }
        Route::Kernel(Reason::NoDaemon)
    }

    pub fn has_lost_write(&self) -> bool {
        self.lost_write.load(Relaxed)
    }

    /// A descriptor of the file that is good at least for `fstat` and [`proc_path`].
    pub fn descriptor(&self) -> Arc<fs::File> {
        match &*self.state.read() {
            State::Local { file, .. } | State::Remote(Remote { path: file, .. }) => {
                Arc::clone(file)
            }
        }
    }

    /// An ordinary descriptor. The file stays local for `stay` at least.
    pub fn go_local(&self, reason: Reason, stay: Duration) -> io::Result<Arc<fs::File>> {
        self.detach(&mut self.state.write(), reason, stay)
    }

    /// Goes local for a run of small writes, unless someone else has the file. Its next other use ends that.
    pub fn start_growing(&self) -> bool {
        let mut state = self.state.write();
        matches!(&*state, State::Remote(remote) if is_alone(&remote.session, &remote.path, true))
            && self.detach(&mut state, GROWING, Duration::ZERO).is_ok()
    }

    /// The file's descriptor, while it is local for such a run.
    pub fn growing_descriptor(&self) -> Option<Arc<fs::File>> {
        match &*self.state.read() {
            State::Local { file, reason: GROWING, .. } => Some(Arc::clone(file)),
            _ => None,
        }
    }

    /// Returns whether the run goes on. It ends unless it `is_brisk` and no other client has come.
    pub fn keep_growing(&self, is_brisk: bool) -> bool {
        let Some(file) = self.growing_descriptor() else { return false };
        if is_brisk
            && self.runtime.session(false).is_none_or(|session| is_alone(&session, &file, false))
        {
            return true;
        }
        drop(file);
        let _ = self.revisit(false);
        false
    }

    /// Whether this process could open the file again by itself, as it must if the daemon dies.
    pub fn may_reopen(&self, fd: BorrowedFd<'_>) -> bool {
        may_reopen(fd, self.flags)
    }

    fn detach(
        &self,
        state: &mut State,
        reason: Reason,
        stay: Duration,
    ) -> io::Result<Arc<fs::File>> {
        let file = match &*state {
            State::Local { file, .. } => Arc::clone(file),
            State::Remote(Remote { session, handle, path, losses, counter }) => {
                let file = reopen_remote(session, *handle, path.as_fd(), self.flags)?;
                self.packed.store(0, Release);
                close_remote(session, *handle);
                self.lost_write.fetch_or(session.losses(*counter) != *losses, Relaxed);
                Arc::new(file.into())
            }
        };
        *state = State::Local { file: Arc::clone(&file), reason, retry_at: Instant::now() + stay };
        Ok(file)
    }

    /// Hands a local file to the daemon, or records why not.
    fn attach(&self, state: &mut State, insist: bool) -> io::Result<()> {
        let State::Local { file, reason, retry_at } = state else { return Ok(()) };
        if !insist && Instant::now() < *retry_at {
            return Ok(());
        }
        let offer = self.offer(file, insist);
        let Ok(Ok(remote)) = offer else {
            let (why, error) = match offer {
                Ok(Err(why)) => (why, None),
                Err(error) if error.kind() != io::ErrorKind::ConnectionAborted => {
                    (Step::Attach.failed(&error).into(), Some(error))
                }
                _ => (Reason::NoDaemon, None),
            };
            *retry_at = Instant::now()
                + if matches!(why, Reason::NoDaemon | Reason::Locked) {
                    RETRY
                } else {
                    REFUSED_RETRY
                };
            *reason = why;
            return error
                .filter(|error| error.kind() == io::ErrorKind::QuotaExceeded)
                .map_or(Ok(()), Err);
        };
        let (session, handle) = (Arc::clone(&remote.session), remote.handle);
        // This closes our description, so that the daemon can take its lease. An operation that is
        // still using it only delays that.
        *state = State::Remote(remote);
        let _ = session.call(&Request::Attach { window: handle.window, needs_lease: false }, &[]);
        self.packed.store(pack(session.serial, handle).unwrap_or(0), Release);
        Ok(())
    }

    fn offer(&self, file: &Arc<fs::File>, insist: bool) -> io::Result<Result<Remote, Reason>> {
        let Some(session) = self.runtime.session(insist) else { return Ok(Err(Reason::NoDaemon)) };
        let fd = file.as_fd();
        let refusal = if !session.serves(self.device) {
            Reason::NotServed
        } else if self.locked.load(Relaxed) || self.lockers.load(Relaxed) > 0 {
            Reason::Locked
        } else if let Some(reason) = objection(fd, self.flags) {
            reason
        } else {
            let path = Arc::new(reopen(fd, OFlags::PATH)?.into());
            return match session.call(&Request::Open, &[fd])?.0 {
                Reply::Opened(handle, counter) => {
                    let losses = session.losses(counter);
                    // The daemon's description hears of later failures; only ours may know of earlier ones.
                    self.lost_write.fetch_or(sys::has_writeback_error(fd), Relaxed);
                    Ok(Ok(Remote { session, handle, path, losses, counter }))
                }
                Reply::Route(Route::Kernel(reason)) => Ok(Err(reason)),
                other => Err(unexpected(&other)),
            };
        };
        Ok(Err(refusal))
    }

    /// Takes a lock with `lock`, on a description that is then kept until [`unlock`](Self::unlock).
    pub fn lock<E>(
        &self,
        lock: impl FnOnce(&fs::File) -> Result<(), E>,
    ) -> io::Result<Result<(), E>> {
        let mut state = self.state.write();
        let file = self.detach(&mut state, Reason::Locked, RETRY)?;
        self.lockers.fetch_add(1, Relaxed);
        let result = RwLockWriteGuard::unlocked(&mut state, || lock(&file));
        self.lockers.fetch_sub(1, Relaxed);
        self.locked.fetch_or(result.is_ok(), Relaxed);
        Ok(result)
    }

    /// The file stays local a little longer, in case it is locked again.
    pub fn unlock(&self) -> io::Result<()> {
        let State::Local { file, retry_at, .. } = &mut *self.state.write() else { return Ok(()) };
        file.unlock()?;
        self.locked.store(false, Relaxed);
        *retry_at = Instant::now() + RETRY;
        Ok(())
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let State::Remote(remote) = self.state.get_mut() {
            let _ = remote.session.call(&Request::Close(remote.handle.window), &[]);
        }
    }
}
