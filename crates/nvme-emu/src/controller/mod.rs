//! One client's controller: a vfio-user server, on that client's own thread.

mod admin;
mod doorbells;
mod events;
mod features;
mod functions;
mod identify;
mod logs;
mod messages;
mod msix;
mod pci;
mod queues;
mod registers;
mod resume;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{DOORBELLS, Stride};
use byway_nvme::spec::PAGE;
use byway_nvme::vfio_user::{self as wire, Header, Message};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{Immutable, IntoBytes};

use self::admin::AdminQueue;
use self::doorbells::Shadow;
use self::features::Features;
use self::pci::ConfigSpace;
use self::queues::Queues;
use self::registers::Registers;
use self::resume::Kept;
use crate::client::{Client, Namespaces};
use crate::device::Device;

/// The bounds of the time between looks at a mapped admin doorbell.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long an event that a poller has noted may wait for a host that rings by message.
const EVENT_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The shape of a controller's BAR0.
#[derive(Clone, Copy, Debug)]
struct Geometry {
    stride: Stride,
    /// The number of I/O queue pairs.
    queues: u16,
}

impl Geometry {
    fn of(namespaces: &Namespaces) -> Self {
        match namespaces {
            Namespaces::Files => Self { stride: Stride::CACHE_LINE, queues: 2015 },
            // Shadow doorbells have one page, and SPDK maps no more than that of the real ones.
            Namespaces::Disk { .. } => Self { stride: Stride::PACKED, queues: 127 },
        }
    }

    fn doorbell_bytes(self) -> usize {
        self.stride.sq_tail(self.queues + 1).next_multiple_of(PAGE)
    }

    /// The specification reserves 16 KiB at least.
    fn bar_bytes(self) -> u64 {
        (DOORBELLS + self.doorbell_bytes() as u64).next_power_of_two().max(16 << 10)
    }

    fn vectors(self) -> u32 {
        u32::from(self.queues) + 1
    }
}

/// An Identify structure or a log page, as it is filled in.
struct Page(Vec<u8>);

impl Page {
    fn new(len: usize) -> Self {
        Self(vec![0; len])
    }

    fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, offset: usize, value: &T) {
        self.0[offset..offset + size_of_val(value)].copy_from_slice(value.as_bytes());
    }

    /// ASCII fields are padded with spaces.
    fn text(&mut self, offset: usize, len: usize, text: &str) {
        self.put(offset, format!("{text:len$.len$}").as_bytes());
    }
}

/// An NVMe controller. Dropping it waits for its commands in flight, and unmaps its memory.
#[derive(Debug)]
pub struct Controller<'d> {
    device: &'d Device,
    client: Arc<Client>,
    geometry: Geometry,
    config: ConfigSpace,
    msix: msix::Table,
    registers: Registers,
    features: Features,
    /// BAR0 as a file, of which the client maps the doorbells.
    bar: OwnedFd,
    doorbells: Span,
    /// Whether the client may not map the doorbells, and so rings by message.
    trapped: bool,
    shadow: Option<Shadow>,
    admin: Option<AdminQueue>,
    queues: Queues,
    started: Instant,
    /// Where its state is saved, if it is to outlast the daemon.
    kept: Option<Kept>,
    /// Whether it must end without another answer, which the next daemon's controller will give.
    is_cut_off: bool,
}

impl<'d> Controller<'d> {
    /// A disabled controller for `client`.
    pub fn new(device: &'d Device, client: Arc<Client>) -> io::Result<Self> {
        let geometry = Geometry::of(&client.namespaces);
        let (memory, bar) = SharedMemory::create("byway-bar0", geometry.bar_bytes() as usize)?;
        Ok(Self {
            device,
            client,
            geometry,
            config: ConfigSpace::new(geometry),
            msix: msix::Table::default(),
            registers: Registers::default(),
            features: Features::default(),
            bar,
            doorbells: Span::from(memory).slice(DOORBELLS as usize, geometry.doorbell_bytes()),
            trapped: false,
            shadow: None,
            admin: None,
            queues: Queues::default(),
            started: Instant::now(),
            kept: None,
            is_cut_off: false,
        })
    }

    /// Serves a vfio-user connection until it closes. A message that cannot be carried out gets an
    /// error in reply; only one that cannot be framed ends the connection.
    pub fn serve(&mut self, socket: &UnixStream) -> io::Result<()> {
        loop {
            self.wait_for_message(socket)?;
            if self.is_cut_off {
                return Ok(());
            }
            let mut message = match Message::receive(socket) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                message => message?,
            };
            let result = self.handle(&mut message);
            // Byway's own driver rings the admin doorbell, and then sends any message.
            self.run_admin();
            if self.is_cut_off {
                return Ok(());
            } else if messages::changes_state(&message) {
                self.save(self.admin.as_ref());
            }
            if message.header.flags & wire::FLAG_NO_REPLY != 0 {
                continue;
            }
            let header = Header { flags: wire::FLAG_REPLY, errno: 0, ..message.header };
            match result {
                Ok((payload, with_bar)) => wire::send(
                    socket,
                    header,
                    &payload,
                    with_bar.then(|| self.bar.as_fd()).as_slice(),
                ),
                Err(errno) => wire::send(socket, Message::refusal(header, errno).header, &[], &[]),
            }?;
        }
    }

    /// Meanwhile runs a disk's admin queue, on a timer that backs off.
    fn wait_for_message(&mut self, socket: &UnixStream) -> io::Result<()> {
        let mut last_work = Instant::now();
        while self.admin.is_some() && self.client.namespaces.shape().is_some() && !self.is_cut_off {
            let timeout = match self.trapped {
                true => EVENT_POLL_INTERVAL,
                false => (last_work.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL),
            };
            let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
            let mut fds = [PollFd::new(socket, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))? > 0 {
                break;
            } else if self.run_admin() {
                last_work = Instant::now();
            }
        }
        Ok(())
    }
}

impl Drop for Controller<'_> {
    fn drop(&mut self) {
        self.reset();
        self.client.dma.unmap(0..u64::MAX);
        self.client.vectors.write().clear();
    }
}
