//! A database's writes, which redb needs to have landed only when it reads them or syncs.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::holes::{Holes, PIECE};
use crate::{Completion, File, Queue, Runtime};

const DEPTH: usize = 64;
/// redb's page. Anything longer is written at once.
const PAGE: usize = 4096;

#[derive(Debug)]
pub struct Writer {
    runtime: Runtime,
    file: File,
    is_in_memory: bool,
    /// Only while no other process may use the database.
    exclusive: Option<Exclusive>,
    /// The slot and the bytes of each write in flight.
    pending: Vec<(usize, Range<u64>)>,
    free: Vec<usize>,
    /// Why a write failed after it had returned. Everything fails from then on.
    failure: Option<io::Error>,
}

#[derive(Debug)]
struct Exclusive {
    len: u64,
    /// `None` on a disk, where zeros would double the writing.
    holes: Option<Holes>,
    /// Made for the first direct write. The inner `None` is for one that could not be.
    queue: Option<Option<Queue>>,
}

impl Writer {
    pub fn new(runtime: Runtime, file: File, is_in_memory: bool) -> Self {
        let (pending, free) = (Vec::with_capacity(DEPTH), (0..DEPTH).collect());
        Self { runtime, file, is_in_memory, exclusive: None, pending, free, failure: None }
    }

    /// Whether the file may differ from what has been written.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty() || self.failure.is_some()
    }

    pub fn become_exclusive(&mut self) -> io::Result<()> {
        self.drain()?;
        let binding = self.file.binding();
        let len = binding.descriptor().metadata()?.len();
        let holes = self.is_in_memory.then(|| match len {
            0 => Ok(Holes::default()),
            _ => binding.locally(|file| Holes::of(file, len)),
        });
        self.exclusive = Some(Exclusive { len, holes: holes.transpose()?, queue: None });
        Ok(())
    }

    pub fn become_shared(&mut self) -> io::Result<()> {
        let drained = self.drain();
        self.exclusive = None;
        drained
    }

    pub fn set_len(&mut self, len: u64) -> io::Result<()> {
        self.drain()?;
        self.file.set_len(len)?;
        if let Some(exclusive) = &mut self.exclusive {
            let old = std::mem::replace(&mut exclusive.len, len);
            if let Some(holes) = &mut exclusive.holes {
                while holes.take(&(len..u64::MAX)).is_some() {}
                holes.add(old..len);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.settle(offset, data.len())?;
        let range = offset..offset.saturating_add(data.len() as u64);
        let has_blocks = self.fill_holes(&range);
        if self.free.is_empty() {
            self.reap(Queue::wait);
        }
        let is_queued = has_blocks && data.len() <= PAGE && self.file.binding().key().is_some();
        let queue = self.exclusive.as_mut().filter(|_| is_queued).and_then(|exclusive| {
            exclusive.queue.get_or_insert_with(|| self.runtime.queue(DEPTH, PAGE).ok()).as_mut()
        });
        let Some((queue, &slot)) = queue.zip(self.free.last()) else {
            return self.file.write_all_at(data, offset);
        };
        queue.buffer_mut(slot)[..data.len()].copy_from_slice(data);
        queue.write(slot, &self.file, offset, data.len())?;
        queue.submit();
        self.free.pop();
        self.pending.push((slot, range));
        Ok(())
    }

    /// Writes zeros to the holes in and near `range`. Returns false if a write there may still need
    /// room, and so must report its own error.
    fn fill_holes(&mut self, range: &Range<u64>) -> bool {
        static ZEROS: [u8; PIECE as usize] = [0; _];
        let Some(Exclusive { len, holes, .. }) = &mut self.exclusive else { return false };
        let mut has_blocks = range.end <= *len;
        *len = range.end.max(*len);
        let Some(holes) = holes else { return has_blocks };
        for piece in range.start / PIECE..range.end.div_ceil(PIECE) {
            while let Some(hole) = holes.take(&(piece * PIECE..(piece + 1).saturating_mul(PIECE))) {
                let is_covered = range.start <= hole.start && hole.end <= range.end;
                let zeros = &ZEROS[..(hole.end - hole.start) as usize];
                has_blocks &= !is_covered && self.file.write_all_at(zeros, hole.start).is_ok();
            }
        }
        has_blocks
    }

    /// Waits for the writes in flight to some bytes.
    pub fn settle(&mut self, offset: u64, len: usize) -> io::Result<()> {
        let end = offset.saturating_add(len as u64);
        while !self.pending.is_empty() && self.reap(Queue::poll) {}
        while self.pending.iter().any(|(_, range)| range.start < end && offset < range.end) {
            self.reap(Queue::wait);
        }
        self.failure.as_ref().map_or(Ok(()), |error| {
            Err(io::Error::new(error.kind(), format!("an earlier write failed: {error}")))
        })
    }

    /// Waits for them all.
    pub fn drain(&mut self) -> io::Result<()> {
        self.settle(0, usize::MAX)
    }

    /// Takes a completion with `take`, and returns whether there was one.
    fn reap(&mut self, take: impl FnOnce(&mut Queue) -> Option<Completion>) -> bool {
        let Some(Exclusive { queue: Some(Some(queue)), .. }) = &mut self.exclusive else {
            return false;
        };
        let Some(Completion { slot, result }) = take(queue) else { return false };
        let index = self.pending.iter().position(|(pending, _)| *pending == slot);
        let (_, range) = self.pending.swap_remove(index.expect("the write is pending"));
        let result = result.and_then(|written| {
            let rest = &queue.buffer(slot)[written..(range.end - range.start) as usize];
            self.file.write_all_at(rest, range.start + written as u64)
        });
        self.failure = self.failure.take().or(result.err());
        self.free.push(slot);
        true
    }
}
