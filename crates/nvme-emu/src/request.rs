//! Turns an I/O command into a checked request.

use std::sync::atomic::Ordering::Relaxed;

use byway_iommu_model::{Access, DeviceId};
use byway_nvme::disk::Shape;
use byway_nvme::spec::{Command, SECTOR_SHIFT, Status, nvm};
use byway_nvme::vendor::{self, Handle, MAX_TRANSFER, WindowId};
use rustix::fs::FallocateFlags;

use crate::client::{Client, Namespaces};
use crate::failure::{Failure, Outcome};
use crate::meter::Kind;

/// The size of one range in a Dataset Management command.
pub const DATASET_RANGE_BYTES: usize = 16;

/// What a command asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Write,
    WriteZeroes,
    Append,
    Sync {
        all: bool,
    },
    Resize,
    Allocate {
        mode: u32,
    },
    PreallocateWritten,
    Stamp {
        recheck: bool,
    },
    /// Dataset Management. The request's bytes are its list of ranges, which may be empty.
    Deallocate,
}

impl Op {
    /// How a meter counts it.
    #[inline]
    pub fn kind(self) -> Kind {
        match self {
            Self::Read => Kind::Read,
            Self::Write | Self::Append => Kind::Write,
            _ => Kind::Other,
        }
    }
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
    /// How many bytes it copies or zeroes.
    #[inline]
    pub fn bytes(&self) -> usize {
        let has_bytes = self.buffer_access().is_some() || self.op == Op::WriteZeroes;
        if has_bytes { self.len as usize } else { 0 }
    }

    #[inline(always)]
    pub fn decode(command: &Command, client: &Client) -> Result<Self, Failure> {
        let request = match &client.namespaces {
            Namespaces::Disk { handle, shape } => {
                return Ok(Self::on_disk(command, *handle, shape, client)?);
            }
            Namespaces::Files if command.opcode < 0x80 => Self::standard(command),
            Namespaces::Files => Self::vendor(command),
        }?;
        let too_far =
            request.offset.checked_add(request.len).is_none_or(|end| end > i64::MAX as u64);
        if too_far || (request.buffer_access().is_some() && request.len > MAX_TRANSFER as u64) {
            return Err(Status::INVALID_FIELD.into());
        }
        Ok(request)
    }

    #[inline(always)]
    fn vendor(command: &Command) -> Result<Self, Status> {
        let op = match command.opcode {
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
    #[inline(always)]
    fn standard(command: &Command) -> Result<Self, Status> {
        let (op, blocks) = match command.opcode {
            _ if command.flags & !Command::SGL != 0 => return Err(Status::INVALID_FIELD),
            nvm::READ => (Op::Read, command.block_count()),
            nvm::WRITE => (Op::Write, command.block_count()),
            nvm::WRITE_ZEROES => (Op::WriteZeroes, command.block_count()),
            nvm::FLUSH => (Op::Sync { all: false }, 0),
            _ => return Err(Status::INVALID_OPCODE),
        };
        let (window, offset) = WindowId::split(command.start());
        let fua = matches!(op, Op::Write | Op::WriteZeroes) && command.cdw12 & nvm::FUA != 0;
        Ok(Self {
            op,
            device: DeviceId(command.nsid),
            window,
            offset,
            len: blocks << SECTOR_SHIFT,
            whole: true,
            fua,
        })
    }

    /// A disk has the standard commands only, and they reach nothing but its own file.
    #[inline]
    fn on_disk(
        command: &Command,
        handle: Handle,
        shape: &Shape,
        client: &Client,
    ) -> Result<Self, Status> {
        let mut request = if command.opcode == nvm::DATASET_MANAGEMENT && shape.deallocates {
            // Its other attributes are hints about use, which change nothing.
            let ranges = (command.cdw10 as u8 as usize + 1)
                * usize::from(command.cdw11 & nvm::DEALLOCATE != 0);
            let flush = Self::standard(&Command { opcode: nvm::FLUSH, ..*command })?;
            Self { op: Op::Deallocate, len: (ranges * DATASET_RANGE_BYTES) as u64, ..flush }
        } else {
            Self::standard(command)?
        };
        (request.device, request.window, request.offset) =
            (DeviceId(handle.nsid), handle.window, 0);
        let is_flush = command.opcode == nvm::FLUSH;
        if command.nsid != 1 && !(is_flush && command.nsid == u32::MAX) {
            return Err(Status::INVALID_NAMESPACE);
        } else if is_flush {
            return Ok(request);
        } else if request.op != Op::Read {
            if shape.read_only {
                return Err(Status::WRITE_PROTECTED);
            }
            request.fua |= client.write_through.load(Relaxed);
        }
        if request.op != Op::Deallocate {
            let (lba, blocks) = (command.start(), command.block_count());
            (request.offset, request.len) =
                (lba << shape.block_shift(), blocks << shape.block_shift());
            if request.op != Op::WriteZeroes && request.len > shape.max_transfer.into() {
                return Err(Status::INVALID_FIELD);
            } else if lba.saturating_add(blocks) > shape.blocks() {
                return Err(Status::LBA_OUT_OF_RANGE);
            }
        }
        if request.op == Op::WriteZeroes
            && command.cdw12 & nvm::ZEROES_DEALLOCATE != 0
            && shape.deallocates
        {
            request.op = Op::Allocate { mode: Self::PUNCH_MODE };
        }
        Ok(request)
    }

    /// The right that it needs to the file.
    #[inline]
    pub fn file_access(&self) -> Access {
        match self.op {
            Op::Read => Access::READ,
            Op::Write | Op::WriteZeroes | Op::Deallocate => Access::WRITE,
            // The kernel allows all of these through a descriptor opened to append.
            Op::Append | Op::Resize | Op::Allocate { .. } | Op::PreallocateWritten => {
                Access::APPEND
            }
            Op::Sync { .. } | Op::Stamp { .. } => Access::NONE,
        }
    }

    /// Whether it changes the file's bytes, size or blocks.
    #[inline]
    pub fn modifies(&self) -> bool {
        self.file_access().allows(Access::APPEND)
    }

    /// The right that it needs to the client's buffer, if it has one.
    #[inline]
    pub fn buffer_access(&self) -> Option<Access> {
        match self.op {
            Op::Read => Some(Access::WRITE),
            Op::Write | Op::Append | Op::Deallocate => Some(Access::READ),
            _ => None,
        }
    }

    /// The `fallocate` mode that stands in for Write Zeroes.
    pub const ZERO_MODE: u32 = FallocateFlags::ZERO_RANGE.bits();
    /// The one that deallocates.
    pub const PUNCH_MODE: u32 = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE).bits();

    /// The outcome of a transfer that moved `bytes`.
    #[inline(always)]
    pub fn moved(&self, bytes: usize) -> Outcome {
        match self.whole {
            false => Ok(bytes as u64),
            true if bytes as u64 == self.len || self.buffer_access().is_none() => Ok(0),
            true if self.op == Op::Read => Err(Status::LBA_OUT_OF_RANGE.into()),
            true => Err(rustix::io::Errno::NOSPC.into()),
        }
    }
}
