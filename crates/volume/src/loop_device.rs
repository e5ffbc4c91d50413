//! Loop devices (loop(4)).

#![allow(unsafe_code, reason = "ioctls that rustix does not wrap")]

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_ADD, LOOP_CTL_REMOVE,
    LOOP_GET_STATUS64, LOOP_SET_CAPACITY, loop_config, loop_info64,
};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::Errno;
use rustix::ioctl::{Getter, IntegerSetter, NoArg, Setter, ioctl};

use crate::mounts::parse_device;
use crate::{Spec, about, refuse, sysfs_dir};

/// Volumes have loop devices of their own, from this number up. Turning a device's discards off
/// lasts until it is removed, and `losetup --find` offers these only when all others are in use.
const FIRST: usize = 1000;
const CONTROL: &str = "/dev/loop-control";

/// Attaches `image` to a free loop device. From that one system call on, the device detaches by
/// itself once the returned file is closed and nothing is mounted from it. So a killed caller leaks
/// none, and nothing ever detaches a device by name, which by then could be somebody else's.
pub(crate) fn attach(image: &Path, spec: &Spec) -> io::Result<(PathBuf, File)> {
    if ![512, 1024, 2048, 4096].contains(&spec.sector_size) {
        return Err(refuse("use a sector size of 512, 1K, 2K or 4K"));
    }
    let open_to_write = |path: &Path| File::options().read(true).write(true).open(path);
    let file = open_to_write(image).map_err(about("cannot open", image))?;
    // SAFETY: the structure holds only integers.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    (config.fd, config.block_size) = (file.as_raw_fd() as u32, spec.sector_size);
    let direct_io = if spec.image.is_some() { LO_FLAGS_DIRECT_IO as u32 } else { 0 };
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | direct_io;
    for (to, from) in config.info.lo_file_name[..63].iter_mut().zip(image.as_os_str().as_bytes()) {
        *to = *from;
    }
    let control = File::open(CONTROL).map_err(about("cannot open", Path::new(CONTROL)))?;
    let (mut number, mut races) = (FIRST, 0..8);
    loop {
        // SAFETY: the opcode takes a number.
        match unsafe { ioctl(&control, IntegerSetter::<LOOP_CTL_ADD>::new_usize(number)) } {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(about("cannot add a device at", Path::new(CONTROL))(errno)),
        }
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let sysfs = PathBuf::from(format!("/sys/block/loop{number}"));
        let attached = make_node(&path, &sysfs).and_then(|()| {
            let writer = open_to_write(&path)?;
            // SAFETY: the opcode reads one `loop_config`.
            unsafe { ioctl(&writer, Setter::<LOOP_CONFIGURE, loop_config>::new(config)) }?;
            // Without `CONFIG_BLK_DEV_WRITE_MOUNTED`, a device that is open for writing cannot be mounted.
            File::open(&path)
        });
        match attached.as_ref().map_err(Errno::from_io_error) {
            Err(Some(Errno::BUSY)) => number += 1,
            // Another volume is detaching or removing it.
            Err(Some(Errno::NXIO | Errno::NOENT | Errno::NODEV)) if races.next().is_some() => {
                number += 1
            }
            _ => {
                let device = attached.map_err(about("cannot attach", &path))?;
                // A discard, as from `fstrim`, would punch a hole in the image and so give back its
                // reserved space. The volume works all the same where sysfs is read-only.
                let _ = fs::write(sysfs.join("queue/discard_max_bytes"), "0");
                return Ok((path, device));
            }
        }
    }
}

/// A container's `/dev` does not gain new devices by itself.
fn make_node(path: &Path, sysfs: &Path) -> io::Result<()> {
    let text = fs::read_to_string(sysfs.join("dev"))?;
    let device = parse_device(text.trim()).ok_or(io::ErrorKind::InvalidData)?;
    match mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, device) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// The node of a loop device.
pub(crate) fn path_of(device: u64) -> io::Result<PathBuf> {
    let sysfs = sysfs_dir(device);
    let path = Path::new("/dev").join(fs::read_link(&sysfs)?.file_name().unwrap_or_default());
    make_node(&path, &sysfs).map(|()| path)
}

/// Whether `image` is the file under `device`.
pub(crate) fn is_over(device: &File, image: &File) -> io::Result<bool> {
    // SAFETY: the opcode fills one `loop_info64`.
    let info = unsafe { ioctl(device, Getter::<LOOP_GET_STATUS64, loop_info64>::new()) }?;
    let image = image.metadata()?;
    Ok((info.lo_device, info.lo_inode) == (image.dev(), image.ino()))
}

/// Makes `device` as long as its image now is.
pub(crate) fn update_capacity(device: &File) -> io::Result<()> {
    // SAFETY: the opcode takes no argument.
    Ok(unsafe { ioctl(device, NoArg::<LOOP_SET_CAPACITY>::new()) }?)
}

/// Removes a device that [`attach`] added. The kernel refuses while it is attached or open, and the
/// next volume then takes it over.
pub(crate) fn remove(device: u64) {
    let number = fs::read_link(sysfs_dir(device))
        .ok()
        .and_then(|link| link.file_name()?.to_str()?.strip_prefix("loop")?.parse().ok());
    if let (Some(number @ FIRST..), Ok(control)) = (number, File::open(CONTROL)) {
        // SAFETY: the opcode takes a number.
        let _ = unsafe { ioctl(control, IntegerSetter::<LOOP_CTL_REMOVE>::new_usize(number)) };
    }
}
