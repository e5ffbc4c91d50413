//! Routed disks as the shim sees them. Everything slow happens here, off the poller.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;

use byway_iommu_model::{Access, DmaRegion, Pasid};
use byway_nvme::memory::SharedMemory;
use byway_nvme::notify::{Attach, NotifyQueues};
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, eventfd};

use crate::budget::Budgets;
use crate::client::{Namespaces, RouterId};
use crate::device::Device;
use crate::failure::Failure;
use crate::poller::{Mailbox, Message};
use crate::process::Process;
use crate::router::{AttachedFunction, Classifier, RouterMessage};

/// A disk whose commands go through a classifier. It outlives the functions that serve it in turn.
#[derive(Debug)]
pub struct RoutedDisk {
    id: RouterId,
    poller: Arc<Mailbox>,
    is_attached: Mutex<bool>,
    detached: Condvar,
}

/// A function's hold on a routed disk. No other can attach until it is dropped.
#[derive(Debug)]
pub struct Attachment(Arc<RoutedDisk>);

impl RoutedDisk {
    /// A disk with no function yet. [`close`](Self::close) it when it is done with.
    pub fn new(device: &Device) -> io::Result<Arc<Self>> {
        let pollers = device.pollers.iter().enumerate();
        let (index, poller) = pollers
            .min_by_key(|(_, poller)| poller.groups.load(Relaxed))
            .ok_or(io::ErrorKind::NotFound)?;
        let (serial, (reply, key)) = (device.new_pasid(), channel());
        poller.send(Message::Router(RouterMessage::Create(serial, reply)));
        let id = RouterId { poller: index, key: key.recv().map_err(io::Error::other)?, serial };
        // It counts as a queue group, so that disks spread over the pollers before their guests come.
        poller.groups.fetch_add(1, Relaxed);
        Ok(Arc::new(Self {
            id,
            poller: Arc::clone(poller),
            is_attached: Mutex::default(),
            detached: Condvar::new(),
        }))
    }

    /// Its name, for [`Client::route_through`](crate::Client::route_through).
    pub fn id(&self) -> RouterId {
        self.id
    }

    /// Starts routing with the encoded `classifier`, to the windows of `pasid` and `process`. Returns the
    /// notify memory, the eventfd that wakes the router, and the one that wakes the function.
    pub fn attach(
        self: &Arc<Self>,
        device: &Device,
        pasid: Pasid,
        process: Arc<Process>,
        budgets: &Budgets,
        offer: Attach,
        classifier: &[u8],
    ) -> io::Result<(Attachment, [OwnedFd; 3])> {
        if offer.chunk_shift >= 64 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let classifier = Classifier::new(classifier)?;
        let (_, fd) = SharedMemory::create("byway-notify", NotifyQueues::BYTES)?;
        let memory =
            Arc::new(device.map_memory(budgets, fd.as_fd(), 0, NotifyQueues::BYTES as u64)?);
        let queues = NotifyQueues::new(memory.mapping.span().clone());
        let client = device.new_client(device.new_pasid(), Namespaces::Files, budgets.clone())?;
        client.set_process(process);
        let region = DmaRegion {
            iovas: 0..NotifyQueues::BYTES as u64,
            access: Access::READ.with(Access::WRITE, true),
            memory,
        };
        client.dma.map(region).map_err(|_| io::ErrorKind::AddrInUse)?;
        let interrupt = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let fds = [fd, client.kick().try_clone_to_owned()?, interrupt.try_clone()?];

        if std::mem::replace(&mut *self.is_attached.lock(), true) {
            return Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "the disk has a function already",
            ));
        }
        let function = AttachedFunction::new(classifier, queues, client, interrupt, pasid, offer);
        self.poller.send(Message::Router(RouterMessage::Attach(self.id, Box::new(function))));
        Ok((Attachment(Arc::clone(self)), fds))
    }

    /// Returns when the disk has no [`Attachment`].
    pub fn await_vacancy(&self) {
        self.detached.wait_while(&mut self.is_attached.lock(), |is_attached| *is_attached);
    }

    /// Fails the commands that wait, and all later ones.
    pub fn close(&self) {
        self.poller.send(Message::Router(RouterMessage::Close(self.id)));
    }
}

impl Drop for RoutedDisk {
    fn drop(&mut self) {
        self.poller.groups.fetch_sub(1, Relaxed);
    }
}

impl Attachment {
    /// Returns when the router has nothing in flight on the function's files, and will start nothing.
    /// Unfinished commands wait for the next function.
    pub fn detach(&self) {
        let (reply, function) = channel();
        self.0.poller.send(Message::Router(RouterMessage::Detach(self.0.id, reply)));
        _ = function.recv();
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.detach();
        *self.0.is_attached.lock() = false;
        self.0.detached.notify_all();
    }
}

impl RouterId {
    /// Has the disk's function flush it, and waits for that.
    pub(crate) fn flush(self, device: &Device) -> Result<(), Failure> {
        let (reply, outcome) = channel();
        device.pollers[self.poller].send(Message::Router(RouterMessage::Flush(self, reply)));
        outcome.recv().map_err(|_| Failure::DISK_CLOSED)?.map(drop)
    }
}
