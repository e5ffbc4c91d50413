//! How much the read cache holds, and what it keeps when it is full.

use std::fs;

use rustix::mount::{MountFlags, mount};

use super::{BLOCK, blockwise, probe, serve, warm};
use crate::support::*;

tests![
    a_hot_set_of_a_large_file_gets_in_and_outlasts_scans(ext4),
    a_hot_set_of_a_large_file_gets_in_and_outlasts_scans(ext4_on_disk),
    what_is_no_longer_read_makes_room,
    a_tenant_gets_its_share,
    it_shrinks_when_its_cgroup_is_short_of_memory,
];

fn held(rig: &Rig) -> Result<u64> {
    Ok(rig.rt.status()?.cache.bytes)
}

fn a_hot_set_of_a_large_file_gets_in_and_outlasts_scans(spec: Spec) -> Result<()> {
    let (rig, model) = (serve(spec, &["--cache-size=6M"])?, bytes(1, 24 * MIB));
    let file = rig.direct(&rig.volume.file("file", &model)?)?;
    let hot = 9 * MIB..9 * MIB + 64 * BLOCK;
    eventually("the hot set hits", || Ok(probe(&rig, &file, hot.clone())? == 0))?;
    for _ in 0..2 {
        same(&blockwise(&file)?, &model)?;
        ensure!(held(&rig)? <= 6 * MIB);
        // Its blocks may be idle, which the first probe ends.
        probe(&rig, &file, hot.clone())?;
        ensure!(probe(&rig, &file, hot.clone())? == 0, "a scan has evicted the hot set");
    }
    Ok(())
}

fn what_is_no_longer_read_makes_room() -> Result<()> {
    let rig = serve(ext4(), &["--cache-size=1100K"])?;
    let old = rig.direct(&rig.volume.file("old", &bytes(1, MIB))?)?;
    let new = rig.direct(&rig.volume.file("new", &bytes(2, 256 * KIB))?)?;
    warm(&rig, &old)?;
    warm(&rig, &new)?;
    ensure!(held(&rig)? <= 1100 * KIB);
    same(&blockwise(&old)?, &bytes(1, MIB))?;
    drop((old, new));
    eventually("closed files hold nothing", || Ok(held(&rig)? == 0))
}

fn a_tenant_gets_its_share() -> Result<()> {
    let socket = scratch().join("tenant");
    let tenant = format!("--tenant=socket={}", socket.display());
    let rig = serve(ext4(), &["--cache-size=9M", &tenant])?;
    let large = rig.direct(&rig.volume.file("large", &bytes(1, 8 * MIB))?)?;
    warm(&rig, &large)?;
    let small =
        byway::Runtime::connect(&socket)?.open(rig.volume.file("small", &bytes(2, 4 * MIB))?)?;
    // The first tenant keeps using all that it has, and cannot take the second's back.
    let both = || probe(&rig, &large, 0..8 * MIB).and_then(|_| probe(&rig, &small, 0..4 * MIB));
    eventually("the second tenant's file hits", || Ok(both()? == 0))?;
    (0..10).try_for_each(|_| both().map(|misses| assert_eq!(misses, 0)))?;
    ensure!(held(&rig)? <= 9 * MIB);
    Ok(())
}

/// The cgroup is a mock, in this test's own mount namespace.
fn it_shrinks_when_its_cgroup_is_short_of_memory() -> Result<()> {
    need_root()?;
    mount("mock", "/sys/fs/cgroup", "tmpfs", MountFlags::empty(), None)?;
    let set = |name: &str, value: u64| {
        fs::write("/sys/fs/cgroup/new", value.to_string())?;
        fs::rename("/sys/fs/cgroup/new", format!("/sys/fs/cgroup/memory.{name}"))
    };
    set("max", 128 * MIB).and(set("current", 0)).and(set("stat", 0))?;
    let (rig, model) = (Rig::new()?, bytes(1, 8 * MIB));
    let file = rig.direct(&rig.volume.file("file", &model)?)?;
    warm(&rig, &file)?;
    ensure!(rig.rt.status()?.cache.limit_bytes == 16 * MIB);
    set("current", 127 * MIB)?;
    eventually("the cache shrinks", || Ok(held(&rig)? < MIB))?;
    same(&blockwise(&file)?, &model)?;
    set("current", 0)?;
    warm(&rig, &file)
}
