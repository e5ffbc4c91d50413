//! The block medium: `O_DIRECT` I/O through the poller's ring, or through a shortcut.
//!
//! Whole sectors move straight to and from the client's buffers. Anything else goes through a
//! bounce buffer, and a write of part of a sector reads that sector first.

#![allow(unsafe_code, reason = "hands buffers to the kernel")]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use byway_iommu_model::{BlockRange, Table};
use byway_nvme::memory::{SharedMemory, View};
use io_uring::opcode;
use io_uring::types::{Fd, FsyncFlags};
use rustix::io::Errno;
use slab::Slab;

use super::Ticket;
use super::engine::{Admitted, Step};
use super::uring::{Ring, Tag};
use crate::Medium;
use crate::dma::{ClientMemory, PinnedSegment, copy_segments};
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::request::{Op, Request};
use crate::shortcut::Channels;

/// Limits on what is in flight, which bound both memory and the wait of a revocation.
const MAX_OPERATIONS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;
/// Bounce buffers of this size are kept for reuse.
const BOUNCE: usize = 16 << 10;
const SPARE_BOUNCES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Reading the sectors that a write covers in part.
    Edges,
    Data,
    Flush,
}

/// A command in flight on the block medium. It owns all the memory that its requests name.
pub struct Transfer {
    ticket: Ticket,
    request: Request,
    window: Arc<Window>,
    /// Makes the table's withdrawal wait. A flush touches no block, and holds none.
    table: Option<Arc<Table>>,
    fd: Fd,
    /// The medium's place among the [`Channels`], while its shortcut is used instead of `fd`.
    channel: Option<usize>,
    start: u64,
    align: usize,
    /// The sectors that it touches, as ranges of the medium and as one range of the file.
    ranges: Vec<BlockRange>,
    sectors: Range<u64>,
    moved: usize,
    buffer: Vec<PinnedSegment>,
    bounce: Option<SharedMemory>,
    stage: Stage,
    pending: u32,
    error: Option<Errno>,
}

impl Transfer {
    fn new(admitted: &Admitted<'_>, medium: &Medium) -> Self {
        let Medium::Block { ref fd, start, align, write_align, ref shortcut } = *medium else {
            unreachable!("not a block medium")
        };
        Self {
            ticket: admitted.ticket,
            request: admitted.request,
            window: admitted.window.pin(),
            table: None,
            fd: Fd(fd.as_raw_fd()),
            channel: shortcut.as_ref().map(|_| admitted.request.device.0 as usize - 1),
            start,
            align: if admitted.request.op == Op::Write { write_align } else { align },
            ranges: Vec::new(),
            sectors: 0..0,
            moved: 0,
            buffer: Vec::new(),
            bounce: None,
            stage: Stage::Flush,
            pending: 0,
            error: None,
        }
    }

    /// Translates a read or a write, or returns `None` if the kernel must serve it.
    pub fn plan(
        admitted: &Admitted<'_>,
        medium: &Medium,
        pin_buffer: impl FnOnce() -> Result<Vec<PinnedSegment>, Failure>,
    ) -> Result<Option<Self>, Failure> {
        let mut ranges = Vec::with_capacity(1);
        let Some(moved) = admitted.translate(|range| ranges.push(range)) else { return Ok(None) };
        let (transfer, offset) = (Self::new(admitted, medium), admitted.request.offset);
        // Extents and holes are whole sectors, so rounding stays inside the first and the last.
        let align = transfer.align as u64;
        let sectors = if moved == 0 {
            offset..offset
        } else {
            offset / align * align..(offset + moved as u64).next_multiple_of(align)
        };
        if let Some(first) = ranges.first_mut() {
            first.address = first.address.map(|address| address - (offset - sectors.start));
            first.len += (offset - sectors.start) as usize;
        }
        if let Some(last) = ranges.last_mut() {
            last.len += (sectors.end - offset) as usize - moved;
        }
        let (table, buffer) = (Some(admitted.table.pin()), pin_buffer()?);
        Ok(Some(Self { table, ranges, sectors, moved, buffer, stage: Stage::Data, ..transfer }))
    }

    fn len(&self) -> usize {
        (self.sectors.end - self.sectors.start) as usize
    }

    fn is_write(&self) -> bool {
        self.request.op == Op::Write
    }

    fn is_partial(&self) -> bool {
        self.len() != self.moved
    }

    fn needs_bounce(&self) -> bool {
        let aligned =
            |view: View<'_>| (view.as_ptr().addr() | view.len()).is_multiple_of(self.align);
        self.is_partial() || !self.buffer.iter().all(|segment| aligned(segment.view()))
    }

    /// Copies the client's bytes to or from their place in the bounce buffer, if there is one.
    fn copy_bounce(&self) -> Result<(), Errno> {
        let Some(bounce) = &self.bounce else { return Ok(()) };
        let bytes =
            bounce.view().slice((self.request.offset - self.sectors.start) as usize, self.moved);
        copy_segments(&self.buffer, bytes, !self.is_write()).then_some(()).ok_or(Errno::FAULT)
    }

    /// Queues the requests of the present stage.
    fn submit(&mut self, ring: &mut Ring, channels: &mut Channels, key: usize) {
        let (fd, key, mut pending) = (self.fd, key as u32, 0);
        let mut push =
            |write: bool, address: u64, view: View<'_>, owner: Option<&Arc<ClientMemory>>| {
                let (offset, start, len) = (self.start + address, view.as_ptr(), view.len() as u32);
                if let Some(medium) = self.channel {
                    let memory = (view, owner.map(|owner| &owner.on_drives));
                    // SAFETY: the transfer keeps the view's memory until `pending` is back at zero.
                    pending += unsafe { channels.push(medium, write, offset, memory, key) };
                    return;
                }
                let registered = owner.and_then(|owner| Some(owner.registered.as_ref()?.index));
                let entry = match (write, registered) {
                    (false, None) => opcode::Read::new(fd, start, len).offset(offset).build(),
                    (true, None) => opcode::Write::new(fd, start, len).offset(offset).build(),
                    (false, Some(index)) => {
                        opcode::ReadFixed::new(fd, start, len, index as u16).offset(offset).build()
                    }
                    (true, Some(index)) => {
                        opcode::WriteFixed::new(fd, start, len, index as u16).offset(offset).build()
                    }
                };
                // SAFETY: the view is in this transfer's bounce buffer or pinned segments, which it keeps
                // until `pending` is back at zero. The medium's descriptor outlives the pollers.
                unsafe { ring.push(entry, Tag::Block { key, len }) };
                pending += 1;
            };
        match (self.stage, &self.bounce) {
            (Stage::Edges, Some(bounce)) => {
                let (first, last, align) =
                    (self.ranges[0], self.ranges[self.ranges.len() - 1], self.align);
                let edges = [
                    (0, first.address),
                    (self.len() - align, last.address.map(|at| at + (last.len - align) as u64)),
                ];
                for (offset, address) in edges.into_iter().take(self.len() / align) {
                    address
                        .into_iter()
                        .for_each(|at| push(false, at, bounce.view().slice(offset, align), None));
                }
            }
            (Stage::Edges | Stage::Data, bounce) => {
                let ours = bounce.iter().map(|bounce| (bounce.view(), None));
                let theirs = self
                    .buffer
                    .iter()
                    .map(|segment| (segment.view(), Some(&segment.region.memory)));
                let (mut buffers, mut buffer) = (ours.chain(theirs), (View::EMPTY, None));
                for range in &self.ranges {
                    let mut done = 0;
                    while done < range.len {
                        if buffer.0.is_empty() {
                            buffer = buffers.next().expect("the buffer is as long as the transfer");
                        }
                        let len = buffer.0.len().min(range.len - done);
                        let piece = buffer.0.slice(0, len);
                        match range.address {
                            Some(address) => {
                                push(self.is_write(), address + done as u64, piece, buffer.1)
                            }
                            None => piece.zero(),
                        }
                        buffer.0 = buffer.0.slice(len, buffer.0.len() - len);
                        done += len;
                    }
                }
            }
            (Stage::Flush, _) if self.channel.is_some_and(|medium| channels.flush(medium, key)) => {
                pending = 1
            }
            (Stage::Flush, _) => {
                // SAFETY: it names no memory, and the medium's descriptor outlives the pollers.
                unsafe {
                    ring.push(
                        opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
                        Tag::Block { key, len: 0 },
                    )
                };
                pending = 1;
            }
        }
        self.pending = pending;
    }

    /// Ends the present stage. Returns whether another follows.
    fn advance(&mut self) -> Result<bool, Errno> {
        let open = &self.window.file;
        if let Some(errno) = self.error {
            if self.request.op != Op::Read && errno != Errno::FAULT {
                open.state.note_failure(errno);
            }
            return Err(errno);
        }
        self.stage = match self.stage {
            Stage::Edges => self.copy_bounce().map(|()| Stage::Data)?,
            Stage::Data
                if self.buffer.iter().any(|segment| segment.region.memory.mapping.is_lost()) =>
            {
                return Err(Errno::FAULT);
            }
            Stage::Data if !self.is_write() => return self.copy_bounce().map(|()| false),
            Stage::Data if !self.request.fua => return Ok(false),
            Stage::Data => {
                self.table = None;
                Stage::Flush
            }
            Stage::Flush => return open.check_durable().map(|()| false),
        };
        Ok(true)
    }
}

/// A poller's ring, and its operations in flight.
pub struct BlockIo {
    pub ring: Ring,
    pub channels: Channels,
    transfers: Slab<Transfer>,
    /// How many of them are writes or flushes.
    pub writes: usize,
    bytes: usize,
    spare_bounces: Vec<SharedMemory>,
}

impl BlockIo {
    pub fn new(ring: Ring, channels: Channels) -> Self {
        Self {
            ring,
            channels,
            transfers: Slab::new(),
            writes: 0,
            bytes: 0,
            spare_bounces: Vec::new(),
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub fn flush<'g>(&mut self, admitted: &Admitted<'_>, medium: &Medium) -> Step<'g> {
        self.start(Transfer::new(admitted, medium))
    }

    pub fn start<'g>(&mut self, mut transfer: Transfer) -> Step<'g> {
        let partial_write = transfer.is_write() && transfer.is_partial();
        if self.transfers.len() >= MAX_OPERATIONS
            || self.bytes >= MAX_BYTES
            || (transfer.is_write()
                && !transfer.window.file.state.try_start_write(&transfer.sectors, partial_write))
        {
            return Step::Deferred;
        }
        self.bytes += transfer.len();
        self.writes += usize::from(transfer.request.op != Op::Read);
        let mut prepared = Ok(());
        if transfer.moved > 0 && transfer.needs_bounce() {
            let spare = self.spare_bounces.pop_if(|_| transfer.len() <= BOUNCE);
            transfer.bounce =
                spare.or_else(|| SharedMemory::private(transfer.len().max(BOUNCE)).ok());
            if transfer.bounce.is_none() {
                prepared = Err(Errno::NOMEM);
            } else if partial_write {
                transfer.stage = Stage::Edges;
            } else if transfer.is_write() {
                prepared = transfer.copy_bounce();
            }
        }
        let key = self.transfers.insert(transfer);
        if prepared.is_err() {
            return Step::Done(self.finish(key, prepared).1);
        }
        self.transfers[key].submit(&mut self.ring, &mut self.channels, key);
        self.settle(key).map_or(Step::Started, |(_, outcome)| Step::Done(outcome))
    }

    /// Takes the result of one request, which should have moved `len` bytes. Returns the command's
    /// outcome if that was its last.
    pub fn on_completion(
        &mut self,
        key: usize,
        len: u32,
        result: i32,
    ) -> Option<(Ticket, Outcome)> {
        let transfer = &mut self.transfers[key];
        transfer.pending -= 1;
        if result != len as i32 {
            // Whatever the medium says, to the file's user it is an I/O error.
            transfer.error = Some(if result == -libc::EFAULT { Errno::FAULT } else { Errno::IO });
        }
        self.settle(key)
    }

    /// Moves an operation through the stages that have nothing left in flight.
    fn settle(&mut self, key: usize) -> Option<(Ticket, Outcome)> {
        let transfer = &mut self.transfers[key];
        while transfer.pending == 0 {
            // A second flush could succeed where the first has lost data.
            let failed = transfer.error.is_some() && transfer.stage != Stage::Flush;
            if failed && transfer.channel.take_if(|at| self.channels.lacks_retries(*at)).is_some() {
                transfer.error = None;
                transfer.submit(&mut self.ring, &mut self.channels, key);
                continue;
            }
            match transfer.advance() {
                Ok(true) => transfer.submit(&mut self.ring, &mut self.channels, key),
                result => return Some(self.finish(key, result.map(drop))),
            }
        }
        None
    }

    fn finish(&mut self, key: usize, result: Result<(), Errno>) -> (Ticket, Outcome) {
        let transfer = self.transfers.remove(key);
        self.bytes -= transfer.len();
        self.writes -= usize::from(transfer.request.op != Op::Read);
        if transfer.is_write() {
            transfer.window.file.state.end_write(&transfer.sectors);
        }
        let reusable = |bounce: &SharedMemory| {
            bounce.view().len() == BOUNCE && self.spare_bounces.len() < SPARE_BOUNCES
        };
        let spare = transfer.bounce.filter(reusable);
        self.spare_bounces.extend(spare);
        (
            transfer.ticket,
            result.map_err(Failure::from).and_then(|()| transfer.request.moved(transfer.moved)),
        )
    }
}
