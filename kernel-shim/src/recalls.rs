//! Asking clients to give up the idle local descriptors that keep a file from being leased.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use byway_nvme::control::recall_key;
use parking_lot::Mutex;
use rustix::net::SendFlags;
use slab::Slab;

use crate::file::Inode;

/// The sockets on which clients hear of recalls.
#[derive(Debug, Default)]
pub struct Recalls(Mutex<Slab<UnixStream>>);

/// Dropping it closes the client's socket.
#[derive(Debug)]
pub struct Subscription(Arc<Recalls>, usize);

impl Recalls {
    /// Also returns the client's end of the socket.
    pub fn subscribe(self: &Arc<Self>) -> io::Result<(Subscription, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Subscription(Arc::clone(self), self.0.lock().insert(ours)), theirs.into()))
    }

    /// Tells every subscriber, since the daemon does not know who has a file locally. One that is
    /// not reading misses it.
    pub fn broadcast(&self, inode: Inode) {
        let key = recall_key(inode.device, inode.number);
        for (_, socket) in self.0.lock().iter() {
            let _ = rustix::net::send(socket, &key, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1);
    }
}
