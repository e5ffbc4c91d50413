//! The timing model: makes the memory medium as slow as a real device behind a real IOMMU.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A device's speed. The default is an Intel Optane P5800X, with the translation costs that the
/// BypassD paper estimates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// The time to read up to 512 bytes.
    pub read_ns: u32,
    /// The time to write up to 512 bytes.
    pub write_ns: u32,
    /// The time that each further KiB adds to a command.
    pub per_kib_ns: u32,
    /// The bandwidth of all commands together, in millions of bytes a second.
    pub mb_per_s: NonZeroU32,
    /// How many commands the device works on at once.
    pub parallelism: NonZeroU32,
    /// The round trip over PCIe by which a read asks for its translation. A write's translation
    /// overlaps with the transfer of its data, and costs nothing.
    pub round_trip_ns: u32,
    /// The IOMMU's walk of the file's table, on a read.
    pub walk_ns: u32,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            read_ns: 3220,
            write_ns: 3220,
            per_kib_ns: 229,
            mb_per_s: const { NonZeroU32::new(7200).unwrap() },
            parallelism: const { NonZeroU32::new(16).unwrap() },
            round_trip_ns: 345,
            walk_ns: 183,
        }
    }
}

/// `optane`, or changes to that, such as `read-ns=10000,parallelism=64`.
impl FromStr for Timing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut timing = Self::default();
        for setting in text.split(',').map(str::trim).filter(|setting| *setting != "optane") {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let (name, value) = (name.trim(), value.trim());
            match name {
                "read-ns" => value.parse().map(|value| timing.read_ns = value),
                "write-ns" => value.parse().map(|value| timing.write_ns = value),
                "per-kib-ns" => value.parse().map(|value| timing.per_kib_ns = value),
                "mb-per-s" => value.parse().map(|value| timing.mb_per_s = value),
                "parallelism" => value.parse().map(|value| timing.parallelism = value),
                "round-trip-ns" => value.parse().map(|value| timing.round_trip_ns = value),
                "walk-ns" => value.parse().map(|value| timing.walk_ns = value),
                _ => Err(
                    "write `optane`, or NAME=NUMBER for any of read-ns, write-ns, per-kib-ns, \
                    mb-per-s, parallelism, round-trip-ns and walk-ns, with commas between",
                )?,
            }
            .map_err(|error| format!("{name}: {error}"))?;
        }
        Ok(timing)
    }
}

impl Timing {
    /// The time that a read of `len` bytes takes on an idle device, translation included.
    pub fn read_time(&self, len: u64) -> Duration {
        self.translation(false) + self.service(false, len).max(self.transfer(len))
    }

    fn translation(&self, write: bool) -> Duration {
        let nanos = u64::from(self.round_trip_ns) + u64::from(self.walk_ns);
        Duration::from_nanos(if write { 0 } else { nanos })
    }

    fn service(&self, write: bool, len: u64) -> Duration {
        let first = u64::from(if write { self.write_ns } else { self.read_ns });
        Duration::from_nanos(first + len.saturating_sub(512) * u64::from(self.per_kib_ns) / 1024)
    }

    fn transfer(&self, len: u64) -> Duration {
        Duration::from_nanos(len * 1000 / u64::from(self.mb_per_s.get()))
    }
}

/// One modelled device, which all pollers and memory media share.
#[derive(Debug)]
pub struct Model {
    timing: Timing,
    busy: Mutex<Busy>,
}

#[derive(Debug)]
struct Busy {
    /// When each of the device's units has finished its commands. More are added as needed.
    units: Vec<Instant>,
    /// When the link has moved their bytes.
    link: Instant,
}

impl Model {
    pub fn new(timing: Timing) -> Self {
        Self { timing, busy: Mutex::new(Busy { units: Vec::new(), link: Instant::now() }) }
    }

    /// Books a command that arrives at `now`, and returns when it is done. `len` is at most a
    /// command's largest transfer.
    pub fn book(&self, now: Instant, write: bool, len: u64) -> Instant {
        let Busy { units, link } = &mut *self.busy.lock();
        let translated = now + self.timing.translation(write);
        if units.len() < self.timing.parallelism.get() as usize && units.iter().all(|at| *at > now)
        {
            units.push(now);
        }
        let unit = units.iter_mut().min().expect("there is at least one unit");
        let start = translated.max(*unit);
        *link = start.max(*link) + self.timing.transfer(len);
        *unit = (start + self.timing.service(write, len)).max(*link);
        *unit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nanoseconds until the last of `count` commands that arrive together is done.
    fn burst(count: usize, write: bool, len: u64) -> u128 {
        let (model, now) = (Model::new(Timing::default()), Instant::now());
        ((0..count).map(|_| model.book(now, write, len)).max().unwrap() - now).as_nanos()
    }

    #[test]
    fn an_idle_device_has_the_published_latency() {
        assert_eq!([burst(1, false, 512), burst(1, false, 4096)], [3220 + 528, 4021 + 528]);
        assert_eq!(burst(1, false, 64), Timing::default().read_time(64).as_nanos());
        assert_eq!(burst(1, true, 512), 3220);
    }

    #[test]
    fn settings_change_the_default() {
        assert_eq!("optane".parse(), Ok(Timing::default()));
        let expected = Timing { walk_ns: 0, read_ns: 9, ..Timing::default() };
        assert_eq!("walk-ns=0, read-ns = 9".parse(), Ok(expected));
        for bad in ["", "fast", "walk-ns", "parallelism=0", "read-ns=-1"] {
            assert!(bad.parse::<Timing>().is_err(), "{bad}");
        }
    }

    #[test]
    fn small_commands_are_bound_by_parallelism_and_large_ones_by_bandwidth() {
        assert_eq!([burst(16, true, 512), burst(17, true, 512)], [3220, 2 * 3220]);
        assert_eq!(burst(100, true, 720_000), 100 * 100_000);
    }
}
