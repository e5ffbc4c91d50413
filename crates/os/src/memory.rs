//! How much memory this process may use, and how much of that is to be had.

use std::fs;
use std::path::Path;

/// The machine's memory, or a cgroup's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// In bytes.
    pub total: u64,
    /// What is free, or could be freed without swapping.
    pub available: u64,
}

/// The least of the [`limits`].
pub fn limit() -> u64 {
    let machine = rustix::system::sysinfo();
    let physical = machine.totalram * u64::from(machine.mem_unit);
    limits().iter().map(|limit| limit.total).fold(physical, u64::min)
}

/// The machine's, and that of each cgroup above this process that has one.
pub fn limits() -> Vec<Limit> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    machine().into_iter().chain(cgroups(&membership, Path::new("/sys/fs/cgroup"))).collect()
}

fn machine() -> Option<Limit> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |key| field(&text, key).map(|kib| kib << 10);
    Some(Limit { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
}

/// The files of a version of the memory controller, and the prefix of its statistics.
struct Controller {
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    prefix: &'static str,
}

const V1: Controller = Controller {
    root: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    prefix: "total_",
};
const V2: Controller = Controller {
    root: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    prefix: "",
};

fn cgroups(membership: &str, mount: &Path) -> Vec<Limit> {
    let groups =
        membership.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", path) => Some((&V2, path)),
            ("memory", path) => Some((&V1, path)),
            _ => None,
        });
    let limits = groups.flat_map(|(controller, path)| {
        let groups = Path::new(path).ancestors();
        groups.filter_map(|group| cgroup(controller, &mount.join(controller.root).join(group)))
    });
    limits.collect()
}

fn cgroup(controller: &Controller, folder: &Path) -> Option<Limit> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    let number = |name: &str| read(name)?.trim().parse::<u64>().ok();
    // For no limit, version 2 has `max`, and version 1 nearly `i64::MAX`.
    let total = controller.limits.iter().filter_map(|name| number(name)).min();
    let (total, statistics) = (total.filter(|total| *total < 1 << 62)?, read("memory.stat")?);
    let list = |name| field(&statistics, &format!("{}{name}", controller.prefix)).unwrap_or(0);
    let held =
        number(controller.usage)?.saturating_sub(list("inactive_file") + list("active_file"));
    Some(Limit { total, available: total.saturating_sub(held) })
}

fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limited_ancestor_counts_in_both_versions() {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("a/memory.max", "1000\n"),
            ("a/memory.high", "800\n"),
            ("a/memory.current", "700\n"),
            ("a/memory.stat", "anon 1\ninactive_file 100\nactive_file 50\n"),
            ("a/b/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/c/memory.limit_in_bytes", "500\n"),
            ("memory/c/memory.usage_in_bytes", "600\n"),
            ("memory/c/memory.stat", "inactive_file 600\ntotal_inactive_file 50\n"),
        ] {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(
            cgroups("4:memory:/c\n1:cpu:/a\n0::/a/b\n", mount.path()),
            [Limit { total: 500, available: 0 }, Limit { total: 800, available: 250 }]
        );
    }
}
