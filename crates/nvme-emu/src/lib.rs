//! The emulated NVMe device: one controller for each client, behind vfio-user, and the pollers
//! that serve all their I/O queues.
//!
//! Clients are hostile. Each command is copied out of shared memory once and then checked, and a
//! mistake fails that command or that client alone.
//!
//! Not offered: fused commands, metadata and protection information, SGLs other than one data
//! block, non-contiguous queues, memory pages other than 4 KiB, and DMA without a descriptor.

mod budget;
mod client;
mod controller;
mod data;
mod device;
mod dma;
mod failure;
mod file;
mod interrupt;
mod meter;
mod poller;
mod process;
mod request;
mod share;
mod shortcut {
    pub use byway_media::Backends as Channels;
}
mod sigbus;
mod timing;
mod workers;

pub use budget::{Budget, Budgets, Claim};
pub use byway_media::{Medium, NvmePath as Shortcut, pci};
pub use client::{Client, Namespaces, OpCounts};
pub use controller::Controller;
pub use device::{Device, Hold, spawn_vital};
pub use file::{FileOp, FileState, KernelFile, Served};
pub use meter::Meter;
pub use poller::router::{Attachment, RoutedDisk, RouterId};
pub use process::Process;
pub use share::Share;
pub use timing::Timing;
