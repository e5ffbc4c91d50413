//! The PCI medium.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use super::drive::{Drive, NARROW, PLAIN, PciVolume, SLOW, check_file_system, mount};
use super::*;

tests![
    a_drive_is_taken_and_formatted_only_on_request,
    data_survives_restarts_and_reaches_the_kernels_driver(ext4_on_plain),
    data_survives_restarts_and_reaches_the_kernels_driver(xfs_on_narrow),
    the_model_and_isolation_hold,
    no_write_outlives_the_daemon(killed),
    no_write_outlives_the_daemon(stopped),
    a_timeout_resets_the_controller_and_loses_nothing,
    a_drive_without_msi_x_works,
    a_killed_holder_leaves_the_volume_whole,
    a_holder_that_is_told_to_stop_waits_for_the_unmount,
];

fn ext4_on_plain() -> (Drive, &'static str) {
    (PLAIN, "ext4")
}

fn xfs_on_narrow() -> (Drive, &'static str) {
    (NARROW, "xfs")
}

fn killed() -> Signal {
    Signal::KILL
}

fn stopped() -> Signal {
    Signal::STOP
}

fn mount_point() -> PathBuf {
    scratch().join("volume")
}

/// An empty ext4 volume on `drive`.
fn volume_on(drive: Drive, options: &[&str]) -> Result<PciVolume> {
    drive.with_ext4(0)?;
    drive.bind("vfio-pci")?;
    drive.create(&mount_point(), options)
}

#[track_caller]
fn refused(drive: Drive, dir: &Path, options: &[&str], cause: &str) -> Result<()> {
    let error = drive.create(dir, options).err().context("it was not refused")?.to_string();
    ensure!(error.contains(cause), "expected {cause:?}: {error}");
    ensure!(!dir.exists(), "{dir:?} was left behind");
    Ok(())
}

fn a_drive_is_taken_and_formatted_only_on_request() -> Result<()> {
    let (dir, other) = (mount_point(), scratch().join("other"));
    PLAIN.erased(0)?;
    refused(PLAIN, &dir, &["--format"], "is bound to nvme")?;
    refused(Drive("00:00.0"), &dir, &["--format"], "not an NVMe controller")?;
    PLAIN.bind("vfio-pci")?;
    refused(PLAIN, &dir, &[], "add --format")?;

    let volume = PLAIN.create(&dir, &["--format"])?;
    fs::write(dir.join("kept"), "kept")?;
    refused(PLAIN, &other, &[], "is in use")?;
    volume.destroy()?;
    refused(PLAIN, &dir, &["--format"], "already holds ext4")?;
    let _volume = PLAIN.create(&dir, &[])?;
    same(&fs::read(dir.join("kept"))?, b"kept")
}

fn data_survives_restarts_and_reaches_the_kernels_driver(
    (drive, file_system): (Drive, &str),
) -> Result<()> {
    drive.erased(0)?;
    drive.bind("vfio-pci")?;
    let dir = mount_point();
    let volume = drive.create(&dir, &["--format", "--fs", file_system])?;
    let (mut daemon, rt) = serve(&dir, "pci")?;
    let mut model = bytes(0, 3 * MIB);
    let file = direct_file(&rt, &dir.join("file"), &model)?;
    awkward_transfers(&rt, &dir, &file, &mut model)?;
    // One daemon at a time has queues on the drive.
    serve(&dir, "block")?;

    daemon.restart()?;
    await_direct(&file)?;
    ensure!(rt.status()?.volumes[0].medium == "pci", "the new daemon did not get the drive");
    file.write_all_at(b"after the restart", 5000)?;
    patch(&mut model, 5000, b"after the restart");
    drop((file, rt));
    daemon.stop()?;
    // Discards must spare the file.
    sh(r#"fstrim "$1""#, &[&dir])?;
    volume.destroy()?;

    let volume = drive.create(&dir, &[])?;
    same(&fs::read(dir.join("file"))?, &model)?;
    volume.destroy()?;
    let device = drive.to_kernel(0)?;
    check_file_system(&device, file_system)?;
    same(&fs::read(mount(&device)?.join("file"))?, &model)
}

fn the_model_and_isolation_hold() -> Result<()> {
    let volume = volume_on(NARROW, &[])?;
    model_and_isolation(&volume.0)?;
    volume.destroy()?;
    check_file_system(&NARROW.to_kernel(0)?, "ext4")
}

fn no_write_outlives_the_daemon(signal: Signal) -> Result<()> {
    no_write_outlives_the_lease(&volume_on(SLOW, &[])?.0, "pci", signal)
}

fn a_timeout_resets_the_controller_and_loses_nothing() -> Result<()> {
    let volume = volume_on(SLOW, &["--timeout", "1s"])?;
    let (_daemon, rt) = serve(&volume.0, "pci")?;
    let (path, logged) = (volume.0.join("file"), SLOW.log()?.len());
    // On a busy host the drive may keep up with the writer, and then nothing times out.
    for _ in 0..8 {
        let file = direct_file(&rt, &path, &bytes(0, SLOW_FILE))?;
        same(&contents(&file)?, &bytes(0, SLOW_FILE))?;
        let written = finish_flood(flood(&rt, &file, 1)?)?;
        same(&contents(&file)?, &written)?;
        same(&stored(&path)?, &written)?;
        let log = SLOW.log()?.split_off(logged);
        if log.contains("from the kernel timed out") && log.contains("a direct command timed out") {
            return Ok(());
        }
    }
    bail!("one kind of timeout never came:\n{}", SLOW.log()?)
}

/// With MSI refused for it, QEMU's drive has only INTx.
fn a_drive_without_msi_x_works() -> Result<()> {
    PLAIN.with_ext4(0)?;
    PLAIN.bind("vfio-pci")?;
    PLAIN.allow_msi(false)?;
    let volume = PLAIN.create(&mount_point(), &[]);
    PLAIN.allow_msi(true)?;
    let volume = volume?;
    let (_daemon, rt) = serve(&volume.0, "pci")?;
    let (path, mut model) = (volume.0.join("file"), bytes(0, 3 * MIB));
    awkward_transfers(&rt, &volume.0, &direct_file(&rt, &path, &model)?, &mut model)?;
    same(&stored(&path)?, &model)?;

    // An interrupt that stayed masked would have been counted once.
    let interrupts = fs::read_to_string("/proc/interrupts")?;
    let line = interrupts.lines().find(|line| line.contains("vfio-intx")).context("no INTx")?;
    let counts = line.split_whitespace().skip(1).map_while(|count| count.parse::<u64>().ok());
    ensure!(counts.sum::<u64>() > 5, "{line}");
    Ok(())
}

fn holder_of(dir: &Path) -> Result<Pid> {
    byway_media::pci::holder_of(fs::metadata(dir)?.dev())?.context("it has no holder")
}

fn a_holder_that_is_told_to_stop_waits_for_the_unmount() -> Result<()> {
    let volume = volume_on(PLAIN, &[])?;
    let (dir, logged) = (&volume.0, PLAIN.log()?);
    let holder = pidfd_open(holder_of(dir)?, PidfdFlags::empty())?;
    pidfd_send_signal(&holder, Signal::TERM)?;
    thread::sleep(Duration::from_millis(300));
    fs::write(dir.join("late"), "late")?;
    sh(r#"umount "$1""#, &[dir])?;
    let mut exit = [PollFd::new(&holder, PollFlags::IN)];
    eventually("the holder has left", || Ok(poll(&mut exit, Some(&Timespec::default()))? == 1))?;
    ensure!(PLAIN.log()? == logged, "the shutdown was not clean:\n{}", PLAIN.log()?);
    volume.destroy()?;
    same(&fs::read(mount(&PLAIN.to_kernel(0)?)?.join("late"))?, b"late")
}

fn a_killed_holder_leaves_the_volume_whole() -> Result<()> {
    PLAIN.erased(0)?;
    PLAIN.bind("vfio-pci")?;
    let dir = mount_point();
    let volume = PLAIN.create(&dir, &["--format", "--fs", "xfs"])?;
    let (daemon, rt) = serve(&dir, "pci")?;
    let mut model = bytes(0, 3 * MIB);
    let file = direct_file(&rt, &dir.join("file"), &model)?;
    awkward_transfers(&rt, &dir, &file, &mut model)?;

    kill_process(holder_of(&dir)?, Signal::KILL)?;
    let create_and_sync = || fs::File::create(dir.join("new")).and_then(|new| new.sync_all());
    eventually("the volume fails", || Ok(create_and_sync().is_err()))?;
    // The daemon's queue is still on the drive, so nobody else may have that yet.
    refused(PLAIN, &scratch().join("other"), &[], "is in use")?;
    drop((file, rt, daemon));
    volume.destroy()?;
    let _volume = PLAIN.create(&dir, &[])?;
    same(&fs::read(dir.join("file"))?, &model)
}
