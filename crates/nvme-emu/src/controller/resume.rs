//! Keeps a disk's controller in memory that outlasts the daemon, and takes it up from there.
//!
//! The state is saved before each reply and each admin completion that follows a change. Whatever
//! changed since is not known to the host, and happens again. I/O commands have their own
//! [`Journals`]. The memory is a client's, so each queue in it is checked as if the host asked for it.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use byway_nvme::disk::{BAR_BYTES, STATE_BYTES};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::DOORBELLS;
use byway_nvme::spec::{PAGE, Status};
use rustix::fs::SealFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::admin::{AdminQueue, SavedAdmin};
use super::doorbells::SavedShadow;
use super::queues::SavedQueues;
use super::{Controller, Features, Registers, msix};
use crate::queue::Journals;

/// The version of the whole memory's format, in its first dword. Zero is for memory that is unused.
const VERSION: u32 = 1;
/// The dword that says which copy of the state is whole, counted from 1.
const CURRENT: usize = 4;
/// The room for each of two copies, which take turns.
const COPY_BYTES: usize = 128 << 10;
const JOURNALS: usize = PAGE + 2 * COPY_BYTES;
const _: () = assert!(JOURNALS + Journals::BYTES <= STATE_BYTES);

/// Where a controller keeps its state.
#[derive(Debug)]
pub struct Kept {
    memory: Span,
    /// Closed once the controller has no command in flight.
    _running: OwnedFd,
}

impl Kept {
    fn copy(&self, number: u32) -> Span {
        self.memory.slice(PAGE + (number as usize & 1) * COPY_BYTES, COPY_BYTES)
    }
}

#[derive(Serialize, Deserialize)]
struct State {
    disk_bytes: u64,
    trapped: bool,
    fatal: bool,
    config: Vec<u8>,
    msix: msix::Table,
    registers: Registers,
    features: Features,
    shadow: Option<SavedShadow>,
    admin: Option<SavedAdmin>,
    queues: SavedQueues,
}

/// Maps a memfd that cannot raise SIGBUS.
fn map(fd: &OwnedFd, len: usize) -> Result<Span, Errno> {
    let is_safe = rustix::fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK)
        && rustix::fs::fstatfs(fd)?.f_type == libc::TMPFS_MAGIC
        && rustix::fs::fstat(fd)?.st_size >= len as i64;
    let memory = is_safe.then(|| SharedMemory::map(fd, 0, len).ok()).flatten();
    memory.map(Span::from).ok_or(Errno::INVAL)
}

impl Controller<'_> {
    /// The [`RESUME`](byway_nvme::disk::RESUME) message.
    pub(super) fn resume(&mut self, fds: Vec<OwnedFd>) -> Result<(), Errno> {
        let disk_bytes = self.client.namespaces.shape().ok_or(Errno::NOTSUP)?.bytes;
        let [bar, memory, running] = fds.try_into().map_err(|_| Errno::INVAL)?;
        if self.kept.is_some() || self.admin.is_some() {
            return Err(Errno::BUSY);
        }
        let doorbells = map(&bar, BAR_BYTES)?;
        let kept = Kept { memory: map(&memory, STATE_BYTES)?, _running: running };
        let state = match [0, CURRENT].map(|offset| kept.memory.load(offset, Acquire)) {
            [0 | VERSION, 0] => None,
            [VERSION, current] => {
                let mut bytes = vec![0; COPY_BYTES];
                kept.copy(current).view().copy_to(&mut bytes);
                Some(postcard::from_bytes::<State>(&bytes).map_err(|_| Errno::INVAL)?)
            }
            _ => return Err(Errno::PROTO),
        };
        kept.memory.store(0, VERSION, Release);
        self.doorbells = doorbells.slice(DOORBELLS as usize, self.geometry.doorbell_bytes());
        (self.bar, self.kept) = (bar, Some(kept));
        if let Some(state) = state {
            let is_resized = state.disk_bytes != disk_bytes;
            // A host may unmap the rings of a controller that it has left enabled.
            if let Err(status) = self.restore(state) {
                self.client.fail(&format_args!("its queues cannot be taken up again: {status}"));
            }
            if is_resized {
                self.features.note_resize();
            }
            // The last daemon may have died between a completion and its interrupt.
            for vector in 0..self.geometry.vectors() {
                self.client.interrupt(&self.device.shared.interrupter, vector as u16);
            }
        }
        Ok(())
    }

    fn restore(&mut self, state: State) -> Result<(), Status> {
        self.config.write(0, &state.config).map_err(|_| Status::INVALID_FIELD)?;
        (self.trapped, self.msix) = (state.trapped, state.msix);
        (self.registers, self.features) = (state.registers, state.features);
        self.client.fatal.store(state.fatal, Relaxed);
        self.client.write_through.store(self.features.writes_through(), Relaxed);
        // It comes first, since it keeps the real doorbells.
        self.admin = state.admin.map(|admin| self.restore_admin(admin)).transpose()?;
        self.shadow = state.shadow.map(|shadow| self.restore_shadow(shadow)).transpose()?;
        self.restore_queues(state.queues)
    }

    pub(super) fn journals(&self) -> Option<Journals> {
        self.kept.as_ref().map(|kept| Journals(kept.memory.slice(JOURNALS, Journals::BYTES)))
    }

    /// Saves the state, with `admin` as its admin queue.
    pub(super) fn save(&self, admin: Option<&AdminQueue>) {
        let (Some(kept), Some(disk)) = (&self.kept, self.client.namespaces.shape()) else { return };
        let state = State {
            disk_bytes: disk.bytes,
            trapped: self.trapped,
            fatal: self.client.fatal.load(Relaxed),
            config: self.config.save(),
            msix: self.msix.clone(),
            registers: self.registers.clone(),
            features: self.features.clone(),
            shadow: self.shadow.as_ref().map(|shadow| shadow.saved),
            admin: admin.map(AdminQueue::save),
            queues: self.queues.save(),
        };
        // Only state that a client has forged can be too long.
        if let Some(bytes) = postcard::to_stdvec(&state).ok().filter(|it| it.len() <= COPY_BYTES) {
            let next = kept.memory.load(CURRENT, Relaxed) % 2 + 1;
            kept.copy(next).view().copy_from(&bytes);
            kept.memory.store(CURRENT, next, Release);
        }
    }
}
