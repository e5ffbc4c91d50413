//! The sockets on which clients are let in.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use byway_nvme_emu::spawn_vital;
use byway_os::socket::SocketName;

use crate::daemon::Shared;
use crate::{Config, Members, StartError};

/// Who may connect to a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketAccess {
    /// Its permissions.
    pub mode: u32,
    /// Its group, if that is not the daemon's.
    pub group: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Address {
    path: PathBuf,
    access: SocketAccess,
    /// `None` for the main socket, where each user is a tenant.
    tenant: Option<Members>,
}

/// A socket, and the thread that accepts on it. Dropping it leaves its clients connected.
#[derive(Debug)]
struct Listener {
    address: Address,
    name: Option<SocketName>,
    socket: Arc<UnixListener>,
    acceptor: Option<JoinHandle<()>>,
}

impl Listener {
    fn start(shared: &Arc<Shared>, address: Address) -> Result<Self, StartError> {
        let Address { path, access, tenant } = address.clone();
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => StartError::SocketInUse(path.clone()),
            _ => StartError::Socket(path.clone(), error),
        };
        let socket = Arc::new(byway_os::socket::listen(&path, access.mode).map_err(failed)?);
        let name = SocketName::new(&path).map_err(failed)?;
        std::os::unix::fs::lchown(&path, None, access.group).map_err(failed)?;
        let (shared, listener) = (Arc::clone(shared), Arc::clone(&socket));
        let acceptor =
            spawn_vital("byway-accept", move || shared.accept(&listener, tenant.as_ref()));
        let acceptor = acceptor.map_err(|error| StartError::Kernel("threads", error))?;
        Ok(Self { address, name: Some(name), socket, acceptor: Some(acceptor) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.name = None;
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        if let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
    }
}

/// All of a daemon's sockets.
#[derive(Debug, Default)]
pub struct Listeners(Vec<Listener>);

impl Listeners {
    /// Listens on the sockets of `config` and on no others, the main one last. One whose access has
    /// changed is made anew, since `chmod` would follow a link that a container had put in its place.
    pub fn set(&mut self, shared: &Arc<Shared>, config: &Config) -> Result<(), StartError> {
        let tenants = config.tenants.iter().filter_map(|tenant| {
            let Members::Socket(path) = &tenant.members else { return None };
            let (path, access) = (path.clone(), tenant.socket_access);
            Some(Address { path, access, tenant: Some(tenant.members.clone()) })
        });
        let main =
            Address { path: config.socket.clone(), access: config.socket_access, tenant: None };
        let wanted: Vec<_> = tenants.chain([main]).collect();
        self.0.retain(|listener| wanted.contains(&listener.address));
        for address in wanted {
            if !self.0.iter().any(|listener| listener.address == address) {
                self.0.push(Listener::start(shared, address)?);
            }
        }
        Ok(())
    }
}
