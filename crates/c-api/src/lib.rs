//! Byway's blocking and queue interfaces for C. `include/byway_client.h` is the reference.
//!
//! Handles cross the boundary as `Option<&T>` and `Option<Box<T>>`, which C sees as pointers that
//! may be null.
#![allow(unsafe_code, reason = "exports C functions, which take raw buffers and strings")]
#![allow(clippy::missing_safety_doc, reason = "the header states each function's contract")]

mod file;
mod lock;
mod queue;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use byway::Runtime;

/// Where C wants a new handle.
type Out<'a, T> = Option<&'a mut MaybeUninit<Box<T>>>;

/// The negative `errno` for an error.
fn negative(error: io::Error) -> c_int {
    -error.raw_os_error().unwrap_or(match error.kind() {
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::Unsupported => libc::EOPNOTSUPP,
        ErrorKind::QuotaExceeded => libc::EDQUOT,
        ErrorKind::OutOfMemory => libc::ENOMEM,
        _ => libc::EIO,
    })
}

fn status(call: impl FnOnce() -> io::Result<()>) -> c_int {
    call().map_or_else(negative, |()| 0)
}

fn count(result: io::Result<usize>) -> isize {
    result.map_or_else(|error| negative(error) as isize, |count| count as isize)
}

fn given<T>(pointer: Option<T>) -> io::Result<T> {
    pointer.ok_or_else(|| ErrorKind::InvalidInput.into())
}

fn hand_over<T>(out: Out<T>, make: impl FnOnce() -> io::Result<T>) -> c_int {
    status(|| {
        given(out)?.write(Box::new(make()?));
        Ok(())
    })
}

/// `text` must be null or a C string that outlives the result.
unsafe fn path<'a>(text: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// [`Runtime::connect`], or with no socket [`Runtime::new`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_runtime_new(socket: *const c_char, out: Out<Runtime>) -> c_int {
    // SAFETY: the header asks for null or a string.
    hand_over(out, || unsafe { path(socket) }.map_or_else(Runtime::new, Runtime::connect))
}

/// Drops a runtime.
#[unsafe(no_mangle)]
pub extern "C" fn byway_runtime_free(_: Option<Box<Runtime>>) {}
