//! The parts of `std::fs` that the model test does not reach, and what Byway adds to it.

use std::fs::{self, File, FileTimes, Permissions, TryLockError};
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use byway::{Reason, Route};

use crate::support::*;

tests![
    large_transfers_are_whole(ext4),
    large_transfers_are_whole(ext4_on_disk),
    extreme_offsets_fail_as_in_std,
    failed_opens_fail_as_in_std,
    mode_and_custom_flags_apply,
    metadata_permissions_and_times_are_the_files,
    mtime_moves_by_sync_close_or_revocation,
    reading_leaves_mtime_alone,
    clones_share_a_position,
    locks_exclude_other_processes,
    a_renamed_or_unlinked_file_stays_usable(ext4),
    a_renamed_or_unlinked_file_stays_usable(xfs),
    a_file_stays_usable_after_chmod_0,
    a_preallocated_log_stays_direct(ext4),
    a_preallocated_log_stays_direct(xfs),
    a_preallocated_log_stays_direct(ext4_on_disk),
    growth_keeps_the_other_blocks_direct(ext4),
    growth_keeps_the_other_blocks_direct(xfs),
    pausing_makes_a_freeze_hold,
    the_route_names_the_process_in_the_way,
    require_direct_fails_only_the_open,
];
roles![open_file];

const LONG_AGO: Duration = Duration::from_secs(1_000_000);

fn large_transfers_are_whole(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let mut model = bytes(0, 12 * MIB);
    let path = rig.volume.file("file", &model)?;
    let mut file = rig.direct(&path)?;
    for offset in [0, 777, 9 * MIB + 1] {
        let data = bytes(offset + 1, 9 * MIB + 5);
        ensure!(file.write_at(&data, offset)? == data.len());
        patch(&mut model, offset, &data);
        let mut read = vec![0; 20 * MIB as usize];
        let count = file.read_at(&mut read, 3)?;
        same(&read[..count], &model[3..])?;
    }
    let data = bytes(9, 5 * MIB);
    let slices: Vec<_> = data.chunks(5200).map(IoSlice::new).collect();
    ensure!(file.write_vectored(&slices)? == data.len());
    let mut read = vec![0; data.len()];
    file.rewind()?;
    let mut slices: Vec<_> = read.chunks_mut(7001).map(IoSliceMut::new).collect();
    ensure!(file.read_vectored(&mut slices)? == data.len());
    same(&read, &data)?;

    let mut appender = rig.rt.options().read(true).append(true).open(&path)?;
    ensure!(appender.write(&data)? == data.len());
    patch(&mut model, 0, &data);
    same(&stored(&path)?, &[model, data].concat())
}

fn extreme_offsets_fail_as_in_std() -> Result<()> {
    let rig = Rig::new()?;
    let mut real =
        Handle::open(Some(&rig.rt), &rig.volume.file("real", &bytes(0, 9000))?, Flags::BOTH)?;
    let mut twin = Handle::open(None, &rig.volume.file("twin", &bytes(0, 9000))?, Flags::BOTH)?;
    let fill = Fill { seed: 1, len: 100 };
    let top = i64::MAX as u64;
    for offset in [1 << 32, (1 << 44) - 4146, 1 << 44, 1 << 50, top - 50, top, top + 1, u64::MAX] {
        let ops = [
            Op::ReadAt { offset, len: 100 },
            Op::WriteAt { offset, fill },
            Op::Len,
            Op::ReadAt { offset, len: 100 },
            Op::SeekTo(offset),
            Op::Read(100),
            Op::SeekBy(i64::MAX),
            Op::SetLen(offset),
            Op::Fallocate { mode: 0, offset, len: 4096 },
            Op::Len,
        ];
        for op in ops {
            real.apply(&Op::IsDirect)?;
            let [got, expected] =
                [&mut real, &mut twin].map(|file| file.apply(&op).map_err(|e| e.kind()));
            ensure!(got == expected, "at {offset}, {op:?}: got {got:?}, expected {expected:?}");
        }
    }
    Ok(())
}

fn failed_opens_fail_as_in_std() -> Result<()> {
    let rig = Rig::new()?;
    let existing = rig.volume.file("file", b"data")?;
    let cases = [
        (rig.volume.path("missing"), Flags::READ),
        (existing.clone(), Flags::BOTH.with(libc::O_EXCL)),
        (existing.clone(), Flags::READ.with(libc::O_TRUNC)),
        (existing.join("below"), Flags::READ),
        (rig.volume.dir().into(), Flags::BOTH),
        (rig.volume.path("nul\0"), Flags::READ),
    ];
    for (path, flags) in cases {
        let [got, expected] =
            [Some(&rig.rt), None].map(|rt| Handle::open(rt, &path, flags).err().map(|e| e.kind()));
        ensure!(got == expected && got.is_some(), "{path:?}: got {got:?}, expected {expected:?}");
    }
    // As with std, a folder can be opened and synced.
    rig.rt.open(rig.volume.dir())?.sync_all()?;
    same(&fs::read(existing)?, b"data")
}

fn mode_and_custom_flags_apply() -> Result<()> {
    let rig = Rig::new()?;
    let (path, link) = (rig.volume.path("file"), rig.volume.path("link"));
    let file = rig.rt.options().write(true).create_new(true).mode(0o400).open(&path)?;
    ensure!(file.metadata()?.mode() & 0o777 == 0o400);
    std::os::unix::fs::symlink(&path, &link)?;
    let refusal = rig.rt.options().read(true).custom_flags(libc::O_NOFOLLOW).open(&link).err();
    ensure!(refusal.and_then(|error| error.raw_os_error()) == Some(libc::ELOOP));

    let mut options = rig.rt.options();
    let unnamed =
        options.read(true).write(true).custom_flags(libc::O_TMPFILE).open(rig.volume.dir())?;
    unnamed.write_all_at(&bytes(0, 9000), 0)?;
    same(&contents(&unnamed)?, &bytes(0, 9000))
}

fn metadata_permissions_and_times_are_the_files() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 9000))?;
    let file = rig.direct(&path)?;
    ensure!(file.metadata()?.ino() == fs::metadata(&path)?.ino() && file.metadata()?.len() == 9000);
    file.set_permissions(Permissions::from_mode(0o640))?;
    ensure!(fs::metadata(&path)?.mode() & 0o777 == 0o640);

    // A time that is set after a write, as by `cp -p`, must outlast the write's own.
    await_direct(&file)?;
    file.write_all_at(b"new", 0)?;
    let time = UNIX_EPOCH + LONG_AGO;
    file.set_times(FileTimes::new().set_accessed(time).set_modified(time))?;
    file.sync_all()?;
    drop(file);
    let status = fs::metadata(&path)?;
    ensure!(status.modified()? == time && status.accessed()? == time, "{status:?}");
    Ok(())
}

/// A direct file whose mtime is long ago.
fn old_file(rig: &Rig, name: &str) -> Result<(PathBuf, byway::File)> {
    let path = rig.volume.file(name, &bytes(0, 9000))?;
    File::open(&path)?.set_modified(UNIX_EPOCH + LONG_AGO)?;
    let file = rig.direct(&path)?;
    Ok((path, file))
}

fn mtime_moves_by_sync_close_or_revocation() -> Result<()> {
    type Event = fn(&Path, &mut Option<byway::File>) -> std::io::Result<()>;
    let events: [(&str, Event); 4] = [
        ("sync", |_, file| file.iter().try_for_each(|file| file.sync_all())),
        ("metadata", |_, file| file.iter().try_for_each(|file| file.metadata().map(drop))),
        ("close", |_, file| {
            *file = None;
            Ok(())
        }),
        ("revocation", |path, _| File::open(path).map(drop)),
    ];
    let rig = Rig::new()?;
    for (name, event) in events {
        let (path, file) = old_file(&rig, name)?;
        rig.directly(|| Ok(file.write_all_at(b"new", 0)?))?;
        let mut file = Some(file);
        event(&path, &mut file)?;
        ensure!(fs::metadata(&path)?.modified()? > UNIX_EPOCH + LONG_AGO, "stale after {name}");
    }
    Ok(())
}

fn reading_leaves_mtime_alone() -> Result<()> {
    let rig = Rig::new()?;
    let (path, file) = old_file(&rig, "file")?;
    contents(&file)?;
    file.sync_all()?;
    fs::read(&path)?;
    drop(file);
    ensure!(fs::metadata(&path)?.modified()? == UNIX_EPOCH + LONG_AGO);
    Ok(())
}

fn clones_share_a_position() -> Result<()> {
    let rig = Rig::new()?;
    let mut file = rig.direct(&rig.volume.file("file", b"abcdef")?)?;
    let mut clone = file.try_clone()?;
    file.seek(SeekFrom::Start(1))?;
    clone.write_all(b"XY")?;
    ensure!(file.stream_position()? == 3);
    drop(file);
    let mut rest = String::new();
    clone.read_to_string(&mut rest)?;
    ensure!(rest == "def" && clone.route().is_direct());
    Ok(())
}

fn locks_exclude_other_processes() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 9000))?;
    let is_free = |mode: &str| sh(&format!(r#"flock -n {mode} "$1" true"#), &[&path]).is_ok();
    let (file, other) = (rig.direct(&path)?, rig.direct(&path)?);
    file.lock()?;
    ensure!(!is_free("-s") && matches!(other.try_lock_shared(), Err(TryLockError::WouldBlock)));
    file.write_all_at(&bytes(1, 9000), 0)?;
    same(&contents(&other)?, &bytes(1, 9000))?;
    rig.daemon.restart()?;
    same(&contents(&file)?, &bytes(1, 9000))?;
    ensure!(!is_free("-s"), "the lock went with the daemon");

    file.lock_shared()?;
    ensure!(is_free("-s") && !is_free("-x") && other.try_lock().is_err());
    file.unlock()?;
    ensure!(is_free("-x"));
    // Each handle goes back to the daemon with its next use.
    other.route();
    await_direct(&file)?;
    other.try_lock()?;
    drop(other);
    ensure!(is_free("-x"), "the lock outlived its file");
    Ok(())
}

fn a_renamed_or_unlinked_file_stays_usable(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let free = || anyhow::Ok(rustix::fs::statvfs(rig.volume.dir())?.f_bfree * 4096);
    let (path, moved) = (rig.volume.file("file", &bytes(0, 8 * MIB))?, rig.volume.path("moved"));
    let file = rig.direct(&path)?;
    fs::rename(&path, &moved)?;
    ensure!(Path::new(&rig.rt.status()?.files[0].path) == moved);
    let successor = rig.direct(&rig.volume.file("file", &bytes(1, 4096))?)?;
    fs::remove_file(&moved)?;
    await_direct(&file)?;
    rig.directly(|| Ok(file.write_all_at(&bytes(2, 8 * MIB), 0)?))?;
    file.write_all_at(b"more", 8 * MIB)?;
    same(&contents(&file)?, &[&bytes(2, 8 * MIB)[..], b"more"].concat())?;
    same(&contents(&successor)?, &bytes(1, 4096))?;
    let before = free()?;
    drop(file);
    eventually("the space is freed", || Ok(free()? >= before + 8 * MIB))
}

fn a_file_stays_usable_after_chmod_0() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 9000))?;
    let mut client = rig.client(Who::User(1001))?;
    client.open_direct(0, &path, Flags::BOTH)?;
    fs::set_permissions(&path, Permissions::from_mode(0o000))?;
    client.apply(0, Op::WriteAt { offset: 0, fill: Fill { seed: 1, len: 20_000 } })?;
    client.apply(0, Op::SyncAll)?;
    same(&client.read_all(0)?, &bytes(1, 20_000))?;
    // The proof of access dies with the daemon, and an error is all that is left.
    rig.daemon.restart()?;
    let outcome = client.try_apply(0, Op::ReadAll)?;
    ensure!(
        outcome == Err(libc::EACCES) || outcome == Ok(Reply::Data(bytes(1, 20_000))),
        "{outcome:?}"
    );
    Ok(())
}

fn a_preallocated_log_stays_direct(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec.patterned())?;
    let mut model = b"header".to_vec();
    let path = rig.volume.file("log", &model)?;
    let mut log = rig.direct(&path)?;
    log.preallocate_written(4 * MIB)?;
    model.resize(4 * MIB as usize, 0);
    log.sync_all()?;
    log.seek(SeekFrom::Start(6))?;
    rig.directly(|| {
        (0..50).try_for_each(|seed| {
            let record = bytes(seed, 100 + 300 * seed);
            patch(&mut model, log.stream_position()?, &record);
            log.write_all(&record)?;
            Ok(log.sync_data()?)
        })
    })?;
    same(&stored(&path)?, &model)
}

fn growth_keeps_the_other_blocks_direct(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let mut model = bytes(0, 8 * MIB);
    let file = rig.direct(&rig.volume.file("file", &model)?)?;
    for seed in 1..20 {
        let (end, more) = (model.len() as u64, bytes(seed, 1000 * seed));
        file.write_all_at(&more, end)?;
        model.extend(more);
        let mut head = vec![0; MIB as usize];
        rig.directly(|| Ok(file.read_exact_at(&mut head, seed)?))?;
        same(&head, &model[seed as usize..][..head.len()])?;
    }
    eventually("the tail is direct too", || {
        Ok(rig.directly(|| same(&contents(&file)?, &model)).is_ok())
    })
}

fn pausing_makes_a_freeze_hold() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let (file, mut writer) = (rig.direct(&path)?, rig.client(Who::User(1001))?);
    writer.open_direct(0, &path, Flags::BOTH)?;
    let command = |verb| {
        let mut command = rig.daemon.command();
        command.args(["volume", verb]).arg(rig.volume.dir());
        command
    };
    ensure!(run(std::os::unix::process::CommandExt::uid(&mut command("pause"), 1001)).is_err());
    run(&mut command("pause"))?;
    ensure!(file.route() == Route::Kernel(Reason::Paused), "{}", file.route());

    sh(r#"fsfreeze -f "$1""#, &[rig.volume.dir()])?;
    let frozen = (|| {
        let image = fs::read(rig.volume.image())?;
        writer.start(0, Op::WriteAt { offset: 0, fill: Fill { seed: 1, len: MIB } })?;
        std::thread::sleep(Duration::from_millis(300));
        same(&fs::read(rig.volume.image())?, &image).context("the frozen image changed")
    })();
    sh(r#"fsfreeze -u "$1""#, &[rig.volume.dir()])?;
    frozen?;
    ensure!(writer.outcome()? == Ok(Reply::Number(MIB)));
    run(&mut command("resume"))?;
    await_direct(&file)?;
    same(&contents(&file)?, &bytes(1, MIB))
}

fn the_route_names_the_process_in_the_way() -> Result<()> {
    let rig = Rig::new()?;
    let mut outsider = rig.outsider(Who::User(1002))?;
    for (name, outsider_is_first) in [("late", false), ("early", true)] {
        let path = rig.volume.file(name, &bytes(0, 9000))?;
        if outsider_is_first {
            outsider.open(0, &path, Flags::READ)?;
        }
        let file = rig.open(&path)?;
        if !outsider_is_first {
            outsider.open(0, &path, Flags::READ)?;
        }
        let culprit = format!("process {} ", outsider.pid());
        let reason = await_kernel(&file)?;
        ensure!(reason.contains(&culprit), "{name}: {reason}");
        let status = run(rig.daemon.command().arg("status"))?;
        ensure!(status.contains(name) && status.contains(&culprit), "{status}");
        outsider.close(0)?;
        // Asking for the status, unlike asking for the route, does not prompt a new try.
        eventually("the file is direct again", || {
            Ok(rig.rt.status()?.files.iter().all(|file| file.route.is_direct()))
        })?;
    }
    Ok(())
}

fn open_file(parent: &mut Channel) -> Result<()> {
    let opened = byway::Runtime::new()?.open(parent.recv::<PathBuf>()?);
    parent.send(&opened.map(drop).map_err(|error| error.to_string()))
}

fn require_direct_fails_only_the_open() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 9000))?;
    let strictly = |rt: &byway::Runtime| rt.options().read(true).require_direct(true).open(&path);
    let by_variable = || {
        let variables =
            [("BYWAY_SOCKET", rig.daemon.socket()), ("BYWAY_REQUIRE_DIRECT", Path::new("1"))];
        let mut child = Child::spawn_with(open_file, Who::User(1001), &variables)?;
        child.send(&path)?;
        child.recv::<Result<(), String>>()
    };
    let file = strictly(&rig.rt)?;
    ensure!(by_variable()? == Ok(()));

    let _outsider = File::open(&path)?;
    same(&contents(&file)?, &bytes(0, 9000))?;
    ensure!(strictly(&rig.rt).is_err_and(|error| error.to_string().contains("has the file open")));
    ensure!(by_variable()?.is_err_and(|error| error.contains("has the file open")));
    ensure!(
        strictly(&byway::Runtime::local()).is_err_and(|error| error.kind() != ErrorKind::NotFound)
    );
    Ok(())
}
