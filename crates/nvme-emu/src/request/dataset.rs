//! The ranges of a Dataset Management command (section 6.7).

use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::Status;
use rustix::io::Errno;

use super::Request;
use crate::dma::{PinnedSegment, copy_segments};
use crate::failure::Failure;
use crate::{FileOp, KernelFile, Namespaces, Served};

/// The bytes that describe one range.
pub const RANGE: usize = 16;

impl Request {
    /// Punches out the ranges in `buffer`, or none of them if any lies outside the disk.
    pub fn deallocate(
        &self,
        namespaces: &Namespaces,
        buffer: &[PinnedSegment],
        file: &dyn KernelFile,
    ) -> Result<Served, Failure> {
        let shape = namespaces.shape().ok_or(Status::INVALID_OPCODE)?;
        let copy = SharedMemory::private(256 * RANGE).map_err(|_| Errno::NOMEM)?;
        if !copy_segments(buffer, copy.view(), false) {
            return Err(Failure::BAD_MEMORY);
        }
        let ranges = (0..self.len as usize).step_by(RANGE).map(|at| {
            (copy.view().read::<u64>(at + 8), u64::from(copy.view().read::<u32>(at + 4)))
        });
        let ranges = ranges.filter(|(_, blocks)| *blocks > 0);
        if ranges.clone().any(|(lba, blocks)| lba.saturating_add(blocks) > shape.blocks()) {
            return Err(Status::LBA_OUT_OF_RANGE.into());
        }
        for (lba, blocks) in ranges {
            let (offset, len) = (lba << shape.block_shift(), blocks << shape.block_shift());
            file.execute(FileOp::Allocate { mode: Self::PUNCH_MODE, offset, len })?;
        }
        Ok(Served::Done(self.len as usize))
    }
}
