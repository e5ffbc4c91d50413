//! Survives a client that shrinks its DMA memory under the device.
//!
//! Touching the lost part raises SIGBUS. The handler puts anonymous memory in the whole region's
//! place and marks it lost, so the access completes and the command that made it can be failed.

#![allow(unsafe_code, reason = "a signal handler that remaps memory")]

use std::ffi::{c_int, c_void};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};

use byway_nvme::memory::{Span, pages_around};
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags};
use slab::Slab;

struct Entry {
    /// Zero while the entry is free.
    start: AtomicUsize,
    len: AtomicUsize,
    lost: AtomicBool,
}

/// As many as Linux allows a process mappings by default.
static ENTRIES: [Entry; 1 << 16] = [const {
    Entry { start: AtomicUsize::new(0), len: AtomicUsize::new(0), lost: AtomicBool::new(false) }
}; 1 << 16];
static IN_USE: Mutex<Slab<()>> = Mutex::new(Slab::new());

/// A whole mapping that may lose its backing without harm to the process.
#[derive(Debug)]
pub struct RecoverableMapping {
    span: Span,
    index: usize,
}

impl RecoverableMapping {
    /// Registers a mapping with the SIGBUS handler; `None` if its table is full.
    pub fn new(span: Span) -> Option<Self> {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| set_handler(on_sigbus as *const () as usize));
        let mut in_use = IN_USE.lock();
        let entry = ENTRIES.get(in_use.vacant_key())?;
        entry.lost.store(false, SeqCst);
        // The handler can replace only whole pages, and a region may start inside one.
        let (start, len) = (span.view().as_ptr().expose_provenance() as u64, span.view().len());
        let pages = pages_around(start, len, rustix::param::page_size());
        entry.len.store((pages.end - pages.start) as usize, SeqCst);
        entry.start.store(pages.start as usize, SeqCst);
        Some(Self { span, index: in_use.insert(()) })
    }

    #[inline]
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Whether the handler has replaced the client's memory with anonymous pages.
    #[inline]
    pub fn is_lost(&self) -> bool {
        // The handler runs on this thread, in the middle of the access that we are asking about.
        compiler_fence(SeqCst);
        ENTRIES[self.index % ENTRIES.len()].lost.load(Relaxed)
    }
}

impl Drop for RecoverableMapping {
    fn drop(&mut self) {
        ENTRIES[self.index].start.store(0, SeqCst);
        IN_USE.lock().remove(self.index);
    }
}

fn set_handler(handler: usize) {
    // SAFETY: zero is a valid `sigaction`, and `handler` is SIG_DFL or has SA_SIGINFO's signature.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}

extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    for entry in &ENTRIES {
        let (start, len) = (entry.start.load(SeqCst), entry.len.load(SeqCst));
        // Reading `start` again rules out the length of a later user of the entry.
        if start != 0
            && (start..start + len).contains(&address)
            && entry.start.load(SeqCst) == start
        {
            entry.lost.store(true, SeqCst);
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let at = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: the interrupted code is using this mapping, so it is still ours, and no one
            // relies on its contents staying the same.
            if unsafe {
                rustix::mm::mmap_anonymous(at, len, ProtFlags::READ | ProtFlags::WRITE, flags)
            }
            .is_ok()
            {
                return;
            }
        }
    }
    // The address is in no client's memory: let the access fault again, and end the process.
    set_handler(libc::SIG_DFL);
}

#[cfg(test)]
mod tests {
    use byway_nvme::memory::SharedMemory;

    use super::*;

    #[test]
    fn a_mapping_that_starts_inside_a_page_survives_its_files_shrinking() {
        let file = rustix::fs::memfd_create("shrinks", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 1 << 20).unwrap();
        let mapping =
            RecoverableMapping::new(SharedMemory::map(&file, 512, 4096).unwrap().into()).unwrap();
        mapping.span().view().write(4095, &1_u8);
        assert!(!mapping.is_lost());
        rustix::fs::ftruncate(&file, 0).unwrap();
        assert_eq!(mapping.span().view().read::<u8>(4095), 0);
        assert!(mapping.is_lost());
    }
}
