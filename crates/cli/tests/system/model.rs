//! Random operations by several processes give what they give on a plain file.
//!
//! Every step runs twice: through Byway, and through std on a twin that Byway never sees. So the
//! reference is the kernel itself, error numbers included.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use libc::{O_APPEND, O_CREAT, O_DSYNC, O_EXCL, O_TRUNC};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

tests![
    matches_a_plain_file(ext4),
    matches_a_plain_file(xfs),
    matches_a_plain_file(ext4_on_disk),
    matches_a_plain_file(small_blocks_on_a_partition),
    matches_a_plain_file(large_sectors_through_the_device),
    matches_a_plain_file(given),
    matches_with_default_options(ext4),
    matches_with_default_options(xfs_on_disk),
];

fn small_blocks_on_a_partition() -> Spec {
    ext4().mkfs("-b 1024").on_partition()
}

fn large_sectors_through_the_device() -> Spec {
    xfs().sector(4096).on_disk().cached()
}

const FILES: usize = 2;
const START_LEN: u64 = 96 * KIB;
/// Processes below this number use Byway; the one with this number does not.
const OUTSIDER: usize = 2;

/// A process and one of its slots.
type Place = (usize, usize);

#[derive(Clone, Debug)]
enum Step {
    Apply(Place, Op),
    Open(Place, usize, Flags),
    Close(Place),
    /// The outsider closes what it holds, and the rest ask for the direct route.
    AskForDirect,
    Rename(usize, usize),
    Unlink(usize),
    Visit(usize, Visit),
    KillClient(usize),
    /// A client is killed with a deep queue of writes, and `heir` then overwrites the same bytes.
    KillWriter {
        who: usize,
        file: usize,
        heir: usize,
        /// Whether the heir opens the file before the death.
        heir_is_early: bool,
    },
    RestartDaemon {
        gracefully: bool,
    },
    Pause,
}

/// What another program does to a file in passing.
#[derive(Clone, Debug)]
enum Visit {
    Read,
    Write(u64, Fill),
    Truncate(u64),
    WriteMapped(u64, Fill),
    Defragment,
}

/// Up to `limit`, and often at or beside the edge of a sector or block.
pub fn near_edges(limit: u64) -> impl Strategy<Value = u64> {
    let units = select(&[1, 512, 4096][..]);
    let nudges = select(&[0, 0, 0, 1, -1][..]);
    (0..limit, units, nudges)
        .prop_map(|(n, unit, nudge)| (n - n % unit).saturating_add_signed(nudge))
}

pub fn offset() -> impl Strategy<Value = u64> {
    near_edges(START_LEN + 32 * KIB)
}

fn len() -> impl Strategy<Value = u64> {
    prop_oneof![3 => 0..700_u64, 3 => near_edges(13 * KIB), 1 => near_edges(150 * KIB)]
}

pub fn fill() -> impl Strategy<Value = Fill> {
    (any::<u32>().no_shrink(), len()).prop_map(|(seed, len)| Fill { seed: seed.into(), len })
}

fn fallocate() -> impl Strategy<Value = Op> {
    use libc::{
        FALLOC_FL_COLLAPSE_RANGE as COLLAPSE, FALLOC_FL_INSERT_RANGE as INSERT,
        FALLOC_FL_KEEP_SIZE as KEEP, FALLOC_FL_PUNCH_HOLE as PUNCH, FALLOC_FL_ZERO_RANGE as ZERO,
    };
    let modes = vec![0, KEEP, PUNCH | KEEP, PUNCH, ZERO, ZERO | KEEP, COLLAPSE, INSERT];
    (select(modes), offset(), len()).prop_map(|(mode, offset, len)| match mode {
        COLLAPSE | INSERT => Op::Fallocate { mode, offset: offset & !4095, len: len & !4095 },
        _ => Op::Fallocate { mode, offset, len },
    })
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        10 => (offset(), len()).prop_map(|(offset, len)| Op::ReadAt { offset, len }),
        12 => (offset(), fill()).prop_map(|(offset, fill)| Op::WriteAt { offset, fill }),
        4 => Just(Op::ReadAll),
        5 => Just(Op::Reread(64)),
        2 => len().prop_map(Op::Read),
        3 => fill().prop_map(Op::Write),
        1 => vec(len(), 0..4).prop_map(Op::ReadVectored),
        1 => vec(fill(), 0..4).prop_map(Op::WriteVectored),
        1 => offset().prop_map(Op::SeekTo),
        1 => (-9000..9000_i64).prop_map(Op::SeekBy),
        1 => (-9000..100_i64).prop_map(Op::SeekFromEnd),
        3 => offset().prop_map(Op::SetLen),
        3 => fallocate(),
        1 => offset().prop_map(Op::PreallocateWritten),
        2 => select(vec![Op::SyncData, Op::SyncAll]),
        2 => select(vec![Op::Len, Op::Clone]),
    ]
}

fn flags() -> impl Strategy<Value = Flags> {
    let access = select(vec![Flags::BOTH, Flags::BOTH, Flags::BOTH, Flags::READ, Flags::WRITE]);
    let more = vec![0, O_CREAT, O_CREAT, O_APPEND, O_DSYNC, O_CREAT | O_TRUNC, O_CREAT | O_EXCL];
    (access, select(more)).prop_map(|(access, more)| access.with(more))
}

fn step() -> impl Strategy<Value = Step> {
    let place = || (select(&[0, 0, 0, 1, 1, 1, OUTSIDER][..]), 0..FILES);
    let visit = prop_oneof![
        8 => Just(Visit::Read),
        4 => (offset(), fill()).prop_map(|(offset, fill)| Visit::Write(offset, fill)),
        4 => offset().prop_map(Visit::Truncate),
        4 => (offset(), fill()).prop_map(|(offset, fill)| Visit::WriteMapped(offset, fill)),
        1 => Just(Visit::Defragment),
    ];
    prop_oneof![
        300 => (place(), op()).prop_map(|(place, op)| Step::Apply(place, op)),
        25 => (place(), 0..FILES, flags()).prop_map(|(at, file, flags)| Step::Open(at, file, flags)),
        3 => place().prop_map(Step::Close),
        40 => Just(Step::AskForDirect),
        3 => (0..FILES, 0..FILES).prop_map(|(from, to)| Step::Rename(from, to)),
        2 => (0..FILES).prop_map(Step::Unlink),
        30 => (0..FILES, visit).prop_map(|(file, visit)| Step::Visit(file, visit)),
        1 => (0..OUTSIDER).prop_map(Step::KillClient),
        2 => (0..OUTSIDER, 0..FILES, any::<[bool; 2]>()).prop_map(|(who, file, [by_outsider, heir_is_early])| {
            let heir = if by_outsider { OUTSIDER } else { 1 - who };
            Step::KillWriter { who, file, heir, heir_is_early }
        }),
        1 => any::<bool>().prop_map(|gracefully| Step::RestartDaemon { gracefully }),
        1 => Just(Step::Pause),
    ]
}

fn matches_a_plain_file(spec: Spec) -> Result<()> {
    run_cases(spec, Api::Byway, 300)
}

/// Files start local, and the cost model, recalls and queues move them to and fro.
fn matches_with_default_options(spec: Spec) -> Result<()> {
    run_cases(spec, Api::BywayByDefault, 150)
}

fn run_cases(spec: Spec, api: Api, cases: u32) -> Result<()> {
    let rig = Rig::on(spec)?;
    rustix::process::umask(rustix::fs::Mode::empty());
    let mut world = World {
        rig,
        api,
        processes: Vec::new(),
        twins: HashMap::new(),
        direct: 0,
        asked: 0,
        hits: 0,
    };
    world.processes = (0..=OUTSIDER).map(|who| world.spawn(who)).collect::<Result<_>>()?;
    check(cases, vec(step(), 1..100), |steps| {
        world.reset()?;
        for (number, step) in steps.iter().enumerate() {
            world.step(step).with_context(|| format!("step {number}, {step:?}"))?;
        }
        world.compare_everything()
    })?;
    let World { rig, processes, twins, direct, asked, hits, .. } = world;
    let one_in = if api == Api::Byway { 2 } else { 10 };
    ensure!(direct * one_in > asked, "files were direct only {direct} times of {asked}");
    // Hits are reported some hundreds at a time, which a few cases, or a few direct files, may not reach.
    ensure!(hits > 0 || asked < 200 || api != Api::Byway, "no read hit the read cache");
    drop((processes, twins));
    rig.check().map(drop)
}

struct World {
    rig: Rig,
    api: Api,
    processes: Vec<Client>,
    twins: HashMap<Place, Handle>,
    /// How often a file was on the direct route when `asked`, lest the test prove nothing.
    direct: u64,
    asked: u64,
    /// The most hits in the read cache that any one daemon has counted.
    hits: u64,
}

impl World {
    fn spawn(&self, who: usize) -> Result<Client> {
        let user = Who::User(1001 + who as u32);
        let api = if who == OUTSIDER { Api::Std } else { self.api };
        Client::spawn(api, user, self.rig.daemon.socket())
    }

    /// A file and its twin.
    fn paths(&self, file: usize) -> [PathBuf; 2] {
        ["real", "twin"].map(|side| self.rig.volume.path(&format!("{side}/{file}")))
    }

    fn reset(&mut self) -> Result<()> {
        for place in self.open_places() {
            self.step(&Step::Close(place))?;
        }
        let runtime = self.rig.daemon.connect()?;
        runtime.resume(self.rig.volume.dir())?;
        self.hits = self.hits.max(runtime.status()?.cache.hits);
        for side in ["real", "twin"] {
            let _ = fs::remove_dir_all(self.rig.volume.path(side));
            fs::create_dir(self.rig.volume.path(side))?;
        }
        for file in 0..FILES {
            for path in self.paths(file) {
                fs::write(path, bytes(file as u64, START_LEN))?;
            }
            for who in 0..OUTSIDER {
                self.step(&Step::Open((who, file), file, Flags::BOTH))?;
            }
            if self.api == Api::Byway {
                self.processes[0].await_direct(file)?;
            }
        }
        Ok(())
    }

    fn open_places(&self) -> Vec<Place> {
        let mut places: Vec<_> = self.twins.keys().copied().collect();
        places.sort_unstable();
        places
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        match *step {
            Step::Apply((who, slot), ref op) => {
                if let Some(twin) = self.twins.get_mut(&(who, slot)) {
                    let got = self.processes[who].try_apply(slot, op.clone())?;
                    agree(got, outcome(twin.apply(op)))?;
                }
            }
            Step::Open((who, slot), file, flags) => {
                let [real, twin] = self.paths(file);
                self.twins.remove(&(who, slot));
                let expected = Handle::open(None, &twin, flags).map(|handle| {
                    self.twins.insert((who, slot), handle);
                    Reply::Done
                });
                agree(self.processes[who].try_open(slot, &real, flags)?, outcome(expected))?;
            }
            Step::Close((who, slot)) => {
                self.twins.remove(&(who, slot));
                self.processes[who].close(slot)?;
            }
            Step::AskForDirect => {
                for (who, slot) in self.open_places().into_iter().rev() {
                    if who == OUTSIDER {
                        self.step(&Step::Close((who, slot)))?;
                    } else {
                        self.processes[who].invite_direct(slot)?;
                        let route = self.processes[who].apply(slot, Op::IsDirect)?;
                        self.direct += u64::from(route == Reply::Number(1));
                        self.asked += 1;
                    }
                }
            }
            Step::Rename(from, to) => {
                let ([real, twin], [new_real, new_twin]) = (self.paths(from), self.paths(to));
                ensure!(fs::rename(real, new_real).is_ok() == fs::rename(twin, new_twin).is_ok());
            }
            Step::Unlink(file) => {
                let [real, twin] = self.paths(file).map(fs::remove_file);
                ensure!(real.is_ok() == twin.is_ok());
            }
            Step::Visit(file, ref visit) => {
                let [real, twin] = self.paths(file).map(|path| outcome(self.visit(&path, visit)));
                agree(real, twin)?;
            }
            Step::KillClient(who) => {
                count(CUTS_AND_KILLS, "clients killed", 1);
                self.twins.retain(|place, _| place.0 != who);
                self.processes[who] = self.spawn(who)?;
            }
            Step::KillWriter { who, file, heir, heir_is_early } => {
                let open = |who| Step::Open((who, FILES), file, Flags::BOTH.with(O_CREAT));
                let fill = Fill { seed: 7, len: START_LEN + 32 * KIB };
                self.step(&open(who))?;
                if heir_is_early {
                    self.step(&open(heir))?;
                }
                self.processes[who].flood(FILES, fill.len, 0xDD)?;
                self.processes[who].kill()?;
                if !heir_is_early {
                    self.step(&open(heir))?;
                }
                self.step(&Step::Apply((heir, FILES), Op::WriteAt { offset: 0, fill }))?;
                self.step(&Step::KillClient(who))?;
            }
            Step::RestartDaemon { .. } if !self.rig.daemon.is_ours() => {}
            Step::RestartDaemon { gracefully } => {
                let daemon = &mut self.rig.daemon;
                if gracefully {
                    daemon.stop()?
                } else {
                    count(CUTS_AND_KILLS, "daemons killed", 1);
                    daemon.kill()?
                }
                daemon.start()?;
            }
            Step::Pause => self.rig.daemon.connect()?.pause(self.rig.volume.dir())?,
        }
        Ok(())
    }

    fn visit(&self, path: &Path, visit: &Visit) -> std::io::Result<Reply> {
        let open = || File::options().read(true).write(true).open(path);
        match *visit {
            Visit::Read => return fs::read(path).map(Reply::Data),
            Visit::Write(offset, fill) => open()?.write_all_at(&fill.bytes(), offset)?,
            Visit::Truncate(len) => sys::truncate(path, len)?,
            Visit::WriteMapped(offset, fill) => {
                let file = open()?;
                let len = file.metadata()?.len();
                let mapping = sys::Mapping::new(file, len as usize)?;
                if offset + fill.len <= len {
                    mapping.write(offset as usize, &fill.bytes());
                }
                return Ok(Reply::Data(mapping.read()));
            }
            Visit::Defragment if self.rig.volume.fs() == Fs::Xfs => {}
            Visit::Defragment => drop(Command::new("e4defrag").arg(path).output()?),
        }
        Ok(Reply::Done)
    }

    fn compare_everything(&mut self) -> Result<()> {
        for place in self.open_places() {
            let step = Step::Apply(place, Op::ReadAll);
            self.step(&step).with_context(|| format!("at the end, {step:?}"))?;
        }
        for file in 0..FILES {
            self.step(&Step::Visit(file, Visit::Read)).context("at the end, through the cache")?;
            if let [Ok(real), Ok(twin)] = self.paths(file).map(|path| stored(&path)) {
                same(&real, &twin).context("at the end, on the medium")?;
            }
        }
        Ok(())
    }
}

fn agree(got: Outcome, expected: Outcome) -> Result<()> {
    count(VERIFIED, "steps of the model, against a plain file", 1);
    if let (Ok(Reply::Data(got)), Ok(Reply::Data(expected))) = (&got, &expected) {
        return same(got, expected);
    }
    ensure!(got == expected, "got {got:?}, expected {expected:?}");
    Ok(())
}
