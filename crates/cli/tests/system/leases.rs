//! Outsiders always get in, promptly, whatever state the daemon is in.

mod recalls;

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use byway::{Reason, Route};
use byway_nvme::control::{Reply as Answer, Request};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::support::raw::Control;
use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    tools_succeed_the_first_time(ext4),
    tools_succeed_the_first_time(xfs),
    a_nonblocking_open_waits_instead_of_failing,
    a_stopped_daemon_holds_nobody_for_long,
    a_waiting_outsider_survives_the_daemon(killed),
    a_waiting_outsider_survives_the_daemon(stopped),
    the_daemon_ends_with_its_gate,
    a_stopped_gate_holds_nobody_for_long,
    one_slow_revocation_holds_up_no_other_file,
    outsiders_get_in_when_the_daemon_has_no_descriptors,
    openers_are_answered_while_files_come_and_go,
    revocation_works_again_and_again(ext4),
    revocation_works_again_and_again(ext4_on_disk),
    a_change_that_breaks_no_lease_still_revokes(ext4),
    a_change_that_breaks_no_lease_still_revokes(xfs),
    a_change_of_attributes_is_checked_on_a_read_only_file,
    closing_releases_the_lease(ext4),
    closing_releases_the_lease(ext4_on_disk),
    a_thousand_leases_break_at_once,
    a_kept_duplicate_or_mapping_keeps_the_kernel_route,
    descriptors_that_prove_nothing_are_refused,
];

fn tools_succeed_the_first_time(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let (file, copy) = (rig.direct(&path)?, scratch().join("copy"));
    let readers = [
        r#"cat "$1" >"$2""#,
        r#"cp "$1" "$2""#,
        r#"tar -cf "$2.tar" -P "$1"; tar -xOf "$2.tar" -P >"$2""#,
        r#"dd status=none iflag=direct bs=64k if="$1" of="$2""#,
        r#"sync "$1"; cat "$1" >"$2""#,
    ];
    for (seed, script) in (1..).zip(readers) {
        await_direct(&file)?;
        rig.directly(|| Ok(file.write_all_at(&bytes(seed, MIB), 0)?))?;
        promptly(|| sh(script, &[&path, &copy]))?;
        same(&fs::read(&copy)?, &bytes(seed, MIB)).context(script)?;
    }
    for (script, len) in [(r#"shred -n 1 -z "$1""#, MIB), (r#"truncate -s 5000 "$1""#, 5000)] {
        await_direct(&file)?;
        promptly(|| sh(script, &[&path]))?;
        await_direct(&file)?;
        same(&contents(&file)?, &vec![0; len as usize]).context(script)?;
    }
    Ok(())
}

fn a_nonblocking_open_waits_instead_of_failing() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let file = rig.direct(&path)?;
    // With no pause between opens, some land just as the daemon takes the lease back.
    for round in 0..3000 {
        if round % 3 == 0 {
            file.route();
        }
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
    }
    Ok(())
}

fn a_stopped_daemon_holds_nobody_for_long() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4 * MIB))?;
    rig.volume.leave_free(MIB)?;
    let mut client = rig.client(Who::User(1001))?;
    client.open_direct(0, &path, Flags::BOTH)?;
    client.read_all(0)?;
    rig.daemon.signal(Signal::STOP)?;
    client.start(0, Op::Mark { offset: MIB, len: 4096, marker: 0x11 })?;
    promptly(|| Ok(sys::truncate(&path, 0)?))?;
    let heirs = rig.volume.fill_up(0x22)?;
    rig.daemon.signal(Signal::CONT)?;
    let outcome = client.outcome()?;
    ensure!(matches!(outcome, Ok(_) | Err(libc::ENOSPC)), "{outcome:?}");
    rig.daemon.kill()?;
    for heir in heirs {
        let data = stored(&heir)?;
        same(&data, &vec![0x22; data.len()])?;
    }
    Ok(())
}

fn killed() -> Signal {
    Signal::KILL
}

fn stopped() -> Signal {
    Signal::STOP
}

fn gate_of(rig: &Rig) -> Result<Pid> {
    let child = format!("PPid:\t{}\n", rig.daemon.pid());
    let pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_gate = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains(&child))
    };
    pids.into_iter().find(is_gate).and_then(Pid::from_raw).context("the daemon has no gate")
}

/// Waits until some open is blocked on a lease.
fn await_lease_break() -> Result<()> {
    eventually("an open waits for the lease", || {
        Ok(fs::read_to_string("/proc/locks")?.contains("BREAKING"))
    })
}

fn await_state(pid: u32, state: &str) -> Result<()> {
    eventually(&format!("process {pid} is {state}"), || {
        Ok(fs::read_to_string(format!("/proc/{pid}/status"))?.contains(&format!("({state})")))
    })
}

/// The signal comes while the gate is reading the outsider's event, behind a slow write.
fn a_waiting_outsider_survives_the_daemon(signal: Signal) -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let mut rig = Rig::serve(recorder.mount()?)?;
    let (path, gate) = (rig.volume.file("file", &bytes(0, MIB))?, gate_of(&rig)?);
    let mut writer = rig.client(Who::Same)?;
    writer.open_direct(0, &path, Flags::BOTH)?;
    recorder.inject(Fault::DelayWrites { marker: 0x11, by: patience(Duration::from_secs(1)) })?;
    writer.start(0, Op::Mark { offset: 0, len: 4096, marker: 0x11 })?;
    eventually("the write is under way", || Ok(recorder.progress()?.delayed > 0))?;
    let outsider = thread::spawn(move || fs::read(path));
    await_lease_break()?;
    rig.daemon.signal(signal)?;
    await_state(rig.daemon.pid(), if signal == Signal::STOP { "stopped" } else { "zombie" })?;
    rig.daemon.kill()?;
    same(&outsider.join().expect("no panic")?[4096..], &bytes(0, MIB)[4096..])?;
    eventually("the gate has gone", || {
        let status = fs::read_to_string(format!("/proc/{}/status", gate.as_raw_nonzero()));
        Ok(status.is_err() || status?.contains("zombie"))
    })
}

fn the_daemon_ends_with_its_gate() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let _file = rig.direct(&path)?;
    rustix::process::kill_process(gate_of(&rig)?, Signal::KILL)?;
    same(&promptly(|| Ok(fs::read(&path)?))?, &bytes(0, 4096))?;
    rig.daemon.kill()
}

fn a_stopped_gate_holds_nobody_for_long() -> Result<()> {
    let mut rig = Rig::new()?;
    let (path, gate) = (rig.volume.file("file", &bytes(0, 4096))?, gate_of(&rig)?);
    let _file = rig.direct(&path)?;
    rustix::process::kill_process(gate, Signal::STOP)?;
    await_state(gate.as_raw_pid() as u32, "stopped")?;
    let outsider = thread::spawn(move || fs::read(path));
    eventually("the outsider gets in", || Ok(outsider.is_finished()))?;
    same(&outsider.join().expect("no panic")?, &bytes(0, 4096))?;
    rustix::process::kill_process(gate, Signal::STOP)?;
    rig.daemon.stop()
}

fn one_slow_revocation_holds_up_no_other_file() -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let (slow, quick) =
        (rig.volume.file("slow", &bytes(0, MIB))?, rig.volume.file("quick", &bytes(1, MIB))?);
    let (mut writer, mut outsider) = (rig.client(Who::Same)?, rig.outsider(Who::Same)?);
    writer.open_direct(0, &slow, Flags::BOTH)?;
    let _quick = rig.direct(&quick)?;
    recorder.inject(Fault::DelayWrites { marker: 0x11, by: patience(Duration::from_secs(3)) })?;
    writer.start(0, Op::Mark { offset: 0, len: 4096, marker: 0x11 })?;
    eventually("the write is under way", || Ok(recorder.progress()?.delayed > 0))?;
    thread::scope(|scope| {
        let blocked = scope.spawn(|| outsider.open(0, &slow, Flags::READ));
        await_lease_break()?;
        File::open(&quick)?;
        ensure!(recorder.progress()?.delayed > 0, "the open waited for another file's write");
        blocked.join().expect("no panic")
    })?;
    same(&outsider.read_all(0)?[..4096], &[0x11; 4096])
}

fn outsiders_get_in_when_the_daemon_has_no_descriptors() -> Result<()> {
    let volume = ext4().mount()?;
    let paths: Vec<PathBuf> = (0..700).map(|n| volume.path(&n.to_string())).collect();
    paths.iter().try_for_each(|path| fs::write(path, "data"))?;
    // The daemon inherits this limit, and cannot raise it.
    prlimit(None, Resource::Nofile, Rlimit { current: Some(512), maximum: Some(512) })?;
    let rig = Rig::serve(volume)?;
    let mut clients =
        [rig.client(Who::User(1001))?, rig.client(Who::User(1002))?, rig.client(Who::Same)?];
    for (slot, path) in paths.iter().enumerate() {
        // The daemon may refuse, or leave the file to the client.
        clients[slot % 3].try_open(slot, path, Flags::BOTH)?.ok();
    }
    let files = rig.rt.status()?.files;
    ensure!(files.iter().any(|file| file.route.is_direct()) && files.len() < paths.len());
    let _more: Vec<_> = (0..100).map(|_| UnixStream::connect(rig.daemon.socket())).collect();
    promptly(|| {
        thread::scope(|scope| {
            let read_each =
                |paths: &[PathBuf]| paths.iter().try_for_each(|path| fs::read(path).map(drop));
            let readers: Vec<_> =
                paths.chunks(10).map(|paths| scope.spawn(move || read_each(paths))).collect();
            readers.into_iter().try_for_each(|reader| Ok(reader.join().expect("no panic")?))
        })
    })
}

/// Each open and close by the client adds and removes the mark, with outsiders queued on it.
fn openers_are_answered_while_files_come_and_go() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let done = AtomicBool::new(false);
    let outsider = || {
        while !done.load(Relaxed) {
            same(&promptly(|| Ok(fs::read(&path)?))?, &bytes(0, 4096))?;
            thread::sleep(Duration::from_micros(fastrand::u64(..500)));
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let outsiders = [(); 3].map(|()| scope.spawn(outsider));
        // A reader and then a writer, so that the daemon reopens the file with more access.
        let result = (0..300).try_for_each(|_| {
            let (reader, writer) = (rig.rt.open(&path)?, rig.open(&path)?);
            writer.write_all_at(&bytes(0, 4096), 0)?;
            same(&contents(&reader)?, &bytes(0, 4096))
        });
        done.store(true, Relaxed);
        outsiders
            .into_iter()
            .try_for_each(|outsider| outsider.join().expect("no panic"))
            .and(result)
    })
}

fn revocation_works_again_and_again(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    for seed in 1..100 {
        await_direct(&file)?;
        file.write_all_at(&bytes(seed, 8192), 0)?;
        // Only the lease's signal announces a truncate; an open raises an event too.
        promptly(|| {
            Ok(if seed % 2 == 0 {
                sys::truncate(&path, 8192)
            } else {
                File::open(&path).map(drop)
            }?)
        })?;
        same(&fs::read(&path)?, &bytes(seed, 8192))?;
    }
    Ok(())
}

/// Setting mtime alone is announced as a truncation is. The first write after a revocation moves
/// mtime at once, which shows that there was one.
fn a_change_that_breaks_no_lease_still_revokes(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    file.write_all_at(b"new", 0)?;
    sh(r#"touch --no-create -m -d @0 "$1""#, &[&path])?;
    eventually("a write moves mtime", || {
        file.write_all_at(b"new", 0)?;
        Ok(fs::metadata(&path)?.modified()? > std::time::UNIX_EPOCH)
    })
}

/// The flag is set through a descriptor of access mode 3, whose open came before the lease.
fn a_change_of_attributes_is_checked_on_a_read_only_file() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let (for_ioctl, file) = (sys::open_for_ioctl(&path)?, rig.rt.open(&path)?);
    await_direct(&file)?;
    let flags = rustix::fs::ioctl_getflags(&for_ioctl)?;
    rustix::fs::ioctl_setflags(&for_ioctl, flags | rustix::fs::IFlags::SYNC)?;
    fs::set_permissions(&path, fs::metadata(&path)?.permissions())?;
    eventually("the lease is released", || Ok(leases()? == 0))
}

pub fn leases() -> Result<usize> {
    // The test's own /proc lists only the locks of its own processes.
    Ok(fs::read_to_string("/proc/locks")?.matches("LEASE").count())
}

fn closing_releases_the_lease(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    file.write_all_at(&bytes(1, 8192), 0)?;
    ensure!(leases()? == 1);
    drop(file);
    ensure!(leases()? == 0);
    // Nothing of the daemon's is left in the way, even when it cannot answer.
    rig.daemon.signal(Signal::STOP)?;
    same(&fs::read(&path)?, &bytes(1, 8192))?;
    rig.daemon.signal(Signal::CONT)?;
    rig.rt.status().map(drop).context("the daemon was ended for a lease that it had released")
}

fn a_thousand_leases_break_at_once() -> Result<()> {
    let rig = Rig::new()?;
    let paths: Vec<PathBuf> = (0..1000).map(|n| rig.volume.path(&n.to_string())).collect();
    paths.iter().try_for_each(|path| fs::write(path, "data"))?;
    let files = paths.iter().map(|path| rig.direct(path)).collect::<Result<Vec<_>>>()?;
    // With so short a queue, most of the signals overflow into one SIGIO.
    let few = Rlimit { current: Some(16), maximum: Some(16) };
    prlimit(Pid::from_raw(rig.daemon.pid() as i32), Resource::Sigpending, few)?;
    let start = Barrier::new(paths.len());
    let visit = |(n, path): (usize, &PathBuf)| {
        start.wait();
        if n % 2 == 0 { sys::truncate(path, 4) } else { File::open(path).map(drop) }
    };
    promptly(|| {
        thread::scope(|scope| {
            let visitors: Vec<_> =
                paths.iter().enumerate().map(|it| scope.spawn(move || visit(it))).collect();
            visitors.into_iter().try_for_each(|visitor| Ok(visitor.join().expect("no panic")?))
        })
    })?;
    files.iter().try_for_each(await_direct)
}

fn a_kept_duplicate_or_mapping_keeps_the_kernel_route() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let open = || File::options().read(true).write(true).open(&path);
    let is_held =
        |file: &byway::File| matches!(file.route(), Route::Kernel(Reason::OpenElsewhere { .. }));

    let duplicate = open()?;
    let file = rig.rt.adopt(duplicate.try_clone()?)?;
    ensure!(is_held(&file), "{}", file.route());
    duplicate.write_all_at(&bytes(1, 4096), 0)?;
    same(&contents(&file)?, &bytes(1, 4096))?;
    drop(duplicate);
    await_direct(&file)?;
    drop(file);

    let plain = open()?;
    let mapping = sys::Mapping::new(&plain, 4096)?;
    let file = rig.rt.adopt(plain)?;
    ensure!(is_held(&file), "{}", file.route());
    mapping.write(0, &bytes(2, 4096));
    same(&contents(&file)?, &bytes(2, 4096))?;
    file.write_all_at(&bytes(3, 4096), 0)?;
    same(&mapping.read(), &bytes(3, 4096))?;
    drop(mapping);
    await_direct(&file)?;
    same(&contents(&file)?, &bytes(3, 4096))
}

fn descriptors_that_prove_nothing_are_refused() -> Result<()> {
    let recorder = Recorder::start(ext4())?;
    let volume = ext4().mount()?;
    fs::create_dir(volume.path("served"))?;
    let daemon = Daemon::serve_with(&[&volume.path("served")], &[])?;
    let path = volume.file("served/file", &bytes(0, 4096))?;
    let fifo = volume.path("served/fifo");
    sh(r#"mkfifo "$1""#, &[&fifo])?;
    let proofs: [(&str, OwnedFd); 10] = [
        ("a pipe", rustix::pipe::pipe()?.0),
        ("a socket", UnixStream::pair()?.0.into()),
        ("a FIFO", File::options().read(true).write(true).open(&fifo)?.into()),
        ("a folder", File::open(volume.path("served"))?.into()),
        ("O_PATH", File::options().read(true).custom_flags(libc::O_PATH).open(&path)?.into()),
        ("access mode 3", sys::open_for_ioctl(&path)?.into()),
        ("a file outside the folder", File::open(volume.file("served too", b"data")?)?.into()),
        ("the block device", File::open(volume.device())?.into()),
        ("procfs", File::open("/proc/self/status")?.into()),
        ("FUSE", File::open(recorder.disk())?.into()),
    ];
    let control = Control::connect(daemon.socket())?;
    // A FUSE server that never answers must not hold the daemon either.
    recorder.signal(Signal::STOP)?;
    let refused = proofs.iter().try_for_each(|(name, proof)| {
        let (answer, _) = control.ask(&Request::Open, &[proof.as_fd()]).context(*name)?;
        ensure!(!matches!(answer, Answer::Opened(..)), "{name} was accepted");
        Ok(())
    });
    let served = refused.and_then(|()| control.open(File::open(&path)?));
    recorder.signal(Signal::CONT)?;
    served.map(drop)
}
