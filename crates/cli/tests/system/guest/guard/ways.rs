//! Each way of freeing blocks behind the lease. These run with and without the BPF LSM.

use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;

use super::*;
use crate::support::recorder::{Fault, Recorder};

tests![
    doctor_says_how_the_guard_is_attached,
    dedupe_behind_the_lease_is_refused,
    truncation_behind_the_lease_is_refused,
    truncation_through_an_overlay_is_refused(ext4),
    truncation_through_an_overlay_is_refused(xfs),
    a_dead_daemons_write_is_protected_past_its_lease,
];

#[track_caller]
fn is_refused<T, E: Into<std::io::Error>>(what: &str, result: Result<T, E>) -> Result<()> {
    let error = result.err().with_context(|| format!("{what} was allowed"))?.into();
    ensure!(error.raw_os_error() == Some(libc::ETXTBSY), "{what}: {error}");
    Ok(())
}

fn doctor_says_how_the_guard_is_attached() -> Result<()> {
    need_guest()?;
    let has_lsm = fs::read_to_string("/sys/kernel/security/lsm")?.contains("bpf");
    let refuses_writes = fs::read_to_string("/proc/cmdline")?.contains("write_mounted=0");
    let doctor = String::from_utf8(byway().arg("doctor").output()?.stdout)?;
    ensure!(doctor.contains(if has_lsm { "by the BPF LSM" } else { "by fmod_ret" }), doctor);
    ensure!(doctor.contains("refuses writes to a mounted device") == refuses_writes, doctor);
    Ok(())
}

/// An overlay passes a truncation to its upper file without looking for a lease there.
fn truncation_through_an_overlay_is_refused(spec: Spec) -> Result<()> {
    need_guest()?;
    let volume = spec.mount()?;
    let mount = r#"cd "$1"; mkdir lower upper work merged
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged"#;
    sh(mount, &[volume.dir()])?;
    let [path, _] = twins(&volume, ["upper/file", "upper/bystander"])?;
    // With the guard, a file that anyone may write is direct without `--trust-users`.
    let daemon = Daemon::serve_exactly(&[volume.dir()], &[])?;
    let mut rig = Rig { rt: daemon.connect()?, daemon, volume };
    let (file, merged) = (rig.direct(&path)?, rig.volume.path("merged/file"));
    is_refused("the truncation", sys::truncate(&merged, 0))?;
    rig.directly(|| same(&contents(&file)?, &bytes(0, MIB)))?;

    sys::truncate(&rig.volume.path("merged/bystander"), 0).context("another file")?;
    file.set_len(MIB / 2).context("the daemon's own truncation")?;
    await_direct(&file)?;
    sys::truncate(&path, MIB / 4).context("a truncation that breaks the lease")?;
    await_direct(&file)?;
    same(&contents(&file)?, &bytes(0, MIB)[..MIB as usize / 4])?;

    // It goes on the moment that the lease does, which is before the programs are detached.
    rig.daemon.signal(Signal::STOP)?;
    let outsider = thread::spawn(move || sys::truncate(&path, 0));
    let waits = || Ok(fs::read_to_string("/proc/locks")?.contains("BREAKING"));
    eventually("the truncation waits for the lease", waits)?;
    rig.daemon.kill()?;
    outsider.join().expect("no panic").context("a truncation as the daemon dies")
}

fn a_dead_daemons_write_is_protected_past_its_lease() -> Result<()> {
    const MARKER: u8 = 0x5a;
    const BREAK_TIME: &str = "/proc/sys/fs/lease-break-time";
    need_guest()?;
    let mut recorder = Recorder::start(ext4_on_disk().size(16 * MIB))?;
    let rig = Rig::serve(recorder.mount()?)?;
    let [path, bystander] = twins(&rig.volume, ["file", "bystander"])?;
    let file = rig.direct(&path)?;
    file.write_all_at(&bytes(0, 4096), 0)?;
    let by = patience(Duration::from_secs(3));
    recorder.inject(Fault::DelayWrites { marker: MARKER, by })?;
    let mut queue = rig.rt.queue(1, 4096)?;
    queue.buffer_mut(0).fill(MARKER);
    queue.write(0, &file, 8192, 4096)?;
    queue.submit();
    eventually("the write is under way", || Ok(recorder.progress()?.struck > 0))?;
    recorder.heal()?;

    let usual = fs::read(BREAK_TIME)?;
    fs::write(BREAK_TIME, "1")?;
    rig.daemon.signal(Signal::KILL)?;
    let outsider = File::options().read(true).write(true).open(&path);
    fs::write(BREAK_TIME, usual)?;
    let outsider = outsider?;
    ensure!(recorder.progress()?.delayed > 0, "the lease did not expire before the write landed");
    is_refused("ftruncate", outsider.set_len(0))?;
    is_refused("truncate", sys::truncate(&path, 0))?;
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    is_refused("punching a hole", fallocate(&outsider, punch, 0, MIB))?;
    is_refused("mmap", sys::Mapping::new(&outsider, 4096))?;
    sys::truncate(&bystander, 0).context("another file")?;

    eventually("the protection ends", || Ok(outsider.set_len(0).is_ok()))?;
    ensure!(recorder.progress()?.delayed == 0, "the blocks were freed before the write landed");
    let Rig { mut daemon, .. } = rig;
    daemon.kill()
}

fn dedupe_behind_the_lease_is_refused() -> Result<()> {
    let mut rig = Rig::serve(reflink_volume()?)?;
    let [source, target, bystander] = twins(&rig.volume, ["source", "target", "bystander"])?;
    let (source, kept) = (File::open(source)?, sys::open_for_ioctl(&target)?);
    let file = rig.direct(&target)?;
    let error = sys::dedupe(&source, &kept, MIB).err().context("the blocks were freed")?;
    ensure!(error.raw_os_error() == Some(libc::ETXTBSY), "{error}");
    rig.directly(|| same(&contents(&file)?, &bytes(0, MIB)))?;

    let shared = sys::dedupe(&source, sys::open_for_ioctl(&bystander)?, MIB);
    ensure!(shared.context("another file was affected")? == MIB);

    rig.daemon.kill()?;
    eventually("the guard has gone", || Ok(sys::dedupe(&source, &kept, MIB).is_ok()))
}

/// The opener is held between the kernel's look at the lease and the truncation: there the kernel
/// tells inotify of the open, and thousands of listeners take it long enough to be overtaken.
fn truncation_behind_the_lease_is_refused() -> Result<()> {
    use rustix::fs::{Mode, OFlags, inotify};
    need_guest()?;
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    fs::write("/proc/sys/fs/inotify/max_user_instances", "4096")?;
    let listen = |_| {
        let listener = inotify::init(inotify::CreateFlags::CLOEXEC)?;
        inotify::add_watch(&listener, &path, inotify::WatchFlags::OPEN).map(|_| listener)
    };
    let listeners = (0..2000).map(listen).collect::<Result<Vec<_>, _>>()?;
    let file = rig.direct(&path)?;
    eventually("the lease overtakes an opener", || {
        file.write_all_at(&bytes(1, 4096), 0)?;
        await_direct(&file)?;
        let flags = OFlags::ACCMODE | OFlags::TRUNC;
        let opened = thread::scope(|scope| {
            let opener = scope.spawn(|| {
                rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19)?;
                rustix::fs::open(&path, flags, Mode::empty())
            });
            let start = Instant::now();
            while !opener.is_finished() {
                file.route();
                // Such an open may also wait on a lease that it never broke, until someone else does.
                if start.elapsed() > patience(Duration::from_secs(1)) {
                    drop(fs::File::open(&path));
                }
            }
            opener.join().expect("no panic")
        });
        let expected = match opened {
            Err(rustix::io::Errno::TXTBSY) => bytes(1, 4096),
            _ => Vec::new(),
        };
        let mut found = vec![0; 4096];
        let len = file.read_at(&mut found, 0)?;
        same(&found[..len], &expected)?;
        Ok(opened.is_err())
    })?;
    drop(listeners);
    Ok(())
}
