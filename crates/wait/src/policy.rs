//! One thread's wait for one peer.
//!
//! Spinning saves a wake-up, which is dear on an idle CPU. On a CPU that others want, a wake-up is cheap,
//! and spinning uses up the thread's share, so that the scheduler later preempts it for milliseconds.

use std::time::{Duration, Instant};

/// The bounds of a spin. Between them it grows while waits turn out short, and shrinks while they
/// turn out long.
const MIN_SPIN: Duration = Duration::from_micros(4);
const MAX_SPIN: Duration = Duration::from_micros(200);
/// The upper bound on a contended CPU: about what a wake-up costs.
const MAX_CONTENDED_SPIN: Duration = Duration::from_micros(16);
/// A gap between two polls that means that another thread had the CPU.
const PREEMPTION: Duration = Duration::from_micros(600);
/// A preemption shows contention unless the thread had run for this many times as long before it.
const RUN_PER_PREEMPTION: u32 = 8;
/// How long contention is taken to last. Finding that it is still there costs one more preemption.
const CONTENTION: Duration = Duration::from_millis(200);

/// Where the thread that is being waited for runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// On another CPU.
    Elsewhere,
    /// Perhaps on this CPU, where a yield would let it run.
    Anywhere,
    /// On this CPU, and it spins too, so a yield would not bring the CPU back.
    Here,
}

/// What to do before polling again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Nothing.
    Spin,
    /// `sched_yield`.
    Yield,
    /// Ask to be woken, and block.
    Sleep,
}

/// One wait.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    start: Instant,
    last_poll: Instant,
    has_slept: bool,
}

impl Wait {
    /// A wait that begins `now`.
    pub fn new(now: Instant) -> Self {
        Self { start: now, last_poll: now, has_slept: false }
    }

    /// How long it has lasted.
    pub fn elapsed(&self, now: Instant) -> Duration {
        now - self.start
    }

    /// Whether it has been told to [`Sleep`](Action::Sleep), as it then always is.
    pub fn has_slept(&self) -> bool {
        self.has_slept
    }
}

/// What a thread's earlier waits have taught.
#[derive(Debug)]
pub struct Policy {
    spin: Duration,
    max_spin: Duration,
    contended_until: Option<Instant>,
    /// When the last preemption, or contention, ended.
    running_since: Instant,
}

impl Policy {
    /// A policy for this process, whose cgroup's CPU quota a long spin might use up.
    pub fn for_this_process() -> Self {
        let has_room = crate::cpus::quota_allows_two();
        Self::new(if has_room { MAX_SPIN } else { MAX_CONTENDED_SPIN }, Instant::now())
    }

    /// The same, never spinning for longer than `max_spin`.
    pub fn at_most(self, max_spin: Duration) -> Self {
        Self::new(self.max_spin.min(max_spin), self.running_since)
    }

    pub(crate) fn new(max_spin: Duration, now: Instant) -> Self {
        Self { spin: max_spin, max_spin, contended_until: None, running_since: now }
    }

    /// What to do after a poll that found nothing.
    pub fn next(&mut self, wait: &mut Wait, peer: Peer, now: Instant) -> Action {
        if wait.has_slept {
            return Action::Sleep;
        }
        self.note_poll(wait, now);
        let action = match peer {
            _ if wait.elapsed(now) >= self.spin => Action::Sleep,
            Peer::Elsewhere => Action::Spin,
            // On a contended CPU, some other thread would take it for a whole time slice.
            Peer::Anywhere if self.contended_until.is_none() => Action::Yield,
            Peer::Anywhere | Peer::Here => Action::Sleep,
        };
        wait.has_slept = action == Action::Sleep;
        action
    }

    /// Learns from a wait that has ended.
    pub fn end(&mut self, mut wait: Wait, now: Instant) {
        if wait.has_slept {
            let (waited, limit) = (wait.elapsed(now), self.limit());
            let spin = if waited < limit { 2 * waited } else { self.spin / 4 };
            self.spin = spin.min(limit).max(MIN_SPIN);
        } else {
            self.note_poll(&mut wait, now);
        }
    }

    fn limit(&self) -> Duration {
        self.contended_until.map_or(self.max_spin, |_| self.max_spin.min(MAX_CONTENDED_SPIN))
    }

    /// Looks for a preemption since the last poll, as `next` and `end` do. A caller that may do long
    /// work before either of those calls this after each yield.
    pub fn note_poll(&mut self, wait: &mut Wait, now: Instant) {
        let last_poll = std::mem::replace(&mut wait.last_poll, now);
        let gap = now - last_poll;
        if gap > PREEMPTION {
            let ran = last_poll - std::mem::replace(&mut self.running_since, now);
            if self.contended_until.is_some() || ran < RUN_PER_PREEMPTION * gap {
                self.contended_until = Some(now + CONTENTION);
                self.spin = self.limit();
            }
        } else if self.contended_until.take_if(|until| *until < now).is_some() {
            (self.spin, self.running_since) = (self.max_spin, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread on a simulated clock, which has had its CPU for a second.
    struct Thread {
        policy: Policy,
        now: Instant,
    }

    impl Thread {
        fn new() -> Self {
            let start = Instant::now();
            Self { policy: Policy::new(MAX_SPIN, start), now: start + Duration::from_secs(1) }
        }

        /// Polls each microsecond for an answer that takes `micros`. Returns how many polls it
        /// stayed awake for.
        fn wait(&mut self, peer: Peer, micros: u64) -> u64 {
            let (start, mut wait) = (self.now, Wait::new(self.now));
            let at = |micros| start + Duration::from_micros(micros);
            let sleep =
                (0..micros).find(|it| self.policy.next(&mut wait, peer, at(*it)) == Action::Sleep);
            self.now = at(micros);
            self.policy.end(wait, self.now);
            sleep.unwrap_or(micros)
        }

        fn preempt(&mut self, millis: u64) {
            let wait = Wait::new(self.now);
            self.now += Duration::from_millis(millis);
            self.policy.end(wait, self.now);
        }

        fn first_action(&mut self, peer: Peer) -> Action {
            self.policy.next(&mut Wait::new(self.now), peer, self.now)
        }
    }

    #[test]
    fn where_the_peer_runs_decides_how_to_wait() {
        let actions = [Peer::Elsewhere, Peer::Anywhere, Peer::Here];
        let actions = actions.map(|peer| Thread::new().first_action(peer));
        assert_eq!(actions, [Action::Spin, Action::Yield, Action::Sleep]);
    }

    #[test]
    fn the_spin_shrinks_while_answers_are_slow_and_grows_when_they_are_quick() {
        let mut thread = Thread::new();
        assert_eq!([5000; 5].map(|it| thread.wait(Peer::Elsewhere, it)), [200, 50, 13, 4, 4]);
        assert_eq!([80, 80, 150].map(|it| thread.wait(Peer::Elsewhere, it)), [4, 80, 150]);
    }

    #[test]
    fn a_rare_preemption_changes_nothing() {
        let mut thread = Thread::new();
        for _ in 0..3 {
            thread.preempt(3);
            assert_eq!(thread.wait(Peer::Anywhere, 150), 150);
            thread.now += Duration::from_millis(100);
        }
    }

    #[test]
    fn frequent_preemption_stops_yields_and_long_spins_for_a_while() {
        let mut thread = Thread::new();
        thread.preempt(3);
        thread.preempt(3);
        assert_eq!(thread.first_action(Peer::Anywhere), Action::Sleep);
        assert_eq!([10, 150, 150].map(|it| thread.wait(Peer::Elsewhere, it)), [10, 16, 4]);
        thread.now += CONTENTION;
        assert_eq!(thread.wait(Peer::Anywhere, 150), 150);
        // The first preemption afterwards is enough.
        thread.preempt(3);
        assert_eq!(thread.first_action(Peer::Anywhere), Action::Sleep);
    }

    #[test]
    fn a_sleep_is_not_taken_for_a_preemption() {
        let mut thread = Thread::new();
        for _ in 0..3 {
            thread.wait(Peer::Elsewhere, 3000);
        }
        assert_eq!(thread.first_action(Peer::Anywhere), Action::Yield);
    }

    #[test]
    fn a_lower_limit_holds_however_the_waits_go() {
        let mut thread = Thread::new();
        thread.policy = thread.policy.at_most(Duration::from_micros(30));
        assert_eq!([100, 25, 100].map(|it| thread.wait(Peer::Elsewhere, it)), [30, 8, 30]);
    }
}
