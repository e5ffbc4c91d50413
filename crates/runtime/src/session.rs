//! One connection to one run of the daemon.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use byway_nvme::control::{self, Reply, Request};
use byway_nvme::host::Driver;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::functions::Loaded;
use crate::interpose::keep;
use crate::sys::Owner;

/// How long a daemon may take to greet us, and to answer anything else, before we do without it.
const GREETING_PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(30);

/// A connection. Once it has ended it stays ended, and the runtime makes another.
#[derive(Debug)]
pub struct Session {
    /// Never zero, and below 2^24.
    pub serial: u32,
    pub owner: Owner,
    /// The `st_dev` of each served volume.
    devices: Vec<u64>,
    losses: Option<OwnedFd>,
    socket: UnixStream,
    turn: Mutex<()>,
    driver: Mutex<Option<Driver>>,
    pub functions: Mutex<Loaded>,
    kick: OnceLock<OwnedFd>,
    ended: AtomicBool,
}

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
    pub fn connect(path: &Path) -> io::Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let mut session = Self {
            serial: SERIAL.fetch_add(1, Relaxed) % 0xff_ffff + 1,
            owner: Owner::this_process(),
            devices: Vec::new(),
            losses: None,
            socket: keep(UnixStream::connect(path)?)?,
            turn: Mutex::default(),
            driver: Mutex::default(),
            functions: Mutex::default(),
            kick: OnceLock::new(),
            ended: AtomicBool::new(false),
        };
        session.socket.set_read_timeout(Some(GREETING_PATIENCE))?;
        match session.call(&Request::Hello(control::VERSION), &[])? {
            (Reply::Welcome { devices }, mut fds) => {
                session.devices = devices;
                session.losses = fds.pop().map(keep).transpose()?;
            }
            (other, _) => return Err(unexpected(&other)),
        }
        session.socket.set_read_timeout(Some(PATIENCE))?;
        Ok(session)
    }

    /// A number that changes whenever the daemon finds that the file has lost a write.
    pub fn losses(&self, counter: byway_nvme::losses::CounterId) -> Option<u32> {
        counter.read(self.losses.as_ref()?.as_fd()).ok()
    }

    pub fn serves(&self, device: u64) -> bool {
        self.devices.contains(&device)
    }

    /// As far as we have heard.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.owner.is_this_process() && !self.ended.load(Relaxed)
    }

    /// Sends a request, and returns the reply unless that is an error.
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        if !self.is_alive() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let _turn = self.turn.lock();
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
    pub fn with_driver<T>(
        &self,
        action: impl FnOnce(&mut Driver) -> io::Result<T>,
    ) -> io::Result<T> {
        if !self.is_alive() {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let mut driver = self.driver.lock();
        let driver = match &mut *driver {
            Some(driver) => driver,
            // A connection gets one controller, so one that fails to start ends the connection.
            none => none.insert(self.start_driver().inspect_err(|_| self.end())?),
        };
        action(driver).inspect_err(|error| {
            if matches!(
                error.kind(),
                io::ErrorKind::UnexpectedEof
                    | io::ErrorKind::BrokenPipe
                    | io::ErrorKind::ConnectionReset
            ) {
                self.end();
            }
        })
    }

    fn start_driver(&self) -> io::Result<Driver> {
        let fds = self.call(&Request::Controller, &[])?.1;
        let [socket, kick] = fds.try_into().map_err(|_| rustix::io::Errno::MFILE)?;
        let (socket, kick) = (keep(socket)?, keep(kick)?);
        self.kick.get_or_init(|| kick);
        Driver::new(socket.into())
    }

    /// Wakes the pollers of this client's parked queues.
    #[cold]
    pub fn kick(&self) {
        self.kick.get().map(|kick| rustix::io::write(kick, &1u64.to_ne_bytes()));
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
