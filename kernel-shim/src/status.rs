//! The daemon's account of itself.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Weak;

use byway_iommu_model::Reader;
use byway_nvme::control::{ClientStatus, MirrorStatus, Status, TenantStatus, VolumeStatus};
use byway_nvme::traffic::Traffic;
use rustix::process::Uid;

use crate::credentials::Credentials;
use crate::daemon::Shared;
use crate::folders::Folder;
use crate::{Members, holders};

/// Who is asking.
#[derive(Debug)]
pub enum Viewer {
    /// Root on the main socket, who sees everything.
    Operator,
    /// A tenant's client. It sees its own user's clients and files there; root sees every user's.
    Member(Members, Uid),
    /// Anyone on the network, who sees every tenant and client, and no file.
    Anonymous,
}

impl Viewer {
    pub fn new(members: &Members, uid: Uid) -> Self {
        if *members == Members::User(0) {
            Self::Operator
        } else {
            Self::Member(members.clone(), uid)
        }
    }

    fn sees_files(&self) -> bool {
        !matches!(self, Self::Anonymous)
    }

    /// Whether it sees a tenant, and there the clients of `user`.
    fn sees(&self, tenant: &Members, user: Option<Uid>) -> bool {
        let Self::Member(members, uid) = self else { return true };
        members == tenant && (uid.is_root() || user.is_none_or(|user| user == *uid))
    }
}

/// Reads a [`Daemon`](crate::Daemon)'s status on behalf of others, for as long as it runs.
#[derive(Clone, Debug)]
pub struct Observer(pub(crate) Weak<Shared>);

impl Observer {
    /// What the user at the other end of a UNIX socket would see on the main socket.
    pub fn status_for(&self, peer: &UnixStream) -> io::Result<Status> {
        let uid = Credentials::of_peer(peer.as_fd())?.uid;
        self.report(&Viewer::new(&Members::User(uid.as_raw()), uid))
    }

    /// Every tenant and client, and no file.
    pub fn anonymous(&self) -> io::Result<Status> {
        self.report(&Viewer::Anonymous)
    }

    fn report(&self, viewer: &Viewer) -> io::Result<Status> {
        Ok(report(&*self.0.upgrade().ok_or(io::ErrorKind::NotConnected)?, viewer))
    }
}

pub fn report(shared: &Shared, viewer: &Viewer) -> Status {
    let (mut tenants, mut by_client, mut by_file) = (Vec::new(), HashMap::new(), HashMap::new());
    for tenant in shared.tenants.all().iter().filter(|it| viewer.sees(&it.profile.members, None)) {
        let (profile, totals) = (&tenant.profile, tenant.ledger.lock().totals());
        let mut status = TenantStatus::default();
        (status.name, status.weight) = (profile.name.clone(), profile.weight.get());
        (status.traffic, status.errors) = (totals.all, tenant.errors());
        tenants.push(status);
        by_client.extend(totals.clients);
        for (inode, traffic) in totals.files {
            *by_file.entry(inode).or_insert_with(Traffic::default) += &traffic;
        }
    }
    let (sessions, mut total, mut hits) = {
        let clients = shared.clients.lock();
        (
            clients.sessions.values().cloned().collect::<Vec<_>>(),
            clients.past_ops,
            clients.past_hits,
        )
    };
    let (mut clients, mut files, mut mirrors) = (Vec::new(), BTreeMap::new(), Vec::new());
    for session in sessions {
        let (ops, opens) = (session.ops(), session.files());
        total.direct += ops.direct;
        total.relayed += ops.relayed;
        hits = hits.saturating_add(session.cache_hits());
        if !viewer.sees(&session.tenant.profile.members, Some(session.credentials.uid)) {
            continue;
        }
        if let Some((disk, health)) = session.routing.mirror.lock().clone() {
            let mut status = MirrorStatus::default();
            (status.client, status.tenant) = (session.pasid.0, session.tenant.profile.name.clone());
            (status.disk, status.health) =
                (if viewer.sees_files() { disk } else { String::new() }, health);
            mirrors.push(status);
        }
        // A connection that only asks questions has no controller and no file, and is no client.
        let controllers = session.clients();
        if !(controllers.is_empty() && opens.is_empty()) {
            let mut status = ClientStatus::default();
            (status.id, status.tenant) = (session.pasid.0, session.tenant.profile.name.clone());
            (status.pid, status.uid) =
                (session.credentials.pid as u32, session.credentials.uid.as_raw());
            status.queues = controllers.iter().map(|client| client.queues()).sum();
            status.dma_bytes = controllers.iter().map(|client| client.dma_bytes()).sum();
            status.files = opens.len() as u64;
            (status.direct_ops, status.kernel_ops) = (ops.direct, ops.relayed);
            status.traffic = by_client.remove(&session.pasid.0).unwrap_or_default();
            clients.push(status);
            if viewer.sees_files() {
                files.extend(opens.into_iter().map(|file| (file.inode, file)));
            }
        }
    }
    let mut reader = Reader::default();
    let mut files: Vec<_> = files
        .into_iter()
        .filter_map(|(inode, file)| Some((inode, file.status(&mut reader)?)))
        .collect();
    for (inode, file) in &mut files {
        file.traffic = by_file.remove(inode).unwrap_or_default();
    }
    holders::name(&shared.pool, files.iter_mut().map(|(inode, file)| (*inode, &mut file.route)));
    let mut status = Status::default();
    (status.direct_ops, status.kernel_ops) = (total.direct, total.relayed);
    status.pid = std::process::id();
    let (usage, cache) =
        (shared.cache.get().map(|cache| cache.usage()).unwrap_or_default(), &mut status.cache);
    (cache.bytes, cache.limit_bytes, cache.hits, cache.misses) =
        (usage.bytes, usage.limit, hits, usage.misses);
    let folders = shared.folders.read().clone();
    status.volumes = folders.iter().map(|folder| volume_status(shared, folder)).collect();
    (status.pollers, status.mirrors) = (shared.files.device.poller_status(), mirrors);
    status.revocations = *shared.files.revocations.lock();
    // The message may quote the settings file.
    status.reload_error = shared.reloads.error.lock().clone().map(|error| match viewer {
        Viewer::Operator => error,
        _ => "root can see why".into(),
    });
    (status.tenants, status.clients) = (tenants, clients);
    status.files = files.into_iter().map(|(_, file)| file).collect();
    status
}

fn volume_status(shared: &Shared, folder: &Folder) -> VolumeStatus {
    let mut status = VolumeStatus::default();
    status.dir = folder.path.to_string_lossy().into();
    let volume = match &folder.served {
        Ok(dir) => &dir.volume,
        Err(why) => {
            status.missing = Some(why.clone());
            return status;
        }
    };
    status.stopped = shared.files.services_of(volume.device).is_some_and(|it| it.has_stopped());
    (status.direct_writes, status.trusted_users) = (volume.takes_writes(), volume.trusted_users());
    status.file_system = volume.file_system.clone();
    status.medium = volume.medium.as_deref().unwrap_or("none").into();
    (status.guarded, status.paused) = (volume.guard.is_some(), volume.is_paused());
    status.unsupported = volume.medium.as_ref().err().map(ToString::to_string);
    status
}
