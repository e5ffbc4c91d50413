//! `libbyway_client.so`, called as a C program would call it.
#![allow(unsafe_code, reason = "loads and calls a C library")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};

use super::{byway, skip};

/// A `byway_runtime *` or a `byway_file *`.
type Handle = *mut c_void;

/// The library that was built beside the command, at a path that every user can reach.
pub fn path() -> Result<PathBuf> {
    let path = Path::new(byway().get_program()).with_file_name("libbyway_client.so");
    match path.exists() {
        true => Ok(path),
        false => skip("build the C library with `cargo build -p byway-c-api`"),
    }
}

/// The library, and a runtime of its own that lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Runtime {
    handle: Handle,
    open: unsafe extern "C" fn(Handle, *const c_char, c_int, libc::mode_t, *mut Handle) -> c_int,
    close: unsafe extern "C" fn(Handle),
    pread: unsafe extern "C" fn(Handle, *mut u8, usize, u64) -> isize,
    pwrite: unsafe extern "C" fn(Handle, *const u8, usize, u64) -> isize,
}

/// `F` must be the type that the header gives the function.
unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    ensure!(!address.is_null(), "the C library lacks {name:?}");
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}

impl Runtime {
    pub fn load(library: &Path) -> Result<Self> {
        let (name, mut handle) = (CString::new(library.as_os_str().as_bytes())?, null_mut());
        // SAFETY: the library is Byway's own and is never closed, and the types are the header's.
        unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW);
            ensure!(!library.is_null(), "cannot load {name:?}");
            let new: unsafe extern "C" fn(*const c_char, *mut Handle) -> c_int =
                find(library, c"byway_runtime_new")?;
            check(new(null(), &raw mut handle) as isize)?;
            Ok(Self {
                handle,
                open: find(library, c"byway_open")?,
                close: find(library, c"byway_close")?,
                pread: find(library, c"byway_pread")?,
                pwrite: find(library, c"byway_pwrite")?,
            })
        }
    }

    /// Opens a file for reading and writing.
    pub fn open(self, path: &Path) -> io::Result<File> {
        let (path, mut handle) = (CString::new(path.as_os_str().as_bytes())?, null_mut());
        // SAFETY: the runtime is never freed, and the rest are a C string and an out parameter.
        let result =
            unsafe { (self.open)(self.handle, path.as_ptr(), libc::O_RDWR, 0, &raw mut handle) };
        check(result as isize).map(|_| File { runtime: self, handle })
    }
}

pub struct File {
    runtime: Runtime,
    handle: Handle,
}

impl FileExt for File {
    fn read_at(&self, data: &mut [u8], offset: u64) -> io::Result<usize> {
        // SAFETY: the file is open, and the buffer has that length.
        check(unsafe { (self.runtime.pread)(self.handle, data.as_mut_ptr(), data.len(), offset) })
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        // SAFETY: as above.
        check(unsafe { (self.runtime.pwrite)(self.handle, data.as_ptr(), data.len(), offset) })
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { (self.runtime.close)(self.handle) }
    }
}
