//! Carries out one request for any of the services: checks it with the IOMMU, and then copies it,
//! gives it to a block medium, or relays it to the file system.

mod block;
mod copy_batch;
mod dataset;
mod delay;
mod issuer;
mod memory;
mod relay;
mod wakeup;

use std::io;
use std::sync::Arc;

use byway_iommu_model::{Access, Pasid, Seen, Table};
use byway_media::Medium;
use byway_nvme::spec::{Command, Status};

pub use self::block::{BlockIo, Transfer};
pub use self::copy_batch::CopyBatch;
use self::delay::Delayed;
pub use self::issuer::{ChainRead, Inbox, Issuer, RouterStep};
pub use self::memory::{Copy, read_blocks};
pub use self::relay::Relayed;
use self::relay::{MAX_CACHED_READ, Relay};
pub use self::wakeup::Wakeup;
use crate::data::DataPointer;
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::process::Process;
use crate::request::{Op, Request};
use crate::shared::{Shared, Translator};
use crate::sys::ExitWatch;

/// The most commands that a queue group starts in one turn.
pub const BATCH: usize = 16;
/// A turn ends once it has this many bytes to copy.
pub const TURN_BYTES: usize = 128 << 10;

/// How far a request has got.
pub enum Progress<'g> {
    /// It is done.
    Done(Outcome),
    /// It needs only this copy, whose memory is on its way into the cache.
    Copy(Copy<'g>),
    /// It will complete later, under its [`Issuer`].
    Started,
    /// It cannot start yet.
    Deferred,
}

/// Where a request comes from.
#[derive(Clone, Copy)]
pub struct Origin<'c> {
    /// The address space of its window.
    pub pasid: Pasid,
    /// Whether to relay it even if the medium could serve it.
    pub must_relay: bool,
    /// A routed disk's host, whose exit cancels a change although the window is not its own.
    pub guest: Option<&'c Arc<Process>>,
}

/// A request that the IOMMU has allowed.
pub struct Authorized<'g> {
    pub issuer: Issuer,
    pub request: Request,
    pub window: Seen<'g, Window>,
    pub table: Seen<'g, Table>,
}

/// One poller's requests in flight.
pub struct Datapath {
    /// The poller's index, which picks its counters.
    pub poller: usize,
    pub block: BlockIo,
    pub delayed: Delayed,
    pub exits: ExitWatch,
    inbox: Arc<dyn Inbox<Relayed>>,
    /// Relayed requests and chains that have not come back.
    pub relayed: usize,
    /// Whether a worker has been given a request since the poller last cleared this.
    pub has_new_jobs: bool,
}

impl Datapath {
    pub fn new(poller: usize, shared: &Shared, inbox: Arc<dyn Inbox<Relayed>>) -> io::Result<Self> {
        Ok(Self {
            poller,
            block: BlockIo::new()?,
            delayed: Delayed::default(),
            exits: ExitWatch::new(&shared.processes)?,
            inbox,
            relayed: 0,
            has_new_jobs: false,
        })
    }

    /// Whether some request is with a worker of ours, or may be with one of io_uring's.
    #[inline]
    pub fn has_delegated(&self) -> bool {
        self.relayed > 0 || self.block.writes > 0
    }

    /// Serves a request, with the buffer that `command` names.
    pub fn serve<'g>(
        &mut self,
        translator: Translator<'g>,
        Origin { pasid, must_relay, guest }: Origin<'_>,
        issuer: Issuer,
        command: &Command,
        request: Request,
    ) -> Result<Progress<'g>, Failure> {
        let Translator { guard, shared, .. } = translator;
        let window = shared.iommu.window(
            guard,
            pasid,
            request.window.0,
            request.device,
            request.file_access(),
        )?;
        let authorized =
            Authorized { issuer, request, window, table: window.get().mapping.table(guard) };
        let len = request.len as usize;
        let data = request
            .buffer_access()
            .map(|access| translator.buffer(command, len, access))
            .transpose()?;

        let direct = match (
            request.op,
            translator.medium(request.device).ok_or(Status::INVALID_NAMESPACE)?,
            &data,
        ) {
            _ if must_relay || (request.modifies() && window.file.state.has_dead_writers()) => None,
            (Op::Read | Op::Write, Medium::Memory(medium), Some(data)) => {
                let progress = memory::transfer(&authorized, medium.view(), data.clone())?;
                match &shared.timing {
                    None => progress,
                    Some(model) => {
                        progress.map(|progress| self.delayed.hold(model, &authorized, progress))
                    }
                }
            }
            (Op::Read, Medium::Block { .. }, Some(data)) if authorized.read_clean(data.clone()) => {
                Some(Progress::Done(request.moved(len)))
            }
            (Op::Read | Op::Write, medium @ Medium::Block { .. }, Some(data)) => {
                Transfer::plan(&authorized, medium, || data.clone().pin())?
                    .map(|transfer| self.block.start(transfer))
            }
            (Op::WriteZeroes, Medium::Memory(medium), _) => {
                memory::write_zeroes(&authorized, medium.view())?
            }
            (Op::Sync { all: false }, medium, _) if authorized.flush_is_enough() => {
                Some(match medium {
                    Medium::Memory(_) => Progress::Done(
                        window.file.check_durable().map(|()| 0).map_err(Failure::from),
                    ),
                    Medium::Block { .. } => self.block.flush(&authorized),
                })
            }
            _ => None,
        };
        if !matches!(direct, None | Some(Progress::Deferred)) {
            let moved = request.len.min(authorized.table.size.saturating_sub(request.offset));
            window.file.meter.count_direct(self.poller, request.op.kind(), moved);
            if request.op == Op::Read {
                // A disk's own read has only started.
                let is_done = matches!(direct, Some(Progress::Done(_)));
                window.file.note_read(request.offset, request.len, is_done);
            }
        }
        direct.map_or_else(|| self.relay(translator, command, &authorized, data, guest), Ok)
    }

    #[cold]
    fn relay<'g>(
        &mut self,
        Translator { guard, shared, client }: Translator<'g>,
        command: &Command,
        authorized: &Authorized<'g>,
        data: Option<DataPointer<'g>>,
        guest: Option<&Arc<Process>>,
    ) -> Result<Progress<'g>, Failure> {
        let receipt = match authorized.request.op {
            Op::Append if !command.mptr.is_multiple_of(8) => {
                return Err(Status::INVALID_FIELD.into());
            }
            Op::Append => Some(client.whole_segment(guard, command.mptr, 8, Access::WRITE)?.pin()),
            _ => None,
        };
        let relay = Relay {
            issuer: authorized.issuer,
            poller: Arc::clone(&self.inbox),
            client: Arc::clone(client),
            command: *command,
            request: authorized.request,
            window: authorized.window.pin(),
            buffer: data.map(DataPointer::pin).transpose()?.unwrap_or_default(),
            receipt,
            guest: guest.cloned(),
        };
        self.has_new_jobs |= relay.start(&shared.workers);
        self.relayed += 1;
        Ok(Progress::Started)
    }
}

impl Authorized<'_> {
    /// Whether flushing the medium does all that `fdatasync` would.
    fn flush_is_enough(&self) -> bool {
        let state = &self.window.file.state;
        self.table.withheld.is_empty()
            && !state.has_unsynced_changes()
            && !state.stamp_is_due()
            && self.window.file.kernel.is_running()
    }

    /// Serves a miss of the read cache from the page cache, if that spares a disk the read. Returns
    /// whether it has.
    fn read_clean(&self, data: DataPointer<'_>) -> bool {
        let (Request { offset, len, .. }, open) = (self.request, &self.window.file);
        open.misses.get().is_some()
            && len <= MAX_CACHED_READ
            && data.contiguous().is_some_and(|buffer| {
                open.kernel.read_clean(offset, buffer.view)
                    && !buffer.region.memory.mapping.is_lost()
            })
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
