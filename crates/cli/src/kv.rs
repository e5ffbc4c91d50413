//! `byway kv`: chained lookups in BPF-KV's databases.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use byway::chain::kv;

use crate::{printable, size};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Write a new database, whose keys count from 0 and whose values are the keys in decimal
    Create {
        /// The file, which must not exist
        db: PathBuf,
        /// The levels of its index, for 31^LEVELS keys: 3 take 2 MiB, and 5 take 2 GiB
        #[arg(long, default_value_t = 3)]
        levels: u32,
    },
    /// Print the value of each key
    Get {
        /// The database
        db: PathBuf,
        /// The keys
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<u64>,
    },
    /// Print each key in a range, a tab and its value
    Range(Range),
    /// Add up the first 8 bytes of each value in a range, as wrapping little-endian numbers
    Sum(Range),
}

#[derive(clap::Args)]
pub struct Range {
    /// The database
    db: PathBuf,
    /// The first key
    from: u64,
    /// The key after the last
    to: u64,
}

pub fn run(args: Args) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match args {
        Args::Create { db, levels } => {
            let (keys, bytes) = kv::dimensions(levels)?;
            create(&db, levels, bytes).with_context(|| format!("cannot create {db:?}"))?;
            writeln!(out, "{keys} keys in {}", size::show(bytes))?;
        }
        Args::Get { db, keys } => {
            let values = kv::multi_get(&open(&db)?, &keys).with_context(|| format!("{db:?}"))?;
            for (key, value) in keys.iter().zip(values) {
                let Some(value) = value else { bail!("key {key} is not in {db:?}") };
                writeln!(out, "{}", text(&value))?;
            }
        }
        Args::Range(Range { db, from, to }) => {
            for record in kv::range(&open(&db)?, from..to) {
                let (key, value) = record.with_context(|| format!("{db:?}"))?;
                writeln!(out, "{key}\t{}", text(&value))?;
            }
        }
        Args::Sum(Range { db, from, to }) => {
            let sum = kv::sum(&open(&db)?, from..to).with_context(|| format!("{db:?}"))?;
            writeln!(out, "{sum}")?;
        }
    }
    Ok(out.flush()?)
}

fn open(db: &Path) -> Result<byway::File> {
    byway::Runtime::new()?.open(db).with_context(|| format!("cannot open {db:?}"))
}

fn text(value: &kv::Value) -> std::borrow::Cow<'_, str> {
    let text = String::from_utf8_lossy(kv::trim(value));
    if text.bytes().all(|byte| byte.is_ascii_graphic()) { text } else { printable(&text).into() }
}

/// Leaves nothing behind if it fails.
fn create(db: &Path, levels: u32, bytes: u64) -> io::Result<()> {
    let file = std::fs::File::create_new(db)?;
    let write = || {
        let room = rustix::fs::fstatvfs(&file)?;
        if room.f_blocks > 0 && room.f_bfree.saturating_mul(room.f_frsize) < bytes {
            let message = format!("it needs {}, which is more than is free", size::show(bytes));
            return Err(io::Error::new(io::ErrorKind::StorageFull, message));
        }
        kv::create(BufWriter::with_capacity(2 << 20, &file), levels)?;
        file.sync_all()
    };
    write().inspect_err(|_| drop(std::fs::remove_file(db)))
}
