//! A client's disk: a controller for someone else, a virtual machine or SPDK.
//!
//! The host gets a PASID of its own, whose only window is onto the disk's file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use byway_iommu_model::{Access, Pasid};
use byway_nvme::disk::{Shape, Source};
use byway_nvme::vendor::{Handle, WindowId};
use byway_nvme_emu::{Client, Namespaces, OpCounts, Process};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::running::Running;
use super::{Session, close_window, first};
use crate::daemon::Shared;
use crate::error::Refusal;
use crate::file::ClientFile;
use crate::sys::has_event;
use crate::sys::process::peer_pidfd;
use crate::tenant::Tenant;

/// A host's window. It closes as soon as the controller has ended, since other writers of the file
/// wait for that if the host has exited.
struct HostWindow(Arc<Shared>, Arc<Tenant>, WindowId);

impl Drop for HostWindow {
    fn drop(&mut self) {
        close_window(&self.0, &self.1, self.2);
    }
}

/// A host that has the disk, or was the last to.
#[derive(Debug)]
struct Host {
    source: Source,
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
    /// Starts a controller on the first connection in `fds`. A second is the host's own, if the client
    /// passes its messages on.
    pub(super) fn attach_disk(
        &self,
        shared: &Arc<Shared>,
        source: Source,
        shape: Shape,
        fds: &[OwnedFd],
    ) -> Result<(), Refusal> {
        shape.check().map_err(|why| Refusal::new(Errno::INVAL, why))?;
        if !fds.iter().all(|fd| is_unix_stream(fd.as_fd())) {
            return Err(Refusal::new(Errno::NOTSOCK, "a host needs a UNIX stream"));
        }
        let socket = UnixStream::from(first(fds)?.try_clone_to_owned()?);
        let host = fds.get(1).map_or(socket.as_fd(), AsFd::as_fd);
        let is_connected = |host: &Host| !has_event(&host.controller.socket, PollFlags::RDHUP);
        if self.disk.lock().present.as_ref().is_some_and(is_connected) {
            return Err(Refusal::new(Errno::BUSY, "another host has the disk"));
        }
        // A routed host's commands may wait for a function that only this client's next requests start.
        let lingers =
            |host: &Host| matches!(host.source, Source::Routed) && !host.controller.ends_soon();
        if self.disk.lock().present.as_ref().is_some_and(lingers) {
            return Err(Refusal::new(Errno::AGAIN, "the last host's commands have not ended"));
        }
        self.detach_disk(|_| true);

        let (device, budgets) = (&shared.files.device, self.tenant.controllers.clone());
        let pasid = device.new_pasid();
        let process = match peer_pidfd(host) {
            // The process that connected has passed the socket on, and been reaped.
            Err(Errno::SRCH | Errno::INVAL) => None,
            pidfd => Some(device.watch_process(pidfd?, Some(host.try_clone_to_owned()?))?),
        };
        if let Some(process) = &process {
            process.disconnect_at_exit(socket.try_clone()?);
        }
        let (handle, router) = match source {
            Source::File(window) => {
                (self.lend(shared, window, pasid, process.clone(), &shape)?, None)
            }
            // The host gets no window at all: zero is never one.
            Source::Routed => {
                (Handle { nsid: 0, window: WindowId(0) }, Some(self.routing.disk()?.id()))
            }
        };
        let window = HostWindow(Arc::clone(shared), Arc::clone(&self.tenant), handle.window);
        let client = device.new_client(pasid, Namespaces::Disk { handle, shape }, budgets)?;
        if let Some(router) = router {
            client.route_through(router);
        }
        if let Some(process) = process {
            client.set_process(process);
        }
        let controller = Running::start(shared, client, socket, window)?;
        self.disk.lock().present = Some(Host { source, controller });
        Ok(())
    }

    /// Gives `pasid` a window onto the file of one of ours, with no right that ours lacks.
    fn lend(
        &self,
        shared: &Shared,
        window: WindowId,
        pasid: Pasid,
        host: Option<Arc<Process>>,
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
            processes: [Arc::clone(&self.process)].into_iter().chain(host).collect(),
            needs_lease: Arc::default(),
        });
        let handle =
            shared.files.device.open(pasid, access, mapping, state, kernel).ok_or(Errno::NFILE)?;
        self.account(shared, pasid, handle, inode);
        Ok(handle)
    }

    /// Disconnects the host if its disk's source is `going`, and waits for its commands in flight.
    pub(super) fn detach_disk(&self, going: impl FnOnce(Source) -> bool) {
        let Some(host) = self.disk.lock().present.take_if(|host| going(host.source)) else {
            return;
        };
        let client = Arc::clone(&host.controller.client);
        drop(host.controller);
        let mut hosts = self.disk.lock();
        hosts.past_ops = hosts.past_ops + client.ops();
    }
}

fn is_unix_stream(fd: BorrowedFd<'_>) -> bool {
    sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
        && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
}
