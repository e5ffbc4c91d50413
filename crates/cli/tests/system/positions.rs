//! Writers that share a file's position, by a fork or a duplicate, lose nothing.

use std::fs;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::support::*;

tests![
    forked_writers_keep_every_record(by_default),
    forked_writers_keep_every_record(held_direct),
    a_duplicate_shares_the_position,
    a_recall_leaves_the_position_shared,
    threads_fork_at_once,
];
roles![write_from_forks, write_beside_duplicates, write_after_a_recall, fork_from_threads];

const RECORD: usize = 16;
const RECORDS: usize = 300;

fn by_default() -> bool {
    false
}

fn held_direct() -> bool {
    true
}

fn write_records(mut file: &byway::File, marker: u8) -> Result<()> {
    Ok((0..RECORDS).try_for_each(|_| file.write_all(&[marker; RECORD]))?)
}

fn write_from_forks(parent: &mut Channel) -> Result<()> {
    let (path, is_direct): (PathBuf, bool) = parent.recv()?;
    let mut options = byway::Runtime::new()?.options();
    let mut file = &options.read(true).write(true).require_direct(is_direct).open(&path)?;
    file.write_all(&[b'0'; RECORD])?;
    for markers in [b"abc", b"def"] {
        let children = [0, 1].map(|index| sys::fork(|| write_records(file, markers[index])));
        write_records(file, markers[2])?;
        for child in children {
            ensure!(sys::succeeded(child?)?, "a forked writer failed");
        }
    }
    // A child that seeks or reads has a position of its own.
    let reader = sys::fork(|| {
        let mut first = [0; RECORD];
        file.rewind().and_then(|()| file.read_exact(&mut first))?;
        file.rewind().and_then(|()| file.write_all(&[b'1'; RECORD]))?;
        same(&first, &[b'0'; RECORD])
    })?;
    ensure!(sys::succeeded(reader)?, "the forked reader failed");
    file.write_all(&[b'2'; RECORD])?;
    ensure!(file.stream_position()? == ((6 * RECORDS + 2) * RECORD) as u64);
    // One that is killed, most likely inside a write, holds up nobody.
    let endless = sys::fork(|| std::iter::repeat(b'x').try_for_each(|it| write_records(file, it)))?;
    write_records(file, b'y')?;
    kill_process(endless, Signal::KILL)?;
    ensure!(!sys::succeeded(endless)?);
    write_records(file, b'y')
}

fn forked_writers_keep_every_record(is_direct: bool) -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &[0; 8 * RECORDS * RECORD])?;
    run_by_default(&rig, write_from_forks, &(&path, is_direct))?;
    let written = stored(&path)?;
    let count =
        |marker| written.chunks(RECORD).filter(|record| *record == [marker; RECORD]).count();
    let counts = b"12abcdefy".map(count);
    ensure!(counts[..2] == [1, 1] && counts[2..8] == [RECORDS; 6], "{counts:?}");
    ensure!(counts[8] == 2 * RECORDS, "{counts:?}");
    Ok(())
}

fn write_beside_duplicates(parent: &mut Channel) -> Result<()> {
    let (path, runtime): (PathBuf, _) = (parent.recv()?, byway::Runtime::new()?);
    let mut file = runtime.create(&path)?;
    (0..20).try_for_each(|_| file.write_all(b"."))?;
    for _ in 0..2 {
        let output = file.try_clone()?.into_std()?;
        ensure!(Command::new("echo").arg("child").stdout(output).status()?.success());
        file.write_all(b"parent ")?;
    }
    let expected = ".".repeat(20) + &"child\nparent ".repeat(2);
    ensure!(file.stream_position()? == expected.len() as u64);
    same(&fs::read(&path)?, expected.as_bytes())?;

    let mut plain = fs::File::options().read(true).write(true).open(&path)?;
    let mut adopted = runtime.adopt(plain.try_clone()?)?;
    plain.write_all(b"a")?;
    adopted.write_all(b"b")?;
    plain.write_all(b"c")?;
    adopted.seek(SeekFrom::Current(-3))?;
    let mut start = [0; 3];
    plain.read_exact(&mut start)?;
    same(&start, b"abc")
}

fn a_duplicate_shares_the_position() -> Result<()> {
    let rig = Rig::new()?;
    run_by_default(&rig, write_beside_duplicates, &rig.volume.file("log", &[])?)
}

fn write_after_a_recall(parent: &mut Channel) -> Result<()> {
    let (path, runtime): (PathBuf, _) = (parent.recv()?, byway::Runtime::new()?);
    // Only a connected runtime hears of recalls.
    runtime.status()?;
    let mut file = runtime.create(&path)?;
    let mut duplicate = file.try_clone()?.into_std()?;
    let reader = byway::Runtime::new()?.options().read(true).prefer_direct(true).open(&path)?;
    for _ in 0..4 {
        std::thread::sleep(Duration::from_millis(60));
        ensure!(!reader.route().is_direct());
    }
    duplicate.write_all(b"theirs ")?;
    file.write_all(b"ours")?;
    same(&fs::read(&path)?, b"theirs ours")
}

fn a_recall_leaves_the_position_shared() -> Result<()> {
    let rig = Rig::new()?;
    run_by_default(&rig, write_after_a_recall, &rig.volume.file("log", &[])?)
}

fn fork_from_threads(parent: &mut Channel) -> Result<()> {
    let (path, runtime): (PathBuf, _) = (parent.recv()?, byway::Runtime::new()?);
    let open_many = || (0..200).map(|_| runtime.create(&path)).collect::<Result<Vec<_>, _>>();
    let fork_often = |files: &mut Vec<byway::File>| {
        for _ in 0..100 {
            let child = sys::fork(|| {
                std::thread::spawn(|| {
                    std::thread::sleep(Duration::from_secs(10));
                    std::process::abort()
                });
                files.clear();
                Ok(())
            })?;
            ensure!(sys::succeeded(child)?, "a child could not close its files");
        }
        Ok(())
    };
    let (mut ours, mut theirs) = (open_many()?, open_many()?);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| fork_often(&mut theirs));
        fork_often(&mut ours).and(other.join().expect("it does not panic"))
    })
}

fn threads_fork_at_once() -> Result<()> {
    let rig = Rig::new()?;
    run_by_default(&rig, fork_from_threads, &rig.volume.file("file", &[])?)
}

fn run_by_default<F>(rig: &Rig, role: F, message: &impl serde::Serialize) -> Result<()>
where
    F: Fn(&mut Channel) -> Result<()>,
{
    let variables = [("BYWAY_SOCKET", rig.daemon.socket()), ("BYWAY_PREFER_DIRECT", "0".as_ref())];
    let mut client = Child::spawn_with(role, Who::User(1001), &variables)?;
    client.send(message)?;
    client.finish()
}
