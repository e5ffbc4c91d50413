//! The common case, kept short: reads and writes that are each one copy to or from a memory medium.
//!
//! A turn's commands are all translated first, then all prefetched, then copied. The prefetches
//! have a loop of their own because each starts with a TLB miss, and the processor overlaps those
//! only when few instructions lie between them.

use arrayvec::ArrayVec;
use byway_iommu_model::{DeviceId, Pasid, Table};
use byway_media::Medium;
use byway_nvme::memory::{Stream, View};
use byway_nvme::spec::Command;
use byway_nvme::vendor::WindowId;

use super::{BATCH, Copy};
use crate::file::Open;
use crate::queue::{Permit, QueueGroup};
use crate::request::{Op, Request};
use crate::shared::Translator;

/// Writes of this many bytes in one turn go around the cache, which spares reading the blocks that
/// they replace. For fewer, waiting for the stores to reach memory costs more than that saves.
const STREAM_BYTES: usize = 8 << 10;

/// The window that the IOMMU last allowed, which the next command is likely to name again.
#[derive(Clone, Copy)]
struct CachedWindow<'g> {
    key: (DeviceId, WindowId, bool),
    table: &'g Table,
    open: &'g Open,
    medium: View<'g>,
}

/// The copies of one turn, to and from windows of `pasid`.
pub struct CopyBatch<'g> {
    translator: Translator<'g>,
    pasid: Pasid,
    poller: usize,
    cached: Option<CachedWindow<'g>>,
    copies: ArrayVec<(Permit, Copy<'g>), BATCH>,
    /// Writes to two places.
    twins: ArrayVec<(Permit, [Copy<'g>; 2]), BATCH>,
    written: usize,
}

impl<'g> CopyBatch<'g> {
    #[inline(always)]
    pub fn new(translator: Translator<'g>, pasid: Pasid, poller: usize) -> Self {
        Self {
            translator,
            twins: ArrayVec::new(),
            pasid,
            poller,
            cached: None,
            copies: ArrayVec::new(),
            written: 0,
        }
    }

    /// Takes a request if it is one copy, and returns its length. Anything else, a mistake
    /// included, is left untouched for [`Datapath::serve`](super::Datapath::serve).
    #[inline(always)]
    pub fn add(&mut self, permit: Permit, command: &Command, request: &Request) -> Option<usize> {
        let (copy, open) = self.plan(command, request)?;
        self.count(open, request);
        self.push(permit, copy);
        Some(request.len as usize)
    }

    /// As [`add`](Self::add), for a write whose bytes go to two places.
    pub fn add_twins(
        &mut self,
        permit: Permit,
        command: &Command,
        [first, second]: [&Request; 2],
    ) -> Option<usize> {
        let (one, open) = self.plan(command, first).filter(|_| first.op == Op::Write)?;
        let (other, other_open) = self.plan(command, second)?;
        self.count(open, first);
        self.count(other_open, second);
        self.twins.push((permit, [one, other]));
        Some(2 * first.len as usize)
    }

    #[inline(always)]
    fn plan(&mut self, command: &Command, request: &Request) -> Option<(Copy<'g>, &'g Open)> {
        let (is_write, len) = (request.op == Op::Write, request.len as usize);
        if !(is_write || request.op == Op::Read) || request.fua {
            return None;
        }
        let key = (request.device, request.window, is_write);
        let cached = match &self.cached {
            Some(cached) if cached.key == key => cached,
            _ => self.cached.insert(self.authorize(key, request)?),
        };
        let data = self.translator.buffer(command, len, request.buffer_access()?).ok()?;
        Some((Copy::plan(request, cached.table, cached.medium, data)?, cached.open))
    }

    #[inline(always)]
    fn count(&mut self, open: &Open, request: &Request) {
        if request.op == Op::Write {
            open.state.note_direct_write();
            self.written += request.len as usize;
        } else {
            open.note_read(request.offset, request.len, false);
        }
        open.meter.count_direct(self.poller, request.op.kind(), request.len);
    }

    /// Takes a copy that `Datapath::serve` has planned.
    #[inline(always)]
    pub fn push(&mut self, permit: Permit, copy: Copy<'g>) {
        self.copies.push((permit, copy));
    }

    #[inline(always)]
    fn authorize(
        &self,
        key: (DeviceId, WindowId, bool),
        request: &Request,
    ) -> Option<CachedWindow<'g>> {
        let Translator { shared, guard, .. } = self.translator;
        let Medium::Memory(medium) =
            self.translator.medium(request.device).filter(|_| shared.timing.is_none())?
        else {
            return None;
        };
        let window = shared
            .iommu
            .window(guard, self.pasid, request.window.0, request.device, request.file_access())
            .ok()?
            .get();
        let state = &window.file.state;
        if request.op == Op::Write && (state.has_dead_writers() || state.cache.get().is_some()) {
            return None;
        }
        Some(CachedWindow {
            key,
            table: window.mapping.table(guard).get(),
            open: &window.file,
            medium: medium.view(),
        })
    }

    /// Makes the copies, and completes their commands.
    #[inline(always)]
    pub fn run(&self, queues: &mut QueueGroup) {
        let mut stream = (self.written >= STREAM_BYTES).then(Stream::default);
        // A lone copy has nothing to overlap with, and its own accesses do better.
        if self.copies.len() > 1 {
            self.copies.iter().for_each(|(_, copy)| copy.prefetch(stream.is_some()));
        }
        self.copies.iter().for_each(|(_, copy)| copy.move_bytes(stream.as_mut()));
        drop(stream);
        self.translator.client.counters[self.poller].add_direct_ops(self.copies.len());
        // Together, because the host is polling the lines that they go to.
        self.copies.iter().for_each(|(permit, copy)| queues.complete(*permit, copy.outcome()));
        if !self.twins.is_empty() {
            self.run_twins(queues);
        }
    }

    #[inline(never)]
    fn run_twins(&self, queues: &mut QueueGroup) {
        let mut stream = Stream::default();
        self.twins.iter().flat_map(|(_, copies)| copies).for_each(|copy| copy.prefetch(true));
        self.twins.iter().for_each(|(_, [one, other])| one.write_with(other, &mut stream));
        drop(stream);
        self.translator.client.counters[self.poller].add_direct_ops(2 * self.twins.len());
        self.twins.iter().for_each(|(permit, [one, _])| queues.complete(*permit, one.outcome()));
    }
}
