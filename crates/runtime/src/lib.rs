//! Read and write ordinary ext4 and XFS files on a shared device, with no system call per I/O.
//!
//! ```
//! use std::os::unix::fs::FileExt;
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("data");
//! let rt = byway::Runtime::new()?;
//! let file = rt.options().read(true).write(true).create(true).open(&path)?;
//! file.write_all_at(b"hello", 0)?;
//! file.sync_data()?;
//!
//! let mut buf = [0; 5];
//! file.read_exact_at(&mut buf, 0)?;
//! assert_eq!(&buf, b"hello");
//! println!("{}", file.route());
//! # std::io::Result::Ok(())
//! ```
//!
//! A [`File`] behaves as a [`std::fs::File`] does, on whichever [`Route`] it is. The library makes
//! the system calls itself until the direct route would pay, and whenever no daemon serves the file. A
//! [`Queue`] keeps many operations in flight, and copies nothing.

pub mod chain;
pub mod disk;
mod file;
mod options;
mod queue;
#[cfg(feature = "redb")]
pub mod redb;
mod runtime;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use byway_nvme::control::{
    CacheStatus, ClientStatus, FileStatus, Status, TenantStatus, VolumeStatus,
};
pub use byway_nvme::traffic::{Latency, Traffic};
pub use byway_os::lock::LockKind;
pub use byway_route::{Cause, Process, Reason, Route, Step};
pub use file::{File, RangeLock};
pub use options::OpenOptions;
pub use queue::{Completion, Queue};
pub use runtime::{Runtime, socket_path};
