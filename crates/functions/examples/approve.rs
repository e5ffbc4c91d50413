//! An async function that asks a service at `approver.sock` about each write, 16 at a time. It sends
//! the offset in eight little-endian bytes, and the service answers with a 1 to allow the write.

use std::io;

use byway_functions::{Async, AsyncFunction, Below, run_function};
use rustix::net::SocketAddrUnix;
use tokio::net::UnixDatagram;
use tokio::sync::Mutex;

struct Approve(Vec<Mutex<UnixDatagram>>);

impl AsyncFunction for Approve {
    async fn write(&self, below: &Below<'_>, data: &[u8], offset: u64) -> io::Result<()> {
        let line = match self.0.iter().find_map(|line| line.try_lock().ok()) {
            Some(free) => free,
            None => self.0[offset as usize / 4096 % self.0.len()].lock().await,
        };
        let mut verdict = [0];
        line.send(&offset.to_le_bytes()).await?;
        line.recv(&mut verdict).await?;
        match verdict {
            [1] => below.write(data, offset),
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }
}

/// Connecting is forbidden once the function runs, so it is done first.
async fn start() -> io::Result<Approve> {
    let connect = |_| {
        let line = UnixDatagram::unbound()?;
        rustix::net::bind(&line, &SocketAddrUnix::new_unnamed())?;
        line.connect("approver.sock").map(|()| Mutex::new(line))
    };
    (0..16).map(connect).collect::<io::Result<_>>().map(Approve)
}

fn main() -> io::Result<()> {
    run_function(|disk| Ok(Box::new(Async::new(disk, start())?)))
}
