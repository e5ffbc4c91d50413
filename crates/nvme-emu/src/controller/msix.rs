//! MSI-X: the eventfds of the vectors, and the BAR that holds their table.
//!
//! As with VFIO, masking is the client's job. It hands over one eventfd for each vector, and keeps
//! what arrives on a masked one pending by itself. So the table here is only storage.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use byway_nvme::vfio_user as wire;
use byway_os::descriptor::proc_path;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::Controller;

pub const BAR: u32 = 4;
pub const BAR_BYTES: u64 = 2 * PENDING_BITS;
/// Where the pending bit array starts: past a table of as many vectors as MSI-X allows.
pub const PENDING_BITS: u64 = 2048 * ENTRY;
const ENTRY: u64 = 16;
/// The interrupt for errors of the PCI link, which never come. QEMU warns of a device without it.
const ERROR_INDEX: u32 = 3;
/// An entry's last dword, whose lowest bit masks it.
const VECTOR_CONTROL: u64 = 12;

/// The dwords of the table that have been written.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Table(HashMap<u64, u32>);

impl Table {
    pub fn read(&self, offset: u64) -> u32 {
        let masked = offset < PENDING_BITS && offset % ENTRY == VECTOR_CONTROL;
        self.0.get(&offset).copied().unwrap_or(masked.into())
    }

    pub fn write(&mut self, offset: u64, value: u32) {
        if offset < PENDING_BITS {
            self.0.insert(offset, value);
        }
    }
}

impl Controller<'_> {
    pub(super) fn irq_info(&self, query: wire::IrqInfo) -> Result<Vec<u8>, Errno> {
        let (flags, count) = match query.index {
            wire::IRQ_MSIX => (wire::IRQ_INFO_EVENTFD, self.geometry.vectors()),
            ERROR_INDEX => (wire::IRQ_INFO_EVENTFD, 1),
            index if index < wire::IRQ_COUNT => (0, 0),
            _ => return Err(Errno::INVAL),
        };
        Ok(wire::IrqInfo { argsz: size_of::<wire::IrqInfo>() as u32, flags, count, ..query }
            .as_bytes()
            .to_vec())
    }

    /// Sets the eventfds of a range of vectors; with no descriptors, clears them.
    pub(super) fn set_irqs(
        &mut self,
        set: wire::SetIrqs,
        fds: Vec<OwnedFd>,
    ) -> Result<Vec<u8>, Errno> {
        if set.clears_all() || set.index == ERROR_INDEX {
            if set.index == wire::IRQ_MSIX {
                self.client.vectors.write().clear();
            }
            return Ok(Vec::new());
        }
        let is_eventfd = |fd: &OwnedFd| {
            std::fs::read_link(proc_path(fd.as_fd()))
                .is_ok_and(|kind| kind.as_os_str() == "anon_inode:[eventfd]")
        };
        if set.index != wire::IRQ_MSIX
            || set.flags != wire::IRQ_DATA_EVENTFD | wire::IRQ_ACTION_TRIGGER
            || set.start.checked_add(set.count).is_none_or(|end| end > self.geometry.vectors())
            || !(fds.is_empty() || fds.len() == set.count as usize)
            || !fds.iter().all(is_eventfd)
        {
            return Err(Errno::INVAL);
        }
        let (mut vectors, mut fds) = (self.client.vectors.write(), fds.into_iter());
        for vector in set.start as u16..(set.start + set.count) as u16 {
            vectors.remove(&vector);
            if let Some(fd) = fds.next() {
                vectors.insert(
                    vector,
                    (fd, self.client.budgets.interrupts.claim(1).ok_or(Errno::DQUOT)?),
                );
            }
        }
        Ok(Vec::new())
    }
}
