//! A badly fragmented file against a contiguous one.

use anyhow::{Context, Result};

use crate::load::{Load, blocking, queued};
use crate::{Backing, Cell, KIB, Lab, Site, Suite, data};

const EXTENTS: u64 = 100_000;

pub(super) fn cells(suite: &mut Suite) {
    for load in [Load::read(512, 1), Load::read(4 * KIB, 1), Load::read(4 * KIB, 32)] {
        suite.add(format!("extents/{}", load.name()), move |lab| fragmented(lab, load));
    }
}

fn fragmented(lab: &mut Lab, load: Load) -> Result<Cell> {
    let size = lab.options.file_size;
    let site = lab.shared("extents", |lab| {
        let site = Site::new(&lab.options, Backing::Ram, 2 * size + EXTENTS * 4 * KIB, &[])?;
        data::write_file(&site.dir.join("whole"), size, 1)?;
        data::write_file(&site.dir.join("pieces"), size, EXTENTS)?;
        Ok(site)
    })?;
    let whole = data::open_direct(&site.runtime, &site.dir.join("whole"))?;
    let pieces = site.dir.join("pieces");
    let scattered = data::open_direct(&site.runtime, &pieces)?;
    let files = site.runtime.status()?.files;
    let table = files.iter().find(|file| pieces == file.path).context("status lacks the file")?;
    let (cell, extents) = (Cell::on(&site), table.extents);
    let cell = if load.depth == 1 {
        cell.byway(format!("File, {extents} extents"), blocking(scattered, load, size)?)
            .reference("the same, contiguous", blocking(whole, load, size)?)
    } else {
        let queue = |file| queued(&site.runtime, file, load, size);
        cell.byway(format!("Queue, {extents} extents"), queue(scattered)?)
            .reference("the same, contiguous", queue(whole)?)
    };
    let bytes = table.table_bytes as f64 / extents as f64;
    Ok(cell.target(0.8).figure("table", bytes, "bytes per extent", Some(32.0)))
}
