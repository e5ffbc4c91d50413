//! `byway disk serve` for a disk with functions or a classifier.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use byway::disk::Shape;
use byway_functions::{Classifier, DiskOptions, Format, Supervisor, mirroring};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::{identity, note};
use crate::image::OpenArgs;

#[derive(clap::Args)]
#[group(id = "routing")]
pub struct Args {
    #[command(flatten)]
    open: OpenArgs,
    /// Route requests with this BPF object, and load it again on SIGHUP
    #[arg(long, value_name = "OBJECT")]
    classifier: Option<PathBuf>,
    /// Run this program as the disk's function, on top of its format
    #[arg(long, value_name = "PROGRAM")]
    function: Option<PathBuf>,
    /// Use the router for a raw disk too, so that it can be given a mirror while it is served
    #[arg(long)]
    routed: bool,
}

fn start_log() {
    let log = tracing_subscriber::fmt().with_target(false).without_time();
    log.log_internal_errors(false).with_writer(io::stderr).init();
}

/// The process that runs a disk's own functions.
pub fn function() -> Result<()> {
    start_log();
    Ok(byway_functions::run_function(Ok)?)
}

/// How to open the disk, if it needs the router.
pub fn options(args: &super::Args) -> Result<Option<DiskOptions>> {
    let Args { open, classifier, function, routed } = &args.routing;
    // The plain server has the best words for what is not a file.
    if !args.file.is_file() {
        return Ok(None);
    }
    let runtime = args.daemon.connect()?;
    let options = open.options(&runtime, &args.file, !args.read_only)?;
    let asked = *routed || classifier.is_some() || function.is_some() || options.secret.is_some();
    let needed =
        options.format != Some(Format::Raw) || mirroring::status(&runtime, &args.file)?.is_some();
    Ok((asked || needed).then_some(options))
}

fn load(path: &Path) -> Result<Classifier> {
    std::fs::read(path)
        .and_then(|object| Classifier::new(&object))
        .with_context(|| format!("cannot load {path:?}"))
}

/// A snapshot replaces the disk's file, so a guest knows the disk by its folder and name.
fn lasting_identity(disk: &Path) -> Result<u128> {
    let (folder, name) = disk.parent().zip(disk.file_name()).context("the disk has no folder")?;
    // FNV-1a.
    let mix = |id: u128, &byte| (id ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b);
    let id = name.as_encoded_bytes().iter().fold(identity(&folder.metadata()?), mix);
    Ok(id ^ id >> 64)
}

pub fn run(args: &super::Args, options: DiskOptions) -> Result<()> {
    start_log();
    let classifier = args.routing.classifier.as_deref();
    let program = match &args.routing.function {
        Some(program) => Command::new(std::path::absolute(program)?),
        None => {
            // This very program, even if an upgrade has since replaced its file.
            let mut this = Command::new("/proc/self/exe");
            this.arg0("byway").args(["disk", "function"]);
            this
        }
    };
    let first = classifier.map_or_else(|| Ok(Classifier::cache()), load)?;
    let mut supervisor =
        Supervisor::start(&args.daemon.path(), &args.file, &options, program, first)?;
    drop(options);
    let theirs = supervisor.shape();
    let block_size = args.block_size.unwrap_or(theirs.block_size);
    ensure!(
        block_size >= theirs.block_size,
        "the disk is encrypted in larger sectors than that block size"
    );
    let shape = Shape {
        block_size,
        boundary: if theirs.boundary < block_size { 0 } else { theirs.boundary },
        // A classifier of the user's own knows nothing of discards.
        deallocates: theirs.deallocates && !args.no_discard && classifier.is_none(),
        map_doorbells: args.map_doorbells,
        id: lasting_identity(&args.file.canonicalize()?)?,
        ..theirs
    };
    shape.check().map_err(|why| anyhow!("cannot serve {:?}: {why}", args.file))?;

    let (mut event, wake) = UnixStream::pair()?;
    let stops: &[_] =
        if classifier.is_some() { &[SIGINT, SIGTERM] } else { &[SIGINT, SIGTERM, SIGHUP] };
    if classifier.is_some() {
        signal_hook::low_level::pipe::register(SIGHUP, wake.try_clone()?)?;
    }
    let (attach, (stop, stopper)) = (supervisor.attacher(shape), super::stop_on(stops)?);
    let listener = args.bind(shape)?;
    std::thread::scope(|scope| {
        let listening = scope.spawn(|| {
            let result = super::serve(&listener, &stop, attach);
            _ = wake.shutdown(std::net::Shutdown::Write);
            result
        });
        let mut supervise = || -> Result<()> {
            loop {
                supervisor.run_until(event.as_fd(), || listener.reattach())?;
                if event.read(&mut [0; 64])? == 0 {
                    return Ok(());
                } else if let Some(path) = classifier {
                    match load(path).and_then(|new| Ok(supervisor.replace_classifier(new)?)) {
                        Ok(()) => note(&format!("now routing with the new {path:?}")),
                        Err(error) => note(&format!("{error:#}; the old classifier stays")),
                    }
                }
            }
        };
        let supervised = supervise();
        _ = stopper.shutdown(std::net::Shutdown::Write);
        supervised.and(listening.join().map_err(|_| anyhow!("the listener panicked"))?)
    })?;
    Ok(supervisor.finish()?)
}
