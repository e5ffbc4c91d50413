//! The client core that the `byway` library, the preload library and storage functions share.
//! Applications use `byway`; nothing here is stable.
//!
//! Each layer uses only those above it:
//!
//! | Type | Is |
//! |---|---|
//! | [`host::Driver`] | An NVMe driver for the controller behind a vfio-user socket |
//! | [`Session`] | One connection to one run of the daemon |
//! | [`Window`] | One file that is open on a session, and whether it has lost a write |
//! | [`ReadCache`] | A window's mapping of its file's read cache |
//! | [`Channel`], [`BlockingQueue`], [`QueuePool`] | Queue pairs on a session's controller |
//! | [`Client`] | A process's link to the daemon, which outlives any one session |
//! | [`Binding`] | An open file that moves between the local and the direct route |
//!
//! The preload library runs in signal handlers and does not own its descriptors, so it stops at the
//! fifth row, and takes from the rest only [`sample`] and the cost model.

mod binding;
mod blocking;
mod channel;
mod client;
pub mod command;
pub mod fork;
pub mod functions;
pub mod host;
mod mailbox;
mod pool;
mod read_cache;
mod recall;
pub mod sample;
mod session;
mod sys;
mod window;

pub use binding::{Binding, OwnedBinding, Preference, Served};
pub use blocking::{BUFFER, BlockingQueue};
pub use channel::Channel;
pub use client::{Client, RECONNECT_AFTER};
pub use command::{Control, Failure};
pub use pool::QueuePool;
pub use read_cache::ReadCache;
pub use session::{Session, Urgency, place_descriptors, unexpected};
pub use window::{Window, WindowKey};
