//! One client's controller: a vfio-user server, on that client's own thread.

mod admin;
mod functions;
mod identify;
mod pci;
mod queues;
mod registers;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use byway_iommu_model::{Access, DmaRegion};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{DOORBELLS, Stride};
use byway_nvme::spec::PAGE;
use byway_nvme::vfio_user::{self as wire, Header, Message};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use self::admin::AdminQueue;
use self::pci::ConfigSpace;
use self::queues::Queues;
use self::registers::Registers;
use crate::dma::ClientMemory;
use crate::{Client, Device, Namespaces};

/// The shape of a controller's BAR0.
#[derive(Clone, Copy, Debug)]
struct Geometry {
    stride: Stride,
    /// The number of I/O queue pairs.
    queues: u16,
}

impl Geometry {
    fn of(namespaces: &Namespaces) -> Self {
        match namespaces {
            Namespaces::Files => Self { stride: Stride::CACHE_LINE, queues: 2015 },
            Namespaces::Disk { .. } => Self { stride: Stride::PACKED, queues: 127 },
        }
    }

    fn doorbell_bytes(self) -> usize {
        self.stride.sq_tail(self.queues + 1).next_multiple_of(PAGE)
    }

    fn bar_bytes(self) -> u64 {
        (DOORBELLS + self.doorbell_bytes() as u64).next_power_of_two()
    }
}

/// An NVMe controller. Dropping it waits for its commands in flight, and unmaps its memory.
#[derive(Debug)]
pub struct Controller<'d> {
    device: &'d Device,
    client: Arc<Client>,
    geometry: Geometry,
    config: ConfigSpace,
    registers: Registers,
    /// BAR0 as a file, of which the client maps the doorbells.
    bar: OwnedFd,
    doorbells: Span,
    admin: Option<AdminQueue>,
    queues: Queues,
}

/// A reply's payload, and whether BAR0's descriptor goes with it.
type Reply = (Vec<u8>, bool);

fn parse<T: FromBytes>(message: &Message) -> Result<(T, &[u8]), Errno> {
    message.parse().map_err(|_| Errno::INVAL)
}

impl<'d> Controller<'d> {
    /// A disabled controller for `client`.
    pub fn new(device: &'d Device, client: Arc<Client>) -> io::Result<Self> {
        let geometry = Geometry::of(&client.namespaces);
        let (memory, bar) = SharedMemory::create("byway-bar0", geometry.bar_bytes() as usize)?;
        let doorbells = Span::from(memory).slice(DOORBELLS as usize, geometry.doorbell_bytes());
        let (config, registers) = (ConfigSpace::new(geometry.bar_bytes()), Registers::default());
        Ok(Self {
            device,
            client,
            geometry,
            config,
            registers,
            bar,
            doorbells,
            admin: None,
            queues: Queues::default(),
        })
    }

    /// Serves a vfio-user connection until it closes. A message that cannot be carried out gets an
    /// error in reply; only one that cannot be framed ends the connection.
    pub fn serve(&mut self, socket: &UnixStream) -> io::Result<()> {
        loop {
            let mut message = match Message::receive(socket) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                message => message?,
            };
            let result = self.handle(&mut message);
            // Byway's own driver rings the admin doorbell, and then sends any message.
            self.run_admin();
            if message.header.flags & wire::FLAG_NO_REPLY != 0 {
                continue;
            }
            let header = Header { flags: wire::FLAG_REPLY, errno: 0, ..message.header };
            match result {
                Ok((payload, with_bar)) => wire::send(
                    socket,
                    header,
                    &payload,
                    with_bar.then(|| self.bar.as_fd()).as_slice(),
                ),
                Err(errno) => {
                    let (flags, errno) =
                        (wire::FLAG_REPLY | wire::FLAG_ERROR, errno.raw_os_error() as u32);
                    wire::send(socket, Header { flags, errno, ..header }, &[], &[])
                }
            }?;
        }
    }

    fn handle(&mut self, message: &mut Message) -> Result<Reply, Errno> {
        let payload = match message.header.command {
            _ if message.header.flags & wire::FLAG_TYPE != 0 => Err(Errno::INVAL),
            wire::VERSION => version(parse(message)?.0),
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
                self.reset();
                self.registers = Registers::default();
                Ok(Vec::new())
            }
            _ => Err(Errno::NOTSUP),
        };
        Ok((payload?, false))
    }

    fn map(&mut self, message: &Message) -> Result<Vec<u8>, Errno> {
        let (map, _): (wire::DmaMap, _) = parse(message)?;
        let end = map
            .iova
            .checked_add(map.size)
            .filter(|_| (map.iova | map.size).is_multiple_of(PAGE as u64));
        let (iovas, fd) =
            (map.iova..end.ok_or(Errno::INVAL)?, message.fds.first().ok_or(Errno::NOTSUP)?);
        let memory =
            ClientMemory::map(self.device, &self.client.budgets, fd.as_fd(), map.offset, map.size)?;
        let access = Access::NONE
            .with(Access::READ, map.flags & wire::DMA_READ != 0)
            .with(Access::WRITE, map.flags & wire::DMA_WRITE != 0);
        self.client
            .dma
            .map(DmaRegion { iovas, access, memory: Arc::new(memory) })
            .map_err(|_| Errno::EXIST)?;
        Ok(Vec::new())
    }

    fn unmap(&mut self, unmap: wire::DmaUnmap) -> Result<Vec<u8>, Errno> {
        match unmap.flags {
            wire::DMA_UNMAP_ALL => drop(self.client.dma.unmap(0..u64::MAX)),
            0 if self.client.dma.unmap(unmap.iova..unmap.iova.saturating_add(unmap.size)) > 0 => {}
            0 => return Err(Errno::NOENT),
            _ => return Err(Errno::INVAL),
        }
        Ok(unmap.as_bytes().to_vec())
    }

    fn region_info(&self, query: wire::RegionInfo) -> Result<Reply, Errno> {
        let (bare, access) =
            (size_of::<wire::RegionInfo>() as u32, wire::REGION_READABLE | wire::REGION_WRITABLE);
        let info = wire::RegionInfo { argsz: bare, index: query.index, ..Default::default() };
        let info = match query.index {
            wire::REGION_BAR0 => {
                let argsz = bare + size_of::<wire::SparseArea>() as u32;
                let flags = access | wire::REGION_MAPPABLE | wire::REGION_HAS_CAPS;
                let info =
                    wire::RegionInfo { argsz, flags, size: self.geometry.bar_bytes(), ..info };
                // A client that left no room learns the size, and asks again.
                if query.argsz < argsz {
                    return Ok((info.as_bytes().to_vec(), true));
                }
                let (info, size) = (
                    wire::RegionInfo { cap_offset: bare, ..info },
                    self.geometry.doorbell_bytes() as u64,
                );
                let area = wire::SparseArea {
                    id: 1,
                    version: 1,
                    areas: 1,
                    offset: DOORBELLS,
                    size,
                    ..Default::default()
                };
                return Ok(([info.as_bytes(), area.as_bytes()].concat(), true));
            }
            wire::REGION_CONFIG => {
                wire::RegionInfo { flags: access, size: pci::CONFIG_BYTES as u64, ..info }
            }
            index if index < wire::REGION_COUNT => info,
            _ => return Err(Errno::INVAL),
        };
        Ok((info.as_bytes().to_vec(), false))
    }

    fn vectors(&self) -> u32 {
        u32::from(self.geometry.queues) + 1
    }

    fn irq_info(&self, query: wire::IrqInfo) -> Result<Vec<u8>, Errno> {
        let (flags, count) = match query.index {
            wire::IRQ_MSIX => (wire::IRQ_INFO_EVENTFD, self.vectors()),
            index if index < wire::IRQ_COUNT => (0, 0),
            _ => return Err(Errno::INVAL),
        };
        Ok(wire::IrqInfo { argsz: size_of::<wire::IrqInfo>() as u32, flags, count, ..query }
            .as_bytes()
            .to_vec())
    }

    /// Sets the eventfds of a range of vectors; with no descriptors, clears them.
    fn set_irqs(&mut self, set: wire::SetIrqs, fds: Vec<OwnedFd>) -> Result<Vec<u8>, Errno> {
        let clear_all =
            set.flags == wire::IRQ_DATA_NONE | wire::IRQ_ACTION_TRIGGER && set.count == 0;
        if clear_all {
            if set.index == wire::IRQ_MSIX {
                self.client.vectors.write().clear();
            }
            return Ok(Vec::new());
        }
        let is_eventfd = |fd: &OwnedFd| {
            std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))
                .is_ok_and(|kind| kind.as_os_str() == "anon_inode:[eventfd]")
        };
        if set.index != wire::IRQ_MSIX
            || set.flags != wire::IRQ_DATA_EVENTFD | wire::IRQ_ACTION_TRIGGER
            || set.start.checked_add(set.count).is_none_or(|end| end > self.vectors())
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

    fn read_region(&self, access: wire::RegionAccess) -> Result<Vec<u8>, Errno> {
        let data = match access.region {
            wire::REGION_CONFIG => self.config.read(access.offset, access.count as usize)?.to_vec(),
            wire::REGION_BAR0 => self
                .dwords(access)?
                .flat_map(|offset| self.read_register(offset).to_le_bytes())
                .collect(),
            _ => return Err(Errno::INVAL),
        };
        Ok([access.as_bytes(), &data].concat())
    }

    fn write_region(&mut self, access: wire::RegionAccess, data: &[u8]) -> Result<Vec<u8>, Errno> {
        let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
        match access.region {
            wire::REGION_CONFIG => self.config.write(access.offset, data)?,
            wire::REGION_BAR0 => {
                for (offset, value) in self.dwords(access)?.zip(data.as_chunks().0) {
                    self.write_register(offset, u32::from_le_bytes(*value));
                }
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(access.as_bytes().to_vec())
    }

    /// The offsets of the one or two aligned dwords that an access to BAR0 covers.
    fn dwords(
        &self,
        access: wire::RegionAccess,
    ) -> Result<impl Iterator<Item = u64> + use<>, Errno> {
        let len = u64::from(access.count);
        let valid = matches!(len, 4 | 8)
            && access.offset.is_multiple_of(4)
            && access.offset <= self.geometry.bar_bytes() - len;
        valid.then(|| (access.offset..access.offset + len).step_by(4)).ok_or(Errno::INVAL)
    }
}

impl Drop for Controller<'_> {
    fn drop(&mut self) {
        self.reset();
        self.client.dma.unmap(0..u64::MAX);
        self.client.vectors.write().clear();
    }
}

fn version(theirs: wire::Version) -> Result<Vec<u8>, Errno> {
    if theirs.major != 0 {
        return Err(Errno::NOTSUP);
    }
    let (fds, bytes) = (byway_nvme::socket::MAX_FDS, wire::MAX_PAYLOAD / 2);
    let capabilities =
        format!(r#"{{"capabilities":{{"max_msg_fds":{fds},"max_data_xfer_size":{bytes}}}}}"#);
    Ok([
        wire::Version { major: 0, minor: theirs.minor.min(1) }.as_bytes(),
        capabilities.as_bytes(),
        &[0],
    ]
    .concat())
}
