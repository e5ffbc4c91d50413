//! The media that the device serves, which come and go while it runs.

use std::sync::Arc;

use byway_iommu_model::{DeviceId, Guard, Seen, Slot};
use byway_media::Medium;
use parking_lot::RwLock;

/// As many as a client can tell apart.
const MAX_MEDIA: usize = 2047;

/// Each medium by its id, which starts from one.
#[derive(Debug)]
pub struct Media {
    /// For pollers.
    slots: Box<[Slot<Medium>]>,
    /// The same for other threads, as far as the highest id that has been used.
    list: RwLock<Vec<Option<Arc<Medium>>>>,
}

impl Default for Media {
    fn default() -> Self {
        Self { slots: (0..MAX_MEDIA).map(|_| Slot::default()).collect(), list: RwLock::default() }
    }
}

/// Where the pollers keep a medium.
#[inline]
pub fn index_of(device: DeviceId) -> usize {
    (device.0 as usize).wrapping_sub(1)
}

impl Media {
    #[inline]
    pub fn load<'g>(&'g self, guard: &'g Guard<'_>, device: DeviceId) -> Option<&'g Medium> {
        self.slots.get(index_of(device))?.load(guard).map(Seen::get)
    }

    pub fn get(&self, device: DeviceId) -> Option<Arc<Medium>> {
        self.list.read().get(index_of(device))?.clone()
    }

    pub fn all(&self) -> Vec<Arc<Medium>> {
        self.list.read().iter().flatten().cloned().collect()
    }

    pub fn highest_id(&self) -> u32 {
        self.list.read().len() as u32
    }

    /// Gives `medium` the lowest id that is free, if any is.
    pub fn add(&self, medium: &Arc<Medium>) -> Option<DeviceId> {
        let mut list = self.list.write();
        let index = list.iter().position(Option::is_none).unwrap_or(list.len());
        let slot = self.slots.get(index)?;
        if index == list.len() {
            list.push(None);
        }
        list[index] = Some(Arc::clone(medium));
        slot.replace(Some(Arc::clone(medium)));
        Some(DeviceId(index as u32 + 1))
    }

    /// Replaces or removes a medium, and returns once no poller is using the old one. Callers for
    /// one medium take turns.
    pub fn replace(&self, device: DeviceId, medium: Option<Arc<Medium>>) {
        let _old = self.slots[index_of(device)].replace(medium.clone());
        self.list.write()[index_of(device)] = medium;
    }
}
