//! BAR0: the controller's registers, and enabling, resetting and shutting down (section 3.1).

use std::sync::atomic::Ordering::{Relaxed, Release};

use byway_nvme::registers::{
    ACQ, AQA, ASQ, CAP, CC, CC_ENABLE, CC_PAGE_SIZE, CC_SHUTDOWN, CSTS, CSTS_FATAL, CSTS_READY,
    CSTS_SHUT_DOWN, DOORBELLS, VS,
};
use byway_nvme::vendor::MAX_QUEUE_ENTRIES;

use super::Controller;

/// NVMe 1.4.0.
pub const VERSION: u32 = 0x0001_0400;
/// CAP.TO: how long enabling or disabling may take, in half seconds.
const TIMEOUT: u64 = 60;

/// The registers that the host writes.
#[derive(Debug, Default)]
pub struct Registers {
    cc: u32,
    pub aqa: u32,
    pub asq: u64,
    pub acq: u64,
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
            | bit(self.registers.cc & CC_SHUTDOWN != 0, CSTS_SHUT_DOWN)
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
            (DOORBELLS.., _) => {
                if let Some(doorbell) = self.doorbells.get((offset - DOORBELLS) as usize, 4) {
                    doorbell.store(0, value, Release);
                }
            }
            _ => {}
        }
    }

    fn write_cc(&mut self, value: u32) {
        let before = std::mem::replace(&mut self.registers.cc, value);
        if value & CC_ENABLE == 0 {
            self.reset();
        } else if value & CC_SHUTDOWN != 0 {
            self.delete_io_queues();
        } else if before & CC_ENABLE == 0 {
            self.admin = self.admin_queue().ok().filter(|_| value & CC_PAGE_SIZE == 0);
            if self.admin.is_none() {
                self.client.fail(&"enabled with a bad admin queue or page size");
            }
        }
    }

    /// Deletes every queue, once the commands that it started have ended.
    pub(super) fn reset(&mut self) {
        self.delete_io_queues();
        self.admin = None;
        self.client.fatal.store(false, Relaxed);
    }
}
