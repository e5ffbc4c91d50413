//! A queue's reads and chains that hit the read cache.
//!
//! A read is only prefetched when it starts, and copied when its completion is taken, so that the
//! memory's latency overlaps.

use std::io::IoSliceMut;

use super::{Completion, Op, Queue, Slot};
use crate::File;

impl Queue {
    /// Returns whether a slot's operation needs no command, as far as can be told now.
    #[inline(always)]
    pub(super) fn start_cached(&mut self, index: usize, file: &File) -> bool {
        let Slot { op, offset, len, .. } = self.slots[index];
        match op {
            Op::Read if offset <= i64::MAX as u64 - len as u64 => {
                let is_cached = file.binding().cache().prefetch(offset, len);
                if is_cached {
                    self.hits.push_back(index);
                } else {
                    file.binding().note_miss();
                }
                is_cached
            }
            Op::Chain => self.run_cached_chain(index, file),
            _ => false,
        }
    }

    /// Copies the oldest read that was cached when it started. Any that no longer is gets its command.
    #[inline(always)]
    pub(super) fn take_hit(&mut self) -> Option<Completion> {
        while let Some(index) = self.hits.pop_front() {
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
