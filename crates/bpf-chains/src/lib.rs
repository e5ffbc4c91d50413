//! Links, validates and runs untrusted BPF programs.
//!
//! A client links a clang object into an [`Image`]. Whoever runs it validates that into a
//! [`Program`] and gives it to an [`Engine`], which runs it in an [`Arena`] and nowhere else. That
//! layer serves any kind of program: an [`Interface`] says how large its context is. [`chain`]
//! builds storage functions on it, which follow one read with the next.
//!
//! | Feature | Adds |
//! |---|---|
//! | none | The validator, the [`Interpreter`] and [`chain`] |
//! | `link` | `Linked`, `Function` and the shipped `programs` |
//! | `engine` | `Compiled`, the Cranelift engine |
//! | `kernel` | `Kernel`, which has the kernel run objects that the operator trusts |
//!
//! The engines run all of RFC 9669 except helper functions, maps other than global variables and
//! the legacy packet loads. As in the kernel, calls are direct and do not recurse. `memmove`,
//! `memset`, `memcmp` and `abort` are built in.

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("the engines need a 64-bit little-endian host");

mod arena;
pub mod chain;
#[cfg(feature = "engine")]
mod compile;
mod engine;
#[cfg(feature = "link")]
mod function;
mod image;
mod interpret;
mod isa;
#[cfg(feature = "kernel")]
mod kernel;
mod layout;
#[cfg(feature = "link")]
mod link;
mod program;
#[cfg(feature = "link")]
pub mod programs;

pub use arena::Arena;
#[cfg(feature = "engine")]
pub use compile::Compiled;
pub use engine::{Engine, Exit, Fault, FaultKind};
#[cfg(feature = "link")]
pub use function::{ChainError, Function, Request, RunChain};
pub use image::{Image, Pointer, Section};
pub use interpret::Interpreter;
#[cfg(feature = "kernel")]
pub use kernel::Kernel;
#[cfg(feature = "link")]
pub use link::{LinkError, Linked, SourceLine};
pub use program::{Interface, Invalid, MAX_INSTRUCTIONS, Program};

/// The C header that storage functions include as `byway.h`.
pub const HEADER: &str = include_str!("../include/byway.h");
