//! A client's disk: a controller for someone else, a virtual machine or SPDK.
//!
//! The host gets a PASID of its own, whose only window is onto the disk's file.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use byway_iommu_model::{Access, Pasid};
use byway_nvme::disk::{Shape, Source};
use byway_nvme::vendor::{Handle, WindowId};
use byway_nvme_emu::{Client, Namespaces, OpCounts};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::Session;
use super::running::Running;
use crate::daemon::Shared;
use crate::error::Refusal;
use crate::file::ClientFile;

/// A host that has the disk, or was the last to.
#[derive(Debug)]
struct Host {
    source: Source,
    window: WindowId,
    controller: Running,
}

/// The hosts of one client's disk, who come one at a time.
#[derive(Debug, Default)]
pub struct Hosts {
    present: Option<Host>,
    past_ops: OpCounts,
}

impl Hosts {
    pub fn client(&self) -> Option<Arc<Client>> {
        self.present.as_ref().map(|host| Arc::clone(&host.controller.client))
    }

    pub fn ops(&self) -> OpCounts {
        self.past_ops + self.client().map(|client| client.ops()).unwrap_or_default()
    }
}

impl Session {
    /// Starts a controller on the connection in `fds`.
    pub(super) fn attach_disk(
        &self,
        shared: &Arc<Shared>,
        source: Source,
        shape: Shape,
        fds: &[OwnedFd],
    ) -> Result<(), Refusal> {
        shape.check().map_err(|why| Refusal::new(Errno::INVAL, why))?;
        let socket = fds.first().filter(|fd| is_unix_stream(fd));
        let socket = socket.ok_or(Refusal::new(Errno::NOTSOCK, "a host needs a UNIX stream"))?;
        let socket = UnixStream::from(socket.try_clone()?);
        if self.disk.lock().present.as_ref().is_some_and(|host| !has_left(&host.controller.socket))
        {
            return Err(Refusal::new(Errno::BUSY, "another host has the disk"));
        }
        // A routed host's commands may wait for a function that only this client's next requests start.
        let lingers =
            |host: &Host| matches!(host.source, Source::Routed) && !host.controller.ends_soon();
        if self.disk.lock().present.as_ref().is_some_and(lingers) {
            return Err(Refusal::new(Errno::AGAIN, "the last host's commands have not ended"));
        }
        self.detach_disk(shared, |_| true);

        let (device, budgets) = (&shared.files.device, self.tenant.controllers.clone());
        let pasid = device.new_pasid();
        let (handle, router) = match source {
            Source::File(window) => (self.lend(shared, window, pasid, &shape)?, None),
            // The host gets no window at all: zero is never one.
            Source::Routed => {
                (Handle { nsid: 0, window: WindowId(0) }, Some(self.routing.disk()?.id()))
            }
        };
        let controller = device
            .new_client(pasid, Namespaces::Disk { handle, shape }, budgets)
            .inspect(|client| router.into_iter().for_each(|router| client.route_through(router)))
            .and_then(|client| Running::start(shared, client, socket))
            .inspect_err(|_| self.withdraw(shared, handle.window))?;
        self.disk.lock().present = Some(Host { source, window: handle.window, controller });
        Ok(())
    }

    /// Gives `pasid` a window onto the file of one of ours, with no right that ours lacks.
    fn lend(
        &self,
        shared: &Shared,
        window: WindowId,
        pasid: Pasid,
        shape: &Shape,
    ) -> Result<Handle, Refusal> {
        let (file, flags) = self.file(window)?;
        let mode = flags & (OFlags::ACCMODE | OFlags::APPEND);
        if mode != OFlags::RDWR && !(shape.read_only && mode == OFlags::RDONLY) {
            return Err(Refusal::new(
                Errno::BADF,
                "the file is not open for all that the disk does",
            ));
        }
        let access = Access::READ.with(Access::WRITE, !shape.read_only);
        let (mapping, state) = (Arc::clone(&file.mapping), Arc::clone(&file.shared));
        let inode = file.inode;
        let kernel = Box::new(ClientFile {
            file,
            client: Arc::clone(&self.credentials),
            needs_lease: Arc::default(),
        });
        let handle =
            shared.files.device.open(pasid, access, mapping, state, kernel).ok_or(Errno::NFILE)?;
        self.account(shared, pasid, handle, inode);
        Ok(handle)
    }

    /// Disconnects the host if its disk's source is `going`, and waits for its commands in flight.
    pub(super) fn detach_disk(&self, shared: &Shared, going: impl FnOnce(Source) -> bool) {
        let Some(host) = self.disk.lock().present.take_if(|host| going(host.source)) else {
            return;
        };
        let client = Arc::clone(&host.controller.client);
        drop(host.controller);
        self.withdraw(shared, host.window);
        let mut hosts = self.disk.lock();
        hosts.past_ops = hosts.past_ops + client.ops();
    }
}

fn is_unix_stream(fd: &OwnedFd) -> bool {
    sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
        && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
}

fn has_left(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}
