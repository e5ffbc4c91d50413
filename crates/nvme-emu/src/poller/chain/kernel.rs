//! Hops on the kernel route. A worker takes many in a row, since handing over costs more than one.

use std::sync::Arc;

use rustix::io::Errno;

use super::{HOP_COST, Run};
use crate::file::Window;
use crate::poller::{Mailbox, Message};
use crate::workers::{Class, Work};
use crate::{Client, FileOp, Served};

/// A worker gives the chain back once it has cost this much, which lets its file be closed.
const SLICE_COST: u32 = 64 << 10;

/// A chain on its way to the file system.
#[derive(Debug)]
pub struct KernelHops {
    pub run: Box<Run>,
    pub window: Arc<Window>,
    pub poller: Arc<Mailbox>,
    pub client: Arc<Client>,
}

impl KernelHops {
    fn take_hops(&mut self) -> Result<(), Errno> {
        let (run, mut spent) = (&mut *self.run, 0);
        while spent < SLICE_COST {
            for index in run.unstarted() {
                let (offset, staging) =
                    (run.chain.reads()[index].offset, run.staging(&self.client, index)?);
                let read = FileOp::Read { offset, buffer: staging.view() };
                // Otherwise the read is the device's to serve after all.
                let Served::Done(len) = self.window.file.kernel.execute(read)? else {
                    return Ok(());
                };
                run.unstage(index, len);
                run.unstarted &= !(1 << index);
                run.used_kernel = true;
            }
            if !run.step() {
                break;
            }
            spent += HOP_COST + run.chain.cost();
        }
        Ok(())
    }
}

impl Work for KernelHops {
    fn client(&self) -> &Arc<Client> {
        &self.client
    }

    fn class(&self) -> Class {
        Class { device: self.window.mapping.device(), modifies: false }
    }

    fn run(mut self: Box<Self>) {
        if let Err(errno) = self.take_hops() {
            self.run.fail(errno);
        }
        // Let go of the window first: the client may close it as soon as it hears.
        drop(self.window);
        self.poller.send(Message::Chain(self.run));
    }
}
