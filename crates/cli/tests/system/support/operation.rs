//! File operations as values, so that one sequence can run through Byway and through std.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Fill, contents};

/// The flags of `open(2)`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flags(pub i32);

impl Flags {
    pub const READ: Self = Self(libc::O_RDONLY);
    pub const WRITE: Self = Self(libc::O_WRONLY);
    pub const BOTH: Self = Self(libc::O_RDWR);

    pub fn with(self, more: i32) -> Self {
        Self(self.0 | more)
    }
}

impl fmt::Debug for Flags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#o}", self.0)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    ReadAt {
        offset: u64,
        len: u64,
    },
    WriteAt {
        offset: u64,
        fill: Fill,
    },
    /// Writes one byte value throughout, which a fault can aim at and a leak shows by.
    Mark {
        offset: u64,
        len: u64,
        marker: u8,
    },
    Read(u64),
    Write(Fill),
    ReadVectored(Vec<u64>),
    WriteVectored(Vec<Fill>),
    ReadAll,
    /// Reads so many single bytes all over a small file. Some dozens bring it into the read cache.
    Reread(u64),
    SeekTo(u64),
    SeekBy(i64),
    SeekFromEnd(i64),
    SetLen(u64),
    Fallocate {
        mode: i32,
        offset: u64,
        len: u64,
    },
    PreallocateWritten(u64),
    SyncData,
    SyncAll,
    Len,
    /// Sets mtime, for which Byway takes the file back from the daemon for a moment.
    Touch,
    /// Replaces the handle by its `try_clone`.
    Clone,
    /// Answers 1 on the direct route and 0 on any other.
    IsDirect,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Number(u64),
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done => f.write_str("Done"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Data(data) => write!(f, "{} bytes", data.len()),
        }
    }
}

/// A reply, or an error number; 0 stands for an error that has none.
pub type Outcome = Result<Reply, i32>;

pub fn outcome(result: io::Result<Reply>) -> Outcome {
    result.map_err(|error| error.raw_os_error().unwrap_or(0))
}

pub enum Handle {
    Byway(byway::File),
    Std(std::fs::File),
}

/// The same source text for either kind of file, which also checks that their names agree.
macro_rules! either {
    ($handle:expr, $file:ident => $body:expr) => {
        match $handle {
            Handle::Byway($file) => $body,
            Handle::Std($file) => $body,
        }
    };
}

macro_rules! open {
    ($options:expr, $path:expr, $flags:expr) => {{
        use libc::{O_ACCMODE, O_APPEND, O_CREAT, O_EXCL, O_RDONLY, O_SYNC, O_TRUNC, O_WRONLY};
        $options
            .read($flags & O_ACCMODE != O_WRONLY)
            .write($flags & O_ACCMODE != O_RDONLY)
            .append($flags & O_APPEND != 0)
            .create($flags & O_CREAT != 0)
            .create_new($flags & O_EXCL != 0)
            .truncate($flags & O_TRUNC != 0)
            .custom_flags($flags & O_SYNC)
            .open($path)
    }};
}

impl Handle {
    pub fn open(runtime: Option<&byway::Runtime>, path: &Path, flags: Flags) -> io::Result<Self> {
        match runtime {
            Some(runtime) => open!(runtime.options(), path, flags.0).map(Self::Byway),
            None => open!(std::fs::File::options(), path, flags.0).map(Self::Std),
        }
    }

    pub fn apply(&mut self, op: &Op) -> io::Result<Reply> {
        let count = |count: usize| Reply::Number(count as u64);
        let done = |()| Reply::Done;
        let buffer = |len: u64| vec![0xEE; len as usize];
        let filled = |data: &[u8], count: usize| Reply::Data(data[..count].to_vec());
        match (self, op) {
            (handle, &Op::ReadAt { offset, len }) => {
                let mut data = buffer(len);
                either!(handle, file => file.read_at(&mut data, offset)).map(|n| filled(&data, n))
            }
            (handle, &Op::WriteAt { offset, fill }) => {
                either!(handle, file => file.write_at(&fill.bytes(), offset)).map(count)
            }
            (handle, &Op::Mark { offset, len, marker }) => {
                either!(handle, file => file.write_all_at(&vec![marker; len as usize], offset))
                    .map(done)
            }
            (handle, &Op::Read(len)) => {
                let mut data = buffer(len);
                either!(handle, file => file.read(&mut data)).map(|n| filled(&data, n))
            }
            (handle, Op::Write(fill)) => {
                either!(handle, file => file.write(&fill.bytes())).map(count)
            }
            (handle, Op::ReadVectored(lens)) => {
                let mut pieces: Vec<_> = lens.iter().copied().map(buffer).collect();
                let mut slices: Vec<_> = pieces.iter_mut().map(|p| IoSliceMut::new(p)).collect();
                let count = either!(handle, file => file.read_vectored(&mut slices))?;
                Ok(filled(&pieces.concat(), count))
            }
            (handle, Op::WriteVectored(fills)) => {
                let pieces: Vec<_> = fills.iter().map(|fill| fill.bytes()).collect();
                let slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
                either!(handle, file => file.write_vectored(&slices)).map(count)
            }
            (handle, Op::ReadAll) => either!(handle, file => contents(file)).map(Reply::Data),
            (handle, &Op::Reread(count)) => {
                let mut data = buffer(count);
                for (byte, step) in data.chunks_mut(1).zip(0..) {
                    either!(handle, file => file.read_at(byte, step * 28_657 % 100_003))?;
                }
                Ok(Reply::Data(data))
            }
            (handle, &Op::SeekTo(offset)) => handle.seek(SeekFrom::Start(offset)),
            (handle, &Op::SeekBy(delta)) => handle.seek(SeekFrom::Current(delta)),
            (handle, &Op::SeekFromEnd(delta)) => handle.seek(SeekFrom::End(delta)),
            (handle, &Op::SetLen(len)) => either!(handle, file => file.set_len(len)).map(done),
            (handle, Op::SyncData) => either!(handle, file => file.sync_data()).map(done),
            (handle, Op::SyncAll) => either!(handle, file => file.sync_all()).map(done),
            (handle, Op::Len) => Ok(Reply::Number(either!(handle, file => file.metadata())?.len())),
            (handle, Op::Touch) => {
                either!(handle, file => file.set_modified(std::time::SystemTime::now())).map(done)
            }
            (handle, Op::Clone) => {
                either!(handle, file => file.try_clone().map(|new| *file = new)).map(done)
            }
            (Self::Byway(file), &Op::Fallocate { mode, offset, len }) => {
                file.fallocate(mode, offset, len).map(done)
            }
            (Self::Std(file), &Op::Fallocate { mode, offset, len }) => {
                let mode = rustix::fs::FallocateFlags::from_bits_retain(mode as u32);
                Ok(rustix::fs::fallocate(file, mode, offset, len).map(done)?)
            }
            (Self::Byway(file), &Op::PreallocateWritten(len)) => {
                file.preallocate_written(len).map(done)
            }
            (Self::Std(file), &Op::PreallocateWritten(len)) => {
                let end = file.metadata()?.len();
                // Fails on a descriptor that cannot write, even if there is nothing to add.
                file.write_at(&[], 0)?;
                file.write_all_at(&vec![0; len.saturating_sub(end) as usize], end).map(done)
            }
            (Self::Byway(file), Op::IsDirect) => Ok(Reply::Number(file.route().is_direct().into())),
            (Self::Std(_), Op::IsDirect) => Ok(Reply::Number(0)),
        }
    }

    fn seek(&mut self, to: SeekFrom) -> io::Result<Reply> {
        either!(self, file => file.seek(to)).map(Reply::Number)
    }
}
