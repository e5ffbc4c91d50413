//! A served disk, with its fast path and its function, on a drive that loses power.

use std::fs;

use byway_nvme::spec::{Status, nvm};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::{Signal, kill_process};

use super::served::*;
use crate::support::recorder::Recorder;
use crate::support::*;

tests![flushed_writes_survive_the_snapshot_stays_and_the_legs_agree];

#[derive(Clone, Copy, Debug)]
enum Step {
    Work,
    WorkAndKillTheFunction,
    Flush,
}

/// The disk's contents from a position in the recorder's log, and whether they are all flushed there.
struct Version {
    from: usize,
    contents: Vec<u8>,
    is_flushed: bool,
}

fn flushed_writes_survive_the_snapshot_stays_and_the_legs_agree() -> Result<()> {
    let step = prop_oneof![3 => Just(Step::Work), 1 => Just(Step::WorkAndKillTheFunction), 2 => Just(Step::Flush)];
    let cut = (any::<Index>(), any::<bool>(), prop_oneof![Just(0), any::<u64>()]);
    check(3, (vec(step, 4..9), vec(cut, 4)), |(steps, cuts)| {
        let mut recorder = Recorder::start(ext4_on_disk().size(128 * MIB))?;
        let rig = Rig::serve(recorder.mount()?)?;
        let model = create(&rig, "qcow2")?;
        let snapshot = on(
            &rig,
            "byway disk snapshot create vm base >&2; byway disk mirror add vm copy >&2; sync -f .; cksum vm@base",
        )?;
        let versions = work(&rig, &mut recorder, model, &steps)?;
        let (first, last) = (versions[0].from, recorder.progress()?.position);
        let Rig { rt, daemon, volume } = rig;
        drop((rt, daemon));
        volume.unmount()?;

        let flushes: Vec<_> = versions.iter().filter(|version| version.is_flushed).collect();
        for (index, right_after_a_flush, seed) in cuts {
            let at = match right_after_a_flush {
                true => index.get(&flushes).from,
                false => first + index.index(last - first + 1),
            };
            let cut = recorder.after_power_cut(at, seed)?;
            // A mirror knows its disk by its path.
            mount_bind(cut.dir(), volume.dir())?;
            let recovery = r#"cksum vm@base; byway disk mirror resync vm >&2
                byway disk read vm > "$BYWAY_TEST_SCRATCH/found"; cmp copy "$BYWAY_TEST_SCRATCH/found""#;
            let sum = script(volume.dir(), &scratch().join("no daemon"), recovery);
            unmount(volume.dir(), UnmountFlags::empty())?;
            cut.unmount()?;
            let context = || format!("power cut at {at} of {first} to {last}, seed {seed}");
            ensure!(sum.with_context(context)? == snapshot, "the snapshot changed");
            is_allowed(&fs::read(scratch().join("found"))?, &versions, at).with_context(context)?;
            count(CUTS_AND_KILLS, "power cuts under routed disks", 1);
        }
        Ok(())
    })
}

fn work(
    rig: &Rig,
    recorder: &mut Recorder,
    model: Vec<u8>,
    steps: &[Step],
) -> Result<Vec<Version>> {
    let server = Server::start(rig, "")?;
    let mut host = server.host(model)?;
    let mut versions = Vec::new();
    for step in [Step::Flush].iter().chain(steps) {
        let before = recorder.progress()?.position;
        match step {
            Step::Work => host.work(1)?,
            Step::WorkAndKillTheFunction => {
                host.burst(|| Ok(kill_process(server.function()?, Signal::KILL)?))?;
                count(CUTS_AND_KILLS, "functions killed", 1);
            }
            Step::Flush => ensure!(host.one(nvm::FLUSH, 0, 0)? == Status::SUCCESS),
        }
        let is_flushed = matches!(step, Step::Flush);
        let from = if is_flushed { recorder.progress()?.position } else { before };
        versions.push(Version { from, contents: host.model.clone(), is_flushed });
    }
    server.stop().map(|()| versions)
}

/// Each sector must be as the last flush left it, or as a later write did.
fn is_allowed(found: &[u8], versions: &[Version], at: usize) -> Result<()> {
    let begun = &versions[..versions.partition_point(|version| version.from <= at)];
    let allowed =
        &begun[begun.iter().rposition(|version| version.is_flushed).context("no flush")?..];
    ensure!(found.len() as u64 == SIZE);
    for (start, sector) in (0..).step_by(512).zip(found.chunks(512)) {
        let is_known = allowed.iter().any(|version| &version.contents[start..][..512] == sector);
        ensure!(is_known, "the sector at {start} is stale or was never written");
    }
    Ok(())
}
