//! Timers that bring files back to the direct route.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::file::{Inode, OwnedFile};

/// More than one, so that one file's long writeback does not hold up the others.
pub const THREADS: usize = 3;

#[derive(Debug, Default)]
struct Agenda {
    by_time: BTreeMap<(Instant, Inode), Weak<OwnedFile>>,
    by_file: HashMap<Inode, Instant>,
    stopping: bool,
}

/// At most one appointment for each file.
#[derive(Debug, Default)]
pub struct Chores {
    agenda: Mutex<Agenda>,
    changed: Condvar,
}

impl Chores {
    /// Has [`OwnedFile::tend`] called after `delay` at the latest.
    pub fn schedule(&self, file: &Arc<OwnedFile>, delay: Duration) {
        let (mut agenda, mut due) = (self.agenda.lock(), Instant::now() + delay);
        if let Some(&earlier) = agenda.by_file.get(&file.inode) {
            agenda.by_time.remove(&(earlier, file.inode));
            due = due.min(earlier);
        }
        agenda.by_file.insert(file.inode, due);
        agenda.by_time.insert((due, file.inode), Arc::downgrade(file));
        if agenda.by_time.keys().next() == Some(&(due, file.inode)) {
            self.changed.notify_one();
        }
    }

    pub fn run(&self) {
        let mut agenda = self.agenda.lock();
        while !agenda.stopping {
            match agenda.by_time.keys().next().copied() {
                None => self.changed.wait(&mut agenda),
                Some((due, _)) if due > Instant::now() => {
                    self.changed.wait_until(&mut agenda, due);
                }
                Some(key) => {
                    agenda.by_file.remove(&key.1);
                    let file = agenda.by_time.remove(&key).and_then(|file| file.upgrade());
                    if !agenda.by_time.is_empty() {
                        self.changed.notify_one();
                    }
                    MutexGuard::unlocked(&mut agenda, || {
                        file.into_iter().for_each(|file| file.tend())
                    });
                }
            }
        }
    }

    pub fn stop(&self) {
        self.agenda.lock().stopping = true;
        self.changed.notify_all();
    }
}
