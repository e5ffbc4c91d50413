//! Noticing that another program has written a mirrored disk or its copy.
//!
//! When a writer's claim ends, the two files' mtimes are stored in bytes 32 to 48 of the bitmap, in
//! nanoseconds and little-endian. Zero means that one is not known, as while the disk is claimed. The
//! stamp is never synced: a stale one only costs a comparison of the legs.

use std::fs;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use byway::Runtime;
use zerocopy::IntoBytes;
use zerocopy::little_endian::I64;

use super::files::Files;
use super::mirroring::{forget_copy, mirrored};
use super::paths::beside;
use super::record::BITMAP_SUFFIX;
use crate::{Leg, Mirror};

const OFFSET: u64 = 32;

type Stamp = [I64; 2];

/// `None` for a disk that has no mirror. A device or an NBD export has no mtime.
fn current(disk: &Path) -> Option<Stamp> {
    let target = mirrored(disk).ok()?.1.target;
    Some([disk, Path::new(&target)].map(|path| {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file);
        let nanos =
            |it: fs::Metadata| it.mtime().wrapping_mul(1_000_000_000).wrapping_add(it.mtime_nsec());
        file.map_or(0, nanos).into()
    }))
}

fn store(disk: &Path, stamp: Stamp) -> io::Result<()> {
    let bitmap = fs::File::options().write(true).open(beside(disk, BITMAP_SUFFIX))?;
    bitmap.write_all_at(stamp.as_bytes(), OFFSET)
}

fn stored(disk: &Path) -> Option<Stamp> {
    let (mut files, mut stamp) = (Files::new(&Runtime::local()), Stamp::default());
    // While the copy is the good leg, nothing may make it look behind.
    files.mirror_status(disk).ok().filter(|status| status.behind != Some(Leg::Primary))?;
    files.bitmap(disk, false).ok()?.read(stamp.as_mut_bytes(), OFFSET).ok()?;
    Some(stamp)
}

/// Whether either file has been written since the last claim ended.
pub(super) fn has_changed(disk: &Path) -> bool {
    let stamps = current(disk).and_then(|now| Some((now, stored(disk)?)));
    stamps
        .is_some_and(|(now, then)| now.iter().zip(&then).any(|(a, b)| a != b && *a != 0 && *b != 0))
}

/// For the start of a writer's claim. After a change, all of the copy is behind.
pub(super) fn clear(disk: &Path) -> io::Result<()> {
    if has_changed(disk) {
        let bitmap = Files::new(&Runtime::local()).bitmap(disk, false)?;
        return forget_copy(disk, Mirror::recorded_size(bitmap)?);
    }
    match current(disk).and_then(|_| stored(disk)) {
        Some(_) => store(disk, Stamp::default()),
        None => Ok(()),
    }
}

/// For its end.
pub(super) fn set(disk: &Path) {
    if let Some(stamp) = current(disk).filter(|_| stored(disk).is_some())
        && let Err(error) = store(disk, stamp)
    {
        tracing::warn!("another program's writes to {disk:?} will not be noticed: {error}");
    }
}
