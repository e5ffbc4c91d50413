//! A file's reads and writes at an offset, and its appends.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use byway_client::{BUFFER, Control, Served};
use byway_route::{Kind, Operation};
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::File;

/// The most that the kernel moves in one call.
const MAX_CALL: usize = 0x7fff_f000;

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

/// What the cost model is to know of a transfer: how many the caller has in flight, or `None` if
/// the caller tells the model itself.
pub type Depth = Option<usize>;

#[inline]
fn operation(kind: Kind, offset: u64, len: usize, depth: Depth) -> Option<Operation> {
    depth.map(|depth| Operation { kind, offset, len, depth })
}

impl File {
    /// Reads at `offset` into several buffers, as `preadv(2)`.
    #[inline]
    pub fn read_vectored_at(&self, bufs: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        self.read_at_depth(bufs, offset, Some(1))
    }

    /// Writes several buffers at `offset`, as `pwritev(2)`: at the end instead if the file was
    /// opened to append.
    #[inline]
    pub fn write_vectored_at(&self, bufs: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        self.write_at_depth(bufs, offset, Some(1))
    }

    #[inline(never)]
    pub(crate) fn read_at_depth(
        &self,
        mut bufs: &mut [IoSliceMut<'_>],
        offset: u64,
        depth: Depth,
    ) -> io::Result<usize> {
        let len = length(bufs.iter().map(|buf| buf.len()), offset)?;
        if let Some(len) = self.binding().read_across_blocks(offset, bufs, len) {
            return Ok(len);
        }
        self.binding().note_miss();
        let served = self.binding().run(
            operation(Kind::Read, offset, len, depth),
            &mut bufs,
            |bufs, queue, handle| queue.read(handle, offset, bufs, len),
            |bufs, file| match bufs {
                // With no frame of libc's: each return after a system call is mispredicted.
                [buf] => Ok(rustix::io::pread(file, &mut **buf, offset)?),
                bufs => Ok(rustix::io::preadv(file, bufs, offset)?),
            },
        );
        served.result
    }

    /// Reads a local file from the page cache, unless that would wait.
    #[inline(always)]
    pub(crate) fn read_without_waiting(&self, into: &mut [u8], offset: u64) -> Option<usize> {
        let (binding, mut total) = (self.binding(), 0);
        // To this call, an offset of all ones means the position.
        if offset > i64::MAX as u64 || binding.flags().contains(OFlags::DIRECT) {
            return None;
        }
        // Only a read of nothing tells the end of the file from the end of what is cached.
        while binding.stays_local() {
            let (rest, at) = (&mut [IoSliceMut::new(&mut into[total..])], offset + total as u64);
            let len = preadv2(binding.descriptor(), rest, at, ReadWriteFlags::NOWAIT).ok()?;
            total += len;
            if len == 0 || total == into.len() {
                return Some(total);
            }
        }
        None
    }

    #[inline]
    pub(crate) fn write_at_depth(
        &self,
        bufs: &[IoSlice<'_>],
        offset: u64,
        depth: Depth,
    ) -> io::Result<usize> {
        let len = length(bufs.iter().map(|buf| buf.len()), offset)?;
        let local = |file: &fs::File| match bufs {
            [buf] => Ok(rustix::io::pwrite(file, buf, offset)?),
            bufs => Ok(rustix::io::pwritev(file, bufs, offset)?),
        };
        if self.appends() {
            return self.append(bufs, local, |_| {});
        }
        self.after_write(self.binding().run(
            operation(Kind::Write, offset, len, depth),
            &mut (),
            |(), queue, handle| queue.write(handle, offset, bufs, len),
            |(), file| local(file),
        ))
    }

    /// Appends, and moves the position to the end. The caller keeps other threads from the position.
    pub(super) fn append_at_position(&self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        let binding = self.binding();
        // Asking the kernel where each append ended would double the system calls.
        let local = |_: &fs::File| {
            binding.append_locally(|mut file| match bufs {
                [buf] => file.write(buf),
                bufs => file.write_vectored(bufs),
            })
        };
        self.append(bufs, local, |end| binding.set_position(end))
    }

    /// An append that the daemon makes tells `ended` where it ends.
    fn append(
        &self,
        bufs: &[IoSlice<'_>],
        local: impl Fn(&fs::File) -> io::Result<usize>,
        ended: impl Fn(u64),
    ) -> io::Result<usize> {
        let (binding, len) = (self.binding(), length(bufs.iter().map(|buf| buf.len()), 0)?);
        // An append must be one command to be atomic.
        if len > BUFFER {
            return binding.after_write(binding.locally(local));
        }
        self.after_write(binding.run(
            Some(Operation::new(Kind::Write, u64::MAX, len)),
            &mut (),
            |(), queue, handle| {
                let (len, end) = queue.append(handle, bufs, len)?;
                if len > 0 {
                    ended(end);
                }
                Ok(len)
            },
            |(), file| local(file),
        ))
    }

    #[inline]
    pub(crate) fn appends(&self) -> bool {
        self.binding().flags().contains(OFlags::APPEND)
    }

    /// Whether a write is one command at its offset, with no sync after it.
    #[inline]
    pub(crate) fn writes_plainly(&self) -> bool {
        !self.binding().flags().intersects(OFlags::APPEND | OFlags::SYNC)
    }

    /// Does what must follow a write, and passes on its result.
    #[inline]
    pub(crate) fn after_write(&self, served: Served<usize>) -> io::Result<usize> {
        if served.was_remote && !self.0.needs_stamp.load(Relaxed) {
            self.0.needs_stamp.store(true, Relaxed);
        }
        let written = self.binding().after_write(served.result)?;
        match Control::after_write(self.binding().flags().bits() as i32) {
            None => {}
            // The description has the flag, so the kernel has synced already.
            Some(_) if !served.was_remote => self.binding().after_sync(Ok(()))?,
            Some(Control::SyncAll) => self.sync_all()?,
            Some(_) => self.sync_data()?,
        }
        Ok(written)
    }
}

impl FileExt for File {
    #[inline(always)]
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.binding().read_in_block(offset, buf) {
            return Ok(buf.len());
        }
        self.read_vectored_at(&mut [IoSliceMut::new(buf)], offset)
    }

    #[inline]
    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        self.write_vectored_at(&[IoSlice::new(buf)], offset)
    }
}
