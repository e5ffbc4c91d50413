//! Loads, stores and copies that may race with any other access.
//!
//! A racing `ptr::copy` or volatile access is undefined behaviour, because the compiler may assume
//! that nobody else touches the bytes. Each function here is instead machine code that the compiler
//! cannot see into, and whose every outcome a series of relaxed atomic accesses could have had. It is
//! the same machine code, so it is as fast.

use std::ffi::{c_int, c_void};
use std::ptr;

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
type Memset = unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void;

static MEMMOVE: Memmove = libc::memmove;
static MEMSET: Memset = libc::memset;

/// The value of a static, of which the compiler may assume nothing. It would turn a call of `memmove`
/// by name back into its own copy.
#[inline(always)]
fn opaque<T: Copy>(value: &'static T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { ptr::read_volatile(value) }
}

/// # Safety
/// Both ranges must be mapped. They may overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { opaque(&MEMMOVE)(to.cast(), from.cast(), len) };
}

/// # Safety
/// The range must be mapped.
#[inline(always)]
pub unsafe fn zero(to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { opaque(&MEMSET)(to.cast(), 0, len) };
}

/// Values up to this size, that of a command, move through registers and not by a call.
const INLINE_BYTES: usize = 64;

/// Defines `$load` and `$store`, which move a `$word` at any alignment with one instruction.
macro_rules! word {
    ($word:ty, $load:ident, $store:ident, $x86:literal, $arm:literal) => {
        #[inline(always)]
        unsafe fn $load<const AT: usize>(from: *const u8) -> $word {
            let word: $word;
            // SAFETY: the caller has the bytes mapped. The block is not `pure`, so it runs once.
            unsafe {
                std::cfg_select! {
                    target_arch = "x86_64" => {
                        std::arch::asm!(
                            concat!("mov {0:", $x86, "}, [{1} + {2}]"),
                            lateout(reg) word, in(reg) from, const AT,
                            options(nostack, preserves_flags, readonly),
                        );
                    }
                    target_arch = "aarch64" => {
                        std::arch::asm!(
                            concat!("ldr {0:", $arm, "}, [{1}, #{2}]"),
                            lateout(reg) word, in(reg) from, const AT,
                            options(nostack, preserves_flags, readonly),
                        );
                    }
                    _ => {
                        let mut bytes = [0; size_of::<$word>()];
                        copy(from.add(AT), bytes.as_mut_ptr(), bytes.len());
                        word = <$word>::from_ne_bytes(bytes);
                    }
                }
            }
            word
        }

        #[inline(always)]
        unsafe fn $store<const AT: usize>(to: *mut u8, word: $word) {
            // SAFETY: the caller has the bytes mapped.
            unsafe {
                std::cfg_select! {
                    target_arch = "x86_64" => {
                        std::arch::asm!(
                            concat!("mov [{1} + {2}], {0:", $x86, "}"),
                            in(reg) word, in(reg) to, const AT,
                            options(nostack, preserves_flags),
                        );
                    }
                    target_arch = "aarch64" => {
                        std::arch::asm!(
                            concat!("str {0:", $arm, "}, [{1}, #{2}]"),
                            in(reg) word, in(reg) to, const AT,
                            options(nostack, preserves_flags),
                        );
                    }
                    _ => {
                        copy(word.to_ne_bytes().as_ptr(), to.add(AT), size_of::<$word>());
                    }
                }
            }
        }
    };
}

word!(u64, load_u64, store_u64, "r", "x");
word!(u32, load_u32, store_u32, "e", "w");

/// Runs `$step` with `AT` set to each multiple of eight below [`INLINE_BYTES`]. An offset that is a
/// constant goes in the instruction.
macro_rules! each_offset {
    ($step:block) => {
        each_offset!($step 0 8 16 24 32 40 48 56)
    };
    ($step:block $($at:literal)+) => {{
        $({
            const AT: usize = $at;
            $step
        })+
    }};
}

/// Copies a `T`'s bytes from shared memory to private memory, fetching each once.
///
/// # Safety
/// Both ranges must be mapped, and nothing else may use `to`.
#[inline(always)]
pub unsafe fn load<T>(from: *const u8, to: *mut u8) {
    let len = size_of::<T>();
    // SAFETY: the caller's promise, and every access is below `len`.
    unsafe {
        if len > INLINE_BYTES || !len.is_multiple_of(4) {
            return copy(from, to, len);
        }
        each_offset!({
            match len.saturating_sub(AT) {
                0 => {}
                4 => to.add(AT).cast::<u32>().write_unaligned(load_u32::<AT>(from)),
                _ => to.add(AT).cast::<u64>().write_unaligned(load_u64::<AT>(from)),
            }
        })
    }
}

/// Copies a `T`'s bytes from private memory to shared memory.
///
/// # Safety
/// Both ranges must be mapped, and `from` must be initialised and have no writer.
#[inline(always)]
pub unsafe fn store<T>(from: *const u8, to: *mut u8) {
    let len = size_of::<T>();
    // SAFETY: the caller's promise, and every access is below `len`.
    unsafe {
        if len > INLINE_BYTES || !len.is_multiple_of(4) {
            return copy(from, to, len);
        }
        each_offset!({
            match len.saturating_sub(AT) {
                0 => {}
                4 => store_u32::<AT>(to, from.add(AT).cast::<u32>().read_unaligned()),
                _ => store_u64::<AT>(to, from.add(AT).cast::<u64>().read_unaligned()),
            }
        })
    }
}

/// Asks for the cache line at `address`, which need not be mapped, to read it or else to write it.
#[inline(always)]
pub fn prefetch<const WRITE: bool>(address: usize) {
    macro_rules! hint {
        ($read:literal, $write:literal) => {
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe {
                match WRITE {
                    false => std::arch::asm!($read, in(reg) address, options(nostack, preserves_flags, readonly)),
                    true => std::arch::asm!($write, in(reg) address, options(nostack, preserves_flags, readonly)),
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    hint!("prefetcht0 [{0}]", "prefetchw [{0}]");
    #[cfg(target_arch = "aarch64")]
    hint!("prfm pldl1keep, [{0}]", "prfm pstl1keep, [{0}]");
}

/// Orders this thread's earlier loads and stores before its later ones as a PCI device sees them,
/// registers included. It does the work of Linux's `dma_wmb` and `dma_rmb`, and so of the barriers in
/// `writel` and `readl`.
///
/// On arm64 Rust's fences reach only the inner shareable domain, which holds the CPUs and need not
/// hold the device. On x86-64 no instruction is needed: a later load is not ordered after a store,
/// and no caller relies on that.
#[inline]
pub fn dma_barrier() {
    std::cfg_select! {
        target_arch = "aarch64" => {
            // SAFETY: a barrier changes no state.
            unsafe { std::arch::asm!("dmb osh", options(nostack, preserves_flags)) }
        }
        target_arch = "x86_64" => { super::fence(std::sync::atomic::Ordering::AcqRel) }
        _ => { super::fence(std::sync::atomic::Ordering::SeqCst) }
    }
}
