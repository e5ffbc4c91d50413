//! Chains on a queue.

use std::io;

use byway_bpf_chains::chain::Read;
use byway_bpf_chains::{Function, Request};
use byway_client::{Failure, command, functions};
use byway_nvme::spec::{self, Command};
use byway_nvme::vendor::Handle;

use super::{Completion, Op, Queue, Slot};
use crate::File;
use crate::file::chain::{SHORT_CHAIN, handles, note_miss, run_cached};

/// A slot's latest chain, in full so that it can run again if the daemon goes.
#[derive(Debug)]
pub struct Started {
    function: Function,
    first: Read,
    input: Vec<u8>,
    /// The files after the slot's own, until the chain ends.
    others: Vec<File>,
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
        self.chain_with(slot, file, &[], request)
    }

    /// Like [`Queue::chain`], for a function that reads several files, as in
    /// [`File::run_chain_with`]. Beside the input, the buffer needs 8 bytes for each of `others`.
    #[inline]
    pub fn chain_with(
        &mut self,
        slot: usize,
        file: &File,
        others: &[&File],
        request: Request<'_>,
    ) -> io::Result<()> {
        request.check().and(Request::check_files(1 + others.len()))?;
        let Request { function, first, input } = request;
        let len = functions::request_bytes(request, others.len());
        let fits = len <= self.buffers.buffer_len();
        if let Some(slot) = self.slots.get_mut(slot).filter(|slot| fits && !slot.busy) {
            let others = others.iter().map(|other| other.share());
            match &mut slot.chain {
                Some(last) if last.function.id() == function.id() => {
                    last.first = first;
                    input.clone_into(&mut last.input);
                    last.others.clear();
                    last.others.extend(others);
                }
                other => {
                    let (function, input, others) =
                        (function.clone(), input.into(), others.collect());
                    *other =
                        Some(Box::new(Started { function, first, input, others, loaded_in: 0 }));
                }
            }
        }
        self.start(slot, file, Op::Chain, first.offset, len)
    }

    /// Any command's result.
    #[inline]
    pub(super) fn outcome(&mut self, completion: &spec::Completion) -> Result<usize, Failure> {
        match &mut self.slots[usize::from(completion.cid)] {
            Slot { op: Op::Chain, chain: Some(started), .. } => {
                let outcome = functions::outcome(completion, &started.function);
                if !matches!(outcome, Err(Failure::Gone | Failure::NoLease)) {
                    started.others.clear();
                }
                outcome
            }
            _ => command::outcome(completion),
        }
    }

    /// Returns whether the chain has ended, with no command.
    #[inline]
    pub(super) fn run_cached_chain(&mut self, index: usize, first: &File) -> bool {
        let started = self.slots[index].chain.as_mut().expect("the slot has a chain");
        let (others, output) = (&started.others, self.buffers.get_mut(index));
        let file = |index: usize| index.checked_sub(1).map_or(first, |other| &others[other]);
        let Some(result) =
            run_cached(1 + others.len(), file, started.request(), output, SHORT_CHAIN)
        else {
            note_miss((0..=others.len()).map(file));
            return false;
        };
        started.others.clear();
        self.finished.push_back(Completion { slot: index, result });
        true
    }

    pub(super) fn run_chain_now(&mut self, index: usize) -> io::Result<usize> {
        let Slot { file: Some(file), chain: Some(started), .. } = &mut self.slots[index] else {
            unreachable!("the slot has a file and a chain")
        };
        let others = std::mem::take(&mut started.others);
        file.run_chain_with(
            &Vec::from_iter(&others),
            started.request(),
            self.buffers.get_mut(index),
        )
    }

    #[inline]
    pub(super) fn send_chain(&mut self, index: usize, handle: Handle) {
        let (Some(channel), Some(started)) = (&mut self.channel, &mut self.slots[index].chain)
        else {
            unreachable!("the slot has a chain, and the queue a channel")
        };
        let session = &channel.session;
        if started.loaded_in != session.serial && session.load(&started.function).is_ok() {
            started.loaded_in = session.serial;
        }
        let others = handles(session.serial, started.others.iter());
        let Some(others) = others.filter(|_| started.loaded_in == session.serial) else {
            let result = self.run_now(index);
            return self.finished.push_back(Completion { slot: index, result });
        };
        let buffer = self.buffers.lend(index);
        let command =
            functions::command((handle, &others), started.request(), buffer, buffer.len());
        channel.push(&Command { cid: index as u16, ..command });
    }
}
