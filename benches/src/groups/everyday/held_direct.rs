//! What is hard for a file that is held on the direct route: holes, growth and fragmentation.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::fs::FallocateFlags;

use super::asynchronous::Positional;
use super::comparison::{Checksum, Comparison, Run, Side};
use super::file::{self, Clients, Close};
use super::{Scale, TARGET};
use crate::data::{self, Dataset, Shape};
use crate::load::Load;
use crate::{Backing, Cell, KIB, Lab, MIB, Meter, Site, Suite, against_kernel, interrupt, median};

const BLOCK: u64 = 4 * KIB;
const WRITES: u64 = 200;
const WRITE_LEN: usize = 512;
const READS_PER_WRITE: usize = 4;
const CHANGE_TARGET: f64 = 0.5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Holes,
    Growth,
}

#[derive(Clone, Copy)]
enum Interface {
    File,
    Queue,
    Tokio,
}

pub fn cells(suite: &mut Suite, medium: &str, backing: Backing) {
    for (size, extents) in [("10k-extents", 10_000), ("1M-extents", 1_000_000)] {
        // A million extents are 4 GiB, which take a disk long to write.
        let is_extra = backing == Backing::Disk && extents > 10_000;
        let mut add = |name: &str, build: Box<dyn Fn(Rc<Sparse>, Scale) -> Result<Cell>>| {
            let build = move |lab: &mut Lab| {
                build(Sparse::get(lab, backing, extents)?, Scale::of(&lab.options))
            };
            if is_extra {
                suite.add_extra(format!("everyday-more/{medium}/direct/{name}/{size}"), build);
            } else {
                suite.add(format!("everyday/{medium}/direct/{name}/{size}"), build);
            }
        };
        for (what, change) in [("holes", Change::Holes), ("growth", Change::Growth)] {
            for (how, interface) in [
                ("file", Interface::File),
                ("queue", Interface::Queue),
                ("tokio", Interface::Tokio),
            ] {
                let build = move |sparse, scale| Ok(changes(sparse, scale, change, interface));
                add(&format!("{how}-{what}"), Box::new(build));
            }
        }
        add("outsider-open", Box::new(outsider_open));
    }
    suite.add(format!("everyday/{medium}/direct/long-reads"), move |lab| long_reads(lab, backing));
}

fn long_reads(lab: &mut Lab, backing: Backing) -> Result<Cell> {
    let size = Scale::of(&lab.options).size(64 * MIB).max(MIB);
    let shape = Shape { extents: size / (2 * BLOCK), ..Shape::fresh(backing, size) };
    let cell = against_kernel(&*Dataset::get(lab, shape)?, Load::read(MIB, 1), Some(TARGET))?;
    Ok(cell.note(format!("1 MiB reads; both files have {} extents", shape.extents)))
}

/// A file whose even blocks are written, and whose odd blocks are holes. It is too large to make
/// twice, so the sides take turns with it, and each run's writes are undone.
struct Sparse {
    path: PathBuf,
    extents: u64,
    clients: Arc<Clients>,
    site: Rc<Site>,
}

/// A small write, and the reads of other blocks that follow it.
struct Step {
    write: u64,
    reads: [u64; READS_PER_WRITE],
}

impl Sparse {
    fn get(lab: &mut Lab, backing: Backing, extents: u64) -> Result<Rc<Self>> {
        let extents = extents.min(lab.options.file_size / KIB);
        lab.shared(&format!("{extents} extents on {backing:?}"), |lab| {
            let writes = Scale::of(&lab.options).count(WRITES);
            let site = lab.site(backing, (extents + extents / 8 + writes) * BLOCK)?;
            let (path, mut block) = (site.dir.join("sparse"), [0; BLOCK as usize]);
            let file = File::create(&path)?;
            for offset in (0..extents).map(|extent| 2 * extent * BLOCK) {
                interrupt::check()?;
                data::fill(&mut block, offset);
                file.write_all_at(&block, offset)?;
            }
            file.set_len(2 * extents * BLOCK)?;
            file.sync_all()?;
            let clients = Clients::new([(); 2].map(|()| site.runtime.clone()))?;
            Ok(Self { path, extents, clients, site })
        })
    }

    fn size(&self) -> u64 {
        2 * self.extents * BLOCK
    }

    fn steps(&self, change: Change, count: u64) -> Vec<Step> {
        let mut random = Rng::with_seed(0);
        let mut written_block = || 2 * random.u64(..self.extents) * BLOCK;
        let step = |number| Step {
            write: match change {
                Change::Holes => written_block() + BLOCK,
                Change::Growth => self.size() + number * WRITE_LEN as u64,
            },
            reads: [(); READS_PER_WRITE].map(|()| written_block()),
        };
        (0..count).map(step).collect()
    }

    /// Leaves in the page cache the blocks that `steps` read, and no others.
    fn warm(&self, steps: &[Step]) -> Result<()> {
        data::drop_cache(&self.path)?;
        let file = File::open(&self.path)?;
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
        let mut reads = steps.iter().flat_map(|step| step.reads);
        Ok(reads.try_for_each(|offset| file.read_exact_at(&mut [0; BLOCK as usize], offset))?)
    }

    /// Undoes `steps`, and returns a checksum of the file's size and of what they wrote.
    fn undo(&self, steps: &[Step]) -> Result<Checksum> {
        let file = data::open_plain(&self.path, false)?;
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
        let (mut checksum, mut block) = (Checksum::default(), [0; BLOCK as usize]);
        checksum.add_number(file.metadata()?.len());
        for step in steps {
            let len = file.read_at(&mut block, step.write)?;
            checksum.add(&block[..len]);
        }
        for step in steps.iter().filter(|step| step.write < self.size()) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&file, punch, step.write, BLOCK)?;
        }
        file.set_len(self.size())?;
        file.sync_all()?;
        Ok(checksum)
    }

    /// Opens the file, and times `steps` and a sync.
    fn run(&self, side: Side, interface: Interface, steps: &[Step], meter: &Meter) -> Result<Run> {
        let (clients, count) = (&*self.clients, steps.len() as u64);
        let direct = || data::cached_options(&self.site.runtime).write(true).open(&self.path);
        let plain = || data::open_plain(&self.path, false);
        let finish = |(sample, checksum), file: Box<dyn Close>| {
            let route = file.route(clients)?;
            file.close(clients)?;
            Ok(Run { sample, checksum, route })
        };
        macro_rules! timed {
            ($file:ident = $open:expr, $work:expr) => {{
                let $file = $open;
                finish(meter.time_value(count, || $work)?, Box::new($file))
            }};
        }
        match (side, interface) {
            (Side::Byway, Interface::File) => timed!(file = direct()?, self.blocking(&file, steps)),
            (Side::Byway, Interface::Queue) => {
                let mut queue = self.site.runtime.queue(1 + READS_PER_WRITE, BLOCK as usize)?;
                timed!(file = direct()?, self.queued(&mut queue, &file, steps))
            }
            (Side::Byway, Interface::Tokio) => timed!(
                file = Arc::new(byway::tokio::File::from(direct()?)),
                clients.executor.block_on(self.awaited(&file, steps))
            ),
            (Side::Baseline, Interface::File | Interface::Queue) => {
                timed!(file = plain()?, self.blocking(&file, steps))
            }
            (Side::Baseline, Interface::Tokio) => timed!(
                file = Arc::new(plain()?),
                clients.executor.block_on(self.awaited(&file, steps))
            ),
        }
    }

    fn payload(&self, step: &Step) -> &[u8] {
        self.clients.payload(step.write, WRITE_LEN)
    }

    fn blocking(&self, file: &impl file::File, steps: &[Step]) -> Result<Checksum> {
        let (mut checksum, mut block) = (Checksum::default(), [0; BLOCK as usize]);
        for step in steps {
            file.write_all_at(self.payload(step), step.write)?;
            for offset in step.reads {
                file.read_exact_at(&mut block, offset)?;
                checksum.add(&block);
            }
        }
        file.sync_data()?;
        Ok(checksum)
    }

    /// Each step's write and reads are in flight together.
    fn queued(
        &self,
        queue: &mut byway::Queue,
        file: &byway::File,
        steps: &[Step],
    ) -> Result<Checksum> {
        const WRITE_SLOT: usize = READS_PER_WRITE;
        let mut checksum = Checksum::default();
        for step in steps {
            queue.buffer_mut(WRITE_SLOT)[..WRITE_LEN].copy_from_slice(self.payload(step));
            queue.write(WRITE_SLOT, file, step.write, WRITE_LEN)?;
            for (slot, offset) in step.reads.into_iter().enumerate() {
                queue.read(slot, file, offset, BLOCK as usize)?;
            }
            while let Some(done) = queue.wait() {
                let len = if done.slot == WRITE_SLOT { WRITE_LEN } else { BLOCK as usize };
                ensure!(done.result? == len, "an operation was short");
            }
            (0..READS_PER_WRITE)
                .for_each(|slot| checksum.add(&queue.buffer(slot)[..BLOCK as usize]));
        }
        queue.sync_data(0, file)?;
        queue.wait().context("the sync is not in flight")?.result?;
        Ok(checksum)
    }

    async fn awaited(&self, file: &impl Positional, steps: &[Step]) -> Result<Checksum> {
        let (mut checksum, mut block) = (Checksum::default(), vec![0; BLOCK as usize]);
        for step in steps {
            file.write(self.payload(step).to_vec(), step.write).await?;
            for offset in step.reads {
                block = file.read(block, offset).await?;
                checksum.add(&block);
            }
        }
        file.sync().await?;
        Ok(checksum)
    }
}

fn changes(sparse: Rc<Sparse>, scale: Scale, change: Change, interface: Interface) -> Cell {
    let steps = sparse.steps(change, scale.count(WRITES));
    let cell = Cell::on(&sparse.site).note(format!(
        "{} extents. An operation is a {WRITE_LEN} B write and {READS_PER_WRITE} reads elsewhere; \
         the final sync is timed, the open and the close are not",
        sparse.extents
    ));
    let comparison = Comparison::new(move |side, meter| {
        sparse.warm(&steps)?;
        let mut run = sparse.run(side, interface, &steps, meter)?;
        run.checksum.merge(sparse.undo(&steps)?);
        Ok(run)
    });
    let names = match interface {
        Interface::File => ["File, held direct", "std::fs"],
        Interface::Queue => ["Queue", "std::fs"],
        Interface::Tokio => ["tokio::File, held direct", "std::fs under spawn_blocking"],
    };
    comparison.add_to(cell, names).target(CHANGE_TARGET)
}

/// The waits that the other cells leave out: the attach, and an outsider's open after the writes.
fn outsider_open(sparse: Rc<Sparse>, scale: Scale) -> Result<Cell> {
    let steps = sparse.steps(Change::Holes, scale.count(WRITES));
    let (mut attaches, mut opens) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        interrupt::check()?;
        let start = Instant::now();
        let file = data::cached_options(&sparse.site.runtime).write(true).open(&sparse.path)?;
        attaches.push(start.elapsed().as_secs_f64() * 1e3);
        steps.iter().try_for_each(|step| file.write_all_at(sparse.payload(step), step.write))?;
        let start = Instant::now();
        opens.push(File::open(&sparse.path).map(|_file| start.elapsed())?.as_secs_f64() * 1e3);
        drop(file);
        sparse.undo(&steps)?;
    }
    Ok(Cell::default()
        .figure(
            &format!("open and attach, {} extents", sparse.extents),
            median(attaches),
            "ms",
            None,
        )
        .figure("an outsider's open after writes into holes", median(opens), "ms", None))
}
