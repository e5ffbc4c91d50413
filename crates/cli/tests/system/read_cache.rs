//! The read cache serves every interface with no command, and is never stale.

mod access;
mod budget;

use std::fs;
use std::io::{BufWriter, IoSliceMut};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use byway::File;
use byway::chain::kv;
use byway_client::{Session, Urgency, Window};
use libc::{FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE};
use rustix::fs::OFlags;
use rustix::process::Signal;

use crate::support::counters::{SystemCalls, own_allocations};
use crate::support::*;

tests![
    every_interface_hits_while_the_daemon_is_stopped(ext4),
    every_interface_hits_while_the_daemon_is_stopped(xfs_on_disk),
    a_hit_makes_no_call_and_allocates_nothing,
    chains_run_in_the_caller,
    a_preloaded_program_hits,
    each_change_is_seen(ext4),
    each_change_is_seen(xfs),
    each_change_is_seen(ext4_on_disk),
    a_dead_daemons_cache_is_never_read,
    racing_writes_are_never_read_stale(ext4),
    racing_writes_are_never_read_stale(ext4_on_disk),
    an_outsider_that_only_reads_leaves_it_full,
    reads_beside_an_outsider_count_as_relayed(ext4),
    reads_beside_an_outsider_count_as_relayed(ext4_on_disk),
    memory_is_reserved_before_the_lease_and_freed_with_the_window,
    a_default_open_gets_there_by_itself(ext4),
    a_default_open_gets_there_by_itself(ext4_on_disk),
    a_scan_of_a_disk_is_read_ahead,
    status_top_and_the_metrics_show_it,
];

const BLOCK: u64 = 4 * KIB;

fn commands(rig: &Rig) -> Result<u64> {
    let status = rig.rt.status()?;
    Ok(status.direct_ops + status.kernel_ops)
}

/// Reads a byte of each block of a range, out of order. Returns how many commands that took.
fn probe(rig: &Rig, file: &File, bytes: std::ops::Range<u64>) -> Result<u64> {
    let (before, blocks) = (commands(rig)?, (bytes.end - bytes.start).div_ceil(BLOCK));
    for step in 0..blocks {
        file.read_at(&mut [0], bytes.start + step * 7919 % blocks * BLOCK)?;
    }
    Ok(commands(rig)? - before)
}

/// Reads a file until all of it hits.
fn warm(rig: &Rig, file: &File) -> Result<()> {
    let size = file.metadata()?.len();
    eventually("every read hits", || {
        await_direct(file)?;
        for _ in 0..20 {
            if probe(rig, file, 0..size)? == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    })
}

fn every_interface_hits_while_the_daemon_is_stopped(spec: Spec) -> Result<()> {
    let (rig, model) = (Rig::on(spec)?, bytes(1, 2 * MIB + 5000));
    let file = rig.direct(&rig.volume.file("file", &model)?)?;
    let asynchronous = byway::tokio::File::from(file.try_clone()?);
    let mut queue = rig.rt.queue(8, 9000)?;
    warm(&rig, &file)?;
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    rig.daemon.signal(Signal::STOP)?;
    promptly(|| {
        same(&contents(&file)?, &model)?;
        let (mut first, mut second) = ([0; 10], [0; 5000]);
        let parts = &mut [IoSliceMut::new(&mut first), IoSliceMut::new(&mut second)];
        ensure!(file.read_vectored_at(parts, 4090)? == 5010);
        same(&[&first[..], &second].concat(), &model[4090..9100])?;
        let offset = |slot: usize| (slot * 300_500) as u64;
        (0..8).try_for_each(|slot| queue.read(slot, &file, offset(slot), 9000))?;
        while let Some(byway::Completion { slot, result }) = queue.wait() {
            let expected = model.get(offset(slot) as usize..).unwrap_or_default();
            same(&queue.buffer(slot)[..result?], &expected[..expected.len().min(9000)])?;
        }
        tokio.block_on(asynchronous.read_exact_at(&mut second, 2 * MIB))?;
        same(&second, &model[2 * MIB as usize..])
    })?;
    rig.daemon.signal(Signal::CONT)
}

/// The cost model would otherwise wait for a cache that cannot fill.
fn reads_beside_an_outsider_count_as_relayed(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(1, MIB))?;
    let file = rig.direct(&path)?;
    warm(&rig, &file)?;
    let mut outsider = fs::File::open(&path)?;
    std::io::copy(&mut outsider, &mut std::io::sink())?;
    let before = rig.rt.status()?.direct_ops;
    ensure!(probe(&rig, &file, 0..MIB)? == MIB / BLOCK && rig.rt.status()?.direct_ops == before);
    Ok(())
}

fn a_hit_makes_no_call_and_allocates_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let file = rig.direct(&rig.volume.file("file", &bytes(1, MIB))?)?;
    warm(&rig, &file)?;
    let calls = SystemCalls::of(std::process::id())?;
    let count = |reads: u64| {
        let (before, allocated) = (calls.count()?, own_allocations());
        (0..reads)
            .try_for_each(|step| file.read_exact_at(&mut [0; 600], step * 997 % 1_000_000))?;
        anyhow::Ok((own_allocations() - allocated, calls.count()? - before))
    };
    let (none, many) = (count(0)?, count(5000)?);
    ensure!(many == none, "allocations and calls: {many:?}, against {none:?} with no read");
    Ok(())
}

fn chains_run_in_the_caller() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("db");
    kv::create(BufWriter::new(fs::File::create(&path)?), 2)?;
    let keys = 0..kv::dimensions(2)?.0;
    let plain = fs::File::open(&path)?;
    let values = keys.clone().map(|key| kv::get(&plain, key)).collect::<Result<Vec<_>, _>>()?;
    drop(plain);
    let file = rig.direct(&path)?;
    eventually("lookups need no command", || {
        let before = commands(&rig)?;
        for key in keys.clone() {
            ensure!(kv::get(&file, key)? == values[key as usize]);
        }
        Ok(commands(&rig)? == before)
    })?;
    let (before, get, mut queue) = (commands(&rig)?, kv::Get::new(7), rig.rt.queue(1, 4096)?);
    let (mut expected, mut got) = ([0; 4096], [0; 4096]);
    let len = byway::chain::RunChain::run_chain(&file, get.request(), &mut expected)?;
    queue.chain(0, &file, get.request())?;
    ensure!(queue.wait().context("a completion")?.result? == len);
    same(&queue.buffer(0)[..len], &expected[..len])?;
    let asynchronous = byway::tokio::File::from(file.try_clone()?);
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    ensure!(tokio.block_on(asynchronous.run_chain(get.request(), &mut got))? == len);
    same(&got, &expected)?;
    ensure!(commands(&rig)? == before, "a queue's or a task's chain went to the device");
    Ok(())
}

fn a_preloaded_program_hits() -> Result<()> {
    need_tool("fio")?;
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, MIB))?;
    let mut command = rig.daemon.command();
    command.args(["run", "--eager", "fio", "--name=a", "--rw=randread", "--thread"]);
    run(command.args(["--invalidate=0", "--time_based", "--runtime=1", "--filename"]).arg(path))?;
    let cache = rig.rt.status()?.cache;
    ensure!(cache.hits > 0, "{cache:?}");
    Ok(())
}

/// Each change is made to a file that is wholly cached, by another client or by an outsider.
fn each_change_is_seen(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let start = bytes(1, MIB + 100);
    let (path, twin) = (rig.volume.file("file", &start)?, rig.volume.file("twin", &start)?);
    let mut reference = Handle::open(None, &twin, Flags::BOTH)?;
    let (mut writer, mut outsider) = (rig.client(Who::Same)?, rig.outsider(Who::Same)?);
    let file = rig.direct(&path)?;
    writer.open_direct(0, &path, Flags::BOTH)?;
    let write = |offset: u64, len: u64| Op::WriteAt { offset, fill: Fill { seed: offset, len } };
    let punch = |offset, len| Op::Fallocate {
        mode: FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
        offset,
        len,
    };
    let changes = [
        write(0, BLOCK),
        write(2 * BLOCK, BLOCK),
        write(5000, 9000),
        punch(256 * KIB, 512 * KIB),
        write(256 * KIB, 256 * KIB),
        write(600 * KIB, 10),
        write(MIB + 100, 10),
        Op::SetLen(900 * KIB + 1),
        Op::SetLen(MIB),
        write(MIB, 256 * KIB),
        write(MIB + 256 * KIB, 10),
    ];
    for by_outsider in [false, true] {
        for change in &changes {
            warm(&rig, &file)?;
            reference.apply(change)?;
            if by_outsider {
                outsider.open(0, &path, Flags::BOTH)?;
                outsider.apply(0, change.clone())?;
            } else {
                writer.apply(0, change.clone())?;
            }
            let (expected, what) = (fs::read(&twin)?, format!("{change:?}, {by_outsider}"));
            same(&blockwise(&file)?, &expected).context(what.clone())?;
            outsider.close(0)?;
            warm(&rig, &file)?;
            same(&blockwise(&file)?, &expected).with_context(|| format!("again, {what}"))?;
        }
    }
    Ok(())
}

/// A file's contents, by reads that each hit or miss by themselves.
fn blockwise(file: &File) -> Result<Vec<u8>> {
    let (mut all, mut block) = (Vec::new(), [0; BLOCK as usize]);
    while let len @ 1.. = file.read_at(&mut block, all.len() as u64)? {
        all.extend_from_slice(&block[..len]);
    }
    Ok(all)
}

fn a_dead_daemons_cache_is_never_read() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, MIB))?;
    let file = rig.direct(&path)?;
    for seed in 2..4 {
        warm(&rig, &file)?;
        rig.daemon.kill()?;
        fs::write(&path, bytes(seed, MIB))?;
        same(&blockwise(&file)?, &bytes(seed, MIB))?;
        rig.daemon.start()?;
    }
    Ok(())
}

/// A read that starts after a write has returned sees that write or a later one, while fills race.
fn racing_writes_are_never_read_stale(spec: Spec) -> Result<()> {
    const BLOCKS: u64 = 16;
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &[0; (BLOCKS * BLOCK) as usize])?;
    let writer = rig.daemon.connect()?.options().write(true).open(&path)?;
    let file = rig.direct(&path)?;
    warm(&rig, &file)?;
    let (written, is_done) =
        ([const { AtomicU64::new(0) }; BLOCKS as usize], AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            (1..).take_while(|_| !is_done.load(SeqCst)).try_for_each(|count: u64| {
                let block = count * 7 % BLOCKS;
                writer.write_all_at(&count.to_le_bytes(), block * BLOCK)?;
                written[block as usize].store(count, SeqCst);
                anyhow::Ok(())
            })
        });
        let (start, mut word) = (Instant::now(), [0; 8]);
        let mut steps = (0..).take_while(|_| start.elapsed() < Duration::from_secs(1));
        let read = steps.try_for_each(|step: u64| {
            let block = step * 5 % BLOCKS;
            let least = written[block as usize].load(SeqCst);
            file.read_exact_at(&mut word, block * BLOCK)?;
            ensure!(u64::from_le_bytes(word) >= least, "block {block} is older than write {least}");
            Ok(())
        });
        is_done.store(true, SeqCst);
        read.and(writing.join().expect("the writer"))
    })?;
    ensure!(rig.rt.status()?.cache.hits > 0);
    Ok(())
}

fn an_outsider_that_only_reads_leaves_it_full() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, MIB))?;
    let file = rig.direct(&path)?;
    eventually("a visit costs no miss afterwards", || {
        warm(&rig, &file)?;
        fs::read(&path)?;
        await_direct(&file)?;
        Ok(probe(&rig, &file, 0..MIB)? == 0)
    })
}

fn memory_is_reserved_before_the_lease_and_freed_with_the_window() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, 5 * MIB))?;
    let local = fs::File::options().read(true).write(true).open(&path)?;
    fs::read(&path)?;
    let session = Arc::new(Session::connect(rig.daemon.socket(), Urgency::Needed)?);
    let window = Window::open(&session, local.as_fd(), OFlags::RDWR, Urgency::Needed)??;
    eventually("it is reserved", || Ok(window.reserve_cache()))?;
    ensure!(rig.rt.status()?.cache.bytes >= 5 * MIB);
    // None of that memory is a copy of the file as it was.
    local.write_all_at(&bytes(2, 5 * MIB), 0)?;
    drop(local);
    let file = rig.direct(&path)?;
    warm(&rig, &file)?;
    same(&contents(&file)?, &bytes(2, 5 * MIB))?;
    drop(file);
    ensure!(!window.close());
    eventually("it is freed", || Ok(rig.rt.status()?.cache.bytes == 0))
}

fn a_default_open_gets_there_by_itself(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let mut client = Client::spawn(Api::BywayByDefault, Who::Same, rig.daemon.socket())?;
    client.open(0, &rig.volume.file("file", &bytes(1, 128 * KIB))?, Flags::READ)?;
    eventually("reads hit", || {
        client.apply(0, Op::Reread(100_000))?;
        Ok(rig.rt.status()?.cache.hits > 50_000)
    })
}

fn a_scan_of_a_disk_is_read_ahead() -> Result<()> {
    let (rig, model) = (Rig::on(ext4_on_disk())?, bytes(1, 16 * MIB));
    let path = rig.volume.file("file", &model)?;
    stored(&path)?;
    let file = rig.direct(&path)?;
    let (mut block, before) = ([0; BLOCK as usize], commands(&rig)?);
    for (offset, expected) in (0..).step_by(BLOCK as usize).zip(model.chunks(BLOCK as usize)) {
        file.read_exact_at(&mut block, offset)?;
        same(&block, expected)?;
        if offset == 64 * BLOCK {
            // The first readahead needs no more reads, however slow the machine.
            eventually("it is read ahead", || Ok(rig.rt.status()?.cache.bytes >= 2 * MIB))?;
        }
    }
    let commands = commands(&rig)? - before;
    ensure!(commands < 16 * MIB / BLOCK * 9 / 10, "{commands} commands");
    Ok(())
}

fn status_top_and_the_metrics_show_it() -> Result<()> {
    let socket = scratch().join("metrics");
    let rig = serve(ext4(), &["--cache-size=64MiB", &format!("--metrics={}", socket.display())])?;
    let file = rig.direct(&rig.volume.file("file", &bytes(1, 2 * MIB))?)?;
    warm(&rig, &file)?;
    for arguments in [&["status"][..], &["top", "-n1", "-i10ms"]] {
        let text = run(rig.daemon.command().args(arguments))?;
        ensure!(text.contains("Read cache: 2") && text.contains(" of 64"), "{text}");
    }
    ensure!(run(rig.daemon.command().arg("status"))?.contains("% hits"));
    let text = crate::tenants::get(std::os::unix::net::UnixStream::connect(&socket)?, "/metrics")?;
    for line in ["byway_cache_limit_bytes 67108864", "byway_cache_bytes 2", "{result=\"hit\"} "] {
        ensure!(text.contains(line), "{text}");
    }
    Ok(())
}

pub fn serve(spec: Spec, options: &[&str]) -> Result<Rig> {
    let volume = spec.mount()?;
    let daemon = Daemon::serve_with(&[volume.dir()], options)?;
    Ok(Rig { rt: daemon.connect()?, daemon, volume })
}

fn open_uncached(rig: &Rig, path: &Path) -> Result<File> {
    Ok(rig.rt.options().read(true).custom_flags(libc::O_DIRECT).open(path)?)
}
