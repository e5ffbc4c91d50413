//! `byway serve`.

mod metrics;
pub mod settings;
mod tenants;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use byway_kernel_shim::{Config, Daemon, Members, StartError, Wake};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

use self::settings::{Lines, Settings};
use crate::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Read settings from this TOML file, whose keys are these options' names; options override it.
    /// SIGHUP and `byway reload` read it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Never open a block device for writing; `doctor` starts its trial so
    #[arg(long, hide = true)]
    read_only_devices: bool,
    #[command(flatten)]
    settings: Settings,
}

/// Everything that the settings decide.
struct Setup {
    config: Config,
    log_level: LevelFilter,
    tenants: Vec<tenants::Tenant>,
    metrics: Option<metrics::Address>,
    lines: Lines,
}

impl Setup {
    fn read(args: &Args) -> Result<Self> {
        let mut setup = Self {
            config: Config::new(Vec::new(), byway::socket_path()),
            log_level: LevelFilter::INFO,
            tenants: Vec::new(),
            metrics: None,
            lines: Lines::default(),
        };
        if let Some(path) = &args.config {
            let (settings, lines) = Settings::read(path)?;
            setup.lines = lines;
            settings.apply(&mut setup);
        }
        // Folders on the command line are there now, but a file is read at every boot.
        setup.config.expects_mounts = args.settings.dirs.is_empty();
        setup.config.read_only_devices = args.read_only_devices;
        args.settings.clone().apply(&mut setup);
        for (index, tenant) in std::mem::take(&mut setup.tenants).into_iter().enumerate() {
            let tenant = tenant.resolve(setup.config.limits);
            let tenant =
                tenant.map_err(|error| anyhow!("{}{error}", setup.lines.of_tenant(index)))?;
            setup.config.tenants.push(tenant);
        }
        Ok(setup)
    }

    /// Adds the line that is to blame, if the file has one.
    fn locate(&self, error: StartError) -> anyhow::Error {
        let mut tenants = self.config.tenants.iter();
        let tenant = match &error {
            StartError::TenantClash(name) => tenants.rposition(|it| it.name == *name),
            StartError::Socket(path, _) | StartError::SocketInUse(path) => {
                tenants.rposition(|it| it.members == Members::Socket(path.clone()))
            }
            _ => None,
        };
        let place = match (&error, tenant) {
            (_, Some(index)) => self.lines.of_tenant(index),
            (StartError::Pin(..), _) => self.lines.of_key("pin"),
            _ => String::new(),
        };
        anyhow!("{place}{error}")
    }

    /// The keys that only a restart can change, and that differ from those `in_force`.
    fn needs_restart(&self, in_force: &Self) -> Vec<&'static str> {
        let (new, old) = (&self.config, &in_force.config);
        let keys = [
            ("socket", new.socket != old.socket),
            ("trust-users", new.trust_users != old.trust_users),
            ("pollers", new.pollers != old.pollers),
            ("timing-model", new.timing != old.timing),
            ("metrics", self.metrics != in_force.metrics),
        ];
        keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}

type LogLevel = reload::Handle<LevelFilter, Registry>;

fn start_log(level: LevelFilter) -> LogLevel {
    let (filter, handle) = reload::Layer::new(level);
    let log = fmt::layer().with_ansi(false).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(log.with_writer(std::io::stderr)).init();
    handle
}

pub fn run(args: Args) -> Result<()> {
    // From before the first lease, so that no signal skips the orderly stop.
    let (reader, writer) = UnixStream::pair()?;
    let mut signals =
        SignalDelivery::with_pipe(reader, writer, SignalOnly, [SIGINT, SIGTERM, SIGHUP])?;
    let first = Setup::read(&args)?;
    let dirs = &first.config.dirs;
    ensure!(!dirs.is_empty(), "nothing to serve; name a folder, or set `dirs` in --config");
    ensure!(
        first.config.expects_mounts || dirs.iter().any(|dir| dir.is_dir()),
        "cannot serve {:?}, which is not a folder; name one on a mounted ext4 or XFS volume",
        dirs[0]
    );
    let log_level = start_log(first.log_level);
    let mut daemon = Daemon::start(first.config.clone()).map_err(|error| first.locate(error))?;
    let _metrics = first
        .metrics
        .clone()
        .map(|at| metrics::Server::start(at, daemon.observer()))
        .transpose()?;
    tracing::info!("listening on {:?}", first.config.socket);
    sd_notify::notify(false, &[NotifyState::Ready]).context("cannot notify systemd")?;

    loop {
        let wake = daemon.watch(signals.get_read().as_fd());
        let signals: Vec<_> = signals.pending().collect();
        if signals.iter().any(|signal| *signal != SIGHUP) {
            break;
        } else if wake == Wake::Reload || !signals.is_empty() {
            let error = reload(&mut daemon, &args, &first, &log_level).err();
            let error = error.map(|error| format!("{error:#}"));
            let line = printable(error.as_deref().unwrap_or("the settings have been read again"));
            if error.is_some() {
                tracing::error!("{line}")
            } else {
                tracing::info!("{line}")
            }
            let _ = sd_notify::notify(false, &[NotifyState::Status(&line)]);
            daemon.report_reload(error);
        }
    }
    tracing::info!("stopping; clients carry on by the local route");
    drop(daemon);
    Ok(())
}

/// Reads the settings again. `first` is what the daemon started with.
fn reload(daemon: &mut Daemon, args: &Args, first: &Setup, log_level: &LogLevel) -> Result<()> {
    let applied = Setup::read(args).and_then(|setup| {
        daemon.reload(setup.config.clone()).map_err(|error| setup.locate(error))?;
        Ok(setup)
    });
    let setup = applied.map_err(|error| anyhow!("{error:#}; the old settings stay in force"))?;
    log_level.reload(setup.log_level)?;
    let keys = setup.needs_restart(first);
    let Some(key) = keys.first() else { return Ok(()) };
    let (place, keys) = (setup.lines.of_key(key), keys.join("`, `"));
    bail!("{place}only a restart can change `{keys}`; the other settings are in force")
}
