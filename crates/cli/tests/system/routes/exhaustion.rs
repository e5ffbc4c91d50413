//! A client that runs out of something keeps its files, as it would with `std`.

use std::fs;
use std::path::PathBuf;
use std::sync::Barrier;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

tests![
    no_dma_memory_is_left,
    few_descriptors_are_left,
    there_are_more_threads_than_descriptors,
    the_daemon_stops_while_the_table_is_full,
];
roles![with_few_descriptors, with_many_threads, with_a_full_table];

fn limit_descriptors(limit: u64) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum })?)
}

/// Takes every free descriptor.
fn fill_table() -> Vec<fs::File> {
    std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

fn use_file(file: &byway::File, seed: u64) -> Result<()> {
    file.write_all_at(&bytes(seed, 4096), 0)?;
    file.sync_data()?;
    same(&contents(file)?, &bytes(seed, 4096))
}

fn no_dma_memory_is_left() -> Result<()> {
    let volume = ext4().mount()?;
    let daemon = Daemon::serve_with(&[volume.dir()], &["--max-dma=2M"])?;
    let (first, second) = (daemon.connect()?, daemon.connect()?);
    let mut queues: Vec<_> = std::iter::from_fn(|| first.queue(1, 256 << 10).ok()).collect();
    queues.extend(std::iter::from_fn(|| first.queue(1, 0).ok()));
    let file = second.options().read(true).write(true).open(volume.file("file", &[0; 4096])?)?;
    promptly(|| (0..100).try_for_each(|seed| use_file(&file, seed)))
}

fn with_few_descriptors(parent: &mut Channel) -> Result<()> {
    let path = parent.recv::<PathBuf>()?;
    limit_descriptors(64)?;
    // One is the least that `std` needs. Each more gets the client one step further.
    for spare in 1..20 {
        let mut taken = fill_table();
        taken.truncate(taken.len() - spare);
        let rt = byway::Runtime::new()?;
        let open = || rt.options().read(true).write(true).open(&path);
        use_file(&open().with_context(|| format!("with {spare} to spare"))?, spare as u64)?;
    }
    Ok(())
}

fn with_many_threads(parent: &mut Channel) -> Result<()> {
    let path = parent.recv::<PathBuf>()?;
    limit_descriptors(256)?;
    let (file, all_have_read) = (byway::Runtime::new()?.open(&path)?, Barrier::new(600));
    await_direct(&file)?;
    let read = || {
        let data = contents(&file);
        all_have_read.wait();
        let own_open = fs::File::open("/dev/null").map(drop);
        same(&data?, &[0; 4096]).and(Ok(own_open?))
    };
    std::thread::scope(|scope| {
        let readers = [(); 600].map(|()| scope.spawn(read));
        readers.into_iter().try_for_each(|reader| reader.join().expect("no panic"))
    })
}

fn run_role(role: impl Fn(&mut Channel) -> Result<()>) -> Result<()> {
    let rig = Rig::new()?;
    let mut client = Child::spawn(role, Who::Same, rig.daemon.socket())?;
    client.send(&rig.volume.file("file", &[0; 4096])?)?;
    client.finish()
}

fn few_descriptors_are_left() -> Result<()> {
    run_role(with_few_descriptors)
}

fn there_are_more_threads_than_descriptors() -> Result<()> {
    run_role(with_many_threads)
}

fn with_a_full_table(parent: &mut Channel) -> Result<()> {
    let (rt, paths) = (byway::Runtime::new()?, parent.recv::<Vec<PathBuf>>()?);
    let open = |path| rt.options().read(true).write(true).open(path);
    let files = paths.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    files.iter().try_for_each(|file| await_direct(file).and_then(|()| use_file(file, 1)))?;
    limit_descriptors(64)?;
    let mut taken = fill_table();
    parent.send(&())?;
    parent.recv::<()>()?;
    for file in &files {
        use_file(file, 2)?;
        taken.extend(fill_table());
    }
    Ok(())
}

fn the_daemon_stops_while_the_table_is_full() -> Result<()> {
    let mut rig = Rig::new()?;
    let paths = ["a", "b", "c"].map(|name| rig.volume.file(name, &[0; 4096]));
    let mut client = Child::spawn(with_a_full_table, Who::Same, rig.daemon.socket())?;
    client.send(&paths.into_iter().collect::<Result<Vec<_>>>()?)?;
    client.recv::<()>()?;
    rig.daemon.kill()?;
    client.send(&())?;
    client.finish()
}
