//! A tenant's traffic: in all, by client and by file.

use std::collections::HashMap;

use byway_iommu_model::Pasid;
use byway_nvme::traffic::Traffic;
use byway_nvme::vendor::WindowId;
use byway_nvme_emu::Meter;

use crate::file::Inode;

/// The same traffic, added up in three ways.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub all: Traffic,
    pub clients: HashMap<u64, Traffic>,
    pub files: HashMap<Inode, Traffic>,
}

impl Totals {
    fn add(&mut self, entry: &Entry) {
        let traffic = entry.meter.read();
        self.all += &traffic;
        *self.clients.entry(entry.client.0).or_default() += &traffic;
        *self.files.entry(entry.inode).or_default() += &traffic;
    }
}

#[derive(Debug)]
struct Entry {
    client: Pasid,
    inode: Inode,
    meter: Meter,
}

/// Keeps a client's totals until it leaves, and a file's until the tenant's last close of it.
#[derive(Debug, Default)]
pub struct Ledger {
    windows: HashMap<WindowId, Entry>,
    opens: HashMap<Inode, u64>,
    closed: Totals,
}

impl Ledger {
    pub fn open(&mut self, window: WindowId, client: Pasid, inode: Inode, meter: Meter) {
        self.windows.insert(window, Entry { client, inode, meter });
        *self.opens.entry(inode).or_default() += 1;
    }

    /// For a window whose commands have ended.
    pub fn close(&mut self, window: WindowId) {
        let Some(entry) = self.windows.remove(&window) else { return };
        self.closed.add(&entry);
        match self.opens.remove(&entry.inode) {
            Some(opens @ 2..) => drop(self.opens.insert(entry.inode, opens - 1)),
            _ => drop(self.closed.files.remove(&entry.inode)),
        }
    }

    /// For a client whose windows are closed.
    pub fn forget(&mut self, client: Pasid) {
        self.closed.clients.remove(&client.0);
    }

    pub fn totals(&self) -> Totals {
        let mut totals = self.closed.clone();
        self.windows.values().for_each(|entry| totals.add(entry));
        totals
    }
}
