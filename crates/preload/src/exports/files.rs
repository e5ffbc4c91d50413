//! The calls that Byway serves or answers, and those that open descriptors.

#![allow(unsafe_code, reason = "exports C functions, and takes the program's pointers")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;

use byway_client::Control;
use byway_route::Kind;
use libc::{iovec, off_t};

use crate::calls::{self, Attempt, Buffers};
use crate::descriptors::{self, opened};
use crate::table::{self, FdEntry};
use crate::{lost_writes, process, sys};

/// The program's memory in a read or a write, not yet looked at.
#[derive(Clone, Copy)]
pub enum Memory {
    One(*mut c_void, usize),
    Many(*const iovec, c_int),
    /// The call has something that only the kernel or libc can judge.
    Doubtful,
}

#[inline(always)]
pub fn transfer(
    fd: c_int,
    is_write: bool,
    memory: Memory,
    offset: Option<off_t>,
    native: impl Fn() -> isize,
) -> isize {
    let native = || {
        if is_write && lost_writes::fails_write(fd, false) {
            sys::fail(libc::EIO)
        } else {
            native()
        }
    };
    let Some(entry) = table::find(fd) else { return native() };
    let len = if let Memory::One(_, len) = memory { len } else { 0 };
    let kind = if is_write { Kind::Write } else { Kind::Read };
    let transfer = (kind, offset.map(|offset| offset as u64), len);
    calls::try_local((fd, entry), transfer, native)
        .unwrap_or_else(|| transfer_tracked((fd, entry), transfer, memory, native))
}

#[inline(never)]
fn transfer_tracked(
    open: (c_int, &'static FdEntry),
    transfer @ (kind, ..): (Kind, Option<u64>, usize),
    memory: Memory,
    native: impl Fn() -> isize,
) -> isize {
    let mut one;
    let (start, count) = match memory {
        Memory::One(iov_base, iov_len) => {
            one = iovec { iov_base, iov_len };
            (&raw mut one, 1)
        }
        Memory::Many(start, count) => (start.cast_mut(), count),
        Memory::Doubtful => (std::ptr::null_mut(), 0),
    };
    let buffers = || {
        let is_sound = |part: &iovec| part.iov_base.addr() >= 4096 && part.iov_len as isize >= 0;
        let count =
            usize::try_from(count).ok().filter(|count| *count <= libc::UIO_MAXIOV as usize)?;
        // SAFETY: the program promises `count` vectors and the memory that they name. std's two
        // kinds of slice have the layout of `iovec`, and the vectors themselves are only read.
        unsafe {
            (!start.is_null() && std::slice::from_raw_parts(start, count).iter().all(is_sound))
                .then(|| match kind == Kind::Write {
                    true => Buffers::Write(std::slice::from_raw_parts(start.cast(), count)),
                    false => Buffers::Read(std::slice::from_raw_parts_mut(start.cast(), count)),
                })
        }
    };
    calls::transfer(open, transfer, buffers, native)
}

/// A fortified read, which libc ends the program for if the buffer is too short.
fn checked(buf: *mut c_void, len: usize, room: usize) -> Memory {
    if len <= room { Memory::One(buf, len) } else { Memory::Doubtful }
}

/// `preadv2` and `pwritev2`, whose offset of -1 means the descriptor's position.
fn flagged(iov: *const iovec, count: c_int, flags: c_int) -> Memory {
    if flags & !libc::RWF_HIPRI == 0 { Memory::Many(iov, count) } else { Memory::Doubtful }
}

/// Whether `pwritev2`'s flags ask for a sync.
pub fn is_sync(flags: c_int) -> bool {
    flags & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0
}

/// Runs `tracked` unless the descriptor is untracked.
#[inline(always)]
fn either(
    fd: c_int,
    native: impl Fn() -> c_int + Copy,
    tracked: impl FnOnce(&'static FdEntry, &dyn Fn() -> isize) -> isize,
) -> c_int {
    table::find(fd).map_or_else(native, |entry| tracked(entry, &|| native() as isize) as c_int)
}

#[inline(always)]
pub fn control(fd: c_int, control: Control, native: impl Fn() -> c_int + Copy) -> c_int {
    either(fd, native, |entry, native| calls::control((fd, entry), control, native))
}

fn sync(fd: c_int, kind: Control, real: impl Fn() -> c_int + Copy) -> c_int {
    control(fd, kind, || match real() {
        0 if lost_writes::fails_sync(fd) => sys::fail(libc::EIO) as c_int,
        result => result,
    })
}

#[inline(always)]
fn hint(fd: c_int, is_valid: impl Fn(c_int) -> bool, native: impl Fn() -> c_int + Copy) -> c_int {
    either(fd, native, |entry, native| calls::hint(entry, is_valid, native))
}

#[inline(always)]
fn locally(fd: c_int, reason: &'static str, native: impl Fn() -> c_int + Copy) -> c_int {
    either(fd, native, |entry, native| calls::locally(entry, reason, native))
}

/// For the functions that return their error, and leave `errno` alone.
fn returning_error(call: impl FnOnce() -> c_int) -> c_int {
    let errno = sys::errno();
    match call() {
        -1 => (sys::errno(), sys::set_errno(errno)).0,
        error => error,
    }
}

pub fn is_record_lock(command: c_int) -> bool {
    matches!(command, libc::F_SETLK | libc::F_SETLKW)
}

fn file_control(fd: c_int, command: c_int, real: impl Fn(c_int) -> c_int + Copy) -> c_int {
    let native = || real(fd);
    match command {
        _ if is_record_lock(command) => descriptors::locking(fd, real),
        libc::F_GETFL => either(fd, native, |entry, native| {
            calls::call(entry, || Attempt::Done(entry.flags.load(Relaxed) as isize), native)
        }),
        // The `O_PATH` descriptor has this flag, but a move must not be copying it just then.
        libc::F_GETFD | libc::F_SETFD => either(fd, native, |entry, native| {
            let under_lock = || process::exclusive(|_| native());
            calls::call(entry, || under_lock().map_or(Attempt::Again, Attempt::Done), native)
        }),
        // The last four get and set hints of how long data will live.
        libc::F_SETFL | libc::F_GETLK | libc::F_OFD_GETLK | 1035..=1038 => {
            locally(fd, "the program called fcntl on it", native)
        }
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => descriptors::duplicating(fd, real),
        libc::F_OFD_SETLK | libc::F_OFD_SETLKW => descriptors::locking(fd, real),
        _ => real(descriptors::keep_local(fd, "the program called fcntl on it")),
    }
}

/// Some requests name other descriptors, in their argument or in a structure.
pub fn prepare_ioctl(fd: c_int, request: usize) -> c_int {
    const REASON: &str = "the program called ioctl";
    // File systems in general, ext4, XFS and loop devices.
    if matches!((request >> 8) as u8, 0x94 | b'f' | b'X' | b'L') && table::all().next().is_some() {
        descriptors::keep_all_local(REASON);
    }
    descriptors::keep_local(fd, REASON)
}

replace! {
    open | open64 | __open | __open64: (path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |real| opened(real(path, flags, mode), flags);
    __open_2 | __open64_2: (path: *const c_char, flags: c_int) -> c_int =
        |real| opened(real(path, flags), flags);
    openat | openat64: (dir: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |real| opened(real(dir, path, flags, mode), flags);
    __openat_2 | __openat64_2: (dir: c_int, path: *const c_char, flags: c_int) -> c_int =
        |real| opened(real(dir, path, flags), flags);
    creat | creat64: (path: *const c_char, mode: c_uint) -> c_int = |real| opened(real(path, mode), 0);
    mkstemp | mkstemp64: (name: *mut c_char) -> c_int = |real| opened(real(name), 0);
    mkostemp | mkostemp64 | mkstemps | mkstemps64: (name: *mut c_char, more: c_int) -> c_int =
        |real| opened(real(name, more), 0);
    mkostemps | mkostemps64: (name: *mut c_char, suffix: c_int, flags: c_int) -> c_int =
        |real| opened(real(name, suffix, flags), 0);
    dup: (fd: c_int) -> c_int = |real| descriptors::duplicating(fd, real);
    close | __close: (fd: c_int) -> c_int = |real| real(descriptors::closing(fd));

    read | __read: (fd: c_int, buf: *mut c_void, len: usize) -> isize =
        |real| transfer(fd, false, Memory::One(buf, len), None, move || real(fd, buf, len));
    write | __write: (fd: c_int, buf: *mut c_void, len: usize) -> isize =
        |real| transfer(fd, true, Memory::One(buf, len), None, move || real(fd, buf, len));
    pread | pread64 | __pread64: (fd: c_int, buf: *mut c_void, len: usize, at: off_t) -> isize =
        |real| transfer(fd, false, Memory::One(buf, len), Some(at), move || real(fd, buf, len, at));
    pwrite | pwrite64 | __pwrite64: (fd: c_int, buf: *mut c_void, len: usize, at: off_t) -> isize =
        |real| transfer(fd, true, Memory::One(buf, len), Some(at), move || real(fd, buf, len, at));
    __read_chk: (fd: c_int, buf: *mut c_void, len: usize, room: usize) -> isize =
        |real| transfer(fd, false, checked(buf, len, room), None, move || real(fd, buf, len, room));
    __pread_chk | __pread64_chk:
        (fd: c_int, buf: *mut c_void, len: usize, at: off_t, room: usize) -> isize = |real| {
            transfer(fd, false, checked(buf, len, room), Some(at), move || real(fd, buf, len, at, room))
        };
    readv: (fd: c_int, iov: *const iovec, count: c_int) -> isize =
        |real| transfer(fd, false, Memory::Many(iov, count), None, move || real(fd, iov, count));
    writev: (fd: c_int, iov: *const iovec, count: c_int) -> isize =
        |real| transfer(fd, true, Memory::Many(iov, count), None, move || real(fd, iov, count));
    preadv | preadv64: (fd: c_int, iov: *const iovec, count: c_int, at: off_t) -> isize = |real| {
        transfer(fd, false, Memory::Many(iov, count), Some(at), move || real(fd, iov, count, at))
    };
    pwritev | pwritev64: (fd: c_int, iov: *const iovec, count: c_int, at: off_t) -> isize = |real| {
        transfer(fd, true, Memory::Many(iov, count), Some(at), move || real(fd, iov, count, at))
    };
    preadv2 | preadv64v2:
        (fd: c_int, iov: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize = |real| {
            let native = move || real(fd, iov, count, at, flags);
            transfer(fd, false, flagged(iov, count, flags), (at != -1).then_some(at), native)
        };
    pwritev2 | pwritev64v2:
        (fd: c_int, iov: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize = |real| {
            let native = move || match is_sync(flags) && lost_writes::fails_write(fd, true) {
                true => sys::fail(libc::EIO),
                false => real(fd, iov, count, at, flags),
            };
            transfer(fd, true, flagged(iov, count, flags), (at != -1).then_some(at), native)
        };
    lseek | lseek64 | __lseek: (fd: c_int, step: off_t, whence: c_int) -> isize = |real| {
        let native = || real(fd, step, whence);
        table::find(fd).map_or_else(native, |entry| calls::seek((fd, entry), step, whence, native))
    };

    fsync: (fd: c_int) -> c_int = |real| sync(fd, Control::SyncAll, || real(fd));
    fdatasync: (fd: c_int) -> c_int = |real| sync(fd, Control::SyncData, || real(fd));
    ftruncate | ftruncate64: (fd: c_int, size: off_t) -> c_int =
        |real| control(fd, Control::Resize(size as u64), || real(fd, size));
    fallocate | fallocate64: (fd: c_int, mode: c_int, at: off_t, len: off_t) -> c_int =
        |real| control(fd, Control::Allocate(mode, at as u64, len as u64), || real(fd, mode, at, len));
    posix_fallocate | posix_fallocate64: (fd: c_int, at: off_t, len: off_t) -> c_int = |real| {
        let native = || real(fd, at, len);
        match returning_error(|| control(fd, Control::Allocate(0, at as u64, len as u64), native)) {
            // libc has a way round this.
            libc::EOPNOTSUPP => locally(fd, "its file system cannot allocate", native),
            error => error,
        }
    };

    posix_fadvise | posix_fadvise64: (fd: c_int, at: off_t, len: off_t, advice: c_int) -> c_int =
        |real| {
            let is_valid = |_| at | len >= 0 && (0..=libc::POSIX_FADV_NOREUSE).contains(&advice);
            returning_error(|| hint(fd, is_valid, || real(fd, at, len, advice)))
        };
    readahead: (fd: c_int, at: off_t, len: usize) -> isize = |real| {
        let is_valid = |flags| at | len as off_t >= 0 && flags & libc::O_ACCMODE != libc::O_WRONLY;
        hint(fd, is_valid, || real(fd, at, len) as c_int) as isize
    };
    sync_file_range: (fd: c_int, at: off_t, len: off_t, flags: c_uint) -> c_int = |real| {
        let is_valid = |_| at | len >= 0 && at.checked_add(len).is_some() && flags < 8;
        hint(fd, is_valid, || real(fd, at, len, flags))
    };

    fcntl | fcntl64 | __fcntl: (fd: c_int, command: c_int, argument: usize) -> c_int =
        |real| file_control(fd, command, |fd| real(fd, command, argument));
    lockf | lockf64: (fd: c_int, command: c_int, len: off_t) -> c_int =
        |real| descriptors::locking(fd, |fd| real(fd, command, len));
    ioctl: (fd: c_int, request: usize, argument: usize) -> c_int = |real| match request as libc::Ioctl {
        libc::FIOCLEX | libc::FIONCLEX | libc::TCGETS =>
            locally(fd, "the program called ioctl", || real(fd, request, argument)),
        _ => real(prepare_ioctl(fd, request), request, argument),
    };
    isatty: (fd: c_int) -> c_int = |real| either(fd, || real(fd), |entry, native| {
        calls::call(entry, || Attempt::Done(sys::fail(libc::ENOTTY) + 1), native).max(0)
    });
}
