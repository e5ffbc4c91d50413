//! The same for the two processes behind a routed disk's writes: its host and its function.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use byway_benches::guest::Guest;
use byway_nvme::spec::nvm;
use rustix::process::{Signal, kill_process};

use super::{DEAD, LEN, make_holes};
use crate::functions::served::Server;
use crate::support::*;

tests![
    a_guests_relayed_writes_spare_an_outsiders_data,
    a_guests_writes_that_wait_for_the_function_spare_an_outsiders_data,
    a_functions_writes_spare_an_outsiders_data,
];
roles![flood_as_a_guest];

const BLOCKS: usize = LEN as usize / 4096;

fn connect() -> Result<Guest> {
    Guest::connect(&scratch().join("vm.sock"), BLOCKS, 4096)
}

/// Submits a write of every block.
fn flood(guest: &mut Guest) {
    for block in 0..BLOCKS {
        guest.buffer(block).copy_from(&[DEAD; 4096]);
        guest.push(block, nvm::WRITE, block as u64 * 4096, 4096, 0);
    }
    guest.submit();
}

/// Answers once connected, and again once its writes are under way.
fn flood_as_a_guest(parent: &mut Channel) -> Result<()> {
    let mut guest = connect()?;
    parent.send(&())?;
    let awaits_first: bool = parent.recv()?;
    flood(&mut guest);
    if awaits_first {
        guest.wait()?;
    }
    parent.send(&())?;
    parent.recv()
}

fn serve_holes(rig: &Rig) -> Result<(PathBuf, Server)> {
    let path = rig.volume.path("vm");
    make_holes(&path)?;
    Ok((path, Server::start(rig, "--routed")?))
}

fn overwrite(path: &Path, seed: u64) -> Result<()> {
    Ok(File::options().write(true).open(path)?.write_all_at(&bytes(seed, LEN), 0)?)
}

fn a_guests_relayed_writes_spare_an_outsiders_data() -> Result<()> {
    let rig = Rig::on(ext4_on_disk())?;
    for seed in 0..5 {
        let (path, server) = serve_holes(&rig)?;
        let mut guest = Child::spawn(flood_as_a_guest, Who::Same, rig.daemon.socket())?;
        guest.recv::<()>()?;
        guest.send(&true)?;
        guest.recv::<()>()?;
        drop(guest);
        overwrite(&path, seed)?;
        server.stop()?;
        same(&stored(&path)?, &bytes(seed, LEN))?;
    }
    Ok(())
}

fn a_guests_writes_that_wait_for_the_function_spare_an_outsiders_data() -> Result<()> {
    let rig = Rig::new()?;
    let (path, server) = serve_holes(&rig)?;
    let mut guest = Child::spawn(flood_as_a_guest, Who::Same, rig.daemon.socket())?;
    guest.recv::<()>()?;
    server.freeze_function()?;
    guest.send(&false)?;
    guest.recv::<()>()?;
    // Time for the router to take the commands, which nothing outside it shows.
    std::thread::sleep(std::time::Duration::from_millis(100));
    drop(guest);
    overwrite(&path, 1)?;
    kill_process(server.function()?, Signal::CONT)?;
    // The next host gets the disk only when the last one's commands have ended.
    eventually("the disk is free", || Ok(connect().is_ok()))?;
    server.stop()?;
    same(&stored(&path)?, &bytes(1, LEN))
}

/// The server is stopped, or its next function would rightly make the live host's writes again.
fn a_functions_writes_spare_an_outsiders_data() -> Result<()> {
    let rig = Rig::on(ext4_on_disk())?;
    for seed in 0..5 {
        let (path, server) = serve_holes(&rig)?;
        let (mut guest, function) = (connect()?, server.function()?);
        server.signal(Signal::STOP)?;
        flood(&mut guest);
        guest.wait()?;
        kill_process(function, Signal::KILL)?;
        // A process's other threads may outlive its first.
        let threads = format!("/proc/{function}/task");
        let status = format!("/proc/{function}/status");
        while fs::read_dir(&threads)?.count() > 1
            || !fs::read_to_string(&status)?.contains("State:\tZ")
        {
            std::thread::yield_now();
        }
        overwrite(&path, seed)?;
        eventually("the daemon has closed the function's files", || {
            Ok(rig.rt.status()?.clients.iter().all(|it| it.pid != function.as_raw_pid() as u32))
        })?;
        same(&stored(&path)?, &bytes(seed, LEN))?;
        server.signal(Signal::KILL)?;
        drop(guest);
        eventually("the server has gone", || Ok(rig.rt.status()?.clients.len() <= 1))?;
    }
    Ok(())
}
