//! A driver for Byway's controller: brings it up over vfio-user, maps memory and makes queues.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{self, Stride};
use byway_nvme::ring::HostQueue;
use byway_nvme::spec::{Command, Status, admin, feature};
use byway_nvme::vfio_user::{self as wire, Header, Message};
use byway_nvme::wake::WakeFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

const ADMIN_ENTRIES: u32 = 16;

/// A vfio-user connection, from the client's side.
#[derive(Debug)]
pub struct Connection {
    socket: UnixStream,
    next_id: u16,
}

impl Connection {
    /// Agrees on the protocol's version.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        let mut this = Self { socket, next_id: 0 };
        this.call(wire::VERSION, wire::Version { major: 0, minor: 1 }.as_bytes(), &[])?;
        Ok(this)
    }

    /// The connection's socket.
    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Sends a command and waits for its reply.
    pub fn call(
        &mut self,
        command: u16,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<Message> {
        self.next_id = self.next_id.wrapping_add(1);
        wire::send(
            &self.socket,
            Header { id: self.next_id, command, ..Header::default() },
            payload,
            fds,
        )?;
        let reply = Message::receive(&self.socket)?;
        if reply.header.flags & wire::FLAG_ERROR != 0 {
            return Err(io::Error::from_raw_os_error(reply.header.errno as i32));
        }
        Ok(reply)
    }

    /// Reads `len` bytes, 4 or 8, of BAR0.
    pub fn read_register(&mut self, offset: u64, len: u32) -> io::Result<u64> {
        let access = wire::RegionAccess { offset, region: wire::REGION_BAR0, count: len };
        let reply = self.call(wire::REGION_READ, access.as_bytes(), &[])?;
        let (_, data) = reply.parse::<wire::RegionAccess>()?;
        Ok(data.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    /// Writes to BAR0.
    pub fn write_register(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let access =
            wire::RegionAccess { offset, region: wire::REGION_BAR0, count: data.len() as u32 };
        self.call(wire::REGION_WRITE, &[access.as_bytes(), data].concat(), &[]).map(drop)
    }

    /// Lets the device use `memory`, all of `fd`, at an IOVA equal to its address.
    pub fn map(&mut self, memory: &Span, fd: BorrowedFd<'_>) -> io::Result<()> {
        let (flags, size) = (wire::DMA_READ | wire::DMA_WRITE, memory.view().len() as u64);
        let map = wire::DmaMap {
            argsz: size_of::<wire::DmaMap>() as u32,
            flags,
            offset: 0,
            iova: iova(memory),
            size,
        };
        self.call(wire::DMA_MAP, map.as_bytes(), &[fd]).map(drop).map_err(|error| {
            match error.kind() {
                kind @ io::ErrorKind::QuotaExceeded => {
                    io::Error::new(kind, "the daemon's limit on DMA memory is reached")
                }
                _ => error,
            }
        })
    }

    /// Takes `memory` back, once the commands that use it have ended.
    pub fn unmap(&mut self, memory: &Span) -> io::Result<()> {
        let (argsz, size) = (size_of::<wire::DmaUnmap>() as u32, memory.view().len() as u64);
        self.call(
            wire::DMA_UNMAP,
            wire::DmaUnmap { argsz, flags: 0, iova: iova(memory), size }.as_bytes(),
            &[],
        )
        .map(drop)
    }

    /// Makes `len` bytes of memory that the device can use.
    pub fn allocate(&mut self, len: usize) -> io::Result<Span> {
        let (memory, fd) =
            SharedMemory::create("byway-dma", len.next_multiple_of(rustix::param::page_size()))?;
        let memory = Span::from(memory);
        self.map(&memory, fd.as_fd())?;
        Ok(memory)
    }

    fn set_interrupt(&mut self, vector: u16, eventfd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let set = wire::SetIrqs {
            argsz: size_of::<wire::SetIrqs>() as u32,
            flags: wire::IRQ_DATA_EVENTFD | wire::IRQ_ACTION_TRIGGER,
            index: wire::IRQ_MSIX,
            start: vector.into(),
            count: 1,
        };
        self.call(wire::DEVICE_SET_IRQS, set.as_bytes(), eventfd.as_slice()).map(drop)
    }

    fn map_doorbells(&mut self) -> io::Result<Span> {
        let argsz = (size_of::<wire::RegionInfo>() + size_of::<wire::SparseArea>()) as u32;
        let query = wire::RegionInfo { argsz, index: wire::REGION_BAR0, ..Default::default() };
        let reply = self.call(wire::DEVICE_GET_REGION_INFO, query.as_bytes(), &[])?;
        let ([info, area], _) = reply.parse::<[[u8; 32]; 2]>()?;
        let (info, area): (wire::RegionInfo, wire::SparseArea) =
            (zerocopy::transmute!(info), zerocopy::transmute!(area));
        let fd = reply.fds.first().ok_or(Errno::MFILE)?;
        // On a host with pages over 4 KiB the area starts before the doorbells.
        let len =
            (area.offset + area.size).checked_sub(registers::DOORBELLS).ok_or(Errno::INVAL)?;
        Ok(SharedMemory::map(fd, info.offset + registers::DOORBELLS, len as usize)?.into())
    }
}

/// The IOVA at which this driver maps `memory`.
pub fn iova(memory: &Span) -> u64 {
    memory.view().as_ptr().addr() as u64
}

/// An I/O queue pair, as [`Driver::create_queue`] hands it over.
#[derive(Debug)]
pub struct IoQueue {
    /// The identifier of both queues and of their interrupt vector.
    pub id: u16,
    /// The rings.
    pub rings: HostQueue,
    /// The flags by which each side sleeps.
    pub flags: WakeFlags,
}

/// An enabled controller.
#[derive(Debug)]
pub struct Driver {
    /// The connection, for mapping memory and reading registers.
    pub link: Connection,
    /// BAR0, from the first doorbell on.
    pub doorbells: Span,
    stride: Stride,
    admin: HostQueue,
    free_ids: Vec<u16>,
}

impl Driver {
    /// Enables the controller behind a vfio-user socket (section 7.6.1).
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        let mut link = Connection::new(socket)?;
        let stride = Stride::from_cap(link.read_register(registers::CAP, 8)?);
        let doorbells = link.map_doorbells()?;
        let layout = QueueLayout::new(ADMIN_ENTRIES);
        let memory = link.allocate(layout.bytes())?;
        link.write_register(registers::AQA, ((ADMIN_ENTRIES - 1) * 0x1_0001).as_bytes())?;
        link.write_register(registers::ASQ, iova(&memory).as_bytes())?;
        link.write_register(
            registers::ACQ,
            (iova(&memory) + layout.cq_offset() as u64).as_bytes(),
        )?;
        link.write_register(
            registers::CC,
            (registers::CC_ENTRY_SIZES | registers::CC_ENABLE).as_bytes(),
        )?;
        let admin = layout.queue(&memory, &doorbells, stride, 0);
        let mut driver = Self { link, doorbells, stride, admin, free_ids: Vec::new() };
        let ask = Command { cdw10: feature::QUEUES.into(), ..Command::new(admin::GET_FEATURES, 0) };
        let queues_z = driver.admin(&ask)? as u16;
        driver.free_ids = (1..=queues_z.saturating_add(1)).rev().collect();
        Ok(driver)
    }

    /// Runs an admin command. A refusal is an error that wraps its [`Status`].
    pub fn admin(&mut self, command: &Command) -> io::Result<u64> {
        self.admin.push(command);
        self.admin.ring();
        // The controller runs the admin queue before it answers any message.
        let state = self.link.read_register(registers::CSTS, 4)?;
        let completion = self.admin.pop().ok_or_else(|| {
            io::Error::other(format!("the controller has stopped (CSTS {state:#x})"))
        })?;
        match completion.status() {
            Status::SUCCESS => Ok(completion.result),
            Status::QUEUE_LIMIT => Err(queue_limit()),
            status => Err(io::Error::other(status)),
        }
    }

    /// Makes a queue pair in the first [`QueueLayout::bytes`] of `memory`, which must be zeroed and
    /// mapped. The device signals `interrupt`, an eventfd, when the host sleeps on the pair.
    pub fn create_queue(
        &mut self,
        layout: QueueLayout,
        memory: &Span,
        interrupt: BorrowedFd<'_>,
    ) -> io::Result<IoQueue> {
        let id = self.free_ids.pop().ok_or_else(queue_limit)?;
        let flags = memory.slice(layout.flags_offset(), WakeFlags::LEN);
        let cq = Command::create_cq(
            id,
            layout.entries(),
            iova(memory) + layout.cq_offset() as u64,
            Some(id),
        );
        let created = self
            .link
            .set_interrupt(id, Some(interrupt))
            .and_then(|()| self.admin(&Command { mptr: iova(&flags), ..cq }))
            .and_then(|_| self.admin(&Command::create_sq(id, layout.entries(), iova(memory), id)));
        if let Err(error) = created {
            let _ = self.delete_queue(id);
            return Err(error);
        }
        Ok(IoQueue {
            id,
            rings: layout.queue(memory, &self.doorbells, self.stride, id),
            flags: WakeFlags::new(flags),
        })
    }

    /// Deletes whatever exists of a queue pair, once the commands that it started have ended.
    pub fn delete_queue(&mut self, id: u16) -> io::Result<()> {
        let deleted = [admin::DELETE_SQ, admin::DELETE_CQ]
            .map(|opcode| self.admin(&Command { cdw10: id.into(), ..Command::new(opcode, 0) }));
        self.free_ids.push(id);
        self.link.set_interrupt(id, None)?;
        deleted.into_iter().try_for_each(|result| result.map(drop))
    }
}

fn queue_limit() -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, "the daemon's limit on queues is reached")
}
