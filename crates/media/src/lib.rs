//! What holds a volume's blocks, and how a poller reads and writes them.
//!
//! A [`Medium`] is addressed in bytes from the start of the file system's device. Nothing here knows
//! of files or clients, or checks a permission.
//!
//! - A memory medium is a mapping, which the caller copies to and from by itself.
//! - Every other medium is asynchronous. [`Transfers`] takes extents and buffers, and reports each
//!   transfer's end by the caller's key. It issues the I/O through its [`Ring`], or through one
//!   of its NVMe queues.
//!
//! `unsafe` is in two modules: `uring` and `pci::status_page`.

mod backend;
mod buffer;
mod medium;
pub mod pci;
mod transfer;
mod uring;

pub use backend::Backend;
pub use buffer::{Buffer, DmaMappings, copy_buffers};
pub use medium::{Medium, NvmePath};
pub use transfer::{Extent, Op, Request, Transfers};
pub use uring::{Event, Namespace, Registration, Registry, Ring};
