//! Small disks that cannot be written.

use std::io;

use crate::Function;
use crate::function::check_range;

/// Bytes in memory. With none, it stands in for a disk that is not to be used.
#[derive(Default)]
pub(super) struct Bytes(pub Vec<u8>);

impl Function for Bytes {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        buf.copy_from_slice(&self.0[offset as usize..][..buf.len()]);
        Ok(())
    }

    fn write(&mut self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }
}

/// The start of a disk that is longer than what it is a copy of.
pub(super) struct Prefix {
    pub below: Box<dyn Function>,
    pub size: u64,
}

impl Function for Prefix {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.below.read(buf, offset)
    }

    fn write(&mut self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }
}
