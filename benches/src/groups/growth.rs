//! Logs, appends and new files: the work that involves the file system.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;

use crate::{Backing, Cell, Contender, KIB, Lab, MIB, SelfTimed, Suite, data, interrupt};

const RECORD: usize = 4 * KIB as usize;
const LOG_SIZE: u64 = 64 * MIB;
/// The most that one turn appends, so that the volume never fills.
const MOST_APPENDED: u64 = 256 * MIB;

/// A file that has a second client stays with the daemon, whose threads then make the appends.
const SHARED: &str = "beside a reader";

pub(super) fn cells(suite: &mut Suite) {
    suite.add("log/4KiB/disk", log);
    for (name, backing) in [("ram", Backing::Ram), ("disk", Backing::Disk)] {
        suite.add(format!("append/4KiB/{name}"), move |lab| append(lab, backing));
        suite.add(format!("new-file/{name}"), move |lab| new_file(lab, backing));
    }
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
    let ours = logger(site.open(&path)?, byway::File::sync_data)?;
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
fn appender<F: Write>(
    mut file: F,
    set_len: fn(&F, u64) -> io::Result<()>,
    size: u64,
) -> Result<impl Contender> {
    let record = data::buffer(RECORD)?;
    Ok(SelfTimed(move |ops, meter| {
        let ops = ops.min(MOST_APPENDED / RECORD as u64);
        let sample = meter.time(ops, || Ok((0..ops).try_for_each(|_| file.write_all(&record))?))?;
        set_len(&file, size)?;
        Ok(sample)
    }))
}

fn append(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let site = lab.site(backing, MOST_APPENDED)?;
    let mut cell = Cell::on(&site);
    for (name, read, target) in
        [("append only", false, Some(0.9)), ("read and append", true, None), (SHARED, true, None)]
    {
        let ours = site
            .runtime
            .options()
            .read(read)
            .append(true)
            .create(true)
            .open(site.dir.join(name))?;
        if name == SHARED {
            cell = cell.keep(site.runtime.open(site.dir.join(name))?);
        }
        let plain = site.plain_dir.join(format!("plain {name}"));
        let plain = File::options().read(read).append(true).create(true).open(plain)?;
        cell = cell
            .byway(format!("File, {name}"), appender(ours, byway::File::set_len, 0)?)
            .baseline("std::fs", appender(plain, File::set_len, 0)?)
            .target(target);
    }
    Ok(cell)
}

fn append_to_large(lab: &mut Lab) -> Result<Cell> {
    const EXTENTS: u64 = 50_000;
    let size = lab.options.file_size;
    let site = lab.site(Backing::Ram, size + EXTENTS * 4 * KIB + MOST_APPENDED)?;
    let contender = |name, size, extents| {
        let path = site.dir.join(name);
        data::write_file(&path, size, extents)?;
        let file =
            site.runtime.options().read(true).append(true).require_direct(true).open(path)?;
        appender(file, byway::File::set_len, size)
    };
    Ok(Cell::on(&site)
        .byway("appends to a large fragmented file", contender("large", size, EXTENTS)?)
        .reference("the same, to a file of 1 MiB", contender("small", MIB, 1)?)
        .target(0.8))
}

/// Writes a new file a mebibyte at a time and syncs it. An operation is one of those writes.
fn writer<F: Write>(
    path: PathBuf,
    size: u64,
    create: impl Fn(&PathBuf) -> io::Result<F>,
    sync: fn(&F) -> io::Result<()>,
) -> Result<impl Contender> {
    let piece = data::buffer(MIB as usize)?;
    Ok(SelfTimed(move |_, meter| {
        let sample = meter.time(size / MIB, || {
            let mut file = create(&path)?;
            for _ in 0..size / MIB {
                interrupt::check()?;
                file.write_all(&piece)?;
            }
            Ok(sync(&file)?)
        })?;
        fs::remove_file(&path)?;
        // Freed blocks can be used again once the journal has committed.
        rustix::fs::syncfs(File::open(path.with_file_name("."))?)?;
        Ok(sample)
    }))
}

fn new_file(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let size = lab.options.file_size;
    let site = lab.site(backing, size + size / 4)?;
    site.require_plain_room(size)?;
    let runtime = site.runtime.clone();
    let create = move |path: &PathBuf| runtime.create(path);
    let ours = writer(site.dir.join("new"), size, create, byway::File::sync_all)?;
    let plain = writer(site.plain_dir.join("plain"), size, |p| File::create(p), File::sync_all)?;
    let cell = Cell::on(&site).byway("File, 1 MiB writes and a sync", ours);
    Ok(cell.baseline("std::fs", plain).target(0.9))
}
