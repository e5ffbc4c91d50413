//! Creating and deleting I/O queues, which then belong to a poller (sections 5.3 to 5.6).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::channel;

use byway_iommu_model::{Access, Reader};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::ring::{DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Completion, PAGE, Status};
use byway_nvme::vendor::MAX_QUEUE_ENTRIES;
use byway_nvme::wake::WakeFlags;
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::budget::Claim;
use crate::client::health::Usage;
use crate::dma::{ClientMemory, PinnedSegment};
use crate::poller::{Mailbox, Message, PolledGroup};
use crate::queue::{Journal, QueueGroup, Sq};

const CONTIGUOUS: u32 = 1;
const INTERRUPTS_ENABLED: u32 = 2;

/// The fields of the command that creates a queue.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Creation {
    iova: u64,
    cdw10: u32,
    cdw11: u32,
}

impl Creation {
    fn of(command: &Command) -> Self {
        Self { iova: command.dptr[0], cdw10: command.cdw10, cdw11: command.cdw11 }
    }

    fn id(self) -> u16 {
        self.cdw10 as u16
    }

    /// A submission queue's completion queue.
    fn cq(self) -> u16 {
        (self.cdw11 >> 16) as u16
    }
}

/// What the next daemon needs of a controller's I/O queues, beside their journals.
#[derive(Serialize, Deserialize)]
pub struct SavedQueues {
    cqs: Vec<Creation>,
    sqs: Vec<Creation>,
}

/// A completion queue, which its poller has.
#[derive(Debug)]
struct Cq {
    creation: Creation,
    poller: Arc<Mailbox>,
    /// For a host that rings by message, the flags by which this thread wakes the poller.
    wake_flags: Option<WakeFlags>,
    usage: Arc<Usage>,
    _claim: Claim,
}

/// A controller's I/O queues, by identifier.
#[derive(Debug, Default)]
pub struct Queues {
    cqs: BTreeMap<u16, Cq>,
    sqs: BTreeMap<u16, (Creation, Claim)>,
    /// The usage of queues that have been deleted.
    past_usage: [u64; 4],
}

impl Queues {
    pub fn save(&self) -> SavedQueues {
        let cqs = self.cqs.values().map(|cq| cq.creation).collect();
        SavedQueues { cqs, sqs: self.sqs.values().map(|(creation, _)| *creation).collect() }
    }

    pub fn has_cq(&self, id: u16) -> bool {
        self.cqs.contains_key(&id)
    }

    /// The blocks read, blocks written, reads and writes so far.
    pub fn usage(&self) -> [u64; 4] {
        let mut totals = self.past_usage;
        self.cqs.values().for_each(|cq| cq.usage.add_to(&mut totals));
        totals
    }
}

impl Controller<'_> {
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
        self.persistent(iova, PAGE, (entries_z as usize + 1) * size_of::<T>(), access)
    }

    /// Client memory that stays usable even if the client unmaps it.
    pub(super) fn persistent(
        &self,
        iova: u64,
        align: usize,
        len: usize,
        access: Access,
    ) -> Result<(Span, Arc<ClientMemory>), Status> {
        if !iova.is_multiple_of(align as u64) {
            return Err(Status::PRP_OFFSET_INVALID);
        }
        // Behind a guest's IOMMU, every page may be a region of its own.
        let (mut reader, mut pieces) = (Reader::default(), Vec::new());
        let guard = reader.enter();
        let (mut at, mut left) = (iova, len.next_multiple_of(align));
        while left > 0 {
            let piece = self.client.segment(&guard, at, left, access);
            let piece = piece.map_err(|_| Status::INVALID_FIELD)?;
            (at, left) = (at + piece.view.len() as u64, left - piece.view.len());
            pieces.push(piece.pin());
        }
        drop(guard);
        let (memory, offset) = match &pieces[..] {
            [only] => (Arc::clone(&only.region.memory), (iova - only.region.iovas.start) as usize),
            _ => {
                let views: Vec<_> = pieces.iter().map(PinnedSegment::view).collect();
                let joined = ClientMemory::join(&self.client.budgets, &views);
                (Arc::new(joined.map_err(|_| Status::INTERNAL_ERROR)?), 0)
            }
        };
        Ok((memory.mapping.span().slice(offset, len), memory))
    }

    /// The identifier that a create command asks for, if it is in range and not in `taken`.
    fn new_id<T>(&self, creation: Creation, taken: &BTreeMap<u16, T>) -> Result<u16, Status> {
        let id = creation.id();
        if !(1..=self.geometry.queues).contains(&id) || taken.contains_key(&id) {
            Err(Status::INVALID_QUEUE_IDENTIFIER)
        } else if creation.cdw11 & CONTIGUOUS == 0 {
            Err(Status::INVALID_FIELD)
        } else {
            Ok(id)
        }
    }

    pub(super) fn create_cq(&mut self, command: &Command) -> Result<(), Status> {
        self.start_cq(Creation::of(command), command.mptr, None)
    }

    /// Takes up the queues that the last daemon had.
    pub(super) fn restore_queues(&mut self, saved: SavedQueues) -> Result<(), Status> {
        saved.cqs.into_iter().try_for_each(|cq| {
            let sqs: Vec<_> = saved.sqs.iter().copied().filter(|sq| sq.cq() == cq.id()).collect();
            self.start_cq(cq, 0, Some(&sqs)).inspect_err(|_| {
                self.queues.sqs.retain(|_, (sq, _)| self.queues.cqs.contains_key(&sq.cq()));
            })
        })
    }

    /// Gives a poller a new completion queue, or else one that is `in_use` by some submission queues.
    fn start_cq(
        &mut self,
        creation: Creation,
        flags: u64,
        in_use: Option<&[Creation]>,
    ) -> Result<(), Status> {
        let id = self.new_id(creation, &self.queues.cqs)?;
        let vector =
            (creation.cdw11 & INTERRUPTS_ENABLED != 0).then_some((creation.cdw11 >> 16) as u16);
        if vector.is_some_and(|vector| u32::from(vector) >= self.geometry.vectors()) {
            return Err(Status::INVALID_INTERRUPT_VECTOR);
        }
        let (ring, memory) =
            self.ring::<Completion>(creation.iova, creation.cdw10 >> 16, Access::WRITE)?;
        // A disk's host cannot kick, so it has no use for flags.
        let flags = (flags != 0 && self.client.namespaces.shape().is_none())
            .then(|| self.persistent(flags, WakeFlags::LEN, WakeFlags::LEN, Access::WRITE));
        let (flags, flags_memory) = flags.transpose()?.unzip();
        let wake_flags = self.trapped.then(|| SharedMemory::private(WakeFlags::LEN)).transpose();
        let wake_flags =
            wake_flags.map_err(|_| Status::INTERNAL_ERROR)?.map(Span::from).map(WakeFlags::new);
        let claim = self.client.budgets.completion_queues.claim(1).ok_or(Status::QUEUE_LIMIT)?;
        let pollers = match self.client.router() {
            Some(router) => &self.device.pollers[router.poller..=router.poller],
            None => &self.device.pollers,
        };
        let poller = pollers.iter().min_by_key(|poller| poller.groups.load(Relaxed));
        let poller = Arc::clone(poller.ok_or(Status::INTERNAL_ERROR)?);

        let (cq, journal, sqs) = match (self.journals(), in_use) {
            (Some(all), Some(sqs)) => {
                let opened = sqs.iter().map(|sq| self.open_sq(*sq, true));
                let opened = opened.collect::<Result<Vec<_>, _>>()?;
                let ids: Vec<_> = sqs.iter().map(|sq| sq.id()).collect();
                let mut cq = DeviceCq::in_use(ring, self.cq_doorbell(id));
                let journal = Journal::recover(&all, id, &mut cq, &ids);
                (cq, Some(journal), opened)
            }
            (all, _) => {
                let journal = all.map(|all| Journal::new(&all, id));
                (DeviceCq::new(ring, self.cq_doorbell(id)), journal, Vec::new())
            }
        };
        let flags = flags.map(WakeFlags::new).or_else(|| wake_flags.clone());
        let memory = flags_memory.into_iter().chain([memory]).collect();
        let mut group = QueueGroup::new(Arc::clone(&self.client), id, cq, vector, flags, memory);
        group.interrupts_always = self.trapped;
        self.shadow_group(&mut group);
        sqs.into_iter().for_each(|sq| group.add_sq(sq));
        if let Some(journal) = journal {
            group.keep(journal);
        }
        let usage = Arc::clone(&group.usage);
        poller.groups.fetch_add(1, Relaxed);
        poller.send(Message::AddGroup(PolledGroup::new(group, &poller).into()));
        self.queues.cqs.insert(id, Cq { creation, poller, wake_flags, usage, _claim: claim });
        self.client.queues.fetch_add(1, Relaxed);
        Ok(())
    }

    pub(super) fn create_sq(&mut self, command: &Command) -> Result<(), Status> {
        let creation = Creation::of(command);
        self.open_sq(creation, false).map(|sq| self.add_sq(creation.cq(), sq))
    }

    /// Checks and records a submission queue. The completion queue of one that `is_in_use` comes after it.
    fn open_sq(&mut self, creation: Creation, is_in_use: bool) -> Result<Sq, Status> {
        let (id, cq) = (self.new_id(creation, &self.queues.sqs)?, creation.cq());
        let (ring, memory) =
            self.ring::<Command>(creation.iova, creation.cdw10 >> 16, Access::READ)?;
        if !(1..=self.geometry.queues).contains(&cq) {
            return Err(Status::INVALID_QUEUE_IDENTIFIER);
        } else if !is_in_use && !self.queues.has_cq(cq) {
            return Err(Status::COMPLETION_QUEUE_INVALID);
        }
        let claim = self.client.budgets.submission_queues.claim(1).ok_or(Status::QUEUE_LIMIT)?;
        let ring = match self.journals() {
            Some(all) if is_in_use => {
                DeviceSq::after(all.taken(id).load(Acquire), id, ring, self.sq_doorbell(id))
            }
            all => {
                all.inspect(|all| all.taken(id).store(0, Release));
                DeviceSq::new(id, ring, self.sq_doorbell(id))
            }
        };
        self.queues.sqs.insert(id, (creation, claim));
        Ok(self.shadowed(id, Sq::new(ring, memory)))
    }

    fn shadow_group(&self, group: &mut QueueGroup) {
        if let Some(shadow) = &self.shadow {
            group.hold_shadows(shadow.memory.clone());
        }
    }

    fn shadowed(&self, id: u16, mut sq: Sq) -> Sq {
        if let Some(shadow) = &self.shadow {
            let event_index = shadow.event_indexes.slice(self.geometry.stride.sq_tail(id), 4);
            sq.set_event_index(event_index);
        }
        sq
    }

    fn add_sq(&self, cq: u16, sq: Sq) {
        self.queues.cqs[&cq].poller.send(Message::AddSq((self.client.pasid, cq), sq));
    }

    /// Takes a submission queue back from its poller, once the commands that it started have ended.
    fn take_sq(&self, cq: u16, id: u16) -> Result<Sq, Status> {
        let (reply, drained) = channel();
        self.queues.cqs[&cq].poller.send(Message::RemoveSq((self.client.pasid, cq), id, reply));
        drained.recv().map_err(|_| Status::INTERNAL_ERROR)
    }

    fn take_group(&self, poller: &Mailbox, id: u16) -> Result<PolledGroup, Status> {
        let (reply, removed) = channel();
        poller.send(Message::RemoveGroup((self.client.pasid, id), reply));
        removed.recv().map_err(|_| Status::INTERNAL_ERROR)
    }

    /// Points every I/O queue at the present shadow doorbells.
    pub(super) fn move_doorbells(&self) -> Result<(), Status> {
        let sqs = self
            .queues
            .sqs
            .iter()
            .map(|(&id, (sq, _))| Ok((sq.cq(), id, self.take_sq(sq.cq(), id)?)));
        let sqs = sqs.collect::<Result<Vec<_>, Status>>()?;
        for (&id, Cq { poller, .. }) in &self.queues.cqs {
            let mut group = Box::new(self.take_group(poller, id)?);
            group.queues.unpark();
            group.queues.move_doorbell(self.cq_doorbell(id));
            self.shadow_group(&mut group.queues);
            poller.send(Message::AddGroup(group));
        }
        for (cq, id, mut sq) in sqs {
            sq.move_doorbell(self.sq_doorbell(id));
            self.add_sq(cq, self.shadowed(id, sq));
        }
        Ok(())
    }

    /// Has a submission queue polled again if it was parked. Returns whether it exists.
    pub(super) fn wake_sq(&self, id: u16) -> bool {
        let Some((sq, _)) = self.queues.sqs.get(&id) else { return false };
        if self.queues.cqs[&sq.cq()].wake_flags.as_ref().is_some_and(WakeFlags::device_needs_kick) {
            // Only we write this eventfd, and it cannot fill.
            let _ = rustix::io::write(self.client.kick(), &1u64.to_ne_bytes());
        }
        true
    }

    pub(super) fn delete_sq(&mut self, id: u16) -> Result<(), Status> {
        let (sq, _claim) = self.queues.sqs.remove(&id).ok_or(Status::INVALID_QUEUE_IDENTIFIER)?;
        self.take_sq(sq.cq(), id).map(drop)
    }

    pub(super) fn delete_cq(&mut self, id: u16) -> Result<(), Status> {
        if self.queues.sqs.values().any(|(sq, _)| sq.cq() == id) {
            return Err(Status::INVALID_QUEUE_DELETION);
        }
        let cq = self.queues.cqs.remove(&id).ok_or(Status::INVALID_QUEUE_IDENTIFIER)?;
        cq.poller.groups.fetch_sub(1, Relaxed);
        self.client.queues.fetch_sub(1, Relaxed);
        let group = self.take_group(&cq.poller, id);
        cq.usage.add_to(&mut self.queues.past_usage);
        group.map(drop)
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
