//! Which route a file takes, and that the results are the same on each.

mod exhaustion;
mod results;

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use byway::chain::kv;
use byway::{File, Reason, Route};

use crate::support::*;

tests![
    a_file_starts_local_and_asking_moves_nothing,
    a_local_file_says_what_the_daemon_would_refuse,
    commits_in_ram_earn_the_direct_route_and_growth_loses_it,
    queues_chains_preallocation_and_o_direct_ask_for_it,
    an_idle_local_handle_gives_way,
    a_writer_beside_an_outsider_is_local_and_returns,
    a_run_of_growing_writes_is_local_unless_direct_is_required,
    a_newcomer_ends_a_run_of_growing_writes,
    a_forked_child_has_a_position_of_its_own,
    a_stopped_daemon_delays_no_open_for_long,
];
roles![fork_while_reading];

/// Opens a file to read and write with default options, which the runner's environment is not.
fn open(rt: &byway::Runtime, path: &Path) -> Result<File> {
    Ok(rt.options().read(true).write(true).prefer_direct(false).open(path)?)
}

fn daemon_has(rt: &byway::Runtime, path: &Path) -> Result<bool> {
    Ok(rt.status()?.files.iter().any(|file| Path::new(&file.path) == path))
}

fn a_file_starts_local_and_asking_moves_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let file = open(&rig.rt, &path)?;
    same(&contents(&file)?, &bytes(0, MIB))?;
    file.write_all_at(b"changed", 3)?;
    let route = file.route();
    ensure!(route == Route::Kernel(Reason::NoGain) && route.name() == "local", "{route}");
    ensure!(route.to_string().contains("prefer_direct"), "{route}");
    let status = rig.rt.status()?;
    ensure!(status.files.is_empty() && status.direct_ops + status.kernel_ops == 0);
    Ok(())
}

fn a_local_file_says_what_the_daemon_would_refuse() -> Result<()> {
    let volume = ext4().mount()?;
    fs::create_dir(volume.path("served"))?;
    let mut daemon = Daemon::serve_with(&[&volume.path("served")], &[])?;
    let rt = daemon.connect()?;
    let outside = open(&rt, &volume.file("outside", b"a")?)?;
    let inside = open(&rt, &volume.file("served/inside", b"a")?)?;
    ensure!(outside.route() == Route::Kernel(Reason::NotServed));
    inside.lock()?;
    ensure!(inside.route() == Route::Kernel(Reason::NoGain));
    let _duplicate = inside.try_clone()?.into_std()?;
    ensure!(inside.route() == Route::Kernel(Reason::Locked));
    daemon.kill()?;
    ensure!(inside.route() == Route::Kernel(Reason::NoDaemon));
    Ok(())
}

fn commits_in_ram_earn_the_direct_route_and_growth_loses_it() -> Result<()> {
    let (rig, mut model) = (Rig::new()?, bytes(0, 64 * KIB));
    let path = rig.volume.file("file", &model)?;
    let (file, mut seed) = (open(&rig.rt, &path)?, 0);
    eventually("the file is direct", || {
        for _ in 0..200 {
            seed += 1;
            let (data, offset) = (bytes(seed, 2000), seed % 32 * 2000);
            patch(&mut model, offset, &data);
            file.write_all_at(&data, offset)?;
            file.sync_data()?;
        }
        daemon_has(&rig.rt, &path)
    })?;
    eventually("the file is local", || {
        for _ in 0..200 {
            file.write_all_at(b"more", model.len() as u64)?;
            model.extend(b"more");
        }
        Ok(!daemon_has(&rig.rt, &path)?)
    })?;
    same(&contents(&file)?, &model)
}

fn queues_chains_preallocation_and_o_direct_ask_for_it() -> Result<()> {
    let rig = Rig::new()?;
    let queued = open(&rig.rt, &rig.volume.file("queued", &bytes(0, MIB))?)?;
    let mut queue = rig.rt.queue(1, 4096)?;
    rig.directly(|| {
        queue.read(0, &queued, 0, 4096)?;
        ensure!(queue.wait().context("a completion")?.result? == 4096);
        Ok(())
    })?;

    let mut tree = Vec::new();
    kv::create(&mut tree, 2)?;
    let tree = open(&rig.rt, &rig.volume.file("tree", &tree)?)?;
    let value = rig.directly(|| kv::get(&tree, 42)?.context("a value"))?;
    ensure!(kv::trim(&value) == b"42");

    let log = open(&rig.rt, &rig.volume.file("log", &[])?)?;
    log.preallocate_written(MIB)?;
    await_direct(&log)?;

    let mut uncached = rig.rt.options();
    uncached.read(true).prefer_direct(false).custom_flags(libc::O_DIRECT);
    let uncached = uncached.open(rig.volume.file("uncached", &bytes(0, MIB))?)?;
    rig.directly(|| same(&contents(&uncached)?, &bytes(0, MIB)))
}

fn an_idle_local_handle_gives_way() -> Result<()> {
    let (rig, mut model) = (Rig::new()?, bytes(0, MIB));
    let (path, other) = (rig.volume.file("file", &model)?, rig.daemon.connect()?);
    let (mut idle, mut start) = (open(&other, &path)?, [0; 10]);
    idle.read_exact(&mut start)?;

    let busy = rig.direct(&path)?;
    busy.write_all_at(b"changed", 12)?;
    patch(&mut model, 12, b"changed");
    let mut rest = Vec::new();
    idle.read_to_end(&mut rest)?;
    same(&rest, &model[10..])
}

/// A write that the daemon made there could land after its client's death.
fn a_writer_beside_an_outsider_is_local_and_returns() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let second_client = rig.daemon.connect()?;
    let files = [rig.direct(&path)?, second_client.options().write(true).open(&path)?];
    let (outsider, before) = (fs::File::open(&path)?, rig.rt.status()?);
    for (seed, file) in (1..).zip(files.iter().cycle().take(100)) {
        file.write_all_at(&bytes(seed, 100), 0)?;
        let mut found = [0; 100];
        outsider.read_exact_at(&mut found, 0)?;
        same(&found, &bytes(seed, 100))?;
    }
    let written = |status: byway::Status| status.tenants[0].traffic.written_bytes;
    ensure!(written(rig.rt.status()?) == written(before));

    drop(outsider);
    eventually("both write directly", || {
        let write = || files.iter().try_for_each(|file| Ok(file.write_all_at(b"a", 0)?));
        let before = rig.rt.status()?.direct_ops;
        write().and_then(|()| anyhow::Ok(rig.rt.status()?.direct_ops == before + 2))
    })
}

/// Writes until the daemon has let go of the file, and returns all that was written.
fn start_run(rt: &byway::Runtime, mut file: &File, path: &Path) -> Result<Vec<u8>> {
    let mut model = Vec::new();
    eventually("the file is local", || {
        let data = bytes(model.len() as u64, 10_000);
        data.chunks(100).try_for_each(|record| file.write_all(record))?;
        model.extend(data);
        Ok(!daemon_has(rt, path)?)
    })?;
    Ok(model)
}

fn a_run_of_growing_writes_is_local_unless_direct_is_required() -> Result<()> {
    let rig = Rig::new()?;
    for appends in [false, true] {
        let path = rig.volume.file(&format!("file-{appends}"), &[])?;
        let mut options = rig.rt.options();
        let file =
            options.read(true).write(true).append(appends).prefer_direct(true).open(&path)?;
        let model = start_run(&rig.rt, &file, &path)?;
        eventually("reads bring the file back", || {
            (0..100).try_for_each(|_| file.read_exact_at(&mut [0], 0))?;
            daemon_has(&rig.rt, &path)
        })?;
        same(&contents(&file)?, &model)?;
        ensure!(std::io::Seek::stream_position(&mut &file)? == model.len() as u64);
    }
    let path = rig.volume.file("required", &[])?;
    let mut required = rig.rt.options().write(true).require_direct(true).open(path)?;
    let before = rig.rt.status()?.kernel_ops;
    (0..2000).try_for_each(|_| required.write_all(&[7; 100]))?;
    ensure!(rig.rt.status()?.kernel_ops - before >= 2000);
    Ok(())
}

fn a_newcomer_ends_a_run_of_growing_writes() -> Result<()> {
    let rig = Rig::on(ext4().size(512 * MIB))?;
    let (path, done) = (rig.volume.path("file"), AtomicBool::new(false));
    let file = rig.rt.create(&path)?;
    let model = start_run(&rig.rt, &file, &path)?;
    std::thread::scope(|scope| {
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

/// The forks fall before and after the call at which the library takes over the position.
fn fork_while_reading(parent: &mut Channel) -> Result<()> {
    let (rt, path) = (byway::Runtime::new()?, parent.recv::<PathBuf>()?);
    let (file, model) = (open(&rt, &path)?, fs::read(&path)?);
    for expected in model.chunks(10) {
        let read = || {
            let mut found = [0; 10];
            (&file).read_exact(&mut found)?;
            same(&found, expected)
        };
        ensure!(sys::succeeded(sys::fork(read)?)?, "the forked child failed");
        read()?;
    }
    Ok(())
}

fn a_forked_child_has_a_position_of_its_own() -> Result<()> {
    let rig = Rig::new()?;
    let mut client = Child::spawn(fork_while_reading, Who::Same, rig.daemon.socket())?;
    client.send(&rig.volume.file("file", &bytes(0, 300))?)?;
    client.finish()
}

fn a_stopped_daemon_delays_no_open_for_long() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    rig.daemon.signal(rustix::process::Signal::STOP)?;
    let start = std::time::Instant::now();
    let file = rig.open(&path)?;
    same(&contents(&file)?, &bytes(0, MIB))?;
    let mut queue = rig.rt.queue(1, 4096)?;
    queue.read(0, &file, 0, 4096)?;
    ensure!(queue.wait().context("a completion")?.result? == 4096);
    ensure!(start.elapsed().as_secs() < 10, "it took {:?}", start.elapsed());
    rig.daemon.signal(rustix::process::Signal::CONT)?;
    await_direct(&file)
}
