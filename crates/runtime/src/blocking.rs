//! Each thread's own queue, through which a [`File`](crate::File)'s calls run one at a time.

use std::cell::RefCell;
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use byway_nvme::host::iova;
use byway_nvme::memory::{Span, View};
use byway_nvme::spec::{Command, Completion, PAGE};
use byway_nvme::vendor::{self, Handle};
use parking_lot::Mutex;

use crate::channel::{Channel, Failure, outcome};
use crate::session::Session;

/// The size of a thread's buffer, and so of the largest write or append that is one command.
pub const BUFFER: usize = 1 << 20;
/// A long read goes in pieces of this size, so that the device fills one while we empty another.
const PIECE: usize = 64 << 10;
const PIECES: usize = BUFFER / PIECE;
/// Queues that ended threads leave for later ones.
const MAX_SPARES: usize = 8;

/// A queue with one buffer.
#[derive(Debug)]
pub struct Blocking {
    channel: Channel,
    buffer: Span,
    receipt: Span,
    took_kernel_route: bool,
}

impl Blocking {
    pub fn new(session: &Arc<Session>) -> io::Result<Self> {
        let (channel, memory) = Channel::new(session, PIECES, BUFFER + PAGE)?;
        Ok(Self {
            channel,
            buffer: memory.slice(0, BUFFER),
            receipt: memory.slice(BUFFER, 8),
            took_kernel_route: false,
        })
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.channel.session.is_alive()
    }

    /// Whether the last command to complete went through the file system.
    #[inline]
    pub fn took_kernel_route(&self) -> bool {
        self.took_kernel_route
    }

    #[inline]
    fn wait(&mut self) -> Result<Completion, Failure> {
        let completion = self.channel.wait().ok_or(Failure::Gone)?;
        self.took_kernel_route = completion.took_kernel_route();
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

    #[inline]
    fn transfer(&self, handle: Handle, opcode: u8, offset: u64, at: usize, len: usize) -> Command {
        handle
            .command(opcode, offset, len as u64)
            .with_buffer(iova(&self.buffer) + at as u64, len as u32)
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
        let read = self.call(&self.transfer(handle, vendor::READ_BYTES, offset, 0, len))?;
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
                let command = self.transfer(
                    handle,
                    vendor::READ_BYTES,
                    offset + done as u64,
                    slot * PIECE,
                    PIECE.min(len - done),
                );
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
            gather(self.buffer.view().slice(0, piece), bufs, total);
            let written = match self.call(&self.transfer(
                handle,
                vendor::WRITE_BYTES,
                offset + total as u64,
                0,
                piece,
            )) {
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
        let result = self.call(&Command {
            mptr: iova(&self.receipt),
            ..self.transfer(handle, vendor::APPEND, 0, 0, len)
        });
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
fn scatter(mut from: View<'_>, bufs: &mut [IoSliceMut<'_>], mut skip: usize) {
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

/// A runtime's queues that no thread has.
pub type Spares = Mutex<Vec<Blocking>>;

/// A queue that a thread has, and gives back when it ends.
struct Loan {
    serial: u32,
    queue: Option<Blocking>,
    spares: Weak<Spares>,
}

impl Loan {
    #[inline]
    fn usable(&mut self) -> Option<&mut Blocking> {
        self.queue.as_mut().filter(|queue| queue.is_alive())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (true, Some(spares)) = (self.usable().is_some(), self.spares.upgrade()) {
            let mut spares = spares.lock();
            let room = spares.len() < MAX_SPARES;
            spares.extend(self.queue.take_if(|_| room));
        }
    }
}

thread_local! {
    static LOANS: RefCell<Vec<Loan>> = const { RefCell::new(Vec::new()) };
}

/// Runs `action` on this thread's queue for a session, if it has one that is not in use.
#[inline]
pub fn with_own<T>(serial: u32, action: impl FnOnce(&mut Blocking) -> T) -> Option<T> {
    let run = |loans: &RefCell<Vec<Loan>>| {
        let mut loans = loans.try_borrow_mut().ok()?;
        loans.iter_mut().find(|loan| loan.serial == serial)?.usable().map(action)
    };
    LOANS.try_with(run).ok()?
}

/// Runs `action` on a queue for `session`, which this thread then keeps if it can.
pub fn with_any<T>(
    session: &Arc<Session>,
    spares: &Arc<Spares>,
    mut action: impl FnMut(&mut Blocking) -> T,
) -> io::Result<T> {
    if let Some(result) = with_own(session.serial, &mut action) {
        return Ok(result);
    }
    let spare = std::iter::from_fn(|| spares.lock().pop())
        .find(|spare| spare.channel.session.serial == session.serial);
    let mut queue = spare.map_or_else(|| Blocking::new(session), Ok)?;
    let result = action(&mut queue);
    let loan = Loan { serial: session.serial, queue: Some(queue), spares: Arc::downgrade(spares) };
    let _ = LOANS.try_with(|loans| {
        if let Ok(mut loans) = loans.try_borrow_mut() {
            loans.retain_mut(|loan| loan.usable().is_some());
            loans.push(loan);
        }
    });
    Ok(result)
}
