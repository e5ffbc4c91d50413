//! Asynchronous events (section 5.2).

use std::collections::VecDeque;

use byway_nvme::spec::{Status, log};
use serde::{Deserialize, Serialize};

use super::Controller;

/// How many requests may be outstanding.
pub const MAX_REQUESTS: usize = 4;

/// An event's type, what it says, and the log page that clears it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event([u8; 3]);

impl Event {
    const NO_SUCH_DOORBELL: Self = Self([0, 0, log::ERRORS]);
    const BAD_DOORBELL_VALUE: Self = Self([0, 1, log::ERRORS]);
    const TEMPERATURE: Self = Self([1, 1, log::HEALTH]);
    const NAMESPACE_CHANGED: Self = Self([2, 0, log::CHANGED_NAMESPACES]);

    fn log(self) -> u8 {
        self.0[2]
    }
}

/// The host's outstanding requests, and the events that wait for one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Events {
    requests: VecDeque<u16>,
    waiting: Vec<Event>,
    /// The logs that the host has been sent to and has not read. Their events are masked.
    unread: Vec<u8>,
}

impl Events {
    pub fn request(&mut self, cid: u16) -> Result<(), Status> {
        if self.requests.len() >= MAX_REQUESTS {
            return Err(Status::ASYNC_EVENT_LIMIT_EXCEEDED);
        }
        self.requests.push_back(cid);
        Ok(())
    }

    /// Returns whether there was such a request.
    pub fn withdraw(&mut self, cid: u16) -> bool {
        let at = self.requests.iter().position(|other| *other == cid);
        at.and_then(|at| self.requests.remove(at)).is_some()
    }

    /// The host has read `log`.
    pub fn clear(&mut self, log: u8) {
        self.unread.retain(|other| *other != log);
        self.waiting.retain(|event| event.log() != log);
    }

    /// A request to complete, and its dword 0.
    pub fn take_due(&mut self) -> Option<(u16, u32)> {
        let at = self.waiting.iter().position(|event| !self.unread.contains(&event.log()))?;
        let cid = self.requests.pop_front()?;
        let Event([kind, information, log]) = self.waiting.remove(at);
        self.unread.push(log);
        Some((cid, u32::from_le_bytes([kind, information, log, 0])))
    }
}

impl Controller<'_> {
    /// Collects what has happened since the last call.
    pub(super) fn raise_events(&mut self, events: &mut Events) {
        let causes = [
            (&mut self.registers.stray_doorbell, Event::NO_SUCH_DOORBELL),
            (&mut self.client.health.lock().bad_doorbell, Event::BAD_DOORBELL_VALUE),
            (&mut self.features.temperature_alarm, Event::TEMPERATURE),
            (&mut self.features.resize_notice, Event::NAMESPACE_CHANGED),
        ];
        for (happened, event) in causes {
            if std::mem::take(happened) && !events.waiting.contains(&event) {
                events.waiting.push(event);
            }
        }
    }
}
