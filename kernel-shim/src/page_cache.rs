//! Getting a range of a file out of the page cache, and knowing that it is out.

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_os::page_cache::{CacheStat, cachestat};
use rustix::fs::{Advice, fadvise};
use rustix::io::Result;

/// The offset and length that system calls take for `range`, where zero means the rest.
fn arguments(range: &Range<u64>) -> (u64, u64) {
    (range.start, if range.end > i64::MAX as u64 { 0 } else { range.end - range.start })
}

fn stat(file: BorrowedFd<'_>, range: &Range<u64>) -> Result<CacheStat> {
    let (offset, len) = arguments(range);
    cachestat(file, offset, len)
}

/// Whether the range has some bytes, and all of their pages are in the cache.
pub fn holds(file: BorrowedFd<'_>, range: &Range<u64>) -> bool {
    let page = rustix::param::page_size() as u64;
    let wanted = range.end.div_ceil(page) - range.start / page;
    !range.is_empty() && stat(file, range).is_ok_and(|pages| pages.cached >= wanted)
}

/// How many bytes of the range have yet to reach their blocks.
pub fn unwritten_bytes(file: BorrowedFd<'_>, range: &Range<u64>) -> Result<u64> {
    stat(file, range)
        .map(|pages| (pages.dirty + pages.under_writeback) * rustix::param::page_size() as u64)
}

/// Writes the range's dirty pages to their blocks. An error is reported only once, to us.
pub fn write_back(file: BorrowedFd<'_>, range: &Range<u64>) -> Result<()> {
    let (offset, len) = arguments(range);
    crate::sys::fs::write_back(file, offset, len)
}

/// Drops the range's clean pages, trying for up to `timeout` while some are locked or in
/// use. Returns whether none is left: the drop itself fails silently.
pub fn evict(file: BorrowedFd<'_>, range: &Range<u64>, timeout: Duration) -> Result<bool> {
    let ((offset, len), start) = (arguments(range), Instant::now());
    for attempt in 0.. {
        let pages = stat(file, range)?;
        // The drop also forgets pages that were reclaimed, which every later count would walk.
        if pages.cached == 0 && (attempt > 0 || pages.evicted == 0) {
            break;
        } else if attempt > 0 && start.elapsed() >= timeout {
            return Ok(false);
        } else if attempt > 0 {
            std::thread::sleep(Duration::from_micros(50 << attempt.min(6)));
        }
        fadvise(file, offset, NonZeroU64::new(len), Advice::DontNeed)?;
    }
    Ok(true)
}
