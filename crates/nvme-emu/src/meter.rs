//! Counting an open file's commands, with no cache line written by two pollers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use byway_nvme::traffic::{Latency, Traffic};
use parking_lot::Mutex;

/// How a command is counted.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Read,
    Write,
    Other,
}

#[derive(Debug, Default)]
#[repr(align(128))]
struct Part {
    /// Commands and their bytes, for each kind.
    kinds: [[AtomicU64; 2]; 3],
    latency: Mutex<Latency>,
}

/// The traffic through one window. Clones show the same counts.
#[derive(Clone, Debug)]
pub struct Meter {
    /// One for each poller, and then one for relayed commands.
    parts: Arc<[Part]>,
}

impl Meter {
    pub(crate) fn new(pollers: usize) -> Self {
        Self { parts: (0..=pollers).map(|_| Part::default()).collect() }
    }

    /// Counts a command that a poller serves from the medium. Only that poller may call it.
    #[inline]
    pub(crate) fn count_direct(&self, poller: usize, kind: Kind, moved: u64) {
        for (count, more) in self.parts[poller].kinds[kind as usize].iter().zip([1, moved]) {
            count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }

    pub(crate) fn count_relayed(&self, kind: Kind, moved: u64) {
        let part = &self.parts[self.parts.len() - 1];
        for (count, more) in part.kinds[kind as usize].iter().zip([1, moved]) {
            count.fetch_add(more, Relaxed);
        }
    }

    /// Adds a sample that stands for `commands` commands, unless the meter is being read.
    pub(crate) fn time(&self, poller: usize, latency: Duration, commands: u64) {
        if let Some(mut histogram) = self.parts[poller].latency.try_lock() {
            histogram.record(latency, commands);
        }
    }

    /// The traffic so far.
    pub fn read(&self) -> Traffic {
        let mut total = Traffic::default();
        for (index, part) in self.parts.iter().enumerate() {
            let counts =
                |kind: Kind| part.kinds[kind as usize].each_ref().map(|count| count.load(Relaxed));
            let [[reads, read_bytes], [writes, written_bytes], [others, _]] =
                [Kind::Read, Kind::Write, Kind::Other].map(counts);
            let (ops, is_relayed) = (reads + writes + others, index == self.parts.len() - 1);
            let (direct_ops, kernel_ops) = if is_relayed { (0, ops) } else { (ops, 0) };
            let latency = part.latency.lock().clone();
            total += &Traffic {
                reads,
                read_bytes,
                writes,
                written_bytes,
                direct_ops,
                kernel_ops,
                latency,
            };
        }
        total
    }
}
