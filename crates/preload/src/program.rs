//! Recognises programs that make system calls without libc. Nothing can intercept those, and on a
//! moved descriptor they would fail.

use libc::*;
use memchr::memmem;

use crate::sys;

const SYSCALL: &[u8] = &[0x0f, 0x05];
const MOVE_TO_EAX: u8 = 0xb8;
/// How far before a `syscall` instruction its number may be loaded.
const REACH: usize = 48;
/// Calls that need an ordinary descriptor. `read` and `write` are 0 and 1, which code loads into
/// `eax` for too many other reasons.
#[rustfmt::skip]
const ON_DESCRIPTORS: &[c_long] = &[
    SYS_close, SYS_lseek, SYS_ioctl, SYS_pread64, SYS_pwrite64, SYS_readv, SYS_writev, SYS_dup,
    SYS_dup2, SYS_dup3, SYS_sendfile, SYS_fcntl, SYS_flock, SYS_fsync, SYS_fdatasync, SYS_ftruncate,
    SYS_fchmod, SYS_fchown, SYS_fsetxattr, SYS_fgetxattr, SYS_io_submit, SYS_fadvise64, SYS_splice,
    SYS_utimensat, SYS_fallocate, SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2,
    SYS_copy_file_range, SYS_io_uring_setup, SYS_close_range,
];

/// Whether the executable holds such a call, or rustix, whose unoptimised calls look like no other.
pub fn goes_around_libc() -> bool {
    sys::executable_segments().into_iter().any(|(bytes, is_code)| {
        is_code && memmem::find_iter(bytes, SYSCALL).any(|at| is_call_on_descriptor(bytes, at))
            || memmem::find(bytes, b"/rustix-").is_some()
    })
}

fn is_call_on_descriptor(code: &[u8], at: usize) -> bool {
    // The same two bytes occur inside addresses, which end in 00 or ff.
    let is_instruction = |after: &[u8]| after.iter().all(|byte| !matches!(byte, 0 | 0xff));
    let loads_number = |bytes: &[u8]| match *bytes {
        [MOVE_TO_EAX, low, high, 0, 0] => {
            ON_DESCRIPTORS.contains(&u16::from_le_bytes([low, high]).into())
        }
        _ => false,
    };
    code.get(at + 2..at + 4).is_some_and(is_instruction)
        && code[at.saturating_sub(REACH)..at].windows(5).any(loads_number)
}
