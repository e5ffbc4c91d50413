//! What a daemon asks of a drive's holder, over a socket that only root can reach.

#![allow(missing_docs, reason = "the fields are named for what they hold")]

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Dev, major, minor};
use serde::{Deserialize, Serialize};

/// Where holders keep their sockets and logs.
pub const RUN_DIR: &str = "/run/byway-drives";
/// A holder outlives upgrades of the daemon, so the two may differ.
pub const VERSION: u32 = 1;
/// The size of the largest message.
pub const MAX_MESSAGE: usize = 4096;

/// The socket of the holder that serves a block device.
pub fn socket_path(device: Dev) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{}:{}.sock", major(device), minor(device)))
}

/// What a user of the drive must know of it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Limits {
    pub namespace: u32,
    pub sectors: u64,
    pub sector_shift: u32,
    pub max_transfer_bytes: u32,
    pub queue_entries: u32,
    pub can_discard: bool,
    /// CAP.DSTRD.
    pub stride: u32,
    /// Where the registers and doorbells lie in the VFIO device's descriptor.
    pub bar_offset: u64,
    pub bar_bytes: usize,
    /// How long a command may take before the controller is reset.
    pub timeout: Duration,
}

/// Each request names the `T` of its reply, a `Result<T, String>`.
#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// Gives [`Limits`], with descriptors for the VFIO device and the status page.
    Hello { version: u32 },
    /// Lets the drive use part of the attached descriptor. Gives its IOVA.
    Map { offset: u64, len: usize },
    /// Undoes a `Map`. Gives nothing.
    Unmap { iova: u64 },
    /// Makes a pair without interrupts. Gives its identifier and the count of resets so far.
    CreateQueue { iova: u64 },
    /// Gives nothing, once none of the pair's commands can have any further effect.
    DeleteQueue { id: u16 },
    /// Resets the controller, unless it has been reset more than `resets` times. Gives nothing.
    Reset { resets: u32 },
}
