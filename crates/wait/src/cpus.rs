//! The CPUs that this process may use, and moving a thread among them.
//!
//! Pollers and signal handlers call this, so nothing here allocates, locks or sets `errno`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// The CPU that the caller is on.
#[inline]
pub fn current() -> u32 {
    sched_getcpu() as u32
}

/// Whether a client and a poller could each have a CPU now, when `running` of the two are runnable.
///
/// The process's affinity mask and its cgroup's quota must both allow two. The mask is the main
/// thread's, so a program that pins each of its other threads is not taken to have one CPU.
pub fn two_are_free(running: u32) -> bool {
    let allowed = sched_getaffinity(Some(rustix::process::getpid()));
    let is_free = || {
        let online = parse_line(CWD, "/sys/devices/system/cpu/online", count_cpus)?;
        Some(online + running >= parse_line(CWD, "/proc/loadavg", runnable_threads)? + 2)
    };
    !allowed.is_ok_and(|cpus| cpus.count() < 2) && quota_allows_two() && is_free() == Some(true)
}

/// Moves the calling thread from `cpu` to another that it may use, and leaves its mask as it was.
pub fn leave(cpu: u32) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(cpu as usize);
    // It fails for a thread that is pinned.
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

/// Pins the calling thread to `cpu`, if that is among the `allowed`.
pub fn pin(cpu: u32, allowed: &CpuSet) {
    if (cpu as usize) < CpuSet::MAX_CPU && allowed.is_set(cpu as usize) {
        let mut only = CpuSet::new();
        only.set(cpu as usize);
        let _ = sched_setaffinity(None, &only);
    }
}

/// Whether this process's cgroup may use two CPUs all the time. It is read at most once a second.
pub(crate) fn quota_allows_two() -> bool {
    /// One more than the second of the last reading, and the answer in the lowest bit.
    static CACHED: AtomicU64 = AtomicU64::new(0);
    let second = clock_gettime(ClockId::MonotonicCoarse).tv_sec as u64 + 1;
    let mut cached = CACHED.load(Relaxed);
    if cached >> 1 != second {
        let quota = quota("/proc/self/cgroup", "/sys/fs/cgroup");
        cached = second << 1 | u64::from(quota.is_none_or(|cpus| cpus >= 2.0));
        CACHED.store(cached, Relaxed);
    }
    cached & 1 == 1
}

/// The CPUs that the cgroups in the file `membership` may use, if they or their ancestors have a limit.
fn quota(membership: &str, mount: &str) -> Option<f64> {
    let (membership, mount) = (open(CWD, membership)?, open(CWD, mount)?);
    let (mut buffer, mut offset, mut least) = ([0; 1024], 0, None);
    while let Some(line) = read_line(&membership, offset, &mut buffer) {
        offset += line.len() as u64 + 1;
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let root = match controllers {
            "" => ".",
            _ if controllers.split(',').any(|name| name == "cpu") => "cpu",
            _ => continue,
        };
        // A container may have its own cgroup mounted as the root, and then the path is not there.
        let mut names = path.split('/').filter(|name| !name.is_empty());
        let cgroups = std::iter::successors(open(mount.as_fd(), root), |parent| {
            open(parent.as_fd(), names.next()?)
        });
        least = cgroups.filter_map(|it| own_quota(it.as_fd())).chain(least).reduce(f64::min);
    }
    least
}

/// One cgroup's limit, in version 2 or 1. For none, they have `max` and -1.
fn own_quota(cgroup: BorrowedFd<'_>) -> Option<f64> {
    let number = |text: &str| text.parse::<u64>().ok();
    let both = |text: &str| text.split_once(' ').and_then(|(a, b)| number(a).zip(number(b)));
    let (quota, period) = parse_line(cgroup, "cpu.max", both).or_else(|| {
        let quota = parse_line(cgroup, "cpu.cfs_quota_us", number)?;
        Some((quota, parse_line(cgroup, "cpu.cfs_period_us", number)?))
    })?;
    Some(quota as f64 / period as f64)
}

/// The length of a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<u32> {
    let ranges = list.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
    ranges
        .map(|(first, last)| (last.parse::<u32>().ok()? + 1).checked_sub(first.parse().ok()?))
        .sum()
}

fn runnable_threads(loadavg: &str) -> Option<u32> {
    loadavg.split([' ', '/']).nth(3)?.parse().ok()
}

fn open(parent: BorrowedFd<'_>, name: &str) -> Option<OwnedFd> {
    openat(parent, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
}

fn read_line<'b>(file: &OwnedFd, offset: u64, buffer: &'b mut [u8]) -> Option<&'b str> {
    let len = rustix::io::pread(file, &mut *buffer, offset).ok()?;
    let end = buffer[..len].iter().position(|byte| *byte == b'\n')?;
    str::from_utf8(&buffer[..end]).ok()
}

fn parse_line<T>(
    parent: BorrowedFd<'_>,
    name: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<T> {
    parse(read_line(&open(parent, name)?, 0, &mut [0; 512])?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn quota_of(membership: &str, files: &[(&str, &str)]) -> Option<f64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().chain(&[("membership", membership)]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        quota(root.path().join("membership").to_str().unwrap(), root.path().to_str().unwrap())
    }

    #[test]
    fn the_tightest_limit_among_a_cgroups_ancestors_counts() {
        let files = [
            ("a/cpu.max", "400000 100000"),
            ("a/b:c/cpu.max", "150000 100000"),
            ("a/b:c/d/cpu.max", "max 100000"),
        ];
        assert_eq!(quota_of("0::/a/b:c/d", &files), Some(1.5));
        assert_eq!(quota_of("0::/a", &files), Some(4.0));
        assert_eq!(quota_of("0::/", &files), None);
    }

    #[test]
    fn version_1_is_read_inside_a_container_and_out() {
        let membership = "5:cpuset:/other\n4:cpu,cpuacct:/docker\n0::/";
        let period = ("cpu/cpu.cfs_period_us", "100000");
        assert_eq!(quota_of(membership, &[("cpu/cpu.cfs_quota_us", "50000"), period]), Some(0.5));
        let unlimited = [("cpu/cpu.cfs_quota_us", "-1"), period];
        assert_eq!(quota_of(membership, &unlimited), None);
        let own =
            [("cpu/docker/cpu.cfs_quota_us", "3000"), ("cpu/docker/cpu.cfs_period_us", "1000")];
        assert_eq!(quota_of(membership, &[unlimited, own].concat()), Some(3.0));
    }

    #[test]
    fn offline_cpus_are_not_counted() {
        assert_eq!(["0", "0-1", "0-3,8,10-11"].map(count_cpus), [1, 2, 7].map(Some));
        assert_eq!(runnable_threads("0.52 0.58 0.59 3/467 12345"), Some(3));
    }

    #[test]
    fn a_process_on_one_cpu_never_has_two() {
        let main = Some(rustix::process::getpid());
        let (allowed, mut one) = (sched_getaffinity(main).unwrap(), CpuSet::new());
        // Crediting it with so many runnable threads takes the machine's load out of the answer.
        let has_two = || two_are_free(1 << 20);
        assert_eq!(has_two(), allowed.count() >= 2 && quota_allows_two());
        one.set(sched_getcpu());
        sched_setaffinity(main, &one).unwrap();
        assert!(!has_two());
        sched_setaffinity(main, &allowed).unwrap();
    }
}
