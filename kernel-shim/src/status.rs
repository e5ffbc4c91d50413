//! The daemon's account of itself.

use std::collections::BTreeMap;

use byway_nvme::control::{ClientStatus, Status, VolumeStatus};
use rustix::process::Uid;

use crate::daemon::Shared;
use crate::holders;

/// What `asker` may see: root sees every client and file, and other users their own.
pub fn report(shared: &Shared, asker: Uid) -> Status {
    let (sessions, mut total) = {
        let clients = shared.clients.lock();
        (clients.sessions.values().cloned().collect::<Vec<_>>(), clients.past_ops)
    };
    let (mut clients, mut files) = (Vec::new(), BTreeMap::new());
    for session in sessions {
        let (ops, opens) = (session.ops(), session.files());
        total.direct += ops.direct;
        total.kernel += ops.kernel;
        // A connection that only asks questions has no controller and no file, and is no client.
        let controllers = session.clients();
        if !(controllers.is_empty() && opens.is_empty())
            && (asker.is_root() || asker == session.credentials.uid)
        {
            clients.push(ClientStatus {
                pid: session.credentials.pid as u32,
                uid: session.credentials.uid.as_raw(),
                queues: controllers.iter().map(|client| client.queues()).sum(),
                dma_bytes: controllers.iter().map(|client| client.dma_bytes()).sum(),
                files: opens.len() as u64,
                direct_ops: ops.direct,
                kernel_ops: ops.kernel,
            });
            files.extend(opens.into_iter().map(|file| (file.inode, file)));
        }
    }
    let mut files: Vec<_> =
        files.into_iter().filter_map(|(inode, file)| Some((inode, file.status()?))).collect();
    holders::name(files.iter_mut().map(|(inode, file)| (*inode, &mut file.route)));
    let volumes = shared.dirs.iter().map(|dir| VolumeStatus {
        dir: dir.path.to_string_lossy().into(),
        file_system: dir.volume.file_system.clone(),
        medium: dir.volume.medium.as_deref().unwrap_or("none").into(),
        guarded: dir.volume.guard.is_some(),
        paused: dir.volume.is_paused(),
        unsupported: dir.volume.medium.clone().err(),
    });
    Status {
        direct_ops: total.direct,
        kernel_ops: total.kernel,
        pid: std::process::id(),
        volumes: volumes.collect(),
        clients,
        files: files.into_iter().map(|(_, file)| file).collect(),
    }
}
