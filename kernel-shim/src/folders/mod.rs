//! The folders that the operator has named: serving each while it is there, and only then.
//!
//! A mount point is a folder too, and serving it would open the device of the file system beneath.
//! So a folder waits while there is a sign that its volume is absent; see [`Folder::check_place`].

mod changes;
mod place;
mod running;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{fs, io};

use rustix::event::PollFd;
use rustix::fs::OFlags;
use rustix::io::Errno;

use self::changes::Changes;
use self::running::RunningVolume;
use crate::Config;
use crate::daemon::Shared;
use crate::served::mount::Mount;
use crate::served::{Protection, ServedDir, Volume};

/// A named folder.
#[derive(Clone, Debug)]
pub struct Folder {
    /// With no symbolic link in it.
    pub path: PathBuf,
    /// The folder, or why it is not served.
    pub served: Result<Arc<ServedDir>, String>,
    /// The deepest mount point that it has been under.
    mount_point: PathBuf,
    /// Whether it has been missing from that mount since the settings were last read.
    was_missing: bool,
}

impl Folder {
    fn new(path: PathBuf) -> Self {
        Self { path, served: Err(String::new()), mount_point: PathBuf::new(), was_missing: false }
    }

    /// Whether its path still leads to the folder that is served. One whose file system has shut
    /// down cannot be examined, and stays.
    fn is_current(&self) -> bool {
        let Ok(dir) = &self.served else { return false };
        match place::open(&self.path, OFlags::PATH).and_then(|now| place::identify(now.as_fd())) {
            Ok(now) => place::identify(dir.fd.as_fd()) == Ok(now),
            Err(errno) => !matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP),
        }
    }

    /// Opens it, or says why it must wait. `is_served` tells the devices that are in use already.
    fn open(
        &mut self,
        expects_mounts: bool,
        is_served: impl Fn(u64) -> bool,
    ) -> Result<OwnedFd, String> {
        let (fd, point) = (place::open(&self.path, OFlags::RDONLY), place::mount_point(&self.path));
        let point = point.unwrap_or_default();
        if !self.mount_point.starts_with(&point) {
            (self.mount_point, self.was_missing) = (point.clone(), false);
        }
        self.was_missing |= fd.is_err();
        let fd = fd.map_err(|errno| match errno {
            Errno::NOENT => "it does not exist".into(),
            Errno::NOTDIR => "it is not a folder".into(),
            Errno::LOOP => "it is behind a new symbolic link, which `byway reload` follows".into(),
            errno => format!("it cannot be opened: {errno}"),
        })?;
        // A mount may have come between the two lookups. Its event brings another try.
        let opened_on = Mount::of(fd.as_fd()).map_err(|it| it.to_string())?;
        let is_new_device = !rustix::fs::fstat(&fd).is_ok_and(|status| is_served(status.st_dev));
        let is_bare =
            is_new_device && fs::read_dir(&self.path).is_ok_and(|mut it| it.next().is_none());
        let fstab = fs::read("/etc/fstab").unwrap_or_default();
        self.check_place(&opened_on.point, &fstab, is_bare, expects_mounts).map(|()| fd)
    }

    /// Checks that the folder, found on the mount at `point`, is not just where a volume belongs.
    /// It `is_bare` if it is empty and its file system is not served yet.
    fn check_place(
        &self,
        point: &Path,
        fstab: &[u8],
        is_bare: bool,
        expects_mounts: bool,
    ) -> Result<(), String> {
        let is_suspect = self.was_missing || (expects_mounts && point == Path::new("/"));
        if point != self.mount_point {
            Err(format!("the volume at {:?} is no longer mounted", self.mount_point))
        } else if let Some(listed) = place::unmounted_in(fstab, point, &self.path) {
            Err(format!("{listed:?} is in /etc/fstab, and is not mounted"))
        } else if is_bare && is_suspect && point != self.path {
            Err("it is empty, like a mount point; a mount or a first file makes it served".into())
        } else {
            Ok(())
        }
    }
}

/// What keeps [`Shared::folders`] up to date.
#[derive(Debug)]
pub struct Folders {
    protection: Protection,
    expects_mounts: bool,
    changes: Changes,
    volumes: Vec<RunningVolume>,
    /// Folders that are no longer served. Each lasts until its clients' files have closed.
    removed: Vec<Weak<ServedDir>>,
}

impl Folders {
    pub fn new(config: &Config) -> io::Result<Self> {
        Ok(Self {
            protection: Protection::new(config),
            expects_mounts: false,
            changes: Changes::new()?,
            volumes: Vec::new(),
            removed: Vec::new(),
        })
    }

    /// What `poll` reports when a [`scan`](Self::scan) is due.
    pub fn events(&self) -> [PollFd<'_>; 2] {
        self.changes.events()
    }

    /// Makes the folders those of `config`. Fails as [`scan`](Self::scan) does.
    pub fn set(&mut self, shared: &Arc<Shared>, config: &Config) -> io::Result<()> {
        self.expects_mounts = config.expects_mounts;
        let (mut old, mut folders) = (shared.folders.read().clone(), Vec::<Folder>::new());
        for path in config.dirs.iter().map(|path| place::resolve(path)) {
            if !folders.iter().any(|folder| folder.path == path) {
                let kept = old.extract_if(.., |folder| folder.path == path).next();
                folders.push(Folder { was_missing: false, ..kept.unwrap_or(Folder::new(path)) });
            }
        }
        old.iter().for_each(|folder| self.remove(folder));
        self.publish(shared, folders)
    }

    /// Serves each folder that can be served now, and no other. Fails, once it has done the rest, if
    /// a volume's services could not be started.
    pub fn scan(&mut self, shared: &Arc<Shared>) -> io::Result<()> {
        let folders = shared.folders.read().clone();
        self.publish(shared, folders)
    }

    fn publish(&mut self, shared: &Arc<Shared>, mut folders: Vec<Folder>) -> io::Result<()> {
        self.changes.clear();
        let (mut result, mut has_new) = (Ok(()), false);
        for folder in folders.iter_mut().filter(|folder| !folder.is_current()) {
            self.remove(folder);
            let is_served = |device| self.volumes.iter().any(|it| it.volume.device == device);
            // The second look finds what came before the watch.
            let opened = folder.open(self.expects_mounts, is_served).or_else(|_| {
                self.changes.watch(&folder.path);
                folder.open(self.expects_mounts, is_served)
            });
            let served = opened.and_then(|fd| {
                let (dir, is_new) = self.examine(shared, &folder.path, fd)?;
                if is_new {
                    self.volumes.push(RunningVolume::start(shared, &dir).map_err(|error| {
                        let why = format!("its gate cannot be started: {error}");
                        result = Err(error);
                        why
                    })?);
                }
                Ok(dir)
            });
            log_change(folder, &served);
            has_new |= served.is_ok();
            folder.served = served;
        }
        *shared.folders.write() = folders;
        if has_new {
            shared.files.losses.note_new_volumes();
        }
        result
    }

    /// Finds or probes the volume of an open folder, and says whether it is new.
    fn examine(
        &self,
        shared: &Shared,
        path: &Path,
        fd: OwnedFd,
    ) -> Result<(Arc<ServedDir>, bool), String> {
        let failed = |error: io::Error| format!("its file system cannot be examined: {error}");
        let device = rustix::fs::fstat(&fd).map_err(|errno| failed(errno.into()))?.st_dev;
        let known = self.volumes.iter().find(|running| running.volume.device == device);
        let volume = match known {
            Some(running) => Arc::clone(&running.volume),
            None => {
                Volume::probe(&fd, &self.protection, &shared.files.device).map_err(failed)?.into()
            }
        };
        Ok((ServedDir { path: path.into(), fd, volume }.into(), known.is_none()))
    }

    fn remove(&mut self, folder: &Folder) {
        if let Ok(dir) = &folder.served {
            tracing::info!(
                "no longer serving {:?}; its clients carry on by the local route",
                dir.path
            );
            self.removed.push(Arc::downgrade(dir));
        }
    }

    pub fn is_removed(&self, dir: &Arc<ServedDir>) -> bool {
        self.removed.iter().any(|removed| removed.as_ptr() == Arc::as_ptr(dir))
    }

    /// Whether a removed folder was still in use at the last [`close_unused`](Self::close_unused).
    pub fn has_removed(&self) -> bool {
        !self.removed.is_empty()
    }

    /// Closes the volumes that have no folder left.
    pub fn close_unused(&mut self, shared: &Shared) {
        let mut dirs = shared.dirs();
        self.removed.retain(|dir| dir.upgrade().map(|dir| dirs.push(dir)).is_some());
        let is_unused =
            |it: &mut RunningVolume| !dirs.iter().any(|dir| Arc::ptr_eq(&dir.volume, &it.volume));
        self.volumes.extract_if(.., is_unused).for_each(|volume| volume.close(shared));
    }

    /// For a daemon that has no clients left.
    pub fn close_all(&mut self, shared: &Shared) {
        shared.folders.write().clear();
        self.volumes.drain(..).for_each(|volume| volume.close(shared));
    }
}

fn log_change(Folder { path, served: before, .. }: &Folder, now: &Result<Arc<ServedDir>, String>) {
    match now.as_ref().map(|dir| &dir.volume) {
        Err(why) if before.as_ref().is_err_and(|before| before == why) => {}
        Err(why) => tracing::warn!("waiting for {path:?}: {why}"),
        Ok(volume) => match &volume.medium {
            Err(reason) => tracing::warn!("files under {path:?} will be local: {reason}"),
            Ok(_) if !volume.takes_writes() => {
                tracing::warn!("writes under {path:?} will be relayed: its device takes none");
            }
            Ok(medium) => tracing::info!("serving {path:?}: {} on {medium}", volume.file_system),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_folder_on_the_root_file_system_waits_where_mounts_are_expected() {
        let is_served = |point: &str, is_bare, expects_mounts| {
            let folder = Folder { mount_point: point.into(), ..Folder::new("/mnt/fast".into()) };
            folder.check_place(point.as_ref(), b"", is_bare, expects_mounts).is_ok()
        };
        assert!(!is_served("/", true, true));
        assert!(is_served("/", false, true) && is_served("/", true, false));
        assert!(is_served("/mnt", true, true) && is_served("/mnt/fast", true, true));
    }
}
