//! Sorted runs with index blocks, as an LSM tree keeps them, in one file.
//!
//! The file is made of 4 KiB blocks of little-endian numbers. Block 0 is the manifest: `BWAYRUNS`,
//! the version and the number of runs as `u32`s, and each run's root offset, first key and last key,
//! oldest first. Every other block has its level, its count and that many sorted pairs of `u64`s. In
//! an index block a pair is a child's first key and its offset. In a data block, at level 0, it is
//! a key and its value's position (the low half) and length in the block, or all ones for a deletion.

use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::shipped;
use crate::chain::MAX_READS;
use crate::{Request, RunChain};

/// The most runs in a file.
pub const MAX_RUNS: usize = MAX_READS;
/// The longest value.
pub const MAX_VALUE_BYTES: usize = BLOCK_BYTES / 2;

const MAGIC: [u8; 8] = *b"BWAYRUNS";
const VERSION: u32 = 1;
const BLOCK_BYTES: usize = 4096;
const BLOCK_WORDS: usize = BLOCK_BYTES / 8;
const DELETED: u64 = u64::MAX;

const DAMAGED: &str = "the file is damaged, or does not hold sorted runs of this version";
shipped!(GET, "runs_get.o", DAMAGED);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Manifest {
    magic: [u8; 8],
    version: u32,
    count: u32,
    /// The root's offset, the first key and the last key.
    runs: [[u64; 3]; MAX_RUNS],
}

/// The lookup of one key, for running many at once on a queue.
pub struct Get([u8; 8]);

impl Get {
    /// The lookup of `key`.
    pub fn new(key: u64) -> Self {
        Self(key.to_le_bytes())
    }

    /// The chain, which needs room for a result one byte longer than the value.
    pub fn request(&self) -> Request<'_> {
        GET.request(0, size_of::<Manifest>(), &self.0)
    }

    /// The value in the chain's result, if the key exists.
    pub fn value(result: &[u8]) -> Option<&[u8]> {
        result.split_last().map(|(_, value)| value)
    }
}

/// The value of `key` in the newest run that mentions it. All runs are searched at once.
pub fn get(file: &impl RunChain, key: u64) -> io::Result<Option<Vec<u8>>> {
    let mut result = [0; MAX_VALUE_BYTES + 1];
    let len = file.run_chain(Get::new(key).request(), &mut result)?;
    Ok(Get::value(&result[..len]).map(Vec::from))
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Adds a run to a file, which may be empty. Keys must ascend, and `None` deletes one.
///
/// Lookups see the run once all of it is written. `sync` is called before the manifest changes, so
/// that a crash leaves the old runs or the new. Only one writer may use a file at a time.
pub fn append<F: FileExt, V: AsRef<[u8]>>(
    file: &F,
    entries: impl IntoIterator<Item = (u64, Option<V>)>,
    sync: impl Fn(&F) -> io::Result<()>,
) -> io::Result<()> {
    let mut manifest = Manifest { magic: MAGIC, version: VERSION, ..Manifest::new_zeroed() };
    if file.read_at(&mut [0], 0)? == 0 {
        file.write_all_at(manifest.as_bytes(), 0)?;
    }
    file.read_exact_at(manifest.as_mut_bytes(), 0)?;
    if (manifest.magic, manifest.version) != (MAGIC, VERSION) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, DAMAGED));
    }
    let count = manifest.count as usize;
    if count >= MAX_RUNS {
        return Err(invalid("the file has 16 runs already"));
    }
    // A run ends with its root.
    let last_block = manifest.runs[..count].last().map_or(0, |run| run[0]);
    let mut level = Level::new(file, 0, last_block.saturating_add(BLOCK_BYTES as u64));
    let mut keys: Option<(u64, u64)> = None;
    for (key, value) in entries {
        if keys.is_some_and(|(_, last)| key <= last) {
            return Err(invalid("the keys of a run must ascend"));
        }
        keys = Some((keys.map_or(key, |(first, _)| first), key));
        match value {
            Some(value) => level.push_value(key, value.as_ref())?,
            None => level.push(key, DELETED)?,
        }
    }
    let Some((first, last)) = keys else { return Ok(()) };
    level.write_block()?;
    while level.written.len() > 1 {
        let mut parents = Level::new(file, level.block[0] + 1, level.offset);
        level.written.iter().try_for_each(|&(key, offset)| parents.push(key, offset))?;
        parents.write_block()?;
        level = parents;
    }
    manifest.runs[count] = [level.written[0].1, first, last];
    manifest.count += 1;
    sync(file)?;
    file.write_all_at(manifest.as_bytes(), 0)?;
    sync(file)
}

/// Writes the blocks of one level. Pairs fill a block from its start, and values from its end.
struct Level<'a, F> {
    file: &'a F,
    offset: u64,
    block: [u64; BLOCK_WORDS],
    /// The words of the block that are still free.
    free: std::ops::Range<usize>,
    /// Each block's first key and offset.
    written: Vec<(u64, u64)>,
}

impl<'a, F: FileExt> Level<'a, F> {
    fn new(file: &'a F, level: u64, offset: u64) -> Self {
        let mut block = [0; BLOCK_WORDS];
        block[0] = level;
        Self { file, offset, block, free: 2..BLOCK_WORDS, written: Vec::new() }
    }

    fn make_room(&mut self, words: usize) -> io::Result<()> {
        if self.free.len() < words { self.write_block() } else { Ok(()) }
    }

    fn push(&mut self, key: u64, at: u64) -> io::Result<()> {
        self.make_room(2)?;
        self.block[self.free.start..][..2].copy_from_slice(&[key, at]);
        self.block[1] += 1;
        self.free.start += 2;
        Ok(())
    }

    fn push_value(&mut self, key: u64, value: &[u8]) -> io::Result<()> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(invalid("a value has at most 2048 bytes"));
        }
        let words = value.len().div_ceil(8);
        self.make_room(2 + words)?;
        self.free.end -= words;
        self.block[self.free.end..].as_mut_bytes()[..value.len()].copy_from_slice(value);
        self.push(key, ((value.len() as u64) << 32) | (self.free.end as u64 * 8))
    }

    fn write_block(&mut self) -> io::Result<()> {
        self.file.write_all_at(self.block.as_bytes(), self.offset)?;
        self.written.push((self.block[2], self.offset));
        self.offset += BLOCK_BYTES as u64;
        self.block[1..].fill(0);
        self.free = 2..BLOCK_WORDS;
        Ok(())
    }
}
