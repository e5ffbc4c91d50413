//! Asking clients to give up the descriptors that keep a file from being leased.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use byway_nvme::control::recall_key;
use rustix::net::SendFlags;

use super::Session;
use crate::daemon::Shared;
use crate::file::Inode;

impl Session {
    /// Returns the client's end of the socket on which it hears of recalls.
    pub(super) fn subscribe(&self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        *self.recalls.lock() = Some(ours);
        Ok(theirs.into())
    }
}

/// Tells every subscriber, since the daemon does not know who has a file locally. One that is not
/// reading misses it.
pub fn broadcast(shared: &Shared, inode: Inode) {
    let key = recall_key(inode.device, inode.number);
    let sessions: Vec<_> = shared.clients.lock().sessions.values().cloned().collect();
    for session in sessions {
        if let Some(socket) = &*session.recalls.lock() {
            let _ = rustix::net::send(socket, &key, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
