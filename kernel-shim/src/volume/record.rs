//! What was made for each volume, kept in a folder of its own so that only that is ever undone.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use super::about;

/// Apart from the socket's folder, which gets mounted into containers.
const RECORDS: &str = "/run/byway-volumes";
const VERSION: u32 = 1;

/// Paths are `OsString`s because those, unlike `PathBuf`s, serialise whatever their bytes.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Record {
    #[serde(skip)]
    home: PathBuf,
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
pub(super) struct Attachment {
    device: u64,
    boot: String,
    sequence: String,
}

impl Attachment {
    pub fn of(device: &Path) -> io::Result<Self> {
        Self::current(fs::metadata(device)?.rdev())
    }

    fn current(device: u64) -> io::Result<Self> {
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        Ok(Self {
            device,
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
            sequence: fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/diskseq"))?,
        })
    }
}

impl Record {
    /// Makes the folder for a new record.
    pub fn begin() -> io::Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let home = Path::new(RECORDS).join(format!("{now:x}-{thread}"));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&home);
        made.map_err(about("cannot make", &home))?;
        Ok(Self { home, ..Self::default() })
    }

    /// The records of volumes made at `dir`.
    pub fn at(dir: &Path) -> io::Result<Vec<Self>> {
        let homes = match fs::read_dir(RECORDS) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            homes => homes?,
        };
        let records = homes.flatten().filter_map(|entry| {
            let home = entry.path();
            let bytes = fs::read(home.join("record")).ok()?;
            let (version, record): (u32, Self) = postcard::from_bytes(&bytes).ok()?;
            (version == VERSION && Path::new(&record.dir) == dir).then_some(Self { home, ..record })
        });
        Ok(records.collect())
    }

    pub fn save(&self) -> io::Result<()> {
        let draft = self.home.join("draft");
        fs::write(&draft, postcard::to_stdvec(&(VERSION, self)).map_err(io::Error::other)?)?;
        fs::rename(draft, self.home.join("record"))
    }

    /// Where the tmpfs of a RAM-backed volume is mounted.
    pub fn ram_dir(&self) -> PathBuf {
        self.home.join("ram")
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
        let shown = fs::metadata(&self.dir).map(|dir| dir.dev()).ok();
        if self.drive.is_some()
            && self.device().is_some_and(|ours| Attachment::current(ours).is_err())
        {
            // The holder was killed. Its mount lingers, and XFS then fails even `stat`.
            let error = rustix::fs::stat(&self.dir).err();
            return shown == self.device() || error == Some(rustix::io::Errno::IO);
        }
        self.is_attached() && shown == self.device()
    }

    /// Removes the record, and the image in RAM if there is one.
    pub fn remove(self) -> io::Result<()> {
        // Fails if no tmpfs was mounted; if one is left, the removal says so.
        let _ = rustix::mount::unmount(self.ram_dir(), UnmountFlags::DETACH);
        fs::remove_dir_all(&self.home).map_err(about("cannot remove", &self.home))
    }
}
