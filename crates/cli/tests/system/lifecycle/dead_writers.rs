//! Once a process has been reaped, nothing of its own takes effect after another's open or write.

mod routed;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use byway_client::host::iova;
use byway_nvme::spec::nvm;
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::support::host::{Host, ServedDisk};
use crate::support::*;

tests![
    queued_writes_spare_an_outsiders_data(ext4),
    queued_writes_spare_an_outsiders_data(xfs_on_disk),
    queued_writes_spare_a_clients_data(ext4),
    queued_writes_spare_a_clients_data(ext4_on_disk),
    a_guests_queued_writes_spare_an_outsiders_data,
    preallocation_stops,
    the_file_can_be_executed_at_once,
];
roles![write_as_a_guest];

const LEN: u64 = MIB;
const DEAD: u8 = 0xDD;

/// Waits until the daemon has closed every file, and so has nothing left to write.
/// The status drops a dead client's files before their last commands have ended.
fn await_closed(rig: &Rig) -> Result<()> {
    eventually("the daemon has closed the file", || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", rig.daemon.pid()))?;
        let mut open = descriptors.filter_map(|it| fs::read_link(it.ok()?.path()).ok());
        Ok(!open.any(|target| target.starts_with(rig.volume.dir()) && target.is_file()))
    })
}

fn make_holes(path: &Path) -> Result<()> {
    let file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    Ok(file.set_len(LEN)?)
}

fn queued_writes_spare_an_outsiders_data(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.path("file");
    for seed in 0..10 {
        make_holes(&path)?;
        let mut client = rig.client(Who::Same)?;
        client.open_direct(0, &path, Flags::BOTH)?;
        client.flood(0, LEN, DEAD)?;
        drop(client);
        fs::write(&path, bytes(seed, 100))?;
        await_closed(&rig)?;
        same(&stored(&path)?, &bytes(seed, 100))?;
    }
    Ok(())
}

/// The daemon is stopped meanwhile, so that it finds both clients' commands at once. On one CPU its
/// poller, whose priority is higher, tends to do so before any other thread has seen the exit.
fn queued_writes_spare_a_clients_data(spec: Spec) -> Result<()> {
    // The first block of the dead client's second turn, which would follow the survivor's first.
    const AT: u64 = 16 * 4096;
    let mut cpu = CpuSet::new();
    cpu.set(sched_getcpu());
    sched_setaffinity(None, &cpu)?;
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, LEN))?;
    let (file, mut queue) = (rig.direct(&path)?, rig.rt.queue(1, 4096)?);
    for seed in 0..30 {
        let mut client = rig.client(Who::Same)?;
        client.open_direct(0, &path, Flags::BOTH)?;
        await_direct(&file)?;
        client.flood(0, LEN, 0)?;
        client.flood(0, 0, 0)?;
        queue.buffer_mut(0).copy_from_slice(&bytes(seed, 4096));
        rig.daemon.signal(Signal::STOP)?;
        client.flood(0, LEN, DEAD)?;
        drop(client);
        queue.write(0, &file, AT, 4096)?;
        queue.submit();
        rig.daemon.signal(Signal::CONT)?;
        queue.wait().context("a completion")?.result?;
        eventually("the dead client has gone", || Ok(rig.rt.status()?.clients.len() == 1))?;
        same(&contents(&file)?[AT as usize..][..4096], &bytes(seed, 4096))?;
    }
    Ok(())
}

fn write_as_a_guest(parent: &mut Channel) -> Result<()> {
    let mut host = Host::new(UnixStream::connect(parent.recv::<PathBuf>()?)?, false)?;
    let (mut pair, buffer) = (host.pair(1, 512)?, host.allocate(4096)?);
    buffer.view().copy_from(&[DEAD; 4096]);
    for block in (0..LEN / 512).step_by(8) {
        pair.push(host.blocks(nvm::WRITE, block, 8).with_buffer(iova(&buffer), 4096));
    }
    host.ring_sq(1, pair.tail())?;
    pair.wait()?;
    parent.send(&())?;
    parent.recv()
}

fn a_guests_queued_writes_spare_an_outsiders_data() -> Result<()> {
    let rig = Rig::on(ext4_on_disk())?;
    let path = rig.volume.path("disk");
    for seed in 0..5 {
        make_holes(&path)?;
        let mut disk = ServedDisk::start(&rig.daemon, &path, &[])?;
        let mut guest = Child::spawn(write_as_a_guest, Who::Same, rig.daemon.socket())?;
        guest.send(&disk.socket)?;
        guest.recv::<()>()?;
        drop(guest);
        fs::write(&path, bytes(seed, 100))?;
        disk.stop()?;
        same(&stored(&path)?, &bytes(seed, 100))?;
    }
    Ok(())
}

fn preallocation_stops() -> Result<()> {
    let rig = Rig::on(xfs_on_disk())?;
    let kill_while_it_grows = |name| {
        let (path, mut client) = (rig.volume.file(name, &[])?, rig.client(Who::Same)?);
        client.open_direct(0, &path, Flags::BOTH)?;
        client.start(0, Op::PreallocateWritten(200 * MIB))?;
        let has_grown = || fs::metadata(&path).is_ok_and(|file| file.len() > 0);
        eventually("the file grows", || Ok((0..100_000).any(|_| has_grown())))?;
        // The daemon could otherwise finish in the time that a kill takes.
        rig.daemon.signal(rustix::process::Signal::STOP)?;
        drop(client);
        let at_death = fs::metadata(&path)?.len();
        rig.daemon.signal(rustix::process::Signal::CONT)?;
        anyhow::Ok((path, at_death))
    };
    // Nobody opens this one, so its lease stays. Only the 4 MiB that were being written may follow.
    let (path, at_death) = kill_while_it_grows("alone")?;
    await_closed(&rig)?;
    ensure!(fs::metadata(&path)?.len() <= at_death + 4 * MIB, "it grew on from {at_death} bytes");
    fs::remove_file(path)?;

    let (path, _) = kill_while_it_grows("file")?;
    fs::write(&path, "new")?;
    await_closed(&rig)?;
    same(&fs::read(&path)?, b"new")
}

fn the_file_can_be_executed_at_once() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("program", b"#!/bin/sh\n")?;
    fs::set_permissions(&path, Permissions::from_mode(0o777))?;
    for round in 0..30 {
        // With a reader left, the daemon keeps the file open.
        let _reader = (round % 2 == 1).then(|| rig.rt.open(&path)).transpose()?;
        let mut client = rig.client(Who::Same)?;
        client.open_direct(0, &path, Flags::BOTH)?;
        client.apply(0, Op::Mark { offset: 9, len: 1, marker: b'\n' })?;
        drop(client);
        run(&mut Command::new(&path))?;
    }
    Ok(())
}
