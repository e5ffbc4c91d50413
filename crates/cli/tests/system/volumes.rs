//! `byway volume`: it makes what was asked for, and touches nothing that it did not make.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::command::{RECORDS, private_records, refusal};
use crate::support::*;

tests![
    any_user_can_fill_a_volume_in_ram,
    an_image_keeps_its_files(ext4_name),
    an_image_keeps_its_files(xfs_name),
    what_is_not_ours_is_left_alone,
    a_failure_undoes_every_step,
    a_busy_volume_names_its_user,
    a_volume_unmounted_by_hand_is_cleared_away,
    a_killed_create_leaves_no_loop_device,
    an_xfs_that_has_shut_down_is_destroyed,
    fstrim_keeps_the_reserved_space,
];

fn ext4_name() -> &'static str {
    "ext4"
}

fn xfs_name() -> &'static str {
    "xfs"
}

fn volume(verb: &str, dir: &Path, options: &[&str]) -> Command {
    let mut command = byway();
    command.current_dir(scratch()).args(["volume", verb]).arg(dir).args(options);
    command
}

/// A mount point that does not exist yet, with an awkward name.
fn new_dir() -> Result<PathBuf> {
    private_records()?;
    Ok(scratch().join("my volumes/one\n$(two)"))
}

fn nothing_is_left() -> Result<()> {
    ensure!(!scratch().join("my volumes").exists(), "the mount point is left");
    ensure!(fs::read_dir(RECORDS)?.count() == 0, "a record is left");
    Ok(())
}

fn any_user_can_fill_a_volume_in_ram() -> Result<()> {
    let dir = new_dir()?;
    let create = volume("create", &dir, &["--size", "32 MiB"]);
    let mut strict = Command::new("sh");
    strict.args(["-c", r#"umask 077; exec "$0" "$@""#]).arg(create.get_program());
    run(strict.args(create.get_args()).env("SUDO_UID", "1002").env("SUDO_GID", "1003"))?;
    assert_eq!((fs::metadata(&dir)?.uid(), fs::metadata(&dir)?.gid()), (1002, 1003));
    assert_eq!(fs::metadata(&dir)?.mode() & 0o7777, 0o1777);
    let mut dd = Command::new("dd");
    run(dd
        .args(["if=/dev/zero", "of=f", "bs=1M", "count=20", "conv=fsync"])
        .uid(1001)
        .current_dir(&dir))?;
    ensure!(run(&mut volume("destroy", &dir, &[]))?.contains("its files with it"));
    nothing_is_left()
}

fn an_image_keeps_its_files(file_system: &str) -> Result<()> {
    need_tool(&format!("mkfs.{file_system}"))?;
    let (dir, image) = (new_dir()?, scratch().join("image"));
    run(&mut volume("create", &dir, &["--size", "300M", "--image", "image", "--fs", file_system]))?;
    let stat = fs::metadata(&image)?;
    assert_eq!(stat.mode() & 0o777, 0o600);
    ensure!(stat.blocks() * 512 >= 300 * MIB, "the image's space is not reserved");
    fs::write(dir.join("f"), "kept")?;
    refusal(&mut volume("create", Path::new("twice"), &["--image", "image"]), "in use")?;
    ensure!(run(&mut volume("destroy", &dir, &[]))?.contains("files stay in"));

    refusal(&mut volume("create", &dir, &["--image", "image", "--size", "400M"]), "300 MiB")?;
    run(&mut volume("create", &dir, &["--image", "image"]))?;
    assert_eq!(fs::read(dir.join("f"))?, b"kept");
    run(&mut volume("destroy", &dir, &[]))?;
    nothing_is_left()
}

fn what_is_not_ours_is_left_alone() -> Result<()> {
    let dir = new_dir()?;
    let foreign = ext4().mount()?;
    let file = foreign.file("f", b"theirs")?;
    refusal(&mut volume("destroy", foreign.dir(), &[]), "made no volume")?;
    refusal(&mut volume("create", foreign.dir(), &["--size", "8M"]), "already mounted")?;
    refusal(&mut volume("create", scratch(), &["--size", "8M"]), "not empty")?;
    refusal(&mut volume("create", &file, &["--size", "8M"]), "not a folder")?;
    assert_eq!(fs::read(file)?, b"theirs");

    fs::write(scratch().join("notes"), "theirs")?;
    ext4().size(8 * MIB).format_image(&scratch().join("theirs.img"))?;
    for name in ["notes", "theirs.img"] {
        let before = fs::read(scratch().join(name))?;
        refusal(&mut volume("create", &dir, &["--size", "8M", "--image", name]), "not Byway's")?;
        ensure!(fs::read(scratch().join(name))? == before, "{name} was changed");
    }
    nothing_is_left()
}

fn a_failure_undoes_every_step() -> Result<()> {
    let dir = new_dir()?;
    refusal(&mut volume("create", &dir, &[]), "needs a size")?;
    refusal(&mut volume("create", &dir, &["--size", "2"]), "too small")?;
    refusal(&mut volume("create", &dir, &["--size", "9000T"]), "available")?;
    refusal(
        volume("create", &dir, &["--size", "8M", "--image"]).arg(dir.join("i")),
        "hide its own",
    )?;
    refusal(volume("create", &dir, &["--size", "8M"]).uid(1001), "needs root")?;

    fs::create_dir(scratch().join("tools"))?;
    std::os::unix::fs::symlink("/bin/false", scratch().join("tools/mkfs.ext4"))?;
    for options in [&["--size", "8M"][..], &["--size", "8M", "--image", "image"]] {
        let mut create = volume("create", &dir, options);
        refusal(create.env("PATH", scratch().join("tools")), "mkfs.ext4 failed")?;
    }
    ensure!(!scratch().join("image").exists(), "the image is left");
    nothing_is_left()
}

fn a_busy_volume_names_its_user() -> Result<()> {
    let dir = new_dir()?;
    run(&mut volume("create", &dir, &["--size", "8M"]))?;
    fs::write(dir.join("f"), "kept")?;
    let mut holder = Command::new("sleep").arg("60").current_dir(&dir).spawn()?;
    refusal(&mut volume("destroy", &dir, &[]), &format!("sleep (pid {})", holder.id()))?;
    assert_eq!(fs::read(dir.join("f"))?, b"kept");
    holder.kill()?;
    holder.wait()?;
    run(&mut volume("destroy", &dir, &[]))?;
    nothing_is_left()
}

fn a_volume_unmounted_by_hand_is_cleared_away() -> Result<()> {
    let dir = new_dir()?;
    run(&mut volume("create", &dir, &["--size", "8M"]))?;
    sh(r#"umount "$1" && mount -t tmpfs theirs "$1" && echo theirs >"$1/f""#, &[&dir])?;
    // The loop device detaches a moment after the unmount.
    eventually("it is destroyed", || Ok(volume("destroy", &dir, &[]).output()?.status.success()))?;
    assert_eq!(fs::read(dir.join("f"))?, b"theirs\n");
    assert_eq!(fs::read_dir(RECORDS)?.count(), 0);
    Ok(())
}

fn a_killed_create_leaves_no_loop_device() -> Result<()> {
    let (dir, tools, image) = (new_dir()?, scratch().join("tools"), scratch().join("image"));
    fs::create_dir(&tools)?;
    // The first of these that `create` runs kills it.
    for tool in ["losetup", "mkfs.ext4"] {
        let script = format!("#!/bin/sh\nPATH=/usr/sbin:/sbin {tool} \"$@\"\nkill -9 $PPID\n");
        fs::write(tools.join(tool), script)?;
        fs::set_permissions(tools.join(tool), fs::Permissions::from_mode(0o755))?;
    }
    let mut create = volume("create", &dir, &["--size", "8M", "--image", "image"]);
    ensure!(create.env("PATH", tools).status()?.code().is_none(), "it was not killed");
    let is_detached = || Ok(sh(r#"losetup --associated "$1""#, &[&image])?.is_empty());
    eventually("the loop device detaches", is_detached)?;
    run(&mut volume("destroy", &dir, &[]))?;
    nothing_is_left()
}

fn an_xfs_that_has_shut_down_is_destroyed() -> Result<()> {
    need_tool("xfs_io")?;
    let dir = new_dir()?;
    run(&mut volume("create", &dir, &["--size", "300M", "--fs", "xfs"]))?;
    sh(r#"xfs_io -x -c shutdown "$1""#, &[&dir])?;
    run(&mut volume("destroy", &dir.join(""), &[]))?;
    nothing_is_left()
}

fn fstrim_keeps_the_reserved_space() -> Result<()> {
    need_tool("fstrim")?;
    let (dir, image) = (new_dir()?, scratch().join("image"));
    let is_reserved = || anyhow::Ok(fs::metadata(&image)?.blocks() * 512 >= 32 * MIB);
    run(&mut volume("create", &dir, &["--size", "32M", "--image", "image"]))?;
    // It may report that the device takes no discards.
    Command::new("fstrim").arg(&dir).output()?;
    ensure!(is_reserved()?, "fstrim gave the space back");
    // The setting outlasts the attachment, so it must not be made on a device that others use.
    let device = sh(r#"losetup --noheadings --output NAME --associated "$1""#, &[&image])?;
    ensure!(device.trim().trim_start_matches("/dev/loop").parse::<u32>()? >= 1000, device);
    run(&mut volume("destroy", &dir, &[]))?;

    sh(r#"fallocate --dig-holes "$1""#, &[&image])?;
    ensure!(!is_reserved()?);
    run(&mut volume("create", &dir, &["--image", "image"]))?;
    ensure!(is_reserved()?, "a sparse image stayed sparse");
    run(&mut volume("destroy", &dir, &[])).map(drop)
}
