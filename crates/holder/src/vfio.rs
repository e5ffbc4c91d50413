//! A PCI function through VFIO: its first BAR, one interrupt, and the memory that it may use.

#![allow(unsafe_code, reason = "maps memory for DMA")]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::memory::{HUGE_PAGE, SharedMemory, Span, dma_barrier};
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::Function;

/// VFIO's indexes of regions.
const BAR0: u32 = 0;
const CONFIG: u32 = 7;
/// VFIO's indexes of interrupts.
const INTX: u32 = 0;
const MSI: u32 = 1;
const MSIX: u32 = 2;
/// The PCI command register, and its bits for memory space and bus mastering.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 2;
const BUS_MASTER: u16 = 4;
/// Mass storage, non-volatile memory, NVM Express.
const NVME_CLASS: &str = "0x010802";
/// Above the ranges that IOMMUs reserve, and within the 39 bits that the smallest have.
const IOVAS: std::ops::Range<u64> = 1 << 32..1 << 39;

pub(super) struct VfioFunction {
    /// The first page of BAR0. It is unmapped before the device is closed.
    registers: Span,
    device: VfioDevice,
    container: Arc<VfioContainer>,
    interrupt: EventFd,
    /// The index of the interrupt that signals it, while one does.
    irq: Option<u32>,
    /// Whether VFIO has masked INTx, as it does each time that it signals.
    is_masked: bool,
    /// Each mapping's length and memory, by IOVA.
    mapped: BTreeMap<u64, (usize, Span)>,
}

impl VfioFunction {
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
        let registers = map_bar(&device, rustix::param::page_size())?;
        let mapped = BTreeMap::new();
        let this =
            Self { registers, device, container, interrupt, irq: None, is_masked: false, mapped };
        this.set_command(MEMORY_SPACE);
        Ok(this)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        descriptor(&self.device)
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

    pub fn clear_interrupt(&mut self) {
        // It fails only when there was none.
        let _ = self.interrupt.read();
        self.is_masked = self.irq == Some(INTX);
    }

    /// Allows the next interrupt. INTx stays asserted until the completion queue's doorbell is written,
    /// so call this after that.
    pub fn unmask_interrupt(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_masked) {
            self.device.unmask_irq(INTX).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn unmap(&mut self, iova: u64) -> io::Result<()> {
        let (len, _) = self.mapped.get(&iova).ok_or(io::ErrorKind::NotFound)?;
        self.container.vfio_dma_unmap(iova, *len).map_err(io::Error::other)?;
        self.mapped.remove(&iova);
        Ok(())
    }
}

impl Function for VfioFunction {
    fn ids(&self) -> (u16, u16) {
        let mut ids = [0; 4];
        self.device.region_read(CONFIG, &mut ids, 0);
        (u16::from_le_bytes([ids[0], ids[1]]), u16::from_le_bytes([ids[2], ids[3]]))
    }

    fn read(&self, register: u64) -> u32 {
        let value = self.registers.load(register as usize, Relaxed);
        dma_barrier();
        value
    }

    fn write(&self, register: u64, value: u32) {
        dma_barrier();
        self.registers.store(register as usize, value, Relaxed);
    }

    fn map_bar(&self, len: usize) -> io::Result<Span> {
        map_bar(&self.device, len)
    }

    fn bar_offset(&self) -> u64 {
        self.device.get_region_offset(BAR0)
    }

    fn map(&mut self, memory: Span) -> io::Result<u64> {
        let len = memory.view().len().next_multiple_of(rustix::param::page_size());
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
        // SAFETY: a span's pages are all its mapping's, every access to them expects other writers, and
        // `mapped` keeps them. No other mapping has these IOVAs.
        unsafe { self.container.vfio_dma_map(iova, len, memory.view().as_ptr()) }
            .map_err(io::Error::other)?;
        self.mapped.insert(iova, (len, memory));
        Ok(iova)
    }

    fn enable(&mut self) -> io::Result<()> {
        self.set_command(MEMORY_SPACE | BUS_MASTER);
        // The drive may lack a kind, or the platform may refuse it.
        let works = |irq: &u32| self.device.enable_irq(*irq, vec![&self.interrupt]).is_ok();
        self.irq = [MSIX, MSI, INTX].into_iter().find(works);
        self.irq.map(drop).ok_or_else(|| {
            io::Error::other("VFIO can give the drive no MSI-X, MSI or INTx interrupt; see `dmesg`")
        })
    }

    fn reset(&mut self) {
        if let Some(irq) = self.irq.take() {
            let _ = self.device.disable_irq(irq);
        }
        self.is_masked = false;
        self.set_command(MEMORY_SPACE);
        self.device.reset();
    }
}

fn descriptor(device: &VfioDevice) -> BorrowedFd<'_> {
    // SAFETY: the device keeps its descriptor open.
    unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }
}

fn map_bar(device: &VfioDevice, len: usize) -> io::Result<Span> {
    Ok(SharedMemory::map(descriptor(device), device.get_region_offset(BAR0), len)?.into())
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
