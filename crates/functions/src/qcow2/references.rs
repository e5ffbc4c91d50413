//! Works out the true refcount of each cluster, by walking everything that can refer to one.

use std::collections::BTreeMap;
use std::io;

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::bitmaps;
use super::header::{Header, MAX_L1_ENTRIES};
use super::map::{Map, OFFSET, read_table};
use crate::Function;
use crate::function::{check_range, damaged, read_vec};

/// QEMU's limit.
const MAX_SNAPSHOTS: u32 = 65536;

/// The fixed part of an entry of the snapshot table.
#[derive(FromBytes)]
#[repr(C)]
struct SnapshotEntry {
    l1_offset: U64,
    l1_entries: U32,
    id_len: U16,
    name_len: U16,
    times_and_vm_state_len: [u8; 20],
    extra_len: U32,
}

const _: () = assert!(size_of::<SnapshotEntry>() == 40);

/// The count of references to each cluster so far.
pub(super) struct References {
    cluster: u64,
    file_size: u64,
    counts: Vec<u32>,
    /// Whether each cluster is metadata, which no data may overlap.
    is_metadata: Vec<bool>,
}

fn overlap() -> io::Error {
    damaged("two parts of the qcow2 image overlap; run `qemu-img check`")
}

impl References {
    fn add(&mut self, number: u64, times: u32, is_metadata: bool) -> io::Result<()> {
        let number = number as usize;
        if number >= self.counts.len() {
            self.counts.resize(number + 1, 0);
            self.is_metadata.resize(number + 1, false);
        }
        if self.is_metadata[number] || (is_metadata && self.counts[number] > 0) {
            return Err(overlap());
        }
        self.is_metadata[number] = is_metadata;
        self.counts[number] = self.counts[number].saturating_add(times);
        Ok(())
    }

    /// Counts a structure that nothing else may refer to.
    pub fn add_metadata(&mut self, offset: u64, len: u64) -> io::Result<()> {
        if len == 0 {
            return Ok(());
        }
        // QEMU need not have written the end of the last cluster.
        let room = self.file_size.next_multiple_of(self.cluster);
        if !offset.is_multiple_of(self.cluster) || check_range(room, offset, len).is_err() {
            return Err(damaged(
                "a qcow2 table is misaligned or outside the file; run `qemu-img check`",
            ));
        }
        (offset / self.cluster..(offset + len).div_ceil(self.cluster))
            .try_for_each(|number| self.add(number, 1, true))
    }

    /// Counts the snapshot table and its L1 tables. Returns how many of those list each L2 table.
    fn add_snapshots(
        &mut self,
        file: &mut dyn Function,
        header: &Header,
    ) -> io::Result<BTreeMap<u64, u32>> {
        let bad = || damaged("the qcow2 snapshot table is damaged; run `qemu-img check`");
        if header.snapshots > MAX_SNAPSHOTS {
            return Err(bad());
        }
        let (start, mut tables) = (header.snapshots_offset.get(), BTreeMap::new());
        let mut len = 0u64;
        for _ in 0..header.snapshots.get() {
            len = len.next_multiple_of(8);
            let bytes =
                read_vec(file, start.saturating_add(len), size_of::<SnapshotEntry>() as u64)?;
            let entry = SnapshotEntry::read_from_bytes(&bytes).map_err(|_| bad())?;
            let (l1_offset, l1_entries) =
                (entry.l1_offset.get(), u64::from(entry.l1_entries.get()));
            if l1_entries > MAX_L1_ENTRIES {
                return Err(bad());
            }
            self.add_metadata(l1_offset, l1_entries * 8)?;
            let l1 = read_table(file, l1_offset, l1_entries, self.cluster)?;
            for offset in l1.iter().map(|word| word.get() & OFFSET).filter(|&offset| offset != 0) {
                let times: &mut u32 = tables.entry(offset).or_default();
                *times = times.saturating_add(1);
            }
            len += bytes.len() as u64
                + u64::from(entry.extra_len.get())
                + u64::from(entry.id_len.get())
                + u64::from(entry.name_len.get());
        }
        self.add_metadata(start, len)?;
        Ok(tables)
    }

    /// Counts an L2 table and its clusters, once for each L1 table that lists it.
    fn add_l2(&mut self, map: &Map, offset: u64, words: &[U64], times: u32) -> io::Result<()> {
        self.add(offset / self.cluster, times, true)?;
        for entry in map.decode_all(words) {
            entry.check(self.cluster, self.file_size)?;
            let mut numbers = entry.host.clusters(self.cluster.trailing_zeros());
            numbers.try_for_each(|number| self.add(number, times, false))?;
        }
        Ok(())
    }
}

/// The refcount of each cluster up to the last that is in use. It refuses an image in which a write
/// could land on something else. `blocks` is the refcount table.
pub(super) fn count(
    file: &mut dyn Function,
    header: &Header,
    map: &Map,
    blocks: &[U64],
    bitmaps: &bitmaps::Directory,
) -> io::Result<Vec<u32>> {
    let (cluster, file_size) = (header.cluster(), file.size());
    let mut all = References { cluster, file_size, counts: Vec::new(), is_metadata: Vec::new() };
    all.add_metadata(0, 1)?;
    all.add_metadata(header.l1_offset.get(), u64::from(header.l1_entries.get()) * 8)?;
    all.add_metadata(header.refcount_table_offset.get(), blocks.len() as u64 * 8)?;
    for block in blocks.iter().filter(|&&block| block != 0) {
        all.add_metadata(block.get(), cluster)?;
    }
    if let Some((offset, len)) = header.luks_area()? {
        all.add_metadata(offset, len)?;
    }
    bitmaps.count(file, &mut all, cluster)?;

    let mut inactive = all.add_snapshots(file, header)?;
    for (offset, words) in map.tables() {
        all.add_l2(map, offset, words, inactive.remove(&offset).unwrap_or(0).saturating_add(1))?;
    }
    for (offset, times) in inactive {
        all.add_l2(map, offset, &read_table(file, offset, cluster / 8, cluster)?, times)?;
    }
    Ok(all.counts)
}
