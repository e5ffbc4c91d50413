//! What all pollers and controllers have in common, and translation through it.

use std::sync::Arc;

use byway_iommu_model::{Access, DeviceId, Guard, Iommu};
use byway_media::Medium;
use byway_nvme::spec::Command;

use crate::client::Client;
use crate::data::DataPointer;
use crate::failure::Failure;
use crate::file::Open;
use crate::media::Media;
use crate::process::Processes;
use crate::sys::Interrupter;
use crate::timing::Model;
use crate::workers::Workers;

/// What the pollers and controllers use in common.
#[derive(Debug)]
pub struct Shared {
    pub iommu: Iommu<Open>,
    pub media: Media,
    pub workers: Arc<Workers>,
    pub processes: Arc<Processes>,
    pub interrupter: Interrupter,
    pub timing: Option<Model>,
}

/// What a poller translates addresses with while it holds an epoch guard.
#[derive(Clone, Copy)]
pub struct Translator<'g> {
    pub guard: &'g Guard<'g>,
    pub shared: &'g Shared,
    /// Whose memory the buffers are in.
    pub client: &'g Arc<Client>,
}

impl<'g> Translator<'g> {
    #[inline]
    pub fn medium(self, device: DeviceId) -> Option<&'g Medium> {
        self.shared.media.load(self.guard, device)
    }

    /// The `len` bytes that `command` points at, which the device will use with `access`.
    #[inline(always)]
    pub fn buffer(
        self,
        command: &Command,
        len: usize,
        access: Access,
    ) -> Result<DataPointer<'g>, Failure> {
        DataPointer::new(self.client, self.guard, command, len, access)
    }
}
