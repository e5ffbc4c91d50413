//! The emulated NVMe device: one controller for each client, behind vfio-user, and the pollers
//! that serve all their I/O queues.
//!
//! Clients are hostile. Each command is copied out of shared memory once and then checked, and a
//! mistake fails that command or that client alone.
//!
//! Not offered: fused commands, metadata and protection information, SGLs other than one data
//! block, non-contiguous queues, memory pages other than 4 KiB, and DMA without a descriptor.
//!
//! Each group of `mod` lines below is a layer, which imports only from the groups after it;
//! `tests/layers.rs` checks that. All `unsafe` code is in `sys`.

// What the shim calls, and the admin queue.
mod controller;

mod routed_disk;

mod device;

// Scheduling: which queue a poller serves next, and when it sleeps.
mod poller;

// The services: what an I/O command means.
mod chains;
mod plain;
mod router;

// One request, carried out on a medium of `byway_media` or relayed to the file system.
mod datapath;

// The state that those layers work on.
mod shared;

mod queue;

mod request;

mod data;

mod client;

mod dma;

mod file;

mod sys;

mod process;

mod workers;

mod budget;

mod failure;
mod file_state;
mod media;
mod meter;
mod share;
mod thread;
mod timing;

pub use self::budget::{Budget, Budgets, Claim};
pub use self::client::{Client, Namespaces, OpCounts, RouterId};
pub use self::controller::Controller;
pub use self::device::{Device, Hold, Namespace};
pub use self::file::{FileOp, KernelFile, Served};
pub use self::file_state::FileState;
pub use self::meter::Meter;
pub use self::process::Process;
pub use self::routed_disk::{Attachment, RoutedDisk};
pub use self::thread::spawn_vital;
pub use self::timing::Timing;
