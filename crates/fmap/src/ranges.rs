//! An immutable set of byte ranges.

use std::ops::Range;

use crate::index::Keyed;
use crate::tree::{Cursor, Tree};

impl Keyed for Range<u64> {
    #[inline]
    fn key(&self) -> u64 {
        self.start
    }
}

/// Ranges that neither overlap nor touch. Clones, and the results of [`with`](Self::with), share
/// their memory.
#[derive(Clone, Debug)]
pub struct Ranges(Tree<Range<u64>, 128>);

impl From<Range<u64>> for Ranges {
    fn from(range: Range<u64>) -> Self {
        Self::NONE.with(range)
    }
}

impl Ranges {
    /// The empty set.
    pub const NONE: Self = Self(Tree::Empty);

    /// Whether it has no byte.
    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self.0, Tree::Empty)
    }

    /// How many ranges it has.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// Whether it has any byte of `range`.
    #[inline]
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        !self.is_empty() && self.search(range.start, range.end)
    }

    #[cold]
    fn search(&self, start: u64, end: u64) -> bool {
        let last = self.0.floor(end.saturating_sub(1));
        last.is_some_and(|last| start < last.item.end && last.item.start < end)
    }

    /// Whether it has every byte of `range`.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.gaps(range.clone()).next().is_none()
    }

    /// The same set with `range` added.
    #[must_use]
    pub fn with(&self, range: Range<u64>) -> Self {
        if range.is_empty() {
            return self.clone();
        }
        Self(self.0.update(&range, |old| {
            let first = old.partition_point(|other| other.end < range.start);
            let after = old.partition_point(|other| other.start <= range.end);
            let joined = old[first..after].iter().fold(range.clone(), |joined, other| {
                joined.start.min(other.start)..joined.end.max(other.end)
            });
            [&old[..first], &[joined], &old[after..]].concat()
        }))
    }

    /// Its ranges, in order.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.starting_near(0)
    }

    /// The smallest range that holds them all.
    pub fn hull(&self) -> Option<Range<u64>> {
        Some(self.0.floor(0)?.item.start..self.0.floor(u64::MAX)?.item.end)
    }

    /// The parts of `range` that it lacks, in order.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (mut ranges, Range { mut start, end }) = (self.starting_near(range.start), range);
        let gaps = std::iter::from_fn(move || {
            (start < end).then(|| {
                let next = ranges.next().unwrap_or(end..end);
                let gap = start..next.start.min(end);
                start = start.max(next.end);
                gap
            })
        });
        gaps.filter(|gap| !gap.is_empty())
    }

    fn starting_near(&self, offset: u64) -> impl Iterator<Item = Range<u64>> {
        self.0.floor(offset).into_iter().flat_map(Cursor::iter).cloned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The runs of `value` in `range` of `model`.
    fn runs(model: &[bool], range: Range<u64>, value: bool) -> Vec<Range<u64>> {
        let mut start = range.start;
        let chunks = model[range.start as usize..range.end as usize].chunk_by(|a, b| a == b);
        let runs = chunks.filter_map(|chunk| {
            let run = start..start + chunk.len() as u64;
            start = run.end;
            (chunk[0] == value).then_some(run)
        });
        runs.collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_set_matches_an_array(
            added in prop::collection::vec((0..5000u64, prop_oneof![50 => 0..4u64, 1 => 0..400u64]), 0..900),
            asked in prop::collection::vec((0..5000u64, 1..30u64), 200),
        ) {
            let (mut set, mut model) = (Ranges::NONE, vec![false; 5400]);
            for (start, len) in added {
                set = set.with(start..start + len);
                model[start as usize..][..len as usize].fill(true);
            }
            prop_assert_eq!(set.iter().collect::<Vec<_>>(), runs(&model, 0..5400, true));
            for range in asked.into_iter().map(|(start, len)| start..start + len) {
                let gaps = runs(&model, range.clone(), false);
                prop_assert_eq!(set.overlaps(&range), gaps != [range.clone()]);
                prop_assert_eq!(set.covers(&range), gaps.is_empty());
                prop_assert_eq!(set.gaps(range).collect::<Vec<_>>(), gaps);
            }
        }
    }

    #[test]
    fn ranges_join_across_branches() {
        let set = (0..20_000).fold(Ranges::NONE, |set, n| set.with(2 * n..2 * n + 1));
        assert!(matches!(set.0, Tree::Deep(_)));
        assert_eq!((set.count(), set.hull()), (20_000, Some(0..39_999)));
        assert_eq!(set.gaps(0..u64::MAX).count(), 20_000);
        let set = set.with(3..39_998);
        assert_eq!(set.iter().collect::<Vec<_>>(), [0..1, 2..39_999]);
    }
}
