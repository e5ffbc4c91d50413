//! The memory medium: the poller copies between the mapped image and the client's buffers.

use byway_iommu_model::BlockRange;
use byway_nvme::memory::View;
use byway_nvme::vendor::MAX_TRANSFER;
use rustix::io::Errno;

use super::engine::{Admitted, Step};
use crate::data::Data;
use crate::failure::{Failure, Outcome};
use crate::request::Op;
use crate::sigbus::Guarded;

/// How much of each block to ask for ahead. The hardware's own prefetcher follows on from there.
const PREFETCH: usize = 1024;

/// A whole command that is one copy.
pub struct Copy<'g> {
    from: View<'g>,
    to: View<'g>,
    client_memory: &'g Guarded,
    outcome: Outcome,
}

impl Copy<'_> {
    #[inline]
    pub fn run(&self) -> Outcome {
        self.to.copy_from_view(self.from);
        if self.client_memory.is_lost() { Err(Failure::BAD_MEMORY) } else { self.outcome }
    }
}

/// An address past the medium's end means that the file system has outgrown the mapping.
#[inline]
fn blocks(medium: View<'_>, address: u64, len: usize) -> Result<View<'_>, Failure> {
    medium.get(address as usize, len).ok_or(Errno::IO.into())
}

/// Serves a read or a write, or returns `None` if the kernel must.
#[inline]
pub fn transfer<'g>(
    admitted: &Admitted<'g>,
    medium: View<'g>,
    data: Data<'g>,
) -> Result<Option<Step<'g>>, Failure> {
    let mut last = BlockRange { address: None, len: 0 };
    let Some(moved) = admitted.translate(|range| last = range) else { return Ok(None) };
    let outcome = admitted.request.moved(moved);
    if let (Some(address), true) = (last.address, last.len == moved) {
        let (blocks, buffer) = (blocks(medium, address, moved)?, data.clone().take(moved)?);
        if buffer.view.len() == moved {
            let (from, to) = if admitted.request.op == Op::Read {
                (blocks, buffer.view)
            } else {
                (buffer.view, blocks)
            };
            from.prefetch(PREFETCH);
            to.prefetch_for_write(PREFETCH);
            return Ok(Some(Step::Copy(Copy {
                from,
                to,
                client_memory: &buffer.region.memory.mapping,
                outcome,
            })));
        }
    }
    scatter(admitted, medium, data)?;
    Ok(Some(Step::Done(outcome)))
}

/// Copies a transfer that is in several pieces on either side.
fn scatter<'g>(
    admitted: &Admitted<'g>,
    medium: View<'g>,
    mut data: Data<'g>,
) -> Result<(), Failure> {
    // A bad pointer fails the command before any byte has moved.
    data.clone().visit(data.left(), |_, _| {})?;
    let reading = admitted.request.op == Op::Read;
    each_range(admitted, |range| {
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

/// Serves a Write Zeroes, or returns `None` if the kernel must.
pub fn write_zeroes<'g>(
    admitted: &Admitted<'g>,
    medium: View<'g>,
) -> Result<Option<Step<'g>>, Failure> {
    if admitted.request.len > MAX_TRANSFER as u64 || admitted.translate(|_| {}).is_none() {
        return Ok(None);
    }
    each_range(admitted, |range| {
        range.address.map_or(Ok(()), |address| blocks(medium, address, range.len).map(View::zero))
    })?;
    Ok(Some(Step::Done(Ok(0))))
}

/// Visits the ranges of a request that has already been translated once, until one fails.
fn each_range(
    admitted: &Admitted<'_>,
    mut visit: impl FnMut(BlockRange) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (request, mut result) = (&admitted.request, Ok(()));
    admitted.table.translate(
        request.offset..request.offset + request.len,
        request.op != Op::Read,
        |range| {
            result = result.and_then(|()| visit(range));
        },
    );
    result
}
