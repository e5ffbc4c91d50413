//! Makes sure that the daemon is dead before the kernel takes a lease away from it.
//!
//! A lease that is not released within `lease-break-time` simply ends, and a daemon that woke up
//! afterwards would write to blocks that are no longer its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use slab::Slab;

use crate::sys::process::KillTimer;

/// How long a stopped daemon lives, at most.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct State {
    timer: KillTimer,
    armed: bool,
    stopping: bool,
    /// When each unfinished revocation began.
    revocations: Slab<Instant>,
}

/// Keeps putting off a SIGKILL, unless the process is stopped or a revocation is stuck.
#[derive(Debug)]
pub struct Watchdog {
    state: Mutex<State>,
    changed: Condvar,
    grace: Duration,
    patience: Duration,
}

/// A revocation in progress.
#[derive(Debug)]
pub struct Deadline(Arc<Watchdog>, usize);

impl Watchdog {
    pub fn new() -> io::Result<Arc<Self>> {
        let seconds: i64 = std::fs::read_to_string("/proc/sys/fs/lease-break-time")?
            .trim()
            .parse()
            .map_err(io::Error::other)?;
        // Zero or less means that leases never run out.
        let break_time = Duration::from_secs(if seconds > 0 { seconds as u64 } else { 45 });
        let state = State {
            timer: KillTimer::new()?,
            armed: false,
            stopping: false,
            revocations: Slab::new(),
        };
        Ok(Arc::new(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            grace: GRACE.min(break_time / 4),
            patience: break_time / 2,
        }))
    }

    /// Arm it before taking the first lease.
    pub fn set_armed(&self, armed: bool) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.armed, armed) != armed {
            state.timer.set(if armed { self.grace } else { Duration::ZERO });
        }
    }

    pub fn deadline(self: &Arc<Self>) -> Deadline {
        Deadline(Arc::clone(self), self.state.lock().revocations.insert(Instant::now()))
    }

    pub fn has_revocations(&self) -> bool {
        !self.state.lock().revocations.is_empty()
    }

    pub fn run(&self) {
        let mut state = self.state.lock();
        while !state.stopping {
            if state.revocations.iter().any(|(_, began)| began.elapsed() > self.patience) {
                tracing::error!(
                    "a revocation is stuck; the daemon will be killed before its lease runs out"
                );
            } else if state.armed {
                state.timer.set(self.grace);
            }
            self.changed.wait_for(&mut state, self.grace / 5);
        }
    }

    pub fn stop(&self) {
        self.set_armed(false);
        self.state.lock().stopping = true;
        self.changed.notify_all();
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        self.0.state.lock().revocations.remove(self.1);
    }
}
