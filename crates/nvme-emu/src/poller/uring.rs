//! A poller's io_uring, and the files and buffers that other threads register in it.

#![allow(unsafe_code, reason = "io_uring's queues and buffer registration")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use byway_nvme::memory::Span;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use crate::shortcut::WideRing;

/// The kernel's limits on a ring's tables.
const MAX_BUFFERS: u32 = 1 << 14;
const MAX_FILES: u64 = 1 << 18;

/// What a completion is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// A piece of the block operation with this key, which should move this many bytes.
    Block { key: u32, len: u32 },
    /// A kick from the client with this PASID.
    Kick(u64),
    /// A message in the mailbox.
    Mail,
    /// The removal of a watch, or the end of one that only had to wake the poller.
    Unwatch,
}

impl Tag {
    fn encode(self) -> u64 {
        match self {
            Self::Block { key, len } => (u64::from(key) << 30 | u64::from(len)) << 2,
            Self::Kick(pasid) => pasid << 2 | 1,
            Self::Mail => 2,
            Self::Unwatch => 3,
        }
    }

    pub fn of(completion: &cqueue::Entry) -> Self {
        let value = completion.user_data() >> 2;
        match completion.user_data() & 3 {
            0 => Self::Block { key: (value >> 30) as u32, len: value as u32 & ((1 << 30) - 1) },
            1 => Self::Kick(value),
            2 => Self::Mail,
            _ => Self::Unwatch,
        }
    }
}

/// The one handle through which a ring's queues are used.
pub struct Ring {
    ring: Arc<IoUring>,
    unsubmitted: bool,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        // Completions raise a flag that the poller checks, instead of interrupting it.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(4096)
            .build(256)?;
        Ok(Self { ring: Arc::new(ring), unsubmitted: false })
    }

    /// Queues a request.
    ///
    /// # Safety
    /// The memory and the descriptor that it names must stay valid until its completion is reaped.
    pub unsafe fn push(&mut self, entry: squeue::Entry, tag: Tag) {
        let entry = entry.user_data(tag.encode());
        // SAFETY: `&mut self` makes this the only use of the queue; the caller vouches for the entry.
        while unsafe { self.ring.submission_shared().push(&entry) }.is_err() {
            let _ = self.ring.submit();
        }
        self.unsubmitted = true;
    }

    /// Completes with `tag` each time that `eventfd` is signalled.
    pub fn watch(&mut self, eventfd: BorrowedFd<'_>, tag: Tag) {
        let entry =
            opcode::PollAdd::new(Fd(eventfd.as_raw_fd()), libc::POLLIN as u32).multi(true).build();
        // SAFETY: it names no memory, and the kernel takes its own reference in the `submit` below.
        unsafe { self.push(entry, tag) };
        self.submit();
    }

    /// Ends the next [`wait`](Self::wait) once another ring of this poller's has a completion.
    pub fn wake_on(&mut self, ring: RawFd) {
        // SAFETY: it names no memory, and the poller keeps the other ring for as long as this one.
        unsafe {
            self.push(opcode::PollAdd::new(Fd(ring), libc::POLLIN as u32).build(), Tag::Unwatch)
        };
    }

    pub fn unwatch(&mut self, tag: Tag) {
        // SAFETY: it names neither memory nor a descriptor.
        unsafe { self.push(opcode::PollRemove::new(tag.encode()).build(), Tag::Unwatch) };
    }

    /// Enters the kernel if there are requests to submit or completions to flush.
    #[inline]
    pub fn submit(&mut self) {
        // SAFETY: `&mut self` makes this the only use of the queue.
        let queue = unsafe { self.ring.submission_shared() };
        if self.unsubmitted || queue.taskrun() || queue.cq_overflow() {
            let queued = queue.len();
            drop(queue);
            // What the kernel is too short of memory to take now, it takes on the next round.
            self.unsubmitted = !self.ring.submit().is_ok_and(|taken| taken >= queued);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        // SAFETY: `&mut self` makes this the only use of the queue.
        unsafe { self.ring.completion_shared() }.next()
    }

    /// Sleeps until there is a completion, or for `timeout`. It may return early.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        let _ = match timeout.map(Timespec::from) {
            Some(timeout) => {
                self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout))
            }
            None => self.ring.submit_and_wait(1),
        };
    }
}

#[derive(Clone, Copy, Debug)]
enum Table {
    Files,
    Buffers,
}

/// The tables of all the pollers' rings, kept alike.
pub struct Registry {
    rings: Vec<Arc<IoUring>>,
    /// These hold the files too, but no buffers.
    wide_rings: Vec<Arc<WideRing>>,
    in_use: [Mutex<Slab<()>>; 2],
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Registry").finish_non_exhaustive()
    }
}

impl Registry {
    pub fn new<'r>(
        rings: impl Iterator<Item = &'r Ring>,
        wide_rings: impl Iterator<Item = &'r Arc<WideRing>>,
    ) -> io::Result<Arc<Self>> {
        let rings: Vec<_> = rings.map(|ring| Arc::clone(&ring.ring)).collect();
        let files = getrlimit(Resource::Nofile).current.unwrap_or(MAX_FILES).min(MAX_FILES);
        for ring in &rings {
            ring.submitter().register_files_sparse(files as u32)?;
            ring.submitter().register_buffers_sparse(MAX_BUFFERS)?;
        }
        let wide_rings: Vec<_> = wide_rings.cloned().collect();
        for ring in &wide_rings {
            ring.submitter().register_files_sparse(files as u32)?;
        }
        Ok(Arc::new(Self { rings, wide_rings, in_use: Default::default() }))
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
        let narrow = self.rings.iter().map(|ring| ring.submitter());
        let mut rings = narrow.chain(self.wide_rings.iter().map(|ring| ring.submitter()));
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
    pub index: u32,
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
