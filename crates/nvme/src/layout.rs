//! How a host lays a queue pair out in its memory.

use crate::memory::Span;
use crate::registers::Stride;
use crate::ring::HostQueue;
use crate::spec::{Command, Completion, PAGE};
use crate::wake::WakeFlags;

/// Where a queue pair's parts lie in its memory.
#[derive(Clone, Copy, Debug)]
pub struct QueueLayout {
    entries: u32,
}

impl QueueLayout {
    /// For rings of `entries` entries.
    pub fn new(entries: u32) -> Self {
        Self { entries }
    }

    /// How many entries each ring has.
    pub fn entries(self) -> u32 {
        self.entries
    }

    /// The bytes that the pair takes, a multiple of 4 KiB.
    pub fn bytes(self) -> usize {
        (self.flags_offset() + WakeFlags::LEN).next_multiple_of(PAGE)
    }

    /// Where the completion ring starts. The submission ring starts at zero.
    pub fn cq_offset(self) -> usize {
        (self.entries as usize * size_of::<Command>()).next_multiple_of(PAGE)
    }

    /// Where the [`WakeFlags`] start.
    pub fn flags_offset(self) -> usize {
        // Clear of the ring's last line and of the line that hardware fetches with it.
        (self.cq_offset() + self.entries as usize * size_of::<Completion>()).next_multiple_of(256)
    }

    /// The host's end of pair `id`, in zeroed `memory`.
    pub fn queue(self, memory: &Span, doorbells: &Span, stride: Stride, id: u16) -> HostQueue {
        HostQueue::new(
            memory.slice(0, self.entries as usize * size_of::<Command>()),
            memory.slice(self.cq_offset(), self.entries as usize * size_of::<Completion>()),
            doorbells.slice(stride.sq_tail(id), 4),
            doorbells.slice(stride.cq_head(id), 4),
        )
    }
}
