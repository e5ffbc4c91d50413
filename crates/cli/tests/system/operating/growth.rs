//! `byway volume grow`, and file systems that grow under the daemon.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::CapabilitySet;

use super::{open_direct, works_directly};
use crate::command::{private_records, refusal};
use crate::support::*;

tests![
    a_served_volume_grows(ext4_in_ram),
    a_served_volume_grows(ext4_in_an_image),
    a_served_volume_grows(xfs_in_ram),
    a_served_volume_grows(xfs_in_an_image),
    growth_by_other_means_is_noticed(xfs),
    growth_by_other_means_is_noticed(xfs_through_the_device),
    growth_that_is_cut_short_loses_nothing,
    what_cannot_grow_is_left_as_it_is,
];

/// A file system, its size in MiB, and whether it has an image.
type Kind = (&'static str, u64, bool);

fn ext4_in_ram() -> Kind {
    ("ext4", 16, false)
}

fn ext4_in_an_image() -> Kind {
    ("ext4", 16, true)
}

fn xfs_in_ram() -> Kind {
    ("xfs", 300, false)
}

fn xfs_in_an_image() -> Kind {
    ("xfs", 300, true)
}

fn xfs_through_the_device() -> Spec {
    xfs_on_disk().cached()
}

/// A volume from `byway volume create`, destroyed when dropped.
struct Made(PathBuf);

fn image() -> PathBuf {
    scratch().join("image")
}

impl Made {
    fn new((file_system, mib, has_image): Kind) -> Result<Self> {
        private_records()?;
        need_tool(&format!("mkfs.{file_system}"))?;
        let made = Self(scratch().join("my volume"));
        let mut create = made.command("create");
        create.args(["--fs", file_system, "--size", &format!("{mib}M")]);
        run(if has_image { create.arg("--image").arg(image()) } else { &mut create })?;
        Ok(made)
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = byway();
        command.args(["volume", verb]).arg(&self.0);
        command
    }

    fn grow(&self, mib: u64) -> Command {
        let mut command = self.command("grow");
        command.args(["--size", &format!("{mib}M")]);
        command
    }

    fn mount_again(&self) -> Result<()> {
        run(&mut self.command("destroy"))?;
        run(self.command("create").arg("--image").arg(image())).map(drop)
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        let _ = self.command("destroy").output();
    }
}

fn free_bytes(dir: &Path) -> Result<u64> {
    let space = rustix::fs::statvfs(dir)?;
    Ok(space.f_bavail * space.f_frsize)
}

/// Leaves 1 MiB free, so that a larger file must take new blocks.
fn fill(dir: &Path) -> Result<()> {
    let ballast = fs::File::create_new(dir.join("ballast"))?;
    Ok(rustix::fs::fallocate(
        ballast,
        rustix::fs::FallocateFlags::empty(),
        0,
        free_bytes(dir)? - MIB,
    )?)
}

/// Checks that new files, and one that stays open, are direct in the blocks that `grow` adds.
fn new_blocks_are_direct(dir: &Path, grow: impl FnOnce() -> Result<String>) -> Result<()> {
    let daemon = Daemon::serve_with(&[dir], &["--cache-size=0"])?;
    let (rt, path, data) = (daemon.connect()?, dir.join("open"), bytes(1, 4 * MIB));
    fs::write(&path, &data[..4096])?;
    fill(dir)?;
    let file = open_direct(&rt, &path)?;
    grow()?;
    ensure!(free_bytes(dir)? > 32 * MIB, "it has not grown");
    file.write_all_at(&data[4096..], 4096)?;
    file.sync_data()?;
    await_direct(&file)?;
    let before = rt.status()?;
    same(&contents(&file)?, &data)?;
    let after = rt.status()?;
    ensure!(after.direct_ops > before.direct_ops && after.kernel_ops == before.kernel_ops);
    works_directly(&rt, dir, 4 * MIB)
}

fn can_grow_ext4() -> Result<bool> {
    Ok(rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE))
}

fn a_served_volume_grows(kind @ (file_system, mib, has_image): Kind) -> Result<()> {
    let made = Made::new(kind)?;
    if file_system == "ext4" && !can_grow_ext4()? {
        refusal(&mut made.grow(mib + 160), "CAP_SYS_RESOURCE")?;
        return skip("growing ext4 needs CAP_SYS_RESOURCE");
    }
    new_blocks_are_direct(&made.0, || run(&mut made.grow(mib + 160)))?;
    if has_image {
        ensure!(fs::metadata(image())?.blocks() * 512 >= (mib + 160) * MIB, "it is not reserved");
        made.mount_again()?;
    }
    same(&fs::read(made.0.join("open"))?, &bytes(1, 4 * MIB))
}

fn growth_by_other_means_is_noticed(spec: Spec) -> Result<()> {
    let mut volume = spec.mount()?;
    let script = r#"truncate -s +100M "$1"; losetup --set-capacity "$2"; xfs_growfs "$3""#;
    new_blocks_are_direct(volume.dir(), || {
        sh(script, &[volume.image(), volume.device(), volume.dir()])
    })?;
    volume.check()
}

fn growth_that_is_cut_short_loses_nothing() -> Result<()> {
    let made = Made::new(xfs_in_an_image())?;
    let (path, data) = (made.0.join("f"), bytes(1, MIB));
    fs::write(&path, &data)?;
    let before = free_bytes(&made.0)?;
    // As a larger try leaves the image, if it is killed before the device has grown.
    fs::File::options().write(true).open(image())?.set_len(500 * MIB)?;
    // And this kills the command before the file system has.
    let tool = scratch().join("xfs_growfs");
    fs::write(&tool, "#!/bin/sh\nkill -9 $PPID\n")?;
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755))?;
    assert_eq!(made.grow(400).env("PATH", scratch()).status()?.code(), None);
    made.mount_again()?;
    same(&fs::read(&path)?, &data)?;
    run(&mut made.grow(400))?;
    ensure!(free_bytes(&made.0)? > before + 90 * MIB && fs::metadata(image())?.len() == 400 * MIB);
    ensure!(run(&mut made.grow(400))?.contains("fills that"));
    same(&fs::read(&path)?, &data)
}

fn what_cannot_grow_is_left_as_it_is() -> Result<()> {
    let made = Made::new(ext4_in_an_image())?;
    refusal(&mut made.grow(12), "cannot shrink")?;
    refusal(&mut made.grow(1 << 30), "are available")?;
    refusal(byway().args(["volume", "grow", "--size", "1G"]).arg(scratch()), "made no volume")?;
    let moved = scratch().join("moved");
    fs::rename(image(), &moved)?;
    fs::write(image(), "another file")?;
    refusal(&mut made.grow(32), "no longer the volume's image")?;
    assert_eq!((fs::metadata(moved)?.len(), fs::metadata(image())?.len()), (16 * MIB, 12));
    Ok(())
}
