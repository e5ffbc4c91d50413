//! The gate: a child process for each volume, which makes the calls that the daemon must not.
//!
//! It makes outsiders wait at `open` until the lease is released, even those that pass `O_NONBLOCK`
//! and would otherwise fail on it. Every open is allowed. The kernel denies an open whose event it
//! cannot deliver, because the reader has no free descriptor or is stopped or killed while it waits
//! for the lease. So the reader outlives the daemon until its last event is answered.
//!
//! It also sets mtime after direct writes. On a frozen volume that call cannot be interrupted, and a
//! thread of the daemon's in it would keep the daemon from exiting, and all its leases held.
//!
//! And it keeps the [`locks`] of leased files, which must outlive the daemon.

mod child;
pub mod locks;

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use byway_nvme::control;
use byway_os::descriptor::reopen;
use byway_os::socket;
use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

pub use self::child::be_gate_if_asked;
use crate::pool::STALL;
use crate::sys::fanotify;

/// A gate that leaves this many pings unanswered, one for each [`STALL`], is killed.
const MAX_MISSED_PINGS: u32 = 10;
/// Room for the requests to set mtime that pile up during a freeze, and for their replies.
const BACKLOG_BYTES: usize = 16 << 20;

/// What the gate tells the daemon.
#[derive(Debug, Serialize, Deserialize)]
enum Message {
    /// Answers a ping, which is any byte. One that carries a descriptor starts a [`locks::Link`].
    Alive,
    Shutdown,
    /// Carries the write end of a pipe.
    Exec(u64),
    LostLock(u64),
}

/// Something that the gate has found.
#[derive(Debug)]
pub enum Event {
    /// The file system has shut down.
    Shutdown,
    /// Someone is about to execute the file with this number, and waits until `done` is closed.
    Exec { inode: u64, done: Option<OwnedFd> },
    /// A lock of the client with this PASID could not be returned.
    LostLock(u64),
}

/// Carries a descriptor to the gate for each file whose mtime is to be set, and an `errno` back.
#[derive(Debug)]
struct Stamps {
    socket: UnixStream,
    unanswered: usize,
}

impl Stamps {
    /// Takes the replies that have come, and returns the last.
    fn take_replies(&mut self) -> Option<u8> {
        let (mut replies, mut last) = ([0; 256], None);
        while self.unanswered > 0
            && let Ok(count @ 1..) = self.socket.read(&mut replies)
        {
            self.unanswered -= count;
            last = Some(replies[count - 1]);
        }
        last
    }
}

/// A fanotify group and the process that answers it.
#[derive(Debug)]
pub struct Gate {
    /// Closed once the file system has shut down.
    group: RwLock<Option<OwnedFd>>,
    socket: UnixStream,
    stamps: Mutex<Stamps>,
    pub pid: Pid,
    process: Mutex<Child>,
    stopping: AtomicBool,
}

impl Gate {
    /// Starts the gate for the volume that holds `dir`.
    pub fn start(dir: BorrowedFd<'_>) -> io::Result<Self> {
        if child::is_gate() {
            return Err(io::Error::other("`main` must begin with `be_gate_if_asked`"));
        }
        let (group, (socket, theirs)) = (fanotify::new_group()?, UnixStream::pair()?);
        let (stamps, their_stamps) = UnixStream::pair()?;
        stamps.set_nonblocking(true)?;
        for end in [&stamps, &their_stamps] {
            let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(end, BACKLOG_BYTES);
        }
        socket::send(&socket, &[0], &[group.as_fd(), dir, their_stamps.as_fd()])?;
        let process = Command::new("/proc/self/exe")
            .arg0(&*child::NAME.to_string_lossy())
            .current_dir("/")
            // Signals for the daemon's group, such as the terminal's, pass it by.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let gate = Self {
            group: Some(group).into(),
            socket,
            stamps: Stamps { socket: stamps, unanswered: 0 }.into(),
            pid: Pid::from_child(&process),
            process: process.into(),
            stopping: AtomicBool::new(false),
        };
        gate.receive()?;
        Ok(gate)
    }

    /// Adds or removes the mark on a file. `file` may be an `O_PATH` descriptor.
    pub fn set_mark(&self, file: BorrowedFd<'_>, marked: bool) -> rustix::io::Result<()> {
        fanotify::set_mark(self.group.read().as_ref().ok_or(Errno::IO)?.as_fd(), file, marked)
    }

    /// Sets a file's mtime to now. `ETIMEDOUT` means that this call or an earlier one has stalled,
    /// and that the gate will make it later.
    pub fn set_mtime(&self, file: BorrowedFd<'_>) -> rustix::io::Result<()> {
        // Our own description would keep its lease for as long as the gate has it.
        let path = reopen(file, OFlags::PATH).ok();
        let mut stamps = self.stamps.lock();
        stamps.take_replies();
        socket::send(&stamps.socket, &[0], &[path.as_ref().map_or(file, AsFd::as_fd)])
            .map_err(|_| Errno::AGAIN)?;
        stamps.unanswered += 1;
        if stamps.unanswered > 1 || !becomes_readable(&stamps.socket) {
            return Err(Errno::TIMEDOUT);
        }
        match stamps.take_replies().ok_or(Errno::PIPE)? {
            0 => Ok(()),
            errno => Err(Errno::from_raw_os_error(errno.into())),
        }
    }

    /// Reports the gate's events, and keeps it running, until [`stop`](Self::stop) has ended it.
    ///
    /// # Panics
    /// If it ends before that. Outsiders then hang until the daemon has closed the group too.
    pub fn supervise(&self, mut report: impl FnMut(Event)) {
        let mut missed_pings = 0;
        loop {
            if !becomes_readable(&self.socket) {
                match missed_pings {
                    0 => {}
                    MAX_MISSED_PINGS.. => self.signal(Signal::KILL),
                    _ => self.signal(Signal::CONT),
                }
                missed_pings += 1;
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                let _ = rustix::net::send(&self.socket, &[0], flags);
                continue;
            }
            match self.receive() {
                Ok((Message::Alive, _)) => missed_pings = 0,
                Ok((Message::Exec(inode), mut fds)) => {
                    report(Event::Exec { inode, done: fds.pop() });
                }
                Ok((Message::LostLock(client), _)) => report(Event::LostLock(client)),
                Ok((Message::Shutdown, _)) => {
                    report(Event::Shutdown);
                    // When the group closes, the kernel allows whatever still waits.
                    let group = self.group.write().take();
                    drop(group);
                }
                Err(_) => return assert!(self.stopping.load(SeqCst), "the gate has died"),
            }
        }
    }

    /// Has the process end, which it does once it has returned all locks and no opener is waiting
    /// for a lease.
    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.stamps.lock().socket.shutdown(Shutdown::Write);
        self.signal(Signal::CONT);
    }

    /// Waits for the process after [`stop`](Self::stop), unless it is waiting for a thaw.
    pub fn wait(&self) {
        let mut stamps = self.stamps.lock();
        stamps.take_replies();
        if stamps.unanswered == 0 {
            let _ = self.process.lock().wait();
        }
    }

    fn signal(&self, signal: Signal) {
        if let Ok(None) = self.process.lock().try_wait() {
            let _ = kill_process(self.pid, signal);
        }
    }

    fn receive(&self) -> io::Result<(Message, Vec<OwnedFd>)> {
        control::receive(&self.socket, control::MAX_REQUEST)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.stop();
        self.wait();
    }
}

/// Waits for at most [`STALL`].
fn becomes_readable(fd: impl AsFd) -> bool {
    let limit = Timespec::try_from(STALL).ok();
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref())) == Ok(1)
}
