//! Allocation of the image file's clusters, and their refcounts.
//!
//! Clusters come from the end of the file, in runs that are zeroed, counted and flushed before any is
//! used. So a first write costs no refcount update, and a crash can only leave counts too high. The
//! next writable open recounts the references and corrects them.

use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U64};

use super::header::Header;
use super::map::{Cluster, Map, read_table};
use crate::Function;
use crate::function::{damaged, pieces, read_vec};

/// A run doubles from a few clusters up to this many bytes.
const LONGEST_RUN: u64 = 32 << 20;
/// QEMU's limit on the refcount table.
const MAX_TABLE_BYTES: u64 = 8 << 20;

pub(super) struct Space {
    cluster: u64,
    /// Offsets of the refcount blocks.
    table: Vec<U64>,
    /// The refcount of each cluster of the file.
    counts: Vec<U16>,
    /// Reserved clusters that nothing uses yet.
    run: Range<u64>,
    next_run_len: u64,
    /// A reservation failed half way, so memory and the file disagree until the next open.
    broken: bool,
}

impl Space {
    /// Counts every reference, refuses an image in which a write could land on something else, and
    /// gives back what a crash leaked.
    pub fn load(file: &mut dyn Function, header: &Header, map: &Map) -> io::Result<Self> {
        let (cluster, bits) = (header.cluster(), header.cluster_bits.get());
        let table_len = u64::from(header.refcount_table_clusters.get()) * cluster;
        if table_len > MAX_TABLE_BYTES {
            return Err(damaged("the qcow2 refcount table is too large"));
        }
        let table = read_table(file, header.refcount_table_offset.get(), table_len / 8, cluster)?;
        let blocks = || table.iter().map(|entry| entry.get()).filter(|&offset| offset != 0);
        if blocks().any(|offset| !offset.is_multiple_of(cluster) || offset >= file.size()) {
            return Err(damaged("a qcow2 refcount block is misaligned or outside the file"));
        }

        let span = |offset: u64, len: u64| offset >> bits..(offset + len).div_ceil(cluster);
        let l1_len = u64::from(header.l1_entries.get()) * 8;
        let metadata = [
            span(0, 1),
            span(header.l1_offset.get(), l1_len),
            span(header.refcount_table_offset.get(), table_len),
        ]
        .into_iter()
        .chain(blocks().chain(map.tables()).map(|offset| span(offset, 1)));
        let sole = || {
            let plain = map.clusters().filter(|entry| !matches!(entry, Cluster::Compressed { .. }));
            plain.map(|entry| entry.holds(bits))
        };
        let packed = map.clusters().filter(|entry| matches!(entry, Cluster::Compressed { .. }));
        let mut counts = Vec::<U16>::new();
        let mut count = |number: u64| {
            counts.resize(counts.len().max(number as usize + 1), U16::ZERO);
            let count = &mut counts[number as usize];
            count.set(count.get().saturating_add(1));
            count.get()
        };
        packed.flat_map(|entry| entry.holds(bits)).for_each(|number| _ = count(number));
        if metadata.chain(sole()).flatten().any(|number| count(number) > 1) {
            return Err(damaged("two parts of the qcow2 image overlap; run `qemu-img check`"));
        }

        let end = counts.len() as u64;
        let mut space =
            Self { cluster, table, counts, run: end..end, next_run_len: 4, broken: false };
        space.correct_counts(file)?;
        if file.size() != end * cluster {
            file.resize(end * cluster)?;
        }
        file.flush()?;
        Ok(space)
    }

    fn per_block(&self) -> u64 {
        self.cluster / 2
    }

    fn correct_counts(&mut self, file: &mut dyn Function) -> io::Result<()> {
        let mut wanted = self.counts.chunks(self.per_block() as usize);
        for offset in self.table.iter().map(|entry| entry.get()) {
            let mut block = wanted.next().unwrap_or_default().as_bytes().to_vec();
            if offset == 0 {
                if block.iter().any(|&byte| byte != 0) {
                    return Err(damaged(
                        "a qcow2 refcount block is missing; run `qemu-img check -r all`",
                    ));
                }
                continue;
            }
            block.resize(self.cluster as usize, 0);
            if read_vec(file, offset, self.cluster)? != block {
                // What the counts were worked out from must not be lost after them.
                file.flush()?;
                file.write(&block, offset)?;
            }
        }
        match wanted.next() {
            Some(_) => {
                Err(damaged("the qcow2 refcount table is too short; run `qemu-img check -r all`"))
            }
            None => Ok(()),
        }
    }

    fn store_counts(&self, file: &mut dyn Function, numbers: Range<u64>) -> io::Result<()> {
        pieces(numbers.start, numbers.end - numbers.start, self.per_block()).try_for_each(|piece| {
            let block = self.table[(piece.offset / self.per_block()) as usize].get();
            let counts = &self.counts[piece.offset as usize..][..piece.len];
            file.write(counts.as_bytes(), block + piece.offset % self.per_block() * 2)
        })
    }

    /// Returns the offset of a cluster that is zeros on the medium.
    pub fn allocate(&mut self, file: &mut dyn Function, header: &mut Header) -> io::Result<u64> {
        if self.run.is_empty() {
            // A nearly full file system may still have room for a short run.
            self.reserve(file, header).or_else(|error| {
                self.next_run_len = 1;
                if self.broken { Err(error) } else { self.reserve(file, header) }
            })?;
        }
        self.run.start += 1;
        Ok((self.run.start - 1) * self.cluster)
    }

    /// Appends, in this order: a larger refcount table and more refcount blocks if needed, and a run.
    fn reserve(&mut self, file: &mut dyn Function, header: &mut Header) -> io::Result<()> {
        if self.broken {
            return Err(io::Error::other("an earlier update of the qcow2 refcounts failed"));
        }
        let start = self.counts.len() as u64;
        let (mut table_clusters, mut missing) = (0, Vec::new());
        // The new bookkeeping needs counting too, so repeat until it covers itself.
        let end = loop {
            let end = start + table_clusters + missing.len() as u64 + self.next_run_len;
            let blocks = end.div_ceil(self.per_block());
            let absent =
                |&block: &u64| self.table.get(block as usize).is_none_or(|entry| entry.get() == 0);
            let now_missing: Vec<u64> = (start / self.per_block()..blocks).filter(absent).collect();
            let now_table = if blocks > self.table.len() as u64 {
                (blocks * 16).div_ceil(self.cluster)
            } else {
                0
            };
            if (now_table, &now_missing) == (table_clusters, &missing) {
                break end;
            }
            (table_clusters, missing) = (now_table, now_missing);
        };
        if table_clusters * self.cluster > MAX_TABLE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }

        file.resize(end * self.cluster)?;
        self.broken = true;
        self.counts.resize(end as usize, U16::new(1));
        self.table
            .resize(self.table.len().max((table_clusters * self.cluster / 8) as usize), U64::ZERO);
        for (number, &block) in (start + table_clusters..).zip(&missing) {
            self.table[block as usize].set(number * self.cluster);
        }
        self.store_counts(file, start..end)?;
        if table_clusters > 0 {
            file.write(self.table.as_bytes(), start * self.cluster)?;
            file.flush()?;
            let old_start = header.refcount_table_offset.get() / self.cluster;
            let old = old_start..old_start + u64::from(header.refcount_table_clusters.get());
            header.refcount_table_offset.set(start * self.cluster);
            header.refcount_table_clusters.set(table_clusters as u32);
            header.update(file)?;
            self.release(file, old)?;
        } else {
            file.flush()?;
            // A new block may be counted by an earlier new one, so they appear one at a time.
            for &block in &missing {
                file.write(
                    self.table[block as usize].as_bytes(),
                    header.refcount_table_offset.get() + block * 8,
                )?;
                file.flush()?;
            }
        }
        self.broken = false;
        self.run = end - self.next_run_len..end;
        self.next_run_len = (self.next_run_len * 2).min(LONGEST_RUN / self.cluster);
        Ok(())
    }

    /// Drops one reference to each cluster. Nothing on the medium may still hold that reference.
    pub fn release(&mut self, file: &mut dyn Function, numbers: Range<u64>) -> io::Result<()> {
        for count in &mut self.counts[numbers.start as usize..numbers.end as usize] {
            count.set(count.get().saturating_sub(1));
        }
        self.store_counts(file, numbers)
    }

    /// Gives back the rest of the run.
    pub fn trim(&mut self, file: &mut dyn Function) -> io::Result<()> {
        let unused = self.run.clone();
        if unused.is_empty() {
            return Ok(());
        }
        self.run.end = self.run.start;
        self.release(file, unused.clone())?;
        self.counts.truncate(unused.start as usize);
        file.flush()?;
        file.resize(unused.start * self.cluster)
    }
}
