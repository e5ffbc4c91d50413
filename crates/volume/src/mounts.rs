//! What is mounted at a path, without asking its file system: XFS fails even `stat` once it has
//! shut down.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// The absolute name of `path`, with no symbolic link in it.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    let fd = open(path)?;
    fs::read_link(format!("/proc/thread-self/fd/{}", fd.as_raw_fd()))
}

/// The device of the file system that shows at `path`.
pub(crate) fn device_at(path: &Path) -> Option<u64> {
    let fd = open(path).ok()?;
    let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", fd.as_raw_fd())).ok()?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
    let mounts = fs::read("/proc/thread-self/mountinfo").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    // A line starts with the mount's id, its parent's and the device.
    let line = mounts.lines().find(|line| line.split(' ').next() == Some(id))?;
    parse_device(line.split(' ').nth(2)?)
}

/// Reads `MAJOR:MINOR`.
pub(crate) fn parse_device(text: &str) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?))
}
