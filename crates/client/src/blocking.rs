//! A queue on which one thread's call runs, through a buffer of the queue's own.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use byway_nvme::memory::{Span, View};
use byway_nvme::spec::{Command, Completion, PAGE};
use byway_nvme::vendor::Handle;

use crate::command::{self, Failure, outcome};
use crate::{Channel, Session};

/// The size of a queue's buffer, and so of the largest write or append that is one command.
pub const BUFFER: usize = 1 << 20;
/// A long read goes in pieces of this size, so that the device fills one while we empty another.
const PIECE: usize = 64 << 10;
const PIECES: usize = BUFFER / PIECE;

/// A queue with one buffer.
#[derive(Debug)]
pub struct BlockingQueue {
    channel: Channel,
    buffer: Span,
    receipt: Span,
    was_relayed: bool,
}

impl BlockingQueue {
    /// Makes one on `session`.
    pub fn new(session: &Arc<Session>) -> io::Result<Self> {
        let (channel, memory) = Channel::new(session, PIECES, BUFFER + PAGE)?;
        Ok(Self {
            channel,
            buffer: memory.slice(0, BUFFER),
            receipt: memory.slice(BUFFER, 8),
            was_relayed: false,
        })
    }

    /// The session that it is on.
    #[inline]
    pub fn session(&self) -> &Session {
        &self.channel.session
    }

    /// Whether the last command to complete was relayed.
    #[inline]
    pub fn was_relayed(&self) -> bool {
        self.was_relayed
    }

    #[inline]
    fn wait(&mut self) -> Result<Completion, Failure> {
        let completion = self.channel.wait().ok_or(Failure::Gone)?;
        self.was_relayed = completion.was_relayed();
        Ok(completion)
    }

    /// The queue and its buffer, for a command that is built elsewhere.
    #[inline]
    pub fn parts(&mut self) -> (&mut Channel, View<'_>) {
        (&mut self.channel, self.buffer.view())
    }

    /// Runs one command.
    #[inline]
    pub fn call(&mut self, command: &Command) -> Result<usize, Failure> {
        self.channel.push(command);
        outcome(&self.wait()?)
    }

    /// Reads into `bufs`, which hold `len` bytes between them.
    #[inline]
    pub fn read(
        &mut self,
        handle: Handle,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Result<usize, Failure> {
        if len > PIECE {
            return self.read_pieces(handle, offset, bufs, len);
        }
        let read = self.call(&command::read(handle, offset, self.buffer.view().slice(0, len)))?;
        scatter(self.buffer.view().slice(0, read), bufs, 0);
        Ok(read)
    }

    fn read_pieces(
        &mut self,
        handle: Handle,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Result<usize, Failure> {
        let mut results: [Option<Result<usize, Failure>>; PIECES] = Default::default();
        // Counted in pieces. Nothing more is sent or copied after one that is short or fails.
        let (mut sent, mut taken, mut total, mut stop) = (0, 0, 0, None);
        loop {
            while stop.is_none() && sent * PIECE < len && sent < taken + PIECES {
                let (done, slot) = (sent * PIECE, sent % PIECES);
                let buffer = self.buffer.view().slice(slot * PIECE, PIECE.min(len - done));
                let command = command::read(handle, offset + done as u64, buffer);
                self.channel.push(&Command { cid: slot as u16, ..command });
                sent += 1;
            }
            if taken == sent {
                return match stop {
                    Some(Err(Failure::Io(_))) if total > 0 => Ok(total),
                    Some(Err(failure)) => Err(failure),
                    _ => Ok(total),
                };
            }
            let Some(result) = results[taken % PIECES].take() else {
                let completion = self.wait()?;
                results[usize::from(completion.cid)] = Some(outcome(&completion));
                continue;
            };
            if stop.is_none() {
                let read = *result.as_ref().unwrap_or(&0);
                scatter(self.buffer.view().slice(taken % PIECES * PIECE, read), bufs, total);
                total += read;
                stop = (read < PIECE).then_some(result);
            }
            taken += 1;
        }
    }

    /// Writes `bufs`, which hold `len` bytes between them. Each piece ends before the next starts,
    /// so a write that stops short leaves nothing beyond what it reports.
    #[inline]
    pub fn write(
        &mut self,
        handle: Handle,
        offset: u64,
        bufs: &[IoSlice<'_>],
        len: usize,
    ) -> Result<usize, Failure> {
        let mut total = 0;
        loop {
            let piece = BUFFER.min(len - total);
            let buffer = self.buffer.view().slice(0, piece);
            gather(buffer, bufs, total);
            let written = match self.call(&command::write(handle, offset + total as u64, buffer)) {
                Err(Failure::Io(_)) if total > 0 => 0,
                written => written?,
            };
            total += written;
            if total == len || written < piece {
                return Ok(total);
            }
        }
    }

    /// Appends `bufs`, which hold `len` bytes, at most [`BUFFER`]. Returns how many were written,
    /// and where they end.
    pub fn append(
        &mut self,
        handle: Handle,
        bufs: &[IoSlice<'_>],
        len: usize,
    ) -> Result<(usize, u64), Failure> {
        gather(self.buffer.view().slice(0, len), bufs, 0);
        self.receipt.view().double_word(0).store(0, SeqCst);
        let buffer = self.buffer.view().slice(0, len);
        let result = self.call(&command::append(handle, buffer, self.receipt.view()));
        match (result, self.receipt.view().double_word(0).load(SeqCst)) {
            (Ok(written), end) => Ok((written, end)),
            (Err(Failure::Gone), 1..) => Err(Failure::Io(io::Error::other(
                "the daemon stopped during an append, which may or may not be in the file",
            ))),
            (Err(failure), _) => Err(failure),
        }
    }
}

/// Copies `from` into `bufs`, starting `skip` bytes into them.
#[inline]
pub(crate) fn scatter(mut from: View<'_>, bufs: &mut [IoSliceMut<'_>], mut skip: usize) {
    for buf in bufs {
        let start = skip.min(buf.len());
        let len = from.len().min(buf.len() - start);
        from.copy_to(&mut buf[start..start + len]);
        (from, skip) = (from.slice(len, from.len() - len), skip - start);
    }
}

/// Fills `to` from `bufs`, starting `skip` bytes into them.
#[inline]
fn gather(mut to: View<'_>, bufs: &[IoSlice<'_>], mut skip: usize) {
    for buf in bufs {
        let start = skip.min(buf.len());
        let len = to.len().min(buf.len() - start);
        to.copy_from(&buf[start..start + len]);
        (to, skip) = (to.slice(len, to.len() - len), skip - start);
    }
}
