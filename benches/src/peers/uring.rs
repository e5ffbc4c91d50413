//! io_uring with a registered file and registered buffers.
#![allow(unsafe_code, reason = "lends buffers to the kernel")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use io_uring::{IoUring, opcode, types};
use memmap2::MmapRaw;

use crate::load::{Cursor, Load, Ring, drive};
use crate::{Contender, data};

/// Which thread hands requests to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Submitter {
    /// The caller, with one system call for all that is queued.
    Caller,
    /// A kernel thread that polls (`SQPOLL`): a second core, as Byway spends.
    KernelThread,
}

/// A ring on one file.
pub struct Uring {
    ring: IoUring,
    buffers: MmapRaw,
    load: Load,
    submitter: Submitter,
}

/// `load.depth` operations at a time on `file`.
pub fn uring(file: &File, load: Load, submitter: Submitter) -> Result<impl Contender + use<>> {
    let batch = if submitter == Submitter::Caller { load.depth } else { load.batch() };
    let mut ring = Uring::new(file, load, submitter)?;
    let mut cursor = Cursor::new(load, file.metadata()?.len());
    Ok(move |ops| drive(&mut ring, &mut cursor, load, batch, ops))
}

impl Uring {
    /// A ring with a buffer for each of `load.depth` slots.
    pub fn new(file: &File, load: Load, submitter: Submitter) -> Result<Self> {
        let mut builder = IoUring::builder();
        match submitter {
            Submitter::Caller => {
                builder.setup_single_issuer().setup_defer_taskrun();
            }
            Submitter::KernelThread => {
                builder.setup_sqpoll(1);
            }
        };
        // The kernel thread gives entries back only after it has completed their whole batch.
        let ring = builder.build(2 * load.depth as u32).context("cannot set up io_uring")?;
        let buffers = MmapRaw::from(data::buffer(load.len * load.depth)?);
        let whole = libc::iovec { iov_base: buffers.as_mut_ptr().cast(), iov_len: buffers.len() };
        // SAFETY: the kernel pins these pages, so they stay valid for it even after they are unmapped.
        unsafe { ring.submitter().register_buffers(&[whole])? };
        ring.submitter().register_files(&[file.as_raw_fd()])?;
        Ok(Self { ring, buffers, load, submitter })
    }

    /// Like [`Ring::push`], for the first `len` bytes of the slot's buffer.
    pub fn push_part(&mut self, slot: usize, offset: u64, len: usize) -> Result<()> {
        let (file, buffer, len) =
            (types::Fixed(0), self.address(slot), len.min(self.load.len) as u32);
        let entry = if self.load.is_write {
            opcode::WriteFixed::new(file, buffer, len, 0).offset(offset).build()
        } else {
            opcode::ReadFixed::new(file, buffer, len, 0).offset(offset).build()
        };
        // SAFETY: the entry names only the registered file and a part of the registered buffer.
        Ok(unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }?)
    }

    fn address(&self, slot: usize) -> *mut u8 {
        assert!(slot < self.load.depth);
        self.buffers.as_mut_ptr().wrapping_add(slot * self.load.len)
    }
}

impl Ring for Uring {
    fn push(&mut self, slot: usize, offset: u64) -> Result<()> {
        self.push_part(slot, offset, self.load.len)
    }

    fn submit(&mut self) -> Result<()> {
        self.ring.submit()?;
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<(usize, usize)>> {
        let Some(done) = self.ring.completion().next() else { return Ok(None) };
        let failed = |_| io::Error::from_raw_os_error(-done.result());
        Ok(Some((done.user_data() as usize, done.result().try_into().map_err(failed)?)))
    }

    fn wait(&mut self) -> Result<(usize, usize)> {
        // With a kernel thread this makes no system call unless the thread sleeps.
        let wanted = usize::from(self.submitter == Submitter::Caller);
        loop {
            match self.ring.submit_and_wait(wanted) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error.into());
                }
                _ => {}
            }
            if let Some(done) = self.poll()? {
                return Ok(done);
            }
            std::hint::spin_loop();
        }
    }

    fn buffer(&self, slot: usize) -> &[u8] {
        // SAFETY: the range is inside `buffers`, and `drive`, the only caller, asks for a slot only
        // after the kernel has finished with it.
        unsafe { std::slice::from_raw_parts(self.address(slot), self.load.len) }
    }
}
