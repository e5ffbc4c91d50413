//! Files as NVMe controllers, for virtual machines and SPDK.
//!
//! This process listens, and passes each host's messages to the daemon. It also holds what the next
//! daemon needs to carry on. Commands and their data do not come through it.
//!
//! ```no_run
//! use std::os::fd::AsFd;
//!
//! use byway::disk::{Listener, Shape};
//!
//! let file = byway::Runtime::new()?.options().read(true).write(true).open("/srv/vm.img")?;
//! let shape = Shape::new(file.metadata()?.len());
//! let (stop, _stopper) = std::io::pipe()?;
//! Listener::bind("/run/user/1000/vm.sock", 0o600)?
//!     .run(stop.as_fd(), |host| file.attach_disk(shape, host))?;
//! # std::io::Result::Ok(())
//! ```

mod descriptors;
mod host;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

pub use byway_nvme::disk::Shape;
use byway_os::socket::SocketName;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::host::Proxy;
pub use self::host::{Connection, Host};

/// A disk's vfio-user socket, which is removed on drop.
#[derive(Debug)]
pub struct Listener {
    _name: SocketName,
    socket: UnixListener,
    /// The link to the present host's controller.
    link: Mutex<Option<UnixStream>>,
}

impl Listener {
    /// Listens at `path`. Whoever `mode` lets connect has the disk, whatever its file's permissions.
    /// A socket that a dead process left there is replaced, and nothing else is.
    pub fn bind(path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let socket = byway_os::socket::listen(path.as_ref(), mode)?;
        Ok(Self {
            _name: SocketName::new(&std::path::absolute(path)?)?,
            socket,
            link: Mutex::default(),
        })
    }

    /// Gives each host to `attach`, until `stop` is readable. While there is one, others are
    /// disconnected.
    ///
    /// While `attach` fails with [`NotConnected`](io::ErrorKind::NotConnected), the host waits and
    /// it is called again. Any other error turns a new host away. A host that loses its daemon is
    /// given to `attach` again until that succeeds, and its I/O then goes on.
    pub fn run(
        &self,
        stop: BorrowedFd<'_>,
        mut attach: impl FnMut(&Host<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        while !ready([stop, self.socket.as_fd()].map(|fd| (fd, PollFlags::IN)), None)[0] {
            let host = self.socket.accept()?.0;
            let proxy = Proxy::new(&host, &self.link)?;
            std::thread::scope(|scope| {
                let watch = || {
                    self.refuse_others(stop, &host);
                    host.shutdown(Shutdown::Both)
                };
                std::thread::Builder::new().spawn_scoped(scope, watch)?;
                proxy.run(&mut attach);
                *self.link.lock() = None;
                host.shutdown(Shutdown::Both)
            })?;
        }
        Ok(())
    }

    /// Has [`run`](Self::run) give the present host to `attach` again, once its commands in flight
    /// have ended. If the disk then has another size, the host is told.
    pub fn reattach(&self) {
        if let Some(link) = &*self.link.lock() {
            _ = link.shutdown(Shutdown::Both);
        }
    }

    /// Returns when `host` has left, or `stop` is readable.
    fn refuse_others(&self, stop: BorrowedFd<'_>, host: &UnixStream) {
        let (listener, left) = (self.socket.as_fd(), (host.as_fd(), PollFlags::RDHUP));
        // `poll` looks in this order, so it never reports a host's successor without its departure.
        while ready([(listener, PollFlags::IN), left, (stop, PollFlags::IN)], None)[1..]
            == [false; 2]
        {
            if self.socket.accept().is_err() {
                // With no descriptor to spare, the other host waits instead.
                ready([left, (stop, PollFlags::IN)], None);
            }
        }
    }
}

/// Waits for any of the events, and says which have come. A signal or a lack of memory only delays it.
fn ready<const N: usize>(
    events: [(BorrowedFd<'_>, PollFlags); N],
    timeout: Option<Duration>,
) -> [bool; N] {
    let mut fds = events.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    while poll(&mut fds, timeout.as_ref()).is_err() {}
    fds.map(|fd| !fd.revents().is_empty())
}
