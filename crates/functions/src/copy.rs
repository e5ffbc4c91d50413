//! Making a range of one disk equal to another's.

use std::io;

use byway_nvme::notify::SLOT_BYTES;

use crate::function::is_zero;
use crate::{Data, Function, Transfer};

/// Which disk an error came from.
pub(crate) enum Failure {
    Source(io::Error),
    Target(io::Error),
}

/// The size of one request. A file's queue takes no longer ones.
const REQUEST: usize = SLOT_BYTES;
/// How much is compared at once, with all of its requests in flight.
const WINDOW: u64 = 2 << 20;

/// Copies a range from `source` to `target`. What is equal already is not written, so a sparse copy stays
/// sparse, and what is known to be zeros is not read.
pub(crate) fn range(
    source: &mut dyn Function,
    target: &mut dyn Function,
    mut offset: u64,
    end: u64,
) -> Result<(), Failure> {
    while offset < end {
        let rest = end - offset;
        let zeros = source.known_zeros(offset, rest);
        let zeros = if zeros < rest { zeros - zeros % REQUEST as u64 } else { rest };
        if zeros > 0 {
            let agreed = target.known_zeros(offset, zeros);
            if agreed < zeros {
                target.discard(offset + agreed, zeros - agreed).map_err(Failure::Target)?;
            }
            offset += zeros;
        } else {
            compare_and_copy(source, target, offset, rest.min(WINDOW) as usize)?;
            offset += rest.min(WINDOW);
        }
    }
    Ok(())
}

fn compare_and_copy(
    source: &mut dyn Function,
    target: &mut dyn Function,
    offset: u64,
    len: usize,
) -> Result<(), Failure> {
    let (mut wanted, mut found) = (vec![0; len], vec![0; len]);
    read(source, &mut wanted, offset).map_err(Failure::Source)?;
    // A sector that cannot be read may well be mended by a write.
    let is_known = target.known_zeros(offset, len as u64) == len as u64
        || read(target, &mut found, offset).is_ok();
    let parts = (offset..).step_by(REQUEST).zip(wanted.chunks(REQUEST).zip(found.chunks(REQUEST)));
    let mut writes = Vec::new();
    for (offset, (wanted, _)) in parts.filter(|(_, (wanted, found))| !is_known || wanted != found) {
        if is_zero(wanted) {
            target.discard(offset, wanted.len() as u64).map_err(Failure::Target)?;
        } else {
            writes.push(Transfer::new(offset, Data::Write(wanted)));
        }
    }
    run(target, writes).map_err(Failure::Target)
}

/// Fills `buf` with one batch of reads.
pub(crate) fn read(disk: &mut dyn Function, buf: &mut [u8], offset: u64) -> io::Result<()> {
    let parts = (offset..).step_by(REQUEST).zip(buf.chunks_mut(REQUEST));
    run(disk, parts.map(|(offset, part)| Transfer::new(offset, Data::Read(part))).collect())
}

fn run(disk: &mut dyn Function, mut batch: Vec<Transfer<'_>>) -> io::Result<()> {
    disk.transfer(&mut batch);
    batch.into_iter().try_for_each(|transfer| transfer.result)
}
