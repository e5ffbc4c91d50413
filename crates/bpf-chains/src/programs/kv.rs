//! BPF-KV's databases: a B+-tree of `u64` keys, followed by a log of 64-byte values.
//!
//! A node has 512 bytes of little-endian `u64`s: the next sibling's offset or 0, the type (0 inner,
//! 1 leaf), 31 keys and 31 pointers. The root is at offset 0 and the rest follow level by level. A
//! pointer is a byte offset with bit 63 set.

use std::io::{self, Write};
use std::ops::Range;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::shipped;
use crate::chain::{MAX_READS, SCRATCH_BYTES};
use crate::{Function, Request, RunChain};

/// The keys in a node.
pub const FANOUT: u64 = 31;
/// The size of a node.
pub const NODE_BYTES: usize = 512;
/// The size of a value.
pub const VALUE_BYTES: usize = 64;
/// The bit that marks a pointer.
pub const POINTER: u64 = 1 << 63;
/// The most levels that [`create`] writes, which take 2 TiB.
pub const MAX_LEVELS: u32 = 7;

/// A value.
pub type Value = [u8; VALUE_BYTES];

const DAMAGED: &str = "the index is damaged, or this is not a BPF-KV database";
shipped!(GET, "kv_get.o", DAMAGED);
shipped!(MULTI_GET, "kv_multi_get.o", DAMAGED);
shipped!(RANGE, "kv_range.o", DAMAGED);
shipped!(SUM, "kv_sum.o", DAMAGED);

/// The lookup of one key, for running many at once on a queue.
pub struct Get([u8; 8]);

impl Get {
    /// The lookup of `key`.
    #[inline]
    pub fn new(key: u64) -> Self {
        Self(key.to_le_bytes())
    }

    /// The chain, which needs room for a result of [`VALUE_BYTES`].
    #[inline]
    pub fn request(&self) -> Request<'_> {
        GET.request(0, NODE_BYTES, &self.0)
    }

    /// The value in the chain's result, if the key exists.
    #[inline]
    pub fn value(result: &[u8]) -> Option<&Value> {
        result.try_into().ok()
    }
}

/// The value of `key`.
pub fn get(database: &impl RunChain, key: u64) -> io::Result<Option<Value>> {
    let mut value = [0; VALUE_BYTES];
    let len = database.run_chain(Get::new(key).request(), &mut value)?;
    Ok(Get::value(&value[..len]).copied())
}

/// The value of each key. Sixteen keys go down the tree together.
pub fn multi_get(database: &impl RunChain, keys: &[u64]) -> io::Result<Vec<Option<Value>>> {
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Found {
        mask: u64,
        values: [Value; MAX_READS],
    }
    let (mut values, mut found) = (Vec::with_capacity(keys.len()), Found::new_zeroed());
    for keys in keys.chunks(MAX_READS) {
        let request = MULTI_GET.request(0, NODE_BYTES, keys.as_bytes());
        database.run_chain(request, found.as_mut_bytes())?;
        values.extend((0..keys.len()).map(|i| (found.mask >> i & 1 != 0).then(|| found.values[i])));
    }
    Ok(values)
}

/// The head of `struct scan` in `kv_scan.h`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Position {
    key: u64,
    offset: u64,
    bounds: [u64; 2],
    end: u64,
    sum: u64,
    last_key: u64,
    finished: u8,
    in_leaves: u8,
    records: u8,
    pending: u8,
    reserved: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Record {
    key: u64,
    value: Value,
}

impl Position {
    fn new(keys: Range<u64>) -> Self {
        let finished = keys.is_empty().into();
        Self { key: keys.start, end: keys.end, finished, ..Self::new_zeroed() }
    }

    /// Runs one chain from this position. Its result starts with the next position.
    fn advance(&self, file: &impl RunChain, scan: &Function, result: &mut [u8]) -> io::Result<()> {
        file.run_chain(scan.request(self.offset, NODE_BYTES, self.as_bytes()), result).map(drop)
    }
}

/// The wrapping sum, over a range of keys, of each value's first eight bytes.
pub fn sum(database: &impl RunChain, keys: Range<u64>) -> io::Result<u64> {
    let mut position = Position::new(keys);
    while position.finished == 0 {
        let mut next = Position::new_zeroed();
        position.advance(database, &SUM, next.as_mut_bytes())?;
        position = next;
    }
    Ok(position.sum)
}

/// The records in a range of keys, in order. The first error ends them.
pub fn range(
    database: &impl RunChain,
    keys: Range<u64>,
) -> impl Iterator<Item = io::Result<(u64, Value)>> {
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Batch {
        position: Position,
        records: [Record; (SCRATCH_BYTES - size_of::<Position>()) / size_of::<Record>()],
    }
    let mut batch = Batch { position: Position::new(keys), ..Batch::new_zeroed() };
    let mut taken = 0;
    std::iter::from_fn(move || {
        while taken >= batch.position.records {
            if batch.position.finished != 0 {
                return None;
            }
            let from = Position { records: 0, ..batch.position };
            taken = 0;
            if let Err(error) = from.advance(database, &RANGE, batch.as_mut_bytes()) {
                batch.position = Position::new(0..0);
                return Some(Err(error));
            }
        }
        let record = batch.records.get(usize::from(taken))?;
        taken += 1;
        Some(Ok((record.key, record.value)))
    })
}

/// A value without its padding: leading spaces, and everything from the first NUL.
pub fn trim(value: &Value) -> &[u8] {
    let text = &value[value.iter().take_while(|&&byte| byte == b' ').count()..];
    &text[..text.iter().take_while(|&&byte| byte != 0).count()]
}

/// The number of keys in a full tree, and the size of its file in bytes.
pub fn dimensions(levels: u32) -> io::Result<(u64, u64)> {
    if !(1..=MAX_LEVELS).contains(&levels) {
        let message = format!("a database has 1 to {MAX_LEVELS} levels");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    let keys = FANOUT.pow(levels);
    let log = (keys * VALUE_BYTES as u64).next_multiple_of(NODE_BYTES as u64);
    Ok((keys, level_start(levels) + log))
}

/// The offset of a level's first node, counting the root's as level 0.
fn level_start(level: u32) -> u64 {
    (FANOUT.pow(level) - 1) / (FANOUT - 1) * NODE_BYTES as u64
}

/// Writes the database that BPF-KV creates: keys from 0 up, each with itself in decimal as its
/// value. The writes are small, so `out` should buffer them.
pub fn create(mut out: impl Write, levels: u32) -> io::Result<()> {
    let (keys, bytes) = dimensions(levels)?;
    for level in 0..levels {
        let (nodes, leaf) = (FANOUT.pow(level), level + 1 == levels);
        let child_bytes = if leaf { VALUE_BYTES } else { NODE_BYTES } as u64;
        for index in 0..nodes {
            let mut node = [0; NODE_BYTES / 8];
            if index + 1 < nodes {
                node[0] = level_start(level) + (index + 1) * NODE_BYTES as u64;
            }
            node[1] = leaf.into();
            for (slot, child) in (index * FANOUT..(index + 1) * FANOUT).enumerate() {
                node[2 + slot] = child * (keys / nodes / FANOUT);
                node[33 + slot] = POINTER | (level_start(level + 1) + child * child_bytes);
            }
            out.write_all(node.as_bytes())?;
        }
    }
    // The log fills its last block, with values that no key points at.
    let mut value = [b' '; VALUE_BYTES];
    value[VALUE_BYTES - 2..].copy_from_slice(b"0\0");
    for _ in 0..(bytes - level_start(levels)) / VALUE_BYTES as u64 {
        out.write_all(&value)?;
        // Counting in place is several times faster than formatting each number.
        for digit in value[..VALUE_BYTES - 1].iter_mut().rev() {
            *digit = if *digit == b'9' { b'0' } else { (*digit).max(b'0') + 1 };
            if *digit != b'0' {
                break;
            }
        }
    }
    out.flush()
}
