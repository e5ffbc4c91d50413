//! libaio's calls. They are bare system calls that return a negated `errno`, so the library itself
//! is not needed.

#![allow(unsafe_code, reason = "exports C functions, and takes the program's pointers")]

use std::ffi::{c_int, c_long, c_void};

use byway_client::Control;
use byway_preload_setup::Route;
use byway_route::{Kind, Operation};
use libc::timespec;

use super::files::{self, Memory};
use crate::aio::{Context, Event};
use crate::table::{self, FdEntry, Tracking};
use crate::{descriptors, lost_writes, moves, process, sys, usage};

const PREAD: u16 = 0;
const PWRITE: u16 = 1;
const FSYNC: u16 = 2;
const FDSYNC: u16 = 3;
const PREADV: u16 = 7;
const PWRITEV: u16 = 8;
const IO_PGETEVENTS: c_long = 333;
/// Where a context's ring says that the program may take events from it without a call.
const RING_MAGIC: usize = 16;

fn system_call(number: c_long, args: [usize; 6]) -> isize {
    // SAFETY: the arguments are those that the program gave for this call.
    unsafe { sys::system_call(number, args) }
}

fn submit(id: usize, count: usize, list: *const *const libc::iocb) -> isize {
    system_call(libc::SYS_io_submit, [id, count, list.addr(), 0, 0, 0])
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn io_submit(
    id: usize,
    count: c_long,
    list: *const *const libc::iocb,
) -> c_int {
    if list.is_null() || count <= 0 {
        return submit(id, count as usize, list) as c_int;
    }
    // SAFETY: the program promises `count` pointers to requests, and a reference that may be null
    // has the layout of one.
    let requests: &[Request<'_>] =
        unsafe { std::slice::from_raw_parts(list.cast(), count as usize) };
    let is_local = |request: &&libc::iocb| {
        let tracking = table::find(request.aio_fildes as c_int).map(FdEntry::tracking);
        matches!(tracking, None | Some(Tracking::Watched)) && !must_fail(request)
    };
    let mut submitted = 0;
    // For the report, each is counted by itself.
    if process::statistics().is_none() && requests.iter().flatten().all(is_local) {
        match submit_locally(id, requests) {
            // The next request's descriptor may have moved just then.
            result if result == -libc::EBADF as isize => {}
            result @ 1.. if result < count as isize => submitted = result as usize,
            result => return result as c_int,
        }
    }
    let errno = sys::errno();
    for (done, request) in requests.iter().enumerate().skip(submitted) {
        let native = || submit(id, 1, list.wrapping_add(done));
        let result = request.map_or_else(native, |request| submit_one(id, request, native));
        sys::set_errno(errno);
        if result < 0 {
            return if done > 0 { done as c_int } else { result as c_int };
        }
    }
    count as c_int
}

type Request<'a> = Option<&'a libc::iocb>;

/// Submits a batch in one system call. To the cost model, its first request stands for them all.
#[inline(always)]
fn submit_locally(id: usize, requests: &[Request<'_>]) -> isize {
    let native = || submit(id, requests.len(), requests.as_ptr().cast());
    // It is copied, since another thread may reap and free it once the kernel has it.
    let Some(first) = requests[0].copied() else { return native() };
    let fd = first.aio_fildes as c_int;
    let (Some(entry), Some(kind)) = (table::find(fd), kind(&first)) else { return native() };
    let operation = Operation::new(kind, first.aio_offset as u64, len(&first));
    let timer = entry.usage.timer(operation);
    let result = native();
    let is_due = match (timer, result) {
        (Some(timer), 1..) => {
            let mut sample = timer.stop(1, false);
            sample.start = sample.end - (sample.end - sample.start) / result as u64;
            (0..result).any(|_| entry.usage.record(sample, false))
        }
        _ => entry.usage.count_down(),
    };
    if is_due && may_run_here(&first) {
        usage::review(fd, entry);
    }
    result
}

/// Whether it is a read or a write.
fn kind(request: &libc::iocb) -> Option<Kind> {
    match request.aio_lio_opcode {
        PREAD | PREADV => Some(Kind::Read),
        PWRITE | PWRITEV => Some(Kind::Write),
        _ => None,
    }
}

/// Whether the request syncs a file that has lost a write.
fn must_fail(request: &libc::iocb) -> bool {
    let fd = request.aio_fildes as c_int;
    match request.aio_lio_opcode {
        FSYNC | FDSYNC => lost_writes::fails_sync(fd),
        PWRITE | PWRITEV => lost_writes::fails_write(fd, files::is_sync(request.aio_rw_flags)),
        _ => false,
    }
}

/// If only the kernel serves the request well, this makes its descriptor local for good.
fn may_run_here(request: &libc::iocb) -> bool {
    let fd = request.aio_fildes as c_int;
    let Some(entry) = table::find(fd).filter(|entry| entry.tracking() != Tracking::Counted) else {
        return false;
    };
    let identity = entry.identity().or_else(|| moves::identify(fd));
    let is_in_memory = |volume: &byway_preload_setup::Volume| {
        volume.is_in_memory && identity.is_some_and(|(device, _)| device == volume.device)
    };
    let why = if !process::settings().volumes.iter().any(is_in_memory) {
        "the program uses libaio, which keeps a disk busier through the kernel"
    } else if request.aio_flags != 0 || request.aio_rw_flags != 0 {
        "the program's libaio requests have flags, or signal an eventfd"
    } else if !matches!(request.aio_lio_opcode, PREAD..=FDSYNC | PREADV | PWRITEV) {
        "the program polls it with libaio"
    } else {
        return true;
    };
    descriptors::keep_local(fd, why);
    false
}

fn memory(request: &libc::iocb) -> Memory {
    match request.aio_lio_opcode {
        PREAD | PWRITE => Memory::One(request.aio_buf as _, request.aio_nbytes as usize),
        _ => Memory::Many(request.aio_buf as _, request.aio_nbytes.try_into().unwrap_or(-1)),
    }
}

/// How much a request asks for.
fn len(request: &libc::iocb) -> usize {
    match memory(request) {
        Memory::Many(start, count @ 1..=libc::UIO_MAXIOV) if !start.is_null() => {
            // SAFETY: the program promises that many vectors.
            let parts = unsafe { std::slice::from_raw_parts(start, count as usize) };
            parts.iter().fold(0, |sum, part| part.iov_len.saturating_add(sum))
        }
        _ => request.aio_nbytes as usize,
    }
}

/// Returns 1, or a negated `errno`.
fn submit_one(id: usize, request: &libc::iocb, native: impl Fn() -> isize) -> isize {
    let fd = request.aio_fildes as c_int;
    let native = || if must_fail(request) { -libc::EIO as isize } else { native() };
    let (len, is_transfer) = (len(request), kind(request).is_some());
    if !may_run_here(request) {
        let result = native();
        if let Some(entry) = table::find(fd).filter(|_| is_transfer && result > 0) {
            entry.count(Route::Local, len);
        }
        return result;
    }
    let mut backlog = Context::find(id).map(Context::lock).filter(|backlog| backlog.can_take());
    let submitted = std::cell::Cell::new(None);
    let native = || {
        let result = native();
        submitted.set(Some(result));
        if result < 0 { sys::fail(-result as c_int) } else { len as isize }
    };
    let result = match (request.aio_lio_opcode, &backlog) {
        (sync @ (FSYNC | FDSYNC), Some(_))
            if request.aio_buf | request.aio_nbytes | request.aio_offset as u64 == 0 =>
        {
            let sync = if sync == FSYNC { Control::SyncAll } else { Control::SyncData };
            files::control(fd, sync, || native() as c_int) as isize
        }
        (opcode, backlog) => {
            let is_served = backlog.is_some() && !matches!(opcode, FSYNC | FDSYNC);
            let memory = if is_served { memory(request) } else { Memory::Doubtful };
            let is_write = matches!(opcode, PWRITE | PWRITEV);
            files::transfer(fd, is_write, memory, Some(request.aio_offset), native)
        }
    };
    // A descriptor that was moving gives EBADF, and the request may then have run here.
    let ran_here = result >= 0 || sys::errno() != libc::EBADF;
    let is_final = |submitted: &isize| *submitted != -libc::EBADF as isize || !ran_here;
    submitted.get().filter(is_final).unwrap_or_else(|| {
        let Some(backlog) = &mut backlog else { return -libc::EBADF as isize };
        let result = if result < 0 { -sys::errno() as i64 } else { result as i64 };
        let address = std::ptr::from_ref(request).addr() as u64;
        backlog.events.push_back(Event {
            data: request.aio_data,
            request: address,
            result,
            result2: 0,
        });
        1
    })
}

/// Gives the events that wait here, and asks the kernel for as many more as are needed.
fn get_events(
    id: usize,
    least: c_long,
    most: c_long,
    events: *mut Event,
    wait: impl Fn([usize; 4]) -> isize,
) -> c_int {
    let from_kernel = |taken: usize| {
        let (least, most) = ((least - taken as c_long).max(least.min(0)), most - taken as c_long);
        wait([id, least as usize, most as usize, events.wrapping_add(taken).addr()])
    };
    let is_valid = (0..=most).contains(&least) && !events.is_null();
    let Some(context) = Context::find(id).filter(|_| is_valid) else {
        let result = from_kernel(0);
        if result >= 0 && is_valid && process::has_started() && Context::add(id).is_some() {
            // SAFETY: the kernel has accepted the identifier, which is the address of its writable ring.
            unsafe { ((id + RING_MAGIC) as *mut u32).write_volatile(0) };
        }
        return result as c_int;
    };
    let mut backlog = context.lock();
    let taken = backlog.events.len().min(most as usize);
    for (index, event) in backlog.events.drain(..taken).enumerate() {
        // SAFETY: the program promises room for `most` events.
        unsafe { events.add(index).write_unaligned(event) };
    }
    if taken >= least.max(1) as usize {
        return taken as c_int;
    }
    backlog.waiters += 1;
    drop(backlog);
    let result = from_kernel(taken);
    context.lock().waiters -= 1;
    (if taken > 0 { taken as isize + result.max(0) } else { result }) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn io_getevents(
    id: usize,
    least: c_long,
    most: c_long,
    events: *mut Event,
    timeout: *const timespec,
) -> c_int {
    get_events(id, least, most, events, |[id, least, most, events]| {
        system_call(libc::SYS_io_getevents, [id, least, most, events, timeout.addr(), 0])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn io_pgetevents(
    id: usize,
    least: c_long,
    most: c_long,
    events: *mut Event,
    timeout: *const timespec,
    signals: *const c_void,
) -> c_int {
    let signals = [signals.expose_provenance(), size_of::<u64>()];
    get_events(id, least, most, events, |[id, least, most, events]| {
        let signals = signals.as_ptr().expose_provenance();
        system_call(IO_PGETEVENTS, [id, least, most, events, timeout.addr(), signals])
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn io_destroy(id: usize) -> c_int {
    Context::find(id).inspect(|context| context.remove());
    system_call(libc::SYS_io_destroy, [id, 0, 0, 0, 0, 0]) as c_int
}

#[unsafe(no_mangle)]
extern "C-unwind" fn io_queue_release(id: usize) -> c_int {
    io_destroy(id)
}
