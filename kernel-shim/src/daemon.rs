//! Starting and stopping the daemon, and letting clients in.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use byway_nvme::control::{self, Reply};
use byway_nvme::losses::Losses;
use byway_nvme_emu::{Claim, Device, Hold, OpCounts, spawn_vital};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::credentials::Credentials;
use crate::error::Refusal;
use crate::files::Files;
use crate::gate::Gate;
use crate::keeper::Keeper;
use crate::served::{self, ServedDir};
use crate::session::Session;
use crate::tenant::{Tenant, Tenants};
use crate::watchdog::Watchdog;
use crate::{Config, Members, Observer, StartError, chores};

/// Who is connected.
#[derive(Debug, Default)]
pub struct Clients {
    pub sessions: BTreeMap<u64, Arc<Session>>,
    /// The commands of clients that have left.
    pub past_ops: OpCounts,
}

/// What every client's thread uses.
#[derive(Debug)]
pub struct Shared {
    pub dirs: Vec<ServedDir>,
    pub files: Arc<Files>,
    pub tenants: Tenants,
    pub clients: Mutex<Clients>,
    pub routed: crate::session::routing::RoutedDisks,
    client_left: Condvar,
}

/// A running daemon. Dropping it finishes the commands in flight, releases every lease and removes
/// the socket; clients carry on through the kernel.
///
/// While it has files open, the process is killed if it stays stopped for five seconds.
#[derive(Debug)]
pub struct Daemon {
    shared: Arc<Shared>,
    /// Each socket, and the thread that accepts on it.
    doors: Vec<(PathBuf, Arc<UnixListener>, JoinHandle<()>)>,
    services: Vec<JoinHandle<()>>,
    /// Keep the guard in force for as long as a dead daemon's writes keep its leases.
    _guard_holds: Vec<Hold>,
}

impl Daemon {
    /// Starts the daemon's threads, and returns once it is listening. It raises the process's limit
    /// on descriptors as far as it goes, since it keeps one for each open file. The program's `main`
    /// must begin with [`be_gate_if_asked`](crate::be_gate_if_asked).
    pub fn start(config: Config) -> Result<Self, StartError> {
        let kernel = |what: &'static str| move |error: io::Error| StartError::Kernel(what, error);
        if !rustix::process::geteuid().is_root() {
            return Err(StartError::NotRoot);
        }
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
            .map_err(|errno| kernel("descriptors")(errno.into()))?;
        // Inherited by our threads, whose naps while a revocation waits are shorter than the default slack.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(2000));
        let tenants = Tenants::new(config.tenants, config.limits)?;
        let (dirs, media) = served::open_all(&config.dirs, config.trust_users)?;
        let files = Files::new(
            Device::start(media, config.pollers, config.timing)
                .map_err(kernel("io_uring and AIO"))?,
            Gate::start().map_err(kernel("fanotify permission events"))?,
            Keeper::new().map_err(kernel("inotify"))?,
            Watchdog::new().map_err(kernel("the lease watchdog"))?,
            Losses::new().map_err(kernel("shared memory"))?,
        );
        let guards =
            dirs.iter().filter_map(|dir| Some((dir.volume.id, dir.volume.guard.as_ref()?)));
        let links = guards.flat_map(|(id, guard)| guard.links().map(move |link| (id, link)));
        let holds = links.map(|(id, link)| files.device.hold(id, link));
        let _guard_holds = holds.collect::<io::Result<_>>().map_err(kernel("the guard"))?;
        let shared = Arc::new(Shared {
            dirs,
            files,
            tenants,
            clients: Mutex::default(),
            routed: Mutex::default(),
            client_left: Condvar::new(),
        });
        let mut daemon = Self { shared, doors: Vec::new(), services: Vec::new(), _guard_holds };
        daemon.start_threads().map_err(kernel("threads"))?;
        let device = &daemon.shared.files.device;
        let pinned = device.pin_pollers(&config.poller_cpus);
        pinned.map_err(|error| StartError::Pin(config.poller_cpus, error))?;
        if let Err(error) = device.set_poller_nice(config.poller_nice) {
            tracing::warn!(
                "other processes will delay the pollers, which lack CAP_SYS_NICE: {error}"
            );
        }
        for tenant in daemon.shared.tenants.all() {
            if let Members::Socket { path, mode } = tenant.config.members.clone() {
                daemon.open_door(path, mode, Some(tenant))?;
            }
        }
        daemon.open_door(config.socket, config.socket_mode, None)?;
        Ok(daemon)
    }

    /// A view of the daemon's status from within its process.
    pub fn observer(&self) -> Observer {
        Observer(Arc::downgrade(&self.shared))
    }

    /// Listens for the clients of `tenant`, or else for those of any user.
    fn open_door(
        &mut self,
        path: PathBuf,
        mode: u32,
        tenant: Option<Arc<Tenant>>,
    ) -> Result<(), StartError> {
        let listener = Arc::new(listen(&path, mode)?);
        let (shared, door) = (Arc::clone(&self.shared), Arc::clone(&listener));
        let acceptor = spawn_vital("byway-accept", move || shared.accept(&door, tenant.as_ref()));
        self.doors.push((
            path,
            listener,
            acceptor.map_err(|error| StartError::Kernel("threads", error))?,
        ));
        Ok(())
    }

    fn start_threads(&mut self) -> io::Result<()> {
        let files = &self.shared.files;
        self.services.push(Keeper::start(files)?);
        let watchdog = Arc::clone(&files.watchdog);
        self.services.push(spawn_vital("byway-watchdog", move || watchdog.run())?);
        for files in std::iter::repeat_n(Arc::clone(files), chores::THREADS) {
            self.services.push(spawn_vital("byway-chores", move || files.chores.run())?);
        }
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        for (path, listener, acceptor) in self.doors.drain(..) {
            let _ = fs::remove_file(path);
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
            let _ = acceptor.join();
        }
        let mut clients = self.shared.clients.lock();
        for session in clients.sessions.values() {
            let _ = session.socket.shutdown(Shutdown::Read);
        }
        self.shared.client_left.wait_while(&mut clients, |clients| !clients.sessions.is_empty());
        drop(clients);
        let files = &self.shared.files;
        files.chores.stop();
        files.keeper.stop();
        files.watchdog.stop();
        self.services.drain(..).for_each(|thread| drop(thread.join()));
        // A thread that is just ending may hold the gate until after the program has exited.
        files.gate.stop();
    }
}

/// How long a client may leave a reply unread before it is disconnected.
const SEND_PATIENCE: Duration = Duration::from_secs(10);

impl Shared {
    fn accept(self: &Arc<Self>, listener: &UnixListener, tenant: Option<&Arc<Tenant>>) {
        loop {
            match listener.accept() {
                Ok((socket, _)) => self
                    .admit(socket, tenant)
                    .unwrap_or_else(|error| tracing::debug!("a client was not admitted: {error}")),
                // The listener has been shut down.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                // Out of descriptors or memory, until some client leaves.
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    fn admit(self: &Arc<Self>, socket: UnixStream, tenant: Option<&Arc<Tenant>>) -> io::Result<()> {
        let credentials = Credentials::of_peer(socket.as_fd())?;
        let tenant =
            tenant.map_or_else(|| self.tenants.of_user(credentials.uid.as_raw()), Arc::clone);
        socket.set_write_timeout(Some(SEND_PATIENCE))?;
        let mut clients = self.clients.lock();
        let Some(claim) = tenant.connections.claim(1) else {
            return control::send(
                &socket,
                &Reply::from(Refusal::over_limit(tenant.config.limits.connections, "connections")),
                &[],
            );
        };
        let session =
            Arc::new(Session::new(self.files.device.new_pasid(), socket, credentials, tenant));
        let (shared, served) = (Arc::clone(self), Arc::clone(&session));
        std::thread::Builder::new()
            .name("byway-client".into())
            .spawn(move || shared.serve(&served, claim))?;
        clients.sessions.insert(session.pasid.0, session);
        Ok(())
    }

    fn serve(self: Arc<Self>, session: &Session, claim: Claim) {
        if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| session.serve(&self))) {
            tracing::debug!(pid = session.credentials.pid, "a client's connection ended: {error}");
        }
        session.end(&self);
        drop(claim);
        let (mut clients, ops) = (self.clients.lock(), session.ops());
        clients.sessions.remove(&session.pasid.0);
        clients.past_ops.direct += ops.direct;
        clients.past_ops.kernel += ops.kernel;
        let _ = session.socket.shutdown(Shutdown::Both);
        self.client_left.notify_all();
    }
}

fn listen(path: &Path, mode: u32) -> Result<UnixListener, StartError> {
    byway_nvme::socket::listen(path, mode).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => StartError::SocketInUse(path.to_owned()),
        _ => StartError::Socket(path.to_owned(), error),
    })
}
