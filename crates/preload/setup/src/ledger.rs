//! Counters for each file, shared by all of a command's processes. They are right however those end.

use std::ffi::OsString;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{SharedMemory, View};

// An open-addressed table of records: a hash of the path, two tallies, and two texts that each end
// with a zero byte.
const RECORDS: usize = 1 << 14;
const RECORD: usize = 1024;
const DIRECT: usize = 8;
const KERNEL: usize = 24;
const REASON: (usize, usize) = (64, 192);
const PATH: (usize, usize) = (256, 768);
const MAX_PROBES: usize = 128;

/// A file's place in a ledger. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account(pub u32);

/// Reads and writes that took one route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    /// How many there were.
    pub calls: u64,
    /// How much they moved.
    pub bytes: u64,
}

/// What happened to one file.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its name when it was opened.
    pub path: PathBuf,
    /// What went straight to the medium.
    pub direct: Tally,
    /// What went through the kernel.
    pub kernel: Tally,
    /// The latest reason for the latter; empty if none was given.
    pub reason: String,
}

/// A mapping of the ledger's file. Counting and explaining neither lock nor allocate.
#[derive(Debug)]
pub struct Ledger(SharedMemory);

impl Ledger {
    /// Maps a ledger. An empty file becomes an empty one.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len((RECORDS * RECORD) as u64)?;
        SharedMemory::map(file, 0, RECORDS * RECORD).map(Self)
    }

    fn record(&self, account: Account) -> Option<View<'_>> {
        self.0.view().get((account.0 as usize).checked_sub(1)? * RECORD, RECORD)
    }

    /// Finds or starts the account of a file. There is none if the ledger is full.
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
        places.map(|place| Account(place as u32 + 1)).find(claim).unwrap_or_default()
    }

    /// Counts a read or a write.
    #[inline]
    pub fn count(&self, account: Account, is_direct: bool, bytes: usize) {
        if let Some(record) = self.record(account) {
            let at = if is_direct { DIRECT } else { KERNEL };
            record.double_word(at).fetch_add(1, Relaxed);
            record.double_word(at + 8).fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Says why a file's calls go through the kernel.
    pub fn explain(&self, account: Account, reason: &str) {
        if let Some(record) = self.record(account) {
            write_text(record, REASON, reason.as_bytes());
        }
    }

    /// Every account, in no order.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let records = (1..=RECORDS as u32).filter_map(|place| self.record(Account(place)));
        records.filter(|record| record.read::<u64>(0) != 0).map(|record| {
            let tally = |at| Tally { calls: record.read(at), bytes: record.read(at + 8) };
            Entry {
                path: OsString::from_vec(read_text(record, PATH)).into(),
                direct: tally(DIRECT),
                kernel: tally(KERNEL),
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
        first.count(first.account(path), true, 10);
        first.explain(first.account(path), "a long reason");
        second.count(second.account(path), true, 5);
        second.explain(second.account(path), "short");
        second.count(Account::default(), false, 1);
        let (direct, kernel) = (Tally { calls: 2, bytes: 15 }, Tally { calls: 0, bytes: 0 });
        let expected = Entry { path: path.into(), direct, kernel, reason: "short".into() };
        assert_eq!(first.entries().collect::<Vec<_>>(), [expected]);
    }
}
