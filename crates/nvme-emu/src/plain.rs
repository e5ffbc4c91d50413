//! Plain I/O: commands that are each one request on one file, such as a read, a write or a sync.

use byway_nvme::spec::Command;

use crate::datapath::{CopyBatch, Datapath, Issuer, Origin, Progress};
use crate::queue::{Permit, QueueGroup};
use crate::request::Request;
use crate::shared::Translator;

/// The plain commands of one turn.
pub struct PlainIo<'g> {
    translator: Translator<'g>,
    copies: CopyBatch<'g>,
}

impl<'g> PlainIo<'g> {
    #[inline(always)]
    pub fn new(translator: Translator<'g>, poller: usize) -> Self {
        Self { translator, copies: CopyBatch::new(translator, translator.client.pasid, poller) }
    }

    /// Starts, defers or fails a command. Returns how many bytes it moves.
    #[inline(always)]
    pub fn start(
        &mut self,
        datapath: &mut Datapath,
        queues: &mut QueueGroup,
        permit: Permit,
        command: &Command,
    ) -> usize {
        let request = Request::decode(command, self.translator.client).ok();
        let copied = request.and_then(|request| self.copies.add(permit, command, &request));
        copied.unwrap_or_else(|| self.serve(datapath, queues, permit, command))
    }

    /// As [`start`](Self::start), for a command that is more than one copy. It decodes the command
    /// again, so that `start` can keep its request in registers.
    #[inline(never)]
    fn serve(
        &mut self,
        datapath: &mut Datapath,
        queues: &mut QueueGroup,
        permit: Permit,
        command: &Command,
    ) -> usize {
        let (client, issuer, mut bytes) = (self.translator.client, Issuer::Plain(permit), 0);
        let progress = Request::decode(command, client).and_then(|request| {
            let origin = Origin { pasid: client.pasid, must_relay: false, guest: None };
            let progress = datapath.serve(self.translator, origin, issuer, command, request)?;
            bytes = request.bytes();
            Ok(progress)
        });
        match progress {
            Ok(Progress::Copy(copy)) => self.copies.push(permit, copy),
            Ok(Progress::Started) => queues.set_delegated(datapath.has_delegated()),
            Ok(Progress::Deferred) => queues.deferred.push_back((permit, *command)),
            Ok(Progress::Done(outcome)) => {
                client.counters[datapath.poller].add_direct();
                queues.complete(permit, outcome);
            }
            Err(failure) => queues.complete(permit, Err(failure)),
        }
        bytes
    }

    /// Makes the turn's copies, and completes their commands.
    #[inline(always)]
    pub fn finish(&self, queues: &mut QueueGroup) {
        self.copies.run(queues);
    }
}
