//! A process that opens one file and locks it on request, through Byway or by system calls.

use std::fs::{self, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use byway::LockKind;
use byway_os::lock::{Lock, LockOp, Target};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::{Deserialize, Serialize};

use crate::support::*;

roles![serve];

/// What a query found, or an error number.
pub type Answer = Result<Option<Lock>, i32>;

#[derive(Serialize, Deserialize)]
enum Request {
    Open(Flags),
    Close,
    Lock(LockOp, bool),
    Apply(Op),
    /// The child carries on, and the parent exits.
    Fork,
}

pub struct Actor {
    child: Child,
    pid: Pid,
}

impl Actor {
    pub fn spawn(api: Api, rig: &Rig, path: &Path) -> Result<Self> {
        let mut child = Child::spawn(serve, Who::Same, rig.daemon.socket())?;
        child.send(&(api, path))?;
        let pid = Pid::from_raw(child.recv()?).context("a process id")?;
        Ok(Self { child, pid })
    }

    /// One that has the file open for reading and writing.
    pub fn with_file(api: Api, rig: &Rig, path: &Path) -> Result<Self> {
        let mut actor = Self::spawn(api, rig, path)?;
        actor.open(Flags::BOTH).map(|()| actor)
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    pub fn open(&mut self, flags: Flags) -> Result<()> {
        self.child.send(&Request::Open(flags))?;
        self.child.recv()
    }

    pub fn close(&mut self) -> Result<()> {
        self.child.send(&Request::Close)?;
        self.child.recv()
    }

    pub fn try_lock(&mut self, op: &LockOp) -> Result<Answer> {
        self.child.send(&Request::Lock(op.clone(), false))?;
        self.answer()
    }

    /// Starts to wait for a lock; see [`answer`](Self::answer).
    pub fn start_lock(&mut self, op: &LockOp) -> Result<()> {
        self.child.send(&Request::Lock(op.clone(), true))
    }

    pub fn has_answer(&self) -> Result<bool> {
        self.child.is_ready()
    }

    pub fn answer(&mut self) -> Result<Answer> {
        self.child.recv()
    }

    pub fn apply(&mut self, op: Op) -> Result<Outcome> {
        self.child.send(&Request::Apply(op))?;
        self.child.recv()
    }

    pub fn is_direct(&mut self) -> Result<bool> {
        Ok(self.apply(Op::IsDirect)? == Ok(Reply::Number(1)))
    }

    pub fn fork(&mut self) -> Result<()> {
        self.child.send(&Request::Fork)?;
        let child = Pid::from_raw(self.child.recv()?).context("a process id")?;
        self.await_exit()?;
        self.pid = child;
        Ok(())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid, signal)?)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.await_exit()
    }

    /// A forked child is this process's too, as the first of its PID namespace.
    fn await_exit(&self) -> Result<()> {
        Ok(waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
            .map(drop)?)
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

pub fn in_kernel(file: &fs::File, op: &LockOp, wait: bool) -> Answer {
    op.apply(file.as_fd(), wait).map_err(|errno| errno.raw_os_error())
}

fn through_byway(file: &byway::File, op: LockOp, wait: bool) -> io::Result<Option<Lock>> {
    let tried = |result: Result<(), TryLockError>| match result {
        Err(TryLockError::WouldBlock) => Err(io::Error::from_raw_os_error(libc::EAGAIN)),
        result => Ok(result?),
    };
    let done = match op {
        LockOp::Lock(Lock { target: Target::File, kind }) => match (kind, wait) {
            (LockKind::Shared, true) => file.lock_shared(),
            (LockKind::Shared, false) => tried(file.try_lock_shared()),
            (LockKind::Exclusive, true) => file.lock(),
            (LockKind::Exclusive, false) => tried(file.try_lock()),
        },
        LockOp::Lock(Lock { target: Target::Bytes(range), kind }) => match wait {
            true => file.lock_range(range, kind),
            false => tried(file.try_lock_range(range, kind)),
        },
        LockOp::Unlock(Target::File) => file.unlock(),
        LockOp::Unlock(Target::Bytes(range)) => file.unlock_range(range),
        LockOp::Query(Lock { target: Target::File, .. }) => unreachable!("flock has no query"),
        LockOp::Query(Lock { target: Target::Bytes(range), kind }) => {
            let found = file.conflicting_lock(range, kind)?;
            return Ok(found.map(|it| Lock { target: Target::Bytes(it.range), kind: it.kind }));
        }
    };
    done.map(|()| None)
}

fn serve(parent: &mut Channel) -> Result<()> {
    let (api, path): (Api, PathBuf) = parent.recv()?;
    let runtime = (api != Api::Std).then(byway::Runtime::new).transpose()?;
    parent.send(&(std::process::id() as i32))?;
    serve_requests(parent, runtime.as_ref(), &path, &mut None)
}

fn serve_requests(
    parent: &mut Channel,
    runtime: Option<&byway::Runtime>,
    path: &Path,
    handle: &mut Option<Handle>,
) -> Result<()> {
    while let Ok(request) = parent.recv() {
        match (request, &mut *handle) {
            (Request::Open(flags), None) => {
                *handle = Some(Handle::open(runtime, path, flags)?);
                parent.send(&())?;
            }
            (Request::Close, _) => {
                *handle = None;
                parent.send(&())?;
            }
            (Request::Lock(op, wait), Some(Handle::Std(file))) => {
                parent.send(&in_kernel(file, &op, wait))?;
            }
            (Request::Lock(op, wait), Some(Handle::Byway(file))) => {
                let answer = through_byway(file, op, wait);
                parent.send(&answer.map_err(|error| error.raw_os_error().unwrap_or(0)))?;
            }
            (Request::Apply(op), Some(file)) => parent.send(&outcome(file.apply(&op)))?,
            (Request::Fork, _) => {
                sys::fork(|| {
                    parent.send(&(std::process::id() as i32))?;
                    serve_requests(parent, runtime, path, handle)
                })?;
                break;
            }
            _ => bail!("the request does not suit the file's state"),
        }
    }
    Ok(())
}
