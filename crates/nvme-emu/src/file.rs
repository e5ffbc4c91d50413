//! An open file as a window holds it, and how the device relays commands to its file system.

use std::sync::{Arc, OnceLock};

use byway_cache::Misses;
use byway_iommu_model::Access;
use byway_nvme::memory::View;
use rustix::io::Errno;

use crate::file_state::FileState;
use crate::meter::Meter;
use crate::process::{Process, Writer};

/// Something that only the file system can do.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are those of the system calls")]
pub enum FileOp<'a> {
    /// `pread`.
    Read { offset: u64, buffer: View<'a> },
    /// `pwrite`.
    Write { offset: u64, data: View<'a> },
    /// A write at the end of the file.
    Append { data: View<'a> },
    /// `fsync`, or else `fdatasync`.
    Sync { all: bool },
    /// `ftruncate`.
    Resize { size: u64 },
    /// `fallocate`.
    Allocate { mode: u32, offset: u64, len: u64 },
    /// Grows the file to `size` with written zeros.
    PreallocateWritten { size: u64 },
    /// Brings mtime up to date with direct writes. With `recheck`, the file's mode or times are
    /// about to change, and the next write must be checked and dated afresh.
    Stamp { recheck: bool },
}

/// How the shim dealt with a [`FileOp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    /// It is done, and moved this many bytes.
    Done(usize),
    /// An append of `len` bytes is done, and ended at offset `end`.
    #[allow(missing_docs, reason = "described above")]
    Appended { len: usize, end: u64 },
    /// Nothing was done, because the device can now do it: translate the command again.
    Direct,
}

/// One client's open of a file, as the shim offers it to the device.
pub trait KernelFile: Send + Sync + std::fmt::Debug {
    /// Runs an operation whose access the IOMMU has checked. Called off the poller; may block.
    fn execute(&self, op: FileOp<'_>) -> Result<Served, Errno>;

    /// The same for a routed disk's host, which counts as one of the [`processes`](Self::processes).
    fn execute_for(&self, _guest: &Arc<Process>, op: FileOp<'_>) -> Result<Served, Errno> {
        self.execute(op)
    }

    /// Fills all of `buffer` from the page cache if the file is relayed and that needs no
    /// waiting. Returns whether it has. Called on the poller.
    fn read_cached(&self, _offset: u64, _buffer: View<'_>) -> bool {
        false
    }

    /// The same for a read that the device could serve, if the page cache has kept its bytes.
    fn read_clean(&self, _offset: u64, _buffer: View<'_>) -> bool {
        false
    }

    /// Whether the file system is known to be running, so that its own sync would not fail at once.
    /// Called on the poller, for each sync that the device could serve.
    fn is_running(&self) -> bool {
        true
    }

    /// The processes whose exit ends the right to change the file.
    fn processes(&self) -> &[Arc<Process>] {
        &[]
    }
}

/// What a window holds for the device.
#[derive(Debug)]
pub struct Open {
    pub state: Arc<FileState>,
    pub kernel: Box<dyn KernelFile>,
    pub meter: Meter,
    /// Present if its client looks in the read cache first.
    pub misses: OnceLock<Misses>,
    failures_at_open: u64,
    writers: Vec<Writer>,
}

/// A window onto an open file.
pub type Window = byway_iommu_model::Window<Open>;

impl Open {
    pub fn new(
        state: Arc<FileState>,
        kernel: Box<dyn KernelFile>,
        access: Access,
        meter: Meter,
    ) -> Self {
        let writers = kernel.processes().iter().filter(|_| access.allows(Access::APPEND));
        let writers = writers.map(|process| process.writes(&state)).collect();
        let misses = OnceLock::new();
        Self { failures_at_open: state.failures(), state, kernel, meter, misses, writers }
    }

    /// Tells the read cache of a read that the device is serving.
    #[inline(always)]
    pub fn note_read(&self, offset: u64, len: u64, is_in_page_cache: bool) {
        if let Some(misses) = self.misses.get() {
            misses.note(offset, len, is_in_page_cache);
        }
    }

    /// Whether this window is one of the file's dead writers.
    pub fn is_dead_writer(&self) -> bool {
        self.writers.iter().any(|writer| writer.process.is_known_dead())
    }

    /// Fails if a write or a sync of the file has failed since this open.
    pub fn check_durable(&self) -> Result<(), Errno> {
        self.state.check_since(self.failures_at_open)
    }
}
