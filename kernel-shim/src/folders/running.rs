//! A volume, from the opening of its medium to the end of its gate.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use byway_nvme_emu::{Hold, spawn_vital};

use crate::daemon::Shared;
use crate::served::{ServedDir, Volume};
use crate::services::Services;

/// It must be [closed](Self::close).
#[derive(Debug)]
pub struct RunningVolume {
    pub volume: Arc<Volume>,
    /// The thread that answers its gate.
    thread: Option<JoinHandle<()>>,
    /// Keep the guard in force for as long as a dead daemon's writes keep its leases.
    guard_holds: Vec<Hold>,
}

impl RunningVolume {
    /// Starts the services of the new volume that `dir` is on, if it has a medium.
    pub fn start(shared: &Arc<Shared>, dir: &ServedDir) -> io::Result<Self> {
        let volume = Arc::clone(&dir.volume);
        let mut running = Self { volume, thread: None, guard_holds: Vec::new() };
        if dir.volume.medium.is_ok()
            && let Err(error) = running.start_services(shared, dir)
        {
            running.close(shared);
            return Err(error);
        }
        Ok(running)
    }

    fn start_services(&mut self, shared: &Arc<Shared>, dir: &ServedDir) -> io::Result<()> {
        let links = self.volume.guard.iter().flat_map(|guard| guard.links());
        let holds = links.map(|link| shared.files.device.hold(self.volume.id, link));
        self.guard_holds = holds.collect::<io::Result<_>>()?;
        let (services, shared) = (Services::start(dir)?, Arc::clone(shared));
        shared.files.services.write().insert(self.volume.device, Arc::clone(&services));
        let serve = move || services.serve_gate(&shared.files, |it| shared.disconnect(it));
        self.thread = Some(spawn_vital("byway-volume", serve)?);
        Ok(())
    }

    /// For a volume on which no file is open, or can be opened.
    pub fn close(self, shared: &Shared) {
        let services = shared.files.services.write().remove(&self.volume.device);
        if let Some(services) = services {
            services.pool.stop();
            services.gate.stop();
            let _ = self.thread.map(JoinHandle::join);
            // A thread that is just ending may keep the gate from being dropped here.
            services.gate.wait();
        }
        if let Some(namespace) = &self.volume.namespace {
            shared.files.device.remove_medium(namespace);
        }
    }
}
