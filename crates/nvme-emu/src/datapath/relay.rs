//! Commands that the medium cannot serve, which the daemon makes as system calls on the file.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use byway_media::copy_buffers;
use byway_nvme::memory::{SharedMemory, View};
use byway_nvme::spec::Command;
use byway_nvme::vendor::APPEND_STARTED;
use rustix::io::Errno;

use super::{Inbox, Issuer, dataset};
use crate::client::Client;
use crate::dma::PinnedSegment;
use crate::failure::{Failure, Outcome};
use crate::file::{FileOp, Served, Window};
use crate::process::Process;
use crate::request::{Op, Request};
use crate::workers::{Class, Workers};

/// A change that waits for a dead writer gives up its thread this often, since that writer's last
/// jobs may be waiting for one.
const DEAD_WRITER_WAIT: Duration = Duration::from_millis(10);
/// The longest read that a poller makes from the page cache itself.
pub const MAX_CACHED_READ: u64 = 128 << 10;

/// How a relayed request ended.
#[derive(Debug)]
pub enum Relayed {
    /// The file system has served it.
    Done(Issuer, Outcome),
    /// Nothing was done, and its command should be translated again.
    Retry(Issuer, Command),
}

/// A request on its way to the file system.
pub struct Relay {
    pub issuer: Issuer,
    pub poller: Arc<dyn Inbox<Relayed>>,
    pub client: Arc<Client>,
    pub command: Command,
    pub request: Request,
    pub window: Arc<Window>,
    pub buffer: Vec<PinnedSegment>,
    /// The 8 bytes in which an append tells its client where it ended.
    pub receipt: Option<PinnedSegment>,
    /// See [`Origin::guest`](super::Origin::guest).
    pub guest: Option<Arc<Process>>,
}

impl Relay {
    /// Gives it to the workers, unless it is a short read that the page cache answers at once. Waking a
    /// worker would take ten times as long. Returns whether they have it.
    pub fn start(self, workers: &Workers) -> bool {
        let (Request { op, offset, len, .. }, open) = (self.request, &self.window.file);
        match &self.buffer[..] {
            [whole]
                if op == Op::Read
                    && len <= MAX_CACHED_READ
                    && open.kernel.read_cached(offset, whole.view())
                    && !whole.region.memory.mapping.is_lost() =>
            {
                open.meter.count_relayed(op.kind(), len);
                let outcome = self.request.moved(len as usize);
                self.report(Some(outcome));
                false
            }
            _ => {
                let class =
                    Class { device: self.request.device, modifies: self.request.modifies() };
                workers.submit(&Arc::clone(&self.client.backlogs), class, move || {
                    let outcome = self.execute().transpose();
                    self.report(outcome);
                });
                true
            }
        }
    }

    /// With no outcome, the poller tries the command again.
    fn report(self, outcome: Option<Outcome>) {
        let message = match outcome {
            Some(outcome) => Relayed::Done(self.issuer, outcome),
            None => Relayed::Retry(self.issuer, self.command),
        };
        let poller = Arc::clone(&self.poller);
        // Let go of the window first: the client may close it as soon as it hears.
        drop(self);
        poller.deliver(message);
    }

    /// `None` if the command is the device's to serve after all.
    fn execute(&self) -> Result<Option<u64>, Failure> {
        let (request, open) = (&self.request, &self.window.file);
        if request.modifies() && open.state.has_dead_writers() {
            if open.is_dead_writer() {
                return Err(Errno::CANCELED.into());
            }
            open.state.await_dead_writers(DEAD_WRITER_WAIT);
            return Ok(None);
        }
        let served = match request.op {
            Op::Deallocate => {
                dataset::deallocate(request, &self.client.namespaces, &self.buffer, &*open.kernel)?
            }
            _ => self.with_flat_buffer(|buffer| self.call(buffer))?,
        };
        let bytes = match served {
            // The device takes such a write only once the file's earlier changes are durable.
            Served::Direct if request.fua => {
                return Ok(open.kernel.execute(FileOp::Sync { all: false }).map(|_| None)?);
            }
            Served::Direct => return Ok(None),
            Served::Done(len) => len,
            Served::Appended { len, end } => {
                self.set_receipt(end);
                len
            }
        };
        open.meter.count_relayed(request.op.kind(), bytes as u64);
        if request.fua {
            open.kernel.execute(FileOp::Sync { all: true })?;
        }
        if request.fua || matches!(request.op, Op::Sync { .. }) {
            open.check_durable()?;
        }
        request.moved(bytes).map(Some)
    }

    fn call(&self, buffer: View<'_>) -> Result<Served, Errno> {
        let Request { offset, len, .. } = self.request;
        let op = match self.request.op {
            Op::Read => FileOp::Read { offset, buffer },
            Op::Write => FileOp::Write { offset, data: buffer },
            Op::Append => {
                self.set_receipt(APPEND_STARTED);
                FileOp::Append { data: buffer }
            }
            Op::WriteZeroes => FileOp::Allocate { mode: Request::ZERO_MODE, offset, len },
            Op::Sync { all } => FileOp::Sync { all },
            Op::Resize => FileOp::Resize { size: offset },
            Op::Allocate { mode } => FileOp::Allocate { mode, offset, len },
            Op::PreallocateWritten => FileOp::PreallocateWritten { size: offset },
            Op::Deallocate => return Err(Errno::INVAL),
            Op::Stamp { recheck } => FileOp::Stamp { recheck },
        };
        match &self.guest {
            Some(guest) => self.window.file.kernel.execute_for(guest, op),
            None => self.window.file.kernel.execute(op),
        }
    }

    fn set_receipt(&self, value: u64) {
        if let Some(receipt) = &self.receipt {
            receipt.view().double_word(0).store(value, SeqCst);
        }
    }

    /// Runs `call` on the command's buffer in one piece, which for a scattered buffer is a copy.
    fn with_flat_buffer(
        &self,
        call: impl FnOnce(View<'_>) -> Result<Served, Errno>,
    ) -> Result<Served, Errno> {
        let scattered = match &self.buffer[..] {
            [] => return call(View::EMPTY),
            [whole] if whole.region.memory.mapping.is_lost() => return Err(Errno::FAULT),
            [whole] => return call(whole.view()),
            scattered => scattered,
        };
        let flat = SharedMemory::private(self.request.len as usize).map_err(|_| Errno::NOMEM)?;
        let reading = self.request.op == Op::Read;
        if !reading && !copy_buffers(scattered, flat.view(), false) {
            return Err(Errno::FAULT);
        }
        match call(flat.view())? {
            Served::Done(len)
                if reading && !copy_buffers(scattered, flat.view().slice(0, len), true) =>
            {
                Err(Errno::FAULT)
            }
            served => Ok(served),
        }
    }
}
