//! The memory medium: the poller copies between the mapped image and the client's buffers.

use byway_iommu_model::{BlockRange, Table};
use byway_nvme::memory::{Stream, View};
use byway_nvme::vendor::MAX_TRANSFER;
use rustix::io::Errno;

use super::{Authorized, Progress};
use crate::data::DataPointer;
use crate::failure::{Failure, Outcome};
use crate::request::{Op, Request};
use crate::sys::RecoverableMapping;

/// How much of each block to ask for ahead. The hardware's own prefetcher follows on from there.
const PREFETCH: usize = 512;

/// A whole command that is one copy.
pub struct Copy<'g> {
    blocks: View<'g>,
    buffer: View<'g>,
    client_memory: &'g RecoverableMapping,
    is_write: bool,
    result: u32,
}

impl<'g> Copy<'g> {
    /// The copy for a read or a write, if its blocks and its buffer are each in one piece.
    #[inline(always)]
    pub fn plan(
        request: &Request,
        table: &Table,
        medium: View<'g>,
        data: DataPointer<'g>,
    ) -> Option<Self> {
        let (is_write, len) = (request.op == Op::Write, data.left());
        let address = table
            .contiguous(request.offset..request.offset + request.len, is_write)
            .filter(|_| len > 0)?;
        let (blocks, buffer) = (medium.get(address as usize, len)?, data.contiguous()?);
        let (client_memory, result) =
            (&buffer.region.memory.mapping, request.moved(len).ok()? as u32);
        Some(Self { blocks, buffer: buffer.view, client_memory, is_write, result })
    }

    /// Starts the cache misses of a copy that will, or will not, be `streamed`.
    #[inline(always)]
    pub fn prefetch(&self, streamed: bool) {
        if self.is_write {
            self.buffer.prefetch(PREFETCH);
            self.blocks.prefetch_for_write(if streamed { 0 } else { PREFETCH });
        } else {
            self.blocks.prefetch(PREFETCH);
            // A longer copy claims whole lines without fetching them.
            self.buffer.prefetch_for_write(if self.buffer.len() <= PREFETCH {
                PREFETCH
            } else {
                0
            });
        }
    }

    #[inline(always)]
    pub fn move_bytes(&self, stream: Option<&mut Stream>) {
        match (self.is_write, stream) {
            (false, _) => self.buffer.copy_from_view(self.blocks),
            (true, None) => self.blocks.copy_from_view(self.buffer),
            (true, Some(stream)) => stream.copy(self.buffer, [self.blocks]),
        }
    }

    /// Makes this write and its twin. Both get the same bytes, even if the buffer is changing.
    #[inline]
    pub fn write_with(&self, twin: &Self, stream: &mut Stream) {
        stream.copy(self.buffer, [self.blocks, twin.blocks]);
    }

    /// How it went, once the bytes have moved.
    #[inline(always)]
    pub fn outcome(&self) -> Outcome {
        if self.client_memory.is_lost() { Err(Failure::BAD_MEMORY) } else { Ok(self.result.into()) }
    }

    #[inline]
    pub fn run(&self) -> Outcome {
        self.move_bytes(None);
        self.outcome()
    }
}

/// An address past the medium's end means that the file system has outgrown the mapping.
#[inline]
fn blocks(medium: View<'_>, address: u64, len: usize) -> Result<View<'_>, Failure> {
    medium.get(address as usize, len).ok_or(Errno::IO.into())
}

/// Serves a read or a write, or returns `None` if it must be relayed.
#[inline]
pub fn transfer<'g>(
    authorized: &Authorized<'g>,
    medium: View<'g>,
    data: DataPointer<'g>,
) -> Result<Option<Progress<'g>>, Failure> {
    // The misses at the starts of a fragmented range's pieces then overlap.
    let prefetch = |range: BlockRange| {
        let blocks = range.address.and_then(|address| medium.get(address as usize, range.len));
        if let Some(blocks) = blocks {
            blocks.prefetch(PREFETCH);
        }
    };
    let Some(moved) = authorized.translate(prefetch) else { return Ok(None) };
    let (request, state) = (&authorized.request, &authorized.window.file.state);
    if (request.op == Op::Read || state.cache.get().is_none())
        && let Some(copy) = Copy::plan(request, &authorized.table, medium, data.clone())
    {
        copy.prefetch(false);
        return Ok(Some(Progress::Copy(copy)));
    }
    keep_cache_current(authorized, medium, || scatter(authorized, medium, data))?;
    Ok(Some(Progress::Done(request.moved(moved))))
}

/// Makes a transfer. If that writes blocks of the read cache, it then has them read again: from the
/// medium, since the client can still change its buffer.
fn keep_cache_current<T>(
    Authorized { request, window, table, .. }: &Authorized<'_>,
    medium: View<'_>,
    transfer: impl FnOnce() -> T,
) -> T {
    let Some(cache) = window.file.state.cache.get().filter(|_| request.op != Op::Read) else {
        return transfer();
    };
    let bytes = request.offset..request.offset + request.len;
    let was_cached = cache.start_write(&bytes);
    let result = transfer();
    cache.end_write(&bytes);
    if was_cached {
        cache.fill(&cache.whole_blocks(&bytes), |at, to| {
            matches!(read_blocks(table, medium, at, to), Ok(Some(_)))
        });
    }
    result
}

/// Memory that [`read_blocks`] can fill.
pub trait Destination {
    fn size(&self) -> usize;

    /// Stores `blocks`, or else zeros, in the `len` bytes from `at`.
    fn store(&mut self, at: usize, len: usize, blocks: Option<View<'_>>);
}

impl Destination for View<'_> {
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn store(&mut self, at: usize, len: usize, blocks: Option<View<'_>>) {
        let to = self.slice(at, len);
        blocks.map_or_else(|| to.zero(), |blocks| to.copy_from_view(blocks));
    }
}

impl Destination for &mut [u8] {
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn store(&mut self, at: usize, len: usize, blocks: Option<View<'_>>) {
        match blocks {
            Some(blocks) => blocks.copy_to(&mut self[at..at + len]),
            None => self[at..at + len].fill(0),
        }
    }
}

/// Fills `to` with the file's bytes from `offset`, as far as it has any. Returns how many, or `None`
/// if the read must be relayed.
#[inline]
pub fn read_blocks(
    table: &Table,
    medium: View<'_>,
    offset: u64,
    mut to: impl Destination,
) -> Result<Option<usize>, Errno> {
    let (mut done, mut is_inside) = (0, true);
    let len = table.translate(offset..offset + to.size() as u64, false, |range| {
        match range.address.map(|address| medium.get(address as usize, range.len)) {
            Some(None) => is_inside = false,
            blocks => to.store(done, range.len, blocks.flatten()),
        }
        done += range.len;
    });
    is_inside.then_some(len).ok_or(Errno::IO)
}

/// Copies a transfer that is in several pieces on either side.
fn scatter<'g>(
    authorized: &Authorized<'g>,
    medium: View<'g>,
    mut data: DataPointer<'g>,
) -> Result<(), Failure> {
    // A bad pointer fails the command before any byte has moved.
    data.clone().visit(data.left(), |_, _| {})?;
    let reading = authorized.request.op == Op::Read;
    each_range(authorized, |range| {
        let blocks = range.address.map(|address| blocks(medium, address, range.len)).transpose()?;
        data.visit(range.len, |done, buffer| {
            match blocks.map(|blocks| blocks.slice(done, buffer.view.len())) {
                Some(blocks) if reading => buffer.view.copy_from_view(blocks),
                Some(blocks) => blocks.copy_from_view(buffer.view),
                None => buffer.view.zero(),
            }
        })
    })
}

/// Serves a Write Zeroes, or returns `None` if it must be relayed.
pub fn write_zeroes<'g>(
    authorized: &Authorized<'g>,
    medium: View<'g>,
) -> Result<Option<Progress<'g>>, Failure> {
    if authorized.request.len > MAX_TRANSFER as u64 || authorized.translate(|_| {}).is_none() {
        return Ok(None);
    }
    let zero = |range: BlockRange| {
        range.address.map_or(Ok(()), |address| blocks(medium, address, range.len).map(View::zero))
    };
    keep_cache_current(authorized, medium, || each_range(authorized, zero))?;
    Ok(Some(Progress::Done(Ok(0))))
}

/// Visits the ranges of a request that has already been translated once, until one fails.
fn each_range(
    authorized: &Authorized<'_>,
    mut visit: impl FnMut(BlockRange) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (request, mut result) = (&authorized.request, Ok(()));
    authorized.table.translate(
        request.offset..request.offset + request.len,
        request.op != Op::Read,
        |range| {
            result = result.and_then(|()| visit(range));
        },
    );
    result
}
