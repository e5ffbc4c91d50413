//! redb on `byway::redb::Backend`: against a map, through power cuts, and beside redb's own backend.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;

use byway::redb::Backend;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use redb::{
    ConcurrencyMode, Database, DatabaseError, Durability, ReadableDatabase, ReadableTable,
    StorageBackend, TableDefinition,
};

use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    matches_a_map(ext4),
    matches_a_map(xfs),
    matches_a_map(ext4_on_disk),
    the_backend_matches_a_vector,
    commits_survive_power_loss(ext4_on_disk),
    commits_in_ram_are_direct,
    it_excludes_and_shares_with_stock_redb,
    a_failed_write_fails_the_commit,
    a_full_volume_loses_no_commit,
];

const TABLE: TableDefinition<u16, &[u8]> = TableDefinition::new("table");

type Map = BTreeMap<u16, Vec<u8>>;
/// Keys, each with the length of its new value or with none to remove it.
type Changes = Vec<(u16, Option<u64>)>;

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(64 << 10);
    builder
}

fn backend(rig: &Rig, path: &Path) -> Result<Backend> {
    Ok(Backend::open_with(rig.rt.options().read(true).write(true).create(true), path)?)
}

fn open(rig: &Rig, path: &Path) -> Result<Database> {
    Ok(builder().create_with_backend(backend(rig, path)?)?)
}

/// Returns the map after the changes, which are committed unless `durability` is `None`.
fn change(db: &Database, map: &Map, changes: &Changes, how: Option<Durability>) -> Result<Map> {
    let (mut transaction, mut map) = (db.begin_write()?, map.clone());
    transaction.set_durability(how.unwrap_or(Durability::Immediate))?;
    let mut table = transaction.open_table(TABLE)?;
    for &(key, len) in changes {
        let value = len.map(|len| bytes(len + u64::from(key), len));
        let old = match &value {
            Some(value) => table.insert(key, &value[..])?,
            None => table.remove(key)?,
        };
        ensure!(old.map(|old| old.value().to_vec()) == map.remove(&key), "key {key} was wrong");
        map.extend(value.map(|value| (key, value)));
    }
    drop(table);
    if how.is_some() {
        transaction.commit()?
    } else {
        transaction.abort()?
    }
    Ok(map)
}

fn commit(db: &Database, map: &Map, changes: &Changes) -> Result<Map> {
    change(db, map, changes, Some(Durability::Immediate))
}

fn read(db: &impl ReadableDatabase) -> Result<Map> {
    let table = db.begin_read()?.open_table(TABLE)?;
    let entries = table.iter()?.map(|entry| entry.map(|(k, v)| (k.value(), v.value().to_vec())));
    Ok(entries.collect::<Result<_, _>>()?)
}

fn read_with_stock_redb(path: &Path) -> Result<Map> {
    let mut db = Database::open(path)?;
    ensure!(db.check_integrity()?, "the database needed repair");
    read(&db)
}

fn changes() -> impl Strategy<Value = Changes> {
    let len = prop_oneof![12 => 0..600_u64, 3 => 0..9000_u64, 1 => 0..150_000_u64];
    vec((0..300_u16, proptest::option::weighted(0.75, len)), 1..40)
}

#[derive(Clone, Debug)]
enum Step {
    Change(Changes, Option<Durability>),
    Compact,
    /// Closes the database, and has stock redb make these changes.
    Stock(Changes),
    Visit,
    RestartDaemon,
}

fn matches_a_map(spec: Spec) -> Result<()> {
    let how =
        prop::sample::select(&[Some(Durability::Immediate), Some(Durability::None), None][..]);
    let step = prop_oneof![
        14 => (changes(), how).prop_map(|(changes, how)| Step::Change(changes, how)),
        1 => Just(Step::Compact),
        1 => changes().prop_map(Step::Stock),
        1 => Just(Step::Visit),
        1 => Just(Step::RestartDaemon),
    ];
    let mut rig = Rig::on(spec)?;
    let path = rig.volume.path("data.redb");
    check(2, vec(step, 20..30), |steps| {
        let _ = fs::remove_file(&path);
        let mut db = open(&rig, &path)?;
        let mut map = commit(&db, &Map::new(), &Vec::new())?;
        for step in steps {
            match step {
                Step::Change(changes, None) => drop(change(&db, &map, &changes, None)?),
                Step::Change(changes, how) => map = change(&db, &map, &changes, how)?,
                Step::Compact => drop(db.compact(redb::CompactionMode::Balanced)?),
                Step::Stock(changes) => {
                    drop(db);
                    map = commit(&Database::open(&path)?, &map, &changes)?;
                    db = open(&rig, &path)?;
                }
                Step::Visit => ensure!(is_refused(Database::open(&path))),
                Step::RestartDaemon => rig.daemon.restart()?,
            }
        }
        ensure!(read(&db)? == map);
        drop(db);
        ensure!(read_with_stock_redb(&path)? == map);
        Ok(())
    })?;
    rig.check().map(drop)
}

/// Calls that redb's contract allows, though it may never make them: zeros must land on no data.
fn the_backend_matches_a_vector() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("file");
    let offset = || prop_oneof![0..3 * MIB, (0..8_u64).prop_map(|page| MIB - 16384 + page * 4096)];
    let len = prop_oneof![8 => Just(4096), 4 => 1..9000_u64, 1 => 1..2 * MIB];
    check(12, vec((0..12, offset(), len), 60), |steps| {
        let _ = fs::remove_file(&path);
        let reopen = || {
            let backend = backend(&rig, &path)?;
            ensure!(backend.try_lock_range(Unbounded, Excluded(1 << 62)).is_ok_and(|taken| taken));
            Ok(backend)
        };
        let (mut file, mut model) = (reopen()?, Vec::new());
        for (seed, (kind, offset, len)) in (0..).zip(steps) {
            let done = match kind {
                0 => {
                    model.resize((offset + len) as usize, 0);
                    file.set_len(offset + len)
                }
                1 => {
                    let closed = file.close();
                    drop(file);
                    file = reopen()?;
                    closed
                }
                2..5 => {
                    let expected = model.get(offset as usize..(offset + len) as usize);
                    let mut found = vec![0; len as usize];
                    let found = file.read(offset, &mut found).ok().map(|()| found);
                    ensure!(found.as_deref() == expected, "{len} bytes at {offset} differ");
                    Ok(())
                }
                _ => {
                    let data = bytes(seed, len);
                    patch(&mut model, offset, &data);
                    file.write(offset, &data)
                }
            };
            ensure!(done.is_ok() && file.len().ok() == Some(model.len() as u64), "{done:?}");
        }
        ensure!(file.close().is_ok());
        same(&fs::read(&path)?, &model)
    })
}

fn commits_survive_power_loss(spec: Spec) -> Result<()> {
    let cuts = vec((any::<Index>(), any::<bool>(), prop_oneof![Just(0), any::<u64>()]), 6);
    check(2, (vec(changes(), 8..14), cuts), |(commits, cuts)| {
        let mut recorder = Recorder::start(spec.clone())?;
        let rig = Rig::serve(recorder.mount()?)?;
        let db = open(&rig, &rig.volume.path("data.redb"))?;
        let mut maps = vec![commit(&db, &Map::new(), &Vec::new())?];
        rustix::fs::syncfs(fs::File::open(rig.volume.dir())?)?;
        let mut positions = vec![recorder.progress()?.position];
        for changes in &commits {
            maps.push(commit(&db, &maps[maps.len() - 1], changes)?);
            positions.push(recorder.progress()?.position);
        }
        ensure!(rig.rt.status()?.direct_ops > 0, "nothing was direct");
        let Rig { rt, daemon, volume } = rig;
        drop((db, rt, daemon));
        volume.unmount()?;
        let (first, last) = (positions[0], positions[commits.len()]);
        for (index, right_after_a_commit, seed) in cuts {
            let at = match right_after_a_commit {
                true => *index.get(&positions),
                false => first + index.index(last - first + 1),
            };
            let durable = positions.iter().rposition(|end| *end <= at).expect("the first commit");
            let volume = recorder.after_power_cut(at, seed)?;
            let found = read_with_stock_redb(&volume.path("data.redb"))?;
            let is_known = maps[durable..].iter().take(2).any(|map| *map == found);
            ensure!(is_known, "commit {durable} is lost by a cut at {at}, seed {seed}");
            volume.unmount()?;
        }
        Ok(())
    })
}

fn commits_in_ram_are_direct() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("data.redb");
    let mut options = rig.rt.options();
    options.read(true).write(true).create(true).prefer_direct(false);
    let db = builder().create_with_backend(Backend::open_with(&options, &path)?)?;
    let overwrite = |map: Map, key| commit(&db, &map, &vec![(key, Some(100))]);
    let map = (0..10).try_fold(Map::new(), overwrite)?;
    let before = rig.rt.status()?;
    let map = (0..50).try_fold(map, overwrite)?;
    let after = rig.rt.status()?;
    let (direct, relayed) =
        (after.direct_ops - before.direct_ops, after.kernel_ops - before.kernel_ops);
    ensure!(direct >= 200 && relayed <= 50, "{direct} direct and {relayed} relayed commands");
    ensure!(read(&db)? == map);
    Ok(())
}

fn is_refused<T>(opened: Result<T, DatabaseError>) -> bool {
    matches!(opened, Err(DatabaseError::DatabaseAlreadyOpen))
}

fn it_excludes_and_shares_with_stock_redb() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("data.redb");
    let ours = open(&rig, &path)?;
    let mut map = commit(&ours, &Map::new(), &vec![(1, Some(10))])?;
    ensure!(is_refused(builder().create_with_backend(backend(&rig, &path)?)));
    ensure!(is_refused(Database::open(&path)) && is_refused(builder().open_read_only(&path)));
    drop(ours);

    let stock = Database::open(&path)?;
    ensure!(is_refused(builder().create_with_backend(backend(&rig, &path)?)));
    drop(stock);
    let older_redb = fs::File::open(&path)?;
    older_redb.lock()?;
    ensure!(is_refused(builder().create_with_backend(backend(&rig, &path)?)));
    drop(older_redb);

    let reader = Backend::open_with(rig.rt.options().read(true), &path)?;
    ensure!(read(&builder().open_read_only_with_backend(reader)?)? == map);

    let mut shared = builder();
    shared.set_concurrency_mode(ConcurrencyMode::MultiWriter);
    let ours = || anyhow::Ok(shared.create_with_backend(backend(&rig, &path)?)?);
    let mut writers = vec![ours()?, ours()?];
    for key in 0..24 {
        if key == 12 {
            writers.push(shared.open(&path)?);
        }
        let writer = &writers[usize::from(key) % writers.len()];
        map = commit(writer, &map, &vec![(key, Some(100_000))])?;
    }
    for writer in &writers {
        ensure!(read(writer)? == map);
    }
    Ok(())
}

fn a_failed_write_fails_the_commit() -> Result<()> {
    let mut recorder = Recorder::start(ext4_on_disk())?;
    let rig = Rig::serve(recorder.mount()?)?;
    let file = backend(&rig, &rig.volume.file("file", &bytes(0, 64 * KIB))?)?;
    ensure!(file.try_lock_range(Unbounded, Unbounded).is_ok_and(|taken| taken));
    ensure!(file.write(0, &[1; 4096]).is_ok() && file.sync_data().is_ok());
    ensure!(file.route().is_direct(), "{}", file.route());
    recorder.inject(Fault::FailWrites { marker: 2 })?;
    ensure!(file.write(4096, &[2; 4096]).is_ok(), "the write was not batched");
    ensure!(file.read(4096, &mut [0; 9]).is_err() && file.sync_data().is_err());
    recorder.heal()?;
    ensure!(file.write(0, &[3; 4096]).is_err() && file.close().is_err());
    Ok(())
}

fn a_full_volume_loses_no_commit() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("data.redb");
    rig.volume.leave_free(3 * MIB + MIB / 2)?;
    let (db, mut map) = (open(&rig, &path)?, Map::new());
    let error = (0..).find_map(|round| {
        let changes = (0..100).map(|key| (100 * round + key, Some(2000))).collect();
        commit(&db, &map, &changes).map(|next| map = next).err()
    });
    ensure!(format!("{error:?}").contains("No space left") && map.len() > 500, "{error:?}");
    drop(db);
    let copy = scratch().join("copy.redb");
    fs::copy(&path, &copy)?;
    ensure!(read_with_stock_redb(&copy)? == map);
    Ok(())
}
