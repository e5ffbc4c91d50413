//! Copying from a memory map: the limit for one core, with no device and no checks.
#![allow(unsafe_code, reason = "maps a file")]

use std::fs::File;

use anyhow::Result;
use memmap2::MmapOptions;

use crate::load::{Cursor, Load};
use crate::{Contender, data};

/// Reads by copying from a populated map of `file`.
pub fn mapped(file: &File, load: Load) -> Result<impl Contender + use<>> {
    // SAFETY: the file is the benchmark's own, and nothing changes it while cells read it.
    let map = unsafe { MmapOptions::new().populate().map(file)? };
    let mut cursor = Cursor::new(load, map.len() as u64);
    let mut buffer = data::buffer(load.len)?;
    Ok(move |ops| {
        (0..ops).try_for_each(|_| {
            let offset = cursor.offset();
            buffer.copy_from_slice(&map[offset as usize..][..load.len]);
            cursor.look(&buffer, offset)
        })
    })
}
