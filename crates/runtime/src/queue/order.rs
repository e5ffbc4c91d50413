//! Syncs that follow other operations.

use std::io;

use rustix::io::Errno;

use super::{Completion, Op, Queue, invalid};
use crate::File;

/// What orders a slot's operation.
#[derive(Debug, Default)]
pub struct Order {
    /// The slots whose syncs wait for it.
    followers: Vec<usize>,
    /// How many operations it waits for.
    awaited: usize,
    is_cancelled: bool,
}

/// The syncs that have not been sent.
#[derive(Debug, Default)]
pub struct Held {
    pub count: usize,
    /// Whether completions are handed out in the order that they came, as a sync's must be.
    pub keeps_order: bool,
    /// Those that wait for nothing more.
    ready: Vec<usize>,
}

impl Queue {
    /// Starts a [`File::sync_data`] that runs once the writes and syncs in the slots `after` have
    /// ended, and so covers them. If one of them fails or is short, it fails with `ECANCELED` instead.
    /// Its completion comes after theirs. A slot that is free, or has a read or a chain, is ignored.
    ///
    /// The queue sends the sync from the first `submit`, poll or wait that finds them ended, before it
    /// hands out their completions.
    pub fn sync_data_after(&mut self, slot: usize, file: &File, after: &[usize]) -> io::Result<()> {
        if let Some(wrong) = after.iter().find(|other| **other == slot || **other >= self.depth()) {
            return Err(invalid(format!("a sync in slot {slot} cannot follow slot {wrong}")));
        }
        self.occupy(slot, file, Op::SyncData, 0, 0)?;
        let counts = |other: &usize| matches!(self.slots[*other].op, Op::Write | Op::SyncData);
        let after: Vec<usize> = after.iter().copied().filter(counts).collect();
        let mut failures = self.finished.iter().filter(|done| !self.has_succeeded(done));
        let is_cancelled = failures.any(|done| after.contains(&done.slot));
        let mut awaited = 0;
        for other in after {
            let is_held = self.slots[other].order.awaited > 0 || self.held.ready.contains(&other);
            if is_held || self.buffers.is_lent(other) {
                self.slots[other].order.followers.push(slot);
                awaited += 1;
            }
        }
        self.slots[slot].order = Order { followers: Vec::new(), awaited, is_cancelled };
        (self.held.count, self.held.keeps_order) = (self.held.count + 1, true);
        if awaited == 0 {
            self.held.ready.push(slot);
            self.send_ready();
        }
        Ok(())
    }

    fn has_succeeded(&self, done: &Completion) -> bool {
        let slot = &self.slots[done.slot];
        done.result.as_ref().is_ok_and(|len| !matches!(slot.op, Op::Write) || *len == slot.len)
    }

    /// Keeps a completion for the caller, and tells the syncs that follow it.
    pub(super) fn finish(&mut self, done: Completion) {
        while let Some(follower) = self.slots[done.slot].order.followers.pop() {
            let has_failed = !self.has_succeeded(&done);
            let order = &mut self.slots[follower].order;
            order.is_cancelled |= has_failed;
            order.awaited -= 1;
            if order.awaited == 0 {
                self.held.ready.push(follower);
            }
        }
        self.finished.push_back(done);
    }

    #[inline(never)]
    pub(super) fn take_in_order(&mut self) -> Option<Completion> {
        self.ring_doorbells();
        self.advance_held();
        let done = self.finished.pop_front();
        self.held.keeps_order = self.held.count > 0 || !self.finished.is_empty();
        done.or_else(|| self.take_hit())
    }

    /// Takes every completion that is ready, and sends the syncs that waited for them.
    #[inline(never)]
    pub(super) fn advance_held(&mut self) {
        loop {
            while let Some(done) = self.pop_any() {
                self.finish(done);
            }
            if !self.send_ready() {
                return;
            }
            self.ring_doorbells();
        }
    }

    /// Returns whether there were any.
    fn send_ready(&mut self) -> bool {
        let were_any = !self.held.ready.is_empty();
        while let Some(slot) = self.held.ready.pop() {
            self.held.count -= 1;
            if self.slots[slot].order.is_cancelled {
                self.finish(Completion { slot, result: Err(Errno::CANCELED.into()) });
            } else {
                let file = self.slots[slot].file.as_ref().expect("a busy slot has a file").share();
                self.send(slot, &file);
            }
        }
        were_any
    }
}
