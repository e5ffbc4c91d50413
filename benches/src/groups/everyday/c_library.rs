//! `libbyway_client.so` as a [`File`], called as a C program would call it.
#![allow(unsafe_code, reason = "loads and calls a C library")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};

use super::file::{Clients, Close, File, Job, Mode};
use crate::Skip;

const LIBRARY: &str = "libbyway_client.so";

/// A `byway_runtime *` or a `byway_file *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: the header lets threads share runtimes and files.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

/// Declares the functions of `byway_client.h` that are used, without their prefix.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Functions {
            /// `library` must come from `dlopen`, and never be closed.
            unsafe fn find(library: *mut c_void) -> Result<Self> {
                Ok(Self {$($name: {
                    let name = CString::new(concat!("byway_", stringify!($name)))?;
                    // SAFETY: the caller's promise, and the name is a C string.
                    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
                    ensure!(!address.is_null(), "{LIBRARY} lacks {name:?}; build it again");
                    // SAFETY: the signature is the header's.
                    unsafe {
                        std::mem::transmute::<
                            *mut c_void,
                            unsafe extern "C" fn($($parameter),*) -> $result,
                        >(address)
                    }
                },)*})
            }
        }
    };
}

functions! {
    runtime_new(*const c_char, *mut Handle) -> c_int;
    runtime_free(Handle) -> ();
    open(Handle, *const c_char, c_int, libc::mode_t, *mut Handle) -> c_int;
    close(Handle) -> ();
    pread(Handle, *mut u8, usize, u64) -> isize;
    pwrite(Handle, *const u8, usize, u64) -> isize;
    read(Handle, *mut u8, usize) -> isize;
    write(Handle, *const u8, usize) -> isize;
    lseek(Handle, i64, c_int) -> i64;
    ftruncate(Handle, u64) -> c_int;
    fsync(Handle) -> c_int;
    fdatasync(Handle) -> c_int;
    route(Handle, *mut u8, usize) -> c_int;
}

/// Calls a function on the handle of a [`CRuntime`] or a [`CFile`], and turns a negative `errno`
/// into an error. Each pointer must be to a C string, an out parameter or a buffer with its length.
macro_rules! call {
    ($owner:expr, $name:ident $(, $argument:expr)*) => {
        // SAFETY: the handle is valid until its owner is dropped, and see above for the arguments.
        check(unsafe { ($owner.functions.$name)($owner.handle $(, $argument)*) } as i64)
    };
}

fn check(result: i64) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub struct CRuntime {
    functions: Functions,
    handle: Handle,
}

impl CRuntime {
    /// Loads the library that was built beside this program, or else the installed one.
    pub fn connect(socket: &Path) -> Result<Self> {
        let this = std::env::current_exe()?;
        let mut built = this.ancestors().skip(1).take(2).map(|dir| dir.join(LIBRARY));
        let path = c_path(&built.find(|path| path.is_file()).unwrap_or(LIBRARY.into()))?;
        // SAFETY: the path is a C string, and the library is Byway's own.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        let why = format!("it needs {LIBRARY}: cargo build --release -p byway-c-api");
        ensure!(!library.is_null(), Skip(why));
        // SAFETY: the library has just been opened, and is never closed.
        let functions = unsafe { Functions::find(library) }?;
        let (socket, mut handle) = (c_path(socket)?, Handle(null_mut()));
        // SAFETY: the arguments are a C string and an out parameter.
        check(unsafe { (functions.runtime_new)(socket.as_ptr(), &raw mut handle) }.into())?;
        Ok(Self { functions, handle })
    }
}

impl Drop for CRuntime {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the header lets files outlive their runtime.
        unsafe { (self.functions.runtime_free)(self.handle) }
    }
}

pub struct CFile {
    functions: Functions,
    handle: Handle,
}

impl Drop for CFile {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { (self.functions.close)(self.handle) }
    }
}

impl File for CFile {
    fn open(job: &Job, path: &Path, mode: Mode) -> io::Result<Self> {
        let runtime = job.clients.c.get().ok_or(io::ErrorKind::NotConnected)?;
        let flags = match mode {
            Mode::Read => libc::O_RDONLY,
            Mode::ReadWrite => libc::O_CREAT | libc::O_RDWR,
            Mode::Truncate => libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC,
            Mode::Append => libc::O_CREAT | libc::O_WRONLY | libc::O_APPEND,
            Mode::ReadAppend => libc::O_CREAT | libc::O_RDWR | libc::O_APPEND,
        };
        let (path, mut handle) = (c_path(path)?, Handle(null_mut()));
        call!(runtime, open, path.as_ptr(), flags, 0o666, &raw mut handle)?;
        Ok(Self { functions: runtime.functions, handle })
    }

    fn set_len(&self, size: u64) -> io::Result<()> {
        call!(self, ftruncate, size).map(drop)
    }

    fn sync_data(&self) -> io::Result<()> {
        call!(self, fdatasync).map(drop)
    }

    fn sync_all(&self) -> io::Result<()> {
        call!(self, fsync).map(drop)
    }
}

impl Close for CFile {
    fn route(&self, _: &Clients) -> io::Result<Option<String>> {
        let mut text = [0; 512];
        call!(self, route, text.as_mut_ptr(), text.len())?;
        let text = CStr::from_bytes_until_nul(&text).map_err(io::Error::other)?;
        Ok(Some(text.to_string_lossy().into()))
    }
}

impl FileExt for CFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        call!(self, pread, buffer.as_mut_ptr(), buffer.len(), offset)
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        call!(self, pwrite, buffer.as_ptr(), buffer.len(), offset)
    }
}

impl Read for CFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        call!(self, read, buffer.as_mut_ptr(), buffer.len())
    }
}

impl Write for CFile {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        call!(self, write, buffer.as_ptr(), buffer.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for CFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let (offset, whence) = match to {
            SeekFrom::Start(offset) => (offset as i64, libc::SEEK_SET),
            SeekFrom::Current(offset) => (offset, libc::SEEK_CUR),
            SeekFrom::End(offset) => (offset, libc::SEEK_END),
        };
        call!(self, lseek, offset, whence).map(|position| position as u64)
    }
}
