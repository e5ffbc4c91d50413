//! The checks that need a volume.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway::Runtime;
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
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// The whole path at once, which also tries fanotify's permission events and FIEMAP.
pub fn direct_read() -> Result<String> {
    let (folder, volume) = temporary_volume()?;
    let (path, socket) = (volume.dir.join("trial"), folder.path().join("socket"));
    let data: Vec<u8> = (0..1u32 << 16).flat_map(u32::to_le_bytes).collect();
    std::fs::write(&path, &data)?;

    let mut serve = Command::new(std::env::current_exe()?);
    serve.args(["serve", "--trust-users", "--log-level=off", "--socket"]);
    // In a process group of its own, Ctrl-C leaves it to be stopped before the volume is removed.
    serve.arg(&socket).arg(&volume.dir).process_group(0).stderr(Stdio::piped());
    let mut daemon = Daemon(serve.spawn()?);
    let runtime = loop {
        interrupt::check()?;
        if let Ok(runtime) = Runtime::connect(&socket) {
            break runtime;
        } else if daemon.0.try_wait()?.is_some() {
            let mut said = String::new();
            daemon.0.stderr.take().expect("it is piped").read_to_string(&mut said)?;
            bail!("the daemon did not start: {}", said.trim().trim_start_matches("byway: "));
        }
        std::thread::sleep(Duration::from_millis(5));
    };

    let (file, mut block) =
        (runtime.options().read(true).prefer_direct(true).open(&path)?, [0; 4096]);
    let route = file.route();
    ensure!(route.is_direct(), "a file on a temporary volume is not direct: {route}");
    file.read_exact_at(&mut block, 4096)?;
    ensure!(block == data[4096..8192], "a direct read gave wrong bytes; do not use Byway here");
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
