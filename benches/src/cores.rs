//! How far apart the cores are. No device on another core can answer sooner than a word can go
//! there and back, and in a virtual machine that time changes as the host moves the cores about.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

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
    std::thread::available_parallelism().ok().filter(|cores| cores.get() > 1)?;
    let (ping, pong) = (Flag::default(), Flag::default());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for trip in 0..=TRIPS {
                ping.await_value(trip + 1);
                pong.0.store(trip + 1, Ordering::Relaxed);
            }
        });
        let trip = |number| {
            ping.0.store(number + 1, Ordering::Relaxed);
            pong.await_value(number + 1);
        };
        trip(0);
        // The median of several stretches, since one may include a whole time slice of waiting.
        let stretch = |first| {
            let start = Instant::now();
            (first..first + TRIPS / 10).for_each(trip);
            start.elapsed().as_secs_f64() * 1e9 / (TRIPS / 10) as f64
        };
        Some(crate::median((0..10).map(|number| stretch(1 + number * (TRIPS / 10))).collect()))
    })
}
