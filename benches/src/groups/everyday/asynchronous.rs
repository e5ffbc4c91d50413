//! The habits of tokio programs. `tokio::fs` has no positional I/O, so the baseline for that is
//! what it does inside: a call of `std`'s under `spawn_blocking`.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;

use super::comparison::Checksum;
use super::file::{Clients, Close, Ended, Job, Mode, with_mode};
use super::setup::SMALL_FILE;

/// The size of `tokio::io::copy`'s buffer.
const PIECE: usize = 8 << 10;
const TASKS: u64 = 32;

pub trait Open: Close + Sized {
    /// Opens with default options.
    async fn open(job: &Job, path: &Path, mode: Mode) -> io::Result<Self>;
}

pub trait Stream: Open + AsyncRead + AsyncWrite + Unpin {}

impl<F: Open + AsyncRead + AsyncWrite + Unpin> Stream for F {}

/// Each call takes a buffer and gives it back, so that the baseline need not copy it.
pub trait Positional: Open + Clone + Send + Sync + 'static {
    fn read(&self, buffer: Vec<u8>, offset: u64) -> impl Future<Output = Result<Vec<u8>>> + Send;
    async fn write(&self, buffer: Vec<u8>, offset: u64) -> Result<Vec<u8>>;
    async fn sync(&self) -> Result<()>;
}

impl Close for tokio::fs::File {}

impl Open for tokio::fs::File {
    async fn open(_: &Job<'_>, path: &Path, mode: Mode) -> io::Result<Self> {
        with_mode!(Self::options(), mode).open(path).await
    }
}

impl Close for byway::tokio::File {
    fn route(&self, clients: &Clients) -> io::Result<Option<String>> {
        Ok(Some(clients.executor.block_on(self.route())?.to_string()))
    }

    fn close(self: Box<Self>, clients: &Clients) -> io::Result<()> {
        clients.executor.block_on((*self).close())
    }
}

impl Open for byway::tokio::File {
    async fn open(job: &Job<'_>, path: &Path, mode: Mode) -> io::Result<Self> {
        Self::open_with(with_mode!(job.runtime.options(), mode), path).await
    }
}

impl<F: Close> Close for Arc<F> {
    fn route(&self, clients: &Clients) -> io::Result<Option<String>> {
        F::route(self, clients)
    }

    fn close(self: Box<Self>, clients: &Clients) -> io::Result<()> {
        let file = Arc::into_inner(*self).ok_or_else(|| io::Error::other("a task has the file"))?;
        Box::new(file).close(clients)
    }
}

impl Open for Arc<std::fs::File> {
    async fn open(job: &Job<'_>, path: &Path, mode: Mode) -> io::Result<Self> {
        Ok(Arc::new(<tokio::fs::File as Open>::open(job, path, mode).await?.into_std().await))
    }
}

impl Positional for Arc<std::fs::File> {
    async fn read(&self, mut buffer: Vec<u8>, offset: u64) -> Result<Vec<u8>> {
        let file = Arc::clone(self);
        Ok(spawn_blocking(move || file.read_exact_at(&mut buffer, offset).map(|()| buffer))
            .await??)
    }

    async fn write(&self, buffer: Vec<u8>, offset: u64) -> Result<Vec<u8>> {
        let file = Arc::clone(self);
        Ok(spawn_blocking(move || file.write_all_at(&buffer, offset).map(|()| buffer)).await??)
    }

    async fn sync(&self) -> Result<()> {
        let file = Arc::clone(self);
        Ok(spawn_blocking(move || file.sync_data()).await??)
    }
}

impl Open for Arc<byway::tokio::File> {
    async fn open(job: &Job<'_>, path: &Path, mode: Mode) -> io::Result<Self> {
        <byway::tokio::File as Open>::open(job, path, mode).await.map(Arc::new)
    }
}

impl Positional for Arc<byway::tokio::File> {
    async fn read(&self, mut buffer: Vec<u8>, offset: u64) -> Result<Vec<u8>> {
        self.read_exact_at(&mut buffer, offset).await?;
        Ok(buffer)
    }

    async fn write(&self, buffer: Vec<u8>, offset: u64) -> Result<Vec<u8>> {
        self.write_all_at(&buffer, offset).await?;
        Ok(buffer)
    }

    async fn sync(&self) -> Result<()> {
        Ok(self.sync_data().await?)
    }
}

/// Does `job.count` operations that each open a file. Each file is dropped before the next opens.
async fn each_file<F>(
    job: &Job<'_>,
    mut work: impl AsyncFnMut(u64, &mut Checksum) -> Result<F>,
) -> Ended<F> {
    let mut checksum = Checksum::default();
    for number in 1..job.count {
        work(number, &mut checksum).await?;
    }
    let last = work(0, &mut checksum).await?;
    Ok((checksum, last))
}

/// An operation is a pass over the file.
pub async fn stream_reads<F: Stream>(job: &Job<'_>) -> Ended<F> {
    each_file(job, async |_, checksum| {
        let (mut file, mut piece) = (F::open(job, &job.path(), Mode::Read).await?, [0; PIECE]);
        for _ in 0..job.size / PIECE as u64 {
            file.read_exact(&mut piece).await?;
            checksum.add(&piece);
        }
        Ok(file)
    })
    .await
}

pub async fn stream_writes<F: Stream>(job: &Job<'_>) -> Ended<F> {
    let mut file = F::open(job, &job.path(), Mode::Truncate).await?;
    for number in 0..job.count {
        file.write_all(job.clients.payload(number, PIECE)).await?;
    }
    file.flush().await?;
    Ok((Checksum::default(), file))
}

pub async fn small_files<F: Stream>(job: &Job<'_>) -> Ended<F> {
    each_file(job, async |number, checksum| {
        let path = job.numbered(number % (job.size / SMALL_FILE));
        let (mut file, mut bytes) = (F::open(job, &path, Mode::Read).await?, Vec::new());
        file.read_to_end(&mut bytes).await?;
        checksum.add(&bytes);
        Ok(file)
    })
    .await
}

pub async fn create_files<F: Stream>(job: &Job<'_>) -> Ended<F> {
    each_file(job, async |number, _| {
        let mut file = F::open(job, &job.numbered(number), Mode::Truncate).await?;
        file.write_all(job.clients.payload(number, 3000)).await?;
        file.flush().await?;
        Ok(file)
    })
    .await
}

/// Random 4 KiB reads, shared among [`TASKS`] tasks.
pub async fn many_tasks<F: Positional>(job: &Job<'_>) -> Ended<F> {
    let file = F::open(job, &job.path(), Mode::Read).await?;
    let spawn = |task| {
        let offsets = job.offsets(4096, task).take(((job.count + task) / TASKS) as usize);
        let file = file.clone();
        tokio::spawn(async move {
            let (mut checksum, mut page) = (Checksum::default(), vec![0; 4096]);
            for offset in offsets {
                page = file.read(page, offset).await?;
                checksum.add(&page);
            }
            anyhow::Ok(checksum)
        })
    };
    let mut checksum = Checksum::default();
    for task in (0..TASKS).map(spawn).collect::<Vec<_>>() {
        checksum.merge(task.await??);
    }
    Ok((checksum, file))
}

/// Reads, changes and writes back 2 KiB pages, and then syncs.
pub async fn update_pages<F: Positional>(job: &Job<'_>) -> Ended<F> {
    let file = F::open(job, &job.path(), Mode::ReadWrite).await?;
    let (mut checksum, mut page) = (Checksum::default(), vec![0; 2048]);
    for (number, offset) in (0..job.count).zip(job.offsets(page.len(), 0)) {
        page = file.read(page, offset).await?;
        checksum.add(&page);
        page[..8].copy_from_slice(&number.to_le_bytes());
        page = file.write(page, offset).await?;
    }
    file.sync().await?;
    Ok((checksum, file))
}
