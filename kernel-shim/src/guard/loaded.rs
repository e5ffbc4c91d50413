//! Loads `bpf/guard.bpf.c` and keeps its sets of files.

use std::fs;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use libbpf_rs::{Iter, Link, MapCore, MapFlags, MapHandle, ObjectBuilder};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.bpf.o"));
const MEMBER: [u8; 8] = 1u64.to_ne_bytes();
/// The inode number of the first PID namespace, `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The loaded guard. Nothing is pinned, so it leaves the kernel with its last descriptor.
#[derive(Debug)]
pub struct Guard {
    hook: Link,
    _truncation_hook: Link,
    dedupers: Link,
    published: MapHandle,
    touched: MapHandle,
    /// Whether every deduplication that began before the guard has ended.
    settled: AtomicBool,
}

impl Guard {
    /// Loads the guard, or says why this machine does not take it.
    pub fn load() -> io::Result<Self> {
        // The kernel attaches LSM programs even when it will never call them.
        let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap_or_default();
        if !modules.trim().split(',').any(|name| name == "bpf") {
            return Err(io::Error::other(
                "/sys/kernel/security/lsm does not list bpf; mount securityfs, or add it to `lsm=`",
            ));
        }
        if fs::metadata("/proc/self/ns/pid")?.ino() != HOST_PID_NAMESPACE {
            return Err(io::Error::other("a PID namespace hides the other threads"));
        }
        Self::attach()
            .map_err(|error| io::Error::other(format!("the kernel refused it: {error:#}")))
    }

    fn attach() -> libbpf_rs::Result<Self> {
        libbpf_rs::set_print(Some((libbpf_rs::PrintLevel::Warn, |_, message| {
            tracing::debug!("{}", message.trim_end());
        })));
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        let link = |name| {
            let program = object.progs_mut().find(|program| program.name() == name);
            program.expect("the object defines it").attach()
        };
        let map = |name| {
            let map = object.maps().find(|map| map.name() == name);
            MapHandle::try_from(&map.expect("the object defines it"))
        };
        Ok(Self {
            hook: link("byway_guard")?,
            _truncation_hook: link("byway_truncate")?,
            dedupers: link("byway_dedupers")?,
            published: map("published")?,
            touched: map("touched")?,
            settled: AtomicBool::new(false),
        })
    }

    /// Pins the blocks of a leased file until [`Self::release`]. Call it before reading the
    /// extents, and for one file from one thread at a time.
    ///
    /// Fails with [`io::ErrorKind::ResourceBusy`] while an earlier deduplication may still move
    /// them, which takes a file system with `reflink`.
    pub(crate) fn protect(&self, file: BorrowedFd<'_>, reflink: bool) -> io::Result<()> {
        let result = match self.publish(&key(file), reflink) {
            Ok(true) => return Ok(()),
            Ok(false) => Err(io::ErrorKind::ResourceBusy.into()),
            Err(error) => Err(io::Error::other(error)),
        };
        self.release(file);
        result
    }

    /// Lets a file's blocks move again.
    pub(crate) fn release(&self, file: BorrowedFd<'_>) {
        // It fails only for a file that was not protected.
        let _ = self.published.delete(&key(file));
    }

    /// Adds a file to the published set, and tells whether no earlier call can still change it.
    fn publish(&self, key: &[u8], reflink: bool) -> libbpf_rs::Result<bool> {
        self.published.update(key, &MEMBER, MapFlags::ANY)?;
        // The partner of the exchange in the BPF program: either a concurrent call sees the file
        // published, or the lookup sees it touched.
        fence(Ordering::SeqCst);
        if !reflink {
            return Ok(true);
        }
        let touched = self.touched.lookup(key, MapFlags::ANY)?.is_some();
        if !touched && self.settled.load(Ordering::Acquire) {
            return Ok(true);
        }
        if Iter::new(&self.dedupers)?.read_to_end(&mut Vec::new())? > 0 {
            return Ok(false);
        }
        self.settled.store(true, Ordering::Release);
        if touched {
            self.touched.delete(key)?;
        }
        Ok(true)
    }
}

/// The descriptor that keeps the guard in force.
impl AsFd for Guard {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.hook.as_fd()
    }
}

/// The kernel finds an inode's entry by any descriptor for it.
fn key(file: BorrowedFd<'_>) -> [u8; 4] {
    file.as_raw_fd().to_ne_bytes()
}
