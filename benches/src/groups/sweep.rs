//! A sweep over sizes of I/O, file sizes, fragmentation and skew, against the kernel.

use super::random::against_kernel;
use crate::data::{Dataset, Shape};
use crate::load::Load;
use crate::{Backing, GIB, KIB, MIB, Suite, size_name};

const LENGTHS: [u64; 7] = [512, 2 * KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB];

/// The shallow and the deep load for a length. No more than 4 MiB are in flight.
fn depths(load: fn(u64, usize) -> Load, len: u64) -> [Load; 2] {
    [load(len, 1), load(len, (4 * MIB / len).min(32) as usize)]
}

pub(super) fn cells(suite: &mut Suite) {
    for (medium, backing) in [("ram", Backing::Ram), ("disk", Backing::Disk)] {
        // A file of `None` bytes has the size that the options give.
        let mut add = |what: &str, fixed_size: Option<u64>, extents, load: Load| {
            let series = format!("{medium}: {what}");
            suite.add_extra(format!("sweep/{medium}/{what}/{}", load.name()), move |lab| {
                let size = fixed_size.unwrap_or(lab.options.file_size);
                let shape = Shape { backing, size, extents, for_writing: load.is_write };
                let cell = against_kernel(&*Dataset::get(lab, shape)?, load, None)?;
                let depth = if load.depth == 1 { "one at a time" } else { "queued" };
                Ok(match fixed_size {
                    None => cell.point(format!("{series}, {depth}"), "bytes", load.len as u64),
                    Some(_) => cell.point(
                        format!("{medium}: 4 KiB reads, {depth}"),
                        "bytes in the file",
                        size,
                    ),
                })
            });
        };
        let reads = |lengths: &'static [u64]| lengths.iter().flat_map(|&l| depths(Load::read, l));
        let few = &[512, 4 * KIB, 64 * KIB];
        reads(&LENGTHS).for_each(|load| add("uniform", None, 1, load));
        reads(few).for_each(|load| add("zipfian", None, 1, Load { is_skewed: true, ..load }));
        reads(few).for_each(|load| add("fragmented", None, 100_000, load));
        for load in LENGTHS.into_iter().flat_map(|len| depths(Load::write, len)) {
            add("writes", None, 1, load);
        }
        for size in [MIB, 16 * MIB, 256 * MIB, 4 * GIB, 16 * GIB] {
            for load in depths(Load::read, 4 * KIB) {
                add(&format!("{}-file", size_name(size)), Some(size), 1, load);
            }
        }
    }
}
