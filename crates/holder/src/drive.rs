//! The drive as its holder runs it: one queue pair for the kernel, and the rest for a daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use byway_media::pci::protocol::{MAX_MESSAGE, Request, VERSION};
use byway_media::pci::queue::DriveQueue;
use byway_media::pci::status_page::StatusPage;
use byway_nvme::control;
use byway_nvme::memory::{SharedMemory, Span};
use serde::Serialize;

use crate::vfio::VfioFunction;
use crate::{Controller, Function};

const KERNEL_QUEUE: u16 = 1;
/// A message arrives whole, so only a broken peer makes the holder wait at all.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(2);

/// The one daemon that is connected, and what it has on the drive.
struct Daemon {
    socket: UnixStream,
    status: StatusPage,
    status_fd: OwnedFd,
    /// The daemon's pairs, and whether the controller still has each.
    queues: BTreeMap<u16, bool>,
    iovas: BTreeSet<u64>,
}

pub(super) struct Drive {
    /// Carries the kernel's requests.
    pub queue: DriveQueue,
    daemon: Option<Daemon>,
    resets: u32,
    /// Last, since the queues have its doorbells mapped.
    pub controller: Controller<VfioFunction>,
}

impl Drive {
    pub fn open(address: &str, timeout: Duration) -> io::Result<Self> {
        let mut controller = Controller::open(VfioFunction::open(address)?, timeout)?;
        let memory = Span::from(SharedMemory::private(DriveQueue::bytes(&controller.limits))?);
        let iova = controller.function.map(memory.clone())?;
        let queue = DriveQueue::new(controller.limits, memory, iova);
        let mut drive = Self { controller, queue, daemon: None, resets: 0 };
        drive.start_queue()?;
        Ok(drive)
    }

    fn start_queue(&mut self) -> io::Result<()> {
        self.controller.create_queue(KERNEL_QUEUE, self.queue.iova(), true)?;
        self.queue.start(&self.controller.bar, KERNEL_QUEUE);
        Ok(())
    }

    /// Ends every command on the drive. The owner of each queue then sends its own again.
    pub fn reset(&mut self, why: &str) {
        if !self.controller.is_enabled() {
            return;
        }
        tracing::warn!("resetting the controller: {why}");
        self.resets += 1;
        if let Some(daemon) = &mut self.daemon {
            // Published first, so that the daemon keeps off the doorbells meanwhile.
            daemon.status.set_resets(self.resets);
            daemon.queues.values_mut().for_each(|exists| *exists = false);
        }
        let outcome = self.controller.reset();
        self.queue.stop();
        if let Err(error) = outcome.and_then(|()| self.start_queue()) {
            tracing::error!(%error, "the drive has failed");
        }
    }

    /// Ends the commands of a daemon that has died. It must run between fetching any request from
    /// the kernel and sending that request to the drive.
    pub fn fence(&mut self) {
        let has_queues = |daemon: &&Daemon| daemon.queues.values().any(|exists| *exists);
        if self
            .daemon
            .as_ref()
            .filter(has_queues)
            .is_some_and(|daemon| !daemon.status.daemon_is_alive())
        {
            self.delete_queues(|_| true);
        }
    }

    fn delete_queues(&mut self, chosen: impl Fn(u16) -> bool) {
        let Some(daemon) = &mut self.daemon else { return };
        let gone: Vec<_> = daemon.queues.extract_if(.., |id, _| chosen(*id)).collect();
        let mut existing = gone.into_iter().filter(|(_, exists)| *exists);
        if let Err(error) = existing.try_for_each(|(id, _)| self.controller.delete_queue(id)) {
            self.reset(&format!("deleting a queue: {error}"));
        }
    }

    /// The daemon's socket, for waiting on.
    pub fn daemon_socket(&self) -> Option<BorrowedFd<'_>> {
        self.daemon.as_ref().map(|daemon| daemon.socket.as_fd())
    }

    /// Takes a new daemon, unless there is one: a second could lease the first one's files while
    /// its writes were still queued, and its own commands would pass no fence.
    pub fn accept(&mut self, socket: UnixStream) -> io::Result<()> {
        socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
        socket.set_write_timeout(Some(SOCKET_TIMEOUT))?;
        if self.daemon.is_some() {
            return reply::<()>(&socket, Err(io::Error::other("another daemon is using it")), &[]);
        }
        let (status, status_fd) = StatusPage::create(self.resets)?;
        let (queues, iovas) = Default::default();
        self.daemon = Some(Daemon { socket, status, status_fd, queues, iovas });
        Ok(())
    }

    /// Answers one request, or deletes the queues and mappings of a daemon that has gone.
    pub fn serve_daemon(&mut self) {
        if self.answer().is_err() {
            self.disconnect();
        }
    }

    fn disconnect(&mut self) {
        self.delete_queues(|_| true);
        for iova in self.daemon.take().into_iter().flat_map(|daemon| daemon.iovas) {
            if let Err(error) = self.controller.function.unmap(iova) {
                tracing::warn!(%error, "cannot unmap a daemon's memory");
            }
        }
    }

    fn daemon(&mut self) -> &mut Daemon {
        self.daemon.as_mut().expect("only a daemon's socket brings requests")
    }

    fn answer(&mut self) -> io::Result<()> {
        let (request, fds) = control::receive(&self.daemon().socket, MAX_MESSAGE)?;
        match request {
            Request::Hello { version } => {
                let limits =
                    (version == VERSION).then_some(self.controller.limits).ok_or_else(|| {
                        io::Error::other("another version of Byway holds it; reopen the volume")
                    });
                let daemon = self.daemon.as_ref().expect("it has just sent a request");
                reply(
                    &daemon.socket,
                    limits,
                    &[self.controller.function.fd(), daemon.status_fd.as_fd()],
                )
            }
            Request::Map { offset, len } => {
                let iova = self.map(fds.first(), offset, len);
                reply(&self.daemon().socket, iova, &[])
            }
            Request::Unmap { iova } => {
                let outcome = match self.daemon().iovas.remove(&iova) {
                    true => self.controller.function.unmap(iova),
                    false => Err(io::ErrorKind::NotFound.into()),
                };
                reply(&self.daemon().socket, outcome, &[])
            }
            Request::CreateQueue { iova } => {
                let created = self.create_daemon_queue(iova).map(|id| (id, self.resets));
                reply(&self.daemon().socket, created, &[])
            }
            Request::DeleteQueue { id } => {
                self.delete_queues(|other| other == id);
                reply(&self.daemon().socket, Ok(()), &[])
            }
            Request::Reset { resets } => {
                if resets == self.resets {
                    self.reset("a direct command timed out");
                }
                reply(&self.daemon().socket, Ok(()), &[])
            }
        }
    }

    fn map(&mut self, fd: Option<&OwnedFd>, offset: u64, len: usize) -> io::Result<u64> {
        let memory = SharedMemory::map(fd.ok_or(rustix::io::Errno::MFILE)?, offset, len)?;
        memory.exclude_from_dumps()?;
        let iova = self.controller.function.map(memory.into())?;
        self.daemon().iovas.insert(iova);
        Ok(iova)
    }

    fn create_daemon_queue(&mut self, iova: u64) -> io::Result<u16> {
        let id = (KERNEL_QUEUE + 1..=self.controller.queues)
            .find(|id| !self.daemon().queues.contains_key(id))
            .ok_or_else(|| io::Error::other("the drive has too few queues for so many pollers"))?;
        if let Err(error) = self.controller.create_queue(id, iova, false) {
            self.reset(&format!("creating a queue: {error}"));
            return Err(error);
        }
        self.daemon().queues.insert(id, true);
        Ok(id)
    }

    /// Removes every queue and shuts the drive down.
    pub fn close(mut self) -> io::Result<()> {
        self.disconnect();
        let deleted = self.controller.delete_queue(KERNEL_QUEUE);
        self.controller.shut_down().and(deleted)
    }
}

fn reply<T: Serialize>(
    socket: &UnixStream,
    answer: io::Result<T>,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    control::send(socket, &answer.map_err(|error| error.to_string()), fds)
}
