//! Windows that are not attached, which keep the memory of a read cache until its file moves.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;

use byway_client::{Urgency, Window};

use crate::moves::{self, Candidate};
use crate::process::{Process, exclusive};
use crate::sys::borrow;
use crate::table::{FdEntry, Tracking};

fn key(entry: &FdEntry) -> usize {
    std::ptr::from_ref(entry).addr()
}

/// Has a watched descriptor's cache given memory. Returns whether there is nothing more to wait for.
pub fn reserve(process: &mut Process, fd: RawFd, entry: &FdEntry, candidate: &Candidate) -> bool {
    if !process.reservations.contains_key(&key(entry)) {
        let Ok(session) = moves::prepare(process, candidate) else { return true };
        // Another thread that closes the descriptor stops watching it, and then looks at this.
        entry.usage.has_reservation.store(true, SeqCst);
        let open = || Window::open(&session, borrow(fd), candidate.flags, Urgency::Optional);
        let Some(Ok(Ok(window))) = (entry.tracking() == Tracking::Watched).then(open) else {
            return true;
        };
        process.reservations.insert(key(entry), window);
    }
    process.reservations.get(&key(entry)).is_none_or(Window::reserve_cache)
}

/// Ends a descriptor's reservation, if it has one. Its own description hears of any lost write.
pub fn end(process: &mut Process, entry: &FdEntry) {
    if entry.usage.has_reservation.swap(false, SeqCst)
        && let Some(window) = process.reservations.remove(&key(entry))
    {
        let _ = window.close();
    }
}

/// The same for a caller without the lock, which has just stopped watching the descriptor.
#[inline]
pub fn end_unlocked(entry: &FdEntry) {
    if entry.usage.has_reservation.load(SeqCst) {
        exclusive(|process| end(process, entry));
    }
}
