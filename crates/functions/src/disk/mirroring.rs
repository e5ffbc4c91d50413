//! Giving a disk a mirror, repairing it and taking it away.
//!
//! The copy is a raw image of the disk, still encrypted if the disk is. It has no snapshots.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use byway::Runtime;

use super::claim::{Claim, Use};
use super::files::{ChainAccess, Files};
use super::lending::Terms;
use super::paths::{Draft, Made, about, beside, reached_path, real_path};
use super::recipe::Survey;
use super::record::{BITMAP_SUFFIX, Mirroring, Record};
use super::{DiskOptions, Format, backing, finish_background, stamp, target};
use crate::function::{is_zero, refused};
use crate::nbd::Uri;
use crate::{Function, Leg, Mirror, MirrorStatus, Nbd, Store, TargetFault};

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
    let options = DiskOptions { format, ..DiskOptions::default() };
    record_mirror(runtime, &reached_path(disk.as_ref())?, &options, target, overwrite).map(drop)
}

/// As [`add`] and then [`resynchronise`]. For a disk that is not being served, it connects to an NBD server
/// only once. Of `options` it uses the format and those for backing files.
pub fn add_and_fill(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    options: &DiskOptions,
    target: &str,
    overwrite: bool,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let reached = reached_path(disk.as_ref())?;
    let (disk, (mut claim, copy)) =
        (real_path(&reached)?, record_mirror(runtime, &reached, options, target, overwrite)?);
    if claim.is_borrowed() {
        drop((copy, claim));
        return await_server(runtime, &disk, progress);
    }
    claim.cover(runtime, (&disk, Use::Write), None)?;
    let mut files = Files::with(runtime, ChainAccess::keyless(options));
    let image = files.image(&reached, mirrored(&disk)?.0.format.is_qcow2(), true)?;
    let copy = copy.map_or_else(|| files.target(target, true), Ok);
    repair_here(runtime, &disk, Mirror::open(image, copy, files.bitmap(&disk, true)?)?, progress)
}

/// Checks and prepares the target, and records it. Returns the target too, if that had to be opened.
fn record_mirror(
    runtime: &Runtime,
    reached: &Path,
    options: &DiskOptions,
    target: &str,
    overwrite: bool,
) -> io::Result<(Claim, Option<Box<dyn Function>>)> {
    let (disk, survey) = (real_path(reached)?, Survey::new(runtime, reached, options)?);
    if survey.has_built_in_encryption() {
        return Err(refused(
            "the copy of an image with built-in encryption would be plaintext; copy the disk to one made with `byway disk create --format qcow2+luks`",
        ));
    }
    // Opening it shows that the copy can be filled.
    let mut files = Files::with(runtime, ChainAccess::keyless(options));
    files.in_use = true;
    let size = files.image(reached, survey.format.is_qcow2(), false)?.size();
    let own_files = std::mem::take(&mut files.chain);
    drop(files);
    let unmirrored = || match Record::load(&disk)? {
        Some(Record { mirror: Some(Mirroring { target, .. }), .. }) => {
            Err(refused(format!("the disk is mirrored to {target:?} already; remove that first")))
        }
        record => Ok(Record::new(survey.format, record.and_then(|record| record.plain))),
    };
    unmirrored()?;

    let mut made = Made::default();
    let mut mirroring =
        Mirroring { target: target.into(), disk: disk.clone(), created: None, size: None };
    if Nbd::is_uri(target) {
        mirroring.target = Uri::absolute(target)?;
    } else {
        let path = Path::new(target);
        if path.symlink_metadata().is_err() {
            let draft = Draft::new(path, Some(&fs::metadata(&disk)?))?;
            draft.file.set_len(size)?;
            made.publish(draft, path, false)?;
        }
        let metadata = fs::metadata(path).map_err(|error| about(path, error))?;
        let is_same =
            |other: fs::Metadata| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino());
        let sidecars = [beside(&disk, super::record::RECORD_SUFFIX), beside(&disk, BITMAP_SUFFIX)];
        if own_files.iter().chain(&sidecars).flat_map(fs::metadata).any(is_same) {
            return Err(about(
                path,
                refused("it is one of the disk's own files; choose another target"),
            ));
        } else if Claim::would_conflict(&Runtime::local(), path, Use::Write)?
            || mirrored(&real_path(path)?).is_ok()
        {
            return Err(about(
                path,
                refused("it is a disk that is in use or mirrored; choose another target"),
            ));
        }
        // A device keeps the name that was given, which may be a link that outlasts a reboot.
        let absolute = std::path::absolute(path)?.into_os_string().into_string();
        mirroring.target =
            absolute.map_err(|_| refused("the target's path is not UTF-8; rename it"))?;
        mirroring.created = metadata.created().ok().filter(|_| metadata.is_file());
    }
    if let Some(other) = target::other_user(&disk, &mirroring.target) {
        return Err(refused(format!("{other:?} is mirrored there; remove that mirror first")));
    }
    let (copy, copy_size) = prepare(target, size, overwrite)?;
    mirroring.size = Some(copy_size);

    let claim = Claim::borrow(runtime, &disk, Terms::Change)?;
    let mut record = unmirrored()?;
    made.publish(new_bitmap(&disk, size)?, &beside(&disk, BITMAP_SUFFIX), true)?;
    record.mirror = Some(mirroring.clone());
    record.save(&disk)?;
    made.keep();
    target::set_user(&mirroring.target, &disk, true);
    Ok((claim, copy))
}

/// Makes sure that the target can take a disk of `size` bytes, and returns its own size.
fn prepare(
    target: &str,
    size: u64,
    overwrite: bool,
) -> io::Result<(Option<Box<dyn Function>>, u64)> {
    let too_small = || format!("the target is smaller than the disk's {size} bytes");
    // With nothing to read, a server that takes one connection can keep it for whoever fills the copy.
    if overwrite
        && Nbd::is_uri(target)
        && let Some(export) = Nbd::inquire(target)?
    {
        export.check_durable()?;
        return match export.size >= size {
            true => Ok((None, export.size)),
            false => Err(refused(format!("{}; enlarge it", too_small()))),
        };
    }
    let mut copy = Files::new(&Runtime::local()).target(target, true)?;
    if !overwrite && !is_blank(&mut *copy, size)? {
        return Err(io::Error::new(
            io::ErrorKind::AlreadyExists,
            "the target holds data, which mirroring would overwrite",
        ));
    }
    if copy.size() < size {
        copy.resize(size)
            .map_err(|error| refused(format!("{} ({error}); enlarge it", too_small())))?;
    }
    copy.flush()?;
    let copy_size = copy.size();
    Ok((Some(copy), copy_size))
}

fn is_blank(copy: &mut dyn Function, size: u64) -> io::Result<bool> {
    let (mut buf, mut offset, end) = (vec![0; 2 << 20], 0, copy.size().min(size));
    while offset < end {
        let mut len = copy.known_zeros(offset, end - offset);
        if len == 0 {
            len = (end - offset).min(buf.len() as u64);
            crate::copy::read(copy, &mut buf[..len as usize], offset)?;
            if !is_zero(&buf[..len as usize]) {
                return Ok(false);
            }
        }
        offset += len;
    }
    Ok(true)
}

/// Where the disk is mirrored to and how that stands, if it is mirrored. It looks at a target that is a file
/// or a device, and asks no NBD server.
pub fn status(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
) -> io::Result<Option<(String, MirrorStatus)>> {
    examine(runtime, disk.as_ref(), false)
}

/// As [`status`], and asks an NBD server too, unless the disk has a writer, which watches the server itself.
pub fn check(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
) -> io::Result<Option<(String, MirrorStatus)>> {
    examine(runtime, disk.as_ref(), true)
}

fn examine(
    runtime: &Runtime,
    disk: &Path,
    asks_server: bool,
) -> io::Result<Option<(String, MirrorStatus)>> {
    let disk = real_path(disk)?;
    let Some(Record { mirror: Some(mirroring), format, .. }) = Record::load(&disk)? else {
        return Ok(None);
    };
    let mut files = Files::new(runtime);
    let (status, size) =
        (files.mirror_status(&disk)?, Mirror::recorded_size(files.bitmap(&disk, false)?)?);
    let size_now = match format.is_qcow2() {
        true => backing::describe(runtime, &disk)?.size,
        false => files.open(&disk, false)?.size(),
    };
    let mut fault = target::find_fault(&disk, size, &mirroring)
        .or((size_now != size).then_some(TargetFault::DiskResized))
        .or_else(|| stamp::has_changed(&disk).then_some(TargetFault::Written));
    if fault.is_none()
        && asks_server
        && Nbd::is_uri(&mirroring.target)
        && !Claim::would_conflict(runtime, &disk, Use::Read)?
    {
        fault = target::ask_server(size, &mirroring);
    }
    Ok(Some((mirroring.target, MirrorStatus { fault, ..status })))
}

/// Opens both legs again and copies what differs in the dirty regions. That needs no key. If the disk
/// is being served, its server does the work and this waits. `progress` gets the bytes done and the total.
pub fn resynchronise(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    resynchronise_with(runtime, disk, &DiskOptions::default(), progress)
}

/// As [`resynchronise`], with options for backing files.
pub fn resynchronise_with(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    options: &DiskOptions,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let (reached, disk) = (reached_path(disk.as_ref())?, real_path(disk.as_ref())?);
    let (record, mirroring) = mirrored(&disk)?;
    let mut claim = Claim::borrow(runtime, &disk, Terms::Change)?;
    if claim.is_borrowed() {
        drop(claim);
        return await_server(runtime, &disk, progress);
    }
    claim.cover(runtime, (&disk, Use::Write), None)?;
    let mut files = Files::with(runtime, ChainAccess::keyless(options));
    let image = files.image(&reached, record.format.is_qcow2(), true)?;
    repair_here(runtime, &disk, files.mirror(&disk, image, &mirroring)?, progress)
}

fn repair_here(
    runtime: &Runtime,
    disk: &Path,
    mut mirror: Mirror,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    finish_background(&mut mirror, progress)?;
    mirror.close()?;
    check_in_step(runtime, disk, mirror.failure().unwrap_or_default())
}

fn await_server(
    runtime: &Runtime,
    disk: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    // A server stores its progress at each checkpoint, so a long silence means that it has given up.
    const POLL: Duration = Duration::from_millis(100);
    const MAX_SILENT_POLLS: u32 = 150;
    let recorded = || Files::new(runtime).mirror_status(disk);
    let is_hopeless = status(runtime, disk)?.is_some_and(|(_, status)| status.fault.is_some());
    let (total, mut silent) = (recorded()?.dirty_bytes, 0);
    let mut least = total;
    while !is_hopeless
        && silent < MAX_SILENT_POLLS
        && let MirrorStatus { behind: Some(_), dirty_bytes, .. } = recorded()?
    {
        silent = if dirty_bytes < least { 0 } else { silent + 1 };
        least = least.min(dirty_bytes);
        progress(total - least, total);
        std::thread::sleep(POLL);
    }
    check_in_step(runtime, disk, "see the server's messages")
}

fn check_in_step(runtime: &Runtime, disk: &Path, cause: &str) -> io::Result<()> {
    let Some((_, status)) = status(runtime, disk)?.filter(|(_, status)| status.is_degraded())
    else {
        return Ok(());
    };
    let cause = status.fault.map_or(cause.into(), |fault| fault.to_string());
    Err(about(disk, io::Error::other(format!("the mirror is still degraded: {cause}"))))
}

/// Stops mirroring the disk, which may be being served. The copy stays as it is.
pub fn remove(disk: impl AsRef<Path>) -> io::Result<()> {
    let disk = real_path(disk.as_ref())?;
    let (record, mirroring) = mirrored(&disk)?;
    let bitmap = beside(&disk, BITMAP_SUFFIX);
    // The target holds some of this disk's writes, which the other's bitmap knows nothing of.
    if let Some(other) =
        target::other_user(&disk, &mirroring.target).filter(|_| mirroring.disk == disk)
    {
        let _claim = Claim::borrow(&Runtime::local(), &other, Terms::Change)?;
        forget_copy(
            &other,
            Mirror::recorded_size(Files::new(&Runtime::local()).bitmap(&other, false)?)?,
        )?;
    }
    let _claim = Claim::borrow(&Runtime::local(), &disk, Terms::Change)?;
    if bitmap.is_file() {
        check_primary(&disk)?;
    }
    record.save(&disk)?;
    target::set_user(&mirroring.target, &disk, false);
    if bitmap.is_file() { fs::remove_file(bitmap) } else { Ok(()) }
}

/// Refuses a file that is some disk's copy, since a write to it would go unseen by that disk's bitmap.
pub fn check_not_a_copy(file: impl AsRef<Path>) -> io::Result<()> {
    let file = real_path(file.as_ref())?;
    match file.to_str().and_then(|target| target::other_user(&file, target)) {
        Some(disk) => Err(about(
            &file,
            refused(format!("it is the mirror of {disk:?}; remove that mirror first")),
        )),
        None => Ok(()),
    }
}

/// Takes the mirror out of the disk's record.
pub(super) fn mirrored(disk: &Path) -> io::Result<(Record, Mirroring)> {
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

/// Marks all of the copy, if there is one, as behind a disk of `size` bytes.
pub(super) fn forget_copy(disk: &Path, size: u64) -> io::Result<()> {
    check_primary(disk)?;
    match mirrored(disk) {
        Ok(_) => new_bitmap(disk, size)?.publish(&beside(disk, BITMAP_SUFFIX), true),
        Err(_) => Ok(()),
    }
}

fn new_bitmap(disk: &Path, size: u64) -> io::Result<Draft> {
    let draft = Draft::new(disk, Some(&fs::metadata(disk)?))?;
    Mirror::create(&mut Store::of_draft(&draft.file)?, size, Mirror::DEFAULT_REGION)?;
    Ok(draft)
}
