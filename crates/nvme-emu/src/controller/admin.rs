//! The admin queue and its commands (section 5).

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use byway_iommu_model::{Access, Reader};
use byway_nvme::chain;
use byway_nvme::ring::{BadDoorbell, DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Completion, Status, admin};
use serde::{Deserialize, Serialize};

use super::Controller;
use super::events::Events;
use crate::data::DataPointer;
use crate::dma::ClientMemory;

/// A command's dword 0, or why it failed.
type Answer = Result<u32, Status>;

/// The admin queue pair.
#[derive(Debug)]
pub struct AdminQueue {
    sq: DeviceSq,
    cq: DeviceCq,
    events: Events,
    /// Answers that wait for room in the completion queue. No command starts meanwhile.
    finished: VecDeque<(u16, Answer)>,
    /// AQA, ASQ and ACQ, as they were when the controller was enabled.
    place: (u32, u64, u64),
    _memory: [Arc<ClientMemory>; 2],
}

/// What the next daemon needs of an [`AdminQueue`].
#[derive(Default, Serialize, Deserialize)]
pub struct SavedAdmin {
    place: (u32, u64, u64),
    head: u16,
    position: u32,
    events: Events,
    /// The first of these may have been posted since.
    finished: VecDeque<(u16, Answer)>,
}

impl Controller<'_> {
    /// The queue pair that AQA, ASQ and ACQ describe.
    pub(super) fn admin_queue(&self) -> Result<AdminQueue, Status> {
        [self.sq_doorbell(0), self.cq_doorbell(0)].iter().for_each(|it| it.store(0, 0, Release));
        let place = (self.registers.aqa, self.registers.asq, self.registers.acq);
        self.restore_admin(SavedAdmin { place, ..SavedAdmin::default() })
    }

    pub(super) fn restore_admin(&self, saved: SavedAdmin) -> Result<AdminQueue, Status> {
        let SavedAdmin { place: place @ (aqa, asq, acq), head, position, events, mut finished } =
            saved;
        let (sq, sq_memory) = self.ring::<Command>(asq, aqa & 0xfff, Access::READ)?;
        let (cq, cq_memory) = self.ring::<Completion>(acq, aqa >> 16, Access::WRITE)?;
        let sq = DeviceSq::after(head.into(), 0, sq, self.sq_doorbell(0));
        let mut cq = DeviceCq::in_use(cq, self.cq_doorbell(0));
        cq.seek(position);
        finished.pop_front_if(|_| cq.skip_posted());
        Ok(AdminQueue { sq, cq, events, finished, place, _memory: [sq_memory, cq_memory] })
    }

    /// Runs the admin commands that are waiting now, and reports events. Returns whether it
    /// completed any.
    pub(super) fn run_admin(&mut self) -> bool {
        let Some(mut queue) = self.admin.take_if(|_| !self.client.fatal.load(Relaxed)) else {
            return false;
        };
        self.copy_admin_shadows();
        let posted = self.drain(&mut queue).inspect_err(|bad| self.client.fail(bad)) != Ok(false);
        self.admin = Some(queue);
        if posted {
            self.client.interrupt(&self.device.shared.interrupter, 0);
        }
        posted
    }

    fn drain(&mut self, queue: &mut AdminQueue) -> Result<bool, BadDoorbell> {
        let (mut pending, mut posted) = (queue.sq.pending()?, false);
        loop {
            self.raise_events(&mut queue.events);
            queue.finished.extend(queue.events.take_due().map(|(cid, event)| (cid, Ok(event))));
            if self.is_cut_off || queue.cq.room(1)? == 0 {
                return Ok(posted);
            } else if let Some(&(cid, answer)) = queue.finished.front() {
                self.save(Some(queue));
                queue.finished.pop_front();
                let status = answer.err().unwrap_or(Status::SUCCESS);
                queue.cq.reserve();
                queue.cq.post(0, queue.sq.head(), cid, status, answer.unwrap_or(0).into());
                posted = true;
            } else if pending > 0 {
                pending -= 1;
                let command = queue.sq.take();
                let answer = self.execute(&command, queue).transpose();
                if let Some(Err(status)) = answer {
                    self.client.health.lock().note_error(0, command.cid, status);
                }
                queue.finished.extend(answer.map(|answer| (command.cid, answer)));
            } else {
                return Ok(posted);
            }
        }
    }

    /// `None` for a command that completes later.
    fn execute(
        &mut self,
        command: &Command,
        queue: &mut AdminQueue,
    ) -> Result<Option<u32>, Status> {
        let id = command.cdw10 as u16;
        match command.opcode {
            chain::LOAD => self.load_function(command),
            chain::UNLOAD => self.unload_function(command),
            // Neither fused operations nor SGLs.
            _ if command.flags != 0 => Err(Status::INVALID_FIELD),
            admin::CREATE_CQ => self.create_cq(command),
            admin::CREATE_SQ => self.create_sq(command),
            admin::DELETE_CQ => self.delete_cq(id),
            admin::DELETE_SQ => self.delete_sq(id),
            admin::IDENTIFY => self.send(command, &self.identify(command)?.0),
            admin::GET_LOG_PAGE => self.get_log_page(command, &mut queue.events),
            admin::DOORBELL_BUFFER if self.offers_shadows() => self.set_shadows(command),
            admin::KEEP_ALIVE => Ok(()),
            admin::GET_FEATURES => return self.get_feature(command).map(Some),
            admin::SET_FEATURES => return self.set_feature(command).map(Some),
            admin::ASYNC_EVENT => return queue.events.request(command.cid).map(|()| None),
            admin::ABORT => return Ok(Some(queue.abort(id, (command.cdw10 >> 16) as u16))),
            _ => Err(Status::INVALID_OPCODE),
        }
        .map(|()| Some(0))
    }

    /// Fills `bytes` from the buffer that `command` points at.
    pub(super) fn receive(&self, command: &Command, bytes: &mut [u8]) -> Result<(), Status> {
        let mut reader = Reader::default();
        let guard = reader.enter();
        DataPointer::new(&self.client, &guard, command, bytes.len(), Access::READ)
            .and_then(|data| data.copy_to(bytes))
            .map_err(|failure| failure.status)
    }

    /// Copies `bytes` to the buffer that `command` points at.
    pub(super) fn send(&self, command: &Command, bytes: &[u8]) -> Result<(), Status> {
        let mut reader = Reader::default();
        let guard = reader.enter();
        DataPointer::new(&self.client, &guard, command, bytes.len(), Access::WRITE)
            .and_then(|data| data.copy_from(bytes))
            .map_err(|failure| failure.status)
    }
}

impl AdminQueue {
    pub fn save(&self) -> SavedAdmin {
        let (head, position) = (self.sq.head(), self.cq.position());
        let (events, finished) = (self.events.clone(), self.finished.clone());
        SavedAdmin { place: self.place, head, position, events, finished }
    }

    /// Abort (section 5.1), which answers zero if it aborted the command. Only an event request
    /// waits long enough to be caught; any other command is left to complete.
    fn abort(&mut self, sq: u16, cid: u16) -> u32 {
        let aborted = sq == 0 && self.events.withdraw(cid);
        self.finished.extend(aborted.then_some((cid, Err(Status::ABORT_REQUESTED))));
        (!aborted).into()
    }
}
