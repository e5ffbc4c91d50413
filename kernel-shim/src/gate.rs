//! Makes outsiders wait at `open` until the lease is released, even those that pass `O_NONBLOCK`
//! and would otherwise fail on it. Every open is allowed.
//!
//! The kernel denies an open whose event it cannot deliver, because the reader has no free
//! descriptor or is stopped or killed while it waits for the lease. So the reader is a process of
//! its own, which holds nothing else and outlives the daemon until its last event is answered.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;

use crate::sys::{fanotify, process};

/// The program name that tells the process its job.
const NAME: &std::ffi::CStr = c"byway-gate";
const MAX_THREADS: usize = 256;
/// How long an extra thread waits for an event before it ends.
const EXTRA_LIFE: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// A fanotify group and the process that answers it.
#[derive(Debug)]
pub struct Gate {
    group: OwnedFd,
    socket: UnixStream,
    process: Mutex<Child>,
}

impl Gate {
    pub fn start() -> io::Result<Self> {
        if is_gate() {
            return Err(io::Error::other("`main` must begin with `be_gate_if_asked`"));
        }
        let (group, (socket, theirs)) = (fanotify::new_group()?, UnixStream::pair()?);
        let process = Command::new("/proc/self/exe")
            .arg0(&*NAME.to_string_lossy())
            .current_dir("/")
            // Signals for the daemon's group, such as the terminal's, pass it by.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(group.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        let gate = Self { group, socket, process: process.into() };
        (&gate.socket).read_exact(&mut [0])?;
        Ok(gate)
    }

    pub fn set_mark(&self, file: BorrowedFd<'_>, marked: bool) -> rustix::io::Result<()> {
        fanotify::set_mark(self.group.as_fd(), file, marked)
    }

    /// Adds a thread if all are waiting for leases, so that other files' openers need not.
    pub fn unblock(&self) {
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Ends the process and waits for it, which takes until no opener is waiting for a lease.
    pub fn stop(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.process.lock().wait();
    }
}

/// Readable once the process has ended.
impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Gate {
    /// When the group closes, the kernel allows whatever still waits.
    fn drop(&mut self) {
        self.stop();
    }
}

fn is_gate() -> bool {
    std::env::args_os().next().is_some_and(|name| name.as_encoded_bytes() == NAME.to_bytes())
}

/// The first call in the `main` of a program that starts a [`Daemon`](crate::Daemon), which runs
/// that program again as its gate. In the gate this never returns; elsewhere it does nothing.
pub fn be_gate_if_asked() {
    if is_gate() {
        std::process::exit(answer_opens().is_err().into());
    }
}

fn answer_opens() -> io::Result<()> {
    process::block_signals();
    rustix::thread::set_name(NAME)?;
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let group = io::stdout();
    let (threads, busy) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let listen = |life: Option<&Timespec>| {
        loop {
            let mut fds =
                [PollFd::new(&daemon, PollFlags::RDHUP), PollFd::new(&group, PollFlags::IN)];
            if poll(&mut fds, life) == Ok(0) || !fds[0].revents().is_empty() {
                threads.fetch_sub(1, SeqCst);
                return;
            }
            busy.fetch_add(1, SeqCst);
            fanotify::allow_next(group.as_fd());
            busy.fetch_sub(1, SeqCst);
        }
    };
    thread::scope(|scope| {
        let add_thread = |life| {
            let added = thread::Builder::new().spawn_scoped(scope, move || listen(life));
            added.map(|_| threads.fetch_add(1, SeqCst))
        };
        add_thread(None)?;
        (&daemon).write_all(&[0])?;
        while (&daemon).read(&mut [0; 64])? > 0 {
            if (threads.load(SeqCst)..MAX_THREADS).contains(&busy.load(SeqCst)) {
                let _ = add_thread(Some(&EXTRA_LIFE));
            }
        }
        Ok(())
    })
}
