//! The function's side of the notify queues: takes notices, runs the stack and responds.
#![allow(unsafe_code, reason = "lends a slot's shared buffer to the function as a slice")]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use byway_nvme::notify::{Answer, Notice, NotifyQueues, Position, Response, answer, op, task};
use byway_nvme::spec::Status;
use byway_wait::{Action, Peer, Policy, Wait, cpus};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::function::check_range;
use crate::{Address, Data, Function, Place, Transfer};

const CHECKPOINT_EVERY: Duration = Duration::from_secs(3);
/// How long there must have been no request before background work may have all the time.
const IDLE: Duration = Duration::from_micros(100);
/// The most chunks that the default classifier forgets for one write.
const MAX_SPAN: u64 = 257;

/// The size of the chunks that `stack` is located in, as a power of two.
pub(super) fn chunk_shift(stack: &dyn Function) -> u32 {
    stack.geometry().chunk.map_or(63, u64::trailing_zeros)
}

pub(super) struct Worker {
    stack: Box<dyn Function>,
    queues: NotifyQueues,
    kick: OwnedFd,
    interrupt: OwnedFd,
    /// Which of the disk's files the router can reach.
    routable: Vec<bool>,
    chunk_shift: u32,
    generation: u32,
    /// Responses that wait for a commit.
    held: Vec<Response>,
    uncommitted: bool,
    policy: Policy,
    /// The CPUs that this process may use, if they are too few to give it one of its own.
    few_cpus: Option<CpuSet>,
    complained: Option<Instant>,
}

impl Worker {
    pub fn new(
        stack: Box<dyn Function>,
        queues: NotifyQueues,
        kick: OwnedFd,
        interrupt: OwnedFd,
        routable: Vec<bool>,
        policy: Policy,
    ) -> Self {
        Self {
            chunk_shift: chunk_shift(&*stack),
            stack,
            queues,
            kick,
            interrupt,
            routable,
            policy,
            generation: 0,
            held: Vec::new(),
            uncommitted: false,
            few_cpus: sched_getaffinity(None).ok().filter(|cpus| cpus.count() <= 2),
            complained: None,
        }
    }

    /// Serves until `stop` is set and the interrupt is signalled, and then gives the stack back.
    pub fn run(mut self, stop: &AtomicBool) -> Box<dyn Function> {
        let mut wait = None::<Wait>;
        let (mut last_work, mut last_checkpoint) = (Instant::now(), Instant::now());
        // Background work gets at most half of the time while there are requests.
        let mut background_due = Some(last_work);
        while !stop.load(Relaxed) {
            let worked = self.serve_batch();
            let now = Instant::now();
            if worked {
                last_work = now;
                // The batch may have been long, so only a sleep is learnt from.
                if let Some(wait) = wait.take().filter(Wait::has_slept) {
                    self.policy.end(wait, now);
                }
            }
            if background_due.is_some_and(|due| now >= due || now - last_work > IDLE) {
                let left = self.stack.background().inspect_err(|error| self.complain(error));
                background_due = left.is_ok_and(|left| left > 0).then(|| now + 2 * now.elapsed());
                self.finish_batch();
                wait = None;
            } else if self.queues.notices.waiting() == 0 {
                let peer = if self.shares_cpu() { Peer::Anywhere } else { Peer::Elsewhere };
                let wait = wait.get_or_insert(Wait::new(now));
                match self.policy.next(wait, peer, now) {
                    Action::Spin => {}
                    Action::Yield => {
                        std::thread::yield_now();
                        self.policy.note_poll(wait, Instant::now());
                    }
                    Action::Sleep => self.sleep(),
                }
            }
            if now - last_checkpoint >= CHECKPOINT_EVERY
                && self.queues.drained().load(Acquire) == self.generation
            {
                _ = self.stack.checkpoint().inspect_err(|error| self.complain(error));
                self.finish_batch();
                (last_checkpoint, background_due) = (Instant::now(), Some(now));
            }
        }
        self.stack
    }

    /// With a guest, a poller and a function on two CPUs, two must share. A guest never yields, and the
    /// poller does, and has the data in its cache. So the function follows the poller.
    fn shares_cpu(&mut self) -> bool {
        let poller = self.queues.flags.device_cpu();
        if cpus::current() != poller
            && let Some(allowed) = &self.few_cpus
        {
            cpus::pin(poller, allowed);
        }
        let cpu = cpus::current();
        if self.queues.function_cpu().load(Relaxed) != cpu {
            self.queues.function_cpu().store(cpu, Relaxed);
        }
        cpu == poller
    }

    fn sleep(&mut self) {
        self.queues.flags.host_sleeps();
        if self.queues.notices.waiting() == 0 {
            let timeout = Timespec { tv_sec: CHECKPOINT_EVERY.as_secs() as i64, tv_nsec: 0 };
            if poll(&mut [PollFd::new(&self.interrupt, PollFlags::IN)], Some(&timeout)) == Ok(1) {
                _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
            }
        }
        self.queues.flags.host_wakes();
    }

    fn serve_batch(&mut self) -> bool {
        let count = self.queues.notices.waiting();
        if count == 0 {
            return false;
        }
        self.shares_cpu();
        let mut transfers = Vec::new();
        for _ in 0..count {
            let notice = self.queues.notices.pop();
            if notice.op == op::DISCARD {
                self.discard(notice);
                continue;
            }
            match self.serve(notice).transpose() {
                Some(result) => self.conclude(notice, result),
                None => transfers.push(notice),
            }
        }
        if !transfers.is_empty() {
            self.transfer(&transfers);
        }
        self.finish_batch();
        true
    }

    fn conclude(&mut self, notice: Notice, result: io::Result<Answer>) {
        let (answer, status) = match result {
            Ok(answer) => (answer, Status::SUCCESS),
            Err(error) => (Answer::default(), self.status(&error)),
        };
        self.held.push(Response { answer, slot: notice.slot.into(), status: status.0.into() });
        // Answers can only be given in order, since a later one may replace an earlier one.
        if !self.uncommitted {
            self.respond();
        }
    }

    fn finish_batch(&mut self) {
        if self.uncommitted {
            match self.stack.commit() {
                Ok(()) => self.uncommitted = false,
                Err(error) => {
                    let status = self.status(&error).0.into();
                    self.held.iter_mut().for_each(|held| {
                        *held = Response { answer: Answer::default(), status, ..*held }
                    });
                }
            }
        }
        self.respond();
        if self.queues.flags.device_needs_kick() {
            _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
        }
    }

    fn respond(&mut self) {
        if self.stack.withdraws() {
            self.withdraw();
        }
        self.held.drain(..).for_each(|response| self.queues.responses.push(&response));
        self.queues.responses.publish();
    }

    fn withdraw(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        self.queues.generation().store(self.generation, Release);
    }

    /// How many chunks a request touches.
    fn span(&self, Notice { offset, len, .. }: Notice) -> u64 {
        ((offset + u64::from(len) - 1) >> self.chunk_shift) - (offset >> self.chunk_shift) + 1
    }

    /// Does what a notice asks, or returns `None` if that is to read or write.
    fn serve(&mut self, notice: Notice) -> io::Result<Option<Answer>> {
        let Notice { offset, len, slot, op, fua, task } = notice;
        if op == op::FLUSH {
            return self.stack.flush().map(|()| Some(Answer::default()));
        }
        check_range(self.stack.size(), offset, len.into())?;
        if task == task::LOCATE && self.span(notice) == 1 && fua == 0 {
            let found = self.locate(offset);
            let needed =
                if op == op::READ { answer::STORED | answer::ZEROS } else { answer::WRITABLE };
            if found.flags & needed != 0 {
                return Ok(Some(Answer { flags: found.flags | answer::UNSERVED, ..found }));
            }
        }
        // SAFETY: from its notice to our response a slot is ours, and the router leaves it alone
        // while it is encoded or decoded.
        let buffer = || unsafe { self.queues.slot(slot, len as usize).as_mut_slice() };
        match (task, op) {
            (task::ENCODE, _) => {
                self.stack.encode(buffer(), offset).map(|()| Some(Answer::default()))
            }
            (task::DECODE, _) => {
                self.stack.decode(buffer(), offset).map(|()| Some(Answer::default()))
            }
            (_, op::WRITE_ZEROES) => {
                let zeroed = self.stack.write_zeros(offset, len.into());
                self.note_write(notice);
                zeroed.and_then(|()| self.answer(notice)).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Discards the ranges of a Dataset Management command, or none if any lies outside the disk.
    fn discard(&mut self, notice: Notice) {
        let (list, block) = (self.queues.slot(notice.slot, notice.len as usize), notice.offset);
        // Each has 16 bytes: attributes, a count of blocks, and the first block.
        let range = |at| {
            [list.read(at + 8), list.read::<u32>(at + 4).into()]
                .map(|n: u64| n.saturating_mul(block))
        };
        let ranges: Vec<_> =
            (0..list.len()).step_by(16).map(range).filter(|[_, len]| *len > 0).collect();
        if ranges.iter().any(|&[offset, len]| check_range(self.stack.size(), offset, len).is_err())
        {
            let (slot, status) = (notice.slot.into(), Status::LBA_OUT_OF_RANGE.0.into());
            return self.held.push(Response { answer: Answer::default(), slot, status });
        }
        let discarded = ranges.into_iter().try_for_each(|[at, len]| self.stack.discard(at, len));
        self.uncommitted = true;
        self.withdraw();
        let durable =
            discarded.and_then(|()| if notice.fua == 0 { Ok(()) } else { self.stack.flush() });
        self.conclude(notice, durable.map(|()| Answer::default()));
    }

    fn transfer(&mut self, notices: &[Notice]) {
        let describe = |notice: &Notice| {
            let buffer = self.queues.slot(notice.slot, notice.len as usize);
            // SAFETY: from its notice to our response a slot is ours, and no other notice names it.
            // The router may read it meanwhile only for a write, and for that we only read it too.
            let data = unsafe {
                match notice.op {
                    op::READ => Data::Read(buffer.as_mut_slice()),
                    _ => Data::Write(buffer.as_slice()),
                }
            };
            Transfer::new(notice.offset, data)
        };
        let mut batch: Vec<_> = notices.iter().map(describe).collect();
        self.stack.transfer(&mut batch);
        let results: Vec<_> = batch.into_iter().map(|transfer| transfer.result).collect();
        notices
            .iter()
            .filter(|notice| notice.op != op::READ)
            .for_each(|write| self.note_write(*write));
        for (&notice, result) in notices.iter().zip(results) {
            let answer = result.and_then(|()| self.answer(notice));
            self.conclude(notice, answer);
        }
    }

    /// For a write that has been tried, whether or not it succeeded.
    fn note_write(&mut self, notice: Notice) {
        self.uncommitted = true;
        if self.span(notice) > MAX_SPAN {
            self.withdraw();
        }
    }

    /// The answer to a request that has been served, once that is as durable as it asked to be.
    fn answer(&mut self, notice: Notice) -> io::Result<Answer> {
        if notice.fua != 0 && notice.op != op::READ {
            self.stack.flush()?;
        }
        Ok(self.locate(notice.offset))
    }

    /// Where the whole chunk around `offset` is, as far as the router can use that.
    fn locate(&self, offset: u64) -> Answer {
        let start = offset >> self.chunk_shift << self.chunk_shift;
        let len = (self.stack.size() - start).min(1 << self.chunk_shift);
        let position = |at: Address| {
            let usable = at.offset.is_multiple_of(512)
                && self.routable.get(usize::from(at.file)) == Some(&true);
            usable.then_some(Position { offset: at.offset, file: at.file.into() })
        };
        let mut found = Answer { generation: self.generation, ..Answer::default() };
        match self.stack.locate(start, len) {
            Some(Place::Zeros) => found.flags = answer::ZEROS,
            Some(Place::Stored(extent)) => {
                let Some(first) = position(extent.at) else { return found };
                let twin = extent.twin.and_then(position);
                let writable = extent.writable && twin.is_some() == extent.twin.is_some();
                let flags = [
                    (true, answer::STORED),
                    (writable, answer::WRITABLE),
                    (twin.is_some(), answer::TWINNED),
                    (extent.coded, answer::CODED),
                ];
                found.flags = flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum();
                found.at = [first, twin.unwrap_or_default()];
            }
            None => {}
        }
        found
    }

    fn status(&mut self, error: &io::Error) -> Status {
        self.complain(error);
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Status::CAPACITY_EXCEEDED,
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                Status::ACCESS_DENIED
            }
            _ => Status::INTERNAL_ERROR,
        }
    }

    /// At most once a second, since a guest can cause errors at will.
    fn complain(&mut self, error: &io::Error) {
        if self.complained.is_none_or(|last| last.elapsed().as_secs() > 0) {
            self.complained = Some(Instant::now());
            tracing::warn!("{error}");
        }
    }
}
