//! Disks by path: making, describing and opening them.

mod adapters;
mod backing;
pub(crate) mod claim;
mod files;
pub(crate) mod lending;
pub mod mirroring;
mod paths;
pub(crate) mod recipe;
mod record;
pub mod snapshots;
mod stamp;
pub(crate) mod target;
mod users;

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use adapters::Bytes;
use byway::Runtime;
use claim::Claim;
use files::Files;
use lending::Terms;
use paths::{Draft, Made, about, reached_path, real_path};
use recipe::{Recipe, Survey};
pub use record::Format;
use record::Record;

use crate::function::{check_range, refused};
use crate::{
    BackingFormat, Crypt, Function, Geometry, Layout, LuksOptions, MirrorStatus, Qcow2, Secret,
    Store, VolumeKey,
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
    /// The file that holds its LUKS header, if that is detached.
    pub header: Option<PathBuf>,
    /// The format of a backing file whose image does not record one.
    pub backing_format: Option<BackingFormat>,
    /// Whether an image may name a raw backing file outside its own folder. Any file will do as that,
    /// so leave this unset for a stranger's image.
    pub allow_outside_backing: bool,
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
    claim: Claim,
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
        check_size(size, sector)?;
        if format.is_encrypted() != options.secret.is_some() {
            let needs = if format.is_encrypted() { "needs a key" } else { "takes no key" };
            return Err(refused(format!("the format {} {needs}", format.name())));
        }
        if path.symlink_metadata().is_ok() {
            return Err(about(path, io::ErrorKind::AlreadyExists.into()));
        }

        let (draft, mut made) = (Draft::new(path, None)?, Made::default());
        let mut disk: Box<dyn Function> = Box::new(Store::of_draft(&draft.file)?);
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
        made.publish(draft, path, false)?;
        Record::new(format, (format == Format::Plain).then_some(options.plain)).save(path)?;
        made.keep();
        Ok(())
    }

    /// The format of the disk at `path`: `given`, or else the recorded one, or else raw. An unrecorded
    /// file that starts like a qcow2 or LUKS image is refused, not guessed at.
    pub fn format(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        given: Option<Format>,
    ) -> io::Result<Format> {
        Self::format_with(runtime, path, &DiskOptions { format: given, ..DiskOptions::default() })
    }

    /// As [`format`](Self::format), with options for a detached header and for backing files. A qcow2 image
    /// with built-in encryption is [`Format::Qcow2Luks`].
    pub fn format_with(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
    ) -> io::Result<Format> {
        Ok(Survey::new(runtime, path.as_ref(), options)?.shown_format())
    }

    /// Whether this is a qcow2 image that has built-in encryption, or a backing file with it. Such a disk
    /// needs its passphrase even to be merged or resized, or to lose a snapshot.
    pub fn has_built_in_encryption(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
    ) -> io::Result<bool> {
        Ok(Survey::new(runtime, path.as_ref(), options)?.has_built_in_encryption())
    }

    /// Describes a disk, which may be in use.
    pub fn info(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        format: Option<Format>,
    ) -> io::Result<Info> {
        Self::info_with(runtime, path, &DiskOptions { format, ..DiskOptions::default() })
    }

    /// As [`info`](Self::info), with options for a detached header and for backing files.
    pub fn info_with(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
    ) -> io::Result<Info> {
        let path = reached_path(path.as_ref())?;
        let survey = Survey::new(runtime, &path, options)?;
        let layout = survey.layout(runtime, &path, options)?;
        let top = survey.chain.as_ref().map(|chain| &chain.headers[0]);
        let size = match top {
            Some(header) => header.size,
            None => Files::new(runtime).open(&path, false)?.size(),
        };
        Ok(Info {
            format: survey.shown_format(),
            size: layout.map_or(Ok(size), |layout| layout.size(size))?,
            allocated: fs::metadata(&path)?.blocks() * 512,
            cluster: top.map(|header| header.cluster),
            sector: layout
                .map(|layout| layout.sector)
                .or(survey.has_built_in_encryption().then_some(512)),
            mirror: mirroring::check(runtime, &path)?,
            backing: survey.chain.map_or(Vec::new(), |mut chain| chain.paths.split_off(1)),
        })
    }

    /// Changes the size that a guest sees, which is told if the disk is being served. It gets smaller only if
    /// `shrink` is set and it is not served, and then loses what lay beyond. Only built-in encryption needs its passphrase for this.
    pub fn set_size(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
        size: u64,
        shrink: bool,
    ) -> io::Result<()> {
        let (reached, path) = (reached_path(path.as_ref())?, real_path(path.as_ref())?);
        let refusal = |why: &str| Err(about(&path, refused(why)));
        let claim = Claim::borrow(&Runtime::local(), &path, Terms::Grow)?;
        let survey = Survey::new(runtime, &reached, options)?;
        let layout = survey.layout(runtime, &reached, options)?.unwrap_or_default();
        check_size(size, layout.sector)?;
        mirroring::check_not_a_copy(&path)?;
        if mirroring::mirrored(&path).is_ok() {
            return refusal(
                "it is mirrored; remove the mirror, resize the disk, and add the mirror again",
            );
        } else if layout.len.is_some() {
            return refusal("its LUKS header fixes its size; use `cryptsetup resize`");
        } else if !path.is_file() {
            return refusal("it is not a regular file; resize the device itself");
        }
        let mut files = Files::with(&Runtime::local(), survey.access(runtime, options)?);
        let mut image = files.image(&reached, survey.format.is_qcow2(), true)?;
        let old = layout.size(image.size())?;
        if size < old && claim.is_borrowed() {
            return refusal("it is being served, and so can only grow; stop its server first");
        } else if size < old && !shrink {
            return refusal(&format!(
                "it has {old} bytes, and would lose all past {size}; give --shrink if you mean that"
            ));
        }
        image.resize(layout.offset.saturating_add(size)).map_err(|error| about(&path, error))?;
        image.close()
    }

    /// Opens a disk. It takes and honours QEMU's locks: a disk has one writer at a time, and a qcow2 image
    /// or backing file has either that or readers. Others get [`ResourceBusy`](io::ErrorKind::ResourceBusy).
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &DiskOptions,
    ) -> io::Result<Self> {
        let recipe = Recipe::new(runtime, &reached_path(path.as_ref())?, options)?;
        let claim = recipe.claim(runtime)?;
        Ok(Self {
            stack: recipe.build(&mut Files::new(runtime))?,
            runtime: runtime.clone(),
            recipe,
            claim,
        })
    }

    /// Takes a snapshot of a writable qcow2 disk, and carries on above it.
    pub fn snapshot(&mut self, name: &str) -> io::Result<()> {
        if !self.recipe.writable || !self.recipe.format.is_qcow2() {
            return Err(refused("only a qcow2 disk that is open for writing can take a snapshot"));
        }
        let subject = snapshots::Subject::new(self.recipe.reached())?;
        self.stack.close()?;
        // Whatever happens next, the old stack must not write to what may now be a snapshot.
        self.stack = Box::new(Bytes::default());
        let frozen = snapshots::freeze(&subject, name);
        self.recipe.renew(&self.runtime, &mut self.claim)?;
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

fn check_size(size: u64, sector: u32) -> io::Result<()> {
    if size == 0 || !size.is_multiple_of(sector.into()) || size >= 1 << 62 {
        return Err(refused(format!(
            "the size must be a positive multiple of {sector} bytes, under 4 EiB"
        )));
    }
    Ok(())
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

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.check_write(offset, len)?;
        self.stack.discard(offset, len)
    }

    fn can_discard(&mut self) -> bool {
        self.stack.can_discard()
    }

    fn known_zeros(&mut self, offset: u64, len: u64) -> u64 {
        self.stack.known_zeros(offset, len)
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
