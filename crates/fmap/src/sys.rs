//! The FIEMAP ioctl (Documentation/filesystems/fiemap.rst).

#![allow(unsafe_code, reason = "an ioctl that rustix does not wrap")]

use std::os::fd::BorrowedFd;

use rustix::ioctl::{Opcode, Updater, opcode};

/// Extents fetched by one call.
const BATCH: usize = 256;
const FS_IOC_FIEMAP: Opcode = opcode::read_write::<Header>(b'f', 11);

#[derive(Default)]
#[repr(C)]
struct Header {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
}

/// `struct fiemap_extent`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RawExtent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
    reserved64: [u64; 2],
    pub flags: u32,
    reserved: [u32; 3],
}

const _: () = assert!(size_of::<Header>() == 32 && size_of::<RawExtent>() == 56);

/// `struct fiemap`, with room for a batch.
#[repr(C)]
pub struct Fiemap {
    header: Header,
    extents: [RawExtent; BATCH],
}

impl Fiemap {
    pub fn new() -> Box<Self> {
        Box::new(Self { header: Header::default(), extents: [RawExtent::default(); BATCH] })
    }

    /// The first extents that touch a range, and whether there may be more.
    pub fn fetch(
        &mut self,
        file: BorrowedFd<'_>,
        start: u64,
        length: u64,
    ) -> rustix::io::Result<(&[RawExtent], bool)> {
        self.header = Header { start, length, capacity: BATCH as u32, ..Header::default() };
        // SAFETY: the opcode takes a `struct fiemap`, and `capacity` extents follow the header.
        unsafe { rustix::ioctl::ioctl(file, Updater::<FS_IOC_FIEMAP, Self>::new(self)) }?;
        let mapped = self.header.mapped as usize;
        Ok((&self.extents[..mapped], mapped == BATCH))
    }
}
