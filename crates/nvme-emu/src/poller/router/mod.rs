//! NVMetro's router: runs a disk's classifier on each command, and takes the command where it says.
//!
//! A routed disk and all of its queues live on one poller. Its files are windows of its function's own
//! address space, so whatever a classifier returns, the IOMMU keeps it to those files and their rights.
//! While a disk has no function, its commands wait.

mod classifier;
mod control;
mod flight;
mod session;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use byway_iommu_model::{Pasid, Reader};
use byway_nvme::spec::{Command, Status};
use slab::Slab;

pub use self::control::{Attachment, RoutedDisk};
use self::session::Session;
use super::engine::{Engine, Turn};
use super::uring::Tag;
use super::{Lane, Poller, Ticket};
use crate::Client;
use crate::device::Shared;
use crate::failure::Outcome;

/// Names a routed disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterId {
    /// The poller that must get all of its queues.
    pub(crate) poller: usize,
    key: usize,
    /// Tells it from a later disk with the same key.
    serial: Pasid,
}

/// Something for a poller to do to a routed disk.
#[derive(Debug)]
pub enum Order {
    Create(Pasid, Sender<usize>),
    /// The disk must have no function.
    Attach(RouterId, Box<Session>),
    /// Stops using the function, and hands it back when nothing of it is in flight.
    Detach(RouterId, Sender<Box<Session>>),
    /// Has the function flush, for a controller that is shutting down.
    Flush(RouterId, Sender<Outcome>),
    /// Fails every command from now on.
    Close(RouterId),
}

/// A guest's command.
#[derive(Debug)]
struct Arrival {
    ticket: Ticket,
    client: Arc<Client>,
    command: Command,
}

/// What a session hands back to its disk.
#[derive(Debug, Default)]
struct Outbox {
    /// Commands to start again from the beginning, once there is a function with room for them.
    waiting: VecDeque<Arrival>,
    done: Vec<(Ticket, Outcome)>,
    /// Controllers that wait for a flush. The function has the first one's, if any.
    flushers: VecDeque<Sender<Outcome>>,
}

#[derive(Debug)]
struct Router {
    serial: Pasid,
    session: Option<Box<Session>>,
    outbox: Outbox,
    detached: Option<Sender<Box<Session>>>,
    closed: bool,
    active: bool,
    used: bool,
}

/// The routed disks of one poller.
#[derive(Debug, Default)]
pub struct Routers {
    all: Slab<Router>,
    /// The keys of those that are polled.
    active: Vec<usize>,
    /// Finished commands, on their way to their lanes.
    done: Vec<(Ticket, Outcome)>,
    /// Whether a function has been given requests, or has answered, since the poller last made way.
    has_worked: bool,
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
            router.session.iter().for_each(|session| session.queues.flags.device_wakes());
            self.active.push(key);
        }
        router
    }

    /// Gives a lane of a routed disk its turn.
    #[inline(never)]
    pub fn turn(
        &mut self,
        engine: &mut Engine,
        turn: Turn<'_>,
        id: RouterId,
        key: usize,
        lane: &mut Lane,
        ready: u32,
    ) {
        if turn.client.is_known_dead() {
            return turn.client.fail(&"its host has exited");
        }
        match self.get(id) {
            Some(Router { session: Some(session), outbox, .. }) if !session.leaving => {
                if !session.turn(engine, turn, key, lane, ready, outbox) {
                    return;
                }
            }
            Some(router) => {
                let arrivals = (0..ready).map(|_| lane.take(key));
                let arrivals = arrivals.map(|(ticket, command)| Arrival {
                    ticket,
                    client: Arc::clone(turn.client),
                    command,
                });
                router.outbox.waiting.extend(arrivals);
            }
            None => {
                for _ in 0..ready {
                    let (ticket, _) = lane.take(key);
                    lane.complete(ticket, Err(Status::INVALID_NAMESPACE.into()));
                }
            }
        }
        self.wake(id);
    }

    /// Moves every active disk's commands on, and returns whether there was anything to do.
    fn poll(
        &mut self,
        engine: &mut Engine,
        reader: &mut Reader,
        shared: &Shared,
        cpu: u32,
    ) -> bool {
        let (mut worked, done) = (false, &mut self.done);
        self.active.retain(|&key| {
            let router = &mut self.all[key];
            if let Some(session) =
                router.session.as_mut().filter(|session| session.has_work(&router.outbox))
            {
                (worked, router.used, self.has_worked) = (true, true, true);
                session.poll(engine, &reader.enter(), shared, &mut router.outbox);
            }
            self.has_worked |= router
                .session
                .as_mut()
                .is_some_and(|session| session.notify(&shared.interrupter, cpu));
            if let Some(session) =
                router.session.take_if(|session| session.leaving && session.is_empty())
            {
                engine.block.ring.unwatch(Tag::Kick(session.client.pasid.0));
                // The other thread pays for unmapping its memory.
                _ = router.detached.take().map(|reply| reply.send(session));
            }
            done.append(&mut router.outbox.done);
            if router.closed && router.session.is_none() {
                let waiting = self.all.remove(key).outbox.waiting.into_iter();
                done.extend(
                    waiting.map(|arrival| (arrival.ticket, Err(Status::INVALID_NAMESPACE.into()))),
                );
                return false;
            }
            true
        });
        worked || !done.is_empty()
    }

    /// Whether a function that has work to do is waiting for this CPU.
    #[inline]
    pub fn awaits_function_on(&self, cpu: u32) -> bool {
        self.active.iter().any(|&key| {
            self.all[key].session.as_ref().is_some_and(|session| session.is_busy_on(cpu))
        })
    }

    /// Stops polling every disk that has nothing to do, or only those unused since the last call.
    pub fn park(&mut self, all: bool) {
        self.active.retain(|&key| {
            let router = &mut self.all[key];
            let recent = std::mem::take(&mut router.used) && !all;
            let finished = router.outbox.done.is_empty() && !router.closed;
            let idle = finished
                && router
                    .session
                    .as_ref()
                    .is_none_or(|session| !recent && session.try_park(&router.outbox));
            router.active = !idle;
            router.active
        });
    }

    /// A function may have kicked. `ended` says that the watch must be renewed.
    pub fn on_kick(&mut self, engine: &mut Engine, pasid: u64, ended: bool) {
        let kicker = |router: &Router| {
            router
                .session
                .as_ref()
                .map(|session| &session.client)
                .filter(|client| client.pasid.0 == pasid)
                .cloned()
        };
        if let Some((key, client)) =
            self.all.iter().find_map(|(key, router)| Some((key, kicker(router)?)))
        {
            if ended {
                engine.block.ring.watch(client.kick(), Tag::Kick(pasid));
            }
            self.wake_key(key);
        }
    }

    pub fn on_order(&mut self, engine: &mut Engine, order: Order) {
        match order {
            Order::Create(serial, reply) => {
                let (session, outbox) = (None, Outbox::default());
                let router = Router {
                    serial,
                    session,
                    outbox,
                    detached: None,
                    closed: false,
                    active: false,
                    used: false,
                };
                _ = reply.send(self.all.insert(router));
            }
            Order::Attach(id, session) => {
                if let Some(router) = self.wake(id).filter(|router| !router.closed) {
                    engine
                        .block
                        .ring
                        .watch(session.client.kick(), Tag::Kick(session.client.pasid.0));
                    router.session = Some(session);
                }
            }
            Order::Detach(id, reply) => {
                if let Some(Router { session: Some(session), detached, .. }) = self.wake(id) {
                    (session.leaving, *detached) = (true, Some(reply));
                }
            }
            Order::Flush(id, reply) => {
                _ = self.wake(id).map(|router| router.outbox.flushers.push_back(reply))
            }
            Order::Close(id) => {
                if let Some(router) = self.wake(id) {
                    router.closed = true;
                    router.session.iter_mut().for_each(|session| session.leaving = true);
                }
            }
        }
    }
}

impl Poller {
    /// Moves routed commands on. `busy` says whether this round has had other work.
    #[inline(never)]
    pub(super) fn poll_routers(&mut self, shared: &Shared, busy: bool) -> bool {
        let worked = self.routers.poll(&mut self.engine, &mut self.reader, shared, self.pace.cpu);
        let mut done = self.routers.done.drain(..).peekable();
        while let Some((ticket, outcome)) = done.next() {
            let lane = self.lanes.wake(ticket.lane as usize);
            lane.complete(ticket, outcome);
            if done.peek().is_none_or(|(next, _)| next.lane != ticket.lane) {
                self.pace.answer(lane, &shared.interrupter);
            }
        }
        drop(done);
        if !worked && !busy && self.routers.awaits_function_on(self.pace.cpu) {
            self.pace.helper_is_due |= std::mem::take(&mut self.routers.has_worked);
        }
        worked
    }

    /// Whether the ticket names a step of a routed command. No I/O queue has the identifier zero.
    #[inline]
    pub(super) fn is_step(&self, ticket: Ticket) -> bool {
        ticket.sq == 0 && self.lanes.all[ticket.lane as usize].0.router().is_some()
    }

    /// A step has finished, or with no outcome must be tried again.
    pub(super) fn on_step(&mut self, ticket: Ticket, outcome: Option<Outcome>) {
        let id = self.lanes.all[ticket.lane as usize].0.router();
        let session = id.and_then(|id| self.routers.wake(id)?.session.as_mut());
        session.expect("a session outlives its steps").events.push_back((ticket.cid, outcome));
    }
}
