//! SPDK's own client against a disk of ours, and against SPDK's own target.

use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use byway::disk::{self, Listener};

use crate::data::{Dataset, Shape};
use crate::load::Load;
use crate::peers::{Floor, Spdk};
use crate::{Backing, Cell, KIB, Lab, Skip, Suite};

pub(super) fn cells(suite: &mut Suite) {
    let small = [(512, 1, 1.5), (4 * KIB, 1, 1.5), (512, 32, 2.0), (4 * KIB, 32, 2.0)];
    let reads = small.map(|(len, depth, target)| (Load::read(len, depth), Some(target)));
    let others = [Load::read(128 * KIB, 8), Load::write(4 * KIB, 1), Load::write(4 * KIB, 32)];
    for (load, target) in reads.into_iter().chain(others.map(|load| (load, None))) {
        let group = if load.is_write { "nvme-write" } else { "nvme-read" };
        suite.add(format!("{group}/{}", load.name()), move |lab| cell(lab, load, target));
    }
}

fn cell(lab: &mut Lab, load: Load, target: Option<f64>) -> Result<Cell> {
    let size = lab.options.file_size;
    let spdk = Spdk::get(lab, size)?.context(Skip("SPDK_DIR names no build of SPDK".into()))?;
    let shape = Shape { for_writing: load.is_write, ..Shape::fresh(Backing::Ram, size) };
    let data = Dataset::get(lab, shape)?;
    let server = Server::start(&data)?;
    let floor = Floor::get(lab, size, load.is_write)?.contender(Load { looks: false, ..load })?;
    Ok(Cell::on(&data.site)
        .byway("spdk_nvme_perf on a disk", spdk.clone().client_of(server.folder.clone(), load))
        .baseline(spdk.name(), spdk.contender(load))
        .target(target)
        .reference("floor: a ring and a copy, no client", floor)
        .keep(server))
}

/// What `byway disk serve` does, on a thread.
struct Server {
    folder: PathBuf,
    /// Closing the pipe ends the thread.
    running: Option<(PipeWriter, JoinHandle<io::Result<()>>)>,
}

impl Server {
    fn start(data: &Dataset) -> Result<Self> {
        let (file, shape) = (data.open()?, disk::Shape::new(data.size));
        let folder = data.site.scratch_dir.clone();
        let (listener, (stop, stopper)) =
            (Listener::bind(folder.join("cntrl"), 0o600)?, io::pipe()?);
        let serve = move || listener.run(stop.as_fd(), |host| file.attach_disk(shape, host));
        Ok(Self { folder, running: Some((stopper, std::thread::spawn(serve))) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            drop(stopper);
            let _ = thread.join();
        }
    }
}
