//! A [`Binding`]'s reads that hit the read cache.

use std::io::IoSliceMut;

use byway_cache::Reader;
use byway_route::Policy;

use super::Binding;

impl Binding {
    /// Reads into `bufs`, which hold `len` bytes between them, unless that is a miss.
    #[inline(always)]
    pub fn read_cached(
        &self,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Option<usize> {
        self.cache.read(offset, bufs, len, |hits| self.note_hits(hits))
    }

    /// The same, for a caller that has tried [`read_in_block`](Self::read_in_block) or cannot use it.
    #[inline(always)]
    pub fn read_across_blocks(
        &self,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Option<usize> {
        self.cache.read_across_blocks(offset, bufs, len, |hits| self.note_hits(hits))
    }

    /// Fills `buffer` and returns true, if that is a hit in one block.
    #[inline(always)]
    pub fn read_in_block(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.cache.read_in_block(offset, buffer, |hits| self.note_hits(hits))
    }

    #[inline(never)]
    fn note_hits(&self, hits: u32) {
        if let Some(mut policy) = self.policy.try_lock() {
            policy.note_hits(hits);
        }
    }

    /// The mapping of its cache.
    #[inline(always)]
    pub fn cache(&self) -> &Reader {
        &self.cache.reader
    }

    /// Counts a read that has missed. Returns whether the caller is to [`map_cache`](Self::map_cache).
    #[inline(always)]
    pub fn wants_cache(&self) -> bool {
        self.cache.note_miss()
    }

    /// The same, for a caller that can wait a moment for the daemon.
    #[inline(always)]
    pub fn note_miss(&self) {
        if self.wants_cache() {
            self.map_cache();
        }
    }

    /// Asks the daemon for the file's cache.
    #[cold]
    pub fn map_cache(&self) {
        let placement = self.placement.upgradable_read();
        let load = self.with_policy(|policy| policy.awaits_cache()) == Some(true);
        if placement.window.as_ref().is_some_and(|window| !self.cache.map(window, load)) {
            self.with_policy(Policy::note_cache_refused);
        }
    }
}
