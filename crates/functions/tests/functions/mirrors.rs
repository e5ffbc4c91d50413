//! Legs that fail and come back, and targets that change.

use byway::Runtime;
use byway_functions::{
    CreateOptions, Disk, Format, Function, Leg, Mirror, MirrorStatus, TargetFault, mirroring,
    snapshots,
};

use crate::simulator::Machine;
use crate::support::*;

tests![
    either_leg_can_fail_and_only_what_changed_is_copied_back,
    a_leg_that_is_behind_never_stands_in,
    quiet_regions_become_clean_while_the_disk_is_open,
    the_copy_of_an_encrypted_disk_is_a_luks_image_that_follows_a_revert,
    nothing_is_overwritten_or_trusted_by_mistake,
    a_target_that_has_changed_is_not_in_step,
    another_programs_write_is_noticed_and_resynchronised,
    a_target_belongs_to_one_disk,
    a_growing_image_is_not_taken_for_damaged,
];

const REGION: u64 = 16 << 10;

fn open(machine: &Machine) -> Mirror {
    Mirror::open(machine.disk(0), Ok(machine.disk(1)), machine.disk(2)).unwrap()
}

fn in_step() -> (Machine, Vec<u8>) {
    let model = Random(0).bytes(MIB);
    let machine = Machine::with(vec![model.clone(), vec![0; MIB], Vec::new()]);
    Mirror::create(&mut *machine.disk(2), MIB as u64, REGION).unwrap();
    let mut mirror = open(&machine);
    while mirror.background().unwrap() > 0 {}
    mirror.close().unwrap();
    (machine, model)
}

fn either_leg_can_fail_and_only_what_changed_is_copied_back() {
    for leg in [Leg::Primary, Leg::Copy] {
        let (machine, mut model) = in_step();
        let mut mirror = open(&machine);
        machine.lock().media[leg as usize].broken = true;
        model[100_000..100_100].fill(7);
        mirror.write(&[7; 100], 100_000).unwrap();
        mirror.flush().unwrap();
        assert!(contents(&mut mirror) == model);
        mirror.checkpoint().and_then(|()| mirror.checkpoint()).unwrap();
        machine.cut_power(&mut Random(1));
        let status = Mirror::status(machine.disk(2)).unwrap();
        assert_eq!((status.behind, status.dirty_bytes), (Some(leg), REGION));

        machine.lock().media[leg as usize].broken = false;
        machine.lock().media[leg as usize].bytes_read = 0;
        let mut mirror = open(&machine);
        assert!(contents(&mut mirror) == model);
        while mirror.background().unwrap() > 0 {}
        assert_eq!(machine.lock().media[leg as usize].bytes_read, REGION);
        assert!(machine.lock().media[..2].iter().all(|medium| medium.cached == model));
        assert_eq!(Mirror::status(machine.disk(2)).unwrap().behind, None);
    }
}

fn a_leg_that_is_behind_never_stands_in() {
    let (machine, _) = in_step();
    let mut mirror = open(&machine);
    machine.lock().media[0].broken = true;
    mirror.write(&[7; 100], 0).unwrap();
    machine.lock().media[0].broken = false;
    machine.lock().media[1].broken = true;
    assert_refused(mirror.read(&mut [0; 100], 0), "simulated");
    assert_refused(mirror.write(&[8; 100], 0), "simulated");
    assert_refused(
        Mirror::open(machine.disk(0), Err(std::io::Error::other("gone")), machine.disk(2)),
        "gone",
    );
}

fn quiet_regions_become_clean_while_the_disk_is_open() {
    let (machine, _) = in_step();
    let mut mirror = open(&machine);
    mirror.write(&[1], 0).unwrap();
    mirror.checkpoint().unwrap();
    assert!(mirror.withdraws());
    mirror.write(&[1], 5 * REGION).unwrap();
    mirror.checkpoint().unwrap();
    assert_eq!(Mirror::status(machine.disk(2)).unwrap().dirty_bytes, REGION);
}

fn behind(folder: &Folder) -> Option<Leg> {
    mirroring::status(&Runtime::local(), folder.path("disk")).unwrap().unwrap().1.behind
}

pub fn resynchronise(folder: &Folder) -> std::io::Result<()> {
    mirroring::resynchronise(&Runtime::local(), folder.path("disk"), &mut |_, _| {})
}

fn add(folder: &Folder, target: &str, overwrite: bool) -> std::io::Result<()> {
    mirroring::add(
        &Runtime::local(),
        folder.path("disk"),
        None,
        folder.path(target).to_str().unwrap(),
        overwrite,
    )
}

fn the_copy_of_an_encrypted_disk_is_a_luks_image_that_follows_a_revert() {
    let folder = Folder::new();
    folder.create("disk", Format::Qcow2Luks, MIB);
    add(&folder, "copy", false).unwrap();
    let mut model = folder.read("disk", Format::Qcow2Luks);
    scribble(&mut folder.open("disk", Format::Qcow2Luks), &mut model, 1);
    snapshots::create(folder.path("disk"), "a").unwrap();
    resynchronise(&folder).unwrap();
    let frozen = model.clone();
    scribble(&mut folder.open("disk", Format::Qcow2Luks), &mut model, 2);
    assert!(folder.read("copy", Format::Luks) == model);
    snapshots::revert(folder.path("disk"), "a").unwrap();
    assert_eq!(behind(&folder), Some(Leg::Copy));
    resynchronise(&folder).unwrap();
    assert!(folder.read("copy", Format::Luks) == frozen);
}

fn nothing_is_overwritten_or_trusted_by_mistake() {
    let folder = Folder::new();
    folder.create("disk", Format::Raw, MIB);
    folder.put("copy", b"precious");
    assert_refused(add(&folder, "copy", false), "holds data");
    assert_refused(add(&folder, "disk", true), "own files");
    assert_eq!(folder.get("copy"), b"precious");
    add(&folder, "copy", true).unwrap();
    resynchronise(&folder).unwrap();

    folder.sh("mkdir twin; cp disk* twin");
    folder.open("twin/disk", Format::Raw).write(b"twin", 0).unwrap();
    assert!(folder.get("copy") == [0; MIB]);

    if folder.path("copy").metadata().unwrap().created().is_ok() {
        folder.sh("sleep 0.02; rm copy; truncate -s 1M copy");
        assert_refused(resynchronise(&folder), "degraded");
    }
    mirroring::remove(folder.path("disk")).unwrap();
    assert!(mirroring::status(&Runtime::local(), folder.path("disk")).unwrap().is_none());
}

pub fn status(folder: &Folder, disk: &str) -> MirrorStatus {
    mirroring::check(&Runtime::local(), folder.path(disk)).unwrap().unwrap().1
}

fn a_target_that_has_changed_is_not_in_step() {
    let folder = Folder::new();
    let model = Random(1).bytes(9 * MIB);
    folder.put("disk", &model);
    add(&folder, "copy", false).and_then(|()| resynchronise(&folder)).unwrap();
    let changes = [
        ("mv copy away", TargetFault::Missing, "mv away copy"),
        ("truncate -s 10M copy", TargetFault::Resized, "truncate -s 9M copy"),
        ("truncate -s 1M copy", TargetFault::Resized, "truncate -s 9M copy"),
    ];
    for (change, fault, undo) in changes {
        assert!(!status(&folder, "disk").is_degraded());
        folder.sh(change);
        assert_eq!(status(&folder, "disk").fault, Some(fault));
        assert_refused(resynchronise(&folder), "degraded");
        folder.sh(undo);
        assert!(status(&folder, "disk").is_degraded());
        resynchronise(&folder).unwrap();
        assert!(folder.get("copy") == model);
    }
    folder.sh("truncate -s 8M disk");
    assert_eq!(status(&folder, "disk").fault, Some(TargetFault::DiskResized));
}

fn another_programs_write_is_noticed_and_resynchronised() {
    for written in ["disk", "copy"] {
        let folder = Folder::new();
        folder.create("disk", Format::Raw, MIB);
        add(&folder, "copy", false).unwrap();
        resynchronise(&folder).unwrap();
        folder.open("disk", Format::Raw).write(b"ours", 0).unwrap();
        assert!(!status(&folder, "disk").is_degraded());
        // Longer than a tick of the clock that sets mtime.
        folder.sh(&format!("sleep 0.02; echo theirs | dd of={written} conv=notrunc status=none"));
        assert_eq!(status(&folder, "disk").fault, Some(TargetFault::Written));
        resynchronise(&folder).unwrap();
        assert!(!status(&folder, "disk").is_degraded());
        assert!(folder.get("disk") == folder.get("copy"));
    }
}

fn a_target_belongs_to_one_disk() {
    let (folder, runtime) = (Folder::new(), Runtime::local());
    folder.sh("mkdir far");
    for name in ["disk", "near", "far/other"] {
        folder.create(name, Format::Raw, MIB);
    }
    add(&folder, "copy", false).and_then(|()| resynchronise(&folder)).unwrap();
    folder.sh("ln -s copy link");
    let add_other = |disk| {
        mirroring::add(
            &runtime,
            folder.path(disk),
            None,
            folder.path("link").to_str().unwrap(),
            true,
        )
    };
    assert_refused(add_other("near"), "is mirrored there");
    assert_refused(add_other("far/other"), "is mirrored there");
    assert_refused(folder.try_open("copy", Format::Raw, true), "is the mirror of");

    // Release 0.1.0 let two disks have one target.
    folder.sh("sed 's|/disk\"|/near\"|' disk.byway > near.byway; cp disk.byway-bitmap near.byway-bitmap; echo near | dd of=copy conv=notrunc");
    assert_eq!(status(&folder, "disk").fault, Some(TargetFault::Shared));
    mirroring::remove(folder.path("near")).unwrap();
    assert_eq!(behind(&folder), Some(Leg::Copy));
    resynchronise(&folder).unwrap();
    assert!(folder.get("copy") == [0; MIB]);
    mirroring::remove(folder.path("disk")).unwrap();
    add_other("far/other").unwrap();
}

fn a_growing_image_is_not_taken_for_damaged() {
    let (folder, runtime) = (Folder::new(), Runtime::local());
    let options = CreateOptions { format: Format::Qcow2, cluster: 512, ..CreateOptions::default() };
    Disk::create(folder.path("disk"), 64 * MIB as u64, &options).unwrap();
    let mut disk = folder.open("disk", Format::Qcow2);
    std::thread::scope(|scope| {
        let writer = scope.spawn(move || {
            for offset in (0..disk.size()).step_by(32 << 10) {
                disk.write(&[1; 4096], offset).and_then(|()| disk.commit()).unwrap();
            }
            disk
        });
        // This is refused just after the image has been read.
        while !writer.is_finished() {
            assert_refused(add(&folder, "disk", false), "own files");
            Disk::info(&runtime, folder.path("disk"), None).unwrap();
        }
        writer.join().unwrap();
    });
}
