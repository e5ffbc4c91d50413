//! How a reader knows that the bytes it copied are current.
//!
//! Each block has a word, which every change raises. A reader looks at the words, copies, and looks
//! again. The daemon never waits for a reader, and a reader writes nothing.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU32, AtomicU64, fence};

/// The block's bytes are current, and readers may copy them.
const VALID: u64 = 1;
/// They are current, but readers must miss, which tells the daemon that the block is still in use.
const IDLE: u64 = 1 << 1;
/// The block has memory, which the budget counts.
const RESIDENT: u64 = 1 << 2;
/// A fill is writing its bytes.
const FILLING: u64 = 1 << 3;
/// The file's block has changed, or may have, since the last fill began.
const CHANGED: u64 = 1 << 4;
/// One write in flight to the file's block.
const WRITER: u64 = 1 << 5;
/// One change to the word.
const VERSION: u64 = 1 << 26;
const WRITERS: u64 = VERSION - WRITER;

/// In the file's word, beside its size: no byte lies beyond that size.
const IS_EXACT: u64 = 1;
/// The bits of a robust futex that name its owner. The kernel clears them when that thread exits.
const FUTEX_TID_MASK: u32 = 0x3fff_ffff;

/// What the daemon may want to know of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// It has no memory.
    Absent,
    /// It has memory, and no current bytes.
    Stale,
    /// It is current, but readers miss it.
    Idle,
    /// Readers hit it.
    Valid,
}

/// The words of one file's cache.
#[derive(Clone, Copy, Debug)]
pub struct Words<'a> {
    /// A robust futex that the daemon holds for as long as it lives.
    pub daemon: &'a AtomicU32,
    /// The file's size, doubled, and [`IS_EXACT`]. Zero while the cache is withdrawn.
    pub file: &'a AtomicU64,
    /// One for each block.
    pub blocks: &'a [AtomicU64],
    /// The logarithm of a block's size.
    pub block_shift: u32,
}

/// The reader's side. Only relaxed loads may be made on read-only memory.
impl Words<'_> {
    /// Reads as `pread` does. `copy` is given the length, and its bytes count only if that is returned.
    /// They lie within a size that the daemon has set.
    #[inline(always)]
    pub fn read(&self, offset: u64, len: usize, copy: impl FnOnce(usize)) -> Option<usize> {
        let file = self.file.load(Relaxed);
        let left = (file >> 1).saturating_sub(offset);
        if len as u64 > left && file & IS_EXACT == 0 {
            return None;
        }
        let len = left.min(len as u64);
        let first = (offset >> self.block_shift) as usize;
        let end = (offset + len).div_ceil(1 << self.block_shift) as usize;
        let blocks = if len == 0 { &[] } else { self.blocks.get(first..end)? };
        // Words only rise, so an equal sum means equal words.
        let add = |sum: u64, block: &AtomicU64| Some(sum.wrapping_add(if_valid(block)?));
        self.validate(file, || blocks.iter().try_fold(0, add), || copy(len as usize))?;
        Some(len as usize)
    }

    /// The same in fewer instructions, for a read that is whole and in one block. Any other is a miss.
    #[inline(always)]
    pub fn read_in_block(&self, offset: u64, len: usize, copy: impl FnOnce()) -> Option<()> {
        let (file, end) = (self.file.load(Relaxed), offset.checked_add(len as u64)?);
        if end > file >> 1 || (offset ^ end.wrapping_sub(1)) >> self.block_shift != 0 {
            return None;
        }
        let block = self.blocks.get((offset >> self.block_shift) as usize)?;
        self.validate(file, || if_valid(block), copy)
    }

    #[inline(always)]
    fn validate(
        &self,
        file: u64,
        look: impl Fn() -> Option<u64>,
        copy: impl FnOnce(),
    ) -> Option<()> {
        let before = look()?;
        // Pairs with the release in `end_fill`: the copy sees that fill's bytes.
        fence(Acquire);
        copy();
        // The read takes effect here, between the two looks.
        if self.file.load(Relaxed) != file || self.daemon.load(Relaxed) & FUTEX_TID_MASK == 0 {
            return None;
        }
        // Pairs with the fence in `start_fill` and the store in `set_size`: if the copy saw a later
        // fill's bytes, or the file's word is a later lease's, the blocks' words have changed.
        fence(Acquire);
        (look()? == before).then_some(())
    }
}

#[inline(always)]
fn if_valid(block: &AtomicU64) -> Option<u64> {
    Some(block.load(Relaxed)).filter(|word| word & VALID != 0)
}

/// The daemon's side. Blocks are named by their index.
impl Words<'_> {
    /// Applies `change` to a block's word, unless it gives `None`. Returns the old word.
    fn update(&self, block: usize, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let raised = |word| change(word).map(|word: u64| word.wrapping_add(VERSION));
        self.blocks[block].fetch_update(AcqRel, Acquire, raised).ok()
    }

    /// Lets readers hit the first `size` bytes. With `is_exact`, they may take that for the file's end.
    pub fn set_size(&self, size: u64, is_exact: bool) {
        self.file.store(size << 1 | u64::from(is_exact), SeqCst);
    }

    /// The size that was last set.
    #[inline]
    pub fn size(&self) -> u64 {
        self.file.load(Relaxed) >> 1
    }

    /// Makes every read miss. Whatever changes meanwhile must be invalidated before the next `set_size`.
    pub fn withdraw(&self) {
        self.set_size(0, false);
    }

    /// What the block holds now.
    #[inline]
    pub fn content(&self, block: usize) -> Content {
        match self.blocks[block].load(Relaxed) {
            word if word & VALID != 0 => Content::Valid,
            word if word & IDLE != 0 => Content::Idle,
            word if word & RESIDENT != 0 => Content::Stale,
            _ => Content::Absent,
        }
    }

    /// Drops the block's bytes, and those of any fill in progress.
    pub fn invalidate(&self, block: usize) {
        self.update(block, |word| Some(word & !(VALID | IDLE) | CHANGED));
    }

    /// Keeps the blocks invalid until [`end_write`](Self::end_write). Returns whether any was valid.
    pub fn start_write(&self, blocks: Range<usize>) -> bool {
        let start = |word| Some((word & !(VALID | IDLE) | CHANGED) + WRITER);
        blocks.filter_map(|block| self.update(block, start)).fold(0, |any, it| any | it) & VALID
            != 0
    }

    /// The medium has the write's bytes.
    pub fn end_write(&self, blocks: Range<usize>) {
        for block in blocks {
            self.update(block, |word| Some(word - WRITER));
        }
    }

    /// Takes the right to write the bytes of a block that is stale, unless the file's is being written.
    pub fn start_fill(&self, block: usize) -> bool {
        let is_free = |word| word & (VALID | IDLE | RESIDENT | FILLING | WRITERS) == RESIDENT;
        let started = self.update(block, |word| is_free(word).then_some(word & !CHANGED | FILLING));
        // Pairs with a reader's second fence.
        fence(Release);
        started.is_some()
    }

    /// Makes the block valid if it `was_read`, and has not changed since the fill began.
    pub fn end_fill(&self, block: usize, was_read: bool) {
        let valid = |word| if was_read && word & CHANGED == 0 { VALID } else { 0 };
        self.update(block, |word| Some(word & !FILLING | valid(word)));
    }

    /// Records that the block has memory.
    pub fn set_resident(&self, block: usize) {
        self.update(block, |word| Some(word | RESIDENT));
    }

    /// Makes a valid block idle.
    pub fn deactivate(&self, block: usize) {
        self.update(block, |word| (word & VALID != 0).then_some(word ^ VALID ^ IDLE));
    }

    /// Makes an idle block valid.
    pub fn activate(&self, block: usize) {
        self.update(block, |word| (word & IDLE != 0).then_some(word ^ IDLE ^ VALID));
    }

    /// Returns whether the caller is now to free the block's memory. A valid one goes only with `force`.
    pub fn evict(&self, block: usize, force: bool) -> bool {
        let keeps = FILLING | if force { 0 } else { VALID };
        let evict = |word| {
            (word & (RESIDENT | keeps) == RESIDENT).then_some(word & !(RESIDENT | VALID | IDLE))
        };
        self.update(block, evict).is_some()
    }
}
