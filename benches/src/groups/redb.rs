//! redb, with a cache far smaller than its data, against its own backend.

use std::fs::{self, TryLockError};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use redb::{
    BackendError, Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
};

use crate::{Backing, Cell, Contender, Lab, MIB, Meter, SelfTimed, Site, Suite};

const TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("records");
/// About 50 MiB of pages.
const RECORDS: u64 = 200_000;
const VALUE_LEN: usize = 150;
const CACHE_BYTES: usize = 4 << 20;
/// Time for a file to take the route that suits its use.
const WARM_UP: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Shipped,
    Port,
    Stock,
}

#[derive(Clone, Copy)]
enum Work {
    Load,
    Commit,
    Get,
}

pub(super) fn cells(suite: &mut Suite) {
    let rows = [
        ("backend", Storage::Shipped, "ram", Backing::Ram, [1.5, 4.0, 1.4]),
        ("backend", Storage::Shipped, "disk", Backing::Disk, [0.9, 1.0, 1.3]),
        ("port", Storage::Port, "ram", Backing::Ram, [0.9, 2.0, 1.2]),
        ("port", Storage::Port, "disk", Backing::Disk, [0.9, 0.9, 1.2]),
    ];
    for (name, storage, medium, backing, targets) in rows {
        let columns = [("load", Work::Load), ("commit", Work::Commit), ("get", Work::Get)];
        for ((column, work), target) in columns.into_iter().zip(targets) {
            let build = move |lab: &mut Lab| cell(lab, backing, storage, work, target);
            suite.add_extra(format!("redb/{name}/{column}/{medium}"), build);
        }
    }
}

/// What an engine's author gets by changing the type of a file, and nothing else.
#[derive(Debug)]
struct Port(byway::File);

impl StorageBackend for Port {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(data, offset)?)
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        if !matches!((start, end), (Bound::Unbounded | Bound::Included(0), Bound::Unbounded)) {
            return Err(BackendError::Unsupported);
        }
        match self.0.try_lock() {
            Err(TryLockError::Error(error)) => Err(error.into()),
            result => Ok(result.is_ok()),
        }
    }

    fn unlock_range(&self, _: Bound<u64>, _: Bound<u64>) -> Result<(), BackendError> {
        Ok(self.0.unlock()?)
    }
}

fn key(record: u64) -> u64 {
    record.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn value(record: u64, version: u8) -> [u8; VALUE_LEN] {
    let mut value = [version; VALUE_LEN];
    value[..8].copy_from_slice(&record.to_le_bytes());
    value
}

/// Makes a database, and inserts every record in one transaction, in no order of their keys.
fn load(runtime: &byway::Runtime, storage: Storage, path: &Path) -> Result<Database> {
    let mut options = runtime.options();
    options.read(true).write(true).create(true);
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    let database = match storage {
        Storage::Shipped => {
            builder.create_with_backend(byway::redb::Backend::open_with(&options, path)?)
        }
        Storage::Port => builder.create_with_backend(Port(options.open(path)?)),
        Storage::Stock => builder.create(path),
    }?;
    insert(&database, 0..RECORDS, 0)?;
    Ok(database)
}

fn insert(database: &Database, records: impl IntoIterator<Item = u64>, version: u8) -> Result<()> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(TABLE)?;
    for record in records {
        table.insert(key(record), &value(record, version)[..])?;
    }
    drop(table);
    Ok(transaction.commit()?)
}

fn contender(
    site: &Site,
    storage: Storage,
    path: PathBuf,
    work: Work,
) -> Result<impl Contender + use<>> {
    let (runtime, mut random) = (site.runtime.clone(), fastrand::Rng::with_seed(1));
    let loaded =
        (!matches!(work, Work::Load)).then(|| load(&runtime, storage, &path)).transpose()?;
    let is_loaded = loaded.is_some();
    let mut contender = SelfTimed(move |ops, meter: &Meter| match (work, &loaded) {
        (Work::Commit, Some(database)) => meter.time(ops, || {
            (0..ops).try_for_each(|_| insert(database, [random.u64(..RECORDS)], random.u8(..)))
        }),
        (Work::Get, Some(database)) => meter.time(ops, || {
            let table = database.begin_read()?.open_table(TABLE)?;
            for _ in 0..ops {
                let record = random.u64(..RECORDS);
                let found = table.get(key(record))?.context("a record is missing")?;
                ensure!(found.value() == value(record, 0), "a record is wrong");
            }
            Ok(())
        }),
        _ => {
            let (sample, database) =
                meter.time_value(RECORDS, || load(&runtime, storage, &path))?;
            drop(database);
            fs::remove_file(&path)?;
            Ok(sample)
        }
    });
    let (start, warm_up) =
        (Instant::now(), if storage == Storage::Stock { WARM_UP / 5 } else { WARM_UP });
    while is_loaded && start.elapsed() < warm_up {
        contender.run(100, &Meter::without_cpu())?;
    }
    Ok(contender)
}

fn cell(
    lab: &mut Lab,
    backing: Backing,
    storage: Storage,
    work: Work,
    target: f64,
) -> Result<Cell> {
    let site = lab.site(backing, 256 * MIB)?;
    let stock = |dir: &Path| contender(&site, Storage::Stock, dir.join("stock"), work);
    let name = if storage == Storage::Port { "File, default options" } else { "redb::Backend" };
    let mut cell = Cell::on(&site)
        .byway(name, contender(&site, storage, site.dir.join("ours"), work)?)
        .baseline("redb's backend, same volume", stock(&site.dir)?)
        .target(target);
    if backing == Backing::Disk {
        cell = cell.baseline("redb's backend, plain file of the disk", stock(&site.plain_dir)?);
    }
    if let Work::Load = work {
        return Ok(cell.fixed_work());
    }
    let site = Rc::clone(&site);
    Ok(cell.note_afterwards(move || {
        let files = site.runtime.status().map(|status| status.files).unwrap_or_default();
        let ours = files.iter().find(|file| Path::new(&file.path).starts_with(&site.dir));
        format!("the file ended {}", ours.map_or("local", |file| file.route.name()))
    }))
}
