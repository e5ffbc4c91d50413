//! Where things are in a file's cache: the file's word, a bit for each block, a word for each block,
//! and the bytes. Each part starts at a fixed offset, and the memory is sparse.
//!
//! A block is a page of the host, since that is what can be freed. Its bit says that it is resident.
//! That is only a hint, but the bits stay in a CPU's cache where the words do not, so most misses are
//! found out quickly.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{HUGE_PAGE, LINE, View};

use crate::protocol::Words;
use crate::sync::{AtomicU32, AtomicU64};

/// The unit of readahead and of eviction's lists.
pub const CHUNK: u64 = HUGE_PAGE as u64;
/// The bytes of a file for each byte of its blocks' words, at most.
pub const BYTES_PER_WORD_BYTE: u64 = 512;
/// The most of a file that a cache has room for.
pub const MAX_CAPACITY: u64 = 512 << 30;

const BITS_AT: usize = LINE;
pub const WORDS_AT: usize = 32 << 20;
pub const BYTES_AT: usize = WORDS_AT + (MAX_CAPACITY / BYTES_PER_WORD_BYTE) as usize;

/// The least capacity that holds `bytes`: a power of two.
pub fn capacity_for(bytes: u64) -> u64 {
    bytes.clamp(CHUNK, MAX_CAPACITY).next_power_of_two()
}

/// The words in `memory`, which starts as a cache's does.
#[inline(always)]
pub fn words<'a>(memory: View<'a>, daemon: &'a AtomicU32) -> Words<'a> {
    let blocks = memory.slice(WORDS_AT, BYTES_AT - WORDS_AT).double_words();
    Words { daemon, file: memory.double_word(0), blocks, block_shift: block_shift() }
}

/// The word that has the bit of the block at `offset`, and the bit.
#[inline(always)]
pub fn bit(memory: View<'_>, offset: u64) -> (&AtomicU64, u64) {
    let block = (offset % MAX_CAPACITY) as usize >> block_shift();
    (memory.double_word(BITS_AT + block / 64 * 8), 1 << (block % 64))
}

/// Whether the block at `offset` is likely to be resident.
#[inline(always)]
pub fn has_block(memory: View<'_>, offset: u64) -> bool {
    let (word, bit) = bit(memory, offset);
    word.load(Relaxed) & bit != 0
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
