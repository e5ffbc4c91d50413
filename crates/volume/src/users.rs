//! Finding the processes that keep a file system busy.

use std::fs;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags};

/// Says who uses the file system on `device`, and what to do about it.
pub(crate) fn describe(device: u64) -> String {
    let device = (rustix::fs::major(device), rustix::fs::minor(device));
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let users: Vec<String> = processes
        .filter_map(|process| {
            let pid: u32 = process.file_name().to_str()?.parse().ok()?;
            let name = fs::read(process.path().join("comm")).ok()?;
            let name = String::from_utf8_lossy(&name);
            uses(&process.path(), device)
                .then(|| format!("{} (pid {pid})", name.trim_end().escape_debug()))
        })
        .collect();
    if users.is_empty() {
        return "unmount what is mounted inside it, or stop what uses it, and try again".into();
    }
    let is_served = users.iter().any(|user| user.starts_with("byway-gate "));
    let other_way =
        "; the daemon also lets go of a folder that is taken out of `dirs` and reloaded";
    format!("stop {} and try again{}", users.join(", "), if is_served { other_way } else { "" })
}

fn uses(process: &Path, device: (u32, u32)) -> bool {
    let listed = ["fd", "map_files"].map(|folder| fs::read_dir(process.join(folder)));
    let open = listed.into_iter().flatten().flatten().flatten().map(|entry| entry.path());
    ["cwd", "root"].map(|link| process.join(link)).into_iter().chain(open).any(|link| {
        // Without syncing, a dead network or FUSE mount cannot make this wait.
        rustix::fs::statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
            .is_ok_and(|stat| (stat.stx_dev_major, stat.stx_dev_minor) == device)
    })
}
