//! Synchronous mirroring to a second disk.
//!
//! A region's dirty bit is on the medium before either leg is written there, and is cleared only after
//! both are flushed. So outside the dirty regions the legs always agree. A leg that fails is recorded as
//! behind before the request succeeds, so that it is never taken for the good one.

mod bitmap;

use std::io;
use std::ops::Range;

use bitmap::{Bitmap, Regions};
use byway_nvme::control::MirrorHealth;
use serde::Serialize;

use crate::copy::{self, Failure};
use crate::function::{check_range, damaged, forward};
use crate::{Extent, Function, Geometry, Place, TargetFault, Transfer};

/// One of a mirror's two disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Leg {
    /// The disk itself, which serves reads.
    Primary,
    /// Its copy.
    Copy,
}

impl Leg {
    fn other(self) -> Self {
        if self == Self::Primary { Self::Copy } else { Self::Primary }
    }
}

/// The health of a mirror.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct MirrorStatus {
    /// The leg that has missed writes, which makes the mirror degraded.
    pub behind: Option<Leg>,
    /// How much a resynchronisation would have to compare.
    pub dirty_bytes: u64,
    /// What is wrong with the copy's file or server. A bitmap alone does not tell.
    pub fault: Option<TargetFault>,
}

impl MirrorStatus {
    /// Whether the copy cannot be relied on to hold what the disk does.
    pub fn is_degraded(&self) -> bool {
        self.behind.is_some() || self.fault.is_some()
    }
}

/// Hears of a mirror's health.
pub(crate) type Observer = Box<dyn FnMut(MirrorHealth) + Send>;

/// The mirroring function.
pub struct Mirror {
    legs: [Option<Box<dyn Function>>; 2],
    /// A leg that gets no more requests until the mirror is opened again.
    failed: Option<Leg>,
    /// Why it failed.
    cause: String,
    bitmap: Bitmap,
    /// Regions that have been written since the last checkpoint.
    recent: Regions,
    /// Regions that were dirty at the start, how many are left, and the first that may be.
    pending: Regions,
    pending_count: u64,
    cursor: u64,
    withdrawn: bool,
    /// With what it was last told.
    observer: Option<(Observer, Option<MirrorHealth>)>,
}

impl Mirror {
    /// The unit of the dirty bitmap.
    pub const DEFAULT_REGION: u64 = 4 << 20;

    /// Writes the bitmap of a mirror whose copy holds nothing yet.
    pub fn create(bitmap: &mut dyn Function, size: u64, region: u64) -> io::Result<()> {
        Bitmap::create(bitmap, size, region)
    }

    /// Reads a mirror's health from its bitmap.
    pub fn status(bitmap: Box<dyn Function>) -> io::Result<MirrorStatus> {
        let bitmap = Bitmap::open(bitmap)?;
        let dirty_bytes = bitmap.dirty().count().saturating_mul(bitmap.region()).min(bitmap.size());
        Ok(MirrorStatus { behind: bitmap.behind(), dirty_bytes, fault: None })
    }

    /// The size of the disk that a bitmap is for.
    pub(crate) fn recorded_size(bitmap: Box<dyn Function>) -> io::Result<u64> {
        Ok(Bitmap::open(bitmap)?.size())
    }

    /// Opens a mirror, degraded if its copy could not be opened. [`Function::background`] brings the
    /// dirty regions into agreement. An error of kind [`InvalidData`](io::ErrorKind::InvalidData) for
    /// `copy` says that something else has changed it, which makes every region dirty.
    pub fn open(
        primary: Box<dyn Function>,
        copy: io::Result<Box<dyn Function>>,
        bitmap: Box<dyn Function>,
    ) -> io::Result<Self> {
        let mut bitmap = Bitmap::open(bitmap)?;
        bitmap.flush()?;
        if primary.size() != bitmap.size() {
            return Err(damaged(
                "the disk's size has changed since it was mirrored; remove the mirror and add it again",
            ));
        }
        let copy = copy.and_then(|copy| {
            if copy.size() >= primary.size() { Ok(copy) } else { Err(TargetFault::Resized.into()) }
        });
        let (copy, error) = match copy {
            Ok(copy) => (Some(copy), None),
            Err(error) => (None, Some(error)),
        };
        let pending = bitmap.dirty().clone();
        let mut mirror = Self {
            legs: [Some(primary), copy],
            failed: None,
            cause: String::new(),
            recent: pending.emptied(),
            pending_count: pending.count(),
            pending,
            cursor: 0,
            bitmap,
            withdrawn: false,
            observer: None,
        };
        if let Some(error) = error {
            let kind = error.kind();
            mirror.fail(Leg::Copy, io::Error::new(kind, format!("the mirror's copy: {error}")))?;
            if kind == io::ErrorKind::InvalidData {
                let all = mirror.regions(0, mirror.size());
                mirror.bitmap.mark(all)?;
            }
        }
        Ok(mirror)
    }

    /// Tells `observer` of the mirror's health now, when a leg fails or has caught up, and at each
    /// checkpoint that finds it changed.
    pub(crate) fn observe(&mut self, observer: Observer) {
        self.observer = Some((observer, None));
        self.report();
    }

    fn report(&mut self) {
        let Some((observer, last)) = &mut self.observer else { return };
        let failed = self.failed.is_some();
        let regions = if failed { self.bitmap.dirty().count() } else { self.pending_count };
        let resync_bytes = regions.saturating_mul(self.bitmap.region()).min(self.bitmap.size());
        let health =
            MirrorHealth { degraded: self.bitmap.behind().is_some(), failed, resync_bytes };
        if last.replace(health) != Some(health) {
            observer(health);
        }
    }

    /// Why a leg is out of use, if one is.
    pub fn failure(&self) -> Option<&str> {
        self.failed.map(|_| &*self.cause)
    }

    /// The leg that is known to hold every flushed write.
    fn good(&self) -> Leg {
        self.bitmap.behind().map_or(Leg::Primary, Leg::other)
    }

    fn leg(&mut self, leg: Leg) -> io::Result<&mut dyn Function> {
        Ok(&mut **self.legs[leg as usize].as_mut().ok_or(io::ErrorKind::NotConnected)?)
    }

    /// Carries on without `leg`, unless the other cannot stand in for it.
    fn fail(&mut self, leg: Leg, error: io::Error) -> io::Result<()> {
        self.withdrawn = true;
        let relied_on = self.bitmap.behind() == Some(leg.other())
            || (leg == self.good() && self.pending_count > 0);
        if relied_on {
            return Err(error);
        }
        self.bitmap.set_behind(Some(leg))?;
        (self.failed, self.cause) = (Some(leg), error.to_string());
        tracing::warn!("the mirror is degraded: its {leg:?} leg failed: {error}");
        self.report();
        Ok(())
    }

    fn on_both(
        &mut self,
        mut operation: impl FnMut(&mut dyn Function) -> io::Result<()>,
    ) -> io::Result<()> {
        for leg in [self.good(), self.good().other()] {
            if self.failed != Some(leg)
                && let Err(error) = self.leg(leg).and_then(&mut operation)
            {
                self.fail(leg, error)?;
            }
        }
        Ok(())
    }

    fn regions(&self, offset: u64, len: u64) -> Range<u64> {
        offset / self.bitmap.region()..(offset + len).div_ceil(self.bitmap.region())
    }

    /// Durably marks regions that are about to be written.
    fn mark(&mut self, regions: impl Iterator<Item = u64> + Clone) -> io::Result<()> {
        self.bitmap.mark(regions.clone())?;
        regions.for_each(|region| self.recent.set(region, true));
        Ok(())
    }

    /// Serves a batch with one batch on each leg, and returns whether all went well.
    fn transfer_together(&mut self, batch: &mut [Transfer<'_>]) -> bool {
        let is_valid =
            |it: &Transfer<'_>| check_range(self.size(), it.offset, it.len() as u64).is_ok();
        if !batch.iter().all(is_valid) {
            return false;
        }
        let writes = batch.iter().filter(|transfer| transfer.is_write());
        let mut ranges: Vec<_> = writes.map(|write| (write.offset, write.len() as u64)).collect();
        ranges.sort_unstable();
        // Each leg picks its own order, so writes that overlap could leave them different.
        let overlaps = ranges.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0);
        let regions: Vec<_> = ranges.iter().flat_map(|&(at, len)| self.regions(at, len)).collect();
        if overlaps || self.mark(regions.into_iter()).is_err() {
            return false;
        }
        let (good, failed) = (self.good(), self.failed);
        [good, good.other()].into_iter().filter(|&leg| Some(leg) != failed).all(|leg| {
            let Ok(disk) = self.leg(leg) else { return false };
            let chosen = batch.iter_mut().filter(|transfer| leg == good || transfer.is_write());
            let unmoved = chosen.map(|transfer| {
                let offset = transfer.offset;
                (transfer, offset)
            });
            forward(disk, unmoved.collect());
            batch.iter().all(|transfer| transfer.result.is_ok())
        })
    }

    fn change(
        &mut self,
        offset: u64,
        len: u64,
        operation: impl FnMut(&mut dyn Function) -> io::Result<()>,
    ) -> io::Result<()> {
        check_range(self.size(), offset, len)?;
        let regions = self.regions(offset, len);
        self.mark(regions.clone())?;
        self.on_both(operation).inspect_err(|_| {
            // One leg may have taken part of it.
            self.cursor = self.cursor.min(regions.start);
            regions.for_each(|region| self.pending.set(region, true));
            self.pending_count = self.pending.count();
        })
    }

    /// Makes one region of the other leg equal to the good one's.
    fn repair(&mut self, region: u64) -> io::Result<()> {
        let (good, start) = (self.good(), region * self.bitmap.region());
        let end = (start + self.bitmap.region()).min(self.size());
        let [Some(primary), Some(copy)] = &mut self.legs else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        let (source, target) = if good == Leg::Primary { (primary, copy) } else { (copy, primary) };
        match copy::range(&mut **source, &mut **target, start, end) {
            Ok(()) => {}
            Err(Failure::Source(error)) => return Err(error),
            Err(Failure::Target(error)) => return self.fail(good.other(), error),
        }
        self.pending.set(region, false);
        self.pending_count -= 1;
        Ok(())
    }

    /// Clears the dirty bits of the regions that agree and that nobody may be writing.
    fn clean(&mut self) -> io::Result<()> {
        if self.failed.is_some()
            || (self.bitmap.dirty().count() == 0 && self.bitmap.behind().is_none())
        {
            return Ok(());
        }
        self.flush()?;
        if self.failed.is_some() {
            return Ok(());
        }
        self.bitmap.replace(self.pending.union(&self.recent))?;
        if self.pending_count == 0 && self.bitmap.behind().is_some() {
            self.withdrawn = true;
            self.bitmap.set_behind(None)?;
        }
        Ok(())
    }
}

impl Function for Mirror {
    fn size(&self) -> u64 {
        self.bitmap.size()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        let good = self.good();
        self.leg(good)?.read(buf, offset).or_else(|error| {
            self.fail(good, error)?;
            self.leg(good.other())?.read(buf, offset)
        })
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        self.change(offset, data.len() as u64, |leg| leg.write(data, offset))
    }

    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.change(offset, len, |leg| leg.write_zeros(offset, len))
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.change(offset, len, |leg| leg.discard(offset, len))
    }

    fn can_discard(&mut self) -> bool {
        self.below().is_some_and(Function::can_discard)
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        // Each request is safe to repeat, and by itself it deals with a leg that fails.
        if batch.len() == 1 || !self.transfer_together(batch) {
            batch.iter_mut().for_each(|transfer| transfer.run(self));
        }
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        self.leg(self.good()).ok()
    }

    fn commit(&mut self) -> io::Result<()> {
        self.on_both(|leg| leg.commit())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.on_both(|leg| leg.flush())
    }

    fn geometry(&self) -> Geometry {
        let primary = self.legs[0].as_ref().map(|leg| leg.geometry()).unwrap_or_default();
        let region = self.bitmap.region();
        Geometry { chunk: Some(primary.chunk.map_or(region, |chunk| chunk.min(region))), ..primary }
    }

    fn locate(&self, offset: u64, len: u64) -> Option<Place> {
        let locate = |leg: Leg| self.legs[leg as usize].as_ref()?.locate(offset, len);
        let place = locate(self.good())
            .filter(|place| !matches!(place, Place::Stored(extent) if extent.coded))?;
        let open = self
            .regions(offset, len)
            .all(|region| self.recent.contains(region) && !self.pending.contains(region));
        let simple = |place| match place {
            Some(Place::Stored(
                extent @ Extent { writable: true, twin: None, coded: false, .. },
            )) => Some(extent),
            _ => None,
        };
        Some(match (simple(Some(place)), simple(locate(self.good().other()))) {
            (Some(first), Some(second)) if open && self.failed.is_none() => {
                Place::Stored(Extent { twin: Some(second.at), ..first })
            }
            _ => place.read_only(),
        })
    }

    fn withdraws(&mut self) -> bool {
        let mut withdrawn = std::mem::take(&mut self.withdrawn);
        self.legs.iter_mut().flatten().for_each(|leg| withdrawn |= leg.withdraws());
        withdrawn
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        let cleaned = self.clean();
        self.report();
        cleaned?;
        // The fast path writes unseen. Withdrawing its places makes regions in use show up again.
        self.withdrawn |= self.recent.count() > 0;
        self.recent = self.recent.emptied();
        self.on_both(|leg| leg.checkpoint())
    }

    fn background(&mut self) -> io::Result<u64> {
        if self.failed.is_none() && self.pending_count > 0 {
            let regions = self.size().div_ceil(self.bitmap.region());
            self.cursor = (self.cursor..regions)
                .find(|&region| self.pending.contains(region))
                .ok_or_else(|| damaged("the mirror bitmap marks regions past the disk's end"))?;
            self.repair(self.cursor)?;
            if self.pending_count == 0 && self.bitmap.behind().is_some() {
                self.flush()?;
                if self.failed.is_none() {
                    self.withdrawn = true;
                    self.bitmap.set_behind(None)?;
                }
            }
            if self.pending_count == 0 {
                self.report();
            }
        }
        match (self.failed, self.pending_count) {
            (None, regions @ 1..) => Ok(regions * self.bitmap.region()),
            _ => self.leg(self.good())?.background(),
        }
    }

    fn close(&mut self) -> io::Result<()> {
        self.recent = self.recent.emptied();
        self.clean()?;
        self.on_both(|leg| leg.close())
    }
}
