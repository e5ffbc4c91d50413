//! An immutable map from file offsets to device addresses.

use std::ops::Range;

use crate::index::{Index, Keyed};

/// Extents to a leaf. An update copies a leaf or two and the list of leaves.
const LEAF: usize = 128;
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
pub struct Extents(Option<Index<Index<Entry>>>);

impl Extents {
    /// Looks up an offset, in logarithmic time at worst.
    #[inline(always)]
    pub fn at(&self, offset: u64) -> Run {
        let hole = |end: u64| Run { address: None, len: end - offset, shared: false };
        let Some(root) = &self.0 else { return hole(u64::MAX) };
        let leaf_at = root.floor(offset);
        let leaf = &root.items()[leaf_at];
        let entry_at = leaf.floor(offset);
        let extent = leaf.items()[entry_at].extent();
        if offset < extent.offset {
            hole(extent.offset)
        } else if offset < extent.end() {
            let address = Some(extent.address + (offset - extent.offset));
            Run { address, len: extent.end() - offset, shared: extent.shared }
        } else {
            let next = leaf.items().get(entry_at + 1).map(Keyed::key);
            hole(next.or_else(|| root.items().get(leaf_at + 1).map(Keyed::key)).unwrap_or(u64::MAX))
        }
    }

    /// The same map with `range` described by `fresh`, which is in order and inside it.
    #[must_use]
    pub fn replace(&self, range: Range<u64>, fresh: &[Extent]) -> Self {
        let leaves = self.leaves();
        // One more leaf on the left lets a new extent join its neighbour, and small leaves merge.
        let touched = self.0.as_ref().map_or(0..0, |root| {
            root.floor(range.start).saturating_sub(1)..root.floor(range.end) + 1
        });
        let old =
            || leaves[touched.clone()].iter().flat_map(Index::items).map(|entry| entry.extent());
        let before = old().filter_map(|extent| extent.within(0..range.start));
        let after = old().filter_map(|extent| extent.within(range.end..u64::MAX));
        let entries = pack(before.chain(fresh.iter().copied()).chain(after));
        let per_leaf = entries.len().div_ceil(entries.len().div_ceil(LEAF).max(1)).max(1);
        let rebuilt = entries.chunks(per_leaf).filter_map(|chunk| Index::new(chunk.into()));
        let all = leaves[..touched.start]
            .iter()
            .cloned()
            .chain(rebuilt)
            .chain(leaves[touched.end..].iter().cloned());
        Self(Index::new(all.collect()))
    }

    /// How many extents there are.
    pub fn count(&self) -> usize {
        self.leaves().iter().map(|leaf| leaf.items().len()).sum()
    }

    /// The heap memory that the map takes.
    pub fn memory_bytes(&self) -> usize {
        let counts = 2 * size_of::<usize>();
        self.count() * size_of::<Entry>()
            + self.leaves().len() * (size_of::<Index<Entry>>() + counts)
    }

    fn leaves(&self) -> &[Index<Entry>] {
        self.0.as_ref().map_or(&[], Index::items)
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
