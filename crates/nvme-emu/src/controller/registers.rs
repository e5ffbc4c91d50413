//! BAR0: the controller's registers, and enabling, resetting and shutting down (section 3.1).

use std::sync::atomic::Ordering::Relaxed;

use byway_iommu_model::{Access, DeviceId, Reader};
use byway_nvme::registers::{
    ACQ, AQA, ASQ, CAP, CC, CC_ENABLE, CC_PAGE_SIZE, CC_SHUTDOWN, CSTS, CSTS_FATAL, CSTS_READY,
    CSTS_SHUT_DOWN, DOORBELLS, VS,
};
use byway_nvme::vendor::MAX_QUEUE_ENTRIES;
use serde::{Deserialize, Serialize};

use super::{Controller, Features};
use crate::client::Namespaces;
use crate::failure::Failure;
use crate::file::FileOp;

/// NVMe 1.4.0.
pub const VERSION: u32 = 0x0001_0400;
/// CAP.TO: how long enabling or disabling may take, in half seconds.
const TIMEOUT: u64 = 60;
/// CC.CSS, CC.MPS and CC.AMS, each of which must be zero.
const CC_UNSUPPORTED: u32 = 7 << 4 | CC_PAGE_SIZE | 7 << 11;

/// The registers that the host writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registers {
    cc: u32,
    pub aqa: u32,
    pub asq: u64,
    pub acq: u64,
    shut_down: bool,
    /// Whether the host has rung a queue that does not exist, and has not been told yet.
    pub stray_doorbell: bool,
}

impl Controller<'_> {
    fn cap(&self) -> u64 {
        let (contiguous_queues, nvm_command_set) = (1 << 16, 1 << 37);
        u64::from(MAX_QUEUE_ENTRIES - 1)
            | contiguous_queues
            | TIMEOUT << 24
            | u64::from(self.geometry.stride.0) << 32
            | nvm_command_set
    }

    fn csts(&self) -> u32 {
        let bit = |set: bool, bit: u32| if set { bit } else { 0 };
        bit(self.admin.is_some(), CSTS_READY)
            | bit(self.client.fatal.load(Relaxed), CSTS_FATAL)
            | bit(self.registers.shut_down, CSTS_SHUT_DOWN)
    }

    pub(super) fn read_register(&self, offset: u64) -> u32 {
        let half = |value: u64| (value >> (8 * (offset % 8))) as u32;
        match (offset, offset & !7) {
            (_, CAP) => half(self.cap()),
            (_, ASQ) => half(self.registers.asq),
            (_, ACQ) => half(self.registers.acq),
            (VS, _) => VERSION,
            (CC, _) => self.registers.cc,
            (CSTS, _) => self.csts(),
            (AQA, _) => self.registers.aqa,
            _ => 0,
        }
    }

    pub(super) fn write_register(&mut self, offset: u64, value: u32) {
        let shift = 8 * (offset % 8);
        let set_half = |register: &mut u64| {
            *register = *register & !(0xffff_ffff << shift) | u64::from(value) << shift
        };
        match (offset, offset & !7) {
            (_, ASQ) => set_half(&mut self.registers.asq),
            (_, ACQ) => set_half(&mut self.registers.acq),
            (CC, _) => self.write_cc(value),
            (AQA, _) => self.registers.aqa = value & 0x0fff_0fff,
            (DOORBELLS.., _) => self.ring_by_message((offset - DOORBELLS) as usize, value),
            _ => {}
        }
    }

    fn write_cc(&mut self, value: u32) {
        let before = std::mem::replace(&mut self.registers.cc, value);
        if value & CC_ENABLE == 0 {
            self.reset();
        } else if before & CC_ENABLE == 0 {
            self.registers.shut_down = false;
            self.admin = self.admin_queue().ok().filter(|_| value & CC_UNSUPPORTED == 0);
            if self.admin.is_none() {
                self.client.fail(&"enabled with a bad admin queue or configuration");
            }
        }
        if value & CC_SHUTDOWN != 0 && !self.registers.shut_down {
            self.delete_io_queues();
            match self.flush_disk() {
                Ok(()) => self.registers.shut_down = true,
                Err(failure) => self.client.fail(&failure.errno),
            }
        }
    }

    /// Makes a disk's completed writes durable. Files are synced one by one, by their clients.
    pub(super) fn flush_disk(&mut self) -> Result<(), Failure> {
        if let Some(router) = self.client.router() {
            let flushed = router.flush(self.device);
            self.is_cut_off |= self.kept.is_some() && flushed == Err(Failure::DISK_CLOSED);
            return flushed;
        }
        let Namespaces::Disk { handle, .. } = self.client.namespaces else { return Ok(()) };
        let window = {
            let (mut reader, iommu) = (Reader::default(), &self.device.shared.iommu);
            let (guard, device) = (reader.enter(), DeviceId(handle.nsid));
            iommu.window(&guard, self.client.pasid, handle.window.0, device, Access::NONE)?.pin()
        };
        window.file.kernel.execute(FileOp::Sync { all: true })?;
        Ok(window.file.check_durable()?)
    }

    /// A controller reset (section 7.3.2). It deletes every queue, once the commands that it
    /// started have ended, and keeps only the admin queue's registers.
    pub(super) fn reset(&mut self) {
        self.delete_io_queues();
        (self.admin, self.shadow, self.features) = (None, None, Features::default());
        (self.registers.shut_down, self.registers.stray_doorbell) = (false, false);
        self.client.health.lock().bad_doorbell = false;
        self.client.write_through.store(false, Relaxed);
        self.client.fatal.store(false, Relaxed);
    }

    /// A function level reset. As with VFIO, the configuration space, the DMA memory and the
    /// eventfds stay.
    pub(super) fn reset_function(&mut self) {
        self.reset();
        (self.registers, self.msix) = Default::default();
    }
}
