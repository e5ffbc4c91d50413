//! `byway::tokio::File`, against the raw queue and against tokio's own way with files.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Ok, Result};
use byway::tokio::File;
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::data::{self, Dataset, Shape};
use crate::load::{Cursor, Load, blocking, queued};
use crate::{Backing, Cell, Contender, KIB, Lab, Suite};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flavor {
    CurrentThread,
    MultiThread,
}

impl Flavor {
    fn runtime(self) -> Result<Runtime> {
        let mut builder = match self {
            Self::CurrentThread => Builder::new_current_thread(),
            Self::MultiThread => Builder::new_multi_thread(),
        };
        Ok(builder.enable_all().build()?)
    }
}

pub(super) fn cells(suite: &mut Suite) {
    for (name, flavor) in
        [("current-thread", Flavor::CurrentThread), ("multi-thread", Flavor::MultiThread)]
    {
        for (len, depth) in [(4 * KIB, 32), (4 * KIB, 1)] {
            let load = Load::read(len, depth);
            let name = format!("tokio/{name}/{}", load.name());
            suite.add(name, move |lab| random(lab, Backing::Ram, flavor, load));
        }
        for (len, depth) in [(512, 1000), (128 * KIB, 8), (4096 * KIB, 1)] {
            let load = Load::read(len, depth);
            let name = format!("tokio-more/{name}/{}", load.name());
            suite.add_extra(name, move |lab| random(lab, Backing::Ram, flavor, load));
        }
        suite.add_extra(format!("tokio-more/{name}/stream"), move |lab| stream(lab, flavor));
        suite.add_extra(format!("tokio-more/{name}/disk"), move |lab| {
            random(lab, Backing::Disk, flavor, Load::read(4 * KIB, 32))
        });
    }
}

/// `load.depth` tasks that each read at random.
pub(super) fn reads(
    flavor: Flavor,
    file: Arc<File>,
    load: Load,
    size: u64,
) -> Result<impl Contender> {
    tasks(flavor, load, move |ops| {
        let file = Arc::clone(&file);
        async move {
            let (mut cursor, mut buffer) = (Cursor::new(load, size), vec![0; load.len]);
            for _ in 0..ops {
                let offset = cursor.offset();
                file.read_exact_at(&mut buffer, offset).await?;
                cursor.look(&buffer, offset)?;
            }
            Ok(())
        }
    })
}

fn random(lab: &mut Lab, backing: Backing, flavor: Flavor, load: Load) -> Result<Cell> {
    let data = Dataset::get(lab, Shape::fresh(backing, lab.options.file_size))?;
    let (size, file) = (data.size, Arc::new(File::from(data.open()?)));
    let has_targets = load.depth == 32 && backing == Backing::Ram;
    let ours = reads(flavor, Arc::clone(&file), load, size)?;
    let plain = Arc::new(data.open_plain()?);
    let theirs = tasks(flavor, load, move |ops| {
        let mut owned = data::buffer(load.len).map(|buffer| (Arc::clone(&plain), buffer));
        async move {
            let mut cursor = Cursor::new(load, size);
            for _ in 0..ops {
                let (offset, (file, mut buffer)) = (cursor.offset(), owned?);
                let read = move || file.read_exact_at(&mut buffer, offset).map(|()| (file, buffer));
                let (file, buffer) = tokio::task::spawn_blocking(read).await??;
                cursor.look(&buffer, offset)?;
                owned = Ok((file, buffer));
            }
            Ok(())
        }
    })?;
    let cell = Cell::on(&data.site).byway("tokio::File, a task for each read in flight", ours);
    let cell =
        cell.baseline("pread under spawn_blocking", theirs).target(has_targets.then_some(10.0));
    if load.depth == 1 {
        return Ok(cell.reference("blocking File", blocking(data.open()?, load, size)?));
    }
    let raw = queued(&data.site.runtime, data.open()?, load, size)?;
    let cell = cell.reference("Queue", raw).target(has_targets.then_some(0.6));
    Ok(cell.byway("tokio::File::read_batch", batches(flavor, file, load, size)?))
}

/// Shares the operations among `load.depth` tasks.
fn tasks<F: Future<Output = Result<()>> + Send + 'static>(
    flavor: Flavor,
    load: Load,
    task: impl Fn(u64) -> F,
) -> Result<impl Contender> {
    let (runtime, count) = (flavor.runtime()?, load.depth as u64);
    Ok(move |ops: u64| {
        runtime.block_on(async {
            let tasks: JoinSet<_> = (0..count).map(|index| task((ops + index) / count)).collect();
            tasks.join_all().await.into_iter().collect()
        })
    })
}

fn batches(flavor: Flavor, file: Arc<File>, load: Load, size: u64) -> Result<impl Contender> {
    let (runtime, mut cursor) = (flavor.runtime()?, Cursor::new(load, size));
    let mut buffers = data::buffer(load.len * load.depth)?;
    Ok(move |ops: u64| {
        runtime.block_on(async {
            for left in (1..=ops as usize).rev().step_by(load.depth) {
                let buffers = buffers.chunks_mut(load.len).take(left);
                let mut reads: Vec<_> = buffers.map(|buffer| (cursor.offset(), buffer)).collect();
                for (result, (offset, buffer)) in
                    file.read_batch(&mut reads).await.into_iter().zip(reads)
                {
                    cursor.look(&buffer[..result?], offset)?;
                }
            }
            Ok(())
        })
    })
}

/// Reads through `AsyncRead` in the 8 KiB pieces of `tokio::io::copy`.
fn stream(lab: &mut Lab, flavor: Flavor) -> Result<Cell> {
    fn reader(
        flavor: Flavor,
        mut file: impl tokio::io::AsyncRead + tokio::io::AsyncSeekExt + Unpin,
    ) -> Result<impl Contender> {
        let (runtime, mut buffer) = (flavor.runtime()?, [0; 8 << 10]);
        Ok(move |ops| {
            runtime.block_on(async {
                for _ in 0..ops {
                    if file.read(&mut buffer).await? == 0 {
                        file.rewind().await?;
                    }
                }
                Ok(())
            })
        })
    }
    let data = Dataset::get(lab, Shape::fresh(Backing::Ram, lab.options.file_size))?;
    Ok(Cell::on(&data.site)
        .byway("tokio::File, AsyncRead", reader(flavor, File::from(data.open()?))?)
        .baseline("tokio::fs::File", reader(flavor, tokio::fs::File::from(data.open_plain()?))?))
}
