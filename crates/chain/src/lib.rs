//! Write Byway's storage functions in Rust. This crate is to Rust what `byway.h` is to C.
//!
//! A function is called once per hop. Each time it asks for more reads, finishes with a result, or
//! fails. A panic fails the chain. The `example` folder is a project to copy.
//!
//! ```
//! use byway_chain::Chain;
//!
//! byway_chain::entry!(follow);
//!
//! /// Follows a linked list to its end.
//! fn follow(chain: &mut Chain) -> Result<(), i32> {
//!     match u64::from_le_bytes(*chain.data().first_chunk().ok_or(1)?) {
//!         0 => chain.done(0),
//!         next => chain.read(next, 8),
//!     }
//!     Ok(())
//! }
//! ```

#![no_std]

mod entry;

use core::ops::Range;

#[doc(hidden)]
pub use entry::{Context, run};

/// The most reads in one hop.
pub const MAX_READS: usize = 16;
/// The most bytes in one hop, over all its reads.
pub const MAX_READ_BYTES: usize = 64 << 10;
/// The size of the scratch page, which bounds a chain's input.
pub const SCRATCH_BYTES: usize = 4096;
/// The longest result.
pub const MAX_RESULT_BYTES: usize = 64 << 10;
/// The most files that one chain is given.
pub const MAX_FILES: usize = 64;

/// The fields of `struct byway_chain` that come before `scratch`.
#[repr(C)]
struct Control {
    hop: u32,
    input_len: u32,
    count: u32,
    data_len: u32,
    done: u32,
    result_len: u32,
    next_count: u32,
    file_count: u32,
    next_file: [u8; MAX_READS],
    append_count: u32,
    append_offset: u32,
    append_len: u32,
    reserved: u32,
    got: [u32; MAX_READS],
    /// Each read's offset and length.
    next: [[u64; 2]; MAX_READS],
}

/// What a function sees in one hop.
pub struct Chain<'a> {
    /// The input at first, then zeros. It lasts from hop to hop, and holds the result at the end.
    pub scratch: &'a mut [u8; SCRATCH_BYTES],
    control: &'a mut Control,
    data: &'a [u8; MAX_READ_BYTES],
}

impl<'a> Chain<'a> {
    /// The number of earlier calls.
    #[inline]
    pub fn hop(&self) -> u32 {
        self.control.hop
    }

    /// The part of `scratch` that the caller filled.
    #[inline]
    pub fn input(&self) -> &[u8] {
        &self.scratch[..self.control.input_len as usize]
    }

    /// The hop's reads back to back, each as long as was asked for, and then zeros.
    #[inline]
    pub fn data(&self) -> &'a [u8; MAX_READ_BYTES] {
        self.data
    }

    /// The bytes that the file had for each read, which are fewer than asked for at its end.
    #[inline]
    pub fn got(&self) -> &[u32] {
        &self.control.got[..self.control.count as usize]
    }

    /// The sum of [`Chain::got`].
    #[inline]
    pub fn data_len(&self) -> usize {
        self.control.data_len as usize
    }

    /// The number of files that the caller gave.
    #[inline]
    pub fn files(&self) -> usize {
        self.control.file_count as usize
    }

    /// Adds a read of file 0 to the next hop. One more than [`MAX_READS`] fails the chain.
    #[inline]
    pub fn read(&mut self, offset: u64, len: usize) {
        self.control.next[self.control.next_count as usize % MAX_READS] = [offset, len as u64];
        self.control.next_count += 1;
    }

    /// Like [`Chain::read`], of any file. A number that the chain lacks fails it.
    #[inline]
    pub fn read_file(&mut self, file: usize, offset: u64, len: usize) {
        let index = self.control.next_count as usize % MAX_READS;
        self.control.next_file[index] = file.min(MAX_FILES) as u8;
        self.read(offset, len);
    }

    /// Adds a range of [`Chain::data`] to the result. A hop may append once.
    #[inline]
    pub fn append_data(&mut self, range: Range<usize>) {
        self.append(SCRATCH_BYTES + range.start, self.data[range].len());
    }

    /// Adds a range of `scratch`, as it is when the hop ends, to the result. A hop may append once.
    #[inline]
    pub fn append_scratch(&mut self, range: Range<usize>) {
        self.append(range.start, self.scratch[range].len());
    }

    #[inline]
    fn append(&mut self, from_scratch: usize, len: usize) {
        self.control.append_count += 1;
        self.control.append_offset = (size_of::<Control>() + from_scratch) as u32;
        self.control.append_len = len as u32;
    }

    /// Ends the chain. Its result is what was appended, and then the first `len` bytes of `scratch`.
    #[inline]
    pub fn done(&mut self, len: usize) {
        self.control.done = 1;
        self.control.result_len = len.try_into().unwrap_or(u32::MAX);
    }
}
