//! Descriptors that are opened, closed, locked, or put to a use that Byway does not serve.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::process::{self, exclusive};
use crate::table::{self, Slot, State};
use crate::{lanes, moves, sys};

/// A number that is never open, to hand to libc in place of one of Byway's own.
pub const NOT_OPEN: RawFd = RawFd::MAX;

/// Starts watching what `open` has returned. The standard streams stay native, since stdio reaches
/// them from inside libc.
#[inline]
pub fn opened(fd: RawFd, flags: i32) -> RawFd {
    if fd > 2
        && flags & (libc::O_PATH | libc::O_DIRECTORY) == 0
        && process::has_started()
        && process::is_program()
        // A sandbox may forbid the calls that watching makes.
        && (!process::is_retired() || process::ledger().is_some())
        && let Some(slot) = table::enter(fd, State::Watched)
        && process::ledger().is_some()
    {
        exclusive(|process| moves::examine(process, fd, slot));
    }
    fd
}

/// Prepares for `close`, and returns the number to close.
#[inline]
pub fn closing(fd: RawFd) -> RawFd {
    let Some(slot) = table::find(fd) else { return fd };
    if slot.change(State::Watched, State::Native) || slot.change(State::Counted, State::Native) {
        return fd;
    }
    if process::is_library() {
        slot.change(State::Ours, State::Native);
        return fd;
    }
    exclusive(|process| if forget(process, slot) { fd } else { NOT_OPEN }).unwrap_or(fd)
}

/// Returns whether the descriptor is the program's.
fn forget(process: &process::Process, slot: &Slot) -> bool {
    if slot.change(State::Moved, State::Moving) {
        moves::withdraw(process, slot);
        moves::finish(slot, State::Native);
    }
    slot.change(State::Watched, State::Native);
    slot.change(State::Counted, State::Native);
    slot.state() != State::Ours
}

/// Closes the program's descriptors in a range that holds some of ours or some that we watch.
/// Returns whether it has, or else the range is the kernel's to close.
pub fn close_range(first: u32, last: u32) -> bool {
    let inside = || table::all().filter(|(fd, _)| (first..=last).contains(&(*fd as u32)));
    let close = |process: &mut process::Process| {
        let mut next = first;
        for (ours, _) in inside().filter(|(_, slot)| !forget(process, slot)) {
            if next < ours as u32 {
                sys::close_range(next, ours as u32 - 1);
            }
            next = ours as u32 + 1;
        }
        next > last || sys::close_range(next, last)
    };
    inside().next().is_some() && exclusive(close).unwrap_or(false)
}

/// Makes a descriptor the kernel's for good, and returns the number to hand to libc.
#[inline]
pub fn release(fd: RawFd, reason: &str) -> RawFd {
    table::find(fd).map_or(fd, |slot| if release_slot(slot, reason) { fd } else { NOT_OPEN })
}

#[inline(never)]
fn release_slot(slot: &Slot, reason: &str) -> bool {
    if slot.state() == State::Counted || !process::is_program() {
        return true;
    }
    if slot.change(State::Watched, slot.settled()) {
        slot.explain(reason);
    } else {
        exclusive(|process| moves::settle(process, slot, reason));
    }
    slot.state() != State::Ours
}

/// As [`release`], for a descriptor that will be closed where we cannot see it.
pub fn lose(fd: RawFd, reason: &str) -> RawFd {
    let fd = release(fd, reason);
    table::find(fd).map(|slot| slot.change(State::Counted, State::Native));
    fd
}

/// Prepares for `dup2(from, to)`, and returns the number to hand to libc for `to`. If that is one
/// of Byway's own, Byway gets out of the way.
pub fn replacing(from: RawFd, to: RawFd) -> RawFd {
    let is_ours = || table::find(to).is_some_and(|slot| slot.state() == State::Ours);
    let vacate = |process: &mut process::Process| {
        if is_ours() {
            process.disconnect("the program took the number of one of Byway's descriptors");
        }
        // Other threads' calls end promptly, now that their windows are closed.
        let start = Instant::now();
        while is_ours() && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_micros(100));
            lanes::drop_dead();
        }
        // Fill a free number now, or another thread's move could take it before libc does.
        if rustix::io::fcntl_getfd(sys::borrow(to)).is_err() {
            sys::replace(to, sys::borrow(from), true);
        }
    };
    if to > 2 && !process::is_retired() {
        exclusive(vacate);
    }
    lose(to, "the program replaced it with dup2")
}

/// Makes every open descriptor the kernel's for good.
pub fn release_all(reason: &str) -> Option<()> {
    exclusive(|process| table::all().for_each(|(_, slot)| moves::settle(process, slot, reason)))
}

/// Releases the descriptors that a new program would inherit.
pub fn release_inheritable() {
    for (fd, _) in table::all().filter(|(fd, _)| !moves::closes_on_exec(*fd)) {
        release(fd, "a child of the program inherited it");
    }
}

/// Ends the writers' windows, so that their files' times are final before the process is gone.
pub fn exiting() {
    if moves::any() {
        exclusive(|process| {
            let writes = |slot: &Slot| slot.flags.load(Relaxed) & libc::O_ACCMODE != libc::O_RDONLY;
            for (fd, slot) in table::all().filter(|(_, slot)| writes(slot)) {
                moves::bring_back(process, fd, slot, "");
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
    let fd = release(fd, REASON);
    moves::LOCKERS.fetch_add(1, SeqCst);
    let _locker = Locker;
    if moves::any()
        && let Some(file) = moves::identify(fd).filter(|file| moves::may_include(*file))
    {
        exclusive(|process| moves::bring_back_file(process, file, REASON));
    }
    lock(fd)
}
