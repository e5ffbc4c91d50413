//! The library that `byway run` loads into unmodified programs. See docs/preload.md.
//!
//! A descriptor that the program opens is *watched*: its calls go to libc, and are sampled. When
//! the cost model sees a gain the file *moves*: the daemon gets it, and its number is left holding an
//! `O_PATH` descriptor, which does not stop the daemon's lease. Before any call that Byway does not
//! serve, it gets an ordinary description again, at the same position.
//!
//! Any of this can happen in a signal handler, so the code has two kinds of path:
//!
//! - Reads, writes and the like take no lock that can block and never allocate. They need no hold
//!   on the file either: the daemon refuses a command for a closed window, and the call starts again.
//! - All else runs in `process::exclusive`, under one lock and with signals blocked. Only that code
//!   allocates, and not from libc's heap, whose lock the interrupted thread may hold.

#![cfg(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu"))]

mod aio;
mod calls;
mod connection;
mod descriptors;
mod exports;
mod instructions;
mod lost_writes;
mod moves;
mod process;
mod program;
mod reservations;
mod sys;
mod table;
mod usage;

#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;
