//! Runs each test in a process of its own.
//!
//! With privilege, that process is the first of a new PID namespace and has a private mount
//! namespace. However it ends, the kernel then kills its children and drops its mounts, and its
//! loop devices detach themselves.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result, bail};
use libtest_mimic::{Arguments, Completion, Trial};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{
    Resource, Rlimit, Signal, getpid, getrlimit, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::UnshareFlags;

use super::{child, patience, property, sys, totals};

const RUN_TEST: &str = "--run-test";
const SCRATCH: &str = "BYWAY_TEST_SCRATCH";
const TIMEOUT: Duration = Duration::from_secs(180);

pub struct Test {
    pub path: &'static str,
    pub run: fn() -> Result<()>,
}
inventory::collect!(Test);

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("system::")
    }
}

/// Registers tests. `name(argument)` runs `name(argument())`, as the test `name::argument`.
macro_rules! tests {
    ($($name:ident $(($argument:ident))?),* $(,)?) => {$(
        inventory::submit!($crate::support::runner::Test {
            path: concat!(module_path!(), "::", stringify!($name) $(, "::", stringify!($argument))?),
            run: || $name($($argument())?),
        });
    )*};
}

/// Registers functions that [`Child::spawn`](super::Child::spawn) may run in another process.
macro_rules! roles {
    ($($name:ident),* $(,)?) => {$(
        inventory::submit!($crate::support::runner::Role {
            path: concat!(module_path!(), "::", stringify!($name)),
            run: $name,
        });
    )*};
}
pub(crate) use {roles, tests};

pub struct Role {
    pub path: &'static str,
    pub run: fn(&mut child::Channel) -> Result<()>,
}
inventory::collect!(Role);

#[derive(Debug)]
pub(super) struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// The error that ends a test as skipped, for the reason given.
pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Skip(reason.into()).into())
}

/// This test's own folder on disk. Every user can enter it.
pub fn scratch() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| env::var_os(SCRATCH).expect("set by the runner").into())
}

/// The name of the test that this process runs.
pub(super) fn test_name() -> String {
    env::args().nth(2).unwrap_or_default()
}

/// Whether this test got its namespaces, and so may mount.
pub(super) fn is_confined() -> bool {
    getpid().is_init() || (is_guest() && env::args().nth(1).is_some_and(|mode| mode == RUN_TEST))
}

/// Whether this is the guest of `tests/guest/run`, which is thrown away afterwards. Tests get no
/// PID namespace there, because the guard must see every thread.
pub fn is_guest() -> bool {
    let options = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    options.split_whitespace().any(|option| option == "byway.test_guest")
}

pub fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().collect();
    let result = match arguments.get(1).map(String::as_str) {
        Some(RUN_TEST) => run_here(&arguments[2]),
        Some(child::RUN_ROLE) => child::run_role(&arguments[2], &arguments[3]),
        _ => return run_all(),
    };
    totals::print_own();
    result.map_or_else(failure, |()| ExitCode::SUCCESS)
}

/// Prints the error that ends this process.
pub fn failure(error: anyhow::Error) -> ExitCode {
    eprintln!("{error:?}");
    ExitCode::FAILURE
}

/// Every test's name, in order.
pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = inventory::iter::<Test>().map(Test::name).collect();
    names.sort_unstable();
    names
}

fn run_all() -> ExitCode {
    let arguments = Arguments::from_args();
    let capture = !arguments.nocapture;
    let limit = patience(TIMEOUT) * property::time_factor();
    let trial = |name: &'static str| {
        Trial::ignorable_test(name, move || {
            match supervise(command(name)?, capture, limit, &AtomicBool::new(false)) {
                Ok(Ending::Passed(_)) => Ok(Completion::Completed),
                Ok(Ending::Skipped(reason)) => Ok(Completion::ignored_with(reason)),
                Ok(Ending::Interrupted) => unreachable!("nothing sets the flag"),
                Err(error) => Err(format!("{error:#}").into()),
            }
        })
    };
    libtest_mimic::run(&arguments, names().into_iter().map(trial).collect()).exit_code()
}

/// How a test ended, if it did not fail.
pub enum Ending {
    /// With its output, if that was captured.
    Passed(String),
    Skipped(String),
    Interrupted,
}

/// What runs one test, for [`supervise`].
pub fn command(name: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args([RUN_TEST, name]);
    Ok(command)
}

/// Runs a test in namespaces and a folder of its own, until it ends, `limit` has passed or
/// `interrupted` is set.
pub fn supervise(
    command: Command,
    capture: bool,
    limit: Duration,
    interrupted: &AtomicBool,
) -> Result<Ending> {
    // A thread can start only one PID namespace, so each test takes a new thread.
    thread::scope(|scope| {
        let supervisor = scope.spawn(|| supervise_here(command, capture, limit, interrupted));
        supervisor.join().expect("the supervisor does not panic")
    })
}

fn supervise_here(
    mut command: Command,
    capture: bool,
    limit: Duration,
    interrupted: &AtomicBool,
) -> Result<Ending> {
    // /var/tmp is on a disk even where /tmp is not.
    let scratch = tempfile::Builder::new()
        .prefix("byway-test-")
        .tempdir_in(env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))?;
    fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
    let log_path = scratch.path().join("output.log");
    let log = fs::File::create(&log_path)?;

    command.stdin(Stdio::null()).env(SCRATCH, scratch.path());
    // No test may find a daemon that it did not start.
    command.env("BYWAY_SOCKET", scratch.path().join("no-daemon.sock"));
    command.env_remove("BYWAY_REQUIRE_DIRECT");
    // Most tests are of the device. Those of the default open with `prefer_direct(false)`.
    command.env("BYWAY_PREFER_DIRECT", "1");
    if capture {
        command.stdout(log.try_clone()?).stderr(log);
    }
    // Without privilege this fails; the test finds itself unconfined and skips what needs root.
    if !is_guest() {
        let _ = sys::unshare(UnshareFlags::NEWPID);
    }
    let mut process = command.spawn()?;

    let output = || String::from_utf8_lossy(&fs::read(&log_path).unwrap_or_default()).into_owned();
    let started = Instant::now();
    let status = loop {
        let status = process.try_wait()?;
        // Ctrl-C reaches the test's processes too, so their failure then means nothing.
        if interrupted.load(Relaxed) {
            process.kill()?;
            process.wait()?;
            return Ok(Ending::Interrupted);
        } else if let Some(status) = status {
            break status;
        }
        if started.elapsed() > limit {
            process.kill()?;
            bail!("timed out after {limit:?}\n{}", output());
        }
        thread::sleep(Duration::from_millis(10));
    };
    if !status.success() {
        bail!("{status}\n{}", output());
    }
    Ok(match fs::read_to_string(scratch.path().join("skipped")) {
        Ok(reason) => Ending::Skipped(reason),
        Err(_) => Ending::Passed(output()),
    })
}

fn run_here(name: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    if is_confined() {
        confine().context("entering a private mount namespace")?;
    }
    let test = inventory::iter::<Test>().find(|test| test.name() == name);
    (test.context("no such test")?.run)().or_else(|error| match error.downcast_ref::<Skip>() {
        Some(Skip(reason)) => Ok(fs::write(scratch().join("skipped"), reason)?),
        None => Err(error),
    })
}

fn confine() -> Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    // Unmounts elsewhere still arrive, so this namespace keeps nobody's device busy.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(mount("proc", "/proc", "proc", MountFlags::empty(), None)?)
}
