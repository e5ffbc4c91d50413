//! A completion queue and the submission queues that feed it: what a poller takes turns among.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::Sender;

use byway_nvme::memory::Span;
use byway_nvme::ring::{DeviceCq, DeviceSq};
use byway_nvme::spec::{Command, Status};
use byway_nvme::wake::WakeFlags;

use super::chain::Chains;
use super::fair::Account;
use super::probe::Probe;
use crate::Client;
use crate::client::health::Usage;
use crate::dma::ClientMemory;
use crate::failure::{self, Outcome};
use crate::interrupt::Interrupter;
use crate::share::Work;

/// Where a command's completion goes. Its entry in the completion queue is already reserved.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// The lane's key in its poller.
    pub lane: u32,
    pub sq: u16,
    pub cid: u16,
    /// Bits of the status field to set beside the status.
    pub marks: u16,
}

/// A submission queue.
#[derive(Debug)]
pub struct Sq {
    ring: DeviceSq,
    /// Commands taken and not completed.
    started: u32,
    /// Who waits for the queue to drain.
    leaving: Option<Sender<Sq>>,
    /// After a bad doorbell value it is not read again.
    stopped: bool,
    /// With a shadow doorbell: the tail past which the host must ring the real one.
    event_index: Option<Span>,
    _memory: Arc<ClientMemory>,
}

impl Sq {
    pub fn new(ring: DeviceSq, memory: Arc<ClientMemory>) -> Self {
        Self { ring, started: 0, leaving: None, stopped: false, event_index: None, _memory: memory }
    }

    /// Moves to a shadow doorbell, in memory that its lane keeps.
    pub fn shadow(&mut self, doorbell: Span, event_index: Span) {
        self.ring.move_doorbell(doorbell);
        self.event_index = Some(event_index);
    }
}

/// One completion queue, its submission queues, and the state of their polling.
#[derive(Debug)]
pub struct Lane {
    pub id: u16,
    cq: DeviceCq,
    sqs: Vec<Sq>,
    /// The submission queue whose turn it is.
    turn: usize,
    vector: Option<u16>,
    flags: Option<WakeFlags>,
    /// Commands to try again, before any new ones.
    pub deferred: VecDeque<(Ticket, Command)>,
    pub chains: Chains,
    /// Whether there are completions that the host has not been told of.
    posted: bool,
    /// Whether it has had work since the poller last looked for idle lanes.
    pub used: bool,
    pub parked: bool,
    delegated: bool,
    pub account: Account,
    pub probe: Probe,
    cpu: u32,
    pub client: Arc<Client>,
    pub usage: Arc<Usage>,
    /// Whether `flags` are the controller's own, and say nothing of the host.
    pub interrupts_always: bool,
    _memory: Vec<Arc<ClientMemory>>,
    _shadows: Option<[Arc<ClientMemory>; 2]>,
}

impl Lane {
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
            turn: 0,
            vector,
            flags,
            deferred: VecDeque::new(),
            chains: Chains::default(),
            posted: false,
            used: true,
            parked: false,
            delegated: false,
            account: Account::new(&client.budgets.share),
            probe: Probe::default(),
            cpu: u32::MAX,
            client,
            usage: Arc::default(),
            interrupts_always: false,
            _memory: memory,
            _shadows: None,
        }
    }

    /// Moves to a shadow doorbell. `memory` is whatever its own and its queues' shadows lie in.
    pub fn shadow(&mut self, doorbell: Span, memory: [Arc<ClientMemory>; 2]) {
        self.cq.move_doorbell(doorbell);
        self._shadows = Some(memory);
    }

    pub fn add_sq(&mut self, sq: Sq) {
        self.sqs.push(sq);
    }

    pub fn remove_sq(&mut self, id: u16, reply: Sender<Sq>) {
        if let Some(at) = self.sqs.iter().position(|sq| sq.ring.id() == id) {
            self.sqs[at].leaving = Some(reply);
            self.release_if_drained(at);
        }
    }

    /// Whether [`abandons`](Self::abandons) holds for any command.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.sqs.iter().any(|sq| sq.leaving.is_some())
    }

    /// Whether a command should end early, because its queue is being deleted.
    pub fn abandons(&self, ticket: Ticket) -> bool {
        self.sqs.iter().any(|sq| sq.ring.id() == ticket.sq && sq.leaving.is_some())
    }

    #[cold]
    fn release_if_drained(&mut self, at: usize) {
        if self.sqs[at].started == 0 {
            let mut sq = self.sqs.remove(at);
            if let Some(reply) = sq.leaving.take() {
                let _ = reply.send(sq);
            }
        }
    }

    /// How many commands, up to `limit`, [`take`](Self::take) can now give. Each call offers those
    /// of the next submission queue that has any.
    #[inline]
    pub fn ready(&mut self, limit: u32) -> u32 {
        for _ in 0..self.sqs.len() {
            self.turn = if self.turn + 1 < self.sqs.len() { self.turn + 1 } else { 0 };
            let sq = &mut self.sqs[self.turn];
            let pending = sq.ring.pending();
            if pending == Ok(0)
                || sq.stopped
                || sq.leaving.is_some()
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
    pub fn take(&mut self, key: usize) -> (Ticket, Command) {
        let sq = &mut self.sqs[self.turn];
        let command = sq.ring.take();
        sq.started += 1;
        self.usage.note(&command);
        self.cq.reserve();
        let ticket = Ticket { lane: key as u32, sq: sq.ring.id(), cid: command.cid, marks: 0 };
        self.probe.on_take(ticket, &command);
        (ticket, command)
    }

    /// Posts a completion. The host may not notice before [`notify`](Self::notify).
    #[inline(always)]
    pub fn complete(&mut self, ticket: Ticket, outcome: Outcome) {
        self.post(ticket, failure::encode(outcome));
    }

    /// Posts a completion whose result need not be an `errno` when it fails.
    #[inline(always)]
    pub fn post(&mut self, ticket: Ticket, (status, result): (Status, u64)) {
        let at = self
            .sqs
            .iter()
            .position(|sq| sq.ring.id() == ticket.sq)
            .expect("a queue outlives its commands");
        let sq = &mut self.sqs[at];
        self.cq.post(
            ticket.sq,
            sq.ring.head(),
            ticket.cid,
            Status(status.0 | ticket.marks),
            result,
        );
        self.posted = true;
        self.probe.on_completion(ticket);
        if status != Status::SUCCESS {
            self.client.health.lock().note_error(ticket.sq, ticket.cid, status);
        }
        sq.started -= 1;
        if sq.leaving.is_some() {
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

    /// Whether commands that it has taken need another turn.
    #[inline]
    pub fn has_old_work(&self) -> bool {
        !self.deferred.is_empty() || self.chains.has_work()
    }

    /// Runs a turn that takes standard commands and does not say what it did.
    pub fn measure(&mut self, turn: impl FnOnce(&mut Self)) -> Work {
        let (mut before, mut after) = ([0; 4], [0; 4]);
        self.usage.add_to(&mut before);
        turn(self);
        self.usage.add_to(&mut after);
        let [read, written, reads, writes] = std::array::from_fn(|at| after[at] - before[at]);
        let bytes = ((read + written) << self.client.namespaces.block_shift()) as usize;
        Work { commands: (reads + writes) as u32, bytes, chain_ns: 0 }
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
    pub fn show_delegated(&mut self, delegated: bool) {
        if std::mem::replace(&mut self.delegated, delegated) != delegated {
            self.flags.iter().for_each(|flags| flags.set_delegated(delegated));
        }
    }

    /// Tells the host where its poller runs.
    #[inline]
    pub fn show_cpu(&mut self, cpu: u32) {
        if self.cpu != cpu {
            self.cpu = cpu;
            self.flags.iter().for_each(|flags| flags.set_device_cpu(cpu));
        }
    }

    /// Stops polling until the host kicks, if the host knows how and has nothing waiting.
    pub fn try_park(&mut self) -> bool {
        let Some(flags) = &self.flags else { return false };
        for sq in &self.sqs {
            sq.event_index.iter().for_each(|index| index.store(0, sq.ring.head().into(), Release));
        }
        flags.device_sleeps();
        let empty = self.client.fatal.load(Relaxed)
            || self.sqs.iter().all(|sq| sq.stopped || sq.ring.pending() == Ok(0));
        self.parked = empty && self.deferred.is_empty() && !self.chains.has_work();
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
        self.flags.iter().filter(|_| parked).for_each(WakeFlags::device_wakes);
        parked
    }
}
