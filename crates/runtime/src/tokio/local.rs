//! The local route: reads that the page cache answers at once, and buffers for the blocking pool.

use std::io::IoSliceMut;
use std::ops::{Deref, DerefMut, Range};

use rustix::fs::OFlags;
use rustix::io::{ReadWriteFlags, preadv2};

use super::slots::LARGE;
use crate::File;

/// The most that `O_DIRECT` asks of a buffer's address.
const ALIGN: usize = 4096;

fn is_uncached(file: &File) -> bool {
    file.binding().flags().contains(OFlags::DIRECT)
}

/// Reads from the page cache in this task, unless that would wait or take long. The blocking pool
/// takes twenty times as long.
pub fn read_cached(file: &File, into: &mut [u8], offset: u64) -> Option<usize> {
    // To this call, an offset of all ones means the position.
    if into.len() > LARGE || offset > i64::MAX as u64 || is_uncached(file) {
        return None;
    }
    let (binding, mut total) = (file.binding(), 0);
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

/// Bytes for another thread's system call, aligned if the file has `O_DIRECT`.
pub struct Bounce {
    memory: Vec<u8>,
    bytes: Range<usize>,
}

impl Bounce {
    pub fn zeroed(file: &File, len: usize) -> Self {
        let align = if is_uncached(file) { ALIGN } else { 1 };
        let memory = vec![0; len + align - 1];
        let start = memory.as_ptr().align_offset(align);
        Self { memory, bytes: start..start + len }
    }

    pub fn copy(file: &File, data: &[u8]) -> Self {
        if !is_uncached(file) {
            return Self { memory: data.into(), bytes: 0..data.len() };
        }
        let mut bounce = Self::zeroed(file, data.len());
        bounce.copy_from_slice(data);
        bounce
    }
}

impl Deref for Bounce {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.bytes.clone()]
    }
}

impl DerefMut for Bounce {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.bytes.clone()]
    }
}
