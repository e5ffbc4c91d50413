//! Turns FIEMAP's answers into extents, accepting only the flags that are known to be safe.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use byway_route::Cause;

use crate::sys::{Fiemap, RawExtent};
use crate::{Extent, failed};

const LAST: u32 = 0x1;
const DELAYED: u32 = 0x2 | 0x4;
const INLINE: u32 = 0x200;
const UNWRITTEN: u32 = 0x800;
const MERGED: u32 = 0x1000;
const SHARED: u32 = 0x2000;

/// The written extents in `range`, cut to it. Both its ends are multiples of 512.
///
/// The addresses hold only while nothing else can change the file, and only if none of its pages
/// in the range were dirty.
pub fn read_extents(file: BorrowedFd<'_>, range: Range<u64>) -> Result<Vec<Extent>, Cause> {
    read_extents_while(file, range, || true).map(Option::unwrap_or_default)
}

/// The same, but gives up with `None` once `is_wanted`, asked before each system call, says no.
pub fn read_extents_while(
    file: BorrowedFd<'_>,
    range: Range<u64>,
    is_wanted: impl Fn() -> bool,
) -> Result<Option<Vec<Extent>>, Cause> {
    let (mut fiemap, mut extents, mut next) = (Fiemap::new(), Vec::new(), range.start);
    while next < range.end {
        if !is_wanted() {
            return Ok(None);
        }
        let (batch, more) = fiemap.fetch(file, next, range.end - next).map_err(failed)?;
        for raw in batch {
            // Extents overhang the range that was asked for, at either end.
            extents.extend(written(raw)?.and_then(|extent| extent.within(next..range.end)));
            next = next.max(raw.logical + raw.length);
        }
        if !more {
            break;
        }
    }
    Ok(Some(extents))
}

fn written(raw: &RawExtent) -> Result<Option<Extent>, Cause> {
    let refusal = if raw.flags & INLINE != 0 {
        Cause::Inline
    } else if raw.flags & DELAYED != 0 {
        Cause::DelayedAllocation
    } else if raw.flags & !(LAST | UNWRITTEN | MERGED | SHARED) != 0 {
        Cause::UnknownExtent
    } else if raw.length == 0 || !(raw.logical | raw.physical | raw.length).is_multiple_of(512) {
        Cause::UnalignedExtent
    } else if raw.physical.saturating_add(raw.length) > Extent::ADDRESS_LIMIT {
        Cause::DistantExtent
    } else {
        let shared = raw.flags & SHARED != 0;
        let extent = Extent { offset: raw.logical, len: raw.length, address: raw.physical, shared };
        return Ok((raw.flags & UNWRITTEN == 0).then_some(extent));
    };
    Err(refusal)
}
