//! The functions that stand in for libc's, and the way on to the real ones.

#![allow(unsafe_code, reason = "exports C functions, and calls libc's through pointers")]

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys;

/// Runs a block when the library is loaded.
macro_rules! on_load {
    ($body:expr) => {
        const _: () = {
            extern "C" fn run() {
                $body;
            }
            #[used]
            #[unsafe(link_section = ".init_array")]
            static RUN: extern "C" fn() = run;
        };
    };
}

/// Declares `REAL`, the function that `$name` hides. It is looked up at load, since `dlsym` is not
/// safe in a signal handler.
macro_rules! real {
    ($name:ident) => {
        static REAL: super::Real = super::Real::new(concat!(stringify!($name), "\0"));
        on_load!(REAL.find());
    };
}

/// Exports a function under each of its names. In the body, `$real` is the one that it hides.
macro_rules! replace {
    ($($($name:ident)|+: $args:tt -> $result:ty = |$real:ident| $body:expr;)*) => {
        $($(replace!(@one $name $args $result, $real, $body);)+)*
    };
    (@one $name:ident ($($arg:ident: $type:ty),*) $result:ty, $real:ident, $body:expr) => {
        const _: () = {
            real!($name);
            // Cancelling a thread unwinds it through here.
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
                let $real = |$($arg: $type),*| {
                    // SAFETY: the signature is libc's, and the arguments are the program's.
                    unsafe {
                        std::mem::transmute::<
                            *mut std::ffi::c_void,
                            unsafe extern "C-unwind" fn($($type),*) -> $result,
                        >(REAL.get())($($arg),*)
                    }
                };
                $body
            }
        };
    };
}

mod before;
mod files;
mod libaio;
mod streams;

on_load!(crate::process::start());

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn run() {
        crate::descriptors::exiting();
    }
    run
};

/// AddressSanitizer refuses to start unless its library is loaded first, lest another hide its
/// functions. Ours all go on to the next definition.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    byway_preload_setup::ASAN_OPTION.as_ptr()
}

/// The next definition of a function after ours.
struct Real {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Real {
    const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("not a C string") };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline(always)]
    fn get(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() { self.find_late() } else { address }
    }

    fn find(&self) -> *mut c_void {
        self.find_in(libc::RTLD_NEXT)
    }

    fn find_in(&self, library: *mut c_void) -> *mut c_void {
        let errno = sys::errno();
        // SAFETY: the name is a C string, and the handle is one that `dlsym` takes.
        let address = unsafe { libc::dlsym(library, self.name.as_ptr()) };
        if address.is_null() {
            // The first call takes the message, which is none of the program's, and the second frees it.
            // SAFETY: the results are not used.
            unsafe { [libc::dlerror(), libc::dlerror()] };
        }
        sys::set_errno(errno);
        self.address.store(address, Relaxed);
        address
    }

    /// For a call from a library that starts before this one, or from a plug-in that has loaded
    /// liburing for itself alone.
    #[cold]
    fn find_late(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            sys::fail(libc::ENOSYS)
        }
        let found = |address: *mut c_void| (!address.is_null()).then_some(address);
        let in_liburing = || {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            // SAFETY: this loads nothing.
            found(self.find_in(found(unsafe { libc::dlopen(c"liburing.so.2".as_ptr(), flags) })?))
        };
        found(self.find()).or_else(in_liburing).unwrap_or(missing as *mut c_void)
    }
}
