//! An NVMe controller's registers and admin queue: start, reset and shut down.

mod identify;

use std::io;
use std::time::Duration;

use byway_media::pci::protocol::Limits;
use byway_media::pci::queue;
use byway_media::pci::rings::DriveRings;
use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{self as reg, Cap, Stride};
use byway_nvme::spec::{Command, PAGE, Status, admin, feature};

use crate::Function;
use crate::quirks::Quirks;

/// Some controllers need the admin submission queue to be a multiple of 4 KiB.
const ADMIN_ENTRIES: u32 = 64;
const MAX_ENTRIES: u32 = 256;
/// For a controller whose CAP.MQES is zero, which the specification forbids and Samsung's PM1725 reports.
const FALLBACK_ENTRIES: u32 = 64;
const MAX_QUEUES: u16 = 64;
/// The least time that starting, stopping and admin commands get.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// An NVMe controller, and its first active namespace.
pub struct Controller<F> {
    /// BAR0, for the doorbells.
    pub bar: Span,
    /// What a user of an I/O queue must know.
    pub limits: Limits,
    /// How many I/O queue pairs the controller grants.
    pub queues: u16,
    quirks: Quirks,
    /// The admin rings, then a page for Identify.
    memory: Span,
    iova: u64,
    /// Absent while the controller is stopped.
    admin: Option<DriveRings>,
    /// Its PCI function. It is dropped last, because its group stays busy while the BAR is mapped.
    pub function: F,
}

impl<F: Function> Controller<F> {
    /// Takes over a function that has just been reset. I/O commands get `timeout`.
    pub fn open(mut function: F, timeout: Duration) -> io::Result<Self> {
        let quirks = Quirks::of(function.ids());
        function.sleep(quirks.delay_after_function_reset);
        function.enable()?;
        let cap = read_cap(&function);
        if !cap.has_nvm_commands() || cap.min_page_size() != PAGE {
            return Err(io::Error::other("the controller lacks NVM commands or 4 KiB pages"));
        }
        let (stride, page) = (Stride::from_cap(cap.0), rustix::param::page_size());
        let bar_bytes =
            (reg::DOORBELLS as usize + stride.cq_head(MAX_QUEUES) + 4).next_multiple_of(page);
        let limits = Limits {
            queue_entries: match cap.max_entries() {
                _ if quirks.single_command => 2,
                1 => FALLBACK_ENTRIES,
                entries => entries.min(MAX_ENTRIES),
            },
            stride: stride.0,
            bar_offset: function.bar_offset(),
            bar_bytes,
            timeout,
            ..Limits::default()
        };
        let bar = function.map_bar(bar_bytes)?;
        let memory = Span::from(SharedMemory::private(admin_layout().bytes() + PAGE)?);
        let iova = function.map(memory.clone())?;
        let mut this = Self { function, bar, limits, queues: 0, quirks, memory, iova, admin: None };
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
            self.function.reset();
            self.function.sleep(self.quirks.delay_after_function_reset);
            self.disable()?;
            self.function.enable()?;
            self.enable()
        });
        // Firmware that a reset activates may have changed what the file system relies on.
        let result = started.and_then(|()| match self.identify()? == self.limits {
            true => Ok(()),
            false => Err(io::Error::other("the drive's size or limits have changed")),
        });
        if result.is_err() {
            self.admin = None;
            self.function.reset();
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
        self.function.write(reg::CC, self.function.read(reg::CC) | reg::CC_SHUTDOWN_NORMAL);
        self.await_status(|status| status & reg::CSTS_SHUTDOWN == reg::CSTS_SHUT_DOWN).map(drop)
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
        let cc = self.function.read(reg::CC);
        if cc & reg::CC_ENABLE != 0 {
            // Clearing CC.EN while the controller is still starting has undefined results (section 3.1.5).
            self.await_started()?;
        }
        self.function.write(reg::CC, cc & !(reg::CC_ENABLE | reg::CC_SHUTDOWN));
        self.function.sleep(self.quirks.delay_before_ready_check);
        self.await_status(|status| status & reg::CSTS_READY == 0).map(drop)
    }

    /// Section 7.6.1.
    fn enable(&mut self) -> io::Result<()> {
        self.memory.view().zero();
        self.function.write(reg::AQA, (ADMIN_ENTRIES - 1) * 0x1_0001);
        let cq = self.iova + admin_layout().cq_offset() as u64;
        for (register, iova) in [(reg::ASQ, self.iova), (reg::ACQ, cq)] {
            self.function.write(register, iova as u32);
            self.function.write(register + 4, (iova >> 32) as u32);
        }
        self.function.write(reg::CC, reg::CC_ENTRY_SIZES);
        self.function.write(reg::CC, reg::CC_ENTRY_SIZES | reg::CC_ENABLE);
        if self.await_started()? & reg::CSTS_FATAL != 0 {
            return Err(io::Error::other("the drive reports a fatal error as it starts"));
        }
        let stride = self.limits.stride;
        self.admin = Some(DriveRings::new(admin_layout(), &self.memory, &self.bar, stride, 0));
        let granted_z = self.admin(Command {
            cdw10: feature::QUEUES.into(),
            cdw11: u32::from(MAX_QUEUES - 1) * 0x1_0001,
            ..Command::new(admin::SET_FEATURES, 0)
        })?;
        self.queues = (granted_z as u16).min((granted_z >> 16) as u16).min(MAX_QUEUES - 1) + 1;
        Ok(())
    }

    /// Runs one admin command that must succeed.
    fn admin(&mut self, command: Command) -> io::Result<u64> {
        let refused = |status| format!("admin command {:#x}: {status}", command.opcode);
        self.try_admin(command)?.map_err(|status| io::Error::other(refused(status)))
    }

    /// Runs one admin command. After the outer error the controller needs a reset.
    fn try_admin(&mut self, command: Command) -> io::Result<Result<u64, Status>> {
        let rings = self.admin.as_mut().ok_or_else(|| io::Error::other("the drive has failed"))?;
        rings.push(&command);
        rings.ring();
        let completion = poll(&self.function, self.limits.timeout, || rings.pop())?;
        rings.ring();
        Ok(match completion.status() {
            Status::SUCCESS => Ok(completion.result),
            status => Err(status),
        })
    }

    fn await_started(&self) -> io::Result<u32> {
        self.await_status(|status| status & (reg::CSTS_READY | reg::CSTS_FATAL) != 0)
    }

    /// Returns the first value of CSTS that is `wanted`.
    fn await_status(&self, wanted: impl Fn(u32) -> bool) -> io::Result<u32> {
        // CAP.TO may change with CC. It ends at 127.5 s, so NVMe 2.0 added CRTO, which some controllers
        // then set lower.
        let cap = read_cap(&self.function);
        let crto = if cap.has_crto() { self.function.read(reg::CRTO) & 0xffff } else { 0 };
        let timeout = Duration::from_millis(500) * cap.timeout().max(crto);
        poll(&self.function, timeout, || match self.function.read(reg::CSTS) {
            u32::MAX => Some(Err(io::Error::other("the drive has left the PCI bus"))),
            status => wanted(status).then_some(Ok(status)),
        })?
    }
}

fn read_cap(function: &impl Function) -> Cap {
    let low = function.read(reg::CAP);
    Cap(u64::from(function.read(reg::CAP + 4)) << 32 | u64::from(low))
}

fn admin_layout() -> QueueLayout {
    QueueLayout::new(ADMIN_ENTRIES)
}

/// Calls `check` until it gives a value, and at least once after `timeout`.
fn poll<T>(
    function: &impl Function,
    timeout: Duration,
    mut check: impl FnMut() -> Option<T>,
) -> io::Result<T> {
    let deadline = function.now() + timeout.max(MIN_TIMEOUT);
    loop {
        let is_late = function.now() > deadline;
        match check() {
            Some(value) => return Ok(value),
            None if is_late => return Err(io::Error::other("the drive does not answer")),
            None => function.sleep(POLL_INTERVAL),
        }
    }
}

#[cfg(test)]
mod tests;
