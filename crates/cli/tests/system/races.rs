//! No read is stale or foreign, while processes share files through every interface, outsiders
//! come and go, and clients and the daemon are killed.

mod disks;
mod ledger;
mod session;
mod worker;

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use self::session::{Event, Session, Setup, Use, served};
use self::worker::Interface;
use crate::support::*;

tests![
    every_interface_hits,
    among_writers(ext4),
    among_writers(xfs),
    among_writers(ext4_on_disk),
    in_a_small_cache(ext4),
    through_revocations(ext4),
    through_revocations(xfs),
    through_revocations(xfs_on_disk),
    through_kills(ext4),
    through_kills(xfs_on_disk),
];

/// Events, each with its weight.
type Mix<'a> = &'a [(u32, Event)];

const CHANGES: Mix = &[
    (8, Event::Client(Use::Write)),
    (4, Event::Client(Use::Punch)),
    (2, Event::Client(Use::Truncate)),
    (2, Event::Client(Use::Sync)),
];
const VISITS: Mix = &[
    (100, Event::Visit(Use::Read)),
    (1, Event::Visit(Use::ReadLater)),
    (12, Event::Visit(Use::Write)),
    (2, Event::Visit(Use::WriteMapped)),
    (3, Event::Visit(Use::Punch)),
    (2, Event::Visit(Use::Truncate)),
];
const KILLS: Mix =
    &[(60, Event::KillWorker), (8, Event::KillDaemon), (2, Event::StopDaemon), (4, Event::Pause)];

/// What a test's sessions are like.
struct Scenario<'a> {
    workers: usize,
    file_len: std::ops::Range<usize>,
    /// A worker writes once in 2 to one of these powers of transfers.
    write_rarity: std::ops::Range<u32>,
    mixes: &'a [Mix<'a>],
    events: u32,
    /// The time from one event to the next.
    gap: Duration,
}

const QUIET: Scenario = Scenario {
    workers: 2,
    file_len: 64 << 10..512 << 10,
    write_rarity: 6..14,
    mixes: &[CHANGES, &[(1, Event::Visit(Use::Write))]],
    events: 20,
    gap: Duration::from_millis(20),
};

fn among_writers(spec: Spec) -> Result<()> {
    play(Rig::on(spec)?, &QUIET)
}

fn in_a_small_cache(spec: Spec) -> Result<()> {
    let rig = crate::read_cache::serve(spec, &["--cache-size=4MiB"])?;
    play(rig, &Scenario { file_len: 1 << 20..4 << 20, ..QUIET })
}

fn through_revocations(spec: Spec) -> Result<()> {
    let (mixes, write_rarity) = (&[VISITS, VISITS, VISITS, CHANGES], 5..12);
    let scenario = Scenario { mixes, write_rarity, events: 500, gap: Duration::ZERO, ..QUIET };
    play(Rig::on(spec)?, &scenario)
}

fn through_kills(spec: Spec) -> Result<()> {
    let (mixes, gap) = (&[KILLS, KILLS, VISITS, CHANGES], Duration::from_millis(2));
    play(
        Rig::on(spec)?,
        &Scenario { workers: 3, write_rarity: 1..8, mixes, events: 40, gap, ..QUIET },
    )
}

fn play(mut rig: Rig, scenario: &Scenario) -> Result<()> {
    let setups = (
        any::<u64>(),
        vec(select(&Interface::ALL[..]), scenario.workers),
        prop::bool::weighted(0.7),
        scenario.file_len.clone(),
        // Cells of 1,000 bytes share sectors with their neighbours.
        select(&[512, 1000, 4096][..]),
        scenario.write_rarity.clone(),
    );
    let setups =
        setups.prop_map(|(seed, interfaces, prefers_direct, file_len, cell_len, rarity)| Setup {
            seed,
            interfaces,
            prefers_direct,
            file_len,
            cell_len,
            write_one_in: 1 << rarity,
        });
    let weighted = scenario.mixes.iter().copied().flatten();
    let events: Vec<_> =
        weighted.flat_map(|(weight, event)| vec![*event; *weight as usize]).collect();
    check(1, setups.no_shrink(), |setup| {
        let mut session = Session::start(&mut rig, &setup)?;
        for number in 0..scenario.events {
            std::thread::sleep(scenario.gap);
            let event = events[session.rng.usize(..events.len())];
            session.run(event).with_context(|| format!("event {number}, {event:?}"))?;
        }
        session.finish()
    })?;
    rig.check().map(drop)
}

fn every_interface_hits() -> Result<()> {
    let mut rig = Rig::new()?;
    for interface in Interface::ALL.into_iter().filter(|it| *it != Interface::Unbuffered) {
        let setup = Setup {
            seed: 1,
            interfaces: vec![interface],
            prefers_direct: true,
            file_len: 64 << 10,
            cell_len: 1000,
            write_one_in: 1000,
        };
        let [before, ..] = served(&rig)?;
        let session = Session::start(&mut rig, &setup)?;
        eventually(&format!("reads by {} hit", interface.name()), || {
            session.await_progress()?;
            Ok(served(session.rig)?[0] > before + 2000)
        })?;
        session.finish()?;
    }
    Ok(())
}
