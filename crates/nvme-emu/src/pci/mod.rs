//! The PCI medium: an NVMe controller that Byway drives itself, through VFIO.
//!
//! Two processes share the drive. The *holder* owns it: it has the admin queue and the IOMMU
//! mappings, and serves the kernel's block device through ublk. It opens no file on the volume,
//! so it never waits for itself, and it outlives the daemon. The daemon borrows one queue pair for
//! each poller over a [`Link`], and rings that pair's doorbells itself.
//!
//! The daemon's leases end with it, but its commands stay in the drive's queues. Every other use
//! of a block passes through the holder, which therefore checks that the daemon lives before it
//! sends the drive any request from the kernel, and otherwise first deletes the daemon's queues.
//! `board` explains why that check is never late.

mod board;
#[cfg(feature = "pci")]
mod holder;
mod link;
mod port;
mod protocol;
mod queue;

#[cfg(feature = "pci")]
pub use holder::Holder;
pub use link::{Link, Mapping, holder_of};
pub(crate) use port::Port;
pub use protocol::RUN_DIR;
