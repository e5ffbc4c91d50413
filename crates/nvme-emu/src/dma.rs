//! A client's memory, mapped into the device.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_iommu_model::{Access, DmaRegion};
use byway_media::{Buffer, DmaMappings, Medium, Registry};
use byway_nvme::memory::{HUGE_PAGE, SharedMemory, Span, View};
use rustix::io::Errno;

use crate::budget::{Budgets, Claim};
use crate::sys::RecoverableMapping;

/// A mapped region. Commands in flight hold the region, and its unmapping waits for them. Queues
/// hold only the memory, which then outlives the region.
pub type Region = DmaRegion<Arc<ClientMemory>>;

/// The device's mapping of memory that a client sent.
#[derive(Debug)]
pub struct ClientMemory {
    pub mapping: RecoverableMapping,
    dma_mappings: DmaMappings,
    _claims: [Claim; 2],
}

impl ClientMemory {
    /// Maps part of `fd` here and for `media`. There is a `registry` if some medium does DMA through
    /// io_uring.
    pub fn map(
        media: &[Arc<Medium>],
        registry: Option<&Arc<Registry>>,
        budgets: &Budgets,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: u64,
    ) -> Result<Self, Errno> {
        // Only shared memory and hugetlbfs have seals. A page fault on any other file could stall
        // the poller for as long as that file's server likes.
        rustix::fs::fcntl_get_seals(fd)?;
        let size = rustix::fs::fstat(fd)?.st_size as u64;
        if len == 0 || offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        let huge = huge_pages_around(offset, len, size, rustix::param::page_size())
            .filter(|_| registry.is_some());
        let claims = [
            budgets.dma_regions.claim(1).ok_or(Errno::DQUOT)?,
            budgets
                .dma_bytes
                .claim(huge.as_ref().map_or(len, |huge| huge.end - huge.start))
                .ok_or(Errno::DQUOT)?,
        ];
        if let Some(huge) = huge {
            // If MADV_COLLAPSE fails, the region works in small pages.
            let _ = SharedMemory::collapse(fd, huge);
        }
        let memory = SharedMemory::map(fd, offset, len as usize).and_then(|memory| {
            memory.exclude_from_dumps()?;
            Ok(Span::from(memory))
        });
        let memory =
            memory.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))?;
        // Fixed buffers are only faster, so memory that cannot be registered is used as it is.
        let fixed_buffer = registry.and_then(|registry| registry.buffer(&memory).ok());
        let dma_mappings = DmaMappings::new(media, fixed_buffer, fd, offset, len as usize);
        Ok(Self {
            mapping: RecoverableMapping::new(memory).ok_or(Errno::NOMEM)?,
            dma_mappings,
            _claims: claims,
        })
    }

    /// One mapping of `pieces`, for a ring that lies in several regions.
    pub fn join(budgets: &Budgets, pieces: &[View<'_>]) -> Result<Self, Errno> {
        let claims = [
            budgets.dma_regions.claim(pieces.len() as u64).ok_or(Errno::DQUOT)?,
            budgets.dma_bytes.claim(0).ok_or(Errno::DQUOT)?,
        ];
        let memory = SharedMemory::join(pieces).map_err(|_| Errno::NOMEM)?;
        Ok(Self {
            mapping: RecoverableMapping::new(memory.into()).ok_or(Errno::NOMEM)?,
            dma_mappings: DmaMappings::default(),
            _claims: claims,
        })
    }

    /// A region of the device's own, in no address space, for reads that it makes for a client.
    pub fn private(budgets: &Budgets, len: usize) -> Result<Arc<Region>, Errno> {
        let memory = SharedMemory::private(len).map_err(|_| Errno::NOMEM)?;
        // The caller has charged it to the client's budget.
        let nothing = || budgets.dma_bytes.claim(0).ok_or(Errno::DQUOT);
        let memory = Arc::new(Self {
            mapping: RecoverableMapping::new(memory.into()).ok_or(Errno::NOMEM)?,
            dma_mappings: DmaMappings::default(),
            _claims: [nothing()?, nothing()?],
        });
        Ok(Arc::new(Region { iovas: 0..0, access: Access::NONE, memory }))
    }
}

/// The huge pages that a region of a file of `size` bytes lies in, if it should be given them. A disk
/// takes nearly twice as long over a large transfer in scattered small pages. A virtual machine's whole
/// memory is left as its owner made it. So is all memory on a host with larger pages, whose huge pages
/// have 32 MiB or more.
fn huge_pages_around(offset: u64, len: u64, size: u64, page_size: usize) -> Option<Range<u64>> {
    let huge = HUGE_PAGE as u64;
    let pages = offset / huge * huge..(offset + len).next_multiple_of(huge);
    (page_size == 4096 && (huge / 2..=32 * huge).contains(&len) && pages.end <= size)
        .then_some(pages)
}

/// Contiguous client memory, valid under an epoch guard.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'g> {
    pub region: &'g Arc<Region>,
    pub view: View<'g>,
}

impl Segment<'_> {
    /// Keeps the memory mapped for a command that outlasts the epoch guard.
    pub fn pin(self) -> PinnedSegment {
        let offset =
            self.view.as_ptr().addr() - self.region.memory.mapping.span().view().as_ptr().addr();
        PinnedSegment { region: Arc::clone(self.region), offset, len: self.view.len() }
    }
}

/// Contiguous client memory, held by a command in flight.
#[derive(Debug)]
pub struct PinnedSegment {
    pub region: Arc<Region>,
    offset: usize,
    len: usize,
}

impl PinnedSegment {
    pub fn view(&self) -> View<'_> {
        self.bytes()
    }
}

impl Buffer for PinnedSegment {
    fn mapping(&self) -> &Span {
        self.region.memory.mapping.span()
    }

    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    fn dma_mappings(&self) -> &DmaMappings {
        &self.region.memory.dma_mappings
    }

    fn is_lost(&self) -> bool {
        self.region.memory.mapping.is_lost()
    }
}
