//! Running the daemon for a long time: reloads, folders that come and go, growth, health and `doctor DIR`.
//!
//! Every folder that these tests name is on a volume of their own, even while it is missing.

mod doctor;
mod folders;
mod growth;
mod health;
mod reload;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use byway::{File, Runtime, VolumeStatus};

use crate::support::*;

/// A daemon that reads a settings file.
pub struct Service {
    rt: Runtime,
    pub daemon: Daemon,
}

fn settings_file() -> PathBuf {
    scratch().join("byway.toml")
}

/// The folders are on line 1, and `more` starts on line 2.
fn write_settings(dirs: &[&Path], more: &str) -> Result<()> {
    Ok(fs::write(settings_file(), format!("dirs = {dirs:?}\n{more}\n"))?)
}

impl Service {
    pub fn start(dirs: &[&Path], more: &str) -> Result<Self> {
        write_settings(dirs, more)?;
        let path = settings_file();
        let daemon = Daemon::serve_with(&[], &["--config", path.to_str().context("UTF-8")?])?;
        Ok(Self { rt: daemon.connect()?, daemon })
    }

    /// Rewrites the file, and returns the command that reloads it.
    fn change(&self, dirs: &[&Path], more: &str) -> Result<Command> {
        write_settings(dirs, more)?;
        let mut command = self.daemon.command();
        command.arg("reload");
        Ok(command)
    }

    pub fn reload(&self, dirs: &[&Path], more: &str) -> Result<String> {
        run(&mut self.change(dirs, more)?)
    }

    fn status_text(&self) -> Result<String> {
        run(self.daemon.command().arg("status"))
    }

    pub fn volume(&self, dir: &Path) -> Result<VolumeStatus> {
        let mut volumes = self.rt.status()?.volumes.into_iter();
        volumes.find(|volume| Path::new(&volume.dir) == dir).context("the folder is not listed")
    }

    /// Waits until the folder is served, or with a reason until it waits for that.
    fn await_state(&self, dir: &Path, reason: Option<&str>) -> Result<()> {
        let is_so = || match (self.volume(dir)?.missing, reason) {
            (Some(why), Some(reason)) => Ok(why.contains(reason)),
            (why, reason) => Ok(why.is_none() && reason.is_none()),
        };
        eventually(reason.unwrap_or("it is served"), is_so)
            .with_context(|| format!("{:?}", self.volume(dir)))
    }

    /// Opens a file as a new client, and waits for the direct route.
    fn direct(&self, path: &Path) -> Result<File> {
        open_direct(&self.daemon.connect()?, path)
    }
}

fn open_direct(rt: &Runtime, path: &Path) -> Result<File> {
    let file = rt.options().read(true).write(true).prefer_direct(true).open(path)?;
    await_direct(&file).map(|()| file)
}

/// Checks that a new file in `dir` is read on the direct route, and overwritten on it if the device
/// takes writes.
fn works_directly(rt: &Runtime, dir: &Path, len: u64) -> Result<()> {
    let (path, mut data) = (tempfile::Builder::new().tempfile_in(dir)?.keep()?.1, bytes(len, len));
    fs::write(&path, &data)?;
    let (file, before) = (open_direct(rt, &path)?, rt.status()?);
    same(&contents(&file)?, &data)?;
    let (last, read) = (data.len() - 4096, rt.status()?);
    data[last..].fill(9);
    file.write_all_at(&data[last..], last as u64)?;
    let volume = read.volumes.iter().find(|it| dir.starts_with(&it.dir)).context("a volume")?;
    let after = if volume.direct_writes { rt.status()? } else { read };
    ensure!(after.direct_ops > before.direct_ops && after.kernel_ops == before.kernel_ops);
    drop(file);
    same(&fs::read(&path)?, &data)
}
