//! A client's DMA address space.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::epoch::{self, Guard, Slot};
use crate::{Access, Fault};

/// Memory that a client has mapped for the device.
#[derive(Debug)]
pub struct DmaRegion<M> {
    /// The addresses by which commands name it.
    pub iovas: Range<u64>,
    /// What the device may do with it.
    pub access: Access,
    /// The memory.
    pub memory: M,
}

type Regions<M> = Vec<Arc<DmaRegion<M>>>;

/// A client's regions, which do not overlap.
#[derive(Debug)]
pub struct DmaSpace<M> {
    published: Slot<Regions<M>>,
    regions: Mutex<Regions<M>>,
}

impl<M> Default for DmaSpace<M> {
    fn default() -> Self {
        Self { published: Slot::default(), regions: Mutex::default() }
    }
}

impl<M> DmaSpace<M> {
    /// Adds a region, or hands it back if it overlaps another.
    pub fn map(&self, region: DmaRegion<M>) -> Result<(), DmaRegion<M>> {
        let mut regions = self.regions.lock();
        let at = regions.partition_point(|other| other.iovas.end <= region.iovas.start);
        if regions.get(at).is_some_and(|next| next.iovas.start < region.iovas.end) {
            return Err(region);
        }
        regions.insert(at, Arc::new(region));
        self.published.replace(Some(Arc::new(regions.clone())));
        Ok(())
    }

    /// Removes the regions that lie wholly in `iovas`, once no command is using them. Returns how
    /// many there were.
    pub fn unmap(&self, iovas: Range<u64>) -> usize {
        let mut regions = self.regions.lock();
        let inside = |region: &mut Arc<DmaRegion<M>>| {
            iovas.start <= region.iovas.start && region.iovas.end <= iovas.end
        };
        let removed: Regions<M> = regions.extract_if(.., inside).collect();
        self.published.replace(Some(Arc::new(regions.clone())));
        removed.iter().for_each(epoch::wait_for_pins);
        removed.len()
    }

    /// The size of all the regions together.
    pub fn bytes(&self) -> u64 {
        self.regions.lock().iter().map(|region| region.iovas.end - region.iovas.start).sum()
    }

    /// The region that holds `iova`. A command that outlasts the guard clones it.
    #[inline(always)]
    pub fn translate<'g>(
        &'g self,
        guard: &'g Guard<'_>,
        iova: u64,
        access: Access,
    ) -> Result<&'g Arc<DmaRegion<M>>, Fault> {
        let regions = self.published.load(guard).ok_or(Fault::Unmapped)?.get();
        let before = |region: &Arc<DmaRegion<M>>| region.iovas.end <= iova;
        // Each step of a binary search waits for the last, which costs more than a short scan.
        let at = if regions.len() <= 8 {
            regions.iter().take_while(|region| before(region)).count()
        } else {
            regions.partition_point(before)
        };
        let region =
            regions.get(at).filter(|region| region.iovas.start <= iova).ok_or(Fault::Unmapped)?;
        if region.access.allows(access) { Ok(region) } else { Err(Fault::Denied) }
    }
}
