//! Runs one chain at a time on a file.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;

use byway_bpf_chains::chain::MAX_READ_BYTES;
use byway_bpf_chains::{Request, RunChain};
use byway_client::{BlockingQueue, Failure, functions};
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
            |output, queue, handle| on_device(queue, handle, request, output),
            |output, file| match self.binding().flags().contains(OFlags::DIRECT) {
                true => in_whole_pages(file, request, output),
                false => file.run_chain(request, output),
            },
        );
        served.result
    }
}

#[inline]
fn on_device(
    queue: &mut BlockingQueue,
    handle: Handle,
    request: Request<'_>,
    output: &mut [u8],
) -> Result<usize, Failure> {
    let (channel, buffer) = queue.parts();
    let command = functions::command(handle, request, buffer, output.len());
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
