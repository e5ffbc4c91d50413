//! The files that the shim owns, and the services that keep them safe.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_nvme::control::{Reason, Revocations};
use byway_nvme::losses::Losses;
use byway_nvme_emu::Device;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;

use crate::file::{Inode, OwnedFile};
use crate::monitor::Monitor;
use crate::recalls::Recalls;
use crate::served::Volume;
use crate::services::Services;
use crate::watchdog::Watchdog;

/// One [`OwnedFile`] for each inode that some client has open.
#[derive(Debug)]
pub struct Files {
    pub device: Device,
    /// By `st_dev`, for each volume that has a medium.
    pub services: RwLock<HashMap<u64, Arc<Services>>>,
    pub monitor: Monitor,
    pub losses: Losses,
    pub recalls: Arc<Recalls>,
    pub watchdog: Arc<Watchdog>,
    pub revocations: Mutex<Revocations>,
    by_inode: Mutex<HashMap<Inode, Arc<OwnedFile>>>,
}

impl Files {
    pub fn new(
        device: Device,
        monitor: Monitor,
        watchdog: Arc<Watchdog>,
        losses: Losses,
    ) -> Arc<Self> {
        let (services, recalls, revocations, by_inode) = Default::default();
        Arc::new(Self {
            device,
            services,
            monitor,
            losses,
            recalls,
            watchdog,
            revocations,
            by_inode,
        })
    }

    /// Counts one more open of the file that `path`, an `O_PATH` descriptor, names. The caller has
    /// another description of it open, so no lease is held.
    pub fn join(
        self: &Arc<Self>,
        volume: &Volume,
        inode: Inode,
        path: BorrowedFd<'_>,
        writer: bool,
    ) -> io::Result<Arc<OwnedFile>> {
        let services = self.services_of(volume.device).ok_or(Errno::XDEV)?;
        loop {
            let file = {
                let mut by_inode = self.by_inode.lock();
                let file = match by_inode.entry(inode) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(OwnedFile::new(self, &services, inode).ok_or(Errno::NFILE)?)
                    }
                };
                self.watchdog.set_armed(true);
                Arc::clone(file)
            };
            // If its last user was just leaving, it has gone from the table by now.
            if file.join(path, writer)? {
                return Ok(file);
            }
        }
    }

    /// For a file that has no opens left, and has given up its lease and its marks.
    pub fn forget(&self, inode: Inode) {
        let mut by_inode = self.by_inode.lock();
        by_inode.remove(&inode);
        self.watchdog.set_armed(!by_inode.is_empty());
    }

    pub fn services_of(&self, device: u64) -> Option<Arc<Services>> {
        self.services.read().get(&device).cloned()
    }

    pub fn count_revocation(&self, reason: &Reason) {
        let mut revocations = self.revocations.lock();
        match reason {
            Reason::OpenElsewhere { .. } => revocations.opened += 1,
            Reason::Paused => revocations.paused += 1,
            _ => revocations.other += 1,
        }
    }

    pub fn on_device(&self, device: u64) -> Vec<Arc<OwnedFile>> {
        self.by_inode.lock().values().filter(|file| file.inode.device == device).cloned().collect()
    }

    /// Whether `pid` is the daemon or one of its gates.
    pub fn is_own_process(&self, pid: u32) -> bool {
        pid == std::process::id()
            || self.services.read().values().any(|it| it.gate.pid.as_raw_pid() as u32 == pid)
    }
}
