//! Disks that release 0.1.0 made, with `fixtures/make-disks`.

use byway::Runtime;
use byway_functions::{Disk, DiskOptions, Format, Function, Leg, Secret, mirroring, snapshots};

use crate::support::*;

tests![disks_snapshots_and_clones_open_whole, encrypted_disks_open_whole, mirrors_open_whole];

pub fn unpack(tools: &[&str]) -> Folder {
    let folder = Folder::with(&[&["tar", "xz"], tools].concat());
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0.tar.xz");
    folder.sh(&format!("tar --no-same-owner -xf '{archive}'"));
    folder
}

/// Opens a disk by its record, compares it, and then does so again after writing to it.
fn assert_whole(folder: &Folder, name: &str, secret: Option<Secret>) -> Vec<u8> {
    let open = |writable| {
        let options = DiskOptions { secret: secret.clone(), writable, ..DiskOptions::default() };
        Disk::open(&Runtime::local(), folder.path(name), &options).unwrap()
    };
    let mut model = folder.get(&format!("expected/{name}"));
    assert!(contents(&mut open(false)) == model, "{name}");
    if !name.contains('@') {
        scribble(&mut open(true), &mut model, 1);
        assert!(contents(&mut open(false)) == model, "{name}");
    }
    model
}

fn disks_snapshots_and_clones_open_whole() {
    let folder = unpack(&[]);
    for name in ["raw", "vm", "clone", "vm@monday", "vm@12:30"] {
        assert_whole(&folder, name, None);
    }
    let listed = snapshots::list(&Runtime::local(), folder.path("vm")).unwrap();
    assert_eq!(listed.iter().filter(|snapshot| snapshot.in_chain).count(), 2);
    snapshots::revert(folder.path("vm"), "12:30").unwrap();
    assert!(folder.read("vm", Format::Qcow2) == folder.get("expected/vm@12:30"));
}

fn encrypted_disks_open_whole() {
    let folder = unpack(&["cryptsetup"]);
    assert_whole(&folder, "plain", Some(Secret::new(folder.get("plain-key"))));
    for (name, outer) in [("luks", Format::Raw), ("qcow2+luks", Format::Qcow2)] {
        // The fixture's keyslot is wiped, so cryptsetup makes another from the volume key.
        folder.put("flat", &folder.read(name, outer));
        folder.sh(&format!(
            "cryptsetup luksAddKey -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --volume-key-file {name}.key flat key"
        ));
        folder.open(name, outer).write(&folder.get("flat")[..MIB], 0).unwrap();
        assert_whole(&folder, name, Some(Secret::new(PASSPHRASE)));
    }
}

fn mirrors_open_whole() {
    let (folder, runtime) = (unpack(&[]), Runtime::local());
    for (name, behind) in [("mirrored", None), ("degraded", Some(Leg::Copy))] {
        // A record knows both files by path, and the copy by its time of creation too.
        let (record, copy) = (format!("{name}.byway"), format!("{name}.copy"));
        let mut json: serde_json::Value = serde_json::from_slice(&folder.get(&record)).unwrap();
        json["mirror"]["disk"] = serde_json::json!(folder.path(name));
        json["mirror"]["target"] = serde_json::json!(folder.path(&copy));
        json["mirror"]["created"] =
            serde_json::json!(folder.path(&copy).metadata().unwrap().created().ok());
        folder.put(&record, json.to_string().as_bytes());

        let status = || mirroring::status(&runtime, folder.path(name)).unwrap().unwrap().1;
        assert_eq!(status().behind, behind);
        let model = assert_whole(&folder, name, None);
        mirroring::resynchronise(&runtime, folder.path(name), &mut |_, _| {}).unwrap();
        assert_eq!(status().behind, None);
        assert!(folder.get(&copy) == model);
    }
}
