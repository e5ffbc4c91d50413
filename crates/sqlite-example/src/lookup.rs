//! The caller's half of `sqlite_row.c`: one lookup, which can take several chains.

use std::cell::RefCell;
use std::io;
use std::sync::LazyLock;

use byway::chain::{ChainError, Function, Request, RunChain};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{BUFFER_BYTES, Record, damaged};

static FUNCTION: LazyLock<Function> = LazyLock::new(|| {
    Function::link(include_bytes!("../program/sqlite_row.o")).expect("the object is valid")
});

/// Values of `enum state`.
const FOUND: u32 = 3;
const MISSING: u32 = 4;
const PAST_END: u32 = 5;

/// `struct cursor`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Cursor {
    rowid: i64,
    next_rowid: i64,
    offset: u64,
    len: u32,
    state: u32,
    page_bytes: u32,
    usable_bytes: u32,
    remaining: u32,
    in_page: u32,
    overflow_page: u32,
    returned: u32,
}

/// What a lookup needs to know of a table's b-tree.
#[derive(Clone, Copy)]
pub struct Tree {
    /// The number of its root page, counted from 1.
    pub root: u32,
    pub page_bytes: u32,
    /// A page's bytes less those that the file reserves at its end.
    pub usable_bytes: u32,
    /// No record is longer, unless its overflow pages form a cycle.
    pub file_bytes: u64,
}

/// How a lookup ended.
pub enum Outcome<'a> {
    Found(Record<'a>),
    /// With the lowest higher rowid that may exist.
    Missing(Option<i64>),
}

impl<'a> Outcome<'a> {
    pub fn record(self) -> Option<Record<'a>> {
        if let Self::Found(record) = self { Some(record) } else { None }
    }
}

pub struct Lookup {
    cursor: Cursor,
    file_bytes: u64,
    /// What earlier chains returned of the record.
    start: Vec<u8>,
}

impl Lookup {
    pub fn new(tree: &Tree, rowid: i64) -> Self {
        let Tree { root, page_bytes, usable_bytes, file_bytes } = *tree;
        let (offset, len) = (u64::from(root - 1) * u64::from(page_bytes), page_bytes);
        let cursor = Cursor { rowid, offset, len, page_bytes, usable_bytes, ..Cursor::default() };
        Self { cursor, file_bytes, start: Vec::new() }
    }

    pub fn rowid(&self) -> i64 {
        self.cursor.rowid
    }

    /// The next chain to run.
    pub fn request(&self) -> Request<'_> {
        FUNCTION.request(self.cursor.offset, self.cursor.len as usize, self.cursor.as_bytes())
    }

    /// Takes a chain's outcome, whose result is in `buffer`. `None` asks for another chain.
    pub fn advance<'a>(
        &mut self,
        len: io::Result<usize>,
        buffer: &'a [u8],
    ) -> io::Result<Option<Outcome<'a>>> {
        let len =
            len.map_err(|error| error.downcast::<ChainError>().err().unwrap_or_else(damaged))?;
        let (bytes, cursor) = Cursor::read_from_suffix(&buffer[..len]).map_err(|_| damaged())?;
        self.cursor = cursor;
        Ok(Some(match self.cursor.state {
            MISSING => Outcome::Missing(Some(self.cursor.next_rowid)),
            PAST_END => Outcome::Missing(None),
            FOUND if self.start.is_empty() => Outcome::Found(Record(bytes.into())),
            FOUND => {
                self.start.extend(bytes);
                Outcome::Found(Record(std::mem::take(&mut self.start).into()))
            }
            _ if u64::from(self.cursor.remaining) > self.file_bytes => return Err(damaged()),
            _ => {
                self.start.extend(bytes);
                return Ok(None);
            }
        }))
    }

    /// Runs chains until the lookup ends.
    pub fn finish(mut self, file: &impl RunChain) -> io::Result<Outcome<'static>> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = vec![0; BUFFER_BYTES].into());
        BUFFER.with_borrow_mut(|buffer| {
            loop {
                let len = file.run_chain(self.request(), buffer);
                match self.advance(len, buffer)? {
                    Some(Outcome::Found(record)) => return Ok(Outcome::Found(record.into_owned())),
                    Some(Outcome::Missing(next)) => return Ok(Outcome::Missing(next)),
                    None => {}
                }
            }
        })
    }
}
