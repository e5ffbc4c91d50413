//! A poller's queue groups, and which of them it polls.

use std::collections::HashMap;

use byway_iommu_model::Pasid;
use byway_media::Ring;
use slab::Slab;

use super::{GroupId, PolledGroup};
use crate::datapath::Wakeup;

#[derive(Default)]
pub struct RunQueue {
    pub all: Slab<PolledGroup>,
    /// The keys of those that are not parked.
    pub active: Vec<usize>,
    by_pasid: HashMap<u64, Vec<usize>>,
}

impl RunQueue {
    /// Adds a group, and has `ring` watch for its client's kicks.
    pub fn insert(&mut self, group: PolledGroup, ring: &mut Ring) {
        let keys = self.by_pasid.entry(group.client.pasid.0).or_default();
        if keys.is_empty() {
            ring.watch(group.client.kick(), Wakeup::Kick(group.client.pasid));
        }
        let key = self.all.insert(group);
        keys.push(key);
        self.active.push(key);
    }

    pub fn remove(&mut self, id @ (pasid, _): GroupId, ring: &mut Ring) -> Option<PolledGroup> {
        let key = self.key(id)?;
        self.active.retain(|other| *other != key);
        let keys = self.by_pasid.get_mut(&pasid.0)?;
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.by_pasid.remove(&pasid.0);
            ring.unwatch(Wakeup::Kick(pasid));
        }
        Some(self.all.remove(key))
    }

    pub fn key(&self, (pasid, id): GroupId) -> Option<usize> {
        self.by_pasid.get(&pasid.0)?.iter().copied().find(|key| self.all[*key].queues.id == id)
    }

    /// The group, which is polled again if it was parked.
    pub fn wake(&mut self, key: usize) -> &mut PolledGroup {
        let group = &mut self.all[key];
        if group.queues.unpark() {
            self.active.push(key);
        }
        group
    }

    /// Polls again the groups whose host has kicked, and with `renew` starts a new watch. Returns
    /// whether `pasid` has any group here.
    pub fn on_kick(&mut self, pasid: Pasid, renew: bool, ring: &mut Ring) -> bool {
        let Some(keys) = self.by_pasid.get(&pasid.0) else { return false };
        if renew {
            ring.watch(self.all[keys[0]].client.kick(), Wakeup::Kick(pasid));
        }
        for &key in keys {
            let queues = &mut self.all[key].queues;
            if queues.was_kicked() && queues.unpark() {
                self.active.push(key);
            }
        }
        true
    }

    /// Parks every group that has nothing to do, or only those unused since the last call.
    pub fn park(&mut self, all: bool) {
        self.active.retain(|key| {
            let PolledGroup { queues, chains, .. } = &mut self.all[*key];
            (std::mem::take(&mut queues.used) && !all) || chains.has_work() || !queues.try_park()
        });
    }
}
