//! Encoding a file's commands, and reading their completions.

use std::io;

use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion, Status};
use byway_nvme::vendor::{self, Handle};
use byway_route::{Kind, Operation};

/// Why a command gave no result.
#[derive(Debug)]
pub enum Failure {
    /// It failed as the system call would have.
    Io(io::Error),
    /// Its window or its session is gone. It may be run again by another route.
    Gone,
    /// It would change a file that has no lease, and was not carried out.
    NoLease,
}

/// A command that moves no bytes.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    /// `fdatasync`.
    SyncData,
    /// `fsync`.
    SyncAll,
    /// `ftruncate`.
    Resize(u64),
    /// `fallocate`, with its mode, offset and length.
    Allocate(i32, u64, u64),
    /// Grows the file to this size with written zeros.
    PreallocateWritten(u64),
    /// Brings mtime up to date with the direct writes.
    Stamp,
    /// The same before a change of mode or times, after which the next write is checked afresh.
    Recheck,
}

impl Control {
    /// The sync that must follow each write on a description with these flags.
    #[inline]
    pub fn after_write(flags: i32) -> Option<Self> {
        match flags & libc::O_SYNC {
            0 => None,
            libc::O_DSYNC => Some(Self::SyncData),
            _ => Some(Self::SyncAll),
        }
    }

    /// The command for a file.
    #[inline]
    pub fn encode(self, file: Handle) -> Command {
        let (opcode, offset, len, mode) = match self {
            Self::SyncData => (vendor::SYNC, 0, 0, 0),
            Self::SyncAll => (vendor::SYNC, 0, 0, vendor::SYNC_ALL),
            Self::Resize(size) => (vendor::RESIZE, size, 0, 0),
            Self::Allocate(mode, offset, len) => (vendor::ALLOCATE, offset, len, mode as u32),
            Self::PreallocateWritten(size) => (vendor::PREALLOCATE_WRITTEN, size, 0, 0),
            Self::Stamp => (vendor::STAMP, 0, 0, 0),
            Self::Recheck => (vendor::STAMP, 0, 0, vendor::STAMP_RECHECK),
        };
        Command { cdw14: mode, ..file.command(opcode, offset, len) }
    }

    /// What it is to the cost model, if anything.
    #[inline]
    pub fn operation(self) -> Option<Operation> {
        let kind = match self {
            Self::SyncData | Self::SyncAll => Kind::Sync,
            Self::Resize(_) | Self::Allocate(..) | Self::Stamp => Kind::Resize,
            Self::PreallocateWritten(_) | Self::Recheck => return None,
        };
        Some(Operation::new(kind, 0, 0))
    }
}

/// A buffer's IOVA is its address.
#[inline]
fn transfer(file: Handle, opcode: u8, offset: u64, buffer: View<'_>) -> Command {
    let (iova, len) = (buffer.as_ptr().addr() as u64, buffer.len());
    file.command(opcode, offset, len as u64).with_buffer(iova, len as u32)
}

/// A read that fills `buffer`, which is mapped for DMA.
#[inline]
pub fn read(file: Handle, offset: u64, buffer: View<'_>) -> Command {
    transfer(file, vendor::READ_BYTES, offset, buffer)
}

/// A write of `buffer`.
#[inline]
pub fn write(file: Handle, offset: u64, buffer: View<'_>) -> Command {
    transfer(file, vendor::WRITE_BYTES, offset, buffer)
}

/// An append of `buffer`, with the 8 bytes of its receipt.
pub(crate) fn append(file: Handle, buffer: View<'_>, receipt: View<'_>) -> Command {
    Command { mptr: receipt.as_ptr().addr() as u64, ..transfer(file, vendor::APPEND, 0, buffer) }
}

/// A command's result.
#[inline]
pub fn outcome(completion: &Completion) -> Result<usize, Failure> {
    match (completion.status(), completion.result as i32) {
        (Status::SUCCESS, _) => Ok(completion.result as usize),
        (Status::LBA_OUT_OF_RANGE, _) => Err(Failure::Gone),
        (_, errno) if errno == vendor::NO_LEASE.raw_os_error() => Err(Failure::NoLease),
        (_, errno) => Err(Failure::Io(io::Error::from_raw_os_error(errno))),
    }
}

/// The result for the caller, or `None` if the operation must be run again.
#[inline]
pub fn final_result<T>(outcome: Result<T, Failure>) -> Option<io::Result<T>> {
    match outcome {
        Ok(value) => Some(Ok(value)),
        Err(Failure::Io(error)) => Some(Err(error)),
        Err(Failure::Gone | Failure::NoLease) => None,
    }
}
