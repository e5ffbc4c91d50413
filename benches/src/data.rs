//! Files of random bytes, each byte a function of its offset so that reads can be checked.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use memmap2::{Advice, MmapMut};
use rustix::fs::FallocateFlags;

use crate::{Backing, Lab, MIB, Site, Skip, interrupt};

/// SplitMix64's output function.
fn word(index: u64) -> [u8; 8] {
    let mix = |x: u64, shift: u32, factor: u64| (x ^ (x >> shift)).wrapping_mul(factor);
    let x = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = mix(mix(x, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
    (x ^ (x >> 31)).to_le_bytes()
}

/// Fills `buffer` with the bytes that belong at `offset`. Both are multiples of eight.
pub fn fill(buffer: &mut [u8], offset: u64) {
    for (bytes, index) in buffer.as_chunks_mut().0.iter_mut().zip(offset / 8..) {
        *bytes = word(index);
    }
}

/// Whether `bytes` are those that belong at `offset`.
pub fn belongs(bytes: &[u8], offset: u64) -> bool {
    let expected = (offset / 8..).flat_map(word).skip(offset as usize % 8);
    bytes.iter().copied().eq(expected.take(bytes.len()))
}

/// Page-aligned memory, in huge pages where the kernel has them, filled as from offset 0.
pub fn buffer(len: usize) -> Result<MmapMut> {
    let mut buffer = MmapMut::map_anon(len)?;
    let _ = buffer.advise(Advice::HugePage);
    fill(&mut buffer, 0);
    Ok(buffer)
}

/// Writes and syncs a file of `size` bytes in at least `extents` pieces, leaving it in the page
/// cache, in the large folios that serve the kernel's reads best.
pub fn write_file(path: &Path, size: u64, extents: u64) -> Result<()> {
    let file = File::create(path)?;
    if extents > 1 {
        scatter(&file, size, extents)?;
    }
    let mut chunk = vec![0; size.min(8 * MIB) as usize];
    for offset in (0..size).step_by(chunk.len()) {
        interrupt::check()?;
        chunk.truncate((size - offset) as usize);
        fill(&mut chunk, offset);
        file.write_all_at(&chunk, offset)?;
    }
    Ok(file.sync_all()?)
}

/// Allocates the file piece by piece, each with a spare block in front that is then cut out, so
/// that no two pieces are neighbours on the device.
fn scatter(file: &File, size: u64, pieces: u64) -> Result<()> {
    let block = rustix::fs::fstatvfs(file)?.f_frsize;
    let blocks = size / block;
    let pieces = pieces.min(blocks);
    for piece in 0..pieces {
        interrupt::check()?;
        let [start, end] = [piece, piece + 1].map(|n| n * blocks / pieces * block);
        rustix::fs::fallocate(file, FallocateFlags::empty(), start, end - start + block)?;
        match rustix::fs::fallocate(file, FallocateFlags::COLLAPSE_RANGE, start, block) {
            Err(rustix::io::Errno::OPNOTSUPP) => {
                bail!(Skip("fragmenting a file needs ext4 or XFS, under --disk-dir too".into()))
            }
            collapsed => collapsed?,
        }
    }
    Ok(())
}

/// Drops a file's clean pages from the page cache.
pub fn drop_cache(path: &Path) -> Result<()> {
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
}

/// Options for reading that fail unless the file takes the direct route.
pub fn cached_options(runtime: &byway::Runtime) -> byway::OpenOptions {
    let mut options = runtime.options();
    options.read(true).require_direct(true);
    options
}

/// The same with `O_DIRECT`, which bypasses the read cache. Every cell that measures the device opens
/// its files with these.
pub fn direct_options(runtime: &byway::Runtime) -> byway::OpenOptions {
    let mut options = cached_options(runtime);
    options.custom_flags(libc::O_DIRECT);
    options
}

/// Opens a file for reading and writing with [`direct_options`].
pub fn open_direct(runtime: &byway::Runtime, path: &Path) -> Result<byway::File> {
    let file = direct_options(runtime).write(true).open(path);
    file.with_context(|| format!("cannot open {path:?} on the direct route"))
}

/// Opens a baseline's file for reading and writing, around the page cache if `direct`.
pub fn open_plain(path: &Path, direct: bool) -> Result<File> {
    let flags = libc::O_NOATIME | if direct { libc::O_DIRECT } else { 0 };
    Ok(File::options().read(true).write(true).custom_flags(flags).open(path)?)
}

/// What a [`Dataset`] is to be.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// What its volume is stored in.
    pub backing: Backing,
    /// Bytes in each of its two files.
    pub size: u64,
    /// The least number of extents in each.
    pub extents: u64,
    /// Cells will overwrite it, so it is not shared with those that check what they read.
    pub for_writing: bool,
}

impl Shape {
    /// A freshly written file, for reading.
    pub fn fresh(backing: Backing, size: u64) -> Self {
        Self { backing, size, extents: 1, for_writing: false }
    }
}

/// Two files with the same bytes: one for Byway, and one that it never attaches.
pub struct Dataset {
    /// Where they are.
    pub site: Rc<Site>,
    /// Byway's file.
    pub ours: PathBuf,
    /// The baselines' file.
    pub plain: PathBuf,
    /// Bytes in each.
    pub size: u64,
}

impl Dataset {
    /// The dataset of this shape, shared with the neighbouring cells.
    pub fn get(lab: &mut Lab, shape: Shape) -> Result<Rc<Self>> {
        lab.shared(&format!("{shape:?}"), |lab| {
            let copies = if shape.backing == Backing::Ram { 2 } else { 1 };
            let gaps = shape.extents * 4096;
            Self::write(lab.site(shape.backing, copies * (shape.size + gaps))?, shape)
        })
    }

    /// Writes a dataset on `site`.
    pub fn write(site: Rc<Site>, shape: Shape) -> Result<Self> {
        let (ours, plain) = (site.dir.join("data"), site.plain_dir.join("plain-data"));
        site.require_plain_room(shape.size)?;
        write_file(&ours, shape.size, shape.extents)?;
        // This makes room for the baseline's pages.
        drop_cache(&ours)?;
        write_file(&plain, shape.size, shape.extents)?;
        Ok(Self { site, ours, plain, size: shape.size })
    }

    /// Byway's file, on the direct route and with no read cache.
    pub fn open(&self) -> Result<byway::File> {
        open_direct(&self.site.runtime, &self.ours)
    }

    /// The same through the read cache, which may be empty.
    pub fn open_cached(&self) -> Result<byway::File> {
        Ok(cached_options(&self.site.runtime).open(&self.ours)?)
    }

    /// The baselines' file: cached on a RAM-backed volume, `O_DIRECT` on a disk.
    pub fn open_plain(&self) -> Result<File> {
        open_plain(&self.plain, self.site.backing == Backing::Disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_belong_at_their_own_offset_only() {
        let mut bytes = [0; 64];
        fill(&mut bytes, 4096);
        assert!(belongs(&bytes, 4096) && belongs(&bytes[3..50], 4099));
        assert!(!belongs(&bytes, 4104) && !belongs(&[0; 8], 0));
    }
}
