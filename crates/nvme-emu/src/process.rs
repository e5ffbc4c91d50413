//! The processes that commands come from, and what happens to their commands when they exit.
//!
//! A process's writes end before it can be reaped, but its commands would outlive it in the queues
//! and with the workers. So from its exit until its windows have closed, it is a *dead writer* of
//! each file that it could write. Its own changes then fail, and everyone else's wait.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;

use crate::file_state::FileState;

/// A client, a function, or a disk's host.
#[derive(Debug)]
pub struct Process {
    pidfd: OwnedFd,
    /// A connection that the process may have passed to another, which then takes its place.
    connection: Option<OwnedFd>,
    /// The link to its controller, if another process stands between the two.
    link: OnceLock<UnixStream>,
    exited: AtomicBool,
    /// The file of each window through which it may write.
    writable: Mutex<Slab<Arc<FileState>>>,
    set: Arc<Processes>,
    key: usize,
}

impl Process {
    /// Asks the kernel whether it has exited.
    pub fn has_exited(&self) -> bool {
        let exited = self.is_known_dead()
            || (is_ready(self.pidfd.as_fd(), PollFlags::IN)
                && self.connection.as_ref().is_none_or(|it| is_ready(it.as_fd(), PollFlags::HUP)));
        if exited {
            let writable = self.writable.lock();
            if !self.exited.swap(true, SeqCst) {
                writable.iter().for_each(|(_, file)| file.add_dead_writer());
            }
            if let Some(link) = self.link.get() {
                _ = link.shutdown(std::net::Shutdown::Both);
            }
        }
        exited
    }

    /// Shuts `link` down at its exit, so that no writer waits for the process at the other end to.
    pub fn disconnect_at_exit(&self, link: UnixStream) {
        self.link.get_or_init(|| link);
        self.has_exited();
    }

    /// Whether [`has_exited`](Self::has_exited) has said so.
    #[inline]
    pub(crate) fn is_known_dead(&self) -> bool {
        self.exited.load(SeqCst)
    }

    /// Counts it as a writer of `file`.
    pub(crate) fn writes(self: &Arc<Self>, file: &Arc<FileState>) -> Writer {
        let mut writable = self.writable.lock();
        if self.is_known_dead() {
            file.add_dead_writer();
        }
        Writer { process: Arc::clone(self), key: writable.insert(Arc::clone(file)) }
    }
}

fn is_ready(fd: BorrowedFd<'_>, events: PollFlags) -> bool {
    let mut fds = [PollFd::new(&fd, events)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(1)
}

/// The pidfd, which is readable once the process has exited.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut all = self.set.all.lock();
        let _ = epoll::delete(&self.set.epoll, &self.pidfd);
        all.remove(self.key);
    }
}

/// A process's right to write a file through one window.
#[derive(Debug)]
pub struct Writer {
    pub process: Arc<Process>,
    key: usize,
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut writable = self.process.writable.lock();
        let file = writable.remove(self.key);
        if self.process.is_known_dead() {
            file.remove_dead_writer();
        }
    }
}

/// Every [`Process`], in an epoll set.
#[derive(Debug)]
pub struct Processes {
    epoll: OwnedFd,
    all: Mutex<Slab<Weak<Process>>>,
}

impl Processes {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, all: Mutex::default() }))
    }

    pub fn add(
        self: &Arc<Self>,
        pidfd: OwnedFd,
        connection: Option<OwnedFd>,
    ) -> io::Result<Arc<Process>> {
        let mut all = self.all.lock();
        let key = all.vacant_key();
        let events = EventFlags::IN | EventFlags::ONESHOT;
        epoll::add(&self.epoll, &pidfd, EventData::new_u64(key as u64), events)?;
        let (exited, writable, set) = (false.into(), Mutex::default(), Arc::clone(self));
        let process = Arc::new(Process {
            pidfd,
            connection,
            link: OnceLock::new(),
            exited,
            writable,
            set,
            key,
        });
        all.insert(Arc::downgrade(&process));
        Ok(process)
    }

    /// Returns once every process that has exited is a dead writer of its files. The lock makes
    /// that so even if another poller has taken the event.
    pub fn note_exits(&self) {
        // Declared first and so dropped last, since dropping a process takes the lock.
        let mut exited = Vec::new();
        let (all, mut events) = (self.all.lock(), Vec::with_capacity(64));
        let now = Some(&Timespec::default());
        while epoll::wait(&self.epoll, spare_capacity(&mut events), now).is_ok_and(|n| n > 0) {
            exited.extend(events.drain(..).filter_map(|it| all[it.data.u64() as usize].upgrade()));
        }
        for process in &exited {
            process.has_exited();
        }
    }
}

/// Readable while there are exits to note.
impl AsFd for Processes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
