//! The cost model that moves a file between the local and the direct route.
//!
//! Callers time a sample of a file's operations. For each, the model estimates what the other route
//! would have cost, and adds up the difference. The file moves once that saving is several times the
//! price of moving, and it has been used for so long that a wrong move would hardly show. Nothing
//! here makes a system call, and all times are nanoseconds.

use crate::{Kind, Operation, Sample};

/// How many times the price of a move the saving must be.
const PAYBACK: i64 = 4;
/// How many times the worst that a move can lose the saving must have lasted, by the clock.
const TIME_OVER_LOSS: i64 = 12;
/// Attaching a file, or detaching it.
const MOVE: i64 = 200_000;
/// The same where it waits for a time slice, or for a disk to take the dirty pages.
const SLOW_MOVE: i64 = 3_000_000;
/// A command's trip to a poller on another CPU and back, and on the caller's own. The first is for a
/// near CPU, since only a trial finds out the distance.
const ROUND_TRIP: i64 = 400;
const CONTEXT_SWITCHES: i64 = 6_000;
/// What a worker thread adds to a relayed command.
const RELAY: i64 = 15_000;
/// A page-cache hit, without its copy.
const SYSTEM_CALL: i64 = 420;
/// What a hit in the read cache saves of that.
const HIT_SAVING: i64 = 350;
/// A disk's latency. A read or write in RAM that takes longer was preempted.
const DISK: i64 = 50_000;
/// The direct route must save this fraction of the time that passes. So old savings lapse, and one
/// that the program would not notice moves nothing.
const LEAST_SHARE: i64 = 16;
/// The same for operations that keep a poller's CPU busy.
const LEAST_SHARE_WITH_POLLER: i64 = 4;
/// How far the saving may go below zero, so that no single sample moves a file.
const FLOOR: i64 = -2 * DISK * Sample::ONE_IN as i64;
/// How often to look at the [`Facts`] while they matter.
const REVIEW_EVERY: u64 = 5_000_000;

/// What the model cannot learn from samples.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// Whether the volume's medium is RAM.
    pub is_in_memory: bool,
    /// The file's size.
    pub size: u64,
    /// The bytes of the file that have blocks.
    pub allocated: u64,
    /// Whether the page cache has room for the whole file.
    pub fits_in_memory: bool,
    /// Whether its reads can use the read cache, and that has a budget for the whole file.
    pub fits_in_cache: bool,
    /// Whether the poller can have a CPU to itself at this instant.
    pub has_spare_cpu: bool,
}

/// What to do with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Leave it on its route.
    Stay,
    /// Attach it.
    Direct,
    /// Attach it if its read cache has been given memory, and else ask for that. Finding memory can take
    /// ten times as long as the copy, and a direct file would miss meanwhile.
    Reserve,
    /// Detach it.
    Local {
        /// Whether to read all of it into the page cache, which then beats missing page by page.
        refill: bool,
    },
}

/// The model's state for one open file.
#[derive(Clone, Debug)]
pub struct Policy {
    is_direct: bool,
    /// Whether only a run of growing writes may take the file off the direct route.
    prefers_direct: bool,
    facts: Facts,
    /// A bit for each of the last four reviews that found no spare CPU; `None` before the first.
    crowded: Option<u8>,
    /// What the other route would have saved lately.
    saving: i64,
    /// When that saving began.
    saving_since: u64,
    /// The direct operations behind that saving, each of which could miss the page cache.
    possible_misses: i64,
    /// What may yet be lost while the read cache fills, which takes a CPU and is slow where new memory
    /// is. Hits use it up too.
    allowance: i64,
    /// Whether the last decision was [`Decision::Reserve`].
    is_reserving: bool,
    /// Whether a read has missed the read cache since the last review.
    has_missed: bool,
    /// What a direct file may lose before it returns. On a busy machine its first write and sync, which
    /// are relayed, take milliseconds.
    tolerance: i64,
    /// What the direct route has saved since the file took it.
    gain: i64,
    /// The bytes of the file that the page cache has kept while it is direct.
    cached: u64,
    /// The share of overwrites that land in holes, in percent.
    hole_percent: i64,
    /// The bytes that local overwrites have written since the last review.
    overwritten: u64,
    /// Whether any sample has been a read, and any a write.
    has_read: bool,
    has_written: bool,
    /// A bit for each of the last eight sampled writes that needed new blocks, after which a sync needs
    /// the journal.
    allocations: u8,
    /// The recent cost, on the local route, of a write's unit, a sync and a chain.
    local_write: i64,
    local_sync: i64,
    local_chain: i64,
    /// Each move that did not pay doubles the saving that the next needs.
    doublings: u32,
    last_sample: u64,
    last_review: u64,
}

impl Policy {
    /// For a file that was opened at `now`, on the local route.
    pub const fn new(now: u64, prefers_direct: bool) -> Self {
        Self {
            is_direct: false,
            prefers_direct,
            facts: Facts {
                is_in_memory: true,
                size: 0,
                allocated: 0,
                fits_in_memory: true,
                fits_in_cache: true,
                has_spare_cpu: true,
            },
            crowded: None,
            saving: 0,
            saving_since: now,
            possible_misses: 0,
            allowance: 0,
            is_reserving: false,
            has_missed: false,
            tolerance: 0,
            gain: 0,
            cached: 0,
            hole_percent: 0,
            overwritten: 0,
            has_read: false,
            has_written: false,
            allocations: 0,
            local_write: 2 * SYSTEM_CALL,
            local_sync: 2 * RELAY,
            local_chain: 8 * SYSTEM_CALL,
            doublings: 0,
            last_sample: now,
            last_review: now,
        }
    }

    /// When the file was opened, or else last sampled.
    pub fn last_use(&self) -> u64 {
        self.last_sample
    }

    /// Whether a local file is on its way to earning the direct route, and has made up for any move
    /// that did not pay.
    pub fn would_gain(&self) -> bool {
        let owed = |amount: i64| amount - (amount >> self.doublings);
        !self.is_direct
            && self.crowded.is_some()
            && self.saving > owed(self.threshold())
            && self.saving_time() >= owed(self.least_saving_time())
    }

    /// Adds a sample. Returns whether a [`review`](Self::review) is due.
    pub fn record(&mut self, sample: Sample) -> bool {
        let Sample { operation, end: now, .. } = sample;
        let weight = i64::from(Sample::ONE_IN / operation.sampling_rate());
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_sample, now)) as i64;
        let write_end = operation.offset.saturating_add(operation.len as u64);
        let grows = operation.kind == Kind::Write && write_end > self.facts.size;
        self.has_read |= operation.kind.reads();
        self.has_written |= operation.kind == Kind::Write;
        if grows && operation.offset != u64::MAX {
            self.facts.allocated += write_end - operation.offset.max(self.facts.size);
            self.facts.size = write_end;
        } else if operation.kind == Kind::Write && !grows && !self.is_direct {
            self.overwritten += weight as u64 * operation.len as u64;
        }
        let saving = if self.prefers_direct && !grows && operation.kind != Kind::Sync {
            // No run of growing writes is under way, which decides the matter.
            if self.is_direct { 2 * FLOOR - self.saving } else { self.threshold() - FLOOR }
        } else if self.is_direct {
            let saving = weight * self.saving_if_local(&sample, weight);
            self.gain -= saving;
            self.has_missed |= operation.kind.reads();
            let allowed = if sample.was_relayed { 0 } else { saving.clamp(0, self.allowance) };
            self.allowance -= allowed;
            saving - allowed
        } else {
            let adds_poller = match operation.kind {
                Kind::Read | Kind::CachedChain => !self.facts.fits_in_cache,
                // The kernel's threads take a CPU for a local one.
                Kind::Sync => false,
                _ => true,
            };
            let share = if adds_poller { LEAST_SHARE_WITH_POLLER } else { LEAST_SHARE };
            weight * self.saving_if_direct(&sample, grows) - elapsed / share
        };
        if self.saving <= 0 {
            self.saving_since = now;
        }
        // With nothing kept above the threshold, a file moves only for what it is doing now.
        self.saving = self.saving.saturating_add(saving).clamp(FLOOR, self.threshold());
        if self.saving == FLOOR {
            self.possible_misses = 0;
        }
        let is_stale = now.saturating_sub(self.last_review) > REVIEW_EVERY;
        // The file may have blocks that the model has not seen written.
        let may_overwrite = match self.crowded {
            None => self.allocations != 0,
            Some(_) => operation.kind == Kind::Write && !grows && self.allocations & 1 != 0,
        };
        (self.is_move_due() && (is_stale || !self.is_reserving))
            || (is_stale && may_overwrite)
            || (is_stale && self.crowded.is_some() && (self.is_direct || self.saving > 0))
            || (is_stale && self.hole_percent > 0 && self.overwritten > 0)
            || (is_stale && self.is_crowded() && saving + weight * CONTEXT_SWITCHES > FLOOR)
    }

    /// Adds reads that hit the read cache, which are too quick to time.
    pub fn note_hits(&mut self, hits: u32) {
        let gain = i64::from(hits) * HIT_SAVING;
        (self.gain, self.saving) = (self.gain + gain, (self.saving - gain).max(FLOOR));
        self.allowance = (self.allowance - gain).max(0);
    }

    /// Adds a wait for the lease, which is too rare to be sampled.
    pub fn note_wait(&mut self, time: u64) {
        if self.is_direct && !self.prefers_direct {
            (self.gain, self.saving) = (self.gain - time as i64, self.saving + time as i64);
        }
    }

    /// Whether the file has earned its move, and with it a read cache that is filled at once.
    pub fn awaits_cache(&self) -> bool {
        self.allowance > 0
    }

    /// The read cache is not being filled.
    pub fn note_cache_refused(&mut self) {
        self.allowance = 0;
    }

    /// Takes fresh facts, or `None` if the file cannot be direct now, and decides.
    pub fn review(&mut self, now: u64, facts: Option<Facts>) -> Decision {
        self.last_review = now;
        let Some(facts) = facts else {
            self.note_refusal();
            return Decision::Stay;
        };
        if self.crowded.is_none() {
            // Until now the model has assumed the best of the machine, and known nothing of the file.
            (self.saving, self.allocations) = (self.saving.min(0), 0);
        } else if facts.size > self.facts.size && !self.is_direct && !self.prefers_direct {
            // Writes that were not sampled have grown it, and the syncs' saving was for them.
            (self.saving, self.allocations) = (self.saving.min(0), self.allocations | 1);
        }
        if !std::mem::take(&mut self.has_missed) {
            self.allowance = 0;
        }
        // The thread that fills the cache is no sign of a busy machine.
        let is_filling = self.allowance > 0 || self.is_reserving;
        let has_spare_cpu = facts.has_spare_cpu || (is_filling && !self.is_crowded());
        self.learn(Facts { has_spare_cpu, ..facts });
        self.is_reserving &= !self.is_direct && self.saving > 0;
        if !self.is_move_due() {
            Decision::Stay
        } else if self.is_direct {
            Decision::Local { refill: 0 < self.refill() && self.refill() < self.cost_of_misses() }
        } else if self.fills_cache() && !self.prefers_direct {
            self.is_reserving = true;
            Decision::Reserve
        } else {
            Decision::Direct
        }
    }

    /// The file has been attached, with `cached` of its bytes in the page cache.
    pub fn note_direct(&mut self, facts: Facts, cached: u64) {
        let has_earned = !self.prefers_direct && self.is_move_due();
        self.learn(facts);
        let allowance = (PAYBACK << self.doublings) * self.copy_time() + self.move_time();
        self.allowance = if has_earned && facts.fits_in_cache { allowance } else { 0 };
        (self.is_direct, self.cached, self.gain, self.possible_misses) = (true, cached, 0, 0);
        (self.has_missed, self.is_reserving) = (self.has_read, false);
        // One slow sample must not undo a move that took long to earn.
        let margin = if has_earned { self.copy_time() } else { 0 };
        self.saving = if self.prefers_direct { FLOOR } else { FLOOR.max(-margin) };
        self.tolerance = PAYBACK * if has_earned { self.move_time() } else { MOVE };
    }

    /// The file has been detached, for whatever reason.
    pub fn note_local(&mut self) {
        let has_paid = self.gain >= self.worst_loss();
        self.note_refusal();
        if has_paid {
            self.doublings = 0;
        }
    }

    /// The file could not be attached.
    pub fn note_refusal(&mut self) {
        (self.is_direct, self.saving, self.allowance) = (false, 0, 0);
        (self.is_reserving, self.doublings) = (false, (self.doublings + 1).min(10));
    }

    fn learn(&mut self, facts: Facts) {
        let percent = |part: u64, all: u64| (part.saturating_mul(100) / all.max(1)).min(100) as i64;
        let holes = percent(facts.size.saturating_sub(facts.allocated), facts.size);
        let filled = facts.allocated.saturating_sub(self.facts.allocated);
        // A database's holes are mostly its unused tail, so new blocks are the better guide.
        self.hole_percent = match std::mem::take(&mut self.overwritten) {
            _ if holes == 0 || self.crowded.is_none() => holes,
            0 => self.hole_percent,
            written => percent(filled, written),
        };
        let busy = u8::from(!facts.has_spare_cpu);
        self.crowded = Some(self.crowded.map_or(0xf * busy, |bits| (bits << 1 | busy) & 0xf));
        self.facts = facts;
    }

    /// One look proves little: any thread of the kernel's may be running.
    fn is_crowded(&self) -> bool {
        self.crowded.is_some_and(|bits| bits.count_ones() > 2)
    }

    /// The sample's time for each of the operations in flight, less any preemption.
    fn measured(&self, sample: &Sample) -> i64 {
        let Sample { operation, start, end, .. } = *sample;
        let is_quick =
            self.facts.is_in_memory && operation.kind != Kind::Sync && !sample.was_relayed;
        let longest = DISK * operation.units() * if is_quick { 1 } else { 20 };
        let depth = if self.is_direct { operation.depth.max(1) } else { 1 };
        (end.saturating_sub(start) as i64 / depth as i64).min(longest)
    }

    /// The estimate for a command that the device serves from RAM.
    fn direct_in_memory(&self, operation: &Operation) -> i64 {
        let trip = if self.is_crowded() { CONTEXT_SWITCHES } else { ROUND_TRIP };
        // A lone read is copied twice, the second time out of the poller's cache.
        let is_lone_read = operation.kind == Kind::Read && operation.depth == 1;
        let copy = operation.len >> if is_lone_read { 3 } else { 5 };
        let hops =
            if operation.kind.reads() && operation.kind != Kind::Read { ROUND_TRIP } else { 0 };
        trip / operation.depth.max(1) as i64 + copy as i64 + hops
    }

    /// What a write adds to a later hit, which finds its bytes in the poller's CPU cache.
    fn cost_to_hits(&self, operation: &Operation) -> i64 {
        let applies = operation.kind == Kind::Write && self.has_read && self.facts.fits_in_cache;
        if applies { operation.len as i64 >> 3 } else { 0 }
    }

    fn saving_if_direct(&mut self, sample: &Sample, grows: bool) -> i64 {
        let (operation, here) = (&sample.operation, self.measured(sample));
        let is_in_memory = self.facts.is_in_memory;
        let average = |mean: &mut i64, latest: i64| *mean += (latest - *mean) / 8;
        match operation.kind {
            Kind::Write => {
                let percent = if grows { 100 } else { self.hole_percent };
                self.allocations = self.allocations << 1 | u8::from(percent > 10);
                if percent > 0 {
                    return (here - self.direct_in_memory(operation)).min(0)
                        - RELAY * percent / 100;
                }
                average(&mut self.local_write, here / operation.units());
            }
            Kind::Resize => {
                self.allocations |= 1;
                return -MOVE / PAYBACK;
            }
            Kind::Lock => return -MOVE / PAYBACK,
            Kind::Sync if self.allocations != 0 => return -RELAY,
            Kind::Sync => average(&mut self.local_sync, here),
            Kind::Chain | Kind::CachedChain => average(&mut self.local_chain, here),
            Kind::Read => {}
        }
        let by_device = match operation.kind {
            _ if is_in_memory => {
                here - self.direct_in_memory(operation) - self.cost_to_hits(operation)
            }
            // A disk is no quicker by either route, but the device keeps many reads in flight.
            kind if kind.reads() => here - here.max(DISK) / operation.depth.max(1) as i64,
            Kind::Write => -DISK / operation.depth.max(1) as i64,
            _ => 0,
        };
        match operation.kind {
            Kind::Read if self.facts.fits_in_cache => by_device.max(HIT_SAVING),
            Kind::CachedChain if self.facts.fits_in_cache => by_device.max(here.min(DISK) / 2),
            _ => by_device,
        }
    }

    fn saving_if_local(&mut self, sample: &Sample, weight: i64) -> i64 {
        let (operation, is_in_memory) = (&sample.operation, self.facts.is_in_memory);
        let (estimate, measured) = (self.direct_in_memory(operation), self.measured(sample));
        let here = match (is_in_memory && !sample.was_relayed, operation.depth) {
            // The time to such a completion is mostly the caller's own.
            (true, 2..) => estimate,
            // The poller's CPU is then someone's loss, however soon it answers.
            (true, _) if self.is_crowded() => measured.max(estimate),
            _ => measured,
        };
        let there = match operation.kind {
            Kind::Resize | Kind::Lock => return MOVE / PAYBACK,
            Kind::Sync if sample.was_relayed && !self.is_crowded() => return RELAY,
            // A worker then waits for a CPU, and that is most of the time.
            Kind::Sync | Kind::Write if sample.was_relayed && self.is_crowded() => return measured,
            Kind::Write if sample.was_relayed => return measured.min(RELAY),
            Kind::Sync if is_in_memory => return here - self.local_sync,
            Kind::Sync => return 0,
            kind if kind.reads() && !self.facts.fits_in_memory => return 0,
            Kind::Read => SYSTEM_CALL + (operation.len >> 4) as i64,
            Kind::Chain | Kind::CachedChain => self.local_chain,
            Kind::Write => {
                self.cached = 0;
                self.local_write * operation.units()
            }
        };
        self.possible_misses += weight;
        here + self.cost_to_hits(operation) - there
    }

    /// Reading `bytes` into the page cache in order.
    fn cost_to_read(&self, bytes: u64) -> i64 {
        (if self.facts.is_in_memory { bytes / 3 } else { bytes }) as i64
    }

    fn refill(&self) -> i64 {
        self.cost_to_read(self.facts.size.saturating_sub(self.cached))
    }

    fn cost_of_misses(&self) -> i64 {
        let miss = if self.facts.is_in_memory { RELAY } else { DISK };
        // A miss in a hole reads nothing.
        let percent = (self.facts.allocated.saturating_mul(100) / self.facts.size.max(1)).min(100);
        self.possible_misses.saturating_mul(miss * percent as i64 / 100)
    }

    fn move_time(&self) -> i64 {
        let is_slow = self.is_crowded() || (self.has_written && !self.facts.is_in_memory);
        if is_slow { SLOW_MOVE } else { MOVE }
    }

    fn fills_cache(&self) -> bool {
        self.has_read && self.facts.fits_in_cache
    }

    /// Going direct fills the read cache or loses the page cache: a copy of the file either way.
    /// Holes take room only in the first.
    fn copy_time(&self) -> i64 {
        (if self.fills_cache() { self.facts.size } else { self.facts.allocated }) as i64 / 3
    }

    fn price(&self) -> i64 {
        if self.prefers_direct { MOVE } else { self.copy_time() + self.move_time() }
    }

    /// Going direct, losing enough to return, and returning.
    fn worst_loss(&self) -> i64 {
        if self.prefers_direct { MOVE } else { self.price() + PAYBACK * self.move_time() }
    }

    fn saving_time(&self) -> i64 {
        self.last_sample.saturating_sub(self.saving_since) as i64
    }

    /// The threads of a program save side by side, but a move holds up all of them.
    fn least_saving_time(&self) -> i64 {
        let is_free = self.is_direct || self.prefers_direct || self.crowded.is_none();
        if is_free { 0 } else { self.worst_loss().saturating_mul(TIME_OVER_LOSS << self.doublings) }
    }

    fn is_move_due(&self) -> bool {
        self.saving >= self.threshold() && self.saving_time() >= self.least_saving_time()
    }

    fn threshold(&self) -> i64 {
        match (self.is_direct, self.prefers_direct) {
            (true, true) => (PAYBACK * MOVE) << self.doublings.min(6),
            (false, true) => PAYBACK * MOVE,
            // Going direct has allowed for the refill already, and delay only adds to the loss.
            (true, false) => self.tolerance + self.refill().min(self.cost_of_misses()) / 2,
            (false, false) => self.price().saturating_mul(PAYBACK << self.doublings),
        }
    }
}

#[cfg(test)]
mod tests;
