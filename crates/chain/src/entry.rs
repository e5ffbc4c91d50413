//! The symbols that Byway's linker looks for, and the panic handler.

#![allow(unsafe_code, reason = "the context is a global variable that the host fills in")]

use crate::{Chain, Control, MAX_READ_BYTES, SCRATCH_BYTES};

/// `struct byway_chain`.
#[repr(C)]
pub struct Context {
    control: Control,
    scratch: [u8; SCRATCH_BYTES],
    data: [u8; MAX_READ_BYTES],
}

/// Calls `function` for one hop, and returns the entry point's value.
///
/// # Safety
/// `context` must be initialised, and nothing else may use it during the call.
#[inline(always)]
pub unsafe fn run(context: *mut Context, function: fn(&mut Chain) -> Result<(), i32>) -> i32 {
    // SAFETY: the caller's promise.
    let Context { control, scratch, data } = unsafe { &mut *context };
    match function(&mut Chain { scratch, control, data }) {
        Ok(()) => 0,
        Err(0) => -1,
        Err(value) => value,
    }
}

/// Makes a `fn(&mut Chain) -> Result<(), i32>` the program's one entry point.
///
/// An error fails the chain, and the caller gets its value. `Err(0)` arrives as -1.
#[macro_export]
macro_rules! entry {
    ($function:ident) => {
        const _: () = {
            #[unsafe(link_section = ".bss.byway")]
            #[unsafe(export_name = "byway_context")]
            static mut CONTEXT: ::core::mem::MaybeUninit<$crate::Context> =
                ::core::mem::MaybeUninit::zeroed();

            #[unsafe(link_section = "socket")]
            #[unsafe(export_name = stringify!($function))]
            extern "C" fn __byway_entry() -> i32 {
                let function = $function;
                // SAFETY: zeros are a valid context, and each chain has its own. Only this
                // function names it, and the validator refuses a call back into it.
                unsafe { $crate::run((&raw mut CONTEXT).cast(), function) }
            }
        };
    };
}

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        /// Built into Byway's engines.
        safe fn abort() -> !;
    }
    abort()
}
