//! Chains on a queue.

use std::io;

use byway_bpf_chains::chain::Read;
use byway_bpf_chains::{Function, Request, RunChain};
use byway_client::{Failure, command, functions};
use byway_nvme::spec::{self, Command};
use byway_nvme::vendor::Handle;

use super::{Completion, Op, Queue, Slot};
use crate::File;

/// A slot's latest chain, in full so that it can run again if the daemon goes.
#[derive(Debug)]
pub struct Started {
    function: Function,
    first: Read,
    input: Vec<u8>,
    /// The session that is known to have the function, or zero.
    loaded_in: u32,
}

impl Started {
    fn request(&self) -> Request<'_> {
        Request { function: &self.function, first: self.first, input: &self.input }
    }
}

impl Queue {
    /// Starts a [chain](crate::chain), whose result goes to the slot's buffer. Its completion has
    /// the result's length. The buffer must be long enough for the input too.
    ///
    /// A function's first use waits some milliseconds for the device to compile it.
    #[inline]
    pub fn chain(&mut self, slot: usize, file: &File, request: Request<'_>) -> io::Result<()> {
        request.check()?;
        let Request { function, first, input } = request;
        if let Some(slot) = self.slots.get_mut(slot).filter(|slot| !slot.busy) {
            match &mut slot.chain {
                Some(last) if last.function.id() == function.id() => {
                    last.first = first;
                    input.clone_into(&mut last.input);
                }
                other => {
                    let (function, input) = (function.clone(), input.into());
                    *other = Some(Box::new(Started { function, first, input, loaded_in: 0 }));
                }
            }
        }
        self.start(slot, file, Op::Chain, first.offset, input.len())
    }

    /// Any command's result.
    #[inline]
    pub(super) fn outcome(&self, completion: &spec::Completion) -> Result<usize, Failure> {
        match &self.slots[usize::from(completion.cid)] {
            Slot { op: Op::Chain, chain: Some(started), .. } => {
                functions::outcome(completion, &started.function)
            }
            _ => command::outcome(completion),
        }
    }

    pub(super) fn run_chain_now(&mut self, index: usize) -> io::Result<usize> {
        let Slot { file: Some(file), chain: Some(started), .. } = &self.slots[index] else {
            unreachable!("the slot has a file and a chain")
        };
        file.run_chain(started.request(), self.buffers.get_mut(index))
    }

    #[inline]
    pub(super) fn send_chain(&mut self, index: usize, handle: Handle) {
        let (Some(channel), Some(started)) = (&mut self.channel, &mut self.slots[index].chain)
        else {
            unreachable!("the slot has a chain, and the queue a channel")
        };
        if started.loaded_in != channel.session.serial {
            if channel.session.load(&started.function).is_err() {
                let result = self.run_now(index);
                return self.finished.push_back(Completion { slot: index, result });
            }
            started.loaded_in = channel.session.serial;
        }
        let buffer = self.buffers.lend(index);
        let command = functions::command(handle, started.request(), buffer, buffer.len());
        channel.push(&Command { cid: index as u16, ..command });
    }
}
