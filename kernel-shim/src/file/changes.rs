//! The lock that a change through the file system holds during its system call.
//!
//! A freeze or a disk can stall that call for any time. So it holds no lock that a read or a
//! revocation needs, and whoever else wants this one gives up once the call has stalled.

use std::time::Instant;

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::pool::STALL;

/// One file's changes in progress.
#[derive(Debug, Default)]
pub struct Changes {
    lock: RwLock<()>,
    /// How many calls are running, and when the first began or the last one returned.
    calls: Mutex<(u32, Option<Instant>)>,
}

/// While it lasts, no other change is in progress.
pub type Exclusive<'c> = RwLockWriteGuard<'c, ()>;

impl Changes {
    /// For a write to a file without a lease, which may run beside others.
    pub fn shared(&self) -> RwLockReadGuard<'_, ()> {
        self.lock.read()
    }

    /// For any other change.
    pub fn exclusive(&self) -> Exclusive<'_> {
        self.lock.write()
    }

    pub fn try_exclusive(&self) -> Option<Exclusive<'_>> {
        self.lock.try_write()
    }

    /// Waits for the changes in progress, unless they stall.
    pub fn exclusive_unless_stalled(&self) -> Option<Exclusive<'_>> {
        let mut since = self.running_since().unwrap_or_else(Instant::now);
        loop {
            if let Some(lock) = self.lock.try_write_until(since + STALL) {
                return Some(lock);
            }
            since = self.running_since().filter(|later| *later > since)?;
        }
    }

    pub fn are_stalled(&self) -> bool {
        self.running_since().is_some_and(|since| since.elapsed() >= STALL)
    }

    /// Makes a system call that may stall.
    pub fn call<T>(&self, call: impl FnOnce() -> T) -> T {
        {
            let (running, since) = &mut *self.calls.lock();
            *running += 1;
            since.get_or_insert_with(Instant::now);
        }
        let result = call();
        let (running, since) = &mut *self.calls.lock();
        *running -= 1;
        *since = (*running > 0).then(Instant::now);
        result
    }

    fn running_since(&self) -> Option<Instant> {
        self.calls.lock().1
    }
}
