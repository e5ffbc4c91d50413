//! What was made for each volume, kept in a folder of its own so that only that is ever undone.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::{about, mounts, sysfs_dir};

/// Apart from the socket's folder, which gets mounted into containers.
const RECORDS: &str = "/run/byway-volumes";
const VERSION: u32 = 1;

/// Paths are `OsString`s because those, unlike `PathBuf`s, serialise whatever their bytes.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Record {
    #[serde(skip)]
    folder: PathBuf,
    pub dir: OsString,
    /// Deepest first.
    pub made_dirs: Vec<OsString>,
    /// `None` for an image in RAM.
    pub image: Option<OsString>,
    /// The PCI address, for a volume on a drive.
    pub drive: Option<String>,
    pub attachment: Option<Attachment>,
}

/// One use of a loop or ublk device. The kernel numbers each attachment since boot, which tells ours from
/// a later one on the same device.
#[derive(Deserialize, PartialEq, Serialize)]
pub(crate) struct Attachment {
    device: u64,
    boot: String,
    sequence: String,
}

impl Attachment {
    pub fn of(device: &Path) -> io::Result<Self> {
        Self::current(fs::metadata(device)?.rdev())
    }

    fn current(device: u64) -> io::Result<Self> {
        Ok(Self {
            device,
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
            sequence: fs::read_to_string(sysfs_dir(device).join("diskseq"))?,
        })
    }
}

impl Record {
    /// Makes the folder for a new record.
    pub fn begin() -> io::Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let folder = Path::new(RECORDS).join(format!("{now:x}-{thread}"));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.map_err(about("cannot make", &folder))?;
        Ok(Self { folder, ..Self::default() })
    }

    /// The records of volumes made at `dir`.
    pub fn at(dir: &Path) -> io::Result<Vec<Self>> {
        let folders = match fs::read_dir(RECORDS) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            folders => folders?,
        };
        let records = folders.flatten().filter_map(|entry| {
            let folder = entry.path();
            let bytes = fs::read(folder.join("record")).ok()?;
            let (version, record): (u32, Self) = postcard::from_bytes(&bytes).ok()?;
            (version == VERSION && Path::new(&record.dir) == dir)
                .then_some(Self { folder, ..record })
        });
        Ok(records.collect())
    }

    pub fn save(&self) -> io::Result<()> {
        let draft = self.folder.join("draft");
        fs::write(&draft, postcard::to_stdvec(&(VERSION, self)).map_err(io::Error::other)?)?;
        fs::rename(draft, self.folder.join("record"))
    }

    /// Where the tmpfs of a RAM-backed volume is mounted.
    pub fn ram_dir(&self) -> PathBuf {
        self.folder.join("ram")
    }

    pub fn device(&self) -> Option<u64> {
        self.attachment.as_ref().map(|ours| ours.device)
    }

    pub fn is_attached(&self) -> bool {
        let ours = self.attachment.as_ref();
        ours.is_some_and(|ours| Attachment::current(ours.device).is_ok_and(|now| now == *ours))
    }

    /// Whether the file system that shows at `dir` is this record's.
    pub fn is_mounted(&self) -> bool {
        let Some(device) = self.device() else { return false };
        // A killed holder's device is gone from sysfs, but its mount stays.
        let is_orphan = self.drive.is_some() && Attachment::current(device).is_err();
        (is_orphan || self.is_attached()) && mounts::device_at(self.dir.as_ref()) == Some(device)
    }

    /// Removes the record, and the image in RAM if there is one.
    pub fn remove(self) -> io::Result<()> {
        // Fails if no tmpfs was mounted; if one is left, the removal says so.
        let _ = rustix::mount::unmount(self.ram_dir(), UnmountFlags::DETACH);
        fs::remove_dir_all(&self.folder).map_err(about("cannot remove", &self.folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_opens() {
        let stored = b"\x01\0\x04/a/b\x01\0\x02/a\x01\0\x02/i\0\x01\x83\x0e\x02b\n\x0312\n";
        let (version, record): (u32, Record) = postcard::from_bytes(stored).unwrap();
        assert_eq!((version, &*record.dir), (VERSION, "/a/b".as_ref()));
        assert_eq!((record.made_dirs, record.image), (vec!["/a".into()], Some("/i".into())));
        let attachment = Attachment { device: 0x703, boot: "b\n".into(), sequence: "12\n".into() };
        assert!(record.drive.is_none() && record.attachment == Some(attachment));
    }
}
