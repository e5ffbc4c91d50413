//! A disk's commands in flight, in memory that outlasts the daemon, for the next one to run again.
//!
//! A host may reuse a command's place in its submission queue as soon as the command has been taken,
//! so the journal has a copy. The daemon can die between any two stores. Each is `Release`, so
//! whoever finds one finds all that came before. The memory is a client's, and nothing in it is
//! trusted: the worst that it can hold is commands that the host could have sent.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use byway_nvme::memory::{LINE, Span};
use byway_nvme::ring::DeviceCq;
use byway_nvme::spec::Command;

/// The most commands that one completion queue has in flight.
const SLOTS: usize = 1024;
/// Queue identifiers are below this.
const QUEUES: usize = 128;

/// A completion queue's part starts with its position, and above that one more than the slot whose
/// completion is being posted there, if any. Each slot then has a tag, and a command.
const TAGS: usize = LINE;
const COMMANDS: usize = TAGS + 8 * SLOTS;
const PART_BYTES: usize = COMMANDS + SLOTS * size_of::<Command>();

/// The journals of all of a controller's I/O queues.
#[derive(Clone, Debug)]
pub struct Journals(pub Span);

impl Journals {
    pub const BYTES: usize = QUEUES * (LINE + PART_BYTES);

    /// How many commands have been taken from a submission queue.
    #[inline]
    pub fn taken(&self, sq: u16) -> &AtomicU64 {
        self.0.view().double_word(usize::from(sq) * LINE)
    }
}

/// One completion queue's journal.
#[derive(Debug)]
pub struct Journal {
    all: Journals,
    part: Span,
    free: Vec<u16>,
    /// What the last daemon left, oldest first: the slot and the submission queue.
    pub unfinished: VecDeque<(u16, u16)>,
}

impl Journal {
    fn of(all: &Journals, cq: u16) -> Self {
        let part = all.0.slice(QUEUES * LINE + usize::from(cq) * PART_BYTES, PART_BYTES);
        let free = (0..SLOTS as u16).rev().collect();
        Self { all: all.clone(), part, free, unfinished: VecDeque::new() }
    }

    /// The journal of a new queue.
    pub fn new(all: &Journals, cq: u16) -> Self {
        let journal = Self::of(all, cq);
        journal.part.view().slice(0, COMMANDS).zero();
        journal
    }

    /// Reads what the last daemon left of the queue `id`, which `sqs` feed, and moves `cq` to there.
    pub fn recover(all: &Journals, id: u16, cq: &mut DeviceCq, sqs: &[u16]) -> Self {
        let mut journal = Self::of(all, id);
        let posting = journal.position().load(Acquire);
        cq.seek(posting as u32);
        if let Some(slot) = (posting >> 32).checked_sub(1).filter(|slot| *slot < SLOTS as u64)
            && cq.skip_posted()
        {
            journal.tag(slot as u16).store(0, Release);
        }
        journal.position().store(cq.position().into(), Release);

        let mut unfinished = Vec::new();
        for slot in std::mem::take(&mut journal.free) {
            let tag = journal.tag(slot).load(Acquire);
            let (serial, sq) = (tag >> 16, tag as u16);
            // One that was not yet counted as taken is still in its submission queue.
            if sqs.contains(&sq) && serial < all.taken(sq).load(Acquire) {
                unfinished.push((serial, slot, sq));
            } else {
                journal.tag(slot).store(0, Release);
                journal.free.push(slot);
            }
        }
        unfinished.sort();
        journal.unfinished = unfinished.into_iter().map(|(_, slot, sq)| (slot, sq)).collect();
        journal
    }

    #[inline]
    fn position(&self) -> &AtomicU64 {
        self.part.view().double_word(0)
    }

    /// Zero for a free slot. Otherwise its submission queue, and above that how many commands had
    /// been taken from there before.
    #[inline]
    fn tag(&self, slot: u16) -> &AtomicU64 {
        self.part.view().double_word(TAGS + 8 * usize::from(slot))
    }

    pub fn command(&self, slot: u16) -> Command {
        self.part.view().read(COMMANDS + usize::from(slot) * size_of::<Command>())
    }

    /// How many more commands it takes.
    #[inline]
    pub fn room(&self) -> u32 {
        self.free.len() as u32
    }

    /// Records the next command of a submission queue, and returns its slot.
    #[inline]
    pub fn take(&mut self, sq: u16, command: &Command) -> u16 {
        let slot = self.free.pop().expect("there was room");
        let serial = self.all.taken(sq).load(Acquire);
        self.part.view().write(COMMANDS + usize::from(slot) * size_of::<Command>(), command);
        self.tag(slot).store(serial << 16 | u64::from(sq), Release);
        self.all.taken(sq).store(serial.wrapping_add(1), Release);
        slot
    }

    /// Has `post` complete a slot's command, so that it is completed once whenever the daemon dies.
    #[inline]
    pub fn complete(&mut self, slot: u16, cq: &mut DeviceCq, post: impl FnOnce(&mut DeviceCq)) {
        self.position().store((u64::from(slot) + 1) << 32 | u64::from(cq.position()), Release);
        post(cq);
        self.tag(slot).store(0, Release);
        self.position().store(cq.position().into(), Release);
        self.free.push(slot);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    use byway_nvme::memory::SharedMemory;
    use byway_nvme::spec::Status;

    use super::*;

    /// A journal with the commands 10, 11 and 12, after `earlier` others, and its queue.
    fn in_flight(earlier: u16) -> (Journal, DeviceCq, impl Fn() -> (Vec<u16>, u32)) {
        let all = Journals(SharedMemory::private(Journals::BYTES).unwrap().into());
        let memory = Span::from(SharedMemory::private(4096).unwrap());
        let queue = move || DeviceCq::in_use(memory.slice(0, 4 * 16), memory.slice(64, 4));
        let (mut journal, mut cq) = (Journal::new(&all, 1), queue());
        for cid in 0..earlier {
            let slot = journal.take(2, &Command { cid, ..Command::default() });
            journal.complete(slot, &mut cq, post);
        }
        for cid in 10..13 {
            journal.take(2, &Command { cid, ..Command::default() });
        }
        (journal, cq, move || {
            let mut cq = queue();
            let next = Journal::recover(&all, 1, &mut cq, &[2]);
            assert_eq!(next.unfinished.len() + next.free.len(), SLOTS);
            (
                next.unfinished.iter().map(|(slot, _)| next.command(*slot).cid).collect(),
                cq.position(),
            )
        })
    }

    fn post(cq: &mut DeviceCq) {
        cq.readmit(1);
        cq.post(2, 0, 0, Status::SUCCESS, 0);
    }

    #[test]
    fn a_command_runs_again_unless_its_completion_was_posted() {
        for (earlier, is_posted) in (0..9).flat_map(|earlier| [(earlier, false), (earlier, true)]) {
            let (mut journal, mut cq, recover) = in_flight(earlier);
            let die = |cq: &mut DeviceCq| {
                is_posted.then(|| post(cq));
                resume_unwind(Box::new(()))
            };
            catch_unwind(AssertUnwindSafe(|| journal.complete(1, &mut cq, die))).unwrap_err();
            let left = if is_posted { vec![10, 12] } else { vec![10, 11, 12] };
            let position = u32::from(earlier + u16::from(is_posted)) % 8;
            // The next daemon may die as soon as it has looked.
            assert_eq!([recover(), recover()], [(); 2].map(|()| (left.clone(), position)));
        }
    }

    #[test]
    fn a_command_that_was_not_counted_is_left_to_its_submission_queue() {
        let (journal, _, recover) = in_flight(0);
        journal.all.taken(2).fetch_sub(1, Release);
        assert_eq!(recover().0, [10, 11]);
        journal.all.taken(2).fetch_add(1, Release);
        assert_eq!(recover().0, [10, 11]);
    }
}
