//! Operations on local files, through an io_uring that is made for the first of them.

#![allow(unsafe_code, reason = "hands buffers to the kernel")]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, io};

use byway_client::Served;
use io_uring::{IoUring, opcode, types};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Completion, Op, Queue, Slot};
use crate::File;

/// After so many reads from the page cache, misses are too rare for their overlap to matter.
const CACHED_RUN: u32 = 1024;

/// A queue's io_uring.
#[derive(Default)]
pub struct Ring {
    ring: Option<IoUring>,
    /// The kernel has refused a ring or a submission, as a sandbox may. It is not asked again.
    is_refused: bool,
    /// The slots in the submission queue, in its order.
    unsubmitted: VecDeque<usize>,
    pub in_flight: usize,
    /// Whether the last request for a completion was one that waits without limit.
    pub caller_blocks: bool,
    /// The reads in a row that have shown their pages to be in the page cache.
    cached_reads: u32,
}

impl fmt::Debug for Ring {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Ring").field("in_flight", &self.in_flight).finish_non_exhaustive()
    }
}

impl Ring {
    /// Makes a read that the page cache answers, which needs no ring. Asking it not to wait adds a
    /// tenth to its time. So while none has had to, a caller that blocks asks only if it `must_ask`.
    #[inline(always)]
    fn read_inline(
        &mut self,
        file: &File,
        (buffer, offset): (&mut [u8], u64),
        must_ask: bool,
    ) -> Option<usize> {
        if self.caller_blocks && !must_ask && self.cached_reads >= CACHED_RUN {
            return rustix::io::pread(file.binding().descriptor(), buffer, offset).ok();
        }
        let len = file.read_without_waiting(buffer, offset);
        self.cached_reads = len.map_or(0, |_| self.cached_reads.saturating_add(1));
        len
    }

    /// Readable while a completion is ready.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        self.ring.as_ref().map(|ring| unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) })
    }
}

impl Queue {
    /// io_uring hands each buffered write on ext4 to a thread, one at a time for a file. That halves
    /// their speed, which is worth it only to a caller that must not block.
    fn writes_inline(&self, file: &File) -> bool {
        self.local.caller_blocks
            && self.notifier.is_none()
            && !file.binding().flags().intersects(OFlags::DIRECT | OFlags::SYNC)
    }

    /// Starts a slot's operation on the ring, unless it must be a blocking call.
    pub(super) fn start_locally(&mut self, index: usize) -> bool {
        let Slot { op, offset, len, file: Some(ref file), .. } = self.slots[index] else {
            unreachable!("a busy slot has a file")
        };
        // Appends keep their order, and to the ring an offset of all ones means the position.
        let suits = match op {
            Op::Read | Op::Write if offset.saturating_add(len as u64) > i64::MAX as u64 => false,
            Op::Read | Op::SyncData => true,
            Op::Write => !(file.appends() || self.writes_inline(file)),
            Op::Chain => false,
        };
        if !suits || self.local.is_refused || !file.binding().stays_local() || !file.has_offsets() {
            return false;
        }
        let fd = types::Fd(file.binding().descriptor().as_raw_fd());
        let timer = file.binding().timer(self.slots[index].operation(self.in_flight));
        let is_uncached = file.binding().flags().contains(OFlags::DIRECT);
        if let Op::Read = op
            && let Some(len) = self.local.read_inline(
                file,
                (&mut self.buffers.get_mut(index)[..len], offset),
                timer.is_some() || self.notifier.is_some() || is_uncached,
            )
        {
            if let Some(timer) = timer {
                file.binding().record(timer.stop(self.in_flight, false), false);
            }
            self.finish(Completion { slot: index, result: Ok(len) });
            return true;
        }
        if self.local.ring.is_none() {
            self.local.ring = IoUring::new(self.slots.len().next_power_of_two() as u32).ok();
            self.local.is_refused = self.local.ring.is_none() || self.watch_sources().is_err();
        }
        let Some(ring) = self.local.ring.as_mut().filter(|_| !self.local.is_refused) else {
            return false;
        };
        let buffer = self.buffers.lend(index).as_ptr();
        let entry = match op {
            Op::Read => opcode::Read::new(fd, buffer, len as u32).offset(offset).build(),
            Op::Write => opcode::Write::new(fd, buffer, len as u32).offset(offset).build(),
            _ => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };
        // SAFETY: the slot keeps the file, and its buffer stays lent, until the completion. A queue
        // waits for its completions when it is dropped.
        unsafe { ring.submission().push(&entry.user_data(index as u64)) }
            .expect("there is an entry for each slot");
        (self.slots[index].is_local, self.slots[index].timer) = (true, timer);
        self.local.unsubmitted.push_back(index);
        self.local.in_flight += 1;
        true
    }

    #[inline]
    pub(super) fn submit_locally(&mut self) {
        if !self.local.unsubmitted.is_empty() {
            self.enter_ring();
        }
    }

    fn enter_ring(&mut self) {
        while let (Some(ring), false) = (&self.local.ring, self.local.unsubmitted.is_empty()) {
            match ring.submit() {
                Ok(count @ 1..) => drop(self.local.unsubmitted.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // The ring is never entered again, so the entries that it has left never run.
                _ => {
                    self.local.is_refused = true;
                    while let Some(index) = self.local.unsubmitted.pop_front() {
                        let completion = self.end_locally(index, Err(Errno::CANCELED));
                        self.finish(completion);
                    }
                }
            }
        }
    }

    /// Takes a completion from the ring, if one is ready.
    pub(super) fn pop_local(&mut self) -> Option<Completion> {
        let entry = self.local.ring.as_mut()?.completion().next()?;
        let result = usize::try_from(entry.result());
        let result = result.map_err(|_| Errno::from_raw_os_error(-entry.result()));
        Some(self.end_locally(entry.user_data() as usize, result))
    }

    fn end_locally(&mut self, index: usize, result: Result<usize, Errno>) -> Completion {
        self.buffers.take_back(index);
        (self.slots[index].is_local, self.local.in_flight) = (false, self.local.in_flight - 1);
        // The file has been attached, `O_DIRECT` wants alignment, or the submitting thread has ended.
        if let Err(Errno::BADF | Errno::INVAL | Errno::CANCELED | Errno::INTR | Errno::AGAIN) =
            result
        {
            return Completion { slot: index, result: self.run_now(index) };
        }
        if let (Slot { op, file: Some(file), timer: Some(timer), .. }, Ok(_)) =
            (&self.slots[index], result)
        {
            // The cost model takes a local operation to have had the caller to itself.
            let mut sample = timer.stop(self.in_flight, false);
            let sharers = if let Op::SyncData = op { 1 } else { sample.operation.depth as u64 };
            sample.start = sample.end - (sample.end - sample.start) / sharers;
            file.binding().record(sample, false);
        }
        self.conclude(index, Served { result: result.map_err(Into::into), was_remote: false })
    }
}
