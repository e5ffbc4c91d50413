//! The virtual block address spaces: which file each client's windows show, with which rights.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::epoch::{self, Guard, Seen, Slot};
use crate::{Access, DeviceId, Fault, Mapping, Pasid};

/// A window's number is a slot in its low 20 bits and that slot's generation in the next 9.
const SLOT_BITS: u32 = 20;
const NUMBER_BITS: u32 = 29;
const PAGE: usize = 1024;
/// Closed slots wait behind this many others, so that a stale number stays invalid for long.
const QUARANTINE: usize = 256;

/// One open of one file by one client.
#[derive(Debug)]
pub struct Window<F> {
    number: u32,
    pasid: Pasid,
    access: Access,
    /// The file's translation.
    pub mapping: Arc<Mapping>,
    /// What the device keeps with the open.
    pub file: F,
}

type Page<F> = Box<[Slot<Window<F>>; PAGE]>;

/// Every client's windows. Numbers are unique across clients, so one client's VBA means nothing
/// in another's address space.
#[derive(Debug)]
pub struct Iommu<F> {
    pages: Box<[OnceLock<Page<F>>]>,
    numbers: Mutex<Numbers>,
}

#[derive(Debug, Default)]
struct Numbers {
    last_slot: u32,
    closed: VecDeque<u32>,
}

impl Numbers {
    fn take(&mut self) -> Option<u32> {
        if self.closed.len() <= QUARANTINE && self.last_slot + 1 < 1 << SLOT_BITS {
            self.last_slot += 1;
            return Some(self.last_slot);
        }
        self.closed.pop_front().map(|number| (number + (1 << SLOT_BITS)) % (1 << NUMBER_BITS))
    }
}

impl<F> Default for Iommu<F> {
    fn default() -> Self {
        Self {
            pages: (0..(1 << SLOT_BITS) / PAGE).map(|_| OnceLock::new()).collect(),
            numbers: Mutex::default(),
        }
    }
}

impl<F> Iommu<F> {
    /// Opens a window and returns its number, which is never zero; `None` if a million are open.
    pub fn open(
        &self,
        pasid: Pasid,
        access: Access,
        mapping: Arc<Mapping>,
        file: F,
    ) -> Option<u32> {
        let number = self.numbers.lock().take()?;
        let (page, slot) = position(number);
        let page =
            self.pages[page].get_or_init(|| Box::new(std::array::from_fn(|_| Slot::default())));
        page[slot].replace(Some(Arc::new(Window { number, pasid, access, mapping, file })));
        Some(number)
    }

    /// Closes a window that [`open`](Self::open) returned, once no command is using it.
    pub fn close(&self, number: u32) {
        if let Some(window) = self.slot(number).and_then(|slot| slot.replace(None)) {
            epoch::wait_for_pins(&window);
            self.numbers.lock().closed.push_back(number);
        }
    }

    /// Finds a window of `pasid`, and checks that `device` may use it for `access`.
    #[inline]
    pub fn window<'g>(
        &'g self,
        guard: &'g Guard<'_>,
        pasid: Pasid,
        number: u32,
        device: DeviceId,
        access: Access,
    ) -> Result<Seen<'g, Window<F>>, Fault> {
        let window = self.slot(number).and_then(|slot| slot.load(guard)).ok_or(Fault::Unmapped)?;
        if window.number != number || window.pasid != pasid {
            Err(Fault::Unmapped)
        } else if !window.access.allows(access) {
            Err(Fault::Denied)
        } else if window.mapping.device() != device {
            Err(Fault::WrongDevice)
        } else {
            Ok(window)
        }
    }

    #[inline]
    fn slot(&self, number: u32) -> Option<&Slot<Window<F>>> {
        let (page, slot) = position(number);
        Some(&self.pages[page].get()?[slot])
    }
}

#[inline]
fn position(number: u32) -> (usize, usize) {
    let slot = number as usize % (1 << SLOT_BITS);
    (slot / PAGE, slot % PAGE)
}
