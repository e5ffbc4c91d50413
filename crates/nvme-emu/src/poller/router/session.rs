//! A routed disk while one function serves it: new commands, and the function's responses.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use arrayvec::ArrayVec;
use byway_iommu_model::{Guard, Pasid};
use byway_nvme::notify::verdict::{FAST, FUNCTION, HOOK_ON_ERROR, TWIN};
use byway_nvme::notify::{
    Answer, Attach, Context, Notice, NotifyQueues, Position, SLOT_BYTES, SLOTS, answer, op,
};
use byway_nvme::spec::{Command, Status};
use slab::Slab;

use super::classifier::Classifier;
use super::flight::{Flight, Pass, STATUS_BITS};
use super::{Arrival, Outbox};
use crate::Client;
use crate::device::Shared;
use crate::failure::{Failure, Outcome};
use crate::interrupt::Interrupter;
use crate::poller::burst::Burst;
use crate::poller::engine::{BATCH, Engine, Step, TURN_BYTES, Turn};
use crate::poller::{Lane, Ticket};
use crate::request::{Op, Request};

/// Commands beyond this many wait. A step's ticket has 16 bits for a flight's key and a leg.
const MAX_FLIGHTS: usize = 4096;

#[derive(Debug)]
pub struct Session {
    pub(super) classifier: Classifier,
    pub(super) queues: NotifyQueues,
    /// Has the notify memory mapped at IOVA zero, for steps whose data is in a slot.
    pub(super) client: Arc<Client>,
    interrupt: OwnedFd,
    /// The function's address space, and its files there.
    pub(super) pasid: Pasid,
    pub(super) offer: Attach,
    pub(super) flights: Slab<Flight>,
    /// The most recently used last, since that one is still in the cache.
    pub(super) free_slots: Vec<u8>,
    /// For each slot, the flight that the function has been told of.
    pub(super) notified: [Option<usize>; SLOTS as usize],
    pub(super) notices_out: u32,
    /// The slot of a flush that belongs to a controller, and to no flight.
    flushing: Option<u8>,
    pub(super) unpublished: bool,
    /// Steps that have finished, or with no outcome must be tried again.
    pub(super) events: VecDeque<(u16, Option<Outcome>)>,
    pub(super) generation: u32,
    /// Whether steps may be in flight on answers of an earlier generation.
    draining: bool,
    /// The function is going: flights go back to waiting as soon as their steps end.
    pub(super) leaving: bool,
}

impl Session {
    pub(super) fn new(
        classifier: Classifier,
        queues: NotifyQueues,
        client: Arc<Client>,
        interrupt: OwnedFd,
        pasid: Pasid,
        offer: Attach,
    ) -> Self {
        Self {
            classifier,
            queues,
            client,
            interrupt,
            pasid,
            offer,
            flights: Slab::new(),
            free_slots: (0..SLOTS as u8).rev().collect(),
            notified: [None; SLOTS as usize],
            notices_out: 0,
            flushing: None,
            unpublished: false,
            events: VecDeque::new(),
            generation: 0,
            draining: false,
            leaving: false,
        }
    }

    /// The classifier's first view of a command.
    #[inline]
    fn describe(&self, client: &Client, command: &Command) -> Result<Context, Failure> {
        let Request { op, offset, len, fua, .. } = Request::decode(command, client)?;
        let op = match op {
            Op::Read | Op::Write if len > SLOT_BYTES as u64 => {
                return Err(Status::INVALID_FIELD.into());
            }
            Op::Read => op::READ,
            Op::Sync { .. } => op::FLUSH,
            Op::Write => op::WRITE,
            Op::WriteZeroes => op::WRITE_ZEROES,
            _ => return Err(Status::INVALID_OPCODE.into()),
        };
        let (to, chunk_shift) =
            ([0, 1].map(|file| Position { offset, file }), self.offer.chunk_shift);
        Ok(Context { to, offset, len, op, fua: fua.into(), chunk_shift, ..Context::default() })
    }

    /// Starts up to `ready` of a lane's commands. Returns whether any is left for [`poll`](Self::poll).
    ///
    /// A command that goes only to files and is done at once, which is the usual case, leaves no state.
    #[inline]
    pub(super) fn turn(
        &mut self,
        engine: &mut Engine,
        turn: Turn<'_>,
        key: usize,
        lane: &mut Lane,
        ready: u32,
        outbox: &mut Outbox,
    ) -> bool {
        let client = turn.client;
        let counters = &client.counters[engine.index];
        let mut burst = Burst::new(turn, self.pasid, engine.index);
        let mut others = ArrayVec::<_, BATCH>::new();
        let mut bytes = 0;
        for _ in 0..ready {
            if bytes >= TURN_BYTES {
                break;
            }
            let (ticket, command) = lane.take(key);
            let arrival = || Arrival { ticket, client: Arc::clone(client), command };
            if !outbox.waiting.is_empty() || self.flights.len() >= MAX_FLIGHTS {
                outbox.waiting.push_back(arrival());
                continue;
            }
            let mut context = match self.describe(client, &command) {
                Ok(context) => context,
                Err(failure) => {
                    lane.complete(ticket, Err(failure));
                    continue;
                }
            };
            let verdict = self.classifier.run(&mut context);
            if verdict.is_some_and(|verdict| verdict & !HOOK_ON_ERROR == FAST | TWIN)
                && let (Ok(first), Ok(second)) =
                    (self.request(&context, 0), self.request(&context, 1))
                && let Some(len) = burst.add_twins(ticket, &command, [&first, &second])
            {
                bytes += len;
                continue;
            }
            let Some(verdict) = verdict.filter(|verdict| verdict & !HOOK_ON_ERROR == FAST) else {
                others.push((
                    self.flights.insert(Flight::new(arrival(), context, self.generation)),
                    verdict,
                ));
                continue;
            };
            let request = self.request(&context, 0);
            if let Some(len) =
                request.as_ref().ok().and_then(|request| burst.add(ticket, &command, request))
            {
                bytes += len;
                continue;
            }
            let step = Flight::step_name(self.flights.vacant_key(), 0);
            let started = request.and_then(|request| {
                let ticket = Ticket { sq: 0, cid: step, ..ticket };
                bytes += request.bytes();
                engine.serve(turn, self.pasid, ticket, &command, request, false)
            });
            match started {
                Ok(Step::Copy(copy)) => burst.push(ticket, copy),
                Ok(Step::Done(Ok(result))) => {
                    counters.add_direct();
                    lane.complete(ticket, Ok(result));
                }
                other => {
                    self.flights
                        .insert(Flight::new(arrival(), context, self.generation).sent(verdict));
                    self.note(step, other);
                }
            }
        }
        burst.run(lane);
        if !others.is_empty() {
            let buffers = Arc::clone(&self.client);
            let mut pass = Pass::new(engine, Turn { client: &buffers, ..turn }, outbox);
            others.into_iter().for_each(|(key, verdict)| self.dispatch(&mut pass, key, verdict));
            self.settle(&mut pass);
        }
        !(self.flights.is_empty() && outbox.waiting.is_empty() && outbox.done.is_empty())
    }

    fn has_room(&self) -> bool {
        !self.leaving && !self.free_slots.is_empty() && self.flights.len() < MAX_FLIGHTS
    }

    #[inline]
    pub(super) fn has_work(&self, outbox: &Outbox) -> bool {
        if self.leaving {
            return self.notices_out > 0 || !self.events.is_empty();
        }
        self.queues.responses.waiting() > 0
            || self.queues.generation().load(Relaxed) != self.generation
            || !self.events.is_empty()
            || (self.has_room() && (!outbox.waiting.is_empty() || self.flush_is_due(outbox)))
    }

    fn flush_is_due(&self, outbox: &Outbox) -> bool {
        !outbox.flushers.is_empty() && self.flushing.is_none()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.flights.is_empty()
    }

    pub(super) fn is_busy_on(&self, cpu: u32) -> bool {
        self.notices_out > 0 && self.queues.function_cpu().load(Relaxed) == cpu
    }

    /// Stops being polled until the function kicks or a step ends, unless there is work already.
    pub(super) fn try_park(&self, outbox: &Outbox) -> bool {
        self.queues.flags.device_sleeps();
        let idle =
            !(self.has_work(outbox) || self.unpublished || (self.leaving && self.is_empty()));
        if !idle {
            self.queues.flags.device_wakes();
        }
        idle
    }

    pub(super) fn poll(
        &mut self,
        engine: &mut Engine,
        guard: &Guard<'_>,
        shared: &Shared,
        outbox: &mut Outbox,
    ) {
        engine.exits.check();
        let buffers = Arc::clone(&self.client);
        let mut pass = Pass::new(engine, Turn { guard, shared, client: &buffers }, outbox);
        if self.leaving {
            (0..SLOTS.into()).for_each(|slot| {
                self.on_response(&mut pass, slot, Status::SUCCESS, Answer::default())
            });
        } else {
            self.take_responses(&mut pass);
            if self.flush_is_due(pass.outbox)
                && let Some(slot) = self.free_slots.pop()
            {
                self.queues.notices.push(&Notice { slot, op: op::FLUSH, ..Notice::default() });
                (self.flushing, self.unpublished) = (Some(slot), true);
            }
        }
        for _ in 0..BATCH {
            let Some(arrival) = pass.outbox.waiting.pop_front_if(|_| self.has_room()) else {
                break;
            };
            match self.describe(&arrival.client, &arrival.command) {
                Ok(mut context) => {
                    let verdict = self.classifier.run(&mut context);
                    let key = self.flights.insert(Flight::new(arrival, context, self.generation));
                    self.dispatch(&mut pass, key, verdict);
                }
                Err(failure) => pass.outbox.done.push((arrival.ticket, Err(failure))),
            }
        }
        self.settle(&mut pass);
        if self.draining
            && self.flights.iter().all(|(_, flight)| !flight.uses_files_before(self.generation))
        {
            self.draining = false;
            self.queues.drained().store(self.generation, Release);
        }
    }

    fn take_responses(&mut self, pass: &mut Pass<'_, '_>) {
        // The count first: a withdrawal that came before any of these responses is then seen too.
        let count = self.queues.responses.waiting().min(BATCH as u32);
        let generation = self.queues.generation().load(Acquire);
        if generation != self.generation {
            (self.generation, self.draining) = (generation, true);
            self.classifier.forget();
        }
        for _ in 0..count {
            let response = self.queues.responses.pop();
            let void =
                Answer { flags: response.answer.flags & answer::UNSERVED, ..Answer::default() };
            let answer =
                if response.answer.generation == generation { response.answer } else { void };
            self.on_response(
                pass,
                response.slot as usize,
                Status(response.status as u16 & STATUS_BITS),
                answer,
            );
        }
    }

    fn on_response(
        &mut self,
        pass: &mut Pass<'_, '_>,
        slot: usize,
        status: Status,
        answer: Answer,
    ) {
        let outcome = if status == Status::SUCCESS { Ok(0) } else { Err(status.into()) };
        if let Some(slot) =
            self.flushing.take_if(|flushing| usize::from(*flushing) == slot && !self.leaving)
        {
            self.free_slots.push(slot);
            _ = pass.outbox.flushers.pop_front().map(|flusher| flusher.send(outcome));
        } else if let Some(key) = self.notified.get_mut(slot).and_then(Option::take) {
            self.notices_out -= 1;
            self.flights[key].context.answer = answer;
            self.on_finished(pass, key, FUNCTION, outcome);
        }
    }

    /// Shows the function its new notices, and wakes it if need be. Returns whether there were any.
    #[inline]
    pub(super) fn notify(&mut self, interrupter: &Interrupter, cpu: u32) -> bool {
        let has_notices = std::mem::take(&mut self.unpublished);
        if has_notices {
            if self.queues.flags.device_cpu() != cpu {
                self.queues.flags.set_device_cpu(cpu);
            }
            self.queues.notices.publish();
            if self.queues.flags.host_needs_interrupt() {
                interrupter.signal(self.interrupt.as_fd());
            }
        }
        has_notices
    }
}
