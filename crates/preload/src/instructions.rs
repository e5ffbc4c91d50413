//! Finds the `syscall` instructions in x86-64 code that may act on a file's descriptor.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use libc::*;
use memchr::memmem;

/// How many bytes before a place are decoded, to tell what is there. Decoding that starts inside an
/// instruction falls into step within a few more.
pub const CONTEXT: usize = 192;
/// Tables among the code are told from it by an invalid instruction this near.
const NEAR: usize = 128;
const SYSCALL: &[u8] = &[0x0f, 0x05];

/// Calls that need an ordinary descriptor, or pass one on.
#[rustfmt::skip]
const ON_DESCRIPTORS: &[c_long] = &[
    SYS_read, SYS_write, SYS_close, SYS_lseek, SYS_ioctl, SYS_pread64, SYS_pwrite64, SYS_readv,
    SYS_writev, SYS_dup, SYS_dup2, SYS_dup3, SYS_sendfile, SYS_fcntl, SYS_flock, SYS_fsync,
    SYS_fdatasync, SYS_ftruncate, SYS_fchmod, SYS_fchown, SYS_fsetxattr, SYS_fgetxattr,
    SYS_flistxattr, SYS_fremovexattr, SYS_io_submit, SYS_fadvise64, SYS_splice, SYS_utimensat,
    SYS_fallocate, SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_copy_file_range,
    SYS_io_uring_setup, SYS_close_range, SYS_mmap, SYS_poll, SYS_ppoll, SYS_readahead,
    SYS_sync_file_range, SYS_syncfs, SYS_sendmsg, SYS_fork, SYS_vfork, SYS_execve, SYS_execveat,
];

/// Whether such an instruction starts within `range`. One whose number cannot be told counts.
pub fn has_call_on_descriptor(code: &[u8], range: Range<usize>) -> bool {
    let places = memmem::find_iter(code, SYSCALL).filter(|at| range.contains(at));
    places
        .filter_map(|at| leading_to(code, at))
        .any(|before| number(&before).is_none_or(|number| ON_DESCRIPTORS.contains(&number)))
}

/// The instructions before `at`, if one starts there. Most places are inside an instruction.
fn leading_to(code: &[u8], at: usize) -> Option<Vec<Instruction>> {
    let (start, mut before) = (at.saturating_sub(CONTEXT), Vec::new());
    let mut decoder = Decoder::new(64, &code[start..], DecoderOptions::NONE);
    while start + decoder.position() < at {
        let instruction = decoder.decode();
        if instruction.is_invalid() && start + decoder.position() + NEAR > at {
            return None;
        }
        before.push(instruction);
    }
    (start + decoder.position() == at).then_some(before)
}

/// A general register's number, whether it is named by 32 or by 64 bits.
fn general(register: Register) -> Option<u32> {
    let within = |first: Register| (register as u32).checked_sub(first as u32).filter(|n| *n < 16);
    within(Register::EAX).or_else(|| within(Register::RAX))
}

/// The constant that `rax` holds after these instructions.
fn number(before: &[Instruction]) -> Option<c_long> {
    let mut wanted = general(Register::RAX);
    for instruction in before.iter().rev() {
        let [to, from] = [instruction.op0_register(), instruction.op1_register()].map(general);
        match (instruction.mnemonic(), instruction.op1_kind()) {
            // These leave a result in `rax`.
            (Mnemonic::Call | Mnemonic::Syscall | Mnemonic::Ret, _)
                if wanted == general(Register::RAX) =>
            {
                return None;
            }
            (Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push, _) => {}
            _ if to != wanted => {}
            (Mnemonic::Mov, OpKind::Register) => wanted = Some(from?),
            (Mnemonic::Mov, _) => return instruction.try_immediate(1).ok().map(|it| it as c_long),
            _ => return None,
        }
    }
    None
}
