//! What is recorded beside a disk, where its guest cannot write: its format and its mirror.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::paths::{Draft, about, beside, file_name};
use crate::Layout;
use crate::function::{damaged, refused, unsupported};

pub(super) const VERSION: u32 = 1;
pub(super) const RECORD_SUFFIX: &str = ".byway";
pub(super) const BITMAP_SUFFIX: &str = ".byway-bitmap";

/// How a file holds a disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Byte for byte.
    #[default]
    Raw,
    /// As a qcow2 image, which can have snapshots.
    Qcow2,
    /// Encrypted, after a LUKS1 or LUKS2 header.
    Luks,
    /// Encrypted with no header, as by `cryptsetup open --type plain`.
    Plain,
    /// As a LUKS disk inside a qcow2 image, or with qcow2's built-in LUKS: encrypted, with snapshots.
    #[serde(rename = "qcow2+luks")]
    Qcow2Luks,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 5] = [Self::Raw, Self::Qcow2, Self::Luks, Self::Plain, Self::Qcow2Luks];

    /// The name that the command line uses.
    pub fn name(self) -> &'static str {
        ["raw", "qcow2", "luks", "plain", "qcow2+luks"][self as usize]
    }

    /// Whether the file is a qcow2 image.
    pub fn is_qcow2(self) -> bool {
        matches!(self, Self::Qcow2 | Self::Qcow2Luks)
    }

    /// Whether the disk needs a passphrase or key.
    pub fn is_encrypted(self) -> bool {
        !matches!(self, Self::Raw | Self::Qcow2)
    }
}

impl std::str::FromStr for Format {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        let known = Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| refused("the formats are raw, qcow2, luks, plain and qcow2+luks"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    pub format: Format,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plain: Option<Layout>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Mirroring>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Mirroring {
    /// An absolute path or an NBD URI.
    pub target: String,
    /// Where the disk was, so that a copy of its folder does not write to the same target.
    pub disk: PathBuf,
    /// When a target file was created, so that another file of that name is not taken for it.
    pub created: Option<SystemTime>,
    /// The target's size when it was added.
    #[serde(default)]
    pub size: Option<u64>,
}

impl Mirroring {
    /// Whether a target of `found` bytes is as it was, and holds a disk of `disk_size`.
    pub fn fits(&self, disk_size: u64, found: u64) -> bool {
        found >= disk_size && self.size.is_none_or(|size| size == found)
    }
}

impl Record {
    pub fn new(format: Format, plain: Option<Layout>) -> Self {
        Self { version: VERSION, format, plain, mirror: None }
    }

    /// Reads the record of the disk at `path`. A snapshot has its disk's, without the mirror.
    pub fn load(path: &Path) -> io::Result<Option<Self>> {
        if let Some(record) = Self::load_own(path, path)? {
            return Ok(Some(record));
        }
        let name = file_name(path).as_bytes();
        let Some(at) = name.iter().rposition(|&byte| byte == b'@') else { return Ok(None) };
        let record = Self::load_own(&path.with_file_name(OsStr::from_bytes(&name[..at])), path)?;
        Ok(record
            .filter(|record| record.format.is_qcow2())
            .map(|record| Self { mirror: None, ..record }))
    }

    fn load_own(disk: &Path, image: &Path) -> io::Result<Option<Self>> {
        read_json(&beside(disk, RECORD_SUFFIX), image)
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        write_json(self, &beside(path, RECORD_SUFFIX), path)
    }
}

/// Reads the file at `path`, if there is one, which describes the file `subject`.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path, subject: &Path) -> io::Result<Option<T>> {
    use io::ErrorKind::{InvalidFilename, NotFound};
    let read = || {
        // Without O_NONBLOCK, opening a FIFO waits for a writer.
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = match fs::File::options().read(true).custom_flags(flags).open(path) {
            Err(error) if matches!(error.kind(), NotFound | InvalidFilename) => return Ok(None),
            file => file?,
        };
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(refused("not a regular file; move it away"));
        }
        // In a shared folder, a stranger's record could send the disk's writes elsewhere.
        if ![0, rustix::process::geteuid().as_raw(), fs::metadata(subject)?.uid()]
            .contains(&metadata.uid())
        {
            return Err(refused(
                "it belongs to another user than the disk does; change its owner, or move it away",
            ));
        }
        let malformed = |error| damaged(format!("{error}; move it away, and give the format"));
        let json: serde_json::Value =
            serde_json::from_reader(io::BufReader::new(file.take(16 << 20))).map_err(malformed)?;
        if json["version"] != VERSION {
            return Err(unsupported(format!("version {} needs a newer Byway", json["version"])));
        }
        serde_json::from_value(json).map(Some).map_err(malformed)
    };
    read().map_err(|error| about(path, error))
}

/// Atomically replaces the file at `path`, with the owner and permissions of `subject`.
pub(super) fn write_json(value: &impl Serialize, path: &Path, subject: &Path) -> io::Result<()> {
    let draft = Draft::new(path, Some(&fs::metadata(subject)?))?;
    writeln!(&draft.file, "{}", serde_json::to_string_pretty(value)?)?;
    draft.publish(path, true)
}
