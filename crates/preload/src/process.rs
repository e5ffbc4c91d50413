//! The process's one lock, what it guards, and the process's start and forks.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use byway_client::Window;
use byway_client::fork::Owner;
use byway_preload_setup::{Settings, Statistics, VARIABLE};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getpid, getrlimit};

use crate::connection::Connection;
use crate::program::LoadedCode;
use crate::sys::{self, SignalsBlocked};
use crate::table::{self, Tracking};
use crate::{aio, descriptors, moves, reservations};

/// Byway's own descriptors start here, or three quarters of the way to a lower limit, so that the
/// program gets the numbers that it would have got.
const HIGH_NUMBERS: u64 = 768;

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static STATISTICS: OnceLock<Statistics> = OnceLock::new();
/// Why no file will move any more.
pub static MOVES_DISABLED: OnceLock<String> = OnceLock::new();
static IS_EAGER: AtomicBool = AtomicBool::new(false);
static IS_SANDBOXED: AtomicBool = AtomicBool::new(false);
static PID: AtomicI32 = AtomicI32::new(0);
static PROCESS: Mutex<Process> = Mutex::new(Process::new());

/// Whose code a thread is running.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Program,
    /// Ours, in [`exclusive`]. Its calls to libc come back through this library.
    Library,
    /// Perhaps a child of `vfork`, with this memory but a descriptor table of its own.
    Spawning,
}

thread_local! {
    // Neither has a destructor, which libc would allocate to register.
    static ROLE: Cell<Role> = const { Cell::new(Role::Program) };
    static FORKING: Cell<Option<ManuallyDrop<Exclusive>>> = const { Cell::new(None) };
}

/// What only [`exclusive`] reaches.
pub struct Process {
    pub connection: Connection,
    /// The window of each moved descriptor.
    pub windows: BTreeMap<RawFd, Window>,
    /// See [`reservations`].
    pub reservations: BTreeMap<usize, Window>,
    /// Closed to make room when a file must be reopened and the descriptor table is full.
    pub reserve: Option<OwnedFd>,
    pub code: LoadedCode,
}

impl Process {
    const fn new() -> Self {
        Self {
            connection: Connection::Closed,
            windows: BTreeMap::new(),
            reservations: BTreeMap::new(),
            reserve: None,
            code: LoadedCode::new(),
        }
    }

    pub fn keep_reserve(&mut self) -> io::Result<()> {
        if self.reserve.is_none() {
            self.reserve = Some(place(eventfd(0, EventfdFlags::CLOEXEC)?)?);
        }
        Ok(())
    }

    pub fn notice_lost_daemon(&mut self) {
        if self.connection.session().is_some_and(|it| !it.is_alive() || it.has_closed()) {
            self.disconnect("the daemon stopped");
        }
    }

    /// Makes every file local, for now.
    pub fn detach_all(&mut self, reason: &str) {
        table::all().for_each(|(fd, entry)| moves::detach(self, fd, entry, reason));
    }

    /// The same, and closes those of Byway's descriptors that are not in use.
    pub fn disconnect(&mut self, reason: &str) {
        self.detach_all(reason);
        table::all().for_each(|(_, entry)| reservations::end(self, entry));
        self.reserve = None;
        self.connection.close();
    }
}

/// Gives one of Byway's descriptors a high number, and hides it from the program.
pub fn place(fd: OwnedFd) -> io::Result<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let first = HIGH_NUMBERS.min(limit / 4 * 3) as i32;
    let placed =
        if fd.as_raw_fd() < first { rustix::io::fcntl_dupfd_cloexec(fd, first)? } else { fd };
    table::enter(placed.as_raw_fd(), Tracking::Internal).ok_or(rustix::io::Errno::MFILE)?;
    Ok(placed)
}

/// The lock, and what makes it safe to hold. The fields drop in this order.
struct Exclusive {
    process: MutexGuard<'static, Process>,
    _blocked: SignalsBlocked,
}

impl Exclusive {
    fn take() -> Option<Self> {
        if ROLE.get() == Role::Library || getpid().as_raw_pid() != PID.load(Relaxed) {
            return None;
        }
        let blocked = SignalsBlocked::new();
        ROLE.set(Role::Library);
        let process = PROCESS.lock().unwrap_or_else(PoisonError::into_inner);
        Some(Self { process, _blocked: blocked })
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        ROLE.set(Role::Program);
    }
}

/// Runs `action` under the lock, unless this is the library's own call, or a process that the table
/// does not describe.
#[cold]
#[inline(never)]
pub fn exclusive<T>(action: impl FnOnce(&mut Process) -> T) -> Option<T> {
    Exclusive::take().map(|mut exclusive| action(&mut exclusive.process))
}

/// Whether the caller is the program, in the process that the table describes.
#[inline]
pub fn is_program() -> bool {
    match ROLE.get() {
        Role::Program => true,
        Role::Library => false,
        Role::Spawning => has_returned_from_vfork(),
    }
}

#[cold]
fn has_returned_from_vfork() -> bool {
    let has_returned = getpid().as_raw_pid() == PID.load(Relaxed);
    if has_returned {
        ROLE.set(Role::Program);
    }
    has_returned
}

#[inline]
pub fn are_moves_disabled() -> bool {
    MOVES_DISABLED.get().is_some()
}

pub fn note_sandbox() {
    IS_SANDBOXED.store(true, Relaxed);
}

pub fn is_sandboxed() -> bool {
    IS_SANDBOXED.load(Relaxed)
}

pub fn is_library() -> bool {
    ROLE.get() == Role::Library
}

#[inline]
pub fn has_started() -> bool {
    PID.load(Relaxed) != 0
}

pub fn settings() -> &'static Settings {
    SETTINGS.get().expect("no descriptor is watched before the start")
}

#[inline]
pub fn is_eager() -> bool {
    IS_EAGER.load(Relaxed)
}

#[inline]
pub fn statistics() -> Option<&'static Statistics> {
    STATISTICS.get()
}

/// Without settings the library does nothing.
pub fn start() {
    let errno = sys::errno();
    if let Some(settings) = sys::variable(VARIABLE).and_then(|text| Settings::decode(&text))
        && sys::at_fork(before_fork, after_fork_in_parent, after_fork_in_child)
    {
        let open = |path| File::options().read(true).write(true).open(path);
        if let Some(Ok(statistics)) =
            settings.statistics.as_ref().map(|path| Statistics::map(&open(path)?))
        {
            STATISTICS.get_or_init(|| statistics);
        }
        // This installs the client core's fork handlers, which a signal handler could not.
        Owner::this_process();
        let prefers_direct =
            sys::variable(c"BYWAY_PREFER_DIRECT").is_some_and(|it| !it.is_empty() && it != b"0");
        IS_EAGER.store(settings.eager || prefers_direct, Relaxed);
        SETTINGS.get_or_init(|| settings);
        PID.store(getpid().as_raw_pid(), Relaxed);
        if statistics().is_some() {
            descriptors::count_inherited();
        }
    }
    sys::set_errno(errno);
}

pub fn before_vfork() {
    if descriptors::keep_all_local(FORKED).is_some() {
        ROLE.set(Role::Spawning);
    }
}

/// Parent and child must share each description, and its position.
pub const FORKED: &str = "the program forked while it was open";

extern "C" fn before_fork() {
    FORKING.set(Exclusive::take().map(|mut exclusive| {
        table::all()
            .for_each(|(_, entry)| moves::keep_local(&mut exclusive.process, entry, FORKED));
        ManuallyDrop::new(exclusive)
    }));
}

extern "C" fn after_fork_in_parent() {
    // The fork may have failed.
    let errno = sys::errno();
    FORKING.take().map(ManuallyDrop::into_inner);
    sys::set_errno(errno);
}

/// The session and the queues are the parent's, so the child only closes its copies of their descriptors.
extern "C" fn after_fork_in_child() {
    let Some(mut exclusive) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    PID.store(getpid().as_raw_pid(), Relaxed);
    exclusive.process.connection.forget();
    std::mem::forget(exclusive.process.reserve.take());
    aio::forget_all();
    for (fd, entry) in table::all() {
        if entry.change(Tracking::Internal, Tracking::Untracked) {
            sys::close_range(fd as u32, fd as u32);
        }
        // Another thread opened this one during the fork.
        entry.change(Tracking::Watched, Tracking::Untracked);
    }
}
