//! The engine that compiles programs to machine code with Cranelift.

#![allow(unsafe_code, reason = "calls the code that it generates")]

mod constants;
mod operators;
mod translate;

use std::io;
use std::sync::Arc;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::settings::{self, Configurable};
use memmap2::{Mmap, MmapMut};

use crate::{Arena, Engine, Exit, Fault, FaultKind, Program};

/// What generated code reports beside r0.
#[repr(C)]
struct State {
    /// Read at entry and written at exit.
    fuel: u64,
    /// Read at entry and written at exit.
    highest_store: u64,
    /// The instruction that ended the run, shifted left by 8, and a [`FaultKind`] or zero.
    ending: u64,
}

type Entry = unsafe extern "C" fn(arena: *mut u8, state: *mut State) -> u64;

/// A program as machine code.
///
/// Each access to an address that is not a constant is compared with the arena's bounds, and its index is then masked, so that a
/// mispredicted comparison cannot reach outside the arena either.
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

fn generate(program: &Program) -> io::Result<Vec<u8>> {
    let mut flags = settings::builder();
    for (name, value) in [
        // Its optimiser takes minutes and gigabytes on some programs. Clang has done most of that
        // work, and `constants` does the rest.
        ("opt_level", "none"),
        ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
        ("unwind_info", "false"),
    ] {
        flags.set(name, value).map_err(io::Error::other)?;
    }
    let isa = cranelift_native::builder().map_err(io::Error::other)?;
    let isa = isa.finish(settings::Flags::new(flags)).map_err(io::Error::other)?;
    let mut context = Context::for_function(translate::function(program, &*isa));
    let compiled = context.compile(&*isa, &mut ControlPlane::default());
    let compiled = compiled.map_err(|error| io::Error::other(error.inner))?;
    assert!(compiled.buffer.relocs().is_empty(), "generated code refers to nothing outside itself");
    Ok(compiled.code_buffer().to_vec())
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
        // byte. That function touches only its own frame, `state`, and up to eight bytes at a
        // masked index, which `bytes` covers because it was laid out for the same program.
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
