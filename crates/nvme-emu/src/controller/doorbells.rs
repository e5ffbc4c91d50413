//! Where a queue's doorbells are: in BAR0, or shadowed in the host's memory (section 7.13).

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use byway_iommu_model::Access;
use byway_nvme::memory::{Span, fence};
use byway_nvme::spec::{Command, PAGE, Status};
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::dma::ClientMemory;

/// The two pages of a Doorbell Buffer Config, each laid out as the real doorbells are.
#[derive(Debug)]
pub struct Shadow {
    pub doorbells: Span,
    /// The host rings a real doorbell too when its shadow passes the value here.
    pub event_indexes: Span,
    pub memory: [Arc<ClientMemory>; 2],
    pub saved: SavedShadow,
}

/// What the next daemon needs of a [`Shadow`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedShadow {
    iovas: [u64; 2],
    /// The admin pair's shadows, as last seen.
    admin: [u32; 2],
}

impl Controller<'_> {
    fn doorbell(&self, offset: usize) -> Span {
        self.shadow.as_ref().map_or(&self.doorbells, |shadow| &shadow.doorbells).slice(offset, 4)
    }

    pub(super) fn sq_doorbell(&self, id: u16) -> Span {
        self.doorbell(self.geometry.stride.sq_tail(id))
    }

    pub(super) fn cq_doorbell(&self, id: u16) -> Span {
        self.doorbell(self.geometry.stride.cq_head(id))
    }

    /// A write to a doorbell that came as a message, `offset` bytes past the first.
    pub(super) fn ring_by_message(&mut self, offset: usize, value: u32) {
        let Some(doorbell) = self.doorbells.get(offset, 4).filter(|_| self.admin.is_some()) else {
            return;
        };
        doorbell.store(0, value, Release);
        let step = self.geometry.stride.cq_head(0);
        let (id, is_completion) = ((offset / step / 2) as u16, offset / step % 2 == 1);
        let exists = match (id, is_completion) {
            (0, _) => true,
            (_, true) => self.queues.has_cq(id),
            (_, false) => self.wake_sq(id),
        };
        if !exists {
            self.client.health.lock().note_error(u16::MAX, u16::MAX, Status::INVALID_FIELD);
            self.registers.stray_doorbell = true;
        }
    }

    pub(super) fn offers_shadows(&self) -> bool {
        self.geometry.doorbell_bytes() <= PAGE
    }

    /// Doorbell Buffer Config (section 5.7). Linux sends it when its queues already exist.
    pub(super) fn set_shadows(&mut self, command: &Command) -> Result<(), Status> {
        let mut shadow = self.restore_shadow(SavedShadow { iovas: command.dptr, admin: [0; 2] })?;
        shadow.saved.admin = self.admin_doorbells().map(|at| shadow.doorbells.load(at, Acquire));
        // The queues read their former doorbells once more, so that memory must keep its SIGBUS handler.
        let _former = self.shadow.replace(shadow);
        self.move_doorbells()
    }

    pub(super) fn restore_shadow(&self, saved: SavedShadow) -> Result<Shadow, Status> {
        let [doorbells, event_indexes] = saved.iovas.map(|iova| {
            let both = Access::READ.with(Access::WRITE, true);
            self.persistent(iova, PAGE, PAGE, both).map_err(|_| Status::INVALID_FIELD)
        });
        let ((doorbells, first), (event_indexes, second)) = (doorbells?, event_indexes?);
        Ok(Shadow { doorbells, event_indexes, memory: [first, second], saved })
    }

    fn admin_doorbells(&self) -> [usize; 2] {
        [self.geometry.stride.sq_tail(0), self.geometry.stride.cq_head(0)]
    }

    /// The specification shadows the admin queue too, but Linux does not. So its real doorbells
    /// stay in use, and take each new value of their shadows.
    pub(super) fn copy_admin_shadows(&mut self) {
        let offsets = self.admin_doorbells();
        let Some(shadow) = &mut self.shadow else { return };
        for (offset, seen) in offsets.into_iter().zip(&mut shadow.saved.admin) {
            // The bound keeps a host that rewrites its shadow for ever from holding this thread.
            for _ in 0..64 {
                shadow.event_indexes.store(offset, self.doorbells.load(offset, Acquire), Release);
                // Pairs with the host's fence: it sees the index, or we see its next value.
                fence(SeqCst);
                let value = shadow.doorbells.load(offset, Acquire);
                if std::mem::replace(seen, value) == value {
                    break;
                }
                self.doorbells.store(offset, value, Release);
            }
        }
    }
}
