//! Finds the processes that keep files from being leased.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use byway_nvme::control::{Process, Reason, Route};

use crate::admit::identify;
use crate::file::Inode;
use crate::pool::Pool;

/// Names, in each route that is waiting for another process, one process that has the file.
/// Reading `/proc/PID/maps` waits for that process's page faults, so it is left to `pool`.
pub fn name<'r>(pool: &Pool, routes: impl Iterator<Item = (Inode, &'r mut Route)>) {
    let unnamed: HashMap<Inode, &mut Option<Process>> = routes
        .filter_map(|(inode, route)| match route {
            Route::Kernel(Reason::OpenElsewhere { process }) => Some((inode, process)),
            _ => None,
        })
        .collect();
    if unnamed.is_empty() {
        return;
    }
    let inodes = unnamed.keys().copied().collect();
    let mut found = pool.run(|| find(inodes)).unwrap_or_default();
    for (inode, process) in unnamed {
        *process = found.remove(&inode);
    }
}

fn find(mut inodes: HashSet<Inode>) -> HashMap<Inode, Process> {
    let mut found = HashMap::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<u32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.retain(|pid| *pid != std::process::id());
    // The newest are the likeliest.
    while let (Some(pid), false) = (pids.pop(), inodes.is_empty()) {
        let dir = Path::new("/proc").join(pid.to_string());
        for inode in open_files(&dir).chain(mapped_files(&dir)).filter(|it| inodes.remove(it)) {
            let name = fs::read(dir.join("comm")).unwrap_or_default();
            let name = String::from_utf8_lossy(name.trim_ascii_end()).into();
            found.insert(inode, Process { pid, name });
        }
    }
    found
}

fn open_files(process: &Path) -> impl Iterator<Item = Inode> {
    let entries = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    // A descriptor's link has no permissions when it is `O_PATH`, as Byway's clients' are.
    let is_open = |entry: &fs::DirEntry| {
        entry.metadata().is_ok_and(|link| std::os::unix::fs::MetadataExt::mode(&link) & 0o600 != 0)
    };
    entries
        .filter(is_open)
        .filter_map(|entry| Some(identify(rustix::fs::CWD, entry.path()).ok()?.1))
}

fn mapped_files(process: &Path) -> Vec<Inode> {
    let parse = |line: &str| {
        let mut fields = line.split(' ').skip(3);
        let (major, minor) = fields.next()?.split_once(':')?;
        let device = rustix::fs::makedev(
            u32::from_str_radix(major, 16).ok()?,
            u32::from_str_radix(minor, 16).ok()?,
        );
        Some(Inode { device, number: fields.next()?.parse().ok()? })
    };
    String::from_utf8_lossy(&fs::read(process.join("maps")).unwrap_or_default())
        .lines()
        .filter_map(parse)
        .collect()
}
