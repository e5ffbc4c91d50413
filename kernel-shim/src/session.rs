//! One client's connection: its requests, its windows and its controller.

mod disk;
mod recall;
pub mod routing;
mod running;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use byway_iommu_model::{Access, Pasid};
use byway_nvme::control::{self, Reply, Request, Route, Step};
use byway_nvme::descriptor::reopen;
use byway_nvme::disk::Source;
use byway_nvme::vendor::{Handle, WindowId};
use byway_nvme_emu::{Claim, Client, Namespaces, OpCounts};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use self::running::Running;
use crate::credentials::Credentials;
use crate::daemon::Shared;
use crate::error::Refusal;
use crate::file::{ClientFile, Inode, OwnedFile};
use crate::status::Viewer;
use crate::tenant::Tenant;
use crate::{admit, holders, status};

/// A reply, and the descriptors that go with it.
type Answer = Result<(Reply, Vec<OwnedFd>), Refusal>;

#[derive(Debug)]
struct Open {
    file: Arc<OwnedFile>,
    writer: bool,
    flags: OFlags,
    needs_lease: Arc<AtomicBool>,
    _claim: Claim,
}

/// A connected client.
#[derive(Debug)]
pub struct Session {
    pub pasid: Pasid,
    pub credentials: Arc<Credentials>,
    pub socket: UnixStream,
    pub tenant: Arc<Tenant>,
    client: OnceLock<Arc<Client>>,
    controller: Mutex<Option<Running>>,
    disk: Mutex<disk::Hosts>,
    routing: routing::Roles,
    recalls: Mutex<Option<UnixStream>>,
    opens: Mutex<HashMap<WindowId, Open>>,
}

impl Session {
    pub fn new(
        pasid: Pasid,
        socket: UnixStream,
        credentials: Credentials,
        tenant: Arc<Tenant>,
    ) -> Self {
        let (client, controller, disk, opens) = Default::default();
        Self {
            pasid,
            credentials: Arc::new(credentials),
            socket,
            tenant,
            client,
            controller,
            disk,
            routing: routing::Roles::default(),
            recalls: Mutex::default(),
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

    /// Answers requests until the client leaves, dies, or sends something that is not one.
    pub fn serve(&self, shared: &Arc<Shared>) -> io::Result<()> {
        // A forked child keeps the socket open after its parent's death.
        let process = Pid::from_raw(self.credentials.pid)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let mut greeted = false;
        loop {
            if let Some(process) = &process {
                let mut fds =
                    [PollFd::new(process, PollFlags::IN), PollFd::new(&self.socket, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                if !fds[0].revents().is_empty() {
                    return Ok(());
                }
            }
            // Closed only after the reply: closing a file on FUSE waits for its server.
            let (request, fds) = control::receive(&self.socket, control::MAX_REQUEST)?;
            greeted |= matches!(request, Request::Hello(control::VERSION));
            let answer = if greeted {
                self.answer(shared, request, &fds)
            } else {
                let message = format!(
                    "the daemon speaks protocol version {}; use the same release of Byway",
                    control::VERSION
                );
                Err(Refusal::new(Errno::PROTO, message))
            };
            let (reply, fds) = answer.unwrap_or_else(|refusal| (refusal.into(), Vec::new()));
            control::send(&self.socket, &reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        }
    }

    /// Waits for the client's commands in flight, and frees all that it held. Only then may its
    /// socket close: the client takes that to mean that none of its writes can still land.
    pub fn end(&self, shared: &Shared) {
        let _attachment = self.routing.leave(shared);
        self.detach_disk(shared, |_| true);
        drop(self.controller.lock().take());
        let opens = std::mem::take(&mut *self.opens.lock());
        opens.into_iter().for_each(|(window, open)| self.close(shared, window, &open));
        self.tenant.ledger.lock().forget(self.pasid);
    }

    fn answer(&self, shared: &Arc<Shared>, request: Request, fds: &[OwnedFd]) -> Answer {
        let reply = match request {
            Request::Hello(_) => {
                let devices = shared.dirs.iter().map(|dir| dir.volume.device).collect();
                let losses = shared.files.losses.as_fd().try_clone_to_owned()?;
                return Ok((Reply::Welcome { devices }, vec![losses]));
            }
            Request::Controller => {
                return Ok((Reply::Done, self.start_controller(shared)?));
            }
            Request::Routing(request) => {
                let budgets = &self.tenant.controllers;
                return Ok((
                    Reply::Done,
                    self.routing.answer(shared, self.pasid, budgets, request, fds)?,
                ));
            }
            Request::Open => self.open(shared, fds)?,
            Request::Attach { window, needs_lease } => {
                self.opens
                    .lock()
                    .get(&window)
                    .ok_or_else(no_such_window)?
                    .needs_lease
                    .store(needs_lease, Relaxed);
                Reply::Route(self.file(window)?.0.refresh())
            }
            Request::Subscribe => return Ok((Reply::Done, vec![self.subscribe()?])),
            Request::Recall(window) => {
                recall::broadcast(shared, self.file(window)?.0.inode);
                Reply::Done
            }
            Request::Route(window) => {
                let (file, _) = self.file(window)?;
                let mut route = file.refresh();
                holders::name([(file.inode, &mut route)].into_iter());
                Reply::Route(route)
            }
            Request::Reopen(window) => {
                let (file, flags) = self.file(window)?;
                // Our own descriptor would lead the client onto our mount, and past its own mount's flags.
                let theirs = fds.first().ok_or(Errno::BADF)?.as_fd();
                if admit::identify(theirs, "")?.1 != file.inode {
                    return Err(Refusal::new(Errno::BADF, "the descriptor is of another file"));
                }
                return Ok((Reply::Done, vec![reopen(theirs, flags)?]));
            }
            Request::Close(window) => {
                let open = self.opens.lock().remove(&window).ok_or_else(no_such_window)?;
                self.detach_disk(shared, |source| source == Source::File(window));
                self.close(shared, window, &open);
                Reply::Done
            }
            Request::Disk { source, shape } => {
                self.attach_disk(shared, source, shape, fds).map(|()| Reply::Done)?
            }
            Request::IsShared { has_window } => {
                let inode = admit::identify(fds.first().ok_or(Errno::BADF)?.as_fd(), "")?.1;
                let file = shared.files.get(inode);
                Reply::Shared(file.is_some_and(|file| !has_window || file.is_shared()))
            }
            Request::Status => Reply::Status(status::report(shared, &self.viewer())),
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
        let client = shared.files.device.new_client(
            self.pasid,
            Namespaces::Files,
            self.tenant.controllers.clone(),
        )?;
        let ((ours, theirs), kick) = (UnixStream::pair()?, client.kick().try_clone_to_owned()?);
        self.client
            .set(Arc::clone(&client))
            .map_err(|_| Refusal::new(Errno::EXIST, "a connection has one controller"))?;
        *self.controller.lock() = Some(Running::start(shared, client, ours)?);
        Ok(vec![theirs.into(), kick])
    }

    fn open(&self, shared: &Shared, fds: &[OwnedFd]) -> Result<Reply, Refusal> {
        let missing = || {
            Refusal::new(Errno::MFILE, "no descriptor arrived; the daemon may have run out of them")
        };
        let admission = match admit::admit(&shared.dirs, fds.first().ok_or_else(missing)?.as_fd())?
        {
            Ok(admission) => admission,
            Err(reason) => return Ok(Reply::Route(Route::Kernel(reason))),
        };
        let claim =
            self.tenant.files.claim(1).ok_or_else(|| {
                Refusal::over_limit(self.tenant.config.limits.files, "open files")
            })?;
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
        self.opens.lock().insert(
            handle.window,
            Open { file, writer, flags: admission.flags, needs_lease, _claim: claim },
        );
        Ok(Reply::Opened(handle, lost_writes))
    }

    fn pause(&self, shared: &Shared, dir: &OsStr, paused: bool) -> Result<Reply, Refusal> {
        if !matches!(self.viewer(), Viewer::Operator) {
            return Err(Refusal::new(
                Errno::PERM,
                "only root may pause or resume a volume; run this with sudo",
            ));
        }
        let (_, inode) = admit::identify(rustix::fs::CWD, dir)?;
        let served = shared.dirs.iter().find(|served| served.volume.device == inode.device);
        let served = served.ok_or_else(|| {
            Refusal::new(
                Errno::NOENT,
                format!("{dir:?} is on no served volume; `byway status` lists them"),
            )
        })?;
        served.volume.set_paused(paused);
        for file in shared.files.all().iter().filter(|file| file.inode.device == inode.device) {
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

    fn withdraw(&self, shared: &Shared, window: WindowId) {
        shared.files.device.close(window);
        self.tenant.ledger.lock().close(window);
    }

    fn viewer(&self) -> Viewer {
        Viewer::new(&self.tenant.config.members, self.credentials.uid)
    }

    fn close(&self, shared: &Shared, window: WindowId, open: &Open) {
        self.withdraw(shared, window);
        open.file.leave(open.writer);
    }
}

fn no_such_window() -> Refusal {
    Refusal::new(Errno::BADF, "this client has no such window")
}
