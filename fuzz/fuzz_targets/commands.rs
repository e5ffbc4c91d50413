//! Any I/O command, with any PRP list, completes once and reaches only what its client may.
//! That holds for chains, whatever their function asks for, and for the hosts of disks.
#![no_main]

use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock, Mutex};

use byway_bpf_chains::Image;
use byway_client::host::{Driver, IoQueue};
use byway_fmap::{Extent, Extents};
use byway_iommu_model::{Access, DeviceId, Mapping, Pasid, Table};
use byway_media::Medium;
use byway_nvme::chain;
use byway_nvme::disk::Shape;
use byway_nvme::layout::QueueLayout;
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::Command;
use byway_nvme::vendor::Handle;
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
        let is_harmless =
            matches!(op, FileOp::Read { .. } | FileOp::Sync { .. } | FileOp::Stamp { .. });
        assert!(self.0 != Access::NONE && (is_harmless || self.0.allows(Access::WRITE)), "{op:?}");
        Ok(Served::Done(0))
    }
}

struct Bench {
    medium: SharedMemory,
    memory: Span,
    /// The writable file, the read-only one and the stranger's.
    handles: [Handle; 3],
    /// A client with files, and the host of a disk on each of its files.
    hosts: [Host; 3],
}

struct Host {
    queue: IoQueue,
    client: Arc<Client>,
    driver: Driver,
}

impl Host {
    fn new(device: &'static Device, pasid: Pasid, namespaces: Namespaces, memfd: &OwnedFd) -> Self {
        let client = device.new_client(pasid, namespaces, Budgets::new(4, 1 << 20)).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut controller = Controller::new(device, Arc::clone(&client)).unwrap();
        std::thread::spawn(move || controller.serve(&theirs));
        let (mut driver, layout) = (Driver::new(ours).unwrap(), QueueLayout::new(2));
        let rings = driver.link.allocate(layout.bytes()).unwrap();
        let interrupt = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let queue = driver.create_queue(layout, &rings, interrupt.as_fd()).unwrap();
        let map = wire::DmaMap { argsz: 32, flags: 3, offset: 0, iova: 0, size: MEMORY as u64 };
        driver.link.call(wire::DMA_MAP, map.as_bytes(), &[memfd.as_fd()]).unwrap();
        Self { queue, client, driver }
    }
}

/// A function that asks for whatever its input says, and is done by its third hop.
fn obedient_function() -> Vec<u8> {
    // Offsets in `struct byway_chain`.
    const DONE: u64 = 16;
    const SCRATCH: u64 = 384;
    let requests = [20..28, 32..60, 128..192].into_iter().flat_map(|bytes| bytes.step_by(4));
    // Each moves a dword between r2 and the context.
    let (load, store) = (|offset: u64| 0x1261 | offset << 16, |offset: u64| 0x2163 | offset << 16);
    let copies =
        requests.zip((SCRATCH..).step_by(4)).flat_map(|(to, from)| [load(from), store(to)]);
    let (halve, clear_r0, exit) = (0x1_0000_0277, 0xb7, 0x95);
    let code = copies.chain([load(0), halve, store(DONE), clear_r0, exit]).collect();
    Image { code, sections: Vec::new() }.encode()
}

fn open(
    device: &Device,
    pasid: Pasid,
    access: Access,
    allowed: Access,
    first_block: u64,
) -> Handle {
    let block = BLOCK as u64;
    let extent = |offset, at| Extent {
        offset: offset * block,
        len: block,
        address: at * block,
        shared: false,
    };
    let extents = Extents::default()
        .replace(0..u64::MAX, &[extent(0, first_block), extent(2, first_block + 3)]);
    let mapping = Arc::new(Mapping::new(DeviceId(1)));
    mapping.publish(Table {
        extents,
        size: 3 * block - 100,
        withheld: (0..0).into(),
        writable: true,
    });
    device.open(pasid, access, mapping, Arc::default(), Box::new(Kernel(allowed))).unwrap()
}

static BENCH: LazyLock<Mutex<Bench>> = LazyLock::new(|| {
    let (medium, image) = SharedMemory::create("medium", BLOCKS * BLOCK).unwrap();
    let blocks = [0, READ_ONLY, SECRET, 0, READ_ONLY, SECRET].map(|byte| [byte; BLOCK]);
    medium.view().copy_from(blocks.as_flattened());
    let media = vec![Medium::memory(image, 0, BLOCKS * BLOCK).unwrap()];
    let device: &Device =
        Box::leak(Box::new(Device::start(media, NonZeroUsize::MIN, None).unwrap()));
    let (pasid, all) = (device.new_pasid(), Access::READ.with(Access::WRITE, true));
    let handles = [
        open(device, pasid, all, all, 0),
        open(device, pasid, Access::READ, Access::READ, 1),
        open(device, device.new_pasid(), all, Access::NONE, 2),
    ];

    let (memory, memfd) = SharedMemory::create("buffers", MEMORY).unwrap();
    let disk = |access, first_block| {
        let pasid = device.new_pasid();
        let handle = open(device, pasid, access, access, first_block);
        let shape = Shape::new(3 * BLOCK as u64);
        Host::new(device, pasid, Namespaces::Disk { handle, shape }, &memfd)
    };
    let files = Host::new(device, pasid, Namespaces::Files, &memfd);
    let mut hosts = [files, disk(all, 0), disk(Access::READ, 1)];
    let image = obedient_function();
    memory.view().slice(0, image.len()).copy_from(&image);
    let load = Command { cdw10: image.len() as u32, ..Command::new(chain::LOAD, 0) };
    hosts[0].driver.admin(&load).unwrap();
    Mutex::new(Bench { medium, memory: memory.into(), handles, hosts })
});

libfuzzer_sys::fuzz_target!(|input: (u8, [u8; 64], &[u8])| {
    let bench = &mut *BENCH.lock().unwrap();
    // The input never holds the secret's byte, so finding that byte means a leak.
    let without_secret = |byte: u8| if byte == SECRET { 0 } else { byte };
    let mut command: Command = zerocopy::transmute!(input.1.map(without_secret));
    let (host, file) = (usize::from(input.0 % 3), usize::from(input.0 / 3 % 4));
    if let (0, Some(handle)) = (host, bench.handles.get(file)) {
        (command.nsid, command.cdw2) = (handle.nsid, handle.window.0);
        if command.opcode < 0x80 {
            command = command.with_start(command.start() ^ handle.window.vba(0));
        }
    }
    // The rest is a chain's input, ranges to discard, or PRP lists, which may cross a page.
    let data: Vec<u8> = input.2.iter().take(BLOCK / 2).copied().map(without_secret).collect();
    bench.memory.view().zero();
    for offset in [0, BLOCK - 32] {
        bench.memory.view().slice(offset, data.len()).copy_from(&data);
    }

    let Host { queue: IoQueue { rings, flags, .. }, client, .. } = &mut bench.hosts[host];
    rings.push(&command);
    rings.ring();
    if flags.device_needs_kick() {
        rustix::io::write(client.kick(), &1_u64.to_ne_bytes()).unwrap();
    }
    while !rings.is_ready() {
        std::thread::yield_now();
    }
    assert_eq!(rings.pop().unwrap().cid, command.cid);

    assert!(!bench.memory.view().read::<[u8; MEMORY]>(0).contains(&SECRET), "{command:?}");
    for (block, byte) in [(1, READ_ONLY), (2, SECRET), (4, READ_ONLY), (5, SECRET)] {
        assert!(
            bench.medium.view().read::<[u8; BLOCK]>(block * BLOCK) == [byte; BLOCK],
            "{command:?}"
        );
    }
});
