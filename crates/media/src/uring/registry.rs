//! The files and buffers that are registered in every poller's ring.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use byway_nvme::memory::Span;
use io_uring::IoUring;
use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use super::PassthroughRing;
use crate::{Backend, Ring};

/// The kernel's limits on a ring's tables.
const MAX_BUFFERS: u32 = 1 << 14;
const MAX_FILES: u64 = 1 << 18;

#[derive(Clone, Copy, Debug)]
enum Table {
    Files,
    Buffers,
}

/// The tables of all the pollers' rings, kept alike.
pub struct Registry {
    rings: Vec<Arc<IoUring>>,
    /// These hold the files too, but no buffers.
    passthrough_rings: RwLock<Vec<Weak<PassthroughRing>>>,
    has_tables: AtomicBool,
    in_use: [Mutex<Slab<()>>; 2],
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Registry").finish_non_exhaustive()
    }
}

impl Registry {
    /// For the pollers' `rings`, which get their tables with the first [`add`](Self::add).
    pub fn new<'r>(rings: impl Iterator<Item = &'r Ring>) -> Arc<Self> {
        let rings = rings.map(|it| Arc::clone(&it.ring)).collect();
        let (passthrough_rings, has_tables, in_use) = Default::default();
        Arc::new(Self { rings, passthrough_rings, has_tables, in_use })
    }

    /// Prepares for a medium that [uses rings](crate::Medium::uses_rings). Callers take turns.
    pub fn add(&self, backend: &Backend) -> io::Result<()> {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(MAX_FILES).min(MAX_FILES) as u32;
        if !self.has_tables() {
            for ring in self.rings.iter().map(|ring| ring.submitter()) {
                // An earlier try may have got this far.
                let _ = (ring.unregister_files(), ring.unregister_buffers());
                ring.register_files_sparse(files)?;
                ring.register_buffers_sparse(MAX_BUFFERS)?;
            }
            self.has_tables.store(true, Release);
        }
        if let Some(ring) = backend.ring() {
            // The files that are held already are on other media, which it never writes.
            ring.submitter().register_files_sparse(files)?;
            let mut rings = self.passthrough_rings.write();
            rings.retain(|ring| ring.strong_count() > 0);
            rings.push(Arc::downgrade(ring));
        }
        Ok(())
    }

    /// Whether anything can be registered.
    pub fn has_tables(&self) -> bool {
        self.has_tables.load(Acquire)
    }

    /// Makes every ring hold `file` open. A dead process's ring lets go only after its I/O ends.
    pub fn file(self: &Arc<Self>, file: BorrowedFd<'_>) -> io::Result<Registration> {
        let registration = self.reserve(Table::Files);
        self.set_file(registration.index, file.as_raw_fd())?;
        Ok(registration)
    }

    /// Pins `memory` in every ring, so that I/O to it need not.
    pub fn buffer(self: &Arc<Self>, memory: &Span) -> io::Result<Registration> {
        let registration = self.reserve(Table::Buffers);
        self.set_buffer(registration.index, memory.view().as_ptr(), memory.view().len())?;
        Ok(registration)
    }

    fn reserve(self: &Arc<Self>, table: Table) -> Registration {
        let index = self.in_use[table as usize].lock().insert(()) as u32;
        Registration { registry: Arc::clone(self), table, index }
    }

    fn set_file(&self, index: u32, fd: i32) -> io::Result<()> {
        let passthrough: Vec<_> =
            self.passthrough_rings.read().iter().filter_map(Weak::upgrade).collect();
        let plain = self.rings.iter().map(|ring| ring.submitter());
        let mut rings = plain.chain(passthrough.iter().map(|ring| ring.submitter()));
        rings.try_for_each(|ring| ring.register_files_update(index, &[fd]).map(drop))
    }

    fn set_buffer(&self, index: u32, start: *mut u8, len: usize) -> io::Result<()> {
        let buffer = [libc::iovec { iov_base: start.cast(), iov_len: len }];
        // SAFETY: the kernel pins the pages, and touches them only for requests that name them.
        self.rings.iter().try_for_each(|ring| unsafe {
            ring.submitter().register_buffers_update(index, &buffer, None)
        })
    }
}

/// An entry in every ring's table, cleared on drop.
#[derive(Debug)]
pub struct Registration {
    registry: Arc<Registry>,
    table: Table,
    index: u32,
}

impl Registration {
    pub(crate) fn index(&self) -> u32 {
        self.index
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = match self.table {
            Table::Files => self.registry.set_file(self.index, -1),
            Table::Buffers => self.registry.set_buffer(self.index, std::ptr::null_mut(), 0),
        };
        self.registry.in_use[self.table as usize].lock().remove(self.index as usize);
    }
}
