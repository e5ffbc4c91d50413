//! A controller that is up takes any messages, descriptors and admin commands, and then lets go of
//! all that its client gave it.
#![no_main]

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use byway_client::host::{Driver};
use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::Command;
use byway_nvme::vfio_user::{self as wire, Header};
use byway_nvme_emu::{Budgets, Controller, Device, Namespaces};
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use rustix::event::{EventfdFlags, eventfd};

/// Where the fuzzer's memory is mapped, low enough for it to find.
const IOVA: u64 = 0x1000;
const MEMORY: usize = 64 << 10;

#[derive(Arbitrary, Debug)]
enum Action {
    Message { command: u8, payload: Vec<u8>, memfds: bool, fds: u8 },
    Admin([u8; 64]),
}

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::start(Vec::new(), NonZeroUsize::MIN, None).unwrap());

fn act(socket: UnixStream, actions: &[Action], tail: &[u8]) {
    let mut driver = Driver::new(socket).unwrap();
    let (_, memfd) = SharedMemory::create("fuzz", MEMORY).unwrap();
    let event = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let map = wire::DmaMap { argsz: 32, flags: 3, offset: 0, iova: IOVA, size: MEMORY as u64 };
    driver.link.call(wire::DMA_MAP, zerocopy::IntoBytes::as_bytes(&map), &[memfd.as_fd()]).unwrap();
    // An admin command that never completes keeps its entry, and the ring is small.
    for action in actions.iter().take(12) {
        match action {
            Action::Message { command, payload, memfds, fds } => {
                let fd = if *memfds { memfd.as_fd() } else { event.as_fd() };
                let fds = vec![fd; usize::from(fds % 4)];
                let _ = driver.link.call((command % 16).into(), payload, &fds);
            }
            Action::Admin(bytes) => {
                let command: Command = zerocopy::transmute!(*bytes);
                let _ = driver.admin(&command);
            }
        }
    }
    let mut socket = driver.link.socket();
    let _ = socket.write_all(&tail[..tail.len().min(64 * size_of::<Header>())]);
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let _ = std::io::copy(&mut socket, &mut std::io::sink());
}

libfuzzer_sys::fuzz_target!(|input: (Vec<Action>, &[u8])| {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let budgets = Budgets::new(4, 1 << 20);
    let client = DEVICE.new_client(DEVICE.new_pasid(), Namespaces::Files, budgets).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| act(ours, &input.0, input.1));
        let _ = Controller::new(&DEVICE, Arc::clone(&client)).unwrap().serve(&theirs);
        drop(theirs);
    });
    assert_eq!((client.queues(), client.dma_bytes()), (0, 0));
});
