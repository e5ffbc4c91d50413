//! Keeps a routed disk's function running.
//!
//! Every change goes the same way: the function ends, the router drains, the guest's commands wait, and
//! a new function opens the files as they now are. That covers a crash, a new classifier, and a command
//! that borrows the disk to take a snapshot or add a mirror.

use std::io;
use std::io::ErrorKind::{InvalidInput, NotConnected, QuotaExceeded, ResourceBusy};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway::Runtime;
use byway::disk::{Connection, Host, Shape};
use byway_nvme::control::{self, Request};
use byway_nvme::disk::Source;
use byway_nvme::notify::Routing;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::process::{Launch, Report};
use super::{Classifier, confine};
use crate::DiskOptions;
use crate::disk::claim::Claim;
use crate::disk::lending::{Lender, Terms};
use crate::disk::recipe::{Recipe, locate};

/// How long a function may take to open its disk, and to flush and end.
const PATIENCE: Duration = Duration::from_secs(60);
/// A function that ends sooner than this has not recovered.
const STEADY: Duration = Duration::from_secs(1);
/// How many of those in a row make the supervisor give up. The waits between them add up to 10 s.
const MAX_RESTARTS: u32 = 10;
/// How often to look for a daemon that is down.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

struct Process {
    child: Child,
    socket: UnixStream,
    started: Instant,
}

/// A routed disk, which lasts as long as this does, and its function.
pub struct Supervisor {
    /// The connection that owns the routed disk, and one that no host can keep busy.
    runtime: Runtime,
    watcher: Runtime,
    launch: Launch,
    program: Command,
    /// The function has none of the locks, since they must stand while there is no function.
    claim: Claim,
    lender: Option<Lender>,
    /// The size that hosts are to be told.
    bytes: Arc<AtomicU64>,
    process: Option<Process>,
    restarts: u32,
}

impl Supervisor {
    /// Unlocks the disk, makes a routed disk on a connection of its own to `daemon`, and starts its function:
    /// `program`, which must call [`run_function`](super::run_function).
    pub fn start(
        daemon: &Path,
        disk: &Path,
        options: &DiskOptions,
        program: Command,
        classifier: Classifier,
    ) -> io::Result<Self> {
        if options.secret.is_some() {
            confine::hide_memory()?;
        }
        let (runtime, disk) = (Runtime::connect(daemon)?, locate(disk)?);
        let recipe = Recipe::new(&runtime, &disk, options)?;
        let watcher = Runtime::connect(daemon)?;
        let claim = recipe.claim(&watcher)?;
        let lender = recipe.writable.then(|| Lender::new(&disk)).transpose()?;
        let mut token = [0; 16];
        rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())?;
        let launch = Launch {
            daemon: daemon.into(),
            token: u128::from_le_bytes(token),
            recipe,
            classifier,
            shape: None,
        };
        let mut supervisor = Self {
            runtime,
            watcher,
            launch,
            program,
            claim,
            lender,
            bytes: Arc::default(),
            process: None,
            restarts: 0,
        };
        supervisor.create()?;
        supervisor.spawn().map(|()| supervisor)
    }

    /// The disk as its functions present it. A caller may fill in the fields that are not theirs to say.
    pub fn shape(&self) -> Shape {
        self.launch.shape.expect("a function has started")
    }

    /// What gives the disk to a host, for [`Listener::run`](byway::disk::Listener::run) on another thread.
    /// The size in `shape` follows the disk's.
    pub fn attacher(&self, shape: Shape) -> impl Fn(&Host<'_>) -> io::Result<()> + Send + use<> {
        let (runtime, bytes) = (self.runtime.clone(), Arc::clone(&self.bytes));
        let request = move || Request::Disk {
            source: Source::Routed,
            shape: shape.resized(bytes.load(Relaxed)),
        };
        move |host| match runtime.as_ref().call(&request(), &host.sockets()) {
            // The daemon is down, has not been told of the disk yet, or still has the last host's commands.
            Err(error) if !matches!(error.kind(), ResourceBusy | InvalidInput | QuotaExceeded) => {
                Err(NotConnected.into())
            }
            result => result.map(drop),
        }
    }

    /// The id of the function's process, while there is one.
    pub fn function_id(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.child.id())
    }

    /// Restarts the function and lends out the disk as needed, until `event` is readable. While the
    /// daemon is down, it waits. It fails if the function cannot be kept running. It calls `grown`
    /// when the disk has grown.
    pub fn run_until(&mut self, event: BorrowedFd<'_>, grown: impl Fn()) -> io::Result<()> {
        loop {
            if self.process.is_none() && self.is_routed() {
                let before = self.shape().bytes;
                self.revive()?;
                if self.shape().bytes != before {
                    grown();
                }
            }
            let retry = self.process.is_none().then_some(&RETRY);
            let function = self.process.as_ref().map_or(event, |process| process.socket.as_fd());
            let borrowers = self.lender.as_ref().map_or(event, Lender::as_fd);
            let mut fds =
                [event, function, borrowers].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, retry))?;
            let [event, ended, wanted] = fds.map(|fd| !fd.revents().is_empty());
            if event {
                return Ok(());
            } else if ended {
                let steady =
                    self.process.as_ref().is_some_and(|process| process.started.elapsed() > STEADY);
                self.restarts = if steady { 0 } else { self.restarts + 1 };
                let how = self.stop()?;
                tracing::warn!(
                    "the disk's function has ended ({how}); requests wait for a new one"
                );
            } else if wanted
                && let Some(mut borrower) = self.lender.as_ref().and_then(Lender::accept)
            {
                self.stop()?;
                borrower.lend(Terms::Change);
                // If this fails, so does the next function's start, which says why.
                _ = self.renew_claim();
            }
        }
    }

    /// Switches to another classifier. Requests wait for the moment that it takes. If the daemon refuses
    /// the new one, the old one stays.
    pub fn replace_classifier(&mut self, classifier: Classifier) -> io::Result<()> {
        self.stop()?;
        let old = std::mem::replace(&mut self.launch.classifier, classifier);
        self.spawn().inspect_err(|_| self.launch.classifier = old)
    }

    /// Has the function flush the disk and end. Dropping does the same, but reports nothing.
    pub fn finish(mut self) -> io::Result<()> {
        match self.process.take().map(Process::end).transpose()? {
            Some(status) if !status.success() => {
                Err(io::Error::other(format!("the disk's function could not close it ({status})")))
            }
            _ => Ok(()),
        }
    }

    fn create(&self) -> io::Result<()> {
        self.runtime
            .as_ref()
            .call(&Request::Routing(Routing::Create(self.launch.token)), &[])
            .map(drop)
    }

    fn await_vacancy(&self) -> io::Result<()> {
        self.watcher
            .as_ref()
            .call(&Request::Routing(Routing::AwaitVacancy(self.launch.token)), &[])
            .map(drop)
    }

    /// Whether the daemon has the routed disk, which a new daemon is given here.
    fn is_routed(&self) -> bool {
        self.await_vacancy().or_else(|_| self.create()).is_ok()
    }

    /// Makes one attempt to start the function, later after each failure.
    fn revive(&mut self) -> io::Result<()> {
        let give_up =
            |cause| io::Error::other(format!("cannot keep the disk's function running: {cause}"));
        if self.restarts >= MAX_RESTARTS {
            return Err(give_up("it keeps ending".into()));
        }
        std::thread::sleep(Duration::from_millis(10) * ((1 << self.restarts) - 1));
        self.spawn().or_else(|error| {
            self.restarts += 1;
            if self.restarts < MAX_RESTARTS { Ok(()) } else { Err(give_up(error.to_string())) }
        })
    }

    fn renew_claim(&mut self) -> io::Result<()> {
        self.launch.recipe.renew(&self.watcher, &mut self.claim)
    }

    fn spawn(&mut self) -> io::Result<()> {
        self.renew_claim()?;
        let (socket, theirs) = UnixStream::pair()?;
        // In a group of its own it misses the terminal's signals, and is stopped in good order.
        let child = self.program.stdin(OwnedFd::from(theirs)).process_group(0).spawn();
        // That closes our copy of its end, so that we hear of its death.
        let program = self.program.stdin(Stdio::null()).get_program();
        let child = child.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {program:?}: {error}"))
        })?;
        let socket =
            &self.process.insert(Process { child, socket, started: Instant::now() }).socket;
        let report = socket.set_read_timeout(Some(PATIENCE)).and_then(|()| {
            socket.set_write_timeout(Some(PATIENCE))?;
            self.launch.send(socket, self.lender.as_ref().map(Lender::as_fd))?;
            control::receive::<Report>(socket, 1 << 20)
        });
        if let Ok((Ok(shape), _)) = report {
            self.launch.shape.get_or_insert(shape).bytes = shape.bytes;
            self.bytes.store(shape.bytes, Relaxed);
            return Ok(());
        }
        let how = self.stop()?;
        let why = report.ok().and_then(|(report, _)| report.err());
        Err(io::Error::other(
            why.unwrap_or_else(|| format!("the disk's function ended before it was ready ({how})")),
        ))
    }

    /// Ends the function if there is one, waits until none of its I/O can land, and says how it ended.
    fn stop(&mut self) -> io::Result<String> {
        let status = self.process.take().map(Process::end).transpose()?;
        // If this fails, the daemon that had the I/O is gone, and the function is not to blame.
        if self.await_vacancy().is_err() {
            self.restarts = 0;
        }
        Ok(status.map(|status| status.to_string()).unwrap_or_default())
    }
}

impl Process {
    fn end(mut self) -> io::Result<std::process::ExitStatus> {
        _ = self.socket.shutdown(Shutdown::Write);
        let exit = rustix::process::pidfd_open(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::PidfdFlags::empty(),
        )?;
        let timeout = Timespec { tv_sec: PATIENCE.as_secs() as i64, tv_nsec: 0 };
        if rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&timeout))
        })? == 0
        {
            self.child.kill()?;
        }
        self.child.wait()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        _ = self.process.take().map(Process::end);
    }
}
