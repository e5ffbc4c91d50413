//! A failure of the medium reaches every client that it concerns, and retrying does not hide it.

use std::fs::File;
use std::path::PathBuf;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::near_edges;
use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    a_lost_write_fails_every_sync_until_reopened(ext4_on_disk),
    a_lost_write_fails_every_sync_until_reopened(xfs_on_disk),
    a_lost_write_fails_every_sync_until_reopened(through_the_device),
    an_error_that_an_outsider_took_still_reaches_the_writer(with_the_daemon),
    an_error_that_an_outsider_took_still_reaches_the_writer(without_the_daemon),
    a_failed_read_is_an_error_and_never_data(ext4_on_disk),
    a_failed_read_is_an_error_and_never_data(through_the_device),
];

const LEN: u64 = 64 * KIB;
const FAILING_BYTE: u8 = 0x66;
const EIO: Outcome = Err(libc::EIO);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    DirectWrite,
    Flush,
    /// An outsider holds the file, so the write is cached and fails only on its way to the medium.
    Writeback,
}

/// What may happen between a failure and the syncs that must report it.
#[derive(Clone, Copy, Debug)]
enum Event {
    Overwrite,
    Clone,
    OutsiderSyncs,
    ReturnToDirect,
    AnotherClientOpens,
    LeaveTheDaemon,
    RestartTheDaemon,
}

struct Fixture {
    clients: [Client; 2],
    rig: Rig,
    recorder: Recorder,
    path: PathBuf,
}

impl Fixture {
    /// Two clients, each with `data` open and direct in slot 0.
    fn new(spec: &Spec, data: &[u8]) -> Result<Self> {
        let recorder = Recorder::start(spec.clone())?;
        let rig = Rig::serve(recorder.mount()?)?;
        let path = rig.volume.file("file", data)?;
        let mut clients = [rig.client(Who::User(1001))?, rig.client(Who::User(1002))?];
        for client in &mut clients {
            client.open_direct(0, &path, Flags::BOTH)?;
        }
        Ok(Self { clients, rig, recorder, path })
    }

    fn fail(&mut self, failure: Failure, offset: u64, len: u64) -> Result<()> {
        let writer = &mut self.clients[0];
        let write = Op::Mark { offset, len, marker: FAILING_BYTE };
        // A failed journal commit would shut the file system down, so leave it nothing to commit.
        writer.apply(0, write_other(offset))?;
        writer.apply(0, Op::SyncAll)?;
        rustix::fs::syncfs(File::open(self.rig.volume.dir())?)?;
        let (outcome, _outsider) = match failure {
            Failure::DirectWrite => {
                self.recorder.inject(Fault::FailWrites { marker: FAILING_BYTE })?;
                let relayed = self.rig.rt.status()?.kernel_ops;
                let mut written = writer.try_apply(0, write)?;
                // Where the kernel refuses writes to a mounted device, it may have been cached.
                if self.rig.rt.status()?.kernel_ops > relayed {
                    written = written.and(writer.try_apply(0, Op::SyncData)?);
                }
                (written, None)
            }
            Failure::Flush => {
                writer.apply(0, write)?;
                self.recorder.inject(Fault::FailFlushes)?;
                (writer.try_apply(0, Op::SyncData)?, None)
            }
            Failure::Writeback => {
                let outsider = File::open(&self.path)?;
                self.recorder.inject(Fault::FailWrites { marker: FAILING_BYTE })?;
                let written = writer.try_apply(0, write)?;
                (written.and(writer.try_apply(0, Op::SyncData)?), Some(outsider))
            }
        };
        ensure!(self.recorder.heal()?.struck > 0, "the fault never struck");
        ensure!(outcome == EIO, "the writer got {outcome:?}");
        Ok(())
    }

    fn apply(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Overwrite => drop(self.clients[1].try_apply(0, write_other(0))?),
            Event::Clone => drop(self.clients[1].apply(0, Op::Clone)?),
            Event::LeaveTheDaemon => drop(self.clients[1].try_apply(0, Op::Touch)?),
            Event::RestartTheDaemon => self.rig.daemon.restart()?,
            Event::OutsiderSyncs => drop(File::open(&self.path)?.sync_all()),
            Event::ReturnToDirect => drop(self.clients[1].apply(0, Op::IsDirect)?),
            Event::AnotherClientOpens => drop(self.rig.open(&self.path)?.sync_data()),
        }
        Ok(())
    }
}

fn write_other(offset: u64) -> Op {
    Op::WriteAt { offset, fill: Fill { seed: 9, len: 4096 } }
}

fn a_lost_write_fails_every_sync_until_reopened(spec: Spec) -> Result<()> {
    use Event::*;
    let failure = select(&[Failure::DirectWrite, Failure::Flush, Failure::Writeback][..]);
    let events = select(
        &[
            Overwrite,
            Clone,
            OutsiderSyncs,
            ReturnToDirect,
            AnotherClientOpens,
            LeaveTheDaemon,
            RestartTheDaemon,
        ][..],
    );
    let range = (near_edges(LEN / 2), 1024..LEN / 4);
    let strategy = (failure, range, vec(events, 0..4), any::<bool>());
    check(24, strategy, |(failure, (offset, len), events, restart)| {
        let mut fixture = Fixture::new(&spec, &bytes(0, LEN))?;
        let bystander = fixture.rig.direct(&fixture.rig.volume.file("other", &bytes(1, LEN))?)?;
        fixture.fail(failure, offset, len)?;
        for event in events {
            fixture.apply(event)?;
        }
        for (round, op) in [Op::SyncData, Op::SyncAll, Op::SyncData].into_iter().enumerate() {
            if round == 2 && restart {
                fixture.rig.daemon.restart()?;
            }
            for (who, client) in fixture.clients.iter_mut().enumerate() {
                let outcome = client.try_apply(0, op.clone())?;
                ensure!(outcome == EIO, "sync {round} of client {who}: {outcome:?}");
            }
        }
        if failure != Failure::Flush {
            bystander.sync_data().context("a file that lost nothing")?;
        }
        let data = bytes(2, LEN);
        let client = &mut fixture.clients[0];
        client.open(0, &fixture.path, Flags::BOTH)?;
        client.apply(0, Op::WriteAt { offset: 0, fill: Fill { seed: 2, len: LEN } })?;
        client.apply(0, Op::SyncData).context("after reopening")?;
        same(&client.read_all(0)?, &data)
    })
}

fn with_the_daemon() -> bool {
    true
}

fn without_the_daemon() -> bool {
    false
}

/// Once one description has reported an error, the kernel hides it from those opened later. A change
/// of route opens one.
fn an_error_that_an_outsider_took_still_reaches_the_writer(daemon_runs: bool) -> Result<()> {
    let mut fixture = Fixture::new(&ext4_on_disk(), &bytes(0, LEN))?;
    fixture.clients[1].close(0)?;
    let (writer, outsider) = (&mut fixture.clients[0], File::open(&fixture.path)?);
    if !daemon_runs {
        fixture.rig.daemon.kill()?;
    }
    fixture.recorder.inject(Fault::FailWrites { marker: FAILING_BYTE })?;
    writer.apply(0, Op::Mark { offset: 0, len: 4096, marker: FAILING_BYTE })?;
    ensure!(outsider.sync_all().is_err());
    fixture.recorder.heal()?;
    drop(outsider);
    if daemon_runs {
        writer.try_apply(0, Op::Touch)?.ok();
    } else {
        fixture.rig.daemon.start()?;
    }
    writer.await_direct(0)?;
    ensure!(writer.try_apply(0, Op::SyncData)? == EIO);
    Ok(())
}

fn a_failed_read_is_an_error_and_never_data(spec: Spec) -> Result<()> {
    let bad = 16 * KIB..20 * KIB;
    let mut data = bytes(0, LEN);
    patch(&mut data, bad.start, &[FAILING_BYTE; 4096]);
    let mut fixture = Fixture::new(&spec, &data)?;
    check(200, (0..2_usize, near_edges(LEN / 2), 1..LEN / 4), |(who, offset, len)| {
        let read = Op::ReadAt { offset, len };
        let expected = &data[offset as usize..][..len as usize];
        let is_hit = offset < bad.end && bad.start < offset + len;
        fixture.recorder.inject(Fault::FailReads { marker: FAILING_BYTE })?;
        for _retry in 0..2 {
            match fixture.clients[who].try_apply(0, read.clone())? {
                // As with the kernel, the bytes before the bad block may come back alone.
                Ok(Reply::Data(got)) if is_hit => {
                    ensure!(!got.is_empty() && offset + got.len() as u64 <= bad.start, "no error");
                    same(&got, &expected[..got.len()])?;
                }
                Ok(Reply::Data(got)) => same(&got, expected)?,
                outcome => ensure!(is_hit && outcome == EIO, "{outcome:?}"),
            }
        }
        fixture.recorder.heal()?;
        ensure!(fixture.clients[who].apply(0, read)? == Reply::Data(expected.into()));
        Ok(())
    })?;
    fixture.clients[0].apply(0, Op::SyncData).map(drop).context("a failed read loses nothing")
}
