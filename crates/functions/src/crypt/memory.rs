//! How much memory Argon2 can take without calling up the out-of-memory killer.

use rustix::process::{Resource, getrlimit};

/// The least of the machine's memory, this process's address space, and the limits of its cgroups.
pub(super) fn limit() -> u64 {
    byway_os::memory::limit().min(getrlimit(Resource::As).current.unwrap_or(u64::MAX))
}
