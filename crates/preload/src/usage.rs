//! Feeds each descriptor's calls to the cost model, and moves its file when that says so.
//!
//! A descriptor's first calls are only counted, so a short-lived one costs no system call. After
//! those, a call that is not sampled writes nothing that another thread reads.

use std::os::fd::RawFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;

use byway_client::Window;
use byway_client::sample::{self, Timer};
use byway_route::{Decision, Kind, Operation, Policy, Route, Sample};
use rustix::fs::OFlags;

use crate::moves::{self, Candidate};
use crate::process::{self, Process, exclusive};
use crate::reservations;
use crate::sys::borrow;
use crate::table::{FdEntry, Tracking};

/// The reads and writes before a descriptor is first looked at.
const FIRST_CALLS: u32 = 64;
const MAX_DOUBLINGS: u8 = 10;
/// The least time, in nanoseconds, between reviews for relayed reads.
const REFRESH_EVERY: u64 = 5_000_000;

/// How a descriptor is being used. All zeros is a valid value.
pub struct Usage {
    /// Reads and writes until the next review. None is sampled meanwhile. Threads may lose each
    /// other's updates, which only delays it.
    countdown: AtomicU32,
    /// Each refusal or return doubles the next countdown.
    doublings: AtomicU8,
    /// Whether `model` is of this descriptor, and not of an earlier one with its number.
    has_model: AtomicBool,
    /// Whether it may have one of the [`reservations`].
    pub has_reservation: AtomicBool,
    /// Never waited for, since a signal handler may have interrupted its holder.
    model: Mutex<Option<Box<Model>>>,
}

/// A [`Policy`], and what it has been told.
struct Model {
    policy: Policy,
    /// A file also moves for the sake of its other descriptors, and returns for many reasons.
    is_moved: bool,
    /// Whether a read has been relayed since the last review.
    has_relayed_read: bool,
    last_review: u64,
}

impl Model {
    /// Returns whether a review is due.
    fn record(&mut self, sample: Sample, is_moved: bool) -> bool {
        self.has_relayed_read |= sample.operation.kind == Kind::Read && sample.was_relayed;
        let is_old = sample.end.saturating_sub(self.last_review) > REFRESH_EVERY;
        is_moved != self.is_moved || self.policy.record(sample) || (is_old && self.has_relayed_read)
    }
}

fn first_calls() -> u32 {
    if process::is_eager() { 1 } else { FIRST_CALLS }
}

impl Usage {
    pub const fn new() -> Self {
        Self {
            countdown: AtomicU32::new(0),
            doublings: AtomicU8::new(0),
            has_model: AtomicBool::new(false),
            has_reservation: AtomicBool::new(false),
            model: Mutex::new(None),
        }
    }

    #[inline]
    pub fn reset(&self) {
        self.countdown.store(first_calls(), Relaxed);
        self.doublings.store(0, Relaxed);
        self.has_model.store(false, Relaxed);
    }

    /// Puts off the next move, for longer each time.
    pub fn back_off(&self) {
        let doublings = (self.doublings.load(Relaxed) + 1).min(MAX_DOUBLINGS);
        self.doublings.store(doublings, Relaxed);
        self.countdown.store(first_calls() << doublings, Relaxed);
    }

    /// Starts the clock, if the cost model wants this operation timed.
    #[inline(always)]
    pub fn timer(&self, operation: Operation) -> Option<Timer> {
        let is_sampled = self.countdown.load(Relaxed) == 0 && self.has_model.load(Relaxed);
        is_sampled.then(|| Timer::start(operation))?
    }

    /// Counts a read or a write. Returns whether a [`review`] is due.
    #[inline(always)]
    pub fn count_down(&self) -> bool {
        let left = self.countdown.load(Relaxed);
        if left > 0 {
            self.countdown.store(left - 1, Relaxed);
        }
        left == 1
    }

    /// Tells the cost model of an operation. Returns whether a [`review`] is due.
    #[inline(never)]
    pub fn record(&self, sample: Sample, was_moved: bool) -> bool {
        self.with_model(|model| model.record(sample, was_moved)) == Some(true)
    }

    /// Tells the cost model of reads that hit the read cache.
    #[inline(never)]
    pub fn note_hits(&self, hits: u32) {
        self.with_model(|model| model.policy.note_hits(hits));
    }

    /// Tells the cost model of a wait for the lease.
    pub fn note_wait(&self, time: Duration) {
        self.with_model(|model| model.policy.note_wait(time.as_nanos() as u64));
    }

    fn with_model<T>(&self, action: impl FnOnce(&mut Model) -> T) -> Option<T> {
        let mut model = self.model.try_lock().ok().filter(|_| self.has_model.load(Relaxed))?;
        model.as_deref_mut().map(action)
    }

    fn start_model(&self, candidate: &Candidate) {
        let Ok(mut model) = self.model.try_lock() else { return self.countdown.store(1, Relaxed) };
        let policy = Policy::new(sample::now(), candidate.flags.contains(OFlags::DIRECT));
        *model = Some(Box::new(Model {
            policy,
            is_moved: false,
            has_relayed_read: false,
            last_review: 0,
        }));
        self.has_model.store(true, Relaxed);
    }
}

/// Gives the cost model fresh facts, and moves the descriptor's file if it says so.
#[cold]
pub fn review(fd: RawFd, entry: &'static FdEntry) {
    if !matches!(entry.tracking(), Tracking::Watched | Tracking::Moved) {
        return entry.usage.has_model.store(false, Relaxed);
    }
    match exclusive(|process| decide(process, fd, entry)) {
        Some(Some(size)) => sample::refill(borrow(fd), size),
        Some(None) => {}
        // A child that libc does not know of has this table, but must not use the connection.
        None => _ = entry.change(Tracking::Watched, entry.when_local()),
    }
}

/// Asks the daemon for a moved descriptor's read cache.
#[cold]
pub fn map_cache(fd: RawFd, entry: &FdEntry) {
    exclusive(|process| {
        let load = entry.usage.with_model(|model| model.policy.awaits_cache()) == Some(true);
        if process.windows.get(&fd).is_some_and(|window| !entry.cache.map(window, load)) {
            entry.usage.with_model(|model| model.policy.note_cache_refused());
        }
    });
}

/// Returns how much of a file that has returned is to be read into the page cache.
fn decide(process: &mut Process, fd: RawFd, entry: &'static FdEntry) -> Option<u64> {
    let (usage, candidate) = (&entry.usage, moves::examine(process, fd, entry)?);
    let is_moved = entry.tracking() == Tracking::Moved;
    if process::is_eager() {
        if !is_moved {
            moves::attach_file(process, &candidate);
        }
        return None;
    }
    if !usage.has_model.load(Relaxed) {
        usage.start_model(&candidate);
        if !is_moved && !candidate.flags.contains(OFlags::DIRECT) {
            return None;
        }
    }
    // The cost model never takes an `O_DIRECT` file off the direct route for its reads, but relayed
    // ones are slower than the program's own.
    if usage.with_model(|model| std::mem::take(&mut model.has_relayed_read)) == Some(true)
        && candidate.flags.contains(OFlags::DIRECT)
        && let Some(Route::Kernel(reason)) = process.windows.get(&fd).map(Window::route)
    {
        moves::detach_file(process, candidate.file, &reason.to_string());
        return None;
    }
    let facts = sample::facts(borrow(fd), candidate.flags, &candidate.volume, moves::any())?;
    let decision = usage.with_model(|model| {
        match (std::mem::replace(&mut model.is_moved, is_moved), is_moved) {
            (false, true) => model.policy.note_direct(facts, facts.size),
            (true, false) => model.policy.note_local(),
            _ => {}
        }
        model.last_review = sample::now();
        model.policy.review(model.last_review, Some(facts))
    });
    match decision? {
        Decision::Stay => None,
        Decision::Reserve if !reservations::reserve(process, fd, entry, &candidate) => None,
        Decision::Direct | Decision::Reserve => {
            let cached = sample::cached_bytes(borrow(fd));
            moves::attach_file(process, &candidate);
            let is_moved = entry.tracking() == Tracking::Moved;
            usage.with_model(|model| {
                model.is_moved = is_moved;
                if is_moved {
                    model.policy.note_direct(facts, cached);
                } else {
                    model.policy.note_refusal();
                }
            });
            None
        }
        Decision::Local { refill } => {
            let reason = match process.windows.get(&fd)?.route() {
                Route::Direct => "it was slower on the direct route, and returned".into(),
                Route::Kernel(reason) => reason.to_string(),
            };
            moves::detach_file(process, candidate.file, &reason);
            refill.then_some(facts.size)
        }
    }
}
