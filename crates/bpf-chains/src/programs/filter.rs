//! A scan of fixed-size records that returns only those that match.

use std::io;
use std::ops::{Range, RangeInclusive};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::shipped;
use crate::RunChain;
use crate::chain::SCRATCH_BYTES;

/// The largest record.
pub const MAX_RECORD_BYTES: usize = 2048;

/// The first read of each chain. It is small because a chain with many matches gets no further.
const FIRST_READ_BYTES: u64 = 4096;

shipped!(FILTER, "filter.o", "the filter is not valid");

/// Which records match.
#[derive(Clone, Debug)]
pub struct Filter {
    /// The size of each record, up to [`MAX_RECORD_BYTES`].
    pub record_bytes: usize,
    /// Where in a record the field is: an unsigned little-endian number of 1 to 8 bytes.
    pub field: Range<usize>,
    /// The values of the field that match.
    pub values: RangeInclusive<u64>,
}

/// `struct filter` in `filter.c`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Position {
    offset: u64,
    end: u64,
    mask: u64,
    low: u64,
    span: u64,
    record_bytes: u32,
    field_offset: u32,
}

/// Calls `matched` with each matching record that lies wholly in `bytes` and in the file, in order.
/// The first record starts at `bytes.start`.
pub fn scan(
    file: &impl RunChain,
    bytes: Range<u64>,
    filter: &Filter,
    mut matched: impl FnMut(&[u8]),
) -> io::Result<()> {
    let Filter { record_bytes, field, values } = filter;
    if *record_bytes > MAX_RECORD_BYTES
        || field.end > *record_bytes
        || !(1..=8).contains(&field.len())
    {
        let message = "a record has at most 2048 bytes, and its field is 1 to 8 of them";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    let Some(span) = values.end().checked_sub(*values.start()) else { return Ok(()) };
    let mut position = Position {
        offset: bytes.start,
        end: bytes.end.min(i64::MAX as u64),
        mask: u64::MAX >> (64 - 8 * field.len()),
        low: *values.start(),
        span,
        record_bytes: *record_bytes as u32,
        field_offset: field.start as u32,
    };
    let mut result = [0; SCRATCH_BYTES];
    while position.offset < position.end {
        let first = FIRST_READ_BYTES.min(position.end - position.offset) as usize;
        let request = FILTER.request(position.offset, first, position.as_bytes());
        let len = file.run_chain(request, &mut result)?;
        let (next, records) =
            Position::read_from_prefix(&result[..len]).map_err(|_| io::ErrorKind::InvalidData)?;
        records.chunks_exact(*record_bytes).for_each(&mut matched);
        position = next;
    }
    Ok(())
}
