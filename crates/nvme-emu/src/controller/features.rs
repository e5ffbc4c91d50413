//! Get Features and Set Features (sections 5.13 and 5.21).

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use byway_nvme::spec::{Command, Status, feature};
use serde::{Deserialize, Serialize};

use super::Controller;

/// The composite temperature in kelvins, which never changes, and the threshold for a warning.
pub const TEMPERATURE: u16 = 300;
pub const WARNING_TEMPERATURE: u16 = 343;
/// The temperature's bit among the critical warnings, and in the event configuration.
pub const TEMPERATURE_WARNING: u8 = 1 << 1;

/// Namespace Attribute Notices, among the optional events and in the event configuration.
pub const NAMESPACE_NOTICES: u32 = 1 << 8;

/// The size of the Host Behavior Support data structure, in which only byte 0 has a meaning.
const HOST_BEHAVIOR_BYTES: usize = 512;
const SAVE: u32 = 1 << 31;
const UNDER_THRESHOLD: u32 = 1 << 20;
const ALL_SENSORS: u32 = 0xf << 16;
const SELECT_CAPABILITIES: u32 = 3;

/// One value of a feature. Some features have several, told apart by bits of dword 11.
struct Setting {
    key: (u8, u32),
    default: u32,
    /// The bits that the host may change.
    changeable: u32,
}

/// The settings that the host has changed since the last reset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Features {
    changed: BTreeMap<(u8, u32), u32>,
    /// Whether a threshold has been crossed since the host was last told.
    pub temperature_alarm: bool,
    /// Whether the disk has been resized since the host was last told, and since it last read the log.
    pub resize_notice: bool,
    pub is_resize_logged: bool,
}

impl Features {
    pub fn note_resize(&mut self) {
        self.resize_notice = self.enabled_events() & NAMESPACE_NOTICES != 0;
        self.is_resize_logged = true;
    }

    pub fn writes_through(&self) -> bool {
        self.changed.get(&(feature::WRITE_CACHE, 0)) == Some(&0)
    }

    fn enabled_events(&self) -> u32 {
        self.changed.get(&(feature::EVENTS, 0)).copied().unwrap_or(0)
    }

    pub fn is_past_threshold(&self) -> bool {
        let threshold =
            |kind| self.changed.get(&(feature::TEMPERATURE, kind)).map(|value| *value as u16);
        threshold(0).is_some_and(|over| TEMPERATURE >= over)
            || threshold(UNDER_THRESHOLD).is_some_and(|under| TEMPERATURE <= under)
    }

    fn is_alarming(&self) -> bool {
        self.is_past_threshold() && self.enabled_events() as u8 & TEMPERATURE_WARNING != 0
    }
}

impl Controller<'_> {
    fn setting(&self, command: &Command) -> Result<Setting, Status> {
        let (id, value) = (command.cdw10 as u8, command.cdw11);
        let (selector, default, changeable) = match id {
            // A turn takes up to 16 commands.
            feature::ARBITRATION => (0, 4, 0xffff_ff07),
            feature::POWER => (0, 0, 0xe0),
            feature::TEMPERATURE => match value & 0x3f_0000 {
                0 | ALL_SENSORS => (0, WARNING_TEMPERATURE.into(), 0xffff),
                kind if kind & !ALL_SENSORS == UNDER_THRESHOLD
                    && matches!(kind & ALL_SENSORS, 0 | ALL_SENSORS) =>
                {
                    (UNDER_THRESHOLD, UNDER_THRESHOLD, 0xffff)
                }
                _ => return Err(Status::INVALID_FIELD),
            },
            feature::ERROR_RECOVERY | feature::COALESCING => (0, 0, 0xffff),
            feature::WRITE_CACHE if self.client.namespaces.shape().is_some() => (0, 1, 1),
            feature::WRITE_CACHE => (0, 1, 0),
            feature::QUEUES => (0, u32::from(self.geometry.queues - 1) * 0x1_0001, 0),
            feature::VECTOR if value & 0xffff < self.geometry.vectors() => {
                (value & 0xffff, value & 0xffff, 1 << 16)
            }
            feature::WRITE_ATOMICITY | feature::HOST_BEHAVIOR => (0, 0, 1),
            feature::EVENTS => (0, 0, 0xff | NAMESPACE_NOTICES),
            feature::KEEP_ALIVE => (0, 0, u32::MAX),
            _ => return Err(Status::INVALID_FIELD),
        };
        if command.nsid != 0 && command.nsid != u32::MAX {
            self.check_namespace(command.nsid)?;
        }
        Ok(Setting { key: (id, selector), default, changeable })
    }

    pub(super) fn get_feature(&self, command: &Command) -> Result<u32, Status> {
        let Setting { key, default, changeable } = self.setting(command)?;
        let value = match command.cdw10 >> 8 & 7 {
            0 => self.features.changed.get(&key).copied().unwrap_or(default),
            // Nothing is saved, so the saved value is the default.
            1 | 2 => default,
            SELECT_CAPABILITIES => {
                return Ok(u32::from(changeable != 0) << 2
                    | u32::from(key.0 == feature::ERROR_RECOVERY) << 1);
            }
            _ => return Err(Status::INVALID_FIELD),
        };
        if key.0 == feature::HOST_BEHAVIOR {
            let mut behavior = [0; HOST_BEHAVIOR_BYTES];
            behavior[0] = value as u8;
            return self.send(command, &behavior).map(|()| 0);
        }
        Ok(value)
    }

    /// Advanced Command Retry Enable, from the structure that `command` points at.
    fn host_behavior(&self, command: &Command) -> Result<u32, Status> {
        let mut behavior = [0; HOST_BEHAVIOR_BYTES];
        self.receive(command, &mut behavior)?;
        (behavior[0] <= 1).then_some(behavior[0].into()).ok_or(Status::INVALID_FIELD)
    }

    pub(super) fn set_feature(&mut self, command: &Command) -> Result<u32, Status> {
        let Setting { key, default, changeable } = self.setting(command)?;
        let is_behavior = key.0 == feature::HOST_BEHAVIOR;
        let value = if is_behavior { self.host_behavior(command)? } else { command.cdw11 };
        match key.0 {
            _ if command.cdw10 & SAVE != 0 => return Err(Status::FEATURE_NOT_SAVEABLE),
            feature::QUEUES if self.client.queues() > 0 => return Err(Status::SEQUENCE_ERROR),
            feature::QUEUES if value as u16 == u16::MAX || value >> 16 == 0xffff => {
                return Err(Status::INVALID_FIELD);
            }
            // A controller may give more queues than are asked for.
            feature::QUEUES => return Ok(default),
            // There is one power state, and reading a deallocated block is never an error.
            feature::POWER if value & 0x1f != 0 => return Err(Status::INVALID_FIELD),
            feature::ERROR_RECOVERY if value & 1 << 16 != 0 => return Err(Status::INVALID_FIELD),
            _ if changeable == 0 => return Err(Status::FEATURE_NOT_CHANGEABLE),
            _ => {}
        }
        let was_alarming = self.features.is_alarming();
        self.features.changed.insert(key, default & !changeable | value & changeable);
        self.features.temperature_alarm |= self.features.is_alarming() && !was_alarming;
        if key.0 == feature::WRITE_CACHE {
            self.client.write_through.store(value & 1 == 0, SeqCst);
            self.flush_disk().map_err(|failure| failure.status)?;
        }
        Ok(0)
    }
}
