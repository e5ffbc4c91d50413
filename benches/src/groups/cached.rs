//! Reads through the read cache, against a page-cache hit: hits, misses, and the time to get there.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::asynchronous::{Flavor, reads};
use super::busy::{beside_hogs, confined, read_on_threads};
use super::chains::{Database, chained, walked};
use crate::data::{self, Dataset, Shape};
use crate::load::{Load, blocking, queued};
use crate::peers::{Spdk, Submitter, mapped, uring};
use crate::{Backing, Cell, Contender, KIB, Lab, MIB, Meter, SelfTimed, Site, Skip, Suite};

pub(super) fn cells(suite: &mut Suite) {
    for (name, backing) in [("ram", Backing::Ram), ("disk", Backing::Disk)] {
        for (len, depth, kernel, spdk) in [
            (512, 1, 4.5, Some(6.0)),
            (4 * KIB, 1, 2.0, Some(2.5)),
            (64 * KIB, 1, 1.1, None),
            (512, 32, 10.0, Some(7.0)),
            (4 * KIB, 32, 3.0, Some(2.2)),
        ] {
            let (load, spdk) = (Load::read(len, depth), spdk.filter(|_| backing == Backing::Ram));
            let name = format!("cached/{name}/{}", load.name());
            suite.add(name, move |lab| hits(lab, backing, load, kernel, spdk));
        }
        suite.add(format!("cached/{name}/16-threads"), move |lab| many_threads(lab, backing));
        suite.add(format!("cached/{name}/hogs"), move |lab| hogs(lab, backing));
        suite.add(format!("cached/{name}/chain"), move |lab| chain(lab, backing));
        suite.add(format!("cached/{name}/default-open"), move |lab| default_open(lab, backing));
        for (pattern, is_skewed) in [("uniform", false), ("zipfian", true)] {
            let load = Load { is_skewed, ..Load::read(4 * KIB, 1) };
            suite.add(format!("cached/{name}/tenth/{pattern}"), move |lab| {
                tenth(lab, backing, load)
            });
        }
    }
}

/// Opens a baseline's file, with all of it in the page cache.
pub(crate) fn in_page_cache(path: &Path) -> Result<File> {
    let file = data::open_plain(path, false)?;
    io::copy(&mut BufReader::with_capacity(MIB as usize, &file), &mut io::sink())?;
    Ok(file)
}

/// Reads at random until the read cache has the whole file.
pub(crate) fn warm(data: &Dataset) -> Result<byway::File> {
    let status = || data.site.runtime.status().map(|status| status.cache);
    let why = "the read cache is smaller than the file";
    ensure!(status()?.limit_bytes > data.size + data.size / 16, Skip(why.into()));
    let (file, start) = (data.open_cached()?, Instant::now());
    loop {
        let before = data.site.runtime.status()?.direct_ops;
        for _ in 0..data.size / 4096 {
            file.read_exact_at(&mut [0], fastrand::u64(..data.size))?;
        }
        if data.site.runtime.status()?.direct_ops == before {
            return Ok(file);
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "the read cache did not fill");
    }
}

/// A dataset, and its file in the read cache.
fn cached(lab: &mut Lab, backing: Backing) -> Result<(Rc<Dataset>, Rc<byway::File>)> {
    let data = Dataset::get(lab, Shape::fresh(backing, lab.options.file_size))?;
    let kept = lab
        .shared(&format!("cached in {backing:?}"), |_| Ok((Rc::new(warm(&data)?), data.clone())))?;
    Ok((data, kept.0.clone()))
}

fn hits(
    lab: &mut Lab,
    backing: Backing,
    load: Load,
    kernel: f64,
    spdk: Option<f64>,
) -> Result<Cell> {
    let (data, file) = cached(lab, backing)?;
    let (plain, size, cell) = (in_page_cache(&data.plain)?, data.size, Cell::on(&data.site));
    let queue = queued(&data.site.runtime, file.try_clone()?, load, size)?;
    let pread = || blocking(plain.try_clone()?, load, size);
    let mut cell = if load.depth == 1 {
        let task = reads(
            Flavor::CurrentThread,
            byway::tokio::File::from(file.try_clone()?).into(),
            load,
            size,
        )?;
        let cell = cell.byway("tokio, cached", task).byway("Queue, cached", queue);
        let cell = cell.byway("File::read_at, cached", blocking(file.try_clone()?, load, size)?);
        cell.baseline("pread, page cache", pread()?).target(kernel)
    } else {
        let cell = cell.byway("Queue, cached", queue);
        cell.baseline("io_uring, page cache", uring(&plain, load, Submitter::Caller)?)
            .target(kernel)
    };
    if spdk.is_some()
        && let Some(peer) = Spdk::get(lab, size)?
    {
        cell = cell.baseline(peer.name(), peer.contender(load)).target(spdk);
    }
    Ok(cell.reference("mmap, one at a time", mapped(&plain, load)?))
}

fn many_threads(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let (data, file) = cached(lab, backing)?;
    let ours = read_on_threads(&data, &*file, 16)?.latencies;
    let kernel = read_on_threads(&data, &in_page_cache(&data.plain)?, 16)?.latencies;
    let time = kernel.0.len() as f64 / ours.0.len() as f64;
    let mut cell =
        Cell::default().figure("time for a read, over pread's", time, "times", Some(0.59));
    for percentile in [99.0, 99.9, 99.99] {
        let (name, theirs) = (format!("{percentile}th percentile"), kernel.micros(percentile));
        cell = cell.figure(&name, ours.micros(percentile), "µs", Some(theirs));
        cell = cell.figure(&format!("pread's {name}"), theirs, "µs", None);
    }
    Ok(cell)
}

fn hogs(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let ((data, file), load) = (cached(lab, backing)?, Load::read(4 * KIB, 1));
    let kernel = blocking(in_page_cache(&data.plain)?, load, data.size)?;
    Ok(Cell::on(&data.site)
        .byway("File::read_at, cached", beside_hogs(blocking(file.try_clone()?, load, data.size)?)?)
        .baseline("pread, page cache", beside_hogs(kernel)?)
        .target(1.7)
        .note("A CPU-bound process for each core runs beside the reads.")
        .at_least(Duration::from_millis(300)))
}

fn chain(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let db = Database::get(lab, backing)?;
    let file = warm(&db.data)?;
    Ok(Cell::on(&db.data.site)
        .byway("read_at, cached", walked(file.try_clone()?, db.keys, false)?)
        .byway("kv::get, cached", chained(file, db.keys))
        .baseline("pread, page cache", walked(in_page_cache(&db.data.plain)?, db.keys, false)?)
        .target(4.0))
}

/// How long steady random reads take to need no more system calls or commands.
fn default_open(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let shape = Shape::fresh(backing, lab.options.file_size.min(256 * MIB));
    let (data, mut cell) = (Dataset::get(lab, shape)?, Cell::default());
    data.site.require_own_daemon()?;
    let runtime = &data.site.runtime;
    let warm_up = |_, meter: &Meter| {
        drop(in_page_cache(&data.ours)?);
        let file = runtime.options().read(true).prefer_direct(false).open(&data.ours)?;
        let mut reads = blocking(file, Load::read(4 * KIB, 1), data.size)?;
        meter.time(1, || {
            let (start, batch) = (Instant::now(), 8192);
            while start.elapsed() < Duration::from_secs(10) {
                let before = runtime.status()?.cache.hits;
                reads.run(batch, &Meter::without_cpu())?;
                if runtime.status()?.cache.hits - before >= batch {
                    break;
                }
            }
            Ok(())
        })
    };
    let meter = Meter::without_cpu();
    let free = warm_up(1, &meter)?;
    let one_core = confined(data.site.daemon_pid, SelfTimed(warm_up)).run(1, &meter)?;
    for (name, sample) in [("until every read hits", free), ("the same on one core", one_core)] {
        cell = cell.figure(name, sample.elapsed.as_secs_f64(), "s", Some(2.0));
    }
    Ok(cell)
}

/// A file ten times the budget, against the same with no cache.
fn tenth(lab: &mut Lab, backing: Backing, load: Load) -> Result<Cell> {
    let size = lab.options.file_size;
    let data = lab.shared(&format!("a tenth cached in {backing:?}"), |lab| {
        let budget = format!("cache-size={}", size / 10);
        let site = Site::new(&lab.options, backing, 2 * size, &[&budget])?;
        Dataset::write(site.into(), Shape::fresh(backing, size))
    })?;
    let uncached = blocking(data.open()?, load, size)?;
    let (mut ours, start) = (blocking(data.open_cached()?, load, size)?, Instant::now());
    while start.elapsed() < 40 * lab.options.duration {
        ours.run(1000, &Meter::without_cpu())?;
    }
    let (runtime, before) = (data.site.runtime.clone(), data.site.runtime.status()?.cache);
    let hit_rate = move || runtime.status().ok()?.cache.hit_rate_since(&before);
    Ok(Cell::on(&data.site)
        .byway("File::read_at", ours)
        .baseline("File::read_at, uncached", uncached)
        .target(if load.is_skewed { 1.0 } else { 0.95 })
        .note_afterwards(move || {
            format!("{:.1}% of the reads hit.", 100.0 * hit_rate().unwrap_or(0.0))
        }))
}
