//! Where things are in a file's cache: its bytes, then the file's word, then a word for each block.
//!
//! The memory is sparse. A block is a page of the host, since that is what can be freed.

use std::ops::Range;

use byway_nvme::memory::{HUGE_PAGE, LINE, View};

use crate::protocol::Words;
use crate::sync::AtomicU32;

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
        Self { shift: bytes.clamp(CHUNK, 1 << 44).next_power_of_two().trailing_zeros() }
    }

    #[inline(always)]
    pub fn bytes(self) -> u64 {
        1 << self.shift
    }

    /// The length of the memory.
    #[inline(always)]
    pub fn memory_len(self) -> usize {
        (self.bytes() + self.bytes() / BYTES_PER_WORD_BYTE) as usize + LINE
    }

    #[inline(always)]
    pub fn words<'a>(self, memory: View<'a>, daemon: &'a AtomicU32) -> Words<'a> {
        let (at, block_shift) = (self.bytes() as usize, block_shift());
        let blocks = memory.slice(at + LINE, (at >> block_shift) * size_of::<u64>()).double_words();
        Words { daemon, file: memory.double_word(at), blocks, block_shift }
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
