//! An immutable map from file offsets to device addresses.

use std::ops::Range;

use crate::index::Keyed;
use crate::tree::Tree;

const SECTOR_SHIFT: u32 = 9;
const LEN_BITS: u32 = 22;
/// The longest extent that one entry holds.
const MAX_LEN: u64 = 1 << (LEN_BITS + SECTOR_SHIFT - 1);

/// Written blocks of a file. Every field counts bytes, and is a multiple of 512.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts in the file.
    pub offset: u64,
    /// Its length.
    pub len: u64,
    /// Where it starts on the file system's device.
    pub address: u64,
    /// Whether another file uses the blocks too, so that they must not be written.
    pub shared: bool,
}

impl Extent {
    /// The first address that a table cannot hold: 1 PiB.
    pub const ADDRESS_LIMIT: u64 = 1 << (63 - LEN_BITS + SECTOR_SHIFT);

    fn end(self) -> u64 {
        self.offset + self.len
    }

    /// The part that lies in `range`.
    pub(crate) fn within(self, range: Range<u64>) -> Option<Self> {
        let (offset, end) = (self.offset.max(range.start), self.end().min(range.end));
        (offset < end).then(|| Self {
            offset,
            len: end - offset,
            address: self.address + (offset - self.offset),
            ..self
        })
    }
}

/// An extent in 16 bytes.
#[derive(Clone, Copy, Debug)]
struct Entry {
    offset: u64,
    /// From the top: 41 bits of address and 22 of length, in sectors, and the shared bit.
    packed: u64,
}

impl Entry {
    fn new(extent: Extent) -> Self {
        let sectors = (extent.address >> SECTOR_SHIFT) << LEN_BITS | extent.len >> SECTOR_SHIFT;
        Self { offset: extent.offset, packed: sectors << 1 | u64::from(extent.shared) }
    }

    #[inline]
    fn extent(self) -> Extent {
        Extent {
            offset: self.offset,
            len: (self.packed >> 1 & ((1 << LEN_BITS) - 1)) << SECTOR_SHIFT,
            address: self.packed >> (LEN_BITS + 1) << SECTOR_SHIFT,
            shared: self.packed & 1 == 1,
        }
    }
}

impl Keyed for Entry {
    #[inline]
    fn key(&self) -> u64 {
        self.offset
    }
}

/// What lies at an offset, and for how many bytes it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The device address of the offset, or `None` where the file reads as zeros.
    pub address: Option<u64>,
    /// The bytes from the offset to the end of the extent or hole.
    pub len: u64,
    /// Whether another file uses the blocks too.
    pub shared: bool,
}

/// A file's extents. Clones, and the results of [`replace`](Self::replace), share their memory.
#[derive(Clone, Debug, Default)]
pub struct Extents(Tree<Entry, 1024>);

impl Extents {
    /// Looks up an offset, in logarithmic time at worst.
    #[inline(always)]
    pub fn at(&self, offset: u64) -> Run {
        let hole = |end: u64| Run { address: None, len: end - offset, shared: false };
        let Some(cursor) = self.0.floor(offset) else { return hole(u64::MAX) };
        let extent = cursor.item.extent();
        if offset < extent.offset {
            hole(extent.offset)
        } else if offset < extent.end() {
            let address = Some(extent.address + (offset - extent.offset));
            Run { address, len: extent.end() - offset, shared: extent.shared }
        } else {
            hole(cursor.next_key().unwrap_or(u64::MAX))
        }
    }

    /// Whether `range`, which is not empty, has no written block.
    pub fn is_hole(&self, range: &Range<u64>) -> bool {
        let run = self.at(range.start);
        run.address.is_none() && run.len >= range.end - range.start
    }

    /// The same map with `range` described by `fresh`, which is in order and inside it.
    #[must_use]
    pub fn replace(&self, range: Range<u64>, fresh: &[Extent]) -> Self {
        Self(self.0.update(&range, |old| {
            let old = || old.iter().map(|entry| entry.extent());
            let before = old().filter_map(|extent| extent.within(0..range.start));
            let after = old().filter_map(|extent| extent.within(range.end..u64::MAX));
            pack(before.chain(fresh.iter().copied()).chain(after))
        }))
    }

    /// How many extents there are.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// The heap memory that the map takes.
    pub fn memory_bytes(&self) -> usize {
        self.0.memory_bytes()
    }
}

/// Joins extents that continue each other, and splits those too long for an entry.
fn pack(extents: impl Iterator<Item = Extent>) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for mut extent in extents {
        let continues = |entry: &mut Entry| {
            let last = entry.extent();
            last.end() == extent.offset
                && last.address + last.len == extent.address
                && last.shared == extent.shared
        };
        if let Some(last) = entries.pop_if(continues).map(Entry::extent) {
            extent = Extent { len: last.len + extent.len, ..last };
        }
        let starts = (extent.offset..extent.end()).step_by(MAX_LEN as usize);
        entries.extend(
            starts.filter_map(|start| extent.within(start..start + MAX_LEN)).map(Entry::new),
        );
    }
    entries
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BLOCKS: u64 = 2000;

    fn block(at: u64, address: u64) -> Extent {
        Extent {
            offset: at * 512,
            len: 512,
            address: address * 512,
            shared: address.is_multiple_of(7),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn updates_match_an_array(
            updates in prop::collection::vec((0..BLOCKS, 0..900u64, 1..5u64, 1..3u64, 0..5000u64), 1..20),
        ) {
            let (mut extents, mut model) = (Extents::default(), vec![None; BLOCKS as usize]);
            for (start, len, gap, stride, base) in updates {
                let end = (start + len).min(BLOCKS);
                let fresh: Vec<_> = (start..end).filter(|at| at % gap == 0).map(|at| block(at, base + at * stride)).collect();
                model[start as usize..end as usize].fill(None);
                for extent in &fresh {
                    model[extent.offset as usize / 512] = Some((extent.address, extent.shared));
                }
                extents = extents.replace(start * 512..end * 512, &fresh);
            }
            for at in 0..BLOCKS {
                let run = extents.at(at * 512 + 3);
                let last = (at + (run.len + 2) / 512).min(BLOCKS - 1);
                for seen in [at, last] {
                    let expected = run.address.map(|address| (address - 3 + (seen - at) * 512, run.shared));
                    prop_assert_eq!(model[seen as usize], expected);
                }
            }
        }
    }

    #[test]
    fn a_table_of_several_branches_is_updated_at_and_across_their_edges() {
        const COUNT: u64 = 140_000;
        let all: Vec<_> = (0..COUNT).map(|n| block(2 * n, 3 * n)).collect();
        let mut extents = Extents::default().replace(0..u64::MAX, &all);
        assert!(matches!(extents.0, Tree::Deep(_)));
        let mut model: Vec<_> =
            (0..2 * COUNT).map(|at| (at % 2 == 0).then_some(at / 2 * 3)).collect();
        for (start, len) in (0..40).map(|n| (n * 6997, if n % 13 == 5 { 40_000 } else { n })) {
            let end = (start + len + 1).min(2 * COUNT);
            extents = extents.replace(start * 512..end * 512, &[block(start, start)]);
            model[start as usize..end as usize].fill(None);
            model[start as usize] = Some(start);
        }
        let mut next_block = u64::MAX;
        for (at, address) in model.into_iter().enumerate().rev() {
            let (offset, run) = (at as u64 * 512, extents.at(at as u64 * 512));
            assert_eq!(run.address, address.map(|address| address * 512));
            match address {
                Some(_) => next_block = offset,
                None => assert_eq!(offset + run.len, next_block),
            }
        }
    }

    #[test]
    fn huge_offsets_lengths_and_addresses_survive_packing() {
        let extent = Extent {
            offset: 1 << 62,
            len: 5 << 30,
            address: Extent::ADDRESS_LIMIT - (5 << 30),
            shared: false,
        };
        let extents = Extents::default().replace(0..u64::MAX, &[block(0, 1), extent]);
        let last = extents.at(extent.end() - 1);
        assert_eq!((last.address, last.len), (Some(Extent::ADDRESS_LIMIT - 1), 1));
        assert_eq!(extents.at(512), Run { address: None, len: (1 << 62) - 512, shared: false });
    }

    #[test]
    fn a_table_grown_an_extent_at_a_time_stays_small() {
        let mut extents = Extents::default();
        for at in (0..6000).step_by(2) {
            extents = extents.replace(at * 512..u64::MAX, &[block(at, at * 3)]);
        }
        assert_eq!(extents.count(), 3000);
        assert!(extents.memory_bytes() < 3000 * 18, "{}", extents.memory_bytes());
    }
}
