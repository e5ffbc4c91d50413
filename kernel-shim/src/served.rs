//! The folders that the operator has named, and the volumes that they are on.

mod mount;
mod writers;
mod xfs;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use byway_iommu_model::DeviceId;
use byway_media::Medium;
use byway_nvme::control::{Cause, Step};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};

use self::mount::Mount;
use self::writers::TrustedWriters;
use crate::{Guard, StartError};

/// What keeps users from freeing a direct file's blocks behind its lease.
struct Protection {
    guard: io::Result<Arc<Guard>>,
    trust_users: bool,
}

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
    /// Present wherever the kernel takes it.
    pub guard: Option<Arc<Guard>>,
    /// Who may write a direct file. `None` for anyone: with the guard, or with `--trust-users`.
    writers: Option<TrustedWriters>,
    takes_writes: bool,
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
        self.check_mount(file)?;
        let alignment = byway_fmap::check_file(file)?;
        if let Some(writers) = &self.writers {
            writers.check(file)?;
        }
        Ok(alignment)
    }

    /// Checks that the volume, on which `fd` is, can have direct files now. Of the mount options
    /// that rule them out, a remount can change only `sync`.
    pub fn check_mount(&self, fd: BorrowedFd<'_>) -> Result<(), Cause> {
        self.medium.as_ref().map_err(Cause::clone)?;
        let flags = rustix::fs::fstatvfs(fd).map_err(|errno| Step::Map.failed(errno))?.f_flag;
        match flags.contains(StatVfsMountFlags::SYNCHRONOUS) {
            true => Err(Cause::MountOption("sync".into())),
            false => Ok(()),
        }
    }

    /// Whether the device may write to the medium, and not only read it.
    pub fn takes_writes(&self) -> bool {
        self.takes_writes
    }

    /// Whether the medium extends to `address`.
    pub fn reaches(&self, address: u64) -> bool {
        self.mapped_len.is_none_or(|len| address <= len)
    }

    /// Examines the file system of `dir`, and adds its medium to `media` if it can have one.
    fn probe(
        dir: &OwnedFd,
        device: u64,
        protection: &Protection,
        media: &mut Vec<Medium>,
    ) -> io::Result<Self> {
        let (mount, guard) = (Mount::of(dir.as_fd())?, &protection.guard);
        let block_size = rustix::fs::fstatvfs(dir)?.f_frsize;
        let geometry = match &*mount.file_system {
            "xfs" => xfs::Geometry::of(dir.as_fd())?,
            _ => xfs::Geometry::default(),
        };
        let reflink = geometry.has_reflink();
        let unguarded = guard
            .as_ref()
            .err()
            .filter(|_| reflink)
            .map(|error| Cause::ReflinkWithoutGuard(error.to_string()));
        let opened = match geometry.refusal().or(mount.refusal()).or(unguarded) {
            Some(cause) => Err(cause),
            None => crate::medium::open(dir, device, block_size)
                .map_err(|error| Step::Medium.failed(error)),
        };
        let takes_writes = opened.as_ref().is_ok_and(|opened| opened.takes_writes);
        let medium = opened.map(|opened| opened.medium);
        let needs_trust = guard.is_err() && !protection.trust_users;
        let volume = Self {
            device,
            id: DeviceId(if medium.is_ok() { media.len() as u32 + 1 } else { 0 }),
            file_system: mount.file_system,
            writers: needs_trust.then(|| TrustedWriters::new(device, mount.top_folder)),
            takes_writes,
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

/// A folder whose files may be direct.
#[derive(Debug)]
pub struct ServedDir {
    /// With no symbolic link in it.
    pub path: PathBuf,
    pub fd: OwnedFd,
    pub volume: Arc<Volume>,
}

/// Opens the folders, and a medium for each volume that can have one.
pub fn open_all(
    paths: &[PathBuf],
    trust_users: bool,
) -> Result<(Vec<ServedDir>, Vec<Medium>), StartError> {
    let (mut dirs, mut media) = (Vec::new(), Vec::new());
    let protection = Protection { guard: Guard::load().map(Arc::new), trust_users };
    match &protection.guard {
        Ok(guard) => tracing::info!("the guard is attached by {}", guard.method()),
        Err(_) if trust_users => {}
        Err(error) => tracing::warn!(
            "there is no guard, since {error}; a file is direct only if none but root and the \
             owner of its volume's top folder may write it, which --trust-users lifts"
        ),
    }
    for path in paths {
        let dir = open(path, &dirs, &protection, &mut media)
            .map_err(|error| StartError::Folder(path.clone(), error))?;
        if let Err(reason) = &dir.volume.medium {
            tracing::warn!("files under {:?} will be local: {reason}", dir.path);
        } else if !dir.volume.takes_writes {
            tracing::warn!("writes under {:?} will be relayed: its device takes none", dir.path);
        }
        dirs.push(dir);
    }
    Ok((dirs, media))
}

fn open(
    path: &Path,
    others: &[ServedDir],
    protection: &Protection,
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
        None => Arc::new(Volume::probe(&fd, device, protection, media)?),
    };
    Ok(ServedDir { path, fd, volume })
}
