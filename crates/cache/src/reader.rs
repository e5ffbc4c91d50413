//! A client's mapping of a file's cache.
//!
//! Threads read it with no lock, so its addresses stay mapped for the [`Reader`]'s life. A later
//! cache is mapped over the earlier one, and a read that spans the change is a miss. Nothing here
//! allocates.

#![allow(unsafe_code, reason = "mappings that are replaced while they are read")]

use std::cell::Cell;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use byway_nvme::memory::{HUGE_PAGE, View};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::layout::{self, BYTES_AT, WORDS_AT, block_shift, capacity_for};
use crate::protocol::Words;

/// Where the daemon's word and the session's count of hits lie, before the cache.
const DAEMON_BEFORE: usize = 128 << 10;
const HITS_BEFORE: usize = 64 << 10;
const PROT_READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The addresses that this process's readers have reserved, and the most that they may.
static RESERVED: AtomicU64 = AtomicU64::new(0);
const MAX_RESERVED: u64 = 16 << 40;

/// An address that is aligned for huge pages, and in its low bits a generation and a capacity.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Region(u64);

impl Region {
    const SHIFT_BITS: u32 = 6;

    fn new(base: usize, capacity: u64, generation: u64) -> Self {
        let low = (generation << Self::SHIFT_BITS | u64::from(capacity.ilog2())) % HUGE_PAGE as u64;
        Self(base as u64 | low)
    }

    #[inline(always)]
    fn load(from: &AtomicU64) -> Option<Self> {
        Some(Self(from.load(Acquire))).filter(|region| region.0 != 0)
    }

    #[inline(always)]
    fn base(self) -> usize {
        self.0 as usize & !(HUGE_PAGE - 1)
    }

    #[inline(always)]
    fn capacity(self) -> u64 {
        1 << (self.0 % (1 << Self::SHIFT_BITS))
    }

    #[inline(always)]
    fn at(self, before: usize) -> *mut c_void {
        with_exposed_provenance_mut(self.base() - before)
    }

    /// The length of its cache's memory.
    #[inline(always)]
    fn len(self) -> usize {
        BYTES_AT + self.capacity() as usize
    }

    /// Reserves addresses, all of which read as zeros.
    fn reserve(capacity: u64) -> io::Result<Self> {
        let len = DAEMON_BEFORE + BYTES_AT + capacity as usize;
        if RESERVED.load(Relaxed) + len as u64 > MAX_RESERVED {
            return Err(Errno::NOMEM.into());
        }
        // SAFETY: the kernel picks the addresses, and those that are unmapped again are never used.
        unsafe {
            let (flags, room) = (MapFlags::PRIVATE, len + HUGE_PAGE);
            let start = mm::mmap_anonymous(null_mut(), room, ProtFlags::READ, flags)?;
            let base = (start.expose_provenance() + DAEMON_BEFORE).next_multiple_of(HUGE_PAGE);
            let (region, head) =
                (Self::new(base, capacity, 0), base - DAEMON_BEFORE - start.addr());
            let _ = mm::munmap(start, head);
            let _ = mm::munmap(start.byte_add(head + len), HUGE_PAGE - head);
            RESERVED.fetch_add(region.len() as u64, Relaxed);
            Ok(region)
        }
    }
}

/// One open file's view of its cache. It starts with none, and then every read is a miss.
#[derive(Debug, Default)]
pub struct Reader {
    /// The [`Region`] that reads use, or zero.
    current: AtomicU64,
    generation: AtomicU64,
    /// The regions that stay mapped until the drop. A larger cache needs a new one.
    reserved: [AtomicU64; 4],
}

impl Reader {
    /// A thread's hits are counted this many at a time.
    pub const HITS_PER_COUNT: u32 = 256;

    /// One with no cache.
    pub const fn new() -> Self {
        let reserved = [const { AtomicU64::new(0) }; 4];
        Self { current: AtomicU64::new(0), generation: AtomicU64::new(0), reserved }
    }

    /// Whether this process can spare the addresses. A limit on them is the program's to use.
    pub fn has_address_space() -> bool {
        getrlimit(Resource::As).current.is_none()
    }

    /// Maps what the daemon has sent: the cache, its own word and the session's count of hits. Callers
    /// of this and of [`unmap`](Self::unmap) take turns.
    pub fn map(&self, capacity: u64, [cache, daemon, hits]: &[OwnedFd; 3]) -> io::Result<()> {
        self.unmap();
        let capacity = capacity_for(capacity);
        let fits =
            |slot: &&AtomicU64| Region::load(slot).is_none_or(|it| it.capacity() >= capacity);
        let slot = self.reserved.iter().find(fits).ok_or(Errno::NOMEM)?;
        let reserved = Region::load(slot).map_or_else(|| Region::reserve(capacity), Ok)?;
        slot.store(reserved.0, Relaxed);
        let region = Region::new(reserved.base(), capacity, self.generation.fetch_add(1, Relaxed));
        for (fd, before, len, access) in [
            (daemon, DAEMON_BEFORE, size_of::<u32>(), ProtFlags::READ),
            (hits, HITS_BEFORE, size_of::<u64>(), PROT_READ_WRITE),
            (cache, 0, region.len(), ProtFlags::READ),
        ] {
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: the addresses are reserved, and keep the access that a late read may need.
            unsafe { mm::mmap(region.at(before), len, access, flags, fd.as_fd(), 0) }?;
        }
        // SAFETY: the advice changes no contents. A dump would allocate all the sparse memory.
        unsafe { mm::madvise(region.at(0), reserved.len(), Advice::LinuxDontDump) }?;
        self.current.store(region.0, Release);
        Ok(())
    }

    /// Lets go of the cache, whose memory would otherwise outlast a daemon that was killed.
    pub fn unmap(&self) {
        let region = Region(self.current.swap(0, SeqCst));
        if region.0 != 0 {
            let (len, flags) = (region.len(), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: the addresses are reserved, and stay readable.
            let _ = unsafe { mm::mmap_anonymous(region.at(0), len, ProtFlags::READ, flags) };
        }
    }

    /// Whether it has a cache.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.current.load(Relaxed) != 0
    }

    /// `len` bytes at `offset` from a region's cache.
    #[inline(always)]
    fn view(&self, region: Region, offset: isize, len: usize) -> View<'_> {
        // SAFETY: a region that was current stays mapped while `self` lives. Each caller's range is a
        // fixed part of it, or lies within its capacity: the daemon sets no size beyond that. Only
        // the count of hits is written, and its page is always writable.
        unsafe { View::from_raw_parts(region.at(0).wrapping_byte_offset(offset).cast(), len) }
    }

    #[inline(always)]
    fn bytes(&self, region: Region, offset: u64, len: usize) -> View<'_> {
        self.view(region, BYTES_AT as isize + offset as isize, len)
    }

    #[inline(always)]
    fn words(&self, region: Region) -> Words<'_> {
        let daemon = self.view(region, -(DAEMON_BEFORE as isize), size_of::<u32>()).word(0);
        layout::words(self.view(region, 0, BYTES_AT), daemon)
    }

    #[inline(always)]
    fn has_block(&self, region: Region, offset: u64) -> bool {
        layout::has_block(self.view(region, 0, BYTES_AT), offset)
    }

    #[inline(always)]
    fn is_current(&self, region: Region) -> bool {
        fence(Acquire);
        self.current.load(Relaxed) == region.0
    }

    /// Whether a read at `offset` is likely to hit.
    #[inline(always)]
    pub fn may_hit(&self, offset: u64) -> bool {
        Region::load(&self.current).is_some_and(|region| self.has_block(region, offset))
    }

    /// Reads as `pread` does, unless that is a miss. `copy` gets the bytes, and must only copy them:
    /// they count only if a length is returned.
    #[inline]
    pub fn read(&self, offset: u64, len: usize, copy: impl FnOnce(View<'_>)) -> Option<usize> {
        let region = Region::load(&self.current)?;
        let words = self.words(region);
        if offset < words.size() && !self.has_block(region, offset) {
            return None;
        }
        let bytes = |len| if len == 0 { View::EMPTY } else { self.bytes(region, offset, len) };
        words.read(offset, len, |len| copy(bytes(len))).filter(|_| self.is_current(region))
    }

    /// Fills `buffer` and returns true, if that is a hit in one block. It is so short that a processor
    /// can start the next read while this one waits for memory.
    #[inline(always)]
    pub fn read_in_block(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let (Some(region), len) = (Region::load(&self.current), buffer.len()) else { return false };
        let copy = || self.bytes(region, offset, len).copy_to(buffer);
        self.has_block(region, offset)
            && self.words(region).read_in_block(offset, len, copy).is_some()
            && self.is_current(region)
    }

    /// Loads a byte at `offset`, and its block's word. Unlike a prefetch, a load is never dropped for
    /// want of a translation.
    #[inline(always)]
    pub fn touch(&self, offset: u64) {
        if let Some(region) = Region::load(&self.current).filter(|it| offset < it.capacity()) {
            let word = WORDS_AT + (offset as usize >> block_shift()) * size_of::<u64>();
            let _: u64 = self.view(region, word as isize, 8).read(0);
            let _: u32 = self.bytes(region, offset & !3, 4).read(0);
        }
    }

    /// Asks for some bytes to be brought near.
    #[inline(always)]
    pub fn prefetch(&self, offset: u64, len: usize) {
        let end = offset.saturating_add(len as u64);
        if let Some(region) = Region::load(&self.current).filter(|it| end <= it.capacity()) {
            self.bytes(region, offset, len).prefetch(len);
        }
    }

    /// Counts a hit. Returns true when this thread has had [`HITS_PER_COUNT`](Self::HITS_PER_COUNT)
    /// more.
    #[inline(always)]
    pub fn count_hit(&self) -> bool {
        thread_local! {
            static HITS: Cell<u32> = const { Cell::new(0) };
        }
        HITS.set(HITS.get().wrapping_add(1));
        HITS.get().is_multiple_of(Self::HITS_PER_COUNT)
    }

    /// Adds those hits to the daemon's status. Nothing else here writes shared memory.
    pub fn report_hits(&self) {
        if let Some(region) = Region::load(&self.current) {
            let hits = self.view(region, -(HITS_BEFORE as isize), size_of::<u64>()).double_word(0);
            hits.fetch_add(Self::HITS_PER_COUNT.into(), Relaxed);
        }
    }
}

impl Drop for Reader {
    #[inline]
    fn drop(&mut self) {
        for region in self.reserved.iter().map_while(Region::load) {
            // SAFETY: every view borrows `self`.
            let _ = unsafe { mm::munmap(region.at(DAEMON_BEFORE), DAEMON_BEFORE + region.len()) };
            RESERVED.fetch_sub(region.len() as u64, Relaxed);
        }
    }
}
