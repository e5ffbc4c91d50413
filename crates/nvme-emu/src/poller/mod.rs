//! A poller: the thread that stands in for the device's hardware.
//!
//! It gives its lanes turns in a round, and never blocks on anything that a client controls. A
//! lane that stays idle is parked, and costs nothing until its host kicks. With no work at all the
//! poller spins for as long as that has been paying, and then sleeps in its ring.

mod block;
mod burst;
mod chain;
mod delay;
mod elbow_room;
mod engine;
mod exits;
mod fair;
mod lane;
mod mailbox;
mod memory;
mod pace;
mod probe;
pub mod router;
mod uring;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use byway_iommu_model::Reader;
use io_uring::cqueue;
use slab::Slab;

use self::block::BlockIo;
pub use self::chain::Function;
use self::engine::{BATCH, Engine, Turn};
use self::exits::ExitWatch;
use self::fair::Scheduler;
pub use self::lane::{Lane, Sq, Ticket};
pub use self::mailbox::{LaneId, Mailbox, Message};
use self::pace::{Pace, Rest};
use self::router::Routers;
pub use self::uring::{Registration, Registry};
use self::uring::{Ring, Tag};
use crate::Client;
use crate::device::Shared;
use crate::failure::Outcome;
use crate::shortcut::Channels;

/// Rounds between looks at the clock.
const CLOCK_ROUNDS: u32 = 32;
/// How long a lane may be idle, while others are busy, before it is parked.
const PARK_AFTER: Duration = Duration::from_millis(1);
/// How long to poll a drive that raises no interrupts before napping between looks.
const DRIVE_SPIN: Duration = Duration::from_millis(1);

/// The lanes of one poller.
#[derive(Default)]
struct Lanes {
    all: Slab<(Arc<Client>, Lane)>,
    /// The keys of those that are not parked.
    active: Vec<usize>,
    by_pasid: HashMap<u64, Vec<usize>>,
}

impl Lanes {
    fn key(&self, (pasid, id): LaneId) -> Option<usize> {
        self.by_pasid.get(&pasid.0)?.iter().copied().find(|key| self.all[*key].1.id == id)
    }

    /// The lane, which is polled again if it was parked.
    fn wake(&mut self, key: usize) -> &mut Lane {
        let lane = &mut self.all[key].1;
        if lane.unpark() {
            self.active.push(key);
        }
        lane
    }

    /// Parks every lane that will, or only those unused since the last call.
    fn park(&mut self, all: bool) {
        self.active.retain(|key| {
            let lane = &mut self.all[*key].1;
            (std::mem::take(&mut lane.used) && !all) || !lane.try_park()
        });
    }
}

/// A poller that has not started, or is running.
pub struct Poller {
    lanes: Lanes,
    routers: Routers,
    engine: Engine,
    reader: Reader,
    mail: Receiver<Message>,
    scheduler: Scheduler,
    pace: Pace,
    stopping: bool,
}

impl Poller {
    pub fn new(index: usize, shared: &Arc<Shared>) -> io::Result<Self> {
        let (mailbox, mail) = Mailbox::new()?;
        let engine = Engine {
            index,
            shared: Arc::clone(shared),
            mailbox: Arc::new(mailbox),
            block: BlockIo::new(Ring::new()?, Channels::new(&shared.media)?),
            delayed: Default::default(),
            exits: ExitWatch::new(&shared.processes)?,
            jobs: 0,
            has_new_jobs: false,
        };
        Ok(Self {
            lanes: Lanes::default(),
            routers: Routers::default(),
            engine,
            reader: Reader::default(),
            mail,
            scheduler: Scheduler::default(),
            pace: Pace::default(),
            stopping: false,
        })
    }

    pub fn ring(&self) -> &Ring {
        &self.engine.block.ring
    }

    pub fn channels(&self) -> &Channels {
        &self.engine.block.channels
    }

    pub fn mailbox(&self) -> Arc<Mailbox> {
        Arc::clone(&self.engine.mailbox)
    }

    pub fn run(mut self) {
        let shared = Arc::clone(&self.engine.shared);
        self.engine.block.ring.watch(self.engine.mailbox.wake_fd(), Tag::Mail);
        self.engine.exits.start();
        self.engine.mailbox.thread.get_or_init(rustix::thread::gettid);
        let mut last_parking = Instant::now();
        while !self.stopping || self.engine.block.is_busy() {
            self.pace.locate();
            let mut worked = false;
            for _ in 0..CLOCK_ROUNDS {
                worked |= self.round(&shared);
                if self.pace.is_in_the_way() {
                    break;
                }
            }
            let now = Instant::now();
            self.scheduler.tick(&mut self.lanes, now);
            if worked && now - last_parking > PARK_AFTER {
                last_parking = now;
                self.lanes.park(false);
                self.routers.park(false);
            }
            self.pace.helper_is_due |= std::mem::take(&mut self.engine.has_new_jobs)
                && shared.workers.are_on(self.pace.cpu);
            let awaits_workers = self.engine.has_delegated();
            let awaits_function = self.routers.awaits_function_on(self.pace.cpu);
            if let Some(rest) =
                self.pace.time_to_sleep(worked, awaits_workers, awaits_function, now)
            {
                self.sleep(rest);
            }
        }
    }

    /// Gives each active lane a turn, and looks at the ring and the mail. Returns whether there was
    /// anything to do.
    #[inline]
    fn round(&mut self, shared: &Shared) -> bool {
        let mut worked = false;
        for &key in &self.lanes.active {
            let (client, lane) = &mut self.lanes.all[key];
            let ready = lane.ready(BATCH as u32);
            if (ready > 0 || lane.has_old_work())
                && let Some(ready) = self.scheduler.admit(key, lane, ready)
            {
                (worked, lane.used) = (true, true);
                let guard = self.reader.enter();
                self.engine.exits.check();
                let turn = Turn { guard: &guard, shared, client };
                let work = match client.router() {
                    None => self.engine.turn(turn, key, lane, ready),
                    Some(id) => lane.measure(|lane| {
                        self.routers.turn(&mut self.engine, turn, id, key, lane, ready)
                    }),
                };
                drop(guard);
                self.pace.answer(lane, &shared.interrupter);
                lane.probe.report(&mut self.reader, shared, client, self.engine.index);
                self.scheduler.charge(key, lane, work);
            }
        }
        worked = self.scheduler.end_round(&mut self.lanes, worked);
        if !self.routers.is_idle() {
            worked |= self.poll_routers(shared, worked);
        }
        if self.engine.block.channels.is_busy() {
            worked |= self.poll_channels();
        }
        if !self.engine.delayed.is_empty() {
            worked = true;
            while let Some((ticket, outcome)) = self.engine.delayed.pop_due() {
                self.complete_direct(ticket, outcome);
            }
        }
        self.engine.block.ring.submit();
        while let Some(completion) = self.engine.block.ring.pop() {
            worked = true;
            self.on_completion(&completion);
        }
        if self.engine.mailbox.take_unread() {
            worked = true;
            while let Ok(message) = self.mail.try_recv() {
                self.on_message(message);
            }
        }
        worked
    }

    #[inline(never)]
    fn poll_channels(&mut self) -> bool {
        let mut worked = false;
        self.engine.block.channels.poll();
        while let Some((key, succeeded)) = self.engine.block.channels.pop() {
            worked = true;
            self.on_block_result(key, 0, if succeeded { 0 } else { -libc::EIO });
        }
        worked
    }

    fn sleep(&mut self, Rest { idle, nap }: Rest) {
        let polls_drive = self.engine.block.channels.wakers().any(|waker| waker.is_none());
        if polls_drive && idle < DRIVE_SPIN {
            return;
        }
        self.routers.park(true);
        if !self.routers.is_idle() {
            return;
        }
        self.lanes.park(true);
        // A lane that would not park has just got work, or has a host that must be polled.
        let has_work = |lane: &mut Lane| lane.ready(1) > 0 || lane.has_old_work();
        if !self.engine.delayed.is_empty()
            || self.lanes.active.iter().any(|key| has_work(&mut self.lanes.all[*key].1))
        {
            return;
        }
        let BlockIo { ring, channels, .. } = &mut self.engine.block;
        channels.wakers().flatten().for_each(|other| ring.wake_on(other));
        let nap = (polls_drive || !self.lanes.active.is_empty()).then_some(nap);
        let release = self.scheduler.next_release().map(|time| time - Instant::now());
        let nap = nap.into_iter().chain(release).min();
        self.engine.mailbox.sleep(|| self.engine.block.ring.wait(nap));
    }

    fn on_completion(&mut self, completion: &cqueue::Entry) {
        let (tag, ring) = (Tag::of(completion), &mut self.engine.block.ring);
        let watch_ended = !cqueue::more(completion.flags());
        match tag {
            Tag::Block { key, len } => self.on_block_result(key, len, completion.result()),
            Tag::Kick(pasid) => {
                let Lanes { all, active, by_pasid } = &mut self.lanes;
                let renew = watch_ended && completion.result() != -libc::ECANCELED;
                let Some(keys) = by_pasid.get(&pasid) else {
                    return self.routers.on_kick(&mut self.engine, pasid, renew);
                };
                if renew {
                    ring.watch(all[keys[0]].0.kick(), tag);
                }
                active.extend(
                    keys.iter().filter(|key| all[**key].1.was_kicked() && all[**key].1.unpark()),
                );
            }
            Tag::Mail if watch_ended => ring.watch(self.engine.mailbox.wake_fd(), tag),
            Tag::Mail | Tag::Unwatch => {}
        }
    }

    fn on_block_result(&mut self, key: u32, len: u32, result: i32) {
        if let Some((ticket, outcome)) = self.engine.block.on_completion(key as usize, len, result)
        {
            self.complete_direct(ticket, outcome);
        }
    }

    fn complete_direct(&mut self, ticket: Ticket, outcome: Outcome) {
        if ticket.is_hop() && !self.is_step(ticket) {
            return self.lanes.wake(ticket.lane as usize).chains.on_read(ticket, outcome);
        }
        self.lanes.all[ticket.lane as usize].0.counters[self.engine.index].add_direct();
        self.complete(ticket, outcome);
    }

    fn complete(&mut self, ticket: Ticket, outcome: Outcome) {
        if self.is_step(ticket) {
            return self.on_step(ticket, Some(outcome));
        }
        let lane = self.lanes.wake(ticket.lane as usize);
        lane.show_delegated(self.engine.has_delegated());
        lane.complete(ticket, outcome);
        self.pace.answer(lane, &self.engine.shared.interrupter);
        lane.probe.report(&mut self.reader, &self.engine.shared, &lane.client, self.engine.index);
    }

    fn on_message(&mut self, message: Message) {
        let (lanes, ring) = (&mut self.lanes, &mut self.engine.block.ring);
        match message {
            Message::AddLane(lane) => {
                let client = Arc::clone(&lane.client);
                let keys = lanes.by_pasid.entry(client.pasid.0).or_default();
                if keys.is_empty() {
                    ring.watch(client.kick(), Tag::Kick(client.pasid.0));
                }
                let key = lanes.all.insert((client, *lane));
                keys.push(key);
                lanes.active.push(key);
            }
            Message::AddSq(id, sq) => {
                if let Some(key) = lanes.key(id) {
                    lanes.wake(key).add_sq(sq);
                }
            }
            Message::RemoveSq(id, sq, reply) => {
                if let Some(key) = lanes.key(id) {
                    lanes.wake(key).remove_sq(sq, reply);
                }
            }
            Message::RemoveLane(id @ (pasid, _), reply) => {
                let Some(key) = lanes.key(id) else { return };
                lanes.active.retain(|other| *other != key);
                let keys = lanes.by_pasid.entry(pasid.0).or_default();
                keys.retain(|other| *other != key);
                if keys.is_empty() {
                    lanes.by_pasid.remove(&pasid.0);
                    ring.unwatch(Tag::Kick(pasid.0));
                }
                // The controller's thread pays for unmapping its memory.
                let _ = reply.send(lanes.all.remove(key).1);
            }
            Message::Done(ticket, outcome) => {
                self.engine.jobs -= 1;
                lanes.all[ticket.lane as usize].0.counters[self.engine.index].add_kernel();
                self.complete(ticket, outcome);
            }
            Message::Retry(ticket, command) => {
                self.engine.jobs -= 1;
                if self.is_step(ticket) {
                    return self.on_step(ticket, None);
                }
                self.lanes.wake(ticket.lane as usize).deferred.push_back((ticket, command));
            }
            Message::Chain(run) => {
                self.engine.jobs -= 1;
                lanes.wake(run.ticket.lane as usize).chains.resume(run);
            }
            Message::Router(order) => self.routers.on_order(&mut self.engine, order),
            Message::Stop => self.stopping = true,
        }
    }
}
