//! RocksDB and WiredTiger, with caches far smaller than their data.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::{Pair, baseline_name, byway_run, output, program, require, serve_requests};
use crate::wiredtiger::{self, Database, Settings};
use crate::{Backing, Cell, Contender, GIB, Lab, MIB, Meter, Site};

const WIREDTIGER: Settings = Settings { records: 2_000_000, cache_mib: 16, is_direct: false };
const ROCKSDB_KEYS: &str = "--num=2000000";

/// Adds how much page cache each side's database has, as its warm-up left it.
fn with_page_cache(mut cell: Cell, site: &Site, folder: &str) -> Result<Cell> {
    for (name, dir) in [("page cache under Byway", &site.dir), ("natively", &site.plain_dir)] {
        let cached = |entry: std::io::Result<fs::DirEntry>| -> Result<u64> {
            Ok(byway_os::page_cache::cached_bytes(fs::File::open(entry?.path())?.as_fd())?)
        };
        let bytes = fs::read_dir(dir.join(folder))?.map(cached).sum::<Result<u64>>()?;
        cell = cell.figure(name, bytes as f64 / MIB as f64, "MiB", None);
    }
    Ok(cell)
}

pub fn rocksdb(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    require("db_bench")?;
    let site = lab.site(backing, GIB)?;
    let contender = |mut command: Command, dir: &Path| -> Result<_> {
        let common = ["db_bench", "--db=rocksdb", ROCKSDB_KEYS, "--compression_type=none"];
        let fill = ["--benchmarks=fillseq,flush,waitforcompaction", "--disable_wal"];
        output(Command::new("env").args(common).args(fill).current_dir(dir))?;
        command.args(common).args(["--use_existing_db", "--readonly", "--cache_size=8000000"]);
        // The first pass is the warm-up.
        command.args(["--benchmarks=readrandom,readrandom", "--duration=1"]).current_dir(dir);
        command.arg(format!("--use_direct_reads={}", backing == Backing::Disk));
        let mut reads = program(command, |text| {
            let line = text.lines().rfind(|line| line.starts_with("readrandom"))?;
            let words: Vec<_> = line.split_whitespace().collect();
            let before = |unit| words.windows(2).find(|pair| pair[1] == unit)?[0].parse().ok();
            before("operations;").zip(before("seconds"))
        });
        reads.run(1, &Meter::without_cpu()).map(|_| reads)
    };
    let cell = Cell::on(&site).byway("byway run", contender(byway_run(&site, &[])?, &site.dir)?);
    let cell =
        cell.baseline(baseline_name(&site), contender(Command::new("env"), &site.plain_dir)?);
    with_page_cache(cell.target(if backing == Backing::Ram { 1.05 } else { 0.9 }), &site, "rocksdb")
}

/// The role of a program that uses WiredTiger.
pub fn wiredtiger(args: &[OsString]) -> Result<()> {
    let [dir, how] = args else { bail!("expected a folder and a mode") };
    fs::create_dir(dir)?;
    Database::open(dir.as_ref(), WIREDTIGER)?.load()?;
    let settings = Settings { is_direct: how == "direct", ..WIREDTIGER };
    let (mut database, start) = (Database::open(dir.as_ref(), settings)?, Instant::now());
    while start.elapsed() < Duration::from_secs(1) {
        database.run('C', 1000)?;
    }
    serve_requests(|workload, ops| database.run(workload, ops).map(drop))
}

pub fn ycsb(lab: &mut Lab, backing: Backing, workload: char) -> Result<Cell> {
    wiredtiger::find()?;
    let pair = lab.shared(&format!("WiredTiger on {backing:?}"), |lab| {
        let site = lab.site(backing, GIB)?;
        let dirs = [&site.dir, &site.plain_dir].map(|dir| dir.join("wiredtiger"));
        let how = if backing == Backing::Ram { "cached" } else { "direct" };
        Pair::new(&site, "wiredtiger", [&dirs[0], &dirs[1]], how)
    })?;
    let target = if backing == Backing::Ram && workload == 'C' { 1.05 } else { 0.9 };
    // Long enough to even out WiredTiger's own evictions.
    let cell = pair.cell(workload).target(target).at_least(Duration::from_millis(500));
    if workload == 'C' { with_page_cache(cell, &pair.1, "wiredtiger") } else { Ok(cell) }
}
