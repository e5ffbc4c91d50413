//! A place to measure: an empty folder on a volume, and a daemon that serves it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use byway::Runtime;
use byway_kernel_shim::{Config, Daemon};
use byway_volume::{Scratch, Spec};
use tempfile::TempDir;

use crate::child::{self, Child};
use crate::{MIB, Options, Skip};

/// What a volume's blocks are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Memory. The baseline is the page cache of the same volume.
    Ram,
    /// A disk. The baseline is a plain file on that disk, never one on a loop device.
    Disk,
}

/// An empty folder that a daemon in another process serves. All of it is removed on drop, so drop
/// the files opened there first.
pub struct Site {
    /// A client of the daemon.
    pub runtime: Runtime,
    /// The folder for Byway's files.
    pub dir: PathBuf,
    /// A folder for the baselines' files.
    pub plain_dir: PathBuf,
    /// A folder off the volume, for sockets and the like.
    pub scratch_dir: PathBuf,
    /// The daemon's socket.
    pub socket: PathBuf,
    /// The daemon's process id.
    pub daemon_pid: u32,
    /// What the volume is stored in.
    pub backing: Backing,
    // Dropped in this order.
    daemon: Option<Child>,
    _volume: Option<Scratch>,
    _folders: Vec<TempDir>,
}

impl Site {
    /// Makes a site with room for `bytes` of files, on a temporary volume or under the options'
    /// folder. `settings` are lines of configuration for a daemon of its own.
    pub fn new(options: &Options, backing: Backing, bytes: u64, settings: &[&str]) -> Result<Self> {
        let mut folders = Vec::new();
        let mut folder_in = |parent: &Path| -> Result<PathBuf> {
            let made = tempfile::Builder::new().prefix("byway-").tempdir_in(parent);
            let folder = made.with_context(|| format!("cannot make a folder in {parent:?}"))?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            let path = folder.path().canonicalize()?;
            folders.push(folder);
            Ok(path)
        };
        let scratch_dir = folder_in(&std::env::temp_dir())?;
        let (dir, plain_dir, volume) = if let Some(parent) = &options.dir {
            let dir = folder_in(parent)?;
            let plain_dir = folder_in(&baseline_parent(&dir, backing, bytes)?)?;
            (dir, plain_dir, None)
        } else {
            require_root()?;
            // The file system's journal and tables take their share.
            let size = bytes + bytes / 16 + 96 * MIB;
            let dir = scratch_dir.join("volume");
            let (spec, plain_dir) = match backing {
                Backing::Ram => {
                    require_room("memory", size + bytes / 2, byway_volume::available_memory()?)?;
                    (Spec::ram(size), dir.join("plain"))
                }
                Backing::Disk => {
                    let plain_dir = folder_in(&options.disk_dir)?;
                    let why = "--disk-dir is in memory; name a folder on a disk";
                    ensure!(!is_tmpfs(&plain_dir), Skip(why.into()));
                    require_room("disk space", size, free_space(&plain_dir)?)?;
                    (Spec::image(plain_dir.join("image"), size), plain_dir)
                }
            };
            let volume = Scratch::new(&dir, &spec)?;
            fs::create_dir_all(&plain_dir)?;
            (dir, plain_dir, Some(volume))
        };

        let (socket, daemon) = if volume.is_none() && is_served(&dir) {
            let why = "it needs a daemon of its own, and one already serves --dir";
            ensure!(settings.is_empty(), Skip(why.into()));
            (byway::socket_path(), None)
        } else {
            require_root()?;
            let socket = scratch_dir.join("socket");
            let args = [dir.as_os_str(), socket.as_os_str()];
            let args = args.into_iter().chain(settings.iter().map(OsStr::new));
            let daemon = Child::spawn("daemon", args)?;
            (socket, Some(daemon))
        };
        let runtime = Runtime::connect(&socket)?;
        let daemon_pid = runtime.status()?.pid;
        Ok(Self {
            runtime,
            dir,
            plain_dir,
            scratch_dir,
            socket,
            daemon_pid,
            backing,
            daemon,
            _volume: volume,
            _folders: folders,
        })
    }

    /// Skips the cell if the daemon is one that was already running, and so has other clients.
    pub fn require_own_daemon(&self) -> Result<()> {
        let why = "it needs a daemon of its own, and one already serves --dir";
        ensure!(self.daemon.is_some(), Skip(why.into()));
        Ok(())
    }

    /// Skips the cell unless the baselines' folder has room for `bytes`.
    pub fn require_plain_room(&self, bytes: u64) -> Result<()> {
        require_room("space for the baseline", bytes + bytes / 16, free_space(&self.plain_dir)?)
    }

    /// The daemon's resident memory and page tables in bytes, without what it shares: the medium
    /// and the clients' buffers.
    pub fn daemon_memory(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.daemon_pid))?;
        let kib = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).context(name)
        };
        Ok((kib("RssAnon:")? + kib("RssFile:")? + kib("VmPTE:")?) << 10)
    }
}

/// The role of a site's daemon.
pub(crate) fn daemon(args: &[OsString]) -> Result<()> {
    let [dir, socket, settings @ ..] = args else { bail!("expected a folder and a socket") };
    let mut config = Config::new(vec![dir.into()], socket.into());
    // The folder is the benchmark's own, and some of its clients run as other users.
    config.trust_users = true;
    for setting in settings {
        match setting.to_str().and_then(|setting| setting.split_once('=')) {
            Some(("timing-model", model)) => {
                config.timing = Some(model.parse().map_err(anyhow::Error::msg)?)
            }
            Some(("cache-size", bytes)) => config.cache_size = bytes.parse()?,
            _ => bail!("unknown setting {setting:?}"),
        }
    }
    let _daemon = Daemon::start(config)?;
    child::ready().for_each(drop);
    Ok(())
}

/// Checks that the user's volume at `dir` suits a cell, and says where its baselines belong.
fn baseline_parent(dir: &Path, wanted: Backing, bytes: u64) -> Result<PathBuf> {
    let device = fs::metadata(dir)?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let image = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/loop/backing_file"));
    let host = image.ok().and_then(|image| Some(Path::new(&image).parent()?.to_owned()));
    // Only root can see the tmpfs of a volume made by `byway volume create`.
    let in_ram = host.as_ref().is_some_and(|host| host.starts_with("/run") || is_tmpfs(host));
    match (wanted, in_ram) {
        (Backing::Ram, false) => bail!(Skip("--dir is not on a RAM-backed volume".into())),
        (Backing::Disk, true) => bail!(Skip("--dir is not on a disk".into())),
        _ => require_room("space under --dir", bytes + bytes / 16, free_space(dir)?)?,
    }
    Ok(host.filter(|_| !in_ram).unwrap_or_else(|| dir.into()))
}

fn is_served(dir: &Path) -> bool {
    let status = Runtime::connect(byway::socket_path()).and_then(|runtime| runtime.status());
    status.is_ok_and(|status| status.volumes.iter().any(|volume| dir.starts_with(&volume.dir)))
}

fn is_tmpfs(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|stat| stat.f_type == libc::TMPFS_MAGIC)
}

fn free_space(dir: &Path) -> Result<u64> {
    let stat = rustix::fs::statvfs(dir)?;
    Ok(stat.f_bavail * stat.f_frsize)
}

fn require_room(what: &str, needed: u64, free: u64) -> Result<()> {
    let why = || format!("it needs {} MiB of {what}, and {} are free", needed / MIB, free / MIB);
    ensure!(needed <= free, Skip(why()));
    Ok(())
}

fn require_root() -> Result<()> {
    let why = "it needs root, or --dir with a folder that a running daemon serves";
    ensure!(rustix::process::geteuid().is_root(), Skip(why.into()));
    Ok(())
}
