//! Acting as a client, so that quotas, reserved blocks and setuid bits treat it as the kernel would.

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;

use rustix::io::Result;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups,
};

use crate::sys::process::{peer_groups, peer_ids, set_fs_ids};

/// Who a client was when it connected.
#[derive(Debug)]
pub struct Credentials {
    /// Zero if the client is outside the daemon's PID namespace.
    pub pid: i32,
    pub uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Credentials {
    pub fn of_peer(socket: BorrowedFd<'_>) -> Result<Self> {
        let (pid, uid, gid) = peer_ids(socket)?;
        Ok(Self { pid, uid, gid, groups: peer_groups(socket)? })
    }

    /// Runs `action` on this thread with the client's ids and no capabilities.
    pub fn assume<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        static DAEMON: LazyLock<Result<(Credentials, CapabilitySets)>> = LazyLock::new(|| {
            Ok((
                Credentials { pid: 0, uid: geteuid(), gid: getegid(), groups: getgroups()? },
                capabilities(None)?,
            ))
        });
        let (daemon, privileges) = DAEMON.as_ref().map_err(|errno| *errno)?;
        let result = self
            .replace(daemon)
            .and_then(|()| {
                set_capabilities(
                    None,
                    CapabilitySets { effective: CapabilitySet::empty(), ..*privileges },
                )
            })
            .and_then(|()| action());
        set_capabilities(None, *privileges)
            .and_then(|()| daemon.replace(self))
            .expect("a thread can take back its own identity");
        result
    }

    /// Gives these ids to a thread that may have `old`'s. Each change is dear, so none is made in vain.
    fn replace(&self, old: &Self) -> Result<()> {
        if self.groups != old.groups {
            set_thread_groups(&self.groups)?;
        }
        if (self.uid, self.gid) == (old.uid, old.gid) {
            Ok(())
        } else {
            set_fs_ids(self.uid, self.gid)
        }
    }
}
