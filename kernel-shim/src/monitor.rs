//! The thread that hears what others do to owned files: lease breaks, closes and changes of
//! attributes. It never waits for a file, so no file can delay another's events.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use byway_nvme_emu::spawn_vital;
use byway_os::descriptor::proc_path;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::thread::Pid;

use crate::file::OwnedFile;
use crate::files::Files;
use crate::sys::fanotify::Changes;
use crate::sys::lease::{self, Break, Breaks};

/// How long change events are left to pile up and merge, since nearly all are the shim's own.
const CHANGES_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };

type FileMap<K> = Mutex<HashMap<K, Weak<OwnedFile>>>;

/// What the monitor's thread listens to.
#[derive(Debug)]
pub struct Monitor {
    thread: OnceLock<Pid>,
    inotify: OwnedFd,
    changes: Changes,
    stop: OwnedFd,
    leases: FileMap<RawFd>,
    watches: FileMap<i32>,
}

/// The file under `key`, or with no key every file.
fn select<K: std::hash::Hash + Eq>(map: &FileMap<K>, key: Option<K>) -> Vec<Arc<OwnedFile>> {
    let map = map.lock();
    match key {
        Some(key) => map.get(&key).and_then(Weak::upgrade).into_iter().collect(),
        None => map.values().filter_map(Weak::upgrade).collect(),
    }
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            thread: OnceLock::new(),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            changes: Changes::new()?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            leases: Mutex::default(),
            watches: Mutex::default(),
        })
    }

    /// Starts the thread, and returns once it can take lease signals.
    pub fn start(files: &Arc<Files>) -> io::Result<JoinHandle<()>> {
        let (files, (report, ready)) = (Arc::clone(files), std::sync::mpsc::channel());
        let thread = spawn_vital("byway-monitor", move || {
            let breaks = Breaks::for_this_thread();
            files.monitor.thread.get_or_init(rustix::thread::gettid);
            let _ = report.send(breaks.as_ref().map(drop).map_err(|errno| *errno));
            if let Ok(breaks) = breaks {
                files.monitor.run(&files, &breaks);
            }
        })?;
        ready.recv().map_err(io::Error::other)??;
        Ok(thread)
    }

    pub fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }

    /// Takes the lease on `fd`, whose break will be reported to `file`.
    pub fn take_lease(&self, file: &Arc<OwnedFile>, fd: BorrowedFd<'_>) -> rustix::io::Result<()> {
        self.leases.lock().insert(fd.as_raw_fd(), Arc::downgrade(file));
        lease::take(fd, *self.thread.wait())
            .inspect_err(|_| drop(self.leases.lock().remove(&fd.as_raw_fd())))
    }

    /// Reports changes to the leased file's attributes, and other processes' changes to its data,
    /// until its release.
    ///
    /// The lease lets one change of data through, unless the guard is active. An open with access mode 3 and
    /// `O_TRUNC` looks for a lease, and only then counts as a writer and truncates.
    pub fn report_changes(&self, fd: BorrowedFd<'_>) -> rustix::io::Result<()> {
        self.changes.set_mark(fd, true)
    }

    /// Whether the leased file still has no other reader or writer, not even one such open.
    pub fn is_alone(&self, fd: BorrowedFd<'_>) -> bool {
        lease::take(fd, *self.thread.wait()).is_ok()
    }

    pub fn release_lease(&self, fd: BorrowedFd<'_>) {
        let _ = self.changes.set_mark(fd, false);
        lease::release(fd);
        self.leases.lock().remove(&fd.as_raw_fd());
    }

    /// Reports closes of the file.
    pub fn watch(&self, file: &Arc<OwnedFile>, fd: BorrowedFd<'_>) -> rustix::io::Result<i32> {
        // Locked first, so that the watch's first event finds it.
        let mut watches = self.watches.lock();
        let watch = inotify::add_watch(&self.inotify, proc_path(fd), WatchFlags::CLOSE)?;
        watches.insert(watch, Arc::downgrade(file));
        Ok(watch)
    }

    pub fn unwatch(&self, watch: i32) {
        let _ = inotify::remove_watch(&self.inotify, watch);
        self.watches.lock().remove(&watch);
    }

    fn run(&self, files: &Files, breaks: &Breaks) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut had_changes = false;
        loop {
            let mut fds = [
                PollFd::new(&self.stop, PollFlags::IN),
                PollFd::new(breaks, PollFlags::IN),
                PollFd::new(&self.inotify, PollFlags::IN),
                PollFd::new(
                    &self.changes,
                    if had_changes { PollFlags::empty() } else { PollFlags::IN },
                ),
            ];
            let _ = poll(&mut fds, had_changes.then_some(&CHANGES_CHECK));
            if !fds[0].revents().is_empty() {
                return;
            }
            let (mut modified, mut attributes) = (HashSet::new(), HashSet::new());
            had_changes = (had_changes || !fds[3].revents().is_empty())
                && self.changes.drain(|change| {
                    if change.data && !files.is_own_process(change.pid) {
                        modified.insert(change.inode);
                    } else if change.attributes {
                        attributes.insert(change.inode);
                    }
                });
            if !(modified.is_empty() && attributes.is_empty()) {
                for file in select(&self.leases, None) {
                    let number = file.inode.number as u32;
                    if modified.contains(&number) {
                        file.on_foreign_change();
                    } else if attributes.contains(&number) {
                        file.on_attribute_change();
                    }
                }
            }
            while let Some(signal) = breaks.next() {
                let fd = if let Break::Of(fd) = signal { Some(fd) } else { None };
                select(&self.leases, fd).iter().for_each(OwnedFile::on_lease_break);
            }
            // One buffer at a time, so that a flood of events cannot delay a lease break.
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            while let Ok(event) = events.next() {
                let lost = event.events().contains(ReadFlags::QUEUE_OVERFLOW);
                if lost
                    || event.events().intersects(ReadFlags::CLOSE_WRITE | ReadFlags::CLOSE_NOWRITE)
                {
                    let files = select(&self.watches, (!lost).then(|| event.wd()));
                    files.iter().for_each(OwnedFile::on_close);
                }
                if events.is_buffer_empty() {
                    break;
                }
            }
        }
    }
}
