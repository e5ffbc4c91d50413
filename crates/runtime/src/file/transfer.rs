//! A file's reads, writes and seeks, through std's traits.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::vendor::Handle;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{File, Kind};
use crate::blocking::{BUFFER, Blocking};
use crate::channel::Failure;

/// The most that the kernel moves in one call.
const MAX_CALL: usize = 0x7fff_f000;
/// An offset that a file made of extents can reach on any ext4 or XFS.
const FAR: u64 = 1 << 40;

/// The length of a transfer at `offset`, which like the kernel's must end below 2^63.
#[inline]
fn length(lens: impl Iterator<Item = usize>, offset: u64) -> io::Result<usize> {
    let len = lens.fold(0, usize::saturating_add);
    if offset.saturating_add(len as u64) > i64::MAX as u64 {
        Err(Errno::INVAL.into())
    } else {
        Ok(len.min(MAX_CALL))
    }
}

impl File {
    /// Reads at `offset` into several buffers, as `preadv(2)`.
    #[inline]
    pub fn read_vectored_at(
        &self,
        mut bufs: &mut [IoSliceMut<'_>],
        offset: u64,
    ) -> io::Result<usize> {
        let len = length(bufs.iter().map(|buf| buf.len()), offset)?;
        self.run(
            &mut bufs,
            |bufs, queue, handle| queue.read(handle, offset, bufs, len),
            |bufs, file| match bufs {
                [buf] => file.read_at(buf, offset),
                bufs => Ok(rustix::io::preadv(file, bufs, offset)?),
            },
        )
    }

    /// Writes several buffers at `offset`, as `pwritev(2)`: at the end instead if the file was
    /// opened to append.
    #[inline]
    pub fn write_vectored_at(&self, bufs: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        let len = length(bufs.iter().map(|buf| buf.len()), offset)?;
        if self.0.flags.contains(OFlags::APPEND) && matches!(self.0.kind, Kind::Bound(_)) {
            return Ok(self.append(bufs, len)?.0);
        }
        let local = |file: &fs::File| match bufs {
            [buf] => file.write_at(buf, offset),
            bufs => Ok(rustix::io::pwritev(file, bufs, offset)?),
        };
        let written = self.run_write(
            Some(offset),
            |queue, handle| {
                queue.write(handle, offset, bufs, len).map(|len| (len, offset + len as u64))
            },
            |file| local(file).map(|len| (len, offset + len as u64)),
        );
        self.wrote(written).map(|(len, _)| len)
    }

    /// Returns how many bytes were appended, and where they end.
    fn append(&self, bufs: &[IoSlice<'_>], len: usize) -> io::Result<(usize, u64)> {
        let local = |mut file: &fs::File| Ok((file.write_vectored(bufs)?, file.stream_position()?));
        // An append must be one command to be atomic.
        let appended = if len > BUFFER {
            self.locally(local)
        } else {
            self.run_write(None, |queue, handle| queue.append(handle, bufs, len), local)
        };
        self.wrote(appended)
    }

    /// Runs a write at `offset`, or an append. Either way gives its length and where it ends.
    #[inline(always)]
    fn run_write(
        &self,
        offset: Option<u64>,
        remote: impl Fn(&mut Blocking, Handle) -> Result<(usize, u64), Failure>,
        local: impl FnOnce(&fs::File) -> io::Result<(usize, u64)>,
    ) -> io::Result<(usize, u64)> {
        if let Some(file) = self.growing(offset) {
            return local(&file).inspect(|(_, end)| self.0.growth.note_local(*end));
        }
        let mut was_slow = false;
        let (len, end) = self.run(
            &mut was_slow,
            |was_slow, queue, handle| {
                remote(queue, handle).inspect(|_| *was_slow = queue.took_kernel_route())
            },
            |_, file| local(file),
        )?;
        if let (true, Kind::Bound(binding)) = (was_slow, &self.0.kind) {
            self.0.growth.note_remote(binding, end, len);
        }
        Ok((len, end))
    }

    /// Whether a write is one command at its offset, with no sync after it.
    #[inline]
    pub(crate) fn writes_plainly(&self) -> bool {
        !self.0.flags.intersects(OFlags::APPEND | OFlags::SYNC)
    }

    /// Does what must follow a write, and passes on its result.
    #[inline]
    pub(crate) fn wrote<T>(&self, result: io::Result<T>) -> io::Result<T> {
        if !self.0.written.load(Relaxed) {
            self.0.written.store(true, Relaxed);
        }
        let written = result.inspect_err(|error| self.note_failure(error, &[Errno::IO]))?;
        // On the local route the descriptor has the flag, and the kernel has synced already.
        if self.0.flags.intersects(OFlags::SYNC) && matches!(self.0.kind, Kind::Bound(_)) {
            if self.0.flags.bits() as i32 & libc::O_SYNC == libc::O_SYNC {
                self.sync_all()
            } else {
                self.sync_data()
            }?;
        }
        Ok(written)
    }
}

impl FileExt for File {
    #[inline]
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_vectored_at(&mut [IoSliceMut::new(buf)], offset)
    }

    #[inline]
    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        self.write_vectored_at(&[IoSlice::new(buf)], offset)
    }
}

impl Read for &File {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if let Kind::Plain(file, _) = &self.0.kind {
            return { file }.read(buf);
        }
        self.read_vectored(&mut [IoSliceMut::new(buf)])
    }

    fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if let Kind::Plain(file, _) = &self.0.kind {
            return { file }.read_vectored(bufs);
        }
        let mut position = self.0.position.lock();
        self.read_vectored_at(bufs, *position).inspect(|read| *position += *read as u64)
    }
}

impl Write for &File {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        if let Kind::Plain(file, _) = &self.0.kind {
            return self.wrote({ file }.write(buf));
        }
        self.write_vectored(&[IoSlice::new(buf)])
    }

    fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        if let Kind::Plain(file, _) = &self.0.kind {
            return self.wrote({ file }.write_vectored(bufs));
        }
        let mut position = self.0.position.lock();
        if !self.0.flags.contains(OFlags::APPEND) {
            return self
                .write_vectored_at(bufs, *position)
                .inspect(|written| *position += *written as u64);
        }
        let (written, end) = self.append(bufs, length(bufs.iter().map(|buf| buf.len()), 0)?)?;
        if written > 0 {
            *position = end;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        if let Kind::Plain(file, _) = &self.0.kind {
            return { file }.seek(to);
        }
        let mut position = self.0.position.lock();
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => position.checked_add_signed(step),
            SeekFrom::End(step) => {
                self.with_descriptor(fs::File::metadata)?.len().checked_add_signed(step)
            }
        };
        let target = target.filter(|target| *target <= i64::MAX as u64).ok_or(Errno::INVAL)?;
        // Only the kernel knows where the largest file of this file system ends.
        if target > FAR && target > self.with_descriptor(fs::File::metadata)?.len() {
            self.locally(|mut file| file.seek(SeekFrom::Start(target)))?;
        }
        *position = target;
        Ok(*position)
    }
}

impl Read for File {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buf)
    }

    fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(bufs)
    }
}

impl Write for File {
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
