//! `byway reload`.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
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
    let named = named.and_then(|path| UnixStream::connect(path).ok());
    let usual = args.daemon.path();
    let socket = match named.map_or_else(|| UnixStream::connect(&usual), Ok) {
        Ok(socket) => socket,
        // A mistake in the file may be what hides the socket.
        Err(error) => {
            return Err(settings.err().unwrap_or_else(|| daemon::explain(&usual, &error)));
        }
    };
    // Not through the library, whose requests time out.
    let ask = |request: Request| {
        // A daemon that turns us away says why before it closes.
        let _ = control::send(&socket, &request, &[]);
        match control::receive(&socket, usize::MAX).context("the daemon did not answer")?.0 {
            Reply::Error { message, .. } => bail!(message),
            reply => Ok(reply),
        }
    };
    ask(Request::Hello(control::VERSION))?;
    ask(Request::Reload)?;
    say!("The daemon has read its settings again, and they are in force.")?;
    if let Reply::Status(status) = ask(Request::Status)? {
        for (dir, why) in
            status.volumes.iter().filter_map(|it| Some((&it.dir, it.missing.as_ref()?)))
        {
            say!("It is waiting for {dir:?}: {}.", printable(why))?;
        }
    }
    Ok(())
}
