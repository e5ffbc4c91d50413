//! What the gate needs of a file to keep its clients' locks; see [`crate::gate::locks`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use byway_os::descriptor::reopen;
use rustix::fs::{Advice, IFlags, OFlags};
use rustix::io::Errno;

use super::{OWN_FLAGS, OwnedFile, own_description};
use crate::gate::locks::Link;

impl OwnedFile {
    /// Whether the lease shows that nobody has a description, and so that the kernel has no lock.
    pub fn is_leased(&self) -> bool {
        self.phase.read().open().is_some_and(|open| open.route.is_ok())
    }

    /// Makes a lock holder; see [`Link::new`].
    pub fn add_holder(
        &self,
        client: u64,
        file: BorrowedFd<'_>,
        flags: OFlags,
    ) -> io::Result<(Link, OwnedFd)> {
        self.mark(&mut *self.lock().ok_or(Errno::BADF)?)?;
        Link::new(&self.services.gate, client, file, flags)
    }

    /// Has the gate list the offered locks, and gives up the description for as long as that takes.
    pub fn list_locks(&self, link: &Link) -> io::Result<()> {
        let _exclusive = self.changes.exclusive_unless_stalled().ok_or(Errno::TIMEDOUT)?;
        let mut open = self.lock().ok_or(Errno::BADF)?;
        if open.route.is_ok() {
            return Ok(());
        } else if rustix::fs::ioctl_getflags(&open.fd)?
            .intersects(IFlags::IMMUTABLE | IFlags::APPEND)
        {
            // It could not be opened for writing again.
            return Err(Errno::PERM.into());
        }
        self.collect_errors(&open);
        let writable = open.writers > 0;
        *self.summary.lock() = None;
        open.fd = Arc::new(reopen(open.fd.as_fd(), OFlags::PATH)?);
        let access = if writable { OFlags::RDWR } else { OFlags::RDONLY };
        open.fd = match link.list(open.fd.as_fd(), OWN_FLAGS | access) {
            Ok(fd) if rustix::fs::fadvise(&fd, 0, None, Advice::Random).is_ok() => Arc::new(fd),
            _ => own_description(open.fd.as_fd(), writable)?,
        };
        Ok(())
    }
}
