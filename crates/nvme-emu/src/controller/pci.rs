//! The PCI configuration space (NVMe section 2.1).

use rustix::io::Errno;

pub const CONFIG_BYTES: usize = 256;
/// Byway has no PCI vendor id of its own. These are the ids of QEMU's generic NVMe controller,
/// which drivers know to need no quirks.
pub const VENDOR: u16 = 0x1b36;
const DEVICE: u16 = 0x0010;

/// The registers, and the bits of them that a driver may change.
#[derive(Debug)]
pub struct ConfigSpace {
    bytes: [u8; CONFIG_BYTES],
    writable: [u8; CONFIG_BYTES],
}

impl ConfigSpace {
    /// With a 64-bit BAR0 of `bar_bytes`, a power of two.
    pub fn new(bar_bytes: u64) -> Self {
        let mut space = Self { bytes: [0; CONFIG_BYTES], writable: [0; CONFIG_BYTES] };
        let ids = u32::from(DEVICE) << 16 | u32::from(VENDOR);
        space.define(0x00, ids, 0);
        // Command: memory space, bus mastering and interrupt disable.
        space.define(0x04, 0, 0x0406);
        // Class: mass storage, non-volatile memory, NVM Express.
        space.define(0x08, 0x0108_0200, 0);
        space.define(0x10, 0x4, !(bar_bytes - 1) as u32);
        space.define(0x14, 0, u32::MAX);
        space.define(0x2c, ids, 0);
        space.define(0x3c, 0, 0xff);
        space
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..offset + 4].copy_from_slice(&writable.to_le_bytes());
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<&[u8], Errno> {
        self.bytes.get(offset as usize..).and_then(|rest| rest.get(..len)).ok_or(Errno::INVAL)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Errno> {
        self.read(offset, data.len())?;
        for (at, byte) in (offset as usize..).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
        }
        Ok(())
    }
}
