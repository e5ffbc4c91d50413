//! How much memory Argon2 can take without calling up the out-of-memory killer.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The least of the machine's memory, this process's address space, and the limits of its cgroups.
pub(super) fn limit() -> u64 {
    let machine = rustix::system::sysinfo();
    let physical = machine.totalram * u64::from(machine.mem_unit);
    let others = [getrlimit(Resource::As).current, cgroup_limit()];
    others.into_iter().flatten().fold(physical, u64::min)
}

fn cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let read =
        |group| fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
    Path::new(own).ancestors().filter_map(|group| read(group).ok()?.trim().parse().ok()).min()
}
