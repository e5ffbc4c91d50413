//! Random lookups by rowid: the chain, against SQLite's own prepared statement.
//!
//! ```sh
//! cargo bench -p byway-sqlite-example -- FOLDER
//! ```
//!
//! The folder must be on a volume that the daemon serves. SQLite reads a copy of the database, since
//! a file that it has open is not direct.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use byway_sqlite_example::{BUFFER_BYTES, Record, Table, Value};
use clap::Parser;
use rusqlite::Connection;

const DEPTH: usize = 32;
const ROUNDS: usize = 5;

#[derive(Parser)]
struct Args {
    /// Where the two copies of the database go. Without it nothing is measured
    folder: Option<PathBuf>,
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(i64).range(1..))]
    rows: i64,
    /// The length of each row's text
    #[arg(long, default_value_t = 100)]
    text_bytes: u32,
    #[arg(long, default_value_t = 4096)]
    page_bytes: u32,
    /// In each round
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(1..))]
    lookups: u32,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Looks rows up, and returns the sum of their numbers and of the lengths of their texts.
type Contender<'a> = Box<dyn FnMut(&[i64]) -> Result<i64> + 'a>;

fn create(path: &Path, args: &Args) -> Result<()> {
    let Args { rows, text_bytes, page_bytes, .. } = args;
    Ok(Connection::open(path)?.execute_batch(&format!(
        "PRAGMA page_size = {page_bytes}; PRAGMA journal_mode = OFF;
         CREATE TABLE t(number INTEGER, text TEXT);
         WITH RECURSIVE n(i) AS (VALUES(1) UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
         INSERT INTO t SELECT 3 * i, printf('%.*c', {text_bytes}, 'x') FROM n;"
    ))?)
}

/// SQLite, after the statements in `setup`. `batch` lookups share a read transaction.
fn sqlite(path: &Path, setup: &str, batch: usize) -> Result<Contender<'static>> {
    let connection = Connection::open(path)?;
    connection.execute_batch(setup)?;
    Ok(Box::new(move |rowids| {
        let mut select = connection.prepare("SELECT number, text FROM t WHERE rowid = ?")?;
        let (mut begin, mut commit) = (connection.prepare("BEGIN")?, connection.prepare("COMMIT")?);
        let mut sum = 0;
        for rowids in rowids.chunks(batch) {
            if batch > 1 {
                begin.execute([])?;
            }
            for rowid in rowids {
                sum += select.query_row([rowid], |row| {
                    Ok(row.get::<_, i64>(0)? + row.get_ref(1)?.as_bytes()?.len() as i64)
                })?;
            }
            if batch > 1 {
                commit.execute([])?;
            }
        }
        Ok(sum)
    }))
}

fn summand(record: Option<Record<'_>>) -> io::Result<i64> {
    match record.ok_or(io::ErrorKind::NotFound)?.values()?[..] {
        [Value::Integer(number), Value::Text(text)] => Ok(number + text.len() as i64),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(folder) = &args.folder else {
        println!("skipped: name a folder on a volume that the daemon serves");
        return Ok(());
    };
    let dir = tempfile::tempdir_in(folder).with_context(|| format!("cannot use {folder:?}"))?;
    let (ours, theirs) = (dir.path().join("byway.db"), dir.path().join("sqlite.db"));
    create(&ours, &args)?;
    create(&theirs, &args)?;
    let runtime = byway::Runtime::new()?;
    let (table, mut queue) =
        (&Table::open(&runtime, &ours, "t")?, runtime.queue(DEPTH, BUFFER_BYTES)?);

    let one_at_a_time = |rowids: &[i64]| {
        Ok(rowids.iter().map(|&id| summand(table.get(id)?)).sum::<io::Result<_>>()?)
    };
    let queued = move |rowids: &[i64]| {
        let mut sum = 0;
        table.get_many(&mut queue, rowids.iter().copied(), |_, row| {
            summand(row).map(|n| sum += n)
        })?;
        Ok(sum)
    };
    let mmap = "PRAGMA mmap_size = 1099511627776";
    let mut contenders: [(&str, Contender); _] = [
        ("the chain, one at a time", Box::new(one_at_a_time)),
        ("the chain, 32 at a time", Box::new(queued)),
        ("SQLite, one at a time", sqlite(&theirs, "", 1)?),
        ("SQLite, 32 in a transaction", sqlite(&theirs, "", DEPTH)?),
        // A `Table` locks the file once, so these two are the like-for-like baselines.
        ("SQLite, all in one transaction", sqlite(&theirs, "", usize::MAX)?),
        ("SQLite, the same with mmap", sqlite(&theirs, mmap, usize::MAX)?),
    ];

    // Contenders take turns, so that a change in the machine's load affects all. Round 0 warms up.
    let mut times = contenders.each_ref().map(|_| Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..=ROUNDS {
        let rowids: Vec<_> = (0..args.lookups).map(|_| random.i64(1..=args.rows)).collect();
        let expected =
            rowids.iter().map(|rowid| 3 * rowid + i64::from(args.text_bytes)).sum::<i64>();
        for ((name, contender), times) in contenders.iter_mut().zip(&mut times) {
            let start = Instant::now();
            ensure!(contender(&rowids)? == expected, "{name} gave wrong rows");
            times.extend((round > 0).then(|| start.elapsed() / args.lookups));
        }
    }
    println!("SQLite {}; the chain's route is {}", rusqlite::version(), table.file().route());
    for ((name, _), times) in contenders.iter().zip(&mut times) {
        times.sort();
        let (least, median, most) = (times[0], times[ROUNDS / 2], times[ROUNDS - 1]);
        println!("{name:32} {median:>9.2?} a row, from {least:.2?} to {most:.2?}");
    }
    Ok(())
}
