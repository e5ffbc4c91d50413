//! Calls that Byway serves, on a descriptor in any state.
//!
//! Results are libc's: -1 with `errno` set. A moved descriptor takes only the calls that are sure to
//! be valid. For any other it returns to the kernel, whose error is then the real one.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use byway_client::sample::Timer;
use byway_client::{BlockingQueue, Control, Failure, Window, WindowKey};
use byway_nvme::vendor::Handle;
use byway_preload_setup::Route;
use byway_route::{Kind, Operation, Reason};

use crate::connection::QUEUES;
use crate::process::{self, exclusive};
use crate::table::{FdEntry, NO_POSITION, Tracking};
use crate::{lost_writes, moves, sys, usage};

/// The most that the kernel moves in one call.
const MAX_CALL: usize = 0x7fff_f000;
/// Every file system that Byway serves allows this offset.
const MAX_OFFSET: u64 = 1 << 40;

/// The outcome of a call on a moved descriptor.
pub enum Attempt {
    Done(isize),
    /// Only the kernel can answer, for this reason.
    Kernel(&'static str),
    /// The descriptor is being attached or detached.
    Again,
    /// No queue was free, or the session has ended.
    NoQueue,
    /// It would change a file that has no lease.
    NoLease(RawFd),
    /// The daemon knows no such window.
    Gone(WindowKey),
}

/// A descriptor's number, and its entry.
pub type Open = (RawFd, &'static FdEntry);

const UNUSUAL: Attempt = Attempt::Kernel("the program made a call that only the kernel can answer");

/// Runs a call by whichever route its descriptor is on.
#[inline(always)]
pub fn call(
    entry: &'static FdEntry,
    mut moved: impl FnMut() -> Attempt,
    native: impl FnOnce() -> isize,
) -> isize {
    let mut lease_waits = 0;
    while process::is_program() {
        let attempt = match entry.tracking() {
            Tracking::Moved => moved(),
            Tracking::Watched => {
                // A move changes the tracking and then waits for the count, so one sees the other.
                let caller = Caller::new(entry);
                if entry.tracking() == Tracking::Watched {
                    let result = native();
                    drop(caller);
                    return result;
                }
                continue;
            }
            Tracking::Moving => Attempt::Again,
            Tracking::Internal => return sys::fail(libc::EBADF),
            Tracking::Untracked | Tracking::Counted => break,
        };
        match attempt {
            Attempt::Done(result) => return result,
            failed if recover(entry, &failed, &mut lease_waits) => {}
            _ => break,
        }
    }
    native()
}

/// Keeps a watched descriptor from moving.
struct Caller(&'static FdEntry);

impl Caller {
    #[inline]
    fn new(entry: &'static FdEntry) -> Self {
        entry.callers.fetch_add(1, SeqCst);
        Self(entry)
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
fn recover(entry: &FdEntry, failed: &Attempt, lease_waits: &mut u32) -> bool {
    exclusive(|process| {
        process.notice_lost_daemon();
        let (Tracking::Moved, Some(session), Some(file)) =
            (entry.tracking(), process.connection.session(), entry.identity())
        else {
            return;
        };
        let reason = match *failed {
            Attempt::Kernel(reason) => reason.into(),
            Attempt::NoQueue if QUEUES.with_any(session, |_| ()).is_err() => {
                "a thread could not get a queue".into()
            }
            Attempt::NoLease(fd) => {
                *lease_waits += 1;
                match moves::await_lease(process, fd, entry) {
                    None if *lease_waits < Window::MAX_LEASE_WAITS => return,
                    reason => reason.unwrap_or(Reason::OpenElsewhere { process: None }).to_string(),
                }
            }
            Attempt::Gone(window) if window == entry.window() => "the daemon dropped it".into(),
            _ => return,
        };
        moves::detach_file(process, file, &reason);
    })
    .is_some()
}

/// Runs commands on a free queue. Returns their result, and whether the last was relayed.
#[inline(always)]
fn on_queue(
    (fd, entry): Open,
    action: impl FnOnce(&mut BlockingQueue, Handle) -> Result<usize, Failure>,
) -> Result<(usize, bool), Attempt> {
    let window = entry.window();
    let run =
        |queue: &mut BlockingQueue| Ok((action(queue, window.handle())?, queue.was_relayed()));
    QUEUES.with_free(window.serial(), run).ok_or(Attempt::NoQueue)?.map_err(|failure| match failure
    {
        Failure::Io(error) => Attempt::Done(sys::fail(error.raw_os_error().unwrap_or(libc::EIO))),
        Failure::NoLease => Attempt::NoLease(fd),
        Failure::Gone => Attempt::Gone(window),
    })
}

/// The program's memory in a read or a write.
pub enum Buffers<'a> {
    Read(&'a mut [IoSliceMut<'a>]),
    Write(&'a [IoSlice<'a>]),
}

impl Buffers<'_> {
    /// Their length, if a transfer at `offset` is one that the kernel would carry out in full.
    #[inline(always)]
    fn check(&self, entry: &FdEntry, offset: u64) -> Option<usize> {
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
        let is_plain = entry.flags.load(Relaxed) & libc::O_ACCMODE != forbidden
            && (bits as u32 | offset as u32) & entry.unaligned.load(Relaxed) == 0
            && len <= MAX_CALL
            && offset < MAX_OFFSET;
        is_plain.then_some(len)
    }
}

/// A read or a write, at `offset` or else at the descriptor's position, of `len` bytes if that is
/// known. `buffers` is asked only of a moved descriptor, and gives `None` for arguments that the
/// kernel should judge.
#[inline(always)]
pub fn transfer<'a>(
    open @ (fd, entry): Open,
    (kind, offset, len): (Kind, Option<u64>, usize),
    mut buffers: impl FnMut() -> Option<Buffers<'a>>,
    native: impl Fn() -> isize,
) -> isize {
    let is_due = std::cell::Cell::new(false);
    let moved = || {
        sys::cancellation_point();
        let Some(mut buffers) = buffers() else { return UNUSUAL };
        let at = offset.unwrap_or_else(|| entry.position.load(SeqCst));
        match (buffers.check(entry, at), offset, &buffers) {
            _ if at == NO_POSITION && offset.is_none() => Attempt::Again,
            (None, ..) => UNUSUAL,
            (Some(len), None, Buffers::Write(parts)) => write_at_position(open, parts, at, len),
            (Some(len), ..) => {
                match transfer_at(open, &mut buffers, Operation::new(kind, at, len), &is_due) {
                    // Reading again is harmless, so a read that lost a race for the position does.
                    Attempt::Done(read @ 1..)
                        if offset.is_none() && !advance(entry, at, read as u64) =>
                    {
                        Attempt::Again
                    }
                    attempt => attempt,
                }
            }
        }
    };
    let local = || {
        let (result, due) = run_local(open, (kind, offset, len), &native);
        is_due.set(due);
        result
    };
    let result = call(entry, moved, local);
    if is_due.get() {
        usage::review(fd, entry);
    }
    result
}

/// The short way for a [`transfer`] at an offset on a watched descriptor. No move need wait for a
/// call that leaves the position alone: if the descriptor has moved by the time that the kernel
/// looks, the call fails with `EBADF`, and this returns `None`.
#[inline(always)]
pub fn try_local(
    open @ (fd, entry): Open,
    transfer @ (_, offset, _): (Kind, Option<u64>, usize),
    native: impl Fn() -> isize,
) -> Option<isize> {
    if offset.is_none() || entry.tracking() != Tracking::Watched {
        return None;
    }
    let errno = sys::errno();
    let (result, is_due) = run_local(open, transfer, native);
    if result < 0 && sys::errno() == libc::EBADF {
        sys::set_errno(errno);
        return None;
    }
    if is_due {
        usage::review(fd, entry);
    }
    Some(result)
}

/// Returns the call's result, and whether a review is due.
#[inline(always)]
fn run_local(
    open @ (_, entry): Open,
    (kind, offset, len): (Kind, Option<u64>, usize),
    native: impl Fn() -> isize,
) -> (isize, bool) {
    let timer = entry.usage.timer(Operation::new(kind, offset.unwrap_or(0), len));
    let result = native();
    let Ok(len) = usize::try_from(result) else { return (result, false) };
    entry.count(Route::Local, len);
    match timer {
        Some(timer) => (result, record_local(open, timer, offset, len)),
        None => (result, entry.usage.count_down()),
    }
}

/// Returns whether a review is due.
#[inline(never)]
fn record_local((fd, entry): Open, timer: Timer, offset: Option<u64>, len: usize) -> bool {
    let mut sample = timer.stop(1, false);
    let operation = &mut sample.operation;
    // A vectored call's length was not known when it was chosen, at the rate for short calls.
    let weight = operation.sampling_rate();
    operation.len = len;
    if offset.is_none() && operation.kind == Kind::Write {
        operation.offset = rustix::fs::tell(sys::borrow(fd))
            .map_or(u64::MAX, |end| end.saturating_sub(len as u64));
    }
    let repeats = (operation.sampling_rate() / weight).max(1);
    entry.tracking() == Tracking::Counted || (0..repeats).any(|_| entry.usage.record(sample, false))
}

#[inline]
fn advance(entry: &FdEntry, from: u64, len: u64) -> bool {
    entry.position.compare_exchange(from, from + len, SeqCst, SeqCst).is_ok()
}

#[inline(always)]
fn transfer_at(
    open @ (fd, entry): Open,
    buffers: &mut Buffers<'_>,
    operation @ Operation { offset, len, .. }: Operation,
    is_due: &std::cell::Cell<bool>,
) -> Attempt {
    if let Buffers::Read(parts) = buffers {
        if let Some(len) = entry.cache.read(offset, parts, len, |hits| entry.usage.note_hits(hits))
        {
            entry.count(Route::Direct, len);
            return Attempt::Done(len as isize);
        } else if entry.cache.note_miss() {
            usage::map_cache(fd, entry);
        }
    }
    let timer = entry.usage.timer(operation);
    let (result, relayed) = match buffers {
        Buffers::Read(parts) => (read_moved(open, offset, parts, len), Route::RelayedRead),
        Buffers::Write(parts) => (write_moved(open, offset, parts, len), Route::RelayedWrite),
    };
    let (len, was_relayed) = match result {
        Ok(done) => done,
        Err(attempt) => return attempt,
    };
    entry.count(if was_relayed { relayed } else { Route::Direct }, len);
    is_due.set(match timer {
        Some(timer) => entry.usage.record(timer.stop(1, was_relayed), true),
        None => entry.usage.count_down(),
    });
    Attempt::Done(len as isize)
}

/// A read of a moved descriptor that has missed the read cache. Returns its length, and whether it was relayed.
#[inline(always)]
fn read_moved(
    open: Open,
    offset: u64,
    parts: &mut [IoSliceMut<'_>],
    len: usize,
) -> Result<(usize, bool), Attempt> {
    on_queue(open, |queue, handle| queue.read(handle, offset, parts, len))
}

/// The same for a write, and the sync that its description's flags ask for.
#[inline(always)]
fn write_moved(
    open @ (_, entry): Open,
    offset: u64,
    parts: &[IoSlice<'_>],
    len: usize,
) -> Result<(usize, bool), Attempt> {
    let mut was_relayed = false;
    let (written, _) = on_queue(open, |queue, handle| {
        let written = queue.write(handle, offset, parts, len)?;
        was_relayed = queue.was_relayed();
        if let Some(sync) = Control::after_write(entry.flags.load(Relaxed)) {
            queue.call(&sync.encode(handle))?;
        }
        Ok(written)
    })?;
    Ok((written, was_relayed))
}

/// A write at the position claims its range first, so that no other lands there, and then is a
/// positional write by whatever route the descriptor has.
#[inline(never)]
fn write_at_position(open: Open, parts: &[IoSlice<'_>], at: u64, len: usize) -> Attempt {
    let (fd, entry) = (sys::borrow(open.0), open.1);
    if !advance(entry, at, len as u64) {
        return Attempt::Again;
    }
    let written = transfer(
        open,
        (Kind::Write, Some(at), len),
        || Some(Buffers::Write(parts)),
        || {
            if lost_writes::fails_write(open.0, false) {
                return sys::fail(libc::EIO);
            }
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
pub fn seek((fd, entry): Open, step: i64, whence: i32, native: impl FnOnce() -> isize) -> isize {
    let moved = || {
        let position = entry.position.load(SeqCst);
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
            Some(to @ ..MAX_OFFSET) => entry
                .position
                .compare_exchange(position, to, SeqCst, SeqCst)
                .map_or(Attempt::Again, |_| Attempt::Done(to as isize)),
            _ => UNUSUAL,
        }
    };
    call(entry, moved, native)
}

fn is_writable(entry: &FdEntry) -> bool {
    entry.flags.load(Relaxed) & libc::O_ACCMODE != libc::O_RDONLY
}

/// A sync, `ftruncate` or `fallocate`.
pub fn control(
    open @ (fd, entry): Open,
    control: Control,
    native: impl FnOnce() -> isize,
) -> isize {
    // The others must not run twice, as a command may if the daemon dies under it.
    const REPEATABLE: i32 =
        libc::FALLOC_FL_KEEP_SIZE | libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
    let (mut was_moved, mut was_relayed) = (false, false);
    let moved = || {
        let is_plain = match control {
            Control::Resize(size) => is_writable(entry) && size < MAX_OFFSET,
            Control::Allocate(mode, offset, len) => {
                is_writable(entry)
                    && mode & !REPEATABLE == 0
                    && len > 0
                    && offset | len < MAX_OFFSET
            }
            _ => true,
        };
        if !is_plain {
            return UNUSUAL;
        }
        match on_queue(open, |queue, handle| queue.call(&control.encode(handle))) {
            Ok((result, relayed)) => {
                (was_moved, was_relayed) = (true, relayed);
                Attempt::Done(result as isize)
            }
            Err(attempt) => attempt,
        }
    };
    let timer = control.operation().and_then(|operation| entry.usage.timer(operation));
    let result = call(entry, moved, native);
    if let (Some(timer), 0..) = (timer, result)
        && entry.usage.record(timer.stop(1, was_relayed), was_moved)
    {
        usage::review(fd, entry);
    }
    result
}

/// Makes mtime cover the writes so far, for a query that the `O_PATH` description can then answer.
pub fn stamp(open @ (_, entry): Open) {
    if entry.tracking() == Tracking::Moved && is_writable(entry) {
        let errno = sys::errno();
        control(open, Control::Stamp, || 0);
        sys::set_errno(errno);
    }
}

/// A hint about the page cache, which a moved file does not use. `is_valid` is given its flags.
pub fn hint(
    entry: &'static FdEntry,
    is_valid: impl Fn(i32) -> bool,
    native: impl FnOnce() -> isize,
) -> isize {
    call(
        entry,
        || if is_valid(entry.flags.load(Relaxed)) { Attempt::Done(0) } else { UNUSUAL },
        native,
    )
}

/// A call that needs an ordinary descriptor, but leaves nothing behind that a later move would lose.
pub fn locally(
    entry: &'static FdEntry,
    reason: &'static str,
    native: impl FnOnce() -> isize,
) -> isize {
    call(entry, || Attempt::Kernel(reason), native)
}
