//! `byway serve`.

mod settings;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use byway_kernel_shim::{Config, Daemon};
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
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::new(Vec::new(), byway::socket_path());
    let mut setup = Setup { config, socket_group: None, log_level: LevelFilter::INFO };
    if let Some(path) = &args.config {
        Settings::read(path)?.apply(&mut setup);
    }
    args.settings.apply(&mut setup);
    let Setup { config, socket_group, log_level } = setup;
    ensure!(!config.dirs.is_empty(), "nothing to serve; name a folder, or set `dirs` in --config");

    let log = tracing_subscriber::fmt().with_max_level(log_level).with_target(false);
    log.log_internal_errors(false).with_writer(std::io::stderr).init();
    // From before the first lease, so that no signal skips the orderly stop.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let (dirs, socket) = (config.dirs.clone(), config.socket.clone());
    let daemon = Daemon::start(config)?;
    std::os::unix::fs::lchown(&socket, None, socket_group)
        .with_context(|| format!("cannot set the group of {socket:?}"))?;
    tracing::info!("serving {dirs:?} on {socket:?}");
    sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("cannot notify systemd")?;

    signals.forever().next();
    tracing::info!("stopping; clients carry on through the kernel");
    drop(daemon);
    Ok(())
}
