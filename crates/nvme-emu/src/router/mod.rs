//! NVMetro's router: runs a disk's classifier on each command, and takes the command where it says.
//!
//! A routed disk and all of its queues live on one poller. Its files are windows of its function's own
//! address space, so whatever a classifier returns, the IOMMU keeps it to those files and their rights.
//! While a disk has no function, its commands wait.

mod classifier;
mod command;
mod function;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use byway_iommu_model::{Pasid, Reader};
use byway_nvme::spec::Command;
use rustix::io::Errno;
use slab::Slab;

pub use self::classifier::Classifier;
pub use self::function::AttachedFunction;
use crate::client::{Client, RouterId};
use crate::datapath::{Datapath, RouterStep, Wakeup};
use crate::failure::{Failure, Outcome};
use crate::queue::{Permit, QueueGroup};
use crate::shared::{Shared, Translator};

/// Something for a poller to do to a routed disk.
#[derive(Debug)]
pub enum RouterMessage {
    Create(Pasid, Sender<usize>),
    /// The disk must have no function.
    Attach(RouterId, Box<AttachedFunction>),
    /// Stops using the function, and hands it back when nothing of it is in flight.
    Detach(RouterId, Sender<Box<AttachedFunction>>),
    /// Has the function flush, for a controller that is shutting down.
    Flush(RouterId, Sender<Outcome>),
    /// Fails every command from now on.
    Close(RouterId),
}

/// A guest's command.
#[derive(Debug)]
struct GuestCommand {
    permit: Permit,
    client: Arc<Client>,
    command: Command,
}

/// A disk's commands that no function has.
#[derive(Debug, Default)]
struct DiskQueues {
    /// Commands to start again from the beginning, once there is a function with room for them.
    waiting: VecDeque<GuestCommand>,
    done: Vec<(Permit, Outcome)>,
    /// Controllers that wait for a flush. The function has the first one's, if any.
    flushers: VecDeque<Sender<Outcome>>,
}

#[derive(Debug)]
struct Router {
    serial: Pasid,
    function: Option<Box<AttachedFunction>>,
    disk: DiskQueues,
    /// Who waits for the function to be detached.
    detached: Option<Sender<Box<AttachedFunction>>>,
    closed: bool,
    /// Whether it is polled, and whether it has had work since the last [`Routers::park`].
    active: bool,
    used: bool,
}

/// The routed disks of one poller.
#[derive(Debug, Default)]
pub struct Routers {
    all: Slab<Router>,
    /// The keys of those that are polled.
    active: Vec<usize>,
    /// The keys of those that are not, and whose function has requests.
    parked_busy: Vec<usize>,
    /// Finished commands, for the poller to post.
    pub done: Vec<(Permit, Outcome)>,
    /// Whether a function has been given requests, or has answered, since the poller last cleared this.
    pub has_exchanged: bool,
}

impl Routers {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    fn get(&mut self, id: RouterId) -> Option<&mut Router> {
        self.all.get_mut(id.key).filter(|router| router.serial == id.serial)
    }

    /// The disk, which is polled again if it was parked.
    fn wake(&mut self, id: RouterId) -> Option<&mut Router> {
        self.get(id)?;
        Some(self.wake_key(id.key))
    }

    #[inline]
    fn wake_key(&mut self, key: usize) -> &mut Router {
        let router = &mut self.all[key];
        router.used = true;
        if !std::mem::replace(&mut router.active, true) {
            if let Some(function) = &router.function {
                function.queues.flags.device_wakes();
            }
            self.active.push(key);
            self.parked_busy.retain(|other| *other != key);
        }
        router
    }

    /// Gives a queue group of a routed disk its turn.
    #[inline(never)]
    pub fn turn(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'_>,
        id: RouterId,
        key: usize,
        queues: &mut QueueGroup,
        ready: u32,
    ) {
        if translator.client.is_known_dead() {
            for _ in 0..ready {
                let (permit, _) = queues.take(key);
                queues.complete(permit, Err(Errno::CANCELED.into()));
            }
            return translator.client.fail(&"its host has exited");
        }
        match self.get(id) {
            Some(Router { function: Some(function), disk, .. }) if !function.detaching => {
                if !function.turn(datapath, translator, key, queues, ready, disk) {
                    return;
                }
            }
            Some(router) => {
                let commands = (0..ready).map(|_| queues.take(key));
                let commands = commands.map(|(permit, command)| GuestCommand {
                    permit,
                    client: Arc::clone(translator.client),
                    command,
                });
                router.disk.waiting.extend(commands);
            }
            None => {
                for _ in 0..ready {
                    let (permit, _) = queues.take(key);
                    queues.complete(permit, Err(Failure::DISK_CLOSED));
                }
            }
        }
        self.wake(id);
    }

    /// Moves every active disk's commands on, and returns whether there was anything to do.
    #[inline(never)]
    pub fn poll(
        &mut self,
        datapath: &mut Datapath,
        reader: &mut Reader,
        shared: &Shared,
        cpu: u32,
    ) -> bool {
        let (mut worked, done) = (false, &mut self.done);
        self.active.retain(|&key| {
            let router = &mut self.all[key];
            if let Some(function) =
                router.function.as_mut().filter(|function| function.has_work(&router.disk))
            {
                (worked, router.used, self.has_exchanged) = (true, true, true);
                function.poll(datapath, &reader.enter(), shared, &mut router.disk);
            }
            self.has_exchanged |= router
                .function
                .as_mut()
                .is_some_and(|function| function.notify(&shared.interrupter, cpu));
            if let Some(function) =
                router.function.take_if(|function| function.detaching && function.is_empty())
            {
                datapath.block.transfers.ring.unwatch(Wakeup::Kick(function.client.pasid));
                // The other thread pays for unmapping its memory.
                if let Some(reply) = router.detached.take() {
                    _ = reply.send(function);
                }
            }
            done.append(&mut router.disk.done);
            if router.closed && router.function.is_none() {
                let waiting = self.all.remove(key).disk.waiting.into_iter();
                done.extend(waiting.map(|guest| (guest.permit, Err(Failure::DISK_CLOSED))));
                return false;
            }
            true
        });
        worked || !done.is_empty()
    }

    /// Whether a function that has work to do is waiting for this CPU.
    #[inline]
    pub fn awaits_function_on(&self, cpu: u32) -> bool {
        self.active.iter().chain(&self.parked_busy).any(|&key| {
            self.all[key].function.as_ref().is_some_and(|function| function.is_busy_on(cpu))
        })
    }

    /// Stops polling every disk that has nothing to do, or only those unused since the last call.
    pub fn park(&mut self, all: bool) {
        self.active.retain(|&key| {
            let router = &mut self.all[key];
            let recent = std::mem::take(&mut router.used) && !all;
            let finished = router.disk.done.is_empty() && !router.closed;
            let idle = finished
                && router
                    .function
                    .as_ref()
                    .is_none_or(|function| !recent && function.try_park(&router.disk));
            if idle && router.function.as_ref().is_some_and(|it| it.notices_in_flight > 0) {
                self.parked_busy.push(key);
            }
            router.active = !idle;
            router.active
        });
    }

    /// A step of disk `id` has finished, or with no outcome must be tried again.
    pub fn on_step(&mut self, id: Option<RouterId>, step: RouterStep, outcome: Option<Outcome>) {
        let function = id.and_then(|id| self.wake(id)?.function.as_mut());
        function.expect("a function outlives its steps").events.push_back((step, outcome));
    }

    /// A function may have kicked. `ended` says that the watch must be renewed.
    pub fn on_kick(&mut self, datapath: &mut Datapath, pasid: Pasid, ended: bool) {
        let kicker = |router: &Router| {
            router
                .function
                .as_ref()
                .map(|function| &function.client)
                .filter(|client| client.pasid == pasid)
                .cloned()
        };
        if let Some((key, client)) =
            self.all.iter().find_map(|(key, router)| Some((key, kicker(router)?)))
        {
            if ended {
                datapath.block.transfers.ring.watch(client.kick(), Wakeup::Kick(pasid));
            }
            self.wake_key(key);
        }
    }

    pub fn on_message(&mut self, datapath: &mut Datapath, message: RouterMessage) {
        match message {
            RouterMessage::Create(serial, reply) => {
                let (function, disk) = (None, DiskQueues::default());
                let router = Router {
                    serial,
                    function,
                    disk,
                    detached: None,
                    closed: false,
                    active: false,
                    used: false,
                };
                _ = reply.send(self.all.insert(router));
            }
            RouterMessage::Attach(id, function) => {
                if let Some(router) = self.wake(id).filter(|router| !router.closed) {
                    datapath
                        .block
                        .transfers
                        .ring
                        .watch(function.client.kick(), Wakeup::Kick(function.client.pasid));
                    router.function = Some(function);
                }
            }
            RouterMessage::Detach(id, reply) => {
                if let Some(Router { function: Some(function), detached, .. }) = self.wake(id) {
                    (function.detaching, *detached) = (true, Some(reply));
                }
            }
            RouterMessage::Flush(id, reply) => {
                if let Some(router) = self.wake(id) {
                    router.disk.flushers.push_back(reply);
                }
            }
            RouterMessage::Close(id) => {
                if let Some(router) = self.wake(id) {
                    router.closed = true;
                    if let Some(function) = &mut router.function {
                        function.detaching = true;
                    }
                }
            }
        }
    }
}
