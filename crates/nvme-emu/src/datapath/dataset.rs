//! The ranges of a Dataset Management command (section 6.7).

use byway_media::copy_buffers;
use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::Status;
use rustix::io::Errno;

use crate::client::Namespaces;
use crate::dma::PinnedSegment;
use crate::failure::Failure;
use crate::file::{FileOp, KernelFile, Served};
use crate::request::{DATASET_RANGE_BYTES, Request};

/// Punches out the ranges in `buffer`, or none of them if any lies outside the disk.
pub fn deallocate(
    request: &Request,
    namespaces: &Namespaces,
    buffer: &[PinnedSegment],
    file: &dyn KernelFile,
) -> Result<Served, Failure> {
    let shape = namespaces.shape().ok_or(Status::INVALID_OPCODE)?;
    let copy = SharedMemory::private(256 * DATASET_RANGE_BYTES).map_err(|_| Errno::NOMEM)?;
    if !copy_buffers(buffer, copy.view(), false) {
        return Err(Failure::BAD_MEMORY);
    }
    let ranges = (0..request.len as usize)
        .step_by(DATASET_RANGE_BYTES)
        .map(|at| (copy.view().read::<u64>(at + 8), u64::from(copy.view().read::<u32>(at + 4))));
    let ranges = ranges.filter(|(_, blocks)| *blocks > 0);
    if ranges.clone().any(|(lba, blocks)| lba.saturating_add(blocks) > shape.blocks()) {
        return Err(Status::LBA_OUT_OF_RANGE.into());
    }
    for (lba, blocks) in ranges {
        let (offset, len) = (lba << shape.block_shift(), blocks << shape.block_shift());
        file.execute(FileOp::Allocate { mode: Request::PUNCH_MODE, offset, len })?;
    }
    Ok(Served::Done(request.len as usize))
}
