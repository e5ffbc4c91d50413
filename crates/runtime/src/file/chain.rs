//! Runs one chain at a time.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;

use byway_bpf_chains::chain::MAX_READ_BYTES;
use byway_bpf_chains::{Request, RunChain};
use byway_client::{BlockingQueue, Failure, Urgency, functions};
use byway_nvme::chain::{ABORTED, UNKNOWN_FUNCTION};
use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::PAGE;
use byway_nvme::vendor::Handle;
use byway_route::{Kind, Operation};
use rustix::fs::OFlags;

use super::File;

/// The device loads a function when it first runs it, which takes some milliseconds.
impl RunChain for File {
    #[inline]
    fn run_chain(&self, request: Request<'_>, mut output: &mut [u8]) -> io::Result<usize> {
        request.check()?;
        if request.function.image().is_none() {
            return request.run_with(output, |buffer, offset| self.read_at(buffer, offset));
        }
        self.binding().ask_for_direct();
        let served = self.binding().run(
            Some(Operation::new(Kind::Chain, 0, 0)),
            &mut output,
            |output, queue, handle| on_device(queue, (handle, &[]), request, output),
            |output, file| match self.binding().flags().contains(OFlags::DIRECT) {
                true => in_whole_pages(file, request, output),
                false => file.run_chain(request, output),
            },
        );
        served.result
    }
}

impl File {
    /// Like [`RunChain::run_chain`], for a function that reads several files. This one is its file 0,
    /// and `others` follow from 1.
    ///
    /// The chain is one command if the daemon has all of them. Otherwise it runs in this process.
    pub fn run_chain_with(
        &self,
        others: &[&File],
        request: Request<'_>,
        mut output: &mut [u8],
    ) -> io::Result<usize> {
        if others.is_empty() {
            return self.run_chain(request, output);
        }
        request.check().and(Request::check_files(1 + others.len()))?;
        if request.function.image().is_some() {
            self.binding().ask_for_direct();
            for binding in others.iter().map(|other| other.binding()) {
                binding.ask_for_direct();
                if binding.key().is_none() && !binding.stays_local() {
                    binding.window(Urgency::Optional)?;
                }
            }
            let remote = |output: &mut &mut [u8], queue: &mut BlockingQueue, handle| {
                let others = handles(queue.session().serial, others.iter().copied());
                match others.map(|others| on_device(queue, (handle, &others), request, output)) {
                    // Any of the windows may be the one that has gone. The reads below see to it.
                    None | Some(Err(Failure::Gone)) => Ok(None),
                    Some(result) => result.map(Some),
                }
            };
            if let Some(len) =
                self.binding().run(None, &mut output, remote, |_, _| Ok(None)).result?
            {
                return Ok(len);
            }
        }
        request.run_across(1 + others.len(), output, |file, buffer, offset| {
            file.checked_sub(1).map_or(self, |other| others[other]).read_at(buffer, offset)
        })
    }
}

/// The handles of a chain's other files, if they are all on the session `serial`.
#[inline]
pub(crate) fn handles<'a>(
    serial: u32,
    others: impl Iterator<Item = &'a File>,
) -> Option<Vec<Handle>> {
    let keys = others.map(|file| file.binding().key().filter(|key| key.serial() == serial));
    keys.map(|key| Some(key?.handle())).collect()
}

#[inline]
fn on_device(
    queue: &mut BlockingQueue,
    files: (Handle, &[Handle]),
    request: Request<'_>,
    output: &mut [u8],
) -> Result<usize, Failure> {
    let (channel, buffer) = queue.parts();
    let command = functions::command(files, request, buffer, output.len());
    channel.push(&command);
    let mut completion = channel.wait().ok_or(Failure::Gone)?;
    if completion.status() == UNKNOWN_FUNCTION {
        channel.session.load(request.function)?;
        channel.push(&command);
        completion = channel.wait().ok_or(Failure::Gone)?;
    }
    if completion.status() == ABORTED {
        // Only a daemon that is stopping deletes a queue that is in use.
        channel.session.wait(None, None);
    }
    let len = functions::outcome(&completion, request.function)?;
    buffer.copy_to(&mut output[..len]);
    Ok(len)
}

/// The local route of a file opened with `O_DIRECT`. A function's reads have no alignment.
fn in_whole_pages(file: &fs::File, request: Request<'_>, output: &mut [u8]) -> io::Result<usize> {
    let pages = SharedMemory::private(MAX_READ_BYTES + PAGE)?;
    request.run_with(output, |buffer, offset| {
        let skip = offset as usize % PAGE;
        let pages = pages.view().slice(0, (skip + buffer.len()).next_multiple_of(PAGE));
        let len = pages.read_from_file(file, offset - skip as u64)?;
        let len = len.saturating_sub(skip).min(buffer.len());
        pages.slice(skip, len).copy_to(&mut buffer[..len]);
        Ok(len)
    })
}
