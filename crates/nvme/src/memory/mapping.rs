//! Making and ending mappings.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::View;

/// The size of a huge page, on a host with 4 KiB pages.
pub const HUGE_PAGE: usize = 2 << 20;

/// The advice that makes huge pages at once.
pub const MADV_COLLAPSE: i32 = 25;

/// The whole pages that `len` bytes from `start` lie in. NVMe and vfio-user align to 4 KiB, and `mmap`
/// and an IOMMU to the host's page, which may be larger.
pub fn pages_around(start: u64, len: usize, page_size: usize) -> Range<u64> {
    let page = page_size as u64;
    start / page * page..(start + len as u64).next_multiple_of(page)
}

/// A mapping, unmapped on drop.
#[derive(Debug)]
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
    /// How far `start` is into its page.
    skip: usize,
}

// SAFETY: the mapping belongs to no thread, and every access assumes concurrent writers.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes zeroed memory whose size is sealed, and the descriptor that shares it.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let fd = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // Room for whole huge pages costs nothing unless they are made.
        let size = if len >= HUGE_PAGE / 2 { len.next_multiple_of(HUGE_PAGE) } else { len };
        rustix::fs::ftruncate(&fd, size as u64)?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&fd, 0, len)?, fd))
    }

    /// Maps part of a file, from any offset, for reading and writing. Touching a part that the file has
    /// since lost raises SIGBUS.
    pub fn map(fd: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        let skip = offset as usize % rustix::param::page_size();
        let (first, whole) = (offset - skip as u64, len.saturating_add(skip));
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let page = unsafe { rustix::mm::mmap(ptr::null_mut(), whole, access, flags, fd, first) }?;
        let mut memory = Self::mapped(page.wrapping_byte_add(skip), len)?;
        memory.skip = skip;
        Ok(memory)
    }

    /// Makes zeroed, page-aligned memory that only this process and the kernel see.
    pub fn private(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Self::mapped(
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?,
            len,
        )
    }

    /// Maps `pieces`, each whole pages of some shared mapping, a second time and side by side.
    pub fn join(pieces: &[View<'_>]) -> io::Result<Self> {
        let is_whole = |piece: &View<'_>| {
            (piece.as_ptr().addr() | piece.len).is_multiple_of(rustix::param::page_size())
        };
        if !pieces.iter().all(is_whole) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let whole = Self::private(pieces.iter().map(|piece| piece.len).sum())?;
        let (mut done, flags) = (0, rustix::mm::MremapFlags::MAYMOVE);
        for piece in pieces {
            // SAFETY: with an old size of zero the piece stays, and the kernel places the copy.
            let copy = unsafe { rustix::mm::mremap(piece.as_ptr().cast(), 0, piece.len, flags) };
            let (copy, len) = (Self::mapped(copy?, piece.len)?, piece.len);
            let (from, to) = (copy.start.as_ptr(), whole.view().slice(done, len).as_ptr());
            // SAFETY: both ranges are ours, and nothing has a view of either.
            match unsafe { rustix::mm::mremap_fixed(from.cast(), len, len, flags, to.cast()) } {
                Ok(_) => std::mem::forget(copy),
                // The kernel may have left a hole in it, which another thread may have filled.
                Err(errno) => {
                    std::mem::forget(whole);
                    return Err(errno.into());
                }
            }
            done += len;
        }
        Ok(whole)
    }

    /// Moves whole huge pages' worth of a shared memory file into huge pages, whatever the machine's
    /// policy for such memory, short of a ban. Its contents stay as they are.
    pub fn collapse(fd: impl AsFd, range: Range<u64>) -> io::Result<()> {
        let len = (range.end - range.start) as usize;
        let room = Self::private(len + HUGE_PAGE)?;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the mapping replaces part of `room`, which nothing else uses, and goes with it. Only
        // the kernel touches it.
        unsafe {
            let start = room.start.as_ptr().add(room.start.align_offset(HUGE_PAGE));
            rustix::mm::mmap(start.cast(), len, access, flags, fd, range.start)?;
            // The kernel leaves alone a huge page's worth in which nothing exists yet.
            for page in (0..len).step_by(HUGE_PAGE) {
                rustix::mm::madvise(start.add(page).cast(), 1, Advice::LinuxPopulateWrite)?;
            }
            match libc::madvise(start.cast(), len, MADV_COLLAPSE) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    fn mapped(start: *mut std::ffi::c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len, skip: 0 })
    }

    /// The address and length that `mmap` knows it by.
    fn pages(&self) -> (*mut std::ffi::c_void, usize) {
        (self.start.as_ptr().wrapping_sub(self.skip).cast(), self.len + self.skip)
    }

    /// Keeps the memory, which may hold other users' data, out of core dumps.
    pub fn exclude_from_dumps(&self) -> io::Result<()> {
        let (start, len) = self.pages();
        // SAFETY: the advice changes no contents, and the range is ours.
        Ok(unsafe { rustix::mm::madvise(start, len, Advice::LinuxDontDump) }?)
    }

    /// Asks for huge pages, which a kernel without them ignores.
    pub fn prefer_huge_pages(&self) {
        let (start, len) = self.pages();
        // SAFETY: the advice changes no contents, and the range is ours.
        let _ = unsafe { rustix::mm::madvise(start, len, Advice::LinuxHugepage) };
    }

    /// All of the memory.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View { start: self.start, len: self.len, memory: PhantomData }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let (start, len) = self.pages();
        // SAFETY: every view borrows `self` and every span owns it, so none is left.
        let _ = unsafe { rustix::mm::munmap(start, len) };
    }
}
