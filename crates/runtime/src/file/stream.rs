//! A file's reads, writes and seeks at its position, through std's traits.
//!
//! A file that can move keeps its position here, and uses `pread` and `pwrite`. Any other, such as a
//! pipe, leaves it to the kernel. Telling which takes an `fstat`, a tenth of the time to read a small
//! file. So the first few calls use the kernel's position, which suits both, and keep ours in step.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use byway_client::fork::Owner;
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::File;

const CALLS_BEFORE_FSTAT: u8 = 16;
/// An offset that a file made of extents can reach on any ext4 or XFS.
const FAR: u64 = 1 << 40;

#[derive(Debug)]
pub struct Stream {
    /// Held while the position is in use. It counts the calls that have used the kernel's.
    turn: Mutex<u8>,
    /// A forked child must not move its parent's position.
    owner: Owner,
}

impl Stream {
    #[inline]
    pub fn new() -> Self {
        Self { turn: Mutex::new(0), owner: Owner::this_process() }
    }
}

impl File {
    /// Runs a transfer at the position: `plain` at the kernel's, or `positional` at ours.
    #[inline(always)]
    fn at_position<A>(
        &self,
        argument: &mut A,
        plain: impl Fn(&mut A, &fs::File) -> io::Result<usize>,
        positional: impl FnOnce(&mut A, u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let (binding, stream) = (self.binding(), &self.0.stream);
        let advance = |from: u64, len: &usize| binding.set_position(from + *len as u64);
        if binding.is_known_movable().is_none()
            && stream.owner.is_this_process()
            && let Some(mut calls) = stream.turn.try_lock().filter(|it| **it < CALLS_BEFORE_FSTAT)
            && let Some(result) = binding.while_never_moved(|file| plain(argument, file))
        {
            *calls += 1;
            let from = binding.position()?;
            return result.inspect(|len| advance(from, len));
        }
        if !binding.is_movable() {
            return binding.call_ordinary(|file| plain(argument, file));
        }
        let _turn = stream.turn.lock();
        let from = binding.position()?;
        positional(argument, from).inspect(|len| advance(from, len))
    }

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
        self.at_position(&mut buf, plain, |buf, at| self.read_at(buf, at))
    }

    fn read_vectored(&mut self, mut bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.at_position(
            &mut bufs,
            |bufs, mut file| file.read_vectored(bufs),
            |bufs, at| self.read_vectored_at(bufs, at),
        )
    }

    fn read_to_end(&mut self, buf: &mut Vec<u8>) -> io::Result<usize> {
        let (binding, start) = (self.binding(), buf.len());
        let Some(size) = binding.size()? else {
            return binding.call_ordinary(|mut file| file.read_to_end(buf));
        };
        let _turn = self.0.stream.turn.lock();
        let mut position = binding.position()?;
        // One byte more, so that the read which finds the end needs no more room.
        buf.try_reserve(size.saturating_sub(position) as usize + 1)?;
        loop {
            buf.try_reserve(1)?;
            match self.read_into_spare(buf, position) {
                Ok(0) => return Ok(buf.len() - start),
                Ok(len) => position += len as u64,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            binding.set_position(position);
        }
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
        let is_readable = binding.flags() & OFlags::ACCMODE != OFlags::WRONLY;
        if self.appends() && is_readable && binding.is_movable() {
            let _turn = self.0.stream.turn.lock();
            return self.append_at_position(bufs);
        }
        let plain = |(): &mut (), mut file: &fs::File| match bufs {
            [buf] => binding.after_write(rustix::io::write(file, buf).map_err(Into::into)),
            bufs => binding.after_write(file.write_vectored(bufs)),
        };
        self.at_position(&mut (), plain, |(), at| self.write_vectored_at(bufs, at))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let binding = self.binding();
        let size = || binding.size().map(Option::unwrap_or_default);
        // The one `fstat` also says whether the file is movable.
        let end = matches!(to, SeekFrom::End(_)).then(size).transpose()?.unwrap_or(0);
        if !binding.is_movable() {
            return binding.descriptor().seek(to);
        }
        let _turn = self.0.stream.turn.lock();
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => binding.position()?.checked_add_signed(step),
            SeekFrom::End(step) => end.checked_add_signed(step),
        };
        let target = target.filter(|target| *target <= i64::MAX as u64).ok_or(Errno::INVAL)?;
        // Only the kernel knows where the largest file of this file system ends.
        if target > FAR && target > size()? {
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
