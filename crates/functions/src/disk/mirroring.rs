//! Giving a disk a mirror, repairing it and taking it away.
//!
//! The copy is a raw image of the disk, still encrypted if the disk is. It has no snapshots.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use byway::Runtime;

use super::claim::Claim;
use super::recipe::{Files, format_of, locate};
use super::record::{BITMAP_SUFFIX, Mirroring, Record, about, beside, draft, publish};
use super::{Format, finish_background, local_store};
use crate::function::{is_zero, pieces, refused};
use crate::{Function, Leg, Mirror, MirrorStatus, Nbd};

/// Mirrors the disk, which may be being served, to a file, a block device or an NBD URI. A missing file
/// is created. A target that holds data is refused unless `overwrite` is set.
///
/// The mirror starts degraded. A server fills the copy in the background; else [`resynchronise`] does.
pub fn add(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    format: Option<Format>,
    target: &str,
    overwrite: bool,
) -> io::Result<()> {
    let disk = locate(disk.as_ref())?;
    let format = format_of(runtime, &disk, format)?;
    let mut files = Files::new(runtime);
    let size = files.image(&disk, format.is_qcow2(), false)?.size();
    let record = Record::load(&disk)?;
    if let Some(mirror) = record.as_ref().and_then(|record| record.mirror.as_ref()) {
        return Err(refused(format!(
            "the disk is mirrored to {:?} already; remove that first",
            mirror.target
        )));
    }

    let mut mirroring = Mirroring { target: target.into(), disk: disk.clone(), created: None };
    let mut blank = false;
    if !Nbd::is_uri(target) {
        let path = Path::new(target);
        if path.symlink_metadata().is_err() {
            let file = draft(path, Some(&fs::metadata(&disk)?))?;
            file.as_file().set_len(size)?;
            publish(file, path, false)?;
            blank = true;
        }
        let metadata = fs::metadata(path).map_err(|error| about(path, error))?;
        let same =
            |other: fs::Metadata| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino());
        if files.chain.iter().flat_map(fs::metadata).any(same) {
            return Err(about(path, refused("it is one of the disk's own files")));
        }
        // A device keeps the name that was given, which may be a link that outlasts a reboot.
        let absolute = std::path::absolute(path)?.into_os_string().into_string();
        mirroring.target = absolute.map_err(|_| refused("the target's path is not UTF-8"))?;
        mirroring.created = metadata.created().ok().filter(|_| metadata.is_file());
    }
    prepare(&mut *Files::new(&Runtime::local()).target(target, true)?, size, overwrite || blank)?;

    let _claim = Claim::borrow(&disk)?;
    write_bitmap(&disk, size)?;
    let mut record = Record::new(format, record.and_then(|record| record.plain));
    record.mirror = Some(mirroring);
    record.save(&disk)
}

fn prepare(copy: &mut dyn Function, size: u64, overwrite: bool) -> io::Result<()> {
    let mut buf = vec![0; 1 << 20];
    for piece in pieces(0, if overwrite { 0 } else { copy.size().min(size) }, buf.len() as u64) {
        copy.read(&mut buf[..piece.len], piece.offset)?;
        if !is_zero(&buf[..piece.len]) {
            return Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "the target holds data, which mirroring would overwrite",
            ));
        }
    }
    if copy.size() < size {
        copy.resize(size).map_err(|error| {
            refused(format!("the target is smaller than the disk's {size} bytes: {error}"))
        })?;
    }
    copy.flush()
}

/// Where the disk is mirrored to and how that stands, if it is mirrored.
pub fn status(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
) -> io::Result<Option<(String, MirrorStatus)>> {
    let disk = locate(disk.as_ref())?;
    let mirror = Record::load(&disk)?.and_then(|record| record.mirror);
    mirror.map(|mirror| Ok((mirror.target, Files::new(runtime).mirror_status(&disk)?))).transpose()
}

/// Opens both legs again and copies what differs in the dirty regions. That needs no key. If the disk
/// is being served, its server does the work and this waits. `progress` gets the bytes done and the total.
pub fn resynchronise(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let disk = locate(disk.as_ref())?;
    let (format, mirroring) =
        mirrored(&disk).map(|(record, mirroring)| (record.format, mirroring))?;
    let mut cause = "see the server's messages".to_owned();
    let status = || Files::new(runtime).mirror_status(&disk);
    let claim = Claim::borrow(&disk)?;
    if claim.is_borrowed() {
        drop(claim);
        // A server stores its progress at each checkpoint, so a long silence means that it has given up.
        const POLL: Duration = Duration::from_millis(100);
        const MAX_SILENT_POLLS: u32 = 150;
        let (total, mut silent) = (status()?.dirty_bytes, 0);
        let mut least = total;
        while let (MirrorStatus { behind: Some(_), dirty_bytes }, 0..MAX_SILENT_POLLS) =
            (status()?, silent)
        {
            silent = if dirty_bytes < least { 0 } else { silent + 1 };
            least = least.min(dirty_bytes);
            progress(total - least, total);
            std::thread::sleep(POLL);
        }
    } else {
        let mut files = Files::new(runtime);
        let image = files.image(&disk, format.is_qcow2(), true)?;
        let mut mirror = files.mirror(&disk, image, &mirroring)?;
        finish_background(&mut mirror, progress)?;
        mirror.close()?;
        cause = mirror.failure().unwrap_or_default().into();
    }
    match status()?.behind {
        Some(_) => {
            Err(about(&disk, io::Error::other(format!("the mirror is still degraded: {cause}"))))
        }
        None => Ok(()),
    }
}

/// Stops mirroring the disk, which may be being served. The copy stays as it is.
pub fn remove(disk: impl AsRef<Path>) -> io::Result<()> {
    let disk = locate(disk.as_ref())?;
    let (record, _) = mirrored(&disk)?;
    let _claim = Claim::borrow(&disk)?;
    let bitmap = beside(&disk, BITMAP_SUFFIX);
    let exists = bitmap.try_exists()?;
    if exists {
        check_primary(&disk)?;
    }
    record.save(&disk)?;
    if exists { fs::remove_file(bitmap) } else { Ok(()) }
}

/// Takes the mirror out of the disk's record.
fn mirrored(disk: &Path) -> io::Result<(Record, Mirroring)> {
    let parts = Record::load(disk)?
        .and_then(|mut record| record.mirror.take().map(|mirror| (record, mirror)));
    parts.ok_or_else(|| about(disk, refused("the disk has no mirror")))
}

/// Refuses while only the copy has the disk's latest writes.
pub(super) fn check_primary(disk: &Path) -> io::Result<()> {
    match status(&Runtime::local(), disk)? {
        Some((_, MirrorStatus { behind: Some(Leg::Primary), .. })) => Err(about(
            disk,
            refused("only the mirror's copy has the latest writes; resynchronise first"),
        )),
        _ => Ok(()),
    }
}

/// Marks all of the copy as behind, because the disk is about to become the qcow2 image `contents`.
pub(super) fn forget_copy(disk: &Path, contents: &Path) -> io::Result<()> {
    check_primary(disk)?;
    match mirrored(disk) {
        Ok(_) => write_bitmap(disk, Files::new(&Runtime::local()).qcow2(contents, false)?.size()),
        Err(_) => Ok(()),
    }
}

fn write_bitmap(disk: &Path, size: u64) -> io::Result<()> {
    let file = draft(disk, Some(&fs::metadata(disk)?))?;
    Mirror::create(&mut local_store(file.as_file())?, size, Mirror::DEFAULT_REGION)?;
    publish(file, &beside(disk, BITMAP_SUFFIX), true)
}
