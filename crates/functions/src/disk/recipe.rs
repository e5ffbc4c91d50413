//! Builds a disk's stack from its files: file, then qcow2, then mirror, then encryption, each optional.
//! The mirror is under the encryption, so a copy holds only ciphertext.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use byway::Runtime;
use serde::{Deserialize, Serialize};

use super::backing::Chain;
use super::claim::{Claim, Use};
pub(crate) use super::files::Files;
use super::files::{ChainAccess, no_key};
pub(crate) use super::paths::reached_path as locate;
use super::paths::{about, real_path};
use super::record::Record;
use super::{DiskOptions, Format, mirroring};
use crate::function::{read_vec, refused};
use crate::{Crypt, Function, Layout, VolumeKey};

/// All that it takes to open a disk, with nothing left to guess, ask or derive.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    path: OsString,
    /// The path that it was opened by, which may be a link.
    reached: OsString,
    /// The real path of the backing file that it had then.
    first_backing: Option<OsString>,
    pub format: Format,
    pub writable: bool,
    access: ChainAccess,
    key: Option<VolumeKey>,
}

/// The format that is given, or else recorded, or else implied by a detached header, or else raw.
pub(super) fn format_of(
    runtime: &Runtime,
    path: &Path,
    options: &DiskOptions,
) -> io::Result<Format> {
    if let Some(format) = options.format {
        return Ok(format);
    }
    match (Record::load(path)?.map(|record| record.format), &options.header) {
        (None | Some(Format::Raw), Some(_)) => return Ok(Format::Luks),
        (Some(Format::Qcow2), Some(_)) => return Ok(Format::Qcow2Luks),
        (Some(format), _) => return Ok(format),
        (None, None) => {}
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

/// What can be known of a disk from its record and its qcow2 headers.
pub(super) struct Survey {
    pub format: Format,
    pub chain: Option<Chain>,
}

impl Survey {
    pub fn new(runtime: &Runtime, path: &Path, options: &DiskOptions) -> io::Result<Self> {
        let format = format_of(runtime, &real_path(path)?, options)?;
        let chain = format.is_qcow2().then(|| Chain::read(runtime, path, options.backing_format));
        let survey = Self { format, chain: chain.transpose()? };
        if options.header.is_some() && !survey.has_luks_layer() {
            return Err(about(
                path,
                refused("a detached header needs the format luks or qcow2+luks"),
            ));
        }
        Ok(survey)
    }

    /// Whether the encryption is qcow2's own, and not a layer above the image.
    pub fn has_built_in_encryption(&self) -> bool {
        self.chain.as_ref().is_some_and(Chain::is_encrypted)
    }

    fn has_luks_layer(&self) -> bool {
        matches!(self.format, Format::Luks | Format::Qcow2Luks) && !self.has_built_in_encryption()
    }

    /// The format as users are told it.
    pub fn shown_format(&self) -> Format {
        if self.has_built_in_encryption() { Format::Qcow2Luks } else { self.format }
    }

    /// Unlocks any built-in encryption.
    pub fn access(&self, runtime: &Runtime, options: &DiskOptions) -> io::Result<ChainAccess> {
        match &self.chain {
            Some(chain) => ChainAccess::unlock(runtime, chain, options),
            None => Ok(ChainAccess::default()),
        }
    }

    /// The layout of the encryption above the image, if there is any. That needs no key.
    pub fn layout(
        &self,
        runtime: &Runtime,
        path: &Path,
        options: &DiskOptions,
    ) -> io::Result<Option<Layout>> {
        if self.format == Format::Plain {
            let recorded = Record::load(&real_path(path)?)?.and_then(|record| record.plain);
            return Ok(Some(options.plain.or(recorded).unwrap_or_default()));
        } else if !self.has_luks_layer() {
            return Ok(None);
        }
        let mut files = Files::with(runtime, ChainAccess::keyless(options));
        files.in_use = true;
        match detached_header(path, options)? {
            Some(header) => Layout::of_detached_luks(&mut *files.open(header, false)?)
                .map_err(|error| about(header, error)),
            None => Layout::of_luks(&mut *files.image(path, self.format.is_qcow2(), false)?)
                .map_err(|error| about(path, error)),
        }
        .map(Some)
    }
}

/// The file that holds the disk's LUKS header, unless that is the disk's own.
fn detached_header<'a>(disk: &Path, options: &'a DiskOptions) -> io::Result<Option<&'a Path>> {
    let Some(header) = options.header.as_deref() else { return Ok(None) };
    Ok((real_path(header)? != real_path(disk)?).then_some(header))
}

impl Recipe {
    /// Determines the format and unlocks the keys. `reached` comes from [`locate`].
    pub fn new(runtime: &Runtime, reached: &Path, options: &DiskOptions) -> io::Result<Self> {
        let (path, survey) = (real_path(reached)?, Survey::new(runtime, reached, options)?);
        if options.writable {
            mirroring::check_not_a_copy(&path)?;
        }
        let (format, access) = (survey.format, survey.access(runtime, options)?);
        let key = match (format, &options.secret) {
            _ if survey.has_built_in_encryption() => None,
            (Format::Raw | Format::Qcow2, None) => None,
            (Format::Raw | Format::Qcow2, Some(_)) => {
                let name = format.name();
                let message = format!(
                    "a key was given, but the format {name} is not encrypted; give another format, or no key"
                );
                return Err(about(&path, refused(message)));
            }
            (_, None) => return Err(about(&path, no_key())),
            (Format::Plain, Some(key)) => survey
                .layout(runtime, reached, options)?
                .map(|layout| VolumeKey { key: key.clone(), layout }),
            (_, Some(passphrase)) => {
                let mut files = Files::with(runtime, access.clone());
                files.in_use = true;
                Some(match detached_header(reached, options)? {
                    Some(header) => {
                        VolumeKey::unlock_detached(&mut *files.open(header, false)?, passphrase)
                            .map_err(|error| about(header, error))?
                    }
                    None => VolumeKey::unlock(
                        &mut *files.container(reached, format, false)?,
                        passphrase,
                    )
                    .map_err(|error| about(&path, error))?,
                })
            }
        };
        let first_backing = survey.chain.and_then(|chain| chain.paths.into_iter().nth(1));
        Ok(Self {
            path: path.into(),
            reached: reached.into(),
            first_backing: first_backing.map(OsString::from),
            format,
            writable: options.writable,
            access,
            key,
        })
    }

    /// The disk's real path.
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    pub fn reached(&self) -> &Path {
        self.reached.as_ref()
    }

    /// What the disk's own file is locked for. A raw disk can be read while it is written.
    fn purpose(&self) -> Option<Use> {
        if self.writable { Some(Use::Write) } else { self.format.is_qcow2().then_some(Use::Read) }
    }

    /// Locks all of the disk's files.
    pub fn claim(&self, runtime: &Runtime) -> io::Result<Claim> {
        let Some(purpose) = self.purpose() else { return Ok(Claim::default()) };
        let mut claim = Claim::take_for(runtime, self.path(), purpose)?;
        self.renew(runtime, &mut claim).map(|()| claim)
    }

    /// Moves a claim to the files that the disk has now.
    pub fn renew(&self, runtime: &Runtime, claim: &mut Claim) -> io::Result<()> {
        let Some(purpose) = self.purpose() else { return Ok(()) };
        let read = || Chain::read(runtime, self.reached(), self.access.unrecorded);
        let chain = self.format.is_qcow2().then(read).transpose()?;
        claim.cover(runtime, (self.path(), purpose), chain.as_ref())
    }

    pub fn build(&self, files: &mut Files) -> io::Result<Box<dyn Function>> {
        // The link may have been pointed elsewhere since, or a snapshot taken by a path that finds another
        // backing file.
        let is_link = self.reached != self.path;
        let changed = || {
            about(self.reached(), refused("the link now leads to other files; open the disk again"))
        };
        if is_link && real_path(self.reached())? != self.path() {
            return Err(changed());
        }
        files.access = self.access.clone();
        let container = files.container(self.reached(), self.format, self.writable)?;
        if is_link
            && self.first_backing.as_ref().is_some_and(|old| !files.chain.contains(&old.into()))
        {
            return Err(changed());
        }
        Ok(match &self.key {
            Some(key) => Box::new(Crypt::new(container, key)?),
            None => container,
        })
    }
}
