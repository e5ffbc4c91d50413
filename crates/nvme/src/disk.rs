//! How a disk is described to the daemon.

use serde::{Deserialize, Serialize};

use crate::spec::PAGE;
use crate::vendor::{MAX_TRANSFER, WindowId};

/// Byway's own vfio-user command, which lets a disk's controller outlast the daemon. It carries two
/// memfds that are sealed against shrinking, of [`BAR_BYTES`] and [`STATE_BYTES`], and a descriptor
/// that the controller closes once it has ended and has no command in flight.
///
/// The controller uses the first as BAR0, and keeps its state in the second. If that already has
/// state, it goes on from there, so the host's DMA memory and interrupts must have been sent before.
pub const RESUME: u16 = 0xb700;
/// The size of a disk's BAR0.
pub const BAR_BYTES: usize = 16 << 10;
/// The room for a controller's state, of which it touches little.
pub const STATE_BYTES: usize = 16 << 20;

/// What holds a disk's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// A file that the client has open, byte for byte.
    File(WindowId),
    /// The routed disk that the client has made.
    Routed,
}

/// A disk as its host sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Its size, a whole number of blocks.
    pub bytes: u64,
    /// The size of a logical block: 512 or 4096.
    pub block_size: u32,
    /// Whether the namespace is write protected.
    pub read_only: bool,
    /// Commands are quickest if they cross no multiple of this many bytes; zero if any will do.
    pub boundary: u32,
    /// The most bytes that one command may move: a power of two from 8 KiB to 4 MiB.
    pub max_transfer: u32,
    /// Whether Dataset Management is offered, and frees blocks.
    pub deallocates: bool,
    /// Whether every host may map the doorbells. Otherwise only those that cannot do without may,
    /// and the others ring by message, which lets the poller sleep.
    pub map_doorbells: bool,
    /// What the serial number and the namespace's UUID are made from.
    pub id: u128,
}

impl Shape {
    /// A writable disk of 512-byte blocks.
    pub fn new(bytes: u64) -> Self {
        Self {
            bytes,
            block_size: 512,
            read_only: false,
            boundary: 0,
            max_transfer: MAX_TRANSFER as u32,
            deallocates: true,
            map_doorbells: false,
            id: 0,
        }
    }

    /// The block size as a power of two.
    #[inline]
    pub fn block_shift(&self) -> u32 {
        self.block_size.trailing_zeros()
    }

    /// The size in logical blocks.
    #[inline]
    pub fn blocks(&self) -> u64 {
        self.bytes >> self.block_shift()
    }

    /// The same with as many whole blocks as fit in `bytes`.
    #[must_use]
    pub fn resized(self, bytes: u64) -> Self {
        Self { bytes: bytes - bytes % u64::from(self.block_size.max(1)), ..self }
    }

    /// Says why no controller can have this shape, if so.
    pub fn check(&self) -> Result<(), String> {
        let Self { bytes, block_size, boundary, max_transfer, .. } = *self;
        let transfers = 2 * PAGE as u32..=MAX_TRANSFER as u32;
        Err(if !matches!(block_size, 512 | 4096) {
            format!("a block has 512 or 4096 bytes, not {block_size}")
        } else if bytes == 0 || bytes > i64::MAX as u64 || bytes % u64::from(block_size) != 0 {
            format!("its size, {bytes} bytes, is not a positive multiple of {block_size}")
        } else if boundary % block_size != 0 || boundary / block_size > u16::MAX.into() {
            format!("a boundary of {boundary} bytes is not up to 65,535 whole blocks")
        } else if !max_transfer.is_power_of_two() || !transfers.contains(&max_transfer) {
            format!("the largest transfer cannot be {max_transfer} bytes")
        } else {
            return Ok(());
        })
    }
}
