//! Which misses are worth a fill.
//!
//! A file that has room is filled by the chunk, once a chunk's misses have cost about what its fill
//! would. Any other is filled by the block, when a block misses twice in a short while, which a scan's
//! never do. On a disk, a run of short reads is also read ahead.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::file::FileCache;
use crate::layout::{self, CHUNK, block_shift, bytes_of};
use crate::protocol::Content;

/// The reads of a disk that pay for a chunk, and the least that do in RAM.
const MISSES_FOR_CHUNK: u16 = 16;
/// A miss in RAM is so quick that only one in this many is looked at, and this many blocks share one
/// wake-up of the thread that fills.
const SAMPLE_IN_MEMORY: u64 = 8;
const BATCH_IN_MEMORY: usize = 16;
/// Reads of this length keep a disk busy with no readahead.
const LONG_READ: u64 = 64 << 10;
const MAX_CHUNKS_AHEAD: u64 = 4;

/// Some bytes that the cache wants, all in one chunk.
#[derive(Clone, Debug)]
pub struct Fill {
    /// Whole blocks.
    pub bytes: Range<u64>,
    /// Whether they are wanted only if the page cache has them.
    pub needs_page_cache: bool,
    /// Whether they are read ahead, and so the first to be evicted.
    pub(crate) is_readahead: bool,
}

fn mix(value: u64) -> u64 {
    (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Blocks that have missed once lately, as hashes. A later miss in the same place replaces one.
#[derive(Debug)]
pub struct RecentMisses(Box<[AtomicU32]>);

impl RecentMisses {
    /// Remembers an eighth as many blocks as `budget` holds.
    pub fn new(budget: u64) -> Self {
        let len = (budget >> block_shift() >> 3).clamp(64, 1 << 22);
        Self((0..len).map(|_| AtomicU32::new(0)).collect())
    }

    /// Remembers a block, and returns whether it was there already.
    fn repeats(&self, file: &FileCache, block: usize) -> bool {
        let hash = mix(mix(std::ptr::from_ref(file).addr() as u64) ^ block as u64);
        let place = &self.0[(((hash >> 32) * self.0.len() as u64) >> 32) as usize];
        let repeats = place.load(Relaxed) == hash as u32;
        place.store(hash as u32, Relaxed);
        repeats
    }
}

impl FileCache {
    /// Whether the rest of a file of `size` bytes would fit.
    #[inline]
    fn has_room(&self, size: u64) -> bool {
        size.saturating_sub(self.resident.load(Relaxed)) <= self.charge.room()
    }

    fn chunk(&self, index: u64, size: u64) -> Fill {
        let Range { start, end } = layout::chunk(index);
        let bytes = self.whole_blocks(&(start..end.min(size)));
        Fill { bytes, needs_page_cache: false, is_readahead: false }
    }

    /// Asks for all that the page cache has of the file, if there is room. Returns whether there is.
    pub fn load(&self) -> bool {
        self.request_all(self.size())
    }

    /// Asks for the same once, even while the cache is withdrawn and its blocks can only be given
    /// memory. That is most of a fill's time. Returns whether it is over.
    pub fn reserve(&self) -> bool {
        self.request_all(self.unreserved.swap(0, Relaxed));
        !self.is_filling()
    }

    fn request_all(&self, size: u64) -> bool {
        let has_room = self.has_room(size);
        for index in (0..size.div_ceil(CHUNK)).take_while(|_| has_room) {
            self.request(Fill { needs_page_cache: true, ..self.chunk(index, size) }, 1);
        }
        has_room
    }
}

/// One reader's misses. Pollers that race on it can only spoil a count.
#[derive(Debug)]
pub struct Misses {
    file: Arc<FileCache>,
    /// Where its last miss ended, and where its readahead did.
    next: AtomicU64,
    ahead: AtomicU64,
    /// How many misses in a row have followed on.
    run: AtomicU64,
}

impl Misses {
    /// For a new reader of `file`.
    pub fn new(file: Arc<FileCache>) -> Self {
        Self { file, next: u64::MAX.into(), ahead: 0.into(), run: 0.into() }
    }

    /// Takes note of a read that the device is serving. It never blocks for long.
    /// `is_in_page_cache` says that a disk has been spared it.
    #[inline(never)]
    pub fn note(&self, offset: u64, len: u64, is_in_page_cache: bool) {
        let (file, size) = (&*self.file, self.file.size());
        let count = file.cache.misses.fetch_add(1, Relaxed);
        let (bytes, next) = (offset..size.min(offset + len), self.next.load(Relaxed));
        if bytes.is_empty() {
            return;
        }
        self.next.store(bytes.end, Relaxed);
        let follows = offset == next || (next..=self.ahead.load(Relaxed)).contains(&offset);
        if !file.is_in_memory && len < LONG_READ {
            self.read_ahead(&bytes, follows);
        }
        let is_quick = file.is_in_memory || is_in_page_cache;
        if file.has_room(size) {
            self.count_for_chunk(&bytes, follows, is_quick);
        } else if !is_quick || (mix(count) >> 32).is_multiple_of(SAMPLE_IN_MEMORY) {
            self.count_for_blocks(&bytes, follows);
        }
    }

    /// Each readahead is a chunk longer than the last.
    fn read_ahead(&self, bytes: &Range<u64>, follows: bool) {
        let step = u64::from(MISSES_FOR_CHUNK);
        let mut run = if follows { self.run.load(Relaxed) + 1 } else { 0 };
        let mut ahead = if follows { self.ahead.load(Relaxed) } else { 0 };
        if run >= step && bytes.end > ahead {
            let (first, size) = (bytes.start.max(ahead) / CHUNK, self.file.size());
            let end = (first + MAX_CHUNKS_AHEAD.min(run / step)).min(size.div_ceil(CHUNK));
            for index in first..end {
                self.file.request(Fill { is_readahead: true, ..self.file.chunk(index, size) }, 1);
            }
            (run, ahead) = (run + step, end * CHUNK);
        }
        self.run.store(run, Relaxed);
        self.ahead.store(ahead, Relaxed);
    }

    fn count_for_chunk(&self, bytes: &Range<u64>, follows: bool, is_quick: bool) {
        let (file, index) = (&*self.file, (bytes.end - 1) / CHUNK);
        let (words, fill) = (file.words(), file.chunk(index, file.size()));
        let blocks = file.blocks(bytes);
        blocks.clone().for_each(|block| words.activate(block));
        let price = match blocks.map(|block| words.content(block)).find(|it| *it != Content::Valid)
        {
            None => return,
            // In RAM a miss costs about as much as finding a block memory and filling it.
            Some(Content::Absent) if is_quick => {
                MISSES_FOR_CHUNK.max(file.blocks(&fill.bytes).len() as u16)
            }
            Some(_) => MISSES_FOR_CHUNK,
        };
        // A scan counts as it enters the chunk, so that its second pass pays for it.
        let weight = match (follows, bytes.start <= index * CHUNK) {
            (false, _) => 1,
            (true, true) => price / 2,
            (true, false) => return,
        };
        let counter = &file.misses[index as usize];
        let misses = counter.load(Relaxed) + weight;
        counter.store(if misses < price { misses } else { 0 }, Relaxed);
        if misses >= price {
            file.request(fill, 1);
        }
    }

    fn count_for_blocks(&self, bytes: &Range<u64>, follows: bool) {
        let (file, words) = (&*self.file, self.file.words());
        let mut blocks = file.blocks(bytes);
        let is_valid = |block: usize| {
            file.has_block(bytes_of(&(block..block)).start) && {
                words.activate(block);
                words.content(block) == Content::Valid
            }
        };
        // A scan has counted the block that its last read ended in.
        blocks.start += usize::from(follows && bytes_of(&blocks).start < bytes.start);
        // The first missing block stands for the rest of the read, as far as its chunk goes.
        if let Some(first) = blocks.clone().filter(|block| !is_valid(*block)).min()
            && file.cache.recent.repeats(file, first)
        {
            let Range { start, end } = bytes_of(&(first..blocks.end));
            let bytes = start..end.min(layout::chunk(start / CHUNK).end);
            let fill = Fill { bytes, needs_page_cache: false, is_readahead: false };
            file.request(fill, if file.is_in_memory { BATCH_IN_MEMORY } else { 1 });
        }
    }
}
