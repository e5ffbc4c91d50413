//! A `Queue` in an event loop, on each route.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use byway::{Completion, File, Queue, Runtime};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, WaitId, WaitIdOptions, waitid};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    a_slow_write_holds_up_nothing(direct),
    a_slow_write_holds_up_nothing(local),
    a_following_sync_survives_power_loss(direct),
    a_following_sync_survives_power_loss(local),
    a_failed_write_cancels_its_syncs(direct),
    a_failed_write_cancels_its_syncs(local),
    the_descriptor_misses_no_completion,
    the_descriptor_tells_of_the_daemons_death,
    local_operations_give_the_system_calls_results,
    only_a_caller_that_blocks_makes_its_own_buffered_writes,
    a_long_run_of_cached_reads_gives_the_system_calls_results,
    local_operations_outlast_their_thread_and_their_route,
    it_works_where_io_uring_is_forbidden,
];
roles![without_io_uring];

type Open = fn(&Rig, &Path) -> Result<(Runtime, File)>;

fn direct() -> Open {
    |rig, path| Ok((rig.rt.clone(), rig.direct(path)?))
}

fn local() -> Open {
    |_, path| open_locally(path, libc::O_DIRECT)
}

fn open_locally(path: &Path, flags: i32) -> Result<(Runtime, File)> {
    let rt = Runtime::local();
    let file = rt.options().read(true).write(true).custom_flags(flags).open(path)?;
    Ok((rt, file))
}

fn is_readable(queue: &mut Queue, timeout: Duration) -> Result<bool> {
    let (descriptor, timeout) = (queue.descriptor()?, Timespec::try_from(timeout)?);
    let mut fds = [PollFd::new(&descriptor, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))? == 1)
}

/// Waits as an event loop does.
fn next(queue: &mut Queue) -> Result<Completion> {
    loop {
        if let Some(done) = queue.poll() {
            return Ok(done);
        }
        ensure!(is_readable(queue, patience(Duration::from_secs(20)))?, "a wake-up was lost");
    }
}

fn write(queue: &mut Queue, slot: usize, file: &File, marker: u8) -> Result<()> {
    queue.buffer_mut(slot).fill(marker);
    Ok(queue.write(slot, file, 4096 * slot as u64, 4096)?)
}

/// Waits for the child that has just been sent `SIGSTOP`.
fn await_stop() -> Result<()> {
    Ok(waitid(WaitId::All, WaitIdOptions::STOPPED).map(drop)?)
}

fn recorded_file() -> Result<(Recorder, Rig, PathBuf)> {
    let recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let path = rig.volume.file("file", &bytes(0, 64 * KIB))?;
    rustix::fs::syncfs(fs::File::open(rig.volume.dir())?)?;
    Ok((recorder, rig, path))
}

fn a_slow_write_holds_up_nothing(open: Open) -> Result<()> {
    let (recorder, rig, path) = recorded_file()?;
    let (rt, file) = open(&rig, &path)?;
    let mut queue = rt.queue(2, 4096)?;
    // The first write changes metadata, which would wait for the disk in the daemon.
    write(&mut queue, 0, &file, 0)?;
    queue.wait().context("a completion")?.result?;
    recorder.signal(Signal::STOP)?;
    await_stop()?;
    let waited = (|| {
        write(&mut queue, 0, &file, 1)?;
        queue.sync_data_after(1, &file, &[0])?;
        let (start, timeout) = (Instant::now(), Duration::from_millis(30));
        ensure!(queue.wait_timeout(timeout).is_none() && start.elapsed() >= timeout);
        queue.descriptor()?;
        ensure!(queue.poll().is_none() && !is_readable(&mut queue, timeout)?);
        Ok(())
    })();
    recorder.signal(Signal::CONT)?;
    waited?;
    for (slot, len) in [(0, 4096), (1, 0)] {
        let done = next(&mut queue)?;
        ensure!((done.slot, done.result?) == (slot, len));
    }
    ensure!(queue.wait_timeout(Duration::MAX).is_none());
    Ok(())
}

fn a_following_sync_survives_power_loss(open: Open) -> Result<()> {
    let (mut recorder, rig, path) = recorded_file()?;
    let (rt, file) = open(&rig, &path)?;
    let (mut queue, mut cuts) = (rt.queue(9, 4096)?, Vec::new());
    for marker in 1..=3 {
        recorder.inject(Fault::DelayWrites { marker, by: Duration::from_millis(10) })?;
        (0..8).try_for_each(|slot| write(&mut queue, slot, &file, marker))?;
        queue.sync_data_after(8, &file, &Vec::from_iter(0..8))?;
        let ends = std::iter::from_fn(|| queue.wait()).map(|done| done.result.map(|_| done.slot));
        ensure!(ends.collect::<Result<Vec<_>, _>>()?.last() == Some(&8));
        cuts.push((marker, recorder.heal()?.position));
    }
    drop((queue, file, rt));
    let Rig { rt, daemon, volume } = rig;
    drop((rt, daemon));
    volume.unmount()?;
    for (marker, at) in cuts {
        let volume = recorder.after_power_cut(at, 0)?;
        same(&fs::read(volume.path("file"))?[..8 * 4096], &[marker; 8 * 4096])?;
        volume.unmount()?;
    }
    Ok(())
}

fn a_failed_write_cancels_its_syncs(open: Open) -> Result<()> {
    let rig = Rig::new()?;
    let (rt, file) = open(&rig, &rig.volume.file("file", &bytes(0, 64 * KIB))?)?;
    let mut queue = rt.queue(6, 4096)?;
    let reader = rt.open(rig.volume.file("other", b"data")?)?;
    ensure!(queue.sync_data_after(0, &file, &[0]).is_err());
    ensure!(queue.sync_data_after(0, &file, &[6]).is_err() && queue.in_flight() == 0);
    write(&mut queue, 0, &file, 1)?;
    write(&mut queue, 1, &reader, 1)?;
    queue.sync_data_after(2, &file, &[0, 1])?;
    queue.sync_data_after(3, &file, &[2])?;
    queue.sync_data_after(4, &file, &[0, 0, 5])?;
    let mut errors = [None; 5];
    while let Some(done) = queue.wait() {
        errors[done.slot] = Some(done.result.map_or_else(|it| it.raw_os_error(), |_| Some(0)));
    }
    let expected = [0, libc::EBADF, libc::ECANCELED, libc::ECANCELED, 0];
    ensure!(errors == expected.map(|errno| Some(Some(errno))), "{errors:?}");
    Ok(())
}

/// Random operations on a direct file and a local one, taken by the descriptor alone.
fn the_descriptor_misses_no_completion() -> Result<()> {
    let (rig, data) = (Rig::new()?, bytes(0, 64 * KIB));
    let elsewhere = scratch().join("local");
    fs::write(&elsewhere, &data)?;
    let files = [rig.direct(&rig.volume.file("file", &data)?)?, rig.open(&elsewhere)?];
    let (mut queue, mut random) = (rig.rt.queue(8, 4096)?, fastrand::Rng::with_seed(1));
    queue.descriptor()?;
    for _ in 0..1500 {
        ensure!(queue.poll().is_none());
        let offsets: Vec<_> = (0..random.usize(1..8)).map(|_| random.usize(..60_000)).collect();
        for (slot, offset) in offsets.iter().enumerate() {
            queue.read(slot, &files[random.usize(..2)], *offset as u64, 4096)?;
        }
        if random.bool() {
            queue.sync_data_after(7, &files[0], &[0])?;
        }
        queue.submit();
        ensure!(is_readable(&mut queue, patience(Duration::from_secs(20)))?, "a wake-up was lost");
        while queue.in_flight() > 0 {
            let Completion { slot, result } = next(&mut queue)?;
            if let (Some(offset), 4096) = (offsets.get(slot), result?) {
                same(queue.buffer(slot), &data[*offset..][..4096])?;
            } else {
                ensure!(slot == 7, "a short read");
            }
        }
    }
    eventually("an idle queue is quiet", || {
        Ok(queue.poll().is_none() && !is_readable(&mut queue, Duration::ZERO)?)
    })
}

fn the_descriptor_tells_of_the_daemons_death() -> Result<()> {
    let mut rig = Rig::new()?;
    let file = rig.direct(&rig.volume.file("file", &bytes(0, 64 * KIB))?)?;
    let mut queue = rig.rt.queue(2, 4096)?;
    queue.descriptor()?;
    for marker in 1..=2 {
        queue.read(0, &file, 0, 1)?;
        next(&mut queue)?.result?;
        rig.daemon.signal(Signal::STOP)?;
        await_stop()?;
        write(&mut queue, 0, &file, marker)?;
        queue.sync_data_after(1, &file, &[0])?;
        ensure!(queue.poll().is_none());
        rig.daemon.kill()?;
        ensure!(is_readable(&mut queue, patience(Duration::from_secs(20)))?);
        ensure!(next(&mut queue)?.result? == 4096 && next(&mut queue)?.result? == 0);
        ensure!(queue.poll().is_none() && !is_readable(&mut queue, Duration::ZERO)?);
        same(&contents(&file)?[..4096], &[marker; 4096])?;
        rig.daemon.start()?;
        await_direct(&file)?;
    }
    Ok(())
}

fn check_local_results(path: &Path) -> Result<()> {
    let errno = |done: Option<Completion>| done?.result.err()?.raw_os_error();
    for flags in [0, libc::O_DIRECT, libc::O_DSYNC] {
        fs::write(path, bytes(0, 5000))?;
        let (rt, file) = open_locally(path, flags)?;
        let mut queue = rt.queue(2, 4096)?;
        queue.buffer_mut(0).fill(7);
        queue.write(0, &file, 4999, 3)?;
        queue.sync_data_after(1, &file, &[0])?;
        ensure!(next(&mut queue)?.result? == 3 && next(&mut queue)?.result? == 0);
        queue.read(1, &file, 4999, 4096)?;
        ensure!(next(&mut queue)?.result? == 3 && queue.buffer(1)[..3] == [7; 3]);
        queue.read(0, &file, u64::MAX, 1)?;
        ensure!(errno(queue.wait()) == Some(libc::EINVAL));
        let (reader, _writer) = std::io::pipe()?;
        queue.read(0, &rt.adopt(std::os::fd::OwnedFd::from(reader).into())?, 0, 1)?;
        ensure!(errno(queue.wait()) == Some(libc::ESPIPE));
    }
    Ok(())
}

fn local_operations_give_the_system_calls_results() -> Result<()> {
    check_local_results(&scratch().join("file"))
}

fn only_a_caller_that_blocks_makes_its_own_buffered_writes() -> Result<()> {
    let path = scratch().join("file");
    fs::write(&path, [0; 4096])?;
    let (rt, file) = open_locally(&path, 0)?;
    let mut queue = rt.queue(1, 4096)?;
    let is_made_at_once = |queue: &mut Queue, marker| -> Result<bool> {
        write(queue, 0, &file, marker)?;
        let is_made = fs::read(&path)? == [marker; 4096];
        ensure!(queue.wait().context("a completion")?.result? == 4096);
        same(&fs::read(&path)?, &[marker; 4096]).map(|()| is_made)
    };
    ensure!(!is_made_at_once(&mut queue, 1)? && is_made_at_once(&mut queue, 2)?);
    ensure!(queue.poll().is_none() && !is_made_at_once(&mut queue, 3)?);
    ensure!(queue.wait_timeout(Duration::ZERO).is_none() && !is_made_at_once(&mut queue, 4)?);
    queue.descriptor()?;
    ensure!(!is_made_at_once(&mut queue, 5)?);
    Ok(())
}

fn a_long_run_of_cached_reads_gives_the_system_calls_results() -> Result<()> {
    let (path, data) = (scratch().join("file"), bytes(0, 5000));
    fs::write(&path, &data)?;
    let (rt, file) = open_locally(&path, 0)?;
    let mut queue = rt.queue(1, 4096)?;
    for offset in 0..6000 {
        queue.read(0, &file, offset as u64, 4096)?;
        let len = queue.wait().context("a completion")?.result?;
        same(&queue.buffer(0)[..len], &data[offset.min(5000)..(offset + 4096).min(5000)])?;
    }
    queue.read(0, &rt.create(&path)?, 0, 1)?;
    let failed = queue.wait().context("a completion")?.result.err();
    ensure!(failed.and_then(|error| error.raw_os_error()) == Some(libc::EBADF));
    Ok(())
}

fn local_operations_outlast_their_thread_and_their_route() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 64 * KIB))?;
    rig.daemon.kill()?;
    let (file, mut queue) = (rig.open(&path)?, rig.rt.queue(16, 4096)?);
    thread::scope(|scope| {
        let started = scope.spawn(|| {
            (0..8).try_for_each(|slot| write(&mut queue, slot, &file, 1)).map(|()| queue.submit())
        });
        started.join().expect("it does not panic")
    })?;
    // These are not submitted until the descriptor has become `O_PATH`.
    (8..16).try_for_each(|slot| write(&mut queue, slot, &file, 1))?;
    rig.daemon.start()?;
    await_direct(&file)?;
    while let Some(done) = queue.wait() {
        ensure!(done.result? == 4096);
    }
    same(&contents(&file)?, &[1; 16 * 4096])
}

fn without_io_uring(parent: &mut Channel) -> Result<()> {
    let (call, path): (i64, PathBuf) = parent.recv()?;
    let (refuse, machine) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let rules = [(call, Vec::new())].into();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, machine.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    check_local_results(&path)
}

fn it_works_where_io_uring_is_forbidden() -> Result<()> {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        let mut child = Child::spawn(without_io_uring, Who::Same, &scratch().join("none"))?;
        child.send(&(call, scratch().join("file")))?;
        child.finish()?;
    }
    Ok(())
}
