//! `byway doctor DIR`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::command::{RECORDS, private_records, refusal};
use crate::support::*;

tests![
    an_unserved_folder_is_tried_without_a_raw_write,
    a_served_folder_is_tried_through_its_daemon,
    the_reason_is_given_where_nothing_is_direct,
];

/// Runs it, checks that it leaves nothing, and returns whether it succeeded and what it said.
fn doctor(command: &mut Command, dir: &Path) -> Result<(bool, String)> {
    let temporary = scratch().join("tmp");
    fs::create_dir_all(&temporary)?;
    let names = || sh(r#"ls -A "$1" "$2" "$3""#, &[dir, &temporary, RECORDS.as_ref()]);
    let before = names()?;
    let output = command.arg("doctor").arg(dir).env("TMPDIR", &temporary).output()?;
    assert_eq!(names()?, before);
    let words = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.success(), words.split_whitespace().collect::<Vec<_>>().join(" ")))
}

fn an_unserved_folder_is_tried_without_a_raw_write() -> Result<()> {
    private_records()?;
    let volume = through_the_device().mount()?;
    // A write to the device's node, unlike the file system's own, is reported here.
    let writes = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::NONBLOCK)?;
    rustix::fs::inotify::add_watch(
        &writes,
        volume.device(),
        rustix::fs::inotify::WatchFlags::CLOSE_WRITE,
    )?;
    let (is_direct, said) = doctor(&mut byway(), volume.dir())?;
    ensure!(
        is_direct && said.contains("ok reads direct") && said.contains("medium `block`"),
        "{said}"
    );
    ensure!(
        said.contains("only files that none but root may") || said.contains("the guard is active"),
        "{said}"
    );
    ensure!(rustix::io::read(&writes, &mut [0; 256]).is_err(), "the device was opened for writing");
    refusal(byway().arg("doctor").arg(volume.dir()).uid(1001), "use sudo")?;
    volume.unmount()
}

fn a_served_folder_is_tried_through_its_daemon() -> Result<()> {
    private_records()?;
    let volume = ext4().mount()?;
    std::os::unix::fs::chown(volume.dir(), Some(1001), None)?;
    let daemon = Daemon::serve_exactly(&[volume.dir()], &[])?;
    let (is_direct, said) = doctor(daemon.command().uid(1001), volume.dir())?;
    ensure!(is_direct && said.contains("ok overwrites direct; tried"), "{said}");
    let (is_direct, said) = doctor(daemon.command().uid(1002), volume.dir())?;
    if daemon.connect()?.status()?.volumes[0].guarded {
        ensure!(is_direct && said.contains("every user's files"), "{said}");
    } else {
        ensure!(
            !is_direct
                && said.contains("none but root and ")
                && said.contains("NO reads there is no guard"),
            "{said}"
        );
    }
    daemon.connect()?.pause(volume.dir())?;
    let (is_direct, said) = doctor(&mut daemon.command(), volume.dir())?;
    ensure!(!is_direct && said.contains("NO reads the volume is paused"), "{said}");
    Ok(())
}

fn the_reason_is_given_where_nothing_is_direct() -> Result<()> {
    private_records()?;
    let volume = ext4().options("data=journal").mount()?;
    let (is_direct, said) = doctor(&mut byway(), volume.dir())?;
    ensure!(!is_direct && said.contains("mounted with data=journal"), "{said}");
    let volume = ext4().mount()?;
    sh(r#"mount -o remount,ro "$1""#, &[volume.dir()])?;
    let (is_direct, said) = doctor(&mut byway(), volume.dir())?;
    ensure!(!is_direct && said.contains("no file can be made there"), "{said}");
    refusal(byway().arg("doctor").arg(volume.path("missing")), "cannot try")
}
