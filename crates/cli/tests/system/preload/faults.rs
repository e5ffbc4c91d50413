//! A lost write is never forgotten, a killed program's write never lands late, and a stopped daemon
//! is not waited for.
#![allow(unsafe_code, reason = "calls libc as a C program would")]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::{byway_run, enter, has_moved, start};
use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    a_lost_write_fails_every_sync(after_a_return),
    a_lost_write_fails_every_sync(after_the_daemons_death),
    a_lost_write_fails_every_sync(after_dup),
    a_lost_write_fails_every_sync(from_before_the_move),
    a_killed_programs_write_never_lands_late(outsider),
    a_killed_programs_write_never_lands_late(client),
    a_write_without_a_lease_is_local,
    a_stopped_daemon_delays_little,
];
roles![failing_writer, slow_writer, writer, reader];

const FAILING_BYTE: u8 = 0x66;
const SLOW_BYTE: u8 = 0x11;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Case {
    Return,
    DaemonDies,
    Dup,
    /// An outsider hears of the loss first, which hides it from any later description.
    BeforeTheMove,
}

fn after_a_return() -> Case {
    Case::Return
}

fn after_the_daemons_death() -> Case {
    Case::DaemonDies
}

fn after_dup() -> Case {
    Case::Dup
}

fn from_before_the_move() -> Case {
    Case::BeforeTheMove
}

/// Lets the parent act.
fn pause(parent: &mut Channel) -> Result<()> {
    parent.send(&())?;
    parent.recv()
}

fn meanwhile<T>(child: &mut Child, action: impl FnOnce() -> Result<T>) -> Result<T> {
    child.recv::<()>()?;
    let result = action()?;
    child.send(&()).map(|()| result)
}

fn create(flags: i32) -> Result<File> {
    std::fs::write("f", bytes(1, 64 * KIB))?;
    let file = File::options().read(true).write(true).custom_flags(flags).open("f")?;
    file.sync_all()?;
    Ok(file)
}

fn read_a_little(file: &File) -> Result<()> {
    Ok((0..300).try_for_each(|_| file.read_exact_at(&mut [0], 20_000))?)
}

fn is_eio<T>(result: io::Result<T>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
}

fn failing_writer(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    let (case, mut file): (Case, _) = (parent.recv()?, create(libc::O_DSYNC)?);
    if case != Case::BeforeTheMove {
        read_a_little(&file)?;
        file.write_all_at(&[1; 4096], 0)?;
        ensure!(has_moved(&file));
    }
    pause(parent)?;
    ensure!(case == Case::BeforeTheMove || is_eio(file.write_at(&[FAILING_BYTE; 4096], 0)));
    pause(parent)?;
    match case {
        // SAFETY: it takes only integers.
        Case::Return => _ = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, 0) },
        Case::Dup => file = file.try_clone()?,
        Case::DaemonDies | Case::BeforeTheMove => {}
    }
    for _ in 0..2 {
        read_a_little(&file)?;
        ensure!(is_eio(file.sync_data()) && is_eio(file.sync_all()), "a sync passed");
        ensure!(is_eio(file.write_at(b"x", 9000)) && is_eio(file.write(b"x")), "a write passed");
    }
    // SAFETY: the first takes only integers, and the second a request that is never freed.
    unsafe {
        let failed = |result: i64| result == -1 && is_eio::<()>(Err(io::Error::last_os_error()));
        ensure!(failed(libc::syscall(libc::SYS_fsync, file.as_raw_fd())), "a raw sync passed");
        let request = Box::leak(Box::new(std::mem::zeroed::<libc::aiocb>()));
        request.aio_fildes = file.as_raw_fd();
        ensure!(failed(libc::aio_fsync(libc::O_SYNC, request).into()), "aio_fsync passed");
    }
    let sync = ["if=/dev/null", "conv=fsync,notrunc", "status=none"];
    let output = Command::new("dd").args(sync).stdout(file).output()?;
    ensure!(String::from_utf8(output.stderr)?.contains("fsync"), "a child's sync passed");
    create(libc::O_DSYNC)?.write_all(b"x").context("after reopening")
}

fn a_lost_write_fails_every_sync(case: Case) -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let mut rig = Rig::serve(recorder.mount()?)?;
    let mut child = start(&rig, failing_writer, true)?;
    child.send(&case)?;
    meanwhile(&mut child, || {
        // A failed journal commit would shut the file system down, so leave it nothing to commit.
        rustix::fs::syncfs(File::open(rig.volume.dir())?)?;
        recorder.inject(Fault::FailWrites { marker: FAILING_BYTE })?;
        if case == Case::BeforeTheMove {
            let outsider = File::options().write(true).open(rig.volume.path("preloaded/f"))?;
            outsider.write_all_at(&[FAILING_BYTE; 4096], 0)?;
            ensure!(is_eio(outsider.sync_data()));
        }
        Ok(())
    })?;
    meanwhile(&mut child, || {
        ensure!(recorder.heal()?.struck > 0, "the fault never struck");
        if case == Case::DaemonDies { rig.daemon.kill() } else { Ok(()) }
    })?;
    child.finish()
}

fn slow_writer(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    let file = create(0)?;
    read_a_little(&file)?;
    ensure!(has_moved(&file));
    pause(parent)?;
    Ok(file.write_all_at(&[SLOW_BYTE; 4096], 0)?)
}

fn outsider() -> bool {
    false
}

fn client() -> bool {
    true
}

/// The next writer is an outsider, or a client that had the file open all along.
fn a_killed_programs_write_never_lands_late(is_client: bool) -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let (mut child, path) = (start(&rig, slow_writer, true)?, rig.volume.path("preloaded/f"));
    let client = meanwhile(&mut child, || {
        let by = patience(Duration::from_millis(500));
        recorder.inject(Fault::DelayWrites { marker: SLOW_BYTE, by })?;
        is_client.then(|| rig.direct(&path)).transpose()
    })?;
    eventually("the write is under way", || Ok(recorder.progress()?.delayed > 0))?;
    child.signal(Signal::KILL)?;
    ensure!(child.finish().is_err(), "the write ended before the kill");
    if let Some(file) = client {
        file.write_all_at(&[2; 4096], 0).and_then(|()| file.sync_data())?;
    } else {
        let file = File::options().write(true).open(&path)?;
        file.write_all_at(&[2; 4096], 0).and_then(|()| file.sync_data())?;
    }
    eventually("the slow write has ended", || Ok(recorder.progress()?.delayed == 0))?;
    same(&stored(&path)?[..4096], &[2; 4096])
}

fn writer(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    let file = create(0)?;
    read_a_little(&file)?;
    pause(parent)?;
    read_a_little(&file)?;
    ensure!(has_moved(&file));
    file.write_all_at(b"fresh", 0)?;
    ensure!(!has_moved(&file));
    Ok(())
}

fn a_write_without_a_lease_is_local() -> Result<()> {
    let rig = Rig::new()?;
    let mut child = start(&rig, writer, true)?;
    let outsider = meanwhile(&mut child, || Ok(File::open(rig.volume.path("preloaded/f"))?))?;
    child.finish()?;
    same(&contents(&outsider)?[..5], b"fresh")
}

fn reader(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    drop(create(0)?);
    let start = pause(parent).map(|()| Instant::now())?;
    for _ in 0..10 {
        read_a_little(&File::open("f")?)?;
    }
    parent.send(&start.elapsed())?;
    parent.recv::<()>()?;
    eventually("a file moves", || {
        let file = File::open("f")?;
        read_a_little(&file).map(|()| has_moved(&file))
    })
}

fn a_stopped_daemon_delays_little() -> Result<()> {
    let (rig, limit) = (Rig::new()?, patience(Duration::from_millis(1500)));
    let mut child = start(&rig, reader, true)?;
    meanwhile(&mut child, || {
        eventually("the daemon has no file", || Ok(rig.rt.status()?.files.is_empty()))?;
        rig.daemon.signal(Signal::STOP)
    })?;
    let running: Duration = child.recv()?;
    let start = Instant::now();
    run(byway_run(&rig, &[]).arg("true"))?;
    ensure!(running < limit && start.elapsed() < limit, "{running:?}, {:?}", start.elapsed());
    rig.daemon.signal(Signal::CONT)?;
    child.send(&())?;
    child.finish()
}
