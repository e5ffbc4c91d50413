//! The active L1 and L2 tables, held whole in memory.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use zerocopy::big_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::header::Header;
use crate::function::{check_range, damaged};
use crate::{Data, Function, Transfer};

/// The bits of a table entry that are an offset in the file.
pub(super) const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
/// The cluster's refcount is one, so it may be written in place.
const COPIED: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
const ZERO: u64 = 1;
/// Words of a table in a sector, the unit in which they are written back.
const PER_SECTOR: usize = 64;
pub(super) const SUBCLUSTERS: u64 = 32;
/// The set of all subclusters.
pub(super) const ALL: u32 = u32::MAX;

/// The part of the file that a table entry points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Host {
    None,
    /// A cluster that nothing else refers to.
    Exclusive(u64),
    /// A cluster that an internal snapshot has too.
    Shared(u64),
    /// A compressed stream of at most `len` bytes.
    Compressed {
        offset: u64,
        len: u64,
    },
}

impl Host {
    fn of_cluster(word: u64) -> Self {
        match word & OFFSET {
            0 => Self::None,
            offset if word & COPIED != 0 => Self::Exclusive(offset),
            offset => Self::Shared(offset),
        }
    }

    /// The numbers of the file's clusters that it holds a reference to.
    pub fn clusters(self, cluster_bits: u32) -> Range<u64> {
        let (offset, len) = match self {
            Self::None => return 0..0,
            Self::Exclusive(offset) | Self::Shared(offset) => (offset, 1),
            Self::Compressed { offset, len } => (offset, len),
        };
        offset >> cluster_bits..((offset + len - 1) >> cluster_bits) + 1
    }
}

/// An L2 entry. A subcluster that is in neither set comes from the backing image. Without extended
/// entries, each set is empty or [`ALL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub host: Host,
    /// The subclusters that `host` holds.
    pub allocated: u32,
    /// The subclusters that read as zeros.
    pub zero: u32,
}

impl Entry {
    pub const UNALLOCATED: Self = Self { host: Host::None, allocated: 0, zero: 0 };
    pub const ZEROS: Self = Self { zero: ALL, ..Self::UNALLOCATED };

    /// `words` is one word, or two for an extended entry.
    pub fn decode(words: &[U64], cluster_bits: u32) -> Self {
        let word = words[0].get();
        if word & COMPRESSED != 0 {
            let offset_bits = 62 - (cluster_bits - 8);
            let offset = word & ((1 << offset_bits) - 1);
            let sectors = ((word & (COMPRESSED - 1)) >> offset_bits) + 1;
            let host = Host::Compressed { offset, len: sectors * 512 - offset % 512 };
            return Self { host, allocated: ALL, zero: 0 };
        }
        let host = Host::of_cluster(word);
        match words.get(1).map(|sets| sets.get()) {
            Some(sets) => Self { host, allocated: sets as u32, zero: (sets >> 32) as u32 },
            None if word & ZERO != 0 => Self { host, ..Self::ZEROS },
            None => Self { host, allocated: if host == Host::None { 0 } else { ALL }, zero: 0 },
        }
    }

    pub fn check(self, cluster: u64, file_size: u64) -> io::Result<()> {
        let is_placed = match self.host {
            Host::None => self.allocated == 0,
            Host::Exclusive(at) | Host::Shared(at) => at.is_multiple_of(cluster) && at < file_size,
            Host::Compressed { offset, .. } => offset < file_size,
        };
        if is_placed && self.allocated & self.zero == 0 {
            return Ok(());
        }
        Err(damaged("a qcow2 cluster is misplaced, or the file is cut short; run `qemu-img check`"))
    }
}

pub(super) struct Map {
    cluster_bits: u32,
    /// Words in an L2 entry.
    width: usize,
    l1: Vec<U64>,
    /// One for each L1 entry; empty where that has no table.
    l2: Vec<Vec<U64>>,
    /// The L1 entries, and the sectors of each L2 table, that differ from the file's.
    changed_l1: BTreeSet<usize>,
    changed_l2: BTreeSet<(usize, usize)>,
}

/// Reads a table of 64-bit words.
pub(super) fn read_table(
    file: &mut dyn Function,
    offset: u64,
    words: u64,
    cluster: u64,
) -> io::Result<Vec<U64>> {
    if !offset.is_multiple_of(cluster) || check_range(file.size(), offset, words * 8).is_err() {
        return Err(damaged(
            "a qcow2 table is misaligned or outside the file; run `qemu-img check`",
        ));
    }
    let mut table = vec![U64::new_zeroed(); words as usize];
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
            _ => Err(damaged("a qcow2 L2 table is listed twice; run `qemu-img check`")),
        });
        let map = Self {
            cluster_bits: header.cluster_bits.get(),
            width: if header.has_subclusters() { 2 } else { 1 },
            l2: l2.collect::<io::Result<_>>()?,
            l1,
            changed_l1: BTreeSet::new(),
            changed_l2: BTreeSet::new(),
        };
        // Taken last, since a writer extends the file before it points an entry there.
        let file_size = file.size();
        let mut tables = map.l2.iter().flat_map(|table| map.decode_all(table));
        tables.try_for_each(|entry| entry.check(cluster, file_size))?;
        drop(tables);
        Ok(map)
    }

    /// The entries of an L2 table of this image.
    pub fn decode_all(&self, table: &[U64]) -> impl Iterator<Item = Entry> {
        table.chunks(self.width).map(|words| Entry::decode(words, self.cluster_bits))
    }

    /// The L2 table that maps the disk's cluster `index`, and the entry's first word in it.
    fn split(&self, index: u64) -> (usize, usize) {
        let (word, bits) = (index * self.width as u64, self.cluster_bits - 3);
        ((word >> bits) as usize, (word & ((1 << bits) - 1)) as usize)
    }

    /// `None` if no L2 table maps the cluster.
    pub fn get(&self, index: u64) -> Option<Entry> {
        let (table, word) = self.split(index);
        Some(Entry::decode(self.l2[table].get(word..word + self.width)?, self.cluster_bits))
    }

    pub fn l1(&self) -> &[U64] {
        &self.l1
    }

    pub fn grow_l1(&mut self, entries: usize) {
        self.l1.resize(entries, U64::ZERO);
        self.l2.resize(entries, Vec::new());
    }

    /// The offset and words of each L2 table.
    pub fn tables(&self) -> impl Iterator<Item = (u64, &[U64])> {
        let tables = self.l1.iter().zip(&self.l2).filter(|(_, words)| !words.is_empty());
        tables.map(|(entry, words)| (entry.get() & OFFSET, &words[..]))
    }

    /// Where the L2 table that maps `index` is.
    pub fn table_host(&self, index: u64) -> Host {
        Host::of_cluster(self.l1[self.split(index).0].get())
    }

    /// Moves the L2 table that maps `index`, if there is one, to the zeroed cluster at `offset`.
    pub fn place_table(
        &mut self,
        file: &mut dyn Function,
        index: u64,
        offset: u64,
    ) -> io::Result<()> {
        let table = self.split(index).0;
        if !self.l2[table].is_empty() {
            file.write(self.l2[table].as_bytes(), offset)?;
        }
        self.l2[table].resize(1 << (self.cluster_bits - 3), U64::ZERO);
        self.l1[table].set(offset | COPIED);
        self.changed_l1.insert(table);
        Ok(())
    }

    /// Sets an entry of an exclusive table. Its host is an exclusive cluster or none.
    pub fn set(&mut self, index: u64, entry: Entry) {
        let (table, word) = self.split(index);
        let host = if let Host::Exclusive(offset) = entry.host { offset | COPIED } else { 0 };
        match &mut self.l2[table][word..word + self.width] {
            [first, sets] => {
                first.set(host);
                sets.set(u64::from(entry.zero) << 32 | u64::from(entry.allocated));
            }
            words => words[0].set(host | if entry.zero == ALL { ZERO } else { 0 }),
        }
        self.changed_l2.insert((table, word / PER_SECTOR));
    }

    /// Checks each entry's COPIED flag against the true refcounts, and sets those that are missing.
    pub fn correct_flags(&mut self, counts: &[u32]) -> io::Result<()> {
        let bits = self.cluster_bits;
        let correct = |word: &mut U64| match Host::of_cluster(word.get()) {
            Host::Exclusive(offset) if counts[(offset >> bits) as usize] > 1 => {
                Err(damaged("two parts of the qcow2 image overlap; run `qemu-img check -r all`"))
            }
            Host::Shared(offset) if counts[(offset >> bits) as usize] == 1 => {
                *word |= COPIED;
                Ok(true)
            }
            _ => Ok(false),
        };
        for (table, (l1, l2)) in self.l1.iter_mut().zip(&mut self.l2).enumerate() {
            if correct(l1)? {
                self.changed_l1.insert(table);
            }
            for (index, word) in l2.iter_mut().enumerate().step_by(self.width) {
                if word.get() & COMPRESSED == 0 && correct(word)? {
                    self.changed_l2.insert((table, index / PER_SECTOR));
                }
            }
        }
        Ok(())
    }

    /// Writes the changed entries. Any subset of them may reach the medium first.
    pub fn store(&mut self, file: &mut dyn Function, header: &Header) -> io::Result<()> {
        let sectors = self.changed_l2.iter().map(|&(table, sector)| {
            let words = &self.l2[table][sector * PER_SECTOR..][..PER_SECTOR];
            let offset = (self.l1[table].get() & OFFSET) + sector as u64 * 512;
            Transfer::new(offset, Data::Write(words.as_bytes()))
        });
        let mut sectors: Vec<_> = sectors.collect();
        if !sectors.is_empty() {
            file.transfer(&mut sectors);
        }
        sectors.into_iter().try_for_each(|sector| sector.result)?;
        self.changed_l2.clear();
        while let Some(&table) = self.changed_l1.first() {
            file.write(self.l1[table].as_bytes(), header.l1_offset.get() + table as u64 * 8)?;
            self.changed_l1.pop_first();
        }
        Ok(())
    }
}
