//! The blocking interface.

use std::ffi::{c_char, c_int};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use byway::{File, Runtime};

use crate::{Out, count, given, hand_over, negative, status};

/// `BYWAY_PREFER_DIRECT`, a bit that `open` does not use.
const PREFER_DIRECT: c_int = 1 << 30;

/// Checks a C buffer as the kernel would, and gives an empty one an address that Rust accepts.
fn checked(buffer: *const u8, len: usize) -> io::Result<*mut u8> {
    match len {
        0 => Ok(std::ptr::dangling_mut()),
        _ if buffer.is_null() => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        _ if len > isize::MAX as usize => Err(ErrorKind::InvalidInput.into()),
        _ => Ok(buffer.cast_mut()),
    }
}

/// `buffer` must be null or have `len` readable bytes.
unsafe fn source<'a>(buffer: *const u8, len: usize) -> io::Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    checked(buffer, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
}

/// `buffer` must be null or have `len` writable bytes that nothing else is using.
unsafe fn target<'a>(buffer: *mut u8, len: usize) -> io::Result<&'a mut [u8]> {
    // SAFETY: the caller's promise. The library only writes to it, so it may be uninitialised.
    checked(buffer, len).map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) })
}

fn position(call: impl FnOnce() -> io::Result<u64>) -> i64 {
    call().map_or_else(|error| negative(error).into(), |position| position as i64)
}

/// `open(2)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_open(
    runtime: Option<&Runtime>,
    path: *const c_char,
    flags: c_int,
    mode: libc::mode_t,
    out: Out<File>,
) -> c_int {
    hand_over(out, || {
        let access = flags & libc::O_ACCMODE;
        let mut options = given(runtime)?.options();
        options.read(matches!(access, libc::O_RDONLY | libc::O_RDWR));
        options.write(matches!(access, libc::O_WRONLY | libc::O_RDWR));
        if flags & PREFER_DIRECT != 0 {
            options.prefer_direct(true);
        }
        // SAFETY: the header asks for a string.
        options
            .custom_flags(flags & !PREFER_DIRECT)
            .mode(mode)
            .open(given(unsafe { crate::path(path) })?)
    })
}

/// Drops a file.
#[unsafe(no_mangle)]
pub extern "C" fn byway_close(_: Option<Box<File>>) {}

/// `pread(2)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_pread(
    file: Option<&File>,
    buffer: *mut u8,
    len: usize,
    offset: u64,
) -> isize {
    // SAFETY: the contract of `pread`.
    count(unsafe { target(buffer, len) }.and_then(|buffer| given(file)?.read_at(buffer, offset)))
}

/// `pwrite(2)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_pwrite(
    file: Option<&File>,
    buffer: *const u8,
    len: usize,
    offset: u64,
) -> isize {
    // SAFETY: the contract of `pwrite`.
    count(unsafe { source(buffer, len) }.and_then(|buffer| given(file)?.write_at(buffer, offset)))
}

/// `read(2)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_read(file: Option<&File>, buffer: *mut u8, len: usize) -> isize {
    // SAFETY: the contract of `read`.
    count(unsafe { target(buffer, len) }.and_then(|buffer| given(file)?.read(buffer)))
}

/// `write(2)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_write(file: Option<&File>, buffer: *const u8, len: usize) -> isize {
    // SAFETY: the contract of `write`.
    count(unsafe { source(buffer, len) }.and_then(|buffer| given(file)?.write(buffer)))
}

/// `lseek(2)`.
#[unsafe(no_mangle)]
pub extern "C" fn byway_lseek(file: Option<&File>, offset: i64, whence: c_int) -> i64 {
    let from = match whence {
        libc::SEEK_SET => offset.try_into().ok().map(SeekFrom::Start),
        libc::SEEK_CUR => Some(SeekFrom::Current(offset)),
        libc::SEEK_END => Some(SeekFrom::End(offset)),
        _ => None,
    };
    position(|| given(file)?.seek(given(from)?))
}

/// [`File::set_len`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_ftruncate(file: Option<&File>, size: u64) -> c_int {
    status(|| given(file)?.set_len(size))
}

/// [`File::fallocate`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_fallocate(
    file: Option<&File>,
    mode: c_int,
    offset: u64,
    len: u64,
) -> c_int {
    status(|| given(file)?.fallocate(mode, offset, len))
}

/// [`File::sync_all`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_fsync(file: Option<&File>) -> c_int {
    status(|| given(file)?.sync_all())
}

/// [`File::sync_data`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_fdatasync(file: Option<&File>) -> c_int {
    status(|| given(file)?.sync_data())
}

/// The length in [`File::metadata`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_size(file: Option<&File>) -> i64 {
    position(|| Ok(given(file)?.metadata()?.len()))
}

/// [`File::preallocate_written`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_preallocate_written(file: Option<&File>, size: u64) -> c_int {
    status(|| given(file)?.preallocate_written(size))
}

/// [`File::route`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_route(file: Option<&File>, text: *mut u8, len: usize) -> c_int {
    // SAFETY: the header asks for `len` writable bytes.
    let described = unsafe { target(text, len) }.and_then(|text| {
        let route = given(file)?.route();
        if let Some(room) = len.checked_sub(1) {
            let whole = route.to_string();
            let end = whole.floor_char_boundary(room);
            text[..end].copy_from_slice(&whole.as_bytes()[..end]);
            text[end] = 0;
        }
        Ok(route.is_direct().into())
    });
    described.unwrap_or_else(negative)
}
