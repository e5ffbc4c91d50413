//! Recognises a process whose executable or libraries make system calls without libc. Nothing can
//! intercept those, and on a moved descriptor they would fail.
//!
//! The code is found through `/proc/self/maps`. The loader's own list needs the loader's lock, whose
//! holder may be waiting for ours.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::thread::{Pid, gettid};
use rustix::time::{ClockId, clock_gettime};

use crate::instructions::{CONTEXT, has_call_on_descriptor};
use crate::sys;

/// Libraries whose system calls are made only by functions that this one stands in for.
const INTERPOSED: [&str; 6] =
    ["libc.so", "libc-2.", "libpthread", "ld-", "libaio.so", "liburing.so"];
const PIECE: usize = 256 << 10;
/// A search waits until the process has used this much CPU time for each byte, in nanoseconds,
/// which is some twenty times what the search takes.
const CPU_TIME_PER_BYTE: u64 = 5;
/// How long another thread's `dlopen` is taken to need to map its libraries.
const LOADING: Duration = Duration::from_millis(100);

/// Whether files may move.
pub enum Finding {
    UsesLibc,
    NotYetKnown,
    /// They may not, for this reason.
    MayBypassLibc(String),
}

/// An executable mapping of a file.
#[derive(PartialEq)]
struct Mapping {
    addresses: Range<usize>,
    path: String,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let (addresses, rest) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        let path = rest[rest.find('/')?..].into();
        (rest.get(2..3) == Some("x")).then_some(Self { addresses: start?..end?, path })
    }

    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    fn is_exempt(&self) -> bool {
        self.addresses.contains(&(Self::parse as *const ()).addr())
            || INTERPOSED.iter().any(|start| self.name().starts_with(start))
    }

    fn has_call_on_descriptor(&self, buffer: &mut [u8]) -> io::Result<bool> {
        let Range { start, end } = self.addresses;
        for first in (start..end).step_by(PIECE) {
            let (from, last) = ((first - CONTEXT).max(start), (first + PIECE).min(end));
            let code = &mut buffer[..(last + CONTEXT).min(end) - from];
            match sys::read_memory(from, code) {
                Ok(()) if has_call_on_descriptor(code, first - from..last - from) => {
                    return Ok(true);
                }
                // It has been unloaded, or is longer than its file.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => break,
                result => result?,
            }
        }
        Ok(false)
    }
}

/// What is known of the process's code.
pub struct LoadedCode {
    /// The mappings that hold no such call.
    searched: Vec<Mapping>,
    /// Whether those are all that there are.
    is_complete: bool,
    /// The CPU time that the last search was put off until, in nanoseconds.
    not_before: u64,
    /// The threads that may be in `dlopen`, and since when.
    loaders: Vec<(Pid, Instant)>,
}

impl LoadedCode {
    pub const fn new() -> Self {
        Self { searched: Vec::new(), is_complete: false, not_before: 0, loaders: Vec::new() }
    }

    /// The caller is about to load a library.
    pub fn note_dlopen(&mut self) {
        self.forget_loaders();
        self.loaders.push((gettid(), Instant::now()));
        self.is_complete = false;
    }

    /// The caller's own libraries are mapped by now, even if it is in their constructors.
    fn forget_loaders(&mut self) {
        let (this, process) = (gettid(), rustix::process::getpid());
        self.loaders.retain(|(thread, since)| {
            *thread != this && since.elapsed() < LOADING && sys::has_thread(process, *thread)
        });
    }

    /// Searches what has been loaded since the last time. Unless that `is_urgent`, a process that has
    /// not run for long is spared the cost.
    pub fn check(&mut self, is_urgent: bool) -> Finding {
        if self.is_complete {
            return Finding::UsesLibc;
        }
        self.forget_loaders();
        let time = clock_gettime(ClockId::ProcessCPUTime);
        let used = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        let used = if is_urgent { u64::MAX } else { used };
        if !self.loaders.is_empty() || used < self.not_before {
            return Finding::NotYetKnown;
        }
        self.search(used).unwrap_or_else(|error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Finding::NotYetKnown,
            _ => Finding::MayBypassLibc(
                "the program's code cannot be read; see --assume-libc".into(),
            ),
        })
    }

    fn search(&mut self, cpu_time: u64) -> io::Result<Finding> {
        let maps = std::fs::read("/proc/self/maps")?;
        let maps = String::from_utf8_lossy(&maps);
        let is_new = |mapping: &Mapping| !mapping.is_exempt() && !self.searched.contains(mapping);
        let new: Vec<_> = maps.lines().filter_map(Mapping::parse).filter(is_new).collect();
        let bytes: usize = new.iter().map(|mapping| mapping.addresses.len()).sum();
        self.not_before = bytes as u64 * CPU_TIME_PER_BYTE;
        if cpu_time < self.not_before {
            return Ok(Finding::NotYetKnown);
        }
        let mut buffer = vec![0; PIECE + 2 * CONTEXT];
        for mapping in new {
            if mapping.has_call_on_descriptor(&mut buffer)? {
                let name = mapping.name();
                let reason = format!("{name} makes system calls without libc; see --assume-libc");
                return Ok(Finding::MayBypassLibc(reason));
            }
            self.searched.push(mapping);
        }
        self.is_complete = true;
        Ok(Finding::UsesLibc)
    }
}
