//! The vfio-user commands: DMA memory, regions and reset.

use std::os::fd::AsFd;
use std::sync::Arc;

use byway_iommu_model::{Access, DmaRegion, Reader};
use byway_nvme::disk::RESUME;
use byway_nvme::memory::pages_around;
use byway_nvme::registers::DOORBELLS;
use byway_nvme::spec::PAGE;
use byway_nvme::vfio_user::{self as wire, Message};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::{Controller, msix, pci};

/// A reply's payload, and whether BAR0's descriptor goes with it.
type Reply = (Vec<u8>, bool);

fn parse<T: FromBytes>(message: &Message) -> Result<(T, &[u8]), Errno> {
    message.parse().map_err(|_| Errno::INVAL)
}

/// Whether a message can change what a controller saves. Doorbells are kept in BAR0 itself.
pub fn changes_state(message: &Message) -> bool {
    match message.header.command {
        wire::VERSION | wire::DEVICE_RESET => true,
        wire::REGION_WRITE => parse::<wire::RegionAccess>(message).is_ok_and(|(access, _)| {
            access.region != wire::REGION_BAR0 || access.offset < DOORBELLS
        }),
        _ => false,
    }
}

impl Controller<'_> {
    pub(super) fn handle(&mut self, message: &mut Message) -> Result<Reply, Errno> {
        let payload = match message.header.command {
            _ if message.header.flags & wire::FLAG_TYPE != 0 => Err(Errno::INVAL),
            wire::VERSION => parse(message).and_then(|(theirs, json)| self.version(theirs, json)),
            wire::DMA_MAP => self.map(message),
            wire::DMA_UNMAP => self.unmap(parse(message)?.0),
            wire::DEVICE_GET_INFO => {
                let (argsz, flags) = (
                    size_of::<wire::DeviceInfo>() as u32,
                    wire::DEVICE_RESETTABLE | wire::DEVICE_PCI,
                );
                Ok(wire::DeviceInfo {
                    argsz,
                    flags,
                    regions: wire::REGION_COUNT,
                    irqs: wire::IRQ_COUNT,
                }
                .as_bytes()
                .to_vec())
            }
            wire::DEVICE_GET_REGION_INFO => return self.region_info(parse(message)?.0),
            wire::DEVICE_GET_IRQ_INFO => self.irq_info(parse(message)?.0),
            wire::DEVICE_SET_IRQS => {
                self.set_irqs(parse(message)?.0, std::mem::take(&mut message.fds))
            }
            wire::REGION_READ => self.read_region(parse(message)?.0),
            wire::REGION_WRITE => {
                parse(message).and_then(|(access, data)| self.write_region(access, data))
            }
            wire::DEVICE_RESET => {
                self.reset_function();
                Ok(Vec::new())
            }
            RESUME => self.resume(std::mem::take(&mut message.fds)).map(|()| Vec::new()),
            _ => Err(Errno::NOTSUP),
        };
        Ok((payload?, false))
    }

    fn version(&mut self, theirs: wire::Version, json: &[u8]) -> Result<Vec<u8>, Errno> {
        if theirs.major != 0 {
            return Err(Errno::NOTSUP);
        }
        // Virtual machine monitors send JSON capabilities, and can all write doorbells by message.
        // SPDK sends none, and must map them.
        if let (Some(disk), None) = (self.client.namespaces.shape(), &self.admin) {
            // A monitor would map the whole area into its guest, so it must hold no register.
            let may_map = disk.map_doorbells && self.doorbell_area().offset == DOORBELLS;
            self.trapped = !may_map && json.contains(&b'{');
        }
        let (fds, bytes) = (byway_os::socket::MAX_FDS, wire::MAX_PAYLOAD / 2);
        let capabilities =
            format!(r#"{{"capabilities":{{"max_msg_fds":{fds},"max_data_xfer_size":{bytes}}}}}"#);
        let ours = wire::Version { major: 0, minor: theirs.minor.min(1) };
        Ok([ours.as_bytes(), capabilities.as_bytes(), &[0]].concat())
    }

    fn map(&mut self, message: &Message) -> Result<Vec<u8>, Errno> {
        let (map, _): (wire::DmaMap, _) = parse(message)?;
        let end = map.iova.checked_add(map.size);
        let end = end.filter(|_| (map.iova | map.size | map.offset).is_multiple_of(PAGE as u64));
        let iovas = map.iova..end.ok_or(Errno::INVAL)?;
        let Some(fd) = message.fds.first() else {
            // A virtual machine's ROMs come like this. Only a command that points there fails.
            return self.client.namespaces.shape().map(|_| Vec::new()).ok_or(Errno::NOTSUP);
        };
        let memory =
            self.device.map_memory(&self.client.budgets, fd.as_fd(), map.offset, map.size)?;
        let access = Access::NONE
            .with(Access::READ, map.flags & wire::DMA_READ != 0)
            .with(Access::WRITE, map.flags & wire::DMA_WRITE != 0);
        self.client
            .dma
            .map(DmaRegion { iovas, access, memory: Arc::new(memory) })
            .map_err(|_| Errno::EXIST)?;
        Ok(Vec::new())
    }

    /// As with VFIO, the range may hold any number of regions, but not part of one.
    fn unmap(&mut self, unmap: wire::DmaUnmap) -> Result<Vec<u8>, Errno> {
        let iovas = unmap.iovas().ok_or(Errno::INVAL)?;
        let splits = |iova: u64| {
            let mut reader = Reader::default();
            let guard = reader.enter();
            let region = self.client.dma.translate(&guard, iova, Access::NONE);
            region.is_ok_and(|region| region.iovas.start < iova)
        };
        if splits(iovas.start) || splits(iovas.end) {
            return Err(Errno::INVAL);
        }
        self.client.dma.unmap(iovas);
        Ok(unmap.as_bytes().to_vec())
    }

    fn region_info(&self, query: wire::RegionInfo) -> Result<Reply, Errno> {
        let (bare, access) =
            (size_of::<wire::RegionInfo>() as u32, wire::REGION_READABLE | wire::REGION_WRITABLE);
        let info = wire::RegionInfo { argsz: bare, index: query.index, ..Default::default() };
        let info = match query.index {
            wire::REGION_BAR0 if self.trapped => {
                wire::RegionInfo { flags: access, size: self.geometry.bar_bytes(), ..info }
            }
            msix::BAR => wire::RegionInfo { flags: access, size: msix::BAR_BYTES, ..info },
            wire::REGION_BAR0 => {
                let argsz = bare + size_of::<wire::SparseArea>() as u32;
                let flags = access | wire::REGION_MAPPABLE;
                let info =
                    wire::RegionInfo { argsz, flags, size: self.geometry.bar_bytes(), ..info };
                // A client that left no room learns the size, and asks again. QEMU refuses a reply
                // that speaks of capabilities and has none.
                if query.argsz < argsz {
                    return Ok((info.as_bytes().to_vec(), true));
                }
                let flags = flags | wire::REGION_HAS_CAPS;
                let info = wire::RegionInfo { cap_offset: bare, flags, ..info };
                return Ok(([info.as_bytes(), self.doorbell_area().as_bytes()].concat(), true));
            }
            wire::REGION_CONFIG => {
                wire::RegionInfo { flags: access, size: pci::CONFIG_BYTES as u64, ..info }
            }
            index if index < wire::REGION_COUNT => info,
            _ => return Err(Errno::INVAL),
        };
        Ok((info.as_bytes().to_vec(), false))
    }

    fn doorbell_area(&self) -> wire::SparseArea {
        doorbell_area(self.geometry.doorbell_bytes(), rustix::param::page_size())
    }

    fn read_region(&self, access: wire::RegionAccess) -> Result<Vec<u8>, Errno> {
        let data = match access.region {
            wire::REGION_CONFIG => self.config.read(access.offset, access.count as usize)?.to_vec(),
            wire::REGION_BAR0 => dwords(access, self.geometry.bar_bytes())?
                .flat_map(|offset| self.read_register(offset).to_le_bytes())
                .collect(),
            msix::BAR => dwords(access, msix::BAR_BYTES)?
                .flat_map(|offset| self.msix.read(offset).to_le_bytes())
                .collect(),
            _ => return Err(Errno::INVAL),
        };
        Ok([access.as_bytes(), &data].concat())
    }

    fn write_region(&mut self, access: wire::RegionAccess, data: &[u8]) -> Result<Vec<u8>, Errno> {
        let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
        let values = data.as_chunks().0.iter().map(|value| u32::from_le_bytes(*value));
        match access.region {
            wire::REGION_CONFIG => {
                if self.config.write(access.offset, data)? {
                    self.reset_function();
                }
            }
            wire::REGION_BAR0 => dwords(access, self.geometry.bar_bytes())?
                .zip(values)
                .for_each(|(offset, value)| self.write_register(offset, value)),
            msix::BAR => dwords(access, msix::BAR_BYTES)?
                .zip(values)
                .for_each(|(offset, value)| self.msix.write(offset, value)),
            _ => return Err(Errno::INVAL),
        }
        Ok(access.as_bytes().to_vec())
    }
}

/// The part of BAR0 that a client may map. `mmap` needs it to start a page of the host's, so with pages
/// over 4 KiB it starts at zero. The registers are still reached by message only.
fn doorbell_area(doorbell_bytes: usize, page_size: usize) -> wire::SparseArea {
    let offset = pages_around(DOORBELLS, doorbell_bytes, page_size).start;
    let size = DOORBELLS + doorbell_bytes as u64 - offset;
    wire::SparseArea { id: 1, version: 1, areas: 1, offset, size, ..Default::default() }
}

/// The offsets of the one or two aligned dwords that an access to a BAR of `size` bytes covers.
fn dwords(access: wire::RegionAccess, size: u64) -> Result<impl Iterator<Item = u64>, Errno> {
    let (offset, len) = (access.offset, u64::from(access.count));
    let valid = matches!(len, 4 | 8) && offset.is_multiple_of(4) && offset <= size - len;
    valid.then(|| (offset..offset + len).step_by(4)).ok_or(Errno::INVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_doorbell_area_can_be_mapped_with_any_page_size() {
        for (page_size, offset) in [(4 << 10, DOORBELLS), (16 << 10, 0), (64 << 10, 0)] {
            for bytes in [PAGE, 63 * PAGE] {
                let area = doorbell_area(bytes, page_size);
                assert_eq!((area.offset, offset + area.size), (offset, DOORBELLS + bytes as u64));
            }
        }
    }
}
