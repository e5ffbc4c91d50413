//! `byway doctor DIR`: what will be direct in one folder, for whom, and why not.
//!
//! If the daemon serves the folder, the trial goes through it. Otherwise it has a daemon of its own,
//! which never opens a block device for writing, since nobody has given that device to Byway.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use byway::{File, Runtime, VolumeStatus};
use byway_volume::interrupt;

use super::{show, trial};
use crate::daemon::Socket;

pub fn run(dir: &Path, socket: &Socket) -> Result<()> {
    let dir = dir.canonicalize().with_context(|| format!("cannot try {dir:?}"))?;
    ensure!(dir.is_dir(), "{dir:?} is not a folder; name the one that holds it");
    let running = socket.connect().and_then(|runtime| Ok((volume_of(&runtime, &dir)?, runtime)));
    let is_direct = match running {
        Ok((volume, runtime)) => {
            say!("In {dir:?}:")?;
            show("daemon", "", &Ok(format!("serves it, at {:?}", socket.path())))?;
            try_folder(&runtime, &dir, &volume, overwrite)?
        }
        Err(why) => {
            super::root().map_err(|_| anyhow!("{why}; use sudo to try the folder all the same"))?;
            say!("In {dir:?}:")?;
            show(
                "daemon",
                "absent",
                &Err(anyhow!("{why}. This trial runs one with default settings")),
            )?;
            let folder = tempfile::Builder::new().prefix("byway-").tempdir()?;
            let (_daemon, runtime) =
                trial::Daemon::start(&dir, folder.path(), "--read-only-devices")?;
            try_folder(&runtime, &dir, &volume_of(&runtime, &dir)?, |_, volume, _| {
                predict_writes(volume)
            })?
        }
    };
    interrupt::check()?;
    ensure!(is_direct, "a new file of yours in {dir:?} is not direct, for the reason above");
    Ok(())
}

/// The daemon's entry for the folder that `dir` is in.
fn volume_of(runtime: &Runtime, dir: &Path) -> Result<VolumeStatus> {
    let volumes = runtime.status()?.volumes.into_iter().filter(|it| dir.starts_with(&it.dir));
    let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
    // A folder above may be on another file system.
    let (waiting, served): (Vec<_>, Vec<_>) = volumes
        .filter(|it| device(it.dir.as_ref()) == device(dir))
        .partition(|it| it.missing.is_some());
    served.into_iter().next().ok_or_else(|| {
        match waiting.first().and_then(|it| it.missing.as_ref()) {
            Some(why) => anyhow!("the daemon is waiting for it: {why}"),
            None => {
                anyhow!("the daemon does not serve it; add it to `dirs`, and run `byway reload`")
            }
        }
    })
}

/// Prints the findings, and returns whether a read was direct.
fn try_folder(
    runtime: &Runtime,
    dir: &Path,
    volume: &VolumeStatus,
    try_writes: impl Fn(&Runtime, &VolumeStatus, &File) -> Result<String>,
) -> Result<bool> {
    if let Some(why) = &volume.unsupported {
        return show("volume", "NO", &Err(anyhow!("every file is local, as {why}")))
            .map(|()| false);
    }
    show(
        "volume",
        "",
        &Ok(format!("{}, with the medium `{}`", volume.file_system, volume.medium)),
    )?;
    show("for whom", "limited", &users(volume))?;
    let file = match trial::read_new_file(runtime, dir) {
        Ok(file) => file,
        Err(why) => return show("reads", "NO", &Err(why)).map(|()| false),
    };
    show("reads", "", &Ok("direct; tried on a new file".into()))?;
    show("overwrites", "relayed", &try_writes(runtime, volume, &file))?;
    say!(
        "\nA file is direct only while all who have it open use Byway. `byway status` gives each file's route."
    )?;
    Ok(true)
}

fn users(volume: &VolumeStatus) -> Result<String> {
    let Some(users) = &volume.trusted_users else {
        let why =
            if volume.guarded { "the guard is active" } else { "the daemon has `trust-users`" };
        return Ok(format!("every user's files, as {why}"));
    };
    let name = |uid: &u32| match nix::unistd::User::from_uid((*uid).into()) {
        Ok(Some(user)) => user.name,
        _ => format!("user {uid}"),
    };
    bail!(
        "only files that none but {} may write, whoever reads them. There is no guard, so only root \
         and the owner of the volume's top folder are trusted; `trust-users` lifts that",
        users.iter().map(name).collect::<Vec<_>>().join(" and ")
    )
}

/// Overwrites a block of the trial's file, and asks the daemon how that went.
fn overwrite(runtime: &Runtime, volume: &VolumeStatus, file: &File) -> Result<String> {
    let why = "the kernel refuses writes to the mounted device, or the volume was read-only or full when the daemon opened it";
    ensure!(volume.direct_writes, why);
    let metadata = file.metadata()?;
    let direct_ops = || {
        let mut files = runtime.status()?.files.into_iter();
        let ours = files.find(|it| (it.device, it.inode) == (metadata.dev(), metadata.ino()));
        ours.map(|it| it.traffic.direct_ops).context("the daemon no longer has the trial's file")
    };
    let (before, mut block) = (direct_ops()?, [0; 4096]);
    file.write_all_at(&[0xb7; 4096], 4096)?;
    ensure!(direct_ops()? > before, "the trial's write went through the file system");
    file.read_exact_at(&mut block, 4096)?;
    ensure!(block == [0xb7; 4096], "a direct write was lost; do not use Byway here");
    Ok("direct; tried on that file".into())
}

/// An image needs no write to a block device. For the rest, the kernel is tried on a temporary volume.
fn predict_writes(volume: &VolumeStatus) -> Result<String> {
    if !volume.direct_writes {
        trial::mounted_device_write()?;
    }
    Ok("direct once it is served; not tried, since that would write to its device".into())
}
