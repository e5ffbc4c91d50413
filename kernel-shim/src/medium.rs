//! Chooses how the device reaches a file system's blocks.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use byway_nvme::descriptor::reopen;
use byway_nvme::memory::SharedMemory;
use byway_nvme_emu::{Medium, Shortcut};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, fstat, major, minor};
use rustix::io::{Errno, ReadWriteFlags};

use crate::sys::fs::LoopInfo;

const LOOP_SECTOR: u64 = 512;

/// The medium for the block device `device`, which holds `dir` in a file system of `block_size` blocks.
pub fn open(dir: &OwnedFd, device: u64, block_size: u64) -> io::Result<Medium> {
    let sysfs = PathBuf::from(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
    let uevent = fs::read_to_string(sysfs.join("uevent"))?;
    let name = uevent
        .lines()
        .find_map(|line| line.strip_prefix("DEVNAME="))
        .ok_or(io::ErrorKind::NotFound)?;
    let node = Path::new("/dev").join(name);
    let reader = rustix::fs::open(&node, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let status = fstat(&reader)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::BlockDevice || status.st_rdev != device
    {
        return Err(io::Error::other(format!("{} is not the volume's device", node.display())));
    }
    if let Some(medium) = under_loop_device(&reader, &sysfs, block_size) {
        return Ok(medium);
    }
    // A read-only device refuses to be opened for writing, and its files cannot be either.
    let access = if number(&sysfs.join("ro")) == Some(1) { OFlags::RDONLY } else { OFlags::RDWR };
    let fd = rustix::fs::open(&node, access | OFlags::DIRECT | OFlags::CLOEXEC, Mode::empty())?;
    let align = rustix::fs::ioctl_blksszget(&fd)? as usize;
    let shortcut = if access == OFlags::RDWR { Shortcut::find(device) } else { None };
    if matches!(shortcut, Some(Shortcut::Pci(_))) {
        return Ok(Medium::Block { fd, start: 0, align, write_align: align, shortcut });
    }
    if refuses_writes(dir, &fd, block_size as usize) == Some(true) {
        return Err(io::Error::other("this kernel refuses writes to a mounted block device"));
    }
    // Where the file system pins a page of the device's own cache, the kernel turns our write into
    // a buffered one, and would fill out part of a block with that page's stale bytes.
    Ok(Medium::Block { fd, start: 0, align, write_align: block_size as usize, shortcut })
}

/// Some kernels open a mounted device for writing, and then refuse every write. Only a real write
/// tells, so this rewrites the one block of a file that has no name. `None` if there can be no such file.
fn refuses_writes(dir: &OwnedFd, device: &OwnedFd, block_size: usize) -> Option<bool> {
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
    Some(
        zeros.view().write_to_file(device, block.address, ReadWriteFlags::empty())
            == Err(Errno::BUSY),
    )
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The image itself, if `device` is on a loop device that keeps no copy of the image's bytes.
fn under_loop_device(device: &OwnedFd, sysfs: &Path, block_size: u64) -> Option<Medium> {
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
        let image = reopen(found.as_fd(), OFlags::RDWR).ok()?;
        return Medium::memory(image, start, (number(&sysfs.join("size"))? * LOOP_SECTOR) as usize)
            .ok();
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
    usable.then_some(Medium::Block {
        fd,
        start,
        align: align as usize,
        write_align: align as usize,
        shortcut: None,
    })
}
