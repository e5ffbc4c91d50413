//! qcow2 images in both directions with QEMU, and damaged ones.

use byway_functions::{CreateOptions, Disk, Format, Function, Qcow2};
use proptest::prelude::*;

use crate::simulator::Machine;
use crate::support::*;

tests![
    qemu_reads_what_we_write,
    we_read_and_write_what_qemu_writes,
    a_feature_that_we_lack_is_named,
    an_image_that_is_cut_short_is_refused,
    a_damaged_image_is_refused_or_works,
];

#[track_caller]
pub fn assert_qemu_reads(folder: &Folder, image: &str, expected: &[u8]) {
    folder.put("expected", expected);
    folder.sh(&format!(
        "qemu-img check -f qcow2 '{image}'; qemu-img compare -f qcow2 -F raw '{image}' expected"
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
    ];
    for (seed, script) in (0..).zip(scripts) {
        folder.sh(&format!("rm -f image; {script}; qemu-img convert -f qcow2 -O raw image flat"));
        let mut model = folder.get("flat");
        assert!(folder.read("image", Format::Qcow2) == model, "{script}");
        scribble(&mut folder.open("image", Format::Qcow2), &mut model, seed);
        assert!(folder.read("image", Format::Qcow2) == model, "{script}");
        assert_qemu_reads(&folder, "image", &model);
    }
}

fn a_feature_that_we_lack_is_named() {
    let folder = Folder::with(&["qemu-img"]);
    let cases = [
        ("-o extended_l2=on image 1M", "extended L2", false),
        ("-o data_file=data image 1M", "external data file", false),
        ("-o compression_type=zstd image 1M", "zstd", false),
        (
            "--object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s image 1M",
            "encryption",
            false,
        ),
        ("-u -b other -F vmdk image 1M", "vmdk", false),
        ("-u -b image -F qcow2 other 1M; mv other image", "loop", false),
        ("-o refcount_bits=1 image 1M", "refcount width", true),
        ("image 1M; qemu-img snapshot -c a image", "internal snapshots", true),
        ("image 1M; qemu-img bitmap --add image b", "bitmaps", true),
    ];
    for (script, feature, readable) in cases {
        folder.sh(&format!("rm -f image; qemu-img create -f qcow2 {script}"));
        let before = folder.get("image");
        assert_refused(folder.try_open("image", Format::Qcow2, true), feature);
        assert_eq!(folder.try_open("image", Format::Qcow2, false).is_ok(), readable, "{feature}");
        assert!(folder.get("image") == before);
    }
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
