//! The file under a volume's loop device.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::mount::MountFlags;

use crate::{FileSystem, Spec, about, refuse, tool};

pub(crate) const MIB: u64 = 1 << 20;
const TMPFS_FLAGS: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
/// An image in RAM, in its tmpfs.
pub(crate) const RAM_NAME: &str = "image";

/// An image that is ours to attach.
pub(crate) struct Image {
    pub path: PathBuf,
    pub size: u64,
    pub file_system: FileSystem,
    /// Made just now, and still to be formatted.
    pub is_new: bool,
    /// Locked, so that two callers cannot attach one image.
    file: File,
}

impl Image {
    fn new(path: PathBuf, size: u64, spec: &Spec) -> io::Result<Self> {
        // Whoever reads the image reads every user's files.
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.map_err(about("cannot create", &path))?;
        let file_system = spec.file_system.unwrap_or_default();
        Ok(Self { path, size, file_system, is_new: true, file })
    }

    fn sized(self) -> io::Result<Self> {
        self.file.lock()?;
        self.file.set_len(self.size).map_err(about("cannot size", &self.path))?;
        Ok(self)
    }

    /// Backs every block, so that no write to the volume finds its host full. Comes after
    /// formatting, which punches holes.
    pub fn reserve(&self) -> io::Result<()> {
        rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, self.size)
            .map_err(about("cannot reserve space for", &self.path))
    }
}

/// Bytes of memory that can be taken without swapping, by the kernel's estimate.
pub fn available_memory() -> io::Result<u64> {
    let info = fs::read_to_string("/proc/meminfo")?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other("/proc/meminfo has no MemAvailable"))
}

/// Mounts a tmpfs of huge pages at `dir` and makes an image there.
pub(crate) fn in_ram(dir: &Path, spec: &Spec) -> io::Result<Image> {
    let size = new_size(spec, available_memory()?, "memory")?;
    fs::create_dir(dir)?;
    let options = std::ffi::CString::new(tmpfs_options(size))?;
    rustix::mount::mount("byway", dir, "tmpfs", TMPFS_FLAGS, options.as_c_str())
        .map_err(about("cannot mount a tmpfs with huge pages at", dir))?;
    Image::new(dir.join(RAM_NAME), size, spec)?.sized()
}

/// Gives the tmpfs at `dir` room for an image of `size` bytes.
pub(crate) fn resize_tmpfs(dir: &Path, size: u64) -> io::Result<()> {
    rustix::mount::mount_remount(dir, TMPFS_FLAGS, tmpfs_options(size))
        .map_err(about("cannot enlarge", dir))
}

fn tmpfs_options(size: u64) -> String {
    format!("huge=always,mode=0700,size={}", size.next_multiple_of(2 * MIB))
}

/// The free bytes of the file system that holds `path`.
pub(crate) fn available_space(path: &Path) -> io::Result<u64> {
    let host = rustix::fs::statvfs(path)?;
    Ok(host.f_bavail.saturating_mul(host.f_frsize))
}

/// Checks that `bytes` fit in `room` bytes of `resource`.
pub(crate) fn check_room(bytes: u64, room: u64, resource: &str) -> io::Result<()> {
    if bytes > room {
        return Err(refuse(format!(
            "the volume needs {} MiB of {resource} and {} MiB are available; ask for less",
            bytes / MIB,
            room / MIB
        )));
    }
    Ok(())
}

/// Opens an image of ours at `path`, or makes one and names it in `made`.
pub(crate) fn on_disk(
    path: &Path,
    mount_point: &Path,
    spec: &Spec,
    made: &mut Option<PathBuf>,
) -> io::Result<Image> {
    let path = std::path::absolute(path)?;
    if fs::symlink_metadata(&path).is_ok() {
        return existing(path.canonicalize().map_err(about("cannot use", &path))?, spec);
    }
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(refuse(format!("{path:?} cannot be an image; name a file")));
    };
    let parent = parent.canonicalize().map_err(about("cannot put an image in", parent))?;
    if parent.starts_with(mount_point) {
        return Err(refuse("the volume would hide its own image; put it in another folder"));
    }
    let size = new_size(spec, available_space(&parent)?, "disk space")?;
    let image = Image::new(parent.join(name), size, spec)?;
    *made = Some(image.path.clone());
    // Without this a power cut could lose the image's name, and all synced data with it.
    File::open(&parent)?.sync_all()?;
    image.sized()
}

fn existing(path: PathBuf, spec: &Spec) -> io::Result<Image> {
    let foreign = || refuse(format!("{path:?} exists and is not Byway's image; name a new file"));
    if !path.is_file() {
        return Err(foreign());
    }
    let file_system = tool::identify(&path)?.ok_or_else(foreign)?;
    let file = File::options().write(true).open(&path).map_err(about("cannot open", &path))?;
    if file.try_lock().is_err() || tool::is_attached(&path)? {
        return Err(refuse(format!("{path:?} is in use; destroy the volume on it first")));
    }
    let size = file.metadata()?.len();
    if spec.size.is_some_and(|asked| whole_blocks(asked) != size) {
        return Err(refuse(format!(
            "{path:?} already holds a volume of {} MiB; leave out the size to mount it",
            size / MIB
        )));
    }
    if spec.file_system.is_some_and(|asked| asked != file_system) {
        return Err(refuse(format!(
            "{path:?} already holds {file_system}; leave out the file system to mount it"
        )));
    }
    Ok(Image { path, size, file_system, is_new: false, file })
}

pub(crate) fn whole_blocks(size: u64) -> u64 {
    size - size % 4096
}

/// Checks the geometry of a new image, which may take up to `room` bytes of `resource`.
fn new_size(spec: &Spec, room: u64, resource: &str) -> io::Result<u64> {
    let size = spec.size.ok_or_else(|| refuse("a new volume needs a size, such as --size 2G"))?;
    let file_system = spec.file_system.unwrap_or_default();
    let least = match file_system {
        // Below this, mkfs.ext4 leaves out the journal.
        FileSystem::Ext4 => 8,
        FileSystem::Xfs => 300,
    };
    if size < least * MIB {
        return Err(refuse(format!(
            "{size} bytes is too small for {file_system}; ask for {least}M or more"
        )));
    }
    check_room(size, room, resource)?;
    if ![1024, 2048, 4096].contains(&spec.block_size) || spec.block_size < spec.sector_size {
        return Err(refuse("use a block size of 1K, 2K or 4K, no smaller than a sector"));
    }
    Ok(whole_blocks(size))
}
