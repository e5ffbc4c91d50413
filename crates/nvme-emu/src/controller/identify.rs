//! The Identify data structures (section 5.15.2). Numbers are byte offsets from its figures.

use byway_nvme::spec::{Command, PAGE, Status};

use super::features::{NAMESPACE_NOTICES, WARNING_TEMPERATURE};
use super::{Controller, Page, events, pci, registers};
use crate::client::health::Health;

pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

const NAMESPACE: u8 = 0;
const CONTROLLER: u8 = 1;
const ACTIVE_NAMESPACES: u8 = 2;
const NAMESPACE_IDS: u8 = 3;

impl Controller<'_> {
    pub(super) fn identify(&self, command: &Command) -> Result<Page, Status> {
        let mut page = Page::new(PAGE);
        match command.cdw10 as u8 {
            NAMESPACE => {
                self.check_namespace(command.nsid)?;
                self.describe_namespace(&mut page);
            }
            CONTROLLER => self.describe_controller(&mut page),
            ACTIVE_NAMESPACES if command.nsid >= u32::MAX - 1 => {
                return Err(Status::INVALID_NAMESPACE);
            }
            ACTIVE_NAMESPACES => {
                let active = (command.nsid + 1..=self.namespace_count()).take(PAGE / 4);
                active.enumerate().for_each(|(at, nsid)| page.put(4 * at, &nsid));
            }
            NAMESPACE_IDS => {
                self.check_namespace(command.nsid)?;
                page.put(0, &[3u8, 16]); // A UUID, and its length
                page.put(4, &self.uuid(command.nsid).to_be_bytes());
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(page)
    }

    fn namespace_count(&self) -> u32 {
        self.client.namespaces.shape().map_or(self.device.shared.media.highest_id(), |_| 1)
    }

    pub(super) fn check_namespace(&self, nsid: u32) -> Result<(), Status> {
        let exists = (1..=self.namespace_count()).contains(&nsid);
        exists.then_some(()).ok_or(Status::INVALID_NAMESPACE)
    }

    /// A version 8 UUID for a namespace, or with zero for the subsystem.
    fn uuid(&self, nsid: u32) -> u128 {
        let id = self.client.namespaces.shape().map_or(self.client.pasid.0.into(), |disk| disk.id);
        (id ^ u128::from(nsid) << 96) & !(0xf << 76 | 3 << 62) | 8 << 76 | 2 << 62
    }

    fn describe_controller(&self, page: &mut Page) {
        let (namespaces, uuid) = (&self.client.namespaces, format!("{:032x}", self.uuid(0)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &uuid[digits]).join("-");
        page.put(0, &[pci::VENDOR; 2]);
        page.text(4, 20, &uuid[12..]);
        page.text(24, 40, namespaces.shape().map_or("Byway files", |_| "Byway disk"));
        page.text(64, 8, FIRMWARE);
        page.put(72, &4u8); // RAB: 16 commands
        page.put(77, &((namespaces.max_transfer() / PAGE).ilog2() as u8)); // MDTS
        page.put(80, &registers::VERSION);
        page.put(92, &NAMESPACE_NOTICES); // OAES
        page.put(111, &1u8); // CNTRLTYPE: I/O
        page.put(256, &(u16::from(self.offers_shadows()) << 8)); // OACS
        page.put(258, &[3, events::MAX_REQUESTS as u8 - 1]); // ACL, AERL
        page.put(260, &0b11u8); // FRMW: one slot, read only
        page.put(261, &0b111u8); // LPA: health by namespace, command effects, offsets
        page.put(262, &(Health::ENTRIES as u8 - 1)); // ELPE
        page.put(266, &[WARNING_TEMPERATURE, WARNING_TEMPERATURE + 30]); // WCTEMP, CCTEMP
        page.put(512, &[0x66u8, 0x44]); // SQES, CQES
        page.put(516, &self.namespace_count());
        // ONCS: the Select field, Write Zeroes, Dataset Management
        page.put(520, &(0b1_1000 | u16::from(namespaces.deallocates()) << 2));
        // VWC: a volatile cache, and whether one Flush may name every namespace
        page.put(525, &namespaces.shape().map_or(0b101u8, |_| 0b111));
        page.put(768, format!("nqn.2014-08.org.nvmexpress:uuid:{groups}").as_bytes());
    }

    fn describe_namespace(&self, page: &mut Page) {
        let namespaces = &self.client.namespaces;
        page.put(0, &[namespaces.shape().map_or(u64::MAX, |disk| disk.blocks()); 3]); // NSZE, NCAP, NUSE
        page.put(128, &(namespaces.block_shift() << 16)); // LBAF0
        let Some(disk) = namespaces.shape() else { return };
        // DLFEAT: deallocated blocks read as zeros, and Write Zeroes can deallocate
        page.put(33, &(u8::from(disk.deallocates) * 0b1001));
        page.put(99, &u8::from(disk.read_only)); // NSATTR
        if let boundary @ 1.. = (disk.boundary / disk.block_size) as u16 {
            page.put(24, &(1u8 << 4)); // NSFEAT: the sizes below are given
            page.put(46, &boundary); // NOIOB
            page.put(64, &[boundary - 1; 5]); // NPWG, NPWA, NPDG, NPDA, NOWS
        }
    }
}
