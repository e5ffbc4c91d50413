//! Making, growing and removing volumes: an ext4 or XFS file system on a loop device, over an
//! image in RAM or on a disk, or else on a PCI drive.
//!
//! Nothing here formats, mounts over or removes what it did not make. An image is known by its
//! file system's label, and a mounted volume by a record under `/run/byway-volumes`.

mod drive;
mod grow;
mod image;
pub mod interrupt;
mod loop_device;
mod mounts;
mod record;
mod scratch;
mod tool;
mod users;

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

pub use drive::{DriveSpec, PciAddress, create_on_drive};
pub use grow::{Grown, grow};
pub use image::available_memory;
use record::{Attachment, Record};
pub use scratch::Scratch;

/// How long the kernel gets to let go of a volume: a dead process's io_uring is torn down late.
const RELEASE_TIME: Duration = Duration::from_secs(3);

/// A file system that Byway can serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FileSystem {
    /// ext4.
    #[default]
    Ext4,
    /// XFS, without reflinks.
    Xfs,
}

impl FileSystem {
    /// The name that `mount` knows it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }
}

impl fmt::Display for FileSystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for FileSystem {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        [Self::Ext4, Self::Xfs]
            .into_iter()
            .find(|known| name.eq_ignore_ascii_case(known.name()))
            .ok_or_else(|| refuse("use ext4 or xfs"))
    }
}

/// What [`create`] is to make.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Bytes. An existing image needs none, and must match one that is given.
    pub size: Option<u64>,
    /// The image file; without one the volume lives in RAM.
    pub image: Option<PathBuf>,
    /// ext4 unless given. An existing image must match one that is given.
    pub file_system: Option<FileSystem>,
    /// Bytes in a block of a new file system.
    pub block_size: u32,
    /// Bytes in a sector of the loop device.
    pub sector_size: u32,
}

impl Spec {
    /// A RAM-backed ext4 volume.
    pub fn ram(size: u64) -> Self {
        Self {
            size: Some(size),
            image: None,
            file_system: None,
            block_size: 4096,
            sector_size: 512,
        }
    }

    /// An ext4 volume on an image file.
    pub fn image(path: impl Into<PathBuf>, size: u64) -> Self {
        Self { image: Some(path.into()), ..Self::ram(size) }
    }
}

/// A mounted volume. It outlives this value and this process, until [`destroy`].
#[derive(Clone, Debug)]
pub struct Volume {
    /// Where it is mounted.
    pub dir: PathBuf,
    /// The file under its loop device, or its drive's folder in sysfs.
    pub image: PathBuf,
    /// The loop or ublk device.
    pub device: PathBuf,
    /// Its file system.
    pub file_system: FileSystem,
    /// The image's size in bytes.
    pub size: u64,
    /// Whether the image is in RAM, and so goes with the volume.
    pub in_ram: bool,
    /// Whether the image is new, and not one mounted again.
    pub formatted: bool,
}

/// What [`destroy`] left behind.
#[derive(Clone, Debug)]
pub struct Destroyed {
    /// The image, which keeps the volume's files. `None` for a RAM-backed volume.
    pub image: Option<PathBuf>,
    /// The address of the PCI drive that keeps them instead.
    pub drive: Option<String>,
    /// The loop device is still open, as through a container's mount. It detaches by itself when
    /// its last user leaves.
    pub still_in_use: bool,
}

/// Makes a volume at `dir`, a new or empty folder, which all users may then use as they do `/tmp`.
/// Under sudo, a new volume's top folder belongs to the caller.
///
/// An image that an earlier call made is mounted again with its files; any other existing file is
/// refused. A failure undoes every step. Needs root.
pub fn create(dir: impl AsRef<Path>, spec: &Spec) -> io::Result<Volume> {
    require_root()?;
    let dir = std::path::absolute(dir)?;
    let mut record = Record::begin()?;
    let mut new_image = None;
    let made = build(&dir, spec, &mut record, &mut new_image);
    if made.is_err() {
        // The first error is the one to report.
        let _ = undo(record);
        if let Some(image) = new_image {
            let _ = fs::remove_file(image);
        }
    }
    made
}

/// The steps of [`create`], each noted in `record` or `new_image` so that it can be undone.
fn build(
    dir: &Path,
    spec: &Spec,
    record: &mut Record,
    new_image: &mut Option<PathBuf>,
) -> io::Result<Volume> {
    let (dir, _lock) = prepare_mount_point(dir, record)?;
    let image = match &spec.image {
        None => image::in_ram(&record.ram_dir(), spec)?,
        Some(path) => image::on_disk(path, &dir, spec, new_image)?,
    };
    record.image = spec.image.is_some().then(|| image.path.clone().into());
    let (device, _open) = loop_device::attach(&image.path, spec)?;
    record.attachment = Some(Attachment::of(&device)?);
    record.save()?;

    let file_system = image.file_system;
    if image.is_new {
        tool::format(&device, file_system, spec.block_size)?;
        image.reserve()?;
    } else {
        // A copy or a discard may have made it sparse. Its files matter more than the reservation.
        let _ = image.reserve();
    }
    mount(&device, &dir, file_system, image.is_new)?;
    Ok(Volume {
        dir,
        device,
        file_system,
        size: image.size,
        in_ram: spec.image.is_none(),
        formatted: image.is_new,
        image: image.path,
    })
}

/// Makes and locks `dir`, and returns its canonical name and the lock.
fn prepare_mount_point(dir: &Path, record: &mut Record) -> io::Result<(PathBuf, File)> {
    let missing = dir.ancestors().take_while(|folder| fs::symlink_metadata(folder).is_err());
    for folder in missing.collect::<Vec<_>>().into_iter().rev() {
        if make_public_dir(folder).map_err(about("cannot make", folder))? {
            record.made_dirs.insert(0, folder.into());
        }
    }
    let dir = dir.canonicalize().map_err(about("cannot use", dir))?;
    let lock = claim_mount_point(&dir)?;
    record.dir = dir.clone().into();
    record.save()?;
    Ok((dir, lock))
}

fn mount(device: &Path, dir: &Path, file_system: FileSystem, is_new: bool) -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    // Otherwise the inode tables that growth adds are zeroed later, which punches holes in the image.
    let options = (file_system == FileSystem::Ext4).then_some(c"noinit_itable");
    rustix::mount::mount(device, dir, file_system.name(), flags, options)
        .map_err(about("cannot mount", device))?;
    if is_new {
        fs::set_permissions(dir, Permissions::from_mode(0o1777))?;
        // Without the guard, only root's files and those of the top folder's owner can be direct.
        let caller = |variable| std::env::var(variable).ok()?.parse().ok();
        std::os::unix::fs::chown(dir, caller("SUDO_UID"), caller("SUDO_GID"))?;
    }
    Ok(())
}

/// Makes a folder that every user can enter, whatever the umask. False if it was there.
fn make_public_dir(dir: &Path) -> io::Result<bool> {
    match fs::create_dir(dir) {
        Ok(()) => fs::set_permissions(dir, Permissions::from_mode(0o755)).map(|()| true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

/// Locks `dir` against another `create`, and checks that mounting on it would hide nothing.
fn claim_mount_point(dir: &Path) -> io::Result<File> {
    if !dir.is_dir() {
        return Err(refuse(format!("{dir:?} is not a folder; name a new or empty one")));
    }
    let lock = File::open(dir)?;
    if lock.try_lock().is_err() {
        return Err(refuse(format!("{dir:?} is locked by another process; name another folder")));
    }
    let stat = rustix::fs::statx(CWD, dir, AtFlags::empty(), StatxFlags::empty())?;
    if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Err(refuse(format!(
            "a file system is already mounted at {dir:?}; serve that one, or name another folder"
        )));
    }
    if fs::read_dir(dir)?.next().is_some() {
        return Err(refuse(format!(
            "{dir:?} is not empty and a volume would hide its files; name a new or empty folder"
        )));
    }
    Ok(lock)
}

/// Unmounts the volume that [`create`] made at `dir`, and removes the folders that it made.
///
/// A RAM-backed volume's files are gone; an image is kept. A busy volume is left as it is, and the
/// error names the processes that use it. Needs root.
pub fn destroy(dir: impl AsRef<Path>) -> io::Result<Destroyed> {
    require_root()?;
    let (dir, current, records) = find_records(dir.as_ref())?;
    if !current.is_mounted() && current.is_attached() && current.drive.is_none() {
        return Err(io::Error::new(
            ErrorKind::ResourceBusy,
            format!("the volume made at {dir:?} is covered or mounted elsewhere; unmount that"),
        ));
    }
    let destroyed = undo(current)?;
    for stale in records.filter(|record| !record.is_attached()) {
        undo(stale)?;
    }
    Ok(destroyed)
}

/// The real name of `dir`, the record of the volume there, and older ones. Several records name one
/// folder if an earlier volume there was unmounted by hand.
fn find_records(dir: &Path) -> io::Result<(PathBuf, Record, impl Iterator<Item = Record>)> {
    let dir = mounts::resolve(dir).or_else(|_| std::path::absolute(dir))?;
    let mut records = Record::at(&dir)?;
    records.sort_by_key(|record| !record.is_mounted());
    let mut records = records.into_iter();
    let current = records.next().ok_or_else(|| {
        let advice = "name a folder that `byway volume create` set up";
        io::Error::new(ErrorKind::NotFound, format!("Byway made no volume at {dir:?}; {advice}"))
    })?;
    Ok((dir, current, records))
}

/// Undoes whichever of the record's steps still stand.
fn undo(record: Record) -> io::Result<Destroyed> {
    let dir = Path::new(&record.dir);
    if let Some(device) = record.device().filter(|_| record.is_mounted()) {
        unmount(dir, device)?;
    }
    for made in &record.made_dirs {
        // A folder that has gained files since is no longer ours alone.
        let _ = fs::remove_dir(made);
    }
    if let Some(device) = record.device().filter(|_| record.drive.is_some() && record.is_attached())
    {
        drive::release(device, || !record.is_attached())?;
    }
    let still_in_use = !wait_until(|| !record.is_attached());
    if let Some(device) = record.device() {
        loop_device::remove(device);
    }
    let image = record.image.clone().map(PathBuf::from);
    let drive = record.drive.clone();
    record.remove()?;
    Ok(Destroyed { image, drive, still_in_use })
}

fn unmount(dir: &Path, device: u64) -> io::Result<()> {
    let mut result = Ok(());
    wait_until(|| {
        result = rustix::mount::unmount(dir, UnmountFlags::NOFOLLOW);
        result != Err(Errno::BUSY)
    });
    if result == Err(Errno::BUSY) {
        let message = format!("{dir:?} is busy: {}", users::describe(device));
        return Err(io::Error::new(ErrorKind::ResourceBusy, message));
    }
    result.map_err(about("cannot unmount", dir))
}

fn wait_until(mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > RELEASE_TIME {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

fn sysfs_dir(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into()
}

fn require_root() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::PermissionDenied, "mounting volumes needs root; use sudo"))
}

fn refuse(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message.into())
}

/// Adds the action and its path to an error.
fn about<E: Into<io::Error>>(action: &str, path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{action} {path:?}: {error}"))
    }
}
