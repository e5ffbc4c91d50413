//! The admin queue and its commands (section 5).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use byway_iommu_model::{Access, Reader};
use byway_nvme::chain;
use byway_nvme::ring::{DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Completion, Status, admin};

use super::Controller;
use crate::data::Data;
use crate::dma::ClientMemory;

/// The admin queue pair.
#[derive(Debug)]
pub struct AdminQueue {
    sq: DeviceSq,
    cq: DeviceCq,
    _memory: [Arc<ClientMemory>; 2],
}

impl Controller<'_> {
    /// The queue pair that AQA, ASQ and ACQ describe.
    pub(super) fn admin_queue(&self) -> Result<AdminQueue, Status> {
        let aqa = self.registers.aqa;
        let (sq, sq_memory) =
            self.ring::<Command>(self.registers.asq, aqa & 0xfff, Access::READ)?;
        let (cq, cq_memory) =
            self.ring::<Completion>(self.registers.acq, aqa >> 16, Access::WRITE)?;
        let (sq, cq) =
            (DeviceSq::new(0, sq, self.sq_doorbell(0)), DeviceCq::new(cq, self.cq_doorbell(0)));
        Ok(AdminQueue { sq, cq, _memory: [sq_memory, cq_memory] })
    }

    /// Runs the admin commands that are waiting now.
    pub(super) fn run_admin(&mut self) {
        let Some(mut queue) = self.admin.take_if(|_| !self.client.fatal.load(Relaxed)) else {
            return;
        };
        let ready = queue.sq.pending().and_then(|pending| queue.cq.room(pending));
        let ready = ready.inspect_err(|bad| self.client.fail(bad)).unwrap_or(0);
        for _ in 0..ready {
            queue.cq.reserve();
            let command = queue.sq.take();
            let (status, result) = self
                .execute(&command)
                .map_or_else(|status| (status, 0), |result| (Status::SUCCESS, result));
            queue.cq.post(0, queue.sq.head(), command.cid, status, result.into());
        }
        if ready > 0 {
            self.client.interrupt(&self.device.shared.interrupter, 0);
        }
        self.admin = Some(queue);
    }

    fn execute(&mut self, command: &Command) -> Result<u32, Status> {
        let id = command.cdw10 as u16;
        match command.opcode {
            admin::CREATE_CQ => self.create_cq(command),
            admin::CREATE_SQ => self.create_sq(command),
            admin::DELETE_CQ => self.delete_cq(id),
            admin::DELETE_SQ => self.delete_sq(id),
            chain::LOAD => self.load_function(command),
            chain::UNLOAD => self.unload_function(command),
            admin::IDENTIFY => self.send(command, &self.identify(command)?),
            admin::GET_FEATURES | admin::SET_FEATURES
                if command.cdw10 as u8 == admin::FEATURE_QUEUES =>
            {
                return Ok(u32::from(self.geometry.queues - 1) * 0x1_0001);
            }
            admin::GET_FEATURES | admin::SET_FEATURES => Err(Status::INVALID_FIELD),
            _ => Err(Status::INVALID_OPCODE),
        }
        .map(|()| 0)
    }

    /// Copies `bytes` to the buffer that `command` points at.
    fn send(&self, command: &Command, bytes: &[u8]) -> Result<(), Status> {
        let mut reader = Reader::default();
        let guard = reader.enter();
        Data::new(&self.client, &guard, command, bytes.len(), Access::WRITE)
            .and_then(|data| data.copy_from(bytes))
            .map_err(|failure| failure.status)
    }
}
