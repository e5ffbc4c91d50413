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
    only_a_gain_moves_a_file,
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
    // An outsider has the file, so a moved descriptor's calls go the long way, through the daemon.
    let script = r#"
import os, time
fd, deadline, has_moved = os.open("f", os.O_RDONLY), time.time() + 3, False
def is_moved():
    flags = open(f"/proc/self/fdinfo/{fd}").read().split()[3]
    return bool(int(flags, 8) & os.O_PATH)
while is_moved() or not has_moved:
    has_moved |= is_moved()
    for n in range(200): os.pread(fd, 512, n * 7919)
    if time.time() > deadline + 60 * has_moved: os._exit(1 if has_moved else 2)
"#;
    let rig = Rig::new()?;
    let _outsider = fs::File::open(rig.volume.file("f", &bytes(1, 8 * MIB))?)?;
    let output = byway_run(&rig, &["--report"]).args(["python3", "-c", script]).output()?;
    let report = String::from_utf8(output.stderr)?;
    if output.status.code() == Some(2) {
        return skip("the machine is too busy for the file to move");
    }
    ensure!(output.status.success(), "{report}");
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
