//! The paths of a disk's files, and making new ones so that a failure leaves nothing behind.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use tempfile::TempPath;

pub(super) const DRAFT_PREFIX: &str = ".byway-";

pub(super) fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

pub(super) fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `path` with `suffix` added to its name.
pub(super) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Says which file an error is about.
pub(super) fn about(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

/// The path by which a disk is known, whatever links lead to it.
pub(super) fn real_path(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().map_err(|error| about(path, error))
}

/// An absolute path that follows no link but its last part. An image's relative backing name starts
/// beside the link that reached it, so that link must be kept.
pub(crate) fn reached_path(path: &Path) -> io::Result<PathBuf> {
    let real = real_path(path)?;
    if path.is_symlink() { Ok(real_path(folder(path))?.join(file_name(path))) } else { Ok(real) }
}

/// A file that has no name yet, so that it goes with its process.
pub(super) struct Draft {
    pub file: fs::File,
    /// A file system without `O_TMPFILE` needs a name all the same.
    temporary: Option<TempPath>,
}

fn temporary_names() -> tempfile::Builder<'static, 'static> {
    let mut names = tempfile::Builder::new();
    names.prefix(DRAFT_PREFIX);
    names
}

impl Draft {
    /// Starts a file in `path`'s folder that is private, or has the owner and permissions of `like`.
    pub fn new(path: &Path, like: Option<&fs::Metadata>) -> io::Result<Self> {
        let mut options = fs::File::options();
        let unnamed = options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let draft = match unnamed.open(folder(path)) {
            Ok(file) => Self { file, temporary: None },
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let (file, name) = temporary_names().tempfile_in(folder(path))?.into_parts();
                Self { file, temporary: Some(name) }
            }
            Err(error) => return Err(about(folder(path), error)),
        };
        if let Some(like) = like {
            // Only root may give a file away. Others may not even be in its group, which then gets no rights.
            let owner = rustix::process::geteuid().is_root().then_some(like.uid());
            let has_group = std::os::unix::fs::fchown(&draft.file, owner, Some(like.gid())).is_ok();
            let rights = if has_group { 0o666 } else { 0o606 };
            draft.file.set_permissions(Permissions::from_mode(like.mode() & rights | 0o600))?;
        }
        Ok(draft)
    }

    /// Durably gives it its name.
    pub fn publish(self, path: &Path, replace: bool) -> io::Result<()> {
        self.file.sync_all()?;
        let link = |name: &Path| {
            let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            Ok(rustix::fs::linkat(CWD, own, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let name = match self.temporary {
            Some(name) => name,
            None => temporary_names().make_in(folder(path), link)?.into_temp_path(),
        };
        if replace { name.persist(path) } else { name.persist_noclobber(path) }
            .map_err(|failure| about(path, failure.error))?;
        sync_folder(path)
    }
}

pub(super) fn sync_folder(path: &Path) -> io::Result<()> {
    fs::File::open(folder(path))?.sync_all()
}

/// Files that a command has made, which are removed again unless it gets as far as [`keep`](Self::keep).
#[derive(Default)]
pub(super) struct Made(Vec<PathBuf>);

impl Made {
    pub fn publish(&mut self, draft: Draft, path: &Path, replace: bool) -> io::Result<()> {
        draft.publish(path, replace)?;
        self.0.push(path.into());
        Ok(())
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        for path in &self.0 {
            _ = fs::remove_file(path);
        }
    }
}
