//! The vendor commands that load a BPF storage function and run it as a chain of reads.
//!
//! | Field of [`RUN`] | Holds |
//! |---|---|
//! | NSID, dword 2 | file 0, as in the other vendor commands |
//! | dword 3 | the function's number |
//! | dwords 10 and 11 | the first read's offset |
//! | dword 12 | its length in 24 bits, and above that the number of other files |
//! | dword 13 | the input's length in 14 bits, and above that the room for the result |
//! | MPTR, dwords 14 and 15 | an input of up to [`INLINE_BYTES`] |
//! | data pointer | the other files and a longer input, and later the result |
//!
//! Each other file is its NSID and its window, as a dword each.
//!
//! A successful completion's result is the length of the chain's result.

use crate::spec::{Command, Status};
use crate::vendor::{Handle, WindowId};

/// The I/O command that runs a chain.
pub const RUN: u8 = 0x93;
/// The admin command that compiles the image at its data pointer, of as many bytes as dword 10
/// says, as the function whose number is in dword 11. Each controller has its own numbers.
pub const LOAD: u8 = 0xc1;
/// The admin command that forgets the function whose number is in dword 11.
pub const UNLOAD: u8 = 0xc4;

/// The function was stopped or gave up. The result says how.
pub const FAILED: Status = Status(0x7d0);
/// No function has that number.
pub const UNKNOWN_FUNCTION: Status = Status(0x7d1);
/// The chain's result, whose length is in the completion's, is longer than its room.
pub const NO_ROOM: Status = Status(0x7d2);
/// The user has as many functions loaded as the daemon allows.
pub const FUNCTION_LIMIT: Status = Status(0x7d3);
/// The chain was cut short, because its submission queue is being deleted.
pub const ABORTED: Status = Status(0x008);

/// The longest input that travels in the command, which spares the device a cache miss.
pub const INLINE_BYTES: usize = 16;
/// The size of each other file's entry at the data pointer.
pub const FILE_BYTES: usize = 8;
/// The longest image.
pub const MAX_IMAGE_BYTES: usize = 128 << 10;

/// The fields of a [`RUN`] command, unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// File 0.
    pub file: Handle,
    /// How many more files there are.
    pub others: u8,
    /// The function's number.
    pub function: u32,
    /// Where the first read starts.
    pub offset: u64,
    /// The first read's length.
    pub len: u32,
    /// The input's length.
    pub input_len: u16,
    /// The longest result that the buffer takes.
    pub room: u32,
    /// The input, if it is short enough.
    pub inline: [u8; INLINE_BYTES],
}

impl Run {
    /// The command, without its data pointer.
    #[inline]
    pub fn encode(&self) -> Command {
        let inline = u128::from_le_bytes(self.inline);
        Command {
            cdw3: self.function,
            mptr: inline as u64,
            cdw12: u32::from(self.others) << 24 | self.len,
            cdw13: self.room << 14 | u32::from(self.input_len),
            cdw14: (inline >> 64) as u32,
            cdw15: (inline >> 96) as u32,
            ..self.file.command(RUN, self.offset, 0)
        }
    }

    /// The inverse of [`encode`](Self::encode).
    #[inline]
    pub fn decode(command: &Command) -> Self {
        let high = u128::from(command.cdw15) << 96 | u128::from(command.cdw14) << 64;
        Self {
            file: Handle { nsid: command.nsid, window: WindowId(command.cdw2) },
            function: command.cdw3,
            offset: command.start(),
            others: (command.cdw12 >> 24) as u8,
            len: command.cdw12 & 0xff_ffff,
            input_len: command.cdw13 as u16 & 0x3fff,
            room: command.cdw13 >> 14,
            inline: (high | u128::from(command.mptr)).to_le_bytes(),
        }
    }
}

/// A file's entry at the data pointer.
#[inline]
pub fn encode_file(file: Handle) -> [u8; FILE_BYTES] {
    (u64::from(file.window.0) << 32 | u64::from(file.nsid)).to_le_bytes()
}

/// The inverse of [`encode_file`].
#[inline]
pub fn decode_file(entry: [u8; FILE_BYTES]) -> Handle {
    let entry = u64::from_le_bytes(entry);
    Handle { nsid: entry as u32, window: WindowId((entry >> 32) as u32) }
}
