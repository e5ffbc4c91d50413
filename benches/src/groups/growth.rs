//! A log and appends on the direct route. `everyday` has the same with default options.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;

use crate::{Backing, Cell, Contender, KIB, Lab, MIB, SelfTimed, Suite, data};

const RECORD: usize = 4 * KIB as usize;
const LOG_SIZE: u64 = 64 * MIB;
/// The most that one turn appends, so that the volume never fills.
const MOST_APPENDED: u64 = 256 * MIB;

pub(super) fn cells(suite: &mut Suite) {
    suite.add("log/4KiB/disk", log);
    suite.add("append/large-file", append_to_large);
}

/// Writes and syncs one record after another, round and round a log.
fn logger<F: FileExt>(file: F, sync: fn(&F) -> io::Result<()>) -> Result<impl Contender> {
    let record = data::buffer(RECORD)?;
    let mut offsets = (0..LOG_SIZE).step_by(RECORD).cycle();
    Ok(move |ops| {
        for offset in offsets.by_ref().take(ops as usize) {
            file.write_all_at(&record, offset)?;
            sync(&file)?;
        }
        Ok(())
    })
}

fn log(lab: &mut Lab) -> Result<Cell> {
    let site = lab.site(Backing::Disk, LOG_SIZE)?;
    let path = site.dir.join("log");
    let ours = site.runtime.create(&path)?;
    ours.preallocate_written(LOG_SIZE)?;
    ours.sync_all()?;
    drop(ours);
    let ours = logger(data::open_direct(&site.runtime, &path)?, byway::File::sync_data)?;
    let mut cell = Cell::on(&site).byway("write_at, sync_data", ours);
    for (name, direct) in [("page cache", false), ("O_DIRECT", true)] {
        let path = site.plain_dir.join(name);
        data::write_file(&path, LOG_SIZE, 1)?;
        let plain = data::open_plain(&path, direct)?;
        // Large cached folios would make each sync write far more than a record.
        rustix::fs::fadvise(&plain, 0, None, rustix::fs::Advice::DontNeed)?;
        let plain = logger(plain, File::sync_data)?;
        cell = cell.baseline(format!("pwrite, fdatasync, {name}"), plain).target(1.0);
    }
    Ok(cell)
}

/// Appends records to `file`, and afterwards, untimed, cuts it back to `size`.
fn appender(mut file: byway::File, size: u64) -> Result<impl Contender> {
    let record = data::buffer(RECORD)?;
    Ok(SelfTimed(move |ops, meter| {
        let ops = ops.min(MOST_APPENDED / RECORD as u64);
        let sample = meter.time(ops, || Ok((0..ops).try_for_each(|_| file.write_all(&record))?))?;
        file.set_len(size)?;
        Ok(sample)
    }))
}

fn append_to_large(lab: &mut Lab) -> Result<Cell> {
    const EXTENTS: u64 = 50_000;
    let size = lab.options.file_size;
    let site = lab.site(Backing::Ram, size + EXTENTS * 4 * KIB + MOST_APPENDED)?;
    let contender = |name, size, extents| {
        let path = site.dir.join(name);
        data::write_file(&path, size, extents)?;
        let file = data::cached_options(&site.runtime).append(true).open(path)?;
        appender(file, size)
    };
    Ok(Cell::on(&site)
        .byway("appends to a large fragmented file", contender("large", size, EXTENTS)?)
        .reference("the same, to a file of 1 MiB", contender("small", MIB, 1)?)
        .target(0.8))
}
