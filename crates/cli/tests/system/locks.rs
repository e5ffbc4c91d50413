//! Locks on direct files: never two holders, and never a lock without one.

mod actor;
mod model;

use std::fs::{self, TryLockError};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use byway::{LockKind, Reason, Route};
use byway_os::lock::{Lock, LockOp, Target};
use rustix::fs::FlockOperation;
use rustix::process::{Pid, Signal, kill_process};

use self::actor::{Actor, in_kernel};
use crate::support::*;

tests![
    a_locked_file_stays_direct,
    a_lock_taken_locally_goes_direct_with_its_file,
    shared_holders_are_direct_again_after_a_visit,
    a_waiter_gets_the_lock_of_a_dead_holder,
    a_dead_holders_lock_is_free_at_once,
    no_outsider_gets_a_lock_that_is_moving,
    a_crowd_of_outsiders_finds_the_lock,
    a_fork_shares_the_lock,
    a_duplicate_shares_the_lock,
    a_posix_lock_keeps_its_file_local,
    a_disk_keeps_its_window_while_it_locks,
    a_lost_lock_fails_its_handle,
    a_lock_that_cannot_be_returned_fails_its_handle,
    bad_ranges_are_refused,
];

const EXCLUSIVE: LockOp = LockOp::Lock(Lock { target: Target::File, kind: LockKind::Exclusive });

fn is_free(path: &Path) -> Result<bool> {
    Ok(in_kernel(&fs::File::open(path)?, &EXCLUSIVE, false).is_ok())
}

fn a_locked_file_stays_direct() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 9000))?;
    let (file, other) = (rig.direct(&path)?, rig.direct(&path)?);
    file.write_all_at(b"first", 0)?;
    file.lock()?;
    file.lock_range(10..20, LockKind::Exclusive)?;
    other.lock_range(20.., LockKind::Exclusive)?;
    ensure!(matches!(other.try_lock_shared(), Err(TryLockError::WouldBlock)));
    let found = other.conflicting_lock(.., LockKind::Shared)?.context("no conflict")?;
    ensure!((found.range, found.kind) == (10..20, LockKind::Exclusive));
    rig.directly(|| {
        file.write_all_at(&bytes(1, 9000), 0)?;
        same(&contents(&other)?, &bytes(1, 9000))
    })?;
    drop(file);
    other.try_lock()?;
    rig.directly(|| same(&contents(&other)?, &bytes(1, 9000)))
}

fn a_lock_taken_locally_goes_direct_with_its_file() -> Result<()> {
    let mut rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.rt.options().read(true).write(true).prefer_direct(false).open(&path)?;
    file.try_lock()?;
    ensure!(rig.rt.status()?.files.is_empty(), "a lock alone told the daemon of the file");
    file.preallocate_written(16384)?;
    ensure!(file.route().is_direct(), "{}", file.route());
    ensure!(!is_free(&path)?);
    // The holder is idle, so only a recall can bring the lease back.
    eventually("the file is direct again", || Ok(rig.rt.status()?.files[0].route.is_direct()))?;
    rig.daemon.restart()?;
    eventually("the file is direct under a new daemon", || {
        file.write_all_at(b"again", 0)?;
        Ok(file.route().is_direct())
    })?;
    ensure!(!is_free(&path)?);
    Ok(())
}

fn shared_holders_are_direct_again_after_a_visit() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let byte = |at: u64, kind| Lock { target: Target::Bytes(at..at + 1), kind };
    let mut holders = Vec::new();
    for at in 100..104 {
        let mut holder = Actor::with_file(Api::Byway, &rig, &path)?;
        ensure!(holder.try_lock(&LockOp::Lock(byte(at, LockKind::Shared)))? == Ok(None));
        holders.push(holder);
    }
    for _ in 0..2 {
        eventually("the file is direct", || {
            holders.iter_mut().try_fold(true, |all, holder| Ok(holder.is_direct()? && all))
        })?;
        let outsider = fs::File::open(&path)?;
        for at in 100..104 {
            let found = in_kernel(&outsider, &LockOp::Query(byte(at, LockKind::Exclusive)), false);
            ensure!(found == Ok(Some(byte(at, LockKind::Shared))), "{found:?}");
        }
    }
    eventually("idle holders are recalled", || Ok(rig.rt.status()?.files[0].route.is_direct()))
}

fn a_waiter_gets_the_lock_of_a_dead_holder() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let range = LockOp::Lock(Lock { target: Target::Bytes(5..9), kind: LockKind::Exclusive });
    for op in [EXCLUSIVE, range] {
        let mut holder = Actor::with_file(Api::Byway, &rig, &path)?;
        let mut waiter = Actor::with_file(Api::Byway, &rig, &path)?;
        ensure!(holder.try_lock(&op)? == Ok(None));
        eventually("the file is direct", || Ok(waiter.is_direct()? & holder.is_direct()?))?;
        holder.signal(Signal::STOP)?;
        waiter.start_lock(&op)?;
        eventually("the waiter is in the kernel", || {
            Ok(fs::read_to_string("/proc/locks")?.contains("->"))
        })?;
        ensure!(!waiter.has_answer()?, "two holders");
        holder.kill()?;
        ensure!(waiter.answer()? == Ok(None));
        eventually("the waiter is direct", || waiter.is_direct())?;
    }
    Ok(())
}

fn a_dead_holders_lock_is_free_at_once() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    for round in 0..30 {
        let client = rig.direct(&path)?;
        let mut holder = Actor::with_file(Api::Byway, &rig, &path)?;
        ensure!(holder.try_lock(&EXCLUSIVE)? == Ok(None));
        eventually("the file is direct", || holder.is_direct())?;
        let early = (round % 3 == 0).then(|| fs::File::open(&path)).transpose()?;
        holder.kill()?;
        match early {
            Some(outsider) => outsider.try_lock()?,
            None if round % 3 == 1 => client.try_lock()?,
            None => ensure!(is_free(&path)?),
        }
    }
    Ok(())
}

/// The holder keeps changing route, and so moves its lock between the kernel and the gate.
fn no_outsider_gets_a_lock_that_is_moving() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let (file, is_done) = (rig.direct(&path)?, AtomicBool::new(false));
    file.lock()?;
    thread::scope(|scope| {
        let outsider = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            while !is_done.load(SeqCst) {
                let file = fs::File::open(&path)?;
                for _ in 0..random.u32(1..300) {
                    ensure!(in_kernel(&file, &EXCLUSIVE, false).is_err(), "two holders");
                }
                drop(file);
                thread::sleep(std::time::Duration::from_micros(random.u64(..3000)));
            }
            Ok(())
        });
        let moves = (0..150).try_for_each(|_| {
            file.set_modified(std::time::SystemTime::now())?;
            eventually("the file is direct", || {
                Ok(file.route().is_direct() || outsider.is_finished())
            })
        });
        is_done.store(true, SeqCst);
        outsider.join().expect("it does not panic").and(moves)
    })
}

/// There are more of them than the gate has threads.
fn a_crowd_of_outsiders_finds_the_lock() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    file.lock()?;
    rig.daemon.signal(Signal::STOP)?;
    thread::scope(|scope| {
        let crowd: Vec<_> = (0..300).map(|_| scope.spawn(|| is_free(&path))).collect();
        thread::sleep(std::time::Duration::from_millis(200));
        rig.daemon.signal(Signal::CONT)?;
        crowd.into_iter().try_for_each(|outsider| {
            ensure!(!outsider.join().expect("it does not panic")?, "two holders");
            Ok(())
        })
    })
}

fn a_fork_shares_the_lock() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    for is_local in [false, true] {
        let mut holder = Actor::with_file(Api::Byway, &rig, &path)?;
        ensure!(holder.try_lock(&EXCLUSIVE)? == Ok(None));
        if is_local {
            ensure!(holder.apply(Op::Touch)?.is_ok());
        }
        holder.fork()?;
        ensure!(!is_free(&path)?, "the lock went with the parent");
        ensure!(holder.apply(Op::Mark { offset: 0, len: 9, marker: 1 })?.is_ok());
        ensure!(!holder.is_direct()? && !is_free(&path)?);
        ensure!(holder.try_lock(&LockOp::Unlock(Target::File))? == Ok(None) && is_free(&path)?);
        eventually("the child's file is direct", || holder.is_direct())?;
    }
    Ok(())
}

fn a_duplicate_shares_the_lock() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    file.lock()?;
    let duplicate = file.try_clone()?.into_std()?;
    ensure!(file.route() == Route::Kernel(Reason::Locked), "{}", file.route());
    drop(file);
    ensure!(!is_free(&path)?, "the lock went with one of two handles");
    let adopted = rig.rt.adopt(duplicate.try_clone()?)?;
    ensure!(adopted.route() == Route::Kernel(Reason::Locked), "{}", adopted.route());
    duplicate.unlock()?;
    drop(duplicate);
    await_direct(&adopted)
}

/// Even where a description's lock on the same bytes hides it from `F_OFD_GETLK`.
fn a_posix_lock_keeps_its_file_local() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let mut other = Actor::with_file(Api::Std, &rig, &path)?;
    let all = |kind| Lock { target: Target::bytes(..).expect("it has bytes"), kind };
    ensure!(other.try_lock(&LockOp::Lock(all(LockKind::Shared)))? == Ok(None));
    let plain = fs::File::open(&path)?;
    rustix::fs::fcntl_lock(&plain, FlockOperation::LockShared)?;
    let file = rig.open(&path)?;
    ensure!(file.route() == Route::Kernel(Reason::Locked), "{}", file.route());
    ensure!(other.try_lock(&LockOp::Lock(all(LockKind::Exclusive)))? == Err(libc::EAGAIN));
    Ok(())
}

fn a_disk_keeps_its_window_while_it_locks() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 8192))?;
    let file = rig.direct(&path)?;
    let binding: &byway_client::Binding = file.as_ref();
    let key = binding.lend()?.map(|window| window.key);
    let outsider = fs::File::open(&path)?;
    outsider.lock_shared()?;
    file.try_lock_range(100..101, LockKind::Shared)?;
    ensure!(matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    drop(outsider);
    eventually("the file is direct", || Ok(rig.rt.status()?.files[0].route.is_direct()))?;
    let query = LockOp::Query(Lock { target: Target::bytes(..)?, kind: LockKind::Exclusive });
    ensure!(matches!(in_kernel(&fs::File::open(&path)?, &query, false), Ok(Some(_))));
    ensure!(key.is_some() && binding.key() == key);
    Ok(())
}

fn a_lost_lock_fails_its_handle() -> Result<()> {
    let mut rig = Rig::new()?;
    let (path, other) = (rig.volume.file("file", b"old")?, rig.volume.file("other", b"old")?);
    let (file, unlocked) = (rig.direct(&path)?, rig.direct(&other)?);
    file.lock()?;
    unlocked.lock()?;
    unlocked.unlock()?;
    let gate = sh(&format!("cat /proc/{}/task/*/children", rig.daemon.pid()), &[])?;
    // Stopped, so that it does not end by itself over the gate's death.
    rig.daemon.signal(Signal::STOP)?;
    kill_process(Pid::from_raw(gate.trim().parse()?).context("a process id")?, Signal::KILL)?;
    rig.daemon.restart()?;
    ensure!(is_free(&path)?);
    for _ in 0..2 {
        let error = file.write_all_at(b"new", 0).err().context("a write without the lock")?;
        ensure!(error.to_string().contains("lock was lost"), "{error}");
        ensure!(file.read_at(&mut [0], 0).is_err() && file.sync_data().is_err());
        ensure!(file.try_lock().is_err() && !file.route().is_direct());
    }
    same(&fs::read(&path)?, b"old")?;
    Ok(unlocked.write_all_at(b"new", 0)?)
}

fn a_lock_that_cannot_be_returned_fails_its_handle() -> Result<()> {
    let (rig, view) = (Rig::new()?, scratch().join("view"));
    let path = rig.volume.file("file", b"old")?;
    fs::create_dir(&view)?;
    rustix::mount::mount_bind(rig.volume.dir(), &view)?;
    let result = (|| {
        let file = rig.direct(&view.join("file"))?;
        file.lock()?;
        sh(r#"mount -o remount,bind,ro "$1""#, &[&view])?;
        ensure!(is_free(&path)?);
        eventually("the handle fails", || Ok(file.read_at(&mut [0], 0).is_err()))?;
        ensure!(file.write_all_at(b"new", 0).is_err());
        same(&fs::read(&path)?, b"old")
    })();
    rustix::mount::unmount(&view, rustix::mount::UnmountFlags::DETACH)?;
    result
}

fn bad_ranges_are_refused() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", b"data")?;
    let (file, other) = (rig.direct(&path)?, rig.direct(&path)?);
    for range in [5..5, 1 << 63..u64::MAX] {
        let error = file.lock_range(range, LockKind::Shared).err().context("a lock on nothing")?;
        ensure!(error.raw_os_error() == Some(libc::EINVAL));
    }
    // More ranges than the gate keeps.
    (0..1100).try_for_each(|at| file.lock_range(2 * at..=2 * at, LockKind::Exclusive))?;
    for at in [0, 1, 2198, 2199] {
        ensure!(other.conflicting_lock(at..=at, LockKind::Shared)?.is_some() == (at % 2 == 0));
    }
    Ok(())
}
