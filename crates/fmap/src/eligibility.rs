//! What makes a file's blocks differ from its bytes, although its extent flags do not show it.

use std::os::fd::BorrowedFd;

use byway_route::Cause;
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags};

use crate::failed;

/// Inode flags that change nothing about where or how data is stored: secure and undoable
/// deletion, immutable, append-only, no dump, no atime, no tail, huge file, extents, the
/// retired EOF-blocks flag, no copy-on-write, and project inheritance.
const HARMLESS: u32 = 0x1
    | 0x2
    | 0x10
    | 0x20
    | 0x40
    | 0x80
    | 0x8000
    | 0x4_0000
    | 0x8_0000
    | 0x40_0000
    | 0x80_0000
    | 0x2000_0000;
const SYNC: u32 = 0x8;
const JOURNAL_DATA: u32 = 0x4000;
const INLINE_DATA: u32 = 0x1000_0000;

/// Checks that a regular file on ext4 or XFS keeps its bytes plainly in its blocks. Returns the
/// alignment that `O_DIRECT` needs on it.
pub fn check_file(file: BorrowedFd<'_>) -> Result<u32, Cause> {
    let status =
        rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).map_err(failed)?;
    let flags = rustix::fs::ioctl_getflags(file).map_err(failed)?.bits();
    let has = |attribute: StatxAttributes| status.stx_attributes.intersects(attribute);
    let refusal = if has(StatxAttributes::ENCRYPTED) {
        Cause::Encrypted
    } else if has(StatxAttributes::VERITY) {
        Cause::Verity
    } else if has(StatxAttributes::DAX) {
        Cause::Dax
    } else if flags & JOURNAL_DATA != 0 {
        Cause::Journalled
    } else if flags & INLINE_DATA != 0 {
        Cause::Inline
    } else if flags & SYNC != 0 {
        Cause::Synchronous
    } else if flags & !HARMLESS != 0 {
        Cause::UnknownAttribute
    } else if status.stx_mask & StatxFlags::DIOALIGN.bits() == 0 {
        Cause::OldKernel
    } else if status.stx_dio_offset_align == 0 {
        Cause::NoDirectIo
    } else {
        return Ok(status.stx_dio_offset_align.max(status.stx_dio_mem_align));
    };
    Err(refusal)
}
