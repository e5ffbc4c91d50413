//! Checks the descriptor that a client sends as proof of its access to a file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use byway_iommu_model::Access;
use byway_nvme::control::Reason;
use byway_os::descriptor::proc_path;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use crate::error::Refusal;
use crate::file::Inode;
use crate::served::ServedDir;

/// A file that a client has shown that it may use.
#[derive(Debug)]
pub struct Admission<'d> {
    pub dir: &'d Arc<ServedDir>,
    pub inode: Inode,
    /// The file as the daemon's own mount shows it, as an `O_PATH` descriptor.
    pub path: OwnedFd,
    pub access: Access,
    /// The flags for a new description that can do what the proof could.
    pub flags: OFlags,
}

/// The kind and identity of a file, without asking its file system, which may be a client's own.
pub fn identify(
    dir: BorrowedFd<'_>,
    path: impl rustix::path::Arg,
) -> rustix::io::Result<(FileType, Inode)> {
    let status = rustix::fs::statx(
        dir,
        path,
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        StatxFlags::TYPE | StatxFlags::INO,
    )?;
    let inode = Inode {
        device: rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor),
        number: status.stx_ino,
    };
    Ok((FileType::from_raw_mode(status.stx_mode.into()), inode))
}

/// Admits the file, or says why it stays local.
pub fn admit<'d>(
    dirs: &'d [Arc<ServedDir>],
    proof: BorrowedFd<'_>,
) -> Result<Result<Admission<'d>, Reason>, Refusal> {
    let (flags, (kind, inode)) = (rustix::fs::fcntl_getfl(proof)?, identify(proof, "")?);
    let mode = flags & OFlags::ACCMODE;
    if kind != FileType::RegularFile || flags.contains(OFlags::PATH) || mode == OFlags::ACCMODE {
        return Err(Refusal::new(
            Errno::BADF,
            "the descriptor is not a regular file that is open for reading or writing",
        ));
    }
    let write = if flags.contains(OFlags::APPEND) { Access::APPEND } else { Access::WRITE };
    let access =
        Access::NONE.with(Access::READ, mode != OFlags::WRONLY).with(write, mode != OFlags::RDONLY);
    let flags = flags & (OFlags::ACCMODE | OFlags::APPEND | OFlags::SYNC | OFlags::DSYNC);
    for dir in dirs.iter().filter(|dir| dir.volume.device == inode.device) {
        if let Err(cause) = dir.volume.check_mount(dir.fd.as_fd()) {
            return Ok(Err(Reason::Unsupported(cause)));
        }
        if let Some(path) = find_under(dir, proof, inode)? {
            return Ok(Ok(Admission { dir, inode, path, access, flags }));
        }
    }
    Ok(Err(Reason::NotServed))
}

/// The proof's file, if it has a name under `dir`. The name that the proof itself shows belongs to
/// the client's mounts, so it proves nothing until it has been looked up here.
fn find_under(
    dir: &ServedDir,
    proof: BorrowedFd<'_>,
    inode: Inode,
) -> Result<Option<OwnedFd>, Refusal> {
    let name_under = |fd: BorrowedFd<'_>| {
        std::fs::read_link(proc_path(fd)).ok()?.strip_prefix(&dir.path).map(ToOwned::to_owned).ok()
    };
    match crate::sys::fs::on_mount(proof, dir.fd.as_fd()) {
        Ok(ours) if name_under(ours.as_fd()).is_some() => return Ok(Some(ours)),
        Ok(_) | Err(Errno::STALE) => {}
        Err(errno) => return Err(errno.into()),
    }
    // A handle finds just one of a file's names, and the client's may be another.
    let within = rustix::fs::ResolveFlags::BENEATH
        | rustix::fs::ResolveFlags::NO_SYMLINKS
        | rustix::fs::ResolveFlags::NO_XDEV;
    let found = name_under(proof).and_then(|name| {
        rustix::fs::openat2(&dir.fd, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), within)
            .ok()
    });
    Ok(found.filter(|found| identify(found.as_fd(), "").is_ok_and(|(_, found)| found == inode)))
}
