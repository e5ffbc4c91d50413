//! What ordinary programs do with files, with Byway's default options, beside `std` on the same
//! volume. Byway cannot speed up most of it, and must not slow it down.

mod asynchronous;
mod c_library;
mod comparison;
mod file;
mod generated;
mod habits;
mod held_direct;
mod setup;
mod workload;

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use self::comparison::Comparison;
use self::file::Clients;
use self::setup::{Contents, Neighbour, Setup, Start, Work};
use crate::{Backing, Cell, GIB, KIB, Lab, MIB, Options, Site, Suite};

/// The least that Byway's speed should be, as a multiple of the baseline's.
const TARGET: f64 = 0.9;
const MEDIA: [(&str, Backing); 2] = [("ram", Backing::Ram), ("disk", Backing::Disk)];

/// One way of using files, and the state that it starts from.
#[derive(Clone, Copy)]
struct Habit {
    name: &'static str,
    /// With Byway's file, and with the baseline's.
    sides: [Work; 2],
    start: Start,
    /// Operations in a run, in RAM and on a disk.
    counts: [u64; 2],
}

/// A [`Habit`] of `count` operations, from a function that is generic over the two file types.
macro_rules! habit {
    ($name:literal, $run:expr, $count:expr, $ours:ty, $theirs:ty) => {
        Habit {
            name: $name,
            sides: [|job| job.run::<$ours>($run), |job| job.run::<$theirs>($run)],
            start: Start::default(),
            counts: [$count; 2],
        }
    };
}

/// The same from an async function.
macro_rules! async_habit {
    ($name:literal, $run:path, $count:expr, $ours:ty, $theirs:ty) => {
        habit!($name, |job| job.clients.executor.block_on($run(job)), $count, $ours, $theirs)
    };
}

impl Habit {
    /// It starts with `mib` mebibytes of `contents`, and leaves them as they are.
    fn reads(self, contents: Contents, mib: u64) -> Self {
        Self { start: Start { contents, size: mib * MIB, is_changed: false, ..self.start }, ..self }
    }

    /// It starts with `mib` mebibytes of `contents`, and changes them.
    fn changes(self, contents: Contents, mib: u64) -> Self {
        Self { start: Start { contents, size: mib * MIB, is_changed: true, ..self.start }, ..self }
    }

    fn cold(self) -> Self {
        Self { start: Start { is_warm: false, ..self.start }, ..self }
    }

    fn unserved(self) -> Self {
        Self { start: Start { is_served: false, ..self.start }, ..self }
    }

    fn beside(self, neighbour: Neighbour) -> Self {
        Self { start: Start { neighbour, ..self.start }, ..self }
    }

    fn on_disk(self, count: u64) -> Self {
        Self { counts: [self.counts[0], count], ..self }
    }
}

/// A habit that is given no contents starts in an empty folder.
#[rustfmt::skip]
fn file_habits() -> Vec<Habit> {
    use Contents::*;
    use Neighbour::*;
    use habits::*;
    macro_rules! of {
        ($($part:tt)*) => { habit!($($part)*, byway::File, std::fs::File) };
    }
    vec![
        of!("lines", lines, 2).reads(Text, 16),
        of!("small-files", small_files, 10_000).reads(SmallFiles, 2),
        of!("random-reads", random_reads::<_, 4096>, 30_000).reads(Data, 64),
        of!("four-threads", four_threads, 120_000).reads(Data, 64),
        of!("update-pages", update_pages, 10_000).changes(Data, 16),
        of!("log-read-back", log_read_back, 30_000),
        of!("holes", overwrites::<_, 200>, 10_000).changes(Hole, 64),
        of!("busy-machine", random_reads::<_, 4096>, 100_000).reads(Data, 64).beside(BusyCores),

        of!("small-files-unserved", small_files, 10_000).reads(SmallFiles, 2).unserved(),
        of!("small-files-cold", small_files, 500).reads(SmallFiles, 2).cold(),
        of!("many-open-files", many_open_files, 50_000).reads(SmallFiles, 2),
        of!("read-header", read_header, 10_000).reads(Data, 16),
        of!("read-to-end", read_to_end, 4).reads(Data, 16),
        of!("read-to-string", read_to_string, 4).reads(Text, 16),
        of!("stream", stream::<_, { 128 << 10 }>, 4).reads(Data, 64),
        of!("stream-cold", stream::<_, { 128 << 10 }>, 1).reads(Data, 64).cold(),
        of!("stream-unbuffered", stream::<_, 16>, 2).reads(Data, 1),
        of!("seek-then-read", seek_then_read, 50_000).reads(Data, 32),
        of!("random-reads-long", random_reads::<_, 512>, 300_000).reads(Data, 64),
        of!("random-reads-longer", random_reads::<_, 512>, 1_500_000).reads(Data, 64),
        of!("random-reads-cold", random_reads::<_, 4096>, 5000).on_disk(1000).reads(Data, 64).cold(),
        of!("fragmented", random_reads::<_, { 1 << 20 }>, 300).reads(Fragmented, 32),
        of!("fragmented-cold", stream::<_, { 1 << 20 }>, 1).reads(Fragmented, 32).cold(),
        of!("metadata", metadata, 100_000).reads(Data, 1),
        of!("lock-unlock", lock_unlock, 30_000).reads(Data, 1),
        of!("occasional", occasional, 3).changes(Data, 1),

        of!("copy", copy, 1).changes(Data, 32),
        of!("create-rename", create_rename::<_, false>, 1000).on_disk(300),
        of!("create-sync-rename", create_rename::<_, true>, 200).on_disk(50),
        of!("temporary-files", temporary_files, 500),
        of!("truncate-rewrite", truncate_rewrite, 500).on_disk(200),
        of!("new-file", new_file, 64),
        of!("buffered-writer", buffered_writer, 300_000),
        of!("append", append::<_, 100, false>, 50_000),
        of!("append-sync", append::<_, 100, true>, 300).on_disk(100),
        of!("append-readable", append_readable, 10_000),
        of!("append-followed", append_followed, 20_000),
        of!("write-ahead-log", write_ahead_log, 500).on_disk(150).changes(Data, 4),
        of!("write-ahead-log-long", write_ahead_log, 10_000).on_disk(1000).changes(Data, 4),
        of!("write-ahead-log-allocated", write_ahead_log, 300).on_disk(100).changes(Allocated, 4),
        of!("overwrites", overwrites::<_, 4096>, 20_000).changes(Data, 16),
        of!("overwrites-long", overwrites::<_, 4096>, 400_000).on_disk(100_000).changes(Data, 16),
        of!("update-pages-long", update_pages, 200_000).on_disk(50_000).changes(Data, 16),
        of!("small-overwrites", overwrites::<_, 64>, 30_000).changes(Data, 16),
        of!("grow-by-set-len", grow_by_set_len, 8000),
        of!("read-write-phases", read_write_phases, 100_000).changes(Data, 16),

        of!("two-clients", two_clients, 100_000).reads(Data, 32),
        of!("beside-idle-client", random_reads::<_, 4096>, 50_000).reads(Data, 32).beside(IdleClient),
        of!("beside-direct-client", random_reads::<_, 4096>, 50_000).reads(Data, 32).beside(DirectClient),
        of!("append-beside-client", append_readable, 10_000).changes(Data, 1).beside(IdleClient),
        of!("outsider-stays", random_reads::<_, 4096>, 50_000).reads(Data, 32).beside(StayingOutsider),
        of!("outsider-visits", random_reads::<_, 4096>, 150_000).reads(Data, 32).beside(VisitingOutsider),
        of!("update-outsider-visits", update_pages, 20_000).changes(Data, 16).beside(VisitingOutsider),
    ]
}

/// Each method of `std`'s that these habits use is one call of libc's.
fn c_habits() -> Vec<Habit> {
    use Contents::*;
    use habits::*;
    macro_rules! of {
        ($($part:tt)*) => { habit!($($part)*, c_library::CFile, std::fs::File) };
    }
    vec![
        of!("read-header", read_header, 10_000).reads(Data, 16),
        of!("stream", stream::<_, 4096>, 4).reads(Data, 32),
        of!("random-reads", random_reads::<_, 4096>, 30_000).reads(Data, 64),
        of!("random-reads-longer", random_reads::<_, 512>, 1_500_000).reads(Data, 64),
        of!("update-pages", update_pages, 10_000).changes(Data, 16),
        of!("log-read-back", log_read_back, 30_000),
    ]
}

fn tokio_habits() -> Vec<Habit> {
    use Contents::*;
    use asynchronous::*;
    macro_rules! streamed {
        ($($part:tt)*) => { async_habit!($($part)*, byway::tokio::File, tokio::fs::File) };
    }
    macro_rules! positional {
        ($($part:tt)*) => { async_habit!($($part)*, Arc<byway::tokio::File>, Arc<std::fs::File>) };
    }
    vec![
        streamed!("stream-reads", stream_reads, 1).reads(Data, 16),
        streamed!("stream-writes", stream_writes, 2000),
        streamed!("small-files", small_files, 500).reads(SmallFiles, 2),
        streamed!("create-files", create_files, 300),
        positional!("many-tasks", many_tasks, 10_000).reads(Data, 64),
        positional!("many-tasks-cold", many_tasks, 3000).reads(Data, 64).cold(),
        positional!("update-pages", update_pages, 1000).changes(Data, 16),
    ]
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Interface {
    File,
    Tokio,
    C,
}

pub(super) fn cells(suite: &mut Suite) {
    for (medium, backing) in MEDIA {
        for (part, interface, habits) in [
            ("file", Interface::File, file_habits()),
            ("tokio", Interface::Tokio, tokio_habits()),
            ("c", Interface::C, c_habits()),
        ] {
            for habit in habits {
                let name = format!("everyday/{medium}/{part}/{}", habit.name);
                suite.add(name, move |lab| cell(lab, backing, interface, habit));
            }
        }
        held_direct::cells(suite, medium, backing);
    }
    generated::cells(suite);
}

fn cell(lab: &mut Lab, backing: Backing, interface: Interface, habit: Habit) -> Result<Cell> {
    let (volume, scale) = (Volume::get(lab, backing)?, Scale::of(&lab.options));
    let names = match interface {
        Interface::File => ["File", "std::fs"],
        Interface::Tokio => ["tokio::File", "tokio::fs, or spawn_blocking"],
        Interface::C => {
            volume.clients.load_c(&volume.site.socket).map(|()| ["C library", "libc"])?
        }
    };
    let parent = match (habit.start.is_served, backing) {
        (true, _) => volume.site.dir.clone(),
        (false, Backing::Ram) => "/dev/shm".into(),
        (false, Backing::Disk) => lab.options.disk_dir.clone(),
    };
    let start = Start { size: scale.size(habit.start.size), ..habit.start };
    let count = scale.count(habit.counts[usize::from(backing == Backing::Disk)]);
    let mut setup = Setup::new(&parent, &volume.clients, start)?;
    let comparison = Comparison::new(move |side, meter| {
        setup.run(side, count, meter, habit.sides[side as usize])
    });
    Ok(comparison.add_to(Cell::on(&volume.site).keep(volume), names).target(TARGET))
}

/// Sizes follow `--file-size` and counts follow `--duration`, in proportion to their defaults.
#[derive(Clone, Copy)]
struct Scale {
    size: f64,
    work: f64,
}

impl Scale {
    fn of(options: &Options) -> Self {
        let usual = Options::default();
        Self {
            size: options.file_size as f64 / usual.file_size as f64,
            work: options.duration.div_duration_f64(usual.duration),
        }
    }

    /// Whole blocks, and enough of them for any habit.
    fn size(self, bytes: u64) -> u64 {
        ((bytes as f64 * self.size) as u64).max(64 * KIB).next_multiple_of(4 * KIB)
    }

    fn count(self, count: u64) -> u64 {
        (count as f64 * self.work).ceil() as u64
    }
}

/// A site that neighbouring cells share, and its clients.
struct Volume {
    clients: Arc<Clients>,
    site: Rc<Site>,
}

impl Volume {
    fn get(lab: &mut Lab, backing: Backing) -> Result<Rc<Self>> {
        lab.shared(&format!("everyday on {backing:?}"), |lab| {
            let scale = Scale::of(&lab.options);
            let site = lab.site(backing, scale.size(GIB / 2) + scale.count(GIB / 4))?;
            let second = byway::Runtime::connect(&site.socket)?;
            Ok(Self { clients: Clients::new([site.runtime.clone(), second])?, site })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::comparison::Side;
    use super::*;
    use crate::Meter;

    /// Runs both sides twice, with no daemon.
    fn compare(habit: Habit) -> Result<()> {
        let clients = Clients::new([(); 2].map(|()| byway::Runtime::local()))?;
        let start = Start { size: 64 * KIB, neighbour: Neighbour::None, ..habit.start };
        let mut setup = Setup::new("/dev/shm".as_ref(), &clients, start)?;
        let count = habit.counts[0].div_ceil(500);
        let mut comparison = Comparison::new(move |side, meter| {
            setup.run(side, count, meter, habit.sides[side as usize])
        });
        [Side::Byway, Side::Baseline, Side::Baseline, Side::Byway]
            .into_iter()
            .try_for_each(|side| comparison.run(side, &Meter::without_cpu()).map(drop))
    }

    #[test]
    fn every_habit_gives_the_same_bytes_on_both_sides() {
        let habits = file_habits().into_iter().chain(tokio_habits());
        // tmpfs has no extents to fragment.
        for habit in habits.filter(|habit| habit.start.contents != Contents::Fragmented) {
            compare(habit).unwrap_or_else(|error| panic!("{}: {error:#}", habit.name));
        }
    }

    #[test]
    fn a_side_that_reads_or_writes_other_bytes_fails() {
        let named = |name| file_habits().into_iter().find(|habit| habit.name == name).unwrap();
        for (ours, theirs) in [("random-reads", "seek-then-read"), ("overwrites", "holes")] {
            let sides = [named(ours).sides[0], named(theirs).sides[1]];
            let error = compare(Habit { sides, ..named(ours) }).unwrap_err();
            assert!(error.to_string().contains("other bytes"), "{error}");
        }
    }
}
