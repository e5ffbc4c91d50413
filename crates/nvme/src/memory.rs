//! Memory that another process can change at any moment.
//!
//! No Rust reference to such memory is handed out, except to atomics. Bytes are copied in and out,
//! so a racing peer can spoil the bytes of a copy, but never a value that was already checked. Every
//! copy acts as relaxed atomic accesses (see `access`), so two threads with views of the same bytes
//! are no more of a data race than two processes are.
//!
//! This module and those under it hold all of the crate's access to mappings.

#![allow(unsafe_code, reason = "the one view of shared mappings")]

mod access;
mod file;
mod mapping;
mod stream;

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use std::sync::atomic::fence;

pub use self::access::dma_barrier;
pub use self::mapping::{HUGE_PAGE, MADV_COLLAPSE, SharedMemory, pages_around};
pub use self::stream::Stream;

/// The size of a cache line.
pub const LINE: usize = 64;

/// A borrowed range of a mapping.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a SharedMemory>,
}

// SAFETY: a view is a shared borrow of a `SharedMemory`, and its safe methods may all race.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// No bytes at all.
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, memory: PhantomData };

    /// A range of a mapping that is managed elsewhere.
    ///
    /// # Safety
    /// It must stay mapped for `'a`, with the access that the view's users need.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        // SAFETY: nothing is mapped at address zero.
        Self { start: unsafe { NonNull::new_unchecked(start) }, len, memory: PhantomData }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the range has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address, for system calls.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// A part of the range, if it lies inside.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| {
            // SAFETY: the offset is inside the mapping or just past it.
            Self { start: unsafe { self.start.add(offset) }, len, memory: PhantomData }
        })
    }

    /// A part of the range. Panics unless it lies inside.
    #[inline]
    #[track_caller]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a range outside shared memory")
    }

    /// Fills `out` from the start of the range.
    #[inline]
    pub fn copy_to(self, out: &mut [u8]) {
        let from = self.slice(0, out.len());
        // SAFETY: both ranges have `out.len()` bytes; `copy` allows them to overlap.
        unsafe { access::copy(from.as_ptr(), out.as_mut_ptr(), out.len()) }
    }

    /// Copies `bytes` to the start of the range.
    #[inline]
    pub fn copy_from(self, bytes: &[u8]) {
        let to = self.slice(0, bytes.len());
        // SAFETY: both ranges have `bytes.len()` bytes; `copy` allows them to overlap.
        unsafe { access::copy(bytes.as_ptr(), to.as_ptr(), bytes.len()) }
    }

    /// Copies `from` to the start of the range.
    #[inline]
    pub fn copy_from_view(self, from: View<'_>) {
        let to = self.slice(0, from.len);
        // SAFETY: both ranges have `from.len` bytes; `copy` allows them to overlap.
        unsafe { access::copy(from.as_ptr(), to.as_ptr(), from.len) }
    }

    /// Sets every byte to zero.
    #[inline]
    pub fn zero(self) {
        // SAFETY: the range is mapped and writable.
        unsafe { access::zero(self.as_ptr(), self.len) }
    }

    /// Copies a value out, once.
    #[inline]
    pub fn read<T: FromBytes>(self, offset: usize) -> T {
        let from = self.slice(offset, size_of::<T>());
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the range is checked, `value` is ours, and any bytes are a `T`.
        unsafe {
            access::load::<T>(from.as_ptr(), value.as_mut_ptr().cast());
            value.assume_init()
        }
    }

    /// Copies a value in.
    #[inline]
    pub fn write<T: IntoBytes + Immutable>(self, offset: usize, value: &T) {
        let to = self.slice(offset, size_of::<T>());
        // SAFETY: the range is checked, and `value` is borrowed and has no padding.
        unsafe { access::store::<T>(value.as_bytes().as_ptr(), to.as_ptr()) }
    }

    /// The atomic word at `offset`. Panics unless it is inside and aligned.
    #[inline]
    pub fn word(self, offset: usize) -> &'a AtomicU32 {
        let word = self.slice(offset, 4).as_ptr().cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned, and mapped for `'a`.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// The atomic double word at `offset`. Panics unless it is inside and aligned.
    #[inline]
    pub fn double_word(self, offset: usize) -> &'a AtomicU64 {
        let word = self.slice(offset, 8).as_ptr().cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned, and mapped for `'a`.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// All the range, as atomic double words. Panics unless it is aligned.
    #[inline]
    pub fn double_words(self) -> &'a [AtomicU64] {
        let first = self.as_ptr().cast::<AtomicU64>();
        assert!(first.is_aligned());
        // SAFETY: the words are aligned, inside the range, and mapped for `'a`.
        unsafe { std::slice::from_raw_parts(first, self.len / size_of::<u64>()) }
    }

    /// Asks for the first `limit` bytes to be brought into the cache.
    #[inline]
    pub fn prefetch(self, limit: usize) {
        self.each_line(limit, access::prefetch::<false>);
    }

    /// Asks for the first `limit` bytes to be taken from other cores' caches, ready for writing.
    #[inline]
    pub fn prefetch_for_write(self, limit: usize) {
        self.each_line(limit, access::prefetch::<true>);
    }

    #[inline]
    fn each_line(self, limit: usize, visit: impl Fn(usize)) {
        let start = self.as_ptr().addr();
        let (mut line, end) = (start & !(LINE - 1), start + self.len.min(limit));
        while line < end {
            visit(line);
            line += LINE;
        }
    }

    /// The bytes as a slice, for memory that only the caller and a peer that it trusts can reach.
    ///
    /// # Safety
    /// Nothing, in any process, may write them while the slice lives: no other view, and no command
    /// in flight.
    #[inline]
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: the range is mapped for `'a`, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// The bytes as a mutable slice.
    ///
    /// # Safety
    /// Nothing else, in any process, may use them while the slice lives: no other view, and no
    /// command in flight.
    #[inline]
    pub unsafe fn as_mut_slice(self) -> &'a mut [u8] {
        // SAFETY: the range is mapped for `'a`, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

/// A range of a mapping that keeps the mapping alive.
#[derive(Clone, Debug)]
pub struct Span {
    view: View<'static>,
    memory: Arc<SharedMemory>,
}

impl From<SharedMemory> for Span {
    fn from(memory: SharedMemory) -> Self {
        let View { start, len, .. } = memory.view();
        let view = View { start, len, memory: PhantomData };
        Self { view, memory: Arc::new(memory) }
    }
}

impl Span {
    /// The range, borrowed.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// A part of the range, if it lies inside.
    pub fn get(&self, offset: usize, len: usize) -> Option<Self> {
        Some(Self { view: self.view.get(offset, len)?, memory: Arc::clone(&self.memory) })
    }

    /// A part of the range. Panics unless it lies inside.
    #[track_caller]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self { view: self.view.slice(offset, len), memory: Arc::clone(&self.memory) }
    }

    /// How many spans share this one's mapping, itself included.
    pub fn sharers(&self) -> usize {
        Arc::strong_count(&self.memory)
    }

    /// Loads the word at `offset`.
    #[inline]
    pub fn load(&self, offset: usize, order: Ordering) -> u32 {
        self.view.word(offset).load(order)
    }

    /// Stores the word at `offset`.
    #[inline]
    pub fn store(&self, offset: usize, value: u32, order: Ordering) {
        self.view.word(offset).store(value, order);
    }

    /// Replaces the word at `offset`, and returns what it held.
    #[inline]
    pub fn swap(&self, offset: usize, value: u32, order: Ordering) -> u32 {
        self.view.word(offset).swap(value, order)
    }
}

#[cfg(test)]
mod tests;
