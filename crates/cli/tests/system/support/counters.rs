//! Counts allocations and system calls.
#![allow(unsafe_code, reason = "a global allocator, and perf_event_open")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::{scratch, skip};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static OWN_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        OWN_ALLOCATIONS.set(OWN_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// How often this process has allocated.
pub fn allocations() -> u64 {
    ALLOCATIONS.load(Relaxed)
}

/// How often this thread has.
pub fn own_allocations() -> u64 {
    OWN_ALLOCATIONS.get()
}

/// Counts the system calls of a process's present threads, without slowing them as ptrace would.
pub struct SystemCalls(Vec<File>);

impl SystemCalls {
    pub fn of(pid: u32) -> Result<Self> {
        let tracing = scratch().join("tracing");
        fs::create_dir_all(&tracing)?;
        let id = mount("tracefs", &tracing, "tracefs", MountFlags::empty(), None)
            .map_err(io::Error::from)
            .and_then(|()| fs::read_to_string(tracing.join("events/raw_syscalls/sys_enter/id")));
        let _ = unmount(&tracing, UnmountFlags::DETACH);
        let Ok(id) = id else { return skip("this kernel cannot trace system calls") };

        // The first version of `struct perf_event_attr`: a type, a size and a tracepoint.
        const PERF_TYPE_TRACEPOINT: u64 = 2;
        let attributes: [u64; 8] =
            [PERF_TYPE_TRACEPOINT | 64 << 32, id.trim().parse()?, 0, 0, 0, 0, 0, 0];
        let mut counters = Vec::new();
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread: i32 = thread?.file_name().to_string_lossy().parse()?;
            // SAFETY: the kernel reads only the 64 bytes that the structure announces.
            let fd = unsafe {
                libc::syscall(libc::SYS_perf_event_open, &attributes, thread, -1, -1, 0_u64)
            };
            if fd < 0 {
                return skip(format!("perf_event_open: {}", io::Error::last_os_error()));
            }
            // SAFETY: the descriptor is new, and ours.
            counters.push(unsafe { File::from_raw_fd(fd as i32) });
        }
        Ok(Self(counters))
    }

    pub fn count(&self) -> Result<u64> {
        let read = |mut counter: &File| {
            let mut count = [0; 8];
            counter.read_exact(&mut count)?;
            Ok(u64::from_ne_bytes(count))
        };
        self.0.iter().map(read).sum()
    }
}
