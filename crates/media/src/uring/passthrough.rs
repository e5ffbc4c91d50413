//! NVMe passthrough: commands that skip the kernel's block layer, but not its driver.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use byway_nvme::memory::View;
use byway_nvme::spec::{Command, PAGE, nvm};
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::fs::{Dev, major, minor};
use zerocopy::IntoBytes;

/// `NVME_URING_CMD_IO`.
const URING_CMD_IO: u32 = 0xc048_4e80;

/// A ring with the large entries that NVMe commands need.
pub type PassthroughRing = IoUring<squeue::Entry128, cqueue::Entry32>;

/// The namespace under a block device, as the kernel's generic NVMe device offers it.
#[derive(Debug)]
pub struct Namespace {
    device: File,
    id: u32,
    /// Where the block device, which may be a partition, starts.
    start: u64,
    sector_shift: u32,
    pub(crate) max_transfer_bytes: usize,
    /// Whether the driver has queues without interrupts (`nvme.poll_queues`).
    pub(crate) polled: bool,
}

impl Namespace {
    /// Opens the namespace of a block device on a local NVMe drive whose sectors carry no metadata.
    pub fn find(block_device: Dev) -> Option<Self> {
        let text = |path: &Path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
        let mut disk = fs::canonicalize(format!("/sys/dev/block/{}", number(block_device))).ok()?;
        let mut start = 0;
        if disk.join("partition").exists() {
            start = text(&disk.join("start"))?.parse::<u64>().ok()? * 512;
            disk.pop();
        }
        let value = |name| text(&disk.join(name))?.parse::<usize>().ok();
        if text(&disk.join("device/transport"))? != "pcie" || value("metadata_bytes")? != 0 {
            return None;
        }
        let name = disk.file_name()?.to_str()?.replacen("nvme", "ng", 1);
        let device = File::options().read(true).write(true).open(format!("/dev/{name}")).ok()?;
        // In a container the name may belong to another drive.
        if text(&disk.with_file_name(name).join("dev"))? != number(device.metadata().ok()?.rdev()) {
            return None;
        }
        // The kernel splits no passthrough command, and each 4 KiB may take a segment.
        let pages = value("queue/max_segments")?.checked_sub(1)?;
        let pages = pages.min(value("queue/max_hw_sectors_kb")? * 1024 / PAGE);
        let sector = value("queue/logical_block_size")?;
        (pages > 0 && sector <= PAGE).then_some(Self {
            device,
            id: value("nsid")? as u32,
            start,
            sector_shift: sector.trailing_zeros(),
            max_transfer_bytes: pages * PAGE,
            polled: value("queue/io_poll")? == 1,
        })
    }
}

fn number(device: Dev) -> String {
    format!("{}:{}", major(device), minor(device))
}

/// A poller's ring for one namespace.
pub struct PassthroughQueue {
    pub namespace: Arc<Namespace>,
    pub ring: Arc<PassthroughRing>,
}

impl PassthroughQueue {
    pub fn new(namespace: &Arc<Namespace>) -> io::Result<Self> {
        let mut builder = PassthroughRing::builder();
        builder.setup_coop_taskrun().setup_taskrun_flag().setup_submit_all().setup_cqsize(4096);
        if namespace.polled {
            builder.setup_iopoll();
        }
        Ok(Self { namespace: Arc::clone(namespace), ring: Arc::new(builder.build(256)?) })
    }

    /// Queues a read or write of whole sectors, at most the namespace's `max_transfer_bytes`.
    ///
    /// # Safety
    /// The memory must stay mapped until [`Self::poll`] reports `io`.
    pub unsafe fn push(&mut self, write: bool, offset: u64, memory: View<'_>, io: u32) {
        let Namespace { ref device, id, start, sector_shift, .. } = *self.namespace;
        let (lba, blocks) = ((start + offset) >> sector_shift, memory.len() >> sector_shift);
        let opcode = if write { nvm::WRITE } else { nvm::READ };
        let mut command = Command::blocks(opcode, id, lba, blocks as u32);
        // `struct nvme_uring_cmd` is a command with an address and a length for its PRPs.
        command.dptr = [memory.as_ptr().addr() as u64, (memory.len() as u64) << 32];
        let mut bytes = [0; 80];
        bytes[..size_of::<Command>()].copy_from_slice(command.as_bytes());
        let entry = opcode::UringCmd80::new(Fd(device.as_raw_fd()), URING_CMD_IO).cmd(bytes);
        let entry = entry.build().user_data(io.into());
        // SAFETY: `&mut self` makes this the only use of the queue, `self` keeps the device open, and
        // the caller keeps the memory.
        while unsafe { self.ring.submission_shared().push(&entry) }.is_err() {
            let _ = self.ring.submit();
        }
    }

    /// Submits what is queued, and reports each I/O that has completed and whether it succeeded.
    pub fn poll(&mut self, completed: &mut Vec<(u32, bool)>) {
        // SAFETY: `&mut self` makes this the only use of the queue.
        let queue = unsafe { self.ring.submission_shared() };
        let due = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if due || self.namespace.polled {
            // On a polled ring this also looks at the drive's completion queue, once.
            let _ = self.ring.submit();
        }
        // SAFETY: as above.
        let completions = unsafe { self.ring.completion_shared() };
        completed.extend(completions.map(|each| (each.user_data() as u32, each.result() == 0)));
    }
}
