//! The holder of a PCI volume's drive: an NVMe driver over VFIO, which serves the kernel's block device
//! through ublk and makes queue pairs for the daemon. [`byway_media::pci`] is the daemon's end, and
//! says how the two share the drive.
//!
//! `unsafe` is in two modules: `vfio` and `ublk`.

mod controller;
#[cfg(feature = "pci")]
mod drive;
mod function;
#[cfg(feature = "pci")]
mod process;
mod quirks;
#[cfg(feature = "pci")]
mod ublk;
#[cfg(feature = "pci")]
mod vfio;

pub use controller::Controller;
pub use function::Function;
#[cfg(feature = "pci")]
pub use process::Holder;
