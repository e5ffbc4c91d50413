//! What `/proc/PID/mountinfo` says of a file system.

use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use byway_nvme::control::Cause;
use rustix::fs::{AtFlags, StatxFlags};

/// A mounted file system.
#[derive(Debug)]
pub struct Mount {
    pub file_system: String,
    /// Where this mount is.
    pub point: PathBuf,
    /// Where its top folder is mounted. A container may see only a folder inside it.
    pub top_folder: Option<PathBuf>,
    options: String,
}

impl Mount {
    /// The file system that holds `dir`.
    pub fn of(dir: BorrowedFd<'_>) -> io::Result<Self> {
        let id = rustix::fs::statx(dir, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
        Self::find(&std::fs::read("/proc/thread-self/mountinfo")?, id)
            .ok_or_else(|| io::Error::other("its mount is not in this mount namespace"))
    }

    /// A line has the mount's id, its parent's, the device, the folder that is mounted, the mount
    /// point and more; it ends with the type, the source and the file system's options.
    fn find(mountinfo: &[u8], id: u64) -> Option<Self> {
        let lines = mountinfo.split(|byte| *byte == b'\n');
        let lines = lines.map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
        let mounts: Vec<_> = lines.filter(|fields| fields.len() >= 10).collect();
        let ours = mounts.iter().find(|fields| fields[0] == id.to_string().as_bytes())?;
        let mut candidates = std::iter::once(ours).chain(&mounts);
        let whole = candidates.find(|fields| fields[2] == ours[2] && fields[3] == b"/");
        let from_end = |n: usize| String::from_utf8_lossy(ours[ours.len() - n]).into_owned();
        Some(Self {
            file_system: from_end(3),
            point: unescape(ours[4]),
            top_folder: whole.map(|fields| unescape(fields[4])),
            options: from_end(1),
        })
    }

    /// Why no file can be direct for as long as it is mounted.
    pub fn refusal(&self) -> Option<Cause> {
        if !matches!(&*self.file_system, "ext4" | "xfs") {
            return Some(Cause::FileSystem(self.file_system.clone()));
        }
        self.options.split(',').find_map(|option| match option {
            "data=journal" | "dax" | "dax=always" => Some(Cause::MountOption(option.into())),
            // `xfs_growfs` can add the section later.
            _ => option.starts_with("rtdev=").then_some(Cause::Realtime),
        })
    }
}

/// `mountinfo` and `fstab` have white space and backslashes as a backslash and three octal digits.
pub fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_mount_leads_to_the_top_folder() {
        let table = b"7 1 7:0 /inner /srv rw - ext4 /dev/loop0 rw,data=journal\n\
                      8 1 7:0 / /my\\040volume rw shared:1 - ext4 /dev/loop0 rw,data=journal\n\
                      9 1 7:1 /inner /alone rw - xfs /dev/loop1 rw\n";
        let bound = Mount::find(table, 7).unwrap();
        assert_eq!(bound.top_folder, Some("/my volume".into()));
        assert_eq!(bound.refusal(), Some(Cause::MountOption("data=journal".into())));
        assert_eq!(Mount::find(table, 9).unwrap().top_folder, None);
    }
}
