//! Growing a mounted volume: its image, then its loop device, then its file system.
//!
//! Each is at least as long as the next at every moment, and each step can be repeated. So growth
//! that is cut short loses nothing, and the same call finishes it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::thread::CapabilitySet;

use crate::image::{self, MIB};
use crate::{FileSystem, about, find_records, loop_device, refuse, require_root, tool};

const XFS_MAGIC: u32 = 0x5846_5342;

/// What [`grow`] has done.
#[derive(Clone, Copy, Debug)]
pub struct Grown {
    /// The volume's bytes before.
    pub from: u64,
    /// Its bytes now.
    pub to: u64,
}

/// Grows the volume that [`create`](crate::create) made at `dir` to `size` bytes, while it is in
/// use. It never shrinks one. Needs root.
pub fn grow(dir: impl AsRef<Path>, size: u64) -> io::Result<Grown> {
    require_root()?;
    let (dir, record, _) = find_records(dir.as_ref())?;
    let Some(device) = record.device().filter(|_| record.is_mounted()) else {
        return Err(refuse(format!(
            "the volume made at {dir:?} is not mounted there; mount it first"
        )));
    };
    if record.drive.is_some() {
        return Err(refuse(format!("the volume at {dir:?} has all of its drive already")));
    }
    let is_xfs =
        rustix::fs::statfs(&dir).map_err(about("cannot use", &dir))?.f_type as u32 == XFS_MAGIC;
    let file_system = if is_xfs { FileSystem::Xfs } else { FileSystem::Ext4 };

    let path =
        record.image.clone().map_or_else(|| record.ram_dir().join(image::RAM_NAME), PathBuf::from);
    let file = File::options().write(true).open(&path).map_err(about("cannot open", &path))?;
    if file.try_lock().is_err() {
        return Err(refuse(format!("another command is working on {dir:?}; wait for it")));
    }
    let node = loop_device::path_of(device)?;
    let mut device = File::open(&node).map_err(about("cannot open", &node))?;
    if !loop_device::is_over(&device, &file)? {
        return Err(refuse(format!("{path:?} is no longer the volume's image; move that back")));
    }
    let (from, to) = (device.seek(SeekFrom::End(0))?, image::whole_blocks(size));
    if to < from {
        return Err(refuse(format!(
            "the volume has {} MiB and cannot shrink; give its new size, not the amount to add",
            from / MIB
        )));
    }
    let (room, resource) = match &record.image {
        None => (image::available_memory()?, "more memory"),
        Some(_) => (image::available_space(&path)?, "more disk space"),
    };
    image::check_room(to.saturating_sub(file.metadata()?.len()), room, resource)?;
    let capabilities = rustix::thread::capabilities(None)?.effective;
    if file_system == FileSystem::Ext4 && !capabilities.contains(CapabilitySet::SYS_RESOURCE) {
        return Err(refuse("growing ext4 needs CAP_SYS_RESOURCE, which this process lacks"));
    }

    // Whatever an earlier try left past the device's end holds nothing.
    file.set_len(from)?;
    if record.image.is_none() {
        image::resize_tmpfs(&record.ram_dir(), to)?;
    }
    let reserve = || rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, to);
    reserve()
        .inspect_err(|_| drop(file.set_len(from)))
        .map_err(about("cannot reserve space for", &path))?;
    // A power cut must not leave a file system that is longer than its image.
    file.sync_all()?;
    loop_device::update_capacity(&device).map_err(about("cannot enlarge", &node))?;
    tool::grow(&node, &dir, file_system).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("{error}; nothing is lost, and the same command tries again"),
        )
    })?;
    // Zeroing the new metadata has punched holes.
    reserve().map_err(about("cannot reserve space for", &path))?;
    Ok(Grown { from, to })
}
