//! The folders that the operator has named, and the volumes that they are on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use byway_iommu_model::DeviceId;
use byway_nvme::control::{Cause, Step};
use byway_nvme_emu::Medium;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};

use crate::{Guard, StartError};

/// A mounted file system.
#[derive(Debug)]
pub struct Volume {
    /// Its `st_dev`.
    pub device: u64,
    pub id: DeviceId,
    pub file_system: String,
    /// Its medium's name, or why none of its files can be direct.
    pub medium: Result<&'static str, Cause>,
    /// The larger of its block size and the page size.
    pub unit: u64,
    /// Whether it is XFS with reflink, whose blocks a lease alone does not pin.
    pub reflink: bool,
    /// Present wherever this build and kernel have it.
    pub guard: Option<Arc<Guard>>,
    /// The length of its memory medium, if it has one.
    mapped_len: Option<u64>,
    paused: AtomicBool,
}

impl Volume {
    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, SeqCst);
    }

    pub fn is_in_memory(&self) -> bool {
        self.mapped_len.is_some()
    }

    /// Checks that nothing about a file, or about this volume as it is now, rules out the direct
    /// route. Returns the alignment that `O_DIRECT` needs on the file.
    pub fn check_file(&self, file: BorrowedFd<'_>) -> Result<u32, Cause> {
        byway_fmap::check_file(file)
    }

    /// Whether the device may write to the medium, and not only read it.
    pub fn takes_writes(&self) -> bool {
        self.medium.is_ok()
    }

    /// Whether the medium extends to `address`.
    pub fn reaches(&self, address: u64) -> bool {
        self.mapped_len.is_none_or(|len| address <= len)
    }

    /// Examines the file system of `dir`, and adds its medium to `media` if it can have one.
    fn probe(
        dir: &OwnedFd,
        device: u64,
        guard: &io::Result<Arc<Guard>>,
        media: &mut Vec<Medium>,
    ) -> io::Result<Self> {
        let (file_system, options) = mount_of(dir)?;
        let block_size = rustix::fs::fstatvfs(dir)?.f_frsize;
        let reflink = file_system == "xfs" && crate::sys::fs::xfs_has_reflink(dir.as_fd())?;
        let unguarded = guard
            .as_ref()
            .err()
            .filter(|_| reflink)
            .map(|error| Cause::ReflinkWithoutGuard(error.to_string()));
        let medium = match refusal(&file_system, &options).or(unguarded) {
            Some(reason) => Err(reason),
            None => crate::medium::open(dir, device, block_size)
                .map_err(|error| Step::Medium.failed(error)),
        };
        let volume = Self {
            device,
            id: DeviceId(if medium.is_ok() { media.len() as u32 + 1 } else { 0 }),
            file_system,
            medium: medium.as_ref().map(Medium::name).map_err(Cause::clone),
            unit: block_size.max(rustix::param::page_size() as u64),
            mapped_len: if let Ok(Medium::Memory(memory)) = &medium {
                Some(memory.view().len() as u64)
            } else {
                None
            },
            reflink,
            guard: guard.as_ref().ok().filter(|_| medium.is_ok()).cloned(),
            paused: AtomicBool::new(false),
        };
        media.extend(medium);
        Ok(volume)
    }
}

/// The type and the options of the file system that holds `dir`.
fn mount_of(dir: &OwnedFd) -> io::Result<(String, String)> {
    let prefix = format!(
        "{} ",
        rustix::fs::statx(dir, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id
    );
    let mounts = std::fs::read("/proc/thread-self/mountinfo")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let line = mounts
        .lines()
        .find(|line| line.starts_with(&prefix))
        .and_then(|line| line.split_once(" - "));
    match line.map(|(_, rest)| rest.split(' ').collect::<Vec<_>>()).as_deref() {
        Some([file_system, _source, options]) => Ok(((*file_system).into(), (*options).into())),
        _ => Err(io::Error::other("its mount is not in this mount namespace")),
    }
}

/// Why no file of a file system can be direct.
fn refusal(file_system: &str, options: &str) -> Option<Cause> {
    let unsafe_option = |option: &&str| {
        matches!(*option, "data=journal" | "sync" | "dax" | "dax=always")
            || option.starts_with("rtdev=")
    };
    if !matches!(file_system, "ext4" | "xfs") {
        Some(Cause::FileSystem(file_system.into()))
    } else {
        Some(Cause::MountOption(options.split(',').find(unsafe_option)?.into()))
    }
}

/// A folder whose files may be direct.
#[derive(Debug)]
pub struct ServedDir {
    /// With no symbolic link in it.
    pub path: PathBuf,
    pub fd: OwnedFd,
    pub volume: Arc<Volume>,
}

/// Opens the folders, and a medium for each volume that can have one.
pub fn open_all(paths: &[PathBuf]) -> Result<(Vec<ServedDir>, Vec<Medium>), StartError> {
    let (mut dirs, mut media) = (Vec::new(), Vec::new());
    let guard = Guard::load().map(Arc::new);
    for path in paths {
        let dir = open(path, &dirs, &guard, &mut media)
            .map_err(|error| StartError::Folder(path.clone(), error))?;
        if let Err(reason) = &dir.volume.medium {
            tracing::warn!("files under {:?} will take the kernel route: {reason}", dir.path);
        }
        dirs.push(dir);
    }
    Ok((dirs, media))
}

fn open(
    path: &Path,
    others: &[ServedDir],
    guard: &io::Result<Arc<Guard>>,
    media: &mut Vec<Medium>,
) -> io::Result<ServedDir> {
    let path = path.canonicalize()?;
    let fd = rustix::fs::open(
        &path,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let device = rustix::fs::fstat(&fd)?.st_dev;
    let volume = match others.iter().find(|other| other.volume.device == device) {
        Some(other) => Arc::clone(&other.volume),
        None => Arc::new(Volume::probe(&fd, device, guard, media)?),
    };
    Ok(ServedDir { path, fd, volume })
}
