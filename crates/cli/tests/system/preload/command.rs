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
    the_report_counts_every_descendant,
    only_a_gain_moves_a_file,
    the_variable_moves_files_at_once,
    a_file_that_an_outsider_holds_returns,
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
import fcntl, os
def use(name, flags): return [os.pread(fd, 1, 0) and fd for fd in [os.open(name, flags)] * 300][0]
fcntl.lockf(os.open("locked", os.O_RDWR | os.O_NOFOLLOW), fcntl.LOCK_EX)
use("read", os.O_RDONLY)
os.pwrite(use("grown", os.O_RDWR), b"x", 1 << 20)
"#;
    let rig = Rig::new()?;
    for name in ["locked", "read", "grown"] {
        rig.volume.file(name, b"abc")?;
    }
    let text = report(byway_run(&rig, &["--report", "--eager"]).args(["python3", "-c", script]))?;
    ensure!(line(&text, "locked")?.1.ends_with("the program locked it (local)"), "{text}");
    ensure!(line(&text, "read")?.1.ends_with(": the calls before it moved (local)"), "{text}");
    ensure!(line(&text, "grown")?.1.ends_with("new blocks (relayed)"), "{text}");
    ensure!(total(&text)? == 601, "{text}");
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

fn a_file_that_an_outsider_holds_returns() -> Result<()> {
    need_tool("python3")?;
    // Reads that miss the page cache earn a move however busy the CPUs are. An outsider has the
    // file, so they are then relayed, which loses to the page cache.
    let script = r#"
import os
fd = os.open("f", os.O_RDONLY)
os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
def is_moved():
    flags = open(f"/proc/self/fdinfo/{fd}").read().split()[3]
    return bool(int(flags, 8) & os.O_PATH)
for wanted in True, False:
    while is_moved() != wanted:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        for n in range(64): os.pread(fd, 512, n * 4096)
"#;
    let rig = Rig::new()?;
    let _outsider = fs::File::open(rig.volume.file("f", &bytes(1, 256 * KIB))?)?;
    let text = report(byway_run(&rig, &["--report"]).args(["python3", "-c", script]))?;
    ensure!(line(&text, "f")?.1.contains("has the file open or mapped (local)"), "{text}");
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
