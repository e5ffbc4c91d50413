//! A random workload: everything about it follows from a seed.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::Scale;
use super::comparison::Checksum;
use super::file::{Ended, File, Job, MAX_LEN, Mode, on_threads};
use super::setup::{Contents, Neighbour, Start};
use crate::{Backing, KIB, MIB, size_name};

/// What the operations of one phase are like.
#[derive(Clone, Debug, PartialEq)]
struct Phase {
    /// The longest operation.
    len: u64,
    /// Every operation is `len` long, at a multiple of it. Otherwise both are arbitrary.
    is_aligned: bool,
    write_percent: u8,
    /// Of the first thread's writes. The other threads never grow the file.
    append_percent: u8,
    /// Appends leave holes between them.
    leaves_gaps: bool,
    writes_per_sync: Option<u64>,
    locality: Locality,
    threads: u64,
    /// Each thread opens the file for so many operations. Otherwise all share one handle, which
    /// lasts until a phase that has this.
    ops_per_open: Option<u64>,
    think: Think,
    /// Its share of the time, against the other phases'.
    weight: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Locality {
    Forwards,
    Backwards,
    Uniform,
    /// Nine operations in ten go to a fiftieth of the file.
    HotSet,
    /// Runs of sixteen operations, each from a random place.
    Runs,
}

/// What a thread does between operations. It counts towards the time of both sides.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Think {
    Not,
    Computes {
        micros: u64,
    },
    /// For a millisecond.
    Sleeps {
        every: u64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    seed: u64,
    pub backing: Backing,
    pub start: Start,
    /// How long the baseline should take.
    pub duration: Duration,
    /// The most that the file grows by; further appends become overwrites.
    max_growth: u64,
    phases: Vec<Phase>,
}

/// One of `choices`; repeating one makes it likelier.
fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Phase {
    fn random(random: &mut Rng, size: u64, may_write: bool) -> Self {
        use Locality::*;
        let threads = pick(random, &[1, 1, 1, 1, 2, 4, 8]);
        let lens =
            [16, 100, 512, 512, 2 * KIB, 4 * KIB, 4 * KIB, 16 * KIB, 128 * KIB, MAX_LEN as u64];
        let computes = Think::Computes { micros: pick(random, &[1, 5, 50]) };
        let sleeps = Think::Sleeps { every: pick(random, &[1, 30, 1000]) };
        Self {
            len: pick(random, &lens).min(size / threads / 2),
            is_aligned: random.u8(..3) > 0,
            write_percent: if may_write { pick(random, &[0, 1, 10, 50, 90, 100]) } else { 0 },
            append_percent: pick(random, &[0, 0, 0, 5, 50, 100]),
            leaves_gaps: random.u8(..4) == 0,
            writes_per_sync: pick(random, &[None, None, None, Some(1), Some(30), Some(1000)]),
            locality: pick(random, &[Forwards, Backwards, Uniform, Uniform, HotSet, Runs]),
            threads,
            ops_per_open: (random.u8(..3) == 0).then(|| pick(random, &[1, 10, 300, 3000, 30_000])),
            think: pick(
                random,
                &[Think::Not, Think::Not, Think::Not, Think::Not, computes, sleeps],
            ),
            weight: random.u64(1..=4),
        }
    }

    /// A guess at an operation's nanoseconds under `std`. It only shares the time among phases.
    fn cost(&self) -> u64 {
        let writes = u64::from(self.write_percent);
        let syncs = self.writes_per_sync.map_or(0, |every| writes * 3000 / every);
        let opens = self.ops_per_open.map_or(0, |every| 2000 / every);
        let think = match self.think {
            Think::Not => 0,
            Think::Computes { micros } => micros * 1000,
            Think::Sleeps { every } => 1_000_000 / every / self.threads,
        };
        400 + self.len / 10 + writes * (10 + self.len / 500) + syncs + opens + think
    }
}

impl Workload {
    pub fn new(seed: u64, scale: Scale) -> Self {
        use Contents::*;
        // Neighbouring seeds would otherwise begin with related numbers.
        let random = &mut Rng::with_seed(Rng::with_seed(seed).u64(..));
        let may_write = random.u8(..3) > 0;
        // A file that changes is written anew for every run, so it is kept smaller.
        let size = scale.size((64 * KIB) << random.u32(..=if may_write { 10 } else { 12 }));
        let phases = pick(random, &[1, 1, 2, 3, 6]);
        let phases: Vec<_> = (0..phases).map(|_| Phase::random(random, size, may_write)).collect();
        let is_changed = phases.iter().any(|phase| phase.write_percent > 0);
        let start = Start {
            contents: if is_changed {
                pick(random, &[Data, Data, Data, Hole, Allocated])
            } else {
                Data
            },
            size,
            is_warm: random.u8(..4) > 0,
            is_changed,
            is_served: true,
            neighbour: match random.u8(..20) {
                0..4 => Neighbour::BusyCores,
                4 => Neighbour::StayingOutsider,
                5 => Neighbour::VisitingOutsider,
                _ => Neighbour::None,
            },
        };
        Self {
            seed,
            backing: pick(random, &[Backing::Ram, Backing::Disk]),
            start,
            duration: Duration::from_millis(random.u64(150..=330)).mul_f64(scale.work),
            max_growth: scale.size(128 * MIB),
            phases,
        }
    }

    /// Runs every phase. `job.count` is the microseconds of work to do, by [`Phase::cost`].
    pub fn run<F: File>(&self, job: &Job) -> Ended<F> {
        let mode = if self.start.is_changed { Mode::ReadWrite } else { Mode::Read };
        let weights: u64 = self.phases.iter().map(|phase| phase.weight).sum();
        let (mut checksum, mut seeds) = (Checksum::default(), Rng::with_seed(self.seed));
        let (mut shared, end) = (None, Mutex::new(job.size));
        for phase in &self.phases {
            shared = match (phase.ops_per_open, shared) {
                (Some(_), _) => None,
                (None, None) => Some(job.open::<F>(mode)?),
                (None, open) => open,
            };
            let ops = job.count * 1000 * phase.weight / weights / phase.cost() / phase.threads + 1;
            let (seed, size) = (seeds.u64(..), *end.lock().expect("no holder panics"));
            checksum.merge(on_threads(phase.threads, |index| {
                let random = Rng::with_seed(seed.wrapping_add(index)).fork();
                let mut thread = Thread::new(job, phase, index, size, random);
                thread.max_end = if index == 0 { job.size + self.max_growth } else { 0 };
                let per_open = phase.ops_per_open.unwrap_or(ops);
                for done in (0..ops).step_by(per_open as usize) {
                    let ops = done..ops.min(done + per_open);
                    match &shared {
                        Some(file) => thread.run(file, ops)?,
                        None => thread.run(&job.open::<F>(mode)?, ops)?,
                    }
                }
                if index == 0 {
                    *end.lock().expect("no holder panics") = thread.end;
                }
                Ok(thread.checksum)
            })?);
        }
        Ok((checksum, shared.map_or_else(|| job.open(mode), Ok)?))
    }
}

/// One thread's part in a phase.
struct Thread<'a> {
    job: &'a Job<'a>,
    phase: &'a Phase,
    random: Rng,
    /// In a phase with writes, threads keep to separate regions, so that what each reads does not
    /// depend on timing. The first thread has the last region, which its appends extend.
    region: Range<u64>,
    /// Where the last operation ended or, going backwards, began.
    position: u64,
    /// The file's size, if this thread is the one that grows it.
    end: u64,
    max_end: u64,
    writes: u64,
    buffer: Vec<u8>,
    checksum: Checksum,
}

impl<'a> Thread<'a> {
    fn new(job: &'a Job<'a>, phase: &'a Phase, index: u64, size: u64, random: Rng) -> Self {
        let boundary = |part| size * (phase.threads - part) / phase.threads;
        let own = boundary(index + 1)..boundary(index);
        Self {
            job,
            phase,
            random,
            position: own.start,
            region: if phase.write_percent > 0 { own } else { 0..size },
            end: size,
            max_end: 0,
            writes: 0,
            buffer: vec![0; phase.len as usize],
            checksum: Checksum::default(),
        }
    }

    fn run(&mut self, file: &impl File, ops: Range<u64>) -> Result<()> {
        let phase = self.phase;
        for number in ops {
            let len = if phase.is_aligned { phase.len } else { self.random.u64(1..=phase.len) };
            if self.random.u8(..100) < phase.write_percent {
                let offset = self.append(len).unwrap_or_else(|| self.offset(number, len));
                file.write_all_at(self.job.clients.payload(number, len as usize), offset)?;
                self.writes += 1;
                if phase.writes_per_sync.is_some_and(|every| self.writes.is_multiple_of(every)) {
                    file.sync_data()?;
                }
            } else {
                let offset = self.offset(number, len);
                file.read_exact_at(&mut self.buffer[..len as usize], offset)?;
                self.checksum.add(&self.buffer[..len as usize]);
            }
            match phase.think {
                Think::Computes { micros } => {
                    let until = Instant::now() + Duration::from_micros(micros);
                    while Instant::now() < until {}
                }
                Think::Sleeps { every } if number % every == 0 => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Think::Sleeps { .. } | Think::Not => {}
            }
        }
        Ok(())
    }

    /// The offset of the next write, if it is to grow the file.
    fn append(&mut self, len: u64) -> Option<u64> {
        let gap = if self.phase.leaves_gaps { self.random.u64(..4) * 4 * KIB } else { 0 };
        let offset = self.end + gap;
        (self.random.u8(..100) < self.phase.append_percent && offset + len <= self.max_end).then(
            || {
                (self.end, self.region.end) = (offset + len, offset + len);
                offset
            },
        )
    }

    /// The offset of `len` bytes inside the region.
    fn offset(&mut self, number: u64, len: u64) -> u64 {
        let align = if self.phase.is_aligned { len } else { 1 };
        let first = self.region.start.next_multiple_of(align);
        let last = (self.region.end - len) / align * align;
        let onwards = Some(self.position.next_multiple_of(align)).filter(|next| *next <= last);
        let is_hot = self.phase.locality == Locality::HotSet && self.random.u8(..10) > 0;
        let places = (last - first) / align / if is_hot { 50 } else { 1 };
        let offset = match self.phase.locality {
            Locality::Forwards => onwards.unwrap_or(first),
            Locality::Backwards => {
                let previous = self.position.checked_sub(len).map(|at| at / align * align);
                self.position = previous.filter(|at| *at >= first).unwrap_or(last);
                return self.position;
            }
            Locality::Runs if !number.is_multiple_of(16) => onwards.unwrap_or(first),
            _ => first + self.random.u64(..=places) * align,
        };
        self.position = offset + len;
        offset
    }
}

impl Display for Phase {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bound = if self.is_aligned { "" } else { "up to " };
        write!(f, "{bound}{} {:?}", size_name(self.len), self.locality)?;
        if self.write_percent > 0 {
            write!(f, ", {}% writes", self.write_percent)?;
            if self.append_percent > 0 {
                let gaps = if self.leaves_gaps { " with gaps" } else { "" };
                write!(f, " ({}% appends{gaps})", self.append_percent)?;
            }
            if let Some(every) = self.writes_per_sync {
                write!(f, ", sync every {every}")?;
            }
        }
        if self.threads > 1 {
            write!(f, ", {} threads", self.threads)?;
        }
        if let Some(every) = self.ops_per_open {
            write!(f, ", reopen every {every}")?;
        }
        match self.think {
            Think::Not => Ok(()),
            Think::Computes { micros } => write!(f, ", compute {micros} µs"),
            Think::Sleeps { every } => write!(f, ", sleep every {every}"),
        }
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Start { contents, size, is_warm, neighbour, .. } = self.start;
        let cache = if is_warm { "warm" } else { "cold" };
        write!(f, "{:?}, {} {contents:?}, {cache}", self.backing, size_name(size))?;
        if neighbour != Neighbour::None {
            write!(f, ", {neighbour:?}")?;
        }
        let phases: Vec<_> = self.phases.iter().map(Phase::to_string).collect();
        write!(f, ": {}", phases.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::super::comparison::Side;
    use super::super::file::Clients;
    use super::super::setup::Setup;
    use super::*;
    use crate::Meter;

    #[test]
    fn a_seed_fixes_every_byte_whatever_the_threads_do() {
        let clients = Clients::new([(); 2].map(|()| byway::Runtime::local())).unwrap();
        let scale = Scale { size: 0.002, work: 1.0 };
        let checksum = |seed| {
            let workload = Workload::new(seed, scale);
            let start = Start { neighbour: Neighbour::None, ..workload.start };
            let mut setup = Setup::new("/dev/shm".as_ref(), &clients, start).unwrap();
            let work = |job: &Job| job.run::<std::fs::File>(|job| workload.run(job));
            let run = setup.run(Side::Baseline, 500, &Meter::without_cpu(), work);
            run.unwrap_or_else(|error| panic!("seed {seed}, {workload}: {error:#}")).checksum
        };
        for seed in 0..100 {
            assert_eq!(checksum(seed), checksum(seed), "seed {seed}");
            assert_ne!(Workload::new(seed, scale).phases, Workload::new(seed + 1, scale).phases);
        }
    }
}
