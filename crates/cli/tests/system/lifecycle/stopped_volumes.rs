//! A file system that has stopped fails what it would fail without Byway.

use std::fs::{self, File};
use std::path::Path;

use byway::{Cause, Route};

use crate::support::*;

tests![
    the_next_sync_after_a_shutdown_fails(ext4),
    the_next_sync_after_a_shutdown_fails(xfs),
    the_next_sync_after_a_shutdown_fails(ext4_on_disk),
    the_next_sync_after_a_shutdown_fails(xfs_on_disk),
    the_next_sync_after_an_error_fails(ext4),
    the_next_sync_after_an_error_fails(ext4_on_disk),
    a_synchronous_write_fails,
    an_outsider_gets_the_kernels_error(ext4),
    an_outsider_gets_the_kernels_error(xfs),
];

fn shut_down(volume: &Volume) -> Result<()> {
    need_tool("xfs_io")?;
    sh(r#"xfs_io -x -c shutdown "$1""#, &[volume.dir()]).map(drop)
}

fn trigger_error(volume: &Volume) -> Result<()> {
    let name = volume.device().file_name().context("a device's name")?;
    Ok(fs::write(Path::new("/sys/fs/ext4").join(name).join("trigger_fs_error"), "test")?)
}

fn the_next_sync_fails(spec: Spec, stop: fn(&Volume) -> Result<()>) -> Result<()> {
    let rig = Rig::on(spec)?;
    let plain = File::options().write(true).open(rig.volume.file("plain", b"data")?)?;
    let file = rig.direct(&rig.volume.file("file", &bytes(0, 4096))?)?;
    let _idle = rig.direct(&rig.volume.file("idle", &bytes(0, 4096))?)?;
    file.write_all_at(&bytes(1, 4096), 0)?;
    file.sync_all()?;
    rig.directly(|| Ok(file.sync_data()?))?;
    stop(&rig.volume)?;
    let [got, expected] = [file.sync_data(), plain.sync_data()].map(|it| it.err()?.raw_os_error());
    ensure!(expected.is_some() && got == expected, "got {got:?}, expected {expected:?}");
    let stopped = Route::Kernel(Cause::VolumeStopped.into());
    eventually("every file has left the direct route", || {
        let files = rig.rt.status()?.files;
        Ok(!files.is_empty() && files.iter().all(|file| file.route == stopped))
    })
}

fn the_next_sync_after_a_shutdown_fails(spec: Spec) -> Result<()> {
    the_next_sync_fails(spec, shut_down)
}

fn the_next_sync_after_an_error_fails(spec: Spec) -> Result<()> {
    the_next_sync_fails(spec.options("errors=remount-ro"), trigger_error)
}

fn a_synchronous_write_fails() -> Result<()> {
    let rig = Rig::on(xfs())?;
    let (path, mut client) = (rig.volume.file("file", &bytes(0, 4096))?, rig.client(Who::Same)?);
    client.open_direct(0, &path, Flags::BOTH.with(libc::O_DSYNC))?;
    let write = Op::Mark { offset: 0, len: 4096, marker: 1 };
    client.apply(0, write.clone())?;
    shut_down(&rig.volume)?;
    let outcome = client.try_apply(0, write)?;
    ensure!(outcome == Err(libc::EIO), "{outcome:?}");
    Ok(())
}

fn an_outsider_gets_the_kernels_error(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let _file = rig.direct(&path)?;
    shut_down(&rig.volume)?;
    for _ in 0..2 {
        let errno = promptly(|| Ok(File::open(&path).err().and_then(|it| it.raw_os_error())))?;
        ensure!(errno == Some(libc::EIO), "{errno:?}");
    }
    Ok(())
}
