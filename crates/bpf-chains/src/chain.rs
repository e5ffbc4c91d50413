//! One chain's progress from hop to hop. The caller does the reads.

use std::io;
use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Arena, Engine, Fault, FaultKind, Interface, Program};

/// The most reads in one hop.
pub const MAX_READS: usize = 16;
/// The most bytes in one hop, over all its reads.
pub const MAX_READ_BYTES: usize = 64 << 10;
/// The size of the scratch page, which bounds a chain's input.
pub const SCRATCH_BYTES: usize = 4096;
/// The longest result.
pub const MAX_RESULT_BYTES: usize = 64 << 10;
/// The most files that one chain is given.
pub const MAX_FILES: usize = 64;
/// The most calls of the program in one chain.
pub const MAX_HOPS: u32 = 1 << 16;
/// The fuel for each call.
pub const FUEL_PER_HOP: u32 = 1 << 21;

/// What storage functions are given.
pub const INTERFACE: Interface = Interface {
    context_bytes: size_of::<Context>(),
    writable_bytes: offset_of!(Context, data),
    max_data_bytes: 32 << 10,
};

/// `struct byway_chain` of the C header.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Context {
    hop: u32,
    input_len: u32,
    count: u32,
    data_len: u32,
    done: u32,
    result_len: u32,
    next_count: u32,
    file_count: u32,
    next_file: [u8; MAX_READS],
    append_count: u32,
    /// From the start of the context.
    append_offset: u32,
    append_len: u32,
    reserved: u32,
    got: [u32; MAX_READS],
    next: [Read; MAX_READS],
    scratch: [u8; SCRATCH_BYTES],
    data: [u8; MAX_READ_BYTES],
}

/// A range of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Read {
    /// Its first byte.
    pub offset: u64,
    /// Its length in bytes.
    pub len: u64,
}

/// Why a chain has no result.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// The program was stopped.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// The program returned this value, which is not 0.
    #[error("the program returned {0}")]
    Returned(i32),
}

impl Failure {
    /// Packs the failure into a completion's result.
    pub fn encode(self) -> u64 {
        match self {
            Self::Fault(Fault { kind, instruction }) => {
                (kind as u64) << 32 | u64::from(instruction)
            }
            Self::Returned(value) => u64::from(value as u32),
        }
    }

    /// The inverse of [`Failure::encode`].
    pub fn decode(bits: u64) -> Self {
        let fault = FaultKind::from_code((bits >> 32) as u8).map(|kind| kind.at(bits as u32));
        fault.map_or(Self::Returned(bits as i32), Self::Fault)
    }
}

/// What a chain needs after a hop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The data of [`Chain::reads`].
    Read,
    /// Nothing: [`Chain::result`] is ready.
    Done,
}

/// The state of one chain. It can be started again and again, and no chain can read what an
/// earlier one left in its memory.
pub struct Chain {
    arena: Arena,
    /// The checked copy of what the program asked for.
    reads: [Read; MAX_READS],
    /// The file of each read, which is below `file_count`.
    files: [u8; MAX_READS],
    file_count: usize,
    /// Where each read starts in the context's data, and where the last ends.
    starts: [u32; MAX_READS + 1],
    count: usize,
    /// The context's data is zero from here on.
    data_end: usize,
    data_len: u32,
    input_len: usize,
    result_len: usize,
    /// The result so far, if the program has appended to it.
    appended: Vec<u8>,
    hops: u32,
    fuel_used: u32,
}

#[inline(always)]
fn context(arena: &mut Arena) -> &mut Context {
    Context::mut_from_bytes(arena.context_mut()).expect("the program has the chain interface")
}

impl Chain {
    /// Allocates a chain for a program that was validated with [`INTERFACE`].
    pub fn new(program: &Arc<Program>) -> Self {
        Self {
            arena: Arena::new(program),
            reads: Default::default(),
            files: Default::default(),
            file_count: 1,
            starts: Default::default(),
            count: 0,
            data_end: 0,
            data_len: 0,
            input_len: 0,
            result_len: 0,
            appended: Vec::new(),
            hops: 0,
            fuel_used: 0,
        }
    }

    /// The program that this chain can run.
    #[inline]
    pub fn program(&self) -> &Arc<Program> {
        self.arena.program()
    }

    /// Makes this a chain for `program`, which costs less than a new one.
    #[inline]
    pub fn assign(&mut self, program: &Arc<Program>) {
        if !Arc::ptr_eq(self.program(), program) {
            self.count = 0;
            self.zero_stale_data();
            self.arena.reassign(program, offset_of!(Context, scratch) + self.input_len);
        }
    }

    /// Whether a chain can start with this read and this much input.
    #[inline]
    pub fn accepts(first: Read, input_len: usize) -> bool {
        fits(first, 0) && input_len <= SCRATCH_BYTES
    }

    /// Starts afresh, and returns the part of the scratch page to fill with the input, or `None`
    /// for what [`Chain::accepts`] does not. A first read of no bytes is left out.
    #[inline]
    pub fn start(&mut self, first: Read, input_len: usize) -> Option<&mut [u8]> {
        self.start_across(1, first, input_len)
    }

    /// Like [`Chain::start`], with 1 to [`MAX_FILES`] files. The first read is of file 0.
    #[inline]
    pub fn start_across(
        &mut self,
        files: usize,
        first: Read,
        input_len: usize,
    ) -> Option<&mut [u8]> {
        if !Self::accepts(first, input_len) || !(1..=MAX_FILES).contains(&files) {
            return None;
        }
        (self.file_count, self.files[0]) = (files, 0);
        self.appended.clear();
        self.arena.reset(offset_of!(Context, scratch) + self.input_len);
        (self.reads[0], self.starts[1]) = (first, first.len as u32);
        (self.count, self.input_len) = (usize::from(first.len > 0), input_len);
        (self.hops, self.data_len, self.result_len) = (0, 0, 0);
        self.zero_stale_data();
        Some(&mut context(&mut self.arena).scratch[..input_len])
    }

    /// Zeroes what the last hop left beyond the reads of the next.
    #[inline(always)]
    fn zero_stale_data(&mut self) {
        let end = self.starts[self.count] as usize;
        if end < self.data_end {
            context(&mut self.arena).data[end..self.data_end].fill(0);
        }
        self.data_end = end;
    }

    /// The reads of this hop. Each needs its [`Chain::buffer`] filled and one [`Chain::filled`].
    #[inline]
    pub fn reads(&self) -> &[Read] {
        &self.reads[..self.count]
    }

    /// The number of the file that a read is of.
    #[inline(always)]
    pub fn file(&self, read: usize) -> usize {
        self.files[read].into()
    }

    /// Where a read's bytes go.
    #[inline(always)]
    pub fn buffer(&mut self, read: usize) -> &mut [u8] {
        let range = self.starts[read] as usize..self.starts[read + 1] as usize;
        &mut context(&mut self.arena).data[range]
    }

    /// Records that the file had `len` bytes for a read.
    #[inline(always)]
    pub fn filled(&mut self, read: usize, len: usize) {
        if (len as u64) < self.reads[read].len {
            self.buffer(read)[len..].fill(0);
        }
        context(&mut self.arena).got[read] = len as u32;
        self.data_len += len as u32;
    }

    /// Calls the program on the reads of this hop.
    #[inline]
    pub fn step(&mut self, engine: &(impl Engine + ?Sized)) -> Result<Step, Failure> {
        let state = context(&mut self.arena);
        (state.hop, state.input_len) = (self.hops, self.input_len as u32);
        (state.count, state.data_len) = (self.count as u32, std::mem::take(&mut self.data_len));
        (state.done, state.result_len, state.next_count) = (0, 0, 0);
        (state.file_count, state.next_file) = (self.file_count as u32, [0; MAX_READS]);
        state.append_count = 0;
        self.hops += 1;
        self.fuel_used = FUEL_PER_HOP;
        let exit = engine.run(&mut self.arena, FUEL_PER_HOP)?;
        self.fuel_used -= exit.fuel;
        if exit.value as i32 != 0 {
            return Err(Failure::Returned(exit.value as i32));
        }

        let fault = |kind: FaultKind| Err(kind.at(exit.instruction).into());
        if (context(&mut self.arena).append_count != 0 || !self.appended.is_empty())
            && let Err(kind) = self.append()
        {
            return fault(kind);
        }
        let state = context(&mut self.arena);
        if state.done != 0 {
            if state.result_len as usize > SCRATCH_BYTES {
                return fault(FaultKind::Result);
            }
            self.result_len = state.result_len as usize;
            return Ok(Step::Done);
        }
        let next = match state.next.get(..state.next_count as usize) {
            None => return fault(FaultKind::Reads),
            Some([]) => return fault(FaultKind::Stalled),
            Some(_) if self.hops == MAX_HOPS => return fault(FaultKind::Hops),
            Some(next) => next,
        };
        for (index, &read) in next.iter().enumerate() {
            if !fits(read, self.starts[index]) {
                return fault(FaultKind::Reads);
            } else if usize::from(state.next_file[index]) >= self.file_count {
                return fault(FaultKind::File);
            }
            self.reads[index] = read;
            self.starts[index + 1] = self.starts[index] + read.len as u32;
        }
        (self.count, self.files) = (next.len(), state.next_file);
        self.zero_stale_data();
        Ok(Step::Read)
    }

    /// Adds to the result what the last call appended, and if that call finished, its scratch.
    #[inline(never)]
    fn append(&mut self) -> Result<(), FaultKind> {
        let state = &*context(&mut self.arena);
        let (offset, len) = (state.append_offset as usize, state.append_len as usize);
        let part = match state.append_count {
            0 => Some(&[][..]),
            1 if offset >= offset_of!(Context, scratch) => {
                state.as_bytes().get(offset..offset + len)
            }
            _ => None,
        };
        let last_len = if state.done == 0 { 0 } else { state.result_len as usize };
        let last = state.scratch.get(..last_len).ok_or(FaultKind::Result)?;
        for part in [part.ok_or(FaultKind::Append)?, last] {
            let room = MAX_RESULT_BYTES - self.appended.len();
            if part.len() > room {
                return Err(FaultKind::Result);
            }
            self.appended.reserve_exact(room);
            self.appended.extend_from_slice(part);
            self.fuel_used += part.len() as u32 / 8;
        }
        Ok(())
    }

    /// Runs a started chain to its end. `read_at` reads the file with that number as `pread` does.
    pub fn finish(
        &mut self,
        engine: &(impl Engine + ?Sized),
        mut read_at: impl FnMut(usize, &mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<Result<&[u8], Failure>> {
        loop {
            for read in 0..self.count {
                let (file, offset, mut len) = (self.file(read), self.reads[read].offset, 0);
                let buffer = self.buffer(read);
                while len < buffer.len() {
                    match read_at(file, &mut buffer[len..], offset + len as u64) {
                        Ok(0) => break,
                        Ok(more) => len += more,
                        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                        Err(error) => return Err(error),
                    }
                }
                self.filled(read, len);
            }
            match self.step(engine) {
                Ok(Step::Read) => {}
                Ok(Step::Done) => return Ok(Ok(self.result())),
                Err(failure) => return Ok(Err(failure)),
            }
        }
    }

    /// The result of a chain that is done.
    #[inline]
    pub fn result(&self) -> &[u8] {
        if !self.appended.is_empty() {
            return &self.appended;
        }
        &self.arena.context()[offset_of!(Context, scratch)..][..self.result_len]
    }

    /// How often the program has been called since the start.
    pub fn hops(&self) -> u32 {
        self.hops
    }

    /// The work of the last step, in units of about one instruction or eight bytes read.
    #[inline]
    pub fn cost(&self) -> u32 {
        self.fuel_used + self.data_end as u32 / 8
    }
}

/// Whether a read fits in the context's data from `start`, and in the offsets that files have.
#[inline]
fn fits(read: Read, start: u32) -> bool {
    read.len <= MAX_READ_BYTES as u64 - u64::from(start)
        && read.offset <= i64::MAX as u64 - read.len
}
