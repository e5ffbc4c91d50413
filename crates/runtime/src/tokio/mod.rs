//! Files for [tokio], on its ordinary runtimes. Needs the feature `tokio`.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("data");
//! # std::fs::write(&path, "left right")?;
//! let rt = byway::Runtime::new()?;
//! let file = byway::tokio::File::open(&rt, &path).await?;
//! let (mut left, mut right) = ([0; 4], [0; 5]);
//! tokio::try_join!(file.read_exact_at(&mut left, 0), file.read_exact_at(&mut right, 5))?;
//! assert_eq!((&left, &right), (b"left", b"right"));
//! # Ok(())
//! # }
//! ```
//!
//! Each thread that starts operations gets a queue, and a task that takes its completions. The
//! runtime needs its I/O driver, as it does for sockets. What has to block, such as an open or a local
//! operation that the page cache cannot answer at once, runs on the blocking pool.

mod blocking;
mod bounce;
mod chain;
mod driver;
mod engine;
mod slots;
mod stream;
mod transfer;

use std::fmt;
use std::fs::Metadata;
use std::future::poll_fn;
use std::io::{self, SeekFrom};
use std::path::Path;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};
use tokio::sync::Mutex;

use self::blocking::unblock;
use self::stream::Stream;
use self::transfer::Shared;
use crate::chain::Request;
use crate::{OpenOptions, Route, Runtime};

/// An open file whose operations are futures. Share it through an [`Arc`](std::sync::Arc) to have
/// many in flight; when a thread's queue is full, further ones wait in line.
///
/// The device never sees a caller's buffer, so any future may be dropped or forgotten. A write
/// whose future is dropped may still happen, even after a later one.
///
/// As with `tokio::fs::File`, [`AsyncWrite`] may finish a write in the background. Later operations
/// on this file wait for it; its error comes from the next write, flush, sync or close.
pub struct File {
    shared: Shared,
    stream: Mutex<Stream>,
    /// Whether the stream may have a write in the background.
    is_writing: AtomicBool,
}

impl File {
    /// Opens a file for reading.
    pub async fn open(runtime: &Runtime, path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_with(runtime.options().read(true), path).await
    }

    /// Creates or truncates a file, and opens it for writing.
    pub async fn create(runtime: &Runtime, path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_with(runtime.options().write(true).create(true).truncate(true), path).await
    }

    /// Opens a file as [`OpenOptions::open`] does.
    pub async fn open_with(options: &OpenOptions, path: impl AsRef<Path>) -> io::Result<Self> {
        let (options, path) = (options.clone(), path.as_ref().to_owned());
        unblock(move || options.open(path).map(Self::from)).await
    }

    /// Reads at `offset`. It gives fewer bytes than `buf` holds only at the end of the file.
    #[inline]
    pub async fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.after_background_write().await.read_at(buf, offset).await
    }

    /// Fills `buf` from `offset`, or fails with [`io::ErrorKind::UnexpectedEof`].
    #[inline]
    pub async fn read_exact_at(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buf.is_empty() {
            match self.read_at(buf, offset).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => (buf, offset) = (&mut buf[len..], offset + len as u64),
            }
        }
        Ok(())
    }

    /// Reads into each buffer from its offset, many at a time, and returns what
    /// [`read_at`](Self::read_at) would have for each. This costs less than a future for each.
    pub async fn read_batch(&self, reads: &mut [(u64, &mut [u8])]) -> Vec<io::Result<usize>> {
        self.after_background_write().await.read_batch(reads).await
    }

    /// Runs a chain, as [`RunChain::run_chain`](crate::chain::RunChain::run_chain): writes its
    /// result to `output`, and returns the result's length.
    #[inline]
    pub async fn run_chain(&self, request: Request<'_>, output: &mut [u8]) -> io::Result<usize> {
        self.after_background_write().await.run_chain(&[], request, output).await
    }

    /// Runs a chain that reads several files, as [`File::run_chain_with`](crate::File::run_chain_with).
    pub async fn run_chain_with(
        &self,
        others: &[&Self],
        request: Request<'_>,
        output: &mut [u8],
    ) -> io::Result<usize> {
        let mut written = Vec::with_capacity(others.len());
        for other in others {
            written.push(other.after_background_write().await);
        }
        self.after_background_write().await.run_chain(&written, request, output).await
    }

    /// Writes at `offset`, and returns how many bytes were written.
    pub async fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        self.after_background_write().await.write_at(buf, offset).await
    }

    /// Writes all of `buf` at `offset`.
    pub async fn write_all_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        self.after_background_write().await.write_all_at(buf, offset).await
    }

    /// Makes the writes that have completed durable, as [`crate::File::sync_data`].
    pub async fn sync_data(&self) -> io::Result<()> {
        self.flushed().await?.sync(false).await
    }

    /// As [`sync_data`](Self::sync_data), and for all metadata too.
    pub async fn sync_all(&self) -> io::Result<()> {
        self.flushed().await?.sync(true).await
    }

    /// Truncates or extends the file.
    pub async fn set_len(&self, size: u64) -> io::Result<()> {
        self.with_blocking(move |file| file.set_len(size)).await
    }

    /// As [`crate::File::metadata`].
    pub async fn metadata(&self) -> io::Result<Metadata> {
        self.with_blocking(crate::File::metadata).await
    }

    /// As [`crate::File::route`].
    pub async fn route(&self) -> io::Result<Route> {
        self.with_blocking(|file| Ok(file.route())).await
    }

    /// Runs any other method of the blocking file, such as `lock` or `allocate`, on the blocking
    /// pool. Do not rely on its position there.
    pub async fn with_blocking<T: Send + 'static>(
        &self,
        action: impl FnOnce(&crate::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.after_background_write().await.unblock(action).await
    }

    /// Flushes, and returns the blocking file at this one's position.
    pub async fn into_blocking(self) -> io::Result<crate::File> {
        self.stream.into_inner().finish().await?;
        Ok(self.shared.into_blocking())
    }

    /// Flushes and closes. Dropping the file does the same in the background.
    pub async fn close(self) -> io::Result<()> {
        let file = self.into_blocking().await?;
        unblock(move || {
            drop(file);
            Ok(())
        })
        .await
    }

    /// The file, once any write in the background has ended.
    #[inline]
    async fn after_background_write(&self) -> &Shared {
        if self.is_writing.load(Acquire) {
            Box::pin(async {
                let mut stream = self.stream.lock().await;
                poll_fn(|cx| stream.poll_written(cx)).await;
                self.is_writing.store(false, Release);
            })
            .await;
        }
        &self.shared
    }

    async fn flushed(&self) -> io::Result<&Shared> {
        let mut stream = self.stream.lock().await;
        poll_fn(|cx| stream.poll_flush(cx)).await.map(|()| &self.shared)
    }
}

/// Starts at the blocking file's position.
impl From<crate::File> for File {
    fn from(file: crate::File) -> Self {
        let shared = Shared::new(file);
        Self { stream: Stream::new(shared.clone()).into(), shared, is_writing: false.into() }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.blocking().fmt(out)
    }
}

impl AsyncRead for File {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.get_mut().stream.get_mut().poll_read(cx, buf)
    }
}

impl AsyncWrite for File {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, is_writing, .. } = self.get_mut();
        let written = stream.get_mut().poll_write(cx, buf);
        *is_writing.get_mut() = stream.get_mut().is_writing();
        written
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().stream.get_mut().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl AsyncSeek for File {
    fn start_seek(self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        self.get_mut().stream.get_mut().start_seek(to)
    }

    fn poll_complete(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<u64>> {
        self.get_mut().stream.get_mut().poll_complete(cx)
    }
}
