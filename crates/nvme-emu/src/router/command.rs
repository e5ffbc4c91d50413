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
use rustix::io::Errno;

use super::function::AttachedFunction;
use super::{DiskQueues, GuestCommand};
use crate::data::DataPointer;
use crate::datapath::{Copy, Datapath, Issuer, Origin, Progress, RouterStep};
use crate::failure::{Failure, Outcome};
use crate::request::{Op, Request};
use crate::shared::Translator;

/// A status code and its type.
pub const STATUS_BITS: u16 = 0x7ff;
/// The most verdicts for one command.
const MAX_VERDICTS: u8 = 8;
const PATHS: u8 = FAST | TWIN | FUNCTION;

#[derive(Debug)]
pub struct RoutedCommand {
    guest: GuestCommand,
    pub context: Context,
    slot: Option<u8>,
    /// The present verdict, its paths that have not finished, and the generation that it was given in.
    verdict: u8,
    pending: u8,
    generation: u32,
    verdicts: u8,
}

impl RoutedCommand {
    pub(super) fn new(guest: GuestCommand, context: Context, generation: u32) -> Self {
        Self { guest, context, slot: None, verdict: 0, pending: 0, generation, verdicts: 0 }
    }

    /// The command after its first verdict has been carried out.
    pub fn sent(mut self, verdict: u8) -> Self {
        self.begin(verdict, self.generation);
        self
    }

    fn begin(&mut self, verdict: u8, generation: u32) {
        (self.verdict, self.pending, self.generation) = (verdict, verdict & PATHS, generation);
        self.verdicts += 1;
        self.context = Context { status: 0, failed: 0, answer: Default::default(), ..self.context };
    }

    /// Names the step to one of the verdict's two positions, for the command that has this `key`.
    pub fn step(&self, key: usize, leg: u8) -> RouterStep {
        RouterStep { group: self.guest.permit.group, command: key as u16, leg }
    }

    pub fn uses_files_before(&self, generation: u32) -> bool {
        self.pending & (FAST | TWIN) != 0 && self.generation != generation
    }

    fn data<'g>(
        &'g self,
        guard: &'g Guard<'g>,
        access: Access,
    ) -> Result<DataPointer<'g>, Failure> {
        DataPointer::new(
            &self.guest.client,
            guard,
            &self.guest.command,
            self.context.len as usize,
            access,
        )
    }
}

/// What routed commands need of their poller while their steps run.
pub struct StepContext<'p, 'g> {
    datapath: &'p mut Datapath,
    /// Its client's memory is the slots.
    slots: Translator<'g>,
    pub(super) disk: &'p mut DiskQueues,
    /// Steps to and from slots. They are copied together, so that their cache misses overlap.
    copies: Vec<(RouterStep, Copy<'g>)>,
}

impl<'p, 'g> StepContext<'p, 'g> {
    pub(super) fn new(
        datapath: &'p mut Datapath,
        slots: Translator<'g>,
        disk: &'p mut DiskQueues,
    ) -> Self {
        Self { datapath, slots, disk, copies: Vec::new() }
    }
}

/// Whether a verdict makes sense, and keeps the function's buffer to one writer at a time.
fn is_valid(verdict: u8, context: &Context) -> bool {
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

impl AttachedFunction {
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
    pub(super) fn dispatch(
        &mut self,
        cx: &mut StepContext<'_, '_>,
        key: usize,
        verdict: Option<u8>,
    ) {
        let routed = &mut self.commands[key];
        let Some(verdict) = verdict.filter(|&verdict| {
            is_valid(verdict, &routed.context) && routed.verdicts < MAX_VERDICTS
        }) else {
            return self.retire(cx, key, Some(Err(Status::INTERNAL_ERROR.into())));
        };
        // Once one file has the data, a mirror's other file must get it too, even from a dead host.
        let has_reached_a_file = routed.verdict & (FAST | TWIN) & !routed.context.failed != 0;
        if routed.guest.client.is_known_dead() && !has_reached_a_file {
            return self.retire(cx, key, Some(Err(Errno::CANCELED.into())));
        }
        let Context { op, len, .. } = routed.context;
        if verdict == ZEROS {
            let zeroed = routed
                .data(cx.slots.guard, Access::WRITE)
                .and_then(|mut data| data.visit(len as usize, |_, part| part.view.zero()));
            routed.guest.client.counters[cx.datapath.poller].add_direct();
            return self.retire(cx, key, Some(zeroed.map(|()| 0)));
        } else if verdict == 0 {
            return self.complete(cx, key);
        }

        let wants_slot = verdict & (FUNCTION | BUFFER) != 0 || (verdict & PATHS).count_ones() > 1;
        let fresh = wants_slot && routed.slot.is_none();
        if fresh {
            let Some(slot) = self.free_slots.pop() else { return self.retire(cx, key, None) };
            routed.slot = Some(slot);
        }
        // The function always gets the guest's data, not what an earlier step made of it.
        if let (op::WRITE | op::DISCARD, true, Some(slot)) =
            (op, fresh || verdict & FUNCTION != 0, routed.slot)
        {
            let buffer = self.queues.slot(slot, len as usize);
            let copy = |mut data: DataPointer<'_>| {
                data.visit(buffer.len(), |done, part| {
                    buffer.slice(done, part.view.len()).copy_from_view(part.view)
                })
            };
            if let Err(failure) = routed.data(cx.slots.guard, Access::READ).and_then(copy) {
                return self.retire(cx, key, Some(Err(failure)));
            }
        }

        routed.begin(verdict, self.generation);
        if let (FUNCTION, Some(slot)) = (verdict & FUNCTION, routed.slot) {
            let Context { offset, fua, task, .. } = routed.context;
            self.queues.notices.push(&Notice {
                offset,
                len: len as u32,
                slot,
                op,
                fua,
                task: task as u8,
            });
            (self.notified[usize::from(slot)], self.unpublished) = (Some(key), true);
            self.notices_in_flight += 1;
        }
        for leg in (0..2).filter(|leg| verdict & FAST << leg != 0) {
            self.start_step(cx, self.commands[key].step(key, leg), verdict & KERNEL != 0);
        }
    }

    fn start_step(&mut self, cx: &mut StepContext<'_, '_>, step: RouterStep, must_relay: bool) {
        let routed = &self.commands[usize::from(step.command)];
        let issuer = Issuer::Router(step);
        let request = match self.request(&routed.context, step.leg.into()) {
            Ok(request) => request,
            Err(failure) => return self.on_started(step, Err(failure)),
        };
        let (client, command) = (Arc::clone(&routed.guest.client), routed.guest.command);
        if client.is_known_dead() {
            return self.on_started(step, Err(Errno::CANCELED.into()));
        }
        let origin = Origin { pasid: self.pasid, must_relay, guest: client.process() };
        let started = match routed.slot.filter(|_| request.buffer_access().is_some()) {
            Some(slot) => {
                let (iova, len) = (NotifyQueues::slot_offset(slot) as u64, request.len as u32);
                match cx.datapath.serve(
                    cx.slots,
                    origin,
                    issuer,
                    &command.with_buffer(iova, len),
                    request,
                ) {
                    Ok(Progress::Copy(copy)) => {
                        client.counters[cx.datapath.poller].add_direct();
                        return cx.copies.push((step, copy));
                    }
                    other => other,
                }
            }
            None => cx.datapath.serve(
                Translator { client: &client, ..cx.slots },
                origin,
                issuer,
                &command,
                request,
            ),
        };
        if matches!(started, Ok(Progress::Copy(_) | Progress::Done(_))) {
            client.counters[cx.datapath.poller].add_direct();
        }
        self.on_started(step, started);
    }

    /// Records how a step started, for [`run_ready_steps`](Self::run_ready_steps).
    pub(super) fn on_started(&mut self, step: RouterStep, started: Result<Progress<'_>, Failure>) {
        let outcome = match started {
            Ok(Progress::Started) => return,
            Ok(Progress::Deferred) => None,
            Ok(Progress::Copy(copy)) => Some(copy.run()),
            Ok(Progress::Done(outcome)) => Some(outcome),
            Err(failure) => Some(Err(failure)),
        };
        self.events.push_back((step, outcome));
    }

    /// Takes up the steps that have ended, and runs every copy that this leads to.
    pub(super) fn run_ready_steps(&mut self, cx: &mut StepContext<'_, '_>) {
        loop {
            self.events.extend(cx.copies.drain(..).map(|(step, copy)| (step, Some(copy.run()))));
            for _ in 0..self.events.len() {
                match self.events.pop_front() {
                    Some((step, Some(outcome))) => {
                        self.on_finished(cx, usize::from(step.command), FAST << step.leg, outcome)
                    }
                    Some((step, None)) => self.start_step(cx, step, false),
                    None => {}
                }
            }
            if cx.copies.is_empty() {
                break;
            }
        }
    }

    pub(super) fn on_finished(
        &mut self,
        cx: &mut StepContext<'_, '_>,
        key: usize,
        path: u8,
        outcome: Outcome,
    ) {
        let routed = &mut self.commands[key];
        routed.pending &= !path;
        if let Err(failure) = outcome {
            routed.context.failed |= path;
            routed.context.status = failure.status.0;
        }
        let hooks = if routed.context.failed == 0 { HOOK } else { HOOK | HOOK_ON_ERROR };
        if routed.pending != 0 {
            return;
        }
        // A dead function's windows refuse writes, which the next function must then make.
        self.detaching |= self.client.is_known_dead();
        if self.detaching {
            self.retire(cx, key, None);
        } else if routed.verdict & hooks == 0 {
            self.complete(cx, key);
        } else {
            routed.context.finished = routed.verdict;
            let verdict = self.classifier.run(&mut routed.context);
            self.dispatch(cx, key, verdict);
        }
    }

    /// Ends a command with its status, and gives the guest what was read into its slot.
    fn complete(&mut self, cx: &mut StepContext<'_, '_>, key: usize) {
        let routed = &self.commands[key];
        let outcome =
            match (Status(routed.context.status & STATUS_BITS), routed.context.op, routed.slot) {
                (Status::SUCCESS, op::READ, Some(slot)) => {
                    routed.data(cx.slots.guard, Access::WRITE).and_then(|mut data| {
                        let buffer = self.queues.slot(slot, data.left());
                        data.visit(buffer.len(), |done, part| {
                            part.view.copy_from_view(buffer.slice(done, part.view.len()))
                        })
                    })
                }
                (Status::SUCCESS, ..) => Ok(()),
                (status, ..) => Err(status.into()),
            };
        self.retire(cx, key, Some(outcome.map(|()| 0)));
    }

    /// Removes a command. With no outcome it waits, and will start again from the beginning.
    fn retire(&mut self, cx: &mut StepContext<'_, '_>, key: usize, outcome: Option<Outcome>) {
        let RoutedCommand { guest, slot, .. } = self.commands.remove(key);
        self.free_slots.extend(slot);
        match outcome {
            Some(outcome) => cx.disk.done.push((guest.permit, outcome)),
            None => cx.disk.waiting.push_back(guest),
        }
    }
}
