//! The queue interface.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use byway::{File, Runtime};

use crate::{Out, count, given, hand_over, negative, status};

/// A queue, and which slots are in flight: asking for their buffers would panic, and abort.
pub struct Queue {
    inner: byway::Queue,
    busy: Box<[bool]>,
}

/// `struct byway_completion`.
#[repr(C)]
pub struct Completion {
    slot: usize,
    result: isize,
}

fn start(
    queue: Option<&mut Queue>,
    slot: usize,
    operation: impl FnOnce(&mut byway::Queue) -> io::Result<()>,
) -> c_int {
    status(|| {
        let queue = given(queue)?;
        operation(&mut queue.inner).map(|()| queue.busy[slot] = true)
    })
}

fn finish(
    queue: Option<&mut Queue>,
    out: Option<&mut MaybeUninit<Completion>>,
    take: impl FnOnce(&mut byway::Queue) -> Option<byway::Completion>,
) -> c_int {
    given(queue.zip(out)).map_or_else(negative, |(queue, out)| {
        let Some(done) = take(&mut queue.inner) else { return 0 };
        queue.busy[done.slot] = false;
        out.write(Completion { slot: done.slot, result: count(done.result) });
        1
    })
}

/// [`Runtime::queue`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_new(
    runtime: Option<&Runtime>,
    depth: usize,
    buffer_len: usize,
    out: Out<Queue>,
) -> c_int {
    hand_over(out, || {
        let inner = given(runtime)?.queue(depth, buffer_len)?;
        Ok(Queue { inner, busy: vec![false; depth].into() })
    })
}

/// Drops a queue.
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_free(_: Option<Box<Queue>>) {}

/// [`byway::Queue::buffer_mut`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_buffer(queue: Option<&mut Queue>, slot: usize) -> *mut u8 {
    let free = queue.filter(|queue| queue.busy.get(slot) == Some(&false));
    free.map_or(std::ptr::null_mut(), |queue| queue.inner.buffer_mut(slot).as_mut_ptr())
}

/// [`byway::Queue::read`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_read(
    queue: Option<&mut Queue>,
    slot: usize,
    file: Option<&File>,
    len: usize,
    offset: u64,
) -> c_int {
    start(queue, slot, |queue| queue.read(slot, given(file)?, offset, len))
}

/// [`byway::Queue::write`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_write(
    queue: Option<&mut Queue>,
    slot: usize,
    file: Option<&File>,
    len: usize,
    offset: u64,
) -> c_int {
    start(queue, slot, |queue| queue.write(slot, given(file)?, offset, len))
}

/// [`byway::Queue::sync_data`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_fdatasync(
    queue: Option<&mut Queue>,
    slot: usize,
    file: Option<&File>,
) -> c_int {
    start(queue, slot, |queue| queue.sync_data(slot, given(file)?))
}

/// [`byway::Queue::sync_data_after`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byway_queue_fdatasync_after(
    queue: Option<&mut Queue>,
    slot: usize,
    file: Option<&File>,
    after: *const usize,
    count: usize,
) -> c_int {
    start(queue, slot, |queue| {
        let after = match count {
            0 => &[],
            _ if after.is_null() || count > byway::Queue::MAX_DEPTH => given(None)?,
            // SAFETY: the header asks for `count` slots.
            _ => unsafe { std::slice::from_raw_parts(after, count) },
        };
        queue.sync_data_after(slot, given(file)?, after)
    })
}

/// [`byway::Queue::descriptor`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_fd(queue: Option<&mut Queue>) -> c_int {
    given(queue).and_then(|it| Ok(it.inner.descriptor()?.as_raw_fd())).unwrap_or_else(negative)
}

/// [`byway::Queue::wait_timeout`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_wait_timeout(
    queue: Option<&mut Queue>,
    out: Option<&mut MaybeUninit<Completion>>,
    nanoseconds: u64,
) -> c_int {
    finish(queue, out, |queue| queue.wait_timeout(Duration::from_nanos(nanoseconds)))
}

/// [`byway::Queue::submit`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_submit(queue: Option<&mut Queue>) -> c_int {
    status(|| given(queue).map(|queue| queue.inner.submit()))
}

/// [`byway::Queue::poll`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_poll(
    queue: Option<&mut Queue>,
    out: Option<&mut MaybeUninit<Completion>>,
) -> c_int {
    finish(queue, out, byway::Queue::poll)
}

/// [`byway::Queue::wait`].
#[unsafe(no_mangle)]
pub extern "C" fn byway_queue_wait(
    queue: Option<&mut Queue>,
    out: Option<&mut MaybeUninit<Completion>>,
) -> c_int {
    finish(queue, out, byway::Queue::wait)
}
