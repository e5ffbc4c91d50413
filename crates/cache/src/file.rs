//! The daemon's side of one file's cache.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use byway_nvme::memory::{SharedMemory, View};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::admission::Fill;
use crate::budget::{Cache, Charge};
use crate::layout::{self, BYTES_AT, CHUNK, WORDS_AT, block_shift, bytes_of, runs};
use crate::protocol::{Content, Words};
use crate::store::Memory;

/// The most fills that wait. More misses ask again.
const MAX_FILLS: usize = 4096;

/// What a file's cache is made from.
pub struct Setup {
    /// The file's size.
    pub size: u64,
    /// Whether its medium is RAM.
    pub is_in_memory: bool,
    /// The name and the weight of the tenant whose share holds it.
    pub tenant: (String, u16),
    /// Has some thread take [`next_fill`](FileCache::next_fill) until there is none. It must not block.
    pub schedule: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct Fills {
    waiting: VecDeque<Fill>,
    is_scheduled: bool,
}

/// One file's cache. It starts withdrawn, and must be [closed](Self::close).
pub struct FileCache {
    pub(crate) cache: Arc<Cache>,
    pub(crate) charge: Charge,
    pub(crate) is_in_memory: bool,
    /// For each chunk, its misses since it was last asked for.
    pub(crate) misses: Box<[AtomicU16]>,
    /// The bytes of its resident blocks, and the chunks that have some. The budget's lock covers
    /// every change.
    pub(crate) resident: AtomicU64,
    pub(crate) chunks: Mutex<BTreeSet<u64>>,
    /// The file's size when the cache was made, until memory has been [reserved](Self::reserve) for that.
    pub(crate) unreserved: AtomicU64,
    pub(crate) is_closed: AtomicBool,
    capacity: u64,
    memory: Memory,
    fills: Mutex<Fills>,
    schedule: Box<dyn Fn() + Send + Sync>,
}

/// Where some blocks are in the memory.
fn memory_of(blocks: &Range<usize>) -> Range<u64> {
    let Range { start, end } = bytes_of(blocks);
    BYTES_AT as u64 + start..BYTES_AT as u64 + end
}

impl std::fmt::Debug for FileCache {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("FileCache").field("resident", &self.resident).finish_non_exhaustive()
    }
}

impl FileCache {
    /// Fails if the budget has no place for a file of that size.
    pub fn new(cache: &Arc<Cache>, setup: Setup) -> io::Result<Arc<Self>> {
        let Setup { size, is_in_memory, tenant, schedule } = setup;
        let (charge, capacity) = cache.admit(tenant, size)?;
        let memory = cache.store.create(BYTES_AT + capacity as usize);
        let memory = memory.inspect_err(|_| cache.release(&charge, 0))?;
        // Words in huge pages spare each hit a miss in the TLB.
        if size <= cache.budget() && charge.word_bytes >= CHUNK {
            let words = WORDS_AT as u64..WORDS_AT as u64 + charge.word_bytes;
            let _ = SharedMemory::collapse(&memory.writable, words);
        }
        Ok(Arc::new(Self {
            cache: Arc::clone(cache),
            charge,
            is_in_memory,
            misses: (0..capacity / CHUNK).map(|_| AtomicU16::new(0)).collect(),
            resident: AtomicU64::new(0),
            chunks: Mutex::default(),
            unreserved: size.min(capacity).into(),
            is_closed: false.into(),
            capacity,
            memory,
            fills: Mutex::default(),
            schedule,
        }))
    }

    /// The capacity and the first two descriptors for [`Reader::map`](crate::Reader::map).
    pub fn share(&self) -> io::Result<(u64, [OwnedFd; 2])> {
        let fds = [self.memory.read_only.try_clone()?, self.cache.daemon.read_only.try_clone()?];
        Ok((self.capacity, fds))
    }

    #[inline]
    pub(crate) fn words(&self) -> Words<'_> {
        layout::words(self.memory.mapping.view(), self.cache.daemon.mapping.view().word(0))
    }

    /// The file's size, as far as the cache has room.
    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.words().size()
    }

    /// The blocks that hold any of `bytes`.
    #[inline]
    pub(crate) fn blocks(&self, bytes: &Range<u64>) -> Range<usize> {
        let end = bytes.end.min(self.capacity).div_ceil(1 << block_shift());
        (bytes.start >> block_shift()).min(end) as usize..end as usize
    }

    /// `bytes`, and the rest of the blocks that they lie in.
    pub fn whole_blocks(&self, bytes: &Range<u64>) -> Range<u64> {
        bytes_of(&self.blocks(bytes))
    }

    /// Lets readers hit the first `size` bytes. With `is_exact`, they may take that for the file's end.
    pub fn set_size(&self, size: u64, is_exact: bool) {
        self.words().set_size(size.min(self.capacity), is_exact && size <= self.capacity);
    }

    /// Makes every read miss. Whatever changes meanwhile must be invalidated before the next `set_size`.
    pub fn withdraw(&self) {
        self.words().withdraw();
    }

    /// Drops `bytes`. The caller keeps them from being filled until they have changed.
    pub fn invalidate(&self, bytes: &Range<u64>) {
        let words = self.words();
        for chunk in self.chunks.lock().range(bytes.start / CHUNK..bytes.end.div_ceil(CHUNK)) {
            let Range { start, end } = layout::chunk(*chunk);
            let blocks = self.blocks(&(bytes.start.max(start)..bytes.end.min(end)));
            blocks.for_each(|block| words.invalidate(block));
        }
    }

    /// Keeps `bytes` out of the cache until [`end_write`](Self::end_write). Returns whether any were in.
    #[inline]
    pub fn start_write(&self, bytes: &Range<u64>) -> bool {
        self.words().start_write(self.blocks(bytes))
    }

    /// The write has ended, however it went.
    #[inline]
    pub fn end_write(&self, bytes: &Range<u64>) {
        self.words().end_write(self.blocks(bytes));
    }

    /// Fills the stale blocks that lie wholly in `bytes`. `read` gets an offset and whole blocks, and
    /// returns whether it has read all that the file has of them.
    pub fn fill(&self, bytes: &Range<u64>, mut read: impl FnMut(u64, View<'_>) -> bool) {
        let (words, block) = (self.words(), 1 << block_shift());
        let end = (bytes.end / block * block).min(self.size());
        let blocks = self.blocks(&(bytes.start.next_multiple_of(block)..end));
        for run in runs(blocks, |block| words.start_fill(block)) {
            let Range { start, end } = bytes_of(&run);
            let to =
                self.memory.mapping.view().slice(BYTES_AT + start as usize, (end - start) as usize);
            let was_read = read(start, to);
            run.for_each(|block| words.end_fill(block, was_read));
        }
    }

    /// Queues a fill, and schedules the queue once it has `batch`.
    pub(crate) fn request(&self, fill: Fill, batch: usize) {
        let mut fills = self.fills.lock();
        if fills.waiting.len() < MAX_FILLS {
            fills.waiting.push_back(fill);
        }
        if fills.waiting.len() >= batch && !std::mem::replace(&mut fills.is_scheduled, true) {
            drop(fills);
            (self.schedule)();
        }
    }

    pub(crate) fn is_filling(&self) -> bool {
        self.fills.lock().is_scheduled
    }

    /// The next fill that misses have asked for.
    pub fn next_fill(&self) -> Option<Fill> {
        let mut fills = self.fills.lock();
        fills.is_scheduled = !fills.waiting.is_empty();
        fills.waiting.pop_front()
    }

    /// Gives a fill's blocks memory, if the budget can find it. Returns whether any is now stale.
    pub fn allocate(self: &Arc<Self>, fill: &Fill) -> bool {
        let (words, blocks) = (self.words(), self.blocks(&fill.bytes));
        let count = |content| blocks.clone().filter(|it| words.content(*it) == content).count();
        let absent = (count(Content::Absent) as u64) << block_shift();
        if absent > 0 {
            self.cache.allocate(self, fill, absent, || self.populate(blocks.clone()));
        }
        count(Content::Stale) > 0
    }

    /// Whether the block at `offset` is resident, by a quicker look than at its word.
    #[inline]
    pub(crate) fn has_block(&self, offset: u64) -> bool {
        layout::has_block(self.memory.mapping.view(), offset)
    }

    fn set_bit(&self, block: usize, is_set: bool) {
        let offset = (block as u64) << block_shift();
        let (word, bit) = layout::bit(self.memory.mapping.view(), offset);
        word.store(word.load(Relaxed) & !bit | if is_set { bit } else { 0 }, Relaxed);
    }

    /// Makes blocks resident, and returns the bytes that it has added.
    fn populate(&self, blocks: Range<usize>) -> u64 {
        let (words, fd, mut added) = (self.words(), &self.memory.writable, 0);
        for run in runs(blocks, |block| words.content(block) == Content::Absent) {
            let (bytes, mode) = (memory_of(&run), FallocateFlags::KEEP_SIZE);
            let len = bytes.end - bytes.start;
            if (len == CHUNK && SharedMemory::collapse(fd, bytes.clone()).is_ok())
                || fallocate(fd, mode, bytes.start, len).is_ok()
            {
                for block in run {
                    words.set_resident(block);
                    self.set_bit(block, true);
                }
                added += len;
            }
        }
        added
    }

    /// Makes a chunk's valid blocks idle.
    pub(crate) fn deactivate(&self, chunk: u64) {
        let words = self.words();
        self.blocks(&layout::chunk(chunk)).for_each(|block| words.deactivate(block));
    }

    /// Frees a chunk's blocks: with `force` the valid ones too. Returns the bytes that it has freed, and
    /// whether any block is left.
    pub(crate) fn evict(&self, chunk: u64, force: bool) -> (u64, bool) {
        let (words, blocks, mut freed) = (self.words(), self.blocks(&layout::chunk(chunk)), 0);
        let goes = |block| {
            let is_evicted = words.evict(block, force);
            if is_evicted {
                self.set_bit(block, false);
                freed += 1 << block_shift();
            }
            // Absent blocks join the runs, so that one call frees many scattered pages.
            is_evicted || words.content(block) == Content::Absent
        };
        runs(blocks.clone(), goes).for_each(|run| self.free(memory_of(&run)));
        (freed, blocks.into_iter().any(|block| words.content(block) != Content::Absent))
    }

    fn free(&self, bytes: Range<u64>) {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.memory.writable, mode, bytes.start, bytes.end - bytes.start);
    }

    /// Frees all its memory, even if clients keep it mapped. Nothing may fill or write any more.
    pub fn close(&self) {
        self.withdraw();
        self.is_closed.store(true, Relaxed);
        self.cache.forget(self);
        self.free(0..BYTES_AT as u64 + self.capacity);
    }
}
