//! What the hardware allows.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::ensure;

use crate::{Cell, Machine, Skip, Suite, median};

const TRIPS: u64 = 20_000;

/// Alone in its pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Flag(AtomicU64);

impl Flag {
    fn await_value(&self, value: u64) {
        while self.0.load(Ordering::Relaxed) != value {
            spin_loop();
        }
    }
}

pub(super) fn cells(suite: &mut Suite) {
    suite.add("machine/round-trip", |_| {
        ensure!(Machine::this().cores > 1, Skip("it needs two cores".into()));
        let nanos = median((0..9).map(|_| round_trip()).collect());
        Ok(Cell::default()
            .figure("a word to another core and back", nanos, "ns", None)
            .note("no device on another core can answer sooner"))
    });
}

fn round_trip() -> f64 {
    let (ping, pong) = (Flag::default(), Flag::default());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for trip in 1..=TRIPS {
                ping.await_value(trip);
                pong.0.store(trip, Ordering::Relaxed);
            }
        });
        let start = Instant::now();
        for trip in 1..=TRIPS {
            ping.0.store(trip, Ordering::Relaxed);
            pong.await_value(trip);
        }
        start.elapsed().as_secs_f64() * 1e9 / TRIPS as f64
    })
}
