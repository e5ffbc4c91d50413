//! `byway demo`: two processes share a file, and reads are timed against the kernel's.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use byway::Runtime;
use byway_benches::child::{self, Child, Role};
use byway_benches::data;
use byway_benches::load::{Load, blocking};
use byway_benches::{Backing, Cell, KIB, MIB, Options, Site, Skip};
use byway_benches::{demo, measure, table};
use byway_volume::interrupt;
use rustix::process::{Gid, Uid};

/// The role of the two processes.
pub const CLIENT: Role = ("client", client);

/// `nobody`, and its neighbour.
const USERS: [u32; 2] = [65534, 65533];
/// No multiple of a sector, so that the two processes keep writing to the same blocks.
const RECORD: usize = 1000;
const RECORDS: u64 = 20_000;

pub fn run() -> Result<()> {
    interrupt::catch()?;
    if rustix::process::geteuid().is_root() { direct() } else { local() }?;
    Ok(say!("\nDone. Everything that the demo made is removed.")?)
}

fn direct() -> Result<()> {
    let options = Options::default();
    let site = Site::new(&options, Backing::Ram, 2 * demo::FILE_SIZE + 32 * MIB, &[])
        .context("the demo cannot start (`byway doctor` checks this host)")?;
    say!("Made an ext4 volume in RAM at {:?}; daemon {} serves it.", site.dir, site.daemon_pid)?;
    say!("The volume is the demo's own, so its daemon runs as with --trust-users.")?;
    share(&site.dir, site.socket.as_os_str())?;
    let status = site.runtime.status()?;
    let (direct, kernel) = (status.direct_ops, status.kernel_ops);
    say!("  The device served {direct} operations directly, and {kernel} were relayed.")?;

    heading()?;
    demo::cells(site, show)?;
    Ok(say!(
        "Byway's CPU time includes the daemon's, which polls on a core of its own for the device."
    )?)
}

fn local() -> Result<()> {
    say!(
        "Without root there is no volume and no daemon, so this runs on the local route: the same"
    )?;
    say!(
        "API over ordinary system calls, at the kernel's speed. Use sudo to see the direct route."
    )?;
    let dir = tempfile::Builder::new().prefix("byway-").tempdir()?;
    share(dir.path(), OsStr::new(""))?;
    let (path, size) = (dir.path().join("data"), demo::FILE_SIZE / 4);
    data::write_file(&path, size, 1)?;
    let load = Load::read(4 * KIB, 1);
    let ours = blocking(Runtime::local().open(&path)?, load, size)?;
    let theirs = blocking(fs::File::open(&path)?, load, size)?;
    heading()?;
    show("local, 4 KiB", Ok(Cell::default().byway("File::read_at", ours).baseline("pread", theirs)))
}

fn heading() -> Result<()> {
    say!("\nRandom reads, against hits in the kernel's page cache:")?;
    Ok(say!("{}", table::heading().trim_end_matches("target").trim_end())?)
}

fn show(name: &str, cell: Result<Cell>) -> Result<()> {
    let cell = match cell {
        Err(error) if error.is::<Skip>() => return Ok(say!("{name}: not run, since {error}")?),
        cell => cell?,
    };
    let mut outcome = measure(name, cell, &Options { rounds: 3, ..Options::default() })?;
    if demo::was_disturbed(&outcome) {
        outcome
            .notes
            .push("other work disturbed this figure; run it again on an idle machine".into());
    }
    Ok(say!("{outcome}")?)
}

/// Has two processes fill one file, in alternate records, and check all of it; then checks it from outside.
fn share(dir: &Path, socket: &OsStr) -> Result<()> {
    let path = dir.join("shared");
    fs::write(&path, vec![0; RECORD * RECORDS as usize])?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    say!("\nTwo unprivileged processes write alternate {RECORD}-byte records of one file:")?;
    let start = |half: &str| Child::spawn(CLIENT.0, [path.as_os_str(), socket, half.as_ref()]);
    let mut clients = [start("0")?, start("1")?];
    for step in ["write", "read"] {
        interrupt::check()?;
        clients.iter_mut().try_for_each(|client| client.send(step))?;
        for client in &mut clients {
            let (pid, answer) = (client.pid(), client.receive()?);
            let Some(report) = answer.strip_prefix("ok ") else { bail!("process {pid}: {answer}") };
            say!("  Process {pid}, {report}")?;
        }
    }
    ensure!(data::belongs(&fs::read(&path)?, 0), "an ordinary read of the file found wrong bytes");
    Ok(say!("  An ordinary read(2) of the file sees every record too.")?)
}

fn client(args: &[OsString]) -> Result<()> {
    let [path, socket, half] = args else { bail!("expected a file, a socket and 0 or 1") };
    let half = usize::from(half == "1");
    if rustix::process::geteuid().is_root() {
        // These calls change one thread, and there is no other yet.
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_gid(Gid::from_raw(USERS[half]))?;
        rustix::thread::set_thread_uid(Uid::from_raw(USERS[half]))?;
    }
    let user = rustix::process::geteuid().as_raw();
    let runtime = if socket.is_empty() { Runtime::local() } else { Runtime::connect(socket)? };
    let file = runtime.options().read(true).write(true).prefer_direct(true).open(path)?;
    let offsets = || (0..RECORDS).map(|number| number * RECORD as u64);
    let mut record = [0; RECORD];
    for step in child::ready() {
        let route = file.route();
        if step == "write" {
            for offset in offsets().skip(half).step_by(2) {
                data::fill(&mut record, offset);
                file.write_all_at(&record, offset)?;
            }
            file.sync_data()?;
            println!("ok user {user}: wrote and synced {} records (route: {route})", RECORDS / 2);
        } else {
            for offset in offsets() {
                file.read_exact_at(&mut record, offset)?;
                ensure!(data::belongs(&record, offset), "wrong bytes at offset {offset}");
            }
            println!("ok user {user}: read and verified all {RECORDS} (route: {route})");
        }
    }
    Ok(())
}
