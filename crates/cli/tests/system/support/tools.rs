//! Outside programs, prerequisites and waiting.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use super::runner::{is_confined, scratch, skip};

/// Skips the test unless it may mount file systems.
pub fn need_root() -> Result<()> {
    match is_confined() {
        true => Ok(()),
        false => skip("needs root"),
    }
}

/// Skips the test unless `program` is on the path.
pub fn need_tool(program: &str) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    match env::split_paths(&path).any(|folder| folder.join(program).is_file()) {
        true => Ok(()),
        false => skip(format!("{program} is not installed")),
    }
}

/// The `byway` command, at a path that every user can reach.
pub fn byway() -> Command {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    Command::new(PATH.get_or_init(|| {
        let built = env::var_os("BYWAY_TEST_BIN").unwrap_or(env!("CARGO_BIN_EXE_byway").into());
        let built = fs::canonicalize(built).expect("the byway command exists");
        let (true, Some(folder), Some(name)) = (is_confined(), built.parent(), built.file_name())
        else {
            return built;
        };
        let public = scratch().join("bin");
        fs::create_dir(&public).expect("the scratch folder is writable");
        rustix::mount::mount_bind(folder, &public).expect("a confined test may mount");
        public.join(name)
    }))
}

/// Runs a command that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("{command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let status = output.status;
    ensure!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    Ok(stdout)
}

/// Runs a shell script that must succeed, with `paths` as `$1`, `$2` and so on.
pub fn sh(script: &str, paths: &[&Path]) -> Result<String> {
    run(Command::new("sh").args(["-ec", script, "sh"]).args(paths))
}

/// A time limit, stretched by `BYWAY_TEST_PATIENCE` for slow machines.
pub fn patience(limit: Duration) -> Duration {
    let factor = env::var("BYWAY_TEST_PATIENCE");
    limit * factor.map_or(1, |text| text.parse().expect("a whole number"))
}

/// Far longer than anything healthy takes, and far shorter than the kernel's `lease-break-time`.
const WAIT_LIMIT: Duration = Duration::from_secs(20);

/// Waits until `condition` holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !condition().with_context(|| format!("waiting until {what}"))? {
        let waited = started.elapsed();
        ensure!(waited < patience(WAIT_LIMIT), "gave up waiting until {what}");
        thread::sleep((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    Ok(())
}

/// Fails if `action` succeeded only because a lease ran out.
pub fn promptly<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    let value = action()?;
    let waited = started.elapsed();
    ensure!(waited < patience(WAIT_LIMIT), "stuck for {waited:?}");
    Ok(value)
}
