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
use super::command::{RoutedCommand, STATUS_BITS, StepContext};
use super::{DiskQueues, GuestCommand};
use crate::client::Client;
use crate::datapath::{
    BATCH, CopyBatch, Datapath, Issuer, Origin, Progress, RouterStep, TURN_BYTES,
};
use crate::failure::{Failure, Outcome};
use crate::queue::QueueGroup;
use crate::request::{Op, Request};
use crate::shared::{Shared, Translator};
use crate::sys::Interrupter;

/// Commands beyond this many wait. A [`RouterStep`] has 16 bits for a command's key.
const MAX_COMMANDS: usize = 4096;

/// The router's side of a disk's function, from its attach to its detach.
#[derive(Debug)]
pub struct AttachedFunction {
    pub(super) classifier: Classifier,
    pub(super) queues: NotifyQueues,
    /// Has the notify memory mapped at IOVA zero, for steps whose data is in a slot.
    pub(super) client: Arc<Client>,
    interrupt: OwnedFd,
    /// The function's address space, and its files there.
    pub(super) pasid: Pasid,
    pub(super) offer: Attach,
    pub(super) commands: Slab<RoutedCommand>,
    /// The most recently used last, since that one is still in the cache.
    pub(super) free_slots: Vec<u8>,
    /// For each slot, the command that the function has been told of.
    pub(super) notified: [Option<usize>; SLOTS as usize],
    pub(super) notices_in_flight: u32,
    /// The slot of a flush that belongs to a controller, and to no command.
    flushing: Option<u8>,
    pub(super) unpublished: bool,
    /// Steps that have finished, or with no outcome must be tried again.
    pub(super) events: VecDeque<(RouterStep, Option<Outcome>)>,
    pub(super) generation: u32,
    /// Whether steps may be in flight on answers of an earlier generation.
    draining: bool,
    /// The function is being detached: commands go back to waiting as soon as their steps end.
    pub(super) detaching: bool,
}

impl AttachedFunction {
    pub fn new(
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
            commands: Slab::new(),
            free_slots: (0..SLOTS as u8).rev().collect(),
            notified: [None; SLOTS as usize],
            notices_in_flight: 0,
            flushing: None,
            unpublished: false,
            events: VecDeque::new(),
            generation: 0,
            draining: false,
            detaching: false,
        }
    }

    /// The classifier's first view of a command.
    #[inline]
    fn describe(&self, client: &Client, command: &Command) -> Result<Context, Failure> {
        let Request { op, mut offset, len, fua, .. } = Request::decode(command, client)?;
        let op = match op {
            Op::Read | Op::Write if len > SLOT_BYTES as u64 => {
                return Err(Status::INVALID_FIELD.into());
            }
            Op::Read => op::READ,
            Op::Sync { .. } => op::FLUSH,
            Op::Write => op::WRITE,
            Op::WriteZeroes | Op::Allocate { .. } => op::WRITE_ZEROES,
            Op::Deallocate => {
                offset = 1 << client.namespaces.block_shift();
                op::DISCARD
            }
            _ => return Err(Status::INVALID_OPCODE.into()),
        };
        let (to, chunk_shift) =
            ([0, 1].map(|file| Position { offset, file }), self.offer.chunk_shift);
        Ok(Context { to, offset, len, op, fua: fua.into(), chunk_shift, ..Context::default() })
    }

    /// Starts up to `ready` of a queue group's commands. Returns whether any is left for [`poll`](Self::poll).
    ///
    /// A command that goes only to files and is done at once, which is the usual case, leaves no state.
    #[inline]
    pub(super) fn turn(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'_>,
        key: usize,
        queues: &mut QueueGroup,
        ready: u32,
        disk: &mut DiskQueues,
    ) -> bool {
        let client = translator.client;
        let counters = &client.counters[datapath.poller];
        let mut copies = CopyBatch::new(translator, self.pasid, datapath.poller);
        let mut others = ArrayVec::<_, BATCH>::new();
        let mut bytes = 0;
        for _ in 0..ready {
            if bytes >= TURN_BYTES {
                break;
            }
            let (permit, command) = queues.take(key);
            let guest = || GuestCommand { permit, client: Arc::clone(client), command };
            if !disk.waiting.is_empty() || self.commands.len() >= MAX_COMMANDS {
                disk.waiting.push_back(guest());
                continue;
            }
            let mut context = match self.describe(client, &command) {
                Ok(context) => context,
                Err(failure) => {
                    queues.complete(permit, Err(failure));
                    continue;
                }
            };
            let verdict = self.classifier.run(&mut context);
            if verdict.is_some_and(|verdict| verdict & !HOOK_ON_ERROR == FAST | TWIN)
                && let (Ok(first), Ok(second)) =
                    (self.request(&context, 0), self.request(&context, 1))
                && let Some(len) = copies.add_twins(permit, &command, [&first, &second])
            {
                bytes += len;
                continue;
            }
            let Some(verdict) = verdict.filter(|verdict| verdict & !HOOK_ON_ERROR == FAST) else {
                others.push((
                    self.commands.insert(RoutedCommand::new(guest(), context, self.generation)),
                    verdict,
                ));
                continue;
            };
            let request = self.request(&context, 0);
            if let Some(len) =
                request.as_ref().ok().and_then(|request| copies.add(permit, &command, request))
            {
                bytes += len;
                continue;
            }
            let step = RouterStep {
                group: permit.group,
                command: self.commands.vacant_key() as u16,
                leg: 0,
            };
            let started = request.and_then(|request| {
                bytes += request.bytes();
                let origin =
                    Origin { pasid: self.pasid, must_relay: false, guest: client.process() };
                datapath.serve(translator, origin, Issuer::Router(step), &command, request)
            });
            match started {
                Ok(Progress::Copy(copy)) => copies.push(permit, copy),
                Ok(Progress::Done(Ok(result))) => {
                    counters.add_direct();
                    queues.complete(permit, Ok(result));
                }
                other => {
                    self.commands.insert(
                        RoutedCommand::new(guest(), context, self.generation).sent(verdict),
                    );
                    self.on_started(step, other);
                }
            }
        }
        copies.run(queues);
        if !others.is_empty() {
            let buffers = Arc::clone(&self.client);
            let mut cx =
                StepContext::new(datapath, Translator { client: &buffers, ..translator }, disk);
            others.into_iter().for_each(|(key, verdict)| self.dispatch(&mut cx, key, verdict));
            self.run_ready_steps(&mut cx);
        }
        !(self.commands.is_empty() && disk.waiting.is_empty() && disk.done.is_empty())
    }

    fn has_room(&self) -> bool {
        !self.detaching && !self.free_slots.is_empty() && self.commands.len() < MAX_COMMANDS
    }

    #[inline]
    pub(super) fn has_work(&self, disk: &DiskQueues) -> bool {
        if self.detaching {
            return self.notices_in_flight > 0 || !self.events.is_empty();
        }
        self.queues.responses.waiting() > 0
            || self.queues.generation().load(Relaxed) != self.generation
            || !self.events.is_empty()
            || (self.has_room() && (!disk.waiting.is_empty() || self.flush_is_due(disk)))
    }

    fn flush_is_due(&self, disk: &DiskQueues) -> bool {
        !disk.flushers.is_empty() && self.flushing.is_none()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    pub(super) fn is_busy_on(&self, cpu: u32) -> bool {
        self.notices_in_flight > 0 && self.queues.function_cpu().load(Relaxed) == cpu
    }

    /// Stops being polled until the function kicks or a step ends, unless there is work already.
    pub(super) fn try_park(&self, disk: &DiskQueues) -> bool {
        self.queues.flags.device_sleeps();
        let idle =
            !(self.has_work(disk) || self.unpublished || (self.detaching && self.is_empty()));
        if !idle {
            self.queues.flags.device_wakes();
        }
        idle
    }

    pub(super) fn poll(
        &mut self,
        datapath: &mut Datapath,
        guard: &Guard<'_>,
        shared: &Shared,
        disk: &mut DiskQueues,
    ) {
        datapath.exits.check();
        let buffers = Arc::clone(&self.client);
        let mut cx =
            StepContext::new(datapath, Translator { guard, shared, client: &buffers }, disk);
        if self.detaching {
            (0..SLOTS.into()).for_each(|slot| {
                self.on_response(&mut cx, slot, Status::SUCCESS, Answer::default())
            });
        } else {
            self.take_responses(&mut cx);
            if self.flush_is_due(cx.disk)
                && let Some(slot) = self.free_slots.pop()
            {
                self.queues.notices.push(&Notice { slot, op: op::FLUSH, ..Notice::default() });
                (self.flushing, self.unpublished) = (Some(slot), true);
            }
        }
        for _ in 0..BATCH {
            let Some(guest) = cx.disk.waiting.pop_front_if(|_| self.has_room()) else {
                break;
            };
            match self.describe(&guest.client, &guest.command) {
                Ok(mut context) => {
                    let verdict = self.classifier.run(&mut context);
                    let key =
                        self.commands.insert(RoutedCommand::new(guest, context, self.generation));
                    self.dispatch(&mut cx, key, verdict);
                }
                Err(failure) => cx.disk.done.push((guest.permit, Err(failure))),
            }
        }
        self.run_ready_steps(&mut cx);
        if self.draining
            && self.commands.iter().all(|(_, routed)| !routed.uses_files_before(self.generation))
        {
            self.draining = false;
            self.queues.drained().store(self.generation, Release);
        }
    }

    fn take_responses(&mut self, cx: &mut StepContext<'_, '_>) {
        // The count first: a withdrawal that came before any of these responses is then seen too.
        let count = self.queues.responses.waiting().min(BATCH as u32);
        let generation = self.queues.generation().load(Acquire);
        if generation != self.generation {
            (self.generation, self.draining) = (generation, true);
            self.classifier.clear_cache();
        }
        for _ in 0..count {
            let response = self.queues.responses.pop();
            let void =
                Answer { flags: response.answer.flags & answer::UNSERVED, ..Answer::default() };
            let answer =
                if response.answer.generation == generation { response.answer } else { void };
            self.on_response(
                cx,
                response.slot as usize,
                Status(response.status as u16 & STATUS_BITS),
                answer,
            );
        }
    }

    fn on_response(
        &mut self,
        cx: &mut StepContext<'_, '_>,
        slot: usize,
        status: Status,
        answer: Answer,
    ) {
        let outcome = if status == Status::SUCCESS { Ok(0) } else { Err(status.into()) };
        if let Some(slot) =
            self.flushing.take_if(|flushing| usize::from(*flushing) == slot && !self.detaching)
        {
            self.free_slots.push(slot);
            if let Some(flusher) = cx.disk.flushers.pop_front() {
                _ = flusher.send(outcome);
            }
        } else if let Some(key) = self.notified.get_mut(slot).and_then(Option::take) {
            self.notices_in_flight -= 1;
            self.commands[key].context.answer = answer;
            self.on_finished(cx, key, FUNCTION, outcome);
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
