//! An NVMe controller's registers and admin queue: start, identify, reset and shut down.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use byway_nvme::host::QueueLayout;
use byway_nvme::memory::{SharedMemory, Span, View};
use byway_nvme::registers::{self as reg, Stride};
use byway_nvme::ring::HostQueue;
use byway_nvme::spec::{Command, PAGE, Status, admin, feature};

use super::vfio::Function;
use crate::pci::protocol::Limits;
use crate::pci::queue::{self, MAX_TRANSFER};

const ADMIN_ENTRIES: u32 = 8;
const MAX_ENTRIES: u32 = 256;
const MAX_QUEUES: u16 = 64;
/// The least time that starting, stopping and admin commands get.
const PATIENCE: Duration = Duration::from_secs(5);
/// CSTS.SHST.
const CSTS_SHUTDOWN: u32 = 3 << 2;

pub(super) struct Controller {
    pub bar: Span,
    pub limits: Limits,
    /// How many I/O queue pairs the controller grants.
    pub queues: u16,
    cap: u64,
    /// The admin rings, then a page for Identify.
    memory: Span,
    iova: u64,
    /// Absent while the controller is stopped.
    admin: Option<HostQueue>,
    /// Last, because its group stays busy for as long as the BAR is mapped.
    pub function: Function,
}

impl Controller {
    /// Takes over the controller at `address` and its first active namespace.
    pub fn open(address: &str, timeout: Duration) -> io::Result<Self> {
        let mut function = Function::open(address)?;
        function.connect()?;
        let page = rustix::param::page_size();
        let registers = function.map_bar(page)?;
        let half = |offset| u64::from(registers.load((reg::CAP + offset) as usize, Acquire));
        let cap = half(4) << 32 | half(0);
        if cap >> 37 & 1 == 0 || cap >> 48 & 0xf != 0 {
            return Err(io::Error::other("the controller lacks NVM commands or 4 KiB pages"));
        }
        let stride = Stride::from_cap(cap);
        let bar_bytes =
            (reg::DOORBELLS as usize + stride.cq_head(MAX_QUEUES) + 4).next_multiple_of(page);
        let limits = Limits {
            queue_entries: MAX_ENTRIES.min((cap as u32 & 0xffff) + 1),
            stride: stride.0,
            bar_offset: function.bar_offset(),
            bar_bytes,
            timeout,
            ..Limits::default()
        };
        let bar = function.map_bar(bar_bytes)?;
        let bytes = (admin_layout().bytes() + PAGE).next_multiple_of(page);
        let memory = Span::from(SharedMemory::private(bytes)?);
        let iova = function.map(memory.clone())?;
        let mut this = Self { function, bar, limits, queues: 0, cap, memory, iova, admin: None };
        this.disable()?;
        this.enable()?;
        this.limits = this.identify()?;
        Ok(this)
    }

    /// Ends every command and removes every queue, then starts the controller again. The commands
    /// have ended even if this fails, and then the controller stays off.
    pub fn reset(&mut self) -> io::Result<()> {
        let started = self.disable().and_then(|()| self.enable()).or_else(|error| {
            tracing::warn!(%error, "resetting the PCI function");
            self.function.cut_off();
            self.disable()?;
            self.function.connect()?;
            self.enable()
        });
        // Firmware that a reset activates may have changed what the file system relies on.
        let result = started.and_then(|()| match self.identify()? == self.limits {
            true => Ok(()),
            false => Err(io::Error::other("the drive's size or limits have changed")),
        });
        if result.is_err() {
            self.admin = None;
            self.function.cut_off();
        }
        result
    }

    /// Whether the controller runs, as far as this driver knows.
    pub fn is_enabled(&self) -> bool {
        self.admin.is_some()
    }

    /// Has the drive write out its cache and prepare to lose power (section 7.6.2).
    pub fn shut_down(&mut self) -> io::Result<()> {
        if self.admin.take().is_none() {
            return Ok(());
        }
        self.write(reg::CC, self.read(reg::CC) | reg::CC_SHUTDOWN_NORMAL);
        self.await_status(CSTS_SHUTDOWN, reg::CSTS_SHUT_DOWN)
    }

    /// Makes pair `id` in zeroed memory at `iova`, with or without interrupts.
    pub fn create_queue(&mut self, id: u16, iova: u64, interrupts: bool) -> io::Result<()> {
        let entries = self.limits.queue_entries;
        let cq = iova + queue::layout(&self.limits).cq_offset() as u64;
        self.admin(Command::create_cq(id, entries, cq, interrupts.then_some(0)))?;
        self.admin(Command::create_sq(id, entries, iova, id)).map(drop)
    }

    /// Removes pair `id`. The controller first completes or aborts its commands (section 5.6).
    pub fn delete_queue(&mut self, id: u16) -> io::Result<()> {
        for opcode in [admin::DELETE_SQ, admin::DELETE_CQ] {
            self.admin(Command { cdw10: id.into(), ..Command::new(opcode, 0) })?;
        }
        Ok(())
    }

    fn disable(&mut self) -> io::Result<()> {
        self.admin = None;
        self.write(reg::CC, self.read(reg::CC) & !(reg::CC_ENABLE | reg::CC_SHUTDOWN));
        self.await_status(reg::CSTS_READY, 0)
    }

    /// Section 7.6.1.
    fn enable(&mut self) -> io::Result<()> {
        self.memory.view().zero();
        self.write(reg::AQA, (ADMIN_ENTRIES - 1) * 0x1_0001);
        let cq = self.iova + admin_layout().cq_offset() as u64;
        for (register, iova) in [(reg::ASQ, self.iova), (reg::ACQ, cq)] {
            self.write(register, iova as u32);
            self.write(register + 4, (iova >> 32) as u32);
        }
        self.write(reg::CC, reg::CC_ENTRY_SIZES);
        self.write(reg::CC, reg::CC_ENTRY_SIZES | reg::CC_ENABLE);
        self.await_status(reg::CSTS_READY | reg::CSTS_FATAL, reg::CSTS_READY)?;
        let stride = self.limits.stride;
        self.admin = Some(queue::rings(admin_layout(), &self.memory, &self.bar, stride, 0));
        let granted_z = self.admin(Command {
            cdw10: feature::QUEUES.into(),
            cdw11: u32::from(MAX_QUEUES - 1) * 0x1_0001,
            ..Command::new(admin::SET_FEATURES, 0)
        })?;
        self.queues = (granted_z as u16).min((granted_z >> 16) as u16).min(MAX_QUEUES - 1) + 1;
        Ok(())
    }

    /// Reads the limits out of the Identify structures (figures 245 and 247).
    fn identify(&mut self) -> io::Result<Limits> {
        let controller = self.identify_page(1, 0)?;
        let (mdts, oncs) = (controller.read::<u8>(77), controller.read::<u16>(520));
        let namespace = self.identify_page(2, 0)?.read::<u32>(0);
        if namespace == 0 {
            return Err(io::Error::other("the drive has no namespace; see `nvme create-ns`"));
        }
        let page = self.identify_page(0, namespace)?;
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

    fn identify_page(&mut self, cns: u32, nsid: u32) -> io::Result<View<'_>> {
        let at = admin_layout().bytes();
        let dptr = [self.iova + at as u64, 0];
        self.admin(Command { cdw10: cns, dptr, ..Command::new(admin::IDENTIFY, nsid) })?;
        Ok(self.memory.view().slice(at, PAGE))
    }

    /// Runs one admin command. After an error the controller needs a reset.
    fn admin(&mut self, command: Command) -> io::Result<u64> {
        let patience = self.limits.timeout.max(PATIENCE);
        let rings = self.admin.as_mut().ok_or_else(|| io::Error::other("the drive has failed"))?;
        rings.push(&command);
        rings.ring();
        let completion = within(patience, || rings.pop())?;
        rings.ring();
        match completion.status() {
            Status::SUCCESS => Ok(completion.result),
            status => {
                Err(io::Error::other(format!("admin command {:#x}: {status}", command.opcode)))
            }
        }
    }

    fn await_status(&self, mask: u32, value: u32) -> io::Result<()> {
        // CAP.TO counts half seconds.
        let patience = Duration::from_millis((self.cap >> 24 & 0xff) * 500).max(PATIENCE);
        within(patience, || match self.read(reg::CSTS) {
            u32::MAX => Some(Err(io::Error::other("the drive has left the PCI bus"))),
            status => (status & mask == value).then_some(Ok(())),
        })?
    }

    fn read(&self, register: u64) -> u32 {
        self.bar.load(register as usize, Acquire)
    }

    fn write(&self, register: u64, value: u32) {
        self.bar.store(register as usize, value, Release);
    }
}

fn admin_layout() -> QueueLayout {
    QueueLayout::new(ADMIN_ENTRIES)
}

fn within<T>(patience: Duration, mut look: impl FnMut() -> Option<T>) -> io::Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        let late = Instant::now() > deadline;
        match look() {
            Some(value) => return Ok(value),
            None if late => return Err(io::Error::other("the drive does not answer")),
            None => std::thread::sleep(Duration::from_micros(100)),
        }
    }
}
