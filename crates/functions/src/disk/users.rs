//! A list, beside a file, of the disks that use it: a snapshot's clones, or the disks mirrored to a target.
//! An entry only says where to look, since its disk may have been changed or deleted since.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::paths::{file_name, folder};
use super::record::{VERSION, read_json, write_json};

#[derive(Serialize, Deserialize)]
pub(super) struct Users {
    version: u32,
    /// Whether the list has been kept since the file was made.
    pub is_complete: bool,
    pub disks: Vec<PathBuf>,
}

/// `.NAME.byway-users`, which is hidden so that a pattern for snapshots does not match it.
fn list_path(file: &Path) -> PathBuf {
    file.with_file_name(OsString::from_iter([
        ".".as_ref(),
        file_name(file),
        ".byway-users".as_ref(),
    ]))
}

/// Keeps others from changing the lists in `file`'s folder, until it is dropped.
pub(super) fn lock(file: &Path) -> io::Result<fs::File> {
    let folder = fs::File::open(folder(file))?;
    folder.lock().map(|()| folder)
}

impl Users {
    pub fn none(is_complete: bool) -> Self {
        Self { version: VERSION, is_complete, disks: Vec::new() }
    }

    /// A list that is missing or cannot be read counts as empty and incomplete.
    pub fn of(file: &Path) -> Self {
        read_json(&list_path(file), file).ok().flatten().unwrap_or(Self::none(false))
    }

    pub fn add(&mut self, disk: &Path) {
        if disk.to_str().is_none() {
            // JSON cannot hold the path.
            self.is_complete = false;
        } else if !self.disks.iter().any(|known| known == disk) {
            self.disks.push(disk.into());
        }
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        if self.is_complete || !self.disks.is_empty() {
            return write_json(self, &list_path(file), file);
        }
        fs::remove_file(list_path(file)).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename => Ok(()),
            _ => Err(error),
        })
    }
}
