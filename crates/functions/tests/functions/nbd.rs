//! Mirrors on qemu-nbd and nbdkit.

use std::io;
use std::time::{Duration, Instant};

use byway::Runtime;
use byway_functions::{
    Data, DiskOptions, Format, Function, Leg, Nbd, TargetFault, Transfer, mirroring,
};

use crate::mirrors::{resynchronise, status};
use crate::support::*;

tests![
    a_server_can_die_and_catch_up,
    one_connection_to_qemu_nbd_is_enough,
    every_kind_of_server_gets_requests_that_it_takes,
    an_export_that_cannot_flush_is_refused,
    a_batch_is_in_flight_together,
    zeros_are_neither_read_nor_sent,
];

const QEMU_NBD: &str = "qemu-nbd -f raw --pid-file ready -k \"$PWD/socket\"";
const NBDKIT: &str = "nbdkit -f -P ready -U socket";

fn uri(folder: &Folder, export: &str) -> String {
    format!("nbd+unix:///{export}?socket={}", folder.path("socket").display())
}

fn add(folder: &Folder, export: &str, overwrite: bool) -> io::Result<()> {
    let (disk, options) = (folder.path("disk"), DiskOptions::default());
    mirroring::add_and_fill(
        &Runtime::local(),
        disk,
        &options,
        &uri(folder, export),
        overwrite,
        &mut |_, _| {},
    )
}

/// A disk with some contents, and a blank file `copy` of its size.
fn prepared(tool: &str) -> (Folder, Vec<u8>) {
    let (folder, mut model) = (Folder::with(&[tool]), vec![0; 5 * MIB]);
    folder.create("disk", Format::Qcow2, model.len());
    folder.put("copy", &model);
    scribble(&mut folder.open("disk", Format::Qcow2), &mut model, 0);
    (folder, model)
}

fn a_server_can_die_and_catch_up() {
    let (folder, mut model) = prepared("qemu-nbd");
    let start = || folder.server(&format!("{QEMU_NBD} -t -x 'my copy' copy"));
    let server = start();
    assert_refused(add(&folder, "other", false), "export");
    add(&folder, "my%20copy", false).unwrap();

    let mut disk = folder.open("disk", Format::Qcow2);
    scribble(&mut disk, &mut model, 1);
    assert!(folder.get("copy") == model);
    disk.flush().unwrap();
    assert!(!status(&folder, "disk").is_degraded());
    drop(server);
    // An idle disk finds out at its next checkpoint.
    disk.checkpoint().unwrap();
    assert_eq!(status(&folder, "disk").behind, Some(Leg::Copy));
    scribble(&mut disk, &mut model, 2);
    assert!(contents(&mut disk) == model);
    drop(disk);
    assert_refused(resynchronise(&folder), "degraded");

    let _server = start();
    resynchronise(&folder).unwrap();
    assert!(folder.get("copy") == model && !status(&folder, "disk").is_degraded());
}

fn one_connection_to_qemu_nbd_is_enough() {
    for overwrite in [false, true] {
        let (folder, mut model) = prepared("qemu-nbd");
        let start = || folder.server(&format!("{QEMU_NBD} copy"));
        let mut server = start();
        add(&folder, "", overwrite).unwrap();
        assert!(server.0.wait().unwrap().success() && folder.get("copy") == model);
        assert_eq!(status(&folder, "disk").fault, Some(TargetFault::Unreachable));

        // Asking for the status does not use up the connection.
        let mut server = start();
        assert!(!status(&folder, "disk").is_degraded());
        scribble(&mut folder.open("disk", Format::Qcow2), &mut model, 1);
        assert!(server.0.wait().unwrap().success() && folder.get("copy") == model);

        folder.sh("truncate -s 6M copy");
        let _server = start();
        assert_eq!(status(&folder, "disk").fault, Some(TargetFault::Resized));
    }
}

fn every_kind_of_server_gets_requests_that_it_takes() {
    let servers = [
        "--filter=blocksize-policy file copy blocksize-minimum=4096 blocksize-maximum=32768 blocksize-error-policy=error",
        "--filter=nozero --filter=noextents file copy",
        "--no-sr file copy",
        "--mask-handshake=0 file copy",
    ];
    for arguments in servers {
        let (folder, mut model) = prepared("nbdkit");
        folder.put("copy", &Random(7).bytes(model.len()));
        let _server = folder.server(&format!("{NBDKIT} {arguments}"));
        assert_refused(add(&folder, "", false), "holds data");
        add(&folder, "", true).expect(arguments);
        scribble(&mut folder.open("disk", Format::Qcow2), &mut model, 1);
        assert!(
            folder.get("copy") == model && !status(&folder, "disk").is_degraded(),
            "{arguments}"
        );
        let mut found = vec![0; 70_001];
        Nbd::connect(&uri(&folder, "")).unwrap().read(&mut found, 333).unwrap();
        assert!(found == model[333..][..found.len()]);
    }
    // In this mode nbdkit offers to flush and then refuses, so it is only read.
    let (folder, model) = prepared("nbdkit");
    folder.put("copy", &model);
    let _server = folder.server(&format!("{NBDKIT} --oldstyle file copy"));
    assert!(contents(&mut Nbd::connect(&uri(&folder, "")).unwrap()) == model);
}

fn an_export_that_cannot_flush_is_refused() {
    let (folder, _) = prepared("nbdkit");
    let start = || {
        folder.server(&format!("{NBDKIT} eval get_size='echo 5M' pread='head -c $3 /dev/zero' pwrite='cat >/dev/null' can_write=true"))
    };
    let server = start();
    assert_refused(add(&folder, "", false), "cannot flush");
    assert_refused(add(&folder, "", true), "cannot flush");
    drop(server);
    let server = folder.server(&format!("{NBDKIT} file copy"));
    add(&folder, "", false).unwrap();
    drop(server);
    let _server = start();
    assert_eq!(status(&folder, "disk").fault, Some(TargetFault::NotDurable));
}

fn a_batch_is_in_flight_together() {
    const DELAY: Duration = Duration::from_millis(200);
    let folder = Folder::with(&["nbdkit"]);
    folder.put("copy", &vec![5; 32 * MIB]);
    let _server = folder
        .server(&format!("{NBDKIT} -t 32 --filter=delay file copy rdelay=200ms wdelay=200ms"));
    let mut nbd = Nbd::connect(&uri(&folder, "")).unwrap();
    // Reads and writes alternate, and each is far larger than a socket's buffer.
    let mut buffers = vec![vec![7; MIB]; 32];
    let transfers = (0..).zip(&mut buffers).map(|(index, buf)| {
        Transfer::new(
            index * MIB as u64,
            if index % 2 == 0 { Data::Read(buf) } else { Data::Write(buf) },
        )
    });
    let (mut batch, start) = (transfers.collect::<Vec<_>>(), Instant::now());
    nbd.transfer(&mut batch);
    assert!(start.elapsed() < 32 * DELAY, "they ran one at a time");
    assert!(batch.into_iter().all(|transfer| transfer.result.is_ok()));
    assert!(folder.get("copy") == buffers.concat() && buffers[0][0] == 5 && buffers[1][0] == 7);
}

fn zeros_are_neither_read_nor_sent() {
    for format in [Format::Raw, Format::Qcow2] {
        let folder = Folder::with(&["nbdkit"]);
        folder.create("disk", format, 1 << 30);
        folder.open("disk", format).write(b"data", 500 * MIB as u64).unwrap();
        folder.sh("truncate -s 1G copy");
        let _server = folder.server(&format!("{NBDKIT} --filter=log file copy logfile=log"));
        add(&folder, "", false).unwrap();
        let count = |command: &str| folder.sh(&format!("grep -c ' {command} id=' log || true"));
        assert_eq!([count("Read"), count("Write")], ["0\n", "1\n"]);
        folder.sh("dd if=copy bs=1M skip=500 count=1 | grep -q data");
    }
}
