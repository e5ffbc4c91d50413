//! Whenever the power fails, synced data is there and the file system is sound.
//!
//! A workload runs once on the recorder, which notes how far its log had come before and after each
//! step. The power is then cut, after the fact, at several points of that log.

use std::fs::{self, File};
use std::time::Duration;

use libc::{FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, O_DSYNC, O_SYNC};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::model::{fill, offset};
use crate::support::recorder::Recorder;
use crate::support::*;

tests![
    synced_writes_survive_power_loss(ext4_on_disk),
    synced_writes_survive_power_loss(xfs_on_disk),
    synced_writes_survive_power_loss(through_the_device),
    synced_writes_survive_with_default_options(ext4_on_disk),
    an_overwrite_and_sync_flushes_the_cache(ext4_on_disk),
    an_overwrite_and_sync_flushes_the_cache(xfs_on_disk),
    an_overwrite_and_sync_flushes_the_cache(through_the_device),
    the_recorder_loses_what_was_not_flushed,
];

const START_LEN: u64 = 96 * KIB;
/// How each client opens the file, by slot.
const OPENS: [i32; 3] = [0, O_DSYNC, O_SYNC];

#[derive(Clone, Debug)]
enum Step {
    Apply {
        who: usize,
        slot: usize,
        op: Op,
    },
    /// The daemon dies some microseconds into an operation.
    KillDaemonDuring {
        who: usize,
        op: Op,
        micros: u64,
    },
    KillClientDuring {
        who: usize,
        op: Op,
        micros: u64,
    },
    OutsiderWrites(u64, Fill),
    /// Both clients ask for the direct route.
    AskForDirect,
}

fn step() -> impl Strategy<Value = Step> {
    let write = || (offset(), fill()).prop_map(|(offset, fill)| Op::WriteAt { offset, fill });
    let sync = || select(vec![Op::SyncData, Op::SyncAll]);
    let modes = select(&[0, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE][..]);
    let op = prop_oneof![
        10 => write(),
        5 => sync(),
        1 => offset().prop_map(Op::SetLen),
        1 => offset().prop_map(Op::PreallocateWritten),
        1 => (modes, offset(), 1..20_000_u64).prop_map(|(mode, offset, len)| Op::Fallocate { mode, offset, len }),
    ];
    let during = || (0..2_usize, prop_oneof![write(), sync()], 0..400_u64);
    prop_oneof![
        24 => (0..2_usize, op).prop_map(|(who, op)| Step::Apply { who, slot: 0, op }),
        4 => (0..2_usize, 1..OPENS.len(), write()).prop_map(|(who, slot, op)| Step::Apply { who, slot, op }),
        1 => during().prop_map(|(who, op, micros)| Step::KillDaemonDuring { who, op, micros }),
        1 => during().prop_map(|(who, op, micros)| Step::KillClientDuring { who, op, micros }),
        1 => (offset(), fill()).prop_map(|(offset, fill)| Step::OutsiderWrites(offset, fill)),
        4 => Just(Step::AskForDirect),
    ]
}

/// What the file may hold after a power cut: each byte, and the length, from any of `versions`.
#[derive(Clone)]
struct Promise {
    /// The position in the recorder's log from which it holds.
    from: usize,
    /// The last is what a reader sees.
    versions: Vec<Vec<u8>>,
}

impl Promise {
    fn is_kept_by(&self, found: &[u8]) -> Result<()> {
        let lens = || self.versions.iter().map(Vec::len);
        let (shortest, longest) = (lens().min().unwrap_or(0), lens().max().unwrap_or(0));
        let len = found.len();
        ensure!((shortest..=longest).contains(&len), "{len} bytes, not {shortest} to {longest}");
        for (start, sector) in (0..).step_by(512).zip(found.chunks(512)) {
            if self.versions.iter().any(|v| v.get(start..start + sector.len()) == Some(sector)) {
                continue;
            }
            for (at, byte) in (start..).zip(sector) {
                let known = self.versions.iter().any(|v| v.get(at).unwrap_or(&0) == byte);
                ensure!(known, "byte {at} is {byte:#04x}, which is stale or was never written");
            }
        }
        Ok(())
    }
}

fn change(file: &mut Vec<u8>, op: &Op) {
    let len = file.len();
    match *op {
        Op::WriteAt { offset, fill } => patch(file, offset, &fill.bytes()),
        Op::SetLen(new) => file.resize(new as usize, 0),
        Op::PreallocateWritten(new) => file.resize(len.max(new as usize), 0),
        Op::Fallocate { mode: 0, offset, len: more } => {
            file.resize(len.max((offset + more) as usize), 0)
        }
        Op::Fallocate { offset, len: hole, .. } => {
            file[len.min(offset as usize)..len.min((offset + hole) as usize)].fill(0);
        }
        _ => {}
    }
}

/// Runs steps on a recorded volume, and keeps the promise in force at each point.
struct Workload<'a> {
    clients: Vec<Client>,
    rig: Rig,
    api: Api,
    recorder: &'a mut Recorder,
    promises: Vec<Promise>,
}

impl<'a> Workload<'a> {
    fn start(recorder: &'a mut Recorder, api: Api) -> Result<Self> {
        let rig = Rig::serve(recorder.mount()?)?;
        let versions = vec![bytes(0, START_LEN)];
        rig.volume.file("file", &versions[0])?;
        rustix::fs::syncfs(File::open(rig.volume.dir())?)?;
        let promises = vec![Promise { from: recorder.progress()?.position, versions }];
        let mut workload = Self { clients: Vec::new(), rig, api, recorder, promises };
        workload.clients = vec![workload.new_client()?, workload.new_client()?];
        if api == Api::Byway {
            workload.clients[0].await_direct(0)?;
        }
        Ok(workload)
    }

    fn new_client(&self) -> Result<Client> {
        let mut client = Client::spawn(self.api, Who::User(1001), self.rig.daemon.socket())?;
        for (slot, more) in OPENS.into_iter().enumerate() {
            client.open(slot, &self.rig.volume.path("file"), Flags::BOTH.with(more))?;
        }
        Ok(client)
    }

    /// Revises the promise from now on.
    fn promise(&mut self, revise: impl FnOnce(&mut Vec<Vec<u8>>)) -> Result<()> {
        let mut versions = self.promises.last().expect("the first promise").versions.clone();
        revise(&mut versions);
        self.promises.push(Promise { from: self.recorder.progress()?.position, versions });
        Ok(())
    }

    fn begin(&mut self, op: &Op) -> Result<()> {
        self.promise(|versions| {
            let mut next = versions.last().expect("one version").clone();
            change(&mut next, op);
            versions.push(next);
        })
    }

    fn acknowledge(&mut self, who: usize, slot: usize, op: &Op) -> Result<()> {
        let outcome = self.clients[who].outcome()?;
        ensure!(outcome.is_ok(), "{outcome:?}");
        self.promise(|versions| match op {
            Op::SyncData | Op::SyncAll => drop(versions.drain(..versions.len() - 1)),
            // A synchronous write vouches for its own range only.
            _ if OPENS[slot] != 0 => versions.iter_mut().for_each(|version| change(version, op)),
            _ => {}
        })
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let path = self.rig.volume.path("file");
        match *step {
            Step::Apply { who, slot, ref op } => {
                self.begin(op)?;
                self.clients[who].start(slot, op.clone())?;
                self.acknowledge(who, slot, op)
            }
            Step::KillDaemonDuring { who, ref op, micros } => {
                self.begin(op)?;
                self.clients[who].start(0, op.clone())?;
                std::thread::sleep(Duration::from_micros(micros));
                self.rig.daemon.kill()?;
                count(CUTS_AND_KILLS, "daemons killed", 1);
                self.acknowledge(who, 0, op)?;
                self.rig.daemon.start()
            }
            Step::KillClientDuring { who, ref op, micros } => {
                self.begin(op)?;
                self.clients[who].start(0, op.clone())?;
                std::thread::sleep(Duration::from_micros(micros));
                let pid = self.clients.remove(who).pid();
                count(CUTS_AND_KILLS, "clients killed", 1);
                let rt = self.rig.daemon.connect()?;
                eventually("the daemon forgets the client", || {
                    Ok(rt.status()?.clients.iter().all(|client| client.pid != pid))
                })?;
                // The write may have happened in whole, in part or not at all.
                self.clients.insert(who, self.new_client()?);
                let seen = self.clients[who].read_all(0)?;
                self.promises.last().expect("one promise").is_kept_by(&seen)?;
                self.promise(|versions| versions.push(seen))
            }
            Step::OutsiderWrites(offset, fill) => {
                self.begin(&Op::WriteAt { offset, fill })?;
                Ok(File::options().write(true).open(path)?.write_all_at(&fill.bytes(), offset)?)
            }
            Step::AskForDirect => {
                let slots = || 0..OPENS.len();
                for client in &mut self.clients {
                    slots().try_for_each(|slot| client.invite_direct(slot))?;
                    client.apply(0, Op::IsDirect)?;
                }
                Ok(())
            }
        }
    }

    fn finish(self) -> Result<Vec<Promise>> {
        let Self { clients, rig: Rig { rt, daemon, volume }, promises, .. } = self;
        drop((clients, rt, daemon));
        volume.unmount()?;
        Ok(promises)
    }
}

/// Cuts the power at `at`, and holds the disk to the promise made by then.
fn survives(recorder: &mut Recorder, promises: &[Promise], at: usize, seed: u64) -> Result<()> {
    let promise = promises.iter().rfind(|promise| promise.from <= at).expect("the first promise");
    let mut volume = recorder.after_power_cut(at, seed)?;
    promise.is_kept_by(&fs::read(volume.path("file"))?)?;
    volume.check()?;
    count(CUTS_AND_KILLS, "power cuts under files", 1);
    volume.unmount()
}

fn synced_writes_survive_power_loss(spec: Spec) -> Result<()> {
    cut_the_power(&spec, Api::Byway, 40)
}

/// Files start local, and move to and fro.
fn synced_writes_survive_with_default_options(spec: Spec) -> Result<()> {
    cut_the_power(&spec, Api::BywayByDefault, 25)
}

fn cut_the_power(spec: &Spec, api: Api, cases: u32) -> Result<()> {
    let cut = (any::<Index>(), any::<bool>(), prop_oneof![Just(0), any::<u64>()]);
    check(cases, (vec(step(), 5..60), vec(cut, 5)), |(steps, cuts)| {
        let mut recorder = Recorder::start(spec.clone())?;
        let mut workload = Workload::start(&mut recorder, api)?;
        for step in &steps {
            workload.step(step).with_context(|| format!("{step:?}"))?;
        }
        let promises = workload.finish()?;
        let (first, last) = (promises[0].from, promises[promises.len() - 1].from);
        let syncs: Vec<_> = promises.iter().filter(|promise| promise.versions.len() == 1).collect();
        for (index, right_after_a_sync, seed) in cuts {
            let at = match right_after_a_sync {
                true => index.get(&syncs).from,
                false => first + index.index(last - first + 1),
            };
            survives(&mut recorder, &promises, at, seed)
                .with_context(|| format!("power cut at {at} of {first} to {last}, seed {seed}"))?;
        }
        Ok(())
    })
}

/// No metadata changes here, so no journal commit flushes the cache by the way.
fn an_overwrite_and_sync_flushes_the_cache(spec: Spec) -> Result<()> {
    let mut recorder = Recorder::start(spec)?;
    let mut workload = Workload::start(&mut recorder, Api::Byway)?;
    let mut cuts = Vec::new();
    for (seed, slot) in (1..).zip([0, 0, 1, 2]) {
        let op = Op::WriteAt { offset: 4096, fill: Fill { seed, len: 4096 } };
        workload.step(&Step::Apply { who: 0, slot, op })?;
        if slot == 0 {
            workload.step(&Step::Apply { who: 1, slot, op: Op::SyncData })?;
        }
        cuts.push(workload.recorder.progress()?.position);
    }
    let promises = workload.finish()?;
    cuts.into_iter().try_for_each(|at| survives(&mut recorder, &promises, at, 0))
}

fn the_recorder_loses_what_was_not_flushed() -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let mut workload = Workload::start(&mut recorder, Api::Byway)?;
    let op = Op::WriteAt { offset: 0, fill: Fill { seed: 1, len: START_LEN } };
    let before = workload.recorder.progress()?.position;
    workload.step(&Step::Apply { who: 0, slot: 0, op })?;
    let at = workload.recorder.progress()?.position;
    ensure!(at > before, "the direct write passed the recorder by");
    workload.finish()?;
    let volume = recorder.after_power_cut(before + 1, 0)?;
    same(&fs::read(volume.path("file"))?, &bytes(0, START_LEN))
}
