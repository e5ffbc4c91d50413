//! Any I/O command, with any PRP list, completes once and reaches only what its client may.
#![no_main]

use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock, Mutex};

use byway_fmap::{Extent, Extents};
use byway_iommu_model::{Access, DeviceId, Mapping, Pasid, Table};
use byway_media::Medium;
use byway_nvme::layout::QueueLayout;
use byway_client::host::{Driver, IoQueue};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::Command;
use byway_nvme::vfio_user as wire;
use byway_nvme_emu::{Budgets, Client, Controller, Device, FileOp, KernelFile, Namespaces, Served};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use zerocopy::IntoBytes;

const BLOCK: usize = 4096;
/// The medium holds the client's writable file, its read-only one and a stranger's, each in two
/// blocks that lie between the others'.
const BLOCKS: usize = 6;
const READ_ONLY: u8 = 0x33;
const SECRET: u8 = 0xee;
/// Mapped at IOVA 0, so that small numbers are good addresses.
const MEMORY: usize = 8 * BLOCK;

/// A file system that holds the device to the access that the window was opened with.
#[derive(Debug)]
struct Kernel(Access);

impl KernelFile for Kernel {
    fn execute(&self, op: FileOp<'_>) -> Result<Served, Errno> {
        let is_harmless = matches!(op, FileOp::Read { .. } | FileOp::Sync { .. } | FileOp::Stamp { .. });
        assert!(self.0 != Access::NONE && (is_harmless || self.0.allows(Access::WRITE)), "{op:?}");
        Ok(Served::Done(0))
    }
}

struct Bench {
    medium: SharedMemory,
    memory: Span,
    queue: IoQueue,
    client: Arc<Client>,
    _driver: Driver,
}

fn open(device: &Device, pasid: Pasid, access: Access, allowed: Access, first_block: u64) {
    let block = BLOCK as u64;
    let extent = |offset, at| Extent { offset: offset * block, len: block, address: at * block, shared: false };
    let extents = Extents::default().replace(0..u64::MAX, &[extent(0, first_block), extent(2, first_block + 3)]);
    let mapping = Arc::new(Mapping::new(DeviceId(1)));
    mapping.publish(Table { extents, size: 3 * block - 100, withheld: (0..0).into(), writable: true });
    device.open(pasid, access, mapping, Arc::default(), Box::new(Kernel(allowed))).unwrap();
}

static BENCH: LazyLock<Mutex<Bench>> = LazyLock::new(|| {
    let (medium, image) = SharedMemory::create("medium", BLOCKS * BLOCK).unwrap();
    let blocks = [0, READ_ONLY, SECRET, 0, READ_ONLY, SECRET].map(|byte| [byte; BLOCK]);
    medium.view().copy_from(blocks.as_flattened());
    let media = vec![Medium::memory(image, 0, BLOCKS * BLOCK).unwrap()];
    let device: &Device = Box::leak(Box::new(Device::start(media, NonZeroUsize::MIN, None).unwrap()));
    let (pasid, all) = (device.new_pasid(), Access::READ.with(Access::WRITE, true));
    open(device, pasid, all, all, 0);
    open(device, pasid, Access::READ, Access::READ, 1);
    open(device, device.new_pasid(), all, Access::NONE, 2);

    let client = device.new_client(pasid, Namespaces::Files, Budgets::new(4, 1 << 20)).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut controller = Controller::new(device, Arc::clone(&client)).unwrap();
    std::thread::spawn(move || controller.serve(&theirs));
    let (mut driver, layout) = (Driver::new(ours).unwrap(), QueueLayout::new(2));
    let rings = driver.link.allocate(layout.bytes()).unwrap();
    let interrupt = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let queue = driver.create_queue(layout, &rings, interrupt.as_fd()).unwrap();
    let (memory, memfd) = SharedMemory::create("buffers", MEMORY).unwrap();
    let map = wire::DmaMap { argsz: 32, flags: 3, offset: 0, iova: 0, size: MEMORY as u64 };
    driver.link.call(wire::DMA_MAP, map.as_bytes(), &[memfd.as_fd()]).unwrap();
    Mutex::new(Bench { medium, memory: memory.into(), queue, client, _driver: driver })
});

libfuzzer_sys::fuzz_target!(|input: ([u8; 64], &[u8])| {
    let bench = &mut *BENCH.lock().unwrap();
    let command: Command = zerocopy::transmute!(input.0);
    // The rest of the input is PRP lists, placed so that they may cross a page. It never holds the
    // secret's byte, so finding that byte means a leak.
    let lists: Vec<u8> = input.1.iter().take(BLOCK).map(|byte| byte & !2).collect();
    bench.memory.view().zero();
    bench.memory.view().slice(BLOCK - 32, lists.len()).copy_from(&lists);

    let IoQueue { rings, flags, .. } = &mut bench.queue;
    rings.push(&command);
    rings.ring();
    if flags.device_needs_kick() {
        rustix::io::write(bench.client.kick(), &1_u64.to_ne_bytes()).unwrap();
    }
    while !rings.is_ready() {
        std::thread::yield_now();
    }
    assert_eq!(rings.pop().unwrap().cid, command.cid);

    assert!(!bench.memory.view().read::<[u8; MEMORY]>(0).contains(&SECRET), "{command:?}");
    for (block, byte) in [(1, READ_ONLY), (2, SECRET), (4, READ_ONLY), (5, SECRET)] {
        assert!(bench.medium.view().read::<[u8; BLOCK]>(block * BLOCK) == [byte; BLOCK], "{command:?}");
    }
});
