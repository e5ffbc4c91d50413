//! Tests that need the kernel and the drives of `tests/guest/run`. `make test-guest` runs them.

mod drive;
mod guard;
mod kernel_nvme;
mod pci;
mod reload;

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use byway::{Queue, Runtime};

use crate::support::*;

/// These tests format drives, so they run nowhere else.
fn need_guest() -> Result<()> {
    match runner::is_guest() {
        true => Ok(()),
        false => skip("needs the test guest: make test-guest"),
    }
}

/// Serves `dir`, and checks which medium the daemon chose.
fn serve(dir: &Path, medium: &str) -> Result<(Daemon, Runtime)> {
    let daemon = Daemon::serve_with(&[dir], &[])?;
    let rt = daemon.connect()?;
    let volume = rt.status()?.volumes.remove(0);
    ensure!(volume.medium == medium, "expected {medium}: {volume:?}");
    Ok((daemon, rt))
}

/// Writes and syncs a file, and opens it on the direct route.
fn direct_file(rt: &Runtime, path: &Path, data: &[u8]) -> Result<byway::File> {
    fs::write(path, data)?;
    File::open(path)?.sync_all()?;
    let file = rt.options().read(true).write(true).open(path)?;
    await_direct(&file)?;
    // The first write goes through the shim, which sets mtime.
    file.write_all_at(&data[..4096], 0)?;
    Ok(file)
}

/// Runs the model and isolation tests on the volume at `dir`.
fn model_and_isolation(dir: &Path) -> Result<()> {
    let mut tests = Command::new(env::current_exe()?);
    let report = run(tests.args(["::given", "--test-threads=1"]).env("BYWAY_TEST_VOLUME", dir))?;
    for module in ["model::", "isolation::"] {
        let passed = |line: &str| line.contains(module) && line.ends_with("ok");
        ensure!(report.lines().any(passed), "no test in {module} ran:\n{report}");
    }
    Ok(())
}

/// Writes and reads back pieces of awkward sizes, none of which may pass through the kernel's block
/// layer. `model` holds the contents of `file`, which is 3 MiB or more and lies under `dir`.
fn awkward_transfers(
    rt: &Runtime,
    dir: &Path,
    file: &byway::File,
    model: &mut Vec<u8>,
) -> Result<()> {
    let pieces = [
        (0, 512),
        (4096, 4096),
        (1, 1),
        (4000, 200),
        (8192, 2 * MIB),
        (12_345, MIB + 7),
        (512, 12_288),
    ];
    let (before, sectors_before) = (rt.status()?, sectors_moved(dir)?);
    for (seed, (offset, len)) in (100..).zip(pieces) {
        let data = bytes(seed, len);
        file.write_all_at(&data, offset)?;
        patch(model, offset, &data);
        let mut read = vec![0; data.len()];
        file.read_exact_at(&mut read, offset)?;
        same(&read, &data)?;
    }
    same(&contents(file)?, model)?;
    ensure!(rt.status()?.direct_ops > before.direct_ops, "nothing was direct");
    // The journal may commit meanwhile.
    let moved = (sectors_moved(dir)? - sectors_before) * 512;
    ensure!(moved < MIB / 2, "{moved} bytes went through the block layer");
    Ok(file.sync_data()?)
}

/// How many sectors the kernel has read and written on the device under `dir`.
fn sectors_moved(dir: &Path) -> Result<u64> {
    let device = fs::metadata(dir)?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let stat = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat"))?;
    let fields: Vec<u64> = stat.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    Ok(fields[2] + fields[6])
}

/// The size of a file on the slow drive, which takes almost two seconds to write.
const SLOW_FILE: u64 = 28 * PIECE;
const PIECE: u64 = 128 * KIB;

/// Queues writes that cover `file` `passes` times, and returns once the first has ended.
fn flood(rt: &Runtime, file: &byway::File, passes: u64) -> Result<Queue> {
    let slots = (passes * SLOW_FILE / PIECE) as usize;
    let mut queue = rt.queue(slots, PIECE as usize)?;
    for slot in 0..slots {
        queue.buffer_mut(slot).copy_from_slice(&bytes(slot as u64 + 1, PIECE));
        queue.write(slot, file, slot as u64 * PIECE % SLOW_FILE, PIECE as usize)?;
    }
    queue.submit();
    queue.wait().context("writes are in flight")?.result?;
    Ok(queue)
}

/// Waits for one pass of [`flood`], and returns what the file must then hold.
fn finish_flood(mut queue: Queue) -> Result<Vec<u8>> {
    while let Some(completion) = queue.wait() {
        ensure!(completion.result? == PIECE as usize, "a short write");
    }
    Ok((1..=SLOW_FILE / PIECE).flat_map(|seed| bytes(seed, PIECE)).collect())
}

/// Sends the daemon `signal` while the slow drive has seconds of its writes queued. From the moment
/// that an outsider can open the file, its blocks must not change.
fn no_write_outlives_the_lease(
    dir: &Path,
    medium: &str,
    signal: rustix::process::Signal,
) -> Result<()> {
    let (mut daemon, rt) = serve(dir, medium)?;
    let path = dir.join("file");
    let file = direct_file(&rt, &path, &bytes(0, SLOW_FILE))?;
    // A stopped daemon lives for five seconds more.
    let passes = if signal == rustix::process::Signal::STOP { 5 } else { 1 };
    let _unreaped = flood(&rt, &file, passes)?;
    thread::sleep(Duration::from_millis(100));
    daemon.signal(signal)?;

    let open = || Ok(File::options().read(true).custom_flags(libc::O_DIRECT).open(&path)?);
    let outsider = promptly(open);
    daemon.kill()?;
    let outsider = outsider?;
    let buffer = byway_nvme::memory::SharedMemory::private(SLOW_FILE as usize)?;
    let look = || {
        let mut data = vec![0; buffer.view().read_from_file(&outsider, 0)?];
        buffer.view().copy_to(&mut data);
        anyhow::Ok(data)
    };
    let first = look()?;
    ensure!(first != bytes(0, SLOW_FILE), "no write reached the drive");
    thread::sleep(Duration::from_secs(1));
    same(&look()?, &first).context("a write landed after the lease had gone")
}
