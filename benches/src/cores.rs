//! How far apart the cores are. No device on another core can answer sooner than a word can go
//! there and back, and in a virtual machine that time changes as the host moves the cores about.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const TRIPS: u64 = 1000;

/// Alone in its pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Flag(AtomicU64);

impl Flag {
    fn await_value(&self, value: u64) {
        // Yielding now and then lets the other thread run if it has been put on this core.
        while !(0..1000).any(|_| self.0.load(Ordering::Relaxed) == value) {
            std::thread::yield_now();
        }
    }
}

/// The nanoseconds of a round trip just now; `None` with one core.
pub(crate) fn round_trip() -> Option<f64> {
    // Pinned, or the scheduler may leave both on one core for as long as this takes.
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
    let (first, second) = (cores.next()?, cores.next()?);
    let pin = |core: usize| {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only).ok()
    };
    let (ping, pong) = (Flag::default(), Flag::default());
    let trip = |number| {
        ping.0.store(number + 1, Ordering::Relaxed);
        pong.await_value(number + 1);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin(first);
            for trip in 0..=TRIPS {
                ping.await_value(trip + 1);
                pong.0.store(trip + 1, Ordering::Relaxed);
            }
        });
        let timer = scope.spawn(|| {
            pin(second);
            trip(0);
            let start = Instant::now();
            (1..=TRIPS).for_each(trip);
            start.elapsed().as_secs_f64() * 1e9 / TRIPS as f64
        });
        timer.join().ok()
    })
}
