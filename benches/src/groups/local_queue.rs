//! A `Queue` on a local file, whose caller waits for each batch, against blocking calls.

use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use crate::{Backing, Cell, Lab, MIB, Suite, data};

const SIZE: u64 = 64 * MIB;
const BLOCK: usize = 4096;
const DEPTH: usize = 32;

pub(super) fn cells(suite: &mut Suite) {
    suite.add_extra("local-queue/read", |lab| batches(lab, false));
    suite.add_extra("local-queue/write", |lab| batches(lab, true));
}

fn offsets() -> impl FnMut() -> u64 {
    let mut random = fastrand::Rng::with_seed(1);
    move || random.u64(..SIZE / BLOCK as u64) * BLOCK as u64
}

fn batches(lab: &mut Lab, writes: bool) -> Result<Cell> {
    let site = lab.site(Backing::Ram, SIZE)?;
    let (path, runtime) = (site.dir.join("file"), byway::Runtime::local());
    data::write_file(&path, SIZE, 1)?;
    std::fs::read(&path)?;
    let ours = runtime.options().read(true).write(true).open(&path)?;
    let (mut queue, mut next) = (runtime.queue(DEPTH, BLOCK)?, offsets());
    let queued = move |ops: u64| {
        for first in (0..ops as usize).step_by(DEPTH) {
            for slot in 0..DEPTH.min(ops as usize - first) {
                match writes {
                    true => queue.write(slot, &ours, next(), BLOCK)?,
                    false => queue.read(slot, &ours, next(), BLOCK)?,
                }
            }
            while let Some(done) = queue.wait() {
                ensure!(done.result? == BLOCK, "a short transfer");
            }
        }
        Ok(())
    };
    let blocking = |count: usize| -> Result<_> {
        let (plain, mut next) = (data::open_plain(&path, false)?, offsets());
        let mut buffers = data::buffer(count * BLOCK)?;
        Ok(move |ops: u64| {
            Ok((0..ops as usize).try_for_each(|number| {
                let buffer = &mut buffers[number % count * BLOCK..][..BLOCK];
                match writes {
                    true => plain.write_all_at(buffer, next()),
                    false => plain.read_exact_at(buffer, next()),
                }
            })?)
        })
    };
    Ok(Cell::on(&site)
        .byway("Queue, 32 at a time", queued)
        .baseline("std::fs, cached", blocking(1)?)
        .reference("the same with 32 buffers", blocking(DEPTH)?))
}
