//! Deleting a snapshot.
//!
//! Each of the disk's images that it backs is replaced, by a rename, with one that has the same contents
//! and skips it. So a crash leaves every image whole, and a clone that has the old files open keeps them.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use byway::Runtime;

use super::{Subject, check_stays_encrypted, is_leftover};
use crate::copy::{self, Failure};
use crate::disk::backing::{self, Chain};
use crate::disk::claim::Claim;
use crate::disk::files::{ChainAccess, Files};
use crate::disk::paths::{DRAFT_PREFIX, Draft, about, file_name, folder, real_path, sync_folder};
use crate::disk::record::Record;
use crate::disk::users::{self, Users};
use crate::function::refused;
use crate::{Backing, DiskOptions, Store};

/// Deletes the snapshot `name`, and keeps the contents of the disk and of its other snapshots.
///
/// It refuses while the snapshot backs a clone. If it cannot be sure of that, as when a clone is no longer
/// where it was made, it refuses unless `force` is set. Of `options` it uses those for backing files, and
/// the passphrase of any built-in encryption. `progress` gets the bytes done and the total of each image.
pub fn delete(
    runtime: &Runtime,
    disk: impl AsRef<Path>,
    name: &str,
    options: &DiskOptions,
    force: bool,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let disk = Subject::new(disk.as_ref())?;
    let _claim = Claim::take(runtime, &disk.path)?;
    let _lock = users::lock(&disk.path)?;
    let snapshot = disk.existing(name)?;
    disk.chain(runtime)?;
    // The name may be a link, and a writable file of that name may be a disk of its own.
    if !is_frozen(&snapshot) {
        return Err(about(
            &snapshot,
            refused("it is not a read-only file, as a snapshot is; remove it yourself"),
        ));
    }

    let users = Users::of(&snapshot);
    let children = children(&snapshot, &users)?;
    let is_own = |image: &Path| {
        image == disk.path || (disk.snapshot_name(image).is_some() && is_frozen(image))
    };
    if let Some(clone) = children.iter().find(|child| !is_own(child)) {
        return Err(about(
            &snapshot,
            refused(format!(
                "it backs {clone:?}; first delete that, or make it stand alone with `byway disk snapshot merge`"
            )),
        ));
    }
    if let Some(doubt) = doubt(&snapshot, &users)?.filter(|_| !force) {
        return Err(about(
            &snapshot,
            refused(format!("{doubt}; if no clone needs it, give --force")),
        ));
    }

    for child in &children {
        skip_parent(runtime, child, &snapshot, options, progress)?;
    }
    fs::remove_file(&snapshot)?;
    Users::none(false).save(&snapshot)?;
    sync_folder(&snapshot)
}

fn is_frozen(image: &Path) -> bool {
    image
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o222 == 0)
}

/// The images that name `snapshot` as their backing file, in its folder and in those of its clones.
fn children(snapshot: &Path, users: &Users) -> io::Result<BTreeSet<PathBuf>> {
    // Most of the files are nothing to do with the disk, so none goes to the daemon.
    let runtime = &Runtime::local();
    let clones = users.disks.iter().map(|clone| folder(clone)).filter(|folder| folder.exists());
    let mut children = BTreeSet::new();
    for folder in clones.chain([folder(snapshot)]).collect::<BTreeSet<_>>() {
        for entry in fs::read_dir(folder).map_err(|error| about(folder, error))? {
            let path = entry?.path();
            // A raw disk's guest can write any header.
            let is_raw =
                || matches!(Record::load(&path), Ok(Some(record)) if !record.format.is_qcow2());
            if path.is_file()
                && !file_name(&path).as_bytes().starts_with(DRAFT_PREFIX.as_bytes())
                && backing::parent_of(runtime, &path).is_some_and(|parent| parent == snapshot)
                && !is_leftover(runtime, &path)
                && !is_raw()
            {
                children.insert(real_path(&path)?);
            }
        }
    }
    Ok(children)
}

/// Why the snapshot might have a clone that [`children`] does not find.
fn doubt(snapshot: &Path, users: &Users) -> io::Result<Option<String>> {
    Ok(if let Some(clone) = users.disks.iter().find(|clone| fs::File::open(clone).is_err()) {
        Some(format!("its clone {clone:?} has been deleted or moved, or cannot be read"))
    } else if !users.is_complete {
        Some("no list has been kept of its clones in other folders".into())
    } else if others_may_read(snapshot)? {
        Some("other users may read it, and so may have cloned it unseen".into())
    } else {
        None
    })
}

pub(super) fn others_may_read(file: &Path) -> io::Result<bool> {
    Ok(file.metadata()?.mode() & 0o044 != 0 && folder(file).metadata()?.mode() & 0o011 != 0)
}

/// Replaces `child` with an image of the same contents that is backed by what backs `parent`.
fn skip_parent(
    runtime: &Runtime,
    child: &Path,
    parent: &Path,
    options: &DiskOptions,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let chain = Chain::read(runtime, child, options.backing_format)?;
    check_stays_encrypted(&chain)?;
    let access = ChainAccess::unlock(runtime, &chain, options)?;
    let files = || Files::with(&Runtime::local(), access.clone());
    let is_absolute = chain.headers[0].backing.as_ref().is_some_and(|name| name.path.is_absolute());
    let respell = |Backing { path, format }| -> io::Result<Backing> {
        // Both images are in one folder, so a relative name means the same in either. But a child that
        // named its parent absolutely may be reached through a link from elsewhere.
        let path = match is_absolute || path.as_os_str().as_bytes().starts_with(b"file:") {
            true => backing::resolve(parent, &path)?,
            false => backing::spell(&path),
        };
        Ok(Backing { path, format })
    };
    let grandparent = backing::describe(runtime, parent)?.backing.map(respell).transpose()?;

    let metadata = child.metadata()?;
    let draft = Draft::new(child, Some(&metadata))?;
    draft.file.set_len(metadata.len())?;
    let mut copy = Store::of_draft(&draft.file)?;
    copy::range(&mut *files().open(child, false)?, &mut copy, 0, metadata.len())
        .map_err(|(Failure::Source(error) | Failure::Target(error))| about(child, error))?;
    let image = files().qcow2_in(Box::new(copy), child, true)?;
    image.skip_parent(&files().qcow2(parent, false)?, grandparent.as_ref(), progress)?;

    // A snapshot's time of change is when it was taken.
    draft.file.set_modified(metadata.modified()?)?;
    let mode = draft.file.metadata()?.mode() & metadata.mode();
    draft.file.set_permissions(fs::Permissions::from_mode(mode))?;
    draft.publish(child, true)
}
