//! A queue group on its poller, and its turn: each command goes to the service that it is for.

use std::sync::Arc;

use byway_iommu_model::{Access, DeviceId, Reader};
use byway_nvme::chain;

use super::Mailbox;
use super::fair::Account;
use crate::chains::Chains;
use crate::client::Client;
use crate::datapath::{BATCH, Datapath, TURN_BYTES};
use crate::plain::PlainIo;
use crate::queue::{QueueGroup, Sample};
use crate::request::Request;
use crate::router::Routers;
use crate::share::Cost;
use crate::shared::{Shared, Translator};

/// What a poller keeps for one completion queue.
#[derive(Debug)]
pub struct PolledGroup {
    /// The same as that of `queues`, which a turn borrows mutably.
    pub(super) client: Arc<Client>,
    pub queues: QueueGroup,
    pub(super) chains: Chains,
    pub(super) account: Account,
}

impl PolledGroup {
    pub fn new(queues: QueueGroup, poller: &Arc<Mailbox>) -> Self {
        let client = Arc::clone(&queues.client);
        let (chains, account) = (Chains::new(poller.clone()), Account::new(&client.budgets.share));
        Self { client, queues, chains, account }
    }

    /// Whether commands that it has taken need another turn.
    #[inline]
    pub(super) fn has_unfinished_work(&self) -> bool {
        !self.queues.deferred.is_empty() || self.chains.has_work()
    }

    /// Gives the group, whose key is `key`, its turn at up to `ready` new commands.
    #[inline]
    pub(super) fn turn(
        &mut self,
        datapath: &mut Datapath,
        routers: &mut Routers,
        reader: &mut Reader,
        shared: &Shared,
        key: usize,
        ready: u32,
    ) -> Cost {
        let (Self { client, queues, chains, .. }, guard) = (self, reader.enter());
        datapath.exits.check();
        let translator = Translator { guard: &guard, shared, client };
        if let Some(id) = client.router() {
            return queues
                .measure(|queues| routers.turn(datapath, translator, id, key, queues, ready));
        }

        let (mut plain, mut cost) = (PlainIo::new(translator, datapath.poller), Cost::default());
        if queues.deferred.is_empty() {
            while cost.commands < ready && cost.bytes < TURN_BYTES {
                let (permit, command) = queues.take(key);
                match command.opcode {
                    chain::RUN => chains.start(translator, queues, permit, &command),
                    _ => cost.bytes += plain.start(datapath, queues, permit, &command),
                }
                cost.commands += 1;
            }
        } else {
            retry_deferred(datapath, translator, queues, chains, &mut plain);
        }
        plain.finish(queues);
        if chains.has_work() {
            chains.run(datapath, translator, queues, &mut cost);
        }
        cost
    }

    /// If a timed command has completed, gives its latency to its file. Call it once the host has
    /// been told, so that the host does not wait for this.
    #[inline]
    pub(super) fn report_latency(&mut self, reader: &mut Reader, shared: &Shared, poller: usize) {
        if self.queues.sampler.has_sample() {
            self.record_sample(reader, shared, poller);
        }
    }

    #[cold]
    fn record_sample(&mut self, reader: &mut Reader, shared: &Shared, poller: usize) {
        let Sample { command, latency, weight } = self.queues.sampler.take();
        let file = match command.opcode {
            chain::RUN => {
                let file = chain::Run::decode(&command).file;
                Ok((file.window, DeviceId(file.nsid)))
            }
            _ => Request::decode(&command, &self.client).map(|it| (it.window, it.device)),
        };
        let guard = reader.enter();
        if let Ok((window, device)) = file
            && let Ok(window) =
                shared.iommu.window(&guard, self.client.pasid, window.0, device, Access::NONE)
        {
            window.file.meter.time(poller, latency, weight.into());
        }
    }
}

/// Starts deferred commands again. They were charged for when they were taken.
#[inline(never)]
fn retry_deferred(
    datapath: &mut Datapath,
    translator: Translator<'_>,
    queues: &mut QueueGroup,
    chains: &mut Chains,
    plain: &mut PlainIo<'_>,
) {
    for _ in 0..queues.deferred.len().min(BATCH) {
        let Some((permit, command)) = queues.deferred.pop_front() else { break };
        match command.opcode {
            chain::RUN => chains.start(translator, queues, permit, &command),
            _ => _ = plain.start(datapath, queues, permit, &command),
        }
    }
}
