//! Relayed hops. A worker takes many in a row, since handing over costs more than one.

use std::sync::Arc;

use rustix::io::Errno;

use super::{HOP_COST, Task};
use crate::client::Client;
use crate::datapath::Inbox;
use crate::file::{FileOp, Served, Window};
use crate::workers::{Class, Workers};

/// A worker gives the chain back once it has cost this much, which lets its file be closed.
const SLICE_COST: u32 = 64 << 10;

/// A chain on its way to the file system.
pub struct RelayedHops {
    pub task: Box<Task>,
    /// The number of the one file whose reads are relayed, and its window.
    pub file: usize,
    pub window: Arc<Window>,
    pub poller: Arc<dyn Inbox<Box<Task>>>,
    pub client: Arc<Client>,
}

impl RelayedHops {
    pub fn start(mut self, workers: &Workers) {
        let class = Class { device: self.window.mapping.device(), modifies: false };
        workers.submit(&Arc::clone(&self.client.backlogs), class, move || {
            if let Err(errno) = self.take_hops() {
                self.task.fail(errno);
            }
            // Let go of the window first: the client may close it as soon as it hears.
            drop(self.window);
            self.poller.deliver(self.task);
        });
    }

    fn take_hops(&mut self) -> Result<(), Errno> {
        let (task, mut spent) = (&mut *self.task, 0);
        while spent < SLICE_COST {
            for index in task.unstarted() {
                if task.chain.file(index) != self.file {
                    continue;
                }
                let (offset, staging) =
                    (task.chain.reads()[index].offset, task.staging(&self.client, index)?);
                let read = FileOp::Read { offset, buffer: staging.view() };
                // Otherwise the read is the device's to serve after all.
                let Served::Done(len) = self.window.file.kernel.execute(read)? else {
                    return Ok(());
                };
                task.unstage(index, len);
                task.unstarted &= !(1 << index);
                task.was_relayed = true;
            }
            if task.unstarted != 0 || !task.step() {
                break;
            }
            spent += HOP_COST + task.chain.cost();
        }
        Ok(())
    }
}
