//! Virtual block addresses, and the vendor commands that work on files by the byte.
//!
//! | Field | Holds |
//! |---|---|
//! | NSID | the device that the file is on |
//! | dword 2 | the file's [`WindowId`] |
//! | dwords 10 and 11 | a byte offset in the file |
//! | dwords 12 and 13 | a length in bytes |
//! | dword 14 | a mode, where the command has one |
//!
//! A completion's result is the number of bytes moved, or an `errno` when the status is an error.

use serde::{Deserialize, Serialize};

use crate::spec::{Command, SECTOR_SHIFT};

/// Reads bytes; short at the end of the file.
pub const READ_BYTES: u8 = 0x82;
/// Writes bytes, growing the file if need be.
pub const WRITE_BYTES: u8 = 0x81;
/// Writes at the end of the file, atomically. MPTR points at an 8-byte receipt, which the device
/// sets to [`APPEND_STARTED`] before it writes and to the new end of the file afterwards.
pub const APPEND: u8 = 0x85;
/// `fdatasync`, or `fsync` with mode [`SYNC_ALL`].
pub const SYNC: u8 = 0x80;
/// `ftruncate` to the offset.
pub const RESIZE: u8 = 0x84;
/// `fallocate` with the mode.
pub const ALLOCATE: u8 = 0x88;
/// Brings the file's mtime up to date with its direct writes.
pub const STAMP: u8 = 0x8c;
/// Grows the file to the offset with written zeros.
pub const PREALLOCATE_WRITTEN: u8 = 0x90;

/// The mode of a [`SYNC`] that covers all metadata.
pub const SYNC_ALL: u32 = 1;
/// The mode of a [`STAMP`] that comes before a change to the file's mode or times.
pub const STAMP_RECHECK: u32 = 1;
/// The receipt of an append that may have reached the file.
pub const APPEND_STARTED: u64 = u64::MAX;
/// The `errno` of a change that was not made, because the file has no lease and its window needs one.
pub const NO_LEASE: rustix::io::Errno = rustix::io::Errno::NOLCK;
/// The largest transfer of one command, in bytes.
pub const MAX_TRANSFER: usize = 4 << 20;
/// The most entries that a queue may have.
pub const MAX_QUEUE_ENTRIES: u32 = 16384;

/// One open file's place in its client's virtual block address space. Zero is never valid, so a
/// raw LBA is never a VBA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowId(pub u32);

impl WindowId {
    /// A VBA is a window in its high 29 bits and a sector of the file in its low 35.
    pub const SECTOR_BITS: u32 = 35;

    /// The VBA of a sector of the file, for the standard Read and Write.
    pub fn vba(self, sector: u64) -> u64 {
        u64::from(self.0) << Self::SECTOR_BITS | sector
    }

    /// The window and byte offset that a VBA names.
    #[inline]
    pub fn split(vba: u64) -> (Self, u64) {
        let sector = vba & ((1 << Self::SECTOR_BITS) - 1);
        (Self((vba >> Self::SECTOR_BITS) as u32), sector << SECTOR_SHIFT)
    }
}

/// What a command needs to name an open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    /// The file's device.
    pub nsid: u32,
    /// The file's window.
    pub window: WindowId,
}

impl Handle {
    /// A vendor command on a range of this file.
    #[inline]
    pub fn command(self, opcode: u8, offset: u64, len: u64) -> Command {
        Command {
            cdw2: self.window.0,
            cdw12: len as u32,
            cdw13: (len >> 32) as u32,
            ..Command::new(opcode, self.nsid).with_start(offset)
        }
    }
}

/// A vendor command's length.
#[inline]
pub fn length(command: &Command) -> u64 {
    u64::from(command.cdw13) << 32 | u64::from(command.cdw12)
}
