//! `byway run`: starts a program with the preload library.

mod library;
mod report;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use byway_client::{Session, Urgency};
use byway_preload_setup::{ASAN_OPTION, Settings, Statistics, VARIABLE, Volume};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::daemon::Socket;
use crate::printable;

/// The arguments of `byway run`.
#[derive(clap::Args)]
pub struct Args {
    /// Afterwards, print how much of each file's I/O took each route, and why
    #[arg(long)]
    report: bool,
    /// Move only files that match: a name such as '*.sst', a folder, or a path
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    include: Vec<String>,
    /// Never move files that match
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    exclude: Vec<String>,
    /// Move each file after its first read or write, and keep it even if that is slower
    #[arg(long)]
    eager: bool,
    /// Move files even if the program or its libraries hold system calls; they must not use them on those
    #[arg(long)]
    assume_libc: bool,
    #[command(flatten)]
    socket: Socket,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The library sees files by their real, absolute paths, so a pattern's fixed start is resolved.
fn pattern(text: &str) -> Result<String> {
    glob::Pattern::new(text)?;
    if !text.contains('/') {
        return Ok(text.into());
    }
    let path = std::path::Path::new(text);
    let resolved = path.ancestors().find_map(|start| {
        let real = std::path::Path::new(".").join(start).canonicalize().ok()?;
        let real = std::path::PathBuf::from(glob::Pattern::escape(&real.to_string_lossy()));
        Some(real.join(path.strip_prefix(start).ok()?).components().as_path().to_owned())
    });
    Ok(resolved.context("the working folder is gone")?.to_string_lossy().into())
}

pub fn run(args: Args) -> Result<()> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let statistics = args.report.then(library::statistics_file).transpose();
    let statistics = statistics.context("cannot make a file for the report")?;
    let path = statistics.as_ref().map(|(file, _)| file.path().into());
    let is_preloaded = preload(&mut command, &args, path)
        .inspect_err(|error| warn(&format!("running without Byway: {error:#}")))
        .is_ok();
    let Some(file) = statistics.filter(|_| is_preloaded) else {
        let error = command.exec();
        exit_unstarted(&command, &error);
    };
    let statistics = Statistics::map(file.0.as_file())?;
    let status = supervise(&mut command);
    drop(file);
    let status = status.unwrap_or_else(|error| exit_unstarted(&command, &error));
    let _ = io::stderr().write_all(report::render(statistics.files()).as_bytes());
    if let Some(signal) = status.signal() {
        // The program has left its own core, if any.
        let _ =
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}

fn preload(command: &mut Command, args: &Args, statistics: Option<OsString>) -> Result<()> {
    // The command can do without the daemon, so it does not wait long for one that is stopped.
    if let Err(error) = Session::connect(&args.socket.path(), Urgency::Optional)
        && matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::WouldBlock)
    {
        return Err(error).context("the daemon may be stopped");
    }
    let status = args.socket.connect()?.status()?;
    let (served, cache_size) = (status.volumes, status.cache.limit_bytes);
    let volumes =
        served.iter().filter(|volume| volume.unsupported.is_none()).filter_map(|volume| {
            let device = std::fs::metadata(&volume.dir).ok()?.dev();
            Some(Volume { device, is_in_memory: volume.medium == "memory", cache_size })
        });
    let settings = Settings {
        socket: std::path::absolute(args.socket.path())?.into(),
        volumes: volumes.collect(),
        include: args.include.clone(),
        exclude: args.exclude.clone(),
        eager: args.eager,
        assume_libc: args.assume_libc,
        statistics,
    };
    let libraries = library::add_to(&std::env::var_os("LD_PRELOAD").unwrap_or_default())?;
    // The library sets this default too, but a program's own defaults would hide those.
    let mut asan_options = OsStr::from_bytes(ASAN_OPTION.to_bytes()).to_owned();
    if let Some(options) = std::env::var_os("ASAN_OPTIONS") {
        asan_options.extend([":".into(), options]);
    }
    command
        .env("ASAN_OPTIONS", asan_options)
        .env("LD_PRELOAD", libraries)
        .env(OsStr::from_bytes(VARIABLE.to_bytes()), settings.encode());
    Ok(())
}

/// Runs the program to its end, and passes on the signals that other processes send to this one.
/// The terminal's reach the program by themselves.
fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    // The program starts first, so that it inherits which signals are ignored.
    let mut child = command.spawn()?;
    let signals = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(signals)?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let sent = signals.wait().filter(|info| info.si_code <= 0);
        for signal in sent.filter_map(|info| Signal::from_named_raw(info.si_signo)) {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "byway: {}", printable(message));
}

/// Ends with the status that a shell would give.
fn exit_unstarted(command: &Command, error: &io::Error) -> ! {
    warn(&format!("cannot run {:?}: {error}", command.get_program()));
    std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
