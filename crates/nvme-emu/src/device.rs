//! The device as the shim sees it: media, windows and clients.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use byway_cache::{FileCache, Misses};
use byway_iommu_model::{Access, DeviceId, Iommu, Mapping, Pasid, Reader, Table};
use byway_media::{Backend, Medium, Registration, Registry};
use byway_nvme::control::PollerStatus;
use byway_nvme::memory::View;
use byway_nvme::vendor::{Handle, WindowId};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::budget::Budgets;
use crate::client::{Client, Namespaces};
use crate::datapath::read_blocks;
use crate::dma::ClientMemory;
use crate::file::{KernelFile, Open};
use crate::file_state::FileState;
use crate::media::{Media, index_of};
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
    registry: Arc<Registry>,
    /// Held while a medium is added or removed.
    media_lock: Mutex<()>,
    last_pasid: AtomicU64,
}

/// Keeps a file open, and so its lease held, for as long as the device's writes may be in flight,
/// even if this process dies.
#[derive(Debug)]
pub struct Hold {
    _registration: Option<Registration>,
}

/// A medium that the device serves, until [`Device::remove_medium`].
#[derive(Debug)]
pub struct Namespace {
    id: DeviceId,
    shared: Arc<Shared>,
}

impl Namespace {
    /// What windows and commands name it by.
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// The medium as it is now.
    pub fn medium(&self) -> Option<Arc<Medium>> {
        self.shared.media.get(self.id)
    }

    /// Puts a longer mapping of the same image in a memory medium's place. Callers take turns.
    pub fn remap(&self, medium: Medium) {
        assert!(matches!(medium, Medium::Memory(_)), "a block medium needs backends");
        self.shared.media.replace(self.id, Some(medium.into()));
    }
}

impl Device {
    /// Starts the pollers. The first medium is `DeviceId(1)`, the next `DeviceId(2)`, and so on.
    /// `timing` slows the memory media down to a modelled device.
    pub fn start(
        media: Vec<Medium>,
        pollers: NonZeroUsize,
        timing: Option<Timing>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            iommu: Iommu::default(),
            media: Media::default(),
            interrupter: Interrupter::new()?,
            workers: Workers::start()?,
            processes: Processes::new()?,
            timing: timing.map(Model::new),
        });
        let pollers = (0..pollers.get())
            .map(|index| Poller::new(index, &shared))
            .collect::<io::Result<Vec<_>>>()?;
        let mut device = Self {
            shared,
            pollers: Vec::new(),
            threads: Vec::new(),
            registry: Registry::new(pollers.iter().map(Poller::ring)),
            media_lock: Mutex::default(),
            last_pasid: AtomicU64::new(0),
        };
        for poller in pollers {
            device.pollers.push(poller.mailbox());
            device.threads.push(spawn_vital("byway-poller", move || poller.run())?);
        }
        media.into_iter().try_for_each(|medium| device.add_medium(medium).map(drop))?;
        Ok(device)
    }

    /// Starts serving a medium, under the lowest id that is free.
    pub fn add_medium(&self, medium: Medium) -> io::Result<Namespace> {
        let (_lock, medium) = (self.media_lock.lock(), Arc::new(medium));
        let backends = self.pollers.iter().map(|_| Backend::new(&medium));
        let backends = backends.collect::<io::Result<Vec<_>>>()?;
        if medium.uses_rings() {
            backends.iter().flatten().try_for_each(|backend| self.registry.add(backend))?;
        }
        // No command reaches a medium before it has a window.
        let id = self.shared.media.add(&medium);
        let id = id.ok_or_else(|| io::Error::other("the daemon has as many volumes as it can"))?;
        self.set_backends(id, backends);
        Ok(Namespace { id, shared: Arc::clone(&self.shared) })
    }

    /// Closes a medium whose windows have all been closed.
    pub fn remove_medium(&self, namespace: &Namespace) {
        let _lock = self.media_lock.lock();
        self.set_backends(namespace.id, self.pollers.iter().map(|_| None).collect());
        self.shared.media.replace(namespace.id, None);
    }

    /// Gives each poller its backend, and drops the old ones on this thread.
    fn set_backends(&self, device: DeviceId, backends: Vec<Option<Backend>>) {
        let (reply, replies) = mpsc::channel();
        for (poller, backend) in self.pollers.iter().zip(backends) {
            poller.send(Message::SetBackend(index_of(device), backend, reply.clone()));
        }
        drop(reply);
        replies.iter().for_each(drop);
    }

    /// Has the pollers take up the changes that [`Budgets::set_share`] has made.
    pub fn refresh_shares(&self) {
        self.pollers.iter().for_each(|poller| poller.send(Message::RefreshShares));
    }

    /// Each poller's load.
    pub fn poller_status(&self) -> Vec<PollerStatus> {
        self.pollers.iter().map(|poller| poller.status()).collect()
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

    /// Fills `to` with a file's bytes from `offset`, by address. The caller keeps `table` current.
    /// Returns whether it could, or `None` if `device` is not a memory medium.
    pub fn read_memory(
        &self,
        device: DeviceId,
        table: &Table,
        offset: u64,
        to: View<'_>,
    ) -> Option<bool> {
        let Medium::Memory(medium) = &*self.shared.media.get(device)? else { return None };
        Some(matches!(read_blocks(table, medium.view(), offset, to), Ok(Some(_))))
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

    /// Pins the pollers to `cpus`, one each and round again. With none, they may run wherever the
    /// calling thread may.
    pub fn pin_pollers(&self, cpus: &[usize]) -> io::Result<()> {
        let mut cpus = cpus.iter().cycle();
        self.pollers.iter().try_for_each(|poller| {
            let mut set = CpuSet::new();
            match cpus.next() {
                None => set = sched_getaffinity(None)?,
                Some(CpuSet::MAX_CPU..) => return Err(Errno::INVAL.into()),
                Some(&cpu) => set.set(cpu),
            }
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
        let in_rings = self.shared.media.get(device).is_some_and(|medium| medium.uses_rings());
        let registration = in_rings.then(|| self.registry.file(file));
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
        let registry = Some(&self.registry).filter(|registry| registry.has_tables());
        ClientMemory::map(&self.shared.media.all(), registry, budgets, fd, offset, len)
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
