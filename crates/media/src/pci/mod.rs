//! The PCI medium: an NVMe controller that Byway drives itself, through VFIO.
//!
//! Two processes share the drive. The *holder*, in `byway-holder`, owns it: it has the admin queue
//! and the IOMMU mappings, and serves the kernel's block device through ublk. It opens no file on
//! the volume, so it never waits for itself, and it outlives the daemon. Over a [`Connection`] the
//! daemon asks it for one queue pair for each poller, and rings that pair's doorbells itself.
//!
//! The daemon's leases end with it, but its commands stay in the drive's queues. Every other use
//! of a block passes through the holder, which therefore checks that the daemon lives before it
//! sends the drive any request from the kernel, and otherwise first deletes the daemon's queues.
//! [`status_page`] explains why that check is never late.
//!
//! The public modules are what the holder shares with the daemon.

mod connection;
mod poller_queue;
pub mod protocol;
pub mod queue;
pub mod rings;
pub mod status_page;

pub(crate) use connection::IommuMapping;
pub use connection::{Connection, holder_of};
pub(crate) use poller_queue::{BOUNCE_SLOT_BYTES, PollerQueue};
pub use protocol::RUN_DIR;
