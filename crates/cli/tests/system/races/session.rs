//! Workers on a few files, and all that may happen to them meanwhile.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use rustix::fs::FallocateFlags;

use super::ledger::{Counter, FILES, Layout, Ledger, Transfer};
use super::worker::{self, Interface, Job};
use crate::support::*;

/// The test's own number in the ledger. The workers follow.
const TEST: u8 = 1;

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub interfaces: Vec<Interface>,
    /// If not, the cost model moves the workers' files.
    pub prefers_direct: bool,
    pub file_len: usize,
    pub cell_len: usize,
    pub write_one_in: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// An outsider opens a file, uses it and closes it.
    Visit(Use),
    /// The test's own Byway handle is used.
    Client(Use),
    KillWorker,
    KillDaemon,
    StopDaemon,
    Pause,
}

#[derive(Clone, Copy, Debug)]
pub enum Use {
    Read,
    /// Reads after a few milliseconds, in which the workers' writes take the file local.
    ReadLater,
    Write,
    /// For outsiders only.
    WriteMapped,
    Punch,
    /// Frees the last blocks, and makes the file as long as it was.
    Truncate,
    Sync,
}

struct Worker {
    interface: Interface,
    writer: u8,
    process: Child,
}

pub struct Session<'a> {
    workers: Vec<Worker>,
    files: Vec<Handle>,
    paths: Vec<PathBuf>,
    pub rig: &'a mut Rig,
    pub rng: Rng,
    setup: &'a Setup,
    ledger: Ledger,
    /// What `byway run` adds to the environment, once it has been asked.
    preload: Option<[(&'static str, PathBuf); 2]>,
    /// The daemon's counts that are already in the totals.
    counted: [u64; 3],
}

impl<'a> Session<'a> {
    pub fn start(rig: &'a mut Rig, setup: &'a Setup) -> Result<Self> {
        let (cells, cell_len) = (setup.file_len / setup.cell_len, setup.cell_len);
        let ledger = Ledger::create(Layout { path: scratch().join("ledger"), cells, cell_len })?;
        let create = |file: usize| {
            _ = fs::remove_file(rig.volume.path(&file.to_string()));
            rig.volume.file(&file.to_string(), &ledger.contents(file))
        };
        let paths = (0..FILES).map(create).collect::<Result<Vec<_>>>()?;
        let files = paths.iter().map(|path| rig.direct(path).map(Handle::Byway));
        let (files, counted) = (files.collect::<Result<_>>()?, served(rig)?);
        let (rng, workers) = (Rng::with_seed(setup.seed), Vec::new());
        let mut session =
            Self { workers, files, paths, rig, rng, setup, ledger, preload: None, counted };
        for (writer, interface) in (TEST + 1..).zip(&setup.interfaces) {
            let worker = session.spawn(*interface, writer)?;
            session.workers.push(worker);
        }
        session.await_progress().map(|()| session)
    }

    fn spawn(&mut self, interface: Interface, writer: u8) -> Result<Worker> {
        let prefers = Path::new(if self.setup.prefers_direct { "1" } else { "0" });
        let mut variables = vec![("BYWAY_SOCKET", self.rig.daemon.socket())];
        variables.push(("BYWAY_PREFER_DIRECT", prefers));
        let mut who = Who::User(1000 + u32::from(writer));
        if interface == Interface::Preload {
            let options =
                &["--assume-libc", "--eager"][..1 + usize::from(self.setup.prefers_direct)];
            let added = match &mut self.preload {
                Some(added) => added,
                none => none.insert(crate::preload::variables(self.rig, options)?),
            };
            variables.extend(added.iter().map(|(name, value)| (*name, value.as_path())));
            // A child changes its user behind libc's back.
            who = Who::Same;
        }
        let job = Job {
            interface,
            writer,
            seed: self.rng.u64(..),
            layout: self.ledger.layout.clone(),
            paths: self.paths.clone(),
            c_library: (interface == Interface::C).then(c_library::path).transpose()?,
            write_one_in: self.setup.write_one_in,
        };
        let mut process = Child::spawn_with(worker::work, who, &variables)?;
        process.send(&job)?;
        Ok(Worker { interface, writer, process })
    }

    /// Waits until each worker has verified another read, so that none hangs unseen.
    pub fn await_progress(&self) -> Result<()> {
        let reads =
            |worker: &Worker| self.ledger.counter(worker.writer, Counter::Reads).load(Relaxed);
        let before: Vec<_> = self.workers.iter().map(reads).collect();
        self.workers.iter().zip(before).try_for_each(|(worker, before)| {
            eventually(&format!("the worker of {} reads", worker.interface.name()), || {
                ensure!(!worker.process.is_ready()?, "it has failed");
                Ok(reads(worker) > before)
            })
        })
    }

    pub fn run(&mut self, event: Event) -> Result<()> {
        let file = self.rng.usize(..FILES);
        match event {
            Event::Visit(how) => {
                let was_direct = self.files[file].apply(&Op::IsDirect)? == Reply::Number(1);
                let mut outsider =
                    promptly(|| Ok(Handle::open(None, &self.paths[file], Flags::BOTH)?))?;
                count(REVOCATIONS, "under racing workers", was_direct.into());
                use_file(&self.ledger, &mut self.rng, &mut outsider, file, how)?;
            }
            Event::Client(how) => {
                use_file(&self.ledger, &mut self.rng, &mut self.files[file], file, how)?
            }
            Event::KillWorker => {
                self.await_progress()?;
                let index = self.rng.usize(..self.workers.len());
                let Worker { interface, writer, process } = self.workers.remove(index);
                process.kill()?;
                count(CUTS_AND_KILLS, "clients killed", 1);
                for mut transfer in self.ledger.abandoned_by(writer) {
                    let Handle::Byway(heir) = &self.files[transfer.file] else { unreachable!() };
                    transfer.apply(heir)?;
                    self.ledger.finish(&mut transfer)?;
                }
                let worker = self.spawn(interface, writer)?;
                self.workers.push(worker);
            }
            Event::KillDaemon | Event::StopDaemon => {
                self.count_routes()?;
                if let Event::KillDaemon = event {
                    self.rig.daemon.kill()?;
                    count(CUTS_AND_KILLS, "daemons killed", 1);
                } else {
                    self.rig.daemon.stop()?;
                }
                self.run(Event::Visit(Use::Write))?;
                self.await_progress()?;
                self.rig.daemon.start()?;
                self.counted = [0; _];
            }
            Event::Pause => {
                let runtime = self.rig.daemon.connect()?;
                runtime.pause(self.rig.volume.dir())?;
                self.await_progress()?;
                runtime.resume(self.rig.volume.dir())?;
            }
        }
        Ok(())
    }

    fn count_routes(&mut self) -> Result<()> {
        let (now, names) =
            (served(self.rig)?, ["cache hits", "direct commands", "relayed commands"]);
        for ((name, now), before) in names.into_iter().zip(now).zip(self.counted) {
            count(
                "served to racing workers, as the daemons counted",
                name,
                now.saturating_sub(before),
            );
        }
        self.counted = now;
        Ok(())
    }

    /// Stops the workers, and checks every byte through Byway and on the medium.
    pub fn finish(mut self) -> Result<()> {
        self.ledger.end();
        for Worker { interface, writer, mut process } in std::mem::take(&mut self.workers) {
            let name = interface.name();
            process.recv::<()>().with_context(|| format!("the worker of {name}"))?;
            process.finish()?;
            let total = |counter| self.ledger.counter(writer, counter).load(Relaxed);
            count(VERIFIED, &format!("racing workers' reads by {name}"), total(Counter::Reads));
            count(
                "racing workers' reads that overlapped a write",
                name,
                total(Counter::RacingReads),
            );
            count("racing workers' writes", name, total(Counter::Writes));
        }
        self.count_routes()?;
        for (file, path) in self.paths.iter().enumerate() {
            let expected = self.ledger.contents(file);
            let Reply::Data(found) = self.files[file].apply(&Op::ReadAll)? else { unreachable!() };
            same(&found, &expected).with_context(|| format!("file {file} at the end"))?;
            same(&stored(path)?, &expected)
                .with_context(|| format!("file {file} on the medium"))?;
        }
        Ok(())
    }
}

/// The daemon's counts of hits, direct commands and relayed commands.
pub fn served(rig: &Rig) -> Result<[u64; 3]> {
    let status = rig.daemon.connect()?.status()?;
    Ok([status.cache.hits, status.direct_ops, status.kernel_ops])
}

fn use_file(
    ledger: &Ledger,
    rng: &mut Rng,
    handle: &mut Handle,
    file: usize,
    how: Use,
) -> Result<()> {
    let (mut transfer, last) = (Transfer::default(), ledger.layout.cells);
    let cells = worker::cells(ledger, rng);
    let cells = if let Use::Truncate = how { last - cells.len()..last } else { cells };
    match how {
        Use::Sync => return Ok(handle.apply(&Op::SyncData).map(drop)?),
        Use::Read | Use::ReadLater => {
            if let Use::ReadLater = how {
                std::thread::sleep(Duration::from_micros(rng.u64(..4000)));
            }
            worker::begin_read(ledger, rng, &mut transfer, file, 1);
            count(VERIFIED, "reads beside racing workers", 1);
        }
        _ => {
            let is_zeros = matches!(how, Use::Punch | Use::Truncate);
            if ledger.begin_write(&mut transfer, TEST, file, cells, is_zeros) == 0 {
                return Ok(());
            }
        }
    }
    let (offset, len) = (transfer.offset, transfer.data().len() as u64);
    transfer.done = len as usize;
    match (how, handle) {
        (Use::Truncate, handle) if offset + len == ledger.file_len() as u64 => {
            handle.apply(&Op::SetLen(offset))?;
            handle.apply(&Op::SetLen(offset + len))?;
        }
        (Use::Punch, handle) => {
            let mode = (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE).bits() as i32;
            handle.apply(&Op::Fallocate { mode, offset, len })?;
        }
        (Use::WriteMapped, Handle::Std(file)) => {
            sys::Mapping::new(file, ledger.file_len())?.write(offset as usize, transfer.data());
        }
        (_, Handle::Std(file)) => transfer.apply(file)?,
        (_, Handle::Byway(file)) => transfer.apply(file)?,
    }
    ledger.finish(&mut transfer).map(drop)
}
