//! Commands on a block medium: turns each into transfers, and keeps its file's state up to date.

use std::ops::Range;
use std::sync::Arc;

use byway_iommu_model::{BlockRange, Table};
use byway_media::{self as media, Backends, Extent, Medium, Ring, Transfers};
use rustix::io::Errno;
use slab::Slab;

use super::Ticket;
use super::engine::{Admitted, Step};
use crate::dma::PinnedSegment;
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::request::{Op, Request};

/// A command that has a transfer in flight.
struct Pending {
    ticket: Ticket,
    request: Request,
    window: Arc<Window>,
    /// Makes the table's withdrawal wait. A flush touches no block, and holds none.
    table: Option<Arc<Table>>,
    /// The bytes of the file that it touches, widened to the medium's alignment.
    sectors: Range<u64>,
    moved: usize,
}

impl Pending {
    fn new(admitted: &Admitted<'_>) -> Self {
        let Admitted { ticket, request, window, .. } = admitted;
        let (ticket, request, window) = (*ticket, *request, window.pin());
        Self { ticket, request, window, table: None, sectors: 0..0, moved: 0 }
    }

    fn medium(&self) -> usize {
        self.request.device.0 as usize - 1
    }

    fn flush(&self) -> media::Request<PinnedSegment> {
        let (medium, op) = (self.medium(), media::Op::Flush);
        media::Request { medium, op, extents: Vec::new(), buffers: Vec::new() }
    }
}

/// A command that is translated, and has not started.
pub struct Transfer {
    command: Pending,
    request: media::Request<PinnedSegment>,
}

impl Transfer {
    /// Translates a read or a write, or returns `None` if it must be relayed.
    pub fn plan(
        admitted: &Admitted<'_>,
        medium: &Medium,
        pin_buffer: impl FnOnce() -> Result<Vec<PinnedSegment>, Failure>,
    ) -> Result<Option<Self>, Failure> {
        let mut extents = Vec::with_capacity(1);
        let visit = |BlockRange { address, len }| extents.push(Extent { address, len });
        let Some(moved) = admitted.translate(visit) else { return Ok(None) };
        let op = if admitted.request.op == Op::Write { media::Op::Write } else { media::Op::Read };
        let (offset, align) = (admitted.request.offset, medium.alignment(op) as u64);
        let sectors = match moved {
            0 => offset..offset,
            _ => offset / align * align..(offset + moved as u64).next_multiple_of(align),
        };
        let (table, buffers) = (Some(admitted.table.pin()), pin_buffer()?);
        let command = Pending { table, sectors, moved, ..Pending::new(admitted) };
        let request = media::Request { medium: command.medium(), op, extents, buffers };
        Ok(Some(Self { command, request }))
    }
}

/// A poller's ring, and its commands in flight on block media.
pub struct BlockIo {
    pub ring: Ring,
    pub channels: Backends,
    transfers: Transfers<PinnedSegment>,
    /// By the key of their transfers.
    commands: Slab<Pending>,
    /// How many of them are writes or flushes.
    pub writes: usize,
}

impl BlockIo {
    pub fn new(ring: Ring, channels: Backends) -> Self {
        Self { ring, channels, transfers: Transfers::default(), commands: Slab::new(), writes: 0 }
    }

    pub fn is_busy(&self) -> bool {
        !self.commands.is_empty()
    }

    pub fn flush<'g>(&mut self, admitted: &Admitted<'_>, _medium: &Medium) -> Step<'g> {
        let command = Pending::new(admitted);
        self.start(Transfer { request: command.flush(), command })
    }

    pub fn start<'g>(&mut self, Transfer { command, request }: Transfer) -> Step<'g> {
        let Pending { sectors, moved, window, .. } = &command;
        let is_partial = sectors.end - sectors.start != *moved as u64;
        if self.transfers.is_full()
            || (request.op == media::Op::Write
                && !window.file.state.try_start_write(sectors, is_partial))
        {
            return Step::Deferred;
        }
        self.writes += usize::from(request.op != media::Op::Read);
        let key = self.commands.insert(command);
        self.submit(key, request).map_or(Step::Started, |(_, outcome)| Step::Done(outcome))
    }

    /// Takes the result of one I/O. Returns the command's outcome if that was its last.
    pub fn on_completion(
        &mut self,
        io: usize,
        _len: u32,
        result: i32,
    ) -> Option<(Ticket, Outcome)> {
        let (key, result) =
            self.transfers.on_completion(io as u32, result, &mut self.ring, &mut self.channels)?;
        self.on_transfer(key, result)
    }

    fn submit(
        &mut self,
        key: usize,
        request: media::Request<PinnedSegment>,
    ) -> Option<(Ticket, Outcome)> {
        let result = self.transfers.start(key, request, &mut self.ring, &mut self.channels)?;
        self.on_transfer(key, result)
    }

    /// Ends a command, unless it is a write with Force Unit Access that has yet to flush.
    fn on_transfer(&mut self, key: usize, result: Result<(), Errno>) -> Option<(Ticket, Outcome)> {
        let command = &mut self.commands[key];
        let (op, was_flush) = (command.request.op, command.table.is_none());
        if op == Op::Write && command.request.fua && result.is_ok() && !was_flush {
            command.table = None;
            let flush = command.flush();
            return self.submit(key, flush);
        }
        // The table stays pinned until the failure is noted, so that whoever withdraws it sees that.
        let command = self.commands.remove(key);
        let open = &command.window.file;
        if op != Op::Read && result == Err(Errno::IO) {
            open.state.note_failure(Errno::IO);
        }
        if op == Op::Write {
            open.state.end_write(&command.sectors);
        }
        self.writes -= usize::from(op != Op::Read);
        let result = result.and_then(|()| if was_flush { open.check_durable() } else { Ok(()) });
        let outcome = result.map_err(Failure::from);
        Some((command.ticket, outcome.and_then(|()| command.request.moved(command.moved))))
    }
}
