//! Pointers that pollers follow without a lock, and the wait that makes replacing one safe.

#![allow(unsafe_code, reason = "reclamation of shared pointers")]

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use parking_lot::RwLock;

use crate::sync::{Arc, AtomicPtr, AtomicU64, fence, sleep, spin_loop};

/// A reader's count of guard starts and ends: odd inside a guard.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Epoch(AtomicU64);

static READERS: RwLock<Vec<Arc<Epoch>>> = RwLock::new(Vec::new());

/// A thread's right to translate.
#[derive(Debug)]
pub struct Reader(Arc<Epoch>);

impl Default for Reader {
    fn default() -> Self {
        let epoch = Arc::<Epoch>::default();
        READERS.write().push(Arc::clone(&epoch));
        Self(epoch)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        READERS.write().retain(|epoch| !Arc::ptr_eq(epoch, &self.0));
    }
}

impl Reader {
    /// Starts a batch of translations. Every invalidation waits for it, so it must not block.
    #[inline]
    pub fn enter(&mut self) -> Guard<'_> {
        let epoch = &self.0.0;
        // Release, since `wait_for_guards` may see this store and never the last guard's end.
        epoch.store((epoch.load(Relaxed) + 2) | 1, Release);
        // Pairs with the fence in `wait_for_guards`: it sees this guard, or we see its new pointer.
        fence(SeqCst);
        Guard(epoch)
    }
}

/// Keeps every translation made under it valid.
#[derive(Debug)]
pub struct Guard<'r>(&'r AtomicU64);

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the loads in `wait_for_guards`: our accesses and pins come before its return.
        self.0.store(self.0.load(Relaxed) + 1, Release);
    }
}

fn wait_for_guards() {
    fence(SeqCst);
    for epoch in READERS.read().iter() {
        let seen = epoch.0.load(Acquire);
        wait_until(|| seen % 2 == 0 || epoch.0.load(Acquire) != seen);
    }
}

/// Waits until `value` is the last reference to what it points at.
pub(crate) fn wait_for_pins<T>(value: &Arc<T>) {
    wait_until(|| Arc::strong_count(value) == 1);
    // Pairs with the release by which an `Arc` is dropped.
    fence(Acquire);
}

/// A batch ends within microseconds, unless its poller needs this CPU or waits for a disk.
fn wait_until(done: impl Fn() -> bool) {
    let mut round = 0u64;
    while !done() {
        match round.checked_sub(100) {
            None => spin_loop(),
            Some(sleeps) => sleep(Duration::from_micros((10 + sleeps).min(1000))),
        }
        round += 1;
    }
}

/// An `Option<Arc<T>>` that can be read under a [`Guard`].
#[derive(Debug)]
pub struct Slot<T>(AtomicPtr<T>, PhantomData<Arc<T>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(AtomicPtr::default(), PhantomData)
    }
}

impl<T> Slot<T> {
    /// The present value.
    #[inline]
    pub fn load<'g>(&'g self, _guard: &'g Guard<'_>) -> Option<Seen<'g, T>> {
        NonNull::new(self.0.load(Acquire)).map(|value| Seen(value, PhantomData))
    }

    /// Stores `new`, and returns the old value once no guard can still see it.
    pub fn replace(&self, new: Option<Arc<T>>) -> Option<Arc<T>> {
        let new = new.map_or(ptr::null_mut(), |new| Arc::into_raw(new).cast_mut());
        let old = NonNull::new(self.0.swap(new, AcqRel))?;
        wait_for_guards();
        // SAFETY: it came from `into_raw`, the swap made its count ours, and no reader is left.
        Some(unsafe { Arc::from_raw(old.as_ptr()) })
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Some(value) = NonNull::new(self.0.load(Relaxed)) {
            // SAFETY: it came from `into_raw`, and readers borrow the slot, so there are none.
            drop(unsafe { Arc::from_raw(value.as_ptr()) });
        }
    }
}

/// A value that stays valid while its [`Guard`] lasts.
#[derive(Debug)]
pub struct Seen<'g, T>(NonNull<T>, PhantomData<&'g T>);

impl<T> Clone for Seen<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Seen<'_, T> {}

impl<'g, T> Seen<'g, T> {
    /// The value, for as long as the guard.
    #[inline]
    pub fn get(self) -> &'g T {
        // SAFETY: the slot keeps its count until every guard that could see the value has ended.
        unsafe { self.0.as_ref() }
    }

    /// Keeps the value valid, and its invalidation waiting, for a command that outlasts the guard.
    #[inline]
    pub fn pin(self) -> Arc<T> {
        // SAFETY: it came from `into_raw`, and the slot's own count is still held, as above.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Arc::from_raw(self.0.as_ptr())
        }
    }
}

impl<T> Deref for Seen<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.get()
    }
}
