//! Random reads and overwrites of one large file, by the device, with no read cache.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use rustix::fs::Advice;

use crate::data::{self, Dataset, Shape};
use crate::load::{Load, blocking, queued};
use crate::peers::{Floor, Spdk, Submitter, mapped, uring};
use crate::{Backing, Cell, KIB, Lab, Suite};

/// How many times as fast as SPDK, and as the kernel, Byway should be.
#[derive(Clone, Copy, Default)]
struct Targets {
    spdk: Option<f64>,
    kernel: Option<f64>,
}

pub(super) fn cells(suite: &mut Suite) {
    let reads = [
        (512, 1, 2.0, 1.5),
        (4 * KIB, 1, 1.7, 1.3),
        (512, 32, 6.0, 10.0),
        (4 * KIB, 32, 2.0, 3.0),
        (128 * KIB, 8, 0.95, 1.0),
    ];
    for (len, depth, spdk, kernel) in reads {
        let targets = Targets { spdk: Some(spdk), kernel: Some(kernel) };
        let load = Load::read(len, depth);
        suite.add(format!("read/{}", load.name()), move |lab| in_ram(lab, load, targets));
    }
    for (len, depth) in [(100, 1), (4 * KIB, 1), (1000, 32)] {
        let load = Load { align: 1, ..Load::read(len, depth) };
        let name = format!("unaligned/{}", load.name());
        suite.add(name, move |lab| in_ram(lab, load, Targets::default()));
    }
    for (len, depth, spdk) in [(512, 1, 1.7), (4 * KIB, 1, 1.7), (512, 32, 2.0), (4 * KIB, 32, 2.0)]
    {
        let (load, targets) = (Load::write(len, depth), Targets { spdk: Some(spdk), kernel: None });
        suite.add(format!("overwrite/{}", load.name()), move |lab| in_ram(lab, load, targets));
    }
    for (group, load, target) in [
        ("disk-read", Load::read(4 * KIB, 1), Some(1.0)),
        ("disk-read", Load::read(4 * KIB, 32), Some(0.9)),
        ("disk-overwrite", Load::write(4 * KIB, 1), None),
        ("disk-overwrite", Load::write(4 * KIB, 32), None),
    ] {
        suite.add(format!("{group}/{}", load.name()), move |lab| on_disk(lab, load, target));
    }
}

fn dataset(lab: &mut Lab, backing: Backing, load: Load) -> Result<std::rc::Rc<Dataset>> {
    let shape = Shape::fresh(backing, lab.options.file_size);
    Dataset::get(lab, Shape { for_writing: load.is_write, ..shape })
}

fn in_ram(lab: &mut Lab, load: Load, targets: Targets) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram, load)?;
    let floor = Floor::get(lab, data.size, load.is_write)?;
    let mut cell = against_kernel(&data, load, targets.kernel)?;
    if !load.is_write {
        cell = cell.reference("mmap, one core", mapped(&data.open_plain()?, load)?);
    }
    if load.depth == 1 {
        cell = cell
            .byway("Queue, uncached", queued(&data.site.runtime, data.open()?, load, data.size)?);
    }
    if targets.spdk.is_some()
        && let Some(spdk) = Spdk::get(lab, data.size)?
    {
        cell = cell.baseline(spdk.name(), spdk.contender(load)).target(targets.spdk);
        if load.looks {
            let unseen = Load { looks: false, ..load };
            let ours = queued(&data.site.runtime, data.open()?, unseen, data.size)?;
            cell = cell.reference("Queue ignoring the bytes, like SPDK", ours);
        }
    }
    if std::thread::available_parallelism()?.get() > 1 {
        cell = cell.reference("floor: a ring and a copy", floor.contender(load)?);
    }
    if !load.is_write && load.depth == 1 && load.align == 4 * KIB {
        let through_loop = blocking(data::open_plain(&data.plain, true)?, load, data.size)?;
        cell = cell.reference("O_DIRECT through the loop device", through_loop);
    }
    Ok(cell)
}

fn on_disk(lab: &mut Lab, load: Load, target: Option<f64>) -> Result<Cell> {
    against_kernel(&*dataset(lab, Backing::Disk, load)?, load, target)
}

/// `File` against `pread` or `pwrite` at depth 1, and `Queue` against io_uring beyond it.
pub fn against_kernel(data: &Dataset, load: Load, target: Option<f64>) -> Result<Cell> {
    let (cell, size) = (Cell::on(&data.site), data.size);
    let how = if data.site.backing == Backing::Ram { "page cache" } else { "O_DIRECT" };
    let plain = data.open_plain()?;
    let writes_to_cache = load.is_write && data.site.backing == Backing::Ram;
    if writes_to_cache {
        dirty(&plain, size, load.len)?;
    }
    if load.depth == 1 {
        let (ours, theirs) = if load.is_write { ("write", "pwrite") } else { ("read", "pread") };
        let kernel = blocking(plain, load, size)?;
        let cell =
            cell.byway(format!("File::{ours}_at, uncached"), blocking(data.open()?, load, size)?);
        return Ok(cell.baseline(format!("{theirs}, {how}"), kernel).target(target));
    }
    let cell = cell.byway("Queue, uncached", queued(&data.site.runtime, data.open()?, load, size)?);
    let kernel = uring(&plain, load, Submitter::Caller)?;
    let mut cell = cell.baseline(format!("io_uring, {how}"), kernel).target(target);
    if writes_to_cache {
        // On ext4, io_uring hands each buffered write to a worker thread, so a plain loop wins.
        cell = cell.baseline("pwrite, page cache", blocking(plain, load, size)?);
    } else {
        let polled = uring(&plain, load, Submitter::KernelThread)?;
        cell = cell.baseline(format!("io_uring SQPOLL, {how}"), polled);
    }
    Ok(cell)
}

/// Rewrites a cached file in pieces of `len`, which is how the kernel overwrites fastest: every
/// page is dirty already, and no folio is larger than a write.
fn dirty(file: &File, size: u64, len: usize) -> Result<()> {
    file.sync_data()?;
    rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
    let piece = data::buffer(len.next_multiple_of(4096))?;
    Ok((0..size).step_by(piece.len()).try_for_each(|offset| file.write_all_at(&piece, offset))?)
}
