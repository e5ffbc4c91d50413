//! A file or block device as the bottom of a stack.

use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use byway::{Queue, Runtime};
use byway_nvme::notify::SLOT_BYTES;

use crate::function::check_range;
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

/// A file or block device as a disk.
pub struct Store {
    file: Arc<byway::File>,
    size: u64,
    writable: bool,
    /// Its number among the files that the router may use.
    number: Option<u16>,
    queue: Option<SharedQueue>,
}

impl Store {
    /// Takes a file that is open for reading, and for writing too if `writable`.
    pub fn new(file: impl Into<Arc<byway::File>>, writable: bool) -> io::Result<Self> {
        let file = file.into();
        let size = (&*file).seek(SeekFrom::End(0))?;
        Ok(Self { file, size, writable, number: None, queue: None })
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
        self.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, buf.len() as u64)?;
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
