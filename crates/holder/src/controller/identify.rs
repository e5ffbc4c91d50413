//! Reads a drive's limits out of its Identify structures (figures 245 and 247).

use std::io;

use byway_media::pci::protocol::Limits;
use byway_media::pci::queue::MAX_TRANSFER;
use byway_nvme::memory::View;
use byway_nvme::registers as reg;
use byway_nvme::spec::{Command, PAGE, admin};

use super::{Controller, admin_layout};
use crate::Function;

/// Values of CNS.
const NAMESPACE: u32 = 0;
const CONTROLLER: u32 = 1;
const ACTIVE_NAMESPACES: u32 = 2;
/// NVMe 1.0's CNS has one bit, and some controllers that report 1.1 ignore the second.
const FIRST_VERSION_WITH_LIST: u32 = 0x0001_0200;
/// How many namespace identifiers are tried on a controller that cannot list them.
const MAX_PROBES: u32 = 1024;

impl<F: Function> Controller<F> {
    pub(super) fn identify(&mut self) -> io::Result<Limits> {
        let controller = self.identify_page(CONTROLLER, 0)?;
        let (mdts, nn, oncs): (u8, u32, u16) =
            (controller.read(77), controller.read(516), controller.read(520));
        let namespace = self
            .first_active_namespace(nn)?
            .ok_or_else(|| io::Error::other("the drive has no namespace; see `nvme create-ns`"))?;
        let page = self.identify_page(NAMESPACE, namespace)?;
        let flbas = usize::from(page.read::<u8>(26));
        let format = 128 + 4 * (flbas & 0xf | flbas >> 1 & 0x30);
        let (metadata, sector_shift) = (page.read::<u16>(format), page.read::<u8>(format + 2));
        if metadata != 0 || !(9..=12).contains(&sector_shift) {
            return Err(io::Error::other(
                "the drive needs sectors of 512 to 4,096 bytes with no metadata; see `nvme format`",
            ));
        }
        let allowed = if mdts == 0 { MAX_TRANSFER } else { PAGE << mdts.min(16) };
        Ok(Limits {
            namespace,
            sectors: page.read(0),
            sector_shift: sector_shift.into(),
            max_transfer_bytes: allowed.min(MAX_TRANSFER) as u32,
            can_discard: oncs & 4 != 0,
            ..self.limits
        })
    }

    /// `last` is NN, the highest identifier that is valid.
    fn first_active_namespace(&mut self, last: u32) -> io::Result<Option<u32>> {
        if self.function.read(reg::VS) >= FIRST_VERSION_WITH_LIST
            && !self.quirks.lacks_namespace_list
        {
            let first = self.identify_page(ACTIVE_NAMESPACES, 0)?.read::<u32>(0);
            return Ok((first != 0).then_some(first));
        }
        for nsid in 1..=last.min(MAX_PROBES) {
            // An inactive namespace is refused, or has an NCAP of zero.
            let command = self.identify_command(NAMESPACE, nsid);
            if self.try_admin(command)?.is_ok() && self.identify_data().read::<u64>(8) != 0 {
                return Ok(Some(nsid));
            }
        }
        Ok(None)
    }

    fn identify_page(&mut self, cns: u32, nsid: u32) -> io::Result<View<'_>> {
        self.admin(self.identify_command(cns, nsid))?;
        Ok(self.identify_data())
    }

    fn identify_command(&self, cns: u32, nsid: u32) -> Command {
        let dptr = [self.iova + admin_layout().bytes() as u64, 0];
        Command { cdw10: cns, dptr, ..Command::new(admin::IDENTIFY, nsid) }
    }

    fn identify_data(&self) -> View<'_> {
        self.memory.view().slice(admin_layout().bytes(), PAGE)
    }
}
