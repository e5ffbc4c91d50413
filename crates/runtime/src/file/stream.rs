//! A file's reads, writes and seeks at its position, through std's traits.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::File;

/// An offset that a file made of extents can reach on any ext4 or XFS.
const FAR: u64 = 1 << 40;
/// Up to this size, an `fstat` shows in the time to read a file.
const SMALL: u64 = 128 << 10;

/// Calls `read`, which adds to `buf` as far as that has room, until it adds nothing.
#[inline]
fn read_all(
    buf: &mut Vec<u8>,
    expected: u64,
    mut read: impl FnMut(&mut Vec<u8>) -> io::Result<usize>,
) -> io::Result<usize> {
    let start = buf.len();
    // One byte more, so that the read which finds the end needs no more room.
    buf.try_reserve(expected as usize + 1)?;
    loop {
        buf.try_reserve(1)?;
        match read(buf) {
            Ok(0) => return Ok(buf.len() - start),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

impl File {
    /// Adds the bytes from `offset` on to `buf`, as far as it has room.
    fn read_into_spare(&self, buf: &mut Vec<u8>, offset: u64) -> io::Result<usize> {
        let binding = self.binding();
        // Only a system call can fill memory that has not been initialised.
        let local = |file: &fs::File| Ok(rustix::io::pread(file, spare_capacity(buf), offset)?);
        if let Some(served) = binding.stays_local().then(|| binding.try_locally(local)).flatten() {
            return served.result;
        }
        let len = buf.len();
        buf.resize(buf.capacity(), 0);
        let read = self.read_at(&mut buf[len..], offset);
        buf.truncate(len + read.as_ref().unwrap_or(&0));
        read
    }
}

impl Read for &File {
    #[inline]
    fn read(&mut self, mut buf: &mut [u8]) -> io::Result<usize> {
        let plain = |buf: &mut &mut [u8], file: &fs::File| Ok(rustix::io::read(file, &mut **buf)?);
        self.binding().at_position(false, &mut buf, plain, |buf, at| self.read_at(buf, at))
    }

    fn read_vectored(&mut self, mut bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.binding().at_position(
            false,
            &mut bufs,
            |bufs, mut file| file.read_vectored(bufs),
            |bufs, at| self.read_vectored_at(bufs, at),
        )
    }

    fn read_to_end(&mut self, buf: &mut Vec<u8>) -> io::Result<usize> {
        let (binding, size) = (self.binding(), self.binding().size()?);
        let plain = |mut file: &fs::File| match size {
            // `std` would ask for the size again. A small file needs no more exact room than this.
            1..SMALL => read_all(buf, size, |buf| Ok(rustix::io::read(file, spare_capacity(buf))?)),
            _ => file.read_to_end(buf),
        };
        let _turn = match binding.own_position_or(plain) {
            Ok(turn) => turn,
            Err(result) => return result,
        };
        let mut position = binding.position()?;
        read_all(buf, size.saturating_sub(position), |buf| {
            let len = self.read_into_spare(buf, position)?;
            position += len as u64;
            binding.set_position(position);
            Ok(len)
        })
    }

    fn read_to_string(&mut self, buf: &mut String) -> io::Result<usize> {
        let mut bytes = Vec::new();
        let result = self.read_to_end(&mut bytes);
        match String::from_utf8(bytes) {
            Ok(text) if buf.is_empty() && buf.capacity() < text.len() => *buf = text,
            Ok(text) => buf.push_str(&text),
            // This gives std's own error.
            Err(error) => return result.and_then(|_| error.as_bytes().read_to_string(buf)),
        }
        result
    }
}

impl Write for &File {
    #[inline]
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buf)])
    }

    #[inline]
    fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        let binding = self.binding();
        let plain = |(): &mut (), mut file: &fs::File| match bufs {
            [buf] => binding.after_write(rustix::io::write(file, buf).map_err(Into::into)),
            bufs => binding.after_write(file.write_vectored(bufs)),
        };
        if self.appends() {
            return match binding.position_or(|file| plain(&mut (), file)) {
                Ok(_turn) => self.append_at_position(bufs),
                Err(result) => result,
            };
        }
        binding.at_position(true, &mut (), plain, |(), at| self.write_vectored_at(bufs, at))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let binding = self.binding();
        let end = if let SeekFrom::End(_) = to { binding.size()? } else { 0 };
        let plain = |mut file: &fs::File| file.seek(to);
        let turn = match to {
            SeekFrom::Current(0) => binding.position_or(plain),
            _ => binding.own_position_or(plain),
        };
        let _turn = match turn {
            Ok(turn) => turn,
            Err(result) => return result,
        };
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => binding.position()?.checked_add_signed(step),
            SeekFrom::End(step) => end.checked_add_signed(step),
        };
        let target = target.filter(|target| *target <= i64::MAX as u64).ok_or(Errno::INVAL)?;
        // Only the kernel knows where the largest file of this file system ends.
        if target > FAR && target > binding.size()? {
            binding.locally(|mut file| file.seek(SeekFrom::Start(target)))?;
        }
        binding.set_position(target);
        Ok(target)
    }
}

impl Read for File {
    #[inline]
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buf)
    }

    fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(bufs)
    }

    fn read_to_end(&mut self, buf: &mut Vec<u8>) -> io::Result<usize> {
        (&*self).read_to_end(buf)
    }

    fn read_to_string(&mut self, buf: &mut String) -> io::Result<usize> {
        (&*self).read_to_string(buf)
    }
}

impl Write for File {
    #[inline]
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        (&*self).write(buf)
    }

    fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(bufs)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (&*self).seek(to)
    }
}
