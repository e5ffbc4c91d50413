//! The rule for hosts without the guard. Whoever may write a file can free its blocks behind the
//! lease, and then reach their next owner's data. So a file is direct only if all who may write it
//! are trusted with the whole volume: root, and the owner of the volume's top folder.

use std::collections::HashMap;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use byway_nvme::control::{Cause, Step};
use nix::unistd::{Group, User};
use parking_lot::Mutex;
use rustix::fs::{Mode, fgetxattr, fstat};
use rustix::io::Errno;

const ROOT: u32 = 0;
const ACL: &str = "system.posix_acl_access";
const ACL_USER: u16 = 2;
const ACL_GROUP_OBJ: u16 = 4;
const ACL_GROUP: u16 = 8;
const ACL_WRITE: u8 = 2;

/// Checks the files of one volume.
#[derive(Debug)]
pub struct TrustedWriters {
    device: u64,
    /// Looked at each time, so that a `chown` needs no restart.
    top_folder: Option<PathBuf>,
    groups: Mutex<PrivateGroups>,
}

/// Answers of [`only_member`], kept until the account files change.
#[derive(Debug, Default)]
struct PrivateGroups {
    /// The inode number and ctime of each account file.
    versions: [Option<(u64, i64, i64)>; 2],
    members: HashMap<u32, Option<u32>>,
}

impl TrustedWriters {
    pub fn new(device: u64, top_folder: Option<PathBuf>) -> Self {
        Self { device, top_folder, groups: Mutex::default() }
    }

    pub fn check(&self, file: BorrowedFd<'_>) -> Result<(), Cause> {
        match self.are_all_trusted(file) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Cause::UntrustedWriters),
            Err(errno) => Err(Step::Map.failed(errno)),
        }
    }

    fn are_all_trusted(&self, file: BorrowedFd<'_>) -> Result<bool, Errno> {
        let status = fstat(file)?;
        let mode = Mode::from_raw_mode(status.st_mode);
        // The owner counts whatever the mode, which the owner can change.
        if mode.contains(Mode::WOTH) || !self.trusts_user(status.st_uid) {
            return Ok(false);
        }
        // With an ACL the group's bits are its mask, which bounds every entry that is left.
        if !mode.contains(Mode::WGRP) {
            return Ok(true);
        }
        // An ACL of more than 511 entries gives `ERANGE`, and its file is not direct.
        let mut acl = [0; 4096];
        let length = match fgetxattr(file, ACL, &mut acl[..]) {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => return Ok(self.trusts_group(status.st_gid)),
            length => length?,
        };
        // A version, and then a `posix_acl_xattr_entry` for each entry: tag, permissions and id.
        let entries = acl.get(4..length).unwrap_or_default().as_chunks::<8>().0.iter();
        Ok(entries.filter(|entry| entry[2] & ACL_WRITE != 0).all(
            |&[tag, tag_high, _, _, id @ ..]| match u16::from_le_bytes([tag, tag_high]) {
                ACL_USER => self.trusts_user(u32::from_le_bytes(id)),
                ACL_GROUP => self.trusts_group(u32::from_le_bytes(id)),
                ACL_GROUP_OBJ => self.trusts_group(status.st_gid),
                _ => true,
            },
        ))
    }

    /// Root, and then the owner of the top folder if that is someone else.
    pub fn users(&self) -> impl Iterator<Item = u32> {
        let owner = || {
            let top = fs::symlink_metadata(self.top_folder.as_ref()?).ok()?;
            (top.dev() == self.device && top.uid() != ROOT).then(|| top.uid())
        };
        std::iter::once(ROOT).chain(std::iter::once_with(owner).flatten())
    }

    fn trusts_user(&self, user: u32) -> bool {
        self.users().any(|trusted| trusted == user)
    }

    fn trusts_group(&self, group: u32) -> bool {
        let versions = ["/etc/passwd", "/etc/group"].map(|path| {
            fs::metadata(path).ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
        });
        let mut groups = self.groups.lock();
        if groups.versions != versions {
            *groups = PrivateGroups { versions, members: HashMap::new() };
        }
        let member = *groups.members.entry(group).or_insert_with(|| only_member(group));
        drop(groups);
        member.is_some_and(|user| self.trusts_user(user))
    }
}

/// The user whose private group this is: it has that user's name, is that user's primary group, and
/// has no other member.
fn only_member(gid: u32) -> Option<u32> {
    let group = Group::from_gid(gid.into()).ok()??;
    let user = User::from_name(&group.name).ok()??;
    let (accounts, gid) = (fs::read("/etc/passwd").ok()?, gid.to_string());
    let accounts = String::from_utf8_lossy(&accounts);
    // A group's entry leaves out the users whose primary group it is.
    let primary = accounts.lines().filter(|line| line.split(':').nth(3) == Some(&gid));
    let primary = primary.filter_map(|line| line.split(':').next());
    let mut members = primary.chain(group.mem.iter().map(String::as_str));
    (user.gid == group.gid && members.all(|name| name == user.name)).then_some(user.uid.as_raw())
}
