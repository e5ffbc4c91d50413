//! A poller's own queue pair on a held drive.

#![allow(unsafe_code, reason = "keeps a request's memory until the drive is done with it")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use byway_nvme::memory::{SharedMemory, Span, View};
use byway_nvme::spec::Status;
use slab::Slab;

use super::link::{Link, Mapping};
use super::protocol::Request;
use super::queue::{Action, DriveQueue, Transfer};

/// Memory that the drive cannot reach, such as a bounce buffer, is copied through these slots.
const SLOTS: usize = 128;
const SLOT_BYTES: usize = 32 << 10;
/// Marks a tag as the number of a slot, not the key of a caller's operation.
const STAGED: u64 = 1 << 32;

/// A transfer through a slot.
#[derive(Clone, Copy, Debug)]
struct Staged {
    action: Action,
    offset: u64,
    memory: View<'static>,
    key: u32,
}

/// A queue pair that is polled, and that is made anew after each reset.
#[derive(Debug)]
pub struct Port {
    link: Arc<Link>,
    queue: DriveQueue,
    /// The pair's identifier, while the holder counts it as ours.
    id: Option<u16>,
    /// The count of resets that the pair was made at.
    resets: u32,
    slots: Span,
    slots_iova: u64,
    in_slots: Slab<Staged>,
    waiting: VecDeque<Staged>,
    _mapping: Mapping,
}

impl Port {
    pub fn new(link: &Arc<Link>) -> io::Result<Self> {
        let (queue_bytes, slot_bytes) = (DriveQueue::bytes(&link.limits), SLOTS * SLOT_BYTES);
        let (memory, fd) = SharedMemory::create("byway-drive", queue_bytes + slot_bytes)?;
        memory.exclude_from_dumps()?;
        let memory = Span::from(memory);
        let mapping = link.map(fd.as_fd(), 0, memory.view().len())?;
        let mut port = Self {
            link: Arc::clone(link),
            queue: DriveQueue::new(link.limits, memory.slice(0, queue_bytes), mapping.iova),
            id: None,
            resets: 0,
            slots: memory.slice(queue_bytes, slot_bytes),
            slots_iova: mapping.iova + queue_bytes as u64,
            in_slots: Slab::with_capacity(SLOTS),
            waiting: VecDeque::new(),
            _mapping: mapping,
        };
        port.create()?;
        Ok(port)
    }

    /// Queues a read or write of `memory`, which the drive knows as `iova` if it knows it at all.
    /// Returns how many times [`Self::poll`] will report `key` for it.
    ///
    /// # Safety
    /// The memory must stay mapped until the last of those reports.
    pub unsafe fn push(
        &mut self,
        write: bool,
        offset: u64,
        memory: View<'_>,
        iova: Option<u64>,
        key: u32,
    ) -> u32 {
        let (action, len) = (if write { Action::Write } else { Action::Read }, memory.len());
        if let Some(iova) = iova {
            self.queue.push(Transfer { action, offset, len, iova }, key.into());
            return 1;
        }
        // SAFETY: the caller keeps the memory for as long as the view is kept.
        let memory = unsafe { std::mem::transmute::<View<'_>, View<'static>>(memory) };
        self.waiting.extend((0..len).step_by(SLOT_BYTES).map(|done| {
            let memory = memory.slice(done, SLOT_BYTES.min(len - done));
            Staged { action, offset: offset + done as u64, memory, key }
        }));
        len.div_ceil(SLOT_BYTES) as u32
    }

    /// Queues a flush of the drive's cache, which [`Self::poll`] will report once.
    pub fn flush(&mut self, key: u32) {
        self.queue.push(Transfer::FLUSH, key.into());
    }

    /// Reports each request that has ended, and whether it succeeded, and sends those that wait.
    /// It makes no system call unless the controller needs or has had a reset.
    pub fn poll(&mut self, ended: &mut Vec<(u32, bool)>) {
        self.queue.reap(reporter(&self.slots, &mut self.in_slots, ended));
        if self.link.board.resets() != self.resets {
            self.renew();
        } else if self.queue.is_overdue() {
            let _ = self.link.call::<()>(&Request::Reset { resets: self.resets }, &[]);
            self.renew();
        }
        while self.in_slots.len() < SLOTS
            && let Some(staged @ Staged { action, offset, memory, .. }) = self.waiting.pop_front()
        {
            let slot = self.in_slots.insert(staged);
            if action == Action::Write {
                self.slots.view().slice(slot * SLOT_BYTES, SLOT_BYTES).copy_from_view(memory);
            }
            let (len, iova) = (memory.len(), self.slots_iova + (slot * SLOT_BYTES) as u64);
            self.queue.push(Transfer { action, offset, len, iova }, STAGED | slot as u64);
        }
        self.queue.submit(reporter(&self.slots, &mut self.in_slots, ended));
    }

    fn renew(&mut self) {
        self.resets = self.link.board.resets();
        self.delete();
        if let Err(error) = self.create() {
            tracing::error!(%error, "the drive has failed");
        }
    }

    fn create(&mut self) -> io::Result<()> {
        let (id, resets) =
            self.link.call(&Request::CreateQueue { iova: self.queue.iova() }, &[])?;
        (self.id, self.resets) = (Some(id), resets);
        self.queue.start(&self.link.bar, id);
        Ok(())
    }

    fn delete(&mut self) {
        if let Some(id) = self.id.take() {
            // If the holder is gone, so is the block device, and no block can change owners.
            let _ = self.link.call::<()>(&Request::DeleteQueue { id }, &[]);
            self.queue.stop();
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.delete();
    }
}

/// Turns the end of a transfer into a report, emptying its slot if it has one.
fn reporter<'a>(
    slots: &'a Span,
    in_slots: &'a mut Slab<Staged>,
    ended: &'a mut Vec<(u32, bool)>,
) -> impl FnMut(u64, Status) + 'a {
    |tag, status| {
        let (mut key, succeeded) = (tag as u32, status == Status::SUCCESS);
        if tag & STAGED != 0 {
            let (slot, staged) = (key as usize, in_slots.remove(key as usize));
            if succeeded && staged.action == Action::Read {
                let bytes = slots.view().slice(slot * SLOT_BYTES, staged.memory.len());
                staged.memory.copy_from_view(bytes);
            }
            key = staged.key;
        }
        ended.push((key, succeeded));
    }
}
