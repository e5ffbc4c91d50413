//! The memory that a transfer reads or fills.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_nvme::memory::{Span, View};
use rustix::fs::FallocateFlags;

use crate::pci::{Connection, IommuMapping};
use crate::{Medium, NvmePath, Registration};

/// A contiguous part of a mapping. A transfer owns its buffers until it ends.
pub trait Buffer {
    /// The whole mapping.
    fn mapping(&self) -> &Span;

    /// Where in the mapping the buffer lies.
    fn range(&self) -> Range<usize>;

    /// How the media address the mapping.
    fn dma_mappings(&self) -> &DmaMappings;

    /// Whether the mapping has lost its backing, so that a copy to or from it moved nothing.
    fn is_lost(&self) -> bool;

    /// The buffer's bytes.
    #[inline]
    fn bytes(&self) -> View<'_> {
        self.mapping().view().slice(self.range().start, self.range().len())
    }
}

/// Copies between `buffers` and `flat`, for the length of the shorter. Returns whether no buffer
/// was lost.
pub fn copy_buffers(buffers: &[impl Buffer], flat: View<'_>, to_buffers: bool) -> bool {
    let mut done = 0;
    for buffer in buffers {
        let len = buffer.range().len().min(flat.len() - done);
        let (buffer, flat) = (buffer.bytes().slice(0, len), flat.slice(done, len));
        if to_buffers {
            buffer.copy_from_view(flat)
        } else {
            flat.copy_from_view(buffer)
        }
        done += len;
    }
    !buffers.iter().any(Buffer::is_lost)
}

/// A mapping's fixed buffer in io_uring, and its IOVA on each PCI drive. Memory that has none is
/// pinned for each I/O, or copied.
#[derive(Debug, Default)]
pub struct DmaMappings {
    fixed_buffer: Option<Registration>,
    drives: Vec<IommuMapping>,
}

impl DmaMappings {
    /// Maps `len` bytes of `fd` from `offset` for every PCI drive among `media`.
    pub fn new(
        media: &[Arc<Medium>],
        fixed_buffer: Option<Registration>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> Self {
        let drives = media.iter().filter_map(|medium| {
            let Some(NvmePath::Pci(holder)) = medium.nvme_path() else { return None };
            // Otherwise the holder would allocate the pages, while the kernel's requests wait.
            rustix::fs::fallocate(fd, FallocateFlags::KEEP_SIZE, offset, len as u64).ok()?;
            holder.map(fd, offset, len).inspect_err(|error| tracing::debug!(%error)).ok()
        });
        Self { fixed_buffer, drives: drives.collect() }
    }

    pub(crate) fn fixed_buffer(&self) -> Option<u16> {
        self.fixed_buffer.as_ref().map(|registration| registration.index() as u16)
    }

    /// The IOVA of the mapping's first byte on the drive of `holder`.
    pub(crate) fn iova(&self, holder: &Arc<Connection>) -> Option<u64> {
        self.drives.iter().find(|mapping| mapping.is_on(holder)).map(IommuMapping::iova)
    }
}
