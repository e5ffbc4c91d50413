//! Handing a disk's host to the daemon.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use byway_nvme::control::{Reason, Request, Route};
use byway_nvme::disk::{Shape, Source};

use super::binding::Server;
use super::{File, Kind};

impl File {
    /// The file's window in the daemon, if it has one. For `byway-functions`.
    #[doc(hidden)]
    pub fn window(&self) -> Option<byway_nvme::vendor::Handle> {
        let Kind::Bound(binding) = &self.0.kind else { return None };
        self.keep_remote();
        let Server::Remote(_, handle) = binding.server().ok()? else { return None };
        Some(handle)
    }

    /// Has the daemon serve this file as an NVMe controller to `host`, a vfio-user connection,
    /// until the host leaves, the file is closed or the daemon stops. See [`disk`](crate::disk).
    ///
    /// A [`Runtime`](crate::Runtime) serves one host at a time, and a second gets
    /// [`ResourceBusy`](ErrorKind::ResourceBusy). With no daemon the error is
    /// [`NotConnected`](ErrorKind::NotConnected), and for a file that the daemon does not serve,
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub fn attach_disk(&self, shape: Shape, host: &UnixStream) -> io::Result<()> {
        self.keep_remote();
        // This also brings the file back to a daemon that has been restarted.
        let route = self.route();
        if let Kind::Bound(binding) = &self.0.kind
            && let Server::Remote(session, handle) = binding.server()?
        {
            let request = Request::Disk { source: Source::File(handle.window), shape };
            return match session.call(&request, &[host.as_fd()]) {
                Err(_) if !session.is_alive() => Err(ErrorKind::NotConnected.into()),
                result => result.map(drop),
            };
        }
        Err(match route {
            Route::Direct | Route::Kernel(Reason::NoDaemon) => {
                io::Error::new(ErrorKind::NotConnected, Reason::NoDaemon)
            }
            Route::Kernel(reason) => io::Error::new(ErrorKind::Unsupported, reason),
        })
    }
}
