//! The Identify data structures (section 5.15.2). Numbers are byte offsets from its figures.

use byway_nvme::spec::{Command, PAGE, SECTOR_SHIFT, Status};
use byway_nvme::vendor::MAX_TRANSFER;
use zerocopy::{Immutable, IntoBytes};

use super::{Controller, pci, registers};
use crate::Namespaces;

struct Page(Vec<u8>);

impl Page {
    fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, offset: usize, value: &T) {
        self.0[offset..offset + size_of_val(value)].copy_from_slice(value.as_bytes());
    }

    /// ASCII fields are padded with spaces.
    fn text(&mut self, offset: usize, len: usize, text: &str) {
        self.put(offset, format!("{text:len$.len$}").as_bytes());
    }
}

impl Controller<'_> {
    pub(super) fn identify(&self, command: &Command) -> Result<Vec<u8>, Status> {
        let (namespaces, blocks) = match self.client.namespaces {
            Namespaces::Files => (self.device.shared.media.len() as u32, u64::MAX),
            Namespaces::Disk { blocks, .. } => (1, blocks),
        };
        let mut page = Page(vec![0; PAGE]);
        match command.cdw10 as u8 {
            0 | 3 if !(1..=namespaces).contains(&command.nsid) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            0 => {
                page.put(0, &[blocks; 3]); // NSZE, NCAP, NUSE
                page.put(128, &(SECTOR_SHIFT << 16)); // LBAF0
            }
            1 => {
                page.put(0, &[pci::VENDOR; 2]);
                page.text(4, 20, &format!("BYWAY{}", self.client.pasid.0));
                page.text(24, 40, "Byway emulated controller");
                page.text(64, 8, env!("CARGO_PKG_VERSION"));
                page.put(77, &((MAX_TRANSFER / PAGE).ilog2() as u8)); // MDTS
                page.put(80, &registers::VERSION);
                page.put(111, &1u8); // CNTRLTYPE: I/O
                page.put(512, &[0x66u8, 0x44]); // SQES, CQES
                page.put(516, &namespaces);
                page.put(520, &(1u16 << 3)); // ONCS: Write Zeroes
                page.put(525, &1u8); // VWC: a volatile cache
            }
            2 => {
                let active = (1..=namespaces).filter(|nsid| *nsid > command.nsid).take(PAGE / 4);
                active.enumerate().for_each(|(at, nsid)| page.put(4 * at, &nsid));
            }
            3 => {}
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(page.0)
    }
}
