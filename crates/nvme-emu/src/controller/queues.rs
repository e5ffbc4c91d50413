//! Creating and deleting I/O queues, which then belong to a poller (sections 5.3 to 5.6).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;

use byway_iommu_model::{Access, Reader};
use byway_nvme::memory::Span;
use byway_nvme::ring::{DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Completion, PAGE, Status};
use byway_nvme::vendor::MAX_QUEUE_ENTRIES;
use byway_nvme::wake::WakeFlags;

use super::Controller;
use crate::Claim;
use crate::dma::ClientMemory;
use crate::poller::{Lane, Mailbox, Message, Sq};

const CONTIGUOUS: u32 = 1;
const INTERRUPTS_ENABLED: u32 = 2;

/// A controller's I/O queues, by identifier.
#[derive(Debug, Default)]
pub struct Queues {
    /// Each completion queue's poller.
    cqs: BTreeMap<u16, (Arc<Mailbox>, Claim)>,
    /// Each submission queue's completion queue.
    sqs: BTreeMap<u16, (u16, Claim)>,
}

impl Controller<'_> {
    pub(super) fn sq_doorbell(&self, id: u16) -> Span {
        self.doorbells.slice(self.geometry.stride.sq_tail(id), 4)
    }

    pub(super) fn cq_doorbell(&self, id: u16) -> Span {
        self.doorbells.slice(self.geometry.stride.cq_head(id), 4)
    }

    /// A ring of `T` in the client's memory, with its size counted from zero.
    pub(super) fn ring<T>(
        &self,
        iova: u64,
        entries_z: u32,
        access: Access,
    ) -> Result<(Span, Arc<ClientMemory>), Status> {
        if !(1..MAX_QUEUE_ENTRIES).contains(&entries_z) {
            return Err(Status::INVALID_QUEUE_SIZE);
        }
        self.lasting(iova, PAGE, (entries_z as usize + 1) * size_of::<T>(), access)
    }

    /// Client memory that stays usable even if the client unmaps it.
    fn lasting(
        &self,
        iova: u64,
        align: usize,
        len: usize,
        access: Access,
    ) -> Result<(Span, Arc<ClientMemory>), Status> {
        if !iova.is_multiple_of(align as u64) {
            return Err(Status::PRP_OFFSET_INVALID);
        }
        let mut reader = Reader::default();
        let guard = reader.enter();
        let region = self
            .client
            .whole_segment(&guard, iova, len, access)
            .map_err(|_| Status::INVALID_FIELD)?
            .region;
        Ok((
            region.memory.mapping.span().slice((iova - region.iovas.start) as usize, len),
            Arc::clone(&region.memory),
        ))
    }

    /// The identifier that a create command asks for, if it is in range and not in `taken`.
    fn new_id<T>(&self, command: &Command, taken: &BTreeMap<u16, T>) -> Result<u16, Status> {
        let id = command.cdw10 as u16;
        if !(1..=self.geometry.queues).contains(&id) || taken.contains_key(&id) {
            Err(Status::INVALID_QUEUE_IDENTIFIER)
        } else if command.cdw11 & CONTIGUOUS == 0 {
            Err(Status::INVALID_FIELD)
        } else {
            Ok(id)
        }
    }

    pub(super) fn create_cq(&mut self, command: &Command) -> Result<(), Status> {
        let id = self.new_id(command, &self.queues.cqs)?;
        let (ring, memory) =
            self.ring::<Completion>(command.dptr[0], command.cdw10 >> 16, Access::WRITE)?;
        let vector =
            (command.cdw11 & INTERRUPTS_ENABLED != 0).then_some((command.cdw11 >> 16) as u16);
        if vector.is_some_and(|vector| u32::from(vector) >= self.vectors()) {
            return Err(Status::INVALID_INTERRUPT_VECTOR);
        }
        let flags = (command.mptr != 0)
            .then(|| self.lasting(command.mptr, WakeFlags::LEN, WakeFlags::LEN, Access::WRITE));
        let (flags, flags_memory) = flags.transpose()?.unzip();
        let claim = self.client.budgets.completion_queues.claim(1).ok_or(Status::QUEUE_LIMIT)?;
        let poller = self
            .device
            .pollers
            .iter()
            .min_by_key(|poller| poller.lanes.load(Relaxed))
            .ok_or(Status::INTERNAL_ERROR)?;
        let (cq, memory) = (
            DeviceCq::new(ring, self.cq_doorbell(id)),
            flags_memory.into_iter().chain([memory]).collect(),
        );
        let lane =
            Lane::new(Arc::clone(&self.client), id, cq, vector, flags.map(WakeFlags::new), memory);
        poller.lanes.fetch_add(1, Relaxed);
        poller.send(Message::AddLane(Box::new(lane)));
        self.queues.cqs.insert(id, (Arc::clone(poller), claim));
        self.client.queues.fetch_add(1, Relaxed);
        Ok(())
    }

    pub(super) fn create_sq(&mut self, command: &Command) -> Result<(), Status> {
        let (id, cq) = (self.new_id(command, &self.queues.sqs)?, (command.cdw11 >> 16) as u16);
        let (poller, _) = self.queues.cqs.get(&cq).ok_or(Status::COMPLETION_QUEUE_INVALID)?;
        let (ring, memory) =
            self.ring::<Command>(command.dptr[0], command.cdw10 >> 16, Access::READ)?;
        let claim = self.client.budgets.submission_queues.claim(1).ok_or(Status::QUEUE_LIMIT)?;
        poller.send(Message::AddSq(
            (self.client.pasid, cq),
            Sq::new(DeviceSq::new(id, ring, self.sq_doorbell(id)), memory),
        ));
        self.queues.sqs.insert(id, (cq, claim));
        Ok(())
    }

    pub(super) fn delete_sq(&mut self, id: u16) -> Result<(), Status> {
        let (cq, _claim) = self.queues.sqs.remove(&id).ok_or(Status::INVALID_QUEUE_IDENTIFIER)?;
        let (reply, drained) = channel();
        self.queues.cqs[&cq].0.send(Message::RemoveSq((self.client.pasid, cq), id, reply));
        drained.recv().map(drop).map_err(|_| Status::INTERNAL_ERROR)
    }

    pub(super) fn delete_cq(&mut self, id: u16) -> Result<(), Status> {
        if self.queues.sqs.values().any(|(cq, _)| *cq == id) {
            return Err(Status::INVALID_QUEUE_DELETION);
        }
        let (poller, _claim) =
            self.queues.cqs.remove(&id).ok_or(Status::INVALID_QUEUE_IDENTIFIER)?;
        let (reply, removed) = channel();
        poller.lanes.fetch_sub(1, Relaxed);
        poller.send(Message::RemoveLane((self.client.pasid, id), reply));
        self.client.queues.fetch_sub(1, Relaxed);
        removed.recv().map(drop).map_err(|_| Status::INTERNAL_ERROR)
    }

    pub(super) fn delete_io_queues(&mut self) {
        while let Some(&id) = self.queues.sqs.keys().next() {
            let _ = self.delete_sq(id);
        }
        while let Some(&id) = self.queues.cqs.keys().next() {
            let _ = self.delete_cq(id);
        }
    }
}
