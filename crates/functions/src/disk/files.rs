//! Opens the files under a disk's encryption: its image, the backing files and the mirror.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use byway::Runtime;
use byway_nvme::control::Request;
use byway_nvme::notify::Routing;
use serde::{Deserialize, Serialize};

use super::adapters::{Bytes, Prefix};
use super::backing::{self, Chain};
use super::paths::{about, beside, folder, real_path};
use super::record::{BITMAP_SUFFIX, Mirroring, Record};
use super::{DiskOptions, Format, target};
use crate::crypt::key_id;
use crate::function::refused;
use crate::store::SharedQueue;
use crate::{
    Backing, BackingFormat, Function, Leg, Mirror, MirrorStatus, Nbd, Qcow2, Secret, Store,
    TargetFault, VolumeKey,
};

/// What it takes to open a chain of qcow2 images, beyond what their headers say.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ChainAccess {
    pub unrecorded: Option<BackingFormat>,
    allow_outside_backing: bool,
    /// The volume keys of the images with built-in encryption, each under its [`key_id`].
    keys: Vec<(Vec<u8>, Secret)>,
}

impl ChainAccess {
    /// For a chain that has no built-in encryption.
    pub fn keyless(options: &DiskOptions) -> Self {
        Self {
            unrecorded: options.backing_format,
            allow_outside_backing: options.allow_outside_backing,
            keys: Vec::new(),
        }
    }

    /// Unlocks each image of `chain` that has built-in encryption.
    pub fn unlock(runtime: &Runtime, chain: &Chain, options: &DiskOptions) -> io::Result<Self> {
        let mut access = Self::keyless(options);
        for path in chain.encrypted() {
            let mut unlock = || {
                let header = Qcow2::luks_header(&mut Store::open(runtime, path, false)?)?
                    .unwrap_or_default();
                let id = key_id(&header)?;
                if access.key(&id).is_err() {
                    let passphrase = options.secret.as_ref().ok_or_else(no_key)?;
                    access.keys.push((
                        id,
                        VolumeKey::unlock_detached(&mut Bytes(header), passphrase)?.key,
                    ));
                }
                Ok(())
            };
            unlock().map_err(|error| about(path, error))?;
        }
        Ok(access)
    }

    fn key(&self, id: &[u8]) -> io::Result<&Secret> {
        self.keys.iter().find(|(known, _)| known == id).map(|(_, key)| key).ok_or_else(no_key)
    }
}

pub(super) fn no_key() -> io::Error {
    refused("the disk is encrypted, and no key was given; give one with --key-file")
}

/// Opens a disk's files and numbers them.
pub(crate) struct Files {
    runtime: Runtime,
    queue: SharedQueue,
    pub(super) access: ChainAccess,
    /// Whether the files are only looked at, while another process may be writing them.
    pub(super) in_use: bool,
    pub opened: Vec<Arc<byway::File>>,
    /// Whether a mirror reports its health to the daemon.
    pub is_served: bool,
    /// The real path of each image in the chain, from the top down.
    pub(super) chain: Vec<PathBuf>,
}

impl Files {
    pub fn new(runtime: &Runtime) -> Self {
        Self::with(runtime, ChainAccess::default())
    }

    pub(super) fn with(runtime: &Runtime, access: ChainAccess) -> Self {
        Self {
            runtime: runtime.clone(),
            queue: SharedQueue::new(runtime),
            access,
            in_use: false,
            opened: Vec::new(),
            is_served: false,
            chain: Vec::new(),
        }
    }

    pub(super) fn open(&mut self, path: &Path, writable: bool) -> io::Result<Box<dyn Function>> {
        let store =
            Store::open(&self.runtime, path, writable).map_err(|error| about(path, error))?;
        let store =
            store.numbered(self.opened.len() as u16).batched(&self.queue).growing(self.in_use);
        self.opened.push(Arc::clone(store.file()));
        Ok(Box::new(store))
    }

    /// Adds a real path to the chain, and opens it.
    fn enter(&mut self, path: PathBuf, writable: bool) -> io::Result<Box<dyn Function>> {
        backing::check_next(&self.chain, &path)?;
        let file = self.open(&path, writable);
        self.chain.push(path);
        file
    }

    /// Opens a file, as raw or with its chain of backing files. Here and below, an image's path is as from
    /// [`reached_path`](super::paths::reached_path).
    pub(super) fn image(
        &mut self,
        path: &Path,
        qcow2: bool,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        if qcow2 {
            Ok(Box::new(self.qcow2(path, writable)?))
        } else {
            self.enter(real_path(path)?, writable)
        }
    }

    pub(super) fn qcow2(&mut self, path: &Path, writable: bool) -> io::Result<Qcow2> {
        let file = self.enter(real_path(path)?, writable)?;
        self.qcow2_in(file, path, writable)
    }

    /// Opens the image in `file` as if it were at `path`.
    pub(super) fn qcow2_in(
        &mut self,
        mut file: Box<dyn Function>,
        path: &Path,
        writable: bool,
    ) -> io::Result<Qcow2> {
        let mut below_failed = false;
        let open = || {
            let luks = Qcow2::luks_header(&mut *file)?;
            let key = luks.map(|header| self.access.key(&key_id(&header)?).cloned()).transpose()?;
            let image = Qcow2::open(file, writable, |backing| {
                self.backing(path, backing).inspect_err(|_| below_failed = true)
            })?;
            match key {
                Some(key) => image.unlock(&key),
                None => Ok(image),
            }
        };
        open().map_err(|error| if below_failed { error } else { about(path, error) })
    }

    fn backing(&mut self, image: &Path, backing: &Backing) -> io::Result<Box<dyn Function>> {
        let path = backing::resolve(image, &backing.path)?;
        match backing.format.or(self.access.unrecorded) {
            None => Err(about(
                image,
                refused("it does not record its backing file's format; give --backing-format"),
            )),
            Some(BackingFormat::Qcow2) => self.image(&path, true, false),
            Some(BackingFormat::Raw) => {
                // Any file is a valid raw one, so a stranger's image could hand its guest a private key.
                let path = real_path(&path)?;
                let is_inside =
                    path.starts_with(folder(image)) || path.starts_with(folder(&real_path(image)?));
                if !is_inside && !self.access.allow_outside_backing {
                    return Err(about(
                        image,
                        io::Error::new(
                            io::ErrorKind::PermissionDenied,
                            format!(
                                "its raw backing file {path:?} is outside its folder; if the disk may hold that file's bytes, give --allow-outside-backing"
                            ),
                        ),
                    ));
                }
                self.enter(path, false)
            }
        }
    }

    pub(super) fn target(&mut self, target: &str, writable: bool) -> io::Result<Box<dyn Function>> {
        if Nbd::is_uri(target) {
            Ok(Box::new(Nbd::connect(target)?))
        } else {
            self.open(Path::new(target), writable)
        }
    }

    /// Opens the copy of a disk of `size` bytes. Here and below, `disk` is a real path.
    fn copy(
        &mut self,
        disk: &Path,
        size: u64,
        mirroring: &Mirroring,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        if let Some(fault) = target::find_fault(disk, size, mirroring) {
            return Err(fault.into());
        }
        let copy = self.target(&mirroring.target, writable)?;
        if mirroring.fits(size, copy.size()) { Ok(copy) } else { Err(TargetFault::Resized.into()) }
    }

    pub(super) fn bitmap(&mut self, disk: &Path, writable: bool) -> io::Result<Box<dyn Function>> {
        self.open(&beside(disk, BITMAP_SUFFIX), writable).map_err(|error| {
            let remedy = "without its bitmap, remove the mirror and add it again";
            io::Error::new(error.kind(), format!("{error}; {remedy}"))
        })
    }

    pub(super) fn mirror(
        &mut self,
        disk: &Path,
        image: Box<dyn Function>,
        mirroring: &Mirroring,
    ) -> io::Result<Mirror> {
        let copy = self.copy(disk, image.size(), mirroring, true);
        let mut mirror = Mirror::open(image, copy, self.bitmap(disk, true)?)?;
        if self.is_served {
            let (runtime, disk) = (self.runtime.clone(), disk.to_string_lossy().into_owned());
            mirror.observe(Box::new(move |health| {
                // The function ends with its connection, and the next one reports afresh.
                _ = runtime
                    .as_ref()
                    .call(&Request::Routing(Routing::Mirror(disk.clone(), health)), &[]);
            }));
        }
        Ok(mirror)
    }

    /// What the mirror's bitmap records.
    pub(super) fn mirror_status(&mut self, disk: &Path) -> io::Result<MirrorStatus> {
        Mirror::status(self.bitmap(disk, false)?)
    }

    /// Everything under the encryption.
    pub(super) fn container(
        &mut self,
        path: &Path,
        format: Format,
        writable: bool,
    ) -> io::Result<Box<dyn Function>> {
        let (image, disk) = (self.image(path, format.is_qcow2(), writable)?, &real_path(path)?);
        let Some(Record { mirror: Some(mirroring), format: recorded, .. }) = Record::load(disk)?
        else {
            return Ok(image);
        };
        match (writable, recorded.is_qcow2() == format.is_qcow2()) {
            (true, true) => Ok(Box::new(self.mirror(disk, image, &mirroring)?)),
            (true, false) => Err(refused(format!(
                "the disk is mirrored as {}, and must be written as that",
                recorded.name()
            ))),
            (false, true) if self.mirror_status(disk)?.behind == Some(Leg::Primary) => {
                let size = image.size();
                Ok(Box::new(Prefix { below: self.copy(disk, size, &mirroring, false)?, size }))
            }
            (false, _) => Ok(image),
        }
    }
}
