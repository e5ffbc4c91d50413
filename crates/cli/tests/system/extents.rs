//! Layouts in which a file's extents mislead.

mod holes;
mod page_cache;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::pipe::{SpliceFlags, pipe, splice};

use crate::support::*;

tests![
    a_truncated_files_old_blocks_are_out_of_reach(ext4),
    a_truncated_files_old_blocks_are_out_of_reach(xfs),
    unsynced_buffered_writes_are_seen(ext4),
    unsynced_buffered_writes_are_seen(xfs),
    preallocated_space_is_zeros_until_written(ext4),
    preallocated_space_is_zeros_until_written(xfs),
    sparse_files_read_as_with_pread(ext4),
    sparse_files_read_as_with_pread(xfs),
    a_reflinked_copy_is_left_alone,
    dedupe_through_an_ioctl_descriptor_harms_no_other_file,
    readahead_through_an_ioctl_descriptor_leaves_nothing_stale(ext4),
    readahead_through_an_ioctl_descriptor_leaves_nothing_stale(xfs),
    pages_in_a_pipe_keep_writes_relayed(ext4),
    pages_in_a_pipe_keep_writes_relayed(xfs),
    readahead_in_flight_reverts_no_write,
    only_the_files_own_bytes_are_touched(partition),
    only_the_files_own_bytes_are_touched(partition_on_disk),
    only_the_files_own_bytes_are_touched(partition_through_the_device),
    only_the_files_own_bytes_are_touched(loop_offset),
    only_the_files_own_bytes_are_touched(loop_offset_on_disk),
    only_the_files_own_bytes_are_touched(bigalloc),
    only_the_files_own_bytes_are_touched(small_blocks),
    only_the_files_own_bytes_are_touched(small_xfs_blocks),
    only_the_files_own_bytes_are_touched(large_sectors),
    only_the_files_own_bytes_are_touched(large_sectors_on_disk),
    defragmenting_loses_no_write,
    a_later_reader_sees_new_bytes_and_a_newer_mtime(ext4),
    a_later_reader_sees_new_bytes_and_a_newer_mtime(xfs),
    an_overwrite_of_a_truncated_block_survives(ext4),
    an_overwrite_of_a_truncated_block_survives(xfs),
];

const BLOCK: u64 = 4096;

fn a_truncated_files_old_blocks_are_out_of_reach(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 4 * MIB))?;
    rig.volume.leave_free(MIB)?;
    let file = rig.direct(&path)?;
    sys::truncate(&path, 0)?;
    let heirs = rig.volume.fill_up(0x22)?;
    await_direct(&file)?;
    ensure!(file.read_at(&mut [0; 4096], MIB)? == 0);
    for offset in (0..4 * MIB).step_by(64 << 10) {
        // There may be no room, but the old blocks are no answer to that.
        let _ = file.write_at(&[0x11; 4096], offset);
    }
    ensure!(!contents(&file)?.contains(&0x22), "read another file's data");
    for heir in heirs {
        let data = stored(&heir)?;
        same(&data, &vec![0x22; data.len()])?;
    }
    Ok(())
}

fn unsynced_buffered_writes_are_seen(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let (path, data) = (rig.volume.path("file"), bytes(0, MIB));
    fs::write(&path, &data)?;
    let file = rig.direct(&path)?;
    same(&rig.directly(|| Ok(contents(&file)?))?, &data)
}

fn preallocated_space_is_zeros_until_written(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let path = rig.volume.file("file", &[])?;
    let file = rig.direct(&path)?;
    file.allocate(0, 4 * MIB)?;
    await_direct(&file)?;
    let mut model = vec![0; 4 * MIB as usize];
    same(&contents(&file)?, &model)?;
    for (offset, len) in [(MIB, BLOCK), (2 * MIB + 100, 10)] {
        file.write_all_at(&bytes(offset, len), offset)?;
        patch(&mut model, offset, &bytes(offset, len));
    }
    file.sync_data()?;
    await_direct(&file)?;
    same(&contents(&file)?, &model)?;
    drop(file);
    let _remounted = rig.check()?;
    same(&fs::read(&path)?, &model)
}

fn sparse_files_read_as_with_pread(spec: Spec) -> Result<()> {
    type Layout = fn(&File) -> std::io::Result<()>;
    let layouts: [(&str, Layout); 5] = [
        ("alternating", |file| {
            (0..5000).try_for_each(|n| file.write_all_at(&bytes(n, BLOCK), 2 * n * BLOCK))
        }),
        ("trailing hole", |file| file.write_all_at(&bytes(0, 5000), 0).and(file.set_len(MIB + 1))),
        ("only holes", |file| file.set_len(3 * MIB + 7)),
        ("empty", |_| Ok(())),
        ("preallocated past the end", |file| {
            fallocate(file, FallocateFlags::KEEP_SIZE, 0, MIB)?;
            file.write_all_at(&bytes(0, 5000), 0)
        }),
    ];
    let rig = Rig::on(spec.patterned())?;
    for (name, lay_out) in layouts {
        let path = rig.volume.path(name);
        lay_out(&File::create(&path)?)?;
        let expected = stored(&path)?;
        let file = rig.direct(&path)?;
        same(&contents(&file)?, &expected).context(name)?;
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (offset, mut piece) =
                (rng.usize(..expected.len() + 9000), vec![1; rng.usize(..20_000)]);
            let count = file.read_at(&mut piece, offset as u64)?;
            let rest = expected.get(offset..).unwrap_or_default();
            same(&piece[..count], &rest[..rest.len().min(piece.len())]).context(name)?;
        }
    }
    Ok(())
}

fn a_reflinked_copy_is_left_alone() -> Result<()> {
    let rig = Rig::on(xfs().mkfs("-m reflink=1"))?;
    let (original, copy) = (rig.volume.file("original", &bytes(0, MIB))?, rig.volume.path("copy"));
    let file = rig.open(&original)?;
    for seed in 1..3 {
        sh(r#"cp --reflink=always "$1" "$2""#, &[&original, &copy])?;
        file.route();
        file.write_all_at(&bytes(seed, MIB), 0)?;
        file.sync_all()?;
        same(&stored(&copy)?, &bytes(seed - 1, MIB))?;
        same(&contents(&file)?, &bytes(seed, MIB))?;
    }
    Ok(())
}

fn dedupe_through_an_ioctl_descriptor_harms_no_other_file() -> Result<()> {
    let rig = Rig::on(xfs().mkfs("-m reflink=1"))?;
    let data = bytes(0, MIB);
    let (source, target) = (rig.volume.file("source", &data)?, rig.volume.file("target", &data)?);
    rig.volume.leave_free(4 * MIB)?;
    let kept = sys::open_for_ioctl(&target)?;
    let file = rig.open(&target)?;
    let route = file.route();
    let shared = sys::dedupe(&File::open(&source)?, &kept, MIB);
    ensure!(shared.is_err() || !route.is_direct(), "a direct file's blocks were freed");
    let heirs = rig.volume.fill_up(0x22)?;
    same(&contents(&file)?, &data)?;
    let _ = file.write_all_at(&bytes(1, MIB), 0);
    let _ = file.sync_all();
    same(&stored(&source)?, &data)?;
    for heir in heirs {
        let data = stored(&heir)?;
        same(&data, &vec![0x22; data.len()])?;
    }
    Ok(())
}

fn readahead_through_an_ioctl_descriptor_leaves_nothing_stale(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let kept = sys::open_for_ioctl(&path)?;
    let file = rig.open(&path)?;
    for seed in 1..20 {
        file.route();
        fadvise(&kept, 0, None, Advice::WillNeed)?;
        let mut model = bytes(seed, MIB);
        file.write_all_at(&model, 0)?;
        // Growth zeroes the tail through the cache, where a stale page could be dirtied.
        if seed % 2 == 0 {
            file.set_len(MIB - 100)?;
            file.set_len(MIB)?;
            patch(&mut model, MIB - 100, &[0; 100]);
        }
        same(&fs::read(&path)?, &model)?;
    }
    Ok(())
}

/// A whole-page write, then a one-byte write from outside, which would write a stale page back.
fn overwrite_then_poke(file: &byway::File, path: &Path, seed: u64) -> Result<()> {
    let mut model = bytes(seed, file.metadata()?.len());
    file.write_all_at(&model, 0)?;
    File::options().write(true).open(path)?.write_all_at(b"!", 9)?;
    patch(&mut model, 9, b"!");
    same(&stored(path)?, &model)
}

fn pages_in_a_pipe_keep_writes_relayed(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 16 * BLOCK))?;
    let (reader, writer) = pipe()?;
    splice(File::open(&path)?, None, &writer, None, 8192, SpliceFlags::empty())?;
    let file = rig.direct(&path)?;
    same(&rig.directly(|| Ok(contents(&file)?))?, &bytes(0, 16 * BLOCK))?;
    let write = || Ok(file.write_all_at(&bytes(1, BLOCK), 8 * BLOCK)?);
    ensure!(rig.directly(write).is_err(), "the device wrote beside cached pages");
    rig.directly(|| Ok(file.read_exact_at(&mut [0; 100], 0)?))?;
    overwrite_then_poke(&file, &path, 1)?;
    drop((reader, writer));
    eventually("writes are direct", || Ok(rig.directly(write).is_ok()))?;
    overwrite_then_poke(&file, &path, 2)
}

fn readahead_in_flight_reverts_no_write() -> Result<()> {
    let rig = Rig::on(ext4_on_disk())?;
    let path = rig.volume.file("file", &bytes(0, 2 * MIB))?;
    for seed in 1..20 {
        let reader = File::open(&path)?;
        fadvise(&reader, 0, None, Advice::DontNeed)?;
        fadvise(&reader, 0, None, Advice::WillNeed)?;
        drop(reader);
        overwrite_then_poke(&rig.open(&path)?, &path, seed)?;
    }
    Ok(())
}

fn partition() -> Spec {
    ext4().on_partition()
}

fn partition_on_disk() -> Spec {
    partition().size(16 * MIB).on_disk()
}

fn partition_through_the_device() -> Spec {
    partition_on_disk().cached()
}

fn loop_offset() -> Spec {
    ext4().at_loop_offset()
}

fn loop_offset_on_disk() -> Spec {
    loop_offset().size(16 * MIB).on_disk()
}

fn bigalloc() -> Spec {
    ext4().mkfs("-O bigalloc -C 65536")
}

fn small_blocks() -> Spec {
    ext4().mkfs("-b 1024")
}

fn small_xfs_blocks() -> Spec {
    xfs().mkfs("-b size=1024")
}

fn large_sectors() -> Spec {
    ext4().sector(4096)
}

fn large_sectors_on_disk() -> Spec {
    large_sectors().size(16 * MIB).on_disk()
}

/// Small files with odd ends and holes lie side by side on an image full of a pattern.
fn only_the_files_own_bytes_are_touched(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut files = Vec::new();
    for name in 0..12 {
        let (path, mut model) = (rig.volume.file(&name.to_string(), &[])?, Vec::new());
        for _ in 0..4 {
            let (offset, data) = (rng.u64(..200_000), bytes(rng.u64(..), rng.u64(1..6000)));
            File::options().write(true).open(&path)?.write_all_at(&data, offset)?;
            patch(&mut model, offset, &data);
        }
        files.push((path, model));
    }
    for (path, model) in &mut files {
        let file = rig.direct(path)?;
        same(&rig.directly(|| Ok(contents(&file)?))?, model)?;
        for _ in 0..40 {
            let offset = rng.u64(..model.len() as u64 + 3000);
            let data = bytes(rng.u64(..), rng.u64(1..9000));
            file.write_all_at(&data, offset)?;
            patch(model, offset, &data);
        }
        file.set_len(model.len() as u64 + 70_000)?;
        model.resize(model.len() + 70_000, 0);
        await_direct(&file)?;
        same(&contents(&file)?, model)?;
    }
    let _remounted = rig.check()?;
    files.iter().try_for_each(|(path, model)| same(&fs::read(path)?, model))
}

fn defragmenting_loses_no_write() -> Result<()> {
    need_tool("e4defrag")?;
    let rig = Rig::new()?;
    let layout = |path: &Path| sh(r#"filefrag -v "$1""#, &[path]);
    for round in 0..3 {
        // Inserting ranges leaves the blocks out of order, which gives e4defrag work.
        let path = rig.volume.file(&round.to_string(), &bytes(0, BLOCK))?;
        let plain = File::options().write(true).open(&path)?;
        for n in 0..100 {
            fallocate(&plain, FallocateFlags::INSERT_RANGE, 0, 4 * BLOCK)?;
            plain.write_all_at(&bytes(n, 4 * BLOCK), 0)?;
            plain.sync_data()?;
        }
        drop(plain);
        let (before, mut model) = (layout(&path)?, fs::read(&path)?);
        let (file, done) = (rig.direct(&path)?, AtomicBool::new(false));
        thread::scope(|scope| {
            let defragmenter =
                scope.spawn(|| {
                    // With or without Byway, it gives up when it meets a page being written.
                    let result = eventually("e4defrag succeeds", || {
                        Ok(sh(r#"e4defrag "$1""#, &[&path]).is_ok())
                    });
                    done.store(true, Relaxed);
                    result
                });
            let mut rng = fastrand::Rng::with_seed(round);
            let mut afterwards = 0..50;
            while !done.load(Relaxed) || afterwards.next().is_some() {
                let (offset, data) =
                    (rng.u64(..model.len() as u64 - 5000), bytes(rng.u64(..), 5000));
                let mut old = [0; 5000];
                file.read_exact_at(&mut old, offset)?;
                same(&old, &model[offset as usize..][..5000])?;
                file.write_all_at(&data, offset)?;
                patch(&mut model, offset, &data);
                thread::sleep(std::time::Duration::from_micros(rng.u64(..2000)));
            }
            defragmenter.join().expect("no panic")
        })?;
        await_direct(&file)?;
        same(&contents(&file)?, &model)?;
        same(&stored(&path)?, &model)?;
        ensure!(layout(&path)? != before, "e4defrag moved nothing");
    }
    rig.check().map(drop)
}

fn a_later_reader_sees_new_bytes_and_a_newer_mtime(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    File::open(&path)?.set_modified(std::time::UNIX_EPOCH)?;
    same(&fs::read(&path)?, &bytes(0, MIB))?;
    let file = rig.direct(&path)?;
    rig.directly(|| Ok(file.write_all_at(&bytes(1, MIB), 0)?))?;
    drop(file);
    ensure!(fs::metadata(&path)?.mtime() > 0, "the mtime did not change");
    same(&fs::read(&path)?, &bytes(1, MIB))
}

fn an_overwrite_of_a_truncated_block_survives(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let mut model = bytes(0, 4 * BLOCK);
    let path = rig.volume.file("file", &model)?;
    let file = rig.direct(&path)?;
    file.set_len(BLOCK + 2000)?;
    model.truncate(BLOCK as usize + 2000);
    await_direct(&file)?;
    file.write_all_at(&bytes(1, 2000), BLOCK)?;
    patch(&mut model, BLOCK, &bytes(1, 2000));
    file.sync_all()?;
    file.set_len(4 * BLOCK)?;
    model.resize(4 * BLOCK as usize, 0);
    rustix::fs::syncfs(File::open(rig.volume.dir())?)?;
    await_direct(&file)?;
    same(&contents(&file)?, &model)?;
    drop(file);
    let _remounted = rig.check()?;
    same(&fs::read(&path)?, &model)
}
