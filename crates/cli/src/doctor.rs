//! `byway doctor`: what this host offers, what it lacks, and how to get that.

mod folder;
mod trial;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use byway_volume::interrupt;

use crate::daemon::Socket;
use crate::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Try this folder, and say what will be direct there
    dir: Option<PathBuf>,
    #[command(flatten)]
    socket: Socket,
}

/// Says what it found, or fails with what is missing and the remedy.
type Check<'a> = (&'a str, &'a dyn Fn() -> Result<String>);

pub fn run(args: Args) -> Result<()> {
    interrupt::catch()?;
    if let Some(dir) = &args.dir {
        return folder::run(dir, &args.socket);
    }
    let system = rustix::system::uname();
    let [release, machine] = [system.release(), system.machine()].map(|it| it.to_string_lossy());
    say!("Linux {release} on {machine}, {} cores", core_count())?;
    let missing = section(
        "To serve files on the direct route",
        "MISSING",
        &[
            ("root", &root),
            ("file leases", &leases),
            ("io_uring", &io_uring),
            ("loop devices", &loop_devices),
            ("ext4 tools", &|| program("mkfs.ext4", "e2fsprogs")),
            ("trial", &trial::direct_read),
        ],
    )?;
    let cores: Check = ("a spare core", &cores);
    section(
        "For full speed",
        "slow",
        &[cores, ("huge pages", &huge_pages), ("raw writes", &trial::mounted_device_write)],
    )?;
    section(
        "Optional",
        "absent",
        &[
            ("daemon", &|| daemon(&args.socket)),
            ("XFS tools", &|| program("mkfs.xfs", "xfsprogs")),
            ("guard", &|| guard(&args.socket)),
            ("PCI drives", &crate::drive::check),
            ("NVMe polling", &crate::drive::check_polling),
        ],
    )?;
    say!("\nThe library's local route needs none of this.")?;
    ensure!(missing == 0, "the direct route needs what is marked MISSING above");
    Ok(())
}

/// Runs and prints some checks, and returns how many failed.
fn section(title: &str, failure: &str, checks: &[Check]) -> Result<usize> {
    say!("\n{title}:")?;
    let mut failed = 0;
    for (name, check) in checks {
        let found = check();
        interrupt::check()?;
        failed += usize::from(found.is_err());
        show(name, failure, &found)?;
    }
    Ok(failed)
}

/// Prints one finding, marked `ok` or else `failure`.
fn show(name: &str, failure: &str, found: &Result<String>) -> Result<()> {
    let (mark, text) = match found {
        Ok(text) => ("ok", text.clone()),
        Err(why) => (failure, format!("{why:#}")),
    };
    Ok(say!("  {mark:<8} {name:<13} {}", printable(&text))?)
}

fn setting(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn root() -> Result<String> {
    let why = "volumes and the daemon need it, clients do not; use sudo";
    ensure!(rustix::process::geteuid().is_root(), why);
    Ok("for volumes and the daemon; clients need no privilege".into())
}

fn leases() -> Result<String> {
    let is_on = setting("/proc/sys/fs/leases-enable") == "1";
    ensure!(is_on, "turned off; run `sysctl fs.leases-enable=1`");
    Ok(format!("broken by force after {} s", setting("/proc/sys/fs/lease-break-time")))
}

fn io_uring() -> Result<String> {
    let advice = "run `sysctl kernel.io_uring_disabled=0`, and let it through any seccomp filter";
    io_uring::IoUring::new(1).context(advice)?;
    Ok("available".into())
}

fn loop_devices() -> Result<String> {
    let advice = "no /dev/loop-control; run `modprobe loop`, or make the container privileged";
    ensure!(Path::new("/dev/loop-control").exists(), advice);
    program("losetup", "mount")
}

fn program(name: &str, package: &str) -> Result<String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let found = folders.map(|folder| folder.join(name)).find(|program| program.is_file());
    Ok(found
        .with_context(|| format!("no {name}; run `apt install {package}`"))?
        .display()
        .to_string())
}

fn core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn cores() -> Result<String> {
    match core_count() {
        1 => bail!("the daemon polls on a core of its own; give this machine a second one"),
        cores => Ok(format!("{cores} cores, one of them for the daemon while it is busy")),
    }
}

fn huge_pages() -> Result<String> {
    const SETTING: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
    let policy = setting(SETTING);
    ensure!(!policy.is_empty(), "RAM-backed volumes need a kernel with transparent huge pages");
    ensure!(
        !policy.contains("[deny]"),
        "denied to RAM-backed volumes; write `advise` to {SETTING}"
    );
    Ok("available to RAM-backed volumes".into())
}

fn daemon(socket: &Socket) -> Result<String> {
    let status = socket.connect()?.status()?;
    if let Some((dir, why)) =
        status.volumes.iter().find_map(|v| Some((&v.dir, v.unsupported.as_ref()?)))
    {
        bail!("it runs, but no file in {dir:?} can be direct: {why}");
    }
    if let Some((dir, why)) =
        status.volumes.iter().find_map(|v| Some((&v.dir, v.missing.as_ref()?)))
    {
        bail!("it runs, but is waiting for {dir:?}: {why}");
    }
    Ok(format!("process {} at {:?}", status.pid, socket.path()))
}

fn guard(socket: &Socket) -> Result<String> {
    let status = socket.connect().ok().and_then(|runtime| runtime.status().ok());
    if let Some(volume) = status.into_iter().flat_map(|status| status.volumes).find(|v| v.guarded) {
        return Ok(format!("active, for {:?}", volume.dir));
    }
    root().ok().context("not active; use sudo to try whether it would load")?;
    let guard = byway_kernel_shim::Guard::load().context(
        "not active, so XFS with reflink is not direct, and without `serve --trust-users` neither \
         is a file that anyone but root and the owner of its volume's top folder may write",
    )?;
    Ok(format!("not active, but it attaches by {}, and the daemon will use it", guard.method()))
}
