//! Random locks by clients and an outsider, against the kernel's own on a twin of the file.

use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;

use byway::LockKind;
use byway_os::lock::{END, Lock, LockOp, Target, held_by};
use proptest::prelude::*;
use rustix::process::Signal;

use super::actor::{Actor, in_kernel};
use crate::support::*;

tests![match_the_kernels(ext4), match_the_kernels(xfs)];

const APIS: [Api; 4] = [Api::Byway, Api::Byway, Api::Byway, Api::Std];
const CLIENTS: usize = 3;
/// Ranges start and end within this many bytes, or have no end.
const BYTES: u64 = 8;

#[derive(Clone, Debug)]
enum Step {
    /// Opens the file first if need be, with these flags.
    Lock(usize, Flags, LockOp),
    Close(usize),
    Write(usize),
    /// Takes the file local.
    Touch(usize),
    Fork(usize),
    Kill(usize),
    /// An outsider opens the file, looks at every lock, and leaves.
    Visit,
    /// The outsider leaves, and the file must then become direct if its locks allow.
    AwaitDirect,
    /// The daemon ends by this signal and starts again, with a visit between, while the clients are stopped.
    Restart(Signal),
}

fn lock_ops() -> impl Strategy<Value = LockOp> {
    let kinds = || prop_oneof![3 => Just(LockKind::Shared), 2 => Just(LockKind::Exclusive)];
    let ranges = || {
        let end = |start, len| if start + len > BYTES { END } else { start + len };
        (0..BYTES, 1..4_u64).prop_map(move |(start, len)| Target::Bytes(start..end(start, len)))
    };
    let targets = || prop_oneof![1 => Just(Target::File), 2 => ranges()];
    prop_oneof![
        5 => (targets(), kinds()).prop_map(|(target, kind)| LockOp::Lock(Lock { target, kind })),
        2 => targets().prop_map(LockOp::Unlock),
        2 => (ranges(), kinds()).prop_map(|(target, kind)| LockOp::Query(Lock { target, kind })),
    ]
}

fn steps() -> impl Strategy<Value = Step> {
    let anyone = || prop_oneof![9 => 0..CLIENTS, 1 => Just(CLIENTS)];
    let flags =
        prop_oneof![6 => Just(Flags::BOTH), 2 => Just(Flags::READ), 1 => Just(Flags::WRITE)];
    prop_oneof![
        50 => (anyone(), flags, lock_ops()).prop_map(|(who, flags, op)| Step::Lock(who, flags, op)),
        8 => anyone().prop_map(Step::Close),
        4 => anyone().prop_map(Step::Write),
        2 => (0..CLIENTS).prop_map(Step::Touch),
        1 => (0..CLIENTS).prop_map(Step::Fork),
        3 => anyone().prop_map(Step::Kill),
        6 => Just(Step::Visit),
        16 => Just(Step::AwaitDirect),
        2 => prop_oneof![Just(Signal::KILL), Just(Signal::TERM)].prop_map(Step::Restart),
    ]
}

struct Party {
    actor: Actor,
    /// Its description of the twin, while it has the file open.
    twin: Option<fs::File>,
    has_forked: bool,
}

impl Party {
    fn locks(&self) -> Vec<Lock> {
        self.twin.iter().flat_map(|twin| held_by(twin.as_fd()).expect("only its locks")).collect()
    }
}

struct World<'r> {
    rig: &'r mut Rig,
    path: PathBuf,
    twin: PathBuf,
    parties: Vec<Party>,
    /// Operations on locks after which the file was still direct.
    direct_ops: &'r mut u32,
}

impl World<'_> {
    fn spawn(&self, who: usize) -> Result<Party> {
        let actor = Actor::spawn(APIS[who], self.rig, &self.path)?;
        Ok(Party { actor, twin: None, has_forked: false })
    }

    fn run(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Lock(who, flags, op) => self.lock(who, flags, &op)?,
            Step::Close(who) => self.close(who)?,
            Step::Write(who) | Step::Touch(who) if self.parties[who].twin.is_none() => {}
            Step::Write(who) => {
                let done =
                    self.parties[who].actor.apply(Op::Mark { offset: 0, len: 9, marker: 1 })?;
                ensure!(matches!(done, Ok(_) | Err(libc::EBADF)), "{done:?}");
            }
            Step::Touch(who) => ensure!(self.parties[who].actor.apply(Op::Touch)?.is_ok()),
            Step::Fork(who) => {
                self.parties[who].actor.fork()?;
                self.parties[who].has_forked = self.parties[who].twin.is_some();
            }
            Step::Kill(who) => self.kill(who)?,
            Step::Visit => self.visit()?,
            Step::AwaitDirect => self.await_direct()?,
            Step::Restart(signal) => {
                self.parties.iter().try_for_each(|party| party.actor.signal(Signal::STOP))?;
                match signal {
                    Signal::KILL => {
                        count(CUTS_AND_KILLS, "daemons killed", 1);
                        self.rig.daemon.kill()?
                    }
                    _ => self.rig.daemon.stop()?,
                }
                self.visit()?;
                self.rig.daemon.start()?;
                self.parties.iter().try_for_each(|party| party.actor.signal(Signal::CONT))?;
            }
        }
        Ok(())
    }

    fn lock(&mut self, who: usize, flags: Flags, op: &LockOp) -> Result<()> {
        let party = &mut self.parties[who];
        if party.twin.is_none() {
            party.actor.open(flags)?;
            let Handle::Std(twin) = Handle::open(None, &self.twin, flags)? else { unreachable!() };
            party.twin = Some(twin);
        }
        let found = party.actor.try_lock(op)?;
        let expected = in_kernel(party.twin.as_ref().expect("it is open"), op, false);
        match (&found, &expected, op) {
            // Any lock that conflicts will do.
            (Ok(Some(lock)), Ok(Some(_)), LockOp::Query(wanted)) => {
                let others = self.parties.iter().enumerate().filter(|(other, _)| *other != who);
                let is_held = others.flat_map(|(_, it)| it.locks()).any(|held| held == *lock);
                ensure!(is_held && conflict(lock, wanted), "found {lock:?}");
            }
            _ => ensure!(found == expected, "{found:?} where the kernel gives {expected:?}"),
        }
        count(VERIFIED, "operations on locks, against the kernel's", 1);
        let files = self.rig.rt.status().map(|status| status.files).unwrap_or_default();
        *self.direct_ops += u32::from(files.iter().any(|file| file.route.is_direct()));
        Ok(())
    }

    fn close(&mut self, who: usize) -> Result<()> {
        let party = &mut self.parties[who];
        (party.twin, party.has_forked) = (None, false);
        party.actor.close()
    }

    fn kill(&mut self, who: usize) -> Result<()> {
        let (pid, locks) = (self.parties[who].actor.pid(), self.parties[who].locks());
        self.parties[who].actor.kill()?;
        count(CUTS_AND_KILLS, "clients killed", 1);
        // Shared locks that were waiting in the gate for others' last until it has heard of the death.
        if locks.iter().all(|lock| lock.kind == LockKind::Shared) && self.holders().count() > 1 {
            let rt = self.rig.daemon.connect()?;
            eventually("the daemon has heard", || {
                Ok(rt.status()?.clients.iter().all(|client| client.pid != pid))
            })?;
        }
        self.parties[who] = self.spawn(who)?;
        Ok(())
    }

    fn holders(&self) -> impl Iterator<Item = &Party> {
        self.parties.iter().filter(|party| !party.locks().is_empty())
    }

    fn visit(&self) -> Result<()> {
        let look = |path| {
            let file = fs::File::options().read(true).write(true).open(path)?;
            let bytes = (0..=BYTES).map(|at| Target::Bytes(at..at + 1));
            let locks = bytes.chain([Target::File]).flat_map(|target| {
                [LockKind::Shared, LockKind::Exclusive]
                    .map(|kind| Lock { target: target.clone(), kind })
            });
            let is_free = |lock: Lock| in_kernel(&file, &LockOp::Lock(lock), false).is_ok();
            anyhow::Ok(locks.map(is_free).collect::<Vec<_>>())
        };
        let (found, expected) = (look(&self.path)?, look(&self.twin)?);
        ensure!(found == expected, "free: {found:?}, where the kernel has {expected:?}");
        Ok(())
    }

    fn await_direct(&mut self) -> Result<()> {
        self.close(CLIENTS)?;
        let is_shared = self.holders().flat_map(Party::locks).all(|it| it.kind == LockKind::Shared);
        if self.holders().any(|it| it.has_forked) || !(is_shared || self.holders().count() == 1) {
            return Ok(());
        }
        eventually("the file is direct", || {
            let mut open = self.parties.iter_mut().filter(|party| party.twin.is_some());
            open.try_fold(true, |all, party| Ok(party.actor.is_direct()? && all))
        })
    }
}

fn conflict(one: &Lock, other: &Lock) -> bool {
    let (Target::Bytes(a), Target::Bytes(b)) = (&one.target, &other.target) else { return false };
    a.start < b.end && b.start < a.end && [one.kind, other.kind].contains(&LockKind::Exclusive)
}

fn match_the_kernels(spec: Spec) -> Result<()> {
    let (mut rig, mut direct_ops) = (Rig::on(spec)?, 0);
    let (path, twin) = (rig.volume.file("file", &bytes(0, 9000))?, rig.volume.file("twin", b"")?);
    check(10, prop::collection::vec(steps(), 40..80), |steps| {
        let (path, twin, direct_ops) = (path.clone(), twin.clone(), &mut direct_ops);
        let mut world = World { rig: &mut rig, path, twin, parties: Vec::new(), direct_ops };
        world.parties = (0..APIS.len()).map(|who| world.spawn(who)).collect::<Result<_>>()?;
        for (index, step) in steps.into_iter().chain([Step::Visit]).enumerate() {
            world.run(step.clone()).with_context(|| format!("step {index}, {step:?}"))?;
        }
        Ok(())
    })?;
    println!("{direct_ops} operations on locks left the file direct");
    ensure!(direct_ops > 10, "the gate judged too few operations to have been tested");
    Ok(())
}
