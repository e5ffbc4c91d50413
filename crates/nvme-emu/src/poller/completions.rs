//! Takes the requests that have ended, and gives each to the service that issued it.

use byway_media::Event;
use io_uring::cqueue;

use super::Poller;
use crate::client::Counters;
use crate::datapath::{Issuer, Relayed, RouterStep, Wakeup};
use crate::failure::Outcome;
use crate::queue::{Permit, QueueGroup};

impl Poller {
    /// Submits to the media and takes their completions. Returns whether there was anything to do.
    #[inline]
    pub(super) fn poll_media(&mut self) -> bool {
        let mut worked = self.datapath.block.transfers.has_nvme_commands() && self.poll_nvme();
        if !self.datapath.delayed.is_empty() {
            worked = true;
            while let Some((issuer, outcome)) = self.datapath.delayed.pop_due() {
                self.on_direct(issuer, outcome);
            }
        }
        self.datapath.block.transfers.ring.submit();
        while let Some(completion) = self.datapath.block.transfers.ring.pop() {
            worked = true;
            self.on_ring_completion(&completion);
        }
        worked
    }

    #[inline(never)]
    fn poll_nvme(&mut self) -> bool {
        let mut worked = false;
        self.datapath.block.transfers.poll_nvme();
        while let Some((io, result)) = self.datapath.block.transfers.pop_nvme() {
            worked = true;
            self.on_io(io, result);
        }
        worked
    }

    /// Moves routed commands on. `busy` says whether this round has had other work.
    #[inline(never)]
    pub(super) fn poll_routers(&mut self, busy: bool) -> bool {
        let (shared, cpu) = (&*self.shared, self.activity.cpu);
        let worked = self.routers.poll(&mut self.datapath, &mut self.reader, shared, cpu);
        let mut done = self.routers.done.drain(..).peekable();
        while let Some((permit, outcome)) = done.next() {
            let queues = &mut self.groups.wake(permit.group as usize).queues;
            queues.complete(permit, outcome);
            if done.peek().is_none_or(|(next, _)| next.group != permit.group) {
                self.activity.notify(queues, &shared.interrupter);
            }
        }
        drop(done);
        if !worked && !busy && self.routers.awaits_function_on(cpu) {
            self.activity.rounds.gave_work_here |= std::mem::take(&mut self.routers.has_exchanged);
        }
        worked
    }

    fn on_ring_completion(&mut self, completion: &cqueue::Entry) {
        let wakeup = match Event::of(completion) {
            Event::Io(io) => return self.on_io(io, completion.result()),
            Event::Readable(token) => Wakeup::from(token),
            Event::Wake => return,
        };
        // The kernel may end a multishot poll by itself, as when the completion ring overflows.
        let has_ended = !cqueue::more(completion.flags());
        let ring = &mut self.datapath.block.transfers.ring;
        match wakeup {
            Wakeup::Mail if has_ended => ring.watch(self.mailbox.wake_fd(), wakeup),
            Wakeup::Mail => {}
            Wakeup::Kick(pasid) => {
                let renew = has_ended && completion.result() != -libc::ECANCELED;
                if !self.groups.on_kick(pasid, renew, ring) {
                    self.routers.on_kick(&mut self.datapath, pasid, renew);
                }
            }
        }
    }

    fn on_io(&mut self, io: u32, result: i32) {
        if let Some((issuer, outcome)) = self.datapath.block.on_completion(io, result) {
            self.on_direct(issuer, outcome);
        }
    }

    /// A medium has served a request. A chain is counted once, when it ends.
    fn on_direct(&mut self, issuer: Issuer, outcome: Outcome) {
        match issuer {
            Issuer::Plain(permit) => {
                self.counters(permit.group).add_direct();
                self.complete(permit, |queues| queues.complete(permit, outcome));
            }
            Issuer::Chain(read) => {
                self.groups.wake(read.group as usize).chains.on_read(read, outcome);
            }
            Issuer::Router(step) => {
                self.counters(step.group).add_direct();
                self.on_step(step, Some(outcome));
            }
        }
    }

    pub(super) fn on_relayed(&mut self, relayed: Relayed) {
        match relayed {
            Relayed::Done(Issuer::Plain(permit), outcome) => {
                self.counters(permit.group).add_relayed();
                self.complete(permit, |queues| queues.complete_relayed(permit, outcome));
            }
            Relayed::Retry(Issuer::Plain(permit), command) => {
                let queues = &mut self.groups.wake(permit.group as usize).queues;
                queues.deferred.push_back((permit, command));
            }
            Relayed::Done(Issuer::Router(step), outcome) => {
                self.counters(step.group).add_relayed();
                self.on_step(step, Some(outcome));
            }
            Relayed::Retry(Issuer::Router(step), _) => self.on_step(step, None),
            Relayed::Done(Issuer::Chain(_), _) | Relayed::Retry(Issuer::Chain(_), _) => {
                unreachable!("a chain is relayed whole, and comes back as `Message::Chain`")
            }
        }
    }

    fn counters(&self, group: u32) -> &Counters {
        &self.groups.all[group as usize].client.counters[self.datapath.poller]
    }

    /// Has `post` complete a plain command, and tells the host.
    fn complete(&mut self, permit: Permit, post: impl FnOnce(&mut QueueGroup)) {
        let group = self.groups.wake(permit.group as usize);
        group.queues.set_delegated(self.datapath.has_delegated());
        post(&mut group.queues);
        self.activity.notify(&mut group.queues, &self.shared.interrupter);
        group.report_latency(&mut self.reader, &self.shared, self.datapath.poller);
    }

    fn on_step(&mut self, step: RouterStep, outcome: Option<Outcome>) {
        self.routers.on_step(self.groups.all[step.group as usize].client.router(), step, outcome);
    }
}
