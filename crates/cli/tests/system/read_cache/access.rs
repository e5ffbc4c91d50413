//! Who gets a file's cache, and what they can do with it.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use byway_nvme::control::{Reply as Answer, Request};
use rustix::fs::{FallocateFlags, Mode, fallocate, fchmod, ftruncate};

use super::{BLOCK, commands, open_uncached, probe, warm};
use crate::support::raw::Control;
use crate::support::*;

tests![
    only_a_reader_gets_it_and_not_even_root_can_change_it,
    readers_of_different_users_share_one,
    o_direct_reads_bypass_it,
];

fn ask(control: &Control, proof: fs::File) -> Result<(Answer, Vec<OwnedFd>)> {
    let window = control.open(proof)?.window;
    control.ask(&Request::Attach { window, needs_lease: false }, &[])?;
    control.ask(&Request::Cache { window, load: false }, &[])
}

fn only_a_reader_gets_it_and_not_even_root_can_change_it() -> Result<()> {
    let (rig, model) = (Rig::new()?, bytes(1, MIB));
    let other = rig.direct(&rig.volume.file("other", &[0x22; MIB as usize])?)?;
    warm(&rig, &other)?;
    let path = rig.volume.file("file", &model)?;
    let control = Control::connect(rig.daemon.socket())?;
    let (answer, fds) = ask(&control, fs::File::options().write(true).open(&path)?)?;
    ensure!(matches!(answer, Answer::Error { errno: libc::EBADF, .. }) && fds.is_empty());
    let (Answer::Cache { capacity, .. }, mut fds) = ask(&control, fs::File::open(&path)?)? else {
        bail!("a reader got no cache")
    };
    let file = rig.direct(&path)?;
    warm(&rig, &file)?;

    fds.truncate(2);
    for fd in &fds {
        let again =
            fs::File::options().write(true).open(format!("/proc/self/fd/{}", fd.as_raw_fd()));
        ensure!(again.is_err_and(|error| error.raw_os_error() == Some(libc::EROFS)));
        ensure!(sys::Mapping::new(fd, 4).is_err() && rustix::io::pwrite(fd, b"x", 0).is_err());
        ensure!(ftruncate(fd, 0).is_err() && fchmod(fd, Mode::RWXU).is_err());
        ensure!(
            fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1).is_err()
        );
    }
    let (cache, mut seen) = (fs::File::from(fds.remove(0)), vec![1; 4 * MIB as usize]);
    cache.read_exact_at(&mut seen, cache.metadata()?.len() - capacity)?;
    same(&seen, &[model, vec![0; 3 * MIB as usize]].concat())?;

    drop((file, control));
    eventually("its memory is freed, though we hold it", || Ok(cache.metadata()?.blocks() == 0))
}

fn readers_of_different_users_share_one() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, 128 * KIB))?;
    let mut stranger = rig.client(Who::User(1001))?;
    stranger.open_direct(0, &path, Flags::READ)?;
    let file = rig.direct(&path)?;
    warm(&rig, &file)?;
    let (held, before) = (rig.rt.status()?.cache.bytes, commands(&rig)?);
    stranger.apply(0, Op::Reread(1000))?;
    ensure!(commands(&rig)? - before < 20 && rig.rt.status()?.cache.bytes == held);
    Ok(())
}

fn o_direct_reads_bypass_it() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(1, MIB))?;
    let uncached = open_uncached(&rig, &path)?;
    warm(&rig, &rig.direct(&path)?)?;
    let misses = rig.rt.status()?.cache.misses;
    ensure!(probe(&rig, &uncached, 0..MIB)? == MIB / BLOCK);
    ensure!(rig.rt.status()?.cache.misses == misses);
    Ok(())
}
