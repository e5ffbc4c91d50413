//! Disks by path: making, describing and opening them.

pub(crate) mod claim;
pub mod mirroring;
pub(crate) mod recipe;
pub(crate) mod record;
pub mod snapshots;

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use byway::Runtime;
use claim::Claim;
use recipe::{Files, Recipe, format_of, locate};
pub use record::Format;
use record::{Record, about, draft, publish};

use crate::function::{check_range, refused};
use crate::{
    Crypt, Function, Geometry, Layout, LuksOptions, MirrorStatus, Qcow2, Secret, Store, VolumeKey,
};

/// How to open a disk.
#[derive(Clone, Debug, Default)]
pub struct DiskOptions {
    /// Its format, if not the recorded one. A file with no record is raw.
    pub format: Option<Format>,
    /// The passphrase of a LUKS disk, or the key of a plain one.
    pub secret: Option<Secret>,
    /// The layout of a plain disk, if not the recorded or default one.
    pub plain: Option<Layout>,
    /// Whether it may be written.
    pub writable: bool,
}

/// How to make a disk.
#[derive(Clone, Debug)]
pub struct CreateOptions {
    /// Its format.
    pub format: Format,
    /// The passphrase of a LUKS disk, or the key of a plain one.
    pub secret: Option<Secret>,
    /// The cluster size of a qcow2 image.
    pub cluster: u64,
    /// The header of a LUKS disk.
    pub luks: LuksOptions,
    /// The layout of a plain disk.
    pub plain: Layout,
}

impl Default for CreateOptions {
    fn default() -> Self {
        Self {
            format: Format::Raw,
            secret: None,
            cluster: Qcow2::DEFAULT_CLUSTER,
            luks: LuksOptions::default(),
            plain: Layout::default(),
        }
    }
}

/// What can be said of a disk without its key.
#[derive(Clone, Debug)]
pub struct Info {
    /// Its format.
    pub format: Format,
    /// Its size as a guest sees it.
    pub size: u64,
    /// The space that its own file takes.
    pub allocated: u64,
    /// The cluster size of a qcow2 image.
    pub cluster: Option<u64>,
    /// The sector size of an encrypted disk.
    pub sector: Option<u32>,
    /// Its backing files, nearest first.
    pub backing: Vec<PathBuf>,
    /// Where it is mirrored to, and how that stands.
    pub mirror: Option<(String, MirrorStatus)>,
}

/// A disk that is open in this process, with all of its functions. Dropping it flushes it, but only
/// [`flush`](Function::flush) and [`close`](Function::close) report errors.
pub struct Disk {
    stack: Box<dyn Function>,
    runtime: Runtime,
    recipe: Recipe,
    _claim: Option<Claim>,
}

impl Disk {
    /// Makes a disk of `size` bytes in a new private file, and records its format.
    pub fn create(path: impl AsRef<Path>, size: u64, options: &CreateOptions) -> io::Result<()> {
        let (path, format) = (path.as_ref(), options.format);
        let (header, sector) = match format {
            Format::Luks | Format::Qcow2Luks => (options.luks.header_len(), options.luks.sector),
            Format::Plain => (options.plain.offset, options.plain.sector),
            Format::Raw | Format::Qcow2 => (0, 512),
        };
        if size == 0 || !size.is_multiple_of(sector.into()) || size >= 1 << 62 {
            return Err(refused(format!(
                "the size must be a positive multiple of {sector} bytes, under 4 EiB"
            )));
        }
        if format.is_encrypted() != options.secret.is_some() {
            let needs = if format.is_encrypted() { "needs a key" } else { "takes no key" };
            return Err(refused(format!("the format {} {needs}", format.name())));
        }
        if path.symlink_metadata().is_ok() {
            return Err(about(path, io::ErrorKind::AlreadyExists.into()));
        }

        let file = draft(path, None)?;
        let mut disk: Box<dyn Function> = Box::new(local_store(file.as_file())?);
        if format.is_qcow2() {
            Qcow2::create(&mut *disk, header + size, options.cluster, None)?;
            disk = Box::new(Qcow2::open(disk, true, |_| Err(io::ErrorKind::NotFound.into()))?);
        } else {
            disk.resize(header.saturating_add(size))?;
        }
        match (format, options.secret.clone()) {
            (Format::Plain, Some(key)) => {
                disk = Box::new(Crypt::new(disk, &VolumeKey { key, layout: options.plain })?)
            }
            (_, Some(passphrase)) => options.luks.format(&mut *disk, &passphrase)?,
            (_, None) => {}
        }
        disk.close()?;
        publish(file, path, false)?;
        Record::new(format, (format == Format::Plain).then_some(options.plain)).save(path)
    }

    /// The format of the disk at `path`: `given`, or else the recorded one, or else raw. An unrecorded
    /// file that starts like a qcow2 or LUKS image is refused, not guessed at.
    pub fn format(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        given: Option<Format>,
    ) -> io::Result<Format> {
        format_of(runtime, &locate(path.as_ref())?, given)
    }

    /// Describes a disk, which may be in use.
    pub fn info(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        format: Option<Format>,
    ) -> io::Result<Info> {
        let path = locate(path.as_ref())?;
        let format = format_of(runtime, &path, format)?;
        let mut files = Files::new(runtime);
        let mut image = files.image(&path, format.is_qcow2(), false)?;
        let layout = match format {
            Format::Luks | Format::Qcow2Luks => {
                Some(Layout::of_luks(&mut *image).map_err(|error| about(&path, error))?)
            }
            Format::Plain => Some(recipe::plain_layout(&path, None)?),
            Format::Raw | Format::Qcow2 => None,
        };
        Ok(Info {
            format,
            size: layout.map_or(Ok(image.size()), |layout| layout.size(image.size()))?,
            allocated: fs::metadata(&path)?.blocks() * 512,
            cluster: image.geometry().chunk,
            sector: layout.map(|layout| layout.sector),
            mirror: mirroring::status(runtime, &path)?,
            backing: files.chain.split_off(1),
        })
    }

    /// Opens a disk. A disk has one writer at a time, and a qcow2 image that has one cannot be opened for
    /// reading either, though its snapshots can. Both get [`ResourceBusy`](io::ErrorKind::ResourceBusy).
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
    ) -> io::Result<Self> {
        let path = locate(path.as_ref())?;
        let recipe = Recipe::new(runtime, &path, options)?;
        let claim = recipe.claim()?;
        Ok(Self {
            stack: recipe.build(&mut Files::new(runtime))?,
            runtime: runtime.clone(),
            recipe,
            _claim: claim,
        })
    }

    /// Takes a snapshot of a writable qcow2 disk, and carries on above it.
    pub fn snapshot(&mut self, name: &str) -> io::Result<()> {
        if !self.recipe.writable || !self.recipe.format.is_qcow2() {
            return Err(refused("only a qcow2 disk that is open for writing can take a snapshot"));
        }
        self.stack.close()?;
        // Whatever happens next, the old stack must not write to what may now be a snapshot.
        self.stack = Box::new(Closed);
        let frozen = snapshots::freeze(self.recipe.path(), name);
        self.stack = self.recipe.build(&mut Files::new(&self.runtime))?;
        frozen
    }

    /// Brings a mirror's legs into agreement, as far as both work. `progress` gets the bytes done and
    /// the total.
    pub fn resynchronise(&mut self, progress: &mut dyn FnMut(u64, u64)) -> io::Result<()> {
        finish_background(&mut *self.stack, progress)
    }

    fn check_write(&self, offset: u64, len: u64) -> io::Result<()> {
        if !self.recipe.writable {
            return Err(io::Error::new(
                io::ErrorKind::ReadOnlyFilesystem,
                "the disk is open for reading only",
            ));
        }
        check_range(self.size(), offset, len)
    }
}

fn finish_background(
    disk: &mut dyn Function,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let total = disk.background()?;
    let mut left = total;
    while left > 0 {
        left = disk.background()?;
        progress(total.saturating_sub(left), total);
    }
    Ok(())
}

fn local_store(file: &fs::File) -> io::Result<Store> {
    Store::new(Runtime::local().adopt(file.try_clone()?)?, true)
}

impl Function for Disk {
    fn size(&self) -> u64 {
        self.stack.size()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        self.stack.read(buf, offset)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_write(offset, data.len() as u64)?;
        self.stack.write(data, offset)
    }

    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.check_write(offset, len)?;
        self.stack.write_zeros(offset, len)
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(&mut *self.stack)
    }

    fn geometry(&self) -> Geometry {
        self.stack.geometry()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if let Err(error) = self.stack.close() {
            tracing::warn!("closing {:?}: {error}", self.recipe.path());
        }
    }
}

/// What is left of a disk that could not be opened again after a snapshot.
struct Closed;

impl Function for Closed {
    fn size(&self) -> u64 {
        0
    }

    fn read(&mut self, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::NotConnected.into())
    }

    fn write(&mut self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::NotConnected.into())
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }
}
