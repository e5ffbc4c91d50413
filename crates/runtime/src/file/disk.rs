//! Handing a disk's host to the daemon.

use std::io::{self, ErrorKind};

use byway_nvme::control::Request;
use byway_nvme::disk::{Shape, Source};
use byway_route::{Reason, Route};

use super::File;
use crate::disk::Connection;

impl File {
    /// Has the daemon serve this file as an NVMe controller to `host`, a vfio-user connection,
    /// until the host leaves, the file is closed or the daemon stops. See [`disk`](crate::disk).
    ///
    /// A [`Runtime`](crate::Runtime) serves one host at a time, and a second gets
    /// [`ResourceBusy`](ErrorKind::ResourceBusy). With no daemon the error is
    /// [`NotConnected`](ErrorKind::NotConnected), and for a file that the daemon does not serve,
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub fn attach_disk(&self, shape: Shape, host: &impl Connection) -> io::Result<()> {
        if let Some(window) = self.binding().lend()? {
            let request = Request::Disk { source: Source::File(window.key.handle().window), shape };
            return match window.session.call(&request, &host.sockets()) {
                Err(_) if !window.session.is_alive() => Err(ErrorKind::NotConnected.into()),
                result => result.map(drop),
            };
        }
        Err(match self.route() {
            Route::Direct | Route::Kernel(Reason::NoDaemon) => {
                io::Error::new(ErrorKind::NotConnected, Reason::NoDaemon)
            }
            Route::Kernel(reason) => io::Error::new(ErrorKind::Unsupported, reason),
        })
    }
}
