//! Where things are in a file's cache: its bytes, a word for each block, a bit for each block, and the
//! file's word. A block's bit says that it is resident. That is only a hint, but the bits stay in a
//! CPU's cache where the words do not, so most misses are found out quickly.
//!
//! The memory is sparse. A block is a page of the host, since that is what can be freed.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{HUGE_PAGE, View};

use crate::protocol::Words;
use crate::sync::{AtomicU32, AtomicU64};

/// The unit of readahead and of eviction's lists.
pub const CHUNK: u64 = HUGE_PAGE as u64;
/// The bytes of a file for each byte of its blocks' words, at most.
pub const BYTES_PER_WORD_BYTE: u64 = 512;

/// How many of a file's bytes its cache has room for: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capacity {
    pub shift: u32,
}

impl Capacity {
    /// The least that holds `bytes`, up to 16 TiB.
    pub fn at_least(bytes: u64) -> Self {
        Self::from_shift(bytes.min(1 << 63).next_power_of_two().trailing_zeros())
    }

    #[inline(always)]
    pub fn from_shift(shift: u32) -> Self {
        Self { shift: shift.clamp(CHUNK.trailing_zeros(), 44) }
    }

    #[inline(always)]
    pub fn bytes(self) -> u64 {
        1 << self.shift
    }

    /// Where the blocks' bits start, and where the file's word is.
    #[inline(always)]
    fn offsets(self) -> (usize, usize) {
        let (bytes, blocks) = (self.bytes() as usize, self.bytes() as usize >> block_shift());
        (bytes + 8 * blocks, bytes + 8 * blocks + blocks.div_ceil(64) * 8)
    }

    /// The length of the memory.
    #[inline(always)]
    pub fn memory_len(self) -> usize {
        self.offsets().1 + size_of::<u64>()
    }

    #[inline(always)]
    pub fn words<'a>(self, memory: View<'a>, daemon: &'a AtomicU32) -> Words<'a> {
        let (all, block_shift) = (memory.double_words(), block_shift());
        let blocks = &all[self.bytes() as usize / 8..self.offsets().0 / 8];
        Words { daemon, file: &all[self.offsets().1 / 8], blocks, block_shift }
    }

    /// The word that has the bit of the block at `offset`, and the bit.
    #[inline(always)]
    pub fn bit(self, memory: View<'_>, offset: u64) -> Option<(&AtomicU64, u64)> {
        let block = (offset < self.bytes()).then_some(offset as usize >> block_shift())?;
        Some((memory.double_words().get(self.offsets().0 / 8 + block / 64)?, 1 << (block % 64)))
    }

    /// Whether the block at `offset` is likely to be resident.
    #[inline(always)]
    pub fn has_block(self, memory: View<'_>, offset: u64) -> bool {
        self.bit(memory, offset).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }
}

#[inline(always)]
pub fn block_shift() -> u32 {
    if cfg!(target_arch = "x86_64") { 12 } else { rustix::param::page_size().trailing_zeros() }
}

/// The bytes of some blocks.
pub fn bytes_of(blocks: &Range<usize>) -> Range<u64> {
    (blocks.start as u64) << block_shift()..(blocks.end as u64) << block_shift()
}

/// The bytes of a chunk.
pub fn chunk(index: u64) -> Range<u64> {
    index * CHUNK..(index + 1) * CHUNK
}

/// The runs of consecutive `blocks` that `take` accepts. It is asked once about each.
pub fn runs(
    mut blocks: Range<usize>,
    mut take: impl FnMut(usize) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = blocks.find(|block| take(*block))?;
        let end = blocks.end;
        Some(start..blocks.find(|block| !take(*block)).unwrap_or(end))
    })
}
