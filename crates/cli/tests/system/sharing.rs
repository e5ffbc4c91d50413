//! Many threads and processes on one file at once.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use crate::support::*;

tests![
    neighbours_in_one_sector_lose_no_write(ext4),
    neighbours_in_one_sector_lose_no_write(xfs),
    neighbours_in_one_sector_lose_no_write(ext4_on_disk),
    neighbours_in_one_sector_lose_no_write(large_sectors_on_disk),
    appends_are_whole_and_exact(ext4),
    appends_are_whole_and_exact(xfs),
    threads_that_share_a_position_write_side_by_side,
    a_reader_sees_all_that_a_growing_file_holds(ext4),
    a_reader_sees_all_that_a_growing_file_holds(ext4_on_disk),
];
roles![own_cells, append_records];

fn large_sectors_on_disk() -> Spec {
    ext4_on_disk().sector(4096)
}

/// The file is rows of cells, and each thread owns one column. A cell straddles sectors now and then.
const CELL: u64 = 37;
const COLUMNS: u64 = 6;
const ROWS: u64 = 200;

/// Writes its cells until told to stop, and checks each before the next write. Sends what they hold.
fn own_cells(parent: &mut Channel) -> Result<()> {
    let (path, columns): (PathBuf, [u64; 2]) = parent.recv()?;
    let file = byway::Runtime::new()?.options().read(true).write(true).open(path)?;
    let work = |column: u64| {
        let (mut rng, mut cells) = (fastrand::Rng::with_seed(column), vec![0_u8; ROWS as usize]);
        let mut least = 0..300;
        while least.next().is_some() || !parent.is_ready()? {
            let row = rng.u64(..ROWS);
            let (offset, value) = ((row * COLUMNS + column) * CELL, &mut cells[row as usize]);
            let mut cell = [0; CELL as usize];
            file.read_exact_at(&mut cell, offset)?;
            same(&cell, &[*value; CELL as usize]).with_context(|| format!("at {offset}"))?;
            *value = value.wrapping_add(1);
            file.write_all_at(&[*value; CELL as usize], offset)?;
        }
        anyhow::Ok(cells)
    };
    let cells = thread::scope(|scope| {
        let workers = columns.map(|column| scope.spawn(move || work(column)));
        workers.map(|worker| worker.join().expect("no panic"))
    });
    parent.recv::<()>()?;
    parent.send(&cells.into_iter().collect::<Result<Vec<_>>>()?)
}

/// Three users' processes, of two threads each, that write interleaved cells of one file.
pub struct Neighbours {
    path: PathBuf,
    children: Vec<Child>,
}

impl Neighbours {
    pub fn start(rig: &Rig) -> Result<Self> {
        // Half is a hole, so that writes that allocate race with direct ones.
        let len = ROWS * COLUMNS * CELL;
        let path = rig.volume.file("cells", &vec![0; len as usize / 2])?;
        sys::truncate(&path, len)?;
        let spawn = |n: u64| {
            let mut child =
                Child::spawn(own_cells, Who::User(1001 + n as u32), rig.daemon.socket())?;
            child.send(&(&path, [2 * n, 2 * n + 1]))?;
            Ok(child)
        };
        let children = (0..COLUMNS / 2).map(spawn).collect::<Result<_>>()?;
        Ok(Self { path, children })
    }

    /// Waits until they have done some work on the direct route.
    pub fn await_progress(&self, rig: &Rig) -> Result<()> {
        let rt = rig.daemon.connect()?;
        let done = || {
            anyhow::Ok(
                rt.status()?.clients.into_iter().map(|c| (c.pid, c.direct_ops)).collect::<Vec<_>>(),
            )
        };
        let before = done()?;
        eventually("every process does direct I/O", || {
            let now = done()?;
            let by = |list: &[(u32, u64)], child: &Child| {
                list.iter().find(|c| c.0 == child.pid()).map_or(0, |c| c.1)
            };
            Ok(self.children.iter().all(|child| by(&now, child) > by(&before, child) + 20))
        })
    }

    /// Stops them, and checks that the file holds every cell's last acknowledged write.
    pub fn finish(mut self) -> Result<()> {
        let mut columns = Vec::new();
        for child in &mut self.children {
            child.send(&())?;
            columns.extend(child.recv::<Vec<Vec<u8>>>()?);
        }
        let cells =
            (0..ROWS as usize).flat_map(|row| columns.iter().map(move |column| column[row]));
        same(
            &stored(&self.path)?,
            &cells.flat_map(|value| [value; CELL as usize]).collect::<Vec<_>>(),
        )
    }
}

fn neighbours_in_one_sector_lose_no_write(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let neighbours = Neighbours::start(&rig)?;
    for _ in 0..10 {
        neighbours.await_progress(&rig)?;
        fs::read(&neighbours.path)?;
    }
    neighbours.finish()?;
    rig.check().map(drop)
}

/// A writer's id, the record's number, and filler that makes the length odd.
fn record(writer: u8, number: u32) -> Vec<u8> {
    let filler = vec![writer; 1 + (number as usize * 131) % 700];
    [&[writer][..], &number.to_le_bytes(), &filler].concat()
}

/// Each writer's record numbers, in the order of the log, which must hold only whole records.
pub fn parse_log(mut log: &[u8]) -> Result<[Vec<u32>; 4]> {
    let mut numbers = [const { Vec::new() }; 4];
    while let [writer, a, b, c, d, ..] = *log {
        let number = u32::from_le_bytes([a, b, c, d]);
        log = log.strip_prefix(&record(writer, number)[..]).context("a broken record")?;
        numbers[writer as usize].push(number);
    }
    ensure!(log.is_empty(), "bytes after the last record");
    Ok(numbers)
}

/// Appends at least `least` records and goes on until told to stop. Sends how many it tried and
/// which of them failed.
pub fn append_records(parent: &mut Channel) -> Result<()> {
    let (path, writer, read, least): (PathBuf, u8, bool, u32) = parent.recv()?;
    let mut file = byway::Runtime::new()?.options().read(read).append(true).open(path)?;
    let (mut count, mut failed) = (0, Vec::new());
    while count < least || !parent.is_ready()? {
        let record = record(writer, count);
        match file.write(&record) {
            Ok(written) => ensure!(written == record.len(), "a short append"),
            Err(_) => failed.push(count),
        }
        count += 1;
        if count % 50 == 0 {
            file.route();
            thread::sleep(Duration::from_millis(1));
        }
    }
    parent.send(&(count, failed))
}

fn appends_are_whole_and_exact(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("log", &[])?;
    let mut expected = Vec::new();
    // First through the daemon alone, then with a writer that appends through the kernel.
    for (ids, readable) in [([0_u8, 1], [true, true]), ([2, 3], [true, false])] {
        let mut writers = Vec::new();
        for (id, read) in ids.into_iter().zip(readable) {
            let mut writer = Child::spawn(append_records, Who::User(1001), rig.daemon.socket())?;
            writer.send(&(&path, id, read, 3000_u32))?;
            writer.send(&())?;
            writers.push(writer);
        }
        for mut writer in writers {
            let (count, failed): (u32, Vec<u32>) = writer.recv()?;
            ensure!(failed.is_empty(), "appends failed: {failed:?}");
            expected.push((0..count).collect::<Vec<_>>());
        }
    }
    ensure!(parse_log(&stored(&path)?)?[..] == expected[..], "records are missing or out of order");
    Ok(())
}

fn threads_that_share_a_position_write_side_by_side() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("log", &bytes(0, 100_000))?;
    let file = rig.direct(&path)?;
    let write = |writer| (0..500).try_for_each(|number| (&file).write_all(&record(writer, number)));
    thread::scope(|scope| {
        let writers = [0, 1, 2, 3].map(|writer| scope.spawn(move || write(writer)));
        writers.into_iter().try_for_each(|writer| writer.join().expect("no panic"))
    })?;
    ensure!(parse_log(&stored(&path)?)?.iter().all(|numbers| numbers.iter().copied().eq(0..500)));
    Ok(())
}

/// Whatever length `metadata` reports can be read at once, and is never zeros to be filled later.
fn a_reader_sees_all_that_a_growing_file_holds(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let (path, data) = (rig.volume.file("file", &[])?, bytes(0, 2 * MIB));
    let (mut writer, reader) = (rig.direct(&path)?, rig.daemon.connect()?.open(&path)?);
    thread::scope(|scope| {
        let writing =
            scope.spawn(|| data.chunks(1777).try_for_each(|piece| writer.write_all(piece)));
        while !writing.is_finished() {
            let end = reader.metadata()?.len() as usize;
            let start = end.saturating_sub(10_000);
            let mut tail = vec![0; end - start];
            reader.read_exact_at(&mut tail, start as u64)?;
            same(&tail, &data[start..end])?;
        }
        Ok(writing.join().expect("no panic")?)
    })
}
