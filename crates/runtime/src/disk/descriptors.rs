//! The DMA memory and the interrupts that a host has given its controller.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use byway_nvme::vfio_user::{self as wire, DmaMap, DmaUnmap, IntoBytes, Message, SetIrqs};

#[derive(Default)]
pub(super) struct Descriptors {
    /// By IOVA.
    regions: BTreeMap<u64, (DmaMap, Rc<OwnedFd>)>,
    /// By device, inode and open flags. A guest's IOMMU maps thousands of regions of one file.
    files: HashMap<(u64, u64, u32), Rc<OwnedFd>>,
    vectors: BTreeMap<u32, OwnedFd>,
}

impl Descriptors {
    /// Takes note of a message that the controller has carried out.
    pub fn record(&mut self, mut message: Message) -> io::Result<()> {
        let mut fds = std::mem::take(&mut message.fds).into_iter();
        match message.header.command {
            wire::DMA_MAP => {
                let (map, Some(fd)) = (message.parse::<DmaMap>()?.0, fds.next()) else {
                    return Ok(());
                };
                let (status, flags) = (rustix::fs::fstat(&fd)?, rustix::fs::fcntl_getfl(&fd)?);
                let file = self.files.entry((status.st_dev, status.st_ino, flags.bits()));
                self.regions.insert(map.iova, (map, Rc::clone(file.or_insert_with(|| fd.into()))));
            }
            wire::DMA_UNMAP => {
                if let Some(iovas) = message.parse::<DmaUnmap>()?.0.iovas() {
                    self.regions.extract_if(iovas, |_, _| true).for_each(drop);
                }
                self.files.retain(|_, file| Rc::strong_count(file) > 1);
            }
            wire::DEVICE_SET_IRQS => match message.parse::<SetIrqs>()?.0 {
                set if set.index != wire::IRQ_MSIX => {}
                set if set.clears_all() => self.vectors.clear(),
                set => {
                    for vector in set.start..set.start + set.count {
                        self.vectors.remove(&vector);
                        self.vectors.extend(fds.next().map(|fd| (vector, fd)));
                    }
                }
            },
            _ => {}
        }
        Ok(())
    }

    /// The command, payload and descriptor of each message that gives them to a new controller.
    pub fn messages(&self) -> impl Iterator<Item = (u16, Vec<u8>, BorrowedFd<'_>)> {
        let regions = self.regions.values();
        let regions = regions.map(|(map, fd)| (wire::DMA_MAP, map.as_bytes().to_vec(), fd.as_fd()));
        regions.chain(self.vectors.iter().map(|(&start, fd)| {
            let (argsz, index) = (size_of::<SetIrqs>() as u32, wire::IRQ_MSIX);
            let flags = wire::IRQ_DATA_EVENTFD | wire::IRQ_ACTION_TRIGGER;
            let set = SetIrqs { argsz, flags, index, start, count: 1 };
            (wire::DEVICE_SET_IRQS, set.as_bytes().to_vec(), fd.as_fd())
        }))
    }
}
