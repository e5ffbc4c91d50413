//! A poller: the thread that stands in for the device's hardware.
//!
//! It gives its queue groups turns in a round, and never blocks on anything that a client controls. A
//! group that stays idle is parked, and costs nothing until its host kicks. With no work at all the
//! poller spins for as long as that has been paying, and then sleeps in its ring.

mod activity;
mod completions;
mod fair;
mod group;
mod mailbox;
mod run_queue;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use byway_iommu_model::Reader;
use byway_media::Ring;
use byway_wait::{Next, Policy, PollerPolicy, Rounds, cpus};

use self::activity::Activity;
use self::fair::Scheduler;
pub use self::group::PolledGroup;
pub use self::mailbox::{GroupId, Mailbox, Message};
use self::run_queue::RunQueue;
use crate::datapath::{BATCH, Datapath, Wakeup};
use crate::router::Routers;
use crate::shared::Shared;

/// Rounds between readings of the clock.
const CLOCK_ROUNDS: u32 = 32;
/// How long a group may be idle, while others are busy, before it is parked.
const PARK_AFTER: Duration = Duration::from_millis(1);
/// How long to poll a drive that raises no interrupts before sleeping between polls.
const DRIVE_SPIN: Duration = Duration::from_millis(1);

/// A poller that has not started, or is running.
pub struct Poller {
    groups: RunQueue,
    routers: Routers,
    datapath: Datapath,
    shared: Arc<Shared>,
    reader: Reader,
    mailbox: Arc<Mailbox>,
    mail: Receiver<Message>,
    scheduler: Scheduler,
    activity: Activity,
    stopping: bool,
}

impl Poller {
    pub fn new(index: usize, shared: &Arc<Shared>) -> io::Result<Self> {
        let (mailbox, mail) = Mailbox::new()?;
        let mailbox = Arc::new(mailbox);
        Ok(Self {
            groups: RunQueue::default(),
            routers: Routers::default(),
            datapath: Datapath::new(index, shared, mailbox.clone())?,
            shared: Arc::clone(shared),
            reader: Reader::default(),
            mailbox,
            mail,
            scheduler: Scheduler::default(),
            activity: Activity::begin(),
            stopping: false,
        })
    }

    pub fn ring(&self) -> &Ring {
        &self.datapath.block.transfers.ring
    }

    pub fn mailbox(&self) -> Arc<Mailbox> {
        Arc::clone(&self.mailbox)
    }

    pub fn run(mut self) {
        self.datapath.block.transfers.ring.watch(self.mailbox.wake_fd(), Wakeup::Mail);
        self.datapath.exits.start();
        self.mailbox.thread.get_or_init(rustix::thread::gettid);
        let mut policy = PollerPolicy::new(Policy::for_this_process(), Instant::now());
        let (mut last_parking, mut began) = (Instant::now(), Instant::now());
        while !self.stopping || self.datapath.block.is_busy() {
            self.activity = Activity::begin();
            let mut worked = false;
            for _ in 0..CLOCK_ROUNDS {
                worked |= self.round();
                if self.activity.rounds.peer_needs_cpu() {
                    break;
                }
            }
            let now = Instant::now();
            if worked {
                self.mailbox.add_busy_time(now - began);
            }
            began = now;
            self.scheduler.tick(&mut self.groups, now);
            if worked && now - last_parking > PARK_AFTER {
                last_parking = now;
                self.groups.park(false);
                self.routers.park(false);
            }
            match policy.next(self.end_rounds(worked), now) {
                Next::Spin => {}
                Next::Yield => {
                    std::thread::yield_now();
                    began = Instant::now();
                    policy.end_yield(began);
                }
                // The host has been woken, so both are runnable.
                Next::Migrate if cpus::two_are_free(2) => cpus::leave(self.activity.cpu),
                Next::Migrate => {}
                Next::Sleep { idle, timeout } => {
                    self.sleep(idle, timeout);
                    began = Instant::now();
                }
            }
        }
    }

    /// Adds to the rounds' activity who has the poller's requests now.
    fn end_rounds(&mut self, worked: bool) -> Rounds {
        let Activity { cpu, rounds } = self.activity;
        let has_new_jobs = std::mem::take(&mut self.datapath.has_new_jobs);
        Rounds {
            worked,
            gave_work_here: rounds.gave_work_here
                || (has_new_jobs && self.shared.workers.are_on(cpu)),
            awaits_function_here: self.routers.awaits_function_on(cpu),
            awaits_workers: self.datapath.has_delegated(),
            ..rounds
        }
    }

    /// Gives each active group a turn, and takes completions and mail. Returns whether there was
    /// anything to do.
    #[inline]
    fn round(&mut self) -> bool {
        let Self { groups, routers, datapath, reader, scheduler, .. } = self;
        let (shared, mut worked) = (&*self.shared, false);
        for &key in &groups.active {
            let group = &mut groups.all[key];
            let ready = group.queues.ready(BATCH as u32);
            if (ready > 0 || group.has_unfinished_work())
                && let Some(ready) = scheduler.admit(key, group, ready)
            {
                (worked, group.queues.used) = (true, true);
                let cost = group.turn(datapath, routers, reader, shared, key, ready);
                self.activity.notify(&mut group.queues, &shared.interrupter);
                group.report_latency(reader, shared, datapath.poller);
                scheduler.charge(key, group, cost);
            }
        }
        worked = scheduler.end_round(groups, worked);
        if !routers.is_idle() {
            worked |= self.poll_routers(worked);
        }
        worked |= self.poll_media();
        if self.mailbox.take_unread() {
            worked = true;
            while let Ok(message) = self.mail.try_recv() {
                self.on_message(message);
            }
        }
        worked
    }

    fn sleep(&mut self, idle: Duration, timeout: Duration) {
        let polls_drive = self.datapath.block.transfers.needs_polling();
        if polls_drive && idle < DRIVE_SPIN {
            return;
        }
        self.routers.park(true);
        if !self.routers.is_idle() {
            return;
        }
        self.groups.park(true);
        // A group that would not park has just got work, or has a host that must be polled.
        let has_work = |it: &mut PolledGroup| it.queues.ready(1) > 0 || it.has_unfinished_work();
        if !self.datapath.delayed.is_empty()
            || self.groups.active.iter().any(|key| has_work(&mut self.groups.all[*key]))
        {
            return;
        }
        let poll = (polls_drive || !self.groups.active.is_empty()).then_some(timeout);
        let release = self.scheduler.next_release().map(|time| time - Instant::now());
        let timeout = poll.into_iter().chain(release).min();
        self.mailbox.sleep(|| self.datapath.block.transfers.wait(timeout));
    }

    fn on_message(&mut self, message: Message) {
        let (groups, ring) = (&mut self.groups, &mut self.datapath.block.transfers.ring);
        match message {
            Message::AddGroup(group) => groups.insert(*group, ring),
            Message::AddSq(id, sq) => {
                if let Some(key) = groups.key(id) {
                    groups.wake(key).queues.add_sq(sq);
                }
            }
            Message::RemoveSq(id, sq, reply) => {
                if let Some(key) = groups.key(id) {
                    groups.wake(key).queues.remove_sq(sq, reply);
                }
            }
            Message::RemoveGroup(id, reply) => {
                if let Some(group) = groups.remove(id, ring) {
                    // The controller's thread pays for unmapping its memory.
                    let _ = reply.send(group);
                }
            }
            Message::Relayed(relayed) => {
                self.datapath.relayed -= 1;
                self.on_relayed(relayed);
            }
            Message::Chain(task) => {
                self.datapath.relayed -= 1;
                groups.wake(task.permit.group as usize).chains.resume(task);
            }
            Message::Router(message) => self.routers.on_message(&mut self.datapath, message),
            Message::SetBackend(medium, backend, reply) => {
                let _ = reply.send(self.datapath.block.transfers.set_backend(medium, backend));
            }
            Message::RefreshShares => self.scheduler.refresh_shares(groups),
            Message::Stop => self.stopping = true,
        }
    }
}
