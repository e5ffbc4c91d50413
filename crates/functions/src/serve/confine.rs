//! Takes from the function's process all but the descriptors that it has.
#![allow(unsafe_code, reason = "only libc changes the identity of every thread")]

use std::io;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const NOBODY: u32 = 65534;

/// Nothing here opens, creates, connects, executes, signals another process or traces.
#[rustfmt::skip]
const ALLOWED: &[libc::c_long] = {
    use libc::*;
    &[
        SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
        SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fallocate,
        SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fcntl, SYS_close, SYS_ppoll, SYS_sendto, SYS_recvfrom,
        SYS_sendmsg, SYS_recvmsg, SYS_shutdown, SYS_eventfd2, SYS_memfd_create,
        SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_membarrier,
        SYS_clone, SYS_clone3, SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_exit, SYS_exit_group,
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
        SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_getcpu, SYS_getpid, SYS_gettid,
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_getrandom,
        SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait,
        #[cfg(target_arch = "x86_64")]
        SYS_poll,
    ]
};

/// Keeps this process's keys out of core dumps, and from debuggers of the same user.
pub(super) fn hide_memory() -> io::Result<()> {
    // rustix reads the auxiliary vector on first use, which soon would not be allowed.
    _ = rustix::param::page_size();
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Makes root nobody, and makes every other system call fail with EPERM, in all threads.
pub(super) fn confine() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        // SAFETY: the calls take no memory but the empty list of groups.
        let failed = unsafe {
            libc::setgroups(0, std::ptr::null()) | libc::setgid(NOBODY) | libc::setuid(NOBODY)
        };
        if failed != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    // A change of identity resets this to the system's default.
    hide_memory()?;
    let own_limits = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, 0)
        .and_then(|this_process| SeccompRule::new(vec![this_process]))
        .map_err(io::Error::other)?;
    let rules = ALLOWED
        .iter()
        .map(|&call| (call, Vec::new()))
        .chain([(libc::SYS_prlimit64, vec![own_limits])])
        .collect();
    let filter = std::env::consts::ARCH
        .try_into()
        .and_then(|arch| {
            SeccompFilter::new(
                rules,
                SeccompAction::Errno(libc::EPERM as u32),
                SeccompAction::Allow,
                arch,
            )
        })
        .and_then(BpfProgram::try_from);
    seccompiler::apply_filter_all_threads(&filter.map_err(io::Error::other)?)
        .map_err(io::Error::other)
}
