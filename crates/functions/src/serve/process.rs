//! The function's process. Its standard input is a socket to its supervisor, which sends it a
//! [`Launch`], hears how that went, and closes the socket to stop it.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use byway::Runtime;
use byway::disk::Shape;
use byway_client::Urgency;
use byway_nvme::control::{self, Request};
use byway_nvme::memory::SharedMemory;
use byway_nvme::notify::{Attach, NotifyQueues, Routing, SLOT_BYTES};
use byway_os::socket;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::worker::{Worker, chunk_shift};
use super::{Classifier, confine};
use crate::disk::recipe::{Files, Recipe};
use crate::function::refused;
use crate::{Function, Geometry};

#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub daemon: OsString,
    pub token: u128,
    pub recipe: Recipe,
    pub classifier: Classifier,
    /// What guests have been told of the disk, if this is not its first function.
    pub shape: Option<Shape>,
}

/// The disk's shape if the function has attached, or else why it has not.
pub(super) type Report = Result<Shape, String>;

impl Launch {
    /// Changes whenever the encoding does, since a function may be another build's program.
    const VERSION: u32 = 2;

    /// The function holds the disk's `lender` too, so that nobody claims it until both processes are gone.
    pub fn send(&self, socket: &UnixStream, lender: Option<BorrowedFd<'_>>) -> io::Result<()> {
        // It holds a key, so its buffer must not move as it fills.
        let mut bytes = Zeroizing::new(vec![0; self.classifier.0.len() + (64 << 10)]);
        let body = postcard::to_slice(self, &mut bytes).map_err(io::Error::other)?;
        socket::send(
            socket,
            [Self::VERSION, body.len() as u32].map(u32::to_le_bytes).as_flattened(),
            lender.as_slice(),
        )?;
        socket::send(socket, body, &[])
    }

    fn receive(socket: &UnixStream) -> io::Result<(Self, Vec<OwnedFd>)> {
        let (mut header, mut lender) = ([[0; 4]; 2], Vec::new());
        socket::receive(socket, header.as_flattened_mut(), &mut lender).map_err(|_| {
            refused("this program is a disk's function; `byway disk serve --function` runs it")
        })?;
        let [Self::VERSION, len] = header.map(u32::from_le_bytes) else {
            return Err(refused("the function was built for another release of Byway"));
        };
        let mut body = Zeroizing::new(vec![0; len as usize]);
        socket::receive(socket, &mut body, &mut lender)?;
        Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, lender))
    }
}

/// The whole of a function program's `main`. It opens the disk that its supervisor names, with its
/// snapshots, mirror and encryption, and serves what `wrap` builds on top of that until it is stopped.
///
/// After `wrap` returns, the process is no longer root and can open, connect to or execute nothing.
pub fn run_function(
    wrap: impl FnOnce(Box<dyn Function>) -> io::Result<Box<dyn Function>>,
) -> io::Result<()> {
    confine::hide_memory()?;
    let supervisor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (launch, _lender) = Launch::receive(&supervisor)?;
    let started = start(launch, wrap);
    let report: Report = started.as_ref().map(|started| started.0).map_err(io::Error::to_string);
    control::send(&supervisor, &report, &[])?;
    // The supervisor tells the user.
    let Ok((_, runtime, worker, interrupt)) = started else { return Ok(()) };

    static STOP: AtomicBool = AtomicBool::new(false);
    let watched = runtime.clone();
    std::thread::spawn(move || {
        if let Ok(session) = watched.as_ref().session(Urgency::Optional) {
            session.wait(Some(supervisor.as_fd()), None);
        }
        STOP.store(true, Relaxed);
        _ = rustix::io::write(interrupt, &1u64.to_ne_bytes());
    });
    let mut stack = worker.run(&STOP);
    runtime.as_ref().call(&Request::Routing(Routing::Detach), &[])?;
    stack.close()
}

fn start(
    launch: Launch,
    wrap: impl FnOnce(Box<dyn Function>) -> io::Result<Box<dyn Function>>,
) -> io::Result<(Shape, Runtime, Worker, OwnedFd)> {
    let runtime = Runtime::connect(&launch.daemon)?;
    let mut files = Files::new(&runtime);
    files.is_served = true;
    let mut stack = wrap(launch.recipe.build(&mut files)?)?;
    let Geometry { block, chunk } = stack.geometry();
    // A mirror's regions are far too large for a guest to take as its unit of writing.
    let cluster = chunk.filter(|_| launch.recipe.format.is_qcow2());
    let shape = Shape {
        block_size: block,
        read_only: !launch.recipe.writable,
        boundary: cluster.filter(|cluster| (block.into()..=2 << 20).contains(cluster)).unwrap_or(0)
            as u32,
        max_transfer: SLOT_BYTES as u32,
        deallocates: launch.recipe.writable && stack.can_discard(),
        ..Shape::new(stack.size())
    };
    shape.check().map_err(|why| refused(format!("the disk cannot be served: {why}")))?;
    if launch.shape.is_some_and(|old| old.bytes > shape.bytes || old.block_size != shape.block_size)
    {
        return Err(refused("the disk has shrunk, or changed its block size, while it is served"));
    }
    let files: Vec<_> = files.opened.iter().map(|file| crate::store::window(file)).collect();
    let routable = files.iter().map(Option::is_some).collect();
    let offer = Attach { token: launch.token, chunk_shift: chunk_shift(&*stack), files };

    let mut image = fs::File::from(memfd_create("byway-classifier", MemfdFlags::CLOEXEC)?);
    image.write_all(&launch.classifier.0)?;
    // It opens the cgroup's files, which a confined process cannot.
    let policy = byway_wait::Policy::for_this_process();
    confine::confine()?;
    let fds = runtime.as_ref().call(&Request::Routing(Routing::Attach(offer)), &[image.as_fd()])?.1;
    let [memory, kick, interrupt] = fds.try_into().map_err(|_| rustix::io::Errno::MFILE)?;
    let queues = NotifyQueues::new(SharedMemory::map(memory, 0, NotifyQueues::BYTES)?.into());
    Ok((
        shape,
        runtime,
        Worker::new(stack, queues, kick, interrupt.try_clone()?, routable, policy),
        interrupt,
    ))
}
