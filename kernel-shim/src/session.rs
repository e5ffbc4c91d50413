//! One client's connection: its requests, its windows and its controller.

mod disk;
mod locks;
mod read_cache;
pub mod routing;
mod running;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};

use byway_iommu_model::{Access, Pasid};
use byway_nvme::control::{self, Reply, Request, Route, ServedVolume, Step};
use byway_nvme::disk::Source;
use byway_nvme::vendor::{Handle, WindowId};
use byway_nvme_emu::{Claim, Client, Namespaces, OpCounts, Process};
use byway_os::descriptor::reopen;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use self::read_cache::HitCounter;
use self::running::Running;
use crate::credentials::Credentials;
use crate::daemon::Shared;
use crate::error::Refusal;
use crate::file::{ClientFile, Inode, OwnedFile};
use crate::gate::locks::Link;
use crate::recalls::Subscription;
use crate::served::ServedDir;
use crate::services::WriteAccess;
use crate::status::Viewer;
use crate::sys::has_event;
use crate::tenant::Tenant;
use crate::{admit, holders, status};

/// A reply, and the descriptors that go with it.
type Answer = Result<(Reply, Vec<OwnedFd>), Refusal>;

#[derive(Debug)]
struct Open {
    file: Arc<OwnedFile>,
    write_access: Option<WriteAccess>,
    flags: OFlags,
    needs_lease: Arc<AtomicBool>,
    locks: Option<Arc<Link>>,
    /// The folder that it was admitted under, whose volume stays open for as long as this does.
    dir: Arc<ServedDir>,
    _claim: Claim,
}

impl Open {
    /// For an open whose window has closed.
    fn leave(self) {
        // First, since the last to leave takes the mark that listed locks rely on.
        if let Some(link) = &self.locks {
            link.end();
        }
        self.file.leave(self.write_access.is_some());
    }
}

/// A connected client.
#[derive(Debug)]
pub struct Session {
    pub pasid: Pasid,
    pub credentials: Arc<Credentials>,
    process: Arc<Process>,
    pub socket: Arc<UnixStream>,
    pub tenant: Arc<Tenant>,
    client: OnceLock<Arc<Client>>,
    controller: Mutex<Option<Running>>,
    disk: Mutex<disk::Hosts>,
    pub routing: routing::Roles,
    recalls: Mutex<Option<Subscription>>,
    hits: OnceLock<HitCounter>,
    opens: Mutex<HashMap<WindowId, Open>>,
}

impl Session {
    pub fn new(
        pasid: Pasid,
        socket: Arc<UnixStream>,
        credentials: Credentials,
        process: Arc<Process>,
        tenant: Arc<Tenant>,
    ) -> Self {
        let (client, controller, disk, opens) = Default::default();
        Self {
            pasid,
            credentials: Arc::new(credentials),
            process,
            socket,
            tenant,
            client,
            controller,
            disk,
            routing: routing::Roles::default(),
            recalls: Mutex::default(),
            hits: OnceLock::new(),
            opens,
        }
    }

    /// Its own controller's client, and its disk's.
    pub fn clients(&self) -> Vec<Arc<Client>> {
        self.client.get().cloned().into_iter().chain(self.disk.lock().client()).collect()
    }

    pub fn ops(&self) -> OpCounts {
        self.client.get().map(|client| client.ops()).unwrap_or_default() + self.disk.lock().ops()
    }

    pub fn files(&self) -> Vec<Arc<OwnedFile>> {
        self.opens.lock().values().map(|open| Arc::clone(&open.file)).collect()
    }

    /// Whether it has a file that was admitted under one of the `chosen` folders.
    pub fn uses(&self, chosen: impl Fn(&Arc<ServedDir>) -> bool) -> bool {
        self.opens.lock().values().any(|open| chosen(&open.dir))
    }

    /// A client cannot carry on by itself while one of its writes may still land. So until a change
    /// that has stalled has ended, its other files are served here.
    pub fn disconnect_unless_stalled(&self) {
        if !self.opens.lock().values().any(|open| open.file.is_stalled()) {
            let _ = self.socket.shutdown(Shutdown::Read);
        }
    }

    /// Answers requests until the client leaves, dies, or sends something that is not one.
    pub fn serve(&self, shared: &Arc<Shared>) -> io::Result<()> {
        let mut greeted = false;
        loop {
            // A forked child keeps the socket open after its parent's death.
            let mut fds = [
                PollFd::new(&self.process, PollFlags::IN),
                PollFd::new(&self.socket, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
            let (request, received) = control::receive(&self.socket, control::MAX_REQUEST)?;
            greeted |= matches!(request, Request::Hello(control::VERSION));
            let answer = if greeted {
                self.answer(shared, request, &received)
            } else {
                let message = format!(
                    "the daemon speaks protocol version {}; use the same release of Byway",
                    control::VERSION
                );
                Err(Refusal::new(Errno::PROTO, message))
            };
            let (reply, fds) = answer.unwrap_or_else(|refusal| (refusal.into(), Vec::new()));
            control::send(&self.socket, &reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            self.close_received(shared, received);
        }
    }

    /// Closing a file on FUSE or NFS waits for its server, so a foreign file gets a thread of its
    /// own. That counts as a connection, which bounds their number.
    fn close_received(&self, shared: &Shared, mut fds: Vec<OwnedFd>) {
        fds.retain(|fd| match admit::identify(fd.as_fd(), "") {
            Ok((FileType::RegularFile, inode)) => shared.files.services_of(inode.device).is_none(),
            Ok(_) => false,
            Err(_) => true,
        });
        if !fds.is_empty()
            && let Some(claim) = self.tenant.connections.claim(1)
        {
            let _ = std::thread::Builder::new().spawn(move || drop((fds, claim)));
        }
    }

    /// Waits for the client's commands in flight, and frees all that it held. Only then may its
    /// socket close: the client takes that to mean that none of its writes can still land.
    pub fn end(self: &Arc<Self>, shared: &Arc<Shared>) {
        let _attachment = self.routing.leave(shared);
        self.detach_disk(|_| true);
        // A client that is still there must not see its commands fail on closed windows. For one
        // that has gone, the windows close first, so that a stalled file delays none of the others.
        if !(self.process.has_exited() || has_event(&self.socket, PollFlags::HUP)) {
            drop(self.controller.lock().take());
        }
        let (closing, closed) = mpsc::channel::<()>();
        let opens = std::mem::take(&mut *self.opens.lock());
        for (window, open) in opens {
            let (session, shared, closing) =
                (Arc::clone(self), Arc::clone(shared), closing.clone());
            Arc::clone(&open.file.services.pool).spawn(move || {
                close_window(&shared, &session.tenant, window);
                open.leave();
                drop(closing);
            });
        }
        drop(closing);
        let _ = closed.recv();
        drop(self.controller.lock().take());
        self.tenant.ledger.lock().forget(self.pasid);
    }

    fn answer(&self, shared: &Arc<Shared>, request: Request, fds: &[OwnedFd]) -> Answer {
        let reply = match request {
            Request::Hello(_) => {
                let volumes = shared
                    .dirs()
                    .iter()
                    .map(|dir| ServedVolume {
                        device: dir.volume.device,
                        is_in_memory: dir.volume.is_in_memory(),
                        cache_size: shared.cache.get().map_or(0, |cache| cache.budget()),
                    })
                    .collect();
                let losses = shared.files.losses.as_fd().try_clone_to_owned()?;
                return Ok((Reply::Welcome { volumes }, vec![losses]));
            }
            Request::Controller => {
                return Ok((Reply::Done, self.start_controller(shared)?));
            }
            Request::Routing(request) => {
                return Ok((Reply::Done, self.routing.answer(shared, self, request, fds)?));
            }
            Request::Lock(window, request) => return self.answer_lock(window, request, fds),
            Request::Open => self.open(shared, fds)?,
            Request::Attach { window, needs_lease } => {
                self.opens
                    .lock()
                    .get(&window)
                    .ok_or_else(no_such_window)?
                    .needs_lease
                    .store(needs_lease, Relaxed);
                Reply::Route(self.file(window)?.0.refresh_unless_stalled())
            }
            Request::Subscribe => {
                let (subscription, socket) = shared.files.recalls.subscribe()?;
                *self.recalls.lock() = Some(subscription);
                return Ok((Reply::Done, vec![socket]));
            }
            Request::Recall(window) => {
                shared.files.recalls.broadcast(self.file(window)?.0.inode);
                Reply::Done
            }
            Request::Route(window) => {
                let (file, _) = self.file(window)?;
                let mut route = file.refresh_unless_stalled();
                holders::name(&shared.pool, [(file.inode, &mut route)].into_iter());
                Reply::Route(route)
            }
            Request::Reopen(window) => {
                let (file, flags) = self.file(window)?;
                // Our own descriptor would lead the client onto our mount, and past its own mount's flags.
                let theirs = first(fds)?;
                if admit::identify(theirs, "")?.1 != file.inode {
                    return Err(Refusal::new(Errno::BADF, "the descriptor is of another file"));
                }
                return Ok((Reply::Done, vec![reopen(theirs, flags)?]));
            }
            Request::Cache { window, load } => return self.share_cache(shared, window, load),
            Request::Reserve(window) => return self.reserve_cache(shared, window),
            Request::Close(window) => {
                let open = self.opens.lock().remove(&window).ok_or_else(no_such_window)?;
                self.detach_disk(|source| source == Source::File(window));
                close_window(shared, &self.tenant, window);
                if open.write_access.is_none() && open.file.volume.is_in_memory() {
                    open.leave();
                } else {
                    Arc::clone(&open.file.services.pool).run(|| open.leave());
                }
                Reply::Done
            }
            Request::Disk { source, shape } => {
                self.attach_disk(shared, source, shape, fds).map(|()| Reply::Done)?
            }
            Request::Status => Reply::Status(status::report(shared, &self.viewer())),
            Request::Reload => {
                self.require_operator("reload the daemon's settings")?;
                shared.reloads.ask().map_err(|error| Refusal::new(Errno::INVAL, error))?;
                Reply::Done
            }
            Request::Pause { dir, paused } => self.pause(shared, &dir, paused)?,
        };
        Ok((reply, Vec::new()))
    }

    fn file(&self, window: WindowId) -> Result<(Arc<OwnedFile>, OFlags), Refusal> {
        self.opens
            .lock()
            .get(&window)
            .map(|open| (Arc::clone(&open.file), open.flags))
            .ok_or_else(no_such_window)
    }

    /// Returns the client's end of the vfio-user socket, and its kick eventfd.
    fn start_controller(&self, shared: &Arc<Shared>) -> Result<Vec<OwnedFd>, Refusal> {
        if self.client.get().is_some() {
            return Err(Refusal::new(Errno::EXIST, "a connection has one controller"));
        }
        let budgets = self.tenant.controllers.clone();
        let client = shared.files.device.new_client(self.pasid, Namespaces::Files, budgets)?;
        let ((ours, theirs), kick) = (UnixStream::pair()?, client.kick().try_clone_to_owned()?);
        *self.controller.lock() = Some(Running::start(shared, Arc::clone(&client), ours, ())?);
        self.client.get_or_init(|| client);
        Ok(vec![theirs.into(), kick])
    }

    fn open(&self, shared: &Shared, fds: &[OwnedFd]) -> Result<Reply, Refusal> {
        let dirs = shared.dirs();
        let admission = match admit::admit(&dirs, first(fds)?)? {
            Ok(admission) => admission,
            Err(reason) => return Ok(Reply::Route(Route::Kernel(reason))),
        };
        let claim = self.tenant.claim_file()?;
        let writer = admission.access.allows(Access::APPEND);
        let file = match shared.files.join(
            &admission.dir.volume,
            admission.inode,
            admission.path.as_fd(),
            writer,
        ) {
            Ok(file) => file,
            Err(error) => {
                return Ok(Reply::Route(Route::Kernel(Step::Open.failed(error).into())));
            }
        };
        let (needs_lease, lost_writes) = (Arc::<AtomicBool>::default(), file.lost_writes.id);
        let kernel = Box::new(ClientFile {
            file: Arc::clone(&file),
            client: Arc::clone(&self.credentials),
            processes: vec![Arc::clone(&self.process)],
            needs_lease: Arc::clone(&needs_lease),
        });
        let Some(handle) = shared.files.device.open(
            self.pasid,
            admission.access,
            Arc::clone(&file.mapping),
            Arc::clone(&file.shared),
            kernel,
        ) else {
            file.leave(writer);
            return Err(Refusal::new(Errno::NFILE, "the daemon has as many files open as it can"));
        };
        self.account(shared, self.pasid, handle, file.inode);
        let write_access =
            writer.then(|| file.services.add_writer(file.inode.number, &self.process));
        self.opens.lock().insert(
            handle.window,
            Open {
                file,
                write_access,
                flags: admission.flags,
                needs_lease,
                locks: None,
                dir: Arc::clone(admission.dir),
                _claim: claim,
            },
        );
        Ok(Reply::Opened(handle, lost_writes))
    }

    fn pause(&self, shared: &Shared, dir: &OsStr, paused: bool) -> Result<Reply, Refusal> {
        self.require_operator("pause or resume a volume")?;
        let (_, inode) = admit::identify(rustix::fs::CWD, dir)?;
        let served = shared.dirs().into_iter().find(|served| served.volume.device == inode.device);
        let served = served.ok_or_else(|| {
            Refusal::new(
                Errno::NOENT,
                format!("{dir:?} is on no served volume; `byway status` lists them"),
            )
        })?;
        served.volume.set_paused(paused);
        for file in shared.files.on_device(inode.device) {
            file.refresh();
        }
        Ok(Reply::Done)
    }

    /// Counts the traffic through a window of `pasid` as this client's.
    fn account(&self, shared: &Shared, pasid: Pasid, handle: Handle, inode: Inode) {
        if let Some(meter) = shared.files.device.meter(pasid, handle) {
            self.tenant.ledger.lock().open(handle.window, self.pasid, inode, meter);
        }
    }

    fn require_operator(&self, action: &str) -> Result<(), Refusal> {
        let refusal =
            || Refusal::new(Errno::PERM, format!("only root may {action}; run this with sudo"));
        matches!(self.viewer(), Viewer::Operator).then_some(()).ok_or_else(refusal)
    }

    fn viewer(&self) -> Viewer {
        Viewer::new(&self.tenant.profile.members, self.credentials.uid)
    }
}

/// Waits for the commands that are using the window.
fn close_window(shared: &Shared, tenant: &Tenant, window: WindowId) {
    shared.files.device.close(window);
    tenant.ledger.lock().close(window);
}

/// The descriptor that came with a request.
fn first(fds: &[OwnedFd]) -> Result<BorrowedFd<'_>, Refusal> {
    fds.first().map(AsFd::as_fd).ok_or_else(|| {
        Refusal::new(Errno::MFILE, "no descriptor arrived; the daemon may have run out of them")
    })
}

fn no_such_window() -> Refusal {
    Refusal::new(Errno::BADF, "this client has no such window")
}
