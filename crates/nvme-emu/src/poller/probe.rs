//! Timing some of a lane's commands: all of them when they are rare, and few when they are not.

use std::time::{Duration, Instant};

use byway_iommu_model::{Access, DeviceId, Reader};
use byway_nvme::chain;
use byway_nvme::spec::Command;

use super::Ticket;
use crate::Client;
use crate::device::Shared;
use crate::request::Request;

/// The aim for the time between samples, which cost about 100 ns each.
const PERIOD: Duration = Duration::from_micros(50);
const MAX_STRIDE: u32 = 512;
const NOTHING: u64 = u64::MAX;

/// Follows one command at a time.
#[derive(Debug)]
pub struct Probe {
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
fn key(ticket: Ticket) -> u64 {
    u64::from(ticket.sq) << 16 | u64::from(ticket.cid)
}

impl Default for Probe {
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

impl Probe {
    #[inline]
    pub fn on_take(&mut self, ticket: Ticket, command: &Command) {
        self.countdown = self.countdown.wrapping_sub(1);
        if self.countdown == 0 {
            self.follow(ticket, command);
        }
    }

    #[cold]
    fn follow(&mut self, ticket: Ticket, command: &Command) {
        let now = Instant::now();
        let pace = PERIOD.div_duration_f32(now - self.started).min(2.0);
        self.stride = ((self.stride as f32 * pace) as u32).clamp(1, MAX_STRIDE);
        (self.following, self.command, self.started) = (key(ticket), *command, now);
    }

    #[inline]
    pub fn on_completion(&mut self, ticket: Ticket) {
        if self.following == key(ticket) {
            self.has_ended = true;
        }
    }

    /// If the command has ended, gives its latency to its file. Call it once the host has been
    /// told, so that the host does not wait for this.
    #[inline]
    pub fn report(&mut self, reader: &mut Reader, shared: &Shared, client: &Client, poller: usize) {
        if self.has_ended {
            self.record(reader, shared, client, poller);
        }
    }

    #[cold]
    fn record(&mut self, reader: &mut Reader, shared: &Shared, client: &Client, poller: usize) {
        let (latency, guard) = (self.started.elapsed(), reader.enter());
        // A fixed stride could fall in step with a client's own pattern.
        self.countdown = self.stride.div_ceil(2) + latency.subsec_nanos() % self.stride;
        (self.following, self.has_ended) = (NOTHING, false);
        let file = if self.command.opcode == chain::RUN {
            let file = chain::Run::decode(&self.command).file;
            Ok((file.window, DeviceId(file.nsid)))
        } else {
            Request::decode(&self.command, client).map(|it| (it.window, it.device))
        };
        if let Ok((window, device)) = file
            && let Ok(window) =
                shared.iommu.window(&guard, client.pasid, window.0, device, Access::NONE)
        {
            window.file.meter.time(poller, latency, self.stride.into());
        }
    }
}
