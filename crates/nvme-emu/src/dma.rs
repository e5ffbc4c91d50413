//! A client's memory, mapped into the device.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_iommu_model::{Access, DmaRegion};
use byway_nvme::memory::{HUGE_PAGE, SharedMemory, Span, View};
use rustix::io::Errno;

use crate::poller::Registration;
use crate::shortcut::DriveAddresses;
use crate::sigbus::Guarded;
use crate::{Budgets, Claim, Device};

/// A mapped region. Commands in flight hold the region, and its unmapping waits for them. Queues
/// hold only the memory, which then outlives the region.
pub type Region = DmaRegion<Arc<ClientMemory>>;

/// The device's mapping of memory that a client sent.
#[derive(Debug)]
pub struct ClientMemory {
    pub mapping: Guarded,
    /// Its place among the block medium's registered buffers, if it has one.
    pub registered: Option<Registration>,
    pub on_drives: DriveAddresses,
    _claims: [Claim; 2],
}

impl ClientMemory {
    pub fn map(
        device: &Device,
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
        let huge = huge_pages_around(offset, len, size).filter(|_| device.pins_buffers());
        let claims = [
            budgets.dma_regions.claim(1).ok_or(Errno::DQUOT)?,
            budgets
                .dma_bytes
                .claim(huge.as_ref().map_or(len, |huge| huge.end - huge.start))
                .ok_or(Errno::DQUOT)?,
        ];
        // Small pages are only slower.
        let _ = huge.map(|huge| SharedMemory::collapse(fd, huge));
        let memory = SharedMemory::map(fd, offset, len as usize).and_then(|memory| {
            memory.exclude_from_dumps()?;
            Ok(Span::from(memory))
        });
        let memory =
            memory.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))?;
        let registered = device.register_buffer(&memory);
        let on_drives = DriveAddresses::map(&device.shared.media, &memory, fd, offset);
        Ok(Self {
            mapping: Guarded::new(memory).ok_or(Errno::NOMEM)?,
            registered,
            on_drives,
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
            mapping: Guarded::new(memory.into()).ok_or(Errno::NOMEM)?,
            registered: None,
            on_drives: DriveAddresses::default(),
            _claims: claims,
        })
    }

    /// A region of the device's own, in no address space, for reads that it makes for a client.
    pub fn private(budgets: &Budgets, len: usize) -> Result<Arc<Region>, Errno> {
        let memory = SharedMemory::private(len).map_err(|_| Errno::NOMEM)?;
        // Whoever holds it has paid for it already.
        let nothing = || budgets.dma_bytes.claim(0).ok_or(Errno::DQUOT);
        let memory = Arc::new(Self {
            mapping: Guarded::new(memory.into()).ok_or(Errno::NOMEM)?,
            registered: None,
            on_drives: DriveAddresses::default(),
            _claims: [nothing()?, nothing()?],
        });
        Ok(Arc::new(Region { iovas: 0..0, access: Access::NONE, memory }))
    }
}

/// The huge pages that a region of a file of `size` bytes lies in, if it should be given them. A disk
/// takes nearly twice as long over a large transfer in scattered small pages. A virtual machine's whole
/// memory is left as its owner made it.
fn huge_pages_around(offset: u64, len: u64, size: u64) -> Option<Range<u64>> {
    let huge = HUGE_PAGE as u64;
    let pages = offset / huge * huge..(offset + len).next_multiple_of(huge);
    ((huge / 2..=32 * huge).contains(&len) && pages.end <= size).then_some(pages)
}

/// Contiguous client memory, valid under a guard.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'g> {
    pub region: &'g Arc<Region>,
    pub view: View<'g>,
}

impl Segment<'_> {
    /// Keeps the memory mapped for a command that outlasts the guard.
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
        self.region.memory.mapping.span().view().slice(self.offset, self.len)
    }
}

/// Copies between a command's segments and one flat buffer, for the length of that buffer.
/// Returns whether all of the client's memory was still there.
pub fn copy_segments(segments: &[PinnedSegment], flat: View<'_>, to_client: bool) -> bool {
    let mut done = 0;
    for segment in segments {
        let len = segment.len.min(flat.len() - done);
        let (theirs, ours) = (segment.view().slice(0, len), flat.slice(done, len));
        if to_client {
            theirs.copy_from_view(ours)
        } else {
            ours.copy_from_view(theirs)
        }
        done += len;
    }
    !segments.iter().any(|segment| segment.region.memory.mapping.is_lost())
}
