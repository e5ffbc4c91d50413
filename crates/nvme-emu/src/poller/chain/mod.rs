//! Runs chains: a read, a call of the client's function, the reads that it asks for, and so on.
//!
//! Every hop goes through the IOMMU, and takes whichever route the file has by then. A chain that
//! waits for its lane's next turn holds no translation, so it delays no revocation.

mod kernel;
mod reads;
mod wave;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use byway_bpf_chains::chain::{self, Chain, Read, SCRATCH_BYTES};
use byway_bpf_chains::{Compiled, Engine as _};
use byway_iommu_model::{Access, DeviceId, Seen};
use byway_nvme::chain::{self as wire, INLINE_BYTES};
use byway_nvme::spec::{Command, Status};
use byway_nvme::vendor::Handle;
use slab::Slab;

use self::reads::Located;
use super::engine::Turn;
use super::{Lane, Ticket};
use crate::data::Data;
use crate::dma::Region;
use crate::failure::{self, Failure};
use crate::file::Window;
use crate::{Claim, Client, Namespaces};

/// The most chains that a lane runs at once. Others wait for one of those to end.
const MAX_RUNS: usize = 64;
/// The most memory that a running chain touches.
const RUN_BYTES: u64 = 256 << 10;
/// What a hop costs beside its instructions and bytes.
const HOP_COST: u32 = 192;

/// A loaded storage function.
pub struct Function {
    pub number: u32,
    pub engine: Compiled,
    pub _claim: Claim,
}

/// A completion's status and result.
type Ending = (Status, u64);

/// One chain in progress, or the memory for the next.
pub struct Run {
    pub ticket: Ticket,
    command: Command,
    file: Handle,
    function: Arc<Function>,
    chain: Chain,
    /// A bit for each read of this hop that has not started.
    unstarted: u32,
    /// How many the medium is working on.
    in_flight: u32,
    /// When the timing model has finished this hop's reads.
    due: Option<Instant>,
    /// How the chain has ended, if it has while the poller was not looking.
    ended: Option<Result<(), Ending>>,
    used_kernel: bool,
    /// What its hops have read.
    bytes: u64,
    /// Where the kernel puts what it reads, made when first needed.
    staging: Option<Arc<Region>>,
    _claim: Option<Claim>,
}

/// A lane's chains.
#[derive(Default)]
#[allow(clippy::vec_box, reason = "runs move from list to list on every hop")]
pub struct Chains {
    runnable: VecDeque<Box<Run>>,
    /// Those that wait for the medium.
    waiting: Slab<Box<Run>>,
    spare: Vec<Box<Run>>,
    allocated: usize,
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
opaque!(Function, Run, Chains);

fn ending(failure: impl Into<Failure>) -> Ending {
    failure::encode(Err(failure.into()))
}

impl Chains {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    /// Takes back a chain from the kernel route.
    pub fn resume(&mut self, run: Box<Run>) {
        self.runnable.push_back(run);
    }

    /// Memory for a chain of the given function, or `None` if it must wait.
    #[inline]
    fn take(
        &mut self,
        client: &Client,
        ticket: Ticket,
        fields: &wire::Run,
    ) -> Result<Option<Box<Run>>, Status> {
        if let Some(at) = self.spare.iter().rposition(|run| run.function.number == fields.function)
        {
            return Ok(Some(self.spare.swap_remove(at)));
        }
        // The controller's thread may hold the lock and be off its CPU.
        let Some(functions) = client.functions.try_read() else { return Ok(None) };
        let function = Arc::clone(functions.get(&fields.function).ok_or(wire::UNKNOWN_FUNCTION)?);
        drop(functions);
        if let Some(mut run) = self.spare.pop() {
            run.chain.assign(function.engine.program());
            run.function = function;
            return Ok(Some(run));
        }
        // A lane's first chain is paid for with its queue, so that it always makes progress.
        let claim = client.budgets.chain_bytes.claim(RUN_BYTES);
        if self.allocated == MAX_RUNS || (claim.is_none() && self.allocated > 0) {
            return Ok(None);
        }
        self.allocated += 1;
        Ok(Some(Box::new(Run {
            ticket,
            command: Command::new(wire::RUN, 0),
            file: fields.file,
            chain: Chain::new(function.engine.program()),
            function,
            unstarted: 0,
            in_flight: 0,
            due: None,
            ended: None,
            used_kernel: false,
            bytes: 0,
            staging: None,
            _claim: claim,
        })))
    }
}

impl<'g> Turn<'g> {
    #[inline(always)]
    fn window(self, file: Handle) -> Result<Seen<'g, Window>, Failure> {
        let (pasid, device) = (self.client.pasid, DeviceId(file.nsid));
        Ok(self.shared.iommu.window(self.guard, pasid, file.window.0, device, Access::READ)?)
    }

    #[inline]
    fn buffer(self, command: &Command, len: usize, access: Access) -> Result<Data<'g>, Failure> {
        Data::new(self.client, self.guard, command, len, access)
    }

    /// Takes a chain command, or defers it.
    #[inline(never)]
    pub fn start(self, lane: &mut Lane, ticket: Ticket, command: &Command) {
        let fields = wire::Run::decode(command);
        let taken = match self.client.namespaces {
            Namespaces::Files => lane.chains.take(self.client, ticket, &fields),
            _ => Err(Status::INVALID_OPCODE),
        };
        match taken {
            Ok(Some(mut run)) => {
                (run.ticket, run.command, run.file) = (ticket, *command, fields.file);
                (run.in_flight, run.due, run.used_kernel, run.bytes) = (0, None, false, 0);
                run.ended = self.begin(&mut run, &fields).err().map(|failure| Err(ending(failure)));
                lane.chains.runnable.push_back(run);
            }
            Ok(None) => lane.deferred.push_back((ticket, *command)),
            Err(status) => lane.complete(ticket, Err(status.into())),
        }
    }

    #[inline]
    fn begin(self, run: &mut Run, fields: &wire::Run) -> Result<(), Failure> {
        let (window, room) = (self.window(fields.file)?, usize::from(fields.room));
        let first = Read { offset: fields.offset, len: fields.len.into() };
        let input = run.chain.start(first, fields.input_len.into());
        let input = input.filter(|_| room <= SCRATCH_BYTES).ok_or(Status::INVALID_FIELD)?;
        match input.len() {
            len @ ..=INLINE_BYTES => input.copy_from_slice(&fields.inline[..len]),
            len => self.buffer(&run.command, len, Access::READ)?.copy_to(input)?,
        }
        if room > 0 {
            let mut result = self.buffer(&run.command, room, Access::WRITE)?;
            result.take(room)?.view.prefetch_for_write(64);
        }
        run.expect_reads();
        let mut located = Located::new();
        self.locate(run, &window.get().mapping.table(self.guard), &mut located);
        located.iter().for_each(|blocks| blocks.prefetch(1));
        Ok(())
    }

    /// Hands a chain's result to its client.
    #[inline]
    fn deliver(self, run: &Run) -> Ending {
        let result = run.chain.result();
        if result.len() > wire::Run::decode(&run.command).room.into() {
            return (wire::NO_ROOM, result.len() as u64);
        }
        let buffer = self.buffer(&run.command, result.len(), Access::WRITE);
        failure::encode(buffer.and_then(|to| to.copy_from(result)).map(|()| result.len() as u64))
    }
}

impl Run {
    #[inline]
    fn expect_reads(&mut self) {
        self.unstarted = (1 << self.chain.reads().len()) - 1;
    }

    /// Calls the function on a hop whose reads are all in. Returns whether the chain goes on.
    #[inline]
    fn step(&mut self) -> bool {
        self.bytes += self.chain.reads().iter().map(|read| read.len).sum::<u64>();
        match self.chain.step(&self.function.engine) {
            Ok(chain::Step::Read) => self.expect_reads(),
            Ok(chain::Step::Done) => self.ended = Some(Ok(())),
            Err(failure) => self.ended = Some(Err((wire::FAILED, failure.encode()))),
        }
        self.ended.is_none()
    }

    fn fail(&mut self, failure: impl Into<Failure>) {
        self.ended = Some(Err(ending(failure)));
    }
}
