//! Tenants' shares, limits and views, and the figures that the daemon reports.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use byway::{File, Queue, Runtime};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

tests![
    a_backlog_is_served_by_cost_and_weight,
    a_rate_limit_covers_all_of_a_tenants_queues(on_commands),
    a_rate_limit_covers_all_of_a_tenants_queues(on_bytes),
    a_socket_has_its_own_limits_and_view,
    traffic_is_counted_by_file_client_and_tenant,
    top_and_json_show_live_figures,
    metrics_keep_file_names_from_strangers,
    pollers_are_pinned_and_share_the_queues,
    one_core_loses_no_wake_up,
    mistakes_in_the_settings_are_refused,
];
roles![scrape];

const LEN: u64 = 4 * MIB;
/// A name that would break a terminal or a label.
const ODD_NAME: &str = "a \"b\"\\\n\x1b[2J";

fn serve(options: &[&str]) -> Result<Rig> {
    let volume = ext4().mount()?;
    volume.file("f", &bytes(1, LEN))?;
    let daemon = Daemon::serve_with(&[volume.dir()], options)?;
    Ok(Rig { rt: daemon.connect()?, daemon, volume })
}

/// The option for a tenant whose socket is `name` in the scratch folder.
fn tenant(name: &str, settings: &str) -> String {
    format!("--tenant=name={name},socket={},{settings}", scratch().join(name).display())
}

fn join(name: &str, path: &Path) -> Result<(Runtime, File)> {
    let runtime = Runtime::connect(scratch().join(name))?;
    let file = runtime.open(path)?;
    await_direct(&file)?;
    Ok((runtime, file))
}

fn full_queue(runtime: &Runtime, file: &File, depth: usize, len: u64) -> Result<Queue> {
    let mut queue = runtime.queue(depth, len as usize)?;
    (0..depth).try_for_each(|slot| queue.read(slot, file, 0, len as usize))?;
    Ok(queue)
}

fn drain(queue: &mut Queue) -> Result<()> {
    std::iter::from_fn(|| queue.wait()).try_for_each(|done| Ok(done.result.map(drop)?))
}

/// The order of service does not depend on timing, so it is read from the data: one tenant keeps
/// overwriting a counter, and the others' reads see how far it had got.
fn a_backlog_is_served_by_cost_and_weight() -> Result<()> {
    const TICKS: usize = 8000;
    let tenants = [("clock", 1), ("heavy", 4), ("bulky", 1), ("many", 1)];
    let tenants = tenants.map(|(name, weight)| tenant(name, &format!("weight={weight}")));
    let rig = serve(&tenants.each_ref().map(String::as_str))?;
    let (path, runtime) = (rig.volume.path("f"), Runtime::connect(scratch().join("clock"))?);
    let counter = runtime.options().write(true).require_direct(true).open(&path)?;
    counter.write_all_at(&[0; 8], 0)?;
    let mut clock = runtime.queue(TICKS, 4096)?;
    for tick in 0..TICKS {
        clock.buffer_mut(tick)[..8].copy_from_slice(&(tick as u64).to_le_bytes());
        clock.write(tick, &counter, 0, 4096)?;
    }
    // Each of these queues should take as long as a quarter of the clock's.
    let mut readers = Vec::new();
    for (name, queues, depth, len) in
        [("heavy", 1, TICKS, 4 * KIB), ("bulky", 1, 11, MIB), ("many", 4, TICKS / 16, 4 * KIB)]
    {
        let (runtime, file) = join(name, &path)?;
        for _ in 0..queues {
            readers.push((name, full_queue(&runtime, &file, depth, len)?));
        }
    }
    rig.daemon.signal(Signal::STOP)?;
    let state = format!("/proc/{}/stat", rig.daemon.pid());
    eventually("the daemon stops", || Ok(std::fs::read_to_string(&state)?.contains(") T ")))?;
    readers.iter_mut().map(|(_, queue)| queue).chain([&mut clock]).for_each(Queue::submit);
    rig.daemon.signal(Signal::CONT)?;
    drain(&mut clock)?;
    for (name, mut queue) in readers {
        drain(&mut queue)?;
        let ended = u64::from_le_bytes(queue.buffer(queue.depth() - 1)[..8].try_into()?) as usize;
        ensure!((TICKS / 6..TICKS / 3).contains(&ended), "{name} ended at tick {ended}");
    }
    Ok(())
}

fn on_commands() -> &'static str {
    "ops-per-second=1000"
}

fn on_bytes() -> &'static str {
    "bytes-per-second=4000K"
}

fn a_rate_limit_covers_all_of_a_tenants_queues(limit: &str) -> Result<()> {
    let rig = serve(&["--pollers=2", &tenant("slow", limit)])?;
    let (path, start) = (rig.volume.path("f"), Instant::now());
    let (runtime, file) = join("slow", &path)?;
    let queues = (0..3).map(|_| full_queue(&runtime, &file, 200, 4 * KIB));
    let mut queues = queues.collect::<Result<Vec<_>>>()?;
    queues.iter_mut().for_each(Queue::submit);
    drain(&mut full_queue(&rig.rt, &rig.direct(&path)?, 2000, 4 * KIB)?)?;
    queues.iter_mut().try_for_each(drain)?;
    // Only a lower bound, which no slow machine can break.
    ensure!(start.elapsed() > Duration::from_millis(540), "600 reads took {:?}", start.elapsed());
    Ok(())
}

fn a_socket_has_its_own_limits_and_view() -> Result<()> {
    let mut rig =
        serve(&[&tenant("a", "max-files=1,max-connections=1"), &tenant("b", "weight=3")])?;
    let [ours, theirs] = ["of-a", "of-b"].map(|name| rig.volume.file(name, b"x"));
    let (ours, theirs) = (ours?, theirs?);
    let ((a, _file), (b, _other)) = (join("a", &ours)?, join("b", &theirs)?);
    let over =
        |result: std::io::Result<()>| result.is_err_and(|it| it.kind() == ErrorKind::QuotaExceeded);
    ensure!(over(a.open(rig.volume.path("f")).map(drop)));
    ensure!(over(Runtime::connect(scratch().join("a")).map(drop)));
    b.open(rig.volume.path("f"))?;

    // Both are root, which counts for nothing beyond their own socket.
    let seen = serde_json::to_string(&a.status()?)?;
    ensure!(seen.contains("of-a") && !seen.contains("of-b") && !seen.contains("\"b\""), "{seen}");
    ensure!(a.pause(rig.volume.dir()).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied));
    let all = rig.rt.status()?;
    ensure!(all.files.len() == 2 && all.tenants.iter().any(|it| it.name == "b" && it.weight == 3));
    rig.daemon.stop()?;
    ensure!(!scratch().join("a").exists());
    Ok(())
}

fn traffic_is_counted_by_file_client_and_tenant() -> Result<()> {
    let rig = serve(&[])?;
    let path = rig.volume.path("f");
    let (file, second) = (rig.direct(&path)?, rig.direct(&path)?);
    (0..10).try_for_each(|_| file.read_exact_at(&mut [0; 1000], 0))?;
    ensure!(second.read_at(&mut [0; 1000], LEN - 7)? == 7);
    drop(second);
    file.write_all_at(&[1; 300], 0)?;
    let outsider = std::fs::File::open(&path)?;
    file.read_exact_at(&mut [0; 20], 0)?;
    drop(outsider);
    let status = rig.rt.status()?;
    let traffic = &status.files[0].traffic;
    ensure!((traffic.reads, traffic.read_bytes) == (12, 10_027), "{traffic:?}");
    ensure!((traffic.writes, traffic.written_bytes) == (1, 300), "{traffic:?}");
    ensure!(traffic.direct_ops >= 11 && traffic.kernel_ops >= 1, "{traffic:?}");
    ensure!(traffic.latency.quantile(0.5).is_some());
    ensure!(status.clients[0].traffic == *traffic && status.tenants[0].traffic == *traffic);
    drop(file);
    ensure!(rig.rt.status()?.tenants[0].traffic.read_bytes == 10_027);
    Ok(())
}

fn top_and_json_show_live_figures() -> Result<()> {
    let rig = serve(&[])?;
    let busy = rig.direct(&rig.volume.file(ODD_NAME, &[7; 4096])?)?;
    let _idle = rig.direct(&rig.volume.path("f"))?;
    let while_reading = |arguments: &[&str]| {
        std::thread::scope(|scope| {
            let command = scope.spawn(|| run(rig.daemon.command().args(arguments)));
            while !command.is_finished() {
                busy.read_exact_at(&mut [0; 4096], 0)?;
            }
            command.join().expect("the command's thread")
        })
    };
    let top = while_reading(&["top", "-n", "1", "--interval", "0.3"])?;
    let files: Vec<_> = top.lines().skip_while(|line| !line.contains("FILE")).skip(1).collect();
    ensure!(files[0].contains("100%") && files[0].contains("\\n\\u{1b}[2J"), "{top}");
    ensure!(
        files[0].ends_with("direct") && files[1].starts_with("0 ") && !top.contains('\x1b'),
        "{top}"
    );
    eventually("the JSON shows the reads", || {
        let json: Value = serde_json::from_str(&while_reading(&["status", "--json"])?)?;
        let live = &json["clients"][0]["live"];
        let figure = |name: &str| live[name].as_f64().unwrap_or(0.0);
        let size = figure("read_bytes_per_second") / figure("ops_per_second");
        Ok((size - 4096.0).abs() < 40.0
            && 0.0 < figure("p50_ns")
            && figure("p50_ns") <= figure("p999_ns"))
    })
}

pub fn get(mut socket: impl Read + Write, path: &str) -> Result<String> {
    socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())?;
    Ok(std::io::read_to_string(socket)?)
}

fn scrape(parent: &mut Channel) -> Result<()> {
    parent.send(&get(UnixStream::connect(byway::socket_path())?, "/metrics")?)
}

fn metrics_keep_file_names_from_strangers() -> Result<()> {
    let socket = scratch().join("metrics");
    let rig = serve(&[&format!("--metrics={}", socket.display())])?;
    let path = rig.volume.file(ODD_NAME, &[7; 100])?;
    let file = rig.direct(&path)?;
    file.read_exact_at(&mut [0; 100], 0)?;
    eventually("the metrics are offered", || Ok(UnixStream::connect(&socket).is_ok()))?;
    let text = get(UnixStream::connect(&socket)?, "/metrics")?;
    let total = "byway_tenant_bytes_total{tenant=\"uid:0\",direction=\"read\"} 100\n";
    ensure!(text.contains(total) && text.contains(r#"/a \"b\"\\\n"#), "{text}");
    let families = ["ops_total", "transfers_total", "bytes_total", "latency_seconds_bucket"];
    for subject in ["tenant", "client", "file"] {
        for name in families.map(|family| format!("\nbyway_{subject}_{family}{{")) {
            ensure!(text.contains(&name), "no {name} in {text}");
        }
    }
    ensure!(text.contains("\nbyway_file_direct{") && text.contains("le=\"+Inf\""), "{text}");
    ensure!(get(UnixStream::connect(&socket)?, "/other")?.starts_with("HTTP/1.1 404"));
    let text: String = Child::spawn(scrape, Who::User(1001), &socket)?.recv()?;
    ensure!(
        text.contains("byway_ops_total{") && !text.contains("path=") && !text.contains("uid:0")
    );
    drop((file, rig.rt, rig.daemon));

    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let daemon = Daemon::serve_with(&[rig.volume.dir()], &[&format!("--metrics={port}")])?;
    let file = daemon.connect()?.open(&path)?;
    file.read_exact_at(&mut [0; 100], 0)?;
    eventually("the metrics are offered", || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok()))?;
    let text = get(TcpStream::connect(("127.0.0.1", port))?, "/metrics")?;
    ensure!(text.contains(total) && !text.contains("path="), "{text}");
    Ok(())
}

fn allowed_cpus() -> Result<Vec<usize>> {
    let set = rustix::thread::sched_getaffinity(None)?;
    Ok((0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// A field of each poller's `/proc` status.
fn of_pollers(rig: &Rig, field: &str) -> Result<Vec<String>> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", rig.daemon.pid()))?;
    let texts =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    let value =
        |text: String| Some(text.lines().find_map(|it| it.strip_prefix(field))?.trim().into());
    Ok(texts.filter(|text| text.contains("byway-poller")).filter_map(value).collect())
}

fn pollers_are_pinned_and_share_the_queues() -> Result<()> {
    let [first, second, ..] = allowed_cpus()?[..] else { return skip("it needs two CPUs") };
    let rig = serve(&["--pollers=2", &format!("--pin={first},{second}")])?;
    ensure!(of_pollers(&rig, "Cpus_allowed_list:")? == [first, second].map(|cpu| cpu.to_string()));
    let file = rig.direct(&rig.volume.path("f"))?;
    let mut queues = [rig.rt.queue(1, 512)?, rig.rt.queue(1, 512)?];
    let sleeps = || {
        std::thread::sleep(Duration::from_millis(50));
        of_pollers(&rig, "voluntary_ctxt_switches:")
    };
    eventually("idle pollers stay asleep", || Ok(sleeps()? == sleeps()?))?;
    let before = sleeps()?;
    for queue in &mut queues {
        queue.read(0, &file, 0, 512)?;
        drain(queue)?;
    }
    eventually("each poller has woken", || Ok(sleeps()?.iter().zip(&before).all(|(a, b)| a != b)))?;
    ensure!(rig.rt.status()?.files[0].traffic.reads == 2);
    Ok(())
}

/// Here both sides sleep for every command.
fn one_core_loses_no_wake_up() -> Result<()> {
    let mut one = rustix::thread::CpuSet::new();
    one.set(allowed_cpus()?[0]);
    rustix::thread::sched_setaffinity(None, &one)?;
    let (rig, data) = (serve(&[])?, bytes(1, LEN));
    let file = rig.direct(&rig.volume.path("f"))?;
    let reader = || {
        (0..3000).try_for_each(|at| {
            let mut got = [0; 64];
            file.read_exact_at(&mut got, at as u64)?;
            same(&got, &data[at..at + 64])
        })
    };
    std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(reader));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a reader"))
    })
}

fn mistakes_in_the_settings_are_refused() -> Result<()> {
    let (volume, config) = (ext4().mount()?, scratch().join("byway.toml"));
    for (options, complaint) in [
        (&["--tenant=weight=2"][..], "either a user, or a socket"),
        (&["--tenant=user=1,wieght=2"], "unknown field `wieght`"),
        (&["--tenant=user=1,weight=0"], "nonzero"),
        (&["--tenant=user=1,bytes-per-second=0"], "above 0"),
        (&["--tenant=user=1", "--tenant=user=1,name=x"], "give each its own"),
        (&["--pin=60000"], "cannot pin"),
        (&["--pin=3-1"], "as for taskset"),
    ] {
        let mut command = byway();
        command.arg("serve").arg(volume.dir()).args(options);
        let output = command.arg("--socket").arg(scratch().join("refused")).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(!output.status.success() && said.contains(complaint), "{options:?}: {said}");
    }
    let text = "[[tenant]]\r\nname = 'web'\r\nsocket = 'my web.sock'\r\nbytes-per-second = '2 GiB'\r\n\
                [[tenant]]\r\nuser = 'root'\r\nweight = 7\r\n";
    std::fs::write(&config, text)?;
    let daemon = Daemon::serve_with(&[volume.dir()], &[&format!("--config={}", config.display())])?;
    ensure!(Runtime::connect(scratch().join("my web.sock"))?.status()?.tenants[0].name == "web");
    ensure!(daemon.connect()?.status()?.tenants[0].weight == 7);
    Ok(())
}
