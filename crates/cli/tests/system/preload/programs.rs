//! Real programs, each compared with a native run.

use std::fs;
use std::process::Command;

use byway_benches::wiredtiger::{Database, Settings};

use super::{byway_run, counting, enter, start};
use crate::support::*;

tests![
    fio(psync),
    fio(pvsync2),
    fio(libaio),
    fio(io_uring),
    rocksdb,
    wiredtiger,
    sqlite,
    fsx(ext4),
    fsx(xfs),
    pipelines,
    a_fortified_c_program,
];
roles![wiredtiger_user];

/// Runs a script in one folder natively and in another with every file moving at once. Their output
/// must agree. Returns how many operations went direct.
fn compare(rig: &Rig, script: &str) -> Result<u64> {
    let output = |mut command: Command, name: &str| {
        let dir = rig.volume.path(name);
        fs::create_dir(&dir)?;
        let output = run(command.args(["bash", "-eo", "pipefail", "-c", script]).current_dir(&dir));
        fs::remove_dir_all(dir)?;
        output
    };
    let native = output(Command::new("env"), "native")?;
    let (preloaded, direct) = counting(rig, || output(byway_run(rig, &["--eager"]), "preloaded"))?;
    ensure!(
        !native.is_empty() && native == preloaded,
        "natively:\n{native}\nwith Byway:\n{preloaded}"
    );
    Ok(direct)
}

fn psync() -> &'static str {
    "psync"
}

fn pvsync2() -> &'static str {
    "pvsync2"
}

fn libaio() -> &'static str {
    "libaio"
}

fn io_uring() -> &'static str {
    "io_uring"
}

fn fio(engine: &str) -> Result<()> {
    need_tool("fio")?;
    // The second run of each job, which is native, verifies what the first wrote.
    let script = format!(
        r#"job() {{
            set -- --name="$@" --ioengine={engine} --iodepth=8 --size=2m --numjobs=2 --overwrite=1 \
                --fallocate=none --verify=crc32c --verify_fatal=1 --verify_state_save=0 --minimal \
                --eta=never --startdelay=0
            fio "$@" | grep '^3;' | cut -d';' -f3,5,6,47
            env -u LD_PRELOAD fio "$@" --verify_only | grep '^3;' | cut -d';' -f3,5
        }}
        job processes --rw=randwrite --bsrange=512-64k --direct=1 --fdatasync=20 --iodepth_batch=4
        job threads --thread --rw=randwrite --bs=1000 --bs_unaligned"#
    );
    let direct = compare(&Rig::new()?, &script)?;
    // With io_uring, only the process that lays the files out can move them.
    ensure!(
        if engine == "io_uring" { direct < 500 } else { direct > 5000 },
        "{direct} went direct"
    );
    Ok(())
}

fn rocksdb() -> Result<()> {
    need_tool("db_bench")?;
    let script = r#"
        db_bench --db=db --num=20000 --seed=1 --cache_size=65536 --write_buffer_size=400000 \
            --benchmarks=fillrandom,readrandom,compact,readrandom 2>/dev/null | grep -o '([0-9]* of.*'
        ldb --db=db put key value
        ldb --db=db checkconsistency
        ldb --db=db --hex scan | sha256sum"#;
    let direct = compare(&Rig::on(ext4().size(300 * MIB))?, script)?;
    ensure!(direct > 10_000, "{direct} went direct");
    Ok(())
}

fn wiredtiger_user(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    let settings = Settings { records: 20_000, cache_mib: 2, is_direct: false };
    let mut database = Database::open(".".as_ref(), settings)?;
    database.load()?;
    let mut sums = Vec::new();
    for workload in 'A'..='F' {
        sums.push(database.run(workload, 2000)?);
    }
    drop(database);
    let mut database = Database::open(".".as_ref(), settings)?;
    database.verify()?;
    sums.push(database.run('E', 500)?);
    parent.send(&sums)
}

fn wiredtiger() -> Result<()> {
    if let Err(error) = byway_benches::wiredtiger::find() {
        return skip(error.to_string());
    }
    let rig = Rig::on(ext4().size(300 * MIB))?;
    let sums = |is_preloaded| {
        let mut child = start(&rig, wiredtiger_user, is_preloaded)?;
        let sums: Vec<u64> = child.recv()?;
        child.finish().map(|()| sums)
    };
    let (preloaded, direct) = counting(&rig, || sums(true))?;
    ensure!(preloaded == sums(false)? && direct > 2000, "{direct} went direct");
    Ok(())
}

fn sqlite() -> Result<()> {
    need_tool("sqlite3")?;
    let script = r#"
        for journal in delete wal; do
            sqlite3 $journal.db "pragma journal_mode=$journal; create table t(w, n, b)"
            for writer in 1 2 3; do
                for n in $(seq 60); do echo "insert into t values($writer, $n, zeroblob(3000));"; done |
                    sqlite3 -bail -cmd '.timeout 60000' $journal.db &
            done
            wait
            sqlite3 $journal.db 'pragma integrity_check; select count(*), sum(w * n) from t'
        done"#;
    compare(&Rig::new()?, script).map(drop)
}

fn fsx(spec: Spec) -> Result<()> {
    let fsx = concat!(env!("CARGO_TARGET_TMPDIR"), "/bin/fsx");
    if !fs::exists(fsx)? {
        return skip("fsx is not installed; `make test` installs it");
    }
    std::os::unix::fs::symlink(fsx, scratch().join("fsx"))?;
    // The first mapping makes a descriptor native until it is closed, so one run has none.
    let script = r#"
        for mapped in 0 0.2; do
            printf '%s\n' '[weights]' close_open=0.3 read=10 write=10 truncate=1 fsync=0.3 \
                fdatasync=0.3 posix_fallocate=1 punch_hole=1 posix_fadvise=1 \
                {mapread,mapwrite,invalidate,sendfile,copy_file_range}=$mapped > fsx.toml
            "$BYWAY_TEST_SCRATCH/fsx" -f fsx.toml -N 1500 -S 7 file
            sha256sum file
        done"#;
    let direct = compare(&Rig::on(spec)?, script)?;
    ensure!(direct > 100, "{direct} went direct");
    Ok(())
}

fn pipelines() -> Result<()> {
    need_tool("python3")?;
    let script = r#"
        seq 200000 > numbers
        mkdir tree && split -n l/5 numbers tree/part && cp -a tree copy
        tar czf tree.tgz tree && tar cf tree.tar tree && rm -r tree && tar xf tree.tar && diff -r tree copy
        tar xzOf tree.tgz | sort -rn -o sorted && tac sorted | cmp - numbers
        { head -c 100 >/dev/null; head -n 2; } < numbers
        exec 3>fresh; echo one >&3; echo two >&3; exec 3>&-; cat fresh
        exec 4<numbers; read -u 4 a; read -u 4 b; head -n 1 <&4; read -u 4 c; echo $a $b $c
        dd if=numbers of=sorted bs=999 seek=3 conv=notrunc,fsync status=none
        truncate -s 1000001 sorted; tail -c 20 sorted | od -c; grep -c 7 sorted; shred -n 1 -z fresh
        gzip -k numbers; tee one two < numbers.gz | gunzip | wc; cmp one two
        python3 - <<'END'
import mmap, os, shutil, subprocess, zipfile, zlib
with open("numbers", "r+b", buffering=0) as file:
    for n in range(500):
        file.seek(n * 1777)
        file.write(file.read(9)[::-1])
    print(subprocess.run(["head", "-c", "30"], stdin=file, capture_output=True).stdout, file.tell())
with open("numbers", "rb") as file:
    print(zlib.crc32(file.read(99999) + file.read(99999) + mmap.mmap(file.fileno(), 0, prot=1)[:]))
shutil.copy("numbers", "again")
with zipfile.ZipFile("all.zip", "w") as archive:
    archive.write("again")
print(zipfile.ZipFile("all.zip").testzip())
END
        sha256sum numbers again sorted fresh"#;
    let direct = compare(&Rig::new()?, script)?;
    ensure!(direct > 1000, "{direct} went direct");
    Ok(())
}

/// The lengths are unknown to the compiler, so it calls the checking forms.
fn a_fortified_c_program() -> Result<()> {
    need_tool("gcc")?;
    let script = r#"
        seq 100000 > numbers
        gcc -O2 -D_FORTIFY_SOURCE=3 -D_FILE_OFFSET_BITS=64 -xc - -o program <<'END'
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
int main(int one, char **names) {
    char bytes[64];
    int fd = open("numbers", one * O_RDWR);
    for (int n = 0; n < 2000; n++)
        if (pread(fd, bytes, 9 * one, n * 77) != 9 || read(fd, bytes + 9, 5 * one) != 5 ||
            pwrite(fd, bytes, 14, 300000 + n * 14) != 14)
            return 1;
    printf("%o\n", fcntl(fd, F_GETFL));
    FILE *stream = fdopen(fd, "r");
    printf("%.*s\n", (int)fread(bytes, 1, 20 * one, stream), bytes);
    return fclose(stream);
}
END
        for name in __open64_2 __pread64_chk __read_chk fcntl64; do grep -c $name program; done
        ./program
        sha256sum numbers"#;
    let direct = compare(&Rig::new()?, script)?;
    ensure!(direct > 5000, "{direct} went direct");
    Ok(())
}
