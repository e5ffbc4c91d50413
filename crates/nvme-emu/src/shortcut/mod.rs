//! Ways to an NVMe drive that skip the kernel's block layer.
//!
//! They carry the block medium's whole-sector requests, in place of its descriptor.

#![allow(unsafe_code, reason = "passes on a promise about a request's memory")]

mod passthrough;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use byway_nvme::memory::{Span, View};
use rustix::fs::{Dev, FallocateFlags};

use self::passthrough::Passthrough;
pub use self::passthrough::{Namespace, WideRing};
use crate::Medium;
use crate::pci::{Link, Mapping, Port};

/// A way to the NVMe drive under a block device.
#[derive(Debug)]
pub enum Shortcut {
    /// The pollers have queues on the drive itself.
    Pci(Arc<Link>),
    /// The pollers send NVMe commands through the kernel's driver.
    Passthrough(Arc<Namespace>),
}

impl Shortcut {
    /// The shortcut to a block device, if it has one.
    pub fn find(device: Dev) -> Option<Self> {
        let link = Link::connect(device).unwrap_or_else(|error| {
            tracing::warn!("a PCI volume will be reached through its block device: {error}");
            None
        });
        link.map(Self::Pci).or_else(|| Some(Self::Passthrough(Namespace::find(device)?.into())))
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Pci(_) => "pci",
            Self::Passthrough(namespace) if namespace.polled => "nvme-polled",
            Self::Passthrough(_) => "nvme",
        }
    }
}

/// A client's memory as the PCI drives know it, by medium. What a drive could not map is copied.
#[derive(Debug, Default)]
pub struct DriveAddresses {
    start: usize,
    mappings: Vec<Option<Mapping>>,
}

impl DriveAddresses {
    /// Maps `memory`, which is `fd` from `offset`, for every PCI drive among `media`.
    pub fn map(media: &[Medium], memory: &Span, fd: BorrowedFd<'_>, offset: u64) -> Self {
        let len = memory.view().len();
        let mappings = media.iter().map(|medium| {
            let Some(Shortcut::Pci(link)) = medium.shortcut() else { return None };
            // Otherwise the holder would allocate the pages, while the kernel's requests wait.
            rustix::fs::fallocate(fd, FallocateFlags::KEEP_SIZE, offset, len as u64).ok()?;
            link.map(fd, offset, len).inspect_err(|error| tracing::debug!(%error)).ok()
        });
        Self { start: memory.view().as_ptr().addr(), mappings: mappings.collect() }
    }

    fn iova(&self, medium: usize, part: View<'_>) -> Option<u64> {
        Some(self.mappings.get(medium)?.as_ref()?.iova + (part.as_ptr().addr() - self.start) as u64)
    }
}

enum Channel {
    Pci(Box<Port>),
    Passthrough(Passthrough),
}

/// One poller's ends of the shortcuts.
pub struct Channels {
    /// By medium, each with its count of requests in flight.
    all: Vec<Option<(Channel, u32)>>,
    in_flight: u32,
    /// The key of each request that has ended, and whether it succeeded.
    ended: Vec<(u32, bool)>,
}

impl Channels {
    pub fn new(media: &[Medium]) -> io::Result<Self> {
        let open = |shortcut: &Shortcut| match shortcut {
            Shortcut::Pci(link) => Port::new(link).map(|port| (Channel::Pci(port.into()), 0)),
            Shortcut::Passthrough(namespace) => {
                Passthrough::new(namespace).map(|ring| (Channel::Passthrough(ring), 0))
            }
        };
        let all = media.iter().map(|medium| medium.shortcut().map(open).transpose());
        Ok(Self { all: all.collect::<io::Result<_>>()?, in_flight: 0, ended: Vec::new() })
    }

    /// The rings whose writes may outlast this process.
    pub fn rings(&self) -> impl Iterator<Item = &Arc<WideRing>> {
        self.all.iter().flatten().filter_map(|(channel, _)| match channel {
            Channel::Passthrough(passthrough) => Some(&passthrough.ring),
            Channel::Pci(_) => None,
        })
    }

    /// Queues a read or write of whole sectors, and returns how many requests it has become.
    ///
    /// # Safety
    /// The memory must stay mapped until they have all ended.
    pub unsafe fn push(
        &mut self,
        medium: usize,
        write: bool,
        offset: u64,
        (memory, addresses): (View<'_>, Option<&DriveAddresses>),
        key: u32,
    ) -> u32 {
        let (channel, in_flight) = self.all[medium].as_mut().expect("the medium has a shortcut");
        let iova = addresses.and_then(|addresses| addresses.iova(medium, memory));
        // SAFETY: the caller's promise.
        let requests = unsafe {
            match channel {
                Channel::Pci(port) => port.push(write, offset, memory, iova, key),
                Channel::Passthrough(ring) => ring.push(write, offset, memory, key),
            }
        };
        *in_flight += requests;
        self.in_flight += requests;
        requests
    }

    /// Queues a flush, or returns false if the medium's descriptor should do it. The kernel knows
    /// which drives need none.
    pub fn flush(&mut self, medium: usize, key: u32) -> bool {
        let Some((Channel::Pci(port), in_flight)) = &mut self.all[medium] else { return false };
        port.flush(key);
        *in_flight += 1;
        self.in_flight += 1;
        true
    }

    /// Whether a failed request should be tried on the medium's descriptor. The kernel repeats the
    /// commands that a reset cancels, but not those that were passed through.
    pub fn lacks_retries(&self, medium: usize) -> bool {
        matches!(self.all[medium], Some((Channel::Passthrough(_), _)))
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    /// Sends what is queued, and collects what has ended for [`Self::pop`].
    pub fn poll(&mut self) {
        for (channel, in_flight) in self.all.iter_mut().flatten().filter(|(_, count)| *count > 0) {
            let before = self.ended.len();
            match channel {
                Channel::Pci(port) => port.poll(&mut self.ended),
                Channel::Passthrough(ring) => ring.poll(&mut self.ended),
            }
            let ended = (self.ended.len() - before) as u32;
            *in_flight -= ended;
            self.in_flight -= ended;
        }
        self.ended.reverse();
    }

    /// The key of a request that has ended, and whether it succeeded.
    pub fn pop(&mut self) -> Option<(u32, bool)> {
        self.ended.pop()
    }

    /// For each channel with requests in flight, the descriptor that becomes readable when one
    /// ends, or `None` if the channel must be polled.
    pub fn wakers(&self) -> impl Iterator<Item = Option<RawFd>> {
        let busy = self.all.iter().flatten().filter(|(_, in_flight)| *in_flight > 0);
        busy.map(|(channel, _)| match channel {
            Channel::Passthrough(ring) if !ring.namespace.polled => Some(ring.ring.as_raw_fd()),
            _ => None,
        })
    }
}
