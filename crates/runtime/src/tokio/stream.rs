//! A file's position, and the one operation that may be running there.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::ReadBuf;
use tokio::task::{JoinError, JoinHandle};

use super::transfer::Shared;

/// The most that one read or write takes on.
const MAX_CHUNK: usize = 2 << 20;

type Task<T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send>>;

enum InProgress {
    Read(Task<Vec<u8>>),
    Write(JoinHandle<io::Result<()>>),
    Seek(Task<u64>),
}

/// A write that has been acknowledged. It is made even if the runtime shuts down first.
struct AcknowledgedWrite {
    file: Shared,
    data: Vec<u8>,
    offset: Option<u64>,
    /// Bytes to step back first, if the write is at the file's own position.
    rewind: i64,
}

impl AcknowledgedWrite {
    async fn write(mut self, offset: u64) -> io::Result<()> {
        let result = self.file.write_all_at(&self.data, offset).await;
        match result {
            Err(error) if error.get_ref().is_some_and(|it| it.is::<JoinError>()) => {
                self.write_blocking()
            }
            result => {
                self.data.clear();
                result
            }
        }
    }

    fn write_blocking(&mut self) -> io::Result<()> {
        let (mut file, data) = (self.file.blocking(), std::mem::take(&mut self.data));
        if let rewind @ 1.. = std::mem::take(&mut self.rewind) {
            file.seek(SeekFrom::Current(-rewind))?;
        }
        match self.offset {
            Some(offset) => file.write_all_at(&data, offset),
            None => file.write_all(&data),
        }
    }
}

impl Drop for AcknowledgedWrite {
    fn drop(&mut self) {
        // No one is left to hear of an error.
        let _ = self.write_blocking();
    }
}

/// The state behind `AsyncRead`, `AsyncWrite` and `AsyncSeek`.
pub struct Stream {
    file: Shared,
    /// Where the next byte from the file is. `None` if only the blocking file can know, because it
    /// appends, may have a duplicate or may not be a regular file.
    position: Option<u64>,
    in_progress: Option<InProgress>,
    /// Bytes that were read for a caller that has since offered less room, or none.
    unread: io::Cursor<Vec<u8>>,
    /// The failure of an acknowledged write, until it is reported.
    failure: Option<io::Error>,
    /// The result of a seek, until it is reported.
    sought: Option<io::Result<u64>>,
}

impl Stream {
    pub fn new(file: Shared) -> Self {
        let mut blocking = file.blocking();
        let is_positional = blocking.binding().keeps_position() && blocking.writes_plainly();
        let position = is_positional.then(|| blocking.stream_position().ok()).flatten();
        let (in_progress, unread, failure, sought) = Default::default();
        Self { file, position, in_progress, unread, failure, sought }
    }

    /// Forgets the unread bytes, and returns how far the blocking file must step back for them.
    fn discard_unread(&mut self) -> i64 {
        let unread = std::mem::take(&mut self.unread);
        let len = unread.get_ref().len() as u64 - unread.position();
        match &mut self.position {
            Some(position) => *position -= len,
            None => return len as i64,
        }
        0
    }

    /// Finishes the running operation. Only a read's error is returned; others are kept.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut result = Ok(());
        match &mut self.in_progress {
            None => {}
            Some(InProgress::Read(read)) => {
                result = ready!(read.as_mut().poll(cx)).map(|bytes| {
                    self.position = self.position.map(|at| at + bytes.len() as u64);
                    self.unread = io::Cursor::new(bytes);
                });
            }
            Some(InProgress::Write(write)) => {
                let written = ready!(Pin::new(write).poll(cx)).map_err(io::Error::other);
                self.failure = written.flatten().err();
            }
            Some(InProgress::Seek(seek)) => {
                let sought = ready!(seek.as_mut().poll(cx));
                self.position = self.position.map(|at| *sought.as_ref().unwrap_or(&at));
                self.sought = Some(sought);
            }
        }
        self.in_progress = None;
        Poll::Ready(result)
    }

    /// Waits for an acknowledged write, and leaves its failure to be reported.
    pub fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_writing() { self.poll_idle(cx).map(drop) } else { Poll::Ready(()) }
    }

    pub fn is_writing(&self) -> bool {
        matches!(self.in_progress, Some(InProgress::Write(_)))
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_written(cx).map(|()| self.failure.take().map_or(Ok(()), Err))
    }

    pub fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        if !matches!(self.in_progress, Some(InProgress::Read(_))) {
            ready!(self.poll_idle(cx))?;
            let has_unread = self.unread.position() < self.unread.get_ref().len() as u64;
            if !has_unread && buf.remaining() > 0 {
                let mut bytes = vec![0; buf.remaining().min(MAX_CHUNK)];
                let (file, position) = (self.file.clone(), self.position);
                self.in_progress = Some(InProgress::Read(Box::pin(async move {
                    let len;
                    (len, bytes) = match position {
                        Some(offset) => (file.read_at(&mut bytes, offset).await?, bytes),
                        None => file.unblock(|mut it| Ok((it.read(&mut bytes)?, bytes))).await?,
                    };
                    bytes.truncate(len);
                    Ok(bytes)
                })));
            }
        }
        ready!(self.poll_idle(cx))?;
        let unread = &self.unread.get_ref()[self.unread.position() as usize..];
        let len = unread.len().min(buf.remaining());
        buf.put_slice(&unread[..len]);
        Poll::Ready(self.unread.seek_relative(len as i64))
    }

    /// Takes a copy of `data` and acknowledges it, since a caller that was told to wait may come
    /// back with other bytes, or not at all.
    pub fn poll_write(&mut self, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        // The caller has given up on any read.
        let _ = ready!(self.poll_idle(cx));
        let (rewind, len) = (self.discard_unread(), data.len().min(MAX_CHUNK));
        let (file, offset) = (self.file.clone(), self.position);
        let mut acknowledged =
            AcknowledgedWrite { file, data: data[..len].to_vec(), offset, rewind };
        let task = match offset.filter(|_| self.file.engine().is_some()) {
            Some(offset) => {
                let mut write = Box::pin(acknowledged.write(offset));
                match write.as_mut().poll(&mut Context::from_waker(Waker::noop()))? {
                    Poll::Ready(()) => None,
                    Poll::Pending => Some(tokio::spawn(write)),
                }
            }
            None => Some(tokio::task::spawn_blocking(move || acknowledged.write_blocking())),
        };
        (self.in_progress, self.position) =
            (task.map(InProgress::Write), offset.map(|at| at + len as u64));
        Poll::Ready(Ok(len))
    }

    pub fn start_seek(&mut self, to: SeekFrom) -> io::Result<()> {
        if self.in_progress.is_some() {
            return Err(io::Error::other("another operation is running; call poll_complete first"));
        }
        let (rewind, file) = (self.discard_unread(), self.file.clone());
        let at = |target: Option<u64>| {
            target.filter(|at| *at <= i64::MAX as u64).ok_or(rustix::io::Errno::INVAL)
        };
        match (self.position, to) {
            (Some(_), SeekFrom::Start(target)) => self.position = Some(at(Some(target))?),
            (Some(from), SeekFrom::Current(step)) => {
                self.position = Some(at(from.checked_add_signed(step))?);
            }
            _ => {
                let seek = move |mut file: &crate::File| {
                    file.seek(SeekFrom::Current(-rewind))?;
                    file.seek(to)
                };
                self.in_progress =
                    Some(InProgress::Seek(Box::pin(async move { file.unblock(seek).await })));
                return Ok(());
            }
        }
        self.sought = self.position.map(Ok);
        Ok(())
    }

    /// Gives the result of the last seek. With none to report, the position is right only if this
    /// stream keeps it.
    pub fn poll_complete(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        let _ = ready!(self.poll_idle(cx));
        if self.position.is_some() {
            self.discard_unread();
        }
        Poll::Ready(self.sought.take().unwrap_or(Ok(self.position.unwrap_or(0))))
    }

    /// Ends the stream, and leaves the blocking file at its position.
    pub async fn finish(mut self) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_flush(cx)).await?;
        let _ = std::future::poll_fn(|cx| self.poll_idle(cx)).await;
        match (self.discard_unread(), self.position) {
            (_, Some(at)) => self.file.blocking().seek(SeekFrom::Start(at)).map(drop),
            (0, None) => Ok(()),
            (rewind, None) => self.file.unblock(move |mut it| it.seek_relative(-rewind)).await,
        }
    }
}
