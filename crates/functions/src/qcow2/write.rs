//! Writes, in place or to new clusters, with one batch on the file for each step.
//!
//! With subclusters, a first write over a backing image stores only the subclusters that it touches. The
//! router maps whole clusters, so background work later copies in the rest of each, unless the guest has
//! overwritten it by then.

use std::collections::HashSet;
use std::io;

use super::Qcow2;
use super::map::{ALL, Entry, Host, SUBCLUSTERS};
use crate::function::{check_range, forward};
use crate::{Data, Function, Transfer};

/// The most bytes of clusters that are copied at once, so that they stay in the processor's cache.
const COPY_BYTES: u64 = 512 << 10;

/// How a write that cannot be done in place will be done.
#[derive(Clone, Copy)]
struct Allocation {
    /// The range of the disk that must be stored: the write, and any old data around it.
    start: u64,
    len: usize,
    /// Where that goes in the file.
    target: u64,
    /// The cluster's entry afterwards.
    entry: Entry,
    /// Whether the new cluster holds already what the disk does: zeros.
    is_prefilled: bool,
}

impl Qcow2 {
    /// The subclusters that a range inside one cluster touches.
    fn subclusters(&self, offset: u64, len: u64) -> u32 {
        let (cluster, shift) =
            (self.header.cluster(), self.header.cluster_bits.get() - SUBCLUSTERS.ilog2());
        let within = offset & (cluster - 1);
        ALL << (within >> shift) & ALL >> (SUBCLUSTERS - 1 - ((within + len.max(1) - 1) >> shift))
    }

    /// Where in the file a range inside one cluster can be overwritten, with no change to the tables.
    pub(super) fn in_place(&self, offset: u64, len: u64) -> Option<u64> {
        match self.entry(offset) {
            Entry { host: Host::Exclusive(at), allocated, .. }
                if self.subclusters(offset, len) & !allocated == 0 =>
            {
                Some(at + (offset & (self.header.cluster() - 1)))
            }
            _ => None,
        }
    }

    pub(super) fn serve(&mut self, batch: &mut [Transfer<'_>]) {
        let (cluster, size) = (self.header.cluster(), self.size());
        let is_simple = |transfer: &Transfer<'_>| {
            let (offset, len) = (transfer.offset, transfer.len() as u64);
            check_range(size, offset, len).is_ok() && len > 0 && offset % cluster + len <= cluster
        };
        let writes = batch.iter().filter(|transfer| transfer.is_write() && is_simple(transfer));
        let ranges = writes.map(|write| (write.offset, write.len() as u64));
        let may_read = !self.is_locked();
        let may_write = may_read && self.refcounts.is_some() && self.record_writes(ranges).is_ok();

        // Allocation changes where a cluster is, so only one request of each cluster allocates here, and
        // the rest are placed afterwards.
        let mut seen = HashSet::new();
        let (mut allocating, rest): (Vec<_>, Vec<_>) = batch.iter_mut().partition(|transfer| {
            may_write
                && transfer.is_write()
                && is_simple(transfer)
                && self.in_place(transfer.offset, transfer.len() as u64).is_none()
                && seen.insert(transfer.offset / cluster)
        });
        let copies_clusters = self.backing.is_some() && !self.header.has_subclusters();
        let step =
            if copies_clusters { (COPY_BYTES / cluster).max(1) as usize } else { usize::MAX };
        while !allocating.is_empty() {
            self.write_allocating(allocating.drain(..step.min(allocating.len())).collect());
        }

        let (mut reads, mut overwrites) = (Vec::new(), Vec::new());
        for transfer in rest {
            if may_read && !transfer.is_write() && is_simple(transfer) {
                reads.push(transfer);
            } else if may_write
                && is_simple(transfer)
                && let Some(at) = self.in_place(transfer.offset, transfer.len() as u64)
            {
                self.note_if_partial(transfer.offset);
                overwrites.push((transfer, at));
            } else {
                transfer.run(self);
            }
        }
        self.read_batch(reads, overwrites);
    }

    /// Writes part of one cluster.
    pub(super) fn write_piece(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        if let Some(at) = self.in_place(offset, data.len() as u64) {
            self.note_if_partial(offset);
            return self.file.data.write(data, at);
        }
        let mut alone = Transfer::new(offset, Data::Write(data));
        self.write_allocating(vec![&mut alone]);
        alone.result
    }

    /// Durably marks ranges in the image's persistent bitmaps. It marks whole clusters, so that later
    /// writes to them can take the fast path.
    pub(super) fn record_writes(
        &mut self,
        ranges: impl IntoIterator<Item = (u64, u64)>,
    ) -> io::Result<()> {
        let (cluster, size) = (self.header.cluster(), self.size());
        let Some(refcounts) = self.refcounts.as_mut().filter(|_| !self.bitmaps.is_empty()) else {
            return Ok(());
        };
        for (offset, len) in ranges.into_iter().filter(|(_, len)| *len > 0) {
            let range =
                offset - offset % cluster..(offset + len).next_multiple_of(cluster).min(size);
            self.bitmaps
                .mark(self.file.raw(), range, |file| refcounts.allocate(file, &mut self.header))?;
        }
        self.bitmaps.flush(self.file.raw())
    }

    fn allocate_cluster(&mut self) -> io::Result<u64> {
        let refcounts = self.refcounts.as_mut().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        refcounts.allocate(self.file.raw(), &mut self.header)
    }

    /// Makes sure that `offset` is mapped by an L2 table that no internal snapshot has.
    fn make_table_exclusive(&mut self, offset: u64) -> io::Result<()> {
        let index = self.index(offset);
        let old = self.map.table_host(index);
        if !matches!(old, Host::Exclusive(_)) {
            let new = self.allocate_cluster()?;
            self.map.place_table(self.file.raw(), index, new)?;
            self.needs_barrier |= old != Host::None;
            self.replaced.extend(old.clusters(self.header.cluster_bits.get()));
        }
        Ok(())
    }

    /// Gives the cluster around `offset` a new entry, and later releases what the old one held.
    pub(super) fn replace_entry(&mut self, offset: u64, entry: Entry) -> io::Result<()> {
        self.make_table_exclusive(offset)?;
        let old = self.entry(offset).host;
        self.map.set(self.index(offset), entry);
        if old != entry.host {
            self.replaced.extend(old.clusters(self.header.cluster_bits.get()));
        }
        self.note_if_partial(offset);
        Ok(())
    }

    fn plan(&mut self, offset: u64, len: u64) -> io::Result<Allocation> {
        self.make_table_exclusive(offset)?;
        let (cluster, old) = (self.header.cluster(), self.entry(offset));
        let cluster_start = offset - offset % cluster;
        let (at, keeps_subclusters) = match old.host {
            Host::Exclusive(at) => (at, true),
            host => (self.allocate_cluster()?, host == Host::None),
        };
        let is_prefilled = old.host == Host::None
            && !self.header.is_encrypted()
            && self.count_zeros(cluster_start, cluster) == cluster;
        let unit = match (is_prefilled, keeps_subclusters && self.header.has_subclusters()) {
            (true, _) => 1,
            (false, true) => cluster / SUBCLUSTERS,
            (false, false) => cluster,
        };
        let start = offset - offset % unit;
        let len = (offset + len).next_multiple_of(unit) - start;
        let added = if is_prefilled { ALL } else { self.subclusters(start, len) };
        let entry = Entry {
            host: Host::Exclusive(at),
            allocated: old.allocated | added,
            zero: old.zero & !added,
        };
        Ok(Allocation {
            start,
            len: len as usize,
            target: at + (start - cluster_start),
            entry,
            is_prefilled,
        })
    }

    /// Points the tables at an allocation whose data has been written.
    fn map_allocation(&mut self, allocation: Allocation) -> io::Result<()> {
        self.needs_barrier |= !allocation.is_prefilled;
        self.replace_entry(allocation.start, allocation.entry)
    }

    /// Serves writes to different clusters, none of which can be done in place.
    fn write_allocating(&mut self, writes: Vec<&mut Transfer<'_>>) {
        let (mut exact, mut padded) = (Vec::new(), Vec::new());
        for write in writes {
            match self.plan(write.offset, write.len() as u64) {
                Ok(allocation) if allocation.len == write.len() => exact.push((write, allocation)),
                Ok(allocation) => padded.push((write, allocation)),
                Err(error) => write.result = Err(error),
            }
        }
        self.copy_around(padded);
        let placed = exact.iter_mut().map(|(write, allocation)| (&mut **write, allocation.target));
        forward(&mut *self.file.data, placed.collect());
        for (write, allocation) in exact.into_iter().filter(|(write, _)| write.result.is_ok()) {
            write.result = self.map_allocation(allocation);
        }
    }

    /// Fills each allocation with what the disk holds there, and the write over that.
    fn copy_around(&mut self, mut writes: Vec<(&mut Transfer<'_>, Allocation)>) {
        let mut scratch = std::mem::take(&mut self.scratch);
        let needed = writes.iter().map(|(_, allocation)| allocation.len).sum();
        scratch.resize(scratch.len().max(needed), 0);
        let mut unused = &mut scratch[..];
        let reads = writes.iter().map(|(_, allocation)| {
            let buf = unused.split_off_mut(..allocation.len).expect("the lengths add up");
            Transfer::new(allocation.start, Data::Read(buf))
        });
        let mut reads: Vec<_> = reads.collect();
        self.read_batch(&mut reads, Vec::new());

        let (mut copies, mut waiting) = (Vec::new(), Vec::new());
        for (read, (write, allocation)) in reads.into_iter().zip(&mut writes) {
            write.result = read.result;
            if let (Ok(()), Data::Read(buf), Data::Write(data)) =
                (&write.result, read.data, &write.data)
            {
                buf[(write.offset - allocation.start) as usize..][..data.len()]
                    .copy_from_slice(data);
                copies.push(Transfer::new(allocation.target, Data::Write(buf)));
                waiting.push((write, *allocation));
            }
        }
        self.file.data.transfer(&mut copies);
        for (copy, (write, allocation)) in copies.into_iter().zip(waiting) {
            write.result = copy.result.and_then(|()| self.map_allocation(allocation));
        }
        self.scratch = scratch;
    }

    /// The entry that makes a cluster zeros and holds no space. Version 2 has none over a backing image.
    pub(super) fn entry_of_zeros(&self) -> Option<Entry> {
        match self.backing {
            None => Some(Entry::UNALLOCATED),
            Some(_) => (self.header.version > 2).then_some(Entry::ZEROS),
        }
    }

    pub(super) fn zero_range(&mut self, mut offset: u64, end: u64) -> io::Result<()> {
        let cluster = self.header.cluster();
        while offset < end {
            let data = offset + self.count_zeros(offset, end - offset);
            if data == end {
                break;
            }
            offset = offset.max(data - data % cluster);
            let len = (cluster - offset % cluster).min(end - offset);
            let is_whole = offset.is_multiple_of(cluster) && (len == cluster || end >= self.size());
            match self.entry_of_zeros().filter(|_| is_whole) {
                Some(entry) => self.replace_entry(offset, entry)?,
                None => self.write_piece(&vec![0; len as usize], offset)?,
            }
            offset += len;
        }
        Ok(())
    }

    fn is_partial(&self, offset: u64) -> bool {
        let Entry { host, allocated, .. } = self.entry(offset);
        matches!(host, Host::Exclusive(_)) && !matches!(allocated, 0 | ALL)
    }

    pub(super) fn note_if_partial(&mut self, offset: u64) {
        if self.header.has_subclusters() && self.refcounts.is_some() && self.is_partial(offset) {
            self.partial.insert(self.index(offset));
        }
    }

    /// Allocates all the subclusters of a few partial clusters. Returns how many bytes are left.
    pub(super) fn fill_partial(&mut self) -> io::Result<u64> {
        let (cluster, mut copied, mut buf) = (self.header.cluster(), 0, Vec::new());
        while copied < COPY_BYTES
            && let Some(&index) = self.partial.first()
        {
            if self.is_partial(index * cluster) {
                self.has_uncommitted_fill = true;
                buf.resize(cluster as usize, 0);
                let read = self.read_range(&mut buf, index * cluster);
                let filled = read.and_then(|()| self.write_piece(&buf, index * cluster));
                // One that fails is tried again when it is next used.
                self.partial.remove(&index);
                filled.inspect_err(|_| _ = self.commit())?;
                copied += cluster;
            }
            self.partial.remove(&index);
        }
        if self.has_uncommitted_fill {
            self.commit()?;
        }
        Ok(self.partial.len() as u64 * cluster)
    }
}
