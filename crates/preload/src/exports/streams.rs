//! stdio's streams. Their descriptors never move, but the report counts the reads and writes that
//! the program makes on them itself, as C++'s file streams do.

#![allow(unsafe_code, reason = "exports C functions, and takes the program's pointers")]

use std::ffi::{c_char, c_int};

use libc::FILE;

use crate::{descriptors, process, sys};

/// A stream in memory has none.
fn descriptor_of(stream: *mut FILE) -> Option<c_int> {
    let errno = sys::errno();
    // SAFETY: the stream is one that libc has just returned, or that the program is about to close.
    let fd = (!stream.is_null()).then(|| unsafe { libc::fileno(stream) });
    sys::set_errno(errno);
    fd.filter(|fd| *fd >= 0)
}

fn opened(stream: *mut FILE) -> *mut FILE {
    if descriptors::is_reporting()
        && let Some(fd) = descriptor_of(stream)
    {
        descriptors::count(fd, Some("the program opened it with fopen"));
    }
    stream
}

fn closing(stream: *mut FILE) -> *mut FILE {
    if process::statistics().is_some()
        && let Some(fd) = descriptor_of(stream)
    {
        descriptors::untrack(fd);
    }
    stream
}

replace! {
    fopen | fopen64: (path: *const c_char, mode: *const c_char) -> *mut FILE =
        |real| opened(real(path, mode));
    freopen | freopen64: (path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE =
        |real| opened(real(path, mode, closing(stream)));
    fclose: (stream: *mut FILE) -> c_int = |real| real(closing(stream));
}
