//! The one trait that files, formats and users' own functions implement.

use std::io;

/// A disk: a fixed number of bytes that can be read, written and flushed.
///
/// A file is one. A function is one that is built on another, which it returns from
/// [`below`](Self::below), so functions stack by nesting. Offsets and lengths are in bytes, need no
/// alignment, and lie inside [`size`](Self::size).
///
/// Only the first four methods are required. With just those, every request reaches the function.
pub trait Function: Send {
    /// The disk's size in bytes.
    fn size(&self) -> u64;

    /// Fills `buf` from `offset`.
    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()>;

    /// Writes all of `data` at `offset`.
    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()>;

    /// The disk that this one is built on. Housekeeping calls are passed down to it.
    fn below(&mut self) -> Option<&mut dyn Function>;

    /// Serves a batch of reads and writes, in any order or all at once, and leaves each one's result in it.
    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        batch.iter_mut().for_each(|transfer| transfer.run(self));
    }

    /// Makes every earlier write survive a power cut.
    fn flush(&mut self) -> io::Result<()> {
        self.below().map_or(Ok(()), Function::flush)
    }

    /// Makes every earlier write survive the death of this process. The framework calls it once for
    /// each batch of requests, before it reports any of them complete.
    fn commit(&mut self) -> io::Result<()> {
        self.below().map_or(Ok(()), Function::commit)
    }

    /// Makes `len` bytes at `offset` read as zeros.
    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        fill_with_zeros(self, offset, len)
    }

    /// As [`write_zeros`](Self::write_zeros), and gives back the range's space where the disk can.
    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.write_zeros(offset, len)
    }

    /// Whether [`discard`](Self::discard) gives space back, so that a guest should be offered it.
    fn can_discard(&mut self) -> bool {
        false
    }

    /// How many of the `len` bytes from `offset` on are known to be zeros without reading them.
    fn known_zeros(&mut self, _offset: u64, _len: u64) -> u64 {
        0
    }

    /// Grows or shrinks the disk. New bytes read as zeros.
    fn resize(&mut self, _size: u64) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this disk has a fixed size"))
    }

    /// The units that the disk works best in.
    fn geometry(&self) -> Geometry {
        Geometry::default()
    }

    /// Says where the `len` bytes at `offset` are stored in one piece, which lets the router serve
    /// them on the fast path from now on. The answer must hold until this function next gets a write
    /// to that range, or [`withdraws`](Self::withdraws) it.
    fn locate(&self, _offset: u64, _len: u64) -> Option<Place> {
        None
    }

    /// Turns the disk's bytes at `offset` into those of a [`coded`](Extent::coded) extent.
    fn encode(&mut self, _buf: &mut [u8], _offset: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The reverse of [`encode`](Self::encode).
    fn decode(&mut self, _buf: &mut [u8], _offset: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether the answers of [`locate`](Self::locate) have become void since the last call.
    fn withdraws(&mut self) -> bool {
        self.below().is_some_and(Function::withdraws)
    }

    /// Called every few seconds, and only when no I/O is left on withdrawn places.
    fn checkpoint(&mut self) -> io::Result<()> {
        self.below().map_or(Ok(()), Function::checkpoint)
    }

    /// Does one short step of background work, and returns roughly how many bytes of it are left.
    fn background(&mut self) -> io::Result<u64> {
        self.below().map_or(Ok(0), Function::background)
    }

    /// Flushes, and gives up whatever was reserved for later writes.
    fn close(&mut self) -> io::Result<()> {
        self.flush()?;
        self.below().map_or(Ok(()), Function::close)
    }
}

/// One request of a [batch](Function::transfer).
#[derive(Debug)]
pub struct Transfer<'a> {
    /// Where on the disk it starts.
    pub offset: u64,
    /// What it moves.
    pub data: Data<'a>,
    /// How it went.
    pub result: io::Result<()>,
}

impl<'a> Transfer<'a> {
    /// A request that counts as failed until it has been served.
    pub fn new(offset: u64, data: Data<'a>) -> Self {
        Self { offset, data, result: Err(io::ErrorKind::Unsupported.into()) }
    }

    pub(crate) fn len(&self) -> usize {
        match &self.data {
            Data::Read(buf) => buf.len(),
            Data::Write(data) => data.len(),
        }
    }

    pub(crate) fn is_write(&self) -> bool {
        matches!(self.data, Data::Write(_))
    }

    /// Serves it by itself.
    pub(crate) fn run(&mut self, disk: &mut (impl Function + ?Sized)) {
        self.result = match &mut self.data {
            Data::Read(buf) => disk.read(buf, self.offset),
            Data::Write(data) => disk.write(data, self.offset),
        };
    }
}

/// Has `disk` serve each request at the offset beside it, as one batch.
pub(crate) fn forward(disk: &mut dyn Function, mut requests: Vec<(&mut Transfer<'_>, u64)>) {
    let moved = requests
        .iter_mut()
        .map(|(transfer, offset)| Transfer::new(*offset, transfer.data.reborrow()));
    let mut batch: Vec<_> = moved.collect();
    disk.transfer(&mut batch);
    let results: Vec<_> = batch.into_iter().map(|transfer| transfer.result).collect();
    requests.into_iter().zip(results).for_each(|((transfer, _), result)| transfer.result = result);
}

/// A [`Transfer`]'s buffer.
#[derive(Debug)]
pub enum Data<'a> {
    /// To be filled.
    Read(&'a mut [u8]),
    /// To be written.
    Write(&'a [u8]),
}

impl Data<'_> {
    pub(crate) fn reborrow(&mut self) -> Data<'_> {
        match self {
            Self::Read(buf) => Data::Read(buf),
            Self::Write(data) => Data::Write(data),
        }
    }
}

/// The units that a disk works best in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Geometry {
    /// The smallest write that needs no read first: 512 or 4,096.
    pub block: u32,
    /// The power of two in which the disk is mapped, or `None` if it is all of one piece.
    pub chunk: Option<u64>,
}

impl Default for Geometry {
    fn default() -> Self {
        Self { block: 512, chunk: None }
    }
}

/// Where a range of a disk is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Nowhere: it reads as zeros.
    Zeros,
    /// In one of the disk's files.
    Stored(Extent),
}

/// A range of a disk that one file holds in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts.
    pub at: Address,
    /// Whether writes may go there without the function's knowledge.
    pub writable: bool,
    /// A second place that such writes must also reach.
    pub twin: Option<Address>,
    /// Whether the stored bytes pass through [`Function::encode`] and [`Function::decode`].
    pub coded: bool,
}

/// A position in one of a disk's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The file's number among the disk's files.
    pub file: u16,
    /// The byte offset in that file.
    pub offset: u64,
}

impl Place {
    /// The same place, for reads only.
    #[must_use]
    pub fn read_only(self) -> Self {
        match self {
            Self::Zeros => self,
            Self::Stored(extent) => Self::Stored(Extent { writable: false, twin: None, ..extent }),
        }
    }
}

pub(crate) fn fill_with_zeros<F: Function + ?Sized>(
    disk: &mut F,
    offset: u64,
    len: u64,
) -> io::Result<()> {
    const STEP: u64 = 1 << 20;
    let zeros = vec![0; len.min(STEP) as usize];
    pieces(offset, len, STEP).try_for_each(|piece| disk.write(&zeros[..piece.len], piece.offset))
}

/// The part of a request that falls in one aligned unit.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub offset: u64,
    pub len: usize,
    /// Bytes of the request that come before it.
    skipped: usize,
}

impl Piece {
    /// Its part of the request's buffer.
    pub fn range(self) -> std::ops::Range<usize> {
        self.skipped..self.skipped + self.len
    }
}

/// Splits a request at each multiple of `unit`.
pub(crate) fn pieces(start: u64, len: u64, unit: u64) -> impl Iterator<Item = Piece> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let offset = start + done;
        let step = (unit - offset % unit).min(len - done);
        let piece = Piece { offset, len: step as usize, skipped: done as usize };
        done += step;
        (step > 0).then_some(piece)
    })
}

/// Refuses a request that reaches past the end of a disk.
pub(crate) fn check_range(size: u64, offset: u64, len: u64) -> io::Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(refused(format!(
            "{len} bytes at offset {offset} reach past the disk's {size} bytes"
        ))),
    }
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(256).all(|chunk| chunk.iter().fold(0, |all, byte| all | byte) == 0)
}

pub(crate) fn damaged(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

pub(crate) fn refused(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

pub(crate) fn unsupported(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message.into())
}

/// Reads `len` bytes that a header points at, which therefore may not exist.
pub(crate) fn read_vec(disk: &mut dyn Function, offset: u64, len: u64) -> io::Result<Vec<u8>> {
    check_range(disk.size(), offset, len)
        .map_err(|_| damaged("the file is cut short, or is not in that format"))?;
    let mut bytes = vec![0; len as usize];
    disk.read(&mut bytes, offset)?;
    Ok(bytes)
}
