//! Whose turn it is: deficit round-robin by cost, among tenants and then among each one's lanes.
//!
//! A lane pays for each turn from its credit, and sits out while it is in debt. When only debtors
//! have work, every lane gets its quantum. Costs are nanoseconds of a poller's time, as estimated
//! from commands and bytes. A lane that has the poller to itself pays nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Lane, Lanes};
use crate::share::{Share, Work};

const COMMAND_COST: i64 = 60;
const BYTES_PER_COST: i64 = 25;
/// The smallest quantum, enough for a full turn.
const QUANTUM: i64 = 8_000;
/// A lane among others may have this many quanta in flight, so that no one fills a disk's queue.
const QUANTA_IN_FLIGHT: i64 = 6;
/// How long debtors wait for the next command of a lane with a better claim.
const GRACE: Duration = Duration::from_micros(4);
/// Lanes that are served within this time of each other are taken to compete.
const RIVALRY: Duration = Duration::from_millis(10);

/// A lane's standing.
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

/// The lanes that sat out a round for their debts.
#[derive(Clone, Copy, Debug)]
struct Debtors {
    largest_quantum: i64,
    /// Whether one refill would let any of them go on.
    are_solvent: bool,
}

/// One poller's choice among its lanes.
#[derive(Debug, Default)]
pub struct Scheduler {
    cycle: u64,
    last_served: Option<usize>,
    has_switched: bool,
    rivals_until: Option<Instant>,
    debtors: Option<Debtors>,
    /// The lane served last of those that have credit left.
    creditor: Option<usize>,
    /// Since when the debtors have been waiting for the creditor.
    grace_from: Option<Instant>,
    /// Lanes that are not polled although they have commands, and when to look at them again.
    held: Vec<usize>,
    release_at: Option<Instant>,
    has_new_holds: bool,
    /// Each tenant's first lane and count of lanes, during a refill.
    tenants: Vec<(usize, i64)>,
}

impl Scheduler {
    /// How many of its `ready` new commands a lane may start; `None` if it gets no turn.
    #[inline]
    pub fn admit(&mut self, key: usize, lane: &mut Lane, ready: u32) -> Option<u32> {
        if self.rivals_until.is_none() && !lane.account.is_limited {
            return Some(ready);
        }
        self.admit_with_care(key, lane, ready)
    }

    fn admit_with_care(&mut self, key: usize, lane: &mut Lane, ready: u32) -> Option<u32> {
        let (in_flight, account) = (i64::from(lane.in_flight()), &mut lane.account);
        let mut allowed = Ok(ready);
        if let Some(rivals_until) = self.rivals_until {
            if account.cycle != self.cycle {
                account.refill(self.cycle);
            }
            let outstanding = in_flight * (COMMAND_COST + account.bytes_each / BYTES_PER_COST);
            if account.credit <= 0 {
                let debtors =
                    self.debtors.get_or_insert(Debtors { largest_quantum: 0, are_solvent: false });
                debtors.largest_quantum = debtors.largest_quantum.max(account.quantum);
                debtors.are_solvent |= account.credit + account.quantum > 0;
                return None;
            } else if outstanding >= QUANTA_IN_FLIGHT * account.quantum {
                // Its next completion brings it back sooner.
                allowed = Err(rivals_until);
            }
        }
        if account.is_limited && allowed.is_ok() {
            allowed = account.share.allow(ready, account.bytes_each as u64, Instant::now());
        }
        match allowed {
            Ok(ready) => Some(ready),
            // What has started is never held up, since the deletion of its queue waits for it.
            Err(_) if lane.has_old_work() => Some(0),
            Err(until) => self.hold(key, lane, until),
        }
    }

    #[cold]
    fn hold(&mut self, key: usize, lane: &mut Lane, until: Instant) -> Option<u32> {
        // The host is not asked to kick, since it has already rung.
        (lane.parked, self.has_new_holds) = (true, true);
        if !self.held.contains(&key) {
            self.held.push(key);
        }
        self.release_at = Some(self.release_at.map_or(until, |time| time.min(until)));
        None
    }

    /// Makes a lane pay for its turn.
    #[inline]
    pub fn charge(&mut self, key: usize, lane: &mut Lane, work: Work) {
        if self.last_served.replace(key).is_some_and(|last| last != key) {
            self.has_switched = true;
            self.rivals_until.get_or_insert_with(|| Instant::now() + RIVALRY);
        }
        if self.rivals_until.is_some() || lane.account.is_limited {
            self.charge_in_full(key, &mut lane.account, work);
        }
    }

    fn charge_in_full(&mut self, key: usize, account: &mut Account, work: Work) {
        let (commands, bytes) = (i64::from(work.commands), work.bytes as i64);
        account.bytes_each = bytes.checked_div(commands).unwrap_or(account.bytes_each);
        if account.is_limited {
            account.share.spend(work, Instant::now());
        }
        if self.rivals_until.is_some() {
            // The time that others waited for this turn is part of its cost.
            let awaited = self.grace_from.take().map(|from| from.elapsed().min(GRACE));
            account.credit -= commands.max(1) * COMMAND_COST
                + (bytes / BYTES_PER_COST).max(work.chain_ns.into())
                + awaited.unwrap_or_default().as_nanos() as i64;
            if account.credit > 0 {
                self.creditor = Some(key);
            }
        }
    }

    /// Ends a round in which some lane was `served`, or none. Returns whether any had work.
    #[inline]
    pub(super) fn end_round(&mut self, lanes: &mut Lanes, served: bool) -> bool {
        if self.has_new_holds {
            self.has_new_holds = false;
            lanes.active.retain(|key| !lanes.all[*key].1.parked);
        }
        let Some(debtors) = self.debtors.take() else { return served };
        if !served && !self.awaits_creditor(lanes, debtors) {
            self.refill(lanes);
        }
        true
    }

    /// A client that waits for each answer has no command ready just after its turn. Without a
    /// moment's grace it would get one turn for each of a rival's, whatever those cost.
    fn awaits_creditor(&mut self, lanes: &Lanes, debtors: Debtors) -> bool {
        let Some((_, lane)) = self.creditor.and_then(|key| lanes.all.get(key)) else {
            return false;
        };
        let Account { credit, quantum, .. } = lane.account;
        if credit <= 0 || (debtors.are_solvent && quantum <= debtors.largest_quantum) {
            return false;
        }
        let now = Instant::now();
        if now - *self.grace_from.get_or_insert(now) > GRACE {
            (self.creditor, self.grace_from) = (None, None);
        }
        self.creditor.is_some()
    }

    /// Divides each tenant's weight among its active lanes, and gives each lane its quantum.
    fn refill(&mut self, lanes: &mut Lanes) {
        let tenant_of = |tenants: &[(usize, i64)], lanes: &Lanes, key: usize| {
            let share = |key: usize| &lanes.all[key].1.account.share;
            tenants.iter().position(|(first, _)| Arc::ptr_eq(share(*first), share(key)))
        };
        let portion = |lanes: &Lanes, (first, count): (usize, i64)| {
            f64::from(lanes.all[first].1.account.share.weight()) / count as f64
        };
        self.cycle += 1;
        self.tenants.clear();
        for &key in &lanes.active {
            match tenant_of(&self.tenants, lanes, key) {
                Some(tenant) => self.tenants[tenant].1 += 1,
                None => self.tenants.push((key, 1)),
            }
        }
        let least = self.tenants.iter().map(|each| portion(lanes, *each)).fold(f64::MAX, f64::min);
        for &key in &lanes.active {
            let Some(tenant) = tenant_of(&self.tenants, lanes, key) else { continue };
            let quantum = portion(lanes, self.tenants[tenant]) / least * QUANTUM as f64;
            let account = &mut lanes.all[key].1.account;
            account.quantum = quantum as i64;
            account.refill(self.cycle);
        }
    }

    /// Tells the time, and polls the held lanes again if they are due.
    pub(super) fn tick(&mut self, lanes: &mut Lanes, now: Instant) {
        if std::mem::take(&mut self.has_switched) {
            self.rivals_until = Some(now + RIVALRY);
        }
        self.rivals_until.take_if(|until| *until <= now);
        if self.release_at.take_if(|time| *time <= now).is_some() {
            for key in self.held.drain(..) {
                if lanes.all.contains(key) {
                    lanes.wake(key);
                }
            }
        }
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn next_release(&self) -> Option<Instant> {
        self.release_at
    }
}
