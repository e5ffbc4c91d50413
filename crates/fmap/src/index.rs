//! A sorted, shared array that is searched from an interpolated guess.
//!
//! Extents are spread fairly evenly over a file, so the guess is seldom more than a cache line out.
//! Doubling the step from there keeps the worst case logarithmic.

use std::sync::Arc;

/// Up to this many items are counted instead, which has no branch to mispredict.
const FEW: usize = 16;

/// Something that sits at a file offset.
pub trait Keyed {
    fn key(&self) -> u64;
}

/// At least one item, in rising order of key.
#[derive(Clone, Debug)]
pub struct Index<T> {
    first: u64,
    /// Items per byte, as a fraction of 2^64.
    slope: u64,
    items: Arc<[T]>,
}

impl<T: Keyed> Index<T> {
    pub fn new(items: Arc<[T]>) -> Option<Self> {
        let (first, last) = (items.first()?.key(), items.last()?.key());
        let slope =
            ((items.len() as u128 - 1) << 64).div_ceil(u128::from(last - first).max(1)) as u64;
        Some(Self { first, slope, items })
    }

    #[inline]
    pub fn items(&self) -> &[T] {
        &self.items
    }

    /// The position of the last item at or before `key`; zero if there is none.
    #[inline(always)]
    pub fn floor(&self, key: u64) -> usize {
        let items = &*self.items;
        if items.len() <= FEW {
            return items[1..].iter().filter(|item| item.key() <= key).count();
        }
        let guess = (u128::from(key.saturating_sub(self.first)) * u128::from(self.slope)) >> 64;
        let mut low = (guess as usize).min(items.len() - 1);
        let (mut high, mut step) = (low + 1, 1);
        while low > 0 && items[low].key() > key {
            (low, high, step) = (low.saturating_sub(step), low, step * 2);
        }
        while high < items.len() && items[high].key() <= key {
            (low, high, step) = (high, (high + step).min(items.len()), step * 2);
        }
        low + items[low + 1..high].partition_point(|item| item.key() <= key)
    }
}

impl<T> Keyed for Index<T> {
    #[inline]
    fn key(&self) -> u64 {
        self.first
    }
}
