//! Random work on each stack, cut short at a random step by a power cut or a killed process.

use std::cell::Cell;
use std::io;

use byway_functions::{
    Backing, BackingFormat, Crypt, Data, Function, Layout, Mirror, Place, Qcow2, Secret, Transfer,
    VolumeKey,
};
use proptest::prelude::*;

use crate::qcow2::{ENCRYPTED, assert_changes_are_marked, create_encrypted};
use crate::simulator::Machine;
use crate::support::*;

tests![
    flushed_writes_survive_snapshots_stay_and_legs_agree,
    qemu_finds_no_corruption_after_a_power_cut,
    qemus_images_keep_their_snapshots_and_bitmaps_through_power_cuts,
    a_resize_leaves_one_size_or_the_other,
];

const SECTORS: usize = 400;
const SIZE: usize = SECTORS * 512;
const IMAGE: usize = 0;
const BASE: usize = 1;
const COPY: usize = 2;
const BITMAP: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Shape {
    cluster: Option<u64>,
    backed: bool,
    mirrored: bool,
    encrypted: bool,
    /// An image that QEMU made, to use instead of a new one.
    theirs: Option<&'static [u8]>,
}

const BACKED: Shape =
    Shape { cluster: Some(512), backed: true, mirrored: false, encrypted: false, theirs: None };

fn key() -> Secret {
    Secret::new(Random(2).bytes(64))
}

impl Shape {
    fn machine(self, base: &[u8]) -> Machine {
        let raw = if self.cluster.is_some() { 0 } else { SIZE };
        let image = self.theirs.map_or(vec![0; raw], <[u8]>::to_vec);
        let machine = Machine::with(vec![image, base.to_vec(), vec![0; SIZE], Vec::new()]);
        if let Some(cluster) = self.cluster.filter(|_| self.theirs.is_none()) {
            let backing = self
                .backed
                .then(|| Backing { path: "base".into(), format: Some(BackingFormat::Raw) });
            Qcow2::create(&mut *machine.disk(IMAGE), SIZE as u64, cluster, backing.as_ref())
                .unwrap();
        }
        Mirror::create(&mut *machine.disk(BITMAP), SIZE as u64, 8192).unwrap();
        machine
    }

    fn image(self, machine: &Machine) -> io::Result<Box<dyn Function>> {
        Ok(match self.cluster {
            Some(_) => {
                let image = Qcow2::open(machine.disk(IMAGE), true, |_| Ok(machine.disk(BASE)))?;
                // Any key will do for an image that has no data yet.
                let is_locked = Qcow2::describe(&mut *machine.disk(IMAGE))?.encrypted;
                Box::new(if is_locked { image.unlock(&key())? } else { image })
            }
            None => machine.disk(IMAGE),
        })
    }

    fn open(self, machine: &Machine) -> io::Result<Box<dyn Function>> {
        let mut disk = self.image(machine)?;
        if self.mirrored {
            disk = Box::new(Mirror::open(disk, Ok(machine.disk(COPY)), machine.disk(BITMAP))?);
        }
        if self.encrypted {
            disk =
                Box::new(Crypt::new(disk, &VolumeKey { key: key(), layout: Layout::default() })?);
        }
        Ok(disk)
    }
}

/// For each sector, the values that it may have after a power cut, oldest first, and the first of
/// those that it may have after a kill.
struct Model(Vec<(Vec<Vec<u8>>, usize)>);

impl Model {
    fn write(&mut self, sector: usize, data: &[u8]) {
        self.0[sector..]
            .iter_mut()
            .zip(data.chunks(512))
            .for_each(|((values, _), value)| values.push(value.to_vec()));
    }

    fn commit(&mut self) {
        self.0.iter_mut().for_each(|(values, committed)| *committed = values.len() - 1);
    }

    fn flush(&mut self) {
        self.0.iter_mut().for_each(|(values, _)| _ = values.drain(..values.len() - 1));
        self.commit();
    }

    fn recover(&mut self, found: &[u8], power_cut: bool) {
        for (sector, ((values, committed), found)) in
            self.0.iter_mut().zip(found.chunks(512)).enumerate()
        {
            let allowed = &values[if power_cut { 0 } else { *committed }..];
            assert!(
                allowed.iter().any(|value| value == found),
                "sector {sector} holds what it should not"
            );
            values.push(found.to_vec());
        }
        self.commit();
    }
}

/// Writes as the router does when the function has said where the sector is.
fn write_past(
    disk: &mut dyn Function,
    machine: &Machine,
    data: &[u8],
    offset: u64,
) -> io::Result<()> {
    let Some(Place::Stored(extent)) = disk.locate(offset, 512) else {
        return disk.write(data, offset);
    };
    if !extent.writable {
        return disk.write(data, offset);
    }
    let mut stored = data.to_vec();
    if extent.coded {
        disk.encode(&mut stored, offset)?;
    }
    [Some(extent.at), extent.twin]
        .iter()
        .flatten()
        .try_for_each(|at| machine.disk(at.file.into()).write(&stored, at.offset))
}

/// Works until the machine stops.
fn work(shape: Shape, machine: &Machine, model: &mut Model, random: &mut Random) -> io::Result<()> {
    let mut disk = shape.open(machine)?;
    loop {
        let count = 1 + random.below(24);
        let sector = random.below(SECTORS - count + 1);
        let (offset, data) = (sector as u64 * 512, random.bytes(count * 512));
        match random.below(16) {
            0 => disk.flush().map(|()| model.flush())?,
            1 | 2 => disk.commit().map(|()| model.commit())?,
            3 => disk.checkpoint().map(|()| _ = disk.withdraws())?,
            12 => {
                // Long enough to hold whole clusters.
                let len = (SIZE - offset as usize).min(count * 4096);
                model.write(sector, &vec![0; len]);
                disk.discard(offset, len as u64)?;
            }
            4 => (0..count).try_for_each(|_| disk.background().map(drop))?,
            5 => {
                disk.close()?;
                model.flush();
                disk = shape.open(machine)?;
            }
            6 => {
                model.write(sector, &vec![0; data.len()]);
                disk.write_zeros(offset, data.len() as u64)?;
            }
            7 | 8 => {
                model.write(sector, &data[..512]);
                write_past(&mut *disk, machine, &data[..512], offset)?;
            }
            10 | 11 => {
                let mut pieces: Vec<_> = (sector..SECTORS)
                    .step_by(1 + random.below(9))
                    .zip(data.chunks(512))
                    .map(|(sector, data)| (sector, data.to_vec(), random.below(3) > 0))
                    .collect();
                let mut batch = Vec::new();
                for (sector, data, is_write) in &mut pieces {
                    if *is_write {
                        model.write(*sector, data);
                    }
                    batch.push(Transfer::new(
                        *sector as u64 * 512,
                        if *is_write { Data::Write(data) } else { Data::Read(data) },
                    ));
                }
                disk.transfer(&mut batch);
                batch.into_iter().try_for_each(|transfer| transfer.result)?;
                assert!(
                    pieces.iter().all(|(sector, data, _)| model.0[*sector].0.last() == Some(data))
                );
            }
            9 => {
                let mut found = data;
                disk.read(&mut found, offset)?;
                assert!(
                    found
                        .chunks(512)
                        .zip(&model.0[sector..])
                        .all(|(found, (values, _))| found == values.last().unwrap())
                );
            }
            _ => {
                model.write(sector, &data);
                disk.write(&data, offset)?;
            }
        }
    }
}

fn survive(shape: Shape, seed: u64, mut inspect: impl FnMut(&Machine)) {
    let mut random = Random(seed);
    let base = random.bytes(SIZE - 3000);
    let machine = shape.machine(&base);
    let start = contents(&mut *shape.open(&machine).unwrap());
    let mut model = Model(start.chunks(512).map(|sector| (vec![sector.to_vec()], 0)).collect());
    for _ in 0..5 {
        machine.lock().operations_left = Some(random.below(200) as u32);
        assert_refused(work(shape, &machine, &mut model, &mut random), "simulated");
        machine.lock().operations_left = None;
        let power_cut = random.below(3) > 0;
        if power_cut {
            machine.cut_power(&mut random);
        }
        inspect(&machine);
        model.recover(&contents(&mut *shape.open(&machine).unwrap()), power_cut);
    }
    let mut disk = shape.open(&machine).unwrap();
    while disk.background().unwrap() > 0 {}
    disk.close().unwrap();
    assert!(machine.lock().media[BASE].cached == base, "the snapshot changed");
    if shape.mirrored {
        assert!(
            contents(&mut *shape.image(&machine).unwrap()) == contents(&mut *machine.disk(COPY)),
            "the legs differ"
        );
        let status = Mirror::status(machine.disk(BITMAP)).unwrap();
        assert_eq!((status.behind, status.dirty_bytes), (None, 0));
    }
}

/// Prints a count for `make soak`, which gives each round a seed.
fn report(item: &str, stops: u64) {
    if std::env::var_os("BYWAY_PROPTEST_SEED").is_some() {
        println!("\ncounted: simulated cuts and kills: {item}: {stops}");
    }
}

fn shapes() -> impl Strategy<Value = Shape> {
    let clusters = prop::sample::select(&[None, Some(512), Some(4096), Some(32768)][..]);
    (clusters, any::<[bool; 3]>()).prop_map(|(cluster, [backed, mirrored, encrypted])| Shape {
        cluster,
        backed,
        mirrored,
        encrypted,
        theirs: None,
    })
}

fn flushed_writes_survive_snapshots_stay_and_legs_agree() {
    let stops = Cell::new(0);
    check(300, (shapes(), any::<u64>()), |(shape, seed)| {
        survive(shape, seed, |_| stops.update(|stops| stops + 1))
    });
    report("under stacks of functions", stops.get());
}

fn qemu_finds_no_corruption_after_a_power_cut() {
    let folder = Folder::with(&["qemu-img"]);
    folder.put("base", &[0; SIZE]);
    for seed in 0..12 {
        let shape = Shape { cluster: Some(if seed % 3 == 0 { 32768 } else { 512 }), ..BACKED };
        survive(shape, seed, |machine| {
            folder.put("image", &machine.lock().media[IMAGE].cached);
            // Status 3 means leaked clusters and nothing worse. Opening the image gives them back.
            folder.sh("qemu-img check -f qcow2 image || [ $? = 3 ]");
            drop(folder.open("image", byway_functions::Format::Qcow2));
            folder.sh("qemu-img check -f qcow2 image");
        });
    }
}

fn qemus_images_keep_their_snapshots_and_bitmaps_through_power_cuts() {
    let folder = Folder::with(&["qemu-img", "qemu-io"]);
    let snapshots = "qemu-io -c 'write -P 1 3k 90k' image; qemu-img snapshot -c a image;
        qemu-io -c 'write -P 2 70k 70k' -c 'write -c -P 3 160k 16k' image; qemu-img snapshot -c b image";
    let bitmap = "qemu-img bitmap --add -g 512 image changes";
    let cases = [
        ("cluster_size=512,refcount_bits=64", snapshots),
        ("cluster_size=1k,refcount_bits=8", snapshots),
        ("cluster_size=16k,extended_l2=on,compression_type=zstd,refcount_bits=2", snapshots),
        ("cluster_size=4k,compat=0.10", snapshots),
        ("cluster_size=512,refcount_bits=1", bitmap),
        ("cluster_size=16k,extended_l2=on", bitmap),
        ("cluster_size=32k,extended_l2=on,preallocation=metadata", ":"),
    ];
    for (seed, (options, script)) in (0..).zip(cases) {
        folder.put("base", &Random(seed).bytes(SIZE - 3000));
        folder.sh(&format!("rm -f image*; qemu-img create -f qcow2 -o {options} -b base -F raw image {SIZE}; {script}"));
        folder.sh("qemu-img convert -O raw image before");
        let frozen = || {
            folder.sh(
                "for name in a b; do qemu-img convert -l $name -O raw image flat; cksum flat; done",
            )
        };
        let before = (script == snapshots).then(frozen);
        let shape = Shape { theirs: Some(folder.get("image").leak()), ..BACKED };
        survive(shape, seed, |machine| {
            folder.put("image", &machine.lock().media[IMAGE].cached);
            folder.sh("qemu-img check -f qcow2 image || [ $? = 3 ]");
            assert!(before.as_ref().is_none_or(|before| *before == frozen()), "{options}");
            if script == bitmap {
                assert_changes_are_marked(&folder, &folder.get("before"));
            }
            drop(folder.open("image", byway_functions::Format::Qcow2));
            folder.sh("qemu-img check -f qcow2 image");
        });
        (100..112).for_each(|more| survive(shape, more + seed * 12, |_| {}));
    }
    create_encrypted(&folder);
    folder.sh(&format!(
        "qemu-img resize --shrink {ENCRYPTED} {SIZE}; qemu-img rebase -u -b base -F raw {ENCRYPTED}"
    ));
    let shape = Shape { theirs: Some(folder.get("image").leak()), ..BACKED };
    (0..6).for_each(|seed| survive(shape, seed, |_| {}));
}

fn a_resize_leaves_one_size_or_the_other() {
    let cuts = Cell::new(0);
    check(150, (0..40u32, any::<bool>(), any::<u64>()), |(operations, grows, seed)| {
        let (mut random, machine) = (Random(seed), BACKED.machine(&[9; 3 * SIZE]));
        let mut disk = BACKED.open(&machine).unwrap();
        let mut model = contents(&mut *disk);
        scribble(&mut *disk, &mut model, seed);
        disk.flush().unwrap();
        let size = if grows { 20 * SIZE } else { SIZE / 3 / 512 * 512 };
        machine.lock().operations_left = Some(operations);
        let is_done = disk.resize(size as u64).is_ok();
        machine.lock().operations_left = None;
        machine.cut_power(&mut random);
        let found = contents(&mut *BACKED.open(&machine).unwrap());
        assert!(found.len() == size || (found.len() == SIZE && !is_done));
        model.resize(found.len(), 0);
        assert!(found == model);
        cuts.update(|cuts| cuts + 1);
    });
    report("around a resize", cuts.get());
}
