//! The queues that blocking calls borrow. There are only as many as have been in use at once, and
//! no call ever waits for one, so a signal handler can borrow one too.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::{BlockingQueue, Session};

const MAX_QUEUES: usize = 256;
/// Each queue takes a descriptor, and all of them at most one in this many of the process's.
const DESCRIPTOR_SHARE: u64 = 16;

type Entry = Option<Box<BlockingQueue>>;

#[derive(Debug)]
#[repr(align(128))]
struct Place(SpinMutex<Entry>);

/// A pool of [`BlockingQueue`]s.
#[derive(Debug)]
pub struct QueuePool {
    places: [Place; MAX_QUEUES],
    /// How many places have ever had a queue.
    end: AtomicUsize,
}

thread_local! {
    /// The place that this thread used last, whose memory is likeliest to be in its CPU's cache.
    static LAST: Cell<usize> = const { Cell::new(0) };
}

impl Default for QueuePool {
    fn default() -> Self {
        Self::new()
    }
}

impl QueuePool {
    /// An empty pool.
    pub const fn new() -> Self {
        let places = [const { Place(SpinMutex::new(None)) }; MAX_QUEUES];
        Self { places, end: AtomicUsize::new(0) }
    }

    /// Runs `action` on a free queue of the live session `serial`, if there is one.
    #[inline(always)]
    pub fn with_free<T>(
        &self,
        serial: u32,
        action: impl FnOnce(&mut BlockingQueue) -> T,
    ) -> Option<T> {
        let mut entry = self.take(LAST.get(), serial).or_else(|| self.search(serial))?;
        entry.as_deref_mut().map(action)
    }

    #[inline(always)]
    fn take(&self, index: usize, serial: u32) -> Option<SpinMutexGuard<'_, Entry>> {
        let is_usable =
            |queue: &BlockingQueue| queue.session().serial == serial && queue.session().is_alive();
        self.places[index].0.try_lock().filter(|entry| entry.as_deref().is_some_and(is_usable))
    }

    #[inline(never)]
    fn search(&self, serial: u32) -> Option<SpinMutexGuard<'_, Entry>> {
        (0..self.end.load(Relaxed)).find_map(|at| self.take(at, serial).inspect(|_| LAST.set(at)))
    }

    /// Runs `action` on a queue of `session`, which is made if none is free.
    pub fn with_any<T>(
        &self,
        session: &Arc<Session>,
        action: impl FnOnce(&mut BlockingQueue) -> T,
    ) -> io::Result<T> {
        let mut entry = self.search(session.serial).map_or_else(|| self.add(session), Ok)?;
        Ok(action(entry.as_deref_mut().expect("the place has a queue")))
    }

    fn add(&self, session: &Arc<Session>) -> io::Result<SpinMutexGuard<'_, Entry>> {
        self.drop_dead();
        let share = getrlimit(Resource::Nofile).current.map(|limit| limit / DESCRIPTOR_SHARE);
        let places = self.places.iter().take(share.map_or(MAX_QUEUES, |share| share as usize));
        let (index, mut entry) = places
            .enumerate()
            .find_map(|(index, place)| Some((index, place.0.try_lock().filter(|it| it.is_none())?)))
            .ok_or_else(|| io::Error::other("too many threads are doing I/O at once"))?;
        *entry = Some(Box::new(BlockingQueue::new(session)?));
        self.end.fetch_max(index + 1, Relaxed);
        LAST.set(index);
        Ok(entry)
    }

    fn free_entries(&self) -> impl Iterator<Item = SpinMutexGuard<'_, Entry>> {
        self.places[..self.end.load(Relaxed)].iter().filter_map(|place| place.0.try_lock())
    }

    /// Frees the queues of sessions that have ended.
    pub fn drop_dead(&self) {
        for mut entry in self.free_entries() {
            entry.take_if(|queue| !queue.session().is_alive());
        }
    }

    /// For a forked child that closes its copies of the queues' descriptors by itself.
    pub fn forget_all(&self) {
        self.free_entries().for_each(|mut entry| std::mem::forget(entry.take()));
    }
}
