//! A storage backend for [redb](https://docs.rs/redb), with the feature `redb`.
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("data.redb");
//! let database = redb::Builder::new().create_with_backend(byway::redb::Backend::open(&path)?)?;
//! database.begin_write()?.commit()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Its files and its locks are those of redb's own backend, so the two can take turns on a database
//! or share one.

mod holes;
mod writer;

use std::fs::TryLockError;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use ::redb::{BackendError, StorageBackend};
use byway_client::Urgency;
use parking_lot::Mutex;

use self::writer::Writer;
use crate::{File, LockKind, OpenOptions, Route, Runtime};

/// Where redb's lock bytes begin (its `docs/design.md`, "Lock bytes"). Only a process that has the
/// database to itself locks all that is before them.
const LOCK_BASE: u64 = 1 << 62;

/// A database's file.
///
/// For a database that one process has to itself, which is redb's default, it keeps a commit's
/// writes in flight together. In RAM it also takes the direct route at once, and writes zeros ahead of
/// the data so that commits change no extents. On a disk the cost model chooses the route.
#[derive(Debug)]
pub struct Backend {
    file: File,
    writer: Mutex<Writer>,
    /// Whether a read must ask the writer first.
    has_pending: AtomicBool,
}

impl Backend {
    /// Opens or creates a file for reading and writing, on a [`Runtime::new`] of its own.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_with(Runtime::new()?.options().read(true).write(true).create(true), path)
    }

    /// Opens a file with `options`. In RAM it adds [`prefer_direct`](OpenOptions::prefer_direct).
    pub fn open_with(options: &OpenOptions, path: impl AsRef<Path>) -> io::Result<Self> {
        let (mut options, path) = (options.clone(), std::path::absolute(path)?);
        let runtime = options.runtime.clone();
        let status = path.ancestors().take(2).find_map(|path| path.metadata().ok());
        let session = runtime.client.session(Urgency::Optional).ok();
        let volume = session.zip(status).and_then(|(session, status)| session.volume(status.dev()));
        let is_in_memory = volume.is_some_and(|volume| volume.is_in_memory);
        if is_in_memory {
            options.prefer_direct(true);
        }
        let file = options.open(path)?;
        let writer = Writer::new(runtime, file.share(), is_in_memory).into();
        Ok(Self { file, writer, has_pending: false.into() })
    }

    /// The file's route; see [`File::route`].
    pub fn route(&self) -> Route {
        self.file.route()
    }

    fn with_writer<T>(&self, action: impl FnOnce(&mut Writer) -> io::Result<T>) -> Result<T> {
        let mut writer = self.writer.lock();
        let result = action(&mut writer);
        self.has_pending.store(writer.has_pending(), Release);
        Ok(result?)
    }

    fn try_lock(&self, range: (Bound<u64>, Bound<u64>), kind: LockKind) -> Result<bool> {
        let is_exclusive = kind == LockKind::Exclusive;
        // redb before version 5 locks with `flock`, which its own backend looks for in this way.
        if is_exclusive
            && range.0 == Bound::Included(LOCK_BASE + 1)
            && range.contains(&(LOCK_BASE + 2))
        {
            if !is_taken(self.file.try_lock())? {
                return Ok(false);
            }
            self.file.unlock()?;
        }
        let is_taken = is_taken(self.file.try_lock_range(range, kind))?;
        if is_taken && is_exclusive && covers_data(range) {
            // Without this, writes are only slower.
            let _ = self.with_writer(Writer::become_exclusive);
        }
        Ok(is_taken)
    }
}

type Result<T> = std::result::Result<T, BackendError>;

fn covers_data(range: (Bound<u64>, Bound<u64>)) -> bool {
    range.contains(&0) && range.contains(&(LOCK_BASE - 1))
}

fn is_taken(result: std::result::Result<(), TryLockError>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64> {
        // Not `metadata`, which has the daemon set mtime.
        Ok(self.file.binding().descriptor().metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if self.has_pending.load(Acquire) {
            self.with_writer(|writer| writer.settle(offset, out.len()))?;
        }
        Ok(self.file.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<()> {
        self.with_writer(|writer| writer.set_len(len))
    }

    fn sync_data(&self) -> Result<()> {
        self.with_writer(Writer::drain)?;
        Ok(self.file.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.with_writer(|writer| writer.write(offset, data))
    }

    fn close(&self) -> Result<()> {
        self.unlock_range(Bound::Unbounded, Bound::Unbounded)
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool> {
        self.try_lock((start, end), LockKind::Exclusive)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool> {
        self.try_lock((start, end), LockKind::Shared)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<()> {
        Ok(self.file.lock_range((start, end), LockKind::Exclusive)?)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<()> {
        Ok(self.file.lock_range((start, end), LockKind::Shared)?)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<()> {
        let drained = match covers_data((start, end)) {
            true => self.with_writer(Writer::become_shared),
            false => Ok(()),
        };
        self.file.unlock_range((start, end))?;
        drained
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool> {
        Ok(self.file.conflicting_lock((start, end), LockKind::Exclusive)?.is_some())
    }
}
