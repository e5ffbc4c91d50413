//! The page cache, file handles, and facts about file systems and loop devices.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Result;
use rustix::ioctl::{Getter, Opcode, ioctl};

use super::{check, owned};

/// Writes dirty pages to their blocks and waits for them. A `len` of zero means the rest.
pub fn write_back(file: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: it takes only integers.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, len as i64, flags) })
        .map(drop)
}

/// Starts writing dirty pages to their blocks, and neither waits for them nor takes their errors.
pub fn start_write_back(file: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    // SAFETY: it takes only integers.
    check(unsafe {
        libc::sync_file_range(
            file.as_raw_fd(),
            offset as i64,
            len as i64,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    })
    .map(drop)
}

/// An `O_PATH` descriptor for the same inode as `file`, but on the mount of `mount`.
pub fn on_mount(file: BorrowedFd<'_>, mount: BorrowedFd<'_>) -> Result<OwnedFd> {
    #[repr(C)]
    struct Handle(u32, i32, [u8; 128]);
    let (mut handle, mut mount_id) = (Handle(128, 0, [0; 128]), 0 as libc::c_int);
    // SAFETY: `handle` is a `file_handle` with the room that it states, and the second call makes a
    // new descriptor.
    unsafe {
        let handle = (&raw mut handle).cast::<libc::file_handle>();
        check(libc::name_to_handle_at(
            file.as_raw_fd(),
            c"".as_ptr(),
            handle,
            &raw mut mount_id,
            libc::AT_EMPTY_PATH,
        ))?;
        owned(libc::open_by_handle_at(mount.as_raw_fd(), handle, libc::O_PATH | libc::O_CLOEXEC))
    }
}

/// The start of `struct loop_info64`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LoopInfo {
    pub image_device: u64,
    pub image_inode: u64,
    rdevice: u64,
    pub offset: u64,
    unused: [u32; 5],
    flags: u32,
    names: [u8; 176],
}

const _: () = assert!(size_of::<LoopInfo>() == 232);

impl LoopInfo {
    /// Fails unless `device` is a loop device, or a partition of one.
    pub fn of(device: BorrowedFd<'_>) -> Result<Self> {
        const LOOP_GET_STATUS64: Opcode = 0x4c05;
        // SAFETY: the opcode fills one `loop_info64`.
        unsafe { ioctl(device, Getter::<LOOP_GET_STATUS64, Self>::new()) }
    }

    /// Whether the loop device bypasses its image's page cache.
    pub fn is_direct(&self) -> bool {
        self.flags & 16 != 0
    }
}
