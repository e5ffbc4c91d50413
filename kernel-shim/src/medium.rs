//! Chooses how the device reaches a file system's blocks.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use byway_media::{Medium, NvmePath};
use byway_nvme::memory::SharedMemory;
use byway_os::descriptor::reopen;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, fstat, major, minor};
use rustix::io::{Errno, ReadWriteFlags};

use crate::sys::fs::LoopInfo;

const LOOP_SECTOR: u64 = 512;

/// A medium, and whether the device may write to it.
pub struct Opened {
    pub medium: Medium,
    pub takes_writes: bool,
    /// Present for a memory medium.
    pub image: Option<RamImage>,
}

/// The image in RAM under a loop device.
#[derive(Debug)]
pub struct RamImage {
    fd: OwnedFd,
    start: u64,
    /// The block device's folder in sysfs.
    sysfs: PathBuf,
}

impl RamImage {
    /// The present length of the block device.
    pub fn device_len(&self) -> Option<u64> {
        Some(number(&self.sysfs.join("size"))? * LOOP_SECTOR)
    }

    /// Maps the first `len` bytes of the block device.
    pub fn map(&self, len: u64) -> Option<Medium> {
        Medium::memory(&self.fd, self.start, len as usize).ok()
    }
}

/// The medium for the block device `device`, which holds `dir` in a file system of `block_size` blocks.
/// With `read_only`, the block device is never opened for writing.
pub fn open(dir: &OwnedFd, device: u64, block_size: u64, read_only: bool) -> io::Result<Opened> {
    let (sysfs, reader) = (sysfs_dir(device), open_device(device)?);
    if let Some((medium, image)) = under_loop_device(&reader, &sysfs, block_size) {
        return Ok(Opened { medium, takes_writes: true, image });
    }
    let align = rustix::fs::ioctl_blksszget(&reader)? as usize;
    let is_read_only = read_only || number(&sysfs.join("ro")) == Some(1);
    let nvme_path = if is_read_only { None } else { NvmePath::find(device) };
    if matches!(nvme_path, Some(NvmePath::Pci(_))) {
        // Every command goes to the drive's own queues, and none to the block device.
        let medium = Medium::Block { fd: reader, start: 0, align, write_align: align, nvme_path };
        return Ok(Opened { medium, takes_writes: true, image: None });
    }
    let writer = if is_read_only { None } else { open_writer(dir, &reader, block_size)? };
    let (takes_writes, fd) = (writer.is_some(), writer.unwrap_or(reader));
    // Where the file system pins a page of the device's own cache, the kernel turns our write into
    // a buffered one, and would fill out part of a block with that page's stale bytes.
    let medium = Medium::Block { fd, start: 0, align, write_align: block_size as usize, nvme_path };
    Ok(Opened { medium, takes_writes, image: None })
}

/// Whether the kernel lets root write to a mounted block device, as tried on the device under
/// `dir`. That must be a writable ext4 or XFS volume with a free block.
pub fn kernel_writes_mounted_devices(dir: &Path) -> io::Result<bool> {
    let dir = OwnedFd::from(fs::File::open(dir)?);
    let (device, block_size) = (fstat(&dir)?.st_dev, rustix::fs::fstatvfs(&dir)?.f_frsize);
    Ok(open_writer(&dir, &open_device(device)?, block_size)?.is_some())
}

fn sysfs_dir(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// Opens a block device for reading, with `O_DIRECT`.
fn open_device(device: u64) -> io::Result<OwnedFd> {
    let uevent = fs::read_to_string(sysfs_dir(device).join("uevent"))?;
    let name = uevent
        .lines()
        .find_map(|line| line.strip_prefix("DEVNAME="))
        .ok_or(io::ErrorKind::NotFound)?;
    let node = Path::new("/dev").join(name);
    let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    let reader = rustix::fs::open(&node, flags, Mode::empty())?;
    let status = fstat(&reader)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::BlockDevice || status.st_rdev != device
    {
        return Err(io::Error::other(format!("{} is not the volume's device", node.display())));
    }
    Ok(reader)
}

/// Opens the mounted `device` for writing, if writes to it are known to work. Without
/// `CONFIG_BLK_DEV_WRITE_MOUNTED` the open gives `EBUSY`; some kernels give that to each write instead.
fn open_writer(dir: &OwnedFd, device: &OwnedFd, block_size: u64) -> io::Result<Option<OwnedFd>> {
    match reopen(device.as_fd(), OFlags::RDWR | OFlags::DIRECT) {
        Ok(writer) => Ok(try_write(dir, &writer, block_size as usize).map(|()| writer)),
        Err(Errno::BUSY) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Rewrites, through `device`, the one block of a file that has no name.
fn try_write(dir: &OwnedFd, device: &OwnedFd, block_size: usize) -> Option<()> {
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::DIRECT | OFlags::CLOEXEC;
    let (file, zeros) = (
        rustix::fs::openat(dir, ".", flags, Mode::empty()).ok()?,
        SharedMemory::private(block_size).ok()?,
    );
    zeros.view().write_to_file(&file, 0, ReadWriteFlags::empty()).ok()?;
    byway_fmap::check_file(file.as_fd()).ok()?;
    let block = byway_fmap::read_extents(file.as_fd(), 0..block_size as u64)
        .ok()?
        .pop()
        .filter(|block| block.len == block_size as u64)?;
    zeros.view().write_to_file(device, block.address, ReadWriteFlags::empty()).ok().map(drop)
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The image itself, if `device` is on a loop device that keeps no copy of the image's bytes.
fn under_loop_device(
    device: &OwnedFd,
    sysfs: &Path,
    block_size: u64,
) -> Option<(Medium, Option<RamImage>)> {
    let partition_start = number(&sysfs.join("start"));
    let disk = if partition_start.is_some() { sysfs.join("..") } else { sysfs.to_owned() };
    let name = fs::read(disk.join("loop/backing_file")).ok()?;
    let info = LoopInfo::of(device.as_fd()).ok()?;
    let path = std::ffi::OsStr::from_bytes(name.strip_suffix(b"\n")?);
    let found = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    // The name is only a hint: it may be another mount namespace's, or have been reused.
    let status = fstat(&found).ok()?;
    if (status.st_dev, status.st_ino) != (info.image_device, info.image_inode)
        || FileType::from_raw_mode(status.st_mode) != FileType::RegularFile
    {
        return None;
    }
    let start = info.offset + partition_start.unwrap_or(0) * LOOP_SECTOR;
    if rustix::fs::fstatfs(&found).ok()?.f_type == libc::TMPFS_MAGIC {
        let fd = reopen(found.as_fd(), OFlags::RDWR).ok()?;
        let image = RamImage { fd, start, sysfs: sysfs.into() };
        return Some((image.map(image.device_len()?)?, Some(image)));
    }
    let fd =
        reopen(found.as_fd(), OFlags::RDWR | OFlags::DIRECT).ok().filter(|_| info.is_direct())?;
    let status = rustix::fs::statx(&fd, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    // FUSE and NFS state no alignment, but the loop device's own sectors must suit them.
    let align = u64::from(match status.stx_dio_offset_align {
        0 => rustix::fs::ioctl_blksszget(device).ok()?,
        offsets => offsets.max(status.stx_dio_mem_align),
    });
    let usable = start.is_multiple_of(align) && block_size.is_multiple_of(align);
    let align = align as usize;
    usable
        .then_some((Medium::Block { fd, start, align, write_align: align, nvme_path: None }, None))
}
