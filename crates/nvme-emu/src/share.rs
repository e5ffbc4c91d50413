//! A tenant's share of the device: its weight, and its rate limits.

use std::num::{NonZeroU16, NonZeroU64};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::{Duration, Instant};

/// How much unused allowance is kept, which covers a poller's lateness.
const BURST_NS: u64 = 10_000_000;
const SECOND_NS: u128 = 1_000_000_000;

/// What one turn of a queue group asked of its poller.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// New commands, and the bytes that they or ended chains asked for.
    pub commands: u32,
    pub bytes: usize,
    /// About how long its chains ran.
    pub chain_ns: u32,
}

/// One limit, as the time up to which its allowance has been spent.
#[derive(Debug, Default)]
struct RateLimit {
    /// Zero for no limit.
    per_second: AtomicU64,
    spent_until_ns: AtomicU64,
}

impl RateLimit {
    fn rate(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.per_second.load(Relaxed))
    }

    /// What is owed at the old rate is forgiven.
    fn set_rate(&self, rate: Option<NonZeroU64>) {
        let rate = rate.map_or(0, u64::from);
        if self.per_second.swap(rate, Relaxed) != rate {
            self.spent_until_ns.store(0, Relaxed);
        }
    }

    /// How much may start now, which is zero until `Err`'s time.
    fn allowance(&self, now_ns: u64) -> Result<u64, u64> {
        let Some(rate) = self.rate() else { return Ok(u64::MAX) };
        let spent_until = self.spent_until_ns.load(Relaxed);
        let saved = now_ns.checked_sub(spent_until).ok_or(spent_until)?.min(BURST_NS);
        Ok((u128::from(saved) * u128::from(rate.get()) / SECOND_NS) as u64 + 1)
    }

    fn spend(&self, amount: u64, now_ns: u64) {
        let Some(rate) = self.rate() else { return };
        let time = (u128::from(amount) * SECOND_NS).div_ceil(rate.get().into()) as u64;
        self.spent_until_ns.update(Relaxed, Relaxed, |until| {
            until.max(now_ns.saturating_sub(BURST_NS)).saturating_add(time)
        });
    }
}

/// What the clients of one tenant get between them. Pollers write to it only if it has a limit.
#[derive(Debug)]
pub struct Share {
    weight: AtomicU16,
    commands: RateLimit,
    bytes: RateLimit,
    origin: Instant,
}

impl Default for Share {
    fn default() -> Self {
        let (commands, bytes) = Default::default();
        Self { weight: 1.into(), commands, bytes, origin: Instant::now() }
    }
}

impl Share {
    pub fn set(&self, weight: NonZeroU16, commands: Option<NonZeroU64>, bytes: Option<NonZeroU64>) {
        self.weight.store(weight.get(), Relaxed);
        self.commands.set_rate(commands);
        self.bytes.set_rate(bytes);
    }

    pub fn weight(&self) -> u16 {
        self.weight.load(Relaxed)
    }

    pub fn is_limited(&self) -> bool {
        self.commands.rate().or(self.bytes.rate()).is_some()
    }

    /// How many of `wanted` commands of about `bytes_each` may start now, or else when one may.
    pub fn allow(&self, wanted: u32, bytes_each: u64, now: Instant) -> Result<u32, Instant> {
        let allowance = |limit: &RateLimit| {
            limit.allowance(self.ns(now)).map_err(|ns| self.origin + Duration::from_nanos(ns))
        };
        let by_bytes = allowance(&self.bytes)?.div_ceil(bytes_each.max(1));
        Ok(allowance(&self.commands)?.min(by_bytes).min(wanted.into()) as u32)
    }

    /// Pays for `cost`, from future allowance if need be.
    pub fn spend(&self, cost: Cost, now: Instant) {
        self.commands.spend(cost.commands.into(), self.ns(now));
        self.bytes.spend(cost.bytes as u64, self.ns(now));
    }

    fn ns(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The commands that a greedy client starts in one second, after an hour of silence.
    fn greedy(commands: u64, bytes: u64, bytes_each: u64) -> u64 {
        let share = Share::default();
        share.set(NonZeroU16::MIN, NonZeroU64::new(commands), NonZeroU64::new(bytes));
        let start = share.origin + Duration::from_secs(3600);
        let (mut now, mut total) = (start, 0);
        while now - start < Duration::from_secs(1) {
            match share.allow(16, bytes_each, now) {
                Ok(commands) => {
                    let bytes = (u64::from(commands) * bytes_each) as usize;
                    share.spend(Cost { commands, bytes, chain_ns: 0 }, now);
                    total += u64::from(commands);
                }
                Err(due) => now = due + Duration::from_micros(100),
            }
        }
        total
    }

    #[test]
    fn the_tighter_limit_holds_to_within_a_burst() {
        for (commands, bytes, bytes_each, expected) in [
            (10, 0, 4096, 10),
            (100_000, 0, 0, 100_000),
            (0, 100 << 20, 1 << 20, 100),
            (5000, 1 << 20, 512, 2048),
            (1000, 1 << 30, 512, 1000),
        ] {
            let total = greedy(commands, bytes, bytes_each);
            assert!((expected..=expected + expected / 100 + 1).contains(&total), "{total}");
        }
    }
}
