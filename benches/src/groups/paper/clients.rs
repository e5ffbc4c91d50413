//! Many clients driven by one thread, so that experiments made for 24 cores run on two.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway::{File, Queue, Runtime};

use super::model::{Device, FILE_SIZE};
use crate::data::open_direct;
use crate::load::{Cursor, Load};

/// After this long with no completion, the daemon is probably waiting for this very core.
const YIELD_AFTER: Duration = Duration::from_micros(50);

/// What the clients do. An operation is some dependent reads, and then perhaps a write.
#[derive(Clone, Copy)]
pub(super) struct Mix {
    pub clients: usize,
    /// Operations that each keeps in flight.
    pub depth: usize,
    pub len: usize,
    pub reads: u32,
    /// Must be 1 if there are no reads.
    pub write_share: f32,
}

#[derive(Clone, Copy)]
struct Operation {
    began: Instant,
    reads_left: u32,
    write_left: bool,
}

struct Client {
    queue: Queue,
    file: File,
    operations: Vec<Option<Operation>>,
    /// Slots whose next I/O is in the modelled kernel, and when it leaves: one after another, as
    /// the client has one core.
    waiting: VecDeque<(usize, Instant)>,
}

pub(super) struct Clients {
    all: Vec<Client>,
    mix: Mix,
    software_time: Duration,
    cursor: Cursor,
    latencies: Vec<Duration>,
}

impl Clients {
    /// Each I/O first spends `software_time` of its client's core.
    pub fn new(device: &Device, mix: Mix, software_time: Duration) -> Result<Self> {
        let client = |number| {
            let runtime = Runtime::connect(&device.site.socket)?;
            let path = device.path(number, true)?;
            Ok(Client {
                file: open_direct(&runtime, &path)?,
                queue: runtime.queue(mix.depth, mix.len)?,
                operations: vec![None; mix.depth],
                waiting: VecDeque::new(),
            })
        };
        let all = (0..mix.clients).map(client).collect::<Result<_>>()?;
        let cursor = Cursor::new(Load::read(mix.len as u64, 1), FILE_SIZE);
        Ok(Self { all, mix, software_time, cursor, latencies: Vec::new() })
    }

    /// The times of some operations: those of the middle one of five runs, by their mean.
    pub fn latencies(&mut self) -> Result<Vec<Duration>> {
        let once = |_| self.run(5000).map(|()| std::mem::take(&mut self.latencies));
        let mut runs = (0..5).map(once).collect::<Result<Vec<_>>>()?;
        runs.sort_by_cached_key(|times| times.iter().sum::<Duration>());
        Ok(runs.swap_remove(2))
    }

    pub fn run(&mut self, ops: u64) -> Result<()> {
        let Self { all, mix, software_time, cursor, latencies } = self;
        let mut unstarted = ops;
        latencies.clear();
        let mut begin = |now| {
            unstarted = unstarted.checked_sub(1)?;
            let write_left = fastrand::f32() < mix.write_share;
            Some(Operation { began: now, reads_left: mix.reads, write_left })
        };
        for client in all.iter_mut() {
            let now = Instant::now();
            (0..mix.depth).for_each(|slot| client.proceed(slot, begin(now), now, *software_time));
        }
        let mut last_completion = Instant::now();
        while (latencies.len() as u64) < ops {
            let now = Instant::now();
            if now - last_completion > YIELD_AFTER {
                std::thread::yield_now();
            }
            for client in all.iter_mut() {
                while let Some(done) = client.queue.poll() {
                    ensure!(done.result? == mix.len, "a short read or write");
                    last_completion = now;
                    let mut next = client.operations[done.slot];
                    if let Some(ended) = next.filter(|op| op.reads_left == 0 && !op.write_left) {
                        latencies.push(now - ended.began);
                        next = begin(now);
                    }
                    client.proceed(done.slot, next, now, *software_time);
                }
                client.issue(now, cursor, mix.len)?;
            }
        }
        Ok(())
    }
}

impl Client {
    /// Queues the next I/O of `operation`, if there is one.
    fn proceed(&mut self, slot: usize, operation: Option<Operation>, now: Instant, cost: Duration) {
        self.operations[slot] = operation;
        let core_is_free = self.waiting.back().map_or(now, |&(_, until)| until.max(now));
        self.waiting.extend(operation.map(|_| (slot, core_is_free + cost)));
    }

    fn issue(&mut self, now: Instant, cursor: &mut Cursor, len: usize) -> Result<()> {
        while let Some((slot, _)) = self.waiting.pop_front_if(|(_, due)| *due <= now) {
            let Some(operation) = &mut self.operations[slot] else { continue };
            if operation.reads_left > 0 {
                operation.reads_left -= 1;
                self.queue.read(slot, &self.file, cursor.offset(), len)?;
            } else {
                operation.write_left = false;
                self.queue.write(slot, &self.file, cursor.offset(), len)?;
            }
        }
        self.queue.submit();
        Ok(())
    }
}
