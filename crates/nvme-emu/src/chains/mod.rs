//! Runs chains: a read, a call of the client's function, the reads that it asks for, and so on.
//!
//! Every read goes through the IOMMU, and takes whichever route its file has by then. A chain that
//! waits for its queue group's next turn holds no translation, so it delays no revocation.

mod batch;
mod reads;
mod relay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use byway_bpf_chains::Engine as _;
use byway_bpf_chains::chain::{self, Chain, MAX_RESULT_BYTES, Read};
use byway_iommu_model::{Access, DeviceId, Seen};
use byway_nvme::chain::{self as wire, FILE_BYTES, INLINE_BYTES};
use byway_nvme::spec::{Command, Status};
use byway_nvme::vendor::Handle;
use slab::Slab;

use self::reads::Located;
use crate::budget::Claim;
use crate::client::{ChainFunction, Client, Namespaces};
use crate::datapath::Inbox;
use crate::dma::Region;
use crate::failure::{self, Failure};
use crate::file::Window;
use crate::queue::{Permit, QueueGroup};
use crate::shared::Translator;

/// The most chains that a queue group runs at once. Others wait for one of those to end.
const MAX_TASKS: usize = 64;
/// The most memory that a running chain touches.
const TASK_BYTES: u64 = 256 << 10;
/// What a hop costs beside its instructions and bytes.
const HOP_COST: u32 = 192;

/// A completion's status and result.
type CompletionFields = (Status, u64);

/// One of a chain's files.
struct ChainFile {
    handle: Handle,
    /// What the chain has read of it.
    bytes: u64,
}

/// One chain in progress, or the memory for the next.
pub struct Task {
    pub permit: Permit,
    command: Command,
    /// Never empty while the chain runs.
    files: Vec<ChainFile>,
    function: Arc<ChainFunction>,
    chain: Chain,
    /// A bit for each read of this hop that has not started.
    unstarted: u32,
    /// How many of them a block medium has in flight.
    in_flight: u32,
    /// When the timing model has finished this hop's reads.
    due: Option<Instant>,
    /// Set from when the chain ends until its completion is posted.
    ended: Option<Result<(), CompletionFields>>,
    was_relayed: bool,
    /// Where a drive or the file system puts what it reads, made when first needed.
    staging: Option<Arc<Region>>,
    _claim: Option<Claim>,
}

/// A queue group's chains.
#[allow(clippy::vec_box, reason = "tasks move from list to list on every hop")]
pub struct Chains {
    runnable: VecDeque<Box<Task>>,
    /// Those that wait for the medium.
    waiting: Slab<Box<Task>>,
    spare: Vec<Box<Task>>,
    allocated: usize,
    /// Where a worker sends a chain whose hops it has relayed, for [`resume`](Self::resume).
    inbox: Arc<dyn Inbox<Box<Task>>>,
}

macro_rules! opaque {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque!(Task, Chains);

fn failure_fields(failure: impl Into<Failure>) -> CompletionFields {
    failure::encode(Err(failure.into()))
}

impl Chains {
    pub fn new(inbox: Arc<dyn Inbox<Box<Task>>>) -> Self {
        let (runnable, waiting, spare) = Default::default();
        Self { runnable, waiting, spare, allocated: 0, inbox }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    /// Takes back a chain from a worker.
    pub fn resume(&mut self, task: Box<Task>) {
        self.runnable.push_back(task);
    }

    /// Memory for a chain of the given function, or `None` if it must wait.
    #[inline]
    fn take(
        &mut self,
        client: &Client,
        permit: Permit,
        fields: &wire::Run,
    ) -> Result<Option<Box<Task>>, Status> {
        if let Some(at) =
            self.spare.iter().rposition(|task| task.function.number == fields.function)
        {
            return Ok(Some(self.spare.swap_remove(at)));
        }
        // The controller's thread may hold the lock and be off its CPU.
        let Some(functions) = client.functions.try_read() else { return Ok(None) };
        let function = Arc::clone(functions.get(&fields.function).ok_or(wire::UNKNOWN_FUNCTION)?);
        drop(functions);
        if let Some(mut task) = self.spare.pop() {
            task.chain.assign(function.engine.program());
            task.function = function;
            return Ok(Some(task));
        }
        // A queue group's first chain is paid for with its queue, so that it always makes progress.
        let claim = client.budgets.chain_bytes.claim(TASK_BYTES);
        if self.allocated == MAX_TASKS || (claim.is_none() && self.allocated > 0) {
            return Ok(None);
        }
        self.allocated += 1;
        Ok(Some(Box::new(Task {
            permit,
            command: Command::new(wire::RUN, 0),
            files: Vec::new(),
            chain: Chain::new(function.engine.program()),
            function,
            unstarted: 0,
            in_flight: 0,
            due: None,
            ended: None,
            was_relayed: false,
            staging: None,
            _claim: claim,
        })))
    }

    /// Starts, defers or fails a chain command.
    #[inline(never)]
    pub fn start(
        &mut self,
        translator: Translator<'_>,
        queues: &mut QueueGroup,
        permit: Permit,
        command: &Command,
    ) {
        let fields = wire::Run::decode(command);
        let taken = match translator.client.namespaces {
            Namespaces::Files => self.take(translator.client, permit, &fields),
            Namespaces::Disk { .. } => Err(Status::INVALID_OPCODE),
        };
        match taken {
            Ok(Some(mut task)) => {
                (task.permit, task.command) = (permit, *command);
                (task.in_flight, task.due, task.was_relayed) = (0, None, false);
                task.files.clear();
                task.files.push(ChainFile { handle: fields.file, bytes: 0 });
                let begun = task.begin(translator, &fields);
                task.ended = begun.err().map(|failure| Err(failure_fields(failure)));
                self.runnable.push_back(task);
            }
            Ok(None) => queues.deferred.push_back((permit, *command)),
            Err(status) => queues.complete(permit, Err(status.into())),
        }
    }
}

impl ChainFile {
    #[inline(always)]
    fn device(&self) -> DeviceId {
        DeviceId(self.handle.nsid)
    }

    /// Its window, if the client may still read it.
    #[inline(always)]
    fn window<'g>(&self, translator: Translator<'g>) -> Result<Seen<'g, Window>, Failure> {
        let (Translator { guard, shared, client }, window) = (translator, self.handle.window.0);
        Ok(shared.iommu.window(guard, client.pasid, window, self.device(), Access::READ)?)
    }
}

impl Task {
    /// The file that a read of this hop is of.
    #[inline(always)]
    fn file_of(&self, read: usize) -> &ChainFile {
        &self.files[self.chain.file(read)]
    }

    /// Checks the command's buffer, copies its files and input, and prefetches its first read.
    #[inline]
    fn begin(&mut self, translator: Translator<'_>, fields: &wire::Run) -> Result<(), Failure> {
        self.files[0].window(translator)?;
        let (room, others) = (fields.room as usize, usize::from(fields.others));
        let first = Read { offset: fields.offset, len: fields.len.into() };
        let input = self.chain.start_across(1 + others, first, fields.input_len.into());
        let input = input.filter(|_| room <= MAX_RESULT_BYTES).ok_or(Status::INVALID_FIELD)?;
        let outside = if input.len() <= INLINE_BYTES {
            input.copy_from_slice(&fields.inline[..input.len()]);
            &mut []
        } else {
            input
        };
        if let len @ 1.. = others * FILE_BYTES + outside.len() {
            let mut buffer = translator.buffer(&self.command, len, Access::READ)?;
            for _ in 0..others {
                let mut entry = [0; FILE_BYTES];
                buffer.copy_next(&mut entry)?;
                self.files.push(ChainFile { handle: wire::decode_file(entry), bytes: 0 });
            }
            buffer.copy_to(outside)?;
        }
        if room > 0 {
            let mut result = translator.buffer(&self.command, room, Access::WRITE)?;
            result.take(room)?.view.prefetch_for_write(64);
        }
        self.expect_reads();
        let mut located = Located::new();
        self.locate(translator, &mut located);
        located.iter().for_each(|blocks| blocks.prefetch(1));
        Ok(())
    }

    /// Copies the chain's result to its client.
    #[inline]
    fn deliver(&self, translator: Translator<'_>) -> CompletionFields {
        let result = self.chain.result();
        if result.len() > wire::Run::decode(&self.command).room as usize {
            return (wire::NO_ROOM, result.len() as u64);
        }
        let buffer = translator.buffer(&self.command, result.len(), Access::WRITE);
        failure::encode(buffer.and_then(|to| to.copy_from(result)).map(|()| result.len() as u64))
    }

    #[inline]
    fn expect_reads(&mut self) {
        self.unstarted = (1 << self.chain.reads().len()) - 1;
    }

    /// Calls the function on a hop whose reads are all in. Returns whether the chain goes on.
    #[inline]
    fn step(&mut self) -> bool {
        for (index, read) in self.chain.reads().iter().enumerate() {
            self.files[self.chain.file(index)].bytes += read.len;
        }
        match self.chain.step(&self.function.engine) {
            Ok(chain::Step::Read) => self.expect_reads(),
            Ok(chain::Step::Done) => self.ended = Some(Ok(())),
            Err(failure) => self.ended = Some(Err((wire::FAILED, failure.encode()))),
        }
        self.ended.is_none()
    }

    fn fail(&mut self, failure: impl Into<Failure>) {
        self.ended = Some(Err(failure_fields(failure)));
    }
}
