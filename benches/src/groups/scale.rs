//! Many files and many clients.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use byway::{File, Runtime};

use crate::load::{Cursor, Load, blocking};
use crate::{Backing, Cell, KIB, Lab, MIB, Site, Suite, data, interrupt};

const FILES: u64 = 10_000;
const FILE_SIZE: u64 = 32 * KIB;
const CLIENTS: usize = 256;
/// Of the file that is read, and of the small files together: far more than a processor caches.
const SIZE: u64 = FILES * FILE_SIZE;

pub(super) fn cells(suite: &mut Suite) {
    suite.add("scale/10000-files", many_files);
    suite.add("scale/256-clients", many_clients);
}

/// A site with a daemon of its own, and the path of a file to read there.
fn site_with_file(lab: &Lab, room: u64) -> Result<(Rc<Site>, PathBuf)> {
    let site = lab.site(Backing::Ram, SIZE + room)?;
    site.require_own_daemon()?;
    let path = site.dir.join("data");
    data::write_file(&path, SIZE, 1)?;
    Ok((site, path))
}

/// Compares reads on `loaded` with the same on a daemon that has one client and one file.
fn against_empty(lab: &Lab, loaded: &Rc<Site>, name: &str, file: File) -> Result<Cell> {
    let (empty, path) = site_with_file(lab, 0)?;
    let load = Load::read(4 * KIB, 1);
    Ok(Cell::on(loaded)
        .and_on(&empty)
        .byway(name, blocking(file, load, SIZE)?)
        .reference(
            "one client, one file",
            blocking(data::open_direct(&empty.runtime, &path)?, load, SIZE)?,
        )
        .target(0.9))
}

/// Connections that have each opened a file of their own and read from it.
pub(super) fn attached_clients(site: &Site, count: usize) -> Result<Vec<File>> {
    let client = |number| {
        interrupt::check()?;
        let path = site.dir.join(format!("client-{number}"));
        data::write_file(&path, FILE_SIZE, 1)?;
        let file = data::direct_options(&Runtime::connect(&site.socket)?).open(path)?;
        file.read_exact_at(&mut [0; 512], 0)?;
        Ok(file)
    };
    (0..count).map(client).collect()
}

fn many_clients(lab: &mut Lab) -> Result<Cell> {
    let (site, path) = site_with_file(lab, CLIENTS as u64 * FILE_SIZE)?;
    let others = attached_clients(&site, CLIENTS - 1)?;
    let cell = against_empty(
        lab,
        &site,
        "reads beside 255 idle clients",
        data::open_direct(&site.runtime, &path)?,
    )?;
    let memory = site.daemon_memory()? as f64 / MIB as f64;
    Ok(cell.keep(others).figure("the daemon's memory", memory, "MiB", None))
}

fn many_files(lab: &mut Lab) -> Result<Cell> {
    let (site, path) = site_with_file(lab, SIZE)?;
    let paths: Vec<PathBuf> = (0..FILES).map(|n| site.dir.join(n.to_string())).collect();
    let contents = data::buffer(FILE_SIZE as usize)?;
    paths.iter().try_for_each(|path| fs::write(path, &contents))?;
    rustix::fs::syncfs(fs::File::open(&site.dir)?)?;

    let large = data::open_direct(&site.runtime, &path)?;
    let (mut files, memory, start) = (Vec::new(), site.daemon_memory()?, Instant::now());
    let mut open = |paths: &[PathBuf]| -> Result<[f64; 2]> {
        for path in paths {
            interrupt::check()?;
            files.push(data::direct_options(&site.runtime).open(path)?);
        }
        Ok([start.elapsed().as_secs_f64(), site.daemon_memory()?.saturating_sub(memory) as f64])
    };
    let (first, rest) = paths.split_at(paths.len() / 10);
    let ([tenth_time, tenth_memory], [time, memory]) = (open(first)?, open(rest)?);

    let mut cursor = Cursor::new(Load::read(4 * KIB, 1), SIZE);
    let mut buffer = data::buffer(4 * KIB as usize)?;
    let spread = move |ops| {
        (0..ops).try_for_each(|_| {
            let place = cursor.offset();
            files[(place / FILE_SIZE) as usize].read_exact_at(&mut buffer, place % FILE_SIZE)?;
            cursor.look(&buffer, place % FILE_SIZE)
        })
    };
    Ok(against_empty(lab, &site, "reads beside 10,000 open files", large)?
        .byway("reads spread over the 10,000", spread)
        .figure("opening a file", time * 1e6 / FILES as f64, "µs", None)
        .figure("the daemon's memory for a file", memory / FILES as f64, "bytes", None)
        .figure("time to open 10,000 files", time / tenth_time, "times that of 1,000", Some(10.0))
        .figure("their memory", memory / tenth_memory, "times that of 1,000", Some(10.0)))
}
