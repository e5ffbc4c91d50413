//! Commands on a block medium: turns each into transfers, and keeps its file's state up to date.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use byway_iommu_model::{BlockRange, Table};
use byway_media::{self as media, Extent, Medium, Transfers};
use rustix::io::Errno;
use slab::Slab;

use super::{Authorized, Issuer, Progress};
use crate::dma::PinnedSegment;
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::media::index_of;
use crate::request::{Op, Request};

/// A command that has a transfer in flight.
struct Pending {
    issuer: Issuer,
    request: Request,
    window: Arc<Window>,
    /// Makes the table's withdrawal wait. A flush touches no block, and holds none.
    table: Option<Arc<Table>>,
    /// The bytes of the file that it touches, widened to the medium's alignment.
    sectors: Range<u64>,
    moved: usize,
    /// Whether it is a write that keeps its sectors out of the read cache.
    excludes_cache: bool,
}

impl Pending {
    fn new(authorized: &Authorized<'_>) -> Self {
        let Authorized { issuer, request, window, .. } = authorized;
        let (issuer, request, window) = (*issuer, *request, window.pin());
        Self {
            issuer,
            request,
            window,
            table: None,
            sectors: 0..0,
            moved: 0,
            excludes_cache: false,
        }
    }

    fn medium(&self) -> usize {
        index_of(self.request.device)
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
        authorized: &Authorized<'_>,
        medium: &Medium,
        pin_buffer: impl FnOnce() -> Result<Vec<PinnedSegment>, Failure>,
    ) -> Result<Option<Self>, Failure> {
        let mut extents = Vec::with_capacity(1);
        let visit = |BlockRange { address, len }| extents.push(Extent { address, len });
        let Some(moved) = authorized.translate(visit) else { return Ok(None) };
        let op =
            if authorized.request.op == Op::Write { media::Op::Write } else { media::Op::Read };
        let (offset, align) = (authorized.request.offset, medium.alignment(op) as u64);
        let sectors = match moved {
            0 => offset..offset,
            _ => offset / align * align..(offset + moved as u64).next_multiple_of(align),
        };
        let (table, buffers) = (Some(authorized.table.pin()), pin_buffer()?);
        let command = Pending { table, sectors, moved, ..Pending::new(authorized) };
        let request = media::Request { medium: command.medium(), op, extents, buffers };
        Ok(Some(Self { command, request }))
    }
}

/// A poller's ring, and its commands in flight on block media.
pub struct BlockIo {
    pub transfers: Transfers<PinnedSegment>,
    /// By the key of their transfers.
    commands: Slab<Pending>,
    /// How many of them are writes or flushes.
    pub writes: usize,
}

impl BlockIo {
    pub fn new() -> io::Result<Self> {
        Ok(Self { transfers: Transfers::new()?, commands: Slab::new(), writes: 0 })
    }

    pub fn is_busy(&self) -> bool {
        !self.commands.is_empty()
    }

    pub fn flush<'g>(&mut self, authorized: &Authorized<'_>) -> Progress<'g> {
        let command = Pending::new(authorized);
        self.start(Transfer { request: command.flush(), command })
    }

    pub fn start<'g>(&mut self, Transfer { mut command, request }: Transfer) -> Progress<'g> {
        let Pending { sectors, moved, window, .. } = &command;
        let is_partial = sectors.end - sectors.start != *moved as u64;
        if self.transfers.is_full(request.medium)
            || (request.op == media::Op::Write
                && !window.file.state.try_start_write(sectors, is_partial))
        {
            return Progress::Deferred;
        }
        if let (media::Op::Write, Some(cache)) = (request.op, window.file.state.cache.get()) {
            cache.start_write(sectors);
            command.excludes_cache = true;
        }
        self.writes += usize::from(request.op != media::Op::Read);
        let key = self.commands.insert(command);
        self.submit(key, request).map_or(Progress::Started, |(_, outcome)| Progress::Done(outcome))
    }

    /// Takes the result of one I/O. Returns the command's outcome if that was its last.
    pub fn on_completion(&mut self, io: u32, result: i32) -> Option<(Issuer, Outcome)> {
        let (key, result) = self.transfers.on_completion(io, result)?;
        self.on_transfer(key, result)
    }

    fn submit(
        &mut self,
        key: usize,
        request: media::Request<PinnedSegment>,
    ) -> Option<(Issuer, Outcome)> {
        let result = self.transfers.start(key, request)?;
        self.on_transfer(key, result)
    }

    /// Ends a command, unless it is a write with Force Unit Access that has yet to flush.
    fn on_transfer(&mut self, key: usize, result: Result<(), Errno>) -> Option<(Issuer, Outcome)> {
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
        if let (true, Some(cache)) = (command.excludes_cache, open.state.cache.get()) {
            cache.end_write(&command.sectors);
        }
        self.writes -= usize::from(op != Op::Read);
        let result = result.and_then(|()| if was_flush { open.check_durable() } else { Ok(()) });
        let outcome = result.map_err(Failure::from);
        Some((command.issuer, outcome.and_then(|()| command.request.moved(command.moved))))
    }
}
