//! The guard: BPF programs that refuse, with `ETXTBSY`, what would free a leased file's blocks
//! without breaking the lease.
//!
//! | Way round the lease | Hook |
//! |---|---|
//! | A size change through an overlay, by the NFS server, or by an open with access mode 3 and `O_TRUNC` that a new lease overtakes | `inode_setattr` |
//! | `FIDEDUPERANGE` into a descriptor of access mode 3, which neither reads nor writes | `file_permission` |
//! | Any use of the file once a dead daemon's lease has expired, with its writes still in flight | those, `mmap_file` and `file_ioctl` |
//!
//! A call may pass its hook just before the file is protected. A size change holds the inode's lock
//! from the hook to its end, so the daemon waits for that lock. A deduplication does not, and its
//! caller can arrange to wait in between for as long as it likes. So the hook counts those calls,
//! and a file with a new count is protected only after a moment at which no thread on the machine
//! was inside `FIDEDUPERANGE`. The same goes for every file until the first such moment.
//!
//! The pollers' rings hold the programs' links as they hold the leased files, so both outlast a dead
//! daemon's writes. A file's protection then ends at the last close of the daemon's description.

mod bpf;
mod load;

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, fstat, major, minor};
use rustix::io::Errno;

/// An offset past the end of every file.
const PAST_THE_END: u64 = i64::MAX as u64 - 1;

/// The loaded guard. Nothing is pinned, so it leaves the kernel with its last descriptor.
#[derive(Debug)]
pub struct Guard {
    programs: load::Programs,
    /// Each protected descriptor's key, since `fstat` fails once XFS has shut down.
    keys: Mutex<HashMap<RawFd, [[u8; 8]; 2]>>,
    /// For each count in the map `dedupes`, how many of those calls are known to have ended.
    ended_dedupes: Vec<AtomicU64>,
    /// Whether every deduplication that began before the guard has ended.
    older_dedupes_ended: AtomicBool,
}

impl Guard {
    /// Loads the guard, or says why this machine does not take it.
    pub fn load() -> io::Result<Self> {
        let programs = load::load()?;
        Ok(Self {
            keys: Mutex::default(),
            ended_dedupes: (0..programs.dedupes.entries).map(|_| AtomicU64::new(0)).collect(),
            older_dedupes_ended: AtomicBool::new(false),
            programs,
        })
    }

    /// How it is attached to the kernel's security hooks.
    pub fn method(&self) -> &'static str {
        self.programs.method
    }

    /// The descriptors that keep the guard in force.
    pub(crate) fn links(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.programs.links.iter().map(AsFd::as_fd)
    }

    /// Pins the blocks of a file until [`Self::release`]. `file` is the readable description that
    /// holds the lease. Call it before reading the extents, and for one file from one thread at a time.
    ///
    /// Fails with [`io::ErrorKind::ResourceBusy`] while an earlier deduplication may still move
    /// them, which takes a file system with `reflink`.
    pub(crate) fn protect(&self, file: BorrowedFd<'_>, reflink: bool) -> io::Result<()> {
        let status = fstat(file)?;
        // `struct inode_id`, whose device is a `dev_t` as the kernel encodes it.
        let device = u64::from(major(status.st_dev)) << 20 | u64::from(minor(status.st_dev));
        let key = [device, status.st_ino].map(u64::to_ne_bytes);
        self.programs.protected.insert(key.as_flattened(), 0)?;
        self.keys.lock().insert(file.as_raw_fd(), key);
        // Any ioctl shows the description to the `file_ioctl` hook.
        rustix::fs::ioctl_getflags(file)
            .map_err(io::Error::from)
            .and_then(|_| self.await_earlier_calls(file, status.st_ino, reflink))
            .inspect_err(|_| self.release(file))
    }

    /// Lets a file's blocks move again. Call it before releasing the lease.
    pub(crate) fn release(&self, file: BorrowedFd<'_>) {
        let key = self.keys.lock().remove(&file.as_raw_fd());
        if let Some(key) = key {
            // The key is in the map, so this cannot fail.
            let _ = self.programs.protected.remove(key.as_flattened());
        }
    }

    /// Succeeds once no call that passed a hook before the file was protected can still change it.
    fn await_earlier_calls(
        &self,
        file: BorrowedFd<'_>,
        inode: u64,
        reflink: bool,
    ) -> io::Result<()> {
        // ext4 takes the inode's lock to seek for data, and XFS to read.
        match rustix::fs::seek(file, SeekFrom::Data(PAST_THE_END)) {
            Ok(_) | Err(Errno::NXIO) => {}
            Err(errno) => return Err(errno.into()),
        }
        rustix::io::pread(file, &mut [0], PAST_THE_END)?;
        if !reflink {
            return Ok(());
        }
        // The partner of the addition in the `file_permission` hook: either a concurrent call sees
        // the file protected, or the lookup sees its count.
        fence(Ordering::SeqCst);
        let bucket = (inode % self.ended_dedupes.len() as u64) as u32;
        let count = self.programs.dedupes.get(&bucket.to_ne_bytes())?;
        let ended = &self.ended_dedupes[bucket as usize];
        if ended.load(Ordering::Acquire) >= count
            && self.older_dedupes_ended.load(Ordering::Acquire)
        {
            return Ok(());
        }
        if bpf::iterate(&self.programs.find_dedupes)?.read_to_end(&mut Vec::new())? > 0 {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        ended.fetch_max(count, Ordering::Release);
        self.older_dedupes_ended.store(true, Ordering::Release);
        Ok(())
    }
}
