//! Random I/O, driven the same way through every interface.

use std::hint::black_box;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use crate::{Contender, data, size_name};

/// How many bytes of a contender's first reads are compared with what the file should hold: few
/// enough to be over within the warm-up.
const VERIFIED_BYTES: usize = 64 << 10;
/// YCSB's skew.
pub const ZIPF_THETA: f64 = 0.99;

/// A pattern of random I/O.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Overwrites, not reads.
    pub is_write: bool,
    /// Bytes in each operation.
    pub len: usize,
    /// Operations in flight.
    pub depth: usize,
    /// Offsets are multiples of this.
    pub align: u64,
    /// Offsets are Zipfian, not uniform.
    pub is_skewed: bool,
    /// What is read gets looked at, which brings it to the caller's core.
    pub looks: bool,
}

impl Load {
    /// Uniform reads at multiples of `len`.
    pub fn read(len: u64, depth: usize) -> Self {
        Self {
            is_write: false,
            len: len as usize,
            depth,
            align: len,
            is_skewed: false,
            looks: true,
        }
    }

    /// Uniform overwrites at multiples of `len`.
    pub fn write(len: u64, depth: usize) -> Self {
        Self { is_write: true, looks: false, ..Self::read(len, depth) }
    }

    /// Its part of a cell's name: `4KiB/qd32`.
    pub fn name(&self) -> String {
        format!("{}/qd{}", size_name(self.len as u64), self.depth)
    }

    /// How many operations to queue before submitting, so that a device on another core never
    /// waits for the client to finish a whole queue's worth.
    pub fn batch(&self) -> usize {
        self.depth.div_ceil(4)
    }
}

/// Chooses a contender's offsets and looks at what it reads. Every run has new seeds.
pub struct Cursor {
    random: fastrand::Rng,
    places: u64,
    align: u64,
    /// Zipfian places, drawn beforehand because drawing costs as much as a fast read.
    drawn: Vec<u32>,
    next_drawn: usize,
    to_verify: usize,
}

impl Cursor {
    /// A cursor for `load` over a file of `size` bytes.
    pub fn new(load: Load, size: u64) -> Self {
        let mut random = fastrand::Rng::new();
        let places = (size - load.len as u64) / load.align + 1;
        let power = 1.0 - ZIPF_THETA;
        let whole = (places as f64 + 1.0).powf(power) - 1.0;
        let draw = |_| {
            // The inverse of the continuous distribution; a large prime then spreads the ranks.
            let rank = (whole * random.f64() + 1.0).powf(1.0 / power) as u64;
            (rank * 2_654_435_761 % places) as u32
        };
        let drawn = (0..if load.is_skewed { 1 << 21 } else { 0 }).map(draw).collect();
        Self { random, places, align: load.align, drawn, next_drawn: 0, to_verify: VERIFIED_BYTES }
    }

    /// The next offset.
    #[inline]
    pub fn offset(&mut self) -> u64 {
        if self.drawn.is_empty() {
            return self.random.u64(..self.places) * self.align;
        }
        self.next_drawn = (self.next_drawn + 1) & (self.drawn.len() - 1);
        u64::from(self.drawn[self.next_drawn]) * self.align
    }

    /// Looks at every byte read from `offset`, as an application would.
    #[inline]
    pub fn look(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        if self.to_verify > 0 {
            self.to_verify = self.to_verify.saturating_sub(bytes.len());
            ensure!(data::belongs(bytes, offset), "wrong bytes read at offset {offset}");
        }
        black_box(sum(bytes));
        Ok(())
    }
}

/// Not inlined, so that every contender runs the very same instructions.
#[inline(never)]
pub(crate) fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let rest = rest.iter().map(|&byte| u64::from(byte)).sum();
    words.iter().fold(rest, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)))
}

/// One operation at a time through `read_at` or `write_at`, on Byway's file or on std's.
pub fn blocking<F: FileExt>(file: F, load: Load, size: u64) -> Result<impl Contender + use<F>> {
    let mut cursor = Cursor::new(load, size);
    let mut buffer = data::buffer(load.len)?;
    Ok(move |ops| {
        for _ in 0..ops {
            let offset = cursor.offset();
            if load.is_write {
                file.write_all_at(&buffer, offset)?;
            } else {
                file.read_exact_at(&mut buffer, offset)?;
                cursor.look(&buffer, offset)?;
            }
        }
        Ok(())
    })
}

/// A queue with a buffer for each of its slots.
pub trait Ring {
    /// Queues the load's operation at `offset`.
    fn push(&mut self, slot: usize, offset: u64) -> Result<()>;
    /// Starts what is queued.
    fn submit(&mut self) -> Result<()>;
    /// A slot that has completed, and the bytes it moved.
    fn poll(&mut self) -> Result<Option<(usize, usize)>>;
    /// Starts what is queued and waits for a completion.
    fn wait(&mut self) -> Result<(usize, usize)>;
    /// The buffer of a slot that is not in flight.
    fn buffer(&self, slot: usize) -> &[u8];
}

/// Does `ops` operations on `ring`, keeping it full and submitting `batch` at a time.
pub fn drive(
    ring: &mut impl Ring,
    cursor: &mut Cursor,
    load: Load,
    batch: usize,
    ops: u64,
) -> Result<()> {
    let mut offsets: Vec<u64> = (0..ops).take(load.depth).map(|_| cursor.offset()).collect();
    offsets.iter().enumerate().try_for_each(|(slot, &offset)| ring.push(slot, offset))?;
    let mut unsent = 0;
    for left in (0..ops).rev() {
        let (slot, moved) = match ring.poll()? {
            Some(done) => done,
            None => {
                unsent = 0;
                ring.wait()?
            }
        };
        ensure!(moved == load.len, "an operation moved {moved} of {} bytes", load.len);
        if load.looks {
            cursor.look(&ring.buffer(slot)[..load.len], offsets[slot])?;
        }
        if left >= offsets.len() as u64 {
            offsets[slot] = cursor.offset();
            ring.push(slot, offsets[slot])?;
            unsent += 1;
            if unsent == batch {
                unsent = 0;
                ring.submit()?;
            }
        }
    }
    Ok(())
}

struct BywayRing {
    queue: byway::Queue,
    file: byway::File,
    load: Load,
}

impl Ring for BywayRing {
    fn push(&mut self, slot: usize, offset: u64) -> Result<()> {
        if self.load.is_write {
            Ok(self.queue.write(slot, &self.file, offset, self.load.len)?)
        } else {
            Ok(self.queue.read(slot, &self.file, offset, self.load.len)?)
        }
    }

    fn submit(&mut self) -> Result<()> {
        self.queue.submit();
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<(usize, usize)>> {
        self.queue.poll().map(|done| Ok((done.slot, done.result?))).transpose()
    }

    fn wait(&mut self) -> Result<(usize, usize)> {
        self.queue.submit();
        let done = self.queue.wait().context("nothing is in flight")?;
        Ok((done.slot, done.result?))
    }

    fn buffer(&self, slot: usize) -> &[u8] {
        self.queue.buffer(slot)
    }
}

/// `load.depth` operations at a time through Byway's `Queue`.
pub fn queued(
    runtime: &byway::Runtime,
    file: byway::File,
    load: Load,
    size: u64,
) -> Result<impl Contender + use<>> {
    let mut queue = runtime.queue(load.depth, load.len)?;
    (0..load.depth).for_each(|slot| data::fill(queue.buffer_mut(slot), 0));
    let mut ring = BywayRing { queue, file, load };
    let mut cursor = Cursor::new(load, size);
    Ok(move |ops| drive(&mut ring, &mut cursor, load, load.batch(), ops))
}
