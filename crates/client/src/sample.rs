//! What the cost model is fed: timed operations, and facts about a file. Choosing an operation to
//! time writes nothing that another thread reads, and nothing here allocates.

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::control::ServedVolume;
use byway_route::{Facts, Operation, Sample};
use rustix::fs::{Mode, OFlags, sendfile};
use rustix::time::{ClockId, clock_gettime};

use crate::ReadCache;

/// The monotonic clock, in nanoseconds.
#[inline]
pub fn now() -> u64 {
    read_clock(ClockId::Monotonic)
}

/// The same as of the kernel's last tick, which is quicker to read.
#[inline]
pub fn coarse_now() -> u64 {
    read_clock(ClockId::MonotonicCoarse)
}

#[inline]
fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// An operation that is being timed.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    operation: Operation,
    start: u64,
}

impl Timer {
    /// Starts the clock for a random few of a thread's operations. A fixed stride could fall in
    /// step with the program.
    #[inline]
    pub fn start(operation: Operation) -> Option<Self> {
        thread_local! {
            static RANDOM: Cell<u32> = const { Cell::new(0) };
        }
        let random = RANDOM.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        RANDOM.set(random);
        let is_chosen = (random >> 24) % Sample::ONE_IN < operation.sampling_rate();
        is_chosen.then(|| Self { operation, start: now() })
    }

    /// Stops it, for an operation that had at least `depth` in flight.
    pub fn stop(self, depth: usize, was_relayed: bool) -> Sample {
        let operation = Operation { depth: depth.max(self.operation.depth), ..self.operation };
        Sample { operation, start: self.start, end: now(), was_relayed }
    }
}

/// The facts about a file on a served volume. With `is_polled`, a poller is running for it already.
pub fn facts(
    file: BorrowedFd<'_>,
    flags: OFlags,
    volume: &ServedVolume,
    is_polled: bool,
) -> Option<Facts> {
    let (status, system) = (rustix::fs::fstat(file).ok()?, rustix::system::sysinfo());
    let size = status.st_size as u64;
    Some(Facts {
        is_in_memory: volume.is_in_memory,
        size,
        allocated: (status.st_blocks as u64 * 512).min(size),
        fits_in_memory: size < system.totalram * u64::from(system.mem_unit) / 2,
        fits_in_cache: size < volume.cache_size && ReadCache::suits(flags),
        has_spare_cpu: has_spare_cpu(is_polled),
    })
}

/// When a file of this process was last known to keep a poller running.
static LAST_POLLED: AtomicU64 = AtomicU64::new(0);

fn has_spare_cpu(is_polled: bool) -> bool {
    const RECENT: u64 = 20_000_000;
    let now = coarse_now();
    if is_polled {
        LAST_POLLED.store(now, Relaxed);
    }
    let poller_runs = now.saturating_sub(LAST_POLLED.load(Relaxed)) < RECENT;
    byway_wait::cpus::two_are_free(1 + u32::from(poller_runs))
}

/// How many of a file's bytes are in the page cache: all, if the kernel will not say.
pub fn cached_bytes(file: BorrowedFd<'_>) -> u64 {
    byway_os::page_cache::cached_bytes(file).unwrap_or(u64::MAX)
}

/// Reads a file's first `size` bytes into the page cache. A hint would leave them in small folios, which
/// halve the speed of long reads.
pub fn refill(file: BorrowedFd<'_>, size: u64) {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let (Ok(null), mut offset) = (rustix::fs::open("/dev/null", flags, Mode::empty()), 0) else {
        return;
    };
    while offset < size
        && sendfile(&null, file, Some(&mut offset), 64 << 20).is_ok_and(|len| len > 0)
    {}
}
