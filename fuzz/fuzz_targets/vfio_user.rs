//! A controller that is up takes any messages, descriptors and admin commands, and then lets go of
//! all that its client gave it. So does a disk's, when it resumes from state that has been damaged.
#![no_main]

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use byway_client::host::Connection;
use byway_nvme::chain;
use byway_nvme::disk::{BAR_BYTES, RESUME, STATE_BYTES, Shape};
use byway_nvme::memory::SharedMemory;
use byway_nvme::registers;
use byway_nvme::spec::{Command, PAGE, admin};
use byway_nvme::vendor::{Handle, WindowId};
use byway_nvme::vfio_user::{self as wire, Header, IntoBytes};
use byway_nvme_emu::{Budgets, Controller, Device, Namespaces};
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use rustix::event::{EventfdFlags, eventfd};

/// Mapped at IOVA 0, so that small numbers are good addresses. The admin queues are its last pages.
const MEMORY: usize = 128 << 10;
const ADMIN_SQ: usize = MEMORY - 2 * PAGE;
const ADMIN_ENTRIES: u32 = 64;
/// Those that the controller knows, but for making queues.
const ADMIN_OPCODES: [u8; 12] = [
    admin::DELETE_SQ,
    admin::GET_LOG_PAGE,
    admin::DELETE_CQ,
    admin::IDENTIFY,
    admin::ABORT,
    admin::SET_FEATURES,
    admin::GET_FEATURES,
    admin::ASYNC_EVENT,
    admin::KEEP_ALIVE,
    admin::DOORBELL_BUFFER,
    chain::LOAD,
    chain::UNLOAD,
];
/// In each run.
const MAX_ACTIONS: usize = 16;
const MAX_RUNS: usize = 3;
/// Where a controller's saved state has its header, its two copies and its journals.
const STATE_PARTS: [usize; 4] = [0, PAGE, PAGE + (128 << 10), PAGE + (256 << 10)];

#[derive(Arbitrary, Debug)]
enum Action {
    Message {
        command: u8,
        payload: Vec<u8>,
        memfds: bool,
        fds: u8,
    },
    Admin([u8; 64]),
    /// One of [`ADMIN_OPCODES`] with a good buffer: its namespace, and its dwords 10 and 11.
    KnownAdmin(u8, u8, [u8; 4], u16),
    /// A queue pair that the controller should accept, in pages of its own.
    CreateQueue(u8),
    Register(u16, u32),
    Store(u16, Vec<u8>),
}

/// One controller's life.
#[derive(Arbitrary, Debug)]
struct Run {
    /// Changes to the state that the last one left: a part, an offset in it, and a byte.
    damage: Vec<(u8, u16, u8)>,
    actions: Vec<Action>,
}

/// What outlasts a controller.
struct Host {
    memory: (SharedMemory, OwnedFd),
    /// A disk's BAR0 and state.
    kept: Option<[(SharedMemory, OwnedFd); 2]>,
    admin_tail: Option<u32>,
}

static DEVICE: LazyLock<Device> =
    LazyLock::new(|| Device::start(Vec::new(), NonZeroUsize::MIN, None).unwrap());

impl Host {
    fn connect(&mut self, socket: UnixStream, event: &OwnedFd) -> Connection {
        let mut link = Connection::new(socket).unwrap();
        let map = wire::DmaMap { argsz: 32, flags: 3, offset: 0, iova: 0, size: MEMORY as u64 };
        link.call(wire::DMA_MAP, map.as_bytes(), &[self.memory.1.as_fd()]).unwrap();
        if let Some([(_, bar), (_, state)]) = &self.kept {
            let _ = link.call(RESUME, &[], &[bar.as_fd(), state.as_fd(), event.as_fd()]);
        }
        if self.admin_tail.is_none() {
            let enable = registers::CC_ENTRY_SIZES | registers::CC_ENABLE;
            link.write_register(registers::AQA, ((ADMIN_ENTRIES - 1) * 0x1_0001).as_bytes())
                .unwrap();
            link.write_register(registers::ASQ, (ADMIN_SQ as u64).as_bytes()).unwrap();
            link.write_register(registers::ACQ, ((ADMIN_SQ + PAGE) as u64).as_bytes()).unwrap();
            link.write_register(registers::CC, enable.as_bytes()).unwrap();
            self.admin_tail = Some(0);
        }
        link
    }

    fn admin(&mut self, link: &mut Connection, command: &[u8]) {
        let tail = self.admin_tail.as_mut().unwrap();
        self.memory.0.view().slice(ADMIN_SQ + *tail as usize * 64, 64).copy_from(command);
        *tail = (*tail + 1) % ADMIN_ENTRIES;
        let _ = link.write_register(registers::DOORBELLS, tail.as_bytes());
    }

    fn act(&mut self, socket: UnixStream, actions: &[Action], tail: &[u8]) {
        let event = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let mut link = self.connect(socket, &event);
        for action in actions.iter().take(MAX_ACTIONS) {
            match action {
                Action::Message { command, payload, memfds, fds } => {
                    let fd = if *memfds { self.memory.1.as_fd() } else { event.as_fd() };
                    let command = if *command == u8::MAX { RESUME } else { (command % 16).into() };
                    let _ = link.call(command, payload, &vec![fd; usize::from(fds % 4)]);
                }
                Action::Admin(command) => self.admin(&mut link, command),
                &Action::KnownAdmin(index, nsid, cdw10, cdw11) => {
                    let opcode = ADMIN_OPCODES[usize::from(index) % ADMIN_OPCODES.len()];
                    // Selectors and lengths are small.
                    let (cdw10, cdw11) = (u32::from_le_bytes(cdw10) & 0x01ff_071f, cdw11.into());
                    let command =
                        Command { cdw10, cdw11, ..Command::new(opcode, (nsid % 2).into()) };
                    self.admin(&mut link, command.as_bytes());
                }
                Action::CreateQueue(id) => {
                    let id = u16::from(id % 4);
                    let sq = u64::from(id) * 2 * PAGE as u64;
                    let cq = Command::create_cq(id + 1, 4, sq + PAGE as u64, Some(id));
                    self.admin(&mut link, cq.as_bytes());
                    self.admin(&mut link, Command::create_sq(id + 1, 4, sq, id + 1).as_bytes());
                }
                Action::Register(offset, value) => {
                    let _ = link.write_register((offset & 0x1ffc).into(), value.as_bytes());
                }
                Action::Store(offset, bytes) => {
                    self.memory.0.view().slice((*offset).into(), bytes.len()).copy_from(bytes);
                }
            }
        }
        let mut socket = link.socket();
        let _ = socket.write_all(&tail[..tail.len().min(64 * size_of::<Header>())]);
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        let _ = std::io::copy(&mut socket, &mut std::io::sink());
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Run, Vec<Run>, &[u8])| {
    let (is_disk, first, later, tail) = input;
    let create = |len| SharedMemory::create("fuzz", len).unwrap();
    let kept = is_disk.then(|| [BAR_BYTES, STATE_BYTES].map(create));
    let mut host = Host { memory: create(MEMORY), kept, admin_tail: None };
    // No file is behind the disk, so its I/O commands fail once they are decoded.
    let disk = Namespaces::Disk {
        handle: Handle { nsid: 1, window: WindowId(1) },
        shape: Shape::new(1 << 20),
    };
    let (namespaces, runs) = if is_disk { (disk, MAX_RUNS) } else { (Namespaces::Files, 1) };
    for run in [&first].into_iter().chain(&later).take(runs) {
        if let (Some([_, (state, _)]), Some(_)) = (&host.kept, host.admin_tail) {
            for (part, offset, byte) in &run.damage {
                let offset = STATE_PARTS[usize::from(part % 4)] + usize::from(offset % 8192);
                state.view().slice(offset, 1).copy_from(&[*byte]);
            }
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let client =
            DEVICE.new_client(DEVICE.new_pasid(), namespaces, Budgets::new(4, 1 << 20)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| host.act(ours, &run.actions, tail));
            let _ = Controller::new(&DEVICE, Arc::clone(&client)).unwrap().serve(&theirs);
            drop(theirs);
        });
        assert_eq!((client.queues(), client.dma_bytes()), (0, 0));
    }
});
