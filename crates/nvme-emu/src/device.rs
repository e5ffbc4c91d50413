//! The device as the shim sees it: media, windows and clients.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use byway_cache::{FileCache, Misses};
use byway_iommu_model::{Access, DeviceId, Iommu, Mapping, Pasid, Reader, Table};
use byway_media::{Medium, Registration, Registry};
use byway_nvme::memory::View;
use byway_nvme::vendor::{Handle, WindowId};
use rustix::io::Errno;
use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::budget::Budgets;
use crate::client::{Client, Namespaces};
use crate::datapath::read_blocks;
use crate::dma::ClientMemory;
use crate::file::{KernelFile, Open};
use crate::file_state::FileState;
use crate::meter::Meter;
use crate::poller::{Mailbox, Message, Poller};
use crate::process::{Process, Processes};
use crate::shared::Shared;
use crate::sys::Interrupter;
use crate::thread::spawn_vital;
use crate::timing::{Model, Timing};
use crate::workers::Workers;

/// The running device. Dropping it stops the pollers; end every [`Controller`](crate::Controller)
/// first.
#[derive(Debug)]
pub struct Device {
    pub(crate) shared: Arc<Shared>,
    pub(crate) pollers: Vec<Arc<Mailbox>>,
    threads: Vec<JoinHandle<()>>,
    /// Present if some medium does I/O through the pollers' rings.
    registry: Option<Arc<Registry>>,
    last_pasid: AtomicU64,
}

/// Keeps a file open, and so its lease held, for as long as the device's writes may be in flight,
/// even if this process dies.
#[derive(Debug)]
pub struct Hold {
    _registration: Option<Registration>,
}

impl Device {
    /// Starts the pollers. The first medium is `DeviceId(1)`, the next `DeviceId(2)`, and so on.
    /// `timing` slows the memory media down to a modelled device.
    pub fn start(
        media: Vec<Medium>,
        pollers: NonZeroUsize,
        timing: Option<Timing>,
    ) -> io::Result<Self> {
        let uses_rings = media.iter().any(Medium::uses_rings);
        let shared = Arc::new(Shared {
            iommu: Iommu::default(),
            media,
            interrupter: Interrupter::new()?,
            workers: Workers::start()?,
            processes: Processes::new()?,
            timing: timing.map(Model::new),
        });
        let mut device = Self {
            shared,
            pollers: Vec::new(),
            threads: Vec::new(),
            registry: None,
            last_pasid: AtomicU64::new(0),
        };
        let pollers = (0..pollers.get())
            .map(|index| Poller::new(index, &device.shared))
            .collect::<io::Result<Vec<_>>>()?;
        if uses_rings {
            device.registry = Some(Registry::new(pollers.iter().map(Poller::transfers))?);
        }
        for poller in pollers {
            device.pollers.push(poller.mailbox());
            device.threads.push(spawn_vital("byway-poller", move || poller.run())?);
        }
        Ok(device)
    }

    /// A PASID that no other client has had.
    pub fn new_pasid(&self) -> Pasid {
        Pasid(self.last_pasid.fetch_add(1, Relaxed) + 1)
    }

    /// Watches for the exit of the process that `pidfd` names. With `connection`, its exit counts
    /// only if that socket's other end has closed too.
    pub fn watch_process(
        &self,
        pidfd: OwnedFd,
        connection: Option<OwnedFd>,
    ) -> io::Result<Arc<Process>> {
        self.shared.processes.add(pidfd, connection)
    }

    /// The four bytes at `address`, if `device` is a memory medium.
    #[inline]
    pub fn peek(&self, device: DeviceId, address: usize) -> Option<u32> {
        let Medium::Memory(memory) = self.shared.medium(device)? else { return None };
        Some(memory.view().get(address, size_of::<u32>())?.word(0).load(Relaxed))
    }

    /// Fills `to` with a file's bytes from `offset`, by address. The caller keeps `table` current.
    /// Returns whether it could, or `None` if `device` is not a memory medium.
    pub fn read_memory(
        &self,
        device: DeviceId,
        table: &Table,
        offset: u64,
        to: View<'_>,
    ) -> Option<bool> {
        let Medium::Memory(medium) = self.shared.medium(device)? else { return None };
        Some(read_blocks(table, medium.view(), offset, to))
    }

    /// A client whose commands are translated in `pasid`'s address space. Give each PASID one.
    pub fn new_client(
        &self,
        pasid: Pasid,
        namespaces: Namespaces,
        budgets: Budgets,
    ) -> io::Result<Arc<Client>> {
        Client::new(pasid, namespaces, budgets, self.pollers.len()).map(Arc::new)
    }

    /// Gives `pasid` a window onto a file; `None` if there are too many windows.
    pub fn open(
        &self,
        pasid: Pasid,
        access: Access,
        mapping: Arc<Mapping>,
        state: Arc<FileState>,
        kernel: Box<dyn KernelFile>,
    ) -> Option<Handle> {
        let nsid = mapping.device().0;
        let open = Open::new(state, kernel, access, Meter::new(self.pollers.len()));
        let number = self.shared.iommu.open(pasid, access, mapping, open)?;
        Some(Handle { nsid, window: WindowId(number) })
    }

    /// The meter of an open window.
    pub fn meter(&self, pasid: Pasid, handle: Handle) -> Option<Meter> {
        let (mut reader, device) = (Reader::default(), DeviceId(handle.nsid));
        let guard = reader.enter();
        let window = self.shared.iommu.window(&guard, pasid, handle.window.0, device, Access::NONE);
        Some(window.ok()?.file.meter.clone())
    }

    /// Takes a window's reads for misses of `cache` from now on.
    pub fn note_misses(
        &self,
        pasid: Pasid,
        window: WindowId,
        device: DeviceId,
        cache: &Arc<FileCache>,
    ) {
        let mut reader = Reader::default();
        if let Ok(window) =
            self.shared.iommu.window(&reader.enter(), pasid, window.0, device, Access::READ)
        {
            window.file.misses.get_or_init(|| Misses::new(Arc::clone(cache)));
        }
    }

    /// Pins the pollers to `cpus`, one each and round again, unless there are none.
    pub fn pin_pollers(&self, cpus: &[usize]) -> io::Result<()> {
        self.pollers.iter().zip(cpus.iter().cycle()).try_for_each(|(poller, &cpu)| {
            let mut set = CpuSet::new();
            if cpu >= CpuSet::MAX_CPU {
                return Err(Errno::INVAL.into());
            }
            set.set(cpu);
            Ok(sched_setaffinity(Some(*poller.thread.wait()), &set)?)
        })
    }

    /// Sets the pollers' nice value.
    pub fn set_poller_nice(&self, nice: i32) -> io::Result<()> {
        let mut threads = self.pollers.iter().map(|poller| *poller.thread.wait());
        Ok(threads.try_for_each(|thread| setpriority_process(Some(thread), nice))?)
    }

    /// Runs `work` at the pollers' nice value. For work that clients wait on, as they do on a poller.
    pub fn with_poller_priority(&self, work: impl FnOnce()) {
        let poller = self.pollers.first().map(|poller| *poller.thread.wait());
        let (Ok(own), Ok(theirs)) = (getpriority_process(None), getpriority_process(poller)) else {
            return work();
        };
        let _ = setpriority_process(None, theirs);
        work();
        let _ = setpriority_process(None, own);
    }

    /// Withdraws a window, and waits for the commands that are using it.
    pub fn close(&self, window: WindowId) {
        self.shared.iommu.close(window.0);
    }

    /// Holds a leased file on `device`. Take the hold before publishing the file's table.
    pub fn hold(&self, device: DeviceId, file: BorrowedFd<'_>) -> io::Result<Hold> {
        let in_rings = self.shared.medium(device).is_some_and(Medium::uses_rings);
        let registration =
            self.registry.as_ref().filter(|_| in_rings).map(|registry| registry.file(file));
        Ok(Hold { _registration: registration.transpose()? })
    }

    /// Maps `len` bytes of a client's memory, for the pollers and for every medium.
    pub(crate) fn map_memory(
        &self,
        budgets: &Budgets,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: u64,
    ) -> Result<ClientMemory, Errno> {
        ClientMemory::map(&self.shared.media, self.registry.as_ref(), budgets, fd, offset, len)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.pollers.iter().for_each(|poller| poller.send(Message::Stop));
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        self.shared.workers.stop();
    }
}
