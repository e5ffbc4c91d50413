//! The vfio-user protocol, version 0.1: message formats and framing.

#![allow(missing_docs, reason = "fields keep the protocol's names")]

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use byway_os::socket;
pub use zerocopy::IntoBytes;
use zerocopy::{FromBytes, FromZeros, Immutable, KnownLayout};

pub const VERSION: u16 = 1;
pub const DMA_MAP: u16 = 2;
pub const DMA_UNMAP: u16 = 3;
pub const DEVICE_GET_INFO: u16 = 4;
pub const DEVICE_GET_REGION_INFO: u16 = 5;
pub const DEVICE_GET_IRQ_INFO: u16 = 7;
pub const DEVICE_SET_IRQS: u16 = 8;
pub const REGION_READ: u16 = 9;
pub const REGION_WRITE: u16 = 10;
pub const DEVICE_RESET: u16 = 13;

pub const FLAG_TYPE: u32 = 0xf;
pub const FLAG_REPLY: u32 = 1;
pub const FLAG_NO_REPLY: u32 = 1 << 4;
pub const FLAG_ERROR: u32 = 1 << 5;

pub const DMA_READ: u32 = 1;
pub const DMA_WRITE: u32 = 2;
pub const DMA_UNMAP_ALL: u32 = 2;

pub const DEVICE_RESETTABLE: u32 = 1;
pub const DEVICE_PCI: u32 = 2;

pub const REGION_BAR0: u32 = 0;
pub const REGION_CONFIG: u32 = 7;
pub const REGION_COUNT: u32 = 9;
pub const REGION_READABLE: u32 = 1;
pub const REGION_WRITABLE: u32 = 2;
pub const REGION_MAPPABLE: u32 = 4;
pub const REGION_HAS_CAPS: u32 = 8;

pub const IRQ_MSIX: u32 = 2;
pub const IRQ_COUNT: u32 = 5;
pub const IRQ_INFO_EVENTFD: u32 = 1;
pub const IRQ_DATA_NONE: u32 = 1;
pub const IRQ_DATA_EVENTFD: u32 = 4;
pub const IRQ_ACTION_TRIGGER: u32 = 32;

/// The largest payload that either side accepts.
pub const MAX_PAYLOAD: usize = 16 << 10;

macro_rules! wire {
    ($($(#[$doc:meta])* $name:ident[$size:literal] { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

wire! {
    /// Starts every message. `size` counts the header too.
    Header[16] { id: u16, command: u16, size: u32, flags: u32, errno: u32 }
    /// Followed by optional, NUL-terminated JSON capabilities.
    Version[4] { major: u16, minor: u16 }
    DmaMap[32] { argsz: u32, flags: u32, offset: u64, iova: u64, size: u64 }
    DmaUnmap[24] { argsz: u32, flags: u32, iova: u64, size: u64 }
    DeviceInfo[16] { argsz: u32, flags: u32, regions: u32, irqs: u32 }
    RegionInfo[32] { argsz: u32, flags: u32, index: u32, cap_offset: u32, size: u64, offset: u64 }
    /// The sparse-mmap capability (id 1, version 1) with a single area.
    SparseArea[32] { id: u16, version: u16, next: u32, areas: u32, reserved: u32, offset: u64, size: u64 }
    IrqInfo[16] { argsz: u32, flags: u32, index: u32, count: u32 }
    SetIrqs[20] { argsz: u32, flags: u32, index: u32, start: u32, count: u32 }
    /// Followed by the data, in a write and in the reply to a read.
    RegionAccess[16] { offset: u64, region: u32, count: u32 }
}

impl DmaUnmap {
    /// The addresses that it names, if it is valid.
    pub fn iovas(&self) -> Option<Range<u64>> {
        match self.flags {
            DMA_UNMAP_ALL => Some(0..u64::MAX),
            // QEMU unmaps everything in two halves, of which the second ends at 2^64.
            0 => {
                self.iova.checked_add(self.size.saturating_sub(1))?;
                Some(self.iova..self.iova.saturating_add(self.size))
            }
            _ => None,
        }
    }
}

impl SetIrqs {
    /// Whether it disables every interrupt of its index.
    pub fn clears_all(&self) -> bool {
        self.flags == IRQ_DATA_NONE | IRQ_ACTION_TRIGGER && self.count == 0
    }
}

/// A whole message.
#[derive(Debug)]
pub struct Message {
    pub header: Header,
    pub payload: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

impl Message {
    /// Reads one message, framed by its header's size.
    pub fn receive(socket: &UnixStream) -> io::Result<Self> {
        let (mut header, mut fds) = (Header::new_zeroed(), Vec::new());
        socket::receive(socket, header.as_mut_bytes(), &mut fds)?;
        let len = (header.size as usize)
            .checked_sub(size_of::<Header>())
            .filter(|len| *len <= MAX_PAYLOAD);
        let len = len.ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a vfio-user message of {} bytes", header.size),
            )
        })?;
        let mut payload = vec![0; len];
        socket::receive(socket, &mut payload, &mut fds)?;
        Ok(Self { header, payload, fds })
    }

    /// The reply to a message that cannot be carried out.
    pub fn refusal(asked: Header, errno: rustix::io::Errno) -> Self {
        let (flags, errno) = (FLAG_REPLY | FLAG_ERROR, errno.raw_os_error() as u32);
        Self { header: Header { flags, errno, ..asked }, payload: Vec::new(), fds: Vec::new() }
    }

    /// The structure that starts the payload, and the bytes after it.
    pub fn parse<T: FromBytes>(&self) -> io::Result<(T, &[u8])> {
        T::read_from_prefix(&self.payload).map_err(|_| rustix::io::Errno::INVAL.into())
    }
}

/// Sends one message in one write, filling in the header's size.
pub fn send(
    socket: &UnixStream,
    header: Header,
    payload: &[u8],
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let header = Header { size: (size_of::<Header>() + payload.len()) as u32, ..header };
    socket::send(socket, &[header.as_bytes(), payload].concat(), fds)
}
