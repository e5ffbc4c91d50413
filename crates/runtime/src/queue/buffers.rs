//! A queue's buffers, lent to the caller or to the device, never to both.

#![allow(unsafe_code, reason = "lends shared memory as slices")]

use std::io;
use std::os::fd::OwnedFd;

use byway_client::fork::PrivateInChild;
use byway_nvme::memory::{LINE, SharedMemory, Span, View};

/// Equal buffers in one mapping.
#[derive(Debug)]
pub struct Buffers {
    pub memory: Span,
    pub fd: OwnedFd,
    len: usize,
    stride: usize,
    lent: Box<[bool]>,
    _private: PrivateInChild,
}

impl Buffers {
    pub fn new(count: usize, len: usize) -> io::Result<Self> {
        // A buffer of whole sectors or pages is aligned to them, and none shares a cache line.
        let stride = len.next_multiple_of(LINE);
        let (memory, fd) = SharedMemory::create(
            "byway-buffers",
            (count * stride).max(1).next_multiple_of(rustix::param::page_size()),
        )?;
        let (memory, lent) = (Span::from(memory), vec![false; count].into());
        Ok(Self { _private: PrivateInChild::new(&memory), memory, fd, len, stride, lent })
    }

    /// The same bytes in memory of their own, with no buffer lent.
    pub fn duplicate(&self) -> io::Result<Self> {
        let copy = Self::new(self.lent.len(), self.len)?;
        copy.memory.view().copy_from_view(self.memory.view());
        Ok(copy)
    }

    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.len
    }

    /// Gives a buffer to the device, and returns a view of it, whose address is its IOVA.
    #[inline]
    pub fn lend(&mut self, slot: usize) -> View<'_> {
        self.lent[slot] = true;
        self.memory.view().slice(slot * self.stride, self.len)
    }

    pub fn is_lent(&self, slot: usize) -> bool {
        self.lent[slot]
    }

    /// The buffers that the device or the kernel has.
    pub fn lent_slots(&self) -> Vec<usize> {
        (0..self.lent.len()).filter(|slot| self.lent[*slot]).collect()
    }

    /// Takes a buffer back from a command that has completed, or can no longer run.
    #[inline]
    pub fn take_back(&mut self, slot: usize) {
        self.lent[slot] = false;
    }

    #[inline]
    #[track_caller]
    fn own(&self, slot: usize) -> View<'_> {
        assert!(!self.lent[slot], "slot {slot} is in flight");
        self.memory.view().slice(slot * self.stride, self.len)
    }

    #[inline]
    #[track_caller]
    pub fn get(&self, slot: usize) -> &[u8] {
        // SAFETY: the device writes only buffers that are lent, and lending needs `&mut self`.
        unsafe { self.own(slot).as_slice() }
    }

    #[inline]
    #[track_caller]
    pub fn get_mut(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: as in `get`, and `&mut self` rules out any other slice.
        unsafe { self.own(slot).as_mut_slice() }
    }
}
