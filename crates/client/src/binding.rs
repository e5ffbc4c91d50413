//! An open file that moves between the local and the direct route, and running operations on it.
//!
//! The file keeps one descriptor number for life. While the daemon has the file, that number holds
//! an `O_PATH` description, which does not stop the lease. So a local operation needs no lock: if
//! it races with a move it fails with `EBADF`, and runs again.

mod cached;
mod locks;
mod moves;
mod position;

use std::fs;
use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use byway_nvme::vendor::Handle;
use byway_route::{Cause, Operation, Policy, Reason, Step};
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use spin::mutex::SpinMutex;

use self::moves::{NEVER, Placement, Retry};
use self::position::Position;
use crate::command::final_result;
use crate::sample::{self, Timer};
use crate::{BlockingQueue, Client, Failure, ReadCache, Urgency, Window, WindowKey, recall};

/// Which route the opener wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    /// Whichever the cost model finds faster.
    Faster,
    /// Direct, except for runs of growing writes.
    Direct,
    /// Direct, whatever it costs.
    AlwaysDirect,
}

/// A result, and the route that it came by.
#[derive(Debug)]
pub struct Served<T> {
    /// The result.
    pub result: io::Result<T>,
    /// Whether the daemon had a part in it.
    pub was_remote: bool,
}

/// A regular file on a block device.
#[derive(Clone, Copy, Debug)]
struct Identity {
    device: u64,
    inode: u64,
}

/// An open file, on whichever route.
#[derive(Debug)]
pub struct Binding {
    /// A [`WindowKey`], or zero while the file is local.
    key: AtomicU64,
    /// When a local file's next use is to attach it, on the coarse clock.
    retry_at: AtomicU64,
    file: fs::File,
    /// The flags for a new description like the first.
    flags: OFlags,
    preference: Preference,
    /// Whether a queue, a chain or a preallocation has asked for the direct route.
    was_asked: AtomicBool,
    /// Whether a disk uses its window, which must then stay open.
    is_lent: AtomicBool,
    /// The `errno` of a lost write, which every later sync repeats; zero if there was none.
    failure: AtomicI32,
    /// `None` for a file that can never leave the local route. Short-lived files are never asked.
    identity: OnceLock<Option<Identity>>,
    client: Arc<Client>,
    position: Position,
    /// Only a file with an identity has this locked for writing.
    placement: RwLock<Placement>,
    policy: SpinMutex<Policy>,
    cache: ReadCache,
}

/// The owner of a [`Binding`]. The file is closed by the time that this has been dropped.
#[derive(Debug)]
pub struct OwnedBinding(Option<Arc<Binding>>);

impl OwnedBinding {
    /// Takes a description that has `flags`: a new one, or an adopted one, which may have duplicates.
    /// Fails only if the direct route is preferred, and puts the user over a limit.
    #[inline]
    pub fn new(
        client: &Arc<Client>,
        (file, flags): (fs::File, OFlags),
        is_adopted: bool,
        preference: Preference,
    ) -> io::Result<Self> {
        let dropped = OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::NOFOLLOW;
        let flags = flags - dropped - OFlags::TMPFILE;
        let is_uncached = flags.contains(OFlags::DIRECT);
        let preference = if is_uncached { Preference::AlwaysDirect } else { preference };
        let policy = Policy::new(sample::coarse_now(), preference != Preference::Faster);
        let binding = Arc::new(Binding {
            key: 0.into(),
            retry_at: NEVER.into(),
            file,
            flags,
            preference,
            was_asked: false.into(),
            is_lent: false.into(),
            failure: 0.into(),
            identity: OnceLock::new(),
            client: Arc::clone(client),
            position: Position::new(is_adopted),
            placement: RwLock::new(Placement::new(is_adopted)),
            policy: SpinMutex::new(policy),
            cache: ReadCache::new(),
        });
        if client.can_connect() {
            client.registry.add(&binding);
            recall::listen(client);
        }
        let owned = Self(Some(binding));
        if preference != Preference::Faster && owned.is_movable() {
            owned.attach(&mut owned.placement.write(), Urgency::Optional, true)?;
        }
        Ok(owned)
    }

    /// The file as `std` would have it. No descriptor of a local file is closed, which would drop the
    /// process's record locks. Only dropping may follow.
    pub fn take_file(&mut self) -> io::Result<fs::File> {
        let mut binding = self.take().expect("it is there until it is dropped");
        let restored = binding.give_up_position(|_| binding.restore_flags());
        binding.placement.get_mut().close();
        restored.map(|()| binding.file)
    }

    /// Closes all but the descriptor, and returns that. Only dropping may follow.
    #[inline(never)]
    pub fn close(&mut self) -> Option<fs::File> {
        let mut binding = self.take()?;
        binding.placement.get_mut().close();
        Some(binding.file)
    }

    /// Waits for the recall thread, which may be looking at the file.
    #[inline]
    fn take(&mut self) -> Option<Binding> {
        let mut shared = self.0.take()?;
        loop {
            match Arc::try_unwrap(shared) {
                Ok(binding) => return Some(binding),
                Err(still_shared) => shared = still_shared,
            }
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

impl Deref for OwnedBinding {
    type Target = Binding;

    #[inline]
    fn deref(&self) -> &Binding {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl Drop for OwnedBinding {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.close();
        }
    }
}

#[inline]
fn is_errno<T>(result: &io::Result<T>, errno: Errno) -> bool {
    result.as_ref().is_err_and(|error| error.raw_os_error() == Some(errno.raw_os_error()))
}

impl Binding {
    /// The flags that it was opened with.
    #[inline]
    pub fn flags(&self) -> OFlags {
        self.flags
    }

    /// Its descriptor, which is good at least for `fstat`, and for anything if it is not
    /// [movable](Self::is_movable).
    #[inline]
    pub fn descriptor(&self) -> &fs::File {
        &self.file
    }

    /// Its window, unless it is local.
    #[inline]
    pub fn key(&self) -> Option<WindowKey> {
        Some(WindowKey(self.key.load(Acquire))).filter(|key| key.0 != 0)
    }

    /// Whether it could ever leave the local route. The first call asks the kernel.
    #[inline]
    pub fn is_movable(&self) -> bool {
        self.identity().is_some()
    }

    #[inline]
    fn identity(&self) -> Option<Identity> {
        let status =
            || self.reason_to_stay().is_none().then(|| rustix::fs::fstat(&self.file).ok())?;
        *self.identity.get_or_init(|| self.identify(&status()?))
    }

    /// Its size. The one `fstat` also says whether it is movable.
    pub fn size(&self) -> io::Result<u64> {
        let status = rustix::fs::fstat(&self.file)?;
        self.identity.get_or_init(|| self.identify(&status));
        Ok(status.st_size as u64)
    }

    fn identify(&self, status: &rustix::fs::Stat) -> Option<Identity> {
        // File systems with no device, such as procfs, may give positions a meaning of their own.
        let is_on_device = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile
            && rustix::fs::major(status.st_dev) != 0;
        (is_on_device && self.reason_to_stay().is_none())
            .then_some(Identity { device: status.st_dev, inode: status.st_ino })
    }

    /// What keeps it local for good, as far as that is known without asking the kernel.
    fn reason_to_stay(&self) -> Option<Reason> {
        if !self.client.can_connect() {
            Some(Reason::NoDaemon)
        } else if self.flags & (OFlags::ACCMODE | OFlags::APPEND) == OFlags::WRONLY | OFlags::APPEND
        {
            Some(Reason::AppendOnly)
        } else {
            self.flags.contains(OFlags::PATH).then(|| Cause::NotRegular.into())
        }
    }

    /// Runs an operation by whichever route the file is on, and again by another if that one goes.
    /// Both ways may borrow `argument`. The cost model hears of it as `operation`.
    #[inline(always)]
    pub fn run<A, T>(
        &self,
        operation: Option<Operation>,
        argument: &mut A,
        remote: impl Fn(&mut A, &mut BlockingQueue, Handle) -> Result<T, Failure>,
        local: impl Fn(&mut A, &fs::File) -> io::Result<T>,
    ) -> Served<T> {
        let (timer, mut was_relayed) = (operation.and_then(|it| self.timer(it)), false);
        let first_try = match self.key() {
            None if self.is_attach_due() => None,
            None => self.try_locally(|file| local(argument, file)),
            Some(key) => self
                .client
                .queues
                .with_free(key.serial(), |queue| {
                    let result = final_result(remote(argument, queue, key.handle()))?;
                    was_relayed = queue.was_relayed();
                    Some(Served { result, was_remote: true })
                })
                .flatten(),
        };
        match first_try {
            Some(served) => {
                if let (Some(timer), true) = (timer, served.result.is_ok()) {
                    self.record(timer.stop(1, was_relayed), served.was_remote);
                }
                served
            }
            None => self.run_slowly(timer, argument, &remote, &local),
        }
    }

    /// Makes a system call on the file, unless it is not local or the call must be made again.
    #[inline(always)]
    pub fn try_locally<T>(
        &self,
        call: impl FnOnce(&fs::File) -> io::Result<T>,
    ) -> Option<Served<T>> {
        let result = call(&self.file);
        let is_final =
            result.is_ok() || !(is_errno(&result, Errno::BADF) || self.is_alignment_error(&result));
        is_final.then_some(Served { result, was_remote: false })
    }

    fn is_alignment_error<T>(&self, result: &io::Result<T>) -> bool {
        self.flags.contains(OFlags::DIRECT) && is_errno(result, Errno::INVAL)
    }

    /// Makes a system call on a description that cannot move meanwhile.
    ///
    /// The device needs no alignment, so the local route must need none either. A description with
    /// `O_DIRECT` therefore loses that flag at its first unaligned transfer.
    pub fn call_ordinary<T>(
        &self,
        mut call: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let result = call(&self.file);
        if self.is_alignment_error(&result) {
            let flags = rustix::fs::fcntl_getfl(&self.file)?;
            rustix::fs::fcntl_setfl(&self.file, flags - OFlags::DIRECT)?;
            return call(&self.file);
        }
        result
    }

    #[inline(never)]
    #[allow(clippy::type_complexity, reason = "the closures of `run`, compiled once")]
    fn run_slowly<A, T>(
        &self,
        timer: Option<Timer>,
        argument: &mut A,
        remote: &dyn Fn(&mut A, &mut BlockingQueue, Handle) -> Result<T, Failure>,
        local: &dyn Fn(&mut A, &fs::File) -> io::Result<T>,
    ) -> Served<T> {
        let (mut gone, mut lease_waits) = (None, 0);
        let locally = |result| Served { result, was_remote: false };
        loop {
            let window = match self.window(Urgency::Optional) {
                Ok(Some(window)) => window,
                Ok(None) => {
                    match self.while_local(|_| self.call_ordinary(|it| local(argument, it))) {
                        Some(result) => return locally(result),
                        None => continue,
                    }
                }
                Err(error) => return locally(Err(error)),
            };
            let send = |queue: &mut BlockingQueue| {
                remote(argument, queue, window.key.handle()).map(|it| (it, queue.was_relayed()))
            };
            let (reason, retry) = match self.client.queues.with_any(&window.session, send) {
                Ok(Err(Failure::Gone)) if gone.replace(window.key) != Some(window.key) => continue,
                Ok(Err(Failure::Gone)) => (Reason::NoDaemon, Retry::Soon),
                Ok(Err(Failure::NoLease)) => {
                    lease_waits += 1;
                    match self.await_lease(&window) {
                        None if lease_waits < Window::MAX_LEASE_WAITS => continue,
                        reason => (reason.unwrap_or(moves::CONTENDED), Retry::BackOff),
                    }
                }
                Ok(Ok((value, was_relayed))) => {
                    // A wait for a queue counts as the operation's. One for the lease has been counted.
                    if let (Some(timer), 0) = (timer, lease_waits) {
                        self.record(timer.stop(1, was_relayed), true);
                    }
                    return Served { result: Ok(value), was_remote: true };
                }
                Ok(Err(Failure::Io(error))) => {
                    return Served { result: Err(error), was_remote: true };
                }
                Err(_) if window.session.has_closed() => (Reason::NoDaemon, Retry::Soon),
                Err(error) => (Step::Queue.failed(error).into(), Retry::BackOff),
            };
            return locally(self.locally_because(reason, retry, |file| local(argument, file)));
        }
    }

    /// Runs `action` unless the daemon has the file, which cannot move meanwhile.
    #[inline]
    pub fn while_local<T>(&self, action: impl FnOnce(&fs::File) -> T) -> Option<T> {
        let placement = self.placement.read_recursive();
        placement.window.is_none().then(|| action(&self.file))
    }

    /// A duplicate of the file as `std` would have it.
    pub fn to_file(&self) -> io::Result<fs::File> {
        self.give_up_position(|file| {
            self.placement.read_recursive().locks.note_duplicate();
            self.restore_flags().and_then(|()| file.try_clone())
        })
    }

    /// Gives a local description back any `O_DIRECT` that it has lost.
    fn restore_flags(&self) -> io::Result<()> {
        if self.flags.contains(OFlags::DIRECT) {
            let flags = rustix::fs::fcntl_getfl(&self.file)?;
            rustix::fs::fcntl_setfl(&self.file, flags | OFlags::DIRECT)?;
        }
        Ok(())
    }

    /// Runs `action` on an ordinary description. A file that asked for the direct route goes back with its
    /// next use.
    pub fn locally<T>(&self, mut action: impl FnMut(&fs::File) -> io::Result<T>) -> io::Result<T> {
        self.while_local(|_| self.call_ordinary(&mut action))
            .unwrap_or_else(|| self.locally_because(moves::CONTENDED, Retry::AtOnce, action))
    }

    fn locally_because<T>(
        &self,
        reason: Reason,
        retry: Retry,
        action: impl FnMut(&fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut placement = self.placement.write();
        self.detach(&mut placement, reason, retry)?;
        let _stays_local = RwLockWriteGuard::downgrade(placement);
        self.call_ordinary(action)
    }

    /// Starts timing an operation, if the cost model wants this one.
    #[inline(always)]
    pub fn timer(&self, operation: Operation) -> Option<Timer> {
        (self.preference != Preference::AlwaysDirect).then(|| Timer::start(operation))?
    }

    /// Passes on a write's result, and remembers an error that means lost data.
    #[inline]
    pub fn after_write<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| self.note_failure(error, &[Errno::IO]))
    }

    /// Passes on a sync's result, unless an earlier failure stands.
    #[inline]
    pub fn after_sync(&self, result: io::Result<()>) -> io::Result<()> {
        let losses = [Errno::IO, Errno::NOSPC, Errno::DQUOT, Errno::ROFS];
        result.inspect_err(|error| self.note_failure(error, &losses))?;
        match self.failure.load(Relaxed) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    fn note_failure(&self, error: &io::Error, losses: &[Errno]) {
        if let Some(errno) = Errno::from_io_error(error).filter(|errno| losses.contains(errno)) {
            self.failure.store(errno.raw_os_error(), Relaxed);
        }
    }

    fn note_lost_write(&self, is_lost: bool) {
        if is_lost {
            let _ = self.failure.compare_exchange(0, libc::EIO, Relaxed, Relaxed);
        }
    }

    /// Whether this process could open the file again by itself, as it must if the daemon dies.
    pub fn may_reopen(&self) -> bool {
        Window::may_reopen(std::os::fd::AsFd::as_fd(&self.file), self.flags)
    }
}
