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

use crate::layout::{Capacity, block_shift};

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

    fn new(base: usize, capacity: Capacity, generation: u64) -> Self {
        let low = (generation << Self::SHIFT_BITS | u64::from(capacity.shift)) % HUGE_PAGE as u64;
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
    fn capacity(self) -> Capacity {
        Capacity::from_shift(self.0 as u32 % (1 << Self::SHIFT_BITS))
    }

    #[inline(always)]
    fn at(self, before: usize) -> *mut c_void {
        with_exposed_provenance_mut(self.base() - before)
    }

    /// The length of all its addresses, from [`DAEMON_BEFORE`].
    fn len(self) -> usize {
        DAEMON_BEFORE + self.capacity().memory_len()
    }

    /// Reserves addresses, all of which read as zeros.
    fn reserve(capacity: Capacity) -> io::Result<Self> {
        if RESERVED.load(Relaxed) + capacity.bytes() > MAX_RESERVED {
            return Err(Errno::NOMEM.into());
        }
        let len = (DAEMON_BEFORE + capacity.memory_len()).next_multiple_of(HITS_BEFORE);
        // SAFETY: the kernel picks the addresses, and those that are unmapped again are never used.
        unsafe {
            let (flags, room) = (MapFlags::PRIVATE, len + HUGE_PAGE);
            let start = mm::mmap_anonymous(null_mut(), room, ProtFlags::READ, flags)?;
            let base = (start.expose_provenance() + DAEMON_BEFORE).next_multiple_of(HUGE_PAGE);
            let (region, head) =
                (Self::new(base, capacity, 0), base - DAEMON_BEFORE - start.addr());
            let _ = mm::munmap(start, head);
            let _ = mm::munmap(start.byte_add(head + len), HUGE_PAGE - head);
            RESERVED.fetch_add(capacity.bytes(), Relaxed);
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
        let capacity = Capacity::at_least(capacity);
        let fits =
            |slot: &&AtomicU64| Region::load(slot).is_none_or(|it| it.capacity() >= capacity);
        let slot = self.reserved.iter().find(fits).ok_or(Errno::NOMEM)?;
        let reserved = Region::load(slot).map_or_else(|| Region::reserve(capacity), Ok)?;
        slot.store(reserved.0, Relaxed);
        let region = Region::new(reserved.base(), capacity, self.generation.fetch_add(1, Relaxed));
        for (fd, before, len, access) in [
            (daemon, DAEMON_BEFORE, size_of::<u32>(), ProtFlags::READ),
            (hits, HITS_BEFORE, size_of::<u64>(), PROT_READ_WRITE),
            (cache, 0, capacity.memory_len(), ProtFlags::READ),
        ] {
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: the addresses are reserved, and keep the access that a late read may need.
            unsafe { mm::mmap(region.at(before), len, access, flags, fd.as_fd(), 0) }?;
        }
        // SAFETY: the advice changes no contents. A dump would allocate all the sparse memory.
        unsafe { mm::madvise(region.at(DAEMON_BEFORE), reserved.len(), Advice::LinuxDontDump) }?;
        self.current.store(region.0, Release);
        Ok(())
    }

    /// Lets go of the cache, whose memory would otherwise outlast a daemon that was killed.
    pub fn unmap(&self) {
        let region = Region(self.current.swap(0, SeqCst));
        if region.0 != 0 {
            let (len, flags) =
                (region.capacity().memory_len(), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: the addresses are reserved, and stay readable.
            let _ = unsafe { mm::mmap_anonymous(region.at(0), len, ProtFlags::READ, flags) };
        }
    }

    /// Whether it has a cache.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.current.load(Relaxed) != 0
    }

    #[inline(always)]
    fn view(&self, region: Region, before: usize, len: usize) -> View<'_> {
        // SAFETY: every caller's range lies in a region that was current, which stays mapped while
        // `self` lives. Only the count of hits is written, and its page is always writable.
        unsafe { View::from_raw_parts(region.at(before).cast(), len) }
    }

    #[inline(always)]
    fn memory(&self) -> Option<(Region, View<'_>)> {
        let region = Region::load(&self.current)?;
        Some((region, self.view(region, 0, region.capacity().memory_len())))
    }

    /// Whether a read at `offset` is likely to hit.
    #[inline(always)]
    pub fn may_hit(&self, offset: u64) -> bool {
        self.memory().is_some_and(|(region, memory)| region.capacity().has_block(memory, offset))
    }

    /// Reads as `pread` does, unless that is a miss. `copy` gets the bytes, and must only copy them:
    /// they count only if a length is returned.
    #[inline(always)]
    pub fn read(&self, offset: u64, len: usize, copy: impl FnOnce(View<'_>)) -> Option<usize> {
        let (region, memory) = self.memory()?;
        let daemon = self.view(region, DAEMON_BEFORE, size_of::<u32>()).word(0);
        let words = region.capacity().words(memory, daemon);
        if !region.capacity().has_block(memory, offset) && offset < words.size() {
            return None;
        }
        let len = words.read(offset, len, |len| {
            copy(memory.get(offset as usize, len).unwrap_or(View::EMPTY));
        })?;
        fence(Acquire);
        (self.current.load(Relaxed) == region.0).then_some(len)
    }

    /// Asks for the bytes of a range to be brought near, and the word of its first block.
    #[inline(always)]
    pub fn prefetch(&self, offset: u64, len: usize) {
        if let Some((region, memory)) = self.memory()
            && let Some(bytes) = memory.get(offset as usize, len)
        {
            let word = region.capacity().bytes() as usize + (offset as usize >> block_shift()) * 8;
            memory.get(word, 1).unwrap_or(View::EMPTY).prefetch(1);
            bytes.prefetch(len);
        }
    }

    /// Counts a hit. Returns true when this thread has had [`HITS_PER_COUNT`](Self::HITS_PER_COUNT)
    /// more, and only then writes shared memory, for the daemon's status.
    #[inline(always)]
    pub fn count_hit(&self) -> bool {
        thread_local! {
            static HITS: Cell<u32> = const { Cell::new(0) };
        }
        HITS.set(HITS.get().wrapping_add(1));
        let is_due = HITS.get().is_multiple_of(Self::HITS_PER_COUNT);
        if is_due && let Some(region) = Region::load(&self.current) {
            let hits = self.view(region, HITS_BEFORE, size_of::<u64>()).double_word(0);
            hits.fetch_add(Self::HITS_PER_COUNT.into(), Relaxed);
        }
        is_due
    }
}

impl Drop for Reader {
    #[inline]
    fn drop(&mut self) {
        for region in self.reserved.iter().map_while(Region::load) {
            // SAFETY: every view borrows `self`.
            let _ = unsafe { mm::munmap(region.at(DAEMON_BEFORE), region.len()) };
            RESERVED.fetch_sub(region.capacity().bytes(), Relaxed);
        }
    }
}
