//! Builds a disk's stack from its files: file, then qcow2, then mirror, then encryption, each optional.
//! The mirror is under the encryption, so a copy holds only ciphertext.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use byway::Runtime;
use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::record::{BITMAP_SUFFIX, Mirroring, Record, about, beside, folder};
use super::{DiskOptions, Format};
use crate::function::{damaged, read_vec, refused};
use crate::store::SharedQueue;
use crate::{Crypt, Function, Layout, Leg, Mirror, MirrorStatus, Nbd, Qcow2, Store, VolumeKey};

/// The longest chain of backing files.
pub(super) const MAX_CHAIN: usize = 200;

/// All that it takes to open a disk, with nothing left to guess, ask or derive.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub path: std::ffi::OsString,
    pub format: Format,
    pub writable: bool,
    key: Option<VolumeKey>,
}

/// Opens a disk's files and numbers them.
pub(crate) struct Files {
    runtime: Runtime,
    queue: SharedQueue,
    pub opened: Vec<Arc<byway::File>>,
    /// The path of each image in the chain, from the top down.
    pub chain: Vec<PathBuf>,
}

impl Files {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            runtime: runtime.clone(),
            queue: SharedQueue::new(runtime),
            opened: Vec::new(),
            chain: Vec::new(),
        }
    }

    pub fn open(&mut self, path: &Path, writable: bool) -> io::Result<Box<dyn Function>> {
        let mut open = || {
            let metadata = fs::metadata(path)?;
            let device = metadata.file_type().is_block_device();
            if !metadata.is_file() && !device {
                return Err(refused("not a file or a block device"));
            }
            // Root would be let in, and snapshots are marked this way.
            if writable && metadata.mode() & 0o222 == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "the file is read-only",
                ));
            }
            // The kernel refuses this for a device that is mounted.
            let exclusive =
                if device && writable { rustix::fs::OFlags::EXCL.bits() as i32 } else { 0 };
            let file = Arc::new(
                self.runtime
                    .options()
                    .prefer_direct(true)
                    .read(true)
                    .write(writable)
                    .custom_flags(exclusive)
                    .open(path)?,
            );
            let store = Store::new(Arc::clone(&file), writable)?.numbered(self.opened.len() as u16);
            self.opened.push(file);
            Ok(store.batched(&self.queue))
        };
        Ok(Box::new(open().map_err(|error| about(path, error))?))
    }

    /// Opens a file, as raw or with its chain of backing files.
    pub fn image(
        &mut self,
        path: &Path,
        qcow2: bool,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        if qcow2 {
            return Ok(Box::new(self.qcow2(path, writable)?));
        }
        self.enter(path)?;
        self.open(path, writable)
    }

    pub fn qcow2(&mut self, path: &Path, writable: bool) -> io::Result<Qcow2> {
        self.enter(path)?;
        let mut below_failed = false;
        Qcow2::open(self.open(path, writable)?, writable, |backing| {
            self.image(&folder(path).join(&backing.path), backing.qcow2, false)
                .inspect_err(|_| below_failed = true)
        })
        .map_err(|error| if below_failed { error } else { about(path, error) })
    }

    fn enter(&mut self, path: &Path) -> io::Result<()> {
        let path = locate(path)?;
        if self.chain.contains(&path) || self.chain.len() > MAX_CHAIN {
            return Err(about(
                &path,
                damaged(format!("the backing files form a loop, or are more than {MAX_CHAIN}")),
            ));
        }
        self.chain.push(path);
        Ok(())
    }

    pub fn target(&mut self, target: &str, writable: bool) -> io::Result<Box<dyn Function>> {
        if Nbd::is_uri(target) {
            Ok(Box::new(Nbd::connect(target)?))
        } else {
            self.open(Path::new(target), writable)
        }
    }

    fn copy(
        &mut self,
        disk: &Path,
        mirroring: &Mirroring,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        if mirroring.disk != disk {
            return Err(refused("the disk has been moved or copied; add the mirror again"));
        }
        if mirroring.created.is_some()
            && fs::metadata(&mirroring.target)?.created().ok() != mirroring.created
        {
            return Err(refused("it has been replaced by another file; add the mirror again"));
        }
        self.target(&mirroring.target, writable)
    }

    pub(super) fn mirror(
        &mut self,
        disk: &Path,
        image: Box<dyn Function>,
        mirroring: &Mirroring,
    ) -> io::Result<Mirror> {
        let copy = self.copy(disk, mirroring, true);
        Mirror::open(image, copy, self.open(&beside(disk, BITMAP_SUFFIX), true)?)
    }

    pub fn mirror_status(&mut self, disk: &Path) -> io::Result<MirrorStatus> {
        Mirror::status(self.open(&beside(disk, BITMAP_SUFFIX), false)?)
    }

    /// Everything under the encryption.
    pub fn container(
        &mut self,
        path: &Path,
        format: Format,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        let image = self.image(path, format.is_qcow2(), writable)?;
        let Some(Record { mirror: Some(mirroring), format: recorded, .. }) = Record::load(path)?
        else {
            return Ok(image);
        };
        match (writable, recorded.is_qcow2() == format.is_qcow2()) {
            (true, true) => Ok(Box::new(self.mirror(path, image, &mirroring)?)),
            (true, false) => Err(refused(format!(
                "the disk is mirrored as {}, and must be written as that",
                recorded.name()
            ))),
            (false, true) if self.mirror_status(path)?.behind == Some(Leg::Primary) => {
                let below = self.copy(path, &mirroring, false)?;
                Ok(Box::new(Prefix { below, size: image.size() }))
            }
            (false, _) => Ok(image),
        }
    }
}

/// The path by which a disk is known, whatever links lead to it.
pub(crate) fn locate(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().map_err(|error| about(path, error))
}

/// The format that is given, or else recorded, or else raw.
pub(super) fn format_of(
    runtime: &Runtime,
    path: &Path,
    given: Option<Format>,
) -> io::Result<Format> {
    if let Some(format) = given {
        return Ok(format);
    }
    if let Some(record) = Record::load(path)? {
        return Ok(record.format);
    }
    // A guest can write these bytes, so they decide nothing. They only stop an image being taken for raw.
    let mut file = Files::new(runtime).open(path, false)?;
    let len = file.size().min(8);
    let start = read_vec(&mut *file, 0, len)?;
    let signatures = [(&crate::qcow2::MAGIC[..], "qcow2"), (&crate::crypt::MAGIC, "luks")];
    match signatures.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, name)) => Err(about(
            path,
            refused(format!(
                "no format is recorded, and it starts like {name}; give the format: {name} or raw"
            )),
        )),
        None => Ok(Format::Raw),
    }
}

pub(super) fn plain_layout(path: &Path, given: Option<Layout>) -> io::Result<Layout> {
    Ok(given.or(Record::load(path)?.and_then(|record| record.plain)).unwrap_or_default())
}

impl Recipe {
    /// Determines the format and unlocks the key. `path` comes from [`locate`].
    pub fn new(runtime: &Runtime, path: &Path, options: &DiskOptions) -> io::Result<Self> {
        let format = format_of(runtime, path, options.format)?;
        let key = match (format, &options.secret) {
            (Format::Raw | Format::Qcow2, None) => None,
            (Format::Raw | Format::Qcow2, Some(_)) => {
                return Err(about(
                    path,
                    refused(format!(
                        "a key was given, but the format {} is not encrypted",
                        format.name()
                    )),
                ));
            }
            (_, None) => {
                return Err(about(path, refused("the disk is encrypted, and no key was given")));
            }
            (Format::Plain, Some(key)) => {
                Some(VolumeKey { key: key.clone(), layout: plain_layout(path, options.plain)? })
            }
            (_, Some(passphrase)) => {
                let mut container = Files::new(runtime).container(path, format, false)?;
                Some(
                    VolumeKey::unlock(&mut *container, passphrase)
                        .map_err(|error| about(path, error))?,
                )
            }
        };
        Ok(Self { path: path.into(), format, writable: options.writable, key })
    }

    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    /// A writer's claim. A reader gets none, but is refused tables that a writer is changing.
    pub fn claim(&self) -> io::Result<Option<Claim>> {
        let claim = (self.writable || self.format.is_qcow2())
            .then(|| Claim::take(self.path()))
            .transpose()?;
        Ok(claim.filter(|_| self.writable))
    }

    pub fn build(&self, files: &mut Files) -> io::Result<Box<dyn Function>> {
        let container = files.container(self.path(), self.format, self.writable)?;
        Ok(match &self.key {
            Some(key) => Box::new(Crypt::new(container, key)?),
            None => container,
        })
    }
}

/// The start of a disk that is longer than what it is a copy of.
struct Prefix {
    below: Box<dyn Function>,
    size: u64,
}

impl Function for Prefix {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.below.read(buf, offset)
    }

    fn write(&mut self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }
}
