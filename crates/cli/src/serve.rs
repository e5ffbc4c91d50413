//! `byway serve`.

mod metrics;
mod settings;
mod tenants;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use byway_kernel_shim::{Config, Daemon, Members};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Read settings from this TOML file, whose keys are these options' names; options override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

/// Everything that the settings decide.
struct Setup {
    config: Config,
    socket_group: Option<u32>,
    log_level: LevelFilter,
    tenants: Vec<tenants::Tenant>,
    metrics: Option<metrics::Address>,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::new(Vec::new(), byway::socket_path());
    let mut setup = Setup {
        config,
        socket_group: None,
        log_level: LevelFilter::INFO,
        tenants: Vec::new(),
        metrics: None,
    };
    if let Some(path) = &args.config {
        Settings::read(path)?.apply(&mut setup);
    }
    args.settings.apply(&mut setup);
    let Setup { mut config, socket_group, log_level, tenants, metrics } = setup;
    ensure!(!config.dirs.is_empty(), "nothing to serve; name a folder, or set `dirs` in --config");
    let mut groups = vec![(config.socket.clone(), socket_group)];
    for tenant in tenants {
        let (tenant, group) = tenant.resolve(config.limits)?;
        if let Members::Socket { path, .. } = &tenant.members {
            groups.push((path.clone(), group));
        }
        config.tenants.push(tenant);
    }

    let log = tracing_subscriber::fmt().with_max_level(log_level).with_target(false);
    log.log_internal_errors(false).with_writer(std::io::stderr).init();
    // From before the first lease, so that no signal skips the orderly stop.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let (dirs, socket) = (config.dirs.clone(), config.socket.clone());
    let daemon = Daemon::start(config)?;
    for (socket, group) in groups {
        std::os::unix::fs::lchown(&socket, None, group)
            .with_context(|| format!("cannot set the group of {socket:?}"))?;
    }
    let _metrics = metrics.map(|at| metrics::Server::start(at, daemon.observer())).transpose()?;
    tracing::info!("serving {dirs:?} on {socket:?}");
    sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("cannot notify systemd")?;

    signals.forever().next();
    tracing::info!("stopping; clients carry on by the local route");
    drop(daemon);
    Ok(())
}
