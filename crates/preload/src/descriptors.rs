//! Descriptors that are opened, closed, locked, or put to a use that Byway does not serve.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::connection::QUEUES;
use crate::process::{self, exclusive};
use crate::table::{self, FdEntry, Tracking};
use crate::{moves, reservations, sys};

/// A number that is never open, to hand to libc in place of one of Byway's own.
pub const NOT_OPEN: RawFd = RawFd::MAX;

pub const DUPLICATED: &str = "the program duplicated it";
const STANDARD_STREAM: &str = "it is a standard stream, which stdio reaches from inside libc";

/// Starts watching what `open` has returned.
#[inline]
pub fn opened(fd: RawFd, flags: i32) -> RawFd {
    if fd < 0 || flags & (libc::O_PATH | libc::O_DIRECTORY) != 0 {
        return fd;
    }
    if is_reporting() {
        count(fd, (fd <= 2).then_some(STANDARD_STREAM));
    } else if fd > 2
        && process::has_started()
        && process::is_program()
        && !process::are_moves_disabled()
    {
        table::enter(fd, Tracking::Watched);
    }
    fd
}

/// Whether new descriptors are looked up for the report. A sandbox may forbid the calls for that.
#[inline]
pub fn is_reporting() -> bool {
    process::statistics().is_some() && !process::is_sandboxed()
}

/// Has the report count the calls on a new descriptor, which stays local if there is a reason.
pub fn count(fd: RawFd, reason: Option<&str>) {
    exclusive(|process| {
        if let Some(entry) = table::enter(fd, Tracking::Watched) {
            moves::examine(process, fd, entry);
            if let Some(reason) = reason {
                moves::keep_local(process, entry, reason);
            }
        }
    });
}

/// Has the report count the calls on descriptors that the process started with.
pub fn count_inherited() {
    let list = |_: &mut process::Process| -> Vec<RawFd> {
        let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        names.filter_map(|name| name.file_name().to_str()?.parse().ok()).collect()
    };
    for fd in exclusive(list).unwrap_or_default() {
        count(fd, Some("a process inherited it"));
    }
}

/// Has the report count the calls on `to`, which is or is about to be a duplicate of `from`.
fn count_duplicate(from: RawFd, to: RawFd) {
    if let Some(original) = table::find(from).filter(|it| it.tracking() == Tracking::Counted)
        && table::find(to).is_none()
        && process::is_program()
        && let Some(entry) = table::enter(to, Tracking::Counted)
    {
        entry.set_record(original.record());
        entry.explain(DUPLICATED);
    }
}

/// Runs `duplicate`, which gives a free number the description of `fd`.
pub fn duplicating(fd: RawFd, duplicate: impl FnOnce(RawFd) -> RawFd) -> RawFd {
    let new = duplicate(keep_local(fd, DUPLICATED));
    count_duplicate(fd, new);
    new
}

/// Prepares for `close`, and returns the number to close.
#[inline]
pub fn closing(fd: RawFd) -> RawFd {
    let Some(entry) = table::find(fd) else { return fd };
    if entry.change(Tracking::Watched, Tracking::Untracked)
        || entry.change(Tracking::Counted, Tracking::Untracked)
    {
        reservations::end_unlocked(entry);
        return fd;
    }
    if process::is_library() {
        entry.change(Tracking::Internal, Tracking::Untracked);
        return fd;
    }
    exclusive(|process| if forget(process, fd, entry) { fd } else { NOT_OPEN }).unwrap_or(fd)
}

/// Returns whether the descriptor is the program's.
fn forget(process: &mut process::Process, fd: RawFd, entry: &FdEntry) -> bool {
    if entry.change(Tracking::Moved, Tracking::Moving) {
        // As with the kernel, closing reports no lost write.
        let _ = moves::close_window(process, fd, entry);
        moves::finish(entry, Tracking::Untracked);
    }
    entry.change(Tracking::Watched, Tracking::Untracked);
    entry.change(Tracking::Counted, Tracking::Untracked);
    reservations::end(process, entry);
    entry.tracking() != Tracking::Internal
}

/// Closes the program's descriptors in a range that holds some of ours or some that we watch.
/// Returns whether it has, or else the range is the kernel's to close.
pub fn close_range(first: u32, last: u32) -> bool {
    let inside = || table::all().filter(|(fd, _)| (first..=last).contains(&(*fd as u32)));
    let close = |process: &mut process::Process| {
        let mut next = first;
        for (ours, _) in inside().filter(|(fd, entry)| !forget(process, *fd, entry)) {
            if next < ours as u32 {
                sys::close_range(next, ours as u32 - 1);
            }
            next = ours as u32 + 1;
        }
        next > last || sys::close_range(next, last)
    };
    inside().next().is_some() && exclusive(close).unwrap_or(false)
}

/// Makes a descriptor local for good, and returns the number to hand to libc.
#[inline]
pub fn keep_local(fd: RawFd, reason: &str) -> RawFd {
    table::find(fd).map_or(fd, |entry| if keep_entry_local(entry, reason) { fd } else { NOT_OPEN })
}

#[inline(never)]
fn keep_entry_local(entry: &FdEntry, reason: &str) -> bool {
    if entry.tracking() == Tracking::Counted || !process::is_program() {
        return true;
    }
    if entry.change(Tracking::Watched, entry.when_local()) {
        entry.explain(reason);
        reservations::end_unlocked(entry);
    } else {
        exclusive(|process| moves::keep_local(process, entry, reason));
    }
    entry.tracking() != Tracking::Internal
}

/// As [`keep_local`], for a descriptor that is about to be closed by something other than `close`.
pub fn untrack(fd: RawFd) -> RawFd {
    let fd = keep_local(fd, "");
    if let Some(entry) = table::find(fd).filter(|_| process::is_program()) {
        entry.change(Tracking::Counted, Tracking::Untracked);
    }
    fd
}

/// Prepares for `dup2(from, to)`, and returns the number to hand to libc for `to`. If that is one
/// of Byway's own, the library gives the number up.
pub fn replacing(from: RawFd, to: RawFd) -> RawFd {
    let is_ours = || table::find(to).is_some_and(|entry| entry.tracking() == Tracking::Internal);
    let give_up = |process: &mut process::Process| {
        if is_ours() {
            process.disconnect("the program took the number of one of Byway's descriptors");
        }
        // Other threads' calls end promptly, now that their windows are closed.
        let start = Instant::now();
        while is_ours() && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_micros(100));
            QUEUES.drop_dead();
        }
        // Fill a free number now, or another thread's move could take it before libc does.
        if rustix::io::fcntl_getfd(sys::borrow(to)).is_err() {
            sys::replace(to, sys::borrow(from), true);
        }
    };
    if to > 2 && !process::are_moves_disabled() {
        exclusive(give_up);
    }
    if from == to {
        return keep_local(to, "");
    }
    let to = untrack(to);
    count_duplicate(from, to);
    to
}

/// Makes every open descriptor local for good.
pub fn keep_all_local(reason: &str) -> Option<()> {
    exclusive(|process| {
        table::all().for_each(|(_, entry)| moves::keep_local(process, entry, reason))
    })
}

/// The same for the descriptors that a new program would inherit.
pub fn keep_inheritable_local() {
    for (fd, _) in table::all().filter(|(fd, _)| !moves::closes_on_exec(*fd)) {
        keep_local(fd, "a child of the program inherited it");
    }
}

/// Ends the writers' windows, so that their files' times are final before the process is gone.
pub fn exiting() {
    if moves::any() {
        exclusive(|process| {
            let writes =
                |entry: &FdEntry| entry.flags.load(Relaxed) & libc::O_ACCMODE != libc::O_RDONLY;
            for (fd, entry) in table::all().filter(|(_, entry)| writes(entry)) {
                moves::detach(process, fd, entry, "");
            }
        });
    }
}

/// Runs `lock`, which takes a record lock on `fd`. Any move of the same file would drop that lock,
/// since it closes a descriptor. So the file returns first, and cannot move while it is locked.
pub fn locking<T>(fd: RawFd, lock: impl FnOnce(RawFd) -> T) -> T {
    struct Locker;
    impl Drop for Locker {
        fn drop(&mut self) {
            moves::LOCKERS.fetch_sub(1, SeqCst);
        }
    }
    const REASON: &str = "the program locked it";
    let fd = keep_local(fd, REASON);
    // Whatever else has kept the descriptor local, it could not move now.
    if let Some(entry) = table::find(fd) {
        entry.explain(REASON);
    }
    moves::LOCKERS.fetch_add(1, SeqCst);
    let _locker = Locker;
    if moves::any()
        && let Some(file) = moves::identify(fd).filter(|file| moves::may_include(*file))
    {
        exclusive(|process| moves::detach_file(process, file, REASON));
    }
    lock(fd)
}
