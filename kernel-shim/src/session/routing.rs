//! A connection's part in routed disks: as the server that owns one, or as its function.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use byway_nvme::control::MirrorHealth;
use byway_nvme::notify::{CLASSIFIER_DATA, Routing};
use byway_nvme_emu::{Attachment, RoutedDisk};
use parking_lot::Mutex;
use rustix::io::Errno;

use super::Session;
use crate::daemon::Shared;
use crate::error::Refusal;

/// Room for a classifier's data and its instructions.
const MAX_IMAGE: u64 = CLASSIFIER_DATA as u64 + (256 << 10);

/// Every routed disk, by its token.
pub type RoutedDisks = Mutex<HashMap<u128, Arc<RoutedDisk>>>;

#[derive(Debug, Default)]
pub struct Roles {
    owned: Mutex<Option<(u128, Arc<RoutedDisk>)>>,
    attachment: Mutex<Option<Attachment>>,
    /// The disk and the health that its function last reported.
    pub mirror: Mutex<Option<(String, MirrorHealth)>>,
}

impl Roles {
    /// The routed disk that this connection made.
    pub fn disk(&self) -> Result<Arc<RoutedDisk>, Refusal> {
        let disk = self.owned.lock().as_ref().map(|(_, disk)| Arc::clone(disk));
        disk.ok_or_else(|| Refusal::new(Errno::NODEV, "this connection has no routed disk"))
    }

    /// Returns the descriptors that go with `Reply::Done`.
    pub fn answer(
        &self,
        shared: &Shared,
        session: &Session,
        request: Routing,
        fds: &[OwnedFd],
    ) -> Result<Vec<OwnedFd>, Refusal> {
        let find = |token: u128| {
            shared
                .routed
                .lock()
                .get(&token)
                .cloned()
                .ok_or_else(|| Refusal::new(Errno::NODEV, "the routed disk is gone"))
        };
        let has_role = self.owned.lock().is_some() || self.attachment.lock().is_some();
        match request {
            // A connection that waited for its own attachment to end would wait for ever.
            Routing::Create(_) | Routing::Attach(_) | Routing::AwaitVacancy(_) if has_role => {
                return Err(Refusal::new(
                    Errno::EXIST,
                    "a connection serves one routed disk, in one role",
                ));
            }
            Routing::Create(token) => {
                let mut disks = shared.routed.lock();
                let Entry::Vacant(entry) = disks.entry(token) else {
                    return Err(Errno::EXIST.into());
                };
                let disk = entry.insert(RoutedDisk::new(&shared.files.device)?);
                *self.owned.lock() = Some((token, Arc::clone(disk)));
            }
            Routing::AwaitVacancy(token) => find(token)?.await_vacancy(),
            Routing::Attach(offer) => {
                let disk = find(offer.token)?;
                let (attachment, fds) = disk.attach(
                    &shared.files.device,
                    session.pasid,
                    Arc::clone(&session.process),
                    &session.tenant.controllers,
                    offer,
                    &read_image(fds)?,
                )?;
                *self.attachment.lock() = Some(attachment);
                return Ok(fds.into());
            }
            Routing::Mirror(disk, health) => *self.mirror.lock() = Some((disk, health)),
            Routing::Detach => {
                if let Some(attachment) = &*self.attachment.lock() {
                    attachment.detach();
                }
            }
        }
        Ok(Vec::new())
    }

    /// Call it first when the connection ends, so that nothing waits for this client or uses its windows.
    /// Keep what it returns until they are closed: the next function must find none of its I/O in flight.
    pub fn leave(&self, shared: &Shared) -> Option<Attachment> {
        if let Some((token, disk)) = self.owned.lock().take() {
            shared.routed.lock().remove(&token);
            disk.close();
        }
        self.attachment.lock().take().inspect(Attachment::detach)
    }
}

fn read_image(fds: &[OwnedFd]) -> Result<Vec<u8>, Refusal> {
    let file = super::first(fds)?;
    // Only memory has seals, and reading any other file could take as long as its server likes.
    rustix::fs::fcntl_get_seals(file)?;
    let file = File::from(file.try_clone_to_owned()?);
    let len = file.metadata()?.len();
    if len > MAX_IMAGE {
        return Err(Refusal::new(Errno::FBIG, "the classifier is too large"));
    }
    let mut image = vec![0; len as usize];
    file.read_exact_at(&mut image, 0)?;
    Ok(image)
}
