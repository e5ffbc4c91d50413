//! Finding a named folder, and telling it from a mount point whose volume is absent.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};

use crate::served::mount::{Mount, unescape};

/// The kernel's limit on the links in one lookup.
const MAX_LINKS: u32 = 40;

/// `path` with no symbolic link in it, whether or not its end exists.
pub fn resolve(path: &Path) -> PathBuf {
    let mut path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    for _ in 0..MAX_LINKS {
        let existing = path.ancestors().find_map(|top| Some((top, top.canonicalize().ok()?)));
        let Some((top, real)) = existing else { break };
        let mut rest = path.components().skip(top.components().count());
        let Some(next) = rest.next() else { return real };
        let target = fs::read_link(real.join(next));
        let mut resolved = real.join(target.as_deref().unwrap_or(next.as_ref()));
        resolved.extend(rest);
        path = resolved;
        if target.is_err() {
            break;
        }
    }
    path
}

/// A link that has come since the folder was named is not followed, as any user may have made it.
pub fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// The mount and the inode number of a folder.
pub fn identify(dir: BorrowedFd<'_>) -> rustix::io::Result<(u64, u64)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = rustix::fs::statx(dir, "", flags, StatxFlags::MNT_ID | StatxFlags::INO)?;
    Ok((status.stx_mnt_id, status.stx_ino))
}

/// The mount point of the file system that holds `path`, or would if it were made.
pub fn mount_point(path: &Path) -> Option<PathBuf> {
    let nearest = path.ancestors().find_map(|folder| open(folder, OFlags::PATH).ok())?;
    Some(Mount::of(nearest.as_fd()).ok()?.point)
}

/// A mount point between `point` and `path` that `fstab` lists, and that is therefore not mounted.
pub fn unmounted_in(fstab: &[u8], point: &Path, path: &Path) -> Option<PathBuf> {
    let lines = fstab.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_start);
    let mut listed = lines.filter(|line| !line.starts_with(b"#")).filter_map(|line| {
        line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty()).nth(1).map(unescape)
    });
    listed.find(|listed| path.starts_with(listed) && !point.starts_with(listed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_that_would_cover_the_folder_is_awaited() {
        let fstab = b"UUID=1 / ext4 defaults\n# /dev/b /srv xfs\n\n /dev/c\t/my\\040data/  xfs nofail\n/dev/d none swap";
        let awaited = |point: &str, path: &str| unmounted_in(fstab, point.as_ref(), path.as_ref());
        assert_eq!(awaited("/", "/my data/db"), Some("/my data".into()));
        assert_eq!(awaited("/my data", "/my data/db"), None);
        assert_eq!(awaited("/my data/db", "/my data/db"), None);
        assert_eq!(awaited("/", "/my database"), None);
        assert_eq!(awaited("/", "/srv"), None);
    }

    #[test]
    fn a_missing_folder_is_resolved_as_far_as_it_exists() {
        let process = PathBuf::from(format!("/proc/{}", std::process::id()));
        assert_eq!(resolve("/proc/self/a/b/".as_ref()), process.join("a/b"));
        assert_eq!(resolve("/proc/self/.".as_ref()), process);
    }
}
