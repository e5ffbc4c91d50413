//! A lane's turn at its chains.
//!
//! Several chains move together. Each takes a hop, then the memory for all their next hops is asked
//! for at once, so that the misses in the cache and in the TLB overlap.

use arrayvec::ArrayVec;
use byway_nvme::chain::ABORTED;

use super::kernel::KernelHops;
use super::reads::{Fetched, Located};
use super::{HOP_COST, Run, Turn};
use crate::failure::Failure;
use crate::meter::Kind;
use crate::poller::Lane;
use crate::poller::engine::Engine;
use crate::share::Work;

/// The chains that move together.
const WAVE: usize = 16;
/// A turn ends once its hops have cost this much, which takes some microseconds.
const TURN_COST: u32 = 64 << 10;
/// About how much of that cost a poller gets through in a nanosecond.
const COST_PER_NS: u32 = 4;
/// How much of each read to ask for ahead.
const PREFETCH: usize = 2048;

struct Member<'g> {
    /// `None` once it has left the wave.
    run: Option<Box<Run>>,
    /// Where its next reads are, which holds only for this turn.
    located: Located<'g>,
}

impl Engine {
    /// Gives a lane's chains their turn.
    #[inline(never)]
    pub fn run_chains(&mut self, turn: Turn<'_>, lane: &mut Lane, work: &mut Work) {
        if lane.is_closing() {
            let mut runnable = std::mem::take(&mut lane.chains.runnable);
            let doomed = runnable.iter_mut().filter(|run| lane.abandons(run.ticket));
            doomed.for_each(|run| run.fail(ABORTED));
            lane.chains.runnable = runnable;
        }
        let (mut wave, mut spent) = (ArrayVec::<Member<'_>, WAVE>::new(), 0);
        let mut moved = true;
        while std::mem::take(&mut moved) && spent < TURN_COST {
            while !wave.is_full()
                && let Some(run) = lane.chains.runnable.pop_front()
            {
                wave.push(Member { run: Some(run), located: Located::new() });
            }
            let (mut visited, mut left) = (0, false);
            while visited < wave.len() && spent < TURN_COST {
                let member = &mut wave[visited];
                let cost = self.visit(turn, lane, member);
                left |= member.run.as_ref().is_none_or(|run| run.ended.is_some());
                moved |= cost.is_some();
                spent += HOP_COST + cost.unwrap_or(0);
                visited += 1;
            }
            let ahead = || wave.iter().flat_map(|member| &member.located);
            ahead().for_each(|blocks| blocks.prefetch(1));
            ahead().for_each(|blocks| blocks.prefetch(PREFETCH));
            if visited < wave.len() {
                wave.rotate_left(visited);
            }
            if left {
                self.finish(turn, lane, &mut wave, work);
            }
        }
        lane.chains.runnable.extend(wave.drain(..).filter_map(|member| member.run));
        work.chain_ns = spent / COST_PER_NS;
    }

    /// Takes a member's next hop and returns its cost, or else starts the hop's reads.
    #[inline]
    fn visit<'g>(
        &mut self,
        turn: Turn<'g>,
        lane: &mut Lane,
        member: &mut Member<'g>,
    ) -> Option<u32> {
        let run = member.run.as_mut().filter(|run| run.ended.is_none())?;
        match self.hop(turn, run, &mut member.located, lane.chains.waiting.vacant_key()) {
            Ok(Fetched::All) => return Some(run.chain.cost()),
            Ok(Fetched::NotYet) => {}
            Ok(Fetched::NeedsKernel(window)) => {
                let (poller, client) = (self.mailbox.clone(), turn.client.clone());
                let run = member.run.take()?;
                turn.shared.workers.submit(KernelHops { run, window, poller, client });
                self.jobs += 1;
                return None;
            }
            Err(failure) => run.fail(failure),
        }
        if run.in_flight > 0 {
            lane.chains.waiting.insert(member.run.take()?);
        }
        None
    }

    /// `key` is where the chain would wait for the medium.
    #[inline]
    fn hop<'g>(
        &mut self,
        turn: Turn<'g>,
        run: &mut Run,
        located: &mut Located<'g>,
        key: usize,
    ) -> Result<Fetched, Failure> {
        let window = turn.window(run.file)?;
        let table = window.get().mapping.table(turn.guard);
        run.copy_located(located);
        let fetched = match run.unstarted {
            0 => run.when_due(),
            _ => self.fetch(turn, run, key, window, table)?,
        };
        if matches!(fetched, Fetched::All) && run.step() {
            turn.locate(run, &table, located);
        }
        Ok(fetched)
    }

    /// Completes the chains that have ended, back to back, since the client is watching the memory
    /// that this writes.
    fn finish(
        &mut self,
        turn: Turn<'_>,
        lane: &mut Lane,
        wave: &mut ArrayVec<Member<'_>, WAVE>,
        work: &mut Work,
    ) {
        let mut endings = ArrayVec::<_, WAVE>::new();
        for member in wave.iter_mut() {
            let Some(run) = member.run.take_if(|run| run.ended.is_some()) else { continue };
            let failure = run.ended.and_then(Result::err);
            endings.push((run.ticket, failure.unwrap_or_else(|| turn.deliver(&run))));
            let counters = &turn.client.counters[self.index];
            if run.used_kernel {
                counters.add_kernel()
            } else {
                counters.add_direct()
            }
            work.bytes += run.bytes as usize;
            match turn.window(run.file).map(|window| &window.get().file.meter) {
                Ok(meter) if run.used_kernel => meter.count_kernel(Kind::Read, run.bytes),
                Ok(meter) => meter.count_direct(self.index, Kind::Read, run.bytes),
                Err(_) => {}
            }
            lane.chains.spare.push(run);
        }
        endings.into_iter().for_each(|(ticket, ending)| lane.post(ticket, ending));
        wave.retain(|member| member.run.is_some());
    }
}
