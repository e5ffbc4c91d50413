//! The parts of a file that nothing has written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{fs, io};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// Holes are filled in aligned pieces of this size, each one command.
pub const PIECE: u64 = byway_client::BUFFER as u64;

/// The end of each hole, by its start. None of them crosses the file's end.
#[derive(Debug, Default)]
pub struct Holes(BTreeMap<u64, u64>);

impl Holes {
    /// Those of a file of `len` bytes that are worth filling.
    pub fn of(file: &fs::File, len: u64) -> io::Result<Self> {
        let find = |what| match seek(file, what) {
            Err(Errno::NXIO) => Ok(len),
            found => found.map(|offset| offset.min(len)),
        };
        let (mut holes, mut data) = (Self::default(), 0);
        while let start = find(SeekFrom::Hole(data))?
            && start < len
        {
            data = find(SeekFrom::Data(start))?.max(start + 1);
            if data - start >= PIECE / 8 {
                holes.add(start..data);
            }
        }
        Ok(holes)
    }

    pub fn add(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.0.insert(hole.start, hole.end);
        }
    }

    /// Removes one hole's part of `range`, and returns it.
    pub fn take(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let last = self.0.range(..range.end).next_back();
        let (&start, &end) = last.filter(|(_, end)| **end > range.start)?;
        self.0.remove(&start);
        self.add(start..range.start);
        self.add(range.end..end);
        Some(start.max(range.start)..end.min(range.end))
    }
}
