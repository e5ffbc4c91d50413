//! Functions that only need something done first. Each runs a hook on its argument registers and
//! then jumps to libc, so no frame of ours is left: that suits `vfork`, variadic functions and
//! those that never return.

#![allow(unsafe_code, reason = "exports C functions, and takes the program's pointers")]

use std::ffi::{CStr, c_int, c_long, c_void};

use libc::*;

use super::files::{is_record_lock, prepare_ioctl};
use crate::descriptors::{self, NOT_OPEN, keep_all_local, keep_local};
use crate::process::{self, FORKED, exclusive};
use crate::table::{self, Tracking};
use crate::{calls, lost_writes, moves, sys};

/// Calls the hook in `r11` with the six integer arguments, which it may change, and jumps to the
/// address that it returns.
#[unsafe(naked)]
unsafe extern "C" fn trampoline() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "sub rsp, 0xb8",
        ".cfi_adjust_cfa_offset 0xb8",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9; mov [rsp + 48], rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 56 + 16 * \\n], xmm\\n",
        ".endr",
        "mov rdi, rsp",
        "call r11",
        "mov r11, rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\n, [rsp + 56 + 16 * \\n]",
        ".endr",
        "mov rdi, [rsp]; mov rsi, [rsp + 8]; mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]; mov r8, [rsp + 32]; mov r9, [rsp + 40]; mov rax, [rsp + 48]",
        "add rsp, 0xb8",
        ".cfi_adjust_cfa_offset -0xb8",
        "jmp r11",
        ".cfi_endproc",
    )
}

/// Exports each name, to run `hook(arguments, reason)` first.
macro_rules! before {
    ($($($name:ident)+ => $hook:expr;)*) => {
        before_or_eio! {$($($name)+ => $hook, |_| false;)*}
    };
}

/// The same, and then the call fails with `EIO` if `fails(arguments)`.
macro_rules! before_or_eio {
    ($($($name:ident)+ => $hook:expr, $fails:expr;)*) => {$($(
        const _: () = {
            real!($name);
            extern "C" fn hook(arguments: &mut [usize; 6]) -> *mut c_void {
                let hook: fn(&mut [usize], &'static str) = $hook;
                hook(arguments, concat!("the program called ", stringify!($name)));
                let fails: fn(&[usize]) -> bool = $fails;
                if fails(arguments) { fail_with_eio as *mut c_void } else { REAL.get() }
            }
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!("lea r11, [rip + {}]", "jmp {}", sym hook, sym trampoline)
            }
        };
    )+)*};
}

before! {
    flock fchmod fchown futimens futimes syncfs fexecve fdopen fdopendir fgetxattr fsetxattr flistxattr
        fremovexattr vmsplice dprintf vdprintf __dprintf_chk __vdprintf_chk getsockopt getsockname
        getpeername tcgetattr => uses::<0>;
    futimesat => |args, why| if args[1] == 0 { uses::<0>(args, why) };
    posix_spawn_file_actions_adddup2 => uses::<1>;
    epoll_ctl backtrace_symbols_fd => uses::<2>;
    sendfile sendfile64 tee => uses_two::<1>;
    copy_file_range splice => uses_two::<2>;
    mmap mmap64 => maps;
    dup2 __dup2 => duplicates;
    dup3 => duplicates_with_flags;
    close_range => |args, _| closes_range(args);
    closefrom => |args, _| {
        if descriptors::close_range((args[0] as c_int).max(0) as u32, u32::MAX) {
            args[0] = NOT_OPEN as usize;
        }
    };
    fstat fstat64 fstatat fstatat64 statx => |args, _| queries(&mut args[0]);
    __fxstat __fxstat64 __fxstatat __fxstatat64 => |args, _| queries(&mut args[1]);
    poll ppoll __poll_chk __ppoll_chk => polls;
    select pselect => selects;
    sendmsg => |args, why| sends(args[1], 1, why);
    sendmmsg => |args, why| sends(args[1], args[2] as u32, why);
    aio_read aio_read64 aio_write aio_write64 => |args, why| queues(args[0], why);
    lio_listio lio_listio64 execve execv execvp execvpe execl execlp execle execveat =>
        |_, why| _ = keep_all_local(why);
    posix_spawn posix_spawnp pidfd_spawn pidfd_spawnp system popen wordexp =>
        |_, _| descriptors::keep_inheritable_local();
    vfork __vfork => |_, _| process::before_vfork();
    _Fork => |_, _| _ = keep_all_local(FORKED);
    clone __clone => |args, why| clones(args[2], why);
    _exit _Exit quick_exit => |_, _| descriptors::exiting();
    setuid seteuid setreuid setresuid setfsuid setgid setegid setregid setresgid setfsgid setgroups
        initgroups capset chroot pivot_root setns => changes_rights;
    unshare => unshares;
    setrlimit setrlimit64 => |args, why| limits(args[0], args[1], why);
    prlimit prlimit64 => |args, why| limits(args[1], args[2], why);
    prctl => |args, _| if args[0] as c_int == PR_SET_SECCOMP { sandboxes() };
    io_uring_setup io_uring_queue_init io_uring_queue_init_params io_uring_queue_init_mem =>
        |_, _| disable_moves(URING);
    dlopen => |args, _| loads(args[0], args[1] as c_int);
    dlmopen => |_, _| bypasses_library();
}

// These reach the kernel's sync without passing through `fsync` or `fdatasync`.
before_or_eio! {
    aio_fsync aio_fsync64 => |args, why| queues(args[1], why),
        |args| descriptor_of(args[1]).is_some_and(lost_writes::fails_sync);
    syscall => |args, _| system_call(args[0] as c_long, &mut args[1..]),
        |args| [SYS_fsync, SYS_fdatasync].contains(&(args[0] as c_long))
            && lost_writes::fails_sync(args[1] as c_int);
}

extern "C" fn fail_with_eio() -> isize {
    sys::fail(EIO)
}

const URING: &str = "the program uses io_uring";

/// libc's `syscall`, whose sixth argument is on the stack and is never a descriptor.
#[allow(non_upper_case_globals, reason = "libc's names")]
#[rustfmt::skip]
fn system_call(number: c_long, args: &mut [usize]) {
    let why = "the program made a raw system call";
    match number {
        SYS_fcntl if is_record_lock(args[1] as c_int) => _ = keep_all_local(why),
        SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_readv | SYS_writev | SYS_preadv
        | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_lseek | SYS_fsync | SYS_fdatasync
        | SYS_ftruncate | SYS_fallocate | SYS_fadvise64 | SYS_readahead | SYS_sync_file_range
        | SYS_fcntl | SYS_flock | SYS_dup | SYS_fchmod | SYS_fchown | SYS_utimensat | SYS_syncfs
        | SYS_fgetxattr | SYS_fsetxattr | SYS_flistxattr | SYS_fremovexattr | SYS_vmsplice
        | SYS_finit_module | CACHESTAT => uses::<0>(args, why),
        SYS_epoll_ctl => uses::<2>(args, why),
        SYS_sendfile | SYS_tee => uses_two::<1>(args, why),
        SYS_copy_file_range | SYS_splice => uses_two::<2>(args, why),
        SYS_mmap => maps(args, why),
        SYS_ioctl => args[0] = prepare_ioctl(args[0] as c_int, args[1]) as usize,
        SYS_dup2 => duplicates(args, why),
        SYS_dup3 => duplicates_with_flags(args, why),
        SYS_close => rewrite(&mut args[0], descriptors::closing),
        SYS_close_range => closes_range(args),
        SYS_fstat | SYS_newfstatat | SYS_statx => queries(&mut args[0]),
        SYS_poll | SYS_ppoll => polls(args, why),
        SYS_select | SYS_pselect6 => selects(args, why),
        SYS_sendmsg => sends(args[1], 1, why),
        SYS_sendmmsg => sends(args[1], args[2] as u32, why),
        SYS_fork | SYS_execve | SYS_execveat => _ = keep_all_local(why),
        SYS_clone => clones(args[0], why),
        SYS_exit_group => descriptors::exiting(),
        SYS_setuid | SYS_setreuid | SYS_setresuid | SYS_setfsuid | SYS_setgid | SYS_setregid
        | SYS_setresgid | SYS_setfsgid | SYS_setgroups | SYS_capset | SYS_chroot | SYS_pivot_root
        | SYS_setns => changes_rights(args, why),
        SYS_unshare => unshares(args, why),
        SYS_setrlimit => limits(args[0], args[1], why),
        SYS_prlimit64 => limits(args[1], args[2], why),
        SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register => disable_moves(URING),
        SYS_seccomp | SYS_landlock_restrict_self => sandboxes(),
        SYS_io_submit | SYS_vfork | SYS_clone3 => disable_moves(why),
        _ => {}
    }
}

const CACHESTAT: c_long = 451;

#[inline]
fn rewrite(argument: &mut usize, prepare: impl FnOnce(c_int) -> c_int) {
    *argument = prepare(*argument as c_int) as usize;
}

fn uses<const AT: usize>(args: &mut [usize], why: &str) {
    rewrite(&mut args[AT], |fd| keep_local(fd, why));
}

fn uses_two<const SECOND: usize>(args: &mut [usize], why: &str) {
    uses::<0>(args, why);
    uses::<SECOND>(args, why);
}

fn maps(args: &mut [usize], why: &str) {
    if args[3] as c_int & MAP_ANONYMOUS == 0 {
        uses::<4>(args, why);
    }
}

fn duplicates(args: &mut [usize], _: &str) {
    uses::<0>(args, descriptors::DUPLICATED);
    let from = args[0] as c_int;
    rewrite(&mut args[1], |to| descriptors::replacing(from, to));
}

fn duplicates_with_flags(args: &mut [usize], why: &str) {
    if args[2] as c_int & !O_CLOEXEC == 0 {
        duplicates(args, why);
    }
}

fn closes_range(args: &mut [usize]) {
    let (first, last, flags) = (args[0] as u32, args[1] as u32, args[2] as u32);
    if flags != 0 {
        // These unshare the table, or mark its descriptors to be closed by the `exec` that follows.
        let why = "the program called close_range";
        unshares(
            &mut [if flags & CLOSE_RANGE_UNSHARE == 0 { 0 } else { CLONE_FILES as usize }],
            why,
        );
        keep_all_local(why);
    } else if descriptors::close_range(first, last) {
        args[..2].fill(u32::MAX as usize);
    }
}

fn queries(argument: &mut usize) {
    match table::find(*argument as c_int) {
        Some(entry) if entry.tracking() != Tracking::Internal => {
            calls::stamp((*argument as c_int, entry));
        }
        Some(_) if process::is_program() => *argument = NOT_OPEN as usize,
        _ => {}
    }
}

/// The program's array, unless it is plainly none.
///
/// # Safety
/// It is an argument of the call in progress, with the type and length that the call gives it.
unsafe fn array<'a, T>(start: usize, len: usize) -> &'a [T] {
    let is_array = start >= 4096 && start.is_multiple_of(align_of::<T>()) && len <= 1 << 20;
    // SAFETY: the caller's promise.
    if is_array { unsafe { std::slice::from_raw_parts(start as *const T, len) } } else { &[] }
}

fn polls(args: &mut [usize], why: &str) {
    // SAFETY: the first two arguments of each form of `poll`.
    for entry in unsafe { array::<pollfd>(args[0], args[1]) } {
        keep_local(entry.fd, why);
    }
}

fn selects(args: &mut [usize], why: &str) {
    for (fd, _) in table::all().take_while(|(fd, _)| *fd < args[0] as c_int) {
        let (byte, bit) = (fd as usize / 8, fd % 8);
        // SAFETY: each set has at least as many bits as the first argument says.
        let has = |set: &usize| unsafe { array::<u8>(*set, byte + 1) }.last().copied();
        if args[1..4].iter().filter_map(has).any(|bits| bits >> bit & 1 != 0) {
            keep_local(fd, why);
        }
    }
}

/// Makes the descriptors that messages carry local.
fn sends(messages: usize, count: u32, why: &str) {
    for index in 0..count.min(UIO_MAXIOV as u32) as usize {
        // SAFETY: the program promises the messages, and control data of the lengths that they give.
        unsafe {
            let [message] = array::<msghdr>(messages + index * size_of::<mmsghdr>(), 1) else {
                return;
            };
            let mut control = CMSG_FIRSTHDR(message);
            while let [header] = array::<cmsghdr>(control.addr(), 1) {
                let room = message.msg_control.addr() + message.msg_controllen - control.addr();
                let len = header.cmsg_len.min(room).saturating_sub(size_of::<cmsghdr>());
                if (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, SCM_RIGHTS) {
                    for fd in array::<c_int>(CMSG_DATA(control).addr(), len / size_of::<c_int>()) {
                        keep_local(*fd, why);
                    }
                }
                control = CMSG_NXTHDR(message, control);
            }
        }
    }
}

/// POSIX's asynchronous I/O runs in threads inside libc.
fn queues(request: usize, why: &str) {
    if let Some(fd) = descriptor_of(request) {
        keep_local(fd, why);
    }
}

fn descriptor_of(request: usize) -> Option<c_int> {
    // SAFETY: an `aiocb` starts with its descriptor.
    unsafe { array::<c_int>(request, 1) }.first().copied()
}

fn disable_moves(why: &'static str) {
    if !process::are_moves_disabled() {
        exclusive(|process| moves::disable_moves(process, why));
    }
}

fn sandboxes() {
    disable_moves("the program put itself in a sandbox");
    process::note_sandbox();
}

/// A child that shares the memory or the descriptors, and that libc does not know of, cannot be
/// told from its parent.
fn clones(flags: usize, why: &'static str) {
    if flags as c_int & (CLONE_VM | CLONE_FILES) == 0 {
        _ = keep_all_local(FORKED)
    } else {
        disable_moves(why)
    }
}

fn unshares(args: &mut [usize], why: &'static str) {
    match args[0] as c_int {
        0 => {}
        flags if flags & CLONE_FILES != 0 => disable_moves(why),
        _ => changes_rights(args, why),
    }
}

/// A library that is about to be loaded may make its own system calls, from its constructors on.
fn loads(name: usize, flags: c_int) {
    if name == 0 || !process::has_started() || process::settings().assume_libc {
        return;
    }
    // SAFETY: `dlopen` takes a C string.
    let name = unsafe { CStr::from_ptr(name as *const c_char) }.to_bytes();
    let name = name.rsplit(|byte| *byte == b'/').next().unwrap_or(name);
    if flags & RTLD_DEEPBIND != 0 || name.starts_with(b"libc.so") {
        bypasses_library();
    } else if flags & RTLD_NOLOAD == 0 && !process::are_moves_disabled() {
        exclusive(|process| {
            process.code.note_dlopen();
            process.detach_all("the program loaded a library");
        });
    }
}

/// Some code will find libc's functions, and not those that stand in for them.
fn bypasses_library() {
    if process::has_started() && !process::settings().assume_libc {
        disable_moves("the program looks up libc's functions by itself; see --assume-libc");
    }
}

/// Files return while the process can still open them, and may move again with its new rights.
fn changes_rights(_: &mut [usize], why: &str) {
    exclusive(|process| process.disconnect(why));
}

fn limits(resource: usize, new: usize, why: &str) {
    if new != 0 && matches!(resource as _, RLIMIT_FSIZE | RLIMIT_NOFILE) {
        changes_rights(&mut [], why);
    }
}
