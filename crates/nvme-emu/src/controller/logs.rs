//! Get Log Page (section 5.14). Numbers are byte offsets from its figures.

use byway_nvme::spec::{Command, PAGE, SECTOR_SHIFT, Status, admin, log, nvm};

use super::events::Events;
use super::features::{TEMPERATURE, TEMPERATURE_WARNING};
use super::{Controller, Page, identify};
use crate::client::health::Health;

const RETAIN_EVENT: u32 = 1 << 15;

impl Controller<'_> {
    pub(super) fn get_log_page(
        &mut self,
        command: &Command,
        events: &mut Events,
    ) -> Result<(), Status> {
        let id = command.cdw10 as u8;
        let Page(mut bytes) = match id {
            log::ERRORS => self.error_log(),
            log::HEALTH => self.health_log(command.nsid)?,
            log::FIRMWARE => firmware_log(),
            log::CHANGED_NAMESPACES => self.changed_namespaces(),
            log::EFFECTS => self.effects_log(),
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        let dwords_z = (command.cdw11 << 16 | command.cdw10 >> 16) as usize;
        let (offset, len) = (command.cdw12 as usize, 4 * (dwords_z + 1));
        if offset % 4 != 0
            || offset > bytes.len()
            || command.cdw13 != 0
            || len > self.client.namespaces.max_transfer()
        {
            return Err(Status::INVALID_FIELD);
        }
        bytes.resize(offset + len, 0);
        self.send(command, &bytes[offset..])?;
        if command.cdw10 & RETAIN_EVENT == 0 {
            events.clear(id);
            self.features.is_resize_logged &= id != log::CHANGED_NAMESPACES;
        }
        Ok(())
    }

    fn error_log(&self) -> Page {
        let mut page = Page::new(64 * Health::ENTRIES);
        let errors = self.client.health.lock().errors.clone();
        for (at, error) in (0..).step_by(64).zip(errors) {
            page.put(at, &error.number);
            // All ones: the error is not traced to a field of the command.
            page.put(at + 8, &[error.sq, error.cid, error.status.0 << 1, u16::MAX]);
        }
        page
    }

    fn health_log(&self, nsid: u32) -> Result<Page, Status> {
        if nsid != 0 && nsid != u32::MAX {
            self.check_namespace(nsid)?;
        }
        let mut page = Page::new(512);
        page.put(0, &(u8::from(self.features.is_past_threshold()) * TEMPERATURE_WARNING));
        page.put(1, &TEMPERATURE);
        page.put(3, &[100u8, 10]); // Available Spare, and its threshold
        let [read, written, reads, writes] = self.queues.usage();
        let sectors = self.client.namespaces.block_shift() - SECTOR_SHIFT;
        let units = [read, written].map(|blocks| (u128::from(blocks) << sectors).div_ceil(1000));
        page.put(32, &units);
        page.put(64, &[reads, writes].map(u128::from));
        page.put(112, &[1, self.started.elapsed().as_secs() / 3600].map(u128::from));
        let health = self.client.health.lock();
        page.put(160, &[health.media_errors, health.error_count()].map(u128::from));
        Ok(page)
    }

    fn changed_namespaces(&self) -> Page {
        let mut page = Page::new(PAGE);
        page.put(0, &u32::from(self.features.is_resize_logged));
        page
    }

    fn effects_log(&self) -> Page {
        use admin::*;
        let (supported, changes_blocks) = (1u32, 2);
        let mut page = Page::new(PAGE);
        let queues = [DELETE_SQ, CREATE_SQ, DELETE_CQ, CREATE_CQ];
        let others =
            [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT, KEEP_ALIVE];
        let shadows = self.offers_shadows().then_some(DOORBELL_BUFFER);
        for opcode in queues.into_iter().chain(others).chain(shadows) {
            page.put(4 * usize::from(opcode), &supported);
        }
        let datasets = self.client.namespaces.deallocates().then_some(nvm::DATASET_MANAGEMENT);
        for opcode in [nvm::FLUSH, nvm::READ, nvm::WRITE, nvm::WRITE_ZEROES].iter().chain(&datasets)
        {
            let changes =
                if matches!(*opcode, nvm::FLUSH | nvm::READ) { 0 } else { changes_blocks };
            page.put(1024 + 4 * usize::from(*opcode), &(supported | changes));
        }
        page
    }
}

fn firmware_log() -> Page {
    let mut page = Page::new(512);
    page.put(0, &1u8); // Slot 1 is active.
    page.text(8, 8, identify::FIRMWARE);
    page
}
