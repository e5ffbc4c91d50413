//! A completion queue and the submission queues that feed it, which a poller serves as one.

mod journal;
mod sampler;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::Sender;

use byway_nvme::memory::Span;
use byway_nvme::ring::{DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Completion, Status};
use byway_nvme::wake::WakeFlags;

pub use self::journal::{Journal, Journals};
pub use self::sampler::Sample;
use self::sampler::Sampler;
use crate::client::Client;
use crate::client::health::Usage;
use crate::dma::ClientMemory;
use crate::failure::{self, Failure, Outcome};
use crate::share::Cost;
use crate::sys::Interrupter;

/// The right to post one command's completion, whose entry in the completion queue is reserved.
#[derive(Clone, Copy, Debug)]
pub struct Permit {
    /// The queue group's key in its poller.
    pub group: u32,
    pub sq: u16,
    pub cid: u16,
    /// Its place in the journal, if there is one.
    slot: u16,
}

/// A submission queue.
#[derive(Debug)]
pub struct Sq {
    ring: DeviceSq,
    /// Commands taken and not completed.
    started: u32,
    /// The controller that is deleting it, and waits for it to drain.
    deleter: Option<Sender<Sq>>,
    /// After a bad doorbell value it is not read again.
    stopped: bool,
    /// With a shadow doorbell: the tail past which the host must ring the real one.
    event_index: Option<Span>,
    _memory: Arc<ClientMemory>,
}

impl Sq {
    pub fn new(ring: DeviceSq, memory: Arc<ClientMemory>) -> Self {
        Self { ring, started: 0, deleter: None, stopped: false, event_index: None, _memory: memory }
    }

    /// Moves to a shadow doorbell, in memory that its group keeps.
    pub fn move_doorbell(&mut self, doorbell: Span) {
        self.ring.move_doorbell(doorbell);
    }

    /// Gives it the event index that goes with its shadow doorbell.
    pub fn set_event_index(&mut self, event_index: Span) {
        self.event_index = Some(event_index);
    }
}

/// One completion queue, its submission queues, and the state of their polling.
#[derive(Debug)]
pub struct QueueGroup {
    pub id: u16,
    cq: DeviceCq,
    sqs: Vec<Sq>,
    journal: Option<Box<Journal>>,
    /// The submission queue that commands are being taken from.
    current: usize,
    vector: Option<u16>,
    flags: Option<WakeFlags>,
    /// Commands to try again, before any new ones.
    pub deferred: VecDeque<(Permit, Command)>,
    /// Whether there are completions that the host has not been told of.
    posted: bool,
    /// Whether it has had work since the poller last looked for idle groups.
    pub used: bool,
    /// Whether the poller has stopped looking at its doorbells.
    pub parked: bool,
    /// What `flags` last said of worker threads, and of the poller's CPU.
    delegated: bool,
    cpu: u32,
    pub sampler: Sampler,
    pub client: Arc<Client>,
    pub usage: Arc<Usage>,
    /// Whether `flags` are the controller's own, and say nothing of the host.
    pub interrupts_always: bool,
    _memory: Vec<Arc<ClientMemory>>,
    _shadows: Option<[Arc<ClientMemory>; 2]>,
}

impl QueueGroup {
    /// `memory` is whatever `cq` and `flags` lie in.
    pub fn new(
        client: Arc<Client>,
        id: u16,
        cq: DeviceCq,
        vector: Option<u16>,
        flags: Option<WakeFlags>,
        memory: Vec<Arc<ClientMemory>>,
    ) -> Self {
        Self {
            id,
            cq,
            sqs: Vec::new(),
            journal: None,
            current: 0,
            vector,
            flags,
            deferred: VecDeque::new(),
            posted: false,
            used: true,
            parked: false,
            delegated: false,
            sampler: Sampler::default(),
            cpu: u32::MAX,
            client,
            usage: Arc::default(),
            interrupts_always: false,
            _memory: memory,
            _shadows: None,
        }
    }

    /// Moves to a shadow doorbell.
    pub fn move_doorbell(&mut self, doorbell: Span) {
        self.cq.move_doorbell(doorbell);
    }

    /// Keeps whatever its own and its queues' shadow doorbells lie in.
    pub fn hold_shadows(&mut self, memory: [Arc<ClientMemory>; 2]) {
        self._shadows = Some(memory);
    }

    /// Records its commands from now on. It must have the submission queues of any that are unfinished.
    pub fn keep(&mut self, journal: Journal) {
        for sq in &mut self.sqs {
            sq.started +=
                journal.unfinished.iter().filter(|(_, id)| *id == sq.ring.id()).count() as u32;
        }
        self.cq.readmit(journal.unfinished.len() as u32);
        self.journal = Some(Box::new(journal));
    }

    pub fn add_sq(&mut self, sq: Sq) {
        self.sqs.push(sq);
    }

    pub fn remove_sq(&mut self, id: u16, reply: Sender<Sq>) {
        if let Some(at) = self.sqs.iter().position(|sq| sq.ring.id() == id) {
            self.sqs[at].deleter = Some(reply);
            self.release_if_drained(at);
        }
    }

    /// Whether [`is_aborted`](Self::is_aborted) holds for any command.
    #[inline]
    pub fn is_deleting(&self) -> bool {
        self.sqs.iter().any(|sq| sq.deleter.is_some())
    }

    /// Whether a command should end early, because its queue is being deleted.
    pub fn is_aborted(&self, permit: Permit) -> bool {
        self.sqs.iter().any(|sq| sq.ring.id() == permit.sq && sq.deleter.is_some())
    }

    #[cold]
    fn release_if_drained(&mut self, at: usize) {
        if self.sqs[at].started == 0 {
            let mut sq = self.sqs.remove(at);
            if let Some(reply) = sq.deleter.take() {
                let _ = reply.send(sq);
            }
        }
    }

    /// How many commands, up to `limit`, [`take`](Self::take) can now give. Each call offers those
    /// of the next submission queue that has any.
    #[inline]
    pub fn ready(&mut self, mut limit: u32) -> u32 {
        if let Some(journal) = &self.journal {
            if !journal.unfinished.is_empty() {
                return limit.min(journal.unfinished.len() as u32);
            }
            limit = limit.min(journal.room());
        }
        for _ in 0..self.sqs.len() {
            self.current = if self.current + 1 < self.sqs.len() { self.current + 1 } else { 0 };
            let sq = &mut self.sqs[self.current];
            let pending = sq.ring.pending();
            if pending == Ok(0)
                || sq.stopped
                || sq.deleter.is_some()
                || self.client.fatal.load(Relaxed)
            {
                continue;
            }
            if let Ok(count) = pending.and_then(|pending| self.cq.room(pending.min(limit))) {
                sq.ring.prefetch(count);
                return count;
            }
            sq.stopped = true;
            self.client.health.lock().note_bad_doorbell();
        }
        0
    }

    #[inline(always)]
    pub fn take(&mut self, key: usize) -> (Permit, Command) {
        if let Some(journal) = &mut self.journal
            && let Some((slot, sq)) = journal.unfinished.pop_front()
        {
            let command = journal.command(slot);
            return (Permit { group: key as u32, sq, cid: command.cid, slot }, command);
        }
        let sq = &mut self.sqs[self.current];
        let command = sq.ring.take();
        let slot = self.journal.as_mut().map_or(0, |journal| journal.take(sq.ring.id(), &command));
        sq.started += 1;
        self.usage.note(&command);
        self.cq.reserve();
        let permit = Permit { group: key as u32, sq: sq.ring.id(), cid: command.cid, slot };
        self.sampler.on_take(permit, &command);
        (permit, command)
    }

    /// Posts a completion. The host may not notice before [`notify`](Self::notify).
    #[inline(always)]
    pub fn complete(&mut self, permit: Permit, outcome: Outcome) {
        self.post(permit, failure::encode(outcome));
    }

    /// Posts a completion whose result need not be an `errno` when it fails.
    #[inline(always)]
    pub fn post(&mut self, permit: Permit, fields: (Status, u64)) {
        self.post_with_flags(permit, fields, 0);
    }

    /// Posts the completion of a relayed command. A client that opens files is told so.
    pub fn complete_relayed(&mut self, permit: Permit, outcome: Outcome) {
        let flags = if self.client.namespaces.shape().is_none() { Completion::RELAYED } else { 0 };
        self.post_with_flags(permit, failure::encode(outcome), flags);
    }

    #[inline(always)]
    fn post_with_flags(&mut self, permit: Permit, (status, result): (Status, u64), flags: u16) {
        let at = self
            .sqs
            .iter()
            .position(|sq| sq.ring.id() == permit.sq)
            .expect("a queue outlives its commands");
        let sq = &mut self.sqs[at];
        let post = |cq: &mut DeviceCq| {
            cq.post(permit.sq, sq.ring.head(), permit.cid, Status(status.0 | flags), result)
        };
        match &mut self.journal {
            None => post(&mut self.cq),
            // It stays in the journal, for the next daemon.
            Some(_) if (status, result) == failure::encode(Err(Failure::DISK_CLOSED)) => {
                self.cq.unreserve()
            }
            Some(journal) => journal.complete(permit.slot, &mut self.cq, post),
        }
        self.posted = true;
        self.sampler.on_completion(permit);
        if status != Status::SUCCESS {
            self.client.health.lock().note_error(permit.sq, permit.cid, status);
            self.client.budgets.count_error(result);
        }
        sq.started -= 1;
        if sq.deleter.is_some() {
            self.release_if_drained(at);
        }
    }

    /// Interrupts the host if it has new completions and is not polling for them. Returns whether
    /// it has any.
    #[inline]
    pub fn notify(&mut self, interrupter: &Interrupter) -> bool {
        let posted = std::mem::take(&mut self.posted);
        if posted
            && let Some(vector) = self.vector
            && (self.interrupts_always
                || self.flags.as_ref().is_none_or(WakeFlags::host_needs_interrupt))
        {
            self.client.interrupt(interrupter, vector);
        }
        posted
    }

    /// Runs `turn`, and returns the cost of the standard reads and writes that it took.
    pub fn measure(&mut self, turn: impl FnOnce(&mut Self)) -> Cost {
        let (mut before, mut after) = ([0; 4], [0; 4]);
        self.usage.add_to(&mut before);
        turn(self);
        self.usage.add_to(&mut after);
        let [read, written, reads, writes] = std::array::from_fn(|at| after[at] - before[at]);
        let bytes = ((read + written) << self.client.namespaces.block_shift()) as usize;
        Cost { commands: (reads + writes) as u32, bytes, chain_ns: 0 }
    }

    /// Commands taken and not completed.
    pub fn in_flight(&self) -> u32 {
        self.cq.reserved()
    }

    #[inline]
    pub fn host_is_on(&self, cpu: u32) -> bool {
        self.flags.as_ref().is_some_and(|flags| flags.host_is_on(cpu))
    }

    /// Tells the host whether a thread other than the poller is working for it.
    pub fn set_delegated(&mut self, delegated: bool) {
        if std::mem::replace(&mut self.delegated, delegated) != delegated
            && let Some(flags) = &self.flags
        {
            flags.set_delegated(delegated);
        }
    }

    /// Tells the host where its poller runs.
    #[inline]
    pub fn set_device_cpu(&mut self, cpu: u32) {
        if self.cpu != cpu
            && let Some(flags) = &self.flags
        {
            self.cpu = cpu;
            flags.set_device_cpu(cpu);
        }
    }

    /// Stops polling until the host kicks, if the host knows how and has nothing waiting.
    pub fn try_park(&mut self) -> bool {
        let Some(flags) = &self.flags else { return false };
        for sq in &self.sqs {
            if let Some(index) = &sq.event_index {
                index.store(0, sq.ring.head().into(), Release);
            }
        }
        flags.device_sleeps();
        let empty = self.client.fatal.load(Relaxed)
            || self.sqs.iter().all(|sq| sq.stopped || sq.ring.pending() == Ok(0));
        let is_resuming = self.journal.as_ref().is_some_and(|it| !it.unfinished.is_empty());
        self.parked = empty && self.deferred.is_empty() && !is_resuming;
        if !self.parked {
            flags.device_wakes();
        }
        self.parked
    }

    pub fn was_kicked(&self) -> bool {
        self.flags.as_ref().is_some_and(WakeFlags::device_was_kicked)
    }

    /// Returns whether it was parked.
    pub fn unpark(&mut self) -> bool {
        self.used = true;
        let parked = std::mem::take(&mut self.parked);
        if parked && let Some(flags) = &self.flags {
            flags.device_wakes();
        }
        parked
    }
}
