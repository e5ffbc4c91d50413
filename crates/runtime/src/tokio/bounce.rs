//! Buffers for the blocking pool.

use std::ops::{Deref, DerefMut, Range};

use rustix::fs::OFlags;

use crate::File;

/// The most that `O_DIRECT` asks of a buffer's address.
const ALIGN: usize = 4096;

fn is_uncached(file: &File) -> bool {
    file.binding().flags().contains(OFlags::DIRECT)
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
