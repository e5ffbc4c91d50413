//! Starting and stopping the daemon, and letting clients in.

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use byway_cache::Cache;
use byway_nvme::control::{self, Reply};
use byway_nvme::losses::Losses;
use byway_nvme_emu::{Claim, Device, Hold, OpCounts, spawn_vital};
use byway_os::socket::SocketName;
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::credentials::Credentials;
use crate::error::Refusal;
use crate::files::{Files, start_services};
use crate::monitor::Monitor;
use crate::pool::{Pool, STALL};
use crate::served::{self, ServedDir};
use crate::session::Session;
use crate::sys::has_event;
use crate::sys::process::peer_pidfd;
use crate::tenant::{Tenant, Tenants};
use crate::watchdog::Watchdog;
use crate::{Config, Members, Observer, StartError};

/// Who is connected.
#[derive(Debug, Default)]
pub struct Clients {
    pub sessions: BTreeMap<u64, Arc<Session>>,
    /// The commands of clients that have left.
    pub past_ops: OpCounts,
    /// Their hits in the read cache.
    pub past_hits: u64,
}

/// What every client's thread uses.
#[derive(Debug)]
pub struct Shared {
    pub dirs: Vec<ServedDir>,
    pub files: Arc<Files>,
    pub cache: Option<Arc<Cache>>,
    pub tenants: Tenants,
    pub clients: Mutex<Clients>,
    pub routed: crate::session::routing::RoutedDisks,
    /// For work that may block and belongs to no volume.
    pub pool: Arc<Pool>,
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
    listeners: Vec<(SocketName, Arc<UnixListener>, JoinHandle<()>)>,
    threads: Vec<JoinHandle<()>>,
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
        // Inherited by our threads, whose sleeps while a revocation waits are shorter than the default slack.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(2000));
        let cache = new_cache(&config);
        let tenants = Tenants::new(config.tenants, config.limits)?;
        let (dirs, media) = served::open_all(&config.dirs, config.trust_users)?;
        let files = Files::new(
            Device::start(media, config.pollers, config.timing)
                .map_err(kernel("io_uring and AIO"))?,
            start_services(&dirs).map_err(kernel("fanotify permission events"))?,
            Monitor::new().map_err(kernel("inotify"))?,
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
            cache,
            tenants,
            clients: Mutex::default(),
            routed: Mutex::default(),
            pool: Pool::start().map_err(kernel("threads"))?,
            client_left: Condvar::new(),
        });
        let mut daemon = Self { shared, listeners: Vec::new(), threads: Vec::new(), _guard_holds };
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
                daemon.add_listener(path, mode, Some(tenant))?;
            }
        }
        daemon.add_listener(config.socket, config.socket_mode, None)?;
        Ok(daemon)
    }

    /// A view of the daemon's status from within its process.
    pub fn observer(&self) -> Observer {
        Observer(Arc::downgrade(&self.shared))
    }

    /// Listens for the clients of `tenant`, or else for those of any user.
    fn add_listener(
        &mut self,
        path: PathBuf,
        mode: u32,
        tenant: Option<Arc<Tenant>>,
    ) -> Result<(), StartError> {
        let listener = Arc::new(listen(&path, mode)?);
        let name = SocketName::new(&path).map_err(|error| StartError::Socket(path, error))?;
        let (shared, socket) = (Arc::clone(&self.shared), Arc::clone(&listener));
        let acceptor = spawn_vital("byway-accept", move || shared.accept(&socket, tenant.as_ref()));
        let acceptor = acceptor.map_err(|error| StartError::Kernel("threads", error))?;
        self.listeners.push((name, listener, acceptor));
        Ok(())
    }

    fn start_threads(&mut self) -> io::Result<()> {
        let files = &self.shared.files;
        self.threads.push(Monitor::start(files)?);
        let watchdog = Arc::clone(&files.watchdog);
        self.threads.push(spawn_vital("byway-watchdog", move || watchdog.run())?);
        if let Some(cache) = self.shared.cache.clone() {
            let run = move || cache.run().unwrap_or_else(|error| warn_uncached(&error));
            self.threads.push(spawn_vital("byway-cache", run)?);
        }
        for services in files.services.values() {
            let (services, shared) = (Arc::clone(services), Arc::clone(&self.shared));
            let serve = move || services.serve_gate(&shared.files, |it| shared.disconnect(it));
            self.threads.push(spawn_vital("byway-volume", serve)?);
        }
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        for (name, listener, acceptor) in self.listeners.drain(..) {
            drop(name);
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
            let _ = acceptor.join();
        }
        let mut clients = self.shared.clients.lock();
        while !clients.sessions.is_empty() {
            // A client cannot carry on by itself while one of its writes may still land. Until
            // that has ended, its other files are served here.
            for session in clients.sessions.values().filter(|session| !session.is_stalled()) {
                let _ = session.socket.shutdown(Shutdown::Read);
            }
            let is_busy = |clients: &mut Clients| !clients.sessions.is_empty();
            self.shared.client_left.wait_while_for(&mut clients, is_busy, STALL);
        }
        drop(clients);
        let files = &self.shared.files;
        self.shared.pool.stop();
        for services in files.services.values() {
            services.pool.stop();
            services.gate.stop();
        }
        files.monitor.stop();
        files.watchdog.stop();
        if let Some(cache) = &self.shared.cache {
            cache.stop();
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        // A thread that is just ending may keep a gate from being dropped before the program exits.
        files.services.values().for_each(|services| services.gate.wait());
    }
}

/// How long a client may leave a reply unread, or a request unfinished, before it is disconnected.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(10);

impl Shared {
    fn disconnect(&self, pasid: u64) {
        if let Some(session) = self.clients.lock().sessions.get(&pasid) {
            let _ = session.socket.shutdown(Shutdown::Read);
        }
    }

    fn accept(self: &Arc<Self>, listener: &UnixListener, tenant: Option<&Arc<Tenant>>) {
        // A descriptor to give up when there is no other, so that a client can still be told so.
        let mut spare = None;
        loop {
            spare = spare.or_else(|| listener.try_clone().ok());
            let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
            let accepted = listener.accept().or_else(|_| {
                spare = None;
                listener.accept()
            });
            match accepted {
                Ok((socket, _)) => {
                    let socket = Arc::new(socket);
                    if let Err(refusal) = self.admit(&socket, tenant) {
                        tracing::debug!("a client was not admitted: {refusal:?}");
                        let _ = control::send(&socket, &Reply::from(refusal), &[]);
                    }
                }
                // The listener has been shut down.
                Err(_) if has_event(listener, PollFlags::HUP) => return,
                // Out of descriptors or memory, until some client leaves.
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    fn admit(
        self: &Arc<Self>,
        socket: &Arc<UnixStream>,
        tenant: Option<&Arc<Tenant>>,
    ) -> Result<(), Refusal> {
        socket.set_write_timeout(Some(SOCKET_TIMEOUT))?;
        socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
        let credentials = Credentials::of_peer(socket.as_fd())?;
        let tenant =
            tenant.map_or_else(|| self.tenants.of_user(credentials.uid.as_raw()), Arc::clone);
        let limit = tenant.config.limits.connections;
        let claim =
            tenant.connections.claim(1).ok_or_else(|| Refusal::over_limit(limit, "connections"))?;
        let device = &self.files.device;
        let process = device.watch_process(peer_pidfd(socket.as_fd())?, None)?;
        let session =
            Session::new(device.new_pasid(), Arc::clone(socket), credentials, process, tenant);
        let session = Arc::new(session);
        let (shared, served) = (Arc::clone(self), Arc::clone(&session));
        let mut clients = self.clients.lock();
        std::thread::Builder::new()
            .name("byway-client".into())
            .spawn(move || shared.serve(&served, claim))?;
        clients.sessions.insert(session.pasid.0, session);
        Ok(())
    }

    fn serve(self: Arc<Self>, session: &Arc<Session>, claim: Claim) {
        if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| session.serve(&self))) {
            tracing::debug!(pid = session.credentials.pid, "a client's connection ended: {error}");
        }
        session.end(&self);
        drop(claim);
        let (mut clients, ops) = (self.clients.lock(), session.ops());
        clients.sessions.remove(&session.pasid.0);
        clients.past_ops.direct += ops.direct;
        clients.past_ops.relayed += ops.relayed;
        clients.past_hits = clients.past_hits.saturating_add(session.cache_hits());
        let _ = session.socket.shutdown(Shutdown::Both);
        self.client_left.notify_all();
    }
}

/// The read cache, if one is wanted and can be had.
fn new_cache(config: &Config) -> Option<Arc<Cache>> {
    let is_wanted = config.cache_size > 0 && config.timing.is_none();
    is_wanted.then(|| Cache::new(config.cache_size))?.inspect_err(warn_uncached).ok()
}

fn warn_uncached(error: &io::Error) {
    tracing::warn!("there is no read cache, which needs mount(2) and a temporary folder: {error}");
}

fn listen(path: &Path, mode: u32) -> Result<UnixListener, StartError> {
    byway_os::socket::listen(path, mode).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => StartError::SocketInUse(path.to_owned()),
        _ => StartError::Socket(path.to_owned(), error),
    })
}
