//! A PCI function through VFIO: its first BAR, one interrupt, and the memory that it may use.

#![allow(unsafe_code, reason = "maps memory for DMA")]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use byway_nvme::memory::{HUGE_PAGE, SharedMemory, Span};
use libublk::helpers::IoBuf;
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

const BAR0: u32 = 0;
const CONFIG: u32 = 7;
/// The PCI command register, and its bits for memory space and bus mastering.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 2;
const BUS_MASTER: u16 = 4;
/// Mass storage, non-volatile memory, NVM Express.
const NVME_CLASS: &str = "0x010802";
/// Above the ranges that IOMMUs reserve, and within the 39 bits that the smallest have.
const IOVAS: std::ops::Range<u64> = 1 << 32..1 << 39;

pub(super) struct Function {
    device: VfioDevice,
    container: Arc<VfioContainer>,
    interrupt: EventFd,
    /// Each mapping's length and memory, by IOVA.
    mapped: BTreeMap<u64, (usize, Option<Span>)>,
}

impl Function {
    /// Opens the NVMe controller at a full PCI address, if nothing else uses it.
    pub fn open(address: &str) -> io::Result<Self> {
        let path = Path::new("/sys/bus/pci/devices").join(address);
        check_binding(&path, address)?;
        let container = Arc::new(VfioContainer::new(None).map_err(io::Error::other)?);
        let device = VfioDevice::new(&path, container.clone(), false).map_err(|error| {
            io::Error::other(match error {
                VfioError::OpenGroup(error, _) if error.kind() == io::ErrorKind::ResourceBusy => {
                    format!("{address} is in use by another volume, daemon or program")
                }
                VfioError::GroupViable => {
                    format!("bind the other devices in {address}'s IOMMU group to vfio-pci too")
                }
                error => format!("cannot open {address}: {error}"),
            })
        })?;
        let interrupt = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        Ok(Self { device, container, interrupt, mapped: BTreeMap::new() })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the device keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.device.as_raw_fd()) }
    }

    /// Where BAR0 lies in [`Self::fd`].
    pub fn bar_offset(&self) -> u64 {
        self.device.get_region_offset(BAR0)
    }

    pub fn map_bar(&self, len: usize) -> io::Result<Span> {
        Ok(SharedMemory::map(self.fd(), self.bar_offset(), len)?.into())
    }

    /// Allows DMA, and interrupts on vector 0.
    pub fn connect(&self) -> io::Result<()> {
        self.set_command(MEMORY_SPACE | BUS_MASTER);
        self.device.enable_msix(vec![&self.interrupt]).map_err(io::Error::other)
    }

    /// Stops all DMA and resets the function, for a controller that ignores its registers.
    pub fn cut_off(&self) {
        let _ = self.device.disable_msix();
        self.set_command(MEMORY_SPACE);
        self.device.reset();
    }

    fn set_command(&self, bits: u16) {
        let mut command = [0; 2];
        self.device.region_read(CONFIG, &mut command, COMMAND);
        let command = u16::from_le_bytes(command) & !BUS_MASTER | bits;
        self.device.region_write(CONFIG, &command.to_le_bytes(), COMMAND);
    }

    /// Readable from an interrupt until [`Self::clear_interrupt`].
    pub fn interrupt(&self) -> BorrowedFd<'_> {
        // SAFETY: the eventfd keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.interrupt.as_raw_fd()) }
    }

    pub fn clear_interrupt(&self) {
        // It fails only when there was none.
        let _ = self.interrupt.read();
    }

    /// Pins `memory` and returns the IOVA at which the device may use it.
    pub fn map(&mut self, memory: Span) -> io::Result<u64> {
        let (start, len) = (memory.view().as_ptr(), memory.view().len());
        // SAFETY: every access to a span expects other writers, and `mapped` keeps it alive.
        unsafe { self.map_range(start, len, Some(memory)) }
    }

    /// As [`Self::map`], for a ublk buffer.
    ///
    /// # Safety
    /// The buffer must never be freed, nor be used as a Rust slice.
    pub unsafe fn map_buffer(&mut self, buffer: &IoBuf<u8>) -> io::Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.map_range(buffer.as_mut_ptr(), buffer.len(), None) }
    }

    /// # Safety
    /// The range must stay allocated, and bear writes at any moment, while it is mapped.
    unsafe fn map_range(
        &mut self,
        at: *mut u8,
        len: usize,
        owner: Option<Span>,
    ) -> io::Result<u64> {
        let align = if len >= HUGE_PAGE { HUGE_PAGE as u64 } else { 1 };
        let mut iova = IOVAS.start;
        for (&start, &(taken, _)) in &self.mapped {
            if iova + len as u64 <= start {
                break;
            }
            iova = (start + taken as u64).next_multiple_of(align);
        }
        if iova + len as u64 > IOVAS.end {
            return Err(io::Error::other("the drive's DMA address space is full"));
        }
        // SAFETY: the caller's promise, and no other mapping has these addresses.
        unsafe { self.container.vfio_dma_map(iova, len, at) }.map_err(io::Error::other)?;
        self.mapped.insert(iova, (len, owner));
        Ok(iova)
    }

    pub fn unmap(&mut self, iova: u64) -> io::Result<()> {
        let (len, _) = self.mapped.get(&iova).ok_or(io::ErrorKind::NotFound)?;
        self.container.vfio_dma_unmap(iova, *len).map_err(io::Error::other)?;
        self.mapped.remove(&iova);
        Ok(())
    }
}

/// Byway never takes a drive from its driver: that step is the operator's consent.
fn check_binding(path: &Path, address: &str) -> io::Result<()> {
    let driver = path.join("driver").read_link().unwrap_or_default();
    let driver = driver.file_name().unwrap_or("no driver".as_ref());
    Err(io::Error::other(match std::fs::read_to_string(path.join("class")) {
        Err(_) => format!("there is no PCI device {address}; `lspci -D -d ::0108` lists drives"),
        Ok(class) if class.trim() != NVME_CLASS => format!("{address} is not an NVMe controller"),
        Ok(_) if !path.join("iommu_group").exists() => {
            format!("{address} is behind no IOMMU; turn it on in the firmware and the kernel")
        }
        Ok(_) if driver != "vfio-pci" => format!(
            "{address} is bound to {}; if nothing uses it, run `driverctl set-override {address} vfio-pci`",
            driver.display()
        ),
        Ok(_) => return Ok(()),
    }))
}
