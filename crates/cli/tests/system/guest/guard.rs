//! The guard.

mod ways;

use std::path::PathBuf;

use super::*;

tests![
    a_dedupe_that_is_under_way_delays_the_direct_route(before_the_daemon),
    a_dedupe_that_is_under_way_delays_the_direct_route(after_the_daemon),
    shared_extents_are_read_directly_and_never_written,
    the_model_and_isolation_hold,
];

fn reflink_volume() -> Result<Volume> {
    need_guest()?;
    xfs().mkfs("-m reflink=1").mount()
}

/// Files with the same contents.
fn twins<const N: usize>(volume: &Volume, names: [&str; N]) -> Result<[PathBuf; N]> {
    names.iter().try_for_each(|name| volume.file(name, &bytes(0, MIB)).map(drop))?;
    Ok(names.map(|name| volume.path(name)))
}

fn before_the_daemon() -> bool {
    false
}

fn after_the_daemon() -> bool {
    true
}

/// A frozen file system holds the call between the kernel's check and its work.
fn a_dedupe_that_is_under_way_delays_the_direct_route(daemon_first: bool) -> Result<()> {
    let volume = reflink_volume()?;
    let [source, target] = twins(&volume, ["source", "target"])?;
    let (source, kept) = (File::open(source)?, sys::open_for_ioctl(&target)?);
    let early = daemon_first.then(|| Daemon::serve(&volume)).transpose()?;
    if let Some(daemon) = &early {
        await_direct(&daemon.connect()?.open(&target)?)?;
    }
    sh(r#"fsfreeze --freeze "$1""#, &[volume.dir()])?;
    let dedupe = thread::spawn(move || sys::dedupe(&source, &kept, MIB));
    let while_frozen = || {
        let waits = || sh("cat /proc/$PPID/task/*/stack || true", &[]);
        eventually("the call waits", || Ok(waits()?.contains("vfs_dedupe_file_range")))?;
        let daemon = early.map_or_else(|| Daemon::serve(&volume), Ok)?;
        let file = daemon.connect()?.open(&target)?;
        let route = file.route().to_string();
        anyhow::Ok((daemon, file, route))
    };
    let opened = while_frozen();
    sh(r#"fsfreeze --unfreeze "$1""#, &[volume.dir()])?;
    let (_daemon, file, route) = opened?;
    ensure!(dedupe.join().expect("it does not panic")? == MIB);
    ensure!(route.contains("deduplication"), "the route was {route}");
    await_direct(&file)?;
    same(&contents(&file)?, &bytes(0, MIB))
}

fn shared_extents_are_read_directly_and_never_written() -> Result<()> {
    let rig = Rig::serve(reflink_volume()?)?;
    let mut model = bytes(0, MIB);
    let (original, copy) = (rig.volume.file("original", &model)?, rig.volume.path("copy"));
    sh(r#"cp --reflink=always "$1" "$2""#, &[&original, &copy])?;
    let (kept, file) = (rig.direct(&original)?, rig.direct(&copy)?);
    rig.directly(|| same(&contents(&file)?, &model))?;
    for (seed, (offset, len)) in
        (1..).zip([(8192, 4096), (0, 64 * KIB), (100_001, 5), (MIB - 9, 99)])
    {
        file.write_all_at(&bytes(seed, len), offset)?;
        patch(&mut model, offset, &bytes(seed, len));
        await_direct(&file)?;
        same(&contents(&file)?, &model)?;
    }
    rig.directly(|| same(&contents(&kept)?, &bytes(0, MIB)))?;
    drop((kept, file));
    let _volume = rig.check()?;
    same(&stored(&original)?, &bytes(0, MIB))?;
    same(&stored(&copy)?, &model)
}

fn the_model_and_isolation_hold() -> Result<()> {
    let mut volume = reflink_volume()?;
    model_and_isolation(volume.dir())?;
    volume.check()
}
