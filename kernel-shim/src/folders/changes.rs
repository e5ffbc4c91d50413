//! Hearing that a folder may have appeared, gone or been mounted over.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// Neither of its descriptors keeps a file system busy.
#[derive(Debug)]
pub struct Changes {
    mountinfo: File,
    inotify: OwnedFd,
    watches: HashSet<i32>,
}

impl Changes {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            mountinfo: File::open("/proc/thread-self/mountinfo")?,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            watches: HashSet::new(),
        })
    }

    /// For mounts, and for the watched folders. `poll` reports a change of mounts only once.
    pub fn events(&self) -> [PollFd<'_>; 2] {
        [PollFd::new(&self.mountinfo, PollFlags::PRI), PollFd::new(&self.inotify, PollFlags::IN)]
    }

    /// Forgets the watched folders and their events.
    pub fn clear(&mut self) {
        for watch in self.watches.drain() {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
        while rustix::io::read(&self.inotify, &mut [0; 4096]).is_ok() {}
    }

    /// Reports new names in `path`, or in the nearest folder above it that exists.
    pub fn watch(&mut self, path: &Path) {
        let events = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::MOVE_SELF;
        let events = events | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let mut add = |folder: &Path| {
            let watch = inotify::add_watch(&self.inotify, folder, events);
            watch.map(|watch| self.watches.insert(watch)).is_ok()
        };
        let ancestors: Vec<_> = path.ancestors().collect();
        if let Some(nearest) = ancestors.iter().position(|folder| add(folder)) {
            // These may have been made before their parent was watched.
            ancestors[..nearest].iter().rev().all(|folder| add(folder));
        }
    }
}
