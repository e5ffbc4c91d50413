//! The host's end of a queue pair whose controller is on the PCI bus, not on another CPU.

use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::{Span, dma_barrier};
use byway_nvme::registers::{DOORBELLS, Stride};
use byway_nvme::ring::HostQueue;
use byway_nvme::spec::{Command, Completion};

/// A [`HostQueue`] with the barriers that DMA needs.
#[derive(Debug)]
pub struct DriveRings {
    rings: HostQueue,
    /// Whether a doorbell is behind its ring.
    moved: bool,
}

impl DriveRings {
    /// Pair `id`, in zeroed `memory`, with its doorbells in `bar`. `stride` is CAP.DSTRD.
    pub fn new(layout: QueueLayout, memory: &Span, bar: &Span, stride: u32, id: u16) -> Self {
        let doorbells = bar.slice(DOORBELLS as usize, bar.view().len() - DOORBELLS as usize);
        Self { rings: layout.queue(memory, &doorbells, Stride(stride), id), moved: false }
    }

    /// Whether [`push`](Self::push) must wait for a completion.
    pub fn is_full(&self) -> bool {
        self.rings.is_full()
    }

    /// Whether [`pop`](Self::pop) has something to return.
    pub fn is_ready(&self) -> bool {
        self.rings.is_ready()
    }

    /// Adds a command, which the drive sees after [`ring`](Self::ring).
    pub fn push(&mut self, command: &Command) {
        self.rings.push(command);
        self.moved = true;
    }

    /// Writes the doorbells that have changed.
    pub fn ring(&mut self) {
        if std::mem::take(&mut self.moved) {
            // The drive must find the commands, PRP lists and data when it sees the tail, and must not
            // overwrite a completion that we are still reading when it sees the head.
            dma_barrier();
            self.rings.ring();
        }
    }

    /// Takes the next completion.
    pub fn pop(&mut self) -> Option<Completion> {
        if !self.is_ready() {
            return None;
        }
        // The drive wrote the data and the rest of the entry before the phase tag.
        dma_barrier();
        self.moved = true;
        self.rings.pop()
    }
}
