//! Giving a client a file's read cache, and learning how often it hits.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use byway_cache::FileCache;
use byway_iommu_model::DeviceId;
use byway_nvme::control::Reply;
use byway_nvme::memory::SharedMemory;
use byway_nvme::vendor::WindowId;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Answer, Session};
use crate::daemon::Shared;
use crate::error::Refusal;

/// A word that the client adds to. It serves only the status, so it need not be true.
#[derive(Debug)]
pub struct HitCounter(SharedMemory, OwnedFd);

impl Session {
    /// The hits that the client has reported.
    pub fn cache_hits(&self) -> u64 {
        self.hits.get().map_or(0, |hits| hits.0.view().double_word(0).load(Relaxed))
    }

    /// A window's cache, and its volume.
    fn cache(
        &self,
        shared: &Shared,
        window: WindowId,
    ) -> Result<(Arc<FileCache>, DeviceId), Refusal> {
        let (file, flags) = self.file(window)?;
        if !matches!(flags & OFlags::ACCMODE, OFlags::RDONLY | OFlags::RDWR) {
            return Err(Refusal::new(Errno::BADF, "the file is not open to read"));
        }
        let all = shared.cache.get().filter(|cache| cache.budget() > 0).cloned();
        let all = all.ok_or(Refusal::new(Errno::NOSYS, "there is no read cache"))?;
        let tenant = (self.tenant.profile.name.clone(), self.tenant.profile.weight.get());
        let (device, pool) = (file.volume.id, Arc::clone(&file.services.pool));
        let cache = pool.run(move || file.open_cache(&all, tenant));
        Ok((cache.ok_or(Refusal::new(Errno::BUSY, "the file's volume has stalled"))??, device))
    }

    pub(super) fn reserve_cache(&self, shared: &Shared, window: WindowId) -> Answer {
        Ok((Reply::Reserved(self.cache(shared, window)?.0.reserve()), Vec::new()))
    }

    pub(super) fn share_cache(&self, shared: &Shared, window: WindowId, load: bool) -> Answer {
        let (cache, device) = self.cache(shared, window)?;
        shared.files.device.note_misses(self.pasid, window, device, &cache);
        let hits = match self.hits.get() {
            Some(hits) => hits,
            None => {
                let (memory, fd) = SharedMemory::create("byway-hits", size_of::<u64>())?;
                self.hits.get_or_init(|| HitCounter(memory, fd))
            }
        };
        let (capacity, [memory, daemon]) = cache.share()?;
        let reply = Reply::Cache { capacity, is_loading: load && cache.load() };
        Ok((reply, vec![memory, daemon, hits.1.try_clone()?]))
    }
}
