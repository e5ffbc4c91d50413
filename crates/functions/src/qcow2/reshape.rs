//! Changing an image's size or its backing image.

use std::io;

use zerocopy::IntoBytes;

use super::header::MAX_L1_ENTRIES;
use super::map::{ALL, Entry};
use super::{Backing, Qcow2};
use crate::Function;
use crate::function::{is_zero, pieces, refused, unsupported};

impl Qcow2 {
    /// Copies in everything that comes from backing images, and then stops naming one. The disk's
    /// contents are the same at every moment. `progress` gets the bytes done and the total.
    pub fn merge(&mut self, progress: &mut dyn FnMut(u64, u64)) -> io::Result<()> {
        self.copy_inherited(None, progress)?;
        self.header.set_backing(None);
        self.header.update(self.file.raw())?;
        self.backing = None;
        Ok(())
    }

    /// Copies in what the backing image `parent` holds itself, closes the image, and has it name
    /// `grandparent`. The last step is not atomic, so this is for a file that has no name yet.
    pub(crate) fn skip_parent(
        mut self,
        parent: &Self,
        grandparent: Option<&Backing>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> io::Result<()> {
        self.copy_inherited(grandparent.map(|_| parent), progress)?;
        self.close()?;
        self.header.set_backing(grandparent);
        self.file.raw().write(&self.header.encode()?, 0)?;
        self.file.raw().flush()
    }

    /// Copies in what comes from the backing image, except what `parent` itself inherits.
    fn copy_inherited(
        &mut self,
        parent: Option<&Self>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> io::Result<()> {
        self.check_writable()?;
        let cluster = self.header.cluster();
        let mut buf = vec![0; cluster as usize];
        for piece in pieces(0, self.size(), cluster) {
            let (offset, len, entry) = (piece.offset, piece.len as u64, self.entry(piece.offset));
            progress(offset + len, self.size());
            let is_unchanged = entry.allocated | entry.zero == ALL
                || match parent {
                    Some(parent) => parent.inherits(offset, len),
                    None => self.count_zeros(offset, len) == len,
                };
            if is_unchanged {
                continue;
            }
            self.read_range(&mut buf, offset)?;
            match (is_zero(&buf[..piece.len]), parent, self.entry_of_zeros()) {
                (true, None, _) => {}
                (true, Some(_), Some(zeros)) => self.replace_entry(offset, zeros)?,
                _ => self.write_piece(&buf, offset)?,
            }
        }
        self.flush()
    }

    /// The header's size changes last when the disk grows and first when it shrinks, so a crash leaves
    /// one size or the other, and whole contents.
    pub(super) fn set_size(&mut self, size: u64) -> io::Result<()> {
        self.check_writable()?;
        if self.header.bitmaps_extension().is_some() {
            return Err(unsupported("the image has persistent bitmaps; use `qemu-img resize`"));
        } else if self.header.version == 2 && self.header.snapshots != 0 {
            return Err(unsupported(
                "a version 2 image with internal snapshots has a fixed size; run `qemu-img amend -o compat=1.1`",
            ));
        }
        let (old, cluster) = (self.size(), self.header.cluster());
        self.grow_l1(self.header.l1_entries_for(size))?;
        // A longer backing image, or the rest of the last cluster, would show otherwise.
        self.zero_range(old, size)?;
        self.flush()?;
        self.header.size.set(size);
        self.header.update(self.file.raw())?;
        let mut offset = size.next_multiple_of(cluster);
        while offset < old {
            if self.entry(offset) != Entry::UNALLOCATED {
                self.replace_entry(offset, Entry::UNALLOCATED)?;
            }
            offset += self.source(offset, u64::MAX).1.max(cluster);
        }
        self.flush()
    }

    /// Moves the L1 table to the end of the file, if it has fewer than `entries`.
    fn grow_l1(&mut self, entries: u64) -> io::Result<()> {
        let (cluster, old_entries) =
            (self.header.cluster(), u64::from(self.header.l1_entries.get()));
        if entries <= old_entries {
            return Ok(());
        } else if entries > MAX_L1_ENTRIES {
            return Err(refused(
                "a disk of that size needs larger clusters; `qemu-img convert` makes a copy with them",
            ));
        }
        self.flush()?;
        let refcounts = self.refcounts.as_mut().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let file = self.file.raw();
        let offset =
            refcounts.append(file, &mut self.header, (entries * 8).div_ceil(cluster))? * cluster;
        file.write(self.map.l1().as_bytes(), offset)?;
        file.flush()?;
        let old_start = self.header.l1_offset.get() / cluster;
        let mut moved = self.header.clone();
        moved.l1_offset.set(offset);
        moved.l1_entries.set(entries as u32);
        // After a failure either table may be the one on the medium, so neither can be changed.
        moved.update(file).inspect_err(|_| self.refcounts = None)?;
        self.header = moved;
        self.map.grow_l1(entries as usize);
        self.replaced.extend(old_start..old_start + (old_entries * 8).div_ceil(cluster));
        Ok(())
    }
}
