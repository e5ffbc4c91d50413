//! An XFS file system's geometry.

#![allow(unsafe_code, reason = "an ioctl that rustix does not wrap")]

use std::os::fd::BorrowedFd;

use byway_nvme::control::Cause;
use rustix::ioctl::{Getter, Opcode, ioctl, opcode};

const XFS_IOC_FSGEOMETRY_V4: Opcode = opcode::read::<Geometry>(b'X', 124);
const REFLINK: u32 = 1 << 20;
const ZONED: u32 = 1 << 27;

/// `struct xfs_fsop_geom_v4`. The default has no feature.
#[derive(Default)]
#[repr(C)]
pub struct Geometry {
    sizes: [u32; 10],
    realtime_blocks: u64,
    layout: [u32; 11],
    flags: u32,
    log: [u32; 4],
}

const _: () = assert!(size_of::<Geometry>() == 112 && std::mem::offset_of!(Geometry, flags) == 92);

impl Geometry {
    pub fn of(dir: BorrowedFd<'_>) -> rustix::io::Result<Self> {
        // SAFETY: the opcode fills one such structure.
        unsafe { ioctl(dir, Getter::<XFS_IOC_FSGEOMETRY_V4, Self>::new()) }
    }

    /// Whether files can share blocks.
    pub fn has_reflink(&self) -> bool {
        self.flags & REFLINK != 0
    }

    /// Why no file can be direct. The owner of an empty file can move it to the realtime section
    /// without breaking its lease, so one such section rules out every file.
    pub fn refusal(&self) -> Option<Cause> {
        if self.flags & ZONED != 0 {
            Some(Cause::Zoned)
        } else {
            (self.realtime_blocks != 0).then_some(Cause::Realtime)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zoned_and_realtime_volumes_are_refused_whatever_their_mount_options() {
        let refusal = |flags, realtime_blocks| {
            Geometry { flags, realtime_blocks, ..Geometry::default() }.refusal()
        };
        assert_eq!(refusal(ZONED, 9), Some(Cause::Zoned));
        assert_eq!(refusal(0, 9), Some(Cause::Realtime));
        assert_eq!(refusal(REFLINK, 0), None);
    }
}
