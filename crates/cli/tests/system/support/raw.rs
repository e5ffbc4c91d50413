//! A client that speaks the protocols itself, without the library's checks.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use byway_client::host::{Driver, IoQueue, iova};
use byway_nvme::control::{self, Reply, Request};
use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::Span;
use byway_nvme::spec::{Command, Status};
use byway_nvme::vendor::Handle;
use rustix::event::{EventfdFlags, eventfd};

use super::{eventually, patience};

/// The bytes that a command may move.
const BUFFER: usize = 8192;

/// A connection to the shim.
pub struct Control(UnixStream);

impl Control {
    pub fn connect(socket: &Path) -> Result<Self> {
        let control = Self(UnixStream::connect(socket)?);
        control.0.set_read_timeout(Some(patience(Duration::from_secs(20))))?;
        match control.ask(&Request::Hello(control::VERSION), &[])?.0 {
            Reply::Welcome { .. } => Ok(control),
            other => bail!("{other:?}"),
        }
    }

    pub fn ask(&self, request: &Request, fds: &[BorrowedFd]) -> Result<(Reply, Vec<OwnedFd>)> {
        control::send(&self.0, request, fds)?;
        Ok(control::receive(&self.0, usize::MAX)?)
    }

    /// Offers a descriptor as proof of access.
    pub fn open(&self, proof: impl AsFd) -> Result<Handle> {
        match self.ask(&Request::Open, &[proof.as_fd()])?.0 {
            Reply::Opened(handle, _) => Ok(handle),
            other => bail!("{other:?}"),
        }
    }
}

/// A connection, its controller and one queue.
pub struct RawClient {
    pub control: Control,
    _driver: Driver,
    kick: OwnedFd,
    queue: IoQueue,
    buffer: Span,
}

impl RawClient {
    pub fn connect(socket: &Path) -> Result<Self> {
        let control = Control::connect(socket)?;
        let fds = control.ask(&Request::Controller, &[])?.1;
        let [link, kick] = <[OwnedFd; 2]>::try_from(fds).ok().context("no controller")?;
        let mut driver = Driver::new(link.into())?;
        let layout = QueueLayout::new(4);
        let rings = driver.link.allocate(layout.bytes())?;
        let interrupt = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let queue = driver.create_queue(layout, &rings, interrupt.as_fd())?;
        let buffer = driver.link.allocate(BUFFER + 8)?;
        Ok(Self { control, _driver: driver, kick, queue, buffer })
    }

    /// Hands a file over to the daemon.
    pub fn attach(&self, file: File) -> Result<Handle> {
        let handle = self.control.open(file)?;
        self.control.ask(&Request::Attach { window: handle.window, needs_lease: false }, &[])?;
        Ok(handle)
    }

    /// Runs a command on a buffer full of `filler`, and returns what the buffer then holds.
    pub fn run(&mut self, command: Command, filler: u8) -> Result<(Status, Vec<u8>)> {
        let mut data = vec![filler; BUFFER];
        self.buffer.view().copy_from(&data);
        let start = iova(&self.buffer);
        let command =
            Command { mptr: start + BUFFER as u64, dptr: [start, start + 4096], ..command };
        let rings = &mut self.queue.rings;
        rings.push(&command);
        rings.ring();
        if self.queue.flags.device_needs_kick() {
            rustix::io::write(&self.kick, &1_u64.to_ne_bytes())?;
        }
        eventually("the command completes", || Ok(rings.is_ready()))?;
        self.buffer.view().copy_to(&mut data);
        Ok((rings.pop().expect("ready").status(), data))
    }
}
