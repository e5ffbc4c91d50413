//! The command itself, and what it moves by default.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use super::byway_run;
use crate::support::*;

tests![
    without_a_daemon,
    the_status_is_the_programs,
    the_report_and_the_patterns,
    the_report_gives_true_reasons,
    a_reason_is_blamed_only_for_its_own_calls,
    a_locked_database_stays_local,
    the_report_follows_streams,
    the_report_counts_every_descendant,
    only_a_gain_moves_a_file,
    the_variable_moves_files_at_once,
    a_file_that_an_outsider_holds_returns(buffered),
    a_file_that_an_outsider_holds_returns(uncached),
    a_program_with_its_own_system_calls_stays_native,
    a_copy_of_the_command_works,
];
roles![around_libc];

fn without_a_daemon() -> Result<()> {
    let script = "echo ${LD_PRELOAD-none}; exit 3";
    let output =
        byway().args(["run", "--report", "sh", "-c", script]).env_remove("LD_PRELOAD").output()?;
    let message = String::from_utf8(output.stderr)?;
    ensure!(message.starts_with("byway: running without Byway: no daemon"), "{message}");
    ensure!(output.status.code() == Some(3) && output.stdout == b"none\n");
    Ok(())
}

fn the_status_is_the_programs() -> Result<()> {
    let rig = Rig::new()?;
    for options in [&[][..], &["--report"]] {
        let status = |command: &[&str]| byway_run(&rig, options).args(command).status();
        ensure!(status(&["sh", "-c", "exit 42"])?.code() == Some(42));
        ensure!(status(&["sh", "-c", "kill $$"])?.signal() == Some(libc::SIGTERM));
        ensure!(status(&["no-such-program"])?.code() == Some(127));
    }
    Ok(())
}

/// Runs a command with `--report`, and returns the report.
fn report(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let report = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{report}");
    Ok(report)
}

/// The direct calls on a file, and the rest of its line.
fn line<'r>(report: &'r str, name: &str) -> Result<(u64, &'r str)> {
    let line = report.lines().find(|line| line.contains(&format!("/{name}: ")));
    let (direct, rest) =
        line.and_then(|line| line.trim().split_once(' ')).context(report.to_owned())?;
    Ok((direct.parse()?, rest))
}

/// Reads each file that is named, as `MODE:NAME`, 3000 times.
const READER: &str = r#"
import mmap, os, sys
buffer = mmap.mmap(-1, 4096)
for mode, name in (argument.split(":") for argument in sys.argv[1:]):
    fd = os.open(name, os.O_RDONLY | (os.O_DIRECT if mode == "direct" else 0))
    for n in range(3000):
        os.preadv(fd, [buffer], (n if mode == "sequential" else n * 7919 % 251) * 4096)
"#;

fn read(rig: &Rig, options: &[&str], files: &[&str]) -> Result<String> {
    need_tool("python3")?;
    let mut command = byway_run(rig, &[options, &["--report"]].concat());
    report(command.args(["python3", "-c", READER]).args(files))
}

fn the_report_and_the_patterns() -> Result<()> {
    let rig = Rig::new()?;
    let names = ["a.db", "b.db", "c.log", "d\x1b[2J.db"];
    for name in names {
        rig.volume.file(name, &bytes(1, MIB))?;
    }
    let files = names.map(|name| format!("random:{name}"));
    let options = ["--eager", "--include", "*.db", "--exclude", "./b.*"];
    let report = read(&rig, &options, &files.each_ref().map(String::as_str))?;
    ensure!(line(&report, "a.db")?.0 > 0 && !report.contains('\x1b'), "{report}");
    for name in ["b.db", "c.log"] {
        let (direct, rest) = line(&report, name)?;
        ensure!(direct == 0 && rest.contains(" 3000 ") && rest.contains("patterns"), "{report}");
    }
    Ok(())
}

fn the_report_gives_true_reasons() -> Result<()> {
    need_tool("python3")?;
    let script = r#"
import os
def use(name, flags): return [os.pread(fd, 1, 0) and fd for fd in [os.open(name, flags)] * 300][0]
use("read", os.O_RDONLY)
os.pwrite(use("grown", os.O_RDWR), b"x", 1 << 20)
"#;
    let rig = Rig::new()?;
    for name in ["read", "grown"] {
        rig.volume.file(name, b"abc")?;
    }
    let text = report(byway_run(&rig, &["--report", "--eager"]).args(["python3", "-c", script]))?;
    ensure!(line(&text, "read")?.1.ends_with(": it had not moved yet (1 local)"), "{text}");
    ensure!(line(&text, "grown")?.1.ends_with("new blocks (1 relayed)"), "{text}");
    ensure!(total(&text)? == 601, "{text}");
    Ok(())
}

/// The fork comes after all but one of the log's writes.
fn a_reason_is_blamed_only_for_its_own_calls() -> Result<()> {
    need_tool("python3")?;
    let script = r#"
import os
fd = os.open("log", os.O_WRONLY | os.O_CREAT)
for _ in range(2000): os.write(fd, bytes(4096))
os.wait() if os.fork() else os.write(fd, b"x")
"#;
    let rig = Rig::new()?;
    let text = report(byway_run(&rig, &["--report"]).args(["python3", "-c", script]))?;
    let expected = ": the direct route would not have paid for this use (2000 local); \
        the program forked while it was open (1 local)";
    ensure!(line(&text, "log")?.1.ends_with(expected), "{text}");
    Ok(())
}

/// SQLite takes POSIX locks, and opens with `O_NOFOLLOW`.
fn a_locked_database_stays_local() -> Result<()> {
    need_tool("sqlite3")?;
    let rig = Rig::new()?;
    let sql =
        "create table t(v); insert into t select randomblob(3000) from generate_series(1, 200)";
    for (options, name) in [(&["--report"][..], "one"), (&["--report", "--eager"], "two")] {
        let text = report(byway_run(&rig, options).args(["sqlite3", name, sql]))?;
        let (direct, rest) = line(&text, name)?;
        ensure!(direct == 0 && rest.contains(": the program locked it ("), "{text}");
        ensure!(!rest.contains("O_NOFOLLOW"), "{text}");
    }
    Ok(())
}

/// libc opens and closes these by itself, and the second takes the number of a standard stream.
fn the_report_follows_streams() -> Result<()> {
    need_tool("python3")?;
    let script = r#"
import ctypes, os
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
stream = ctypes.c_void_p(libc.fopen(b"stream", b"r"))
os.read(libc.fileno(stream), 1)
libc.fclose(stream)
reader, writer = os.pipe()
os.read(reader, os.write(writer, b"x"))
os.close(0)
os.read(os.open("input", os.O_RDONLY), 1)
"#;
    let rig = Rig::new()?;
    for name in ["stream", "input"] {
        rig.volume.file(name, b"abc")?;
    }
    let text = report(byway_run(&rig, &["--report"]).args(["python3", "-c", script]))?;
    ensure!(line(&text, "stream")?.1.ends_with("with fopen (1 local)"), "{text}");
    ensure!(line(&text, "input")?.1.contains("a standard stream") && total(&text)? == 2, "{text}");
    Ok(())
}

/// The calls on all routes.
fn total(report: &str) -> Result<u64> {
    let line = report.lines().find(|line| line.ends_with(" total")).context(report.to_owned())?;
    // Each route has a column of calls, and then one of bytes.
    (0..3).map(|route| Ok(line[25 * route..][..13].trim().parse::<u64>()?)).sum()
}

/// One is of another user, one inherits the file, and `dd` duplicates it.
fn the_report_counts_every_descendant() -> Result<()> {
    need_tool("setpriv")?;
    let rig = Rig::new()?;
    rig.volume.file("f", &bytes(1, MIB))?;
    let script = "
        setpriv --reuid 1001 --regid 1001 --clear-groups dd if=f of=/dev/null count=100 status=none
        dd of=/dev/null count=20 status=none < f";
    let text = report(byway_run(&rig, &["--report"]).args(["sh", "-ec", script]))?;
    ensure!(total(&text)? == 120, "{text}");
    Ok(())
}

fn the_variable_moves_files_at_once() -> Result<()> {
    need_tool("python3")?;
    let rig = Rig::new()?;
    rig.volume.file("f", &bytes(1, MIB))?;
    let mut command = byway_run(&rig, &["--report"]);
    let text = report(
        command.env("BYWAY_PREFER_DIRECT", "1").args(["python3", "-c", READER, "random:f"]),
    )?;
    ensure!(line(&text, "f")?.0 > 2000, "{text}");
    Ok(())
}

fn only_a_gain_moves_a_file() -> Result<()> {
    let rig = Rig::new()?;
    for (name, size) in [("uncached", MIB), ("small", MIB), ("scanned", 16 * MIB)] {
        rig.volume.file(name, &bytes(1, size))?;
    }
    let report = read(&rig, &[], &["direct:uncached", "random:small", "sequential:scanned"])?;
    ensure!(line(&report, "uncached")?.0 > 100, "{report}");
    ensure!(line(&report, "small")?.0 == 0 && line(&report, "scanned")?.0 == 0, "{report}");
    Ok(())
}

fn buffered() -> i32 {
    0
}

fn uncached() -> i32 {
    libc::O_DIRECT
}

fn a_file_that_an_outsider_holds_returns(flags: i32) -> Result<()> {
    need_tool("python3")?;
    // Reads that miss the page cache earn a move however busy the CPUs are. An outsider has the
    // file, so they are then relayed, which loses to the page cache.
    let script = r#"
import mmap, os, sys, time
fd, buffer = os.open("f", int(sys.argv[1])), mmap.mmap(-1, 4096)
deadline = time.monotonic() + float(sys.argv[2])
os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
info, calls = os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY), 0
def is_moved(): return bool(int(os.pread(info, 99, 0).split()[3], 8) & os.O_PATH)
for wanted in True, False:
    while is_moved() != wanted:
        assert time.monotonic() < deadline, "it never moved" if wanted else "it never returned"
        if calls % 64 == 0: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.preadv(fd, [buffer], calls % 64 * 4096)
        calls += 1
os.preadv(fd, [buffer], 0)
"#;
    let rig = Rig::new()?;
    let _outsider = fs::File::open(rig.volume.file("f", &bytes(1, 256 * KIB))?)?;
    let limit = patience(std::time::Duration::from_secs(20)).as_secs();
    let mut command = byway_run(&rig, &["--report"]);
    command.args(["python3", "-c", script, &flags.to_string(), &limit.to_string()]);
    let text = report(&mut command)?;
    ensure!(line(&text, "f")?.1.contains("has the file open or mapped ("), "{text}");
    Ok(())
}

fn around_libc(parent: &mut Channel) -> Result<()> {
    let file = fs::File::open(parent.recv::<std::path::PathBuf>()?)?;
    (0..100).try_for_each(|_| file.read_exact_at(&mut [0], 0))?;
    Ok(rustix::io::pread(&file, &mut [0], 0).map(drop)?)
}

fn a_program_with_its_own_system_calls_stays_native() -> Result<()> {
    let rig = Rig::new()?;
    let variables = super::variables(&rig, &["--eager"])?;
    let variables = variables.each_ref().map(|(name, value)| (*name, value.as_path()));
    let mut child = Child::spawn_with(around_libc, Who::Same, &variables)?;
    child.send(&rig.volume.file("f", b"abc")?)?;
    child.finish()
}

/// `cargo install` copies nothing but the command.
fn a_copy_of_the_command_works() -> Result<()> {
    let rig = Rig::new()?;
    let copy = scratch().join("installed byway");
    fs::copy(byway().get_program(), &copy)?;
    let mut command = Command::new(copy);
    command.args(["run", "--eager", "--report", "--socket"]).arg(rig.daemon.socket());
    let report =
        report(command.arg("cmp").args([
            rig.volume.file("one", &bytes(1, MIB))?,
            rig.volume.file("two", &bytes(1, MIB))?,
        ]))?;
    ensure!(line(&report, "one")?.0 > 0, "{report}");
    Ok(())
}
