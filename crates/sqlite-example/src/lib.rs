//! Looks rows up by rowid in an ordinary SQLite file, with a chain and without SQLite.
//!
//! The function in `program/sqlite_row.c` walks a table's b-tree and the row's overflow pages. A
//! record of up to 65,480 bytes takes one command, and a longer one another for each 65,480 more.
//!
//! A [`Table`] gives the rows as they were when it was opened, or an error.
//!
//! ```no_run
//! use byway_sqlite_example::Table;
//!
//! let table = Table::open(&byway::Runtime::new()?, "shop.db", "orders")?;
//! if let Some(record) = table.get(42)? {
//!     println!("{:?}", record.values()?);
//! }
//! # std::io::Result::Ok(())
//! ```

mod lookup;
mod record;
mod table;

use std::io;

pub use record::{Record, Value};
pub use table::Table;

/// The buffer that each slot of a queue needs for [`Table::get_many`].
pub const BUFFER_BYTES: usize = byway::chain::MAX_RESULT_BYTES;

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

fn damaged() -> io::Error {
    invalid("the database is damaged; check it with SQLite's PRAGMA integrity_check")
}
