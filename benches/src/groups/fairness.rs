//! How connections share a poller. One thread drives them all, so that two cores are enough.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway::{File, Queue, Runtime};

use super::busy::{Latencies, dataset};
use crate::data::{Dataset, direct_options};
use crate::load::{Cursor, Load};
use crate::{Backing, Cell, KIB, Lab, MIB, Suite};

const RUN: Duration = Duration::from_millis(500);

pub(super) fn cells(suite: &mut Suite) {
    suite.add("fairness/8-clients", equal_clients);
    suite.add("fairness/beside-128KiB", |lab| beside_large_reads(lab, 128 * KIB, 32, Some(25.0)));
    suite.add("fairness/beside-4MiB", |lab| beside_large_reads(lab, 4 * MIB, 4, None));
}

/// A connection of its own that keeps its queue full. It leaves the bytes alone, so that the poller
/// is the bottleneck.
struct Client {
    queue: Queue,
    file: File,
    cursor: Cursor,
    len: usize,
    reads: u64,
}

impl Client {
    fn new(data: &Dataset, load: Load) -> Result<Self> {
        let runtime = Runtime::connect(&data.site.socket)?;
        let file = direct_options(&runtime).open(&data.ours)?;
        let (queue, cursor) = (runtime.queue(load.depth, load.len)?, Cursor::new(load, data.size));
        Ok(Self { queue, file, cursor, len: load.len, reads: 0 })
    }

    fn start(&mut self) -> Result<()> {
        (0..self.queue.depth()).try_for_each(|slot| self.read(slot))
    }

    fn read(&mut self, slot: usize) -> Result<()> {
        Ok(self.queue.read(slot, &self.file, self.cursor.offset(), self.len)?)
    }

    /// Replaces a read that has completed, if there is one.
    fn step(&mut self) -> Result<bool> {
        let Some(done) = self.queue.poll() else { return Ok(false) };
        ensure!(done.result? == self.len, "a read was short");
        self.reads += 1;
        self.read(done.slot).map(|()| true)
    }
}

fn equal_clients(lab: &mut Lab) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    let clients = (0..8).map(|_| Client::new(&data, Load::read(4 * KIB, 32)));
    let mut clients = clients.collect::<Result<Vec<_>>>()?;
    clients.iter_mut().try_for_each(Client::start)?;
    let start = Instant::now();
    while start.elapsed() < RUN {
        for client in &mut clients {
            while client.step()? {}
        }
    }
    let shares = || clients.iter().map(|client| client.reads as f64);
    let spread = shares().fold(0.0, f64::max) / shares().fold(f64::MAX, f64::min) - 1.0;
    Ok(Cell::default()
        .figure(
            "together, at depth 32",
            shares().sum::<f64>() / RUN.as_secs_f64() / 1e6,
            "M/s",
            None,
        )
        .figure("the largest share over the smallest", spread * 100.0, "% more", Some(10.0)))
}

fn beside_large_reads(lab: &mut Lab, len: u64, depth: usize, most: Option<f64>) -> Result<Cell> {
    let data = dataset(lab, Backing::Ram)?;
    let mut large = Client::new(&data, Load::read(len, depth))?;
    let mut small = Client::new(&data, Load::read(4 * KIB, 1))?;
    [&mut large, &mut small].into_iter().try_for_each(Client::start)?;
    let (start, mut latencies) = (Instant::now(), Latencies::new()?);
    let mut asked = start;
    while asked - start < RUN {
        if small.step()? {
            let now = Instant::now();
            small.queue.submit();
            latencies.record(now - std::mem::replace(&mut asked, now));
        }
        large.step()?;
    }
    let per_second = |count: u64| count as f64 / RUN.as_secs_f64();
    Ok(Cell::default()
        .figure("4 KiB at depth 1", per_second(small.reads) / 1e3, "k/s", None)
        .figure("its median", latencies.micros(50.0), "µs", None)
        .figure("its 99th percentile", latencies.micros(99.0), "µs", most)
        .figure(
            &format!("the large reads, at depth {depth}"),
            per_second(large.reads * len) / 1e9,
            "GB/s",
            None,
        ))
}
