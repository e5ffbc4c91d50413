//! When a poller stops spinning and sleeps.

use std::time::{Duration, Instant};

use byway_nvme::spin::{Courtesy, SpinBudget};

use super::elbow_room::ElbowRoom;
use crate::queue::QueueGroup;
use crate::sys::Interrupter;

const MAX_SPIN: Duration = Duration::from_micros(200);
/// A host on another CPU that was answered this recently is taken to be about to ask again.
const NEIGHBOUR: Duration = Duration::from_micros(30);

/// The longest nap while there are lanes whose hosts never kick.
const MAX_NAP: Duration = Duration::from_millis(4);
/// The nap that lets another thread have the CPU, whose kick usually ends it. Yielding would not do:
/// the scheduler goes on preferring a poller for as long as its priority is higher.
const WAY_NAP: Duration = Duration::from_micros(50);

/// The same for a function or a worker that is at work, since each interruption costs it about 10 µs.
const HELPER_NAP: Duration = Duration::from_micros(250);

/// A decision to sleep.
#[derive(Clone, Copy, Debug)]
pub struct Rest {
    /// How long there has been no work.
    pub idle: Duration,
    /// How long to sleep if some work would not wake the poller.
    pub nap: Duration,
}

/// What a poller has seen lately of its work and its hosts.
#[derive(Debug)]
pub struct Pace {
    spin: SpinBudget,
    courtesy: Courtesy,
    elbow_room: ElbowRoom,
    last_work: Instant,
    has_slept: bool,
    pub cpu: u32,
    /// Whether it has just answered a host on its own CPU, and one on another.
    answered_here: bool,
    answered_elsewhere: bool,
    last_elsewhere: Instant,
    /// Whether a function or a worker on this CPU has work, and is not just waiting for something else.
    pub helper_is_due: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            spin: SpinBudget::new(MAX_SPIN),
            courtesy: Courtesy::default(),
            elbow_room: ElbowRoom::default(),
            last_work: Instant::now(),
            has_slept: false,
            cpu: 0,
            answered_here: false,
            answered_elsewhere: false,
            last_elsewhere: Instant::now(),
            helper_is_due: false,
        }
    }
}

impl Pace {
    #[inline]
    pub fn locate(&mut self) {
        self.cpu = rustix::thread::sched_getcpu() as u32;
    }

    /// Tells a queues's host of its completions, if it has any.
    #[inline]
    pub fn answer(&mut self, queues: &mut QueueGroup, interrupter: &Interrupter) {
        queues.set_device_cpu(self.cpu);
        if queues.notify(interrupter) {
            let is_here = queues.host_is_on(self.cpu);
            self.answered_here |= is_here;
            self.answered_elsewhere |= !is_here;
        }
    }

    /// Whether a host that has its answer, or a function, may be waiting for this very CPU.
    #[inline]
    pub fn is_in_the_way(&self) -> bool {
        self.answered_here || self.helper_is_due
    }

    /// After some rounds: whether to sleep. `awaits_function` is about one that runs on this CPU.
    pub fn time_to_sleep(
        &mut self,
        worked: bool,
        awaits_workers: bool,
        awaits_function: bool,
        now: Instant,
    ) -> Option<Rest> {
        let idle = now - self.last_work;
        if std::mem::take(&mut self.answered_elsewhere) {
            self.last_elsewhere = now;
        }
        if worked {
            if std::mem::take(&mut self.has_slept) {
                self.spin.slept(idle);
            }
            self.last_work = now;
        }
        let (answered, is_due) =
            (std::mem::take(&mut self.answered_here), std::mem::take(&mut self.helper_is_due));
        let is_alone = now - self.last_elsewhere > NEIGHBOUR;
        if answered
            && is_alone
            && !awaits_function
            && !is_due
            && self.elbow_room.leaves(self.cpu, now)
        {
            return None;
        }
        if is_due
            || (answered && (is_alone || awaits_function))
            || (awaits_function && is_alone && !worked)
        {
            return Some(Rest {
                idle: Duration::ZERO,
                nap: if is_due { HELPER_NAP } else { WAY_NAP },
            });
        }
        // A worker that is serving one of our commands may need this very CPU.
        let must_make_way = awaits_workers && !worked && !self.courtesy.give_way(now);
        let patience = if must_make_way { SpinBudget::LEAST } else { self.spin.get() };
        let is_time = !worked && idle > patience;
        self.has_slept |= is_time;
        is_time.then(|| Rest { idle, nap: (idle / 8).min(MAX_NAP) })
    }
}
