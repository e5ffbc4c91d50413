//! Small writes into the holes of a direct file, which withhold their own blocks and no others.

use std::fs::File;
use std::path::PathBuf;

use super::BLOCK;
use crate::support::*;

tests![
    blocks_between_small_writes_stay_direct(ext4),
    blocks_between_small_writes_stay_direct(xfs),
    scattered_writes_read_back_throughout(ext4),
    scattered_writes_read_back_throughout(xfs),
    scattered_writes_read_back_throughout(ext4_on_disk),
];

const EXTENTS: u64 = 1000;

/// A file whose odd blocks are holes, and its bytes.
fn alternating(rig: &Rig) -> Result<(PathBuf, Vec<u8>)> {
    let (path, mut model) = (rig.volume.file("file", &[])?, Vec::new());
    let file = File::options().write(true).open(&path)?;
    for offset in (0..EXTENTS).map(|extent| 2 * extent * BLOCK) {
        file.write_all_at(&bytes(offset, BLOCK), offset)?;
        patch(&mut model, offset, &bytes(offset, BLOCK));
    }
    Ok((path, model))
}

fn blocks_between_small_writes_stay_direct(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let (path, model) = alternating(&rig)?;
    let file = rig.direct(&path)?;
    for hole in (1..2 * EXTENTS - 4).step_by(100) {
        file.write_all_at(&bytes(hole, 512), hole * BLOCK + 7)?;
        file.write_all_at(b"more", model.len() as u64 + hole)?;
        // The next block, the hole after it, and another block.
        let (offset, mut found) = ((hole + 1) * BLOCK, [1; 3 * BLOCK as usize]);
        rig.directly(|| Ok(file.read_exact_at(&mut found, offset)?))?;
        same(&found, &model[offset as usize..][..found.len()])?;
    }
    Ok(())
}

/// Writes touch only holes at first, and then blocks too, which drops the page cache.
fn scattered_writes_read_back_throughout(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let (path, mut model) = alternating(&rig)?;
    let (file, mut rng) = (rig.direct(&path)?, fastrand::Rng::with_seed(1));
    for step in 0..1200 {
        let (offset, len) = if step < 400 {
            ((2 * rng.u64(..EXTENTS) + 1) * BLOCK + rng.u64(..2000), rng.u64(1..2000))
        } else {
            (rng.u64(..model.len() as u64 + 9000), rng.u64(1..9000))
        };
        file.write_all_at(&bytes(step, len), offset)?;
        patch(&mut model, offset, &bytes(step, len));
        let near = offset.saturating_sub(rng.u64(..2) * rng.u64(..9000)) as usize;
        let mut found = vec![0; rng.usize(1..9000).min(model.len() - near)];
        file.read_exact_at(&mut found, near as u64)?;
        same(&found, &model[near..][..found.len()]).with_context(|| format!("step {step}"))?;
    }
    await_direct(&file)?;
    same(&rig.directly(|| Ok(contents(&file)?))?, &model)?;
    drop(file);
    same(&std::fs::read(&path)?, &model)?;
    same(&stored(&path)?, &model)
}
