//! Clients in their own user, mount and PID namespaces, set up as docs/containers.md says.

use std::fs::{self, Permissions};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use byway_nvme::control::Request;
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_remount};

use crate::support::raw::Control;
use crate::support::*;

tests![a_contained_client_is_direct_across_a_restart, a_reopened_file_stays_on_the_clients_mount];
roles![contained];

const USER: u32 = 100_000;

/// Moves into an empty root with the data at /data and /view and the socket's folder at /run/byway.
fn enter(data: &Path, socket_folder: &Path) -> Result<()> {
    let root = scratch().join("root");
    mount("tmpfs", &root, "tmpfs", MountFlags::empty(), None)?;
    for (outside, inside) in [(data, "data"), (data, "view"), (socket_folder, "run/byway")] {
        fs::create_dir_all(root.join(inside))?;
        mount_bind(outside, root.join(inside))?;
    }
    mount_remount(root.join("view"), MountFlags::BIND | MountFlags::RDONLY, "")?;
    fs::create_dir(root.join("proc"))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", root.join("proc"), "proc", flags, None)?;
    fs::create_dir(root.join("dev"))?;
    mount_bind_recursive("/dev", root.join("dev"))?;
    std::env::set_current_dir(&root)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(rustix::mount::unmount(".", rustix::mount::UnmountFlags::DETACH)?)
}

fn contained(parent: &mut Channel) -> Result<()> {
    let (data, socket_folder): (PathBuf, PathBuf) = parent.recv()?;
    enter(&data, &socket_folder)?;
    let rt = byway::Runtime::connect("/run/byway/byway.sock")?;
    let kind =
        |result: std::io::Result<byway::File>| result.err().and_then(|error| error.raw_os_error());
    ensure!(kind(rt.open("/data/host's")) == Some(libc::EACCES));

    // The daemon first meets the file through a read-only mount, and must still write it later.
    fs::write("/data/file", bytes(0, 4096))?;
    let viewer = rt.open("/view/file")?;
    ensure!(kind(rt.create("/view/file")) == Some(libc::EROFS));
    let file = rt.options().read(true).write(true).open("/data/file")?;
    while let Some(seed) = parent.recv::<Option<u64>>()? {
        file.write_all_at(&bytes(0, seed * MIB), 0)?;
        await_direct(&file)?;
        file.write_all_at(&bytes(seed, seed * MIB), 0)?;
        same(&contents(&viewer)?, &bytes(seed, seed * MIB))?;
        ensure!(viewer.write_at(b"x", 0).is_err());
        parent.send(&())?;
    }
    Ok(())
}

fn a_contained_client_is_direct_across_a_restart() -> Result<()> {
    let mut rig = Rig::new()?;
    if sh("setpriv --reuid 1001 --regid 1001 --clear-groups unshare -Urm true", &[]).is_err() {
        return skip("users may not create namespaces here");
    }
    let data = rig.volume.path("tenant");
    fs::create_dir(&data)?;
    fs::create_dir(scratch().join("root"))?;
    chown(&data, Some(USER), Some(USER))?;
    fs::set_permissions(
        rig.volume.file("tenant/host's", b"secret")?,
        Permissions::from_mode(0o600),
    )?;

    let mut container = Child::spawn(contained, Who::Container(USER), rig.daemon.socket())?;
    container.send(&(&data, rig.daemon.socket().parent().context("a folder")?))?;
    for seed in 1..3_u64 {
        container.send(&Some(seed))?;
        container.recv::<()>()?;
        let status = rig.daemon.connect()?.status()?;
        ensure!(status.clients.iter().any(|client| client.uid == USER && client.direct_ops > 0));
        same(&fs::read(data.join("file"))?, &bytes(seed, seed * MIB))?;
        rig.daemon.restart()?;
    }
    ensure!(fs::metadata(data.join("file"))?.uid() == USER);
    container.send(&None::<u64>)?;
    container.finish()
}

fn a_reopened_file_stays_on_the_clients_mount() -> Result<()> {
    let rig = Rig::new()?;
    let (other, view) = (rig.volume.file("other", b"secret")?, scratch().join("view"));
    rig.volume.file("file", b"data")?;
    fs::create_dir(&view)?;
    mount_bind(rig.volume.dir(), &view)?;
    mount_remount(&view, MountFlags::BIND | MountFlags::RDONLY, "")?;

    let (control, proof) =
        (Control::connect(rig.daemon.socket())?, fs::File::open(view.join("file"))?);
    let request = Request::Reopen(control.open(&proof)?.window);
    let reopened = control.ask(&request, &[proof.as_fd()])?.1.pop().context("no descriptor")?;
    let written = fs::write(format!("/proc/self/fd/{}", reopened.as_raw_fd()), b"changed");
    ensure!(written.is_err_and(|error| error.raw_os_error() == Some(libc::EROFS)));
    ensure!(control.ask(&request, &[fs::File::open(other)?.as_fd()])?.1.is_empty());
    Ok(())
}
