//! The preload library, which the command carries and writes out on first use.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;
use tempfile::{NamedTempFile, TempDir};

static LIBRARY: (&[u8], u64) = byway_preload_embed::library!();
const NAME: &str = "libbyway_preload-";

/// What the dynamic loader splits `LD_PRELOAD` at.
fn is_separator(byte: &u8) -> bool {
    b" :".contains(byte)
}

/// `libraries` with ours in place of any earlier one. It goes last, behind any sanitizer.
pub fn add_to(libraries: &OsStr) -> Result<OsString> {
    ensure!(
        cfg!(all(target_arch = "x86_64", target_env = "gnu")),
        "the preload library is for x86-64 with glibc"
    );
    let ours = install()?;
    let is_other = |path: &&[u8]| {
        let name = Path::new(OsStr::from_bytes(path)).file_name();
        name.is_some_and(|name| !name.as_bytes().starts_with(NAME.as_bytes()))
    };
    let others = libraries.as_bytes().split(is_separator).filter(is_other);
    Ok(OsString::from_vec(
        others.chain([ours.as_os_str().as_bytes()]).collect::<Vec<_>>().join(&b':'),
    ))
}

/// The file outlasts this command, and everyone may read it, for the sake of descendants that do,
/// or that run as other users.
fn install() -> Result<PathBuf> {
    let elsewhere = || install_under(&std::env::temp_dir());
    install_under(Path::new("/var/tmp"))
        .or_else(|_| elsewhere())
        .context("cannot write the preload library; set TMPDIR to a folder where programs may run")
}

/// A file for the report, in a folder of its own. Descendants of any user may open it, but only
/// they are told its name, and no one else may list the folder.
pub fn statistics_file() -> Result<(NamedTempFile, TempDir)> {
    let library = install()?;
    let parent = library.parent().context("the library is in no folder")?;
    let dir = TempDir::with_prefix_in("report-", parent)?;
    fs::set_permissions(&dir, Permissions::from_mode(0o711))?;
    let file = tempfile::Builder::new().rand_bytes(24).tempfile_in(&dir)?;
    file.as_file().set_permissions(Permissions::from_mode(0o666))?;
    Ok((file, dir))
}

fn install_under(parent: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let dir = parent.canonicalize()?.join(format!("byway-{user}"));
    ensure!(!dir.as_os_str().as_bytes().iter().any(is_separator), "{dir:?} has a space or a colon");
    if fs::DirBuilder::new().mode(0o755).create(&dir).is_ok() {
        fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
    }
    let found = fs::symlink_metadata(&dir).with_context(|| format!("{dir:?}"))?;
    let is_ours = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
    ensure!(is_ours, "{dir:?} is not this user's alone");
    let mount = rustix::fs::statvfs(&dir)?.f_flag;
    ensure!(!mount.contains(StatVfsMountFlags::NOEXEC), "{dir:?} is mounted noexec");

    let (bytes, checksum) = LIBRARY;
    let path = dir.join(format!("{NAME}{checksum:016x}.so"));
    if !fs::metadata(&path).is_ok_and(|found| found.len() == bytes.len() as u64) {
        let mut file = NamedTempFile::new_in(&dir)?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_data()?;
        file.persist(&path)?;
    }
    Ok(path)
}
