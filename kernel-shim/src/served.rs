//! The folders that are served, and the volumes that they are on.

pub mod mount;
mod writers;
mod xfs;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use byway_iommu_model::DeviceId;
use byway_media::Medium;
use byway_nvme::control::{Cause, Step};
use byway_nvme_emu::{Device, Namespace};
use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;

use self::mount::Mount;
use self::writers::TrustedWriters;
use crate::medium::{Opened, RamImage};
use crate::{Config, Guard};

/// What keeps users from freeing a direct file's blocks behind its lease, and the daemon from
/// writing where it must not.
#[derive(Debug)]
pub struct Protection {
    guard: io::Result<Arc<Guard>>,
    trust_users: bool,
    read_only_devices: bool,
}

impl Protection {
    /// Loads the guard, if the kernel takes it.
    pub fn new(&Config { trust_users, read_only_devices, .. }: &Config) -> Self {
        let guard = Guard::load().map(Arc::new);
        match &guard {
            Ok(guard) => tracing::info!("the guard is attached by {}", guard.method()),
            Err(_) if trust_users => {}
            Err(error) => tracing::warn!(
                "there is no guard, since {error}; a file is direct only if none but root and the \
                 owner of its volume's top folder may write it, which --trust-users lifts"
            ),
        }
        Self { guard, trust_users, read_only_devices }
    }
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
    /// Present if it has a medium.
    pub namespace: Option<Namespace>,
    /// Present for a memory medium, of which this many bytes are mapped.
    image: Option<Mutex<RamImage>>,
    mapped_len: AtomicU64,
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
        self.image.is_some()
    }

    /// Its medium, if that is memory.
    pub fn memory(&self) -> Option<Arc<Medium>> {
        self.namespace.as_ref().filter(|_| self.is_in_memory())?.medium()
    }

    /// Who may write a direct file, unless anyone may.
    pub fn trusted_users(&self) -> Option<Vec<u32>> {
        self.writers.as_ref().map(|writers| writers.users().collect())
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

    /// Whether the medium extends to `address`. A memory medium that does not is first mapped again,
    /// since the file system may have grown.
    pub fn reaches(&self, address: u64) -> bool {
        let (Some(image), Some(namespace)) = (&self.image, &self.namespace) else { return true };
        if address > self.mapped_len.load(SeqCst) {
            let image = image.lock();
            if let Some(len) = image.device_len().filter(|len| *len > self.mapped_len.load(SeqCst))
                && let Some(medium) = image.map(len)
            {
                namespace.remap(medium);
                self.mapped_len.store(len, SeqCst);
            }
        }
        address <= self.mapped_len.load(SeqCst)
    }

    /// Examines the file system of `dir`, and gives its medium to `server` if it can have one.
    pub fn probe(dir: &OwnedFd, protection: &Protection, server: &Device) -> io::Result<Self> {
        let device = rustix::fs::fstat(dir)?.st_dev;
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
        let open = || {
            let opened = crate::medium::open(dir, device, block_size, protection.read_only_devices);
            let Opened { medium, takes_writes, image } = opened?;
            let len = if let Medium::Memory(memory) = &medium { memory.view().len() } else { 0 };
            io::Result::Ok((medium.name(), server.add_medium(medium)?, takes_writes, image, len))
        };
        let opened = match geometry.refusal().or(mount.refusal()).or(unguarded) {
            Some(cause) => Err(cause),
            None => open().map_err(|error| Step::Medium.failed(error)),
        };
        let (medium, namespace, takes_writes, image, len) = match opened {
            Ok((name, it, takes_writes, image, len)) => {
                (Ok(name), Some(it), takes_writes, image, len)
            }
            Err(cause) => (Err(cause), None, false, None, 0),
        };
        let needs_trust = guard.is_err() && !protection.trust_users;
        Ok(Self {
            device,
            id: namespace.as_ref().map_or(DeviceId(0), Namespace::id),
            file_system: mount.file_system,
            writers: needs_trust.then(|| TrustedWriters::new(device, mount.top_folder)),
            takes_writes,
            unit: block_size.max(rustix::param::page_size() as u64),
            image: image.map(Mutex::new),
            mapped_len: AtomicU64::new(len as u64),
            reflink,
            guard: guard.as_ref().ok().filter(|_| medium.is_ok()).cloned(),
            medium,
            namespace,
            paused: AtomicBool::new(false),
        })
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
