//! A poller's own queue pair on a held drive.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::Status;
use slab::Slab;

use super::connection::{Connection, IommuMapping};
use super::protocol::Request;
use super::queue::{Action, DriveQueue, Transfer};

/// Memory that has no IOVA on the drive is copied through slots that do.
const BOUNCE_SLOTS: usize = 128;
pub const BOUNCE_SLOT_BYTES: usize = 32 << 10;
/// Marks a tag as the number of a slot, not the identifier of a caller's I/O.
const BOUNCED: u64 = 1 << 32;

/// An I/O through a slot.
#[derive(Debug)]
struct Bounced {
    action: Action,
    offset: u64,
    memory: Span,
    io: u32,
}

/// A queue pair that is polled, and that is made anew after each reset.
#[derive(Debug)]
pub struct PollerQueue {
    pub(crate) holder: Arc<Connection>,
    queue: DriveQueue,
    /// The pair's identifier, while the holder counts it as ours.
    id: Option<u16>,
    /// The count of resets that the pair was made at.
    resets: u32,
    slots: Span,
    slots_iova: u64,
    in_slots: Slab<Bounced>,
    awaiting_slots: VecDeque<Bounced>,
    _mapping: IommuMapping,
}

impl PollerQueue {
    pub fn new(holder: &Arc<Connection>) -> io::Result<Self> {
        let queue_bytes = DriveQueue::bytes(&holder.limits);
        let slot_bytes = BOUNCE_SLOTS * BOUNCE_SLOT_BYTES;
        let (memory, fd) = SharedMemory::create("byway-drive", queue_bytes + slot_bytes)?;
        memory.exclude_from_dumps()?;
        let memory = Span::from(memory);
        let mapping = holder.map(fd.as_fd(), 0, memory.view().len())?;
        let mut this = Self {
            holder: Arc::clone(holder),
            queue: DriveQueue::new(holder.limits, memory.slice(0, queue_bytes), mapping.iova()),
            id: None,
            resets: 0,
            slots: memory.slice(queue_bytes, slot_bytes),
            slots_iova: mapping.iova() + queue_bytes as u64,
            in_slots: Slab::with_capacity(BOUNCE_SLOTS),
            awaiting_slots: VecDeque::new(),
            _mapping: mapping,
        };
        this.create()?;
        Ok(this)
    }

    /// Queues a read or write of `memory`, which must fit a bounce slot unless it has an `iova`.
    pub fn push(&mut self, write: bool, offset: u64, memory: &Span, iova: Option<u64>, io: u32) {
        let (action, len) = (if write { Action::Write } else { Action::Read }, memory.view().len());
        match iova {
            Some(iova) => self.queue.push(Transfer { action, offset, len, iova }, io.into()),
            None => self.awaiting_slots.push_back(Bounced {
                action,
                offset,
                memory: memory.clone(),
                io,
            }),
        }
    }

    /// Queues a flush of the drive's cache.
    pub fn flush(&mut self, io: u32) {
        self.queue.push(Transfer::FLUSH, io.into());
    }

    /// Reports each I/O that has completed, and whether it succeeded, and submits those that wait.
    /// It makes no system call unless the controller needs or has had a reset.
    pub fn poll(&mut self, completed: &mut Vec<(u32, bool)>) {
        self.queue.reap(reporter(&self.slots, &mut self.in_slots, completed));
        if self.holder.status.resets() != self.resets {
            self.recreate();
        } else if self.queue.is_overdue() {
            let _ = self.holder.call::<()>(&Request::Reset { resets: self.resets }, &[]);
            self.recreate();
        }
        while self.in_slots.len() < BOUNCE_SLOTS
            && let Some(bounced) = self.awaiting_slots.pop_front()
        {
            let Bounced { action, offset, ref memory, .. } = bounced;
            let (slot, len) = (self.in_slots.vacant_key(), memory.view().len());
            let at = slot * BOUNCE_SLOT_BYTES;
            if action == Action::Write {
                self.slots.view().slice(at, BOUNCE_SLOT_BYTES).copy_from_view(memory.view());
            }
            self.in_slots.insert(bounced);
            let iova = self.slots_iova + at as u64;
            self.queue.push(Transfer { action, offset, len, iova }, BOUNCED | slot as u64);
        }
        self.queue.submit(reporter(&self.slots, &mut self.in_slots, completed));
    }

    fn recreate(&mut self) {
        self.resets = self.holder.status.resets();
        self.delete();
        if let Err(error) = self.create() {
            tracing::error!(%error, "the drive has failed");
        }
    }

    fn create(&mut self) -> io::Result<()> {
        let (id, resets) =
            self.holder.call(&Request::CreateQueue { iova: self.queue.iova() }, &[])?;
        (self.id, self.resets) = (Some(id), resets);
        self.queue.start(&self.holder.bar, id);
        Ok(())
    }

    fn delete(&mut self) {
        if let Some(id) = self.id.take() {
            // If the holder is gone, so is the block device, and no block can change owners.
            let _ = self.holder.call::<()>(&Request::DeleteQueue { id }, &[]);
            self.queue.stop();
        }
    }
}

impl Drop for PollerQueue {
    fn drop(&mut self) {
        self.delete();
    }
}

/// Turns the end of a transfer into a report, emptying its slot if it has one.
fn reporter<'a>(
    slots: &'a Span,
    in_slots: &'a mut Slab<Bounced>,
    completed: &'a mut Vec<(u32, bool)>,
) -> impl FnMut(u64, Status) + 'a {
    |tag, status| {
        let (mut io, succeeded) = (tag as u32, status == Status::SUCCESS);
        if tag & BOUNCED != 0 {
            let (slot, bounced) = (io as usize, in_slots.remove(io as usize));
            if succeeded && bounced.action == Action::Read {
                let to = bounced.memory.view();
                to.copy_from_view(slots.view().slice(slot * BOUNCE_SLOT_BYTES, to.len()));
            }
            io = bounced.io;
        }
        completed.push((io, succeeded));
    }
}
