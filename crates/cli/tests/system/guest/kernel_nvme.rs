//! The block medium on the kernel's NVMe driver: passthrough, polled and with interrupts.

use rustix::process::Signal;

use super::drive::{Drive, NARROW, PLAIN, SLOW, check_file_system, mount};
use super::*;

tests![
    passthrough_keeps_to_its_partition(polled),
    passthrough_keeps_to_its_partition(interrupting),
    the_model_and_isolation_hold,
    no_write_outlives_the_daemon(polled),
    no_write_outlives_the_daemon(interrupting),
    a_controller_reset_fails_no_write,
];

struct Setup {
    drive: Drive,
    poll_queues: u32,
    medium: &'static str,
}

fn polled() -> Setup {
    Setup { drive: NARROW, poll_queues: 1, medium: "nvme-polled" }
}

fn interrupting() -> Setup {
    Setup { drive: PLAIN, poll_queues: 0, medium: "nvme" }
}

fn passthrough_keeps_to_its_partition(setup: Setup) -> Result<()> {
    let device = setup.drive.erased(setup.poll_queues)?;
    let partition = std::path::PathBuf::from(format!("{}p1", device.display()));
    let script = r#"addpart "$1" 1 131072 131072; mkfs.ext4 -q -b 4096 -E lazy_itable_init=0 "$2""#;
    sh(script, &[&device, &partition])?;
    let dir = mount(&partition)?;
    let (mut daemon, rt) = serve(&dir, setup.medium)?;
    let (path, mut model) = (dir.join("file"), bytes(0, 3 * MIB));
    let file = direct_file(&rt, &path, &model)?;
    awkward_transfers(&rt, &dir, &file, &mut model)?;
    daemon.restart()?;
    await_direct(&file)?;
    same(&contents(&file)?, &model)?;
    same(&stored(&path)?, &model)?;
    sh(r#"cmp -n 67108864 "$1" /dev/zero"#, &[&device]).map(drop)
}

fn the_model_and_isolation_hold() -> Result<()> {
    let device = PLAIN.with_ext4(1)?;
    let dir = mount(&device)?;
    model_and_isolation(&dir)?;
    eventually("it unmounts", || Ok(sh(r#"umount "$1""#, &[&dir]).is_ok()))?;
    check_file_system(&device, "ext4")
}

fn no_write_outlives_the_daemon(setup: Setup) -> Result<()> {
    let dir = mount(&SLOW.with_ext4(setup.poll_queues)?)?;
    no_write_outlives_the_lease(&dir, setup.medium, Signal::KILL)
}

fn a_controller_reset_fails_no_write() -> Result<()> {
    let dir = mount(&SLOW.with_ext4(1)?)?;
    let (_daemon, rt) = serve(&dir, "nvme-polled")?;
    let path = dir.join("file");
    let file = direct_file(&rt, &path, &bytes(0, SLOW_FILE))?;
    let queue = flood(&rt, &file, 1)?;
    SLOW.reset()?;
    let written = finish_flood(queue)?;
    same(&stored(&path)?, &written)
}
