//! Attaching descriptors to the daemon and detaching them. All of it runs under the process's lock.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use byway_client::{Session, Urgency, Window};
use byway_nvme::control::ServedVolume;
use byway_os::descriptor::{self, proc_path};
use byway_preload_setup::Volume;
use byway_route::{Reason, Route, Step};
use rustix::fs::{AtFlags, FileType, OFlags, SeekFrom, StatxFlags};
use rustix::io::FdFlags;

use crate::connection::QUEUES;
use crate::process::{self, Process};
use crate::program::Finding;
use crate::sys::{self, borrow};
use crate::table::{self, FdEntry, Identity, NO_POSITION, Tracking};
use crate::{lost_writes, reservations};

/// How long a move waits for calls that are in the kernel.
const CALLER_TIMEOUT: Duration = Duration::from_millis(20);
/// `O_LARGEFILE` as the kernel reports it.
const LARGE_FILE: u32 = 0o100_000;
/// The flags that a new description can be given, and that a moved descriptor honours.
const KNOWN_FLAGS: OFlags = OFlags::ACCMODE
    .union(OFlags::DIRECT)
    .union(OFlags::NOATIME)
    .union(OFlags::NONBLOCK)
    .union(OFlags::SYNC)
    .union(OFlags::from_bits_retain(LARGE_FILE));

/// Moved descriptors: in all, and by their inode's number.
static MOVED: AtomicU32 = AtomicU32::new(0);
static MOVED_BY_INODE: [AtomicU32; 1024] = [const { AtomicU32::new(0) }; 1024];
/// Threads that are taking a record lock. They raise this and then look at [`any`], and a move does
/// the reverse, so one sees the other.
pub static LOCKERS: AtomicU32 = AtomicU32::new(0);

fn counter((_, inode): Identity) -> &'static AtomicU32 {
    &MOVED_BY_INODE[inode as usize % MOVED_BY_INODE.len()]
}

fn count(file: Identity, change: i32) {
    MOVED.fetch_add(change as u32, SeqCst);
    counter(file).fetch_add(change as u32, SeqCst);
}

/// Whether any descriptor has moved. Needs no lock.
#[inline]
pub fn any() -> bool {
    MOVED.load(SeqCst) > 0
}

/// Whether a descriptor of this file may have moved. Needs no lock.
pub fn may_include(file: Identity) -> bool {
    counter(file).load(SeqCst) > 0
}

pub fn identify(fd: RawFd) -> Option<Identity> {
    rustix::fs::fstat(borrow(fd)).ok().map(|status| (status.st_dev, status.st_ino))
}

/// A descriptor that could move.
pub struct Candidate {
    pub file: Identity,
    pub flags: OFlags,
    pub volume: ServedVolume,
}

/// Looks at a watched or moved descriptor, and stops watching one that can never move.
pub fn examine(process: &mut Process, fd: RawFd, entry: &FdEntry) -> Option<Candidate> {
    let flags = match entry.tracking() {
        Tracking::Watched => rustix::fs::fcntl_getfl(borrow(fd)).ok(),
        Tracking::Moved => Some(OFlags::from_bits_retain(entry.flags.load(Relaxed) as u32)),
        _ => return None,
    };
    let settings = process::settings();
    let candidate = rustix::fs::fstat(borrow(fd)).ok().and_then(|status| {
        let Volume { device, is_in_memory, cache_size } =
            *settings.volumes.iter().find(|volume| volume.device == status.st_dev)?;
        (FileType::from_raw_mode(status.st_mode) == FileType::RegularFile).then_some(Candidate {
            file: (status.st_dev, status.st_ino),
            flags: flags?,
            volume: ServedVolume { device, is_in_memory, cache_size },
        })
    });
    let Some(candidate) = candidate else {
        entry.change(Tracking::Watched, Tracking::Untracked);
        return None;
    };
    let needs_name = process::statistics().is_some()
        || !(settings.include.is_empty() && settings.exclude.is_empty());
    let path = (needs_name && entry.identity() != Some(candidate.file))
        .then(|| std::fs::read_link(proc_path(borrow(fd))).unwrap_or_default());
    entry.set_identity(candidate.file);
    if let Some((statistics, path)) = process::statistics().zip(path.as_ref()) {
        entry.set_record(statistics.file(path));
    }
    let reason = if path.is_some_and(|path| !settings.chooses(&path)) {
        "the patterns leave it out"
    } else if candidate.flags.contains(OFlags::APPEND) {
        "it is open to append"
    } else if let Some(reason) = process::MOVES_DISABLED.get() {
        reason
    } else {
        return Some(candidate);
    };
    keep_local(process, entry, reason);
    None
}

/// Why a file did not move.
pub enum Refusal {
    /// It may be offered again.
    ForNow(String),
    /// The descriptor stays local until it is closed.
    ForGood(String),
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NotServed | Reason::Locked => Self::ForGood(reason.to_string()),
            _ => Self::ForNow(reason.to_string()),
        }
    }
}

fn failed(error: impl Into<io::Error>) -> Refusal {
    // The kind's text is fixed, where `strerror` might load a locale.
    Reason::from(Step::Attach.failed(error.into().kind())).into()
}

/// Attaches every watched descriptor of a file, or none.
pub fn attach_file(process: &mut Process, candidate: &Candidate) {
    let (file, mut watched) = (candidate.file, Vec::new());
    for (fd, entry) in table::all().filter(|(_, entry)| entry.tracking() == Tracking::Watched) {
        if entry.identity().or_else(|| Some(examine(process, fd, entry)?.file)) == Some(file) {
            watched.push((fd, entry));
        }
    }
    let attached = prepare(process, candidate).and_then(|session| {
        for (fd, entry) in &watched {
            attach(process, &session, (*fd, entry), file)?;
        }
        QUEUES.with_any(&session, |_| ()).map_err(failed)?;
        let window = watched.iter().find_map(|(fd, _)| process.windows.get(fd));
        // The other descriptors' changes need the lease too.
        for window in watched.iter().skip(1).filter_map(|(fd, _)| process.windows.get(fd)) {
            window.attach(true);
        }
        if let Some(window) = window {
            // Whoever else has the file may be about to attach it too, so it stays without a lease.
            window.await_lease(true);
        }
        Ok(())
    });
    watched.iter().for_each(|(_, entry)| reservations::end(process, entry));
    match attached {
        Ok(()) => {}
        Err(Refusal::ForGood(reason)) => {
            watched.iter().for_each(|(_, entry)| keep_local(process, entry, &reason));
        }
        Err(Refusal::ForNow(reason)) => {
            let stayed = watched.iter().filter(|(_, entry)| entry.tracking() == Tracking::Watched);
            for (_, entry) in stayed {
                entry.usage.back_off();
                entry.explain(&reason);
            }
            detach_file(process, file, &reason);
        }
    }
}

/// The session, unless something rules out a move.
pub fn prepare(process: &mut Process, candidate: &Candidate) -> Result<Arc<Session>, Refusal> {
    check_flags(candidate.flags)?;
    let settings = process::settings();
    let is_urgent = process::is_eager() || candidate.flags.contains(OFlags::DIRECT);
    match if settings.assume_libc { Finding::UsesLibc } else { process.code.check(is_urgent) } {
        Finding::UsesLibc => {}
        Finding::NotYetKnown => {
            let reason = "the program's code had not yet been searched for system calls";
            return Err(Refusal::ForNow(reason.into()));
        }
        Finding::MayBypassLibc(reason) => {
            disable_moves(process, &reason);
            return Err(Refusal::ForGood(reason));
        }
    }
    process.notice_lost_daemon();
    process.keep_reserve().map_err(failed)?;
    let session = process.connection.open(settings.socket.as_ref());
    session.map_err(|error| {
        Refusal::ForNow(format!("a process could not reach the daemon: {}", error.kind()))
    })
}

fn check_flags(flags: OFlags) -> Result<(), Refusal> {
    if !KNOWN_FLAGS.contains(flags) || flags.contains(OFlags::ACCMODE) {
        let reason = "it is open with a flag, such as O_NOFOLLOW, that a move would lose";
        return Err(Refusal::ForGood(reason.into()));
    }
    Ok(())
}

fn attach(
    process: &mut Process,
    session: &Arc<Session>,
    (fd, entry): (RawFd, &FdEntry),
    file: Identity,
) -> Result<(), Refusal> {
    // From here on a call on the descriptor, `close` included, waits for the lock.
    if !entry.change(Tracking::Watched, Tracking::Moving) {
        return Ok(());
    }
    count(file, 1);
    match open_window(session, fd, entry, file) {
        Ok(window) => {
            process.windows.insert(fd, window);
            entry.set_tracking(Tracking::Moved);
            Ok(())
        }
        Err(refusal) => {
            count(file, -1);
            entry.set_tracking(Tracking::Watched);
            Err(refusal)
        }
    }
}

fn open_window(
    session: &Arc<Session>,
    number: RawFd,
    entry: &FdEntry,
    file: Identity,
) -> Result<Window, Refusal> {
    let (fd, start) = (borrow(number), Instant::now());
    while entry.callers.load(SeqCst) > 0 || LOCKERS.load(SeqCst) > 0 {
        if start.elapsed() > CALLER_TIMEOUT {
            return Err(failed(io::ErrorKind::ResourceBusy));
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    // Until now the program could have changed the flags, or closed the number and used it again.
    let flags = rustix::fs::fcntl_getfl(fd).map_err(failed)?;
    check_flags(flags)?;
    if identify(number) != Some(file) {
        return Err(failed(io::ErrorKind::ResourceBusy));
    }
    let unaligned = if flags.contains(OFlags::DIRECT) {
        let status = rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
        let status = status.map_err(failed)?;
        let alignment = status.stx_dio_offset_align.max(status.stx_dio_mem_align);
        alignment.checked_sub(1).ok_or_else(|| failed(io::ErrorKind::Unsupported))?
    } else {
        0
    };
    let position = rustix::fs::tell(fd).map_err(failed)?;
    let path = descriptor::reopen(fd, OFlags::PATH).map_err(failed)?;
    let window = Window::open(session, fd, flags, Urgency::Optional).map_err(failed)??;
    let was_lost = Window::has_unreported_loss(fd);
    if was_lost || !sys::replace(number, path.as_fd(), closes_on_exec(number)) {
        let error = io::Error::last_os_error();
        if window.close() || was_lost {
            lost_writes::mark(number);
            return Err(Refusal::ForGood(lost_writes::REASON.into()));
        }
        return Err(failed(error));
    }
    entry.set_identity(file);
    entry.set_window(window.key);
    entry.cache.attach(flags);
    entry.flags.store(flags.bits() as i32, Relaxed);
    entry.unaligned.store(unaligned, Relaxed);
    entry.position.store(position, SeqCst);
    Ok(window)
}

pub fn closes_on_exec(fd: RawFd) -> bool {
    rustix::io::fcntl_getfd(borrow(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC))
}

/// Ends a moved descriptor's window. Returns its position, and whether the file has lost a write.
/// The number still holds the `O_PATH` description.
#[must_use]
pub fn close_window(process: &mut Process, fd: RawFd, entry: &FdEntry) -> (u64, bool) {
    entry.cache.detach();
    let has_lost_write = process.windows.remove(&fd).is_some_and(Window::close);
    (entry.position.swap(NO_POSITION, SeqCst), has_lost_write)
}

/// The last step of a detach or a close, after which the process may take record locks on the file.
pub fn finish(entry: &FdEntry, tracking: Tracking) {
    if let Some(file) = entry.identity() {
        count(file, -1);
    }
    entry.set_tracking(tracking);
}

/// Makes a moved descriptor an ordinary one.
pub fn detach(process: &mut Process, fd: RawFd, entry: &FdEntry, reason: &str) {
    if !entry.change(Tracking::Moved, Tracking::Moving) {
        return;
    }
    let flags = OFlags::from_bits_retain(entry.flags.load(Relaxed) as u32);
    let reopen = |process: &Process| process.windows.get(&fd)?.reopen(borrow(fd), flags).ok();
    let file = reopen(process).or_else(|| {
        process.reserve = None;
        reopen(process)
    });
    let (position, has_lost_write) = close_window(process, fd, entry);
    let is_back = file.is_some_and(|file| {
        if has_lost_write {
            lost_writes::mark(file.as_raw_fd());
        }
        rustix::fs::seek(&file, SeekFrom::Start(position)).is_ok()
            && sys::replace(fd, file.as_fd(), closes_on_exec(fd))
    });
    let _ = process.keep_reserve();
    entry.explain(if has_lost_write { lost_writes::REASON } else { reason });
    entry.usage.back_off();
    let tracking = match (is_back, has_lost_write) {
        // Neither the process nor the daemon can open the file, so its calls fail with EBADF.
        (false, _) => Tracking::Untracked,
        (true, true) => entry.when_local(),
        (true, false) => Tracking::Watched,
    };
    finish(entry, tracking);
}

/// Waits a moment for the lease, after a change was refused for want of it. Says why there is none.
pub fn await_lease(process: &Process, fd: RawFd, entry: &FdEntry) -> Option<Reason> {
    let (start, route) = (Instant::now(), process.windows.get(&fd)?.await_lease(true));
    entry.usage.note_wait(start.elapsed());
    match route {
        Route::Direct => None,
        Route::Kernel(reason) => Some(reason),
    }
}

/// One ordinary descriptor costs the daemon its lease, so all of a file's are detached together.
pub fn detach_file(process: &mut Process, file: Identity, reason: &str) {
    for (fd, entry) in table::all().filter(|(_, entry)| entry.identity() == Some(file)) {
        detach(process, fd, entry, reason);
    }
}

/// Makes a descriptor local for good.
pub fn keep_local(process: &mut Process, entry: &FdEntry, reason: &str) {
    if let (Tracking::Moved, Some(file)) = (entry.tracking(), entry.identity()) {
        detach_file(process, file, reason);
    }
    if entry.change(Tracking::Watched, entry.when_local()) {
        entry.explain(reason);
    }
    reservations::end(process, entry);
}

/// Makes every descriptor local for good, and all that the process opens later.
pub fn disable_moves(process: &mut Process, reason: &str) {
    process::MOVES_DISABLED.get_or_init(|| reason.into());
    process.disconnect(reason);
    table::all().for_each(|(_, entry)| keep_local(process, entry, reason));
}
