//! The common case, kept short: reads and writes that are each one copy to or from a memory medium.
//!
//! A turn's commands are all translated first, then all prefetched, then copied. The prefetches
//! have a loop of their own because each starts with a TLB miss, and the processor overlaps those
//! only when few instructions lie between them.

use arrayvec::ArrayVec;
use byway_iommu_model::{DeviceId, Pasid, Table};
use byway_nvme::memory::{Stream, View};
use byway_nvme::spec::Command;
use byway_nvme::vendor::WindowId;

use super::engine::{BATCH, Turn};
use super::memory::Copy;
use super::{Lane, Ticket};
use crate::Medium;
use crate::data::Data;
use crate::file::Open;
use crate::meter::Kind;
use crate::request::{Op, Request};

/// Writes of this many bytes in one turn go around the cache, which spares reading the blocks that
/// they replace. For fewer, waiting for the stores to reach memory costs more than that saves.
const STREAM_BYTES: usize = 8 << 10;

/// What the IOMMU last allowed, which the next command is likely to ask for again.
#[derive(Clone, Copy)]
struct Allowed<'g> {
    asked: (DeviceId, WindowId, bool),
    table: &'g Table,
    open: &'g Open,
    medium: View<'g>,
}

/// The copies of one turn, to and from windows of `pasid`.
pub struct Burst<'g> {
    turn: Turn<'g>,
    pasid: Pasid,
    poller: usize,
    allowed: Option<Allowed<'g>>,
    copies: ArrayVec<(Ticket, Copy<'g>), BATCH>,
    /// Writes to two places.
    twins: ArrayVec<(Ticket, [Copy<'g>; 2]), BATCH>,
    written: usize,
}

impl<'g> Burst<'g> {
    #[inline(always)]
    pub fn new(turn: Turn<'g>, pasid: Pasid, poller: usize) -> Self {
        Self {
            turn,
            twins: ArrayVec::new(),
            pasid,
            poller,
            allowed: None,
            copies: ArrayVec::new(),
            written: 0,
        }
    }

    /// Takes a request if it is one copy, and returns its length. Anything else, a mistake
    /// included, is left untouched for the general path.
    #[inline(always)]
    pub fn add(&mut self, ticket: Ticket, command: &Command, request: &Request) -> Option<usize> {
        let (copy, open) = self.plan(command, request)?;
        self.count(open, request);
        self.push(ticket, copy);
        Some(request.len as usize)
    }

    /// As [`add`](Self::add), for a write whose bytes go to two places.
    pub fn add_twins(
        &mut self,
        ticket: Ticket,
        command: &Command,
        [first, second]: [&Request; 2],
    ) -> Option<usize> {
        let (one, open) = self.plan(command, first).filter(|_| first.op == Op::Write)?;
        let (other, other_open) = self.plan(command, second)?;
        self.count(open, first);
        self.count(other_open, second);
        self.twins.push((ticket, [one, other]));
        Some(2 * first.len as usize)
    }

    #[inline(always)]
    fn plan(&mut self, command: &Command, request: &Request) -> Option<(Copy<'g>, &'g Open)> {
        let (is_write, len) = (request.op == Op::Write, request.len as usize);
        if !(is_write || request.op == Op::Read) || request.fua {
            return None;
        }
        let asked = (request.device, request.window, is_write);
        let allowed = match &self.allowed {
            Some(allowed) if allowed.asked == asked => allowed,
            _ => self.allowed.insert(self.ask(asked, request)?),
        };
        let Turn { client, guard, .. } = self.turn;
        let data = Data::new(client, guard, command, len, request.buffer_access()?).ok()?;
        Some((Copy::plan(request, allowed.table, allowed.medium, data)?, allowed.open))
    }

    #[inline(always)]
    fn count(&mut self, open: &Open, request: &Request) {
        if request.op == Op::Write {
            open.state.note_direct_write();
            self.written += request.len as usize;
        }
        open.meter.count_direct(self.poller, Kind::of(request.op), request.len);
    }

    /// Takes a copy that the general path has planned.
    #[inline(always)]
    pub fn push(&mut self, ticket: Ticket, copy: Copy<'g>) {
        self.copies.push((ticket, copy));
    }

    #[inline(always)]
    fn ask(&self, asked: (DeviceId, WindowId, bool), request: &Request) -> Option<Allowed<'g>> {
        let Turn { shared, guard, .. } = self.turn;
        let Medium::Memory(medium) =
            shared.medium(request.device).filter(|_| shared.timing.is_none())?
        else {
            return None;
        };
        let window = shared
            .iommu
            .window(guard, self.pasid, request.window.0, request.device, request.file_access())
            .ok()?
            .get();
        if request.op == Op::Write && window.file.state.has_dead_writers() {
            return None;
        }
        Some(Allowed {
            asked,
            table: window.mapping.table(guard).get(),
            open: &window.file,
            medium: medium.view(),
        })
    }

    /// Makes the copies, and completes their commands.
    #[inline(always)]
    pub fn run(&self, lane: &mut Lane) {
        let mut stream = (self.written >= STREAM_BYTES).then(Stream::default);
        // A lone copy has nothing to overlap with, and its own accesses do better.
        if self.copies.len() > 1 {
            self.copies.iter().for_each(|(_, copy)| copy.prefetch(stream.is_some()));
        }
        self.copies.iter().for_each(|(_, copy)| copy.move_bytes(stream.as_mut()));
        drop(stream);
        self.turn.client.counters[self.poller].add_direct_ops(self.copies.len());
        // Together, because the host is polling the lines that they go to.
        self.copies.iter().for_each(|(ticket, copy)| lane.complete(*ticket, copy.outcome()));
        if !self.twins.is_empty() {
            self.run_twins(lane);
        }
    }

    #[inline(never)]
    fn run_twins(&self, lane: &mut Lane) {
        let mut stream = Stream::default();
        self.twins.iter().flat_map(|(_, copies)| copies).for_each(|copy| copy.prefetch(true));
        self.twins.iter().for_each(|(_, [one, other])| one.write_with(other, &mut stream));
        drop(stream);
        self.turn.client.counters[self.poller].add_direct_ops(2 * self.twins.len());
        self.twins.iter().for_each(|(ticket, [one, _])| lane.complete(*ticket, one.outcome()));
    }
}
