//! The locks that belong to an open file description: `flock(2)`'s, and the byte-range locks of
//! `F_OFD_SETLK` (fcntl(2), "Open file description locks"). The two kinds never conflict.

#![allow(unsafe_code, reason = "`fcntl` with a `struct flock`")]

use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// One past the last byte that can be locked. A range that ends here has no end, to the kernel.
pub const END: u64 = 1 << 63;

/// Whether others may hold a lock on the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    /// They may hold shared ones.
    Shared,
    /// They may not.
    Exclusive,
}

/// What a lock is on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// The file, as by `flock`.
    File,
    /// Some bytes, which the file need not have.
    Bytes(Range<u64>),
}

impl Target {
    /// The bytes within `bounds`, of which there must be one.
    pub fn bytes(bounds: impl RangeBounds<u64>) -> Result<Self, Errno> {
        let start = match bounds.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bounds.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => END,
        };
        Some(Self::Bytes(start..end.min(END))).filter(Self::is_valid).ok_or(Errno::INVAL)
    }

    /// Whether the kernel could lock it.
    pub fn is_valid(&self) -> bool {
        match self {
            Self::File => true,
            Self::Bytes(range) => range.start < range.end && range.end <= END,
        }
    }
}

/// A lock that is held or wanted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    /// What it is on.
    pub target: Target,
    /// Whether it is shared.
    pub kind: LockKind,
}

/// One call on a description's locks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockOp {
    /// Takes a lock, in place of whatever the description holds on its target.
    Lock(Lock),
    /// Releases whatever the description holds on a target.
    Unlock(Target),
    /// Looks for another's byte-range lock that conflicts with this one.
    Query(Lock),
}

impl LockOp {
    /// What it is about.
    pub fn target(&self) -> &Target {
        let (Self::Lock(Lock { target, .. })
        | Self::Query(Lock { target, .. })
        | Self::Unlock(target)) = self;
        target
    }

    /// Has the kernel do it, and returns what a query found. Without `wait`, a lock that conflicts
    /// fails with `EAGAIN`.
    #[inline]
    pub fn apply(&self, file: BorrowedFd<'_>, wait: bool) -> Result<Option<Lock>, Errno> {
        let kind = match self {
            Self::Lock(lock) | Self::Query(lock) => Some(lock.kind),
            Self::Unlock(_) => None,
        };
        match (self, self.target()) {
            (Self::Query(_), Target::File) => Err(Errno::INVAL),
            (Self::Query(_), Target::Bytes(range)) => {
                fcntl(file, libc::F_OFD_GETLK, kind, range).map(|found| from_c(&found))
            }
            (_, Target::Bytes(range)) => {
                let command = if wait { libc::F_OFD_SETLKW } else { libc::F_OFD_SETLK };
                fcntl(file, command, kind, range).map(|_| None)
            }
            (_, Target::File) => {
                let operation = match (kind, wait) {
                    (None, _) => FlockOperation::Unlock,
                    (Some(LockKind::Shared), true) => FlockOperation::LockShared,
                    (Some(LockKind::Shared), false) => FlockOperation::NonBlockingLockShared,
                    (Some(LockKind::Exclusive), true) => FlockOperation::LockExclusive,
                    (Some(LockKind::Exclusive), false) => FlockOperation::NonBlockingLockExclusive,
                };
                rustix::fs::flock(file, operation).map(|()| None)
            }
        }
    }
}

fn fcntl(
    file: BorrowedFd<'_>,
    command: libc::c_int,
    kind: Option<LockKind>,
    range: &Range<u64>,
) -> Result<libc::flock, Errno> {
    // SAFETY: the structure holds only integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = match kind {
        Some(LockKind::Shared) => libc::F_RDLCK,
        Some(LockKind::Exclusive) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    } as _;
    lock.l_start = range.start as _;
    lock.l_len = if range.end == END { 0 } else { (range.end - range.start) as _ };
    // SAFETY: each command that is passed here takes one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

fn from_c(lock: &libc::flock) -> Option<Lock> {
    let kind = match lock.l_type.into() {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => return None,
    };
    let start = lock.l_start as u64;
    let end = if lock.l_len == 0 { END } else { start + lock.l_len as u64 };
    Some(Lock { target: Target::Bytes(start..end), kind })
}

/// The `lock:` lines of a descriptor of this thread's. Only there does the kernel say what one
/// description holds.
fn lock_lines(fd: impl std::fmt::Display) -> io::Result<Vec<String>> {
    let info = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{fd}"))?;
    Ok(info.lines().filter(|line| line.starts_with("lock:")).map(Into::into).collect())
}

/// The locks that a description holds. A lease, or a POSIX lock of this process's, is an error.
pub fn held_by(file: BorrowedFd<'_>) -> io::Result<Vec<Lock>> {
    let parse = |line: &String| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, _, class, _, access, _pid, _inode, start, last] = fields[..] else { return None };
        let end = if last == "EOF" { END } else { last.parse::<u64>().ok()? + 1 };
        let target = match class {
            "FLOCK" => Target::File,
            "OFDLCK" => Target::Bytes(start.parse().ok()?..end),
            _ => return None,
        };
        let kind = if access == "READ" { LockKind::Shared } else { LockKind::Exclusive };
        Some(Lock { target, kind })
    };
    let locks = lock_lines(file.as_raw_fd())?.iter().map(parse).collect::<Option<_>>();
    locks.ok_or_else(|| Errno::NOLCK.into())
}

/// Whether this process may have a POSIX lock on the file, which closing any descriptor of it drops.
pub fn may_have_posix_lock(file: BorrowedFd<'_>) -> bool {
    let scan = || {
        let identity = |status: rustix::fs::Stat| (status.st_dev, status.st_ino);
        let inode = identity(rustix::fs::fstat(file)?);
        for entry in std::fs::read_dir("/proc/thread-self/fd")? {
            let entry = entry?;
            if rustix::fs::stat(entry.path()).map(identity) == Ok(inode)
                && let Ok(lines) = lock_lines(entry.file_name().display())
                && lines.iter().any(|line| line.contains(" POSIX "))
            {
                return Ok(true);
            }
        }
        io::Result::Ok(false)
    };
    let found = fcntl(file, libc::F_OFD_GETLK, Some(LockKind::Exclusive), &(0..END));
    // The kernel names one lock. A description's has no process, and may hide a process's.
    found.is_ok_and(|lock| from_c(&lock).is_some() && (lock.l_pid != -1 || scan().unwrap_or(true)))
}
