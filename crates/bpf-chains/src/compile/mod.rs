//! The engine that compiles programs to machine code with Cranelift.

mod constants;
mod native;
mod operators;
mod translate;

use std::io;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::settings::{self, Configurable};

pub use self::native::Compiled;
use crate::Program;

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
