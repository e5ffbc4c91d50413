//! The files that the shim owns, and the services that keep them safe.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use byway_nvme::losses::Losses;
use byway_nvme_emu::Device;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::chores::Chores;
use crate::file::{Inode, OwnedFile};
use crate::gate::Gate;
use crate::keeper::Keeper;
use crate::served::Volume;
use crate::watchdog::Watchdog;

/// One [`OwnedFile`] for each inode that some client has open.
#[derive(Debug)]
pub struct Files {
    pub device: Device,
    pub gate: Gate,
    pub keeper: Keeper,
    pub chores: Chores,
    pub losses: Losses,
    pub watchdog: Arc<Watchdog>,
    by_inode: Mutex<HashMap<Inode, Arc<OwnedFile>>>,
}

impl Files {
    pub fn new(
        device: Device,
        gate: Gate,
        keeper: Keeper,
        watchdog: Arc<Watchdog>,
        losses: Losses,
    ) -> Arc<Self> {
        Arc::new(Self {
            device,
            gate,
            keeper,
            chores: Chores::default(),
            losses,
            watchdog,
            by_inode: Mutex::default(),
        })
    }

    /// Counts one more open of the file that `path`, an `O_PATH` descriptor, names. The caller has
    /// another description of it open, so no lease is held.
    pub fn join(
        self: &Arc<Self>,
        volume: &Arc<Volume>,
        inode: Inode,
        path: BorrowedFd<'_>,
        writer: bool,
    ) -> io::Result<Arc<OwnedFile>> {
        loop {
            let file = {
                let mut by_inode = self.by_inode.lock();
                let file = match by_inode.entry(inode) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(OwnedFile::new(self, volume, inode).ok_or(Errno::NFILE)?)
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

    pub fn get(&self, inode: Inode) -> Option<Arc<OwnedFile>> {
        self.by_inode.lock().get(&inode).cloned()
    }

    pub fn all(&self) -> Vec<Arc<OwnedFile>> {
        self.by_inode.lock().values().cloned().collect()
    }
}
