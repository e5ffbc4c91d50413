//! When a file is better off with Byway, and when it turns out not to be.
//!
//! A move empties the file's page cache, which takes a while to fill again. So a file moves only
//! after enough calls of the kind that Byway serves faster, and returns only once it has lost about
//! as much time as returning will cost.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use byway_wait::cpus;
use rustix::fs::{Advice, OFlags};

use crate::moves::{self, Facts};
use crate::process::{self, Process};
use crate::table::{self, Slot, State};
use crate::{lanes, sys};

/// One call in this many is timed.
const SAMPLING: u32 = 16;
/// A timed call counts for no more than this, since the thread may have been preempted.
const LONGEST_NS: u32 = 50_000;
/// A descriptor with fewer calls costs no system call. They are also enough to move an `O_DIRECT` one.
const FIRST_LOOK: u32 = 64;
/// The least score that moves a cached file, which also needs a point for each `BYTES_PER_POINT`.
const LEAST_SCORE: u64 = 2048;
const BYTES_PER_POINT: u64 = 16 << 10;
/// Byway copies twice, so beyond this length the page cache is faster.
const SHORT: usize = 8 << 10;
/// A write that grows a moved file loses about as much time as this many short calls gain.
const GROWTH_PENALTY: u32 = 128;
/// A smaller file stays in the CPU's caches, which another core cannot match.
const SMALL_FILE: u64 = 4 << 20;
/// A larger file's cache is too dear to drop for a trial that is likely to fail.
const LARGE_FILE: u64 = 256 << 20;
/// At fewer calls a second the daemon's poller falls asleep between them.
const LEAST_RATE: f64 = 20_000.0;
/// Slower calls than this are missing the page cache. There is then little of it to lose by a move,
/// and much to gain, though the kernel would in time come down to `WARM_NS`.
const COLD_NS: u32 = 10_000;
const WARM_NS: u32 = 2_500;
const COLD_SCORE: u64 = 256;
/// Calls between looks at a poller that is too far away, each of which wakes it.
const FAR_WAIT: u64 = 1 << 15;
/// What a file may lose in any case before it returns, and for each KiB of cache to fill again.
const LEAST_LOSS_NS: u64 = 30_000_000;
const REFILL_NS_PER_KIB: u64 = 300;
/// A file that has returned stays for this many times what it lost, doubled for each setback.
/// Writing back, dropping and refilling its cache cost several times as much again.
const REST: u64 = 64;

/// Timed calls on watched descriptors.
static SAMPLES: AtomicU64 = AtomicU64::new(0);

/// A read or a write that has succeeded.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub is_write: bool,
    /// `None` for the descriptor's own position.
    pub offset: Option<u64>,
    pub len: usize,
}

/// How a descriptor is being used. Threads may lose each other's updates, which does no harm.
pub struct Usage {
    calls: AtomicU32,
    /// The count of calls at which to consider a move.
    due: AtomicU32,
    /// Rises with calls that Byway would speed up, and falls with others.
    score: AtomicU32,
    /// The recent mean of the kernel's calls.
    native_ns: AtomicU32,
    /// What a call on the moved file may take without loss.
    allowance_ns: AtomicU32,
    /// Where the last transfer ended.
    end: AtomicU64,
    /// How large the file is, as far as this descriptor knows; zero before the first look.
    size: AtomicU64,
    /// How large the file was, if it has `O_DIRECT`.
    uncached_size: AtomicU64,
    /// What the moved file's timed calls have lost, less what they have gained since.
    loss_ns: AtomicU64,
    most_loss_ns: AtomicU64,
    has_sought: AtomicBool,
    /// How many moves have come to nothing. Each makes the next wait longer.
    setbacks: AtomicU8,
}

impl Usage {
    pub const fn new() -> Self {
        Self {
            calls: AtomicU32::new(0),
            due: AtomicU32::new(0),
            score: AtomicU32::new(0),
            native_ns: AtomicU32::new(0),
            allowance_ns: AtomicU32::new(0),
            end: AtomicU64::new(0),
            size: AtomicU64::new(0),
            uncached_size: AtomicU64::new(0),
            loss_ns: AtomicU64::new(0),
            most_loss_ns: AtomicU64::new(0),
            has_sought: AtomicBool::new(false),
            setbacks: AtomicU8::new(0),
        }
    }

    #[inline]
    pub fn reset(&self) {
        for field in [&self.calls, &self.score, &self.native_ns] {
            field.store(0, Relaxed);
        }
        self.size.store(0, Relaxed);
        self.uncached_size.store(0, Relaxed);
        self.setbacks.store(0, Relaxed);
        self.due.store(if process::is_eager() { 1 } else { FIRST_LOOK }, Relaxed);
    }

    /// Starts the clock if the next native call is one to time.
    #[inline]
    pub fn clock(&self) -> Option<Instant> {
        let calls = self.calls.load(Relaxed);
        (calls >= FIRST_LOOK / 2 && calls.is_multiple_of(SAMPLING)).then(Instant::now)
    }

    pub fn note_seek(&self) {
        self.has_sought.store(true, Relaxed);
    }

    /// Learns from a native call. Returns whether it is time to [`consider`] a move.
    #[inline]
    pub fn note_native(&self, transfer: Transfer, started: Option<Instant>) -> bool {
        let Transfer { is_write, offset, len } = transfer;
        if let Some(started) = started {
            let (mean, now) = (self.native_ns.load(Relaxed), cost_ns(started, len));
            self.native_ns.store(if mean == 0 { now } else { (mean * 15 + now) / 16 }, Relaxed);
            SAMPLES.fetch_add(1, Relaxed);
        }
        let is_random = match offset {
            Some(offset) => offset != self.end.load(Relaxed),
            None => self.has_sought.load(Relaxed),
        };
        let end = offset.map_or(u64::MAX, |offset| offset + len as u64);
        self.end.store(end, Relaxed);
        self.has_sought.store(false, Relaxed);
        let size = self.size.load(Relaxed);
        let grows = is_write && offset.is_some() && size != 0 && end > size;
        if grows {
            self.size.store(end, Relaxed);
        }
        let gains = match self.uncached_size.load(Relaxed) {
            0 => is_random && len <= SHORT && !grows,
            size => !is_write || end <= size,
        };
        let is_cached = self.uncached_size.load(Relaxed) == 0;
        let penalty = if grows && is_cached { GROWTH_PENALTY } else { 2 + (len / SHORT) as u32 };
        let score = self.score.load(Relaxed);
        let score = if gains { score.saturating_add(1) } else { score.saturating_sub(penalty) };
        self.score.store(score, Relaxed);
        let calls = self.calls.load(Relaxed).wrapping_add(1);
        self.calls.store(calls, Relaxed);
        calls.wrapping_sub(self.due.load(Relaxed)) as i32 >= 0
    }

    /// Learns from a timed call on the moved file. Returns whether the file should return.
    #[inline]
    pub fn note_moved(&self, started: Instant, len: usize) -> bool {
        let allowance = self.allowance_ns.load(Relaxed);
        let before = self.loss_ns.load(Relaxed);
        let loss = (before + u64::from(cost_ns(started, len))).saturating_sub(allowance.into());
        if loss != before {
            self.loss_ns.store(loss, Relaxed);
        }
        loss > self.most_loss_ns.load(Relaxed)
    }

    /// Starts the account of a file that has moved.
    pub fn note_move(&self, facts: &Facts, is_direct: bool, like: &Self) {
        let is_cached = is_direct && !facts.flags.contains(OFlags::DIRECT);
        let refill = if is_cached { (facts.size >> 10) * REFILL_NS_PER_KIB } else { 0 };
        let most = if process::is_eager() { u64::MAX } else { refill.max(LEAST_LOSS_NS) };
        self.most_loss_ns.store(most / u64::from(SAMPLING), Relaxed);
        self.loss_ns.store(0, Relaxed);
        let native = like.native_ns.load(Relaxed);
        let is_uncached = facts.flags.contains(OFlags::DIRECT);
        // A disk's times scatter, and an uncached file moves after only a few have been taken.
        let allowance = if is_uncached { native * 3 / 2 } else { native.min(WARM_NS) * 17 / 16 };
        self.allowance_ns.store(allowance, Relaxed);
    }

    /// Makes the descriptor earn its next move afresh.
    pub fn note_setback(&self) {
        self.setbacks.store((self.setbacks.load(Relaxed) + 1).min(10), Relaxed);
        self.score.store(0, Relaxed);
        self.wait(if process::is_eager() { 1 } else { FIRST_LOOK.into() } << self.backoff());
    }

    /// Puts off the next trial for long enough that what `loser` has just lost hardly counts.
    fn rest_after(&self, loser: &Self) {
        let lost_ns = loser.most_loss_ns.load(Relaxed) * u64::from(SAMPLING);
        let calls = lost_ns / u64::from(loser.allowance_ns.load(Relaxed).max(1));
        self.wait(calls.saturating_mul(REST << self.setbacks.load(Relaxed)));
    }

    fn backoff(&self) -> u8 {
        self.setbacks.load(Relaxed) * if process::is_eager() { 1 } else { 2 }
    }

    fn wait(&self, calls: u64) {
        let calls = calls.min(1 << 30) as u32;
        self.due.store(self.calls.load(Relaxed).wrapping_add(calls), Relaxed);
    }
}

/// A call's time, scaled down to that of a short one.
#[inline]
fn cost_ns(started: Instant, len: usize) -> u32 {
    let nanos = started.elapsed().as_nanos() as u64 / (1 + len / (2 * SHORT)) as u64;
    nanos.min(LONGEST_NS.into()) as u32
}

/// Chooses which of a lane's calls to time.
#[derive(Default)]
pub struct Sampler(u32);

impl Sampler {
    #[inline]
    pub fn clock(&mut self) -> Option<Instant> {
        self.0 = self.0.wrapping_add(1);
        self.0.is_multiple_of(SAMPLING).then(Instant::now)
    }
}

/// How often the process calls on its watched descriptors.
pub struct Pace {
    since: Option<(Instant, u64)>,
    rate: f64,
}

impl Pace {
    pub const fn new() -> Self {
        Self { since: None, rate: 0.0 }
    }

    fn calls_a_second(&mut self) -> f64 {
        let now = (Instant::now(), SAMPLES.load(Relaxed));
        let (then, samples) = *self.since.get_or_insert(now);
        if now.0 - then > Duration::from_millis(1) {
            self.rate =
                (now.1 - samples) as f64 * f64::from(SAMPLING) / (now.0 - then).as_secs_f64();
            self.since = Some(now);
        }
        self.rate
    }
}

/// Whether a CPU is left for the daemon's poller, which is running already if a file has moved.
fn has_spare_cpu() -> bool {
    cpus::two_are_free(1 + u32::from(moves::any()))
}

/// Whether reaching the device would by itself take half as long as the kernel's calls do. The other
/// half is the copy, which Byway makes too.
fn is_far(process: &mut Process, native_ns: u32) -> bool {
    let mut round_trip = || {
        process.connect().ok()?;
        lanes::provide(process.link.as_ref()?).ok()?;
        lanes::take()?.as_mut()?.0.round_trip()
    };
    round_trip().is_some_and(|time| 2 * time > Duration::from_nanos(native_ns.into()))
}

/// Moves a watched descriptor's file if that is worthwhile, or else says when to ask again.
pub fn consider(process: &mut Process, fd: RawFd, slot: &'static Slot) {
    if slot.state() != State::Watched {
        return;
    }
    let Some(facts) = moves::examine(process, fd, slot) else { return };
    let (usage, is_uncached) = (&slot.usage, facts.flags.contains(OFlags::DIRECT));
    usage.size.store(facts.size, Relaxed);
    usage.uncached_size.store(if is_uncached { facts.size } else { 0 }, Relaxed);
    let is_cold = usage.native_ns.load(Relaxed) > COLD_NS;
    let cached = if is_cold { COLD_SCORE } else { LEAST_SCORE.max(facts.size / BYTES_PER_POINT) };
    let needed = if is_uncached { u64::from(FIRST_LOOK / 2) } else { cached } << usage.backoff();
    let missing = needed.saturating_sub(usage.score.load(Relaxed).into());
    let rate = process.pace.calls_a_second();
    let reason = if process::is_eager() || (is_uncached && missing == 0) {
        usage.wait(1);
        return moves::move_file(process, &facts, slot);
    } else if !is_uncached && !facts.is_in_memory {
        "the page cache is faster than this volume's disk; only O_DIRECT files move there"
    } else if !is_uncached && facts.size < SMALL_FILE {
        "it is small enough to stay in the CPU's cache"
    } else if missing > 0 {
        return usage.wait(missing.max(needed / 2).min(2 * LEAST_SCORE));
    } else if rate < LEAST_RATE && !is_cold && !moves::any() {
        "the calls are too far apart to keep the daemon's poller awake"
    } else if moves::is_unfit(process) {
        return;
    } else if !has_spare_cpu() {
        "no CPU was free for the daemon's poller"
    } else if !is_cold && facts.size > LARGE_FILE && is_far(process, usage.native_ns.load(Relaxed))
    {
        slot.explain("the daemon's poller runs too far away to beat the page cache");
        return usage.wait(FAR_WAIT);
    } else {
        return moves::move_file(process, &facts, slot);
    };
    slot.explain(reason);
    usage.wait(2 * LEAST_SCORE);
}

/// Gives back to the kernel a file that has been slower with Byway.
pub fn give_up(fd: RawFd, slot: &'static Slot) {
    let refill = process::exclusive(|process| {
        let link = process.link.as_ref().filter(|_| slot.state() == State::Moved)?;
        let reason = match link.route(slot.window()) {
            byway_route::Route::Direct => {
                "it was tried, and was slower than through the kernel".into()
            }
            byway_route::Route::Kernel(reason) => reason.to_string(),
        };
        moves::bring_back_file(process, slot.identity()?, &reason);
        let same_file = table::all().filter(|(_, other)| other.identity() == slot.identity());
        same_file.for_each(|(_, other)| other.usage.rest_after(&slot.usage));
        let was_warm = slot.usage.native_ns.load(Relaxed) < COLD_NS;
        let is_cached = slot.flags.load(Relaxed) & libc::O_DIRECT == 0;
        let size = rustix::fs::fstat(sys::borrow(fd)).ok()?.st_size as u64;
        (was_warm && is_cached).then_some(size)
    });
    // Random reads would fill the cache a page at a time. One hint covers a readahead window.
    const WINDOW: u64 = 128 << 10;
    for offset in (0..refill.flatten().unwrap_or(0)).step_by(WINDOW as usize) {
        let _ =
            rustix::fs::fadvise(sys::borrow(fd), offset, WINDOW.try_into().ok(), Advice::WillNeed);
    }
}
