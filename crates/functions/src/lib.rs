//! Storage functions for Byway's disks: snapshots in qcow2, encryption in LUKS, and mirroring.
//!
//! A [`Disk`] is a file with its functions, open in this process:
//!
//! ```
//! use byway_functions::{CreateOptions, Disk, DiskOptions, Format, Function};
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("vm.qcow2");
//! Disk::create(&path, 1 << 30, &CreateOptions { format: Format::Qcow2, ..Default::default() })?;
//! let options = DiskOptions { writable: true, ..Default::default() };
//! let mut disk = Disk::open(&byway::Runtime::local(), &path, &options)?;
//! disk.write(b"before", 4096)?;
//! disk.snapshot("monday")?;
//! disk.write(b"after!", 4096)?;
//! disk.flush()?;
//! # std::io::Result::Ok(())
//! ```
//!
//! [`Qcow2`], [`Crypt`], [`Mirror`], the [`Store`] and [`Nbd`] under them, and functions of your own all
//! implement [`Function`], and stack in any order. A [`Supervisor`] serves a disk to guests through
//! the daemon's router, with its functions in a process that calls [`run_function`].

mod asynchronous;
mod copy;
mod crypt;
mod disk;
mod function;
mod mirror;
mod nbd;
mod qcow2;
mod serve;
mod store;

pub use asynchronous::{Async, AsyncFunction, Below};
pub use crypt::{Crypt, Layout, LuksOptions, Secret, VolumeKey};
pub use disk::claim::Claim;
pub use disk::lending::Lender;
pub use disk::target::TargetFault;
pub use disk::{CreateOptions, Disk, DiskOptions, Format, Info, mirroring, snapshots};
pub use function::{Address, Data, Extent, Function, Geometry, Place, Transfer};
pub use mirror::{Leg, Mirror, MirrorStatus};
pub use nbd::Nbd;
pub use qcow2::{Backing, BackingFormat, Qcow2, Qcow2Info};
pub use serve::{Classifier, Supervisor, run_function};
pub use store::Store;
