//! Counters for each file, shared by all of a command's processes. They are right however those end.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{SharedMemory, View};

// An open-addressed table of records: a hash of the path, a tally for each route, and two texts that each end
// with a zero byte.
const RECORDS: usize = 1 << 14;
const RECORD: usize = 1024;
const REASON: (usize, usize) = (72, 248);
const PATH: (usize, usize) = (320, 704);
const MAX_PROBES: usize = 128;
/// The record after the table, for the files that find no room in it.
const OVERFLOW: Account = Account(RECORDS as u32 + 1);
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
    /// Where its tally is in a record.
    fn offset(self) -> usize {
        8 + 16 * self as usize
    }
}

/// A file's place in a ledger. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account(pub u32);

/// Reads and writes that took one route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How many there were.
    pub calls: u64,
    /// How much they moved.
    pub bytes: u64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let calls = self.calls.saturating_add(other.calls);
        Self { calls, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// What happened to one file.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its name when it was opened.
    pub path: PathBuf,
    /// What the program's own system calls did.
    pub local: Tally,
    /// What the device did.
    pub direct: Tally,
    /// What the daemon read for it.
    pub relayed_reads: Tally,
    /// What the daemon wrote for it.
    pub relayed_writes: Tally,
    /// The latest reason for local calls; empty if none was given.
    pub reason: String,
}

/// A mapping of the ledger's file. Counting and explaining neither lock nor allocate.
#[derive(Debug)]
pub struct Ledger(SharedMemory);

impl Ledger {
    /// Maps a ledger. An empty file becomes an empty one.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len(SIZE as u64)?;
        SharedMemory::map(file, 0, SIZE).map(Self)
    }

    fn record(&self, account: Account) -> Option<View<'_>> {
        self.0.view().get((account.0 as usize).checked_sub(1)? * RECORD, RECORD)
    }

    /// Finds or starts the account of a file. Once the ledger is full, new files share one.
    pub fn account(&self, path: &Path) -> Account {
        let mut hasher = DefaultHasher::new();
        path.hash(&mut hasher);
        let key = hasher.finish().max(1);
        let places = (0..MAX_PROBES).map(|probe| (key as usize % RECORDS + probe) % RECORDS);
        let claim = |account: &Account| {
            let Some(record) = self.record(*account) else { return false };
            let claimed = record.double_word(0).compare_exchange(0, key, Relaxed, Relaxed);
            if claimed.is_ok() {
                write_text(record, PATH, path.as_os_str().as_bytes());
            }
            claimed.is_ok() || claimed == Err(key)
        };
        places.map(|place| Account(place as u32 + 1)).find(claim).unwrap_or_else(|| {
            if let Some(record) = self.record(OVERFLOW)
                && record.double_word(0).swap(1, Relaxed) == 0
            {
                write_text(record, PATH, b"(other files)");
            }
            OVERFLOW
        })
    }

    /// Counts a read or a write.
    #[inline]
    pub fn count(&self, account: Account, route: Route, bytes: usize) {
        if let Some(record) = self.record(account) {
            let at = route.offset();
            record.double_word(at).fetch_add(1, Relaxed);
            record.double_word(at + 8).fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Says why a file's calls are local.
    pub fn explain(&self, account: Account, reason: &str) {
        if let Some(record) = self.record(account) {
            write_text(record, REASON, reason.as_bytes());
        }
    }

    /// Every account, in no order.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let records = (1..=OVERFLOW.0).filter_map(|place| self.record(Account(place)));
        records.filter(|record| record.read::<u64>(0) != 0).map(|record| {
            let tally = |route: Route| Tally {
                calls: record.read(route.offset()),
                bytes: record.read(route.offset() + 8),
            };
            Entry {
                path: OsString::from_vec(read_text(record, PATH)).into(),
                local: tally(Route::Local),
                direct: tally(Route::Direct),
                relayed_reads: tally(Route::RelayedRead),
                relayed_writes: tally(Route::RelayedWrite),
                reason: String::from_utf8_lossy(&read_text(record, REASON)).into(),
            }
        })
    }
}

/// Keeps the end of a text that is too long, which tells paths apart best.
fn write_text(record: View<'_>, (at, room): (usize, usize), text: &[u8]) {
    let text = &text[text.len().saturating_sub(room - 1)..];
    record.slice(at, room).copy_from(text);
    record.write(at + text.len(), &0_u8);
}

fn read_text(record: View<'_>, (at, room): (usize, usize)) -> Vec<u8> {
    (at..at + room).map(|at| record.read::<u8>(at)).take_while(|byte| *byte != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_mappings_keep_one_account() {
        let (file, path) = (tempfile::tempfile().unwrap(), Path::new("/v/a\nb"));
        let [first, second] = [(); 2].map(|()| Ledger::map(&file).unwrap());
        first.count(first.account(path), Route::Direct, 10);
        first.explain(first.account(path), "a long reason");
        second.count(second.account(path), Route::Direct, 5);
        second.explain(second.account(path), "short");
        second.count(Account::default(), Route::Local, 1);
        let (direct, none) = (Tally { calls: 2, bytes: 15 }, Tally::default());
        let expected = Entry {
            path: path.into(),
            local: none,
            direct,
            relayed_reads: none,
            relayed_writes: none,
            reason: "short".into(),
        };
        assert_eq!(first.entries().collect::<Vec<_>>(), [expected]);
    }

    #[test]
    fn a_full_ledger_loses_no_call() {
        let ledger = Ledger::map(&tempfile::tempfile().unwrap()).unwrap();
        for name in 0..RECORDS + 100 {
            ledger.count(ledger.account(name.to_string().as_ref()), Route::Local, 1);
        }
        let calls: u64 = ledger.entries().map(|entry| entry.local.calls).sum();
        assert_eq!(calls, RECORDS as u64 + 100);
    }
}
