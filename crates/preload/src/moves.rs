//! Moving descriptors to the daemon and back. All of it runs under the process's lock.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::link::Link;
use byway_os::descriptor::{self, proc_path};
use byway_route::{Reason, Route};
use rustix::fs::{AtFlags, FileType, OFlags, SeekFrom, StatxFlags};
use rustix::io::FdFlags;

use crate::process::{self, Process};
use crate::sys::{self, borrow};
use crate::table::{self, Identity, NO_POSITION, Slot, State};
use crate::{lanes, program};

/// How long a move waits for calls that are in the kernel.
const CALLER_PATIENCE: Duration = Duration::from_millis(20);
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
pub struct Facts {
    pub file: Identity,
    pub size: u64,
    pub flags: OFlags,
    pub is_in_memory: bool,
}

/// Looks at a watched descriptor, and stops watching one that can never move.
pub fn examine(process: &mut Process, fd: RawFd, slot: &Slot) -> Option<Facts> {
    let settings = process::settings();
    let facts = rustix::fs::fstat(borrow(fd)).ok().and_then(|status| {
        let volume = settings.volumes.iter().find(|volume| volume.device == status.st_dev)?;
        (FileType::from_raw_mode(status.st_mode) == FileType::RegularFile).then_some(())?;
        Some(Facts {
            file: (status.st_dev, status.st_ino),
            size: status.st_size as u64,
            flags: rustix::fs::fcntl_getfl(borrow(fd)).ok()?,
            is_in_memory: volume.is_in_memory,
        })
    });
    let Some(facts) = facts else {
        slot.change(State::Watched, State::Native);
        return None;
    };
    let needs_name = process::ledger().is_some()
        || !(settings.include.is_empty() && settings.exclude.is_empty());
    let path = (needs_name && slot.identity() != Some(facts.file))
        .then(|| std::fs::read_link(proc_path(borrow(fd))).unwrap_or_default());
    slot.set_identity(facts.file);
    if let Some((ledger, path)) = process::ledger().zip(path.as_ref()) {
        slot.set_account(ledger.account(path));
    }
    let reason = if path.is_some_and(|path| !settings.chooses(&path)) {
        "the patterns leave it out"
    } else if facts.flags.contains(OFlags::APPEND) {
        "it is open to append"
    } else if !KNOWN_FLAGS.contains(facts.flags) || facts.flags.contains(OFlags::ACCMODE) {
        "it is open with a flag, such as O_NOFOLLOW, that a move would lose"
    } else if let Some(reason) = process::RETIRED.get() {
        reason
    } else {
        return Some(facts);
    };
    settle(process, slot, reason);
    None
}

/// Retires the process, and returns true, if its program would fail on a moved descriptor.
pub fn is_unfit(process: &mut Process) -> bool {
    let is_unfit = !std::mem::replace(&mut process.is_program_examined, true)
        && !process::settings().assume_libc
        && program::goes_around_libc();
    if is_unfit {
        retire(process, "the program makes system calls without libc; see --assume-libc");
    }
    is_unfit
}

/// Moves every watched descriptor of a file, or none. `cause` is the one that earned it.
pub fn move_file(process: &mut Process, facts: &Facts, cause: &'static Slot) {
    if is_unfit(process) {
        return;
    }
    let mut watched = Vec::new();
    for (fd, slot) in table::all().filter(|(_, slot)| slot.state() == State::Watched) {
        if slot.identity().or_else(|| examine(process, fd, slot).map(|facts| facts.file))
            == Some(facts.file)
        {
            watched.push((fd, slot));
        }
    }
    let ready = process.connect().map_err(|_| Reason::NoDaemon).and_then(|()| {
        let link = process.link.as_ref().ok_or(Reason::NoDaemon)?;
        lanes::provide(link).map_err(failed).map(|()| link)
    });
    let moved = ready.and_then(|link| {
        watched.iter().try_for_each(|(fd, slot)| move_one(link, *fd, slot, facts, cause))?;
        Ok((cause.state() == State::Moved).then(|| link.attach(cause.window())))
    });
    match moved {
        Ok(None) => {}
        // Whoever else has the file may be about to move it too, so it stays for a trial.
        Ok(Some(route)) => {
            for (_, slot) in &watched {
                slot.usage.note_move(facts, route.is_direct(), &cause.usage);
            }
            cause.explain(&match route {
                Route::Direct => "calls before the move, and writes that allocate blocks".into(),
                Route::Kernel(reason) => reason.to_string(),
            });
        }
        Err(reason) => {
            let text = reason.to_string();
            for (_, slot) in watched {
                if matches!(reason, Reason::NotServed | Reason::Locked) {
                    settle(process, slot, &text);
                }
                slot.usage.note_setback();
            }
            bring_back_file(process, facts.file, &text);
            cause.explain(&text);
        }
    }
}

fn failed(error: impl Into<io::Error>) -> Reason {
    // The kind's text is fixed, where `strerror` might load a locale.
    byway_route::Step::Attach.failed(error.into().kind()).into()
}

fn move_one(
    link: &Link,
    fd: RawFd,
    slot: &Slot,
    facts: &Facts,
    cause: &Slot,
) -> Result<(), Reason> {
    // From here on a call on the descriptor, `close` included, waits for the lock.
    if !slot.change(State::Watched, State::Moving) {
        return Ok(());
    }
    count(facts.file, 1);
    let moved = hand_over(link, fd, slot, facts.file);
    if moved.is_ok() {
        slot.usage.note_move(facts, true, &cause.usage);
    } else {
        count(facts.file, -1);
    }
    slot.set_state(if moved.is_ok() { State::Moved } else { State::Watched });
    moved
}

fn hand_over(link: &Link, number: RawFd, slot: &Slot, file: Identity) -> Result<(), Reason> {
    let (fd, start) = (borrow(number), Instant::now());
    while slot.callers.load(SeqCst) > 0 || LOCKERS.load(SeqCst) > 0 {
        if start.elapsed() > CALLER_PATIENCE {
            return Err(failed(io::ErrorKind::ResourceBusy));
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    // Until now the program could have changed the flags, or closed the number and used it again.
    let flags = rustix::fs::fcntl_getfl(fd).map_err(failed)?;
    if identify(number) != Some(file) || !KNOWN_FLAGS.contains(flags) {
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
    let path = descriptor::reopen(fd, OFlags::PATH);
    let (path, window) = (path.map_err(failed)?, link.open(fd)?);
    if !sys::replace(number, path.as_fd(), closes_on_exec(number)) {
        let error = io::Error::last_os_error();
        link.close(window);
        return Err(failed(error));
    }
    slot.set_identity(file);
    slot.set_window(window);
    slot.flags.store(flags.bits() as i32, Relaxed);
    slot.unaligned.store(unaligned, Relaxed);
    slot.position.store(position, SeqCst);
    Ok(())
}

pub fn closes_on_exec(fd: RawFd) -> bool {
    rustix::io::fcntl_getfd(borrow(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC))
}

/// Ends a moved descriptor's window, and returns its position. The number still holds its stand-in.
pub fn withdraw(process: &Process, slot: &Slot) -> u64 {
    process.link.iter().for_each(|link| link.close(slot.window()));
    slot.position.swap(NO_POSITION, SeqCst)
}

/// The last step of any way back, after which the process may take record locks on the file.
pub fn finish(slot: &Slot, state: State) {
    slot.identity().inspect(|file| count(*file, -1));
    slot.set_state(state);
}

/// Makes a moved descriptor an ordinary, watched one.
pub fn bring_back(process: &mut Process, fd: RawFd, slot: &Slot, reason: &str) {
    if !slot.change(State::Moved, State::Moving) {
        return;
    }
    let file = reopen(process, fd, slot).or_else(|_| {
        process.reserve = None;
        reopen(process, fd, slot)
    });
    let position = withdraw(process, slot);
    let is_back = file.is_ok_and(|file| {
        rustix::fs::seek(&file, SeekFrom::Start(position)).is_ok()
            && sys::replace(fd, file.as_fd(), closes_on_exec(fd))
    });
    let _ = process.keep_reserve();
    slot.explain(reason);
    slot.usage.note_setback();
    // If neither the process nor the daemon can open the file, calls on the stand-in fail with EBADF.
    finish(slot, if is_back { State::Watched } else { State::Native });
}

fn reopen(process: &Process, fd: RawFd, slot: &Slot) -> io::Result<OwnedFd> {
    let link = process.link.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    let flags = slot.flags.load(Relaxed);
    // The open must wait for the daemon's lease.
    let file = link.reopen(slot.window(), borrow(fd), flags & !libc::O_NONBLOCK)?;
    // A process that has lost the right to `O_NOATIME` does without.
    let flags = OFlags::from_bits_retain(flags as u32);
    rustix::fs::fcntl_setfl(&file, flags)
        .or_else(|_| rustix::fs::fcntl_setfl(&file, flags - OFlags::NOATIME))?;
    Ok(file)
}

/// One ordinary descriptor costs the daemon its lease, so all of a file's return together.
pub fn bring_back_file(process: &mut Process, file: Identity, reason: &str) {
    for (fd, slot) in table::all().filter(|(_, slot)| slot.identity() == Some(file)) {
        bring_back(process, fd, slot, reason);
    }
}

/// Makes a descriptor the kernel's for good.
pub fn settle(process: &mut Process, slot: &Slot, reason: &str) {
    if let (State::Moved, Some(file)) = (slot.state(), slot.identity()) {
        bring_back_file(process, file, reason);
    }
    if slot.change(State::Watched, slot.settled()) {
        slot.explain(reason);
    }
}

/// Makes every descriptor the kernel's for good, and all that the process opens later.
pub fn retire(process: &mut Process, reason: &'static str) {
    process::RETIRED.get_or_init(|| reason);
    process.disconnect(reason);
    table::all().for_each(|(_, slot)| settle(process, slot, reason));
}
