//! Calls that Byway serves, on a descriptor in any state.
//!
//! Results are libc's: -1 with `errno` set. A moved descriptor takes only the calls that are sure to
//! be valid. For any other it returns to the kernel, whose error is then the real one.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use crate::link::{Control, Lane, Window};

use crate::policy::{self, Sampler, Transfer};
use crate::process::{self, exclusive};
use crate::table::{NO_POSITION, Slot, State};
use crate::{lanes, moves, sys};

/// The most that the kernel moves in one call.
const MAX_CALL: usize = 0x7fff_f000;
/// Every file system that Byway serves allows this offset.
const MAX_OFFSET: u64 = 1 << 40;

/// What came of a call on a moved descriptor.
pub enum Attempt {
    Done(isize),
    /// Only the kernel can answer, for this reason.
    Kernel(&'static str),
    /// The descriptor is changing hands.
    Again,
    /// No lane was free, or the lane had lost its link.
    NoLane,
    /// The daemon knows no such window.
    Refused(Window),
}

const UNUSUAL: Attempt = Attempt::Kernel("the program made a call that only the kernel can answer");

/// Runs a call by whichever route its descriptor is on.
#[inline(always)]
pub fn call(
    slot: &'static Slot,
    mut moved: impl FnMut() -> Attempt,
    native: impl FnOnce() -> isize,
) -> isize {
    while process::is_program() {
        let attempt = match slot.state() {
            State::Moved => moved(),
            State::Watched => {
                // A move changes the state and then waits for the count, so one sees the other.
                let caller = Caller::new(slot);
                if slot.state() == State::Watched {
                    let result = native();
                    drop(caller);
                    return result;
                }
                continue;
            }
            State::Moving => Attempt::Again,
            State::Ours => return sys::fail(libc::EBADF),
            State::Native | State::Counted => break,
        };
        match attempt {
            Attempt::Done(result) => return result,
            setback if recover(slot, &setback) => {}
            _ => break,
        }
    }
    native()
}

/// Keeps a watched descriptor from moving.
struct Caller(&'static Slot);

impl Caller {
    #[inline]
    fn new(slot: &'static Slot) -> Self {
        slot.callers.fetch_add(1, SeqCst);
        Self(slot)
    }
}

impl Drop for Caller {
    #[inline]
    fn drop(&mut self) {
        self.0.callers.fetch_sub(1, Release);
    }
}

/// Removes whatever stopped a call. Returns false in a process that cannot.
#[cold]
fn recover(slot: &Slot, setback: &Attempt) -> bool {
    exclusive(|process| {
        process.notice_lost_daemon();
        let (State::Moved, Some(link), Some(file)) = (slot.state(), &process.link, slot.identity())
        else {
            return;
        };
        let reason = match *setback {
            Attempt::Kernel(reason) => reason,
            Attempt::NoLane if lanes::provide(link).is_err() => "a thread could not get a queue",
            Attempt::Refused(window) if window == slot.window() => "the daemon dropped it",
            _ => return,
        };
        moves::bring_back_file(process, file, reason);
    })
    .is_some()
}

#[inline(always)]
fn on_lane(
    slot: &Slot,
    action: impl FnOnce(&mut Lane, &mut Sampler, Window) -> Option<io::Result<usize>>,
) -> Attempt {
    let mut held = lanes::take();
    let Some((lane, sampler)) = held.as_mut().and_then(|held| held.as_mut()) else {
        return Attempt::NoLane;
    };
    let window = slot.window();
    match action(lane, sampler, window) {
        Some(Ok(len)) => Attempt::Done(len as isize),
        Some(Err(error)) => Attempt::Done(sys::fail(error.raw_os_error().unwrap_or(libc::EIO))),
        None if lane.is_alive() => Attempt::Refused(window),
        None => Attempt::NoLane,
    }
}

/// The program's memory in a read or a write.
pub enum Buffers<'a> {
    Read(&'a mut [IoSliceMut<'a>]),
    Write(&'a [IoSlice<'a>]),
}

impl Buffers<'_> {
    /// Their length, if a transfer at `offset` is one that the kernel would carry out in full.
    #[inline(always)]
    fn check(&self, slot: &Slot, offset: u64) -> Option<usize> {
        let add = |(len, bits): (usize, usize), part: &[u8]| {
            (len.saturating_add(part.len()), bits | part.len() | part.as_ptr().addr())
        };
        let ((len, bits), forbidden) = match self {
            Self::Read(parts) => {
                (parts.iter().map(|part| &**part).fold((0, 0), add), libc::O_WRONLY)
            }
            Self::Write(parts) => {
                (parts.iter().map(|part| &**part).fold((0, 0), add), libc::O_RDONLY)
            }
        };
        let is_plain = slot.flags.load(Relaxed) & libc::O_ACCMODE != forbidden
            && (bits as u32 | offset as u32) & slot.unaligned.load(Relaxed) == 0
            && len <= MAX_CALL
            && offset < MAX_OFFSET;
        is_plain.then_some(len)
    }
}

/// A read or a write, at `offset` or else at the descriptor's position. `buffers` is asked only of a
/// moved descriptor, and gives `None` for arguments that the kernel should judge.
#[inline(always)]
pub fn transfer<'a>(
    (fd, slot): (RawFd, &'static Slot),
    is_write: bool,
    offset: Option<u64>,
    mut buffers: impl FnMut() -> Option<Buffers<'a>>,
    native: impl FnOnce() -> isize,
) -> isize {
    let (mut is_losing, mut is_due) = (false, false);
    let moved = || {
        sys::cancellation_point();
        let Some(mut buffers) = buffers() else { return UNUSUAL };
        let at = offset.unwrap_or_else(|| slot.position.load(SeqCst));
        match (buffers.check(slot, at), offset, &buffers) {
            _ if at == NO_POSITION && offset.is_none() => Attempt::Again,
            (None, ..) => UNUSUAL,
            (Some(len), None, Buffers::Write(parts)) => stream((fd, slot), parts, at, len),
            (Some(len), ..) => match transfer_at(slot, &mut buffers, at, len, &mut is_losing) {
                // Reading again is harmless, so a read that lost a race for the position does that.
                Attempt::Done(read @ 1..)
                    if offset.is_none() && !advance(slot, at, read as u64) =>
                {
                    Attempt::Again
                }
                attempt => attempt,
            },
        }
    };
    let result = call(slot, moved, || {
        let started = slot.usage.clock();
        let result = native();
        if let Ok(len) = usize::try_from(result) {
            slot.count(false, len);
            is_due = slot.usage.note_native(Transfer { is_write, offset, len }, started);
        }
        result
    });
    if is_losing {
        policy::give_up(fd, slot);
    } else if is_due
        && slot.state() == State::Watched
        && exclusive(|process| policy::consider(process, fd, slot)).is_none()
    {
        slot.change(State::Watched, slot.settled());
    }
    result
}

#[inline]
fn advance(slot: &Slot, from: u64, len: u64) -> bool {
    slot.position.compare_exchange(from, from + len, SeqCst, SeqCst).is_ok()
}

#[inline(always)]
fn transfer_at(
    slot: &Slot,
    buffers: &mut Buffers<'_>,
    offset: u64,
    len: usize,
    is_losing: &mut bool,
) -> Attempt {
    on_lane(slot, |lane, sampler, window| {
        let started = sampler.clock();
        let (result, sync) = match buffers {
            Buffers::Read(parts) => (lane.read(window, offset, parts, len)?, 0),
            Buffers::Write(parts) => {
                (lane.write(window, offset, parts, len)?, slot.flags.load(Relaxed) & libc::O_SYNC)
            }
        };
        let Ok(moved) = result else { return Some(result) };
        slot.count(!lane.took_kernel_route(), moved);
        if sync != 0 {
            let sync = if sync == libc::O_SYNC { Control::SyncAll } else { Control::SyncData };
            if let Err(error) = lane.control(window, sync)? {
                return Some(Err(error));
            }
        }
        *is_losing = started.is_some_and(|started| slot.usage.note_moved(started, moved));
        Some(result)
    })
}

/// A write at the position claims its range first, so that no other lands there, and then is a
/// positional write by whatever route the descriptor has.
#[inline(never)]
fn stream(open: (RawFd, &'static Slot), parts: &[IoSlice<'_>], at: u64, len: usize) -> Attempt {
    let (fd, slot) = (sys::borrow(open.0), open.1);
    if !advance(slot, at, len as u64) {
        return Attempt::Again;
    }
    let written = transfer(
        open,
        true,
        Some(at),
        || Some(Buffers::Write(parts)),
        || {
            rustix::io::pwritev(fd, parts, at)
                .map_or_else(|errno| sys::fail(errno.raw_os_error()), |len| len as isize)
        },
    );
    let step = (written.max(0) - len as isize) as i64;
    if step != 0 {
        seek(open, step, libc::SEEK_CUR, || {
            rustix::fs::seek(fd, rustix::fs::SeekFrom::Current(step)).map_or(-1, |_| 0)
        });
    }
    Attempt::Done(written)
}

/// `lseek`.
pub fn seek(
    (fd, slot): (RawFd, &'static Slot),
    step: i64,
    whence: i32,
    native: impl FnOnce() -> isize,
) -> isize {
    let moved = || {
        let position = slot.position.load(SeqCst);
        let from = match whence {
            _ if position == NO_POSITION => return Attempt::Again,
            libc::SEEK_SET => Some(0),
            libc::SEEK_CUR => Some(position),
            libc::SEEK_END => {
                rustix::fs::fstat(sys::borrow(fd)).ok().map(|stat| stat.st_size as u64)
            }
            _ => return Attempt::Kernel("the program looked for its holes"),
        };
        match from.and_then(|from| from.checked_add_signed(step)) {
            Some(to @ ..MAX_OFFSET) => slot
                .position
                .compare_exchange(position, to, SeqCst, SeqCst)
                .map_or(Attempt::Again, |_| Attempt::Done(to as isize)),
            _ => UNUSUAL,
        }
    };
    call(slot, moved, || {
        if (step, whence) != (0, libc::SEEK_CUR) {
            slot.usage.note_seek();
        }
        native()
    })
}

fn is_writable(slot: &Slot) -> bool {
    slot.flags.load(Relaxed) & libc::O_ACCMODE != libc::O_RDONLY
}

/// A sync, `ftruncate` or `fallocate`.
pub fn control(slot: &'static Slot, control: Control, native: impl FnOnce() -> isize) -> isize {
    // The others must not run twice, as a command may if the daemon dies under it.
    const REPEATABLE: i32 =
        libc::FALLOC_FL_KEEP_SIZE | libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
    let moved = || {
        let is_plain = match control {
            Control::Resize(size) => is_writable(slot) && size < MAX_OFFSET,
            Control::Allocate(mode, offset, len) => {
                is_writable(slot) && mode & !REPEATABLE == 0 && len > 0 && offset | len < MAX_OFFSET
            }
            _ => true,
        };
        if is_plain {
            on_lane(slot, |lane, _, window| lane.control(window, control))
        } else {
            UNUSUAL
        }
    };
    call(slot, moved, native)
}

/// Makes mtime cover the writes so far, for a query that the stand-in can then answer.
pub fn stamp(slot: &'static Slot) {
    if slot.state() == State::Moved && is_writable(slot) {
        let errno = sys::errno();
        control(slot, Control::Stamp, || 0);
        sys::set_errno(errno);
    }
}

/// A hint about the page cache, which a moved file does not use. `is_valid` is given its flags.
pub fn hint(
    slot: &'static Slot,
    is_valid: impl Fn(i32) -> bool,
    native: impl FnOnce() -> isize,
) -> isize {
    call(
        slot,
        || if is_valid(slot.flags.load(Relaxed)) { Attempt::Done(0) } else { UNUSUAL },
        native,
    )
}

/// A call that needs an ordinary descriptor, but leaves nothing behind that a later move would lose.
pub fn visit(slot: &'static Slot, reason: &'static str, native: impl FnOnce() -> isize) -> isize {
    call(slot, || Attempt::Kernel(reason), native)
}
