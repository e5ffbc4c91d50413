//! The L1 and L2 tables, held whole in memory: 8 bytes for each cluster of the disk's used parts.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use zerocopy::big_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::header::Header;
use crate::Function;
use crate::function::{check_range, damaged};

const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
/// The cluster's refcount is one, so it may be written in place.
const COPIED: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const ZERO: u64 = 1;
/// Table entries in a sector, the unit in which they are written back.
const PER_SECTOR: u64 = 64;

/// What an L2 entry says of its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cluster {
    /// It comes from the backing image, or is zeros if there is none.
    Absent,
    /// It is zeros, perhaps with space set aside.
    Zero {
        spare: Option<u64>,
    },
    Data {
        offset: u64,
    },
    /// A deflate stream of at most `len` bytes.
    Compressed {
        offset: u64,
        len: u64,
    },
}

impl Cluster {
    /// The numbers of the file's clusters that it holds a reference to.
    pub fn holds(self, cluster_bits: u32) -> Range<u64> {
        let (offset, len) = match self {
            Self::Absent | Self::Zero { spare: None } => return 0..0,
            Self::Zero { spare: Some(offset) } | Self::Data { offset } => (offset, 1),
            Self::Compressed { offset, len } => (offset, len),
        };
        offset >> cluster_bits..((offset + len - 1) >> cluster_bits) + 1
    }
}

pub(super) struct Map {
    cluster_bits: u32,
    l1_offset: u64,
    l1: Vec<U64>,
    /// One for each L1 entry; empty where that has no table.
    l2: Vec<Vec<U64>>,
    /// Indices of entries that differ from the file's. L2 ones are divided by `PER_SECTOR`.
    changed_l1: BTreeSet<usize>,
    changed_l2: BTreeSet<u64>,
}

/// Reads a table of 64-bit entries.
pub(super) fn read_table(
    file: &mut dyn Function,
    offset: u64,
    entries: u64,
    cluster: u64,
) -> io::Result<Vec<U64>> {
    if !offset.is_multiple_of(cluster) || check_range(file.size(), offset, entries * 8).is_err() {
        return Err(damaged("a qcow2 table is misaligned or outside the file"));
    }
    let mut table = vec![U64::new_zeroed(); entries as usize];
    file.read(table.as_mut_bytes(), offset)?;
    Ok(table)
}

impl Map {
    pub fn load(file: &mut dyn Function, header: &Header) -> io::Result<Self> {
        let cluster = header.cluster();
        let l1 = read_table(file, header.l1_offset.get(), header.l1_entries.get().into(), cluster)?;
        let mut seen = BTreeSet::new();
        let l2 = l1.iter().map(|entry| match entry.get() & OFFSET {
            0 => Ok(Vec::new()),
            offset if seen.insert(offset) => read_table(file, offset, cluster / 8, cluster),
            _ => Err(damaged("a qcow2 L2 table is listed twice")),
        });
        let map = Self {
            cluster_bits: header.cluster_bits.get(),
            l1_offset: header.l1_offset.get(),
            l2: l2.collect::<io::Result<_>>()?,
            l1,
            changed_l1: BTreeSet::new(),
            changed_l2: BTreeSet::new(),
        };
        let misplaced = |entry| match entry {
            Cluster::Data { offset } | Cluster::Zero { spare: Some(offset) } => {
                !offset.is_multiple_of(cluster) || offset >= file.size()
            }
            Cluster::Compressed { offset, .. } => offset >= file.size(),
            _ => false,
        };
        if map.clusters().any(misplaced) {
            return Err(damaged(
                "a qcow2 cluster is misaligned or outside the file, which may be cut short",
            ));
        }
        Ok(map)
    }

    fn split(&self, index: u64) -> (usize, usize) {
        let bits = self.cluster_bits - 3;
        ((index >> bits) as usize, (index & ((1 << bits) - 1)) as usize)
    }

    fn decode(&self, entry: u64) -> Cluster {
        if entry & COMPRESSED != 0 {
            let offset_bits = 62 - (self.cluster_bits - 8);
            let offset = entry & ((1 << offset_bits) - 1);
            let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
            return Cluster::Compressed { offset, len: sectors * 512 - offset % 512 };
        }
        match entry & OFFSET {
            offset if entry & ZERO != 0 => Cluster::Zero { spare: (offset != 0).then_some(offset) },
            0 => Cluster::Absent,
            offset => Cluster::Data { offset },
        }
    }

    pub fn get(&self, index: u64) -> Cluster {
        let (table, slot) = self.split(index);
        self.l2[table].get(slot).map_or(Cluster::Absent, |entry| self.decode(entry.get()))
    }

    /// Every entry of every L2 table.
    pub fn clusters(&self) -> impl Iterator<Item = Cluster> {
        self.l2.iter().flatten().map(|entry| self.decode(entry.get()))
    }

    /// The offsets of the L2 tables.
    pub fn tables(&self) -> impl Iterator<Item = u64> {
        self.l1.iter().map(|entry| entry.get() & OFFSET).filter(|&offset| offset != 0)
    }

    pub fn has_table(&self, index: u64) -> bool {
        !self.l2[self.split(index).0].is_empty()
    }

    /// Makes the zeroed cluster at `offset` the L2 table that covers `index`.
    pub fn add_table(&mut self, index: u64, offset: u64) {
        let table = self.split(index).0;
        self.l1[table].set(offset | COPIED);
        self.l2[table] = vec![U64::ZERO; 1 << (self.cluster_bits - 3)];
        self.changed_l1.insert(table);
    }

    pub fn set(&mut self, index: u64, offset: u64) {
        let (table, slot) = self.split(index);
        self.l2[table][slot].set(offset | COPIED);
        self.changed_l2.insert(index / PER_SECTOR);
    }

    /// Writes the changed entries. Any subset of them may reach the medium first.
    pub fn store(&mut self, file: &mut dyn Function) -> io::Result<()> {
        while let Some(&sector) = self.changed_l2.first() {
            let (table, slot) = self.split(sector * PER_SECTOR);
            let entries = &self.l2[table][slot..slot + PER_SECTOR as usize];
            file.write(entries.as_bytes(), (self.l1[table].get() & OFFSET) + slot as u64 * 8)?;
            self.changed_l2.pop_first();
        }
        while let Some(&table) = self.changed_l1.first() {
            file.write(self.l1[table].as_bytes(), self.l1_offset + table as u64 * 8)?;
            self.changed_l1.pop_first();
        }
        Ok(())
    }
}
