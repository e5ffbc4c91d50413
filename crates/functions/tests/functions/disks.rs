//! Disks by path: formats, claims and snapshots.

use byway::Runtime;
use byway_functions::{CreateOptions, Disk, DiskOptions, Format, Function, mirroring, snapshots};

use crate::qcow2::assert_qemu_reads;
use crate::support::*;

tests![
    a_record_that_is_not_a_regular_file_is_refused,
    a_failed_command_leaves_no_files,
    every_format_is_recorded_and_keeps_what_is_written,
    a_format_is_never_guessed_from_what_a_guest_wrote,
    snapshots_can_be_taken_listed_cloned_reverted_to_and_merged,
];

fn every_format_is_recorded_and_keeps_what_is_written() {
    let (folder, runtime) = (Folder::new(), Runtime::local());
    for format in Format::ALL {
        let name = format.name();
        folder.create(name, format, MIB);
        let options =
            DiskOptions { secret: secret(format), writable: true, ..DiskOptions::default() };
        let mut disk = Disk::open(&runtime, folder.path(name), &options).unwrap();
        let mut model = contents(&mut disk);
        scribble(&mut disk, &mut model, 1);
        assert_refused(disk.write(&[0; 2], MIB as u64 - 1), "past the disk");
        assert_refused(disk.read(&mut [0; 2], u64::MAX), "past the disk");
        assert_refused(folder.try_open(name, format, true), "in use");
        drop(disk);
        assert!(folder.read(name, format) == model);
        assert_refused(
            folder.try_open(name, format, false).unwrap().write(&[0], 0),
            "reading only",
        );
        let info = Disk::info(&runtime, folder.path(name), None).unwrap();
        assert_eq!((info.format, info.size), (format, MIB as u64));
        assert_refused(Disk::create(folder.path(name), 512, &CreateOptions::default()), "exists");
    }
}

fn a_format_is_never_guessed_from_what_a_guest_wrote() {
    let (folder, runtime) = (Folder::new(), Runtime::local());
    folder.create("image", Format::Qcow2, MIB);
    folder.create("disk", Format::Raw, MIB);
    folder.open("disk", Format::Raw).write(&folder.get("image"), 0).unwrap();
    assert_eq!(Disk::format(&runtime, folder.path("disk"), None).unwrap(), Format::Raw);
    folder.sh("rm disk.byway");
    assert_refused(Disk::format(&runtime, folder.path("disk"), None), "give the format");
    let keyed = DiskOptions { secret: secret(Format::Luks), ..DiskOptions::default() };
    assert_refused(Disk::open(&runtime, folder.path("image"), &keyed), "not encrypted");
}

fn snapshots_can_be_taken_listed_cloned_reverted_to_and_merged() {
    let folder = Folder::with(&["qemu-img"]);
    let (runtime, path, mut model) = (Runtime::local(), folder.path("vm"), vec![0; 4 * MIB]);
    folder.create("vm", Format::Qcow2, model.len());
    let mut disk = folder.open("vm", Format::Qcow2);
    let mut frozen = Vec::new();
    for (seed, name) in (0..).zip(["v1.0", "before upgrade"]) {
        scribble(&mut disk, &mut model, seed);
        disk.snapshot(name).unwrap();
        frozen.push((format!("vm@{name}"), model.clone(), folder.get(&format!("vm@{name}"))));
    }
    assert_refused(disk.snapshot("v1.0"), "exists");
    assert_refused(disk.snapshot("../up"), "name");
    assert_refused(snapshots::revert(&path, "v1.0"), "in use");
    scribble(&mut disk, &mut model, 2);
    drop(disk);
    assert_qemu_reads(&folder, "vm", &model);
    assert_refused(folder.try_open("vm@v1.0", Format::Qcow2, true), "read-only");

    folder.sh("mkdir far");
    for clone in ["near", "far/away"] {
        snapshots::clone(&path, "before upgrade", folder.path(clone)).unwrap();
        let mut model = frozen[1].1.clone();
        scribble(&mut folder.open(clone, Format::Qcow2), &mut model, 3);
        assert_qemu_reads(&folder, clone, &model);
    }

    assert_refused(snapshots::revert(&path, "nope"), "no snapshot");
    snapshots::revert(&path, "v1.0").unwrap();
    let listed = snapshots::list(&runtime, &path).unwrap();
    let listed: Vec<_> =
        listed.iter().map(|snapshot| (&*snapshot.name, snapshot.in_chain)).collect();
    assert_eq!(listed, [("v1.0", true), ("before upgrade", false)]);
    model.clone_from(&frozen[0].1);
    scribble(&mut folder.open("vm", Format::Qcow2), &mut model, 4);
    assert_eq!(
        snapshots::merge(&runtime, &path, &mut |_, _| {}).unwrap(),
        [folder.path("vm@v1.0")]
    );

    for (name, contents, file) in &frozen {
        assert!(folder.get(name) == *file);
        assert_qemu_reads(&folder, name, contents);
    }
    folder.sh("rm -f vm@*");
    assert_qemu_reads(&folder, "vm", &model);
}

fn a_record_that_is_not_a_regular_file_is_refused() {
    let folder = Folder::new();
    folder.put("disk", &[0; 512]);
    for make in ["mkfifo", "mkdir"] {
        folder.sh(&format!("rm -rf disk.byway; {make} disk.byway"));
        assert_refused(
            Disk::info(&Runtime::local(), folder.path("disk"), None),
            "not a regular file",
        );
    }
}

fn a_failed_command_leaves_no_files() {
    let folder = Folder::new();
    folder.create("vm", Format::Qcow2, MIB);
    snapshots::create(folder.path("vm"), "a").unwrap();
    // No record can be saved for `new`, nor for a name that leaves no room for the suffix.
    folder.sh("mkdir new.byway");
    let (before, long) = (folder.listing(), "x".repeat(252));
    for name in ["new", &long] {
        assert!(Disk::create(folder.path(name), 512, &CreateOptions::default()).is_err());
        assert!(snapshots::clone(folder.path("vm"), "a", folder.path(name)).is_err());
    }
    assert!(snapshots::create(folder.path("vm"), &long.repeat(2)).is_err());
    let _writer = folder.open("vm", Format::Qcow2);
    let copy = folder.path("copy");
    assert_refused(
        mirroring::add(&Runtime::local(), folder.path("vm"), None, copy.to_str().unwrap(), false),
        "in use",
    );
    assert_eq!(folder.listing(), before);
}
