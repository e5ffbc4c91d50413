//! LUKS and plain layouts in both directions with QEMU, cryptsetup and dm-crypt.

use std::path::Path;
use std::time::Duration;

use byway::Runtime;
use byway_functions::{
    CreateOptions, Disk, DiskOptions, Format, Function, Layout, LuksOptions, Secret,
};

use crate::support::*;

tests![
    luks1_goes_both_ways_with_qemu,
    cryptsetup_manages_our_headers,
    we_read_luks2_data_that_cryptsetup_encrypted,
    either_copy_of_a_luks2_header_suffices,
    other_ciphers_and_headers_without_data_are_refused,
    a_detached_header_opens_its_data,
    keyslot_priorities_and_spellings_are_cryptsetups,
    an_absurd_iteration_count_is_refused,
    every_layout_goes_both_ways_with_dm_crypt,
];

const FORMAT: &str = "cryptsetup luksFormat -q --key-file key";
const FAST: &str = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
const QEMU: &str = "--object secret,id=s,file=key";
const QEMU_IMAGE: &str = "driver=luks,key-secret=s,file.filename=image";

fn create(folder: &Folder, name: &str, luks1: bool, sector: u32) {
    let luks = LuksOptions { luks1, sector, unlock_time: Duration::from_millis(5) };
    let options = CreateOptions {
        format: Format::Luks,
        secret: secret(Format::Luks),
        luks,
        ..CreateOptions::default()
    };
    Disk::create(folder.path(name), MIB as u64, &options).unwrap();
}

fn luks1_goes_both_ways_with_qemu() {
    let folder = Folder::with(&["qemu-img", "cryptsetup"]);
    for (seed, header) in (0..).zip([
        None,
        Some("-s 512 -h sha256"),
        Some("-s 256 -h sha1"),
        Some("-s 512 -h sha512"),
    ]) {
        folder.sh("rm -f image");
        match header {
            Some(header) => {
                _ = folder.sh(&format!(
                    "truncate -s 3M image; {FORMAT} {FAST} --type luks1 {header} image"
                ))
            }
            None => create(&folder, "image", true, 512),
        }
        let mut model = Random(seed).bytes(MIB);
        folder.put("source", &model);
        folder.sh(&format!(
            "qemu-img convert -n {QEMU} -f raw source --target-image-opts {QEMU_IMAGE}"
        ));
        assert!(folder.read("image", Format::Luks) == model);
        scribble(&mut folder.open("image", Format::Luks), &mut model, seed);
        folder.sh(&format!("qemu-img convert {QEMU} --image-opts {QEMU_IMAGE} -O raw flat"));
        assert!(folder.get("flat") == model);
    }
}

fn cryptsetup_manages_our_headers() {
    let folder = Folder::with(&["cryptsetup"]);
    folder.put("second", b"another");
    for (name, luks1, sector) in [("one", true, 512), ("two", false, 512), ("large", false, 4096)] {
        create(&folder, name, luks1, sector);
        let before = folder.read(name, Format::Luks);
        folder.sh(&format!("cryptsetup luksAddKey -q {FAST} --key-file key {name} second"));
        folder.sh(&format!("cryptsetup luksKillSlot -q --key-file second {name} 0"));
        assert_refused(folder.try_open(name, Format::Luks, false), "passphrase");
        // As an editor would save it.
        let options =
            DiskOptions { secret: Some(Secret::new("another\r\n")), ..DiskOptions::default() };
        assert!(
            contents(&mut Disk::open(&Runtime::local(), folder.path(name), &options).unwrap())
                == before
        );
    }
}

/// Encrypting a file in place is the one way in which cryptsetup writes data without device-mapper.
fn we_read_luks2_data_that_cryptsetup_encrypted() {
    let folder = Folder::with(&["cryptsetup"]);
    let argon = "--pbkdf-force-iterations 4 --pbkdf-memory 64 --pbkdf";
    let source = Random(5).bytes(MIB);
    for settings in [
        format!("--sector-size 512 {argon} argon2i"),
        format!("--sector-size 4096 {argon} argon2id"),
        format!("--sector-size 2048 -s 256 {FAST}"),
    ] {
        folder.put("image", &source);
        folder.sh(&format!(
            "truncate -s 9M image; cryptsetup reencrypt -q --encrypt --disable-locks --force-offline-reencrypt --reduce-device-size 8M --key-file key {settings} image"
        ));
        assert!(folder.read("image", Format::Luks)[..MIB] == source, "{settings}");
    }
}

fn either_copy_of_a_luks2_header_suffices() {
    let folder = Folder::new();
    create(&folder, "image", false, 4096);
    let (before, mut image) = (folder.read("image", Format::Luks), folder.get("image"));
    image[4100] ^= 1;
    folder.put("image", &image);
    assert!(folder.read("image", Format::Luks) == before);
    image[16384 + 4100] ^= 1;
    folder.put("image", &image);
    assert_refused(folder.try_open("image", Format::Luks, false), "no intact LUKS header");
}

fn other_ciphers_and_headers_without_data_are_refused() {
    let folder = Folder::with(&["cryptsetup"]);
    let cases = [
        ("--type luks1 -c aes-cbc-essiv:sha256 -s 256 image", "aes-cbc-essiv"),
        ("--type luks2 -c aes-cbc-essiv:sha256 -s 256 image", "aes-cbc-essiv"),
        ("--type luks1 --header image data", "detached"),
        ("--type luks2 --header image data", "detached"),
    ];
    for (settings, words) in cases {
        folder.sh(&format!("rm -f image; truncate -s 20M image data; {FORMAT} {FAST} {settings}"));
        assert_refused(folder.try_open("image", Format::Luks, true), words);
    }
}

fn a_detached_header_opens_its_data() {
    let (folder, runtime) = (Folder::with(&["cryptsetup"]), Runtime::local());
    let mut model = Random(8).bytes(MIB);
    let options = DiskOptions {
        secret: secret(Format::Luks),
        header: Some(folder.path("header")),
        writable: true,
        ..DiskOptions::default()
    };
    let offline = "-q --disable-locks --force-offline-reencrypt --key-file key --header header";
    folder.put("data", &model);
    folder.sh(&format!("cryptsetup reencrypt --encrypt {offline} {FAST} data"));
    let mut disk = Disk::open(&runtime, folder.path("data"), &options).unwrap();
    assert!(contents(&mut disk) == model);
    scribble(&mut disk, &mut model, 1);
    drop(disk);
    folder.sh(&format!("cryptsetup reencrypt --decrypt {offline} data"));
    assert!(folder.get("data") == model);

    create(&folder, "whole", true, 512);
    folder.sh("rm header; cryptsetup luksHeaderBackup whole --header-backup-file header");
    let before = folder.read("whole", Format::Luks);
    folder.sh("dd if=/dev/zero of=whole bs=1M count=1 conv=notrunc");
    assert!(contents(&mut Disk::open(&runtime, folder.path("whole"), &options).unwrap()) == before);
}

fn keyslot_priorities_and_spellings_are_cryptsetups() {
    let folder = Folder::with(&["cryptsetup"]);
    for settings in ["--type luks1 -c AES-xts-plain64", "-h SHA256", "-h sha-1", "-h SHA2-512"] {
        folder.sh(&format!("rm -f image; truncate -s 17M image; {FORMAT} {FAST} {settings} image"));
        folder.try_open("image", Format::Luks, false).expect(settings);
    }
    for (priority, opens) in [("ignore", false), ("prefer", true), ("normal", true)] {
        folder.sh(&format!("cryptsetup config --key-slot 0 --priority {priority} image"));
        assert_eq!(folder.try_open("image", Format::Luks, false).is_ok(), opens, "{priority}");
    }
}

fn an_absurd_iteration_count_is_refused() {
    let folder = Folder::new();
    create(&folder, "image", true, 512);
    let good = folder.get("image");
    // The counts of the key's digest, and of the first keyslot.
    for at in [164, 212] {
        let mut image = good.clone();
        image[at..at + 4].fill(0xff);
        folder.put("image", &image);
        assert_refused(folder.try_open("image", Format::Luks, false), "luksHeaderRestore");
    }
    let luks = LuksOptions { luks1: true, sector: 512, unlock_time: Duration::from_secs(1 << 30) };
    let options = CreateOptions {
        format: Format::Luks,
        secret: secret(Format::Luks),
        luks,
        ..CreateOptions::default()
    };
    assert_refused(Disk::create(folder.path("slow"), 512, &options), "shorter");
}

/// Each disk has a pattern at its start and past sector 2^32. dm-crypt checks both, and writes another
/// after each.
fn every_layout_goes_both_ways_with_dm_crypt() {
    const FAR: u64 = (1 << 41) + (3 << 12);
    const LEN: usize = 3 * 4096;
    let folder = Folder::with(&["cryptsetup"]);
    let (ours, theirs) = (Random(6).bytes(LEN), Random(7).bytes(LEN));
    folder.put("ours", &ours);
    folder.put("theirs", &theirs);
    folder.put("raw-key", &Random(1).bytes(64));

    let luks = |luks1, sector| CreateOptions {
        format: Format::Luks,
        luks: LuksOptions { luks1, sector, unlock_time: Duration::ZERO },
        ..CreateOptions::default()
    };
    let plain = |sector, iv_large_sectors| CreateOptions {
        format: Format::Plain,
        plain: Layout { sector, iv_large_sectors, ..Layout::default() },
        ..CreateOptions::default()
    };
    let as_plain = "--type plain -c aes-xts-plain64 -s 512 --key-file raw-key";
    let cases = [
        (luks(true, 512), "--key-file key".to_owned()),
        (luks(false, 512), "--key-file key".to_owned()),
        (luks(false, 4096), "--key-file key".to_owned()),
        (plain(512, false), as_plain.to_owned()),
        (plain(4096, false), format!("{as_plain} --sector-size 4096")),
        (plain(4096, true), format!("{as_plain} --sector-size 4096 --iv-large-sectors")),
    ];
    let mut script = "modprobe -a loop dm-crypt xts; export DM_DISABLE_UDEV=1\n".to_owned();
    for (number, (options, flags)) in cases.iter().enumerate() {
        let options = CreateOptions { secret: secret(options.format), ..options.clone() };
        Disk::create(folder.path(&number.to_string()), FAR + MIB as u64, &options).unwrap();
        let mut disk = folder.open(&number.to_string(), options.format);
        script += &format!(
            "loop=$(losetup -f --show {number}); cryptsetup open --disable-locks {flags} $loop d\n"
        );
        for offset in [0, FAR] {
            disk.write(&ours, offset).unwrap();
            let block = offset / 4096;
            script += &format!("dd if=/dev/mapper/d bs=4096 skip={block} count=3 | cmp - ours\n");
            script +=
                &format!("dd if=theirs of=/dev/mapper/d bs=4096 seek={} conv=fsync\n", block + 3);
        }
        script += "cryptsetup close d; sync $loop\n";
    }
    folder.put("script", script.as_bytes());

    let guest = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/guest/run");
    let mut command = std::process::Command::new(guest);
    command
        .arg("--share")
        .arg(folder.dir())
        .args(["sh", "-ec", "cd \"$0\"; . ./script"])
        .arg(folder.dir());
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.code() == Some(77) {
        skip(&log);
    }
    assert!(output.status.success(), "{log}");
    for (number, (options, _)) in cases.iter().enumerate() {
        for offset in [0, FAR] {
            let mut found = vec![0; LEN];
            folder
                .open(&number.to_string(), options.format)
                .read(&mut found, offset + LEN as u64)
                .unwrap();
            assert!(found == theirs, "disk {number} at {offset}");
        }
    }
}
