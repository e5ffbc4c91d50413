//! Timing some of a queue group's commands: all of them when they are rare, and few when they are not.

use std::time::{Duration, Instant};

use byway_nvme::spec::Command;

use super::Permit;

/// The aim for the time between samples, which cost about 100 ns each.
const PERIOD: Duration = Duration::from_micros(50);
const MAX_STRIDE: u32 = 512;
const NOTHING: u64 = u64::MAX;

/// The latency of one command, which stands for `weight` commands.
pub struct Sample {
    pub command: Command,
    pub latency: Duration,
    pub weight: u32,
}

/// Times one command at a time.
#[derive(Debug)]
pub struct Sampler {
    /// Commands until the next is followed.
    countdown: u32,
    /// The mean of what the countdown starts from.
    stride: u32,
    /// The command in flight, as a [`key`], or [`NOTHING`].
    following: u64,
    command: Command,
    started: Instant,
    has_ended: bool,
}

#[inline]
fn key(permit: Permit) -> u64 {
    u64::from(permit.sq) << 16 | u64::from(permit.cid)
}

impl Default for Sampler {
    fn default() -> Self {
        Self {
            countdown: 1,
            stride: 1,
            following: NOTHING,
            command: Command::default(),
            started: Instant::now(),
            has_ended: false,
        }
    }
}

impl Sampler {
    #[inline]
    pub fn on_take(&mut self, permit: Permit, command: &Command) {
        self.countdown = self.countdown.wrapping_sub(1);
        if self.countdown == 0 {
            self.follow(permit, command);
        }
    }

    #[cold]
    fn follow(&mut self, permit: Permit, command: &Command) {
        let now = Instant::now();
        let scale = PERIOD.div_duration_f32(now - self.started).min(2.0);
        self.stride = ((self.stride as f32 * scale) as u32).clamp(1, MAX_STRIDE);
        (self.following, self.command, self.started) = (key(permit), *command, now);
    }

    #[inline]
    pub fn on_completion(&mut self, permit: Permit) {
        if self.following == key(permit) {
            self.has_ended = true;
        }
    }

    /// Whether the timed command has completed, so that [`take`](Self::take) may be called.
    #[inline]
    pub fn has_sample(&self) -> bool {
        self.has_ended
    }

    pub fn take(&mut self) -> Sample {
        let latency = self.started.elapsed();
        // A fixed stride could fall in step with a client's own pattern.
        self.countdown = self.stride.div_ceil(2) + latency.subsec_nanos() % self.stride;
        (self.following, self.has_ended) = (NOTHING, false);
        Sample { command: self.command, latency, weight: self.stride }
    }
}
