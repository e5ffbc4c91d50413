//! A wait on one file or volume holds up no other, nor `status`, nor the daemon's exit.

use std::fs::{self, File};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use byway_nvme::control::{Reason, Reply as Answer, Request, Route};
use rustix::process::Signal;

use crate::leases::leases;
use crate::support::raw::Control;
use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    a_frozen_volume_stays_readable_and_the_daemon_exits(ext4),
    a_frozen_volume_stays_readable_and_the_daemon_exits(xfs),
    writes_that_wait_for_a_thaw_hold_up_nothing_else(ext4),
    writes_that_wait_for_a_thaw_hold_up_nothing_else(xfs),
    a_client_that_dies_during_a_freeze_frees_its_other_files,
    a_dead_clients_write_does_not_land_at_the_thaw(ext4),
    a_dead_clients_write_does_not_land_at_the_thaw(xfs),
    a_long_write_back_holds_up_no_other_request,
];

/// Runs `action` while the volume is frozen, and fails if it ends only because of the thaw.
fn while_frozen(volume: &Volume, action: impl FnOnce() -> Result<()>) -> Result<()> {
    let (dir, (done, waiting)) = (volume.dir().to_owned(), channel::<()>());
    sh(r#"fsfreeze -f "$1""#, &[&dir])?;
    thread::scope(|scope| {
        let thaw = scope.spawn(move || {
            let ended = waiting.recv_timeout(patience(Duration::from_secs(15)));
            sh(r#"fsfreeze -u "$1""#, &[&dir])?;
            ensure!(ended != Err(RecvTimeoutError::Timeout), "it waited for the thaw");
            Ok(())
        });
        let result = action();
        drop(done);
        thaw.join().expect("no panic").and(result)
    })
}

/// A rig on `spec`, and another volume that its daemon serves.
fn two_volumes(spec: Spec) -> Result<(Rig, Volume)> {
    let (volume, other) = (spec.mount()?, ext4().mount()?);
    let daemon = Daemon::serve_with(&[volume.dir(), other.dir()], &[])?;
    Ok((Rig { rt: daemon.connect()?, daemon, volume }, other))
}

/// Waits until a thread of the daemon's is in an uninterruptible sleep.
fn await_blocked(daemon: &Daemon) -> Result<()> {
    eventually("a write waits for the thaw", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", daemon.pid()))?.flatten();
        Ok(threads.any(|thread| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|it| it.contains("worker) D"))
        }))
    })
}

fn a_frozen_volume_stays_readable_and_the_daemon_exits(spec: Spec) -> Result<()> {
    let (mut rig, other) = two_volumes(spec)?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let file = rig.direct(&path)?;
    let elsewhere = rig.direct(&other.file("file", &bytes(0, 4096))?)?;
    file.write_all_at(&bytes(1, MIB), 0)?;
    let before = fs::metadata(&path)?.modified()?;
    while_frozen(&rig.volume, || {
        same(&fs::read(&path)?, &bytes(1, MIB))?;
        same(&contents(&file)?, &bytes(1, MIB))?;
        ensure!(rig.rt.status()?.files.len() == 2);
        elsewhere.write_all_at(&bytes(2, 8192), 0)?;
        elsewhere.sync_all()?;
        rig.daemon.stop()?;
        same(&fs::read(other.path("file"))?, &bytes(2, 8192))?;
        same(&contents(&file)?, &bytes(1, MIB))
    })?;
    eventually("mtime moves after the thaw", || Ok(fs::metadata(&path)?.modified()? > before))
}

fn writes_that_wait_for_a_thaw_hold_up_nothing_else(spec: Spec) -> Result<()> {
    const DEPTH: usize = 64;
    const LEN: u64 = DEPTH as u64 * 4096;
    let (rig, other) = two_volumes(spec)?;
    let (path, mut old) = (rig.volume.file("file", &bytes(0, 100))?, bytes(0, 100));
    File::options().write(true).open(&path)?.set_len(4096 + LEN)?;
    old.resize(4096 + LEN as usize, 0);
    let (file, mut queue) = (rig.direct(&path)?, rig.rt.queue(DEPTH, 4096)?);
    file.write_all_at(&bytes(0, 100), 0)?;
    let mut bystander = rig.client(Who::Same)?;
    bystander.open_direct(0, &other.file("bystander", &bytes(0, 4096))?, Flags::BOTH)?;
    while_frozen(&rig.volume, || {
        for slot in 0..DEPTH {
            queue.buffer_mut(slot).fill(1);
            queue.write(slot, &file, 4096 + slot as u64 * 4096, 4096)?;
        }
        queue.submit();
        await_blocked(&rig.daemon)?;
        ensure!(rig.rt.status()?.files.len() == 2);
        same(&contents(&file)?, &old)?;
        same(&fs::read(&path)?, &old)?;
        same(&contents(&rig.rt.open(&path)?)?, &old)?;
        let elsewhere = rig.direct(&other.file("file", &[])?)?;
        elsewhere.write_all_at(&bytes(2, 8192), 0)?;

        // The daemon lets go of all that it can, and serves the client that cannot leave.
        rig.daemon.signal(Signal::TERM)?;
        eventually("the bystander's file is released", || Ok(leases()? <= 1))?;
        bystander.apply(0, Op::Mark { offset: 0, len: 8192, marker: 3 })?;
        elsewhere.write_all_at(&bytes(3, 8192), 0)?;
        same(&fs::read(other.path("file"))?, &bytes(3, 8192))
    })?;
    while let Some(completion) = queue.wait() {
        ensure!(completion.result? == 4096);
    }
    old[4096..].fill(1);
    same(&stored(&path)?, &old)?;
    let Rig { mut daemon, .. } = rig;
    daemon.stop()
}

fn a_client_that_dies_during_a_freeze_frees_its_other_files() -> Result<()> {
    let (rig, other) = two_volumes(ext4())?;
    let (frozen, path) = (rig.volume.file("file", &[])?, other.file("file", &bytes(0, 4096))?);
    let (file, mut client) = (rig.direct(&path)?, rig.client(Who::Same)?);
    client.open_direct(0, &frozen, Flags::BOTH)?;
    client.open_direct(1, &path, Flags::BOTH)?;
    while_frozen(&rig.volume, || {
        client.flood(0, MIB, 1)?;
        await_blocked(&rig.daemon)?;
        drop(client);
        file.write_all_at(&bytes(1, 4096), 0)?;
        eventually("its other file is closed", || {
            Ok(rig.rt.status()?.files.iter().any(|it| path == *it.path && it.opens == 1))
        })
    })
}

fn a_dead_clients_write_does_not_land_at_the_thaw(spec: Spec) -> Result<()> {
    let rig = Rig::serve(spec.mount()?)?;
    let (path, mut client) = (rig.volume.file("file", &[])?, rig.client(Who::Same)?);
    client.open_direct(0, &path, Flags::BOTH)?;
    while_frozen(&rig.volume, || {
        client.start(0, Op::Mark { offset: 0, len: 4096, marker: 1 })?;
        await_blocked(&rig.daemon)?;
        client.kill()?;
        same(&fs::read(&path)?, &[])
    })?;
    eventually("its file is closed", || Ok(rig.rt.status()?.files.is_empty()))?;
    same(&fs::read(&path)?, &[])
}

fn a_long_write_back_holds_up_no_other_request() -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let (control, path) = (Control::connect(rig.daemon.socket())?, rig.volume.path("file"));
    recorder.inject(Fault::DelayWrites { marker: 0x11, by: patience(Duration::from_secs(3)) })?;
    fs::write(&path, [0x11; 4096])?;
    let window = control.open(File::open(&path)?)?.window;
    let route = || match control.ask(&Request::Route(window), &[])?.0 {
        Answer::Route(route) => Ok(route),
        other => bail!("{other:?}"),
    };
    // The daemon may still have had the proof open at the first try.
    eventually("the daemon says that it is busy", || Ok(route()? == Route::Kernel(Reason::Busy)))?;
    rig.rt.status()?;
    ensure!(recorder.progress()?.delayed > 0, "the answers waited for the write");
    eventually("the file is direct", || Ok(route()?.is_direct()))
}
