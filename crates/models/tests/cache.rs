//! Readers of the read cache, while the daemon fills it, writes the file, evicts and withdraws.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use byway_models::cache::Words;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::thread;

/// A file of one block, which holds two words that are always written alike.
struct File {
    daemon: AtomicU32,
    word: AtomicU64,
    blocks: [AtomicU64; 1],
    cached: [AtomicU32; 2],
    medium: [AtomicU32; 2],
    /// The last value whose write has completed.
    written: AtomicU32,
}

impl File {
    /// It holds ones, and is cached if `is_filled`.
    fn new(is_filled: bool) -> Arc<Self> {
        let file = Arc::new(Self {
            daemon: AtomicU32::new(1),
            word: AtomicU64::new(0),
            blocks: [AtomicU64::new(0)],
            cached: [0, 0].map(AtomicU32::new),
            medium: [1, 1].map(AtomicU32::new),
            written: AtomicU32::new(1),
        });
        file.words().set_size(8, true);
        file.words().set_resident(0);
        if is_filled {
            file.fill();
        }
        file
    }

    fn words(&self) -> Words<'_> {
        Words { daemon: &self.daemon, file: &self.word, blocks: &self.blocks, block_shift: 3 }
    }

    fn fill(&self) {
        if self.words().start_fill(0) {
            for (cached, medium) in self.cached.iter().zip(&self.medium) {
                cached.store(medium.load(Relaxed), Relaxed);
            }
            self.words().end_fill(0, true);
        }
    }

    fn change_medium(&self, value: u32) {
        self.medium.iter().for_each(|word| word.store(value, Relaxed));
    }

    fn write(&self, value: u32) {
        self.words().start_write(0..1);
        self.change_medium(value);
        self.words().end_write(0..1);
        self.written.store(value, Release);
    }

    /// A hit must be whole, and no older than the last write that had completed when it began.
    fn read(&self) -> Option<u32> {
        let (least, mut copy) = (self.written.load(Acquire), [0; 2]);
        let mut load = || copy = self.cached.each_ref().map(|it| it.load(Relaxed));
        let words = self.words();
        words.read_in_block(0, 8, &mut load).or_else(|| words.read(0, 8, |_| load()).map(drop))?;
        assert!(copy[0] == copy[1] && copy[0] >= least, "read {copy:?} after write {least}");
        Some(copy[0])
    }
}

/// Runs each of `others` on a thread of its own, beside a read and before another.
fn check(is_filled: bool, others: &'static [fn(&File)]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4 - others.len());
    builder.check(move || {
        let file = File::new(is_filled);
        let start = |other: &'static fn(&File)| {
            let file = Arc::clone(&file);
            thread::spawn(move || other(&file))
        };
        let threads: Vec<_> = others.iter().map(start).collect();
        file.read();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        file.fill();
        assert_eq!(file.read(), Some(file.written.load(Relaxed)));
    });
}

#[test]
fn a_write_and_its_refill_are_never_seen_in_part() {
    check(
        true,
        &[|file| {
            file.write(2);
            file.fill();
        }],
    );
}

#[test]
fn a_fill_that_races_with_a_write_is_never_stale() {
    check(false, &[|file| file.write(2), File::fill]);
}

#[test]
fn freed_memory_is_never_read() {
    check(
        true,
        &[|file| {
            file.words().deactivate(0);
            assert!(file.words().evict(0, false));
            // Freeing a page is a system call, and a flush of the readers' TLBs.
            loom::sync::atomic::fence(Release);
            file.cached.iter().for_each(|word| word.store(0, Relaxed));
            file.words().set_resident(0);
        }],
    );
}

#[test]
fn a_change_while_withdrawn_is_seen_under_the_next_lease() {
    check(
        true,
        &[|file| {
            file.words().withdraw();
            file.change_medium(2);
            file.written.store(2, Release);
            file.words().invalidate(0);
            file.words().set_size(8, true);
        }],
    );
}

#[test]
fn a_change_after_the_daemons_death_is_never_missed() {
    loom::model(|| {
        let (file, owner_died) = (File::new(true), 0x4000_0000);
        let dying = Arc::clone(&file);
        let outsider = thread::spawn(move || {
            dying.daemon.store(owner_died, Relaxed);
            dying.written.store(2, Release);
        });
        file.read();
        outsider.join().unwrap();
        assert_eq!(file.read(), None);
    });
}
