//! What a poller notes during its rounds, for the policy that says when it sleeps.

use byway_wait::{Rounds, cpus};

use crate::queue::QueueGroup;
use crate::sys::Interrupter;

/// The rounds since the poller last read the clock.
pub struct Activity {
    /// Where the poller was when they began.
    pub cpu: u32,
    pub rounds: Rounds,
}

impl Activity {
    #[inline]
    pub fn begin() -> Self {
        Self { cpu: cpus::current(), rounds: Rounds::default() }
    }

    /// Tells a group's host of its completions, if it has any.
    #[inline]
    pub fn notify(&mut self, queues: &mut QueueGroup, interrupter: &Interrupter) {
        queues.set_device_cpu(self.cpu);
        if queues.notify(interrupter) {
            let is_here = queues.host_is_on(self.cpu);
            self.rounds.answered_here |= is_here;
            self.rounds.answered_elsewhere |= !is_here;
        }
    }
}
