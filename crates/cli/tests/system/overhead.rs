//! On the memory medium, neither side allocates or makes a system call per I/O.

use std::path::PathBuf;

use byway_kernel_shim::Config;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::support::counters::{SystemCalls, allocations, own_allocations};
use crate::support::*;

tests![nothing_is_allocated_per_io, no_system_call_is_made_per_io];
roles![embedded_daemon];

const DEPTH: usize = 32;
/// The I/Os of one [`Load::round`].
const ROUND: u64 = 4 * DEPTH as u64;

/// Reads and overwrites, aligned and not, through both interfaces.
struct Load {
    file: byway::File,
    queue: byway::Queue,
    rng: fastrand::Rng,
}

impl Load {
    fn new(rt: &byway::Runtime, volume: &Volume) -> Result<Self> {
        let path = volume.file("file", &bytes(0, 2 * MIB))?;
        let file = rt.options().read(true).write(true).open(path)?;
        await_direct(&file)?;
        let mut load =
            Self { file, queue: rt.queue(DEPTH, 4096)?, rng: fastrand::Rng::with_seed(1) };
        load.round()?;
        Ok(load)
    }

    fn round(&mut self) -> Result<()> {
        let mut buffer = [0; 4096];
        for n in 0..DEPTH {
            let offset = self.rng.u64(..MIB) & !(n as u64 % 2 * 4095);
            self.file.read_exact_at(&mut buffer, offset)?;
            self.file.write_all_at(&buffer, offset)?;
        }
        for is_write in [false, true] {
            for slot in 0..DEPTH {
                match (is_write, self.rng.u64(..MIB)) {
                    (false, offset) => self.queue.read(slot, &self.file, offset, 4096)?,
                    (true, offset) => self.queue.write(slot, &self.file, offset, 4096)?,
                }
            }
            self.queue.submit();
            while let Some(completion) = self.queue.wait() {
                ensure!(completion.result? == 4096);
            }
        }
        Ok(())
    }
}

/// The daemon, inside this binary and so under its counting allocator.
fn embedded_daemon(parent: &mut Channel) -> Result<()> {
    let dir: PathBuf = parent.recv()?;
    let config =
        Config { trust_users: true, cache_size: 0, ..Config::new(vec![dir], byway::socket_path()) };
    let _daemon = byway_kernel_shim::Daemon::start(config)?;
    while parent.recv::<()>().is_ok() {
        parent.send(&allocations())?;
    }
    Ok(())
}

fn nothing_is_allocated_per_io() -> Result<()> {
    let (volume, socket) = (ext4().mount()?, scratch().join("byway.sock"));
    let mut daemon = Child::spawn(embedded_daemon, Who::Same, &socket)?;
    daemon.send(&volume.dir())?;
    let mut by_the_daemon = || daemon.send(&()).and_then(|()| daemon.recv::<u64>());
    by_the_daemon()?;
    let mut load = Load::new(&byway::Runtime::connect(&socket)?, &volume)?;

    let (theirs, ours) = (by_the_daemon()?, own_allocations());
    (0..100).try_for_each(|_| load.round())?;
    let ours = own_allocations() - ours;
    let theirs = by_the_daemon()? - theirs;
    // Answering the question allocates a little, and so may the shim's timers and threads that are
    // still starting.
    ensure!(ours == 0 && theirs < 100, "{ours} and {theirs} allocations in {} I/Os", 100 * ROUND);
    Ok(())
}

/// A side that loses its CPU makes the other sleep, which takes system calls. So the test looks for
/// one undisturbed stretch, which a call per I/O would rule out.
fn no_system_call_is_made_per_io() -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
    let [ours, .., theirs] = cpus[..] else { return skip("needs two CPUs") };
    let move_to = |cpu| {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)
    };
    // The daemon stays where it is started.
    move_to(theirs)?;
    let rig = Rig::new()?;
    move_to(ours)?;
    let mut load = Load::new(&rig.rt, &rig.volume)?;
    let (client, daemon) =
        (SystemCalls::of(std::process::id())?, SystemCalls::of(rig.daemon.pid())?);
    let mut calls = |rounds| {
        let theirs = daemon.count()?;
        let ours = client.count()?;
        (0..rounds).try_for_each(|_| load.round())?;
        anyhow::Ok((client.count()? - ours, daemon.count()? - theirs))
    };
    let (for_counting, _) = calls(0)?;
    ensure!(for_counting > 0, "the counter missed the call that reads it");
    let mut fewest = (u64::MAX, u64::MAX);
    eventually("a stretch passes with no more calls than it takes to sleep and wake once", || {
        for _ in 0..20 {
            let (ours, theirs) = calls(4)?;
            fewest = std::cmp::min_by_key(fewest, (ours - for_counting, theirs), |n| {
                n.0.saturating_add(n.1)
            });
        }
        Ok(fewest.0 + fewest.1 <= 8)
    })
    .with_context(|| format!("fewest by client and daemon in {} I/Os: {fewest:?}", 4 * ROUND))
}
