//! The page cache of a direct file: kept while the device only reads, and dropped before it writes.

use std::fs::{self, File};
use std::os::fd::AsFd;

use byway_os::page_cache::cached_bytes;

use super::BLOCK;
use crate::support::*;

tests![
    attaching_reading_and_revoking_keep_it(ext4),
    attaching_reading_and_revoking_keep_it(xfs),
    attaching_reading_and_revoking_keep_it(ext4_on_disk),
    the_first_direct_write_drops_it(ext4),
    the_first_direct_write_drops_it(xfs),
    relayed_changes_keep_it_and_keep_it_current(ext4),
    relayed_changes_keep_it_and_keep_it_current(xfs),
];

fn attaching_reading_and_revoking_keep_it(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let (path, data) = (rig.volume.path("file"), bytes(0, 4 * MIB));
    fs::write(&path, &data)?;
    // It does not stop the lease.
    let probe = sys::open_for_ioctl(&path)?;
    let file = rig.direct(&path)?;
    same(&rig.directly(|| Ok(contents(&file)?))?, &data)?;
    ensure!(cached_bytes(probe.as_fd())? == 4 * MIB, "attaching or reading dropped pages");
    drop(File::open(&path)?);
    await_direct(&file)?;
    drop(file);
    ensure!(cached_bytes(probe.as_fd())? == 4 * MIB, "revoking or closing dropped pages");
    Ok(())
}

/// A killed daemon drops nothing, so no stale page may be there by then.
fn the_first_direct_write_drops_it(spec: Spec) -> Result<()> {
    let mut rig = Rig::on(spec)?;
    let mut model = bytes(0, 4 * MIB);
    let path = rig.volume.file("file", &model)?;
    let probe = sys::open_for_ioctl(&path)?;
    let file = rig.direct(&path)?;
    rig.directly(|| Ok(file.write_all_at(&bytes(1, 100), MIB + 7)?))?;
    patch(&mut model, MIB + 7, &bytes(1, 100));
    ensure!(cached_bytes(probe.as_fd())? == 0);
    rig.daemon.kill()?;
    same(&fs::read(&path)?, &model)
}

fn relayed_changes_keep_it_and_keep_it_current(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let mut model = bytes(0, 8 * MIB);
    let path = rig.volume.file("file", &model)?;
    File::options().write(true).open(&path)?.set_len(12 * MIB)?;
    model.resize(12 * MIB as usize, 0);
    // The holes' zeros are now cached too.
    same(&fs::read(&path)?, &model)?;
    let probe = sys::open_for_ioctl(&path)?;
    let file = rig.direct(&path)?;
    for (offset, len) in
        [(9 * MIB, 4 * BLOCK), (11 * MIB + 5, 100), (8 * MIB - 50, 100), (12 * MIB, 300)]
    {
        file.write_all_at(&bytes(offset, len), offset)?;
        patch(&mut model, offset, &bytes(offset, len));
        same(&contents(&file)?, &model)?;
    }
    await_direct(&file)?;
    same(&rig.directly(|| Ok(contents(&file)?))?, &model)?;
    ensure!(cached_bytes(probe.as_fd())? >= 8 * MIB, "relayed writes dropped other pages");
    same(&fs::read(&path)?, &model)?;
    same(&stored(&path)?, &model)
}
