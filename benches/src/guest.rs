//! A disk's host: one queue pair on a standard NVMe controller behind vfio-user, polled.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway_client::host::{Driver, IoQueue, iova};
use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::{Span, View};
use byway_nvme::spec::{Command, PAGE, Status, admin, nvm};
use rustix::event::{EventfdFlags, eventfd};

/// How long a command may take before the disk counts as stuck.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A connected host, with a buffer for each of its slots.
pub struct Guest {
    /// Its controller, for admin commands.
    pub driver: Driver,
    /// The disk's Identify Namespace data.
    pub namespace: Vec<u8>,
    queue: IoQueue,
    buffers: Span,
    buffer_len: usize,
    block_shift: u32,
    _interrupt: OwnedFd,
}

impl Guest {
    /// Connects to the socket of `byway disk serve`.
    pub fn connect(socket: &Path, depth: usize, buffer_len: usize) -> Result<Self> {
        let mut driver = Driver::new(UnixStream::connect(socket)?)?;
        let (layout, buffer_len) =
            (QueueLayout::new(depth as u32 + 1), buffer_len.next_multiple_of(PAGE));
        let (rings, buffers) =
            (driver.link.allocate(layout.bytes())?, driver.link.allocate(depth * buffer_len)?);
        driver.admin(&Command { dptr: [iova(&buffers), 0], ..Command::new(admin::IDENTIFY, 1) })?;
        let mut namespace = vec![0; PAGE];
        buffers.view().copy_to(&mut namespace);
        let block_shift = namespace[128 + 4 * usize::from(namespace[26] & 15) + 2].into();
        let interrupt = eventfd(0, EventfdFlags::CLOEXEC)?;
        let queue = driver.create_queue(layout, &rings, interrupt.as_fd())?;
        Ok(Self {
            driver,
            namespace,
            queue,
            buffers,
            buffer_len,
            block_shift,
            _interrupt: interrupt,
        })
    }

    /// The size of a logical block.
    pub fn block_size(&self) -> u64 {
        1 << self.block_shift
    }

    /// A slot's buffer.
    #[inline]
    pub fn buffer(&self, slot: usize) -> View<'_> {
        self.buffers.view().slice(slot * self.buffer_len, self.buffer_len)
    }

    /// Queues an I/O command on a range of whole blocks. `flags` go in dword 12.
    #[inline]
    pub fn push(&mut self, slot: usize, opcode: u8, offset: u64, len: usize, flags: u32) {
        let command = match opcode {
            nvm::FLUSH => Command::new(opcode, 1),
            _ => Command::blocks(
                opcode,
                1,
                offset >> self.block_shift,
                (len >> self.block_shift) as u32,
            ),
        };
        let command = command.with_buffer(self.buffer(slot).as_ptr().addr() as u64, len as u32);
        self.queue.rings.push(&Command {
            cid: slot as u16,
            cdw12: command.cdw12 | flags,
            ..command
        });
    }

    /// Rings the doorbells.
    #[inline]
    pub fn submit(&mut self) {
        self.queue.rings.ring();
    }

    /// A slot that has completed, and how.
    #[inline]
    pub fn poll(&mut self) -> Option<(usize, Status)> {
        self.queue.rings.pop().map(|completion| (completion.cid.into(), completion.status()))
    }

    /// Submits, and spins until a slot completes. After a while it lets others have the CPU.
    pub fn wait(&mut self) -> Result<(usize, Status)> {
        self.submit();
        let start = Instant::now();
        loop {
            if let Some(done) =
                (0..256).find_map(|_| self.poll().ok_or_else(std::hint::spin_loop).ok())
            {
                return Ok(done);
            }
            ensure!(start.elapsed() < TIMEOUT, "the disk does not answer");
            std::thread::yield_now();
        }
    }
}
