//! The process's lanes. A call borrows any free one, so there are only as many as have been in use
//! at once, and a signal handler never waits for the lane of the call that it interrupted.

use std::cell::Cell;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use crate::link::{Lane, Link};

use crate::policy::Sampler;

/// A lane, and which of its calls to time.
pub type Held = Option<(Lane, Sampler)>;

#[repr(align(128))]
struct Place(Mutex<Held>);

static PLACES: [Place; 256] = [const { Place(Mutex::new(None)) }; 256];
/// How many places have ever had a lane.
static END: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LAST: Cell<usize> = const { Cell::new(0) };
}

/// A free lane, if there is one: by preference the one in this core's cache.
#[inline]
pub fn take() -> Option<MutexGuard<'static, Held>> {
    let take = |index: usize| PLACES[index].0.try_lock().ok().filter(|held| held.is_some());
    take(LAST.get())
        .or_else(|| (0..END.load(Relaxed)).find_map(|at| take(at).inspect(|_| LAST.set(at))))
}

fn idle() -> impl Iterator<Item = MutexGuard<'static, Held>> {
    PLACES[..END.load(Relaxed)].iter().filter_map(|place| place.0.try_lock().ok())
}

/// Makes sure that a lane is free.
pub fn provide(link: &Link) -> io::Result<()> {
    drop_dead();
    if take().is_some() {
        return Ok(());
    }
    let empty = |(index, place): (usize, &'static Place)| {
        Some((index, place.0.try_lock().ok().filter(|held| held.is_none())?))
    };
    let (index, mut held) =
        PLACES.iter().enumerate().find_map(empty).ok_or(io::ErrorKind::QuotaExceeded)?;
    *held = Some((link.lane()?, Sampler::default()));
    END.fetch_max(index + 1, Relaxed);
    Ok(())
}

pub fn drop_dead() {
    idle().for_each(|mut held| drop(held.take_if(|(lane, _)| !lane.is_alive())));
}

/// For a forked child. The places that other threads held stay locked.
pub fn forget_all() {
    idle().for_each(|mut held| std::mem::forget(held.take()));
}
