//! What is recorded beside a disk, where its guest cannot write: its format and its mirror.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::Layout;
use crate::function::{damaged, refused, unsupported};

const VERSION: u32 = 1;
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
    /// As a LUKS disk inside a qcow2 image: encrypted, with snapshots.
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
        let path = beside(disk, RECORD_SUFFIX);
        let file = match fs::File::open(&path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename
                ) =>
            {
                return Ok(None);
            }
            file => file.map_err(|error| about(&path, error))?,
        };
        // In a shared folder, a stranger's record could send the disk's writes elsewhere.
        if ![0, rustix::process::geteuid().as_raw(), fs::metadata(image)?.uid()]
            .contains(&file.metadata()?.uid())
        {
            return Err(about(&path, refused("it belongs to another user than the disk does")));
        }
        let parse = || {
            let json: serde_json::Value =
                serde_json::from_reader(io::BufReader::new(file.take(1 << 20)))?;
            if json["version"] != VERSION {
                return Err(unsupported(format!("version {} is not supported", json["version"])));
            }
            serde_json::from_value(json).map_err(|error| damaged(error.to_string()))
        };
        parse().map(Some).map_err(|error| about(&path, error))
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let mut file = draft(path, Some(&fs::metadata(path)?))?;
        writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
        publish(file, &beside(path, RECORD_SUFFIX), true)
    }
}

pub(super) fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

pub(super) fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `path` with `suffix` added to its name.
pub(super) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Says which file an error is about.
pub(crate) fn about(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

/// Starts a file in `path`'s folder that is private, or has the owner and permissions of `like`.
pub(super) fn draft(path: &Path, like: Option<&fs::Metadata>) -> io::Result<NamedTempFile> {
    let file = tempfile::Builder::new().prefix(".byway-").tempfile_in(folder(path))?;
    if let Some(like) = like {
        // Only root may give a file away. Others may not even be in its group, which then gets no rights.
        let owner = rustix::process::geteuid().is_root().then_some(like.uid());
        let rights = if std::os::unix::fs::fchown(&file, owner, Some(like.gid())).is_ok() {
            0o666
        } else {
            0o606
        };
        file.as_file().set_permissions(Permissions::from_mode(like.mode() & rights | 0o600))?;
    }
    Ok(file)
}

/// Durably gives a draft its name.
pub(super) fn publish(file: NamedTempFile, path: &Path, replace: bool) -> io::Result<()> {
    file.as_file().sync_all()?;
    if replace { file.persist(path) } else { file.persist_noclobber(path) }
        .map_err(|failure| about(path, failure.error))?;
    sync_folder(path)
}

pub(super) fn sync_folder(path: &Path) -> io::Result<()> {
    fs::File::open(folder(path))?.sync_all()
}
