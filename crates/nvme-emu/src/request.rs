//! Turns an I/O command into a checked request.

use byway_iommu_model::{Access, DeviceId};
use byway_nvme::spec::{Command, SECTOR_SHIFT, Status, nvm};
use byway_nvme::vendor::{self, MAX_TRANSFER, WindowId};
use rustix::fs::FallocateFlags;

use crate::Namespaces;
use crate::failure::{Failure, Outcome};

/// What a command asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Write,
    WriteZeroes,
    Append,
    Sync { all: bool },
    Resize,
    Allocate { mode: u32 },
    PreallocateWritten,
    Stamp { recheck: bool },
}

/// A command whose own fields are valid. Whether the client may do it is the IOMMU's to say.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub op: Op,
    pub device: DeviceId,
    pub window: WindowId,
    /// With `len`, at most `i64::MAX`.
    pub offset: u64,
    /// At most [`MAX_TRANSFER`] if the request moves data.
    pub len: u64,
    /// Whether it is a standard command, which moves all of its blocks or fails.
    pub whole: bool,
    /// Whether a write must be durable before it completes.
    pub fua: bool,
}

impl Request {
    #[inline]
    pub fn decode(command: &Command, namespaces: &Namespaces) -> Result<Self, Failure> {
        let request = if command.opcode < 0x80 {
            Self::standard(command, namespaces)
        } else {
            Self::vendor(command, namespaces)
        }?;
        let too_far =
            request.offset.checked_add(request.len).is_none_or(|end| end > i64::MAX as u64);
        if too_far || (request.buffer_access().is_some() && request.len > MAX_TRANSFER as u64) {
            return Err(Status::INVALID_FIELD.into());
        }
        Ok(request)
    }

    #[inline]
    fn vendor(command: &Command, namespaces: &Namespaces) -> Result<Self, Status> {
        let op = match command.opcode {
            _ if !matches!(namespaces, Namespaces::Files) => return Err(Status::INVALID_OPCODE),
            vendor::READ_BYTES => Op::Read,
            vendor::WRITE_BYTES => Op::Write,
            vendor::APPEND => Op::Append,
            vendor::SYNC => Op::Sync { all: command.cdw14 == vendor::SYNC_ALL },
            vendor::RESIZE => Op::Resize,
            vendor::ALLOCATE => Op::Allocate { mode: command.cdw14 },
            vendor::PREALLOCATE_WRITTEN => Op::PreallocateWritten,
            vendor::STAMP => Op::Stamp { recheck: command.cdw14 == vendor::STAMP_RECHECK },
            _ => return Err(Status::INVALID_OPCODE),
        };
        let (device, window) = (DeviceId(command.nsid), WindowId(command.cdw2));
        Ok(Self {
            op,
            device,
            window,
            offset: command.start(),
            len: vendor::length(command),
            whole: false,
            fua: false,
        })
    }

    /// Among files, Flush names its file as the others do, by a VBA in dwords 10 and 11.
    #[inline]
    fn standard(command: &Command, namespaces: &Namespaces) -> Result<Self, Status> {
        let (op, blocks) = match command.opcode {
            nvm::READ => (Op::Read, command.block_count()),
            nvm::WRITE => (Op::Write, command.block_count()),
            nvm::WRITE_ZEROES => (Op::WriteZeroes, command.block_count()),
            nvm::FLUSH => (Op::Sync { all: false }, 0),
            _ => return Err(Status::INVALID_OPCODE),
        };
        let (nsid, (window, offset)) = match *namespaces {
            Namespaces::Files => (command.nsid, WindowId::split(command.start())),
            Namespaces::Disk { handle, blocks: size } => {
                let lba = if blocks == 0 { 0 } else { command.start() };
                if command.nsid != 1 && !(blocks == 0 && command.nsid == u32::MAX) {
                    return Err(Status::INVALID_NAMESPACE);
                } else if lba.checked_add(blocks).is_none_or(|end| end > size) {
                    return Err(Status::LBA_OUT_OF_RANGE);
                }
                (handle.nsid, (handle.window, lba << SECTOR_SHIFT))
            }
        };
        let fua = matches!(op, Op::Write | Op::WriteZeroes) && command.cdw12 & nvm::FUA != 0;
        Ok(Self {
            op,
            device: DeviceId(nsid),
            window,
            offset,
            len: blocks << SECTOR_SHIFT,
            whole: true,
            fua,
        })
    }

    /// The right that it needs to the file.
    #[inline]
    pub fn file_access(&self) -> Access {
        match self.op {
            Op::Read => Access::READ,
            Op::Write | Op::WriteZeroes => Access::WRITE,
            // The kernel allows all of these through a descriptor opened to append.
            Op::Append | Op::Resize | Op::Allocate { .. } | Op::PreallocateWritten => {
                Access::APPEND
            }
            Op::Sync { .. } | Op::Stamp { .. } => Access::NONE,
        }
    }

    /// The right that it needs to the client's buffer, if it has one.
    #[inline]
    pub fn buffer_access(&self) -> Option<Access> {
        match self.op {
            Op::Read => Some(Access::WRITE),
            Op::Write | Op::Append => Some(Access::READ),
            _ => None,
        }
    }

    /// The `fallocate` mode that stands in for Write Zeroes.
    pub const ZERO_MODE: u32 = FallocateFlags::ZERO_RANGE.bits();

    /// The outcome of a transfer that moved `bytes`.
    #[inline]
    pub fn moved(&self, bytes: usize) -> Outcome {
        match self.whole {
            false => Ok(bytes as u64),
            true if bytes as u64 == self.len || self.buffer_access().is_none() => Ok(0),
            true if self.op == Op::Read => Err(Status::LBA_OUT_OF_RANGE.into()),
            true => Err(rustix::io::Errno::NOSPC.into()),
        }
    }
}
