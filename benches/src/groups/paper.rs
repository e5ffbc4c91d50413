//! The experiments of BypassD (ASPLOS 2024) and "BPF for Storage" (HotOS 2021), on the timing model.
//!
//! No kernel reaches the modelled device. Its place is taken by the same device without
//! translation, plus the software time that BypassD's Table 1 gives for Linux. Such a row is only
//! ever a reference, never a baseline.

mod clients;
mod model;

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use byway::chain::kv;
use byway_kernel_shim::Timing;

use super::attach::{allocate, open_micros};
use super::chains::{Database, chained, walked};
use crate::data::{Dataset, Shape};
use crate::load::{Load, blocking, queued};
use crate::{Backing, Cell, Contender, GIB, KIB, Lab, MIB, Meter, Suite, size_name};
use clients::{Clients, Mix};
use model::{
    Device, FILE_SIZE, KERNEL, KERNEL_TIME, OPTANE, UNTRANSLATED, ViaKernel, with_latency,
};

const SIZES: [u64; 6] = [4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB];
/// YCSB's workloads, and the share of their operations that update.
const YCSB: [(&str, f32); 3] = [("A", 0.5), ("B", 0.05), ("C", 0.0)];
const ONE_THREAD: &str = "scaled down: one thread drives every client, each with its own \
    connection, queue and file of 4 MiB, so that the machine needs only two cores";
const NOT_WIREDTIGER: &str = "a stand-in for WiredTiger: its I/O alone, 512 B reads of the \
    uncached levels and one write for an update, with none of its CPU time";

pub(super) fn cells(suite: &mut Suite) {
    one_thread(suite);
    many_clients(suite);
    stores(suite);
    for levels in 1..=4 {
        suite.add_extra(format!("paper/tree-depth/{levels}"), move |lab| {
            Ok(lookups(lab, levels, false)?
                .point("BPF for Storage, Figure 3: lookups", "levels", levels.into())
                .published("speed-up from a hook in the driver, at most", 2.5, "times")
                .note("scaled down: trees of up to four levels, and one more read for the value"))
        });
    }
    suite.add_extra("paper/figure15", |lab| {
        Ok(lookups(lab, 4, true)?
            .published("BypassD's throughput over the kernel's", 1.72, "times")
            .note("scaled down: 923,521 keys and five reads a lookup, for 920 million and seven"))
    });
    suite.add_extra("paper/figure12", revocation);
    table_5(suite);
}

/// Byway, and the two references, each doing `load` one operation at a time.
fn three_ways(lab: &mut Lab, load: Load) -> Result<Cell> {
    let (ours, raw) = (Device::get(lab, OPTANE)?, Device::get(lab, UNTRANSLATED)?);
    Ok(Cell::on(&ours.site)
        .and_on(&raw.site)
        .modelled()
        .byway("File", blocking(ours.open(0, load.is_write)?, load, FILE_SIZE)?)
        .reference(
            "no translation, as SPDK",
            blocking(raw.open(0, load.is_write)?, load, FILE_SIZE)?,
        )
        .reference(KERNEL, blocking(ViaKernel(raw.open(0, load.is_write)?), load, FILE_SIZE)?)
        .note("scaled down: a file of 4 MiB, since the model's time does not depend on the size"))
}

fn one_thread(suite: &mut Suite) {
    for (verb, load, saving) in
        [("read", Load::read as fn(_, _) -> _, 30.5), ("write", Load::write, 27.8)]
    {
        for len in SIZES {
            suite.add_extra(format!("paper/figure6/{verb}/{}", size_name(len)), move |lab| {
                Ok(three_ways(lab, load(len, 1))?
                    .point(format!("BypassD, Figure 6: {verb}s"), "bytes", len)
                    .published("latency saved against the kernel, over all sizes", saving, "%"))
            });
        }
    }
    for len in SIZES {
        suite
            .add_extra(format!("paper/figure7/{}", size_name(len)), move |lab| breakdown(lab, len));
    }
    for nanos in [0, 350, 550, 950, 1300] {
        suite.add_extra(format!("paper/figure8/{nanos}ns"), move |lab| {
            let (load, raw) = (Load::read(4 * KIB, 1), Device::get(lab, UNTRANSLATED)?);
            let ours = Device::get(lab, &format!("round-trip-ns={nanos},walk-ns=0"))?;
            Ok(Cell::on(&ours.site)
                .and_on(&raw.site)
                .modelled()
                .byway("File", blocking(ours.open(0, false)?, load, FILE_SIZE)?)
                .reference(KERNEL, blocking(ViaKernel(raw.open(0, false)?), load, FILE_SIZE)?)
                .point("BypassD, Figure 8: 4 KiB reads", "translation time in ns", nanos))
        });
    }
}

fn breakdown(lab: &mut Lab, len: u64) -> Result<Cell> {
    let device = Device::get(lab, OPTANE)?;
    let (file, load) = (device.open(0, false)?, Load::read(len, 1));
    // `File` splits a longer read into commands that the device works on side by side.
    let mut reader: Box<dyn Contender> = match len > 64 * KIB {
        true => Box::new(queued(&device.site.runtime, file, load, FILE_SIZE)?),
        false => Box::new(blocking(file, load, FILE_SIZE)?),
    };
    let meter = Meter::without_cpu();
    let rounds = (0..9).map(|_| Ok(reader.run(1000, &meter)?.seconds_per_op() * 1e9));
    let whole = crate::median(rounds.collect::<Result<_>>()?);
    let timing = Timing::default();
    let translation = f64::from(timing.round_trip_ns + timing.walk_ns);
    let modelled = timing.read_time(len).as_nanos() as f64;
    let cell = Cell::default()
        .modelled()
        .figure("device", modelled - translation, "ns", None)
        .figure("translation", translation, "ns", None)
        .figure("library and emulator", whole - modelled, "ns", None);
    Ok(match len {
        4096 => cell.published("device", 4020.0, "ns").published(
            "kernel software",
            KERNEL_TIME.as_nanos() as f64,
            "ns",
        ),
        _ => cell,
    })
}

/// Byway and the modelled kernel under `mix`, with the latency of each.
fn under_mix(lab: &mut Lab, mix: Mix) -> Result<Cell> {
    let (ours, raw) = (Device::get(lab, OPTANE)?, Device::get(lab, UNTRANSLATED)?);
    let mut byway = Clients::new(&ours, mix, Duration::ZERO)?;
    let mut kernel = Clients::new(&raw, mix, KERNEL_TIME)?;
    let cell = Cell::on(&ours.site).and_on(&raw.site).modelled();
    let cell = with_latency(cell, "Byway", byway.latencies()?);
    let cell = with_latency(cell, KERNEL, kernel.latencies()?);
    Ok(cell.byway("Queue", move |ops| byway.run(ops)).reference(KERNEL, move |ops| kernel.run(ops)))
}

fn many_clients(suite: &mut Suite) {
    let reads = Mix { clients: 1, depth: 1, len: 4096, reads: 1, write_share: 0.0 };
    let writes = Mix { reads: 0, write_share: 1.0, ..reads };
    for (number, title, mix, counts) in [
        (9, "4 KiB reads", reads, &[1, 2, 4, 8, 12, 16, 24][..]),
        (10, "4 KiB writes", writes, &[1, 2, 4, 8, 16]),
        (11, "a reader beside others", reads, &[2, 3, 5, 9, 17]),
    ] {
        for &clients in counts {
            suite.add_extra(format!("paper/figure{number}/{clients}-clients"), move |lab| {
                let plot = format!("BypassD, Figure {number}: {title}");
                let cell = under_mix(lab, Mix { clients, ..mix })?;
                Ok(cell.point(plot, "clients", clients as u64).note(ONE_THREAD))
            });
        }
    }
}

fn stores(suite: &mut Suite) {
    let tree = Mix { clients: 1, depth: 1, len: 512, reads: 2, write_share: 0.0 };
    for (name, write_share) in YCSB {
        for clients in [1, 2, 4, 8, 16] {
            suite.add_extra(format!("paper/figure13/ycsb-{name}/{clients}-clients"), move |lab| {
                Ok(under_mix(lab, Mix { clients, write_share, ..tree })?
                    .point(format!("BypassD, Figure 13: YCSB {name}"), "clients", clients as u64)
                    .published("WiredTiger's speed-up, over all workloads", 1.18, "times")
                    .note(NOT_WIREDTIGER)
                    .note(ONE_THREAD))
            });
        }
    }
    for reads in 1..=3 {
        suite.add_extra(format!("paper/figure14/{reads}-uncached"), move |lab| {
            let cell = under_mix(lab, Mix { reads, ..tree })?.note(NOT_WIREDTIGER);
            Ok(cell.point("BypassD, Figure 14: YCSB C", "levels that miss the cache", reads.into()))
        });
    }
    for ((name, write_share), speed_up) in YCSB.into_iter().zip([None, Some(1.33), Some(1.24)]) {
        for depth in [1, 64] {
            suite.add_extra(format!("paper/figure16/ycsb-{name}/qd{depth}"), move |lab| {
                let cell = under_mix(lab, Mix { depth, len: 4096, reads: 1, write_share, ..tree })?.note(
                    "a stand-in for one worker of KVell, uncached: a get reads a 4 KiB page, and \
                     an update then writes it",
                );
                Ok(match speed_up.filter(|_| depth == 1) {
                    Some(ratio) => cell.published("BypassD's throughput over KVell's", ratio, "times"),
                    None => cell,
                })
            });
        }
    }
}

/// Lookups in a BPF-KV tree: as one chain, read by read, and through the modelled kernel.
fn lookups(lab: &mut Lab, levels: u32, with_tails: bool) -> Result<Cell> {
    let mut database = |model: &str| {
        lab.shared(&format!("{levels} levels on {model}"), |lab| {
            let site = model::site(lab, model, kv::dimensions(levels)?.1)?;
            Database::write(site, levels)
        })
    };
    let (ours, raw) = (database(OPTANE)?, database(UNTRANSLATED)?);
    let mut chain = chained(ours.data.open()?, ours.keys);
    let mut reads = walked(ours.data.open()?, ours.keys, false)?;
    let mut kernel = walked(ViaKernel(raw.data.open()?), raw.keys, false)?;
    let mut cell = Cell::on(&ours.data.site).and_on(&raw.data.site).modelled();
    if with_tails {
        let all: [(_, &mut dyn Contender); 3] =
            [("chain", &mut chain), ("read by read", &mut reads), (KERNEL, &mut kernel)];
        for (name, contender) in all {
            let once = |_| Ok(contender.run(1, &Meter::without_cpu())?.elapsed);
            cell = with_latency(cell, name, (0..5000).map(once).collect::<Result<_>>()?);
        }
    }
    Ok(cell
        .byway("chain", chain)
        .reference("read by read, as BypassD", reads)
        .reference(KERNEL, kernel))
}

/// A reader's rate before, while and after another description of its file is open.
fn revocation(lab: &mut Lab) -> Result<Cell> {
    const PHASE: Duration = Duration::from_millis(300);
    let data = Dataset::get(lab, Shape::fresh(Backing::Ram, 256 * MIB))?;
    let (file, mut block) = (data.open()?, [0; 4096]);
    let mut rate = || -> Result<f64> {
        let (start, mut reads) = (Instant::now(), 0.0);
        while start.elapsed() < PHASE {
            file.read_exact_at(&mut block, fastrand::u64(..data.size / 4096) * 4096)?;
            reads += 1.0;
        }
        Ok(reads / start.elapsed().as_secs_f64())
    };
    let before = rate()?;
    let during = std::fs::File::open(&data.ours).map(|_outsider| rate())??;
    Ok(Cell::default()
        .figure("direct", before, "reads/s", None)
        .figure("while an outsider has the file open", during, "reads/s", None)
        .figure("after it has left", rate()?, "reads/s", None)
        .note("scaled down: 0.3 s a phase, for 5 s; in RAM, as the kernel route has no model"))
}

fn table_5(suite: &mut Suite) {
    for (size, [plain, warm, cold]) in [
        (4 * KIB, [1.28, 1.96, 2.68]),
        (MIB, [1.38, 1.96, 3.67]),
        (64 * MIB, [1.74, 2.76, 85.51]),
        (256 * MIB, [1.59, 5.79, 333.93]),
        (GIB, [1.80, 17.94, 1330.75]),
        (16 * GIB, [2.10, 259.94, 21197.88]),
    ] {
        suite.add_extra(format!("paper/table5/{}", size_name(size)), move |lab| {
            let site = lab.site(Backing::Disk, size)?;
            let [ours_plain, ours_cold, ours_warm] = open_micros(&site, &allocate(&site, size)?)?;
            Ok(Cell::default()
                .figure("plain open", ours_plain, "µs", None)
                .published("plain open", plain, "µs")
                .figure("open and attach, joining another client", ours_warm, "µs", None)
                .published("open and warm fmap", warm, "µs")
                .figure("open and attach, as the only client", ours_cold, "µs", None)
                .published("open and cold fmap", cold, "µs"))
        });
    }
}
