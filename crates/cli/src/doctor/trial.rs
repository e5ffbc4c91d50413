//! The checks that need a volume, and the daemon that they run.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway::{File, Route, Runtime};
use byway_volume::{Scratch, Spec, interrupt};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A small volume in RAM, and the folder that holds its mount point.
fn temporary_volume() -> Result<(TempDir, Scratch)> {
    super::root().ok().context("not tried; use sudo")?;
    let folder = tempfile::Builder::new().prefix("byway-").tempdir()?;
    let volume = Scratch::new(folder.path().join("volume"), &Spec::ram(16 << 20))?;
    Ok((folder, volume))
}

/// `byway serve`, stopped when dropped.
pub struct Daemon(Child);

impl Daemon {
    /// Serves `dir` with one more `option`, on a socket in `folder` that only root can use.
    pub fn start(dir: &Path, folder: &Path, option: &str) -> Result<(Self, Runtime)> {
        let (socket, mut serve) = (folder.join("socket"), Command::new(std::env::current_exe()?));
        serve.args(["serve", option, "--log-level=off", "--socket-mode=600", "--socket"]);
        // In a process group of its own, Ctrl-C leaves it to be stopped before the volume is removed.
        serve.arg(&socket).arg(dir).process_group(0).stderr(Stdio::piped());
        let mut daemon = Self(serve.env_remove("NOTIFY_SOCKET").spawn()?);
        loop {
            interrupt::check()?;
            if let Ok(runtime) = Runtime::connect(&socket) {
                return Ok((daemon, runtime));
            } else if daemon.0.try_wait()?.is_some() {
                let mut said = String::new();
                daemon.0.stderr.take().expect("it is piped").read_to_string(&mut said)?;
                bail!("the daemon did not start: {}", said.trim().trim_start_matches("byway: "));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// Makes a file in `dir`, which has no name by the time that this returns, and reads it directly.
pub fn read_new_file(runtime: &Runtime, dir: &Path) -> Result<File> {
    let data: Vec<u8> = (0..1u32 << 14).flat_map(u32::to_le_bytes).collect();
    let made = tempfile::Builder::new().prefix(".byway-doctor-").make_in(dir, |path| {
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(&data)
            .and_then(|()| file.sync_all())
            .map(|()| file)
            .inspect_err(|_| drop(fs::remove_file(path)))
    });
    let name = made.context("not tried, as no file can be made there")?.into_temp_path();
    let mut options = runtime.options();
    let file = options.read(true).write(true).prefer_direct(true).open(&name)?;
    if let Route::Kernel(why) = file.route() {
        bail!("{why}");
    }
    let mut block = [0; 4096];
    file.read_exact_at(&mut block, 4096)?;
    ensure!(block == data[4096..8192], "a direct read gave wrong bytes; do not use Byway here");
    Ok(file)
}

/// The whole path at once, which also tries fanotify's permission events and FIEMAP.
pub fn direct_read() -> Result<String> {
    let (folder, volume) = temporary_volume()?;
    let (_daemon, runtime) = Daemon::start(&volume.dir, folder.path(), "--trust-users")?;
    read_new_file(&runtime, &volume.dir).context("on a temporary volume")?;
    Ok("read a file directly, on a temporary volume".into())
}

pub fn mounted_device_write() -> Result<String> {
    let (_folder, volume) = temporary_volume()?;
    ensure!(
        byway_kernel_shim::kernel_writes_mounted_devices(&volume.dir)?,
        "this kernel refuses writes to a mounted device, so on a partition or a disk reads are \
         direct and writes are relayed; volumes from `byway volume create` are not affected. \
         Boot with bdev_allow_write_mounted=1"
    );
    Ok("the kernel allows writes to a mounted device".into())
}
