//! A routed command that takes more than one step, or a step that takes time.
//!
//! Its data is in the guest's buffer until it gets a slot, and in the slot from then on. It gets one to
//! go to the function, and to be written to several places, which must all get the same bytes even if
//! the guest changes its buffer meanwhile.

use std::sync::Arc;

use byway_iommu_model::{Access, DeviceId, Guard};
use byway_nvme::notify::verdict::{
    BUFFER, FAST, FUNCTION, HOOK, HOOK_ON_ERROR, KERNEL, TWIN, ZEROS,
};
use byway_nvme::notify::{Context, Notice, NotifyQueues, op, task};
use byway_nvme::spec::Status;

use super::session::Session;
use super::{Arrival, Outbox};
use crate::data::Data;
use crate::failure::{Failure, Outcome};
use crate::poller::Ticket;
use crate::poller::engine::{Engine, Step, Turn};
use crate::poller::memory::Copy;
use crate::request::{Op, Request};

/// A status code and its type.
pub const STATUS_BITS: u16 = 0x7ff;
/// The most verdicts for one command.
const MAX_VERDICTS: u8 = 8;
const PATHS: u8 = FAST | TWIN | FUNCTION;

#[derive(Debug)]
pub struct Flight {
    arrival: Arrival,
    pub context: Context,
    slot: Option<u8>,
    /// The present verdict, its paths that have not finished, and the generation that it was given in.
    verdict: u8,
    pending: u8,
    generation: u32,
    verdicts: u8,
}

impl Flight {
    pub(super) fn new(arrival: Arrival, context: Context, generation: u32) -> Self {
        Self { arrival, context, slot: None, verdict: 0, pending: 0, generation, verdicts: 0 }
    }

    /// The flight after its first verdict has been carried out.
    pub fn sent(mut self, verdict: u8) -> Self {
        self.begin(verdict, self.generation);
        self
    }

    fn begin(&mut self, verdict: u8, generation: u32) {
        (self.verdict, self.pending, self.generation) = (verdict, verdict & PATHS, generation);
        self.verdicts += 1;
        self.context = Context { status: 0, failed: 0, answer: Default::default(), ..self.context };
    }

    pub fn step_name(key: usize, leg: usize) -> u16 {
        (key << 1 | leg) as u16
    }

    pub fn uses_files_before(&self, generation: u32) -> bool {
        self.pending & (FAST | TWIN) != 0 && self.generation != generation
    }

    fn data<'g>(&'g self, guard: &'g Guard<'g>, access: Access) -> Result<Data<'g>, Failure> {
        Data::new(
            &self.arrival.client,
            guard,
            &self.arrival.command,
            self.context.len as usize,
            access,
        )
    }
}

/// What a session needs of its poller while it works.
pub struct Pass<'p, 'g> {
    engine: &'p mut Engine,
    /// Its client's memory is the slots.
    slots: Turn<'g>,
    pub(super) outbox: &'p mut Outbox,
    /// Steps to and from slots. They are copied together, so that their cache misses overlap.
    copies: Vec<(u16, Copy<'g>)>,
}

impl<'p, 'g> Pass<'p, 'g> {
    pub(super) fn new(engine: &'p mut Engine, slots: Turn<'g>, outbox: &'p mut Outbox) -> Self {
        Self { engine, slots, outbox, copies: Vec::new() }
    }
}

/// Whether a verdict makes sense, and keeps the function's buffer to one writer at a time.
fn is_sound(verdict: u8, context: &Context) -> bool {
    let (paths, reading) = ((verdict & PATHS).count_ones(), context.op == op::READ);
    let task = match u8::try_from(context.task) {
        _ if verdict & FUNCTION == 0 => true,
        Ok(task::SERVE) => true,
        Ok(task::LOCATE) => paths == 1,
        Ok(task::ENCODE) => paths == 1 && context.op == op::WRITE,
        Ok(task::DECODE) => reading,
        _ => false,
    };
    match verdict {
        0 => true,
        ZEROS => reading,
        _ => task && verdict & ZEROS == 0 && (paths == 1 || (paths > 1 && !reading)),
    }
}

impl Session {
    /// The request for one of a verdict's two files. Whether it is allowed is the IOMMU's to say.
    #[inline]
    pub(super) fn request(&self, context: &Context, leg: usize) -> Result<Request, Failure> {
        let to = context.to[leg];
        let handle = self.offer.files.get(to.file as usize).copied().flatten();
        let handle = handle
            .filter(|_| to.offset <= i64::MAX as u64 - context.len)
            .ok_or(Status::ACCESS_DENIED)?;
        let op = match context.op {
            op::READ => Op::Read,
            op::WRITE => Op::Write,
            op::WRITE_ZEROES => Op::WriteZeroes,
            _ => Op::Sync { all: false },
        };
        let (device, window, fua) = (DeviceId(handle.nsid), handle.window, context.fua != 0);
        Ok(Request { op, device, window, offset: to.offset, len: context.len, whole: true, fua })
    }

    /// Carries out a verdict; `None` stands for a classifier that faulted.
    pub(super) fn dispatch(&mut self, pass: &mut Pass<'_, '_>, key: usize, verdict: Option<u8>) {
        let flight = &mut self.flights[key];
        let Some(verdict) = verdict.filter(|&verdict| {
            is_sound(verdict, &flight.context) && flight.verdicts < MAX_VERDICTS
        }) else {
            return self.land(pass, key, Some(Err(Status::INTERNAL_ERROR.into())));
        };
        let Context { op, len, .. } = flight.context;
        if verdict == ZEROS {
            let zeroed = flight
                .data(pass.slots.guard, Access::WRITE)
                .and_then(|mut data| data.visit(len as usize, |_, part| part.view.zero()));
            flight.arrival.client.counters[pass.engine.index].add_direct();
            return self.land(pass, key, Some(zeroed.map(|()| 0)));
        } else if verdict == 0 {
            return self.complete(pass, key);
        }

        let wants_slot = verdict & (FUNCTION | BUFFER) != 0 || (verdict & PATHS).count_ones() > 1;
        let fresh = wants_slot && flight.slot.is_none();
        if fresh {
            let Some(slot) = self.free_slots.pop() else { return self.land(pass, key, None) };
            flight.slot = Some(slot);
        }
        // The function always gets the guest's data, not what an earlier step made of it.
        if let (op::WRITE, true, Some(slot)) = (op, fresh || verdict & FUNCTION != 0, flight.slot) {
            let buffer = self.queues.slot(slot, len as usize);
            let copy = |mut data: Data<'_>| {
                data.visit(buffer.len(), |done, part| {
                    buffer.slice(done, part.view.len()).copy_from_view(part.view)
                })
            };
            if let Err(failure) = flight.data(pass.slots.guard, Access::READ).and_then(copy) {
                return self.land(pass, key, Some(Err(failure)));
            }
        }

        flight.begin(verdict, self.generation);
        if let (FUNCTION, Some(slot)) = (verdict & FUNCTION, flight.slot) {
            let Context { offset, fua, task, .. } = flight.context;
            self.queues.notices.push(&Notice {
                offset,
                len: len as u32,
                slot,
                op,
                fua,
                task: task as u8,
            });
            (self.notified[usize::from(slot)], self.unpublished) = (Some(key), true);
            self.notices_out += 1;
        }
        for leg in (0..2).filter(|leg| verdict & FAST << leg != 0) {
            self.start_step(pass, Flight::step_name(key, leg), verdict & KERNEL != 0);
        }
    }

    fn start_step(&mut self, pass: &mut Pass<'_, '_>, step: u16, kernel: bool) {
        let flight = &self.flights[usize::from(step >> 1)];
        let ticket = Ticket { sq: 0, cid: step, ..flight.arrival.ticket };
        let request = match self.request(&flight.context, usize::from(step & 1)) {
            Ok(request) => request,
            Err(failure) => return self.note(step, Err(failure)),
        };
        let (guest, command) = (Arc::clone(&flight.arrival.client), flight.arrival.command);
        let started = match flight.slot.filter(|_| request.buffer_access().is_some()) {
            Some(slot) => {
                let (iova, len) = (NotifyQueues::slot_offset(slot) as u64, request.len as u32);
                match pass.engine.serve(
                    pass.slots,
                    self.pasid,
                    ticket,
                    &command.with_buffer(iova, len),
                    request,
                    kernel,
                ) {
                    Ok(Step::Copy(copy)) => {
                        guest.counters[pass.engine.index].add_direct();
                        return pass.copies.push((step, copy));
                    }
                    other => other,
                }
            }
            None => pass.engine.serve(
                Turn { client: &guest, ..pass.slots },
                self.pasid,
                ticket,
                &command,
                request,
                kernel,
            ),
        };
        if matches!(started, Ok(Step::Copy(_) | Step::Done(_))) {
            guest.counters[pass.engine.index].add_direct();
        }
        self.note(step, started);
    }

    /// Records how a step started, for [`settle`](Self::settle).
    pub(super) fn note(&mut self, step: u16, started: Result<Step<'_>, Failure>) {
        let outcome = match started {
            Ok(Step::Started) => return,
            Ok(Step::Deferred) => None,
            Ok(Step::Copy(copy)) => Some(copy.run()),
            Ok(Step::Done(outcome)) => Some(outcome),
            Err(failure) => Some(Err(failure)),
        };
        self.events.push_back((step, outcome));
    }

    /// Takes up the steps that have ended, and runs every copy that this leads to.
    pub(super) fn settle(&mut self, pass: &mut Pass<'_, '_>) {
        loop {
            self.events.extend(pass.copies.drain(..).map(|(step, copy)| (step, Some(copy.run()))));
            for _ in 0..self.events.len() {
                match self.events.pop_front() {
                    Some((step, Some(outcome))) => {
                        self.on_finished(pass, usize::from(step >> 1), FAST << (step & 1), outcome)
                    }
                    Some((step, None)) => self.start_step(pass, step, false),
                    None => {}
                }
            }
            if pass.copies.is_empty() {
                break;
            }
        }
    }

    pub(super) fn on_finished(
        &mut self,
        pass: &mut Pass<'_, '_>,
        key: usize,
        path: u8,
        outcome: Outcome,
    ) {
        let flight = &mut self.flights[key];
        flight.pending &= !path;
        if let Err(failure) = outcome {
            flight.context.failed |= path;
            flight.context.status = failure.status.0;
        }
        let hooks = if flight.context.failed == 0 { HOOK } else { HOOK | HOOK_ON_ERROR };
        if flight.pending != 0 {
            return;
        }
        // A dead function's windows refuse writes, which the next function must then make.
        self.leaving |= self.client.is_known_dead();
        if self.leaving {
            self.land(pass, key, None);
        } else if flight.verdict & hooks == 0 {
            self.complete(pass, key);
        } else {
            flight.context.finished = flight.verdict;
            let verdict = self.classifier.run(&mut flight.context);
            self.dispatch(pass, key, verdict);
        }
    }

    /// Ends a flight with its status, and gives the guest what was read into its slot.
    fn complete(&mut self, pass: &mut Pass<'_, '_>, key: usize) {
        let flight = &self.flights[key];
        let outcome =
            match (Status(flight.context.status & STATUS_BITS), flight.context.op, flight.slot) {
                (Status::SUCCESS, op::READ, Some(slot)) => {
                    flight.data(pass.slots.guard, Access::WRITE).and_then(|mut data| {
                        let buffer = self.queues.slot(slot, data.left());
                        data.visit(buffer.len(), |done, part| {
                            part.view.copy_from_view(buffer.slice(done, part.view.len()))
                        })
                    })
                }
                (Status::SUCCESS, ..) => Ok(()),
                (status, ..) => Err(status.into()),
            };
        self.land(pass, key, Some(outcome.map(|()| 0)));
    }

    /// Removes a flight. With no outcome its command waits, and will start again from the beginning.
    fn land(&mut self, pass: &mut Pass<'_, '_>, key: usize, outcome: Option<Outcome>) {
        let Flight { arrival, slot, .. } = self.flights.remove(key);
        self.free_slots.extend(slot);
        match outcome {
            Some(outcome) => pass.outbox.done.push((arrival.ticket, outcome)),
            None => pass.outbox.waiting.push_back(arrival),
        }
    }
}
