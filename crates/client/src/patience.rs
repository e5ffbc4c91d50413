//! How long a thread spins for a completion before it sleeps.
//!
//! Spinning saves a wake-up, which is dear on an idle core. On a core that others want it is cheap,
//! and spinning uses up the thread's share, so that the scheduler later stops it for milliseconds.
//! A thread that keeps being stopped like that spins only for what takes less than a wake-up.

use std::time::{Duration, Instant};

use byway_nvme::spin::SpinBudget;

const MAX_SPIN: Duration = Duration::from_micros(200);
const MAX_SPIN_IN_A_CROWD: Duration = Duration::from_micros(16);
/// A gap between two looks at the clock that means that another thread had the core.
const STOPPED: Duration = Duration::from_micros(600);
/// A stop is a crowd's doing unless the thread had run for this many times as long before it.
const CALM: u32 = 8;
/// How long a crowd is taken to last. Finding that it is still there costs one more stop.
const CROWD: Duration = Duration::from_millis(200);

/// One wait for a completion.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    start: Instant,
    last_look: Instant,
    /// Whether it has asked for an interrupt.
    pub has_slept: bool,
}

impl Wait {
    /// A wait that begins now.
    pub fn start() -> Self {
        let now = Instant::now();
        Self { start: now, last_look: now, has_slept: false }
    }
}

/// What a queue's earlier waits have taught.
#[derive(Debug)]
pub struct Patience {
    budget: SpinBudget,
    crowded_until: Option<Instant>,
    /// When the last stop or crowd ended.
    calm_since: Instant,
}

impl Default for Patience {
    fn default() -> Self {
        Self { budget: SpinBudget::new(MAX_SPIN), crowded_until: None, calm_since: Instant::now() }
    }
}

impl Patience {
    /// Whether `wait` is worth more spinning.
    pub fn lasts(&mut self, wait: &mut Wait) -> bool {
        if wait.has_slept {
            return false;
        }
        let now = Instant::now();
        let last_look = std::mem::replace(&mut wait.last_look, now);
        if now - last_look > STOPPED {
            let calm = last_look - std::mem::replace(&mut self.calm_since, now);
            if self.crowded_until.is_some() || calm < CALM * (now - last_look) {
                self.crowded_until = Some(now + CROWD);
                self.budget = SpinBudget::new(MAX_SPIN_IN_A_CROWD);
            }
        } else if self.crowded_until.take_if(|until| *until < now).is_some() {
            (self.budget, self.calm_since) = (SpinBudget::new(MAX_SPIN), now);
        }
        now - wait.start < self.budget.get()
    }

    /// Learns from a wait that has ended.
    pub fn learn(&mut self, mut wait: Wait) {
        if wait.has_slept {
            self.budget.slept(wait.start.elapsed());
        } else {
            self.lasts(&mut wait);
        }
    }
}
