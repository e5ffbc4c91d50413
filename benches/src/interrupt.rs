//! Ctrl-C as an error, so that volumes and daemons are removed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The error of work that a signal stopped.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// From now on SIGINT, SIGTERM and SIGHUP only make [`check`] fail.
pub fn catch() -> io::Result<()> {
    let register = |signal| signal_hook::flag::register(signal, RAISED.clone()).map(drop);
    [SIGINT, SIGTERM, SIGHUP].into_iter().try_for_each(register)
}

/// Fails with [`Interrupted`] once a signal has come.
pub fn check() -> anyhow::Result<()> {
    anyhow::ensure!(!RAISED.load(Ordering::Relaxed), Interrupted);
    Ok(())
}
