//! Finds a table in a database, and looks its rows up.

use std::fs::TryLockError;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use byway::{File, LockKind, Queue, Runtime};

use crate::lookup::{Lookup, Outcome, Tree};
use crate::{Record, Value, damaged, invalid};

/// The types of an index's interior and leaf pages, which a `WITHOUT ROWID` table has too.
const INDEX_PAGES: [u8; 2] = [2, 10];
/// The bytes of SQLite's PENDING and SHARED locks (`PENDING_BYTE` and `SHARED_FIRST` in its `os.h`).
const PENDING: Range<u64> = 0x4000_0000..0x4000_0001;
const SHARED: Range<u64> = 0x4000_0002..0x4000_0200;
/// Where the header has the file format's read version, and the one that means WAL mode.
const READ_VERSION_AT: u64 = 19;
const WAL: u8 = 2;

/// One table of an open database.
///
/// It holds SQLite's shared lock, as a read transaction does, so writers get `SQLITE_BUSY`. In WAL mode
/// that stops neither a commit nor a checkpoint, and once a checkpoint has changed the file, lookups fail.
pub struct Table {
    file: File,
    tree: Tree,
    /// In WAL mode, the file's mtime at the open.
    modified: Option<SystemTime>,
}

impl Table {
    /// Opens the database at `path`, and finds the table `name` in its schema.
    pub fn open(runtime: &Runtime, path: impl AsRef<Path>, name: &str) -> io::Result<Self> {
        let path = path.as_ref().canonicalize()?;
        let file = runtime.open(&path)?;
        lock(&file)?;
        let (modified, mut version) = (file.metadata()?.modified()?, [0]);
        check_journals(&path)?;
        file.read_at(&mut version, READ_VERSION_AT)?;
        let schema = schema_tree(&file)?;
        let tree = Tree { root: root_page(&file, &schema, name)?, ..schema };
        let mut page_type = [0];
        let root = u64::from(tree.root - 1) * u64::from(tree.page_bytes);
        file.read_at(&mut page_type, root)?;
        if INDEX_PAGES.contains(&page_type[0]) {
            return Err(invalid(format!("the table {name:?} is WITHOUT ROWID")));
        }
        Ok(Self { file, tree, modified: (version == [WAL]).then_some(modified) })
    }

    /// The database's file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The row with this rowid.
    pub fn get(&self, rowid: i64) -> io::Result<Option<Record<'static>>> {
        let outcome = Lookup::new(&self.tree, rowid).finish(&self.file);
        self.check_unchanged()?;
        Ok(outcome?.record())
    }

    /// Looks up as many rows at once as `queue` has slots, and passes each to `each` as it comes.
    ///
    /// The queue must be idle, with buffers of [`BUFFER_BYTES`](crate::BUFFER_BYTES). It is idle
    /// again afterwards, even after an error.
    pub fn get_many(
        &self,
        queue: &mut Queue,
        rowids: impl IntoIterator<Item = i64>,
        mut each: impl FnMut(i64, Option<Record<'_>>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut waiting = rowids.into_iter().map(|rowid| Lookup::new(&self.tree, rowid)).fuse();
        let mut slots: Vec<_> = waiting.by_ref().take(queue.depth()).collect();
        let mut run = || {
            for (slot, lookup) in slots.iter().enumerate() {
                queue.chain(slot, &self.file, lookup.request())?;
            }
            while let Some(done) = queue.wait() {
                let lookup = &mut slots[done.slot];
                self.check_unchanged()?;
                if let Some(outcome) = lookup.advance(done.result, queue.buffer(done.slot))? {
                    each(lookup.rowid(), outcome.record())?;
                    let Some(next) = waiting.next() else { continue };
                    *lookup = next;
                }
                queue.chain(done.slot, &self.file, lookup.request())?;
            }
            Ok(())
        };
        run().inspect_err(|_| while queue.wait().is_some() {})
    }

    /// For after a chain: Linux sets mtime before it changes any byte.
    fn check_unchanged(&self) -> io::Result<()> {
        match self.modified {
            Some(modified) if self.file.metadata()?.modified()? != modified => {
                Err(io::Error::other("a checkpoint has changed the database; open it again"))
            }
            _ => Ok(()),
        }
    }
}

/// Takes the shared lock as SQLite does, by way of the byte that a waiting writer holds.
fn lock(file: &File) -> io::Result<()> {
    for bytes in [PENDING, SHARED] {
        file.try_lock_range(bytes, LockKind::Shared).map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(io::ErrorKind::ResourceBusy, "the database is being written")
            }
            TryLockError::Error(error) => error,
        })?;
    }
    file.unlock_range(PENDING)
}

/// Refuses a database whose file alone is not its committed state.
fn check_journals(database: &Path) -> io::Result<()> {
    for suffix in ["-wal", "-journal"] {
        let mut path = database.as_os_str().to_owned();
        path.push(suffix);
        // A journal that SQLite has finished with is absent or empty, or starts with zeros.
        let mut magic = [0; 8];
        match std::fs::File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            journal => journal?.read_at(&mut magic, 0)?,
        };
        if magic != [0; 8] {
            return Err(invalid(format!(
                "{path:?} has changes to the database; close the programs that use it, or after a \
                 crash query it once with sqlite3"
            )));
        }
    }
    Ok(())
}

/// The b-tree of `sqlite_schema`, from the file's header.
fn schema_tree(file: &File) -> io::Result<Tree> {
    let mut header = [0; 100];
    if file.read_at(&mut header, 0)? < header.len() || !header.starts_with(b"SQLite format 3\0") {
        return Err(invalid("this is not an SQLite database, or it is encrypted or empty"));
    }
    if matches!(header[56..60], [0, 0, 0, 2 | 3]) {
        return Err(invalid("the database's text is UTF-16, and only UTF-8 is supported"));
    }
    let page_bytes = match u16::from_be_bytes([header[16], header[17]]) {
        1 => 65536,
        bytes => u32::from(bytes),
    };
    let usable_bytes = page_bytes.saturating_sub(header[20].into());
    if !page_bytes.is_power_of_two() || usable_bytes < 480 {
        return Err(damaged());
    }
    Ok(Tree { root: 1, page_bytes, usable_bytes, file_bytes: file.metadata()?.len() })
}

/// Reads the rows of `sqlite_schema` in order, up to the table's.
fn root_page(file: &File, schema: &Tree, table: &str) -> io::Result<u32> {
    let mut next = Some(i64::MIN);
    while let Some(rowid) = next {
        next = match Lookup::new(schema, rowid).finish(file)? {
            Outcome::Missing(next) => next,
            Outcome::Found(record) => match record.values()?[..] {
                [Value::Text(b"table"), Value::Text(name), _, Value::Integer(root), ..]
                    if name.eq_ignore_ascii_case(table.as_bytes()) =>
                {
                    return match root {
                        0 => Err(invalid(format!(
                            "the table {table:?} is virtual, and has no rows of its own"
                        ))),
                        _ => root.try_into().map_err(|_| damaged()),
                    };
                }
                _ => rowid.checked_add(1),
            },
        };
    }
    Err(io::Error::new(io::ErrorKind::NotFound, format!("the database has no table {table:?}")))
}
