//! The daemon's requests that clients close their idle local descriptors.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use byway_nvme::control::{Request, recall_key};

use crate::support::raw::{Control, RawClient};
use crate::support::*;

tests![a_contended_file_is_recalled_ever_less_often_until_it_is_leased];

fn a_contended_file_is_recalled_ever_less_often_until_it_is_leased() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let (local, subscriber) = (File::open(&path)?, Control::connect(rig.daemon.socket())?);
    let socket = subscriber.ask(&Request::Subscribe, &[])?.1.pop();
    let mut recalls = UnixStream::from(socket.context("no socket")?);
    recalls.set_read_timeout(Some(patience(Duration::from_secs(5))))?;
    let expected = recall_key(local.metadata()?.dev(), local.metadata()?.ino());

    // Unlike the library, it never asks for a recall.
    let (reader, start) = (RawClient::connect(rig.daemon.socket())?, Instant::now());
    reader.attach(File::open(&path)?)?;
    for least in [50, 100, 200] {
        let mut key = [0; 2];
        recalls.read_exact(&mut key).context("no recall came")?;
        ensure!(key == expected);
        ensure!(start.elapsed() >= Duration::from_millis(least), "after {:?}", start.elapsed());
    }
    drop(local);
    eventually("the file is direct", || Ok(rig.rt.status()?.files[0].route.is_direct()))
}
