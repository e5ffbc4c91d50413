//! What holds a volume's blocks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use byway_nvme::memory::SharedMemory;

use crate::Shortcut;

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
        /// A quicker way to the same blocks.
        shortcut: Option<Shortcut>,
    },
}

impl Medium {
    /// Maps `len` bytes of an image from `start`, a multiple of the page size.
    pub fn memory(image: impl AsFd, start: u64, len: usize) -> io::Result<Self> {
        let memory = SharedMemory::map(image, start, len)?;
        memory.exclude_from_dumps()?;
        Ok(Self::Memory(memory))
    }

    /// What `byway status` calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Memory(_) => "memory",
            Self::Block { .. } => self.shortcut().map_or("block", Shortcut::name),
        }
    }

    pub(crate) fn shortcut(&self) -> Option<&Shortcut> {
        if let Self::Block { shortcut, .. } = self { shortcut.as_ref() } else { None }
    }

    /// Whether writes go through io_uring, and so may land after this process has died. A poller's
    /// copies end with its thread, and a PCI drive's holder ends a dead daemon's commands.
    pub(crate) fn uses_rings(&self) -> bool {
        matches!(self, Self::Block { shortcut: None | Some(Shortcut::Passthrough(_)), .. })
    }
}
