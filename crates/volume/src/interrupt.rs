//! Ctrl-C as an error, so that a program removes its volumes on the way out.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The error of work that a signal stopped.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// From now on SIGINT, SIGTERM and SIGHUP only make [`check`] fail.
pub fn catch() -> io::Result<()> {
    let register = |signal| signal_hook::flag::register(signal, RAISED.clone()).map(drop);
    [SIGINT, SIGTERM, SIGHUP].into_iter().try_for_each(register)
}

/// Fails once a signal has come.
pub fn check() -> Result<(), Interrupted> {
    if RAISED.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
}
