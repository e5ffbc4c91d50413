//! Counters for each file, shared by all of a command's processes. They are right however those end.
//!
//! Each reason for a file's being local has counters of its own, so a reason is blamed only for the
//! calls that were made while it held.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{SharedMemory, View};

// An open-addressed hash table. A record is a file's or a reason's, and holds a hash, the record of
// the reason's file or zero, counts for each route, and the path or the reason, ended by a zero byte.
const RECORDS: usize = 1 << 15;
const RECORD: usize = 512;
const FILE: usize = 8;
const COUNTS: usize = 16;
const TEXT: usize = 80;
const MAX_PROBES: usize = 128;
/// The record after the table, for whatever finds no room in it.
const OVERFLOW: RecordId = RecordId(RECORDS as u32 + 1);
const SIZE: usize = (RECORDS + 1) * RECORD;

/// How a read or a write was served.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// By the program's own system call.
    Local,
    /// By the device.
    Direct,
    /// By the daemon's read.
    RelayedRead,
    /// By the daemon's write.
    RelayedWrite,
}

impl Route {
    /// Where its counts are in a record.
    fn offset(self) -> usize {
        COUNTS + 16 * self as usize
    }
}

/// A record of the [`Statistics`]. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordId(pub u32);

/// Reads and writes that took one route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// How many there were.
    pub calls: u64,
    /// How much they moved.
    pub bytes: u64,
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let calls = self.calls.saturating_add(other.calls);
        Self { calls, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// What happened to one file.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct FileStatistics {
    /// Its name when it was opened. `None` for all that the table had no room for.
    pub path: Option<PathBuf>,
    /// What the program's own system calls did while the file was free to move.
    pub local: Counts,
    /// What they did while it was not, for each reason.
    pub reasons: Vec<(String, Counts)>,
    /// What the device did.
    pub direct: Counts,
    /// What the daemon read for it.
    pub relayed_reads: Counts,
    /// What the daemon wrote for it.
    pub relayed_writes: Counts,
}

/// A mapping of the table's file. Only [`files`](Self::files) allocates, and nothing locks.
#[derive(Debug)]
pub struct Statistics(SharedMemory);

impl Statistics {
    /// Maps a table. An empty file becomes an empty one.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len(SIZE as u64)?;
        SharedMemory::map(file, 0, SIZE).map(Self)
    }

    fn record(&self, id: RecordId) -> Option<View<'_>> {
        self.0.view().get((id.0 as usize).checked_sub(1)? * RECORD, RECORD)
    }

    /// The record of a file.
    pub fn file(&self, path: &Path) -> RecordId {
        self.find_or_add(RecordId::default(), path.as_os_str().as_bytes())
    }

    /// The record for the calls on `file` that are local for `reason`.
    pub fn reason(&self, file: RecordId, reason: &str) -> RecordId {
        match file {
            RecordId(0) | OVERFLOW => file,
            _ => self.find_or_add(file, reason.as_bytes()),
        }
    }

    fn find_or_add(&self, file: RecordId, text: &[u8]) -> RecordId {
        let mut hasher = DefaultHasher::new();
        (file.0, text).hash(&mut hasher);
        let key = hasher.finish().max(1);
        let places = (0..MAX_PROBES).map(|probe| (key as usize % RECORDS + probe) % RECORDS);
        let claim = |id: &RecordId| {
            let Some(record) = self.record(*id) else { return false };
            let claimed = record.double_word(0).compare_exchange(0, key, Relaxed, Relaxed);
            if claimed.is_ok() {
                record.write(FILE, &file.0);
                // The end of a path that is too long tells it from others best.
                let text = &text[text.len().saturating_sub(RECORD - TEXT - 1)..];
                record.slice(TEXT, text.len()).copy_from(text);
            }
            claimed.is_ok() || claimed == Err(key)
        };
        places.map(|place| RecordId(place as u32 + 1)).find(claim).unwrap_or(OVERFLOW)
    }

    /// Counts a read or a write. A reason's record takes only local ones.
    #[inline]
    pub fn count(&self, id: RecordId, route: Route, bytes: usize) {
        if let Some(record) = self.record(id) {
            let at = route.offset();
            record.double_word(at).fetch_add(1, Relaxed);
            record.double_word(at + 8).fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Every file, in no order.
    pub fn files(&self) -> Vec<FileStatistics> {
        let mut files = BTreeMap::<u32, FileStatistics>::new();
        for id in (1..=OVERFLOW.0).map(RecordId) {
            let is_used = |record: &View<'_>| id == OVERFLOW || record.read::<u64>(0) != 0;
            let Some(record) = self.record(id).filter(is_used) else { continue };
            let counts = |route: Route| Counts {
                calls: record.read(route.offset()),
                bytes: record.read(route.offset() + 8),
            };
            let text = (TEXT..RECORD).map(|at| record.read::<u8>(at));
            let text: Vec<u8> = text.take_while(|byte| *byte != 0).collect();
            if let file @ 1.. = record.read::<u32>(FILE) {
                let reason = (String::from_utf8_lossy(&text).into(), counts(Route::Local));
                files.entry(file).or_default().reasons.push(reason);
            } else {
                let file = files.entry(id.0).or_default();
                file.path = (id != OVERFLOW).then(|| OsString::from_vec(text).into());
                (file.local, file.direct) = (counts(Route::Local), counts(Route::Direct));
                file.relayed_reads = counts(Route::RelayedRead);
                file.relayed_writes = counts(Route::RelayedWrite);
            }
        }
        files.into_values().filter(|file| *file != FileStatistics::default()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_mappings_share_each_record() {
        let (file, path) = (tempfile::tempfile().unwrap(), Path::new("/v/a\nb"));
        let mappings = [(); 2].map(|()| Statistics::map(&file).unwrap());
        for table in &mappings {
            table.count(table.file(path), Route::Direct, 10);
            table.count(table.file(path), Route::Local, 1);
            table.count(table.reason(table.file(path), "locked"), Route::Local, 3);
            table.count(table.reason(RecordId::default(), "of no file"), Route::Local, 1);
        }
        let expected = FileStatistics {
            path: Some(path.into()),
            local: Counts { calls: 2, bytes: 2 },
            reasons: vec![("locked".into(), Counts { calls: 2, bytes: 6 })],
            direct: Counts { calls: 2, bytes: 20 },
            ..FileStatistics::default()
        };
        assert_eq!(mappings[0].files(), [expected]);
    }

    #[test]
    fn a_full_table_loses_no_call() {
        let table = Statistics::map(&tempfile::tempfile().unwrap()).unwrap();
        for name in 0..RECORDS / 2 + 100 {
            let file = table.file(name.to_string().as_ref());
            table.count(table.reason(file, "locked"), Route::Local, 1);
        }
        let calls = |file: &FileStatistics| {
            file.local.calls + file.reasons.iter().map(|(_, it)| it.calls).sum::<u64>()
        };
        assert_eq!(table.files().iter().map(calls).sum::<u64>(), RECORDS as u64 / 2 + 100);
    }
}
