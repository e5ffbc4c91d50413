//! Linux's asynchronous I/O. A request on a moved descriptor runs as it is submitted, as a buffered
//! one does in the kernel, and its event waits here for `io_getevents`.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::process::exclusive;

/// The most events that wait in one context.
const CAPACITY: usize = 4096;
/// The identifier of a place that cannot be used again.
const UNUSABLE: usize = usize::MAX;

/// `struct io_event`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Event {
    pub data: u64,
    pub request: u64,
    pub result: i64,
    pub result2: i64,
}

/// What a context has besides the kernel's ring.
pub struct Backlog {
    pub events: VecDeque<Event>,
    /// Threads that wait in the kernel, and would not wake for an event that is added here.
    pub waiters: usize,
}

impl Backlog {
    /// Whether an event can be added, without allocating, and will be seen.
    pub fn can_take(&self) -> bool {
        self.waiters == 0 && self.events.len() < self.events.capacity()
    }
}

/// A context whose events the program takes with `io_getevents`, so that ours can be among them.
pub struct Context {
    id: AtomicUsize,
    backlog: Mutex<Backlog>,
}

static CONTEXTS: [Context; 256] = [const {
    let backlog = Mutex::new(Backlog { events: VecDeque::new(), waiters: 0 });
    Context { id: AtomicUsize::new(0), backlog }
}; 256];
/// How many places have ever had a context.
static END: AtomicUsize = AtomicUsize::new(0);

impl Context {
    #[inline]
    pub fn find(id: usize) -> Option<&'static Self> {
        CONTEXTS[..END.load(Relaxed)]
            .iter()
            .find(|context| id != 0 && context.id.load(Relaxed) == id)
    }

    /// Starts on a context that the kernel has just accepted.
    pub fn add(id: usize) -> Option<&'static Self> {
        let add = || {
            let index = CONTEXTS.iter().position(|context| context.id.load(Relaxed) == 0)?;
            CONTEXTS[index].lock().events.reserve(CAPACITY);
            CONTEXTS[index].id.store(id, Relaxed);
            END.fetch_max(index + 1, Relaxed);
            Some(&CONTEXTS[index])
        };
        exclusive(|_| Self::find(id).or_else(add))?
    }

    pub fn remove(&self) {
        self.lock().events.clear();
        self.id.store(0, Relaxed);
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A forked child has none of its parent's contexts.
pub fn forget_all() {
    for context in &CONTEXTS[..END.load(Relaxed)] {
        let emptied = context.backlog.try_lock().map(|mut backlog| {
            backlog.events.clear();
            backlog.waiters = 0;
        });
        context.id.store(if emptied.is_ok() { 0 } else { UNUSABLE }, Relaxed);
    }
}
