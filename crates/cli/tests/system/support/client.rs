//! A process that opens files and applies operations to them on request.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use serde::{Deserialize, Serialize};

use super::operation::{Handle, outcome};
use super::{Channel, Child, Flags, Op, Outcome, Reply, Who, eventually, roles};

roles![serve];

/// What a client opens its files with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Api {
    Byway,
    /// Plain system calls: an outsider, or the reference.
    Std,
    /// Byway with default options, where other tests prefer the direct route.
    BywayByDefault,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Open(PathBuf, Flags),
    Apply(Op),
    Flood { len: u64, marker: u8 },
    InviteDirect,
    Close,
}

/// The writes of one [`Client::flood`].
const FLOOD_DEPTH: usize = 256;

/// The test's side of a client. Its open files sit in numbered slots.
pub struct Client(Child);

impl Client {
    pub fn spawn(api: Api, who: Who, socket: &Path) -> Result<Self> {
        let prefers = Path::new(if api == Api::BywayByDefault { "0" } else { "1" });
        let variables = [("BYWAY_SOCKET", socket), ("BYWAY_PREFER_DIRECT", prefers)];
        let mut child = Child::spawn_with(serve, who, &variables)?;
        child.send(&api)?;
        child.recv::<()>()?;
        Ok(Self(child))
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Kills the process, and returns once it could be reaped.
    pub fn kill(&mut self) -> Result<()> {
        self.0.signal(Signal::KILL)?;
        let pid = Pid::from_raw(self.pid() as i32).context("a process id")?;
        Ok(waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).map(drop)?)
    }

    /// Closes what `slot` holds, then opens `path` into it.
    pub fn try_open(&mut self, slot: usize, path: &Path, flags: Flags) -> Result<Outcome> {
        self.0.send(&(slot, Request::Open(path.into(), flags)))?;
        self.outcome()
    }

    pub fn open(&mut self, slot: usize, path: &Path, flags: Flags) -> Result<()> {
        let outcome = self.try_open(slot, path, flags)?;
        outcome.map(drop).map_err(|code| failure(&path, code))
    }

    /// Opens `path` and waits for the direct route.
    pub fn open_direct(&mut self, slot: usize, path: &Path, flags: Flags) -> Result<()> {
        self.open(slot, path, flags)?;
        self.await_direct(slot)
    }

    pub fn await_direct(&mut self, slot: usize) -> Result<()> {
        eventually("a client's file is direct", || {
            Ok(self.apply(slot, Op::IsDirect)? == Reply::Number(1))
        })
    }

    pub fn close(&mut self, slot: usize) -> Result<()> {
        self.0.send(&(slot, Request::Close))?;
        self.outcome().map(drop)
    }

    /// Starts an operation, whose result [`outcome`](Self::outcome) collects.
    pub fn start(&mut self, slot: usize, op: Op) -> Result<()> {
        self.0.send(&(slot, Request::Apply(op)))
    }

    /// Waits for the last flood. Then queues writes of `marker` to the first `len` bytes, block by
    /// block and round again, and leaves them in flight.
    pub fn flood(&mut self, slot: usize, len: u64, marker: u8) -> Result<()> {
        self.0.send(&(slot, Request::Flood { len, marker }))?;
        self.outcome()?.map(drop).map_err(|code| failure(&"a flood", code))
    }

    /// Uses a file in the way that asks for the direct route, without changing or syncing it.
    pub fn invite_direct(&mut self, slot: usize) -> Result<()> {
        self.0.send(&(slot, Request::InviteDirect))?;
        self.outcome().map(drop)
    }

    pub fn outcome(&mut self) -> Result<Outcome> {
        self.0.recv()
    }

    pub fn try_apply(&mut self, slot: usize, op: Op) -> Result<Outcome> {
        self.start(slot, op)?;
        self.outcome()
    }

    /// Applies an operation that must succeed.
    pub fn apply(&mut self, slot: usize, op: Op) -> Result<Reply> {
        let outcome = self.try_apply(slot, op.clone())?;
        outcome.map_err(|code| failure(&op, code))
    }

    pub fn read_all(&mut self, slot: usize) -> Result<Vec<u8>> {
        match self.apply(slot, Op::ReadAll)? {
            Reply::Data(data) => Ok(data),
            other => bail!("a read answered {other:?}"),
        }
    }
}

fn failure(what: &impl std::fmt::Debug, code: i32) -> anyhow::Error {
    anyhow!("{what:?}: {}", io::Error::from_raw_os_error(code))
}

fn flood(queue: &mut byway::Queue, file: &byway::File, len: u64, marker: u8) -> io::Result<Reply> {
    while let Some(completion) = queue.wait() {
        completion.result?;
    }
    for (slot, offset) in (0..FLOOD_DEPTH).zip((0..len).step_by(4096).cycle()) {
        queue.buffer_mut(slot).fill(marker);
        queue.write(slot, file, offset, 4096)?;
    }
    queue.submit();
    Ok(Reply::Done)
}

fn serve(parent: &mut Channel) -> Result<()> {
    let runtime = match parent.recv()? {
        Api::Byway | Api::BywayByDefault => Some(byway::Runtime::new()?),
        Api::Std => None,
    };
    parent.send(&())?;
    let mut slots: HashMap<usize, Handle> = HashMap::new();
    let mut queue = None;
    while let Ok((slot, request)) = parent.recv() {
        let result = match request {
            Request::Open(path, flags) => {
                slots.remove(&slot);
                Handle::open(runtime.as_ref(), &path, flags).map(|handle| {
                    slots.insert(slot, handle);
                    Reply::Done
                })
            }
            Request::Apply(op) => match slots.get_mut(&slot) {
                Some(handle) => handle.apply(&op),
                None => Err(io::Error::from_raw_os_error(libc::EBADF)),
            },
            Request::Flood { len, marker } => {
                let (Some(runtime), Some(Handle::Byway(file))) = (&runtime, slots.get(&slot))
                else {
                    bail!("a flood needs a file of Byway's");
                };
                let queue = match &mut queue {
                    Some(queue) => queue,
                    none => none.insert(runtime.queue(FLOOD_DEPTH, 4096)?),
                };
                flood(queue, file, len, marker)
            }
            Request::InviteDirect => {
                if let (Some(runtime), Some(Handle::Byway(file))) = (&runtime, slots.get(&slot)) {
                    runtime.queue(1, 1)?.read(0, file, 0, 1)?;
                }
                Ok(Reply::Done)
            }
            Request::Close => {
                slots.remove(&slot);
                Ok(Reply::Done)
            }
        };
        parent.send(&outcome(result))?;
    }
    Ok(())
}
