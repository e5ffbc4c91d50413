//! Runs a lane's commands: translates each, and serves it or hands it on.

use std::sync::Arc;

use byway_iommu_model::{Access, Guard, Pasid, Seen, Table};
use byway_nvme::spec::{Command, Status};

use super::block::{BlockIo, Transfer};
use super::burst::Burst;
use super::delay::Delayed;
use super::exits::ExitWatch;
use super::memory::{self, Copy};
use super::{Lane, Mailbox, Ticket};
use crate::data::Data;
use crate::device::Shared;
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::meter::Kind;
use crate::request::{Op, Request};
use crate::share::Work;
use crate::workers::Job;
use crate::{Client, Medium};

/// The most commands that a lane starts in one turn.
pub const BATCH: usize = 16;
/// A turn ends once it has this many bytes to copy.
pub const TURN_BYTES: usize = 128 << 10;

/// What became of a command.
pub enum Step<'g> {
    /// It is done.
    Done(Outcome),
    /// It needs only this copy, whose memory is on its way into the cache.
    Copy(Copy<'g>),
    /// It will complete later.
    Started,
    /// It cannot start yet.
    Deferred,
}

/// What a lane's turn translates with. Buffers are in `client`'s memory.
#[derive(Clone, Copy)]
pub struct Turn<'g> {
    pub guard: &'g Guard<'g>,
    pub shared: &'g Shared,
    pub client: &'g Arc<Client>,
}

/// A command that the IOMMU has allowed.
pub struct Admitted<'g> {
    pub ticket: Ticket,
    pub request: Request,
    pub window: Seen<'g, Window>,
    pub table: Seen<'g, Table>,
}

/// The part of a poller that serves commands.
pub struct Engine {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub mailbox: Arc<Mailbox>,
    pub block: BlockIo,
    pub delayed: Delayed,
    pub exits: ExitWatch,
    /// Commands that the workers have.
    pub jobs: usize,
    /// Whether they have been given any since the poller last looked at the clock.
    pub has_new_jobs: bool,
}

impl Engine {
    /// Gives a lane its turn: its deferred commands if it has any, or else up to `ready` new ones.
    #[inline]
    pub fn turn(&mut self, turn: Turn<'_>, key: usize, lane: &mut Lane, ready: u32) -> Work {
        let mut burst = Burst::new(turn, turn.client.pasid, self.index);
        let (retries, mut work) = (lane.deferred.len().min(BATCH), Work::default());
        for _ in 0..retries {
            // A deferred command was paid for when it was taken.
            if let Some((ticket, command)) = lane.deferred.pop_front() {
                self.start(turn, lane, &mut burst, ticket, &command);
            }
        }
        for _ in 0..if retries > 0 { 0 } else { ready } {
            let (ticket, command) = lane.take(key);
            let copied = Request::decode(&command, turn.client)
                .ok()
                .and_then(|request| burst.add(ticket, &command, &request));
            work.bytes +=
                copied.unwrap_or_else(|| self.start(turn, lane, &mut burst, ticket, &command));
            work.commands += 1;
            if work.bytes >= TURN_BYTES {
                break;
            }
        }
        burst.run(lane);
        if lane.chains.has_work() {
            self.run_chains(turn, lane, &mut work);
        }
        work
    }

    /// Whether some command is with a worker of ours, or may be with one of io_uring's.
    #[inline]
    pub fn has_delegated(&self) -> bool {
        self.jobs > 0 || self.block.writes > 0
    }

    /// The general path, for any command. Returns how many bytes it moves.
    #[inline(never)]
    fn start<'g>(
        &mut self,
        turn: Turn<'g>,
        lane: &mut Lane,
        burst: &mut Burst<'g>,
        ticket: Ticket,
        command: &Command,
    ) -> usize {
        let (client, mut bytes) = (turn.client, 0);
        let step = Request::decode(command, client).and_then(|request| {
            let step = self.serve(turn, client.pasid, ticket, command, request, false)?;
            bytes = request.bytes();
            Ok(step)
        });
        match step {
            Ok(Step::Copy(copy)) => burst.push(ticket, copy),
            Ok(Step::Started) => lane.show_delegated(self.has_delegated()),
            Ok(Step::Deferred) => lane.deferred.push_back((ticket, *command)),
            Ok(Step::Done(outcome)) => {
                client.counters[self.index].add_direct();
                lane.complete(ticket, outcome);
            }
            // Chains are not requests, so that plain commands pay nothing for them.
            Err(_) if command.opcode == byway_nvme::chain::RUN => {
                turn.start(lane, ticket, command);
            }
            Err(failure) => lane.complete(ticket, Err(failure)),
        }
        bytes
    }

    /// Serves a request on a window of `pasid`, with the buffer that `command` names. With `kernel`, a
    /// worker gets it even if the medium could serve it.
    pub fn serve<'g>(
        &mut self,
        Turn { guard, shared, client }: Turn<'g>,
        pasid: Pasid,
        ticket: Ticket,
        command: &Command,
        request: Request,
        kernel: bool,
    ) -> Result<Step<'g>, Failure> {
        let window = shared.iommu.window(
            guard,
            pasid,
            request.window.0,
            request.device,
            request.file_access(),
        )?;
        let admitted =
            Admitted { ticket, request, window, table: window.get().mapping.table(guard) };
        let len = request.len as usize;
        let data = request
            .buffer_access()
            .map(|access| Data::new(client, guard, command, len, access))
            .transpose()?;

        let direct = match (
            request.op,
            shared.medium(request.device).ok_or(Status::INVALID_NAMESPACE)?,
            &data,
        ) {
            _ if kernel || (request.modifies() && window.file.state.has_dead_writers()) => None,
            (Op::Read | Op::Write, Medium::Memory(medium), Some(data)) => {
                let step = memory::transfer(&admitted, medium.view(), data.clone())?;
                match &shared.timing {
                    None => step,
                    Some(model) => step.map(|step| self.delayed.hold(model, &admitted, step)),
                }
            }
            (Op::Read | Op::Write, medium @ Medium::Block { .. }, Some(data)) => {
                Transfer::plan(&admitted, medium, || data.clone().pin())?
                    .map(|transfer| self.block.start(transfer))
            }
            (Op::WriteZeroes, Medium::Memory(medium), _) => {
                memory::write_zeroes(&admitted, medium.view())?
            }
            (Op::Sync { all: false }, medium, _) if admitted.flush_is_enough() => {
                Some(match medium {
                    Medium::Memory(_) => {
                        Step::Done(window.file.check_durable().map(|()| 0).map_err(Failure::from))
                    }
                    Medium::Block { .. } => self.block.flush(&admitted, medium),
                })
            }
            _ => None,
        };
        if !matches!(direct, None | Some(Step::Deferred)) {
            let moved = request.len.min(admitted.table.size.saturating_sub(request.offset));
            window.file.meter.count_direct(self.index, Kind::of(request.op), moved);
        }
        direct.map_or_else(|| self.hand_to_kernel(guard, client, command, &admitted, data), Ok)
    }

    #[cold]
    fn hand_to_kernel<'g>(
        &mut self,
        guard: &'g Guard<'g>,
        client: &'g Arc<Client>,
        command: &Command,
        admitted: &Admitted<'g>,
        data: Option<Data<'g>>,
    ) -> Result<Step<'g>, Failure> {
        let receipt = match admitted.request.op {
            Op::Append if !command.mptr.is_multiple_of(8) => {
                return Err(Status::INVALID_FIELD.into());
            }
            Op::Append => Some(client.whole_segment(guard, command.mptr, 8, Access::WRITE)?.pin()),
            _ => None,
        };
        let job = Job {
            ticket: admitted.ticket,
            poller: Arc::clone(&self.mailbox),
            client: Arc::clone(client),
            command: *command,
            request: admitted.request,
            window: admitted.window.pin(),
            buffer: data.map(Data::pin).transpose()?.unwrap_or_default(),
            receipt,
        };
        self.has_new_jobs |= job.start(&self.shared.workers);
        self.jobs += 1;
        Ok(Step::Started)
    }
}

impl Admitted<'_> {
    /// Whether flushing the medium does all that `fdatasync` would.
    fn flush_is_enough(&self) -> bool {
        let state = &self.window.file.state;
        self.table.withheld.is_empty()
            && !state.has_unsynced_changes()
            && !state.stamp_is_due()
            && self.window.file.kernel.is_running()
    }

    /// Translates the request's range; see [`Table::translate`].
    #[inline]
    pub fn translate(&self, visit: impl FnMut(byway_iommu_model::BlockRange)) -> Option<usize> {
        let Request { op, offset, len, fua, .. } = self.request;
        // A write that must be durable also needs its blocks' allocation to be.
        let open = &self.window.file;
        if fua && (open.state.has_unsynced_changes() || !open.kernel.is_running()) {
            return None;
        }
        let moved = self.table.translate(offset..offset + len, op != Op::Read, visit)?;
        if op != Op::Read && moved > 0 {
            self.window.file.state.note_direct_write();
        }
        Some(moved)
    }
}
