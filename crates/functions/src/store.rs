//! A file or block device as the bottom of a stack.

use std::fs;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use byway::{Queue, Runtime};
use byway_nvme::notify::SLOT_BYTES;

use crate::function::{check_range, fill_with_zeros, refused};
use crate::{Address, Data, Extent, Function, Place, Transfer};

/// How many of a batch's requests are in flight at once.
const DEPTH: usize = 32;

/// The queue that a disk's files share, which is made for their first batch.
#[derive(Clone)]
pub(crate) struct SharedQueue(Arc<(Runtime, Mutex<Option<Queue>>)>);

impl SharedQueue {
    pub fn new(runtime: &Runtime) -> Self {
        Self(Arc::new((runtime.clone(), Mutex::default())))
    }

    fn with(&self, action: impl FnOnce(&mut Queue)) -> io::Result<()> {
        let (runtime, queue) = &*self.0;
        match &mut *queue.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(queue) => action(queue),
            none => action(none.insert(runtime.queue(DEPTH, SLOT_BYTES)?)),
        }
        Ok(())
    }
}

/// The file's handle in the daemon, if it is served. It then stays with the daemon.
pub(crate) fn window(file: &byway::File) -> Option<byway_nvme::vendor::Handle> {
    Some(file.as_ref().lend().ok()??.key.handle())
}

/// Refuses what is neither a file nor a block device, since opening that may wait for ever.
pub(crate) fn check_kind(path: &Path) -> io::Result<fs::Metadata> {
    let metadata = fs::metadata(path)?;
    match metadata.is_file() || metadata.file_type().is_block_device() {
        true => Ok(metadata),
        false => Err(refused("not a file or a block device")),
    }
}

/// Every file of a disk is opened here.
pub(crate) fn open(runtime: &Runtime, path: &Path, writable: bool) -> io::Result<byway::File> {
    let metadata = check_kind(path)?;
    // Root would be let in, and snapshots are marked this way.
    if writable && metadata.mode() & 0o222 == 0 {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the file is read-only; if it is a snapshot, write to a clone of it",
        ));
    }
    // The kernel refuses this for a device that is mounted.
    let exclusive = if writable && !metadata.is_file() { libc::O_EXCL } else { 0 };
    let mut options = runtime.options();
    options.prefer_direct(true).read(true).write(writable).custom_flags(exclusive).open(path)
}

/// A file or block device as a disk.
pub struct Store {
    file: Arc<byway::File>,
    size: u64,
    writable: bool,
    /// Its number among the files that the router may use.
    number: Option<u16>,
    queue: Option<SharedQueue>,
    /// A descriptor for finding holes. A file that the daemon serves has none, since a second opener would
    /// keep it off the direct route.
    holes: Option<fs::File>,
    /// Whether another process may be growing it, so that `size` is not to be trusted.
    may_grow: bool,
}

impl Store {
    /// Takes a file that is open for reading, and for writing too if `writable`.
    pub fn new(file: impl Into<Arc<byway::File>>, writable: bool) -> io::Result<Self> {
        let file = file.into();
        let size = (&*file).seek(SeekFrom::End(0))?;
        Ok(Self { file, size, writable, number: None, queue: None, holes: None, may_grow: false })
    }

    /// Opens a regular file or a block device.
    pub(crate) fn open(runtime: &Runtime, path: &Path, writable: bool) -> io::Result<Self> {
        let file = open(runtime, path, writable)?;
        let is_device = file.metadata()?.file_type().is_block_device();
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let opened = Some(identity(file.metadata()?));
        let holes = (window(&file).is_none() && !is_device).then(|| fs::File::open(path).ok());
        let holes = holes.flatten().filter(|again| again.metadata().map(identity).ok() == opened);
        Ok(Self { holes, ..Self::new(file, writable)? })
    }

    /// Takes a file that is being made, and that the daemon is not to know of.
    pub(crate) fn of_draft(file: &fs::File) -> io::Result<Self> {
        Self::new(Runtime::local().adopt(file.try_clone()?)?, true)
    }

    pub(crate) fn file(&self) -> &Arc<byway::File> {
        &self.file
    }

    /// Follows the size of a file that another process is writing.
    pub(crate) fn growing(self, may_grow: bool) -> Self {
        Self { may_grow, ..self }
    }

    /// Lets the router use the file on the fast path, under its number among the disk's files.
    #[must_use]
    pub fn numbered(self, number: u16) -> Self {
        Self { number: Some(number), ..self }
    }

    /// Has a batch's requests run side by side, if the daemon serves the file.
    pub(crate) fn batched(self, queue: &SharedQueue) -> Self {
        Self { queue: window(&self.file).map(|_| queue.clone()), ..self }
    }

    /// Serves up to [`DEPTH`] requests. Any that the queue cannot take whole is served by itself.
    fn transfer_through(&mut self, queue: &mut Queue, batch: &mut [Transfer<'_>]) {
        for (slot, transfer) in batch.iter_mut().enumerate() {
            let (offset, len) = (transfer.offset, transfer.len());
            if len > SLOT_BYTES || check_range(self.size, offset, len as u64).is_err() {
                transfer.run(self);
            } else if let Data::Write(data) = transfer.data {
                queue.buffer_mut(slot)[..len].copy_from_slice(data);
                transfer.result = queue.write(slot, &self.file, offset, len);
            } else {
                transfer.result = queue.read(slot, &self.file, offset, len);
            }
        }
        while let Some(done) = queue.wait() {
            let transfer = &mut batch[done.slot];
            match (done.result, transfer.len(), &mut transfer.data) {
                (Err(error), ..) => transfer.result = Err(error),
                (Ok(moved), len, _) if moved < len => transfer.run(self),
                (Ok(len), _, Data::Read(buf)) => {
                    buf.copy_from_slice(&queue.buffer(done.slot)[..len])
                }
                (Ok(_), _, Data::Write(_)) => {}
            }
        }
    }
}

impl Function for Store {
    fn size(&self) -> u64 {
        match self.may_grow {
            true => (&*self.file).seek(SeekFrom::End(0)).unwrap_or(self.size),
            false => self.size,
        }
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        self.file.read_exact_at(buf, offset)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, data.len() as u64)?;
        self.file.write_all_at(data, offset)
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        for part in batch.chunks_mut(DEPTH) {
            let shared = self.queue.clone().filter(|_| part.len() > 1);
            if shared.is_none_or(|shared| {
                shared.with(|queue| self.transfer_through(queue, part)).is_err()
            }) {
                part.iter_mut().for_each(|transfer| transfer.run(self));
            }
        }
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.writable { self.file.sync_data() } else { Ok(()) }
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        check_range(self.size, offset, len)?;
        self.file.punch_hole(offset, len).or_else(|error| match error.kind() {
            // The file system has no holes, or the range is not whole blocks of the device.
            io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput => {
                fill_with_zeros(self, offset, len)
            }
            _ => Err(error),
        })
    }

    fn can_discard(&mut self) -> bool {
        true
    }

    fn known_zeros(&mut self, offset: u64, len: u64) -> u64 {
        let Some(file) = &self.holes else { return 0 };
        let data = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
            Ok(data) => data,
            // No data follows. The size is asked again, as a file that was cut short has no zeros there.
            Err(rustix::io::Errno::NXIO) => file.metadata().map_or(0, |metadata| metadata.len()),
            Err(_) => 0,
        };
        data.saturating_sub(offset).min(len)
    }

    fn resize(&mut self, size: u64) -> io::Result<()> {
        if size > self.size && self.file.route().is_direct() {
            // Writes to a hole would each go through the file system.
            self.file.preallocate_written(size)?;
        }
        if self.file.metadata()?.len() != size {
            self.file.set_len(size)?;
        }
        self.size = size;
        Ok(())
    }

    fn locate(&self, offset: u64, len: u64) -> Option<Place> {
        let at = Address { file: self.number?, offset };
        (offset + len <= self.size).then_some(Place::Stored(Extent {
            at,
            writable: self.writable,
            twin: None,
            coded: false,
        }))
    }
}
