//! An open file, with the methods of [`std::fs::File`].

pub(crate) mod binding;
mod chain;
mod disk;
mod growth;
mod transfer;

use std::fs::{self, FileTimes, Metadata, Permissions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::{Duration, SystemTime};

use byway_nvme::control::{Cause, Reason, Route};
use byway_nvme::descriptor::proc_path;
use byway_nvme::spec::Command;
use byway_nvme::vendor::{self, Handle};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

use self::binding::Binding;
pub use self::binding::Server;
use self::growth::Growth;
use crate::Runtime;
use crate::blocking::{BUFFER, Blocking};
use crate::channel::Failure;

/// An open file. It gives the results that a [`std::fs::File`] would, on any [`Route`].
///
/// Positional I/O comes from [`FileExt`](std::os::unix::fs::FileExt). Any number of threads may use
/// one file at once, each through a queue of its own.
#[derive(Debug)]
pub struct File(Arc<Description>);

/// What a file shares with its clones.
#[derive(Debug)]
struct Description {
    /// First, so that its thread has ended when the file closes.
    growth: Growth,
    kind: Kind,
    flags: OFlags,
    /// The position of a bound file. A plain one's is the kernel's.
    position: Mutex<u64>,
    /// Whether it has been written since mtime was last brought up to date.
    written: AtomicBool,
    /// The `errno` of a lost write, which every later sync repeats; zero if there was none.
    failure: AtomicI32,
}

#[derive(Debug)]
enum Kind {
    /// A file that can never leave the local route.
    Plain(fs::File, Reason),
    Bound(Arc<Binding>),
}

impl File {
    pub(crate) fn adopt(runtime: &Runtime, file: fs::File) -> io::Result<Self> {
        // Only here does the kernel say whether this very description holds a lock.
        let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()));
        Self::new(runtime, file, info.is_ok_and(|info| info.contains("\nlock:")))
    }

    pub(crate) fn new(runtime: &Runtime, mut file: fs::File, locked: bool) -> io::Result<Self> {
        let (flags, metadata, mut position) =
            (rustix::fs::fcntl_getfl(&file)?, file.metadata()?, 0);
        let servable = |file: &fs::File| {
            let file_system = rustix::fs::fstatfs(file).map(|status| status.f_type);
            metadata.is_file()
                && !flags.contains(OFlags::PATH)
                && matches!(file_system, Ok(libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC))
        };
        let kind = if !runtime.can_connect() {
            Kind::Plain(file, Reason::NoDaemon)
        } else if flags & (OFlags::ACCMODE | OFlags::APPEND) == OFlags::WRONLY | OFlags::APPEND {
            Kind::Plain(file, Reason::AppendOnly)
        } else if !servable(&file) {
            Kind::Plain(file, Cause::NotRegular.into())
        } else {
            position = file.stream_position()?;
            Kind::Bound(Binding::new(runtime, file, flags, &metadata, locked)?.into())
        };
        let growth = Growth::default();
        // The kernel has rules of its own for those.
        if flags.contains(OFlags::DIRECT) {
            growth.forbid();
        }
        Ok(Self(Arc::new(Description {
            growth,
            kind,
            flags,
            position: position.into(),
            written: false.into(),
            failure: 0.into(),
        })))
    }

    /// How the file's reads and writes reach its blocks, after a try for the direct route. This asks
    /// the daemon, so keep it off hot paths.
    pub fn route(&self) -> Route {
        match &self.0.kind {
            Kind::Plain(_, reason) => Route::Kernel(reason.clone()),
            Kind::Bound(binding) => binding.route(),
        }
    }

    /// Another handle to the same open file, which shares its position and locks.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(self.share())
    }

    /// Leaves Byway: an ordinary descriptor of the file, at the same position.
    pub fn into_std(self) -> io::Result<fs::File> {
        let binding = match &self.0.kind {
            Kind::Plain(file, _) => return file.try_clone(),
            Kind::Bound(binding) => binding,
        };
        let shared = binding.go_local(Reason::OpenElsewhere { process: None }, Duration::ZERO)?;
        let position = *self.0.position.lock();
        // With no clone left, no descriptor is closed, which would drop the process's record locks.
        drop(self);
        let mut file = Arc::try_unwrap(shared).or_else(|shared| shared.try_clone())?;
        file.seek(SeekFrom::Start(position))?;
        Ok(file)
    }

    /// Truncates or extends the file, as [`std::fs::File::set_len`].
    pub fn set_len(&self, size: u64) -> io::Result<()> {
        if !self.is_writable() {
            return Err(Errno::INVAL.into());
        }
        self.control(vendor::RESIZE, size, 0, 0, |file| file.set_len(size))
    }

    /// `fallocate(2)`, with any mode that the file system has.
    pub fn fallocate(&self, mode: i32, offset: u64, len: u64) -> io::Result<()> {
        let (offset_fits, len_fits) = (i64::try_from(offset).ok(), i64::try_from(len).ok());
        if offset_fits.zip(len_fits).is_some_and(|(offset, len)| offset.checked_add(len).is_none())
        {
            return Err(Errno::FBIG.into());
        }
        let flags = FallocateFlags::from_bits_retain(mode as u32);
        let local = |file: &fs::File| Ok(rustix::fs::fallocate(file, flags, offset, len)?);
        // A command is sent again if the daemon dies under it, and these two must not run twice.
        let shifts =
            flags.intersects(FallocateFlags::COLLAPSE_RANGE | FallocateFlags::INSERT_RANGE);
        // The kernel has several errors for a read-only file, depending on the arguments.
        if shifts || !self.is_writable() {
            return self.locally(local);
        }
        self.control(vendor::ALLOCATE, offset, len, mode as u32, local)
    }

    /// Reserves blocks for a range, growing the file if need be. They read as zeros, and the first
    /// write to each goes through the file system; see [`preallocate_written`](Self::preallocate_written).
    pub fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(0, offset, len)
    }

    /// Frees a range's blocks. It then reads as zeros, and the size stays as it is.
    pub fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, offset, len)
    }

    /// Grows the file to `size` with zeros that are really written, and syncs it, so that later
    /// writes there and their syncs stay on the direct route. It suits a write-ahead log. What the
    /// file already holds is untouched.
    pub fn preallocate_written(&self, size: u64) -> io::Result<()> {
        if !self.is_writable() {
            return Err(Errno::BADF.into());
        }
        self.control(vendor::PREALLOCATE_WRITTEN, size, 0, 0, |file| {
            let zeros = byway_nvme::memory::SharedMemory::private(BUFFER)?;
            while let Some(missing @ 1..) = size.checked_sub(file.metadata()?.len()) {
                // Appending cannot overwrite what another process has just appended.
                let zeros = zeros.view().slice(0, missing.min(BUFFER as u64) as usize);
                zeros.write_to_file(file, 0, rustix::io::ReadWriteFlags::APPEND)?;
            }
            file.sync_all()
        })
    }

    /// Makes the file's data durable, as [`std::fs::File::sync_data`]. Once a write or a sync has
    /// failed, every sync fails until the file is opened again.
    pub fn sync_data(&self) -> io::Result<()> {
        self.synced(self.control(vendor::SYNC, 0, 0, 0, fs::File::sync_data))
    }

    /// As [`sync_data`](Self::sync_data), and for all metadata too.
    pub fn sync_all(&self) -> io::Result<()> {
        self.synced(self.control(vendor::SYNC, 0, 0, vendor::SYNC_ALL, fs::File::sync_all))
    }

    /// The file's metadata. Its mtime covers this handle's writes; another process's direct writes
    /// show once that process has synced or closed the file.
    pub fn metadata(&self) -> io::Result<Metadata> {
        if self.0.written.swap(false, Relaxed) {
            self.control(vendor::STAMP, 0, 0, 0, |_| Ok(()))?;
        }
        self.with_descriptor(fs::File::metadata)
    }

    /// As [`std::fs::File::set_permissions`].
    pub fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        let binding = match &self.0.kind {
            Kind::Plain(file, _) => return file.set_permissions(permissions),
            Kind::Bound(binding) => binding,
        };
        self.control(vendor::STAMP, 0, 0, vendor::STAMP_RECHECK, |_| Ok(()))?;
        let file = binding.descriptor();
        if rustix::fs::fcntl_getfl(&file)?.contains(OFlags::PATH) {
            fs::set_permissions(proc_path(file.as_fd()), permissions)?;
        } else {
            file.set_permissions(permissions)?;
        }
        if !binding.may_reopen(file.as_fd()) {
            binding.go_local(Reason::NoDaemon, Duration::ZERO)?;
        }
        Ok(())
    }

    /// As [`std::fs::File::set_times`].
    pub fn set_times(&self, times: FileTimes) -> io::Result<()> {
        // Only std can read a `FileTimes`, and it needs an ordinary descriptor.
        let result = self.locally(|file| file.set_times(times));
        // Left local, an idle handle would keep every other off the direct route.
        self.server();
        result
    }

    /// As [`std::fs::File::set_modified`].
    pub fn set_modified(&self, time: SystemTime) -> io::Result<()> {
        self.set_times(FileTimes::new().set_modified(time))
    }

    /// As [`std::fs::File::lock`]. A locked file is on the local route until it is unlocked.
    pub fn lock(&self) -> io::Result<()> {
        self.lock_with(fs::File::lock)?
    }

    /// As [`std::fs::File::lock_shared`].
    pub fn lock_shared(&self) -> io::Result<()> {
        self.lock_with(fs::File::lock_shared)?
    }

    /// As [`std::fs::File::try_lock`].
    pub fn try_lock(&self) -> Result<(), TryLockError> {
        self.lock_with(fs::File::try_lock).map_err(TryLockError::Error)?
    }

    /// As [`std::fs::File::try_lock_shared`].
    pub fn try_lock_shared(&self) -> Result<(), TryLockError> {
        self.lock_with(fs::File::try_lock_shared).map_err(TryLockError::Error)?
    }

    /// As [`std::fs::File::unlock`].
    pub fn unlock(&self) -> io::Result<()> {
        match &self.0.kind {
            Kind::Plain(file, _) => file.unlock(),
            Kind::Bound(binding) => binding.unlock(),
        }
    }

    fn lock_with<E>(&self, lock: fn(&fs::File) -> Result<(), E>) -> io::Result<Result<(), E>> {
        match &self.0.kind {
            Kind::Plain(file, _) => Ok(lock(file)),
            Kind::Bound(binding) => binding.lock(lock),
        }
    }

    /// Keeps the file with the daemon through runs of small writes.
    pub(crate) fn keep_remote(&self) {
        self.0.growth.forbid();
    }

    /// See [`Growth::descriptor`].
    #[inline]
    fn growing(&self, offset: Option<u64>) -> Option<Arc<fs::File>> {
        if let Kind::Bound(binding) = &self.0.kind {
            self.0.growth.descriptor(binding, offset)
        } else {
            None
        }
    }

    pub(crate) fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The serial of the file's session and its handle there, unless it is local.
    #[inline]
    pub(crate) fn peek(&self) -> Option<(u32, Handle)> {
        if let Kind::Bound(binding) = &self.0.kind { Some(binding.peek()) } else { None }
    }

    pub(crate) fn server(&self) -> Option<Server> {
        if let Kind::Bound(binding) = &self.0.kind { binding.server().ok() } else { None }
    }

    /// Passes on a sync's result, unless an earlier failure stands.
    pub(crate) fn synced(&self, result: io::Result<()>) -> io::Result<()> {
        result.inspect_err(|error| {
            self.note_failure(error, &[Errno::IO, Errno::NOSPC, Errno::DQUOT, Errno::ROFS])
        })?;
        match self.0.failure.load(Relaxed) {
            0 if matches!(&self.0.kind, Kind::Bound(binding) if binding.has_lost_write()) => {
                Err(Errno::IO.into())
            }
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    /// Remembers `error` if it is one of those that mean lost data.
    fn note_failure(&self, error: &io::Error, losses: &[Errno]) {
        if let Some(errno) = Errno::from_io_error(error).filter(|errno| losses.contains(errno)) {
            self.0.failure.store(errno.raw_os_error(), Relaxed);
        }
    }

    fn is_writable(&self) -> bool {
        self.0.flags & OFlags::ACCMODE != OFlags::RDONLY
    }

    /// Runs an operation by whichever route the file is on. Both ways may borrow `argument`.
    #[inline]
    fn run<A, T>(
        &self,
        argument: &mut A,
        remote: impl Fn(&mut A, &mut Blocking, Handle) -> Result<T, Failure>,
        local: impl FnOnce(&mut A, &fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        match &self.0.kind {
            Kind::Plain(file, _) => local(argument, file),
            Kind::Bound(binding) => binding.run(argument, remote, local),
        }
    }

    /// Runs a vendor command that moves no data, or its system call.
    fn control(
        &self,
        opcode: u8,
        offset: u64,
        len: u64,
        mode: u32,
        local: impl FnOnce(&fs::File) -> io::Result<()>,
    ) -> io::Result<()> {
        if let (vendor::SYNC | vendor::STAMP, Some(file)) = (opcode, self.growing(None)) {
            return local(&file);
        }
        let command =
            |handle: Handle| Command { cdw14: mode, ..handle.command(opcode, offset, len) };
        self.run(
            &mut (),
            |(), queue, handle| queue.call(&command(handle)).map(drop),
            |(), file| local(file),
        )
    }

    /// Runs `action` on an ordinary descriptor. The file goes back to the daemon with its next use.
    fn locally<T>(&self, action: impl FnOnce(&fs::File) -> io::Result<T>) -> io::Result<T> {
        match &self.0.kind {
            Kind::Plain(file, _) => action(file),
            Kind::Bound(binding) => {
                action(&*binding.go_local(Reason::OpenElsewhere { process: None }, Duration::ZERO)?)
            }
        }
    }

    fn with_descriptor<T>(&self, action: impl FnOnce(&fs::File) -> T) -> T {
        match &self.0.kind {
            Kind::Plain(file, _) => action(file),
            Kind::Bound(binding) => action(&binding.descriptor()),
        }
    }
}
