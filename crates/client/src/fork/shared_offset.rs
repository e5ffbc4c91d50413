//! File offsets in memory that a parent and its forked children share.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

#[repr(C)]
struct Entry {
    /// Robust, so that a process which is killed while it holds this blocks no other.
    lock: libc::pthread_mutex_t,
    offset: u64,
}

/// Each process unmaps it when it has dropped its own offsets.
#[derive(Debug)]
struct Mapping {
    address: usize,
    len: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every user of an entry has a reference to this.
        _ = unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// One offset, and its lock.
#[derive(Debug)]
pub struct SharedOffset {
    mapping: Arc<Mapping>,
    index: usize,
}

impl SharedOffset {
    /// Makes `count` of them, which must not be zero, with one mapping.
    pub fn many(count: usize) -> io::Result<Vec<Self>> {
        let (len, access) = (count * size_of::<Entry>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and goes where the kernel chooses.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, access, MapFlags::SHARED)? };
        let mapping = Arc::new(Mapping { address: start.expose_provenance(), len });
        let all: Vec<Self> =
            (0..count).map(|index| Self { mapping: Arc::clone(&mapping), index }).collect();
        let mut attributes = MaybeUninit::<libc::pthread_mutexattr_t>::uninit();
        // SAFETY: the first call initialises the attributes, and nothing else has the entries yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(
                attributes.as_mut_ptr(),
                libc::PTHREAD_PROCESS_SHARED,
            );
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            for one in &all {
                libc::pthread_mutex_init(&raw mut (*one.entry()).lock, attributes.as_ptr());
            }
        }
        Ok(all)
    }

    fn entry(&self) -> *mut Entry {
        std::ptr::with_exposed_provenance_mut::<Entry>(self.mapping.address)
            .wrapping_add(self.index)
    }

    /// Runs `action` on the offset, while no other thread of any process does.
    pub fn with<T>(&self, action: impl FnOnce(&mut u64) -> T) -> T {
        struct Held(*mut libc::pthread_mutex_t);
        impl Drop for Held {
            fn drop(&mut self) {
                // SAFETY: this thread has locked it, and its mapping is still borrowed.
                unsafe { libc::pthread_mutex_unlock(self.0) };
            }
        }
        // SAFETY: the entry is mapped and initialised, and its offset is used only under its lock. A
        // holder that died has left either the old offset or the new.
        unsafe {
            let lock = &raw mut (*self.entry()).lock;
            if libc::pthread_mutex_lock(lock) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(lock);
            }
            let _held = Held(lock);
            action(&mut (*self.entry()).offset)
        }
    }
}
