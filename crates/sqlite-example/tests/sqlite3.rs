//! The chain against the `sqlite3` command, on files that it wrote.

#[path = "../../bpf-chains/tests/engines/runner.rs"]
mod runner;

fn main() -> std::process::ExitCode {
    runner::main()
}

mod rows {
    use std::collections::BTreeMap;
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    use byway::chain::Function;
    use byway::{LockKind, Runtime};
    use byway_sqlite_example::{BUFFER_BYTES, Record, Table, Value};

    use crate::runner::{Outcome, Skip, tests};

    tests![
        match_sqlite3(512, 0),
        match_sqlite3(512, 32),
        match_sqlite3(1024, 0),
        match_sqlite3(2048, 0),
        match_sqlite3(4096, 0),
        match_sqlite3(4096, 7),
        match_sqlite3(8192, 0),
        match_sqlite3(16384, 0),
        match_sqlite3(32768, 0),
        match_sqlite3(65536, 0),
        what_cannot_be_read_is_refused_by_name,
        a_writer_is_kept_out,
        a_checkpoint_fails_later_lookups,
        a_damaged_file_gives_errors,
        the_object_matches_its_source,
    ];

    fn output(command: &mut Command) -> Outcome<String> {
        let name = command.get_program().display().to_string();
        let output = command.output().map_err(|_| Skip(format!("{name} is not installed")))?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout).unwrap())
    }

    fn sqlite3(path: &Path, commands: &[&str]) -> Outcome<String> {
        output(
            Command::new("sqlite3").args(["-init", "/dev/null", "-bail"]).arg(path).args(commands),
        )
    }

    /// A table `t` of every type of value, with gaps among its rowids, behind a long schema. Its
    /// blobs have each length near those at which a page or a chain's result is full.
    fn create(path: &Path, page_bytes: u32, reserved: u32) -> Outcome {
        let others: String = (0..40).map(|n| format!("CREATE TABLE other{n}(a, b);")).collect();
        let sql = format!(
            "PRAGMA synchronous = OFF; BEGIN; {others} DROP TABLE other7; CREATE TABLE t(a, b);
             INSERT INTO t(rowid, a, b) SELECT value * value * value, 'é' || value, value << value % 57
                 FROM generate_series(-500, 1500);
             INSERT INTO t(rowid, a, b) VALUES (9223372036854775807, NULL, -0.5), (-9223372036854775808, '', x'');
             WITH edge(at) AS (VALUES ({page_bytes} - {reserved} - 35), (65480), (2 * 65480),
                                      (2 * ({page_bytes} - {reserved}) - 39))
             INSERT INTO t(rowid, a) SELECT 1000000000000 + row_number() OVER (),
                 CAST(substr((SELECT group_concat(value) FROM generate_series(1, 30000)), 1, at + value) AS BLOB)
                 FROM edge, generate_series(-8, 0);
             DELETE FROM t WHERE rowid BETWEEN 1000 AND 9000000 OR rowid % 11 = 3; COMMIT;"
        );
        let page_size = format!("PRAGMA page_size = {page_bytes}");
        sqlite3(path, &[&page_size, &format!(".filectrl reserve_bytes {reserved}"), &sql]).map(drop)
    }

    /// Each value as SQLite's `typeof` and `hex` give it.
    fn show(record: Record<'_>) -> String {
        let values = record.values().unwrap().into_iter().map(|value| match value {
            Value::Null => "null|".into(),
            Value::Integer(number) => format!("integer|{}", hex::encode_upper(number.to_string())),
            Value::Real(number) => format!("real|{}", hex::encode_upper(number.to_string())),
            Value::Text(text) => format!("text|{}", hex::encode_upper(text)),
            Value::Blob(bytes) => format!("blob|{}", hex::encode_upper(bytes)),
        });
        values.collect::<Vec<_>>().join("|")
    }

    fn match_sqlite3(page_bytes: u32, reserved: u32) -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a shop.db");
        create(&path, page_bytes, reserved)?;
        let header = fs::read(&path).unwrap();
        assert_eq!([header[16], header[20]], [(page_bytes >> 8) as u8, reserved as u8]);
        let select = "SELECT rowid, typeof(a), hex(a), typeof(b), hex(b) FROM t";
        let rows = sqlite3(&path, &[select])?;
        let rows = rows.lines().map(|line| line.split_once('|').unwrap());
        let rows: BTreeMap<i64, _> = rows.map(|(id, row)| (id.parse().unwrap(), row)).collect();
        let (some, long) = (rows.keys().step_by(23), rows.range(1 << 39..).map(|(id, _)| id));
        let rowids = some.chain(long).flat_map(|&id| [id, id.wrapping_sub(1)]).chain([1331]);
        let expected: BTreeMap<_, _> = rowids.map(|id| (id, rows.get(&id).copied())).collect();
        assert!(expected.values().flatten().any(|row| row.len() > 3 * page_bytes as usize));

        let runtime = Runtime::local();
        let table = Table::open(&runtime, &path, "T").unwrap();
        for (&rowid, row) in expected.iter().step_by(3) {
            assert!(table.get(rowid).unwrap().map(show).as_deref() == *row, "row {rowid}");
        }
        let (mut queue, mut left) = (runtime.queue(32, BUFFER_BYTES).unwrap(), expected.clone());
        let each = |rowid, record: Option<Record<'_>>| {
            assert!(left.remove(&rowid) == Some(record.map(show).as_deref()), "row {rowid}");
            Ok(())
        };
        table.get_many(&mut queue, expected.keys().copied(), each).unwrap();
        assert!(left.is_empty());
        Ok(())
    }

    fn what_cannot_be_read_is_refused_by_name() -> Outcome {
        let keep_wal = ".filectrl persist_wal 1";
        for (commands, name) in [
            (&["CREATE TABLE u(a); CREATE VIEW t AS SELECT 1"][..], "no table \"t\""),
            (&["CREATE TABLE t(a PRIMARY KEY) WITHOUT ROWID"], "WITHOUT ROWID"),
            (&["CREATE VIRTUAL TABLE t USING fts5(a)"], "virtual"),
            (&["PRAGMA encoding = 'UTF-16'; CREATE TABLE t(a)"], "UTF-16"),
            (&[keep_wal, "PRAGMA journal_mode = WAL; CREATE TABLE t(a)"], "-wal"),
            (&["PRAGMA integrity_check"], "not an SQLite database"),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("db");
            sqlite3(&path, commands)?;
            let error = Table::open(&Runtime::local(), &path, "t").err().expect(name);
            assert!(error.to_string().contains(name), "{name}: {error}");
        }
        for mode in ["WAL", "PERSIST", "TRUNCATE"] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("db");
            sqlite3(&path, &[&format!("PRAGMA journal_mode = {mode}; CREATE TABLE t(a)")])?;
            assert!(Table::open(&Runtime::local(), &path, "t").unwrap().get(1).unwrap().is_none());
        }
        Ok(())
    }

    fn a_writer_is_kept_out() -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let (path, runtime) = (dir.path().join("db"), Runtime::local());
        sqlite3(&path, &["CREATE TABLE t(a); INSERT INTO t VALUES (1)"])?;
        let table = Table::open(&runtime, &path, "t").unwrap();
        let refusal = Command::new("sqlite3").arg(&path).arg("DELETE FROM t").output().unwrap();
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("database is locked"));
        assert_eq!(sqlite3(&path, &["SELECT a FROM t"])?, "1\n");
        assert!(table.get(1).unwrap().is_some());
        drop(table);

        let writer = runtime.options().write(true).open(&path).unwrap();
        writer.lock_range(0x4000_0000..=0x4000_0000, LockKind::Exclusive).unwrap();
        let error = Table::open(&runtime, &path, "t").err().unwrap();
        assert_eq!(error.kind(), std::io::ErrorKind::ResourceBusy);
        Ok(())
    }

    fn a_checkpoint_fails_later_lookups() -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let (path, runtime) = (dir.path().join("db"), Runtime::local());
        sqlite3(
            &path,
            &["PRAGMA journal_mode = WAL; CREATE TABLE t(a); INSERT INTO t VALUES (1)"],
        )?;
        let table = Table::open(&runtime, &path, "t").unwrap();
        sqlite3(&path, &["DELETE FROM t"])?;
        assert!(table.get(1).unwrap().is_some());
        sqlite3(&path, &["PRAGMA wal_checkpoint"])?;
        let mut queue = runtime.queue(1, BUFFER_BYTES).unwrap();
        for error in [table.get(1).err(), table.get_many(&mut queue, [1], |_, _| Ok(())).err()] {
            assert!(error.unwrap().to_string().contains("a checkpoint has changed"));
        }
        Ok(())
    }

    fn a_damaged_file_gives_errors() -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        // Page 2 is the root, and the last page is the end of row 31's overflow.
        let sql = "PRAGMA page_size = 512; CREATE TABLE t(a);
            INSERT INTO t SELECT zeroblob(100) FROM generate_series(1, 30);
            INSERT INTO t VALUES (zeroblob(5000));";
        sqlite3(&path, &[sql])?;
        let whole = fs::read(&path).unwrap();
        let get = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            let record = Table::open(&Runtime::local(), &path, "t")?.get(31)?;
            record.map(|record| record.values().map(|values| values.len())).transpose()
        };
        let with = |at: usize, new: &[u8]| [&whole[..at], new, &whole[at + new.len()..]].concat();
        assert_eq!(get(&whole).unwrap(), Some(1));
        for (what, bytes) in [
            ("a page size of 0", with(16, &[0, 0])),
            ("no such type of page", with(512, &[7])),
            ("the root is its own child", with(512 + 8, &[0, 0, 0, 2])),
            ("a child past the end", with(512 + 8, &[1, 0, 0, 0])),
            ("the overflow ends early", with(whole.len() - 4 * 512, &[0; 4])),
            ("the file ends early", whole[..whole.len() - 1024].into()),
        ] {
            assert!(get(&bytes).expect_err(what).to_string().contains("damaged"), "{what}");
        }
        Ok(())
    }

    fn the_object_matches_its_source() -> Outcome {
        if !output(Command::new("clang").arg("--version"))?.contains("clang version 14.") {
            return Err(Skip("clang 14 built the object, and this is another version".into()));
        }
        let (folder, dir) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/program"), tempfile::tempdir().unwrap());
        output(
            Command::new("make").args(["-C", folder]).arg(format!("OUT={}", dir.path().display())),
        )?;
        let link =
            |dir: &Path| Function::link(&fs::read(dir.join("sqlite_row.o")).unwrap()).unwrap();
        assert!(link(dir.path()).image() == link(folder.as_ref()).image(), "it is stale: run make");
        Ok(())
    }
}
