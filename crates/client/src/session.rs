//! One connection to one run of the daemon.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use byway_nvme::control::{self, Reply, Request, ServedVolume};
use byway_nvme::losses::CounterId;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};

use crate::fork::Owner;
use crate::functions::Loaded;
use crate::host::Driver;

/// How long the daemon may take over a request while it holds something of ours. It is then killed
/// if it stays stopped, so this is for one that is at work.
const LONG_TIMEOUT: Duration = Duration::from_secs(30);

static PLACE: OnceLock<fn(OwnedFd) -> io::Result<OwnedFd>> = OnceLock::new();

/// Has `place` see each descriptor that a session or a queue is going to keep, and give it another
/// number. The first call in a process counts.
pub fn place_descriptors(place: fn(OwnedFd) -> io::Result<OwnedFd>) {
    PLACE.get_or_init(|| place);
}

/// Takes a descriptor for good, unless the table is so full that the program may need its number.
pub(crate) fn keep(fd: OwnedFd) -> io::Result<OwnedFd> {
    let is_among_last = |limit: u64| fd.as_raw_fd() as u64 >= limit - limit / 8;
    match PLACE.get() {
        Some(place) => place(fd),
        None if getrlimit(Resource::Nofile).current.is_some_and(is_among_last) => {
            Err(rustix::io::Errno::MFILE.into())
        }
        None => Ok(fd),
    }
}

/// How much a caller needs the daemon, and so how long it waits for one that may be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// The local route will do.
    Optional,
    /// The caller has asked for the daemon by name.
    Needed,
}

impl Urgency {
    fn timeout(self) -> Duration {
        Duration::from_millis(if self == Self::Needed { 3000 } else { 500 })
    }
}

/// A connection. Once it has ended it stays ended, and the client makes another.
#[derive(Debug)]
pub struct Session {
    /// Never zero, and below 2^24.
    pub serial: u32,
    pub(crate) owner: Owner,
    /// With the count of the daemon's changes to them from before they were asked for.
    volumes: Mutex<(u32, Vec<ServedVolume>)>,
    losses: Option<OwnedFd>,
    socket: UnixStream,
    /// Held from a request to its reply. It keeps the socket's present time-out.
    exchange: Mutex<Duration>,
    driver: Mutex<Option<Driver>>,
    pub(crate) functions: Mutex<Loaded>,
    kick: OnceLock<OwnedFd>,
    /// Its windows, and its requests about disks. Without any, ending it loses nothing.
    pub(crate) holdings: AtomicU64,
    ended: AtomicBool,
}

/// The error for a reply that does not go with its request.
pub fn unexpected(reply: &Reply) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the daemon answered out of turn: {reply:?}"),
    )
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Session {
    /// Connects to the daemon at `path`.
    pub fn connect(path: &Path, urgency: Urgency) -> io::Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let socket = UnixStream::from(keep(socket)?);
        // This bounds `connect` too, which waits while a stopped daemon's backlog is full.
        socket.set_write_timeout(Some(urgency.timeout()))?;
        let address = SocketAddrUnix::new(path)?;
        rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &address))?;
        let mut session = Self {
            serial: SERIAL.fetch_add(1, Relaxed) % 0xff_ffff + 1,
            owner: Owner::this_process(),
            volumes: Mutex::default(),
            losses: None,
            socket,
            exchange: Mutex::default(),
            driver: Mutex::default(),
            functions: Mutex::default(),
            kick: OnceLock::new(),
            holdings: AtomicU64::new(0),
            ended: AtomicBool::new(false),
        };
        match session.call_with(&Request::Hello(control::VERSION), &[], urgency)? {
            (Reply::Welcome { volumes }, mut fds) => {
                session.volumes.get_mut().1 = volumes;
                session.losses = Some(keep(fds.pop().ok_or(rustix::io::Errno::MFILE)?)?);
            }
            (other, _) => return Err(unexpected(&other)),
        }
        Ok(session)
    }

    /// A number that changes whenever the daemon finds that a file has lost a write.
    pub(crate) fn lost_writes(&self, counter: CounterId) -> Option<u32> {
        counter.read(self.losses.as_ref()?.as_fd()).ok()
    }

    /// The served volume whose `st_dev` is `device`.
    pub fn volume(&self, device: u64) -> Option<ServedVolume> {
        // A forked child may have lost the lock's holder.
        if !self.owner.is_this_process() {
            return None;
        }
        let (seen, volumes) = &mut *self.volumes.lock();
        let changes = self.losses.as_ref().and_then(|it| CounterId::VOLUMES.read(it.as_fd()).ok());
        if let Some(changes) = changes.filter(|changes| changes != seen)
            && let Ok((Reply::Welcome { volumes: now }, _)) =
                self.call_with(&Request::Hello(control::VERSION), &[], Urgency::Optional)
        {
            (*seen, *volumes) = (changes, now);
        }
        volumes.iter().copied().find(|volume| volume.device == device)
    }

    /// As far as we have heard.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.owner.is_this_process() && !self.ended.load(Relaxed)
    }

    fn timeout(&self, urgency: Urgency) -> Duration {
        if self.holdings.load(Relaxed) > 0 { LONG_TIMEOUT } else { urgency.timeout() }
    }

    /// Sends a request, and returns the reply unless that is an error.
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.call_with(request, fds, Urgency::Needed)
    }

    pub(crate) fn call_with(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        urgency: Urgency,
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        if !self.is_alive() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        if matches!(request, Request::Disk { .. } | Request::Routing(_)) {
            self.holdings.fetch_add(1, Relaxed);
        }
        let mut timeout = self.exchange.lock();
        // The reply to a request that timed out could still come, and be taken for ours.
        if !self.is_alive() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let takes_long = matches!(request, Request::Status | Request::Pause { .. });
        let wanted = if takes_long { LONG_TIMEOUT } else { self.timeout(urgency) };
        // A sandbox may forbid this, and then the old time-out will do.
        if *timeout != wanted && self.socket.set_read_timeout(Some(wanted)).is_ok() {
            *timeout = wanted;
        }
        // A daemon that turns us away says why before it closes, perhaps before we have asked.
        if control::send(&self.socket, request, fds).is_err() {
            self.end();
        }
        match control::receive(&self.socket, usize::MAX) {
            Ok((Reply::Error { errno, message }, _)) => {
                Err(io::Error::new(io::Error::from_raw_os_error(errno).kind(), message))
            }
            Ok(reply) => Ok(reply),
            Err(error) => {
                self.end();
                Err(io::Error::new(
                    io::ErrorKind::ConnectionAborted,
                    format!("the daemon did not answer: {error}"),
                ))
            }
        }
    }

    /// Runs `action` on this client's controller, which is started on first use.
    pub(crate) fn with_driver<T>(
        &self,
        action: impl FnOnce(&mut Driver) -> io::Result<T>,
    ) -> io::Result<T> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        if !self.is_alive() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let mut driver = self.driver.lock();
        let driver = match &mut *driver {
            Some(driver) => driver,
            // A connection gets one controller, so one that fails to start ends the connection.
            none => none.insert(self.start_driver().inspect_err(|_| self.end())?),
        };
        // Deleting a queue waits for its commands, however long they take.
        let timeout = (self.holdings.load(Relaxed) == 0).then(|| Urgency::Needed.timeout());
        let _ = driver.link.socket().set_read_timeout(timeout);
        action(driver).inspect_err(|error| {
            if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset | WouldBlock) {
                self.end();
            }
        })
    }

    fn start_driver(&self) -> io::Result<Driver> {
        let fds = self.call_with(&Request::Controller, &[], Urgency::Optional)?.1;
        let [socket, kick] = fds.try_into().map_err(|_| rustix::io::Errno::MFILE)?;
        let (socket, kick) = (UnixStream::from(keep(socket)?), keep(kick)?);
        self.kick.get_or_init(|| kick);
        let _ = socket.set_read_timeout(Some(self.timeout(Urgency::Needed)));
        Driver::new(socket)
    }

    /// Wakes the pollers of this client's parked queues.
    #[cold]
    pub(crate) fn kick(&self) {
        if let Some(kick) = self.kick.get() {
            let _ = rustix::io::write(kick, &1u64.to_ne_bytes());
        }
    }

    /// Asks the daemon to end the connection.
    pub fn end(&self) {
        if self.owner.is_this_process() && !self.ended.swap(true, Relaxed) {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// Waits for `event` to be readable or for the daemon to close the connection, and returns
    /// whether it has closed. From then on, none of this session's commands can still take effect.
    pub fn wait(&self, event: Option<BorrowedFd<'_>>, timeout: Option<&Timespec>) -> bool {
        let closing = PollFd::new(&self.socket, PollFlags::RDHUP);
        let mut fds = [
            closing.clone(),
            event.map_or(closing, |event| PollFd::from_borrowed_fd(event, PollFlags::IN)),
        ];
        let _ = rustix::io::retry_on_intr(|| poll(&mut fds, timeout));
        let closed = !fds[0].revents().is_empty();
        if closed {
            self.ended.store(true, Relaxed);
        }
        closed
    }

    /// Whether the daemon has closed the connection by now.
    pub fn has_closed(&self) -> bool {
        self.wait(None, Some(&Timespec::default()))
    }
}
