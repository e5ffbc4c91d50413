//! A file or block device as the bottom of a stack.

use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::function::check_range;
use crate::{Address, Extent, Function, Place};

/// A file or block device as a disk.
pub struct Store {
    file: Arc<byway::File>,
    size: u64,
    writable: bool,
    /// Its number among the files that the router may use.
    number: Option<u16>,
}

impl Store {
    /// Takes a file that is open for reading, and for writing too if `writable`.
    pub fn new(file: impl Into<Arc<byway::File>>, writable: bool) -> io::Result<Self> {
        let file = file.into();
        let size = (&*file).seek(SeekFrom::End(0))?;
        Ok(Self { file, size, writable, number: None })
    }

    /// Lets the router use the file on the fast path, under its number among the disk's files.
    #[must_use]
    pub fn numbered(self, number: u16) -> Self {
        Self { number: Some(number), ..self }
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
        self.file.set_len(size)?;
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
