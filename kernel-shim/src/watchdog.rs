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
struct Timers {
    timer: KillTimer,
    armed: bool,
    stopping: bool,
    /// When each unfinished revocation began.
    revocations: Slab<Instant>,
}

/// Keeps putting off a SIGKILL, unless the process is stopped or a revocation is stuck.
#[derive(Debug)]
pub struct Watchdog {
    timers: Mutex<Timers>,
    changed: Condvar,
    grace: Duration,
    revocation_limit: Duration,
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
        let timers = Timers {
            timer: KillTimer::new()?,
            armed: false,
            stopping: false,
            revocations: Slab::new(),
        };
        Ok(Arc::new(Self {
            timers: Mutex::new(timers),
            changed: Condvar::new(),
            grace: GRACE.min(break_time / 4),
            revocation_limit: break_time / 2,
        }))
    }

    /// Arm it before taking the first lease.
    pub fn set_armed(&self, armed: bool) {
        let mut timers = self.timers.lock();
        if std::mem::replace(&mut timers.armed, armed) != armed {
            timers.timer.set(if armed { self.grace } else { Duration::ZERO });
        }
    }

    pub fn deadline(self: &Arc<Self>) -> Deadline {
        Deadline(Arc::clone(self), self.timers.lock().revocations.insert(Instant::now()))
    }

    pub fn run(&self) {
        let mut timers = self.timers.lock();
        while !timers.stopping {
            if timers.revocations.iter().any(|(_, began)| began.elapsed() > self.revocation_limit) {
                tracing::error!(
                    "a revocation is stuck; the daemon will be killed before its lease runs out"
                );
            } else if timers.armed {
                timers.timer.set(self.grace);
            }
            self.changed.wait_for(&mut timers, self.grace / 5);
        }
    }

    pub fn stop(&self) {
        self.set_armed(false);
        self.timers.lock().stopping = true;
        self.changed.notify_all();
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        self.0.timers.lock().revocations.remove(self.1);
    }
}
