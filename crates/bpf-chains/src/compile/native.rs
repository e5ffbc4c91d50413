//! Generated machine code, the calls into it, and the functions that it calls.

#![allow(unsafe_code, reason = "calls the code that the crate generates")]

use std::io;
use std::slice;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};

use super::generate;
use crate::{Arena, Engine, Exit, Fault, FaultKind, Program};

/// What generated code reports beside r0.
#[repr(C)]
pub(super) struct State {
    /// Read at entry and written at exit.
    pub fuel: u64,
    /// Read at entry and written at exit.
    pub highest_store: u64,
    /// The instruction that ended the run, shifted left by 8, and a [`FaultKind`] or zero.
    pub ending: u64,
}

pub(super) type Entry = unsafe extern "C" fn(arena: *mut u8, state: *mut State) -> u64;

/// A program as machine code.
///
/// Each access to an address that is not a constant is compared with the arena's bounds, and its
/// index is then masked, so that a mispredicted comparison cannot reach outside the arena either.
pub struct Compiled {
    program: Arc<Program>,
    code: Mmap,
}

impl Compiled {
    /// Compiles a program. That takes milliseconds, so a polling thread should leave it to another.
    pub fn new(program: Arc<Program>) -> io::Result<Self> {
        let code = std::panic::catch_unwind(|| generate(&program))
            .map_err(|_| io::Error::other("the compiler failed on this program"))??;
        let mut map = MmapMut::map_anon(code.len())?;
        map.copy_from_slice(&code);
        // The kernel makes the instruction cache coherent when it makes a page executable.
        Ok(Self { program, code: map.make_exec()? })
    }

    /// The size of the machine code, which grows in step with the program.
    pub fn code_bytes(&self) -> usize {
        self.code.len()
    }
}

impl Engine for Compiled {
    #[inline]
    fn program(&self) -> &Arc<Program> {
        &self.program
    }

    #[inline]
    fn run(&self, arena: &mut Arena, fuel: u32) -> Result<Exit, Fault> {
        let highest_store = arena.highest_store as u64;
        let mut state = State { fuel: fuel.into(), highest_store, ending: 0 };
        let bytes = arena.bytes_for(&self.program);
        // SAFETY: the mapping holds one function with this signature, which starts at its first
        // byte. That function touches only its own frame, `state`, up to eight bytes at a
        // masked index, and longer ranges that end within the mask. `bytes` covers those because
        // it was laid out for the same program.
        let value = unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(self.code.as_ptr());
            entry(bytes.as_mut_ptr(), &raw mut state)
        };
        arena.highest_store = state.highest_store as usize;
        let instruction = (state.ending >> 8) as u32;
        match FaultKind::from_code(state.ending as u8) {
            None => Ok(Exit { value, instruction, fuel: state.fuel as u32 }),
            Some(kind) => Err(kind.at(instruction)),
        }
    }
}

/// A function that generated code calls with ranges of the arena, which it has checked.
pub(super) type MemoryFunction = unsafe extern "C" fn(*mut u8, *const u8, usize) -> i64;

pub(super) unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, len: usize) -> i64 {
    // SAFETY: both ranges are in the arena, which the run has borrowed exclusively.
    unsafe { to.copy_from(from, len) };
    0
}

/// The low byte of the second argument is the value.
pub(super) unsafe extern "C" fn memset(to: *mut u8, value: *const u8, len: usize) -> i64 {
    // SAFETY: the range is in the arena, which the run has borrowed exclusively.
    unsafe { to.write_bytes(value.addr() as u8, len) };
    0
}

pub(super) unsafe extern "C" fn memcmp(a: *mut u8, b: *const u8, len: usize) -> i64 {
    // SAFETY: both ranges are in the arena, which nothing writes during this call.
    let (a, b) = unsafe { (slice::from_raw_parts(a, len), slice::from_raw_parts(b, len)) };
    a.cmp(b) as i64
}
