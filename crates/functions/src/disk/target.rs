//! Whether a mirror's target is still the one that was filled, and this disk's alone.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::paths::folder;
use super::record::{Mirroring, RECORD_SUFFIX, Record};
use super::users::{self, Users};
use crate::Nbd;
use crate::nbd::{Server, Uri};

/// Why a mirror's target cannot be relied on, whatever its bitmap says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TargetFault {
    /// The file is gone.
    Missing,
    /// Another file has its name.
    Replaced,
    /// Its size has changed.
    Resized,
    /// Another disk is mirrored to it too.
    Shared,
    /// The disk has been moved or copied, so the target belongs to the disk at its old path.
    DiskMoved,
    /// Another program has changed the size of the disk itself.
    DiskResized,
    /// Another program has written the disk or its copy.
    Written,
    /// The NBD server does not answer, or no longer has the export.
    Unreachable,
    /// The NBD export is read-only or cannot flush.
    NotDurable,
}

impl std::fmt::Display for TargetFault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const AGAIN: &str = "remove the mirror and add it again";
        let (what, remedy) = match self {
            Self::Missing => ("the target is missing", "bring it back, or remove the mirror"),
            Self::Replaced => ("the target has been replaced by another file", AGAIN),
            Self::Resized => ("the target has been resized, or is smaller than the disk", AGAIN),
            Self::Shared => {
                ("another disk is mirrored to the target too", "remove one of the mirrors")
            }
            Self::DiskMoved => ("the disk has been moved or copied", AGAIN),
            Self::DiskResized => ("the disk has been resized", AGAIN),
            Self::Written => ("another program has written the disk or its copy", "resynchronise"),
            Self::Unreachable => ("the NBD export cannot be reached", "start its server"),
            Self::NotDurable => {
                ("the NBD export is read-only or cannot flush", "change that in its server")
            }
        };
        write!(formatter, "{what}; {remedy}")
    }
}

impl From<TargetFault> for io::Error {
    fn from(fault: TargetFault) -> Self {
        let kind = match fault {
            // Any part of the copy may differ now.
            TargetFault::Replaced | TargetFault::Resized | TargetFault::Shared => {
                io::ErrorKind::InvalidData
            }
            _ => io::ErrorKind::NotFound,
        };
        Self::new(kind, fault.to_string())
    }
}

/// What two spellings of one target have in common.
#[derive(PartialEq)]
enum Identity {
    File { device: u64, inode: u64 },
    Device(u64),
    Export(Server, String),
}

fn identify(target: &str) -> Option<Identity> {
    if Nbd::is_uri(target) {
        let Uri { server, export } = Uri::parse(target).ok()?;
        let server = match server {
            Server::Unix(path) => Server::Unix(path.canonicalize().unwrap_or(path)),
            Server::Tcp(address) => Server::Tcp(address.to_ascii_lowercase()),
        };
        return Some(Identity::Export(server, export));
    }
    let metadata = fs::metadata(target).ok()?;
    Some(match metadata.file_type().is_block_device() {
        true => Identity::Device(metadata.rdev()),
        false => Identity::File { device: metadata.dev(), inode: metadata.ino() },
    })
}

/// The regular file or socket that the target's list of users is beside, if it has one.
fn listed_file(target: &str) -> Option<PathBuf> {
    match identify(target)? {
        Identity::File { .. } => Path::new(target).canonicalize().ok(),
        Identity::Export(Server::Unix(socket), _) => Some(socket),
        Identity::Device(_) | Identity::Export(Server::Tcp(_), _) => None,
    }
}

/// Puts `disk` on the target's list of users, or takes it off. A folder that cannot be written has no list.
pub(super) fn set_user(target: &str, disk: &Path, is_user: bool) {
    let Some(file) = listed_file(target) else { return };
    let _lock = users::lock(&file);
    let mut users = Users::of(&file);
    users.disks.retain(|listed| listed != disk);
    if is_user {
        users.add(disk);
    }
    _ = users.save(&file);
}

/// A disk other than `disk` that is mirrored to `target`. It looks at the target's list of users, and at the
/// records in `disk`'s folder.
pub(super) fn other_user(disk: &Path, target: &str) -> Option<PathBuf> {
    let identity = identify(target)?;
    let listed = listed_file(target).map(|file| Users::of(&file).disks).unwrap_or_default();
    let neighbours =
        fs::read_dir(folder(disk)).into_iter().flatten().flatten().filter_map(|entry| {
            let path = entry.path();
            let disk = path.as_os_str().as_bytes().strip_suffix(RECORD_SUFFIX.as_bytes())?;
            Some(PathBuf::from(OsStr::from_bytes(disk)))
        });
    listed.into_iter().chain(neighbours).filter(|other| other != disk).find(|other| {
        let mirror = Record::load(other).ok().flatten().and_then(|record| record.mirror);
        mirror.is_some_and(|mirror| {
            mirror.disk == *other
                && !is_replaced(&mirror)
                && identify(&mirror.target).as_ref() == Some(&identity)
        })
    })
}

fn is_replaced(mirroring: &Mirroring) -> bool {
    let created = || fs::metadata(&mirroring.target).and_then(|metadata| metadata.created()).ok();
    mirroring.created.is_some() && created() != mirroring.created
}

/// What is wrong with the target of a disk of `size` bytes, as far as that shows without asking a server.
pub(super) fn find_fault(disk: &Path, size: u64, mirroring: &Mirroring) -> Option<TargetFault> {
    if mirroring.disk != disk {
        return Some(TargetFault::DiskMoved);
    }
    if !Nbd::is_uri(&mirroring.target) {
        let Ok(metadata) = fs::metadata(&mirroring.target) else {
            return Some(TargetFault::Missing);
        };
        let is_device = metadata.file_type().is_block_device();
        if is_replaced(mirroring) || !(is_device || metadata.is_file()) {
            return Some(TargetFault::Replaced);
        }
        let device_size = || fs::File::open(&mirroring.target)?.seek(SeekFrom::End(0));
        let found = if is_device { device_size().ok() } else { Some(metadata.len()) };
        if found.is_some_and(|found| !mirroring.fits(size, found)) {
            return Some(TargetFault::Resized);
        }
    }
    other_user(disk, &mirroring.target).map(|_| TargetFault::Shared)
}

/// What an NBD target's server says is wrong with it.
pub(super) fn ask_server(size: u64, mirroring: &Mirroring) -> Option<TargetFault> {
    match Nbd::inquire(&mirroring.target) {
        Err(_) => Some(TargetFault::Unreachable),
        Ok(Some(export)) if export.check_durable().is_err() => Some(TargetFault::NotDurable),
        Ok(Some(export)) if !mirroring.fits(size, export.size) => Some(TargetFault::Resized),
        Ok(_) => None,
    }
}
