//! Memory that the daemon can write and free, and that no client can change.
//!
//! A sealed memfd would not do: the seal that stops writes also stops the daemon from freeing pages.
//! An unsealed one can be opened again for writing by a container's root. So the memory is in a
//! private tmpfs, and clients get their descriptors through a read-only mount of it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::SharedMemory;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// The tmpfs, by two mounts that are attached nowhere.
#[derive(Debug)]
pub struct Store {
    writable: OwnedFd,
    read_only: OwnedFd,
    last_name: AtomicU64,
}

/// A file of the store, which has no name.
#[derive(Debug)]
pub struct Memory {
    pub mapping: SharedMemory,
    pub writable: OwnedFd,
    pub read_only: OwnedFd,
}

impl Store {
    /// Mounts it for a moment on a temporary folder.
    pub fn new() -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("byway-cache-").tempdir()?.keep();
        let open = || fs::open(&folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let store = (|| {
            mount(
                "byway-cache",
                &folder,
                "tmpfs",
                FLAGS,
                c"mode=700,size=0,nr_inodes=0,huge=never",
            )?;
            let writable = open()?;
            mount_bind(&folder, &folder)?;
            mount_remount(&folder, FLAGS | MountFlags::BIND | MountFlags::RDONLY, "")?;
            Ok(Self { writable, read_only: open()?, last_name: AtomicU64::new(0) })
        })();
        while unmount(&folder, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        std::fs::remove_dir(&folder).and(store)
    }

    /// Makes `len` bytes of zeros, which take no memory yet.
    pub fn create(&self, len: usize) -> io::Result<Memory> {
        let name = self.last_name.fetch_add(1, Relaxed).to_string();
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let writable = fs::openat(&self.writable, &name, flags, Mode::RUSR)?;
        let read_only = fs::openat(&self.read_only, &name, OFlags::CLOEXEC, Mode::empty());
        fs::unlinkat(&self.writable, &name, AtFlags::empty())?;
        fs::ftruncate(&writable, len as u64)?;
        let mapping = SharedMemory::map(&writable, 0, len)?;
        mapping.exclude_from_dumps()?;
        Ok(Memory { mapping, writable, read_only: read_only? })
    }
}
