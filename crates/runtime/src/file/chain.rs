//! Runs one chain at a time.

use std::fs;
use std::io::{self, IoSliceMut};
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

/// Whether chains run in the caller while their reads hit. The interpreter is slower than the device.
pub(crate) const USES_CACHE: bool = cfg!(feature = "compile");
/// What a chain is to the cost model.
pub(crate) const KIND: Kind = if USES_CACHE { Kind::CachedChain } else { Kind::Chain };
/// The most reads of a chain that a queue or a task runs itself, while its other work waits.
pub(crate) const SHORT_CHAIN: usize = 64;

/// The device loads a function when it first runs it, which takes some milliseconds.
impl RunChain for File {
    #[inline]
    fn run_chain(&self, request: Request<'_>, mut output: &mut [u8]) -> io::Result<usize> {
        request.check()?;
        if request.function.image().is_none() {
            return request.run_with(output, |buffer, offset| self.read_at(buffer, offset));
        }
        if let Some(result) = run_cached(1, |_| self, request, output, usize::MAX) {
            return result;
        }
        note_miss([self]);
        self.binding().ask_for_direct();
        let served = self.binding().run(
            Some(Operation::new(KIND, 0, 0)),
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
        let file = |index: usize| index.checked_sub(1).map_or(self, |other| others[other]);
        if let Some(result) = run_cached(1 + others.len(), file, request, output, usize::MAX) {
            return result;
        } else if request.function.image().is_some() {
            note_miss((0..=others.len()).map(file));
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
        request.run_across(1 + others.len(), output, |index, buffer, offset| {
            file(index).read_at(buffer, offset)
        })
    }
}

/// Runs a chain on `count` files from the read cache. At its first miss, or after `reads`, it gives up,
/// and is the device's to run from the start.
#[inline]
pub(crate) fn run_cached<'f>(
    count: usize,
    file: impl Fn(usize) -> &'f File,
    request: Request<'_>,
    output: &mut [u8],
    mut reads: usize,
) -> Option<io::Result<usize>> {
    if !(USES_CACHE && file(0).binding().cache().is_mapped()) {
        return None;
    }
    let mut has_missed = false;
    let result = request.run_across(count, output, |index, buffer, offset| {
        let (binding, len) = (file(index).binding(), buffer.len());
        let hit = binding.read_cached(offset, &mut [IoSliceMut::new(buffer)], len);
        reads -= 1;
        has_missed = hit.is_none() || reads == 0;
        hit.filter(|_| !has_missed).ok_or(io::ErrorKind::WouldBlock.into())
    });
    (!has_missed).then_some(result)
}

/// Counts a chain that goes to the device, so that its files get their caches.
#[inline]
pub(crate) fn note_miss<'f>(files: impl IntoIterator<Item = &'f File>) {
    if USES_CACHE {
        files.into_iter().for_each(|file| file.binding().note_miss());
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
