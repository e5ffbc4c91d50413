//! How long to poll before sleeping.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

/// The machine's CPUs less its runnable threads, the caller included, at this instant. Pollers call
/// it, so it allocates nothing.
pub fn spare_cpus() -> Option<isize> {
    let runnable = number_in("/proc/loadavg", |text| text.split([' ', '/']).nth(3))?;
    let last = number_in("/sys/devices/system/cpu/online", |text| text.rsplit(['-', ',']).next())?;
    Some(last + 1 - runnable)
}

/// The number that `pick` finds in one of the kernel's one-line files.
fn number_in(path: &str, pick: fn(&str) -> Option<&str>) -> Option<isize> {
    let mut line = [0; 1024];
    let len = File::open(path).ok()?.read(&mut line).ok()?;
    pick(str::from_utf8(&line[..len]).ok()?.trim())?.parse().ok()
}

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

/// Offers a spinning thread's CPU to the thread that it is waiting for.
///
/// That is much cheaper than sleeping and being woken, unless some other thread takes the offer and
/// keeps the CPU for its whole time slice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Courtesy {
    withheld_until: Option<Instant>,
}

impl Courtesy {
    const ABUSED: Duration = Duration::from_millis(1);
    /// How many times as long as an abuse lasted the CPU is then not offered.
    const PENALTY: u32 = 50;

    /// Yields the CPU, unless that has lately been costly. Returns whether it did.
    pub fn give_way(&mut self, now: Instant) -> bool {
        if self.withheld_until.is_some_and(|until| now < until) {
            return false;
        }
        std::thread::yield_now();
        let gone = now.elapsed();
        self.withheld_until =
            (gone > Self::ABUSED).then(|| now + Self::PENALTY * gone.min(10 * Self::ABUSED));
        true
    }
}
