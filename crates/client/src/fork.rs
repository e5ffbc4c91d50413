//! Keeping a forked child and its parent apart.

#![allow(unsafe_code, reason = "fork handlers, which remap memory")]

mod shared_offset;

use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use byway_nvme::memory::Span;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(crate) use self::shared_offset::SharedOffset;
use crate::{Binding, Client};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Counts the start and the end of each fork.
static FORK_EDGES: AtomicU32 = AtomicU32::new(0);
// Spin locks, because a child would inherit the waiters of any other. `fork` holds both.
static BACKGROUND_WORK: SpinMutex<()> = SpinMutex::new(());
static PRIVATE_IN_CHILD: SpinMutex<Vec<Region>> = SpinMutex::new(Vec::new());
/// Locked only under `BACKGROUND_WORK`.
static CLIENTS: SpinMutex<Vec<Weak<Client>>> = SpinMutex::new(Vec::new());

/// Shared memory, and during a fork the address of its copy.
struct Region {
    memory: Span,
    copy: Option<usize>,
}

fn lock<T>(mutex: &SpinMutex<T>) -> SpinMutexGuard<'_, T> {
    loop {
        match mutex.try_lock() {
            Some(guard) => return guard,
            None => std::thread::sleep(Duration::from_micros(100)),
        }
    }
}

/// For a lock that is held only for a moment, but whose holder a forked child may have lost.
pub(crate) fn try_lock_awhile<T>(mutex: &SpinMutex<T>) -> Option<SpinMutexGuard<'_, T>> {
    (0..1000).find_map(|_| {
        mutex.try_lock().or_else(|| {
            std::thread::yield_now();
            None
        })
    })
}

#[inline]
fn install_handlers() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the child's handler makes only system calls and atomic stores.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
    });
}

/// Has each `fork` look at a client's files.
pub(crate) fn watch(client: &Arc<Client>) {
    without_forks(|| {
        let mut clients = lock(&CLIENTS);
        clients.retain(|client| client.strong_count() > 0);
        clients.push(Arc::downgrade(client));
    });
}

extern "C" fn before() {
    // First, or another thread's child could inherit the references to files that this loop takes.
    std::mem::forget(lock(&BACKGROUND_WORK));
    for client in lock(&CLIENTS).iter().filter_map(Weak::upgrade) {
        Binding::share_positions(
            client.registry.files().iter().filter_map(Weak::upgrade).collect(),
        );
    }
    FORK_EDGES.fetch_add(1, Relaxed);
    let mut regions = lock(&PRIVATE_IN_CHILD);
    for Region { memory, copy } in regions.iter_mut() {
        let (view, access) = (memory.view(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the new mapping is as long as the view, and nothing else knows of it. Bytes that
        // the device is writing belong to operations that the child will see cancelled.
        *copy = unsafe {
            mm::mmap_anonymous(null_mut(), view.len(), access, MapFlags::PRIVATE).ok().map(|copy| {
                view.copy_to(std::slice::from_raw_parts_mut(copy.cast(), view.len()));
                copy.expose_provenance()
            })
        };
    }
    std::mem::forget(regions);
}

/// Gives each region's start, length and copy to `finish`, and releases what `before` locked.
fn after(finish: impl Fn(*mut u8, usize, Option<*mut u8>)) {
    FORK_EDGES.fetch_add(1, Relaxed);
    // SAFETY: this thread locked both in `before`, and forgot the guards.
    unsafe {
        for Region { memory, copy } in &mut *PRIVATE_IN_CHILD.as_mut_ptr() {
            let copy = copy.take().map(std::ptr::with_exposed_provenance_mut);
            finish(memory.view().as_ptr(), memory.view().len(), copy);
        }
        PRIVATE_IN_CHILD.force_unlock();
        BACKGROUND_WORK.force_unlock();
    }
}

extern "C" fn in_parent() {
    // SAFETY: `before` mapped the copy, and nothing refers to it.
    after(|_, len, copy| _ = copy.map(|copy| unsafe { mm::munmap(copy.cast(), len) }));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: the copy replaces the region with the bytes that it had. If memory was too short for
    // one, a fault on use is better than the parent's bytes.
    after(|start, len, copy| unsafe {
        let moved = copy.map(|copy| {
            mm::mremap_fixed(copy.cast(), len, len, MremapFlags::MAYMOVE, start.cast())
        });
        if !matches!(moved, Some(Ok(_))) {
            _ = mm::mprotect(start.cast(), len, MprotectFlags::empty());
        }
    });
}

/// The process that something belongs to. A forked child inherits its parent's sockets and shared
/// memory, and must leave them alone.
#[derive(Clone, Copy, Debug)]
pub struct Owner(pub(crate) u32);

impl Owner {
    /// The caller's.
    #[inline]
    pub fn this_process() -> Self {
        install_handlers();
        Self(FORKS.load(Relaxed))
    }

    /// False in a child that has been forked since.
    #[inline]
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A number that changes with each fork, in both the parent and the child.
#[inline]
pub(crate) fn count() -> u32 {
    install_handlers();
    FORK_EDGES.load(Relaxed)
}

/// Runs `action`, and makes any `fork` wait until it has ended. For a thread that the program does
/// not know of, whose locks a child must not inherit.
pub(crate) fn without_forks<T>(action: impl FnOnce() -> T) -> T {
    install_handlers();
    let _held = lock(&BACKGROUND_WORK);
    action()
}

/// While this lives, a forked child gets a copy of some shared memory, as it would of any other.
#[derive(Debug)]
pub struct PrivateInChild(usize);

impl PrivateInChild {
    /// For all of one mapping.
    pub fn new(memory: &Span) -> Self {
        install_handlers();
        lock(&PRIVATE_IN_CHILD).push(Region { memory: memory.clone(), copy: None });
        Self(memory.view().as_ptr().addr())
    }
}

impl Drop for PrivateInChild {
    fn drop(&mut self) {
        lock(&PRIVATE_IN_CHILD).retain(|region| region.memory.view().as_ptr().addr() != self.0);
    }
}
