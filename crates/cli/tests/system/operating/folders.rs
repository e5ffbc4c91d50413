//! Folders that are missing, that appear, and that are mounted over.

use std::fs;
use std::os::unix::fs::symlink;

use byway::{Reason, Route};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::{Service, works_directly};
use crate::command::{private_records, refusal};
use crate::support::*;

tests![
    a_missing_folder_is_served_once_it_is_made,
    a_mount_point_is_not_taken_for_its_volume,
    a_new_folder_on_another_volume_waits_for_a_file,
    a_folder_follows_what_is_mounted_on_it,
    a_mount_in_fstab_is_awaited,
    a_new_link_is_followed_only_by_a_reload,
    a_mistyped_folder_is_an_error,
];

/// Whether the daemon has the volume's image or device open.
fn has_opened(service: &Service, volume: &Volume) -> Result<bool> {
    let fds = fs::read_dir(format!("/proc/{}/fd", service.daemon.pid()))?.flatten();
    let mut files = fds.filter_map(|fd| fs::read_link(fd.path()).ok());
    Ok(files.any(|file| file == volume.image() || file == volume.device()))
}

fn a_missing_folder_is_served_once_it_is_made() -> Result<()> {
    let volume = ext4().mount()?;
    let (there, missing) = (volume.path("there"), volume.path("a/b/missing"));
    fs::create_dir(&there)?;
    let service = Service::start(&[&missing, &there], "")?;
    works_directly(&service.rt, &there, 4096)?;
    ensure!(service.status_text()?.contains("waiting: it does not exist"));
    ensure!(service.reload(&[&missing, &there], "")?.contains("waiting for"));
    fs::create_dir_all(&missing)?;
    service.await_state(&missing, None)?;
    works_directly(&service.rt, &missing, 4096)
}

fn a_mount_point_is_not_taken_for_its_volume() -> Result<()> {
    private_records()?;
    let beneath = ext4().mount()?;
    let dir = beneath.path("mnt/fast");
    let service = Service::start(&[&dir], "")?;
    fs::create_dir_all(&dir)?;
    service.await_state(&dir, Some("like a mount point"))?;
    ensure!(!has_opened(&service, &beneath)?);
    run(byway().args(["volume", "create", "--size", "16M"]).arg(&dir))?;
    let served = service.await_state(&dir, None).and_then(|()| {
        works_directly(&service.daemon.connect()?, &dir, 4096)?;
        service.reload(&[], "")
    });
    ensure!(!has_opened(&service, &beneath)?);
    served.and(run(byway().args(["volume", "destroy"]).arg(&dir))).map(drop)
}

fn a_new_folder_on_another_volume_waits_for_a_file() -> Result<()> {
    let volume = ext4().mount()?;
    let dir = volume.path("data");
    let service = Service::start(&[&dir], "")?;
    fs::create_dir(&dir)?;
    service.await_state(&dir, Some("it is empty"))?;
    volume.file("data/first", b"")?;
    service.await_state(&dir, None)?;
    works_directly(&service.daemon.connect()?, &dir, 4096)
}

fn a_folder_follows_what_is_mounted_on_it() -> Result<()> {
    let (beneath, above) = (ext4().mount()?, xfs().mount()?);
    let dir = beneath.path("data");
    fs::create_dir(&dir)?;
    let service = Service::start(&[&dir], "")?;
    let covered = service.direct(&beneath.file("data/f", b"beneath")?)?;
    mount_bind(above.dir(), &dir)?;
    eventually("it is the new volume", || Ok(service.volume(&dir)?.file_system == "xfs"))?;
    works_directly(&service.daemon.connect()?, &dir, 4096)?;
    eventually("the old one is closed", || Ok(!has_opened(&service, &beneath)?))?;
    assert_eq!(covered.route(), Route::Kernel(Reason::NotServed));
    same(&contents(&covered)?, b"beneath")?;

    unmount(&dir, UnmountFlags::DETACH)?;
    service.await_state(&dir, Some("no longer mounted"))?;
    ensure!(service.reload(&[&dir], "")?.contains("no longer mounted"));
    ensure!(!has_opened(&service, &beneath)? && !has_opened(&service, &above)?);
    mount_bind(above.dir(), &dir)?;
    service.await_state(&dir, None)?;
    Ok(unmount(&dir, UnmountFlags::DETACH)?)
}

fn a_mount_in_fstab_is_awaited() -> Result<()> {
    let (beneath, above) = (ext4().mount()?, ext4().mount()?);
    if !fs::exists("/etc/fstab")? {
        return skip("there is no /etc/fstab to cover");
    }
    let (point, dir, fstab) =
        (beneath.path("srv"), beneath.path("srv/db"), scratch().join("fstab"));
    fs::create_dir_all(dir.join("stray"))?;
    fs::create_dir(above.path("db"))?;
    fs::write(&fstab, format!("LABEL=db {} ext4 nofail\n", point.display()))?;
    // In this test's mount namespace only.
    mount_bind(&fstab, "/etc/fstab")?;
    let service = Service::start(&[&dir], "")?;
    service.await_state(&dir, Some("is in /etc/fstab"))?;
    ensure!(!has_opened(&service, &beneath)?);
    mount_bind(above.dir(), &point)?;
    service.await_state(&dir, None)?;
    works_directly(&service.daemon.connect()?, &dir, 4096)?;
    Ok(unmount(&point, UnmountFlags::DETACH)?)
}

fn a_new_link_is_followed_only_by_a_reload() -> Result<()> {
    let (volume, other) = (ext4().mount()?, ext4().mount()?);
    let link = volume.path("link");
    let service = Service::start(&[&link], "")?;
    symlink(other.path("later"), &link)?;
    service.await_state(&link, Some("symbolic link"))?;
    service.reload(&[&link], "")?;
    service.await_state(&other.path("later"), Some("does not exist"))?;
    fs::create_dir_all(other.path("later/full"))?;
    service.await_state(&other.path("later"), None)
}

fn a_mistyped_folder_is_an_error() -> Result<()> {
    let volume = ext4().mount()?;
    refusal(byway().arg("serve").arg(volume.path("tpyo")), "not a folder")?;
    let daemon = Daemon::serve_with(&[&volume.path("later"), volume.dir()], &[])?;
    works_directly(&daemon.connect()?, volume.dir(), 4096)
}
