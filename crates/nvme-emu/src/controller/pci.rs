//! The PCI configuration space (NVMe section 2).

use rustix::io::Errno;

use super::{Geometry, msix};

pub const CONFIG_BYTES: usize = 4096;
/// Byway has no PCI vendor id of its own. These are the ids of QEMU's generic NVMe controller,
/// which drivers know.
pub const VENDOR: u16 = 0x1b36;
const DEVICE: u16 = 0x0010;

/// Where each capability starts.
const POWER: usize = 0x40;
const MSIX: usize = 0x50;
const EXPRESS: usize = 0x60;
/// The byte whose top bit asks for a function level reset.
const RESET: usize = EXPRESS + 9;

/// The registers, and the bits of them that a driver may change.
#[derive(Debug)]
pub struct ConfigSpace {
    bytes: Vec<u8>,
    writable: Vec<u8>,
}

impl ConfigSpace {
    pub fn new(geometry: Geometry) -> Self {
        let mut space = Self { bytes: vec![0; CONFIG_BYTES], writable: vec![0; CONFIG_BYTES] };
        let ids = u32::from(DEVICE) << 16 | u32::from(VENDOR);
        space.define(0x00, ids, 0);
        // Status: a list of capabilities. Command: memory space, bus mastering, interrupt disable.
        space.define(0x04, 0x0010_0000, 0x0406);
        // Class: mass storage, non-volatile memory, NVM Express.
        space.define(0x08, 0x0108_0200, 0);
        // BAR0 has 64 bits, and the MSI-X BAR 32.
        space.define(0x10, 0x4, !(geometry.bar_bytes() - 1) as u32);
        space.define(0x14, 0, u32::MAX);
        space.define(0x10 + 4 * msix::BAR as usize, 0, !(msix::BAR_BYTES - 1) as u32);
        space.define(0x2c, ids, 0);
        space.define(0x34, POWER as u32, 0);
        space.define(0x3c, 0, 0xff);

        let header = |id: u32, next: usize, own: u32| own << 16 | (next as u32) << 8 | id;
        // Version 3. Leaving D3 resets nothing.
        space.define(POWER, header(0x01, MSIX, 3), 0);
        space.define(POWER + 4, 1 << 3, 3);
        // Enable and Function Mask may change. Then come the table's place and the pending bits'.
        space.define(MSIX, header(0x11, EXPRESS, geometry.vectors() - 1), 0xc000_0000);
        space.define(MSIX + 4, msix::BAR, 0);
        space.define(MSIX + 8, msix::PENDING_BITS as u32 | msix::BAR, 0);
        // Version 2, an endpoint, with function level reset and role-based error reporting.
        space.define(EXPRESS, header(0x10, 0, 2), 0);
        space.define(EXPRESS + 4, 1 << 28 | 1 << 15, 0);
        space.define(EXPRESS + 8, 0x2810, 0x78ff);
        // One lane at 2.5 GT/s, as capability and as status.
        space.define(EXPRESS + 12, 0x11, 0);
        space.define(EXPRESS + 16, 0x11 << 16, 0);
        space
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..offset + 4].copy_from_slice(&writable.to_le_bytes());
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<&[u8], Errno> {
        self.bytes.get(offset as usize..).and_then(|rest| rest.get(..len)).ok_or(Errno::INVAL)
    }

    /// The bytes from offset zero that hold all that a driver may change.
    pub fn save(&self) -> Vec<u8> {
        self.bytes[..self.writable.iter().rposition(|bits| *bits != 0).map_or(0, |last| last + 1)]
            .to_vec()
    }

    /// Returns whether the write asks for a function level reset.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<bool, Errno> {
        self.read(offset, data.len())?;
        let mut reset = false;
        for (at, byte) in (offset as usize..).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == RESET && byte & 0x80 != 0;
        }
        Ok(reset)
    }
}
