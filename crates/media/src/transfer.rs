//! Reads, writes and flushes of any extents of a block medium.
//!
//! Whole sectors move straight to and from the caller's buffers. Anything else goes through a
//! bounce buffer, and a write of part of a sector reads that sector first.

use std::io;
use std::ops::Range;
use std::time::Duration;

use byway_nvme::memory::{SharedMemory, Span};
use rustix::io::Errno;
use slab::Slab;

use crate::backend::{Backend, Backends};
use crate::uring::{InFlight, Io};
use crate::{Buffer, DmaMappings, Ring, copy_buffers};

/// Limits on what is in flight, which bound both memory and the time that draining takes. Each medium
/// has its own, so that one that has stalled holds up no other.
const MAX_TRANSFERS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;
/// Bounce buffers of this size are kept for reuse.
const BOUNCE_BYTES: usize = 16 << 10;
const SPARE_BOUNCES: usize = 64;

/// What a transfer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Fills the buffers from the extents.
    Read,
    /// Stores the buffers in the extents, none of which may be a hole.
    Write,
    /// Makes the writes that have ended durable.
    Flush,
}

/// A range of a medium's bytes, or a hole, which reads as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Where it starts, unless it is a hole.
    pub address: Option<u64>,
    /// Its length in bytes.
    pub len: usize,
}

/// A transfer, as the caller asks for it.
#[derive(Debug)]
pub struct Request<B> {
    /// The index that the medium's backend was [set](Transfers::set_backend) at.
    pub medium: usize,
    /// What to do.
    pub op: Op,
    /// Only the first may start, and only the last may end, inside a unit of the medium's
    /// [alignment](crate::Medium::alignment). A flush has none.
    pub extents: Vec<Extent>,
    /// At least as many bytes as the extents have.
    pub buffers: Vec<B>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Reading the first and last sectors, which a write covers in part.
    ReadEdges,
    /// The operation that was asked for.
    Main,
}

struct Transfer<B> {
    key: usize,
    /// With its extents widened to whole sectors.
    request: Request<B>,
    align: usize,
    /// The length of those sectors, and where in them the caller's bytes lie.
    len: usize,
    wanted: Range<usize>,
    bounce: Option<Span>,
    stage: Stage,
    /// How many I/Os of this stage are in flight.
    pending: u32,
    outcome: Result<(), Errno>,
}

impl<B: Buffer> Transfer<B> {
    fn new(key: usize, mut request: Request<B>, align: usize) -> Self {
        let wanted: usize = request.extents.iter().map(|extent| extent.len).sum();
        let mut head = 0;
        if let Some(Extent { address, len }) = request.extents.first_mut() {
            head = address.map_or(len.next_multiple_of(align) - *len, |at| at as usize % align);
            (*address, *len) = (address.map(|at| at - head as u64), *len + head);
        }
        let (wanted, len) = (head..head + wanted, (head + wanted).next_multiple_of(align));
        if let Some(last) = request.extents.last_mut() {
            last.len += len - wanted.end;
        }
        let (stage, outcome) = (Stage::Main, Ok(()));
        Self { key, request, align, len, wanted, bounce: None, stage, pending: 0, outcome }
    }

    fn is_partial(&self) -> bool {
        self.wanted.len() != self.len
    }

    fn needs_bounce(&self) -> bool {
        let is_aligned = |buffer: &B| {
            (buffer.bytes().as_ptr().addr() | buffer.range().len()).is_multiple_of(self.align)
        };
        self.len > 0 && (self.is_partial() || !self.request.buffers.iter().all(is_aligned))
    }

    /// Copies the caller's bytes to or from their place in the bounce buffer, if there is one.
    fn copy_bounce(&self) -> Result<(), Errno> {
        let Some(bounce) = &self.bounce else { return Ok(()) };
        let bytes = bounce.view().slice(self.wanted.start, self.wanted.len());
        let copied = copy_buffers(&self.request.buffers, bytes, self.request.op == Op::Read);
        copied.then_some(()).ok_or(Errno::FAULT)
    }

    /// Submits the I/Os of the present stage. `index` is this transfer's in [`Transfers`].
    fn submit(&mut self, index: usize, ios: &mut InFlight, ring: &mut Ring, to: &mut Backends) {
        let Request { medium, op, ref extents, ref buffers } = self.request;
        let (transfer, mut pending) = (index, 0);
        let flush =
            || Io { transfer, medium, op, offset: 0, memory: None, fixed_buffer: None, iova: None };
        if op == Op::Flush {
            self.pending = 1;
            return ios.submit(flush(), ring, to);
        }
        let mut push =
            |op, address, mapping: &Span, part: Range<usize>, dma: Option<&DmaMappings>| {
                let backend = to.get(medium);
                let base = dma.and_then(|dma| backend.iova(dma));
                let (offset, step) =
                    (backend.start + address, backend.max_io_bytes(base.is_some()));
                for at in part.clone().step_by(step) {
                    let io = Io {
                        op,
                        offset: offset + (at - part.start) as u64,
                        memory: Some(mapping.slice(at, step.min(part.end - at))),
                        fixed_buffer: dma.and_then(DmaMappings::fixed_buffer),
                        iova: base.map(|base| base + at as u64),
                        ..flush()
                    };
                    ios.submit(io, ring, to);
                    pending += 1;
                }
            };
        if let (Stage::ReadEdges, Some(bounce)) = (self.stage, &self.bounce) {
            let (first, last, align) = (extents[0], extents[extents.len() - 1], self.align);
            let edges = [
                (0, first.address),
                (self.len - align, last.address.map(|at| at + (last.len - align) as u64)),
            ];
            for (at, address) in edges.into_iter().take(self.len / align) {
                if let Some(address) = address {
                    push(Op::Read, address, bounce, at..at + align, None);
                }
            }
        } else {
            // A bounce buffer covers every extent, so the caller's buffers are then never reached.
            let bounce = self.bounce.iter().map(|bounce| (bounce, 0..self.len, None));
            let theirs =
                buffers.iter().map(|it| (it.mapping(), it.range(), Some(it.dma_mappings())));
            let mut sources = bounce.chain(theirs);
            let mut source = sources.next();
            for extent in extents {
                let mut done = 0;
                while done < extent.len {
                    let (mapping, left, dma) = source.as_mut().expect("the buffers are too short");
                    let len = left.len().min(extent.len - done);
                    match extent.address {
                        Some(at) => {
                            push(op, at + done as u64, mapping, left.start..left.start + len, *dma)
                        }
                        None => mapping.view().slice(left.start, len).zero(),
                    }
                    (left.start, done) = (left.start + len, done + len);
                    if left.start == left.end {
                        source = sources.next();
                    }
                }
            }
        }
        self.pending = pending;
    }

    /// Ends the present stage. Returns whether another follows.
    fn advance(&mut self) -> Result<bool, Errno> {
        self.outcome?;
        if self.stage == Stage::ReadEdges {
            self.stage = Stage::Main;
            return self.copy_bounce().map(|()| true);
        }
        if self.request.buffers.iter().any(Buffer::is_lost) {
            return Err(Errno::FAULT);
        }
        if self.request.op == Op::Read {
            self.copy_bounce()?;
        }
        Ok(false)
    }
}

/// A poller's transfers in flight, and the io_uring and NVMe queues that carry them.
///
/// A transfer fails with EIO if the medium did, with EFAULT if a buffer was lost, and with ENOMEM if
/// it needed a bounce buffer and got none.
pub struct Transfers<B> {
    /// The caller submits and reaps it, and may watch eventfds through it.
    pub ring: Ring,
    backends: Backends,
    transfers: Slab<Transfer<B>>,
    ios: InFlight,
    /// For each medium, how many transfers it has in flight, and their bytes.
    loads: Vec<(usize, usize)>,
    spare_bounces: Vec<Span>,
}

impl<B: Buffer> Transfers<B> {
    /// Makes a ring. It has no medium yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: Ring::new()?,
            backends: Backends::default(),
            transfers: Slab::new(),
            ios: InFlight::default(),
            loads: Vec::new(),
            spare_bounces: Vec::new(),
        })
    }

    /// Adds or removes a medium that has no transfer in flight. Returns the backend that it had.
    pub fn set_backend(&mut self, medium: usize, backend: Option<Backend>) -> Option<Backend> {
        self.loads.resize(self.loads.len().max(medium + 1), (0, 0));
        self.backends.replace(medium, backend)
    }

    /// Whether some NVMe queue has commands in flight, and so needs [`poll_nvme`](Self::poll_nvme).
    #[inline]
    pub fn has_nvme_commands(&self) -> bool {
        self.backends.is_busy()
    }

    /// Submits the NVMe queues' commands, and collects completions for [`pop_nvme`](Self::pop_nvme).
    pub fn poll_nvme(&mut self) {
        self.backends.poll();
    }

    /// The arguments of [`on_completion`](Self::on_completion) for a completed NVMe command.
    pub fn pop_nvme(&mut self) -> Option<(u32, i32)> {
        self.backends.pop().map(|(io, succeeded)| (io, if succeeded { 0 } else { -libc::EIO }))
    }

    /// Whether some command is on a queue that raises no interrupt, and so cannot end a
    /// [`wait`](Self::wait).
    pub fn needs_polling(&self) -> bool {
        self.backends.wakers().any(|waker| waker.is_none())
    }

    /// Sleeps until the ring or a queue with interrupts has a completion, or for `timeout`. It may
    /// return early.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        self.backends.wakers().flatten().for_each(|other| self.ring.wake_on(other));
        self.ring.wait(timeout);
    }

    /// Whether new work for `medium` should wait for one of its transfers to end.
    pub fn is_full(&self, medium: usize) -> bool {
        let (transfers, bytes) = self.loads[medium];
        transfers >= MAX_TRANSFERS || bytes >= MAX_BYTES
    }

    /// Starts a transfer. Returns its outcome if it has ended already; otherwise
    /// [`on_completion`](Self::on_completion) will, beside `key`.
    pub fn start(&mut self, key: usize, request: Request<B>) -> Option<Result<(), Errno>> {
        let align = self.backends.get(request.medium).alignment(request.op);
        let mut transfer = Transfer::new(key, request, align);
        if transfer.needs_bounce() {
            transfer.outcome = self.give_bounce(&mut transfer);
        }
        let load = &mut self.loads[transfer.request.medium];
        *load = (load.0 + 1, load.1 + transfer.len);
        let index = self.transfers.insert(transfer);
        let transfer = &mut self.transfers[index];
        if transfer.outcome.is_ok() {
            transfer.submit(index, &mut self.ios, &mut self.ring, &mut self.backends);
        }
        self.run(index).map(|(_, outcome)| outcome)
    }

    /// Takes the result of the I/O that an [`Event::Io`](crate::Event::Io) or [`pop_nvme`](Self::pop_nvme)
    /// names. If that ends a transfer, returns its key and outcome.
    pub fn on_completion(&mut self, io: u32, result: i32) -> Option<(usize, Result<(), Errno>)> {
        let (index, outcome) =
            self.ios.on_completion(io, result, &mut self.ring, &self.backends)?;
        let transfer = &mut self.transfers[index];
        transfer.pending -= 1;
        // EIO is never replaced, since it may mean that a write was lost.
        if outcome.is_err() && transfer.outcome != Err(Errno::IO) {
            transfer.outcome = outcome;
        }
        self.run(index)
    }

    fn give_bounce(&mut self, transfer: &mut Transfer<B>) -> Result<(), Errno> {
        let spare = self.spare_bounces.pop_if(|_| transfer.len <= BOUNCE_BYTES);
        let new = || SharedMemory::private(transfer.len.max(BOUNCE_BYTES)).ok().map(Span::from);
        transfer.bounce = Some(spare.or_else(new).ok_or(Errno::NOMEM)?);
        match transfer.request.op {
            Op::Write if transfer.is_partial() => transfer.stage = Stage::ReadEdges,
            Op::Write => transfer.copy_bounce()?,
            Op::Read | Op::Flush => {}
        }
        Ok(())
    }

    /// Moves a transfer through the stages that have no I/O in flight.
    fn run(&mut self, index: usize) -> Option<(usize, Result<(), Errno>)> {
        let transfer = &mut self.transfers[index];
        while transfer.pending == 0 {
            match transfer.advance() {
                Ok(true) => {
                    transfer.submit(index, &mut self.ios, &mut self.ring, &mut self.backends)
                }
                outcome => return Some((self.remove(index), outcome.map(drop))),
            }
        }
        None
    }

    fn remove(&mut self, index: usize) -> usize {
        let transfer = self.transfers.remove(index);
        let load = &mut self.loads[transfer.request.medium];
        *load = (load.0 - 1, load.1 - transfer.len);
        if let Some(bounce) = transfer.bounce
            && bounce.view().len() == BOUNCE_BYTES
            && self.spare_bounces.len() < SPARE_BOUNCES
        {
            self.spare_bounces.push(bounce);
        }
        transfer.key
    }
}

#[cfg(test)]
mod tests;
