//! Snapshots of qcow2 disks.
//!
//! The snapshot `NAME` of the disk `FILE` is the read-only image `FILE@NAME`. Nothing here changes or
//! deletes one, since a clone anywhere may be backed by it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use byway::Runtime;
use rustix::fs::{CWD, RenameFlags};
use tempfile::NamedTempFile;

use super::claim::Claim;
use super::recipe::{Files, MAX_CHAIN, locate};
use super::record::{
    BITMAP_SUFFIX, RECORD_SUFFIX, Record, about, beside, draft, file_name, folder, publish,
    sync_folder,
};
use super::{Format, local_store, mirroring};
use crate::function::refused;
use crate::{Backing, Function, Qcow2};

/// One snapshot of a disk.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Its name.
    pub name: String,
    /// Its image.
    pub path: PathBuf,
    /// When it was taken.
    pub taken: SystemTime,
    /// The space that its image takes.
    pub allocated: u64,
    /// Whether the disk still reads from it.
    pub in_chain: bool,
}

/// Freezes the disk's present contents as the snapshot `name`. The disk may be being served.
pub fn create(disk: impl AsRef<Path>, name: &str) -> io::Result<()> {
    let (disk, _) = qcow2_disk(disk.as_ref())?;
    let _claim = Claim::borrow(&disk)?;
    freeze(&disk, name)
}

/// The disk's snapshots, oldest first.
pub fn list(runtime: &Runtime, disk: impl AsRef<Path>) -> io::Result<Vec<Snapshot>> {
    let (disk, _) = qcow2_disk(disk.as_ref())?;
    let mut files = Files::new(runtime);
    files.qcow2(&disk, false)?;
    let prefix = beside(file_name(&disk).as_ref(), "@");
    let mut snapshots = Vec::new();
    for entry in fs::read_dir(folder(&disk))? {
        let entry = entry?;
        let (entry_name, path) = (entry.file_name(), entry.path());
        let name = entry_name
            .as_bytes()
            .strip_prefix(prefix.as_os_str().as_bytes())
            .map(String::from_utf8_lossy);
        if let Some(name) =
            name.filter(|name| check_name(name).is_ok() && is_snapshot(runtime, &path))
        {
            let metadata = entry.metadata()?;
            let (taken, allocated) = (metadata.modified()?, metadata.blocks() * 512);
            snapshots.push(Snapshot {
                name: name.into(),
                in_chain: files.chain.contains(&path),
                path,
                taken,
                allocated,
            });
        }
    }
    snapshots.sort_by_key(|snapshot| snapshot.taken);
    Ok(snapshots)
}

/// Discards what was written since the last snapshot, and returns the disk to the snapshot `name`.
/// Every snapshot stays, later ones too.
pub fn revert(disk: impl AsRef<Path>, name: &str) -> io::Result<()> {
    let (disk, _) = qcow2_disk(disk.as_ref())?;
    let _claim = Claim::take(&disk)?;
    let snapshot = existing(&disk, name)?;
    Files::new(&Runtime::local()).open(&disk, true)?;
    let overlay = overlay(&disk, &snapshot, file_name(&snapshot).as_ref())?;
    mirroring::forget_copy(&disk, &snapshot)?;
    publish(overlay, &disk, true)
}

/// Makes the new disk `clone`, which starts as the snapshot `name` and is backed by it.
pub fn clone(disk: impl AsRef<Path>, name: &str, clone: impl AsRef<Path>) -> io::Result<()> {
    let ((disk, format), clone) = (qcow2_disk(disk.as_ref())?, clone.as_ref());
    let snapshot = existing(&disk, name)?;
    let same_folder = locate(folder(clone))? == folder(&disk);
    let backing = if same_folder { file_name(&snapshot).as_ref() } else { &*snapshot };
    publish(overlay(clone, &snapshot, backing)?, clone, false)?;
    Record::new(format, None).save(clone)
}

/// Copies what the disk reads from snapshots and other backing files into its own image, and returns
/// the files that it no longer needs. `progress` gets the bytes done and the total.
pub fn merge(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<Vec<PathBuf>> {
    let (disk, _) = qcow2_disk(disk.as_ref())?;
    let _claim = Claim::take(&disk)?;
    let mut files = Files::new(runtime);
    let mut image = files.qcow2(&disk, true)?;
    image.merge(progress)?;
    image.close()?;
    Ok(files.chain.split_off(1))
}

/// Makes the image a snapshot and puts an empty one above it, in one atomic exchange. Until then the new
/// image has the snapshot's name and so names itself as backing, which marks it as left by a crash.
pub(super) fn freeze(disk: &Path, name: &str) -> io::Result<()> {
    check_name(name)?;
    mirroring::check_primary(disk)?;
    let snapshot = beside(disk, &format!("@{name}"));
    let mut files = Files::new(&Runtime::local());
    // Opening to write gives back what a crash leaked, which could never be done later.
    files.qcow2(disk, true)?.close()?;
    if files.chain.len() > MAX_CHAIN {
        return Err(refused(format!("the disk has {MAX_CHAIN} backing files; merge it first")));
    }
    let leftover = backing_of(&Runtime::local(), &snapshot)
        .is_ok_and(|backing| names_itself(&snapshot, backing));
    publish(overlay(disk, disk, file_name(&snapshot).as_ref())?, &snapshot, leftover)?;
    rustix::fs::renameat_with(CWD, disk, CWD, &snapshot, RenameFlags::EXCHANGE)
        .inspect_err(|_| _ = fs::remove_file(&snapshot))?;
    sync_folder(disk)?;
    let frozen = fs::File::open(&snapshot)?;
    frozen.set_modified(SystemTime::now())?;
    frozen.set_permissions(Permissions::from_mode(frozen.metadata()?.mode() & 0o444))
}

/// Drafts an empty image near `path`, shaped like `model`, that names `backing`.
fn overlay(path: &Path, model: &Path, backing: &Path) -> io::Result<NamedTempFile> {
    let (size, cluster, _) =
        Qcow2::describe(&mut *Files::new(&Runtime::local()).open(model, false)?)?;
    let file = draft(path, Some(&fs::metadata(model)?))?;
    let backing = Backing { path: backing.into(), qcow2: true };
    Qcow2::create(&mut local_store(file.as_file())?, size, cluster, Some(&backing))?;
    Ok(file)
}

/// Asking for a snapshot says that an unrecorded disk is qcow2.
fn qcow2_disk(path: &Path) -> io::Result<(PathBuf, Format)> {
    let path = locate(path)?;
    match Record::load(&path)?.map_or(Format::Qcow2, |record| record.format) {
        format if format.is_qcow2() => Ok((path, format)),
        format => Err(about(
            &path,
            refused(format!("only qcow2 disks have snapshots, and this one is {}", format.name())),
        )),
    }
}

fn check_name(name: &str) -> io::Result<()> {
    let reserved = name.ends_with(RECORD_SUFFIX) || name.ends_with(BITMAP_SUFFIX);
    if name.is_empty()
        || reserved
        || name.contains(|letter: char| letter.is_control() || "/@".contains(letter))
    {
        return Err(refused(format!("{name:?} cannot be a snapshot's name")));
    }
    Ok(())
}

fn existing(disk: &Path, name: &str) -> io::Result<PathBuf> {
    check_name(name)?;
    let snapshot = beside(disk, &format!("@{name}"));
    if !snapshot.exists() {
        return Err(about(
            disk,
            io::Error::new(io::ErrorKind::NotFound, format!("no snapshot is named {name:?}")),
        ));
    }
    Files::new(&Runtime::local()).qcow2(&snapshot, false)?;
    Ok(snapshot)
}

fn backing_of(runtime: &Runtime, image: &Path) -> io::Result<Option<Backing>> {
    Ok(Qcow2::describe(&mut *Files::new(runtime).open(image, false)?)?.2)
}

fn names_itself(image: &Path, backing: Option<Backing>) -> bool {
    backing.is_some_and(|backing| backing.path == file_name(image))
}

fn is_snapshot(runtime: &Runtime, image: &Path) -> bool {
    backing_of(runtime, image).is_ok_and(|backing| !names_itself(image, backing))
}
