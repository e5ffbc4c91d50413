//! Whose turn it is: deficit round-robin by cost, among tenants and then among each one's queue groups.
//!
//! Each turn is charged to the group's credit, and a group with none left is skipped. When only such
//! groups have work, every group gets its quantum. Costs are nanoseconds of a poller's time, as
//! estimated from commands and bytes. A group that has the poller to itself is not charged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PolledGroup;
use super::run_queue::RunQueue;
use crate::share::{Cost, Share};

const COMMAND_COST: i64 = 60;
const BYTES_PER_COST: i64 = 25;
/// The smallest quantum, enough for a full turn.
const QUANTUM: i64 = 8_000;
/// A group among others may have this many quanta in flight, so that no one fills a disk's queue.
const QUANTA_IN_FLIGHT: i64 = 6;
/// How long skipped groups wait for the next command of one that has credit left, as in
/// anticipatory I/O scheduling.
const ANTICIPATION: Duration = Duration::from_micros(4);
/// Groups that are served within this time of each other are taken to compete.
const CONTENTION_WINDOW: Duration = Duration::from_millis(10);

/// A group's credit and quantum.
#[derive(Debug)]
pub struct Account {
    share: Arc<Share>,
    is_limited: bool,
    credit: i64,
    quantum: i64,
    /// The refill that it last took part in.
    cycle: u64,
    /// The size of its recent commands.
    bytes_each: i64,
}

impl Account {
    pub fn new(share: &Arc<Share>) -> Self {
        Self {
            share: Arc::clone(share),
            is_limited: share.is_limited(),
            credit: QUANTUM,
            quantum: QUANTUM,
            cycle: 0,
            bytes_each: 0,
        }
    }

    fn refill(&mut self, cycle: u64) {
        (self.credit, self.cycle) = ((self.credit + self.quantum).min(self.quantum), cycle);
    }
}

/// The groups that had work in this round and no credit.
#[derive(Clone, Copy, Debug)]
struct Skipped {
    largest_quantum: i64,
    /// Whether one refill would give any of them credit.
    one_refill_is_enough: bool,
}

/// One poller's choice among its groups.
#[derive(Debug, Default)]
pub struct Scheduler {
    cycle: u64,
    last_served: Option<usize>,
    has_switched: bool,
    /// While this is set, groups compete and turns are charged.
    contended_until: Option<Instant>,
    skipped: Option<Skipped>,
    /// The group served last of those that have credit left.
    anticipated: Option<usize>,
    /// Since when the skipped groups have been waiting for it.
    anticipated_since: Option<Instant>,
    /// Groups that are not polled although they have commands, and when to look at them again.
    throttled: Vec<usize>,
    release_at: Option<Instant>,
    has_newly_throttled: bool,
    /// Each tenant's first group and count of groups, during a refill.
    tenants: Vec<(usize, i64)>,
}

impl Scheduler {
    /// How many of its `ready` new commands a group may start; `None` if it gets no turn.
    #[inline]
    pub fn admit(&mut self, key: usize, group: &mut PolledGroup, ready: u32) -> Option<u32> {
        if self.contended_until.is_none() && !group.account.is_limited {
            return Some(ready);
        }
        self.admit_limited(key, group, ready)
    }

    fn admit_limited(&mut self, key: usize, group: &mut PolledGroup, ready: u32) -> Option<u32> {
        let (in_flight, account) = (i64::from(group.queues.in_flight()), &mut group.account);
        let mut allowed = Ok(ready);
        if let Some(contended_until) = self.contended_until {
            if account.cycle != self.cycle {
                account.refill(self.cycle);
            }
            let outstanding = in_flight * (COMMAND_COST + account.bytes_each / BYTES_PER_COST);
            if account.credit <= 0 {
                let skipped = self
                    .skipped
                    .get_or_insert(Skipped { largest_quantum: 0, one_refill_is_enough: false });
                skipped.largest_quantum = skipped.largest_quantum.max(account.quantum);
                skipped.one_refill_is_enough |= account.credit + account.quantum > 0;
                return None;
            } else if outstanding >= QUANTA_IN_FLIGHT * account.quantum {
                // Its next completion brings it back sooner.
                allowed = Err(contended_until);
            }
        }
        if account.is_limited && allowed.is_ok() {
            allowed = account.share.allow(ready, account.bytes_each as u64, Instant::now());
        }
        match allowed {
            Ok(ready) => Some(ready),
            // What has started is never throttled, since the deletion of its queue waits for it.
            Err(_) if group.has_unfinished_work() => Some(0),
            Err(until) => self.throttle(key, group, until),
        }
    }

    #[cold]
    fn throttle(&mut self, key: usize, group: &mut PolledGroup, until: Instant) -> Option<u32> {
        // The host is not asked to kick, since it has already rung.
        (group.queues.parked, self.has_newly_throttled) = (true, true);
        if !self.throttled.contains(&key) {
            self.throttled.push(key);
        }
        self.release_at = Some(self.release_at.map_or(until, |time| time.min(until)));
        None
    }

    /// Charges a group for its turn.
    #[inline]
    pub fn charge(&mut self, key: usize, group: &mut PolledGroup, cost: Cost) {
        if self.last_served.replace(key).is_some_and(|last| last != key) {
            self.has_switched = true;
            self.contended_until.get_or_insert_with(|| Instant::now() + CONTENTION_WINDOW);
        }
        if self.contended_until.is_some() || group.account.is_limited {
            self.charge_account(key, &mut group.account, cost);
        }
    }

    fn charge_account(&mut self, key: usize, account: &mut Account, cost: Cost) {
        let (commands, bytes) = (i64::from(cost.commands), cost.bytes as i64);
        account.bytes_each = bytes.checked_div(commands).unwrap_or(account.bytes_each);
        if account.is_limited {
            account.share.spend(cost, Instant::now());
        }
        if self.contended_until.is_some() {
            // The time that others waited for this turn is part of its cost.
            let awaited =
                self.anticipated_since.take().map(|from| from.elapsed().min(ANTICIPATION));
            account.credit -= commands.max(1) * COMMAND_COST
                + (bytes / BYTES_PER_COST).max(cost.chain_ns.into())
                + awaited.unwrap_or_default().as_nanos() as i64;
            if account.credit > 0 {
                self.anticipated = Some(key);
            }
        }
    }

    /// Ends a round in which some group was `served`, or none. Returns whether any had work.
    #[inline]
    pub(super) fn end_round(&mut self, groups: &mut RunQueue, served: bool) -> bool {
        if self.has_newly_throttled {
            self.has_newly_throttled = false;
            groups.active.retain(|key| !groups.all[*key].queues.parked);
        }
        let Some(skipped) = self.skipped.take() else { return served };
        if !served && !self.anticipates(groups, skipped) {
            self.refill(groups);
        }
        true
    }

    /// A client that waits for each answer has no command ready just after its turn. Without
    /// anticipation it would get one turn for each of another group's, whatever those cost.
    fn anticipates(&mut self, groups: &RunQueue, skipped: Skipped) -> bool {
        let Some(group) = self.anticipated.and_then(|key| groups.all.get(key)) else {
            return false;
        };
        let Account { credit, quantum, .. } = group.account;
        if credit <= 0 || (skipped.one_refill_is_enough && quantum <= skipped.largest_quantum) {
            return false;
        }
        let now = Instant::now();
        if now - *self.anticipated_since.get_or_insert(now) > ANTICIPATION {
            (self.anticipated, self.anticipated_since) = (None, None);
        }
        self.anticipated.is_some()
    }

    /// Divides each tenant's weight among its active groups, and gives each group its quantum.
    fn refill(&mut self, groups: &mut RunQueue) {
        let tenant_of = |tenants: &[(usize, i64)], groups: &RunQueue, key: usize| {
            let share = |key: usize| &groups.all[key].account.share;
            tenants.iter().position(|(first, _)| Arc::ptr_eq(share(*first), share(key)))
        };
        let portion = |groups: &RunQueue, (first, count): (usize, i64)| {
            f64::from(groups.all[first].account.share.weight()) / count as f64
        };
        self.cycle += 1;
        self.tenants.clear();
        for &key in &groups.active {
            match tenant_of(&self.tenants, groups, key) {
                Some(tenant) => self.tenants[tenant].1 += 1,
                None => self.tenants.push((key, 1)),
            }
        }
        let least = self.tenants.iter().map(|each| portion(groups, *each)).fold(f64::MAX, f64::min);
        for &key in &groups.active {
            let Some(tenant) = tenant_of(&self.tenants, groups, key) else { continue };
            let quantum = portion(groups, self.tenants[tenant]) / least * QUANTUM as f64;
            let account = &mut groups.all[key].account;
            account.quantum = quantum as i64;
            account.refill(self.cycle);
        }
    }

    /// Ends contention that has lapsed, and polls the throttled groups again if they are due.
    pub(super) fn tick(&mut self, groups: &mut RunQueue, now: Instant) {
        if std::mem::take(&mut self.has_switched) {
            self.contended_until = Some(now + CONTENTION_WINDOW);
        }
        self.contended_until.take_if(|until| *until <= now);
        if self.release_at.take_if(|time| *time <= now).is_some() {
            for key in self.throttled.drain(..) {
                if groups.all.contains(key) {
                    groups.wake(key);
                }
            }
        }
    }

    /// Takes up new rate limits, under which a throttled group may be due at once.
    pub(super) fn refresh_shares(&mut self, groups: &mut RunQueue) {
        for (_, PolledGroup { account, .. }) in &mut groups.all {
            account.is_limited = account.share.is_limited();
        }
        self.release_at = self.release_at.map(|_| Instant::now());
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn next_release(&self) -> Option<Instant> {
        self.release_at
    }
}
