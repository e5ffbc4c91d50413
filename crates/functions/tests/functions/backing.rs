//! What the name of a backing file means, and which ones are followed.

use byway::Runtime;
use byway_functions::{BackingFormat, Disk, DiskOptions, Format, Function, snapshots};

use crate::qcow2::assert_qemu_reads;
use crate::support::*;

tests![
    a_name_means_what_it_means_to_qemu,
    a_snapshot_through_a_link_keeps_the_contents,
    qemu_opens_snapshots_with_a_colon,
    a_raw_file_outside_the_folder_needs_the_option,
    an_unrecorded_format_can_be_given,
];

/// Two folders that each have a different `base`.
fn two_bases() -> Folder {
    let folder = Folder::with(&["qemu-img"]);
    folder.sh("mkdir vm store");
    for (seed, name) in (0..).zip(["vm", "store"]) {
        folder.put("source", &Random(seed).bytes(MIB));
        folder.sh(&format!("qemu-img convert -O qcow2 source {name}/base"));
    }
    folder
}

const OVERLAY: &str = "qemu-img create -f qcow2 -u -F qcow2";

fn a_name_means_what_it_means_to_qemu() {
    let scripts = [
        "$O -b base store/top 1M; ln -s ../store/top vm/top",
        "$O -b base store/middle 1M; ln -s ../store/middle vm/middle; $O -b middle vm/top 1M",
        "$O -b base store/middle 1M; $O -b ../store/middle vm/top 1M",
        "mkdir store/inner; ln -s ../store/inner vm/inner; $O -b inner/../base vm/top 1M",
        "$O -b \"file:$PWD/store/base\" vm/top 1M",
        "cp store/base vm/a:b; $O -b ./a:b vm/top 1M",
    ];
    for script in scripts {
        let folder = two_bases();
        folder.sh(&format!("O='{OVERLAY}'; {script}"));
        assert_qemu_reads(&folder, "vm/top", &folder.read("vm/top", Format::Qcow2));
    }
    let folder = two_bases();
    for name in ["a:b", "json:{}"] {
        folder.sh(&format!("cp vm/base 'vm/{name}'; {OVERLAY} -b '{name}' vm/top 1M"));
        assert_refused(folder.try_open("vm/top", Format::Qcow2, false), "qemu-img rebase");
    }
}

fn a_snapshot_through_a_link_keeps_the_contents() {
    let folder = two_bases();
    folder.sh(&format!("{OVERLAY} -b base store/top 1M; ln -s ../store/top vm/top"));
    assert_refused(snapshots::create(folder.path("vm/top"), "a"), "absolute name");

    folder.sh("ln -s ../store/base vm/link");
    let mut model = folder.read("vm/link", Format::Qcow2);
    let mut disk = folder.open("vm/link", Format::Qcow2);
    disk.snapshot("a").unwrap();
    scribble(&mut disk, &mut model, 1);
    drop(disk);
    assert_qemu_reads(&folder, "vm/link", &model);
    assert_qemu_reads(&folder, "store/base", &model);
    let (link, options) = (folder.path("vm/link"), DiskOptions::default());
    snapshots::create(&link, "middle").unwrap();
    snapshots::delete(&Runtime::local(), &link, "middle", &options, true, &mut |_, _| {}).unwrap();
    assert_qemu_reads(&folder, "vm/link", &model);
    snapshots::create(folder.path("store/base"), "b").unwrap();
    assert!(folder.read("vm/link", Format::Qcow2) == model);
}

fn qemu_opens_snapshots_with_a_colon() {
    let folder = Folder::with(&["qemu-img"]);
    folder.create("vm", Format::Qcow2, MIB);
    let (mut disk, mut model) = (folder.open("vm", Format::Qcow2), vec![0; MIB]);
    scribble(&mut disk, &mut model, 1);
    disk.snapshot("12:30").and_then(|()| disk.snapshot("12:45")).unwrap();
    drop(disk);
    snapshots::clone(folder.path("vm"), "12:45", folder.path("clone")).unwrap();
    assert_qemu_reads(&folder, "vm", &model);
    assert_qemu_reads(&folder, "clone", &model);
}

fn open(folder: &Folder, name: &str, options: DiskOptions) -> std::io::Result<Disk> {
    let options = DiskOptions { format: Some(Format::Qcow2), ..options };
    Disk::open(&Runtime::local(), folder.path(name), &options)
}

fn a_raw_file_outside_the_folder_needs_the_option() {
    let folder = Folder::with(&["qemu-img"]);
    let private = Random(1).bytes(4096);
    folder.put("private", &private);
    folder.sh(
        "mkdir -p vm/bases vm2; ln -s ../private vm/link; cp private vm/bases/own; cp private vm2",
    );
    for name in
        ["../private", "\"$PWD/private\"", "link", "../vm2/private", "\"file:$PWD/private\""]
    {
        folder.sh(&format!("qemu-img create -f qcow2 -u -F raw -b {name} vm/top 4k"));
        assert_refused(open(&folder, "vm/top", DiskOptions::default()), "--allow-outside-backing");
        assert_refused(
            snapshots::merge(&Runtime::local(), folder.path("vm/top"), &mut |_, _| {}),
            "outside",
        );
        let allowed = DiskOptions { allow_outside_backing: true, ..DiskOptions::default() };
        assert!(contents(&mut open(&folder, "vm/top", allowed).unwrap()) == private);
        let info =
            Disk::info(&Runtime::local(), folder.path("vm/top"), Some(Format::Qcow2)).unwrap();
        assert!(info.backing[0].ends_with("private"));
    }
    folder.sh("qemu-img create -f qcow2 -u -F raw -b \"$PWD/vm/bases/own\" vm/top 4k");
    assert!(folder.read("vm/top", Format::Qcow2) == private);
}

fn an_unrecorded_format_can_be_given() {
    let folder = two_bases();
    folder.sh(&format!("{OVERLAY} -b base vm/top 1M"));
    let mut image = folder.get("vm/top");
    // That makes the extension one of an unknown type.
    let extension = image.windows(4).position(|bytes| bytes == [0xe2, 0x79, 0x2a, 0xca]).unwrap();
    image[extension] = 1;
    folder.put("vm/top", &image);
    assert_refused(folder.try_open("vm/top", Format::Qcow2, false), "--backing-format");
    let given = |format| DiskOptions { backing_format: Some(format), ..DiskOptions::default() };
    let mut disk = open(&folder, "vm/top", given(BackingFormat::Qcow2)).unwrap();
    assert!(contents(&mut disk) == Random(0).bytes(MIB));
    let mut disk = open(&folder, "vm/top", given(BackingFormat::Raw)).unwrap();
    assert!(contents(&mut disk) == folder.get("vm/base")[..disk.size() as usize]);
}
