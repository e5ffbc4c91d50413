//! The `byway` command as its user meets it: mistakes, `serve`'s settings, `status`, the demo and
//! the benchmarks.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::mount::MountFlags;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

use crate::support::*;

tests![
    a_mistake_gets_one_line,
    a_mistake_in_the_file_is_named_with_its_line,
    the_sockets_group_and_mode_decide_who_connects,
    status_shows_names_as_text,
    the_demo_runs_directly_and_cleans_up,
    the_demo_cleans_up_after_ctrl_c,
    the_demo_without_root_says_that_it_is_local,
    doctor_tries_the_direct_route,
    bench_leaves_a_users_volume_as_it_was,
];

pub const RECORDS: &str = "/run/byway-volumes";

/// Gives this test records of its own, which go with its mount namespace.
pub fn private_records() -> Result<()> {
    need_root()?;
    fs::create_dir_all(RECORDS)?;
    Ok(rustix::mount::mount("records", RECORDS, "tmpfs", MountFlags::empty(), c"mode=700")?)
}

/// Checks that `command` fails with one line that holds `cause`.
pub fn refusal(command: &mut Command, cause: &str) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8(output.stderr)?;
    let is_clear = said.lines().count() == 1 && said.starts_with("byway: ") && said.contains(cause);
    ensure!(matches!(output.status.code(), Some(1 | 2)) && is_clear, "{command:?}: {said}");
    Ok(())
}

fn a_mistake_gets_one_line() -> Result<()> {
    for (arguments, cause) in [
        ("stats", "'status'"),
        ("status --jsn", "'--json'"),
        ("status", "start `byway serve DIR`"),
        ("volume create", "<DIR>"),
        ("volume create v --size big", "such as 512M"),
        ("volume create v --fs btrfs", "use ext4 or xfs"),
        ("volume pause .", "no daemon"),
        ("serve", "name a folder"),
        ("serve . --socket-mode 999", "octal"),
        ("serve . --config missing.toml", "missing.toml"),
        ("bench reed", "--list"),
        ("bench --duration soon", "such as 50ms"),
        ("bench --dir missing", "not a folder"),
    ] {
        refusal(byway().current_dir(scratch()).args(arguments.split(' ')), cause)?;
    }
    Ok(())
}

fn a_mistake_in_the_file_is_named_with_its_line() -> Result<()> {
    let path = scratch().join("byway.toml");
    for (text, cause) in [
        ("# A comment.\r\ndirs = []\r\npolers = 2\r\n", "line 3: unknown field `polers`"),
        ("\npollers = \"many\"\n", "line 2: "),
        ("dirs = []\n\nsocket-mode = \"rw\"\n", "line 3: "),
        ("dirs = [\"/a\n", "line 1: "),
        ("\n\n\nmax-dma = \"lots\"\n", "line 4: "),
    ] {
        fs::write(&path, text)?;
        refusal(byway().args(["serve", "--config"]).arg(&path), cause)?;
    }
    Ok(())
}

fn the_sockets_group_and_mode_decide_who_connects() -> Result<()> {
    let volume = ext4().mount()?;
    let config = scratch().join("byway.toml");
    // The folder is relative to the file, and the flag overrides the mode.
    let dir = volume.dir().strip_prefix(scratch())?;
    fs::write(&config, format!("dirs = [{dir:?}]\nsocket-group = 1500\nsocket-mode = \"666\"\n"))?;
    let options = ["--config", config.to_str().context("UTF-8")?, "--socket-mode", "660"];
    let mut daemon = Daemon::serve_with(&[], &options)?;
    eventually("it has its group", || Ok(fs::metadata(daemon.socket())?.gid() == 1500))?;
    assert_eq!(fs::metadata(daemon.socket())?.mode() & 0o777, 0o660);
    ensure!(run(daemon.command().arg("status").uid(1001).gid(1500))?.contains("serving"));
    refusal(daemon.command().arg("status").uid(1001).gid(1001), "may not connect")?;
    daemon.stop()?;
    ensure!(!daemon.socket().exists(), "the socket is left");
    Ok(())
}

fn status_shows_names_as_text() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("a\n\x1b[2Jb", &bytes(1, 4096))?;
    let file = rig.direct(&path)?;
    file.read_exact_at(&mut [0; 512], 0)?;
    let text = run(rig.daemon.command().arg("status"))?;
    let line = text.lines().find(|line| line.contains(r"a\n\u{1b}[2Jb")).context(text.clone())?;
    ensure!(line.ends_with("direct"), "{text}");
    let json: Value = serde_json::from_str(&run(rig.daemon.command().args(["status", "--json"]))?)?;
    ensure!(json["direct_ops"].as_u64() > Some(0) && json["kernel_ops"] == 0, "{json}");
    assert_eq!(json["files"][0]["path"].as_str(), path.to_str());

    run(rig.daemon.command().args(["volume", "pause"]).arg(rig.volume.dir()))?;
    ensure!(run(rig.daemon.command().arg("status"))?.contains("kernel: the volume is paused"));
    run(rig.daemon.command().args(["volume", "resume"]).arg(rig.volume.dir()))?;
    await_direct(&file)
}

fn temporary() -> PathBuf {
    scratch().join("tmp")
}

/// The command, with a temporary folder of its own.
fn contained(arguments: &[&str]) -> Result<Command> {
    fs::create_dir_all(temporary())?;
    fs::set_permissions(temporary(), Permissions::from_mode(0o1777))?;
    let mut command = byway();
    command.args(arguments).env("TMPDIR", temporary()).env_remove("SPDK_DIR");
    Ok(command)
}

fn nothing_is_left() -> Result<()> {
    assert_eq!(fs::read_dir(temporary())?.count() + fs::read_dir(RECORDS)?.count(), 0);
    // The test is alone in its PID namespace.
    let names = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
    let processes: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    assert_eq!(processes, [1]);
    Ok(())
}

fn the_demo_runs_directly_and_cleans_up() -> Result<()> {
    private_records()?;
    let text = run(&mut contained(&["demo"])?)?;
    for user in [65534, 65533] {
        let line = format!("user {user}: read and verified all 20000 (route: direct)");
        ensure!(text.contains(&line), "{text}");
    }
    for part in ["cached, 512 B", "by the device", "io_uring", "one chain"] {
        ensure!(text.contains(part), "{text}");
    }
    nothing_is_left()
}

fn the_demo_cleans_up_after_ctrl_c() -> Result<()> {
    private_records()?;
    // Interrupt it while it makes its volume, and then while its clients run.
    for lines in [0, 3] {
        let mut demo = contained(&["demo"])?.process_group(0).stdout(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(demo.stdout.take().context("a pipe")?).lines();
        eventually("it has begun", || Ok(fs::read_dir(RECORDS)?.count() > 0))?;
        output.by_ref().take(lines).for_each(drop);
        kill_process_group(Pid::from_child(&demo), Signal::INT)?;
        kill_process(Pid::from_child(&demo), Signal::INT)?;
        assert_eq!(demo.wait()?.code(), Some(130));
        nothing_is_left()?;
    }
    Ok(())
}

fn the_demo_without_root_says_that_it_is_local() -> Result<()> {
    let mut demo = contained(&["demo"])?;
    if need_root().is_ok() {
        demo.uid(1001).gid(1001);
    }
    let text = run(&mut demo)?;
    ensure!(text.contains("local route") && text.contains("verified all 20000"), "{text}");
    assert_eq!(fs::read_dir(temporary())?.count(), 0);
    Ok(())
}

fn doctor_tries_the_direct_route() -> Result<()> {
    private_records()?;
    ensure!(run(&mut contained(&["doctor"])?)?.contains("read a file directly"));
    refusal(contained(&["doctor"])?.uid(1001), "MISSING")?;
    nothing_is_left()
}

fn bench_leaves_a_users_volume_as_it_was() -> Result<()> {
    private_records()?;
    let dir = scratch().join("volume");
    run(byway().args(["volume", "create", "--size", "64M"]).arg(&dir))?;
    fs::write(dir.join("data"), "theirs")?;
    let quickly = "--json --file-size 4M --duration 1ms --rounds 1";
    let mut bench = contained(&["bench", "read/4KiB", "overwrite/4KiB/qd1", "disk-read/qd1"])?;
    bench
        .args(quickly.split(' '))
        .arg("--dir")
        .arg(&dir)
        .arg("--report")
        .arg(scratch().join("out"));
    let results: Value = serde_json::from_str(&run(&mut bench)?)?;

    let [reads, _, overwrites, disk] = &results["cells"].as_array().context("cells")?[..] else {
        bail!("{results}");
    };
    ensure!(reads["rows"][1]["ratio"].is_f64() && overwrites["rows"][0]["role"] == "byway");
    ensure!(disk["skipped"].is_string(), "{disk}");
    ensure!(fs::read_to_string(scratch().join("out/index.html"))?.contains("<svg"));
    assert_eq!(sh(r#"cd "$1" && ls -A && cat data"#, &[&dir])?, "data\nlost+found\ntheirs");
    run(byway().args(["volume", "destroy"]).arg(&dir))?;
    nothing_is_left()
}
