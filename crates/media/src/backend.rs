//! One poller's handles on the block media: a descriptor for each, and an NVMe queue for some.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use crate::pci::{BOUNCE_SLOT_BYTES, PollerQueue};
use crate::uring::{PassthroughQueue, PassthroughRing};
use crate::{DmaMappings, Medium, NvmePath, Op};

/// A poller's own queue on an [`NvmePath`].
pub(crate) enum NvmeQueue {
    Pci(Box<PollerQueue>),
    Passthrough(PassthroughQueue),
}

/// One poller's handle on a block medium. Making and dropping it may block.
pub struct Backend {
    pub(crate) fd: OwnedFd,
    /// Where in `fd` the medium starts.
    pub(crate) start: u64,
    read_align: usize,
    write_align: usize,
    nvme: Option<NvmeQueue>,
    /// How many commands `nvme` has yet to complete.
    in_flight: u32,
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Backend").field("fd", &self.fd).finish_non_exhaustive()
    }
}

impl Backend {
    /// Opens `medium`, and makes a queue on its [`NvmePath`]. A memory medium needs none.
    pub fn new(medium: &Medium) -> io::Result<Option<Self>> {
        let Medium::Block { fd, start, .. } = medium else { return Ok(None) };
        let nvme = match medium.nvme_path() {
            None => None,
            Some(NvmePath::Pci(holder)) => Some(NvmeQueue::Pci(PollerQueue::new(holder)?.into())),
            Some(NvmePath::Passthrough(namespace)) => {
                Some(NvmeQueue::Passthrough(PassthroughQueue::new(namespace)?))
            }
        };
        Ok(Some(Self {
            fd: fd.try_clone()?,
            start: *start,
            read_align: medium.alignment(Op::Read),
            write_align: medium.alignment(Op::Write),
            nvme,
            in_flight: 0,
        }))
    }

    /// Its passthrough ring, whose writes may outlast this process.
    pub(crate) fn ring(&self) -> Option<&Arc<PassthroughRing>> {
        if let Some(NvmeQueue::Passthrough(queue)) = &self.nvme { Some(&queue.ring) } else { None }
    }

    /// The IOVA of a mapping's first byte, if this is a PCI drive that has it mapped.
    #[inline]
    pub(crate) fn iova(&self, mappings: &DmaMappings) -> Option<u64> {
        let Some(NvmeQueue::Pci(queue)) = &self.nvme else { return None };
        mappings.iova(&queue.holder)
    }

    pub(crate) fn alignment(&self, op: Op) -> usize {
        if op == Op::Write { self.write_align } else { self.read_align }
    }

    /// The most that one I/O may move, to or from memory that has or lacks an IOVA on the drive.
    pub(crate) fn max_io_bytes(&self, has_iova: bool) -> usize {
        match &self.nvme {
            Some(NvmeQueue::Pci(_)) if !has_iova => BOUNCE_SLOT_BYTES,
            Some(NvmeQueue::Passthrough(queue)) => queue.namespace.max_transfer_bytes,
            _ => i32::MAX as usize / self.write_align * self.write_align,
        }
    }
}

/// One poller's handles on the block media.
#[derive(Default)]
pub struct Backends {
    by_medium: Vec<Option<Backend>>,
    /// The sum of their `in_flight`.
    in_flight: u32,
    /// The identifier of each I/O that an NVMe queue has completed, and whether it succeeded.
    completed: Vec<(u32, bool)>,
}

impl Backends {
    /// Replaces the backend of a medium that has nothing in flight.
    pub fn replace(&mut self, medium: usize, backend: Option<Backend>) -> Option<Backend> {
        self.by_medium.resize_with(self.by_medium.len().max(medium + 1), || None);
        std::mem::replace(&mut self.by_medium[medium], backend)
    }

    /// Whether some NVMe queue has commands in flight, and so needs [`poll`](Self::poll).
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    /// Submits the NVMe queues' commands, and collects their completions for [`pop`](Self::pop).
    pub fn poll(&mut self) {
        for backend in self.by_medium.iter_mut().flatten().filter(|backend| backend.in_flight > 0) {
            let before = self.completed.len();
            match &mut backend.nvme {
                Some(NvmeQueue::Pci(queue)) => queue.poll(&mut self.completed),
                Some(NvmeQueue::Passthrough(queue)) => queue.poll(&mut self.completed),
                None => {}
            }
            let completed = (self.completed.len() - before) as u32;
            backend.in_flight -= completed;
            self.in_flight -= completed;
        }
        self.completed.reverse();
    }

    /// A completed I/O's identifier, and whether it succeeded.
    pub fn pop(&mut self) -> Option<(u32, bool)> {
        self.completed.pop()
    }

    /// For each NVMe queue with commands in flight, the descriptor that a completion makes readable,
    /// or `None` if the queue raises no interrupt and must be polled.
    pub fn wakers(&self) -> impl Iterator<Item = Option<RawFd>> {
        let busy = self.by_medium.iter().flatten().filter(|backend| backend.in_flight > 0);
        busy.map(|backend| match &backend.nvme {
            Some(NvmeQueue::Passthrough(queue)) if !queue.namespace.polled => {
                Some(queue.ring.as_raw_fd())
            }
            _ => None,
        })
    }

    pub(crate) fn get(&self, medium: usize) -> &Backend {
        self.by_medium[medium].as_ref().expect("not a block medium")
    }

    /// The queue on which the caller must now put one command for `op`, unless `op` goes to the
    /// descriptor. Flushes are not passed through, since the kernel knows which drives need none.
    pub(crate) fn queue_for(&mut self, medium: usize, op: Op) -> Option<&mut NvmeQueue> {
        let backend = self.by_medium[medium].as_mut()?;
        let queue = backend.nvme.as_mut()?;
        if op == Op::Flush && matches!(queue, NvmeQueue::Passthrough(_)) {
            return None;
        }
        backend.in_flight += 1;
        self.in_flight += 1;
        Some(queue)
    }
}
