//! Events on single inodes (fanotify(7)): permission for opens, and changes.

use std::ffi::CStr;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use byway_os::descriptor::proc_path;
use rustix::io::{Errno, Result};
use rustix::path::Arg;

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

/// Adds or removes the mark on one inode. `file` may be an `O_PATH` descriptor.
pub fn set_mark(group: BorrowedFd<'_>, file: BorrowedFd<'_>, marked: bool) -> Result<()> {
    let events = libc::FAN_OPEN_PERM | libc::FAN_OPEN_EXEC_PERM;
    match mark(group, file, None, events, marked) {
        Err(Errno::BADF) => {
            proc_path(file).into_with_c_str(|path| mark(group, file, Some(path), events, marked))
        }
        result => result,
    }
}

/// Marks the file at `path`, or else `file` itself.
fn mark(
    group: BorrowedFd<'_>,
    file: BorrowedFd<'_>,
    path: Option<&CStr>,
    events: u64,
    marked: bool,
) -> Result<()> {
    let action = if marked { libc::FAN_MARK_ADD } else { libc::FAN_MARK_REMOVE };
    let path = path.map_or(std::ptr::null(), CStr::as_ptr);
    // SAFETY: the path is null or ends with a NUL.
    check(unsafe { libc::fanotify_mark(group.as_raw_fd(), action, events, file.as_raw_fd(), path) })
        .map(drop)
}

/// Events for changes to marked files. Unlike inotify's, they say which process made them.
#[derive(Debug)]
pub struct Changes(OwnedFd);

/// One event of [`Changes`].
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// The low 32 bits of the inode's number.
    pub inode: u32,
    /// The process that made the change.
    pub pid: u32,
    /// `FAN_MODIFY`: the bytes, the size or mtime alone.
    pub data: bool,
    /// `FAN_ATTRIB`: the mode, owner, times, links or extended attributes.
    pub attributes: bool,
}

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
        mark(self.0.as_fd(), file, None, libc::FAN_MODIFY | libc::FAN_ATTRIB, marked)
    }

    /// Takes a batch of events, and returns whether there were any.
    pub fn drain(&self, mut visit: impl FnMut(Change)) -> bool {
        let mut buffer = [0; 64 << 10];
        let Ok(len) = rustix::io::read(&self.0, &mut buffer) else { return false };
        let mut events = &buffer[..len];

        while let Some(event) = events.first_chunk::<{ INODE_OFFSET + 4 }>() {
            let word = |offset: usize| u32::from_ne_bytes(event.as_chunks().0[offset / 4]);
            let mask = u64::from_ne_bytes(
                event.as_chunks().0[offset_of!(libc::fanotify_event_metadata, mask) / 8],
            );
            visit(Change {
                inode: word(INODE_OFFSET),
                pid: word(offset_of!(libc::fanotify_event_metadata, pid)),
                data: mask & libc::FAN_MODIFY != 0,
                attributes: mask & libc::FAN_ATTRIB != 0,
            });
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

/// An open that is waiting for permission.
#[derive(Clone, Copy, Debug)]
pub struct Opener<'e> {
    pub file: BorrowedFd<'e>,
    pub pid: u32,
    pub is_exec: bool,
}

/// Allows one waiting open, if there is one. The kernel opens the file for us first, which breaks
/// the daemon's lease on it and blocks until that is released. Then it calls `prepare`.
pub fn allow_next(group: BorrowedFd<'_>, prepare: impl FnOnce(Opener<'_>)) {
    // SAFETY: zero is a valid event, and the kernel writes at most one. Its descriptor is ours to
    // close; the response only quotes its number.
    unsafe {
        let (group, mut event) = (group.as_raw_fd(), zeroed::<libc::fanotify_event_metadata>());
        if libc::read(group, (&raw mut event).cast(), size_of_val(&event)) > 0 && event.fd >= 0 {
            let is_exec = event.mask & libc::FAN_OPEN_EXEC_PERM != 0;
            prepare(Opener {
                file: BorrowedFd::borrow_raw(event.fd),
                pid: event.pid as u32,
                is_exec,
            });
            // Closed first, so that it cannot stop the lease once the outsider has left.
            libc::close(event.fd);
            let response = libc::fanotify_response { fd: event.fd, response: libc::FAN_ALLOW };
            libc::write(group, (&raw const response).cast(), size_of_val(&response));
        }
    }
}
