//! Programs that Byway cannot speed up, and must not slow down.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{byway_run, children_cpu_time, output, require};
use crate::{Backing, Cell, GIB, Lab, Meter, Sample, SelfTimed};

/// Each is named after a program that it needs, and leaves its folder empty.
pub const ALL: [(&str, &str); 4] = [
    (
        "sqlite3",
        "sqlite3 db 'create table t(key integer primary key, value);
            insert into t select value, randomblob(400) from generate_series(1, 100000);
            select sum(length(t.value)) from generate_series(1, 100000) s, t
                where key = s.value * 7919 % 100000; pragma integrity_check'
        rm db",
    ),
    ("fsx", "fsx -N 10000 -S 7 file; rm file*"),
    (
        "tar",
        "seq 2000000 > numbers; mkdir tree; split -n l/200 numbers tree/part; cp -a tree copy
        tar cf tree.tar tree; tar xOf tree.tar | sort -r | cksum; diff -r tree copy
        rm -r numbers tree copy tree.tar",
    ),
    (
        "python3",
        "python3 -c 'import os, random
file = os.open(\"data\", os.O_RDWR | os.O_CREAT)
for _ in range(64): os.write(file, bytes(1 << 20))
for _ in range(200000): os.pread(file, 4096, random.randrange(16384) * 4096)'
        rm data",
    ),
];

pub fn cell(lab: &mut Lab, program: &str, script: &str) -> Result<Cell> {
    require(program)?;
    let site = lab.site(Backing::Ram, GIB / 4)?;
    let runs = |mut command: Command, dir: &Path| {
        command.args(["sh", "-ec", script]).current_dir(dir);
        SelfTimed(move |ops, meter: &Meter| {
            let before = children_cpu_time()?;
            let all =
                meter.time(ops, || (0..ops).try_for_each(|_| output(&mut command).map(drop)))?;
            Ok(Sample { cpu: all.cpu + children_cpu_time()? - before, ..all })
        })
    };
    let cell = Cell::on(&site).byway("byway run", runs(byway_run(&site, &[])?, &site.dir));
    Ok(cell.baseline("native", runs(Command::new("env"), &site.plain_dir)).target(0.9))
}
