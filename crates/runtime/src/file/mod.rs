//! An open file, with the methods of [`std::fs::File`].

pub(crate) mod chain;
mod disk;
mod lock;
mod stream;
mod transfer;

use std::fs::{self, FileTimes, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use byway_client::{BUFFER, Binding, Control, OwnedBinding, Preference};
use byway_nvme::memory::SharedMemory;
use byway_os::descriptor::proc_path;
use byway_route::Route;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

pub use self::lock::RangeLock;
use crate::Runtime;

/// An open file. It gives the results that a [`std::fs::File`] would, on any [`Route`].
///
/// It starts on the local route, and goes direct when that pays or is asked for. Positional I/O
/// comes from [`FileExt`](std::os::unix::fs::FileExt). Any number of threads may use one file at once.
#[derive(Debug)]
pub struct File(Arc<Description>);

/// What a file shares with its clones.
#[derive(Debug)]
struct Description {
    binding: OwnedBinding,
    /// Whether the daemon has written to it since mtime was last brought up to date.
    needs_stamp: AtomicBool,
    has_offsets: OnceLock<bool>,
}

/// For Byway's own crates.
#[doc(hidden)]
impl AsRef<Binding> for File {
    fn as_ref(&self) -> &Binding {
        self.binding()
    }
}

/// Each return after a system call is mispredicted, so `close` is called from the outermost frame.
impl Drop for File {
    #[inline(always)]
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 1
            && let Some(description) = Arc::get_mut(&mut self.0)
        {
            drop(description.binding.close());
        }
    }
}

impl File {
    pub(crate) fn adopt(runtime: &Runtime, file: fs::File) -> io::Result<Self> {
        let flags = rustix::fs::fcntl_getfl(&file)?;
        OwnedBinding::new(&runtime.client, (file, flags), true, runtime.preference())
            .map(Self::from_binding)
    }

    /// Takes a file that has just been opened with `flags`.
    #[inline]
    pub(crate) fn new(
        runtime: &Runtime,
        file: fs::File,
        flags: OFlags,
        preference: Preference,
    ) -> io::Result<Self> {
        OwnedBinding::new(&runtime.client, (file, flags), false, preference).map(Self::from_binding)
    }

    #[inline]
    fn from_binding(binding: OwnedBinding) -> Self {
        let (needs_stamp, has_offsets) = Default::default();
        Self(Arc::new(Description { binding, needs_stamp, has_offsets }))
    }

    /// How the file's reads and writes reach its blocks, and if not directly, why. This asks the
    /// daemon, so keep it off hot paths.
    ///
    /// It only reports, except that a file opened for the direct route tries for that first.
    pub fn route(&self) -> Route {
        self.binding().route()
    }

    /// Another handle to the same open file, which shares its position and locks.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(self.share())
    }

    /// Leaves Byway: an ordinary descriptor of the file, at the same position. Any clone of this
    /// handle goes on sharing that, until it next takes the direct route.
    pub fn into_std(mut self) -> io::Result<fs::File> {
        match Arc::get_mut(&mut self.0) {
            Some(description) => description.binding.take_file(),
            None => self.binding().to_file(),
        }
    }

    /// Truncates or extends the file, as [`std::fs::File::set_len`].
    pub fn set_len(&self, size: u64) -> io::Result<()> {
        if !self.is_writable() {
            return Err(Errno::INVAL.into());
        }
        self.control(Control::Resize(size), |file| file.set_len(size))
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
            return self.binding().locally(local);
        }
        self.control(Control::Allocate(mode, offset, len), local)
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
    /// writes there and their syncs can be direct. It suits a write-ahead log, and asks for the
    /// direct route. What the file already holds is untouched.
    pub fn preallocate_written(&self, size: u64) -> io::Result<()> {
        if !self.is_writable() {
            return Err(Errno::BADF.into());
        }
        self.binding().ask_for_direct();
        self.control(Control::PreallocateWritten(size), |file| {
            let zeros = SharedMemory::private(BUFFER)?;
            while let Some(missing @ 1..) = size.checked_sub(file.metadata()?.len()) {
                // Appending cannot overwrite what another process has just appended.
                let zeros = zeros.view().slice(0, missing.min(BUFFER as u64) as usize);
                zeros.write_to_file(file, 0, ReadWriteFlags::APPEND)?;
            }
            file.sync_all()
        })
    }

    /// Makes the file's data durable, as [`std::fs::File::sync_data`]. Once a write or a sync has
    /// failed, every sync fails until the file is opened again.
    pub fn sync_data(&self) -> io::Result<()> {
        self.binding().after_sync(self.control(Control::SyncData, fs::File::sync_data))
    }

    /// As [`sync_data`](Self::sync_data), and for all metadata too.
    pub fn sync_all(&self) -> io::Result<()> {
        self.binding().after_sync(self.control(Control::SyncAll, fs::File::sync_all))
    }

    /// The file's metadata. Its mtime covers this handle's writes; another process's direct writes
    /// show once that process has synced or closed the file.
    #[inline]
    pub fn metadata(&self) -> io::Result<Metadata> {
        if self.0.needs_stamp.load(Relaxed) && self.0.needs_stamp.swap(false, Relaxed) {
            self.control(Control::Stamp, |_| Ok(()))?;
        }
        self.binding().descriptor().metadata()
    }

    /// As [`std::fs::File::set_permissions`].
    pub fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        let binding = self.binding();
        if let Some(result) = binding.while_local(|file| file.set_permissions(permissions.clone()))
        {
            return result;
        }
        self.control(Control::Recheck, |_| Ok(()))?;
        fs::set_permissions(proc_path(binding.descriptor().as_fd()), permissions)?;
        if binding.may_reopen() { Ok(()) } else { binding.locally(|_| Ok(())) }
    }

    /// As [`std::fs::File::set_times`].
    pub fn set_times(&self, times: FileTimes) -> io::Result<()> {
        // Only std can read a `FileTimes`, and it needs an ordinary descriptor.
        self.binding().locally(|file| file.set_times(times))
    }

    /// As [`std::fs::File::set_modified`].
    pub fn set_modified(&self, time: SystemTime) -> io::Result<()> {
        self.set_times(FileTimes::new().set_modified(time))
    }

    #[inline]
    pub(crate) fn binding(&self) -> &Binding {
        &self.0.binding
    }

    pub(crate) fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it is a regular file or a block device, and not a stream that `pread` would refuse.
    pub(crate) fn has_offsets(&self) -> bool {
        *self.0.has_offsets.get_or_init(|| {
            let kind = self.binding().descriptor().metadata().map(|status| status.file_type());
            kind.is_ok_and(|kind| kind.is_file() || kind.is_block_device())
        })
    }

    fn is_writable(&self) -> bool {
        self.binding().flags() & OFlags::ACCMODE != OFlags::RDONLY
    }

    /// Runs a command that moves no data, or its system call.
    #[inline]
    fn control(
        &self,
        control: Control,
        local: impl Fn(&fs::File) -> io::Result<()>,
    ) -> io::Result<()> {
        let served = self.binding().run(
            control.operation(),
            &mut (),
            |(), queue, handle| queue.call(&control.encode(handle)).map(drop),
            |(), file| local(file),
        );
        served.result
    }
}
