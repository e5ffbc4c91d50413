//! Persistent dirty bitmaps, from which QEMU makes incremental backups.
//!
//! A cluster's bits are on the medium before it is written. So a bitmap is valid at every moment, and
//! never needs the `in_use` flag, which a crash would leave set.

use std::io;
use std::ops::Range;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::header::Header;
use super::map::{OFFSET, read_table};
use super::references::References;
use crate::Function;
use crate::function::{damaged, pieces, read_vec, unsupported};

/// QEMU's limit on the directory.
const MAX_DIRECTORY_BYTES: u64 = 64 << 20;
// A bitmap's flags.
const IN_USE: u32 = 1;
const AUTO: u32 = 1 << 1;
const EXTRA_DATA_COMPATIBLE: u32 = 1 << 2;
/// The table entry of a cluster of bits that are all set, and that is not stored.
const ALL_ONES: u64 = 1;

#[derive(FromBytes)]
#[repr(C)]
struct Extension {
    bitmaps: U32,
    reserved: U32,
    directory_len: U64,
    directory_offset: U64,
}

/// The fixed part of an entry of the bitmap directory.
#[derive(FromBytes)]
#[repr(C)]
struct DirectoryEntry {
    table_offset: U64,
    table_entries: U32,
    flags: U32,
    kind: u8,
    granularity_bits: u8,
    name_len: U16,
    extra_len: U32,
}

const _: () = assert!(size_of::<Extension>() == 24 && size_of::<DirectoryEntry>() == 24);

fn bad() -> io::Error {
    damaged("a persistent bitmap is damaged; run `qemu-img check`")
}

/// The list of an image's bitmaps.
#[derive(Default)]
pub(super) struct Directory {
    offset: u64,
    len: u64,
    entries: Vec<DirectoryEntry>,
}

impl Directory {
    pub fn read(file: &mut dyn Function, header: &Header) -> io::Result<Self> {
        let Some(extension) = header.bitmaps_extension() else { return Ok(Self::default()) };
        let extension = Extension::read_from_bytes(extension).map_err(|_| bad())?;
        let (offset, len) = (extension.directory_offset.get(), extension.directory_len.get());
        if len > MAX_DIRECTORY_BYTES {
            return Err(bad());
        }
        let (bytes, mut at) = (read_vec(file, offset, len)?, 0);
        let entries = (0..extension.bitmaps.get()).map(|_| {
            let rest = bytes.get(at..).ok_or_else(bad)?;
            let (entry, _) = DirectoryEntry::read_from_prefix(rest).map_err(|_| bad())?;
            let variable = entry.extra_len.get() as usize + usize::from(entry.name_len.get());
            at += size_of::<DirectoryEntry>() + variable.next_multiple_of(8);
            Ok(entry)
        });
        Ok(Self { offset, len, entries: entries.collect::<io::Result<_>>()? })
    }

    /// Counts the clusters of the directory and of every bitmap.
    pub fn count(
        &self,
        file: &mut dyn Function,
        all: &mut References,
        cluster: u64,
    ) -> io::Result<()> {
        all.add_metadata(self.offset, self.len)?;
        for entry in &self.entries {
            let (offset, words) = (entry.table_offset.get(), u64::from(entry.table_entries.get()));
            all.add_metadata(offset, words * 8)?;
            let table = read_table(file, offset, words, cluster)?;
            let mut stored = table.iter().map(|word| word.get() & OFFSET).filter(|&at| at != 0);
            stored.try_for_each(|at| all.add_metadata(at, cluster))?;
        }
        Ok(())
    }

    /// Reads the bitmaps that must record writes. One that is `in_use` is void already.
    pub fn load_enabled(&self, file: &mut dyn Function, header: &Header) -> io::Result<Bitmaps> {
        let cluster = header.cluster();
        let load = |entry: &DirectoryEntry| {
            if entry.kind != 1 || (entry.extra_len != 0 && entry.flags & EXTRA_DATA_COMPATIBLE == 0)
            {
                return Err(unsupported(
                    "a persistent bitmap is of an unknown kind; `qemu-img convert` makes a copy without",
                ));
            }
            let (shift, words) =
                (u32::from(entry.granularity_bits), entry.table_entries.get().into());
            if shift > 63 || header.size.get().div_ceil(1 << shift).div_ceil(cluster * 8) > words {
                return Err(bad());
            }
            let table = read_table(file, entry.table_offset.get(), words, cluster)?;
            let parts = table.iter().map(|word| match word.get() & OFFSET {
                0 if word.get() & ALL_ONES != 0 => Ok(Part::Ones),
                0 => Ok(Part::Zeros),
                offset => Ok(Part::Stored(offset, read_vec(file, offset, cluster)?)),
            });
            let parts = parts.collect::<io::Result<_>>()?;
            Ok(Bitmap { table_offset: entry.table_offset.get(), shift, parts })
        };
        let enabled = self.entries.iter().filter(|entry| entry.flags & (AUTO | IN_USE) == AUTO);
        Ok(Bitmaps {
            cluster,
            enabled: enabled.map(load).collect::<io::Result<_>>()?,
            unflushed: false,
        })
    }
}

/// One cluster's worth of a bitmap.
enum Part {
    Zeros,
    Ones,
    /// Its offset in the file, and its bytes.
    Stored(u64, Vec<u8>),
}

struct Bitmap {
    table_offset: u64,
    /// A bit stands for `1 << shift` bytes of the disk.
    shift: u32,
    parts: Vec<Part>,
}

impl Bitmap {
    /// The parts that cover a range of the disk, each with the range of its own bits that does.
    fn cover(
        &self,
        range: &Range<u64>,
        cluster: u64,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (first, end) = (range.start >> self.shift, range.end.div_ceil(1 << self.shift));
        pieces(first, end - first, cluster * 8).map(move |piece| {
            let start = (piece.offset % (cluster * 8)) as usize;
            ((piece.offset / (cluster * 8)) as usize, start..start + piece.len)
        })
    }

    fn has_all(&self, part: usize, mut bits: Range<usize>) -> bool {
        match &self.parts[part] {
            Part::Zeros => false,
            Part::Ones => true,
            Part::Stored(_, bytes) => bits.all(|bit| bytes[bit / 8] & 1 << (bit % 8) != 0),
        }
    }
}

/// The bitmaps that record writes.
#[derive(Default)]
pub(super) struct Bitmaps {
    cluster: u64,
    enabled: Vec<Bitmap>,
    /// Some bits have been set since the last flush.
    unflushed: bool,
}

impl Bitmaps {
    pub fn is_empty(&self) -> bool {
        self.enabled.is_empty()
    }

    /// Whether a range of the disk may be written with no more to record.
    pub fn is_marked(&self, range: Range<u64>) -> bool {
        let has_all = |bitmap: &Bitmap| {
            bitmap.cover(&range, self.cluster).all(|(part, bits)| bitmap.has_all(part, bits))
        };
        !self.unflushed && self.enabled.iter().all(has_all)
    }

    /// Sets the bits of a range of the disk. `allocate` gives a zeroed cluster.
    pub fn mark(
        &mut self,
        file: &mut dyn Function,
        range: Range<u64>,
        mut allocate: impl FnMut(&mut dyn Function) -> io::Result<u64>,
    ) -> io::Result<()> {
        for bitmap in &mut self.enabled {
            for (part, bits) in bitmap.cover(&range, self.cluster) {
                if bitmap.has_all(part, bits.clone()) {
                    continue;
                }
                self.unflushed = true;
                if let Part::Zeros = bitmap.parts[part] {
                    let offset = allocate(file)?;
                    file.write(U64::new(offset).as_bytes(), bitmap.table_offset + part as u64 * 8)?;
                    bitmap.parts[part] = Part::Stored(offset, vec![0; self.cluster as usize]);
                }
                if let Part::Stored(offset, bytes) = &mut bitmap.parts[part] {
                    let span = bits.start / 8..bits.end.div_ceil(8);
                    let mut new = bytes[span.clone()].to_vec();
                    bits.for_each(|bit| new[bit / 8 - span.start] |= 1 << (bit % 8));
                    file.write(&new, *offset + span.start as u64)?;
                    bytes[span].copy_from_slice(&new);
                }
            }
        }
        Ok(())
    }

    /// Makes the bits that have been set durable.
    pub fn flush(&mut self, file: &mut dyn Function) -> io::Result<()> {
        if self.unflushed {
            file.flush()?;
            self.unflushed = false;
        }
        Ok(())
    }
}
