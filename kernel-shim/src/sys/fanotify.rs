//! Events on single inodes (fanotify(7)): permission for opens, and news of changes.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Result;

use super::{check, owned};

pub fn new_group() -> Result<OwnedFd> {
    let flags = libc::FAN_CLASS_CONTENT
        | libc::FAN_CLOEXEC
        | libc::FAN_NONBLOCK
        | libc::FAN_UNLIMITED_QUEUE
        | libc::FAN_UNLIMITED_MARKS;
    // Not `O_NONBLOCK`: reading an event would then fail on our own lease, and deny the open.
    let event_flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_LARGEFILE;
    // SAFETY: it takes two integers, and makes a new descriptor.
    unsafe { owned(libc::fanotify_init(flags, event_flags as u32)) }
}

/// Adds or removes the mark on one inode.
pub fn set_mark(group: BorrowedFd<'_>, file: BorrowedFd<'_>, marked: bool) -> Result<()> {
    mark(group, file, libc::FAN_OPEN_PERM, marked)
}

fn mark(group: BorrowedFd<'_>, file: BorrowedFd<'_>, events: u64, marked: bool) -> Result<()> {
    let action = if marked { libc::FAN_MARK_ADD } else { libc::FAN_MARK_REMOVE };
    // SAFETY: a null path means the descriptor's own inode.
    check(unsafe {
        libc::fanotify_mark(group.as_raw_fd(), action, events, file.as_raw_fd(), std::ptr::null())
    })
    .map(drop)
}

/// News of changes to marked files. Unlike inotify's, it says which process made them.
#[derive(Debug)]
pub struct Changes(OwnedFd);

/// An event's header, the header and file system id of its one record, and the header of the file
/// handle in that. On ext4 and XFS the handle then starts with the inode's number.
const INODE_OFFSET: usize = size_of::<libc::fanotify_event_metadata>() + 12 + 8;

impl Changes {
    pub fn new() -> Result<Self> {
        // Events name files by handle, since opening one would break its lease.
        let flags = libc::FAN_REPORT_FID
            | libc::FAN_CLOEXEC
            | libc::FAN_NONBLOCK
            | libc::FAN_UNLIMITED_QUEUE
            | libc::FAN_UNLIMITED_MARKS;
        // SAFETY: it takes two integers, and makes a new descriptor.
        unsafe { owned(libc::fanotify_init(flags, 0)) }.map(Self)
    }

    pub fn set_mark(&self, file: BorrowedFd<'_>, marked: bool) -> Result<()> {
        mark(self.0.as_fd(), file, libc::FAN_MODIFY, marked)
    }

    /// Takes a batch of events, and returns whether there were any. For each change by another
    /// process, calls `foreign` with the low 32 bits of the inode's number.
    pub fn drain(&self, mut foreign: impl FnMut(u32)) -> bool {
        let mut buffer = [0; 64 << 10];
        let Ok(len) = rustix::io::read(&self.0, &mut buffer) else { return false };
        let mut events = &buffer[..len];

        while let Some(event) = events.first_chunk::<{ INODE_OFFSET + 4 }>() {
            let word = |offset: usize| u32::from_ne_bytes(event.as_chunks().0[offset / 4]);
            if word(offset_of!(libc::fanotify_event_metadata, pid)) != std::process::id() {
                foreign(word(INODE_OFFSET));
            }
            events = &events[word(0) as usize..];
        }
        true
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A thread's use of a group, from a descriptor table of its own. Events need a free descriptor,
/// and there they find one however many files the daemon has open.
#[derive(Debug)]
pub struct Listener {
    group: RawFd,
    stop: RawFd,
}

impl Listener {
    /// Runs `serve` on a new thread, whose table holds only the standard streams, `group` and
    /// `stop`. Since `serve` can capture nothing, it cannot use a descriptor of the daemon's table;
    /// `state` must hold none either.
    pub fn spawn<S: Send + 'static>(
        group: BorrowedFd<'_>,
        stop: BorrowedFd<'_>,
        state: S,
        serve: fn(&Self, S),
    ) -> std::io::Result<()> {
        let listener = Self { group: group.as_raw_fd(), stop: stop.as_raw_fd() };
        let (report, isolated) = std::sync::mpsc::channel();
        byway_nvme_emu::spawn_vital("byway-gate", move || {
            let result = listener.isolate();
            if report.send(result).is_ok() && result.is_ok() {
                serve(&listener, state);
            }
        })?;
        Ok(isolated.recv().map_err(std::io::Error::other)??)
    }

    fn isolate(&self) -> Result<()> {
        let (low, high) = (self.group.min(self.stop) as u32, self.group.max(self.stop) as u32);
        for (first, last) in [(high + 1, u32::MAX), (low + 1, high - 1), (3, low.saturating_sub(1))]
        {
            if first <= last {
                // SAFETY: the flag first gives this thread its own table, so only copies are closed.
                check(unsafe {
                    libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
                })?;
            }
        }
        Ok(())
    }

    /// Waits for an event, or for `timeout_ms` if that is not negative. Returns whether to go on.
    pub fn wait(&self, timeout_ms: i32) -> bool {
        let mut fds =
            [self.stop, self.group].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        // SAFETY: the array has two entries.
        let ready = unsafe { libc::poll(fds.as_mut_ptr(), 2, timeout_ms) };
        ready != 0 && fds[0].revents == 0
    }

    /// Allows one waiting open, if there is one. The kernel opens the file for us first, which
    /// breaks our own lease on it and blocks until that is released.
    pub fn allow_next(&self) {
        // SAFETY: zero is a valid event, and the kernel writes at most one. Its descriptor is ours
        // to close; the response only quotes its number.
        unsafe {
            let mut event: libc::fanotify_event_metadata = std::mem::zeroed();
            if libc::read(self.group, (&raw mut event).cast(), size_of_val(&event)) > 0
                && event.fd >= 0
            {
                // Closed first, so that it cannot stop the lease once the outsider has left.
                libc::close(event.fd);
                let response = libc::fanotify_response { fd: event.fd, response: libc::FAN_ALLOW };
                libc::write(self.group, (&raw const response).cast(), size_of_val(&response));
            }
        }
    }
}
