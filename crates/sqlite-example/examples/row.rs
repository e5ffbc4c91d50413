//! Prints rows of an SQLite table, one a line.
//!
//! ```sh
//! cargo run -p byway-sqlite-example --example row shop.db orders 1 2 3
//! ```

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use byway_sqlite_example::{Table, Value};
use clap::Parser;

/// Print rows of an SQLite table
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    database: PathBuf,
    table: String,
    #[arg(required = true)]
    rowids: Vec<i64>,
}

fn main() -> Result<()> {
    let Args { database, table, rowids } = Args::parse();
    let table = Table::open(&byway::Runtime::new()?, &database, &table);
    let table = table.with_context(|| format!("cannot open {database:?}"))?;
    for rowid in rowids {
        let record = table.get(rowid)?.with_context(|| format!("there is no row {rowid}"))?;
        let values: Vec<_> = record.values()?.into_iter().map(show).collect();
        writeln!(io::stdout(), "{rowid}: {}", values.join(", "))?;
    }
    Ok(())
}

fn show(value: Value<'_>) -> String {
    match value {
        Value::Null => "NULL".into(),
        Value::Integer(number) => number.to_string(),
        Value::Real(number) => format!("{number:?}"),
        Value::Text(text) => format!("{:?}", String::from_utf8_lossy(text)),
        Value::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
    }
}
