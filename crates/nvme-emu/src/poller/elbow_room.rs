//! Moving a poller off the CPU of a busy host.
//!
//! On one CPU the two take turns to sleep, so the scheduler never sees a reason to part them, and
//! each command costs two switches.

use std::time::{Duration, Instant};

use byway_nvme::spin::spare_cpus;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// A host that is answered this often within `BUSY` is worth a CPU of its own.
const TURNS: u32 = 32;
const BUSY: Duration = Duration::from_millis(4);
/// The longest wait between moves that do not last, as when every CPU has a host.
const LONGEST_PAUSE: Duration = Duration::from_millis(256);

/// How long a poller has been taking turns with a host.
#[derive(Debug)]
pub struct ElbowRoom {
    turns: u32,
    since: Instant,
    last_move: Instant,
    pause: Duration,
}

impl Default for ElbowRoom {
    fn default() -> Self {
        let now = Instant::now();
        Self { turns: 0, since: now, last_move: now, pause: Duration::ZERO }
    }
}

impl ElbowRoom {
    /// Counts an answer to a host on `cpu`, and returns whether the poller has now left that CPU.
    pub fn leaves(&mut self, cpu: u32, now: Instant) -> bool {
        if now - self.since > BUSY {
            (self.turns, self.since) = (0, now);
        }
        self.turns += 1;
        if self.turns != TURNS || now - self.last_move < self.pause {
            return false;
        }
        let has_lasted = now - self.last_move > self.pause + 4 * BUSY;
        self.pause =
            if has_lasted { Duration::ZERO } else { (2 * self.pause + BUSY).min(LONGEST_PAUSE) };
        self.last_move = now;
        // The host has been woken, so both of them count as runnable.
        if spare_cpus().is_none_or(|spare| spare < 0) {
            return false;
        }
        let Ok(allowed) = sched_getaffinity(None) else { return false };
        let mut others = allowed;
        others.unset(cpu as usize);
        // The first call fails for a poller that is pinned.
        sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed)).is_ok()
    }
}
