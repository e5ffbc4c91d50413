//! A queue group's turn at its chains.
//!
//! Several chains move together. Each takes a hop, then the memory for all their next hops is asked
//! for at once, so that the misses in the cache and in the TLB overlap.

use std::sync::Arc;

use arrayvec::ArrayVec;
use byway_nvme::chain::ABORTED;

use super::reads::{Fetched, Located};
use super::relay::RelayedHops;
use super::{Chains, HOP_COST, Task};
use crate::datapath::Datapath;
use crate::failure::Failure;
use crate::meter::Kind;
use crate::queue::QueueGroup;
use crate::share::Cost;
use crate::shared::Translator;

/// The chains that move together.
const MAX_BATCH: usize = 16;
/// A turn ends once its hops have cost this much, which takes some microseconds.
const TURN_COST: u32 = 64 << 10;
/// About how much of that cost a poller gets through in a nanosecond.
const COST_PER_NS: u32 = 4;
/// How much of each read to ask for ahead.
const PREFETCH: usize = 2048;

struct Member<'g> {
    /// `None` once it has left the batch.
    task: Option<Box<Task>>,
    /// Where its next reads are, which holds only for this turn.
    located: Located<'g>,
}

impl Chains {
    /// Gives the chains their turn, and adds what it took to `cost`.
    #[inline(never)]
    pub fn run(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'_>,
        queues: &mut QueueGroup,
        cost: &mut Cost,
    ) {
        if queues.is_deleting() {
            let aborted = self.runnable.iter_mut().filter(|task| queues.is_aborted(task.permit));
            aborted.for_each(|task| task.fail(ABORTED));
        }
        let (mut batch, mut spent) = (ArrayVec::<Member<'_>, MAX_BATCH>::new(), 0);
        let mut moved = true;
        while std::mem::take(&mut moved) && spent < TURN_COST {
            while !batch.is_full()
                && let Some(task) = self.runnable.pop_front()
            {
                batch.push(Member { task: Some(task), located: Located::new() });
            }
            let (mut visited, mut left) = (0, false);
            while visited < batch.len() && spent < TURN_COST {
                let member = &mut batch[visited];
                let hop_cost = self.visit(datapath, translator, member);
                left |= member.task.as_ref().is_none_or(|task| task.ended.is_some());
                moved |= hop_cost.is_some();
                spent += HOP_COST + hop_cost.unwrap_or(0);
                visited += 1;
            }
            let ahead = || batch.iter().flat_map(|member| &member.located);
            ahead().for_each(|blocks| blocks.prefetch(1));
            ahead().for_each(|blocks| blocks.prefetch(PREFETCH));
            if visited < batch.len() {
                batch.rotate_left(visited);
            }
            if left {
                self.finish(datapath.poller, translator, queues, &mut batch, cost);
            }
        }
        self.runnable.extend(batch.drain(..).filter_map(|member| member.task));
        cost.chain_ns = spent / COST_PER_NS;
    }

    /// Takes a member's next hop and returns its cost, or else starts the hop's reads.
    #[inline]
    fn visit<'g>(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'g>,
        member: &mut Member<'g>,
    ) -> Option<u32> {
        let task = member.task.as_mut().filter(|task| task.ended.is_none())?;
        match task.hop(datapath, translator, &mut member.located, self.waiting.vacant_key()) {
            Ok(Fetched::All) => return Some(task.chain.cost()),
            Ok(Fetched::NotYet) => {}
            Ok(Fetched::MustRelay { file, window }) => {
                let (poller, client) = (Arc::clone(&self.inbox), Arc::clone(translator.client));
                let task = member.task.take()?;
                RelayedHops { task, file, window, poller, client }
                    .start(&translator.shared.workers);
                datapath.relayed += 1;
                return None;
            }
            Err(failure) => task.fail(failure),
        }
        if task.in_flight > 0 {
            self.waiting.insert(member.task.take()?);
        }
        None
    }

    /// Completes the chains that have ended, back to back, since the client is watching the memory
    /// that this writes.
    fn finish(
        &mut self,
        poller: usize,
        translator: Translator<'_>,
        queues: &mut QueueGroup,
        batch: &mut ArrayVec<Member<'_>, MAX_BATCH>,
        cost: &mut Cost,
    ) {
        let mut completions = ArrayVec::<_, MAX_BATCH>::new();
        for member in batch.iter_mut() {
            let Some(task) = member.task.take_if(|task| task.ended.is_some()) else { continue };
            let failure = task.ended.and_then(Result::err);
            completions.push((task.permit, failure.unwrap_or_else(|| task.deliver(translator))));
            let counters = &translator.client.counters[poller];
            if task.was_relayed {
                counters.add_relayed()
            } else {
                counters.add_direct()
            }
            for (index, file) in task.files.iter().enumerate() {
                cost.bytes += file.bytes as usize;
                match file.window(translator).map(|window| &window.get().file.meter) {
                    Ok(_) if index > 0 && file.bytes == 0 => {}
                    Ok(meter) if task.was_relayed => meter.count_relayed(Kind::Read, file.bytes),
                    Ok(meter) => meter.count_direct(poller, Kind::Read, file.bytes),
                    Err(_) => {}
                }
            }
            self.spare.push(task);
        }
        completions.into_iter().for_each(|(permit, fields)| queues.post(permit, fields));
        batch.retain(|member| member.task.is_some());
    }
}

impl Task {
    /// Calls the function if the hop's reads are in. `key` is where the chain would wait for them.
    #[inline]
    fn hop<'g>(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'g>,
        located: &mut Located<'g>,
        key: usize,
    ) -> Result<Fetched, Failure> {
        self.copy_located(located);
        let fetched = match self.unstarted {
            0 => self.when_due(),
            _ => self.fetch(datapath, translator, key)?,
        };
        if matches!(fetched, Fetched::All) && self.step() {
            self.locate(translator, located);
        }
        Ok(fetched)
    }
}
