//! SIGHUP and `byway reload`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use byway::{Reason, Route, Runtime};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal};

use super::{Service, open_direct, settings_file, works_directly, write_settings};
use crate::command::refusal;
use crate::support::*;

tests![
    a_volume_comes_and_goes_beside_another(ext4),
    a_volume_comes_and_goes_beside_another(xfs_on_disk),
    a_volume_comes_and_goes_beside_another(through_the_device),
    a_connected_client_learns_of_a_new_volume,
    a_removed_folders_client_keeps_its_writes_and_locks,
    one_folder_of_a_volume_is_removed,
    a_frozen_volume_is_released_after_its_thaw,
    the_cache_comes_shrinks_and_goes,
    a_bad_file_changes_nothing,
    what_needs_a_restart_is_said,
    limits_reach_clients_that_are_connected,
    a_tenants_socket_comes_changes_and_goes,
    a_reload_may_rename_its_own_tenant,
    pollers_are_pinned_and_set_free,
    a_daemon_without_a_file_survives_sighup,
];

/// Its descriptors and its children. A client's thread asks for one more socket at a time of its own.
fn holdings(daemon: &Daemon) -> Result<[usize; 2]> {
    let pid = daemon.pid();
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    let fds = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let files = fds.filter_map(|fd| fs::read_link(fd.path()).ok());
    let files = files.filter(|file| !file.to_string_lossy().starts_with("socket:"));
    Ok([files.count(), children.unwrap_or_default().split_whitespace().count()])
}

fn a_volume_comes_and_goes_beside_another(spec: Spec) -> Result<()> {
    let (first, second) = (ext4().mount()?, spec.mount()?);
    let service = Service::start(&[first.dir()], "pollers = 2")?;
    let file = service.direct(&first.file("steady", &bytes(1, 4096))?)?;
    same(&contents(&file)?, &bytes(1, 4096))?;
    let (client, held) = (service.rt.status()?.clients[0].id, holdings(&service.daemon)?);
    for _ in 0..2 {
        service.reload(&[first.dir(), second.dir()], "pollers = 2")?;
        works_directly(&service.daemon.connect()?, second.dir(), 64 * KIB)?;
        service.reload(&[first.dir()], "pollers = 2")?;
        second.unmount()?;
        second.mount()?;
        eventually("nothing of it is left", || {
            Ok(holdings(&service.daemon)?.into_iter().zip(held).all(|(now, before)| now <= before))
        })?;
    }
    let status = service.rt.status()?;
    assert_eq!(
        (status.clients[0].id, status.revocations.opened, status.volumes.len()),
        (client, 0, 1)
    );
    ensure!(file.route().is_direct());
    same(&contents(&file)?, &bytes(1, 4096))
}

fn a_removed_folders_client_keeps_its_writes_and_locks() -> Result<()> {
    let (kept, removed) = (ext4().mount()?, ext4_on_disk().mount()?);
    let service = Service::start(&[kept.dir(), removed.dir()], "")?;
    let (rt, path) = (service.daemon.connect()?, removed.file("log", &[0; 8 << 16])?);
    let (file, other) = (open_direct(&rt, &path)?, open_direct(&rt, &kept.file("f", b"kept")?)?);
    file.lock()?;
    let (written, last) = (AtomicU64::new(0), AtomicU64::new(u64::MAX));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while written.load(SeqCst) < last.load(SeqCst) {
                let count = written.load(SeqCst) + 1;
                file.write_all_at(&count.to_le_bytes(), count % (1 << 16) * 8)?;
                written.store(count, SeqCst);
            }
            anyhow::Ok(())
        });
        let removal = eventually("it writes", || Ok(written.load(SeqCst) > 10))
            .and_then(|()| service.reload(&[kept.dir()], ""));
        last.store(written.load(SeqCst) + 100, SeqCst);
        removal.and(writer.join().expect("the writer does not panic"))
    })?;
    file.sync_data()?;
    assert_eq!(file.route(), Route::Kernel(Reason::NotServed));
    let (stored, written) = (fs::read(&path)?, written.load(SeqCst));
    for count in written.saturating_sub(1 << 16) + 1..=written {
        assert_eq!(stored[(count % (1 << 16) * 8) as usize..][..8], count.to_le_bytes());
    }
    ensure!(fs::File::open(&path)?.try_lock().is_err(), "the lock is lost");
    await_direct(&other)?;
    drop(file);
    removed.unmount()
}

fn one_folder_of_a_volume_is_removed() -> Result<()> {
    let volume = ext4().mount()?;
    let [a, b] = ["a", "b"].map(|name| volume.path(name));
    [&a, &b].into_iter().try_for_each(fs::create_dir)?;
    let service = Service::start(&[&a, &b], "")?;
    let (gone, kept) =
        (service.direct(&volume.file("a/f", b"a")?)?, service.direct(&volume.file("b/f", b"b")?)?);
    write_settings(&[&b], "")?;
    service.daemon.signal(Signal::HUP)?;
    eventually("it is local", || Ok(gone.route() == Route::Kernel(Reason::NotServed)))?;
    same(&contents(&gone)?, b"a")?;
    ensure!(kept.route().is_direct() && service.rt.status()?.revocations.opened == 0);
    drop(kept);
    service.reload(&[], "")?;
    drop(gone);
    Ok(unmount(volume.dir(), UnmountFlags::empty())?)
}

fn a_frozen_volume_is_released_after_its_thaw() -> Result<()> {
    need_tool("fsfreeze")?;
    let (kept, frozen) = (ext4().mount()?, ext4().mount()?);
    let service = Service::start(&[kept.dir(), frozen.dir()], "")?;
    let path = frozen.file("f", b"old")?;
    let file = service.direct(&path)?;
    sh(r#"fsfreeze --freeze "$1""#, &[frozen.dir()])?;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| file.write_all_at(b"new and longer", 0));
        let meanwhile = service.reload(&[kept.dir()], "").and_then(|_| {
            works_directly(&service.daemon.connect()?, kept.dir(), 4096)?;
            service.reload(&[kept.dir()], "max-files = 9")
        });
        sh(r#"fsfreeze --unfreeze "$1""#, &[frozen.dir()])?;
        writer.join().expect("the writer does not panic")?;
        meanwhile
    })?;
    drop(file);
    same(&fs::read(&path)?, b"new and longer")?;
    frozen.unmount()
}

fn a_connected_client_learns_of_a_new_volume() -> Result<()> {
    let (first, second) = (ext4().mount()?, ext4_on_disk().mount()?);
    let service = Service::start(&[first.dir()], "")?;
    let steady = open_direct(&service.rt, &first.file("f", b"first")?)?;
    let early =
        service.rt.options().read(true).prefer_direct(true).open(second.file("f", b"second")?)?;
    assert_eq!(early.route(), Route::Kernel(Reason::NotServed));
    service.reload(&[first.dir(), second.dir()], "")?;
    ensure!(early.route().is_direct() && steady.route().is_direct());
    assert_eq!(service.rt.status()?.clients.len(), 1);
    works_directly(&service.rt, second.dir(), 64 * KIB)
}

fn the_cache_comes_shrinks_and_goes() -> Result<()> {
    let (volume, data) = (ext4().mount()?, bytes(1, 8 * MIB));
    let service = Service::start(&[volume.dir()], "cache-size = 0")?;
    let resize = |size: u64| {
        service.reload(&[volume.dir()], &format!("cache-size = {size}"))?;
        anyhow::Ok(service.rt.status()?.cache)
    };
    assert_eq!(resize(16 * MIB)?.limit_bytes, 16 * MIB);
    let file = open_direct(&service.rt, &volume.file("f", &data)?)?;
    let read = || {
        // Scattered, since a scan is better off on the local route.
        (0..2048).map(|step| step * 7919 % 2048 * 4096).try_for_each(|offset| {
            let mut word = [0; 8];
            file.read_exact_at(&mut word, offset as u64)?;
            same(&word, &data[offset..offset + 8])
        })
    };
    let fill = || {
        eventually("it is cached", || {
            read().and_then(|()| Ok(service.rt.status()?.cache.bytes >= 8 * MIB))
        })
    };
    fill()?;
    for size in [3 * MIB, 0] {
        assert_eq!(resize(size)?.limit_bytes, size);
        read()?;
        // An open file keeps the words that describe its blocks.
        eventually("it has shrunk", || Ok(service.rt.status()?.cache.bytes <= size.max(64 * KIB)))?;
    }
    resize(16 * MIB)?;
    fill()
}

fn a_bad_file_changes_nothing() -> Result<()> {
    let (volume, socket) = (ext4().mount()?, scratch().join("old.sock"));
    let good = format!("[[tenant]]\nsocket = {socket:?}\nweight = 3");
    let service = Service::start(&[volume.dir()], &good)?;
    let file = service.direct(&volume.file("f", b"data")?)?;
    for (text, cause) in [
        ("\nmax-fils = 3", "line 3: unknown field"),
        ("[[tenant]]\nuser = 7\n[[tenant]]\nweight = 2", "line 4: give each tenant"),
        ("[[tenant]]\nuser = 7\n\n[[tenant]]\nuser = 7", "line 5: tenant \"uid:7\""),
        ("\n\npin = 60000", "line 4: cannot pin"),
        (
            "[[tenant]]\nsocket = 'new.sock'\n[[tenant]]\nsocket = 'byway.toml'",
            "line 4: cannot listen",
        ),
    ] {
        refusal(&mut service.change(&[], text)?, cause)?;
        let said = service.status_text()?;
        ensure!(said.contains(cause) && said.contains("the old settings stay in force"), "{said}");
        ensure!(file.route().is_direct() && !scratch().join("new.sock").exists());
        assert_eq!(Runtime::connect(&socket)?.status()?.tenants[0].weight, 3);
    }
    let said = run(service.daemon.command().arg("status").uid(1001))?;
    ensure!(said.contains("reload failed") && !said.contains("line 4"), "{said}");
    refusal(service.change(&[], "")?.uid(1001), "only root")?;

    fs::remove_file(settings_file())?;
    service.daemon.signal(Signal::HUP)?;
    eventually("it is reported", || Ok(service.status_text()?.contains("cannot read")))?;
    service.reload(&[volume.dir()], &good)?;
    ensure!(service.rt.status()?.reload_error.is_none() && file.route().is_direct());
    Ok(())
}

fn what_needs_a_restart_is_said() -> Result<()> {
    let volume = ext4().mount()?;
    let service = Service::start(&[volume.dir()], "")?;
    let text = "pollers = 2\ntiming-model = 'optane'\n[[tenant]]\nuser = 0\nweight = 5";
    for _ in 0..2 {
        let cause = "line 2: only a restart can change `pollers`, `timing-model`";
        refusal(&mut service.change(&[volume.dir()], text)?, cause)?;
    }
    let status = service.rt.status()?;
    assert_eq!((status.pollers.len(), status.tenants[0].weight), (1, 5));
    // As the unit runs it.
    run(service.change(&[volume.dir()], "")?.arg("--config").arg(settings_file()))?;
    assert_eq!(service.rt.status()?.tenants[0].weight, 1);
    Ok(())
}

fn limits_reach_clients_that_are_connected() -> Result<()> {
    let volume = ext4().mount()?;
    let service = Service::start(&[volume.dir()], "cache-size = 0")?;
    let reload = |more: &str| service.reload(&[volume.dir()], &format!("cache-size = 0\n{more}"));
    let (file, second) =
        (open_direct(&service.rt, &volume.file("a", b"a")?)?, volume.file("b", b"b")?);
    same(&contents(&file)?, b"a")?;
    let client = service.rt.status()?.clients[0].id;

    reload("max-files = 1\n[[tenant]]\nuser = 0\nops-per-second = 50")?;
    let error = open_direct(&service.rt, &second).err().context("the limit is not in force")?;
    ensure!(format!("{error:#}").contains("limit of 1 open files"), "{error:#}");
    ensure!(service.rt.status()?.tenants[0].errors.limit > 0);
    let start = Instant::now();
    (0..8).try_for_each(|_| file.read_exact_at(&mut [0], 0))?;
    ensure!(start.elapsed() >= Duration::from_millis(100), "the rate limit is not in force");

    // This write is paid for over an hour, unless the limit is lifted.
    reload("[[tenant]]\nuser = 0\nbytes-per-second = 1")?;
    file.write_all_at(&[7; 4096], 0)?;
    reload("")?;
    promptly(|| same(&contents(&file)?, &[7; 4096]))?;
    open_direct(&service.rt, &second)?;
    assert_eq!(service.rt.status()?.clients[0].id, client);
    Ok(())
}

fn a_tenants_socket_comes_changes_and_goes() -> Result<()> {
    let (volume, socket) = (ext4().mount()?, scratch().join("batch/byway.sock"));
    let service = Service::start(&[volume.dir()], "")?;
    let reload = |more: &str| {
        service.reload(&[volume.dir()], &format!("[[tenant]]\nsocket = {socket:?}\n{more}"))
    };
    reload("")?;
    let file = open_direct(&Runtime::connect(&socket)?, &volume.file("f", b"data")?)?;
    let client =
        || Ok::<_, anyhow::Error>(service.rt.status()?.clients.pop().map(|it| (it.id, it.tenant)));
    let first = client()?;
    reload("socket-group = 1500")?;
    assert_eq!(
        (fs::metadata(&socket)?.gid(), fs::metadata(&socket)?.mode() & 0o777),
        (1500, 0o660)
    );
    assert_eq!(client()?, first);
    reload("name = 'batch'")?;
    eventually("it is back", || {
        Ok(file.route().is_direct() && client()?.is_some_and(|it| it.1 == "batch"))
    })?;
    service.reload(&[volume.dir()], "")?;
    eventually("it is local", || Ok(file.route() == Route::Kernel(Reason::NoDaemon)))?;
    ensure!(!socket.exists() && service.rt.status()?.tenants.len() == 1);
    same(&contents(&file)?, b"data")
}

fn a_reload_may_rename_its_own_tenant() -> Result<()> {
    let volume = ext4().mount()?;
    let service = Service::start(&[volume.dir()], "")?;
    let dirs = [volume.dir(), &volume.path("missing")];
    let said = service.reload(&dirs, "[[tenant]]\nuser = 0\nname = 'admin'")?;
    ensure!(said.contains("in force") && said.contains("waiting for"), "{said}");
    assert_eq!(service.daemon.connect()?.status()?.tenants[0].name, "admin");
    Ok(())
}

fn pollers_are_pinned_and_set_free() -> Result<()> {
    let volume = ext4().mount()?;
    let service = Service::start(&[volume.dir()], "")?;
    let mut threads = fs::read_dir(format!("/proc/{}/task", service.daemon.pid()))?.flatten();
    let poller =
        threads.find(|it| fs::read(it.path().join("comm")).is_ok_and(|it| it == b"byway-poller\n"));
    let poller = Pid::from_raw(poller.context("a poller")?.file_name().to_string_lossy().parse()?);
    let (all, cpu) = (rustix::thread::sched_getaffinity(poller)?, rustix::thread::sched_getcpu());
    service.reload(&[volume.dir()], &format!("pin = {cpu}\npoller-nice = 3"))?;
    let pinned = rustix::thread::sched_getaffinity(poller)?;
    ensure!(pinned.count() == 1 && pinned.is_set(cpu));
    assert_eq!(rustix::process::getpriority_process(poller)?, 3);
    service.reload(&[volume.dir()], "")?;
    ensure!(rustix::thread::sched_getaffinity(poller)? == all);
    Ok(())
}

fn a_daemon_without_a_file_survives_sighup() -> Result<()> {
    let mut rig = Rig::new()?;
    let file = rig.direct(&rig.volume.file("f", b"data")?)?;
    rig.daemon.signal(Signal::HUP)?;
    run(rig.daemon.command().arg("reload"))?;
    ensure!(file.route().is_direct() && rig.rt.status()?.revocations.opened == 0);
    rig.daemon.stop()
}
