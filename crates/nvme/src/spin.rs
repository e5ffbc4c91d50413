//! How long to poll before sleeping.

use std::time::Duration;

/// A spin that grows while waits turn out short, and shrinks while they turn out long.
#[derive(Clone, Copy, Debug)]
pub struct SpinBudget {
    now: Duration,
    most: Duration,
}

impl SpinBudget {
    /// The shortest spin.
    pub const LEAST: Duration = Duration::from_micros(4);

    /// A budget that never exceeds `most`.
    pub fn new(most: Duration) -> Self {
        Self { now: most, most }
    }

    /// How long the next wait should spin.
    #[inline]
    pub fn get(self) -> Duration {
        self.now
    }

    /// Learns from a wait that had to sleep, and took `waited` in all.
    pub fn slept(&mut self, waited: Duration) {
        self.now = if waited < self.most { (2 * waited).min(self.most) } else { self.now / 4 }
            .max(Self::LEAST);
    }
}
