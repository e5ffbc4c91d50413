//! Many files and clients work, and each user's limits give a clear error to that user alone.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use byway_nvme::control::{self, Reply as Answer, Request};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::support::*;

tests![
    ten_thousand_files_are_direct_at_once,
    hundreds_of_clients_share_a_file,
    connections_are_limited,
    files_are_limited,
    queues_are_limited,
    dma_memory_is_limited,
    threads_past_the_queue_limit_still_work,
    a_daemon_without_descriptors_refuses_and_serves_on,
];

fn ten_thousand_files_are_direct_at_once() -> Result<()> {
    const FILES: u64 = 10_000;
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < FILES + 1000) {
        return skip("the descriptor limit is too low");
    }
    let rig = Rig::on(ext4().size(128 * MIB).mkfs("-N 12000"))?;
    let paths: Vec<_> = (0..FILES).map(|n| rig.volume.path(&n.to_string())).collect();
    paths.iter().try_for_each(|path| fs::write(path, [0; 8]))?;
    rustix::fs::syncfs(fs::File::open(rig.volume.dir())?)?;
    let files = paths.iter().map(|path| rig.direct(path)).collect::<Result<Vec<_>>>()?;
    for (n, file) in (0_u64..).zip(&files) {
        file.write_all_at(&n.to_le_bytes(), 0)?;
    }
    rig.directly(|| {
        (0_u64..).zip(&files).try_for_each(|(n, file)| {
            let mut data = [0; 8];
            file.read_exact_at(&mut data, 0)?;
            same(&data, &n.to_le_bytes())
        })
    })
}

fn hundreds_of_clients_share_a_file() -> Result<()> {
    const CLIENTS: u64 = 256;
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &vec![0; 100 * CLIENTS as usize])?;
    let join = |_| {
        let mut client = rig.client(Who::User(1001))?;
        client.open(0, &path, Flags::BOTH).map(|()| client)
    };
    let mut clients = (0..CLIENTS).map(join).collect::<Result<Vec<_>>>()?;
    clients[0].await_direct(0)?;
    for (seed, client) in (0..).zip(&mut clients) {
        client.start(0, Op::WriteAt { offset: 100 * seed, fill: Fill { seed, len: 100 } })?;
    }
    for client in &mut clients {
        ensure!(client.outcome()? == Ok(Reply::Number(100)));
    }
    let expected: Vec<u8> = (0..CLIENTS).flat_map(|seed| bytes(seed, 100)).collect();
    rig.directly(|| clients.iter_mut().try_for_each(|client| same(&client.read_all(0)?, &expected)))
}

/// Takes one more of something until the daemon, started with `option`, refuses. The error must name
/// the limit, another user must be unaffected, and giving one back must make room.
fn is_limited<T>(option: &str, word: &str, take: impl Fn(&Rig) -> io::Result<T>) -> Result<()> {
    let volume = ext4().mount()?;
    let path = volume.file("file", &bytes(0, 4096))?;
    let daemon = Daemon::serve_with(&[volume.dir()], &[option])?;
    let rig = Rig { rt: daemon.connect()?, daemon, volume };
    let mut taken = Vec::new();
    let error = loop {
        match take(&rig) {
            Ok(one) => taken.push(one),
            Err(error) => break error,
        }
        ensure!(taken.len() <= 8, "the limit does not hold");
    };
    let message = error.to_string();
    ensure!(error.kind() == ErrorKind::QuotaExceeded, "{error:?}");
    ensure!(message.contains("limit") && message.contains(word), "{message}");

    let mut other = rig.client(Who::User(1001))?;
    other.open_direct(0, &path, Flags::BOTH)?;
    rig.directly(|| same(&other.read_all(0)?, &bytes(0, 4096)))?;
    taken.pop().context("nothing could be taken")?;
    eventually("there is room again", || Ok(take(&rig).is_ok()))
}

fn connections_are_limited() -> Result<()> {
    is_limited("--max-connections=8", "connections", |rig| {
        byway::Runtime::connect(rig.daemon.socket())
    })
}

fn files_are_limited() -> Result<()> {
    is_limited("--max-files=8", "files", |rig| rig.rt.open(rig.volume.path("file")))
}

fn queues_are_limited() -> Result<()> {
    is_limited("--max-queues=8", "queues", |rig| rig.rt.queue(1, 4096))
}

fn dma_memory_is_limited() -> Result<()> {
    is_limited("--max-dma=8M", "memory", |rig| rig.rt.queue(1, MIB as usize))
}

fn threads_past_the_queue_limit_still_work() -> Result<()> {
    let volume = ext4().mount()?;
    let daemon = Daemon::serve_with(&[volume.dir()], &["--max-queues=2"])?;
    let file = daemon.connect()?.open(volume.file("file", &bytes(0, MIB))?)?;
    let all_have_read = std::sync::Barrier::new(8);
    let read = || {
        let data = contents(&file);
        all_have_read.wait();
        same(&data?, &bytes(0, MIB))
    };
    std::thread::scope(|scope| {
        let readers = [(); 8].map(|()| scope.spawn(read));
        readers.into_iter().try_for_each(|reader| reader.join().expect("no panic"))
    })
}

fn a_daemon_without_descriptors_refuses_and_serves_on() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, 4096))?;
    let file = rig.direct(&path)?;
    contents(&file)?;
    let pid = rig.daemon.pid();
    let few = Some(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64 + 20);
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, Rlimit { current: few, maximum: few })?;
    let (mut admitted, mut refusals) = (Vec::new(), 0);
    while refusals < 3 {
        let socket = UnixStream::connect(rig.daemon.socket())?;
        socket.set_read_timeout(Some(patience(Duration::from_secs(5))))?;
        // The daemon may have refused and closed already.
        let _ = control::send(&socket, &Request::Hello(control::VERSION), &[]);
        match control::receive(&socket, usize::MAX).context("the daemon did not answer")?.0 {
            Answer::Welcome { .. } => {}
            Answer::Error { errno: libc::EMFILE, .. } => refusals += 1,
            other => bail!("{other:?}"),
        }
        admitted.push(socket);
    }
    file.write_all_at(&bytes(1, 8192), 0)?;
    file.sync_all()?;
    same(&promptly(|| Ok(fs::read(&path)?))?, &bytes(1, 8192))?;
    await_direct(&file)?;
    drop(admitted);
    eventually("a client is admitted again", || Ok(rig.daemon.connect().is_ok()))
}
