//! What a client's controller, its pollers and the shim all know about it.

pub(crate) mod health;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use byway_bpf_chains::Compiled;
use byway_iommu_model::{Access, DmaSpace, Guard, Pasid};
use byway_nvme::disk::Shape;
use byway_nvme::spec::SECTOR_SHIFT;
use byway_nvme::vendor::{Handle, MAX_TRANSFER};
use parking_lot::{Mutex, RwLock};
use rustix::event::{EventfdFlags, eventfd};

use self::health::Health;
use crate::budget::{Budgets, Claim};
use crate::dma::{ClientMemory, Segment};
use crate::failure::Failure;
use crate::process::Process;
use crate::sys::Interrupter;
use crate::workers::Backlogs;

/// What a controller's namespaces hold.
#[derive(Clone, Copy, Debug)]
pub enum Namespaces {
    /// One namespace for each volume, addressed by VBA.
    Files,
    /// Namespace 1 is one open file, addressed by LBA.
    Disk {
        /// The file.
        handle: Handle,
        /// What the host is told of it.
        shape: Shape,
    },
}

impl Namespaces {
    /// The disk, if this is one.
    #[inline]
    pub(crate) fn shape(&self) -> Option<&Shape> {
        if let Self::Disk { shape, .. } = self { Some(shape) } else { None }
    }

    pub(crate) fn block_shift(&self) -> u32 {
        self.shape().map_or(SECTOR_SHIFT, Shape::block_shift)
    }

    pub(crate) fn max_transfer(&self) -> usize {
        self.shape().map_or(MAX_TRANSFER, |disk| disk.max_transfer as usize)
    }

    pub(crate) fn deallocates(&self) -> bool {
        self.shape().is_some_and(|disk| disk.deallocates)
    }
}

/// Names a routed disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterId {
    /// The poller that must get all of its queues, and its key there.
    pub(crate) poller: usize,
    pub(crate) key: usize,
    /// Tells it from a later disk with the same key.
    pub(crate) serial: Pasid,
}

/// A BPF function that a client has loaded for its chains.
pub struct ChainFunction {
    pub number: u32,
    pub engine: Compiled,
    pub _claim: Claim,
}

impl std::fmt::Debug for ChainFunction {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("ChainFunction").field("number", &self.number).finish_non_exhaustive()
    }
}

/// Commands served, by route.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpCounts {
    /// From the medium.
    pub direct: u64,
    /// Through the file system.
    pub relayed: u64,
}

impl std::ops::Add for OpCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { direct: self.direct + other.direct, relayed: self.relayed + other.relayed }
    }
}

/// One poller's counts for one client. Only that poller writes them.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Counters {
    direct: AtomicU64,
    relayed: AtomicU64,
}

impl Counters {
    #[inline]
    pub fn add_direct(&self) {
        self.add_direct_ops(1);
    }

    #[inline]
    pub fn add_direct_ops(&self, count: usize) {
        self.direct.store(self.direct.load(Relaxed) + count as u64, Relaxed);
    }

    pub fn add_relayed(&self) {
        self.relayed.store(self.relayed.load(Relaxed) + 1, Relaxed);
    }
}

/// One connection's identity and resources.
#[derive(Debug)]
pub struct Client {
    pub(crate) pasid: Pasid,
    pub(crate) namespaces: Namespaces,
    pub(crate) budgets: Budgets,
    pub(crate) dma: DmaSpace<Arc<ClientMemory>>,
    pub(crate) vectors: RwLock<HashMap<u16, (OwnedFd, Claim)>>,
    pub(crate) functions: RwLock<HashMap<u32, Arc<ChainFunction>>>,
    pub(crate) counters: Box<[Counters]>,
    pub(crate) backlogs: Arc<Mutex<Backlogs>>,
    /// CSTS.CFS: set when the client breaks its admin queue, cleared by a reset.
    pub(crate) fatal: AtomicBool,
    /// Whether the host has turned the write cache off.
    pub(crate) write_through: AtomicBool,
    pub(crate) health: Mutex<Health>,
    pub(crate) queues: AtomicU64,
    kick: OwnedFd,
    router: OnceLock<RouterId>,
    process: OnceLock<Arc<Process>>,
}

impl Client {
    pub(crate) fn new(
        pasid: Pasid,
        namespaces: Namespaces,
        budgets: Budgets,
        pollers: usize,
    ) -> std::io::Result<Self> {
        Ok(Self {
            pasid,
            namespaces,
            budgets,
            dma: DmaSpace::default(),
            vectors: RwLock::default(),
            functions: RwLock::default(),
            counters: (0..pollers).map(|_| Counters::default()).collect(),
            backlogs: Arc::default(),
            fatal: AtomicBool::new(false),
            write_through: AtomicBool::new(false),
            health: Mutex::default(),
            queues: AtomicU64::new(0),
            router: OnceLock::new(),
            process: OnceLock::new(),
            kick: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// The eventfd by which the client wakes the pollers of its queues. They never read it.
    pub fn kick(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    /// Sends its I/O through a routed disk's classifier. Call this before it has queues.
    pub fn route_through(&self, router: RouterId) {
        self.router.get_or_init(|| router);
    }

    /// Names the process of a routed disk's host or function, whose exit the router must hear of.
    pub fn set_process(&self, process: Arc<Process>) {
        self.process.get_or_init(|| process);
    }

    #[inline]
    pub(crate) fn process(&self) -> Option<&Arc<Process>> {
        self.process.get()
    }

    #[inline]
    pub(crate) fn is_known_dead(&self) -> bool {
        self.process.get().is_some_and(|process| process.is_known_dead())
    }

    #[inline]
    pub(crate) fn router(&self) -> Option<RouterId> {
        self.router.get().copied()
    }

    /// Its commands so far.
    pub fn ops(&self) -> OpCounts {
        let sum = |count: fn(&Counters) -> &AtomicU64| {
            self.counters.iter().map(|each| count(each).load(Relaxed)).sum()
        };
        OpCounts { direct: sum(|each| &each.direct), relayed: sum(|each| &each.relayed) }
    }

    /// How many I/O completion queues it has.
    pub fn queues(&self) -> u64 {
        self.queues.load(Relaxed)
    }

    /// How much memory it has mapped.
    pub fn dma_bytes(&self) -> u64 {
        self.dma.bytes()
    }

    /// The client's memory from `iova`, up to `limit` bytes or the end of its region.
    #[inline(always)]
    pub(crate) fn segment<'g>(
        &'g self,
        guard: &'g Guard<'_>,
        iova: u64,
        limit: usize,
        access: Access,
    ) -> Result<Segment<'g>, Failure> {
        let region = self.dma.translate(guard, iova, access).map_err(|_| Failure::BAD_MEMORY)?;
        if region.memory.mapping.is_lost() {
            return Err(Failure::BAD_MEMORY);
        }
        let (offset, room) =
            ((iova - region.iovas.start) as usize, (region.iovas.end - iova) as usize);
        Ok(Segment {
            region,
            view: region.memory.mapping.span().view().slice(offset, limit.min(room)),
        })
    }

    /// Exactly `len` bytes of the client's memory, all in one region.
    #[inline(always)]
    pub(crate) fn whole_segment<'g>(
        &'g self,
        guard: &'g Guard<'_>,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<Segment<'g>, Failure> {
        let segment = self.segment(guard, iova, len, access)?;
        if segment.view.len() == len { Ok(segment) } else { Err(Failure::BAD_MEMORY) }
    }

    pub(crate) fn interrupt(&self, interrupter: &Interrupter, vector: u16) {
        if let Some((eventfd, _)) = self.vectors.read().get(&vector) {
            interrupter.signal(eventfd.as_fd());
        }
    }

    /// Stops serving the client's queues until it resets its controller.
    pub(crate) fn fail(&self, cause: &dyn std::fmt::Display) {
        if !self.fatal.swap(true, Relaxed) {
            tracing::debug!(pasid = self.pasid.0, "controller stopped: {cause}");
        }
    }
}
