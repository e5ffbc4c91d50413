//! Snapshots of qcow2 disks.
//!
//! The snapshot `NAME` of the disk `FILE` is the read-only image `FILE@NAME`. Its contents never change.

mod delete;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use byway::Runtime;
pub use delete::delete;
use rustix::fs::{CWD, RenameFlags};

use super::adapters::Bytes;
use super::backing::{self, Chain, MAX_CHAIN};
use super::claim::{Claim, Use};
use super::files::{ChainAccess, Files};
use super::lending::Terms;
use super::paths::{
    Draft, Made, about, beside, file_name, folder, reached_path, real_path, sync_folder,
};
use super::record::{BITMAP_SUFFIX, RECORD_SUFFIX, Record};
use super::users::{self, Users};
use super::{DiskOptions, Format, mirroring};
use crate::function::refused;
use crate::{Backing, BackingFormat, Function, Qcow2, Store};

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

/// A disk that can have snapshots.
pub(super) struct Subject {
    /// Its real path, and the one that it was named by.
    path: PathBuf,
    reached: PathBuf,
    format: Format,
}

impl Subject {
    /// Asking for a snapshot says that an unrecorded disk is qcow2.
    pub fn new(disk: &Path) -> io::Result<Self> {
        let (path, reached) = (real_path(disk)?, reached_path(disk)?);
        let format = Record::load(&path)?.map_or(Format::Qcow2, |record| record.format);
        if !format.is_qcow2() {
            let name = format.name();
            let remedy = "copy it to a qcow2 disk with `byway disk read` and `byway disk write`";
            return Err(about(
                &path,
                refused(format!(
                    "only qcow2 disks have snapshots, and this one is {name}; {remedy}"
                )),
            ));
        }
        Ok(Self { path, reached, format })
    }

    /// A snapshot finds its backing file from the disk's real folder, so a link must lead to the same one.
    fn chain(&self, runtime: &Runtime) -> io::Result<Chain> {
        let chain = Chain::read(runtime, &self.reached, None)?;
        let is_same = |real: Chain| real.paths == chain.paths;
        if self.reached != self.path && !Chain::read(runtime, &self.path, None).is_ok_and(is_same) {
            return Err(about(
                &self.reached,
                refused(
                    "through this link the image has another backing file than by its own path; give that an absolute name with `qemu-img rebase -u`",
                ),
            ));
        }
        Ok(chain)
    }

    fn snapshot_path(&self, name: &str) -> io::Result<PathBuf> {
        check_name(name).map(|()| beside(&self.path, &format!("@{name}")))
    }

    fn existing(&self, name: &str) -> io::Result<PathBuf> {
        let snapshot = self.snapshot_path(name)?;
        if !snapshot.exists() {
            let message =
                format!("no snapshot is named {name:?}; `byway disk snapshot list` shows them");
            return Err(about(&self.path, io::Error::new(io::ErrorKind::NotFound, message)));
        }
        Chain::read(&Runtime::local(), &snapshot, None)?;
        Ok(snapshot)
    }

    /// The name of the snapshot that `path` would be.
    fn snapshot_name(&self, path: &Path) -> Option<String> {
        let name = path
            .as_os_str()
            .as_bytes()
            .strip_prefix(beside(&self.path, "@").as_os_str().as_bytes())?;
        String::from_utf8(name.into()).ok().filter(|name| check_name(name).is_ok())
    }
}

/// Freezes the disk's present contents as the snapshot `name`. The disk may be being served.
pub fn create(disk: impl AsRef<Path>, name: &str) -> io::Result<()> {
    let disk = Subject::new(disk.as_ref())?;
    let _claim = Claim::borrow(&Runtime::local(), &disk.path, Terms::Change)?;
    freeze(&disk, name)
}

/// The disk's snapshots, oldest first.
pub fn list(runtime: &Runtime, disk: impl AsRef<Path>) -> io::Result<Vec<Snapshot>> {
    let disk = Subject::new(disk.as_ref())?;
    let chain = Chain::read(runtime, &disk.reached, None)?;
    let mut snapshots = Vec::new();
    for entry in fs::read_dir(folder(&disk.path))? {
        let path = entry?.path();
        if let Some(name) = disk.snapshot_name(&path)
            && backing::describe(runtime, &path).is_ok()
            && !is_leftover(runtime, &path)
        {
            let metadata = path.metadata()?;
            let (taken, allocated) = (metadata.modified()?, metadata.blocks() * 512);
            snapshots.push(Snapshot {
                name,
                in_chain: chain.paths.contains(&path),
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
    let (disk, runtime) = (Subject::new(disk.as_ref())?, Runtime::local());
    let _claim = Claim::take(&runtime, &disk.path)?;
    let snapshot = disk.existing(name)?;
    Files::new(&runtime).open(&disk.path, true)?;
    open_alone(&snapshot, false)?;
    let overlay = overlay(&disk.path, &snapshot, &name_from(&disk.reached, &snapshot))?;
    mirroring::forget_copy(&disk.path, backing::describe(&runtime, &snapshot)?.size)?;
    overlay.publish(&disk.path, true)
}

/// Makes the new disk `clone`, which starts as the snapshot `name` and is backed by it.
pub fn clone(disk: impl AsRef<Path>, name: &str, clone: impl AsRef<Path>) -> io::Result<()> {
    let (disk, clone) = (Subject::new(disk.as_ref())?, clone.as_ref());
    let clone = real_path(folder(clone))?.join(file_name(clone));
    // One who may not list the folder cannot lock it, and is among the readers that `delete` allows for.
    let _lock = users::lock(&disk.path);
    let (snapshot, mut made) = (disk.existing(name)?, Made::default());
    open_alone(&snapshot, false)?;
    made.publish(overlay(&clone, &snapshot, &name_from(&clone, &snapshot))?, &clone, false)?;
    if folder(&clone) != folder(&snapshot) {
        let mut users = Users::of(&snapshot);
        users.add(&clone);
        match users.save(&snapshot) {
            Err(_) if delete::others_may_read(&snapshot)? => {}
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
            saved => saved?,
        }
    }
    Record::new(disk.format, None).save(&clone)?;
    made.keep();
    Ok(())
}

/// Copies what the disk reads from snapshots and other backing files into its own image, and returns
/// the files that it no longer needs. `progress` gets the bytes done and the total.
pub fn merge(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<Vec<PathBuf>> {
    merge_with(runtime, disk, &DiskOptions::default(), progress)
}

/// As [`merge`], with options for backing files, and the passphrase of any built-in encryption.
pub fn merge_with(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    options: &DiskOptions,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<Vec<PathBuf>> {
    let disk = Subject::new(disk.as_ref())?;
    let mut claim = Claim::take(runtime, &disk.path)?;
    let chain = Chain::read(runtime, &disk.reached, options.backing_format)?;
    check_stays_encrypted(&chain)?;
    claim.cover(runtime, (&disk.path, Use::Write), Some(&chain))?;
    let mut files = Files::with(runtime, ChainAccess::unlock(runtime, &chain, options)?);
    let mut image = files.qcow2(&disk.reached, true)?;
    image.merge(progress)?;
    image.close()?;
    Ok(files.chain.split_off(1))
}

/// Refuses to copy from backing files with built-in encryption into an image without it.
fn check_stays_encrypted(chain: &Chain) -> io::Result<()> {
    if chain.is_encrypted() && !chain.headers[0].encrypted {
        return Err(about(
            &chain.paths[0],
            refused(
                "it would get an encrypted backing file's data as plaintext; if you mean that, use `qemu-img rebase`",
            ),
        ));
    }
    Ok(())
}

/// Makes the image a snapshot and puts an empty one above it, in one atomic exchange. Until then the new
/// image has the snapshot's name and so names itself as backing, which marks it as left by a crash.
pub(super) fn freeze(disk: &Subject, name: &str) -> io::Result<()> {
    let (snapshot, runtime) = (disk.snapshot_path(name)?, Runtime::local());
    mirroring::check_primary(&disk.path)?;
    if disk.chain(&runtime)?.paths.len() > MAX_CHAIN {
        return Err(refused(format!(
            "the disk has {MAX_CHAIN} backing files; delete a snapshot first"
        )));
    }
    // Opening to write gives back what a crash leaked, which could never be done later.
    open_alone(&disk.path, true)?.close()?;
    let (overlay, mut made) =
        (overlay(&disk.path, &disk.path, &name_from(&disk.reached, &snapshot))?, Made::default());
    made.publish(overlay, &snapshot, is_leftover(&runtime, &snapshot))?;
    rustix::fs::renameat_with(CWD, &disk.path, CWD, &snapshot, RenameFlags::EXCHANGE)?;
    made.keep();
    sync_folder(&snapshot)?;
    let frozen = fs::File::open(&snapshot)?;
    frozen.set_modified(SystemTime::now())?;
    frozen.set_permissions(Permissions::from_mode(frozen.metadata()?.mode() & 0o444))?;
    // Without the list, deleting the snapshot has to be forced.
    _ = Users::none(true).save(&snapshot);
    Ok(())
}

/// Opens an image for its tables' sake, without its backing file or key.
fn open_alone(image: &Path, writable: bool) -> io::Result<Qcow2> {
    let file = Files::new(&Runtime::local()).open(image, writable)?;
    Qcow2::open(file, writable, |_| Ok(Box::new(Bytes::default())))
        .map_err(|error| about(image, error))
}

/// The backing name by which an image that is reached as `image` finds `snapshot`.
fn name_from(image: &Path, snapshot: &Path) -> PathBuf {
    if folder(image) == folder(snapshot) {
        backing::spell(file_name(snapshot).as_ref())
    } else {
        snapshot.into()
    }
}

/// Drafts an empty image near `path`, shaped like `model`, that names `backing`.
fn overlay(path: &Path, model: &Path, backing: &Path) -> io::Result<Draft> {
    let draft = Draft::new(path, Some(&fs::metadata(model)?))?;
    let backing = Backing { path: backing.into(), format: Some(BackingFormat::Qcow2) };
    let mut model = Files::new(&Runtime::local()).open(model, false)?;
    Qcow2::create_like(&mut Store::of_draft(&draft.file)?, &mut *model, &backing)?;
    Ok(draft)
}

fn check_name(name: &str) -> io::Result<()> {
    let reserved = name.ends_with(RECORD_SUFFIX) || name.ends_with(BITMAP_SUFFIX);
    if name.is_empty()
        || reserved
        || name.contains(|letter: char| letter.is_control() || "/@".contains(letter))
    {
        return Err(refused(format!(
            "{name:?} cannot be a snapshot's name; choose one without /, @, control characters or a .byway ending"
        )));
    }
    Ok(())
}

/// Whether a crash in [`freeze`] left this image.
fn is_leftover(runtime: &Runtime, image: &Path) -> bool {
    backing::parent_of(runtime, image).is_some_and(|parent| parent == image)
}
