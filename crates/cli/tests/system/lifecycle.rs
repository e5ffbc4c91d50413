//! Daemons and clients that die, restart and fork.

mod dead_writers;
mod stalls;
mod stopped_volumes;

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use byway::{Reason, Route};
use proptest::prelude::*;

use crate::leases::leases;
use crate::sharing::{Neighbours, append_records, parse_log};
use crate::support::*;

tests![
    no_acknowledged_write_dies_with_the_daemon(ext4),
    no_acknowledged_write_dies_with_the_daemon(xfs),
    no_acknowledged_write_dies_with_the_daemon(ext4_on_disk),
    an_append_is_never_replayed,
    an_upgrade_fails_no_append,
    clients_carry_on_without_a_daemon_and_come_back,
    a_queue_completes_every_command_across_a_restart,
    an_exiting_daemon_leaves_a_newer_ones_socket,
    a_killed_client_leaves_nothing_behind(ext4),
    a_killed_client_leaves_nothing_behind(ext4_on_disk),
    a_forked_child_and_its_parent_keep_apart,
    an_orphaned_fork_keeps_nothing_of_its_parent,
];
roles![fork_and_work, fork_and_wait];

fn no_acknowledged_write_dies_with_the_daemon(spec: Spec) -> Result<()> {
    let mut rig = Rig::on(spec)?;
    let neighbours = Neighbours::start(&rig)?;
    check(8, (any::<bool>(), 0..20_u64).no_shrink(), |(gracefully, millis)| {
        // This also shows that they reattach by themselves.
        neighbours.await_progress(&rig)?;
        if gracefully {
            rig.daemon.stop()?
        } else {
            rig.daemon.kill()?
        }
        thread::sleep(Duration::from_millis(millis));
        rig.daemon.start()
    })?;
    neighbours.finish()?;
    rig.check().map(drop)
}

/// Ends the daemon again and again under two appenders. Returns how many appends failed.
fn append_across(end: fn(&mut Daemon) -> Result<()>) -> Result<usize> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("log", &[])?;
    let mut writers = Vec::new();
    for id in 0..2_u8 {
        writers.push(Child::spawn(append_records, Who::User(1001), rig.daemon.socket())?);
        writers[id as usize].send(&(&path, id, true, 0_u32))?;
    }
    for _ in 0..12 {
        let rt = rig.daemon.connect()?;
        eventually("appends go through the daemon", || Ok(rt.status()?.kernel_ops > 20))?;
        end(&mut rig.daemon)?;
        rig.daemon.start()?;
    }
    let mut reports = Vec::new();
    for writer in &mut writers {
        writer.send(&())?;
        reports.push(writer.recv::<(u32, Vec<u32>)>()?);
    }
    let mut failures = 0;
    for (found, (count, failed)) in parse_log(&stored(&path)?)?.iter().zip(reports) {
        ensure!(found.is_sorted_by(|a, b| a < b), "a record was written twice");
        let lost = (0..count).find(|n| found.binary_search(n).is_err() && !failed.contains(n));
        ensure!(lost.is_none(), "acknowledged record {lost:?} is missing");
        failures += failed.len();
    }
    Ok(failures)
}

fn an_append_is_never_replayed() -> Result<()> {
    let failures = append_across(Daemon::kill)?;
    ensure!(failures <= 2 * 12, "{failures} appends failed, more than were in flight");
    Ok(())
}

fn an_upgrade_fails_no_append() -> Result<()> {
    let failures = append_across(Daemon::stop)?;
    ensure!(failures == 0, "{failures} appends failed");
    Ok(())
}

fn clients_carry_on_without_a_daemon_and_come_back() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let file = rig.direct(&path)?;
    file.write_all_at(&bytes(1, MIB), 0)?;
    rig.daemon.kill()?;
    same(&contents(&file)?, &bytes(1, MIB))?;
    file.write_all_at(&bytes(2, 2 * MIB), 0)?;
    file.sync_all()?;
    let newcomer = rig.open(&path)?;
    ensure!(newcomer.route() == Route::Kernel(Reason::NoDaemon), "{}", newcomer.route());

    rig.daemon.start()?;
    let observer = rig.daemon.connect()?;
    eventually("reads are direct again", || {
        same(&contents(&newcomer)?, &bytes(2, 2 * MIB))?;
        same(&contents(&file)?, &bytes(2, 2 * MIB))?;
        Ok(observer.status()?.direct_ops > 0)
    })
}

fn a_queue_completes_every_command_across_a_restart() -> Result<()> {
    const DEPTH: usize = 32;
    let mut rig = Rig::on(ext4_on_disk())?;
    let path = rig.volume.file("file", &bytes(0, DEPTH as u64 * 4096))?;
    let (file, mut queue) = (rig.direct(&path)?, rig.rt.queue(DEPTH, 4096)?);
    for seed in 1..6 {
        await_direct(&file)?;
        let data = bytes(seed, DEPTH as u64 * 4096);
        for (slot, block) in data.chunks(4096).enumerate() {
            queue.buffer_mut(slot).copy_from_slice(block);
            queue.write(slot, &file, slot as u64 * 4096, 4096)?;
        }
        queue.submit();
        rig.daemon.restart()?;
        let mut slots = Vec::new();
        while let Some(completion) = queue.wait() {
            ensure!(completion.result? == 4096);
            slots.push(completion.slot);
        }
        slots.sort_unstable();
        ensure!(slots.into_iter().eq(0..DEPTH));
        same(&stored(&path)?, &data)?;
    }
    await_direct(&file)?;
    rig.rt.status()?;
    eventually("the queue is direct again", || {
        let served = rig.directly(|| {
            queue.read(0, &file, 0, 4096)?;
            queue.submit();
            Ok(queue.wait().context("a completion")?.result?)
        });
        Ok(served.is_ok())
    })
}

fn an_exiting_daemon_leaves_a_newer_ones_socket() -> Result<()> {
    let mut rig = Rig::new()?;
    fs::remove_file(rig.daemon.socket())?;
    let _newer = UnixListener::bind(rig.daemon.socket())?;
    rig.daemon.stop()?;
    UnixStream::connect(rig.daemon.socket()).map(drop).context("the newer socket")
}

/// The daemon's descriptors and its mappings of clients' memory.
fn holdings(rig: &Rig) -> Result<(usize, usize)> {
    let pid = rig.daemon.pid();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    Ok((fs::read_dir(format!("/proc/{pid}/fd"))?.count(), maps.matches("memfd:").count()))
}

fn await_no_trace(rig: &Rig, before: (usize, usize)) -> Result<()> {
    eventually("the daemon lets go", || {
        let (status, now) = (rig.rt.status()?, holdings(rig)?);
        let is_forgotten = status.files.is_empty() && status.clients.len() <= 1;
        Ok(is_forgotten && leases()? == 0 && now.0 <= before.0 && now.1 <= before.1)
    })
    .with_context(|| format!("it held {before:?}, and holds {:?}", holdings(rig)))
}

fn a_killed_client_leaves_nothing_behind(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let bystander = rig.volume.file("bystander", &bytes(0, MIB))?;
    rig.rt.status()?;
    let before = holdings(&rig)?;
    check(10, (0..30_u64).no_shrink(), |millis| {
        let neighbours = Neighbours::start(&rig)?;
        thread::sleep(Duration::from_millis(millis));
        drop(neighbours);
        await_no_trace(&rig, before)?;
        Ok(fs::remove_file(rig.volume.path("cells"))?)
    })?;
    same(&stored(&bystander)?, &bytes(0, MIB))?;
    rig.check().map(drop)
}

/// Parent and child use the same `File` at once, each on its own half.
fn fork_and_work(parent: &mut Channel) -> Result<()> {
    let path: PathBuf = parent.recv()?;
    let file = byway::Runtime::new()?.options().read(true).write(true).open(path)?;
    let work = |file: &byway::File, start: u64| {
        (0..500).try_for_each(|seed| {
            let (data, mut read) = (bytes(start + seed, 4096), [0; 4096]);
            file.write_all_at(&data, start)?;
            file.read_exact_at(&mut read, start)?;
            same(&read, &data)
        })
    };
    await_direct(&file)?;
    work(&file, 0)?;
    let mut inherited = Some(file);
    let child = sys::fork(|| {
        // Dropping its copy must not close the parent's.
        work(&inherited.take().context("the file")?, 4096)
    })?;
    let file = inherited.context("the file")?;
    work(&file, 0)?;
    ensure!(sys::succeeded(child)?, "the forked child failed");
    await_direct(&file)?;
    work(&file, 0)
}

fn a_forked_child_and_its_parent_keep_apart() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let before = holdings(&rig)?;
    let mut client = Child::spawn(fork_and_work, Who::User(1001), rig.daemon.socket())?;
    client.send(&path)?;
    client.finish()?;
    same(&stored(&path)?, &[bytes(499, 4096), bytes(4096 + 499, 4096)].concat())?;
    await_no_trace(&rig, before)
}

/// Leaves behind a child that holds copies of the sockets and never uses them.
fn fork_and_wait(parent: &mut Channel) -> Result<()> {
    let file = byway::Runtime::new()?.open(parent.recv::<PathBuf>()?)?;
    await_direct(&file)?;
    contents(&file)?;
    sys::fork(|| {
        thread::sleep(Duration::MAX);
        Ok(())
    })?;
    parent.send(&())?;
    parent.recv()
}

fn an_orphaned_fork_keeps_nothing_of_its_parent() -> Result<()> {
    let rig = Rig::new()?;
    let before = holdings(&rig)?;
    let mut client = Child::spawn(fork_and_wait, Who::User(1001), rig.daemon.socket())?;
    client.send(&rig.volume.file("file", &bytes(0, 8192))?)?;
    client.recv::<()>()?;
    drop(client);
    await_no_trace(&rig, before)
}
