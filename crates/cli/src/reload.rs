//! `byway reload`.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use byway::Runtime;
use byway_nvme::control::{self, Reply, Request};

use crate::daemon::{self, Socket};
use crate::printable;
use crate::serve::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Look for the daemon first at the socket that this settings file names
    #[arg(long, value_name = "FILE", conflicts_with = "socket")]
    config: Option<PathBuf>,
    #[command(flatten)]
    daemon: Socket,
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.config.as_deref().map(Settings::read).transpose();
    let named = settings.as_ref().ok().and_then(|it| it.as_ref()?.0.socket.as_ref());
    let connect = |path: &PathBuf| UnixStream::connect(path).map(|socket| (path.clone(), socket));
    let usual = args.daemon.path();
    let (path, socket) = match named.and_then(|path| connect(path).ok()) {
        Some(connected) => connected,
        // A mistake in the file may be what hides the socket.
        None => connect(&usual)
            .map_err(|error| settings.err().unwrap_or_else(|| daemon::explain(&usual, &error)))?,
    };
    // Not through the library, whose requests time out.
    for request in [Request::Hello(control::VERSION), Request::Reload] {
        // A daemon that turns us away says why before it closes.
        let _ = control::send(&socket, &request, &[]);
        let (reply, _) =
            control::receive(&socket, usize::MAX).context("the daemon did not answer")?;
        if let Reply::Error { message, .. } = reply {
            bail!(message);
        }
    }
    say!("The daemon has read its settings again, and they are in force.")?;
    // The new settings may have ended that connection, and may refuse another.
    let status = Runtime::connect(path).and_then(|runtime| runtime.status());
    for volume in status.map(|status| status.volumes).unwrap_or_default() {
        if let Some(why) = &volume.missing {
            say!("It is waiting for {:?}: {}.", volume.dir, printable(why))?;
        }
    }
    Ok(())
}
