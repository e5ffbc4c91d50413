//! Files as NVMe controllers, for virtual machines and SPDK.
//!
//! This process listens, and hands each connection to the daemon. It takes no part in the I/O.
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

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use byway_client::RECONNECT_AFTER;
pub use byway_nvme::disk::Shape;
use byway_os::socket::SocketName;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A disk's vfio-user socket, which is removed on drop.
#[derive(Debug)]
pub struct Listener {
    _name: SocketName,
    socket: UnixListener,
}

impl Listener {
    /// Listens at `path`. Whoever `mode` lets connect has the disk, whatever its file's permissions.
    /// A socket that a dead process left there is replaced, and nothing else is.
    pub fn bind(path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let socket = byway_os::socket::listen(path.as_ref(), mode)?;
        Ok(Self { _name: SocketName::new(&std::path::absolute(path)?)?, socket })
    }

    /// Gives each connection to `attach`, until `stop` is readable.
    ///
    /// While `attach` fails with [`NotConnected`](io::ErrorKind::NotConnected), the host waits and
    /// it is called again. Any other error turns that host away.
    pub fn run(
        &self,
        stop: BorrowedFd<'_>,
        mut attach: impl FnMut(&UnixStream) -> io::Result<()>,
    ) -> io::Result<()> {
        let retry = Timespec::try_from(RECONNECT_AFTER).map_err(io::Error::other)?;
        let mut waiting: Option<UnixStream> = None;
        loop {
            let other = match &waiting {
                Some(host) => PollFd::new(host, PollFlags::RDHUP),
                None => PollFd::new(&self.socket, PollFlags::IN),
            };
            let mut fds = [PollFd::from_borrowed_fd(stop, PollFlags::IN), other];
            rustix::io::retry_on_intr(|| poll(&mut fds, waiting.as_ref().map(|_| &retry)))?;
            let [stopped, stirred] = fds.map(|fd| !fd.revents().is_empty());
            let host = match waiting.take() {
                _ if stopped => return Ok(()),
                Some(_) if stirred => continue,
                Some(host) => host,
                None => self.socket.accept()?.0,
            };
            if attach(&host).is_err_and(|error| error.kind() == io::ErrorKind::NotConnected) {
                waiting = Some(host);
            }
        }
    }
}
