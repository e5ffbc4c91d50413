//! A run of small writes that grow a file is the client's own to make, and gets in nobody's way.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::*;

tests![
    a_run_goes_local_and_a_read_ends_it(by_position),
    a_run_goes_local_and_a_read_ends_it(by_appending),
    an_idle_writer_returns_by_itself,
    a_newcomer_ends_a_run,
    a_shared_or_required_file_stays_with_the_daemon,
    a_child_forked_in_a_run_can_use_the_file,
];
roles![fork_in_a_run];

const RECORD: u64 = 100;

fn by_position() -> bool {
    false
}

fn by_appending() -> bool {
    true
}

fn daemon_has(rt: &byway::Runtime, path: &Path) -> Result<bool> {
    Ok(rt.status()?.files.iter().any(|file| Path::new(&file.path) == path))
}

/// Writes until the daemon has let go of the file, and returns all that was written.
fn start_run(rt: &byway::Runtime, mut file: &byway::File, path: &Path) -> Result<Vec<u8>> {
    let mut model = Vec::new();
    for seed in 0..50 {
        let data = bytes(seed, 1000 * RECORD);
        data.chunks(RECORD as usize).try_for_each(|record| file.write_all(record))?;
        model.extend(data);
        if !daemon_has(rt, path)? {
            return Ok(model);
        }
    }
    skip("the machine is too busy for writes to make a run")
}

fn a_run_goes_local_and_a_read_ends_it(appends: bool) -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &[])?;
    let file = rig.rt.options().read(true).write(true).append(appends).open(&path)?;
    let model = start_run(&rig.rt, &file, &path)?;
    file.sync_all()?;
    ensure!(file.metadata()?.len() == model.len() as u64);
    rig.directly(|| same(&contents(&file)?, &model))?;
    drop(file);
    same(&stored(&path)?, &model)
}

fn an_idle_writer_returns_by_itself() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("file");
    let file = rig.rt.create(&path)?;
    let model = start_run(&rig.rt, &file, &path)?;
    eventually("the daemon has the file again", || daemon_has(&rig.rt, &path))?;
    same(&contents(&rig.direct(&path)?)?, &model)
}

fn a_newcomer_ends_a_run() -> Result<()> {
    let rig = Rig::on(ext4().size(512 * MIB))?;
    let (path, done) = (rig.volume.path("file"), AtomicBool::new(false));
    let file = rig.rt.create(&path)?;
    let model = start_run(&rig.rt, &file, &path)?;
    thread::scope(|scope| {
        let writing = scope.spawn(|| {
            while !done.load(Relaxed) {
                (&file).write_all(&[7])?;
            }
            anyhow::Ok(())
        });
        let read = || {
            let (reader, mut found) = (rig.direct(&path)?, vec![0; model.len()]);
            reader.read_exact_at(&mut found, 0)?;
            same(&found, &model)
        };
        let result = read();
        done.store(true, Relaxed);
        writing.join().expect("no panic").and(result)
    })
}

fn a_shared_or_required_file_stays_with_the_daemon() -> Result<()> {
    const WRITES: u64 = 2000;
    let rig = Rig::new()?;
    let (shared, required) = (rig.volume.file("shared", &[])?, rig.volume.file("required", &[])?);
    let _reader = rig.rt.open(&shared)?;
    for mut file in
        [rig.direct(&shared)?, rig.rt.options().write(true).require_direct(true).open(required)?]
    {
        let before = rig.rt.status()?.kernel_ops;
        (0..WRITES).try_for_each(|_| file.write_all(&[7; RECORD as usize]))?;
        ensure!(rig.rt.status()?.kernel_ops - before >= WRITES);
    }
    Ok(())
}

/// The forks span many of the watching thread's looks.
fn fork_in_a_run(parent: &mut Channel) -> Result<()> {
    let (rt, path) = (byway::Runtime::new()?, parent.recv::<PathBuf>()?);
    let mut file = Some(rt.options().read(true).append(true).open(&path)?);
    for _ in 0..100 {
        (0..600).try_for_each(|_| file.as_ref().expect("the parent's").write_all(&[1]))?;
        let child = sys::fork(|| {
            let mut file = file.take().context("the file")?;
            file.write_all(&[2])?;
            Ok(file.read_exact_at(&mut [0], 0)?)
        })?;
        ensure!(sys::succeeded(child)?, "the forked child failed");
    }
    Ok(())
}

fn a_child_forked_in_a_run_can_use_the_file() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &[])?;
    let mut client = Child::spawn(fork_in_a_run, Who::Same, rig.daemon.socket())?;
    client.send(&path)?;
    client.finish()?;
    same(&fs::read(path)?, &[vec![1; 600], vec![2]].concat().repeat(100))
}
