//! A queue's reads and chains that hit the read cache.
//!
//! A read is copied when its completion is taken, and prefetched some completions before, so that
//! the memory's latency overlaps.

use std::collections::VecDeque;
use std::io::IoSliceMut;

use super::{Completion, Op, Queue, Slot};
use crate::File;

/// How many reads are prefetched together. Each starts with a miss in the TLB, and the processor
/// overlaps those only when few instructions lie between them.
const BATCH: usize = 16;
/// How much of each is prefetched then, and how much just before its copy.
const HEAD: usize = 512;
const WHOLE: usize = 4096;

/// The slots of the reads that were likely to hit when they started, oldest first.
#[derive(Debug)]
pub struct Hits {
    slots: VecDeque<usize>,
    /// How many of them have been prefetched.
    prefetched: usize,
}

impl Hits {
    pub fn new(depth: usize) -> Self {
        Self { slots: VecDeque::with_capacity(depth), prefetched: 0 }
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Takes the oldest, and prefetches for those after it.
    #[inline(always)]
    fn pop(&mut self, slots: &[Slot]) -> Option<usize> {
        let read = |index: &usize| {
            let Slot { offset, len, file, .. } = &slots[*index];
            Some((file.as_ref()?.binding().cache(), *offset, *len))
        };
        let oldest = self.slots.pop_front()?;
        self.prefetched = self.prefetched.saturating_sub(1);
        if self.prefetched < BATCH / 2 && self.prefetched < self.slots.len() {
            let batch = self.prefetched..self.slots.len().min(self.prefetched + BATCH);
            for at in batch.clone() {
                if let Some((cache, offset, _)) = read(&self.slots[at]) {
                    cache.touch(offset);
                }
            }
            for at in batch.clone() {
                if let Some((cache, offset, len)) = read(&self.slots[at]) {
                    cache.prefetch(offset, len.min(HEAD));
                }
            }
            self.prefetched = batch.end;
        }
        if let Some((cache, offset, len @ HEAD..)) = self.slots.front().and_then(read) {
            cache.prefetch(offset.saturating_add(HEAD as u64), len.min(WHOLE) - HEAD);
        }
        Some(oldest)
    }
}

impl Queue {
    /// Returns whether a slot's operation needs no command, as far as can be told now.
    #[inline(always)]
    pub(super) fn start_cached(&mut self, index: usize, file: &File) -> bool {
        let Slot { op, offset, .. } = self.slots[index];
        match op {
            Op::Read => {
                let is_cached = file.binding().cache().may_hit(offset);
                if is_cached {
                    self.hits.slots.push_back(index);
                } else {
                    file.binding().note_miss();
                }
                is_cached
            }
            Op::Chain => self.run_cached_chain(index, file),
            _ => false,
        }
    }

    /// Copies the oldest read that was likely to hit. Any that misses gets its command.
    #[inline(always)]
    pub(super) fn take_hit(&mut self) -> Option<Completion> {
        while let Some(index) = self.hits.pop(&self.slots) {
            let Slot { offset, len, file: Some(ref file), .. } = self.slots[index] else {
                unreachable!("a busy slot has a file")
            };
            let buffer = &mut [IoSliceMut::new(&mut self.buffers.get_mut(index)[..len])];
            match file.binding().read_cached(offset, buffer, len) {
                Some(len) => return Some(Completion { slot: index, result: Ok(len) }),
                None => self.send(index, &file.share()),
            }
        }
        self.finished.pop_front()
    }
}
