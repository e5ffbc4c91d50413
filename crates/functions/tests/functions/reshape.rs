//! Deleting snapshots, and resizing disks.

use std::io;

use byway::Runtime;
use byway_functions::{Disk, DiskOptions, Format, Function, mirroring, snapshots};

use crate::qcow2::assert_qemu_reads;
use crate::support::*;

tests![
    deleting_snapshots_in_any_order_changes_no_contents,
    a_snapshot_that_may_back_a_clone_stays,
    a_released_disks_snapshots_are_deleted_only_by_force,
    every_format_grows_and_shrinks,
    qemus_images_grow_with_zeros,
];

fn delete(folder: &Folder, name: &str, force: bool) -> io::Result<()> {
    snapshots::delete(
        &Runtime::local(),
        folder.path("vm"),
        name,
        &DiskOptions::default(),
        force,
        &mut |_, _| {},
    )
}

fn resize(folder: &Folder, name: &str, size: usize, shrink: bool) -> io::Result<()> {
    let format = (!folder.path(&format!("{name}.byway")).exists()).then_some(Format::Qcow2);
    let options = DiskOptions { format, ..DiskOptions::default() };
    Disk::set_size(&Runtime::local(), folder.path(name), &options, size as u64, shrink)
}

fn deleting_snapshots_in_any_order_changes_no_contents() {
    let starts = ["-o compat=0.10,cluster_size=4k", "-b base -F raw", "-o cluster_size=16k"];
    for (order, start) in [["a", "b", "c"], ["b", "c", "a"], ["c", "a", "b"]].iter().zip(starts) {
        let folder = Folder::with(&["qemu-img"]);
        folder.put("base", &Random(9).bytes(2 * MIB));
        folder.sh(&format!("qemu-img create -f qcow2 {start} vm 2M; chmod 600 vm"));
        let mut images = Vec::new();
        let mut work = |name: &str, size| {
            resize(&folder, "vm", size, true).unwrap();
            let mut disk = folder.open("vm", Format::Qcow2);
            let mut model = contents(&mut disk);
            scribble(&mut disk, &mut model, images.len() as u64);
            disk.discard(128 << 10, 128 << 10).unwrap();
            model[128 << 10..256 << 10].fill(0);
            if !name.is_empty() {
                disk.snapshot(name).unwrap();
            }
            images.push((format!("vm@{name}").trim_end_matches('@').to_owned(), model));
        };
        // `b` is shorter than what is below and above it, and `c` and `d` branch from it.
        work("a", 2 * MIB);
        work("b", MIB + 512);
        work("c", 2 * MIB);
        snapshots::revert(folder.path("vm"), "b").unwrap();
        work("d", 3 * MIB);
        snapshots::clone(folder.path("vm"), "d", folder.path("clone")).unwrap();
        work("", 2 * MIB);
        let mut running = folder.open("clone", Format::Qcow2);
        let taken = folder.path("vm@d").metadata().unwrap().modified().unwrap();
        for name in order {
            delete(&folder, name, false).unwrap();
            images.retain(|(image, _)| *image != format!("vm@{name}"));
            images.iter().for_each(|(image, model)| assert_qemu_reads(&folder, image, model));
        }
        assert!(contents(&mut running) == images[0].1);
        drop(running);
        assert_qemu_reads(&folder, "clone", &images[0].1);
        let left = snapshots::list(&Runtime::local(), folder.path("vm")).unwrap();
        assert_eq!(left.iter().map(|it| (&*it.name, it.taken)).collect::<Vec<_>>(), [("d", taken)]);
        assert_refused(folder.try_open("vm@d", Format::Qcow2, true), "read-only");
    }
}

fn a_snapshot_that_may_back_a_clone_stays() {
    let folder = Folder::with(&["qemu-img"]);
    folder.create("vm", Format::Qcow2, MIB);
    folder.sh("mkdir far farther");
    let mut disk = folder.open("vm", Format::Qcow2);
    disk.snapshot("a").unwrap();
    assert_refused(delete(&folder, "a", true), "in use");
    drop(disk);
    for clone in ["near", "far/clone"] {
        snapshots::clone(folder.path("vm"), "a", folder.path(clone)).unwrap();
        assert_refused(delete(&folder, "a", true), clone);
        // Now it is the clone's own snapshot that depends on it.
        snapshots::create(folder.path(clone), "own").unwrap();
        snapshots::merge(&Runtime::local(), folder.path(clone), &mut |_, _| {}).unwrap();
        assert_refused(delete(&folder, "a", true), "@own");
        folder.sh(&format!("rm -f {clone}@own"));
    }
    folder.sh("qemu-img create -f qcow2 -b vm@a -F qcow2 theirs");
    assert_refused(delete(&folder, "a", true), "theirs");
    folder.sh("rm theirs; mv far/clone farther");
    assert_refused(delete(&folder, "a", false), "moved");
    folder.sh("mv farther/clone far; chmod go+x .; chmod go+r vm@a");
    assert_refused(delete(&folder, "a", false), "other users");
    folder.sh("chmod go-r vm@a");
    delete(&folder, "a", false).unwrap();
    assert!(!folder.listing().contains("vm@"));
}

fn a_released_disks_snapshots_are_deleted_only_by_force() {
    let folder = crate::released::unpack(&["qemu-img"]);
    assert_refused(delete(&folder, "12:30", false), "--force");
    assert_refused(delete(&folder, "monday", true), "clone");
    delete(&folder, "12:30", true).unwrap();
    assert_qemu_reads(&folder, "vm", &folder.get("expected/vm"));
}

fn every_format_grows_and_shrinks() {
    let folder = Folder::new();
    for format in Format::ALL {
        let name = format.name();
        folder.create(name, format, MIB);
        let mut disk = folder.open(name, format);
        let mut model = contents(&mut disk);
        scribble(&mut disk, &mut model, 1);
        assert_refused(resize(&folder, name, 2 * MIB, false), "in use");
        drop(disk);
        assert_refused(resize(&folder, name, MIB / 2, false), "--shrink");
        assert_refused(resize(&folder, name, MIB + 1, false), "multiple");
        for size in [2 * MIB, MIB / 2 + 4096] {
            resize(&folder, name, size, true).unwrap();
            let found = folder.read(name, format);
            assert!(
                found.len() == size && found.iter().zip(&model).all(|(found, old)| found == old)
            );
        }
    }
    let copy = folder.path("copy");
    mirroring::add(&Runtime::local(), folder.path("raw"), None, copy.to_str().unwrap(), false)
        .unwrap();
    assert_refused(resize(&folder, "raw", 2 * MIB, false), "remove the mirror");
}

fn qemus_images_grow_with_zeros() {
    let folder = Folder::with(&["qemu-img"]);
    folder.put("base", &Random(2).bytes(4 * MIB));
    for options in ["cluster_size=512", "compat=0.10", "extended_l2=on"] {
        folder.sh(&format!("qemu-img create -f qcow2 -o {options} -b base -F raw vm 1M"));
        let mut model = folder.read("vm", Format::Qcow2);
        for (seed, size) in (0..).zip([3 * MIB + 512, MIB / 2 + 512, 5 * MIB]) {
            scribble(&mut folder.open("vm", Format::Qcow2), &mut model, seed);
            resize(&folder, "vm", size, true).unwrap();
            model.resize(size, 0);
            assert_qemu_reads(&folder, "vm", &model);
        }
    }
    folder.sh("qemu-img snapshot -c inner vm");
    resize(&folder, "vm", 8 << 30, false).unwrap();
    folder.sh("qemu-img check vm; qemu-img info vm | grep '8 GiB'; qemu-img snapshot -a inner vm; qemu-img info vm | grep '5 MiB'");
}
