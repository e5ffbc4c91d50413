//! The gate's own process.

use std::io::{self, PipeReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;

use byway_nvme::control;
use byway_os::socket;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::AtFlags;
use rustix::io::Errno;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::locks::Keeper;
use super::{Message, becomes_readable};
use crate::file::MTIME_NOW;
use crate::sys::fanotify::{self, Opener};
use crate::sys::process;

/// The program name that tells the process its job.
pub const NAME: &std::ffi::CStr = c"byway-gate";
const MAX_THREADS: usize = 256;
/// How long a spare thread waits for an event before it ends.
const IDLE_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub fn is_gate() -> bool {
    std::env::args_os().next().is_some_and(|name| name.as_encoded_bytes() == NAME.to_bytes())
}

/// The first call in the `main` of a program that starts a [`Daemon`](crate::Daemon), which runs
/// that program again as its gates. In a gate this never returns; elsewhere it does nothing.
pub fn be_gate_if_asked() {
    if is_gate() {
        std::process::exit(run().is_err().into());
    }
}

/// The connection to the daemon.
pub struct Daemon {
    socket: UnixStream,
    sending: Mutex<()>,
}

impl Daemon {
    pub(super) fn send(&self, message: &Message, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let _sending = self.sending.lock();
        control::send(&self.socket, message, fds)
    }
}

fn run() -> io::Result<()> {
    process::block_signals();
    rustix::thread::set_name(NAME)?;
    // A stopped gate would otherwise keep the group, with no daemon left to continue it.
    set_parent_process_death_signal(Some(Signal::CONT))?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut fds = Vec::new();
    socket::receive(&socket, &mut [0], &mut fds)?;
    let [group, dir, stamps] = fds.try_into().map_err(|_| Errno::MFILE)?;
    let daemon = Arc::new(Daemon { socket, sending: Mutex::default() });
    let (_open, closed) = mpsc::channel();
    let (keeper, (ended, running)) = (Keeper::new(Arc::clone(&daemon)), io::pipe()?);
    let (threads, idle) = Default::default();
    let (daemon_link, locks) = (Arc::clone(&daemon), Arc::clone(&keeper));
    Arc::new(Group { group, dir, daemon: daemon_link, keeper: locks, ended, threads, idle, _open })
        .add_thread()?;
    let stamper = thread::Builder::new().spawn(|| set_mtimes(stamps.into()))?;
    let (running, mut links) = (Arc::new(running), Vec::new());
    while daemon.send(&Message::Alive, &[]).is_ok()
        && socket::receive(&daemon.socket, &mut [0], &mut links).is_ok()
    {
        links.drain(..).for_each(|link| keeper.accept(link, Arc::clone(&running)));
    }
    drop(running);
    let _ = closed.recv();
    let _ = daemon.socket.shutdown(Shutdown::Both);
    let _ = stamper.join();
    Ok(())
}

fn set_mtimes(mut requests: UnixStream) {
    let mut files = Vec::new();
    while socket::receive(&requests, &mut [0], &mut files).is_ok() {
        let result = files
            .pop()
            .ok_or(Errno::MFILE)
            .and_then(|file| rustix::fs::utimensat(file, c"", &MTIME_NOW, AtFlags::EMPTY_PATH));
        let _ = requests.write_all(&[result.err().map_or(0, |errno| errno.raw_os_error() as u8)]);
    }
}

/// The fanotify group, which closes when the last thread that answers it has ended.
struct Group {
    group: OwnedFd,
    dir: OwnedFd,
    daemon: Arc<Daemon>,
    keeper: Arc<Keeper>,
    /// Hangs up once the daemon has gone and all locks have been returned.
    ended: PipeReader,
    threads: AtomicUsize,
    idle: AtomicUsize,
    _open: mpsc::Sender<()>,
}

impl Group {
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let group = Arc::clone(self);
        thread::Builder::new()
            .spawn(move || {
                group.threads.fetch_add(1, SeqCst);
                group.idle.fetch_add(1, SeqCst);
                group.answer();
                group.threads.fetch_sub(1, SeqCst);
            })
            .map(drop)
    }

    fn answer(self: &Arc<Self>) {
        loop {
            let mut fds =
                [PollFd::new(&self.ended, PollFlags::IN), PollFd::new(&self.group, PollFlags::IN)];
            if poll(&mut fds, Some(&IDLE_TIMEOUT)) == Ok(0) {
                let retire = |idle| (idle > 1).then(|| idle - 1);
                if self.idle.fetch_update(SeqCst, SeqCst, retire).is_ok() {
                    return;
                }
                continue;
            } else if !fds[0].revents().is_empty() {
                return;
            } else if self.has_shut_down() {
                // Reading the event would fail to open the file, and so give its opener `EPERM`.
                let _ = self.daemon.send(&Message::Shutdown, &[]);
                return;
            }
            // This thread may wait for a lease, and other files' openers must not.
            if self.idle.fetch_sub(1, SeqCst) == 1 && self.threads.load(SeqCst) < MAX_THREADS {
                let _ = self.add_thread();
            }
            fanotify::allow_next(self.group.as_fd(), |opener| self.prepare(opener));
            self.idle.fetch_add(1, SeqCst);
        }
    }

    fn prepare(self: &Arc<Self>, Opener { file, pid, is_exec }: Opener<'_>) {
        let Ok(inode) = rustix::fs::fstat(file).map(|status| status.st_ino) else { return };
        if let Some(table) = self.keeper.table(inode).filter(|_| pid != std::process::id()) {
            // Returning locks opens the file, which another thread must allow, however many wait here.
            self.threads.fetch_sub(1, SeqCst);
            if self.idle.load(SeqCst) == 0 {
                let _ = self.add_thread();
            }
            table.on_open();
            self.threads.fetch_add(1, SeqCst);
        }
        if is_exec {
            let _ = self.announce_exec(inode);
        }
    }

    /// ext4 and XFS both check for a shutdown before they look for an attribute.
    fn has_shut_down(&self) -> bool {
        rustix::fs::fgetxattr(&self.dir, c"trusted.byway", &mut [0u8; 0][..]) == Err(Errno::IO)
    }

    /// Lets the daemon give up the write access that it has for clients that have exited.
    fn announce_exec(&self, inode: u64) -> io::Result<()> {
        let (reader, writer) = io::pipe()?;
        self.daemon.send(&Message::Exec(inode), &[writer.as_fd()])?;
        drop(writer);
        becomes_readable(reader);
        Ok(())
    }
}
