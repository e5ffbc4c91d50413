//! qcow2 images in both directions with QEMU, and damaged ones.

use byway::Runtime;
use byway_functions::{
    Backing, CreateOptions, Disk, DiskOptions, Format, Function, Place, Qcow2, mirroring, snapshots,
};
use proptest::prelude::*;

use crate::simulator::Machine;
use crate::support::*;

tests![
    qemu_reads_what_we_write,
    we_read_and_write_what_qemu_writes,
    a_feature_that_we_lack_is_named,
    internal_snapshots_stay_as_they_are,
    persistent_bitmaps_record_our_writes,
    built_in_luks_goes_both_ways_with_qemu,
    discarded_space_is_given_back_and_used_again,
    a_discarded_cluster_is_not_reused_while_the_router_may_write_it,
    a_first_write_copies_nothing_and_its_cluster_is_filled_later,
    an_image_that_is_cut_short_is_refused,
    a_damaged_image_is_refused_or_works,
    damage_to_any_feature_causes_no_panic,
];

#[track_caller]
pub fn assert_qemu_reads(folder: &Folder, image: &str, expected: &[u8]) {
    folder.put("wanted", expected);
    folder.sh(&format!(
        "qemu-img check -U -f qcow2 '{image}'; qemu-img compare -U -f qcow2 -F raw '{image}' wanted"
    ));
}

fn qemu_reads_what_we_write() {
    let folder = Folder::with(&["qemu-img"]);
    for cluster in [512, 4096, 64 << 10, 2 << 20] {
        let (name, mut model) = (format!("{cluster}.qcow2"), vec![0; 12 * MIB + 512]);
        let options = CreateOptions { format: Format::Qcow2, cluster, ..CreateOptions::default() };
        Disk::create(folder.path(&name), model.len() as u64, &options).unwrap();
        assert_qemu_reads(&folder, &name, &model);
        scribble(&mut folder.open(&name, Format::Qcow2), &mut model, cluster);
        assert_qemu_reads(&folder, &name, &model);
        // With small clusters this outgrows the refcount table.
        model = Random(cluster).bytes(model.len());
        folder.open(&name, Format::Qcow2).write(&model, 0).unwrap();
        assert_qemu_reads(&folder, &name, &model);
    }
}

fn we_read_and_write_what_qemu_writes() {
    let folder = Folder::with(&["qemu-img", "qemu-io"]);
    let source: Vec<u8> = Random(3).bytes(3 * MIB).iter().map(|byte| byte % 4).collect();
    folder.put("source", &source);
    let scripts = [
        "qemu-img convert -O qcow2 source image",
        "qemu-img convert -O qcow2 -c source image",
        "qemu-img convert -O qcow2 -c -o cluster_size=1024 source image",
        "qemu-img convert -O qcow2 -o compat=0.10 source image",
        "qemu-img convert -O qcow2 -o lazy_refcounts=on,cluster_size=512 source image",
        "qemu-img create -f qcow2 -o preallocation=metadata image 3M",
        "qemu-img create -f qcow2 -b source -F raw image 5M",
        "qemu-img convert -O qcow2 -c source middle; qemu-img create -f qcow2 -o cluster_size=8k -b middle -F qcow2 image 2M",
        "qemu-img create -f qcow2 -b source -F raw image; qemu-io -c 'write 0 1M' -c 'write -z 512k 1M' -c 'discard 0 128k' image",
        "qemu-img convert -O qcow2 source image; qemu-img snapshot -c a image; qemu-io -c 'write 0 1M' image; qemu-img snapshot -d a image",
        "qemu-img convert -O qcow2 -c -o compression_type=zstd source image",
        "qemu-img convert -O qcow2 -c -o compression_type=zstd,cluster_size=2M,extended_l2=on source image",
        "qemu-img convert -O qcow2 -o extended_l2=on,cluster_size=128k source image",
        "qemu-img create -f qcow2 -o extended_l2=on -b source -F raw image; qemu-io -c 'write 5k 3k' -c 'write -z 20k 90k' -c 'write 1M 70k' image",
        "qemu-img create -f qcow2 -o compat=0.10 -b source -F raw image",
        "qemu-img convert -O qcow2 -o refcount_bits=1,cluster_size=512 source image",
        "qemu-img convert -O qcow2 -c -o refcount_bits=4,cluster_size=4k source image",
        "qemu-img convert -O qcow2 -o refcount_bits=8 source image",
        "qemu-img convert -O qcow2 -o refcount_bits=32,cluster_size=1k source image",
        "qemu-img create -f qcow2 -o refcount_bits=64,cluster_size=512 image 3M",
        "qemu-img convert -O qcow2 source image; qemu-img resize --shrink image 1000k",
        "qemu-img create -f qcow2 -o lazy_refcounts=on,cluster_size=512 image 3M; ! qemu-io -c 'write 0 1M' -c flush -c 'sigraise 9' image; qemu-img info image | grep 'cleanly shut down: no'",
    ];
    for (seed, script) in (0..).zip(scripts) {
        folder.sh(&format!("rm -f image; {script}; qemu-img convert -f qcow2 -O raw image flat"));
        let mut model = folder.get("flat");
        assert!(folder.read("image", Format::Qcow2) == model, "{script}");
        scribble(&mut folder.open("image", Format::Qcow2), &mut model, seed);
        assert!(folder.read("image", Format::Qcow2) == model, "{script}");
        assert_qemu_reads(&folder, "image", &model);
        assert!(!folder.sh("qemu-img info image").contains("cleanly shut down: no"));
    }
}

fn a_feature_that_we_lack_is_named() {
    let folder = Folder::with(&["qemu-img"]);
    let cases = [
        ("-o data_file=data image 1M", "external data file; `qemu-img convert`", false),
        (
            "--object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s image 1M",
            "AES",
            false,
        ),
        ("-u -b other -F vmdk image 1M", "vmdk", false),
        ("-u -b image -F qcow2 other 1M; mv other image", "loop", false),
        // That byte ends the incompatible features.
        ("image 1M; printf '\\2' | dd of=image bs=1 seek=79 conv=notrunc", "check -r all", true),
    ];
    for (script, feature, readable) in cases {
        folder.sh(&format!("rm -f image; qemu-img create -f qcow2 {script}"));
        let before = folder.get("image");
        assert_refused(folder.try_open("image", Format::Qcow2, true), feature);
        assert_eq!(folder.try_open("image", Format::Qcow2, false).is_ok(), readable, "{feature}");
        assert!(folder.get("image") == before);
    }
}

fn internal_snapshots_stay_as_they_are() {
    let folder = Folder::with(&["qemu-img"]);
    for options in ["-o cluster_size=512", "-c", "-o extended_l2=on", "-o compat=0.10"] {
        let mut model: Vec<u8> = Random(4).bytes(MIB).iter().map(|byte| byte % 4).collect();
        folder.put("source", &model);
        folder.sh(&format!("qemu-img convert -O qcow2 {options} source image"));
        let mut frozen = Vec::new();
        for name in 1..4 {
            folder.sh(&format!("qemu-img snapshot -c s{name} image"));
            frozen.push(model.clone());
            scribble(&mut folder.open("image", Format::Qcow2), &mut model, name);
            assert_qemu_reads(&folder, "image", &model);
        }
        for (name, contents) in (1..).zip(frozen) {
            folder.sh(&format!(
                "qemu-img snapshot -a s{name} image; qemu-img snapshot -d s{name} image"
            ));
            assert_qemu_reads(&folder, "image", &contents);
        }
    }
}

/// Checks that QEMU takes the bitmap `changes` of `image` as valid, and that it covers all that differs
/// from `before`. Returns how many bytes it marks.
pub fn assert_changes_are_marked(folder: &Folder, before: &[u8]) -> usize {
    let _server =
        folder.server("qemu-nbd -r -f qcow2 -B changes --pid-file ready -k \"$PWD/socket\" image");
    let map = folder.sh(
        "qemu-img map --output=json --image-opts driver=nbd,server.type=unix,server.path=socket,x-dirty-bitmap=qemu:dirty-bitmap:changes",
    );
    let (now, mut marked) = (folder.read("image", Format::Qcow2), 0);
    for extent in serde_json::from_str::<Vec<serde_json::Value>>(&map).unwrap() {
        let [start, len] = ["start", "length"].map(|key| extent[key].as_u64().unwrap() as usize);
        // This view shows what is dirty as holding no data.
        if extent["data"] == true {
            assert!(
                now[start..][..len] == before[start..][..len],
                "a change at {start} is unmarked"
            );
        } else {
            marked += len;
        }
    }
    marked
}

fn persistent_bitmaps_record_our_writes() {
    let folder = Folder::with(&["qemu-img", "qemu-nbd"]);
    for (cluster, granularity) in [(512, 512), (65536, 512), (4096, 65536)] {
        let before = Random(5).bytes(8 * MIB);
        folder.put("source", &before);
        folder.sh(&format!(
            "qemu-img convert -O qcow2 -o cluster_size={cluster} source image
            qemu-img bitmap --add -g {granularity} image changes; qemu-img bitmap --add --disable image off"
        ));
        let mut model = before.clone();
        for seed in 0..2 {
            scribble(&mut folder.open("image", Format::Qcow2), &mut model, seed);
        }
        assert_qemu_reads(&folder, "image", &model);
        assert!(assert_changes_are_marked(&folder, &before) < 6 * MIB);
    }
}

pub const ENCRYPTED: &str = "--object secret,id=s,file=key --image-opts driver=qcow2,file.filename=image,encrypt.key-secret=s";

/// Makes `image`, of 2 MiB with built-in LUKS. QEMU times PBKDF2 for seconds, and that fails now and then,
/// so it is done once.
pub fn create_encrypted(folder: &Folder) {
    static IMAGE: std::sync::OnceLock<Vec<u8>> = std::sync::OnceLock::new();
    let image = IMAGE.get_or_init(|| {
        let options = "-o encrypt.format=luks,encrypt.key-secret=s,encrypt.iter-time=10,cluster_size=16k";
        folder.sh(&format!(
            "for _ in $(seq 40); do qemu-img create --object secret,id=s,file=key -f qcow2 {options} image 2M && exit; done; false"
        ));
        folder.get("image")
    });
    folder.put("image", image);
}

fn built_in_luks_goes_both_ways_with_qemu() {
    let (folder, runtime) = (Folder::with(&["qemu-img", "qemu-io"]), Runtime::local());
    let assert_qemu_reads = |more: &str, model: &[u8]| {
        folder.sh(&format!(
            "qemu-img check -U {ENCRYPTED}{more}; qemu-img convert -U {ENCRYPTED}{more} -O raw flat"
        ));
        assert!(folder.get("flat") == model);
        assert!(
            !folder.get("image").windows(16).any(|window| window == [7; 16]),
            "plaintext is stored"
        );
    };
    create_encrypted(&folder);
    folder.sh(&format!("qemu-io {ENCRYPTED} -c 'write -P 7 100k 300k'"));
    let mut model = vec![0; 2 * MIB];
    model[100 << 10..400 << 10].fill(7);
    assert_refused(folder.try_open("image", Format::Qcow2, false), "--key-file");
    let mut disk = folder.open("image", Format::Qcow2Luks);
    assert!(contents(&mut disk) == model);
    scribble(&mut disk, &mut model, 1);
    disk.close().unwrap();
    assert_qemu_reads("", &model);

    disk.snapshot("a").unwrap();
    scribble(&mut disk, &mut model, 2);
    disk.write(&[7; 5000], 1000).unwrap();
    model[1000..6000].fill(7);
    drop(disk);
    assert_qemu_reads(",backing.encrypt.key-secret=s", &model);
    let (path, copy) = (folder.path("image"), folder.path("copy"));
    assert_refused(
        mirroring::add(&runtime, &path, Some(Format::Qcow2), copy.to_str().unwrap(), false),
        "plaintext",
    );
    let options = DiskOptions { secret: secret(Format::Luks), ..DiskOptions::default() };
    folder.sh("chmod 400 image@a");
    snapshots::delete(&runtime, &path, "a", &options, false, &mut |_, _| {}).unwrap();
    assert_qemu_reads("", &model);
}

fn discarded_space_is_given_back_and_used_again() {
    let folder = Folder::with(&["qemu-img"]);
    folder.create("image", Format::Qcow2, 8 * MIB);
    let mut disk = folder.open("image", Format::Qcow2);
    for round in 0..6 {
        if round == 3 {
            disk.write(&Random(9).bytes(8 * MIB), 0).unwrap();
            disk.snapshot("a").unwrap();
        }
        let mut model = Random(round).bytes(8 * MIB);
        disk.write(&model, 0).unwrap();
        disk.discard(1000, 7 * MIB as u64).and_then(|()| disk.flush()).unwrap();
        model[1000..][..7 * MIB].fill(0);
        assert!(folder.path("image").metadata().unwrap().len() <= 20 * MIB as u64);
        if round % 3 == 0 {
            assert!(folder.allocated("image") < 2 * MIB);
        } else if round % 3 == 2 {
            disk.close().unwrap();
            assert!(folder.allocated("image") < 2 * MIB);
            assert_qemu_reads(&folder, "image", &model);
        }
    }
}

fn stored_at(image: &Qcow2, offset: u64) -> Option<u64> {
    match image.locate(offset, Qcow2::DEFAULT_CLUSTER)? {
        Place::Stored(extent) => extent.writable.then_some(extent.at.offset),
        Place::Zeros => None,
    }
}

fn new_image(machine: &Machine, backing: Option<&Backing>) -> Qcow2 {
    Qcow2::create(&mut *machine.disk(0), 16 * MIB as u64, Qcow2::DEFAULT_CLUSTER, backing).unwrap();
    Qcow2::open(machine.disk(0), true, |_| Ok(machine.disk(1))).unwrap()
}

fn a_discarded_cluster_is_not_reused_while_the_router_may_write_it() {
    let mut image = new_image(&Machine::with(vec![Vec::new()]), None);
    let mut offsets = (0..).step_by(Qcow2::DEFAULT_CLUSTER as usize);
    let mut allocate = |image: &mut Qcow2, clusters| -> Vec<u64> {
        let write = |offset| image.write(&[1], offset).map(|()| stored_at(image, offset).unwrap());
        offsets.by_ref().take(clusters).map(write).collect::<std::io::Result<_>>().unwrap()
    };
    let first = allocate(&mut image, 1)[0];
    image.discard(0, Qcow2::DEFAULT_CLUSTER).and_then(|()| image.checkpoint()).unwrap();
    assert!(!allocate(&mut image, 20).contains(&first));
    assert!(image.withdraws());
    image.checkpoint().unwrap();
    assert!(allocate(&mut image, 40).contains(&first));
}

fn a_first_write_copies_nothing_and_its_cluster_is_filled_later() {
    let mut model = Random(6).bytes(16 * MIB);
    let machine = Machine::with(vec![Vec::new(), model.clone()]);
    let mut image = new_image(&machine, Some(&Backing { path: "base".into(), format: None }));
    image.write(&[7; 4096], 8192).and_then(|()| image.commit()).unwrap();
    model[8192..][..4096].fill(7);
    assert_eq!((machine.lock().media[1].bytes_read, stored_at(&image, 0)), (0, None));
    assert!(matches!(image.locate(8192, 4096), Some(Place::Stored(extent)) if !extent.writable));
    while image.background().unwrap() > 0 {}
    // The router may now write there unseen, so a new process must find the whole cluster too.
    let mut image = [image, Qcow2::open(machine.disk(0), true, |_| Ok(machine.disk(1))).unwrap()];
    assert!(
        stored_at(&image[0], 0).is_some() && stored_at(&image[0], 0) == stored_at(&image[1], 0)
    );
    assert!(contents(&mut image[1]) == model);
}

fn small_image() -> Vec<u8> {
    let machine = Machine::with(vec![Vec::new()]);
    Qcow2::create(&mut *machine.disk(0), 64 << 10, 512, None).unwrap();
    let mut image = Qcow2::open(machine.disk(0), true, |_| unreachable!()).unwrap();
    image.write(&[0; 2048], 31 << 10).unwrap();
    image.close().unwrap();
    machine.lock().media[0].cached.clone()
}

fn an_image_that_is_cut_short_is_refused() {
    let image = small_image();
    let machine = Machine::with(vec![image[..image.len() - 512].to_vec()]);
    assert_refused(Qcow2::open(machine.disk(0), false, |_| unreachable!()), "cut short");
}

fn a_damaged_image_is_refused_or_works() {
    let damage = prop::collection::vec((0..11usize, 0..104usize, any::<u8>()), 1..4);
    check(3000, damage, |damage| {
        let mut image = small_image();
        for (cluster, offset, byte) in damage {
            image[cluster % 10 * 512 + if cluster % 10 == 0 { offset } else { offset % 16 }] = byte;
        }
        let machine = Machine::with(vec![image]);
        if let Ok(mut image) =
            Qcow2::open(machine.disk(0), true, |_| Err(std::io::ErrorKind::NotFound.into()))
        {
            let data = Random(0).bytes(image.size().min(40_000) as usize);
            if image.write(&data, 0).and_then(|()| image.close()).is_ok() {
                let mut image = Qcow2::open(machine.disk(0), false, |_| unreachable!()).unwrap();
                let mut found = vec![0; data.len()];
                image.read(&mut found, 0).unwrap();
                assert!(found == data);
            }
        }
    });
}

fn damage_to_any_feature_causes_no_panic() {
    let folder = Folder::with(&["qemu-img", "qemu-io"]);
    for options in [
        "cluster_size=512,refcount_bits=8",
        "cluster_size=16k,extended_l2=on,compression_type=zstd",
    ] {
        folder.sh(&format!(
            "qemu-img create -f qcow2 -o {options} image 48k; qemu-img bitmap --add image changes
            qemu-io -c 'write 0 1k' -c 'write -c 16k 16k' image; qemu-img snapshot -c a image; qemu-io -c 'write 33k 1k' image"
        ));
        let image = folder.get("image");
        // Most of an image is unused zeros or data. Its structures are near the other bytes.
        let is_structure = |word: &[u8]| word.iter().any(|&byte| !matches!(byte, 0 | 0xcd));
        let words: Vec<_> = (0..)
            .step_by(16)
            .zip(image.chunks_exact(16))
            .filter(|(_, word)| is_structure(word))
            .map(|(at, _)| at)
            .collect();
        let damage =
            prop::collection::vec((prop::sample::select(words), 0..16usize, any::<u8>()), 1..4);
        check(1500, damage, |damage| {
            let mut image = image.clone();
            damage.into_iter().for_each(|(word, offset, byte)| image[word + offset] = byte);
            let machine = Machine::with(vec![image]);
            let open = |writable| {
                Qcow2::open(machine.disk(0), writable, |_| Err(std::io::ErrorKind::NotFound.into()))
            };
            let Ok(mut image) = open(true) else { return };
            let data = vec![1; image.size().min(40_000) as usize];
            let mut found = data.clone();
            _ = image.read(&mut found, 0);
            if image.write(&data, 0).and_then(|()| image.close()).is_ok() {
                open(false).unwrap().read(&mut found, 0).unwrap();
                assert!(found == data);
            }
        });
    }
}
