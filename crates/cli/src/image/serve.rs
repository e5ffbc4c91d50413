//! `byway disk serve`.

pub mod routed;

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow, bail, ensure};
use byway::disk::{Host, Listener, Shape};
use byway::{File, Reason, Route, Runtime};
use byway_functions::{Claim, Lender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::daemon::Socket;
use crate::{printable, size};

/// The name that SPDK looks for in the folder that it is given.
const SPDK_NAME: &str = "cntrl";

#[derive(clap::Args)]
pub struct Args {
    /// The disk's file, under a folder that the daemon serves
    file: PathBuf,
    /// The vfio-user socket to make. In a folder it is named cntrl, as SPDK expects
    #[arg(long, value_name = "PATH")]
    listen: PathBuf,
    /// The socket's permissions, in octal. Whoever may connect has the disk
    #[arg(long, value_name = "MODE", default_value = "600", value_parser = parse_mode)]
    listen_mode: u32,
    /// Write-protect the disk
    #[arg(long)]
    read_only: bool,
    /// The size of a logical block, 512 or 4K [default: 512]
    #[arg(long, value_name = "BYTES", value_parser = size::parse::<u32>)]
    block_size: Option<u32>,
    /// Offer no discard, so that the file keeps its blocks
    #[arg(long)]
    no_discard: bool,
    /// Let a virtual machine map the doorbells, which are then polled on a timer. For guests whose
    /// driver has no shadow doorbells
    #[arg(long)]
    map_doorbells: bool,
    #[command(flatten)]
    routing: routed::Args,
    #[command(flatten)]
    daemon: Socket,
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok();
    mode.filter(|mode| *mode <= 0o777).ok_or("write a mode in octal, such as 660")
}

pub fn run(args: Args) -> Result<()> {
    if let Some(options) = routed::options(&args)? {
        return routed::run(&args, options);
    }
    let runtime = args.daemon.connect()?;
    let file = args.open(&runtime)?;
    let claim = (!args.read_only).then(|| Claim::take(&runtime, &args.file)).transpose()?;
    let lender = claim.as_ref().map(|_| Lender::new(&args.file)).transpose()?;
    let (shape, (stop, stopper)) = (args.shape(&file)?, stop_on(&[SIGINT, SIGTERM, SIGHUP])?);
    let listener = args.bind(shape)?;
    std::thread::scope(|scope| {
        if let Some(lender) = &lender {
            scope.spawn(|| lender.lend_to_grow(stop.as_fd(), || listener.reattach()));
        }
        let served = serve(&listener, &stop, |host| {
            claim.iter().for_each(Claim::reconnect);
            file.attach_disk(shape.resized(file.metadata()?.len()), host)
        });
        _ = stopper.shutdown(std::net::Shutdown::Write);
        served
    })
}

impl Args {
    fn open(&self, runtime: &Runtime) -> Result<File> {
        let path = &self.file;
        let is_regular = fs::metadata(path).map_or(true, |metadata| metadata.is_file());
        ensure!(is_regular, "{path:?} is not a regular file; make one with `byway disk create`");
        let file =
            runtime.options().read(true).write(!self.read_only).prefer_direct(true).open(path);
        let file = file.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("there is no {path:?}; make it with `byway disk create`")
            }
            _ if self.read_only => anyhow!("cannot read {path:?}: {error}"),
            _ => anyhow!("cannot open {path:?} to read and write: {error}; try --read-only"),
        })?;
        let route = file.route();
        // Only the daemon can be the controller, and it lists each file that it has.
        let name = path.canonicalize()?;
        let is_listed = || {
            runtime.status().map(|all| all.files.iter().any(|f| f.path == name.to_string_lossy()))
        };
        match route {
            Route::Direct => {}
            Route::Kernel(Reason::NotServed) => {
                bail!("{path:?} is not under a served folder; `byway status` lists them")
            }
            Route::Kernel(why) if is_listed()? => note(&format!("on the kernel route, as {why}")),
            Route::Kernel(why) => bail!("the daemon cannot serve {path:?}: {why}"),
        }
        Ok(file)
    }

    fn shape(&self, file: &File) -> Result<Shape> {
        let metadata = file.metadata()?;
        let shape = Shape {
            block_size: self.block_size.unwrap_or(512),
            read_only: self.read_only,
            deallocates: !self.no_discard && !self.read_only,
            map_doorbells: self.map_doorbells,
            id: identity(&metadata),
            ..Shape::new(metadata.len())
        };
        let remedy = "resize it with `truncate`, or change --block-size";
        shape.check().map_err(|why| anyhow!("cannot serve {:?}: {why}; {remedy}", self.file))?;
        Ok(shape)
    }

    fn bind(&self, shape: Shape) -> Result<Listener> {
        let is_folder = self.listen.is_dir() || self.listen.as_os_str().as_bytes().ends_with(b"/");
        let path = if is_folder { self.listen.join(SPDK_NAME) } else { self.listen.clone() };
        let listener = Listener::bind(&path, self.listen_mode)
            .map_err(|error| anyhow!("cannot listen on {path:?}: {error}; change --listen"))?;
        note(&format!("serving {:?} ({}) on {path:?}", self.file, size::show(shape.bytes)));
        sd_notify::notify(false, &[sd_notify::NotifyState::Ready])
            .context("cannot notify systemd")?;
        Ok(listener)
    }
}

/// Gives each host to `attach`, until `stop` is readable.
fn serve(
    listener: &Listener,
    stop: &UnixStream,
    mut attach: impl FnMut(&Host<'_>) -> io::Result<()>,
) -> Result<()> {
    let mut last_failure = None;
    Ok(listener.run(stop.as_fd(), |host| {
        let result = attach(host);
        let failure = result.as_ref().err().map(|error| match error.kind() {
            ErrorKind::NotConnected => "a host is waiting for the daemon to come back".into(),
            _ => format!("a host cannot be attached: {error}"),
        });
        if failure.is_none() || failure != last_failure {
            note(failure.as_deref().unwrap_or("a host has attached"));
        }
        last_failure = failure;
        result
    })?)
}

/// A socket that the signals make readable, and its other end.
fn stop_on(signals: &[i32]) -> io::Result<(UnixStream, UnixStream)> {
    let (stop, stopper) = UnixStream::pair()?;
    for &signal in signals {
        signal_hook::low_level::pipe::register(signal, stopper.try_clone()?)?;
    }
    Ok((stop, stopper))
}

/// The same for a file under any name and after a reboot, and different for a copy of it.
fn identity(metadata: &Metadata) -> u128 {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let born = born.map_or(metadata.dev().into(), |born| born.as_nanos());
    // An odd multiplier, and a fold, spread every bit over the serial number.
    let mixed = (born << 64 | u128::from(metadata.ino()))
        .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    mixed ^ mixed >> 64
}

/// A closed standard error is no reason to take a guest's disk away.
fn note(text: &str) {
    let _ = writeln!(io::stderr(), "byway: {}", printable(text));
}
