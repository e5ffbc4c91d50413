//! What a file, a client or a tenant has asked of the device.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each doubling of latency is split into 2 to this power buckets.
const FINE_BITS: u32 = 3;

/// Counts of commands that only ever grow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Reads. A chain is one.
    pub reads: u64,
    /// The bytes that they found.
    pub read_bytes: u64,
    /// Writes and appends.
    pub writes: u64,
    /// Their bytes.
    pub written_bytes: u64,
    /// Commands of every kind that were served from the medium.
    pub direct_ops: u64,
    /// Commands of every kind that went through the file system.
    pub kernel_ops: u64,
    /// The time from the device's taking a command to its completion, from a sample of commands.
    pub latency: Latency,
}

impl Traffic {
    /// Commands by either route.
    pub fn ops(&self) -> u64 {
        self.direct_ops + self.kernel_ops
    }

    /// What has been added since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut difference = self.clone();
        difference.combine(earlier, u64::saturating_sub);
        difference
    }

    fn combine(&mut self, other: &Self, operator: fn(u64, u64) -> u64) {
        for (ours, theirs) in [
            (&mut self.reads, other.reads),
            (&mut self.read_bytes, other.read_bytes),
            (&mut self.writes, other.writes),
            (&mut self.written_bytes, other.written_bytes),
            (&mut self.direct_ops, other.direct_ops),
            (&mut self.kernel_ops, other.kernel_ops),
        ] {
            *ours = operator(*ours, theirs);
        }
        for (bound, theirs) in &other.latency.0 {
            let ours = self.latency.0.entry(*bound).or_default();
            *ours = operator(*ours, *theirs);
        }
    }
}

impl AddAssign<&Self> for Traffic {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }
}

/// A histogram: commands by the upper bound of their latency in nanoseconds, which is at most an
/// eighth too high. It keeps only buckets in use, because every open file has one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latency(pub BTreeMap<u64, u64>);

impl Latency {
    /// Adds a sample that stands for `commands` commands.
    pub fn record(&mut self, latency: Duration, commands: u64) {
        let nanos = latency.as_nanos().clamp(1, 1 << 60) as u64;
        let width = 1 << nanos.ilog2().saturating_sub(FINE_BITS);
        *self.0.entry(nanos.next_multiple_of(width)).or_default() += commands;
    }

    /// The latency that `fraction` of the commands stay within; `None` with no samples.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let rank = (self.0.values().sum::<u64>() as f64 * fraction).ceil().max(1.0) as u64;
        let mut seen = 0;
        let (bound, _) = self.0.iter().find(|(_, commands)| {
            seen += **commands;
            seen >= rank
        })?;
        Some(Duration::from_nanos(*bound))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_at_most_an_eighth_high() {
        let mut latency = Latency::default();
        assert_eq!(latency.quantile(0.5), None);
        (1..=1000).for_each(|micros| latency.record(Duration::from_micros(micros), 3));
        for (fraction, micros) in [(0.001, 1), (0.5, 500), (0.99, 990), (1.0, 1000)] {
            let exact = Duration::from_micros(micros);
            assert!((exact..=exact * 9 / 8).contains(&latency.quantile(fraction).unwrap()));
        }
    }

    #[test]
    fn an_interval_forgets_earlier_samples() {
        let mut traffic = Traffic { reads: 5, ..Traffic::default() };
        traffic.latency.record(Duration::from_secs(1), 100);
        let earlier = traffic.clone();
        assert_eq!(traffic.since(&earlier).latency.quantile(0.5), None);
        traffic.reads += 2;
        traffic.latency.record(Duration::from_nanos(512), 2);
        let interval = traffic.since(&earlier);
        assert_eq!(interval.reads, 2);
        assert_eq!(interval.latency.quantile(1.0), Some(Duration::from_nanos(512)));
    }
}
