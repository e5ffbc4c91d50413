//! Allocation of the image file's clusters, and their refcounts.
//!
//! Clusters are reserved ahead: zeroed, counted and flushed before any is used. So a first write costs
//! no refcount update, and a crash can only leave counts too high. The next writable open corrects them.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::header::Header;
use super::map::read_table;
use crate::Function;
use crate::function::{damaged, pieces, read_vec};

/// A reservation doubles from a few clusters up to this many bytes.
const MAX_RESERVATION: u64 = 32 << 20;
/// QEMU's limit on the refcount table.
const MAX_TABLE_BYTES: u64 = 8 << 20;

pub(super) struct Refcounts {
    cluster: u64,
    /// Bits in a stored refcount.
    width: u64,
    /// Offsets of the refcount blocks.
    table: Vec<U64>,
    /// The refcount of each cluster of the file.
    counts: Vec<u32>,
    /// Clusters that are zeros and counted on the medium, and that nothing uses yet.
    reserved: VecDeque<u64>,
    next_reservation: u64,
    /// Clusters with a count of zero that may be reserved.
    free: BTreeSet<u64>,
    /// Why growing the file failed half way, if it did. Memory and the file then disagree until the next open.
    failure: Option<String>,
}

/// Splits sorted numbers into ranges of consecutive ones.
fn ranges(sorted: &[u64]) -> impl Iterator<Item = Range<u64>> {
    sorted.chunk_by(|a, b| b - a <= 1).map(|chunk| chunk[0]..chunk[chunk.len() - 1] + 1)
}

impl Refcounts {
    pub fn read_table(file: &mut dyn Function, header: &Header) -> io::Result<Vec<U64>> {
        let len = u64::from(header.refcount_table_clusters.get()) * header.cluster();
        if len > MAX_TABLE_BYTES {
            return Err(damaged("the qcow2 refcount table is too large"));
        }
        read_table(file, header.refcount_table_offset.get(), len / 8, header.cluster())
    }

    /// Makes the stored refcounts equal to `counts`, the true ones. That gives back what a crash
    /// leaked, and repairs the lazy refcounts of an image with the dirty flag.
    pub fn correct(
        file: &mut dyn Function,
        header: &mut Header,
        table: Vec<U64>,
        counts: Vec<u32>,
    ) -> io::Result<Self> {
        let (cluster, width) = (header.cluster(), 1u64 << header.refcount_order.get());
        if counts.iter().any(|&count| u128::from(count) >> width != 0) {
            return Err(damaged("a qcow2 cluster has too many references; run `qemu-img check`"));
        }
        let mut this = Self {
            cluster,
            width,
            table,
            counts,
            reserved: VecDeque::new(),
            next_reservation: 4,
            free: BTreeSet::new(),
            failure: None,
        };
        // The tables that the counts come from may be only in the cache of a process that was killed.
        file.flush()?;
        let end = this.counts.len() as u64;
        if file.size() != end * cluster {
            file.resize(end * cluster)?;
        }
        for block in (0..this.table.len() as u64).filter(|&block| this.has_block(block)) {
            let (offset, wanted) =
                (this.table[block as usize].get(), this.encode(this.block(block)));
            if read_vec(file, offset, cluster)? != wanted {
                file.write(&wanted, offset)?;
            }
        }
        file.flush()?;
        let is_stored = |this: &Self, number: u64| this.has_block(number / this.per_block());
        if (0..end).any(|number| this.counts[number as usize] > 0 && !is_stored(&this, number)) {
            this.append(file, header, 0)?;
        }
        let unused = (0..end).filter(|&number| this.counts[number as usize] == 0);
        this.free = unused.filter(|&number| is_stored(&this, number)).collect();
        Ok(this)
    }

    fn per_block(&self) -> u64 {
        self.cluster * 8 / self.width
    }

    /// The clusters that a refcount block counts.
    fn block(&self, block: u64) -> Range<u64> {
        block * self.per_block()..(block + 1) * self.per_block()
    }

    fn has_block(&self, block: u64) -> bool {
        self.table.get(block as usize).is_some_and(|&offset| offset != 0)
    }

    /// The stored form of some counts, which fill whole bytes. Those narrower than a byte start at its
    /// least significant bit.
    fn encode(&self, numbers: Range<u64>) -> Vec<u8> {
        let (width, len) = (self.width as usize, (numbers.end - numbers.start) as usize);
        let mut bytes = vec![0; len * width / 8];
        let counts = self.counts.iter().skip(numbers.start as usize).take(len);
        for (bit, &count) in (0..).step_by(width).zip(counts) {
            if width < 8 {
                bytes[bit / 8] |= (count as u8) << (bit % 8);
            } else {
                let wide = u64::from(count).to_be_bytes();
                bytes[bit / 8..][..width / 8].copy_from_slice(&wide[8 - width / 8..]);
            }
        }
        bytes
    }

    fn store(&self, file: &mut dyn Function, numbers: Range<u64>) -> io::Result<()> {
        let (start, end) = (numbers.start / 8 * 8, numbers.end.next_multiple_of(8));
        pieces(start, end - start, self.per_block()).try_for_each(|piece| {
            let block = self.table[(piece.offset / self.per_block()) as usize].get();
            let bytes = self.encode(piece.offset..piece.offset + piece.len as u64);
            file.write(&bytes, block + piece.offset % self.per_block() * self.width / 8)
        })
    }

    fn bytes(&self, numbers: &Range<u64>) -> (u64, u64) {
        (numbers.start * self.cluster, (numbers.end - numbers.start) * self.cluster)
    }

    /// Returns the offset of a cluster that is zeros on the medium.
    pub fn allocate(&mut self, file: &mut dyn Function, header: &mut Header) -> io::Result<u64> {
        loop {
            if let Some(number) = self.reserved.pop_front() {
                return Ok(number * self.cluster);
            }
            // A nearly full file system may still have room for one cluster.
            self.reserve(file, header).or_else(|error| {
                self.next_reservation = 1;
                if self.failure.is_some() { Err(error) } else { self.reserve(file, header) }
            })?;
        }
    }

    fn check_intact(&self) -> io::Result<()> {
        match &self.failure {
            Some(why) => Err(io::Error::other(format!(
                "an earlier update of the qcow2 refcounts failed: {why}"
            ))),
            None => Ok(()),
        }
    }

    fn reserve(&mut self, file: &mut dyn Function, header: &mut Header) -> io::Result<()> {
        self.check_intact()?;
        let wanted = self.next_reservation;
        let reused: Vec<u64> = self.free.iter().copied().take(wanted as usize).collect();
        if reused.is_empty() {
            let start = self.append(file, header, wanted)?;
            self.reserved.extend(start..start + wanted);
        } else {
            for numbers in ranges(&reused) {
                let (offset, len) = self.bytes(&numbers);
                file.write_zeros(offset, len)?;
            }
            for number in &reused {
                self.free.remove(number);
                self.counts[*number as usize] = 1;
            }
            ranges(&reused).try_for_each(|numbers| self.store(file, numbers))?;
            file.flush()?;
            self.reserved.extend(reused);
        }
        self.next_reservation = (wanted * 2).min(MAX_RESERVATION / self.cluster);
        Ok(())
    }

    /// Grows the file by, in this order: a larger refcount table and more refcount blocks if needed,
    /// and `clusters` that are zeros and counted on the medium. Returns the number of the first of those.
    pub fn append(
        &mut self,
        file: &mut dyn Function,
        header: &mut Header,
        clusters: u64,
    ) -> io::Result<u64> {
        self.check_intact()?;
        let start = self.counts.len() as u64;
        let (mut table_clusters, mut missing) = (0, Vec::new());
        // The new table and blocks need counting too, so repeat until they cover themselves.
        let end = loop {
            let end = start + table_clusters + missing.len() as u64 + clusters;
            let (first, blocks) = (start / self.per_block(), end.div_ceil(self.per_block()));
            // Those that count the new blocks come first.
            let now_missing: Vec<u64> =
                (first..blocks).chain(0..first).filter(|&block| !self.has_block(block)).collect();
            let is_short = blocks > self.table.len() as u64;
            let now_table = if is_short { (blocks * 16).div_ceil(self.cluster) } else { 0 };
            if (now_table, &now_missing) == (table_clusters, &missing) {
                break end;
            }
            (table_clusters, missing) = (now_table, now_missing);
        };
        if table_clusters * self.cluster > MAX_TABLE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }

        file.resize(end * self.cluster)?;
        self.count_appended(file, header, start..end, table_clusters, &missing)
            .inspect_err(|error| self.failure = Some(error.to_string()))?;
        Ok(end - clusters)
    }

    /// Counts new clusters, of which the first are a new table, if any, and then the `missing` blocks.
    fn count_appended(
        &mut self,
        file: &mut dyn Function,
        header: &mut Header,
        Range { start, end }: Range<u64>,
        table_clusters: u64,
        missing: &[u64],
    ) -> io::Result<()> {
        self.counts.resize(end as usize, 1);
        let entries = (table_clusters * self.cluster / 8) as usize;
        self.table.resize(self.table.len().max(entries), U64::ZERO);
        for (number, &block) in (start + table_clusters..).zip(missing) {
            self.table[block as usize].set(number * self.cluster);
        }
        missing.iter().try_for_each(|&block| self.store(file, self.block(block)))?;
        self.store(file, start..end)?;
        if table_clusters > 0 {
            file.write(self.table.as_bytes(), start * self.cluster)?;
            file.flush()?;
            let old_start = header.refcount_table_offset.get() / self.cluster;
            let old = old_start..old_start + u64::from(header.refcount_table_clusters.get());
            header.refcount_table_offset.set(start * self.cluster);
            header.refcount_table_clusters.set(table_clusters as u32);
            header.update(file)?;
            let unused = self.release(file, old.collect())?;
            self.reuse(unused);
        } else {
            file.flush()?;
            // A new block may be counted by an earlier new one, so they appear one at a time.
            for &block in missing {
                let entry = header.refcount_table_offset.get() + block * 8;
                file.write(self.table[block as usize].as_bytes(), entry)?;
                file.flush()?;
            }
        }
        Ok(())
    }

    /// Drops a reference to each of `numbers`, and returns those that have none left, in order.
    fn decrement(
        &mut self,
        file: &mut dyn Function,
        mut numbers: Vec<u64>,
    ) -> io::Result<Vec<u64>> {
        numbers.sort_unstable();
        for &number in &numbers {
            self.counts[number as usize] -= 1;
        }
        ranges(&numbers).try_for_each(|numbers| self.store(file, numbers))?;
        numbers.dedup();
        numbers.retain(|&number| self.counts[number as usize] == 0);
        Ok(numbers)
    }

    fn discard(&self, file: &mut dyn Function, sorted: &[u64]) -> io::Result<()> {
        ranges(sorted)
            .map(|numbers| self.bytes(&numbers))
            .try_for_each(|(at, len)| file.discard(at, len))
    }

    /// Drops a reference to each of `numbers`. Nothing on the medium may still hold that reference.
    /// Clusters that have none left give their space back, and are returned for [`reuse`](Self::reuse).
    pub fn release(&mut self, file: &mut dyn Function, numbers: Vec<u64>) -> io::Result<Vec<u64>> {
        let unused = self.decrement(file, numbers)?;
        self.discard(file, &unused).map(|()| unused)
    }

    /// Lets released clusters be allocated again. No I/O may still be in flight on them.
    pub fn reuse(&mut self, numbers: Vec<u64>) {
        self.free.extend(numbers);
    }

    /// Gives back the reserved clusters, and cuts unused ones from the end of the file.
    pub fn trim(&mut self, file: &mut dyn Function) -> io::Result<()> {
        let reserved = std::mem::take(&mut self.reserved).into();
        let mut unused = self.decrement(file, reserved)?;
        self.free.extend(&unused);
        let old_end = self.counts.len();
        while self.free.remove(&(self.counts.len() as u64 - 1)) {
            self.counts.pop();
        }
        unused.retain(|&number| number < self.counts.len() as u64);
        self.discard(file, &unused)?;
        if self.counts.len() < old_end {
            file.flush()?;
            file.resize(self.counts.len() as u64 * self.cluster)?;
        }
        Ok(())
    }
}
