//! A process that reads and writes the ledger's files through one interface, as fast as it can.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use byway::chain::filter::{self, Filter};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::ledger::{Counter, FILES, Layout, Ledger, Transfer};
use crate::support::*;

roles![work];

/// The longest read or write.
const MAX_LEN: usize = 64 << 10;
/// The transfers that a queue or a task has in flight.
const DEPTH: usize = 8;
/// A chain reads whole records of this many bytes.
const RECORD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interface {
    File,
    /// A `File` with `O_DIRECT`. It only reads: the kernel does not keep such writes coherent with
    /// buffered ones.
    Unbuffered,
    Queue,
    Tokio,
    C,
    /// `std::fs::File` under `byway run`.
    Preload,
    /// A `File` that reads by the chain of `filter`.
    Chain,
}

impl Interface {
    pub const ALL: [Self; 7] = [
        Self::File,
        Self::Unbuffered,
        Self::Queue,
        Self::Tokio,
        Self::C,
        Self::Preload,
        Self::Chain,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::File => "File",
            Self::Unbuffered => "File with O_DIRECT",
            Self::Queue => "Queue",
            Self::Tokio => "tokio",
            Self::C => "the C library",
            Self::Preload => "byway run",
            Self::Chain => "chains",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub interface: Interface,
    pub writer: u8,
    pub seed: u64,
    pub layout: Layout,
    pub paths: Vec<PathBuf>,
    pub c_library: Option<PathBuf>,
    /// Of so many transfers, one is a write.
    pub write_one_in: u32,
}

/// An open file, as what carries out a batch of transfers on it.
type Opened = Box<dyn FnMut(&mut [Transfer]) -> io::Result<()>>;
type Opener = Box<dyn Fn(&Path) -> io::Result<Opened>>;

fn blocking(file: impl FileExt + 'static) -> Opened {
    Box::new(move |batch| batch.iter_mut().try_for_each(|transfer| transfer.apply(&file)))
}

fn queued(file: byway::File, mut queue: byway::Queue) -> Opened {
    Box::new(move |batch| {
        for (slot, transfer) in batch.iter_mut().enumerate() {
            let (offset, len) = (transfer.offset, transfer.data().len());
            if transfer.is_write {
                queue.buffer_mut(slot)[..len].copy_from_slice(transfer.data());
                queue.write(slot, &file, offset, len)?;
            } else {
                queue.read(slot, &file, offset, len)?;
            }
        }
        for _ in 0..batch.len() {
            let byway::Completion { slot, result } = queue.wait().expect("one is in flight");
            let done = result?;
            batch[slot].data()[..done].copy_from_slice(&queue.buffer(slot)[..done]);
            batch[slot].done = done;
        }
        Ok(())
    })
}

fn asynchronous(file: byway::tokio::File, executor: Rc<tokio::runtime::Runtime>) -> Opened {
    async fn each(file: &byway::tokio::File, batch: &mut [Transfer]) -> io::Result<()> {
        for transfer in batch {
            let offset = transfer.offset;
            transfer.done = match transfer.is_write {
                true => file.write_at(transfer.data(), offset).await?,
                false => file.read_at(transfer.data(), offset).await?,
            };
        }
        Ok(())
    }
    async fn together(file: &byway::tokio::File, batch: &mut [Transfer]) -> io::Result<()> {
        if batch.iter().any(|transfer| transfer.is_write) {
            return each(file, batch).await;
        }
        let mut reads: Vec<_> = batch.iter_mut().map(|it| (it.offset, it.data())).collect();
        let results = file.read_batch(&mut reads).await;
        batch.iter_mut().zip(results).try_for_each(|(it, result)| result.map(|done| it.done = done))
    }
    Box::new(move |batch| {
        let (first, second) = batch.split_at_mut(batch.len() / 2);
        let both = async { tokio::try_join!(each(&file, first), together(&file, second)) };
        executor.block_on(both).map(drop)
    })
}

fn chained(file: byway::File) -> Opened {
    let every = Filter { record_bytes: RECORD, field: 0..1, values: 0..=u64::MAX };
    Box::new(move |batch| {
        batch.iter_mut().try_for_each(|transfer| {
            if transfer.is_write {
                return transfer.apply(&file);
            }
            let bytes = transfer.offset..transfer.offset + transfer.data().len() as u64;
            let mut done = 0;
            filter::scan(&file, bytes, &every, |record| {
                transfer.data()[done..][..RECORD].copy_from_slice(record);
                done += RECORD;
            })?;
            transfer.done = done;
            Ok(())
        })
    })
}

fn opener(job: &Job) -> Result<Opener> {
    let interface = job.interface;
    if interface == Interface::Preload {
        let open = |path: &Path| std::fs::File::options().read(true).write(true).open(path);
        return Ok(Box::new(move |path| open(path).map(blocking)));
    } else if let Some(library) = &job.c_library {
        let runtime = c_library::Runtime::load(library)?;
        return Ok(Box::new(move |path| runtime.open(path).map(blocking)));
    }
    let runtime = byway::Runtime::new()?;
    let executor = Rc::new(tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    Ok(Box::new(move |path| {
        let flags = if interface == Interface::Unbuffered { libc::O_DIRECT } else { 0 };
        let file = runtime.options().read(true).write(true).custom_flags(flags).open(path)?;
        Ok(match interface {
            Interface::Queue => queued(file, runtime.queue(DEPTH, MAX_LEN)?),
            Interface::Tokio => asynchronous(file.into(), Rc::clone(&executor)),
            Interface::Chain => chained(file),
            _ => blocking(file),
        })
    }))
}

/// Most are short, and one in some hundreds spans many blocks.
fn length(rng: &mut Rng) -> usize {
    match rng.u8(..) {
        0 => rng.usize(RECORD..=MAX_LEN),
        1..8 => 4096,
        _ => rng.usize(RECORD..=256),
    }
}

/// Makes `transfer` a read of a random part of a file.
pub fn begin_read(
    ledger: &Ledger,
    rng: &mut Rng,
    transfer: &mut Transfer,
    file: usize,
    unit: usize,
) {
    let len = length(rng).min(ledger.file_len()) & !(unit - 1);
    let unit = if len == 4096 { len } else { unit };
    let start = rng.usize(..=ledger.file_len() - len) & !(unit - 1);
    ledger.begin_read(transfer, file, start..start + len);
}

/// A random run of cells to write.
pub fn cells(ledger: &Ledger, rng: &mut Rng) -> std::ops::Range<usize> {
    let Layout { cells, cell_len, .. } = ledger.layout;
    let most = if rng.u8(..16) == 0 { MAX_LEN / cell_len } else { 2 };
    let start = rng.usize(..cells);
    start..cells.min(start + rng.usize(1..=most))
}

pub fn work(parent: &mut Channel) -> Result<()> {
    let job: Job = parent.recv()?;
    // Whatever disturbs the workers should not have to wait for them.
    rustix::process::nice(10)?;
    let (ledger, open) = (Ledger::open(job.layout.clone())?, opener(&job)?);
    let depth =
        if matches!(job.interface, Interface::Queue | Interface::Tokio) { DEPTH } else { 1 };
    let mut batch: Vec<_> = (0..depth).map(|_| Transfer::default()).collect();
    let unit = if job.interface == Interface::Chain { RECORD } else { 1 };
    let may_write = job.interface != Interface::Unbuffered;
    let mut files = job.paths.iter().map(|path| open(path)).collect::<io::Result<Vec<_>>>()?;
    let mut rng = Rng::with_seed(job.seed);
    while !ledger.is_over() {
        let file = rng.usize(..FILES);
        if rng.u32(..20_000) == 0 {
            files[file] = open(&job.paths[file])?;
        }
        for _ in 0..16 {
            for transfer in &mut batch {
                let is_write = may_write
                    && rng.u32(..job.write_one_in) == 0
                    && ledger.begin_write(
                        transfer,
                        job.writer,
                        file,
                        cells(&ledger, &mut rng),
                        false,
                    ) > 0;
                if !is_write {
                    begin_read(&ledger, &mut rng, transfer, file, unit);
                }
            }
            files[file](&mut batch).context(job.interface.name())?;
            for transfer in &mut batch {
                let add = |counter| {
                    let counter = ledger.counter(job.writer, counter);
                    counter.store(counter.load(Relaxed) + 1, Relaxed);
                };
                let kind = ledger.finish(transfer).context(job.interface.name())?;
                add(kind);
                if let Counter::RacingReads = kind {
                    add(Counter::Reads);
                }
            }
        }
    }
    drop(files);
    parent.send(&())
}
