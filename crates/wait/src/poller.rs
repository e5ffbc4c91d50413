//! A poller's wait, which is for any of its hosts, functions and workers.
//!
//! A peer on the poller's own CPU can do nothing while the poller spins. Yielding would not do, since
//! the scheduler goes on preferring a poller for as long as its priority is higher. So it sleeps.

use std::time::{Duration, Instant};

use crate::{Action, Peer, Policy, Wait};

/// A host on another CPU that was answered this recently is taken to be about to ask again.
const ACTIVE_HOST: Duration = Duration::from_micros(30);
/// The longest sleep while there are queues whose hosts never kick.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(4);
/// The sleep that lets a host have the CPU. Its kick usually ends it.
const HOST_HANDOFF: Duration = Duration::from_micros(50);
/// The same for a function or a worker, since each interruption costs it about 10 µs.
const WORKER_HANDOFF: Duration = Duration::from_micros(250);
/// A host that is handed the CPU this often within `BUSY_PERIOD` is worth a CPU of its own.
const BUSY_HANDOFFS: u32 = 32;
const BUSY_PERIOD: Duration = Duration::from_millis(4);
/// The longest pause between migrations that do not last, as when every CPU has a host.
const MAX_MIGRATION_BACKOFF: Duration = Duration::from_millis(256);

/// What happened in a poller's last few rounds. "Here" is the poller's CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounds {
    /// There was something to do.
    pub worked: bool,
    /// A host here got a completion.
    pub answered_here: bool,
    /// A host on another CPU did.
    pub answered_elsewhere: bool,
    /// A function or a worker here was given work.
    pub gave_work_here: bool,
    /// A function here has requests, though it may be blocked on something else.
    pub awaits_function_here: bool,
    /// A worker, the daemon's or io_uring's, has requests.
    pub awaits_workers: bool,
}

impl Rounds {
    /// Whether a peer may be waiting for this CPU, so that the policy should be asked at once.
    #[inline]
    pub fn peer_needs_cpu(&self) -> bool {
        self.answered_here || self.gave_work_here
    }
}

/// What a poller does before its next rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Nothing.
    Spin,
    /// `sched_yield`.
    Yield,
    /// Moves to an idle CPU, if there is one. Taking turns to sleep, it and its host never look
    /// runnable together, so the scheduler would not part them.
    Migrate,
    /// Blocks until there is work.
    Sleep {
        /// How long there has been none.
        idle: Duration,
        /// How long to block if some work would not wake the poller.
        timeout: Duration,
    },
}

/// What a poller's earlier rounds have taught.
#[derive(Debug)]
pub struct PollerPolicy {
    policy: Policy,
    wait: Option<Wait>,
    last_work: Instant,
    last_answer_elsewhere: Option<Instant>,
    /// The handoffs to a host since `period_start`.
    handoffs: u32,
    period_start: Instant,
    last_migration: Instant,
    migration_backoff: Duration,
}

impl PollerPolicy {
    /// A poller that has had no work yet.
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self {
            policy,
            wait: None,
            last_work: now,
            last_answer_elsewhere: None,
            handoffs: 0,
            period_start: now,
            last_migration: now,
            migration_backoff: Duration::ZERO,
        }
    }

    /// What to do after `rounds`.
    pub fn next(&mut self, rounds: Rounds, now: Instant) -> Next {
        if rounds.worked {
            self.last_work = now;
        }
        if rounds.answered_elsewhere {
            self.last_answer_elsewhere = Some(now);
        }
        // The rounds that found work may have been long, so only a sleep is learnt from.
        if let Some(wait) = self.wait.take_if(|_| rounds.worked).filter(Wait::has_slept) {
            self.policy.end(wait, now);
        }
        if let Some(handoff) = self.handoff(rounds, now) {
            self.wait = None;
            return handoff;
        } else if rounds.worked {
            return Next::Spin;
        }
        let wait = self.wait.get_or_insert(Wait::new(now));
        let peer = if rounds.awaits_workers { Peer::Anywhere } else { Peer::Elsewhere };
        match (self.policy.next(wait, peer, now), wait.elapsed(now)) {
            (Action::Spin, _) => Next::Spin,
            (Action::Yield, _) => Next::Yield,
            (Action::Sleep, idle) => {
                Next::Sleep { idle, timeout: (idle / 8).min(MAX_POLL_INTERVAL) }
            }
        }
    }

    /// Notes that a [`Next::Yield`] has returned.
    pub fn end_yield(&mut self, now: Instant) {
        if let Some(wait) = &mut self.wait {
            self.policy.note_poll(wait, now);
        }
    }

    /// How to let a peer have this CPU, if one should.
    fn handoff(&mut self, rounds: Rounds, now: Instant) -> Option<Next> {
        let sleep = |timeout| Some(Next::Sleep { idle: Duration::ZERO, timeout });
        let serves_only_here = self.last_answer_elsewhere.is_none_or(|at| now - at > ACTIVE_HOST);
        if rounds.gave_work_here {
            sleep(WORKER_HANDOFF)
        } else if rounds.awaits_function_here {
            sleep(((now - self.last_work) / 2).clamp(HOST_HANDOFF, WORKER_HANDOFF))
                .filter(|_| rounds.answered_here || (serves_only_here && !rounds.worked))
        } else if !(rounds.answered_here && serves_only_here) {
            None
        } else if self.should_migrate(now) {
            Some(Next::Migrate)
        } else {
            sleep(HOST_HANDOFF)
        }
    }

    /// Counts a handoff to a host.
    fn should_migrate(&mut self, now: Instant) -> bool {
        if now - self.period_start > BUSY_PERIOD {
            (self.handoffs, self.period_start) = (0, now);
        }
        self.handoffs += 1;
        let (since_last, backoff) = (now - self.last_migration, self.migration_backoff);
        if self.handoffs != BUSY_HANDOFFS || since_last < backoff {
            return false;
        }
        self.last_migration = now;
        self.migration_backoff = match since_last > backoff + 4 * BUSY_PERIOD {
            true => Duration::ZERO,
            false => (2 * backoff + BUSY_PERIOD).min(MAX_MIGRATION_BACKOFF),
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Rounds = Rounds {
        worked: false,
        answered_here: false,
        answered_elsewhere: false,
        gave_work_here: false,
        awaits_function_here: false,
        awaits_workers: false,
    };
    const HERE: Rounds = Rounds { worked: true, answered_here: true, ..IDLE };
    const ELSEWHERE: Rounds = Rounds { worked: true, answered_elsewhere: true, ..IDLE };

    fn handoff(timeout: Duration) -> Next {
        Next::Sleep { idle: Duration::ZERO, timeout }
    }

    /// A poller on a simulated clock. Each call is the given microseconds after the last.
    fn poller() -> impl FnMut(Rounds, u64) -> Next {
        let mut now = Instant::now();
        let mut policy = PollerPolicy::new(Policy::new(Duration::from_micros(200), now), now);
        move |rounds, micros| {
            now += Duration::from_micros(micros);
            policy.next(rounds, now)
        }
    }

    #[test]
    fn an_idle_poller_spins_and_then_polls_ever_less_often() {
        let mut next = poller();
        assert_eq!([next(ELSEWHERE, 1), next(IDLE, 1), next(IDLE, 199)], [Next::Spin; 3]);
        let (idle, timeout) = (Duration::from_micros(200), Duration::from_micros(25));
        assert_eq!(next(IDLE, 1), Next::Sleep { idle, timeout });
        assert!(matches!(next(IDLE, 1_000_000), Next::Sleep { timeout: MAX_POLL_INTERVAL, .. }));
        assert_eq!(next(ELSEWHERE, 1), Next::Spin);
    }

    #[test]
    fn a_host_here_gets_the_cpu_unless_another_is_busy() {
        let mut next = poller();
        assert_eq!(next(HERE, 1), handoff(HOST_HANDOFF));
        assert_eq!([next(ELSEWHERE, 1), next(HERE, 10)], [Next::Spin; 2]);
        assert_eq!(next(HERE, 30), handoff(HOST_HANDOFF));
    }

    #[test]
    fn workers_and_functions_get_the_cpu() {
        let mut next = poller();
        assert_eq!(next(Rounds { gave_work_here: true, ..ELSEWHERE }, 1), handoff(WORKER_HANDOFF));
        assert_eq!(next(Rounds { awaits_workers: true, ..IDLE }, 1), Next::Yield);
        assert_eq!(next(Rounds { awaits_function_here: true, ..IDLE }, 40), handoff(HOST_HANDOFF));
        let slow = next(Rounds { awaits_function_here: true, ..IDLE }, 1000);
        assert_eq!(slow, handoff(WORKER_HANDOFF));
    }

    #[test]
    fn yields_that_lose_the_cpu_for_long_stop() {
        let mut now = Instant::now();
        let mut policy = PollerPolicy::new(Policy::new(Duration::from_micros(200), now), now);
        let awaiting = Rounds { awaits_workers: true, ..IDLE };
        assert_eq!(policy.next(awaiting, now), Next::Yield);
        now += Duration::from_millis(3);
        policy.end_yield(now);
        assert_eq!(policy.next(ELSEWHERE, now), Next::Spin);
        assert!(matches!(policy.next(awaiting, now), Next::Sleep { .. }));
    }

    #[test]
    fn only_a_busy_host_makes_it_migrate_and_moves_that_do_not_last_back_off() {
        let migrations = |micros: u64| {
            let mut next = poller();
            (0..2_000_000 / micros).filter(|_| next(HERE, micros) == Next::Migrate).count()
        };
        assert_eq!(migrations(1000), 0);
        assert!((5..20).contains(&migrations(10)), "{} in two seconds", migrations(10));
    }
}
