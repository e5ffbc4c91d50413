//! Starting, reloading and stopping the daemon, and letting clients in.

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use byway_cache::Cache;
use byway_nvme::control::{self, Reply};
use byway_nvme::losses::Losses;
use byway_nvme_emu::{Claim, Device, OpCounts, spawn_vital};
use parking_lot::{Condvar, Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::credentials::Credentials;
use crate::error::Refusal;
use crate::files::Files;
use crate::folders::{Folder, Folders};
use crate::listener::Listeners;
use crate::monitor::Monitor;
use crate::pool::{Pool, STALL};
use crate::reload::{Asker, Reloads};
use crate::served::ServedDir;
use crate::session::Session;
use crate::sys::has_event;
use crate::sys::process::peer_pidfd;
use crate::tenant::{self, Tenants};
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
    pub folders: RwLock<Vec<Folder>>,
    pub files: Arc<Files>,
    /// Made when it is first given a size.
    pub cache: OnceLock<Arc<Cache>>,
    pub tenants: Tenants,
    pub clients: Mutex<Clients>,
    pub routed: crate::session::routing::RoutedDisks,
    /// For work that may block and belongs to no volume.
    pub pool: Arc<Pool>,
    pub reloads: Reloads,
    client_left: Condvar,
}

/// A running daemon. Dropping it finishes the commands in flight, releases every lease and removes
/// the socket; clients carry on through the kernel.
///
/// While it has files open, the process is killed if it stays stopped for five seconds.
#[derive(Debug)]
pub struct Daemon {
    shared: Arc<Shared>,
    config: Config,
    listeners: Listeners,
    folders: Folders,
    threads: Vec<JoinHandle<()>>,
    /// Those who wait for the reload in progress.
    askers: Vec<Asker>,
}

/// Why [`Daemon::watch`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The caller's descriptor is readable.
    Readable,
    /// A client has asked for the settings to be read again, and waits for [`Daemon::report_reload`].
    Reload,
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
        tenant::check(&config.tenants)?;
        let folders = Folders::new(&config).map_err(kernel("inotify"))?;
        let files = Files::new(
            Device::start(Vec::new(), config.pollers, config.timing)
                .map_err(kernel("io_uring and AIO"))?,
            Monitor::new().map_err(kernel("inotify"))?,
            Watchdog::new().map_err(kernel("the lease watchdog"))?,
            Losses::new().map_err(kernel("shared memory"))?,
        );
        let shared = Arc::new(Shared {
            folders: RwLock::default(),
            files,
            cache: OnceLock::new(),
            tenants: Tenants::default(),
            clients: Mutex::default(),
            routed: Mutex::default(),
            pool: Pool::start().map_err(kernel("threads"))?,
            reloads: Reloads::new().map_err(kernel("descriptors"))?,
            client_left: Condvar::new(),
        });
        let (listeners, threads, askers) = Default::default();
        let mut daemon = Self { shared, config, listeners, folders, threads, askers };
        daemon.start_threads().map_err(kernel("threads"))?;
        daemon.size_cache();
        let Self { shared, config, listeners, folders, .. } = &mut daemon;
        if !config.poller_cpus.is_empty() {
            pin_pollers(shared, config)?;
        }
        set_poller_nice(shared, config);
        shared.tenants.set(&config.tenants, config.limits);
        folders.set(shared, config).map_err(kernel("fanotify permission events"))?;
        listeners.set(shared, config)?;
        Ok(daemon)
    }

    /// Serves folders as they appear and gives up those that go, until `event` is readable or a
    /// client asks for a reload. Without it the daemon serves the folders that it found at first.
    pub fn watch(&mut self, event: BorrowedFd<'_>) -> Wake {
        loop {
            let retry = Timespec::try_from(STALL).ok().filter(|_| !self.release_removed());
            let [mounts, names] = self.folders.events();
            let [event, reloads] = [event, self.shared.reloads.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let mut fds = [event, reloads, mounts, names];
            let _ = poll(&mut fds, retry.as_ref());
            let [is_readable, _, mounts, names] = fds.map(|fd| !fd.revents().is_empty());
            if mounts || names {
                // The status and the log show a failure.
                let _ = self.folders.scan(&self.shared);
            }
            if is_readable {
                return Wake::Readable;
            }
            self.askers.extend(self.shared.reloads.take());
            if !self.askers.is_empty() {
                return Wake::Reload;
            }
        }
    }

    /// Takes new folders, tenants, limits, cache size, socket permissions, and CPUs and priority for the pollers.
    /// The rest of `config` is ignored. After an error, the old settings are in force.
    ///
    /// A client with a file under a folder that has gone is disconnected, as it is when the daemon
    /// stops. It then connects again for its other files.
    pub fn reload(&mut self, config: Config) -> Result<(), StartError> {
        let Self { shared, config: old, listeners, folders, .. } = self;
        let config = Config { socket: old.socket.clone(), timing: old.timing, ..config };
        tenant::check(&config.tenants)?;
        let is_repinned = config.poller_cpus != old.poller_cpus;
        let mut try_with = |config| {
            is_repinned.then(|| pin_pollers(shared, config)).transpose()?;
            listeners.set(shared, config)
        };
        if let Err(error) = try_with(&config) {
            let _ = try_with(old).inspect_err(|error| tracing::error!("{error}"));
            return Err(error);
        }
        if config.poller_nice != old.poller_nice {
            set_poller_nice(shared, &config);
        }
        shared.tenants.set(&config.tenants, config.limits);
        shared.files.device.refresh_shares();
        // The status and the log show a failure.
        let _ = folders.set(shared, &config);
        self.config = config;
        self.size_cache();
        // Whoever has removed a folder may want to unmount it next.
        let deadline = Instant::now() + 2 * STALL;
        while !self.release_removed() && self.folders.has_removed() && Instant::now() < deadline {
            self.shared.client_left.wait_for(&mut self.shared.clients.lock(), STALL / 100);
        }
        Ok(())
    }

    /// Gives the status, and those who asked for a reload, its error or its success.
    pub fn report_reload(&mut self, error: Option<String>) {
        self.shared.reloads.error.lock().clone_from(&error);
        self.askers.drain(..).for_each(|asker| drop(asker.send(error.clone())));
    }

    /// Disconnects the clients of folders and tenants that have gone, and closes the volumes that
    /// they have left. Returns whether nothing remains to do.
    fn release_removed(&mut self) -> bool {
        let must_leave = |session: &&Arc<Session>| {
            session.tenant.is_removed() || session.uses(|dir| self.folders.is_removed(dir))
        };
        let sessions: Vec<_> = self.shared.clients.lock().sessions.values().cloned().collect();
        let leaving: Vec<_> = sessions.iter().filter(must_leave).collect();
        leaving.iter().for_each(|session| session.disconnect_unless_stalled());
        self.folders.close_unused(&self.shared);
        leaving.is_empty() && !self.folders.has_removed()
    }

    /// A view of the daemon's status from within its process.
    pub fn observer(&self) -> Observer {
        Observer(Arc::downgrade(&self.shared))
    }

    fn start_threads(&mut self) -> io::Result<()> {
        let files = &self.shared.files;
        self.threads.push(Monitor::start(files)?);
        let watchdog = Arc::clone(&files.watchdog);
        self.threads.push(spawn_vital("byway-watchdog", move || watchdog.run())?);
        Ok(())
    }

    /// Gives the read cache its budget, and first starts it if one is wanted and can be had.
    fn size_cache(&mut self) {
        let size = if self.config.timing.is_none() { self.config.cache_size } else { 0 };
        match self.shared.cache.get() {
            Some(cache) if cache.budget() != size => cache.set_budget(size),
            None if size > 0 => {
                self.start_cache(size).unwrap_or_else(|error| warn_uncached(&error))
            }
            _ => return,
        }
        self.shared.files.losses.note_new_volumes();
    }

    fn start_cache(&mut self, size: u64) -> io::Result<()> {
        let cache = Cache::new(size)?;
        let running = Arc::clone(&cache);
        let run = move || running.run().unwrap_or_else(|error| warn_uncached(&error));
        self.threads.push(spawn_vital("byway-cache", run)?);
        self.shared.cache.get_or_init(|| cache);
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.listeners = Listeners::default();
        self.shared.reloads.close();
        self.askers.clear();
        let mut clients = self.shared.clients.lock();
        while !clients.sessions.is_empty() {
            clients.sessions.values().for_each(|session| session.disconnect_unless_stalled());
            let is_busy = |clients: &mut Clients| !clients.sessions.is_empty();
            self.shared.client_left.wait_while_for(&mut clients, is_busy, STALL);
        }
        drop(clients);
        let files = &self.shared.files;
        self.shared.pool.stop();
        self.folders.close_all(&self.shared);
        files.monitor.stop();
        files.watchdog.stop();
        if let Some(cache) = self.shared.cache.get() {
            cache.stop();
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// How long a client may leave a reply unread, or a request unfinished, before it is disconnected.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(10);

impl Shared {
    /// The folders that are served now.
    pub fn dirs(&self) -> Vec<Arc<ServedDir>> {
        self.folders.read().iter().filter_map(|folder| folder.served.clone().ok()).collect()
    }

    pub fn disconnect(&self, pasid: u64) {
        if let Some(session) = self.clients.lock().sessions.get(&pasid) {
            let _ = session.socket.shutdown(Shutdown::Read);
        }
    }

    /// Lets in the clients of `tenant`, or else those of any user, until `listener` is shut down.
    pub fn accept(self: &Arc<Self>, listener: &UnixListener, tenant: Option<&Members>) {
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
        tenant: Option<&Members>,
    ) -> Result<(), Refusal> {
        socket.set_write_timeout(Some(SOCKET_TIMEOUT))?;
        socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
        let credentials = Credentials::of_peer(socket.as_fd())?;
        let tenant = match tenant {
            None => self.tenants.of_user(credentials.uid.as_raw()),
            // A reload is adding it.
            Some(members) => self.tenants.get(members).ok_or(Errno::AGAIN)?,
        };
        let claim = tenant.claim_connection()?;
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

fn warn_uncached(error: &io::Error) {
    tracing::warn!("there is no read cache, which needs mount(2) and a temporary folder: {error}");
}

fn pin_pollers(shared: &Shared, config: &Config) -> Result<(), StartError> {
    let pinned = shared.files.device.pin_pollers(&config.poller_cpus);
    pinned.map_err(|error| StartError::Pin(config.poller_cpus.clone(), error))
}

fn set_poller_nice(shared: &Shared, config: &Config) {
    if let Err(error) = shared.files.device.set_poller_nice(config.poller_nice) {
        tracing::warn!("other processes will delay the pollers, which lack CAP_SYS_NICE: {error}");
    }
}
