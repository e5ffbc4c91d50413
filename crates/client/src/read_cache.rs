//! An attached file's view of the daemon's read cache, which it asks for once it has been read a few times.

use std::io::IoSliceMut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use byway_cache::Reader;
use byway_nvme::control::{Reply, Request};
use rustix::fs::OFlags;

use crate::Window;
use crate::blocking::scatter;

/// Mapping a cache costs about as much as this many commands.
const READS_BEFORE_MAPPING: u32 = 16;

/// Callers of [`map`](Self::map) and [`detach`](Self::detach) take turns. A read takes no lock.
#[derive(Debug, Default)]
pub struct ReadCache {
    /// The mapping.
    pub reader: Reader,
    /// Until it is to be mapped; zero if it has been, or is not to be.
    reads_left: AtomicU32,
}

impl ReadCache {
    /// For a file that is not attached. It is all zeros.
    pub const fn new() -> Self {
        Self { reader: Reader::new(), reads_left: AtomicU32::new(0) }
    }

    /// Whether a description with these flags may read through a cache.
    pub fn suits(flags: OFlags) -> bool {
        flags & OFlags::ACCMODE != OFlags::WRONLY
            && !flags.contains(OFlags::DIRECT)
            && Reader::has_address_space()
    }

    /// The file has been attached with these flags.
    pub fn attach(&self, flags: OFlags) {
        self.reader.unmap();
        self.reads_left.store(if Self::suits(flags) { READS_BEFORE_MAPPING } else { 0 }, Relaxed);
    }

    /// Its window is closing.
    pub fn detach(&self) {
        self.reads_left.store(0, Relaxed);
        self.reader.unmap();
    }

    /// Reads into `bufs`, which hold `len` bytes between them, unless that is a miss. Now and then
    /// `note_hits` is told of this thread's hits.
    #[inline(always)]
    pub fn read(
        &self,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
        note_hits: impl FnOnce(u32) + Copy,
    ) -> Option<usize> {
        if matches!(bufs, [_]) && self.read_in_block(offset, &mut bufs[0], note_hits) {
            return Some(len);
        }
        self.read_across_blocks(offset, bufs, len, note_hits)
    }

    /// The same without [`read_in_block`](Self::read_in_block), which the caller has tried or cannot use.
    #[inline(always)]
    pub fn read_across_blocks(
        &self,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
        note_hits: impl FnOnce(u32),
    ) -> Option<usize> {
        let len = self.reader.is_mapped().then(|| self.read_any(offset, bufs, len))??;
        self.count_hit(note_hits);
        Some(len)
    }

    /// The same for a hit in one block, which fills `buffer`. Returns whether it was one.
    #[inline(always)]
    pub fn read_in_block(
        &self,
        offset: u64,
        buffer: &mut [u8],
        note_hits: impl FnOnce(u32),
    ) -> bool {
        let is_hit = self.reader.read_in_block(offset, buffer);
        if is_hit {
            self.count_hit(note_hits);
        }
        is_hit
    }

    #[inline(never)]
    fn read_any(&self, offset: u64, bufs: &mut [IoSliceMut<'_>], len: usize) -> Option<usize> {
        // The kernel refuses a read that would end beyond this.
        offset.checked_add(len as u64).filter(|end| *end <= i64::MAX as u64)?;
        self.reader.read(offset, len, |bytes| scatter(bytes, bufs, 0))
    }

    #[inline(always)]
    fn count_hit(&self, note_hits: impl FnOnce(u32)) {
        if self.reader.count_hit() {
            std::hint::cold_path();
            self.reader.report_hits();
            note_hits(Reader::HITS_PER_COUNT);
        }
    }

    /// Counts a read that goes to the device. Returns true once, when the cache is to be mapped.
    #[inline(always)]
    pub fn note_miss(&self) -> bool {
        self.reads_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }

    /// Asks the daemon for the cache, and with `load` to fill it now. Returns whether it is doing that.
    /// Without a cache, reads only go on missing.
    #[cold]
    pub fn map(&self, window: &Window, load: bool) -> bool {
        let request = Request::Cache { window: window.key.handle().window, load };
        let Ok((Reply::Cache { capacity, is_loading }, fds)) = window.session.call(&request, &[])
        else {
            return false;
        };
        fds.try_into().is_ok_and(|fds| self.reader.map(capacity, &fds).is_ok()) && is_loading
    }
}
