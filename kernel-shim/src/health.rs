//! Whether a file system has stopped, asked without waiting for a lock or a disk.
//!
//! `fsync` fails from the moment that XFS or ext4 shuts down, or ext4 turns read-only after an
//! error. A sync that the device serves must fail too, so each one asks first.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use byway_media::Medium;
use rustix::fs::{fstat, major, minor};

use crate::served::Volume;

/// Where `s_error_count` is on an ext4 device.
const ERROR_COUNT_ADDRESS: usize = 1024 + 0x194;

/// How to ask one volume.
///
/// No system call that is quick and never waits for a thaw reports ext4's `emergency_ro`. But
/// `ext4_handle_error` counts the error and writes the superblock before it sets that flag.
#[derive(Debug)]
pub enum Probe {
    Xfs,
    /// The superblock is in this memory medium.
    Ext4InMemory(Arc<Medium>),
    /// The volume's `errors_count` in sysfs.
    Ext4(File),
}

impl Probe {
    pub fn new(volume: &Volume) -> io::Result<Self> {
        if volume.file_system == "xfs" {
            return Ok(Self::Xfs);
        } else if let Some(medium) = volume.memory() {
            return Ok(Self::Ext4InMemory(medium));
        }
        let link = format!("/sys/dev/block/{}:{}", major(volume.device), minor(volume.device));
        let device = std::fs::read_link(link)?;
        let name = device.file_name().ok_or(io::ErrorKind::NotFound)?;
        File::open(Path::new("/sys/fs/ext4").join(name).join("errors_count")).map(Self::Ext4)
    }

    /// Whether the file system of `file`, a readable regular file, runs and has no recorded error.
    pub fn is_running(&self, file: BorrowedFd<'_>) -> bool {
        let has_no_errors = match self {
            // `xfs_vn_getattr` checks for a shutdown. An empty read would take the inode's lock.
            Self::Xfs => return fstat(file).is_ok(),
            Self::Ext4InMemory(medium) => {
                let Medium::Memory(memory) = &**medium else { return false };
                memory.view().word(ERROR_COUNT_ADDRESS).load(Relaxed) == 0
            }
            Self::Ext4(count) => {
                let mut digit = [0];
                count.read_exact_at(&mut digit, 0).is_ok() && digit == *b"0"
            }
        };
        // `ext4_file_read_iter` checks for a shutdown, and then returns for an empty read.
        has_no_errors && rustix::io::pread(file, &mut [0u8; 0], 0).is_ok()
    }
}
