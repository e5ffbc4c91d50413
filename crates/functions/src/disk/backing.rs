//! What a backing file's name means, which is what it means to QEMU.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use byway::Runtime;

use super::paths::{about, folder, reached_path, real_path};
use crate::function::{damaged, unsupported};
use crate::{BackingFormat, Qcow2, Qcow2Info, Store};

/// The longest chain of backing files.
pub(super) const MAX_CHAIN: usize = 200;
const FILE_PROTOCOL: &[u8] = b"file:";

/// QEMU takes whatever precedes a colon for a protocol, unless it has a slash.
fn has_protocol(name: &[u8]) -> bool {
    name.iter().find(|byte| b":/".contains(byte)) == Some(&b':')
}

/// Spells a path as a backing name that QEMU takes for that path.
pub(super) fn spell(path: &Path) -> PathBuf {
    if has_protocol(path.as_os_str().as_bytes()) { Path::new(".").join(path) } else { path.into() }
}

/// The path by which `image` reaches its backing file `name`. Both paths are as from [`reached_path`].
pub(super) fn resolve(image: &Path, name: &Path) -> io::Result<PathBuf> {
    let bytes = name.as_os_str().as_bytes();
    let as_qemu = match bytes.strip_prefix(FILE_PROTOCOL) {
        // QEMU joins no folder to a name that has a protocol.
        Some(path) => reached_path(OsStr::from_bytes(path).as_ref()),
        None if has_protocol(bytes) => Err(unsupported(format!(
            "{name:?} names a protocol, not a file; name a file with `qemu-img rebase -u -b`"
        ))),
        None => reached_path(&folder(image).join(name)),
    };
    // A snapshot is beside its disk's real file. Where QEMU finds nothing, as through a link from another
    // folder or with a bare colon in the name, that is still what the name was written to mean.
    let bare = bytes.strip_prefix(b"./").unwrap_or(bytes);
    let is_snapshot = bare.contains(&b'@') && !bare.contains(&b'/');
    as_qemu.or_else(|error| {
        let own = || reached_path(&folder(&real_path(image)?).join(name));
        is_snapshot.then(own).and_then(Result::ok).ok_or_else(|| {
            about(image, io::Error::new(error.kind(), format!("its backing file: {error}")))
        })
    })
}

pub(super) fn describe(runtime: &Runtime, image: &Path) -> io::Result<Qcow2Info> {
    let info = Store::open(runtime, image, false).and_then(|mut file| Qcow2::describe(&mut file));
    info.map_err(|error| about(image, error))
}

/// The real path of the file that a qcow2 image names, if it is such an image and there is such a file.
pub(super) fn parent_of(runtime: &Runtime, image: &Path) -> Option<PathBuf> {
    real_path(&resolve(image, &describe(runtime, image).ok()?.backing?.path).ok()?).ok()
}

/// Refuses `next`, a real path, as the successor of `chain`.
pub(super) fn check_next(chain: &[PathBuf], next: &Path) -> io::Result<()> {
    if chain.iter().any(|earlier| earlier == next) || chain.len() > MAX_CHAIN {
        let message = format!("the backing files form a loop, or are more than {MAX_CHAIN}");
        return Err(about(next, damaged(message)));
    }
    Ok(())
}

/// A qcow2 image and its backing files, from their headers alone. So the image may be in use.
pub(super) struct Chain {
    /// Real paths, from the top down.
    pub paths: Vec<PathBuf>,
    /// The header of each. The last file has none if it is raw or of unknown format.
    pub headers: Vec<Qcow2Info>,
}

impl Chain {
    pub fn read(
        runtime: &Runtime,
        image: &Path,
        unrecorded: Option<BackingFormat>,
    ) -> io::Result<Self> {
        let mut chain = Self { paths: Vec::new(), headers: Vec::new() };
        let mut next = Some((reached_path(image)?, Some(BackingFormat::Qcow2)));
        while let Some((image, format)) = next.take() {
            let path = real_path(&image)?;
            check_next(&chain.paths, &path)?;
            if format.or(unrecorded) == Some(BackingFormat::Qcow2) {
                let header = describe(runtime, &path)?;
                if let Some(backing) = &header.backing {
                    next = Some((resolve(&image, &backing.path)?, backing.format));
                }
                chain.headers.push(header);
            }
            chain.paths.push(path);
        }
        Ok(chain)
    }

    /// The images that have qcow2's built-in encryption.
    pub fn encrypted(&self) -> impl Iterator<Item = &Path> {
        let all = self.paths.iter().zip(&self.headers);
        all.filter(|(_, header)| header.encrypted).map(|(path, _)| &**path)
    }

    pub fn is_encrypted(&self) -> bool {
        self.encrypted().next().is_some()
    }
}
