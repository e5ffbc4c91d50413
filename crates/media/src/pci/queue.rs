//! Transfers of any length on one of a drive's I/O queue pairs: splitting, PRP lists and retries.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::Span;
use byway_nvme::spec::{Command, Completion, PAGE, Status, nvm};
use slab::Slab;

use super::protocol::Limits;
use super::rings::DriveRings;

/// The most that one command moves, whatever the drive allows.
pub const MAX_TRANSFER: usize = 256 << 10;
/// How often a command is sent before it fails.
const ATTEMPTS: u8 = 4;
/// Do Not Retry, in a completion's status field.
const DNR: u16 = 1 << 15;
/// How often [`DriveQueue::is_overdue`] looks at every command.
pub const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// What a transfer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the block layer's names")]
pub enum Action {
    Read,
    Write,
    /// A write that is durable when it completes.
    WriteThrough,
    Flush,
    Discard,
}

/// Work for the drive. `offset` and `len` are whole sectors, and `iova` is a multiple of four.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "described above")]
pub struct Transfer {
    pub action: Action,
    pub offset: u64,
    pub len: usize,
    pub iova: u64,
}

impl Transfer {
    /// A flush of the drive's cache.
    pub const FLUSH: Self = Self { action: Action::Flush, offset: 0, len: 0, iova: 0 };
}

/// A transfer that the caller waits for.
#[derive(Debug)]
struct Job {
    tag: u64,
    pieces: usize,
    status: Status,
}

/// The part of a job that one command carries.
#[derive(Clone, Copy, Debug)]
struct Piece {
    transfer: Transfer,
    job: usize,
    attempts: u8,
}

/// An I/O queue pair, and the transfers that it has or that wait for it.
#[derive(Debug)]
pub struct DriveQueue {
    limits: Limits,
    /// The rings, then a page for each command identifier's PRP list or discard range.
    memory: Span,
    iova: u64,
    /// Absent while the controller has no such pair.
    rings: Option<DriveRings>,
    jobs: Slab<Job>,
    waiting: VecDeque<Piece>,
    /// Keyed by command identifier.
    sent: Slab<(Piece, Instant)>,
    next_timeout_check: Instant,
}

impl DriveQueue {
    /// How much memory a queue needs.
    pub fn bytes(limits: &Limits) -> usize {
        let lists = limits.queue_entries as usize * PAGE;
        (layout(limits).bytes() + lists).next_multiple_of(rustix::param::page_size())
    }

    /// Takes zeroed memory that the drive sees at `iova`. Nothing is sent until [`Self::start`].
    pub fn new(limits: Limits, memory: Span, iova: u64) -> Self {
        let entries = limits.queue_entries as usize;
        Self {
            limits,
            memory,
            iova,
            rings: None,
            jobs: Slab::with_capacity(entries),
            waiting: VecDeque::with_capacity(entries),
            sent: Slab::with_capacity(entries),
            next_timeout_check: Instant::now(),
        }
    }

    /// Where the drive sees the queue's memory.
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// Begins to use the pair that the controller has just made in this memory.
    pub fn start(&mut self, bar: &Span, id: u16) {
        self.rings =
            Some(DriveRings::new(layout(&self.limits), &self.memory, bar, self.limits.stride, id));
    }

    /// Forgets a pair that the controller no longer has. Its commands wait to be sent again.
    pub fn stop(&mut self) {
        self.rings = None;
        self.memory.view().zero();
        self.sent.drain().for_each(|(piece, _)| self.waiting.push_front(piece));
    }

    /// Whether any transfer has yet to finish.
    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Adds a transfer, which [`Self::submit`] sends.
    pub fn push(&mut self, transfer: Transfer, tag: u64) {
        let step = match transfer.action {
            Action::Flush | Action::Discard => transfer.len.max(1),
            _ => self.limits.max_transfer_bytes as usize,
        };
        let pieces = transfer.len.div_ceil(step).max(1);
        let job = self.jobs.insert(Job { tag, pieces, status: Status::SUCCESS });
        self.waiting.extend((0..pieces).map(|index| {
            let done = index * step;
            let transfer = Transfer {
                offset: transfer.offset + done as u64,
                len: step.min(transfer.len - done),
                iova: transfer.iova + done as u64,
                ..transfer
            };
            Piece { transfer, job, attempts: 0 }
        }));
    }

    /// Sends what the ring has room for. Without a pair, it fails everything.
    pub fn submit(&mut self, mut finished: impl FnMut(u64, Status)) {
        let mut now = None;
        while !self.rings.as_ref().is_some_and(DriveRings::is_full)
            && let Some(piece) = self.waiting.pop_front()
        {
            let cid = self.sent.vacant_key();
            match (self.command(piece.transfer, cid), &mut self.rings) {
                (Some(command), Some(rings)) if piece.attempts < ATTEMPTS => {
                    rings.push(&Command { cid: cid as u16, ..command });
                    let piece = Piece { attempts: piece.attempts + 1, ..piece };
                    self.sent.insert((piece, *now.get_or_insert_with(Instant::now)));
                }
                _ => self.finish(piece, Status::INTERNAL_ERROR, &mut finished),
            }
        }
        if let Some(rings) = &mut self.rings {
            rings.ring();
        }
    }

    /// Takes the drive's completions. [`Self::submit`] must follow, to return their entries.
    pub fn reap(&mut self, mut finished: impl FnMut(u64, Status)) {
        while let Some(completion) = self.rings.as_mut().and_then(DriveRings::pop) {
            let Some((piece, _)) = self.sent.try_remove(completion.cid.into()) else {
                tracing::warn!(
                    completion.cid,
                    "the drive completed a command that it was not sent"
                );
                continue;
            };
            if may_retry(&completion) && piece.attempts < ATTEMPTS {
                self.waiting.push_back(piece);
            } else {
                self.finish(piece, completion.status(), &mut finished);
            }
        }
    }

    /// Whether the drive has kept a command for too long.
    pub fn is_overdue(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next_timeout_check {
            return false;
        }
        self.next_timeout_check = now + TIMEOUT_CHECK_INTERVAL;
        // This process may have been stopped since it last looked at the ring.
        !self.rings.as_ref().is_some_and(DriveRings::is_ready)
            && self.sent.iter().any(|(_, (_, since))| now - *since > self.limits.timeout)
    }

    fn finish(&mut self, piece: Piece, status: Status, finished: &mut impl FnMut(u64, Status)) {
        let job = &mut self.jobs[piece.job];
        job.pieces -= 1;
        if status != Status::SUCCESS {
            job.status = status;
        }
        if job.pieces == 0 {
            let job = self.jobs.remove(piece.job);
            finished(job.tag, job.status);
        }
    }

    /// The command for one piece, unless the piece is not whole sectors of the namespace.
    fn command(&self, transfer: Transfer, cid: usize) -> Option<Command> {
        let Limits { namespace, sector_shift, sectors, .. } = self.limits;
        let Transfer { action, offset, len, iova } = transfer;
        if action == Action::Flush {
            return Some(Command::new(nvm::FLUSH, namespace));
        }
        let (lba, blocks) = (offset >> sector_shift, u32::try_from(len >> sector_shift).ok()?);
        let is_partial = (offset | len as u64).trailing_zeros() < sector_shift;
        if is_partial || blocks == 0 || lba + u64::from(blocks) > sectors {
            return None;
        }
        let at = layout(&self.limits).bytes() + cid * PAGE;
        let (list, list_iova) = (self.memory.view().slice(at, PAGE), self.iova + at as u64);
        if action == Action::Discard {
            // Some drives fetch all 256 ranges, a whole page, whatever the command's count says.
            list.zero();
            list.write(0, &[u64::from(blocks) << 32, lba]);
            let command = Command::new(nvm::DATASET_MANAGEMENT, namespace);
            return Some(Command { dptr: [list_iova, 0], cdw11: nvm::DEALLOCATE, ..command });
        }

        // The first entry may start inside a page. The others are whole pages (section 4.3).
        let second = (iova + 1).next_multiple_of(PAGE as u64);
        let more = (iova + len as u64).saturating_sub(second).div_ceil(PAGE as u64) as usize;
        let rest = match more {
            0 => 0,
            1 => second,
            _ => {
                (0..more).for_each(|page| list.write(page * 8, &(second + (page * PAGE) as u64)));
                list_iova
            }
        };
        let opcode = if action == Action::Read { nvm::READ } else { nvm::WRITE };
        let command = Command::blocks(opcode, namespace, lba, blocks);
        let fua = if action == Action::WriteThrough { nvm::FUA } else { 0 };
        Some(Command { dptr: [iova, rest], cdw12: command.cdw12 | fua, ..command })
    }
}

/// Where an I/O pair's rings lie in its memory.
pub fn layout(limits: &Limits) -> QueueLayout {
    QueueLayout::new(limits.queue_entries)
}

fn may_retry(completion: &Completion) -> bool {
    completion.status() != Status::SUCCESS && completion.status_phase & DNR == 0
}

#[cfg(test)]
mod tests;
