//! The two ends of NVMe's submission and completion rings (section 4.1).
//!
//! The host's end trusts the device. The device's ends trust nothing that they read.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::memory::{LINE, Span};
use crate::spec::{Command, Completion, Status};

const COMMAND: usize = size_of::<Command>();
const COMPLETION: usize = size_of::<Completion>();
/// Where a completion's last dword, which holds the phase tag, starts.
const TAG: usize = 12;

/// A position in a ring, with the phase tag of the present pass.
#[derive(Debug)]
struct Cursor {
    index: u32,
    entries: u32,
    phase: bool,
}

impl Cursor {
    fn new(ring: &Span, entry: usize) -> Self {
        Self { index: 0, entries: (ring.view().len() / entry) as u32, phase: true }
    }

    #[inline]
    fn offset(&self, entry: usize) -> usize {
        self.index as usize * entry
    }

    #[inline]
    fn advance(&mut self) {
        self.index += 1;
        if self.index == self.entries {
            self.index = 0;
            self.phase = !self.phase;
        }
    }

    /// The index, plus the ring's size in every other pass.
    #[inline]
    fn position(&self) -> u32 {
        self.index + if self.phase { 0 } else { self.entries }
    }

    /// Goes to where `steps` calls of `advance` lead from the start.
    fn seek(&mut self, steps: u64) {
        let entries = u64::from(self.entries);
        (self.index, self.phase) = ((steps % entries) as u32, (steps / entries).is_multiple_of(2));
    }

    /// Whether the entry here of a completion ring is of the present pass.
    #[inline]
    fn is_posted(&self, cq: &Span) -> bool {
        // Pairs with the store in `DeviceCq::post`: the entry and its data come before the tag.
        (cq.load(self.offset(COMPLETION) + TAG, Acquire) >> 16 & 1 == 1) == self.phase
    }

    /// How many steps ahead `index` is.
    #[inline]
    fn until(&self, index: u32) -> u32 {
        if index >= self.index { index - self.index } else { index + self.entries - self.index }
    }
}

/// The host's end of a queue pair.
#[derive(Debug)]
pub struct HostQueue {
    sq: Span,
    cq: Span,
    sq_doorbell: Span,
    cq_doorbell: Span,
    tail: Cursor,
    head: Cursor,
    rung_tail: u32,
    rung_head: u32,
    outstanding: u32,
}

impl HostQueue {
    /// Takes a submission ring, a zeroed completion ring of as many entries, and their doorbells.
    pub fn new(sq: Span, cq: Span, sq_doorbell: Span, cq_doorbell: Span) -> Self {
        let (tail, head) = (Cursor::new(&sq, COMMAND), Cursor::new(&cq, COMPLETION));
        assert_eq!(tail.entries, head.entries);
        Self {
            sq,
            cq,
            sq_doorbell,
            cq_doorbell,
            tail,
            head,
            rung_tail: 0,
            rung_head: 0,
            outstanding: 0,
        }
    }

    /// How many commands have been pushed and not yet popped.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    /// Whether [`push`](Self::push) must wait for a completion.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.outstanding + 1 == self.tail.entries
    }

    /// Adds a command, which the device sees after [`ring`](Self::ring). Panics when full.
    #[inline(always)]
    pub fn push(&mut self, command: &Command) {
        assert!(!self.is_full(), "the submission queue is full");
        self.sq.view().write(self.tail.offset(COMMAND), command);
        self.tail.advance();
        self.outstanding += 1;
    }

    /// Writes the doorbells that have changed. Returns whether there were new commands.
    #[inline]
    pub fn ring(&mut self) -> bool {
        if self.rung_head != self.head.index {
            self.rung_head = self.head.index;
            // Pairs with the load in `DeviceCq::room`: we have read the entries that it reuses.
            self.cq_doorbell.store(0, self.rung_head, Release);
        }
        let fresh = self.rung_tail != self.tail.index;
        if fresh {
            self.rung_tail = self.tail.index;
            // Pairs with the load in `DeviceSq::pending`: the commands and their data come first.
            self.sq_doorbell.store(0, self.rung_tail, Release);
        }
        fresh
    }

    /// Whether [`pop`](Self::pop) has something to return.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.head.is_posted(&self.cq)
    }

    /// Takes the next completion.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        self.is_ready().then(|| {
            let completion = self.cq.view().read(self.head.offset(COMPLETION));
            self.head.advance();
            self.outstanding = self.outstanding.saturating_sub(1);
            completion
        })
    }
}

/// The host wrote a doorbell value that is not an index into its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("doorbell value {0:#x} is outside its queue")]
pub struct BadDoorbell(pub u32);

/// The device's end of a submission queue.
#[derive(Debug)]
pub struct DeviceSq {
    ring: Span,
    doorbell: Span,
    head: Cursor,
    id: u16,
}

impl DeviceSq {
    /// Takes a ring and its doorbell, which it resets.
    pub fn new(id: u16, ring: Span, doorbell: Span) -> Self {
        doorbell.store(0, 0, Release);
        Self::after(0, id, ring, doorbell)
    }

    /// Takes over a queue in use, from which so many commands have been `taken`.
    pub fn after(taken: u64, id: u16, ring: Span, doorbell: Span) -> Self {
        let mut head = Cursor::new(&ring, COMMAND);
        head.seek(taken);
        Self { head, ring, doorbell, id }
    }

    /// Carries the doorbell's value over to another place, and reads it there from now on.
    pub fn move_doorbell(&mut self, to: Span) {
        to.store(0, self.doorbell.load(0, Acquire), Release);
        self.doorbell = to;
    }

    /// The queue's identifier.
    #[inline]
    pub fn id(&self) -> u16 {
        self.id
    }

    /// The index of the next command.
    #[inline]
    pub fn head(&self) -> u16 {
        self.head.index as u16
    }

    /// How many commands are waiting.
    #[inline]
    pub fn pending(&self) -> Result<u32, BadDoorbell> {
        // The next entry's cache miss then overlaps the doorbell's.
        self.prefetch(1);
        // Pairs with the store in `HostQueue::ring`.
        let tail = self.doorbell.load(0, Acquire);
        if tail < self.head.entries { Ok(self.head.until(tail)) } else { Err(BadDoorbell(tail)) }
    }

    /// Starts fetching the next `count` entries, up to the end of the ring.
    #[inline]
    pub fn prefetch(&self, count: u32) {
        let (ring, offset) = (self.ring.view(), self.head.offset(COMMAND));
        ring.slice(offset, ring.len() - offset).prefetch(count as usize * LINE);
    }

    /// Copies out one of the commands that [`pending`](Self::pending) counted.
    #[inline]
    pub fn take(&mut self) -> Command {
        let command = self.ring.view().read(self.head.offset(COMMAND));
        self.head.advance();
        command
    }
}

/// The device's end of a completion queue.
#[derive(Debug)]
pub struct DeviceCq {
    ring: Span,
    doorbell: Span,
    tail: Cursor,
    /// Free entries as of the last load of the doorbell, less those reserved since.
    free: u32,
    reserved: u32,
}

impl DeviceCq {
    /// Takes a ring and its doorbell, which it resets.
    pub fn new(ring: Span, doorbell: Span) -> Self {
        doorbell.store(0, 0, Release);
        let queue = Self::in_use(ring, doorbell);
        Self { free: queue.tail.entries - 1, ..queue }
    }

    /// Takes over a queue in use. [`seek`](Self::seek) to where it was.
    pub fn in_use(ring: Span, doorbell: Span) -> Self {
        Self { free: 0, tail: Cursor::new(&ring, COMPLETION), ring, doorbell, reserved: 0 }
    }

    /// Where the next completion goes, with its phase.
    #[inline]
    pub fn position(&self) -> u32 {
        self.tail.position()
    }

    /// Goes to an earlier device's [`position`](Self::position).
    pub fn seek(&mut self, position: u32) {
        self.tail.seek(position.into());
    }

    /// Moves past the next entry if an earlier device has posted it, and returns whether it has.
    pub fn skip_posted(&mut self) -> bool {
        let is_posted = self.tail.is_posted(&self.ring);
        if is_posted {
            self.tail.advance();
        }
        is_posted
    }

    /// Reserves entries for commands that an earlier device had reserved them for.
    pub fn readmit(&mut self, commands: u32) {
        (self.reserved, self.free) = (self.reserved + commands, 0);
    }

    /// Gives up the entry of a command that a later device is to complete.
    pub fn unreserve(&mut self) {
        self.reserved -= 1;
    }

    /// Carries the doorbell's value over to another place, and reads it there from now on.
    pub fn move_doorbell(&mut self, to: Span) {
        to.store(0, self.doorbell.load(0, Acquire), Release);
        self.doorbell = to;
    }

    /// How many of `wanted` more commands would have an entry to complete into.
    #[inline]
    pub fn room(&mut self, wanted: u32) -> Result<u32, BadDoorbell> {
        if self.free < wanted {
            // Pairs with the store in `HostQueue::ring`.
            let head = self.doorbell.load(0, Acquire);
            if head >= self.tail.entries {
                return Err(BadDoorbell(head));
            }
            let empty = self.tail.until(head).checked_sub(1).unwrap_or(self.tail.entries - 1);
            self.free = empty.saturating_sub(self.reserved);
        }
        Ok(self.free.min(wanted))
    }

    /// Reserves one of the entries that [`room`](Self::room) counted for a command.
    #[inline]
    pub fn reserve(&mut self) {
        self.free -= 1;
        self.reserved += 1;
    }

    /// How many commands have an entry reserved and have not completed.
    #[inline]
    pub fn reserved(&self) -> u32 {
        self.reserved
    }

    /// Completes a command into its reserved entry.
    #[inline]
    pub fn post(&mut self, sq_id: u16, sq_head: u16, cid: u16, status: Status, result: u64) {
        let offset = self.tail.offset(COMPLETION);
        let body =
            [result as u32, (result >> 32) as u32, u32::from(sq_id) << 16 | u32::from(sq_head)];
        self.ring.view().write(offset, &body);
        // Do Not Retry: the same command would fail the same way.
        let dnr = u32::from(status.0 & !Completion::RELAYED != 0) << 31;
        let tag =
            dnr | u32::from(status.0) << 17 | u32::from(self.tail.phase) << 16 | u32::from(cid);
        // Pairs with the load in `Cursor::is_posted`.
        self.ring.store(offset + TAG, tag, Release);
        self.tail.advance();
        self.reserved -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::SharedMemory;

    fn pair(entries: usize) -> (HostQueue, DeviceSq, DeviceCq, Span) {
        let memory = Span::from(SharedMemory::private(8192).unwrap());
        let (sq, cq) = (memory.slice(0, entries * 64), memory.slice(4096, entries * 16));
        let (tail, head) = (memory.slice(8000, 4), memory.slice(8004, 4));
        let host = HostQueue::new(sq.clone(), cq.clone(), tail.clone(), head.clone());
        (host, DeviceSq::new(1, sq, tail.clone()), DeviceCq::new(cq, head), tail)
    }

    #[test]
    fn every_command_completes_once_through_many_wraps() {
        for entries in [2, 3, 8] {
            let (mut host, mut sq, mut cq, _) = pair(entries);
            let (mut sent, mut seen) = (0, 0);
            while seen < 1000 {
                while !host.is_full() {
                    host.push(&Command { cid: sent, ..Command::default() });
                    sent += 1;
                }
                host.ring();
                for _ in 0..cq.room(sq.pending().unwrap()).unwrap().min(2) {
                    cq.reserve();
                    let cid = sq.take().cid;
                    cq.post(1, sq.head(), cid, Status::SUCCESS, cid.into());
                }
                while let Some(completion) = host.pop() {
                    assert_eq!((completion.cid, completion.result), (seen, seen.into()));
                    seen += 1;
                }
            }
        }
    }

    #[test]
    fn a_doorbell_outside_the_ring_is_refused() {
        let (_, sq, _, tail) = pair(8);
        for value in [8, u32::MAX] {
            tail.store(0, value, Release);
            assert_eq!(sq.pending(), Err(BadDoorbell(value)));
        }
    }
}
