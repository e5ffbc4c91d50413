//! The kinds of medium.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::PAGE;
use rustix::fs::Dev;
use rustix::io::Errno;

use crate::pci::Connection;
use crate::{Namespace, Op};

/// A file system's device, addressed in bytes from the start of that device.
#[derive(Debug)]
pub enum Medium {
    /// A RAM-backed image, mapped.
    Memory(SharedMemory),
    /// A block device or an image, opened with `O_DIRECT`.
    Block {
        /// The device or image.
        fd: OwnedFd,
        /// Where in it the file system's device starts.
        start: u64,
        /// The alignment that offsets, lengths and buffers need: a power of two that divides
        /// `start` and the file system's block size.
        align: usize,
        /// The alignment that writes are given: a multiple of `align`, at most a block.
        write_align: usize,
        /// The path that reads and writes take in place of `fd`.
        nvme_path: Option<NvmePath>,
    },
}

impl Medium {
    /// Maps `len` bytes of an image from `start`, a multiple of 4 KiB.
    pub fn memory(image: impl AsFd, start: u64, len: usize) -> io::Result<Self> {
        if !start.is_multiple_of(PAGE as u64) {
            return Err(Errno::INVAL.into());
        }
        let memory = SharedMemory::map(image, start, len)?;
        memory.exclude_from_dumps()?;
        Ok(Self::Memory(memory))
    }

    /// What `byway status` calls it.
    pub fn name(&self) -> &'static str {
        match (self, self.nvme_path()) {
            (Self::Memory(_), _) => "memory",
            (_, None) => "block",
            (_, Some(NvmePath::Pci(_))) => "pci",
            (_, Some(NvmePath::Passthrough(namespace))) if namespace.polled => "nvme-polled",
            (_, Some(NvmePath::Passthrough(_))) => "nvme",
        }
    }

    /// The unit in which `op` reaches the medium. A write of part of a unit reads and rewrites all of
    /// it, so the caller must keep other writes off that unit meanwhile.
    #[inline]
    pub fn alignment(&self, op: Op) -> usize {
        match *self {
            Self::Memory(_) => 1,
            Self::Block { write_align, .. } if op == Op::Write => write_align,
            Self::Block { align, .. } => align,
        }
    }

    /// Whether writes go through io_uring, and so may land after this process has died. A poller's
    /// copies end with its thread, and a PCI drive's holder ends a dead daemon's commands.
    pub fn uses_rings(&self) -> bool {
        matches!(self, Self::Block { .. }) && !matches!(self.nvme_path(), Some(NvmePath::Pci(_)))
    }

    pub(crate) fn nvme_path(&self) -> Option<&NvmePath> {
        if let Self::Block { nvme_path: path, .. } = self { path.as_ref() } else { None }
    }
}

/// A path to the NVMe drive under a block device that bypasses the kernel's block layer.
#[derive(Debug)]
pub enum NvmePath {
    /// The pollers have queue pairs on the drive itself.
    Pci(Arc<Connection>),
    /// The pollers send NVMe commands through the kernel's driver.
    Passthrough(Arc<Namespace>),
}

impl NvmePath {
    /// The path to a block device's drive, if it has one.
    pub fn find(device: Dev) -> Option<Self> {
        let holder = Connection::open(device).unwrap_or_else(|error| {
            tracing::warn!("a PCI volume will be reached through its block device: {error}");
            None
        });
        holder.map(Self::Pci).or_else(|| Some(Self::Passthrough(Namespace::find(device)?.into())))
    }
}
