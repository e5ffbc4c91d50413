//! Lookups in a B+-tree: one chain, against the same walk read by read.

use std::hint::black_box;
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use byway::chain::RunChain;
use byway::chain::kv::{self, NODE_BYTES, POINTER, VALUE_BYTES};
use byway_bpf_chains::chain::Chain;
use byway_bpf_chains::{Compiled, Engine, Interpreter};
use byway_kernel_shim::Timing;
use fastrand::Rng;
use memmap2::MmapMut;

use crate::data::{self, Dataset};
use crate::load::{Load, Ring};
use crate::peers::{Submitter, Uring};
use crate::{Backing, Cell, Contender, GIB, Lab, Site, Suite, median};

const DEPTH: usize = 32;
const SUM_KEYS: u64 = 1000;

pub(super) fn cells(suite: &mut Suite) {
    suite.add("chain/get/qd1", |lab| {
        let db = Database::get(lab, Backing::Ram)?;
        let (ours, plain) = (db.data.open()?, db.data.open_plain()?);
        Ok(Cell::on(&db.data.site)
            .byway("kv::get", chained(db.data.open()?, db.keys))
            .baseline("pread, page cache", walked(plain, db.keys, false)?)
            .target(2.0)
            .baseline("Byway's read_at", walked(ours, db.keys, false)?)
            .target(2.0)
            .reference(
                "local route: pread and the engine",
                chained(db.data.open_plain()?, db.keys),
            ))
    });
    suite.add("chain/get/qd32", |lab| at_depth(&*Database::get(lab, Backing::Ram)?, Some(8.0)));
    suite.add("chain/multi-get", |lab| {
        let db = Database::get(lab, Backing::Ram)?;
        let (file, keys, mut random) = (db.data.open()?, db.keys, Rng::new());
        let together = move |ops: u64| {
            for first in (0..ops).step_by(16) {
                let keys: Vec<_> = (first..ops).take(16).map(|_| random.u64(..keys)).collect();
                for (key, value) in keys.iter().zip(kv::multi_get(&file, &keys)?) {
                    verify(*key, value.as_ref())?;
                }
            }
            Ok(())
        };
        Ok(Cell::on(&db.data.site)
            .byway("kv::multi_get, per key", together)
            .baseline("pread, page cache", walked(db.data.open_plain()?, keys, false)?))
    });
    suite.add("chain/sum", |lab| {
        let db = Database::get(lab, Backing::Ram)?;
        let (file, keys) = (db.data.open()?, db.keys);
        let by_pread = |per_read| -> Result<_> {
            let mut walker = Walker::new(db.data.open_plain()?, false)?;
            Ok(sums(keys, move |from| walker.sum(from, per_read)))
        };
        Ok(Cell::on(&db.data.site)
            .byway("kv::sum", sums(keys, move |from| Ok(kv::sum(&file, from..from + SUM_KEYS)?)))
            .baseline("pread for each value", by_pread(1)?)
            .target(5.0)
            .baseline("pread for each leaf's values", by_pread(kv::FANOUT as usize)?))
    });
    suite.add("chain/engine", |_| {
        let program = kv::Get::new(0).request().function.program().clone();
        Ok(Cell::default()
            .figure(
                "Cranelift, per node",
                per_node(&Compiled::new(program.clone())?)?,
                "ns",
                Some(50.0),
            )
            .figure("interpreter, per node", per_node(&Interpreter::new(program))?, "ns", None)
            .note("Each figure includes copying the node and checking the next read."))
    });
    suite.add("chain/optane", modelled);
    suite.add("disk-chain/get/qd1", |lab| {
        let db = Database::get(lab, Backing::Disk)?;
        Ok(Cell::on(&db.data.site)
            .byway("kv::get", chained(db.data.open()?, db.keys))
            .baseline("pread, O_DIRECT", walked(db.data.open_plain()?, db.keys, true)?))
    });
    suite.add("disk-chain/get/qd32", |lab| at_depth(&*Database::get(lab, Backing::Disk)?, None));
}

/// Two copies of a database: five levels, or four if the run's files are to be small.
pub(crate) struct Database {
    pub data: Dataset,
    levels: u32,
    pub keys: u64,
}

impl Database {
    fn levels(lab: &Lab) -> u32 {
        if lab.options.file_size < GIB { 4 } else { 5 }
    }

    pub fn get(lab: &mut Lab, backing: Backing) -> Result<Rc<Self>> {
        let db = lab.shared(&format!("database in {backing:?}"), |lab| {
            let (levels, copies) = (Self::levels(lab), if backing == Backing::Ram { 2 } else { 1 });
            let db = Self::write(lab.site(backing, copies * kv::dimensions(levels)?.1)?, levels)?;
            write(&db.data.plain, levels)?;
            Ok(db)
        })?;
        if backing == Backing::Ram {
            // Some kernels reclaim idle pages, and the baselines must start with a warm cache.
            let mut plain = BufReader::with_capacity(1 << 20, db.data.open_plain()?);
            io::copy(&mut plain, &mut io::sink())?;
        }
        Ok(db)
    }

    /// Writes Byway's copy.
    pub fn write(site: Rc<Site>, levels: u32) -> Result<Self> {
        let (keys, size) = kv::dimensions(levels)?;
        let (ours, plain) = (site.dir.join("db"), site.plain_dir.join("plain-db"));
        write(&ours, levels)?;
        // This makes room for the baseline's pages.
        data::drop_cache(&ours)?;
        Ok(Self { data: Dataset { site, ours, plain, size }, levels, keys })
    }
}

/// Large aligned writes leave the file cached in large folios, which serve the kernel best.
pub(crate) fn write(path: &Path, levels: u32) -> Result<()> {
    let file = std::fs::File::create(path)?;
    kv::create(BufWriter::with_capacity(8 << 20, &file), levels)?;
    Ok(file.sync_all()?)
}

/// Checks the last two digits of every value that any contender finds.
fn verify(key: u64, value: Option<&kv::Value>) -> Result<()> {
    let digit = |at: usize| value.map(|value| u64::from(value[at] & 0xf));
    ensure!(
        (digit(61), digit(62)) == (Some(key / 10 % 10), Some(key % 10)),
        "wrong value for {key}"
    );
    Ok(())
}

/// Random lookups, each one chain.
pub(crate) fn chained(file: impl RunChain, keys: u64) -> impl Contender {
    let mut random = Rng::new();
    move |ops| {
        let mut keys = (0..ops).map(|_| random.u64(..keys));
        keys.try_for_each(|key| verify(key, kv::get(&file, key)?.as_ref()))
    }
}

/// Random lookups, read by read. `aligned` suits `O_DIRECT`.
pub(crate) fn walked<F: FileExt>(
    file: F,
    keys: u64,
    aligned: bool,
) -> Result<impl Contender + use<F>> {
    let (mut walker, mut random) = (Walker::new(file, aligned)?, Rng::new());
    Ok(move |ops| {
        let mut keys = (0..ops).map(|_| random.u64(..keys));
        keys.try_for_each(|key| verify(key, walker.get(key)?))
    })
}

fn sums(keys: u64, mut sum: impl FnMut(u64) -> Result<u64>) -> impl Contender {
    let (mut random, expected) = (Rng::new(), u64::from_le_bytes([b' '; 8]).wrapping_mul(SUM_KEYS));
    move |ops| {
        for _ in 0..ops {
            ensure!(sum(random.u64(..keys - SUM_KEYS))? == expected, "wrong sum");
        }
        Ok(())
    }
}

/// A node's bytes. The baselines trust them, which the chains do not.
struct Node<'a>(&'a [[u8; 8]]);

impl<'a> Node<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self(bytes[..NODE_BYTES].as_chunks().0)
    }

    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.0[index])
    }

    fn is_leaf(&self) -> bool {
        self.word(1) == 1
    }

    fn slot(&self, key: u64) -> usize {
        self.0[3..33].partition_point(|word| u64::from_le_bytes(*word) <= key)
    }

    fn target(&self, slot: usize) -> u64 {
        self.word(33 + slot) & !POINTER
    }
}

/// The read that fetches a value, and where the value is in it. `O_DIRECT` needs its whole block.
fn value_read(offset: u64, aligned: bool) -> (u64, usize, usize) {
    let skip = if aligned { offset % NODE_BYTES as u64 } else { 0 };
    (offset - skip, if aligned { NODE_BYTES } else { VALUE_BYTES }, skip as usize)
}

/// Walks the tree with one blocking read at a time.
struct Walker<F> {
    file: F,
    aligned: bool,
    buffer: MmapMut,
}

impl<F: FileExt> Walker<F> {
    fn new(file: F, aligned: bool) -> Result<Self> {
        Ok(Self { file, aligned, buffer: data::buffer(4096)? })
    }

    /// Leaves the key's leaf in the buffer, and returns its slot there.
    fn descend(&mut self, key: u64) -> io::Result<usize> {
        let mut offset = 0;
        loop {
            self.file.read_exact_at(&mut self.buffer[..NODE_BYTES], offset)?;
            let node = Node::new(&self.buffer);
            if node.is_leaf() {
                return Ok(node.slot(key));
            }
            offset = node.target(node.slot(key));
        }
    }

    fn get(&mut self, key: u64) -> Result<Option<&kv::Value>> {
        let slot = self.descend(key)?;
        let (offset, len, skip) = value_read(Node::new(&self.buffer).target(slot), self.aligned);
        self.file.read_exact_at(&mut self.buffer[..len], offset)?;
        Ok(self.buffer[skip..].first_chunk())
    }

    /// Reads up to `per_read` values at once, counting on their being neighbours.
    fn sum(&mut self, from: u64, per_read: usize) -> Result<u64> {
        let (mut slot, mut left, mut sum) = (self.descend(from)?, SUM_KEYS as usize, 0u64);
        let (leaf, values) = self.buffer.split_at_mut(NODE_BYTES);
        while left > 0 {
            if slot == kv::FANOUT as usize {
                let next = Node::new(leaf).word(0);
                self.file.read_exact_at(leaf, next)?;
                slot = 0;
            }
            let count = per_read.min(left).min(kv::FANOUT as usize - slot);
            let values = &mut values[..count * VALUE_BYTES];
            self.file.read_exact_at(values, Node::new(leaf).target(slot))?;
            let words = values.as_chunks().0.iter().step_by(VALUE_BYTES / 8);
            sum = words.fold(sum, |sum, word| sum.wrapping_add(u64::from_le_bytes(*word)));
            (slot, left) = (slot + count, left - count);
        }
        Ok(sum)
    }
}

fn at_depth(db: &Database, target: Option<f64>) -> Result<Cell> {
    let (site, keys, plain) = (&db.data.site, db.keys, db.data.open_plain()?);
    let on_disk = site.backing == Backing::Disk;
    let how = if on_disk { "O_DIRECT" } else { "page cache" };
    let by_uring = |submitter| uring_walks(&plain, keys, on_disk, submitter);
    Ok(Cell::on(site)
        .byway(
            "Queue::chain",
            queued(site.runtime.queue(DEPTH, VALUE_BYTES)?, db.data.open()?, keys),
        )
        .baseline(format!("io_uring, {how}"), by_uring(Submitter::Caller)?)
        .target(target)
        .baseline(format!("io_uring SQPOLL, {how}"), by_uring(Submitter::KernelThread)?))
}

fn queued(mut queue: byway::Queue, file: byway::File, keys: u64) -> impl Contender {
    let (mut random, mut wanted) = (Rng::new(), [0; DEPTH]);
    move |ops: u64| {
        let mut idle: Vec<_> = (0..DEPTH).collect();
        let mut unsent = ops;
        for _ in 0..ops {
            while unsent > 0
                && let Some(slot) = idle.pop()
            {
                wanted[slot] = random.u64(..keys);
                queue.chain(slot, &file, kv::Get::new(wanted[slot]).request())?;
                unsent -= 1;
                if unsent.is_multiple_of(DEPTH as u64 / 4) {
                    queue.submit();
                }
            }
            let done = queue.poll().or_else(|| {
                queue.submit();
                queue.wait()
            });
            let done = done.context("nothing is in flight")?;
            verify(wanted[done.slot], kv::Get::value(&queue.buffer(done.slot)[..done.result?]))?;
            idle.push(done.slot);
        }
        Ok(())
    }
}

/// Keeps `DEPTH` walks going, each with one read in flight.
fn uring_walks(
    file: &std::fs::File,
    keys: u64,
    aligned: bool,
    submitter: Submitter,
) -> Result<impl Contender + use<>> {
    let mut ring = Uring::new(file, Load::read(NODE_BYTES as u64, DEPTH), submitter)?;
    let mut random = Rng::new();
    Ok(move |ops: u64| {
        // Each walk's key and, once the value is being read, where that will be in the buffer.
        let mut walks: Vec<_> = (0..ops).take(DEPTH).map(|_| (random.u64(..keys), None)).collect();
        (0..walks.len()).try_for_each(|slot| ring.push(slot, 0))?;
        let mut left = ops;
        while left > 0 {
            let (slot, _) = ring.poll().transpose().unwrap_or_else(|| ring.wait())?;
            let (key, skip) = &mut walks[slot];
            if let Some(skip) = skip.take() {
                verify(*key, ring.buffer(slot).split_at(skip).1.first_chunk())?;
                left -= 1;
                if left >= DEPTH as u64 {
                    *key = random.u64(..keys);
                    ring.push(slot, 0)?;
                }
                continue;
            }
            let node = Node::new(ring.buffer(slot));
            let (mut offset, mut len) = (node.target(node.slot(*key)), NODE_BYTES);
            if node.is_leaf() {
                let read = value_read(offset, aligned);
                (offset, len, *skip) = (read.0, read.1, Some(read.2));
            }
            ring.push_part(slot, offset, len)?;
        }
        Ok(())
    })
}

/// The median time of `work`, in nanoseconds, over rounds of `calls` calls.
fn nanos(calls: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let round = |_| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(calls))
    };
    Ok(median((0..9).map(round).collect::<Result<_>>()?))
}

/// Whole lookups of random keys in a tree that stays in the processor's cache, over its nodes.
fn per_node(engine: &impl Engine) -> Result<f64> {
    const LEVELS: u32 = 3;
    let (mut bytes, mut random, keys) = (Vec::new(), Rng::new(), kv::dimensions(LEVELS)?.0);
    kv::create(&mut bytes, LEVELS)?;
    let mut chain = Chain::new(engine.program());
    let lookup = || {
        let get = kv::Get::new(random.u64(..keys));
        let request = get.request();
        let input = chain.start(request.first, request.input.len()).context("a valid request")?;
        input.copy_from_slice(request.input);
        let read = |_, into: &mut [u8], at: u64| {
            into.copy_from_slice(&bytes[at as usize..][..into.len()]);
            Ok(into.len())
        };
        black_box(chain.finish(engine, read)??);
        Ok(())
    };
    Ok(nanos(10_000, lookup)? / f64::from(LEVELS))
}

/// One lookup at a time on the timing model, against what the model alone takes for its reads.
fn modelled(lab: &mut Lab) -> Result<Cell> {
    let levels = Database::levels(lab);
    let site =
        Site::new(&lab.options, Backing::Ram, kv::dimensions(levels)?.1, &["timing-model=optane"])?;
    let db = Database::write(Rc::new(site), levels)?;
    let (file, mut random) = (db.data.open()?, Rng::new());
    let lookup = nanos(2000, || {
        let key = random.u64(..db.keys);
        verify(key, kv::get(&file, key)?.as_ref())
    })?;
    let reads = Timing::default().read_time(NODE_BYTES as u64) * (db.levels + 1);
    Ok(Cell::on(&db.data.site)
        .modelled()
        .figure(
            "over the modelled reads and translations",
            lookup - reads.as_nanos() as f64,
            "ns",
            Some(1000.0),
        )
        .byway("kv::get", chained(file, db.keys))
        .baseline("Byway's read_at", walked(db.data.open()?, db.keys, false)?))
}
