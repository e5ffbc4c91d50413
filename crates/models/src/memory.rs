//! Shared memory in which loom sees every access, and reports plain ones that race.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::Cell;
use loom::sync::atomic::AtomicU32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use byway_nvme::memory::LINE;
pub use loom::sync::atomic::fence;

/// A word, as atomic accesses see it and as plain ones do.
#[derive(Debug, Default)]
struct Word {
    atomic: AtomicU32,
    plain: Cell<u32>,
}

/// A range of words. It stands in for the real `Span` and for its `View`.
#[derive(Clone, Debug)]
pub struct Span(Vec<Arc<Word>>);

#[allow(missing_docs, clippy::len_without_is_empty, reason = "the real memory's methods")]
impl Span {
    #[allow(clippy::arc_with_non_send_sync, reason = "loom's threads share one real thread")]
    pub fn zeroed(len: usize) -> Self {
        Self((0..len / 4).map(|_| Arc::default()).collect())
    }

    pub fn view(&self) -> &Self {
        self
    }

    pub fn len(&self) -> usize {
        self.0.len() * 4
    }

    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self(self.0[offset / 4..][..len / 4].into())
    }

    pub fn prefetch(&self, _limit: usize) {}

    pub fn prefetch_for_write(&self, _limit: usize) {}

    pub fn read<T: FromBytes>(&self, offset: usize) -> T {
        let words = self.slice(offset, size_of::<T>()).0;
        let words: Vec<u32> = words.iter().map(|word| word.plain.get()).collect();
        T::read_from_bytes(words.as_bytes()).expect("whole words")
    }

    pub fn write<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        for (word, bytes) in self.0[offset / 4..].iter().zip(value.as_bytes().as_chunks().0) {
            word.plain.set(u32::from_ne_bytes(*bytes));
        }
    }

    pub fn load(&self, offset: usize, order: Ordering) -> u32 {
        self.0[offset / 4].atomic.load(order)
    }

    pub fn store(&self, offset: usize, value: u32, order: Ordering) {
        let word = &self.0[offset / 4];
        if order == Ordering::Release {
            // A word that publishes others may be copied out along with them.
            word.plain.set(value);
            word.atomic.store(value, order);
        } else {
            // Loom does not order a plain store after another thread's swap, as hardware must.
            word.atomic.swap(value, order);
        }
    }

    pub fn swap(&self, offset: usize, value: u32, order: Ordering) -> u32 {
        self.0[offset / 4].atomic.swap(value, order)
    }
}
